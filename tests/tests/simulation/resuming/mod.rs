//! The same storm, with agents that resume their turns and compact their conversations.

pub mod agent;
mod audit;
pub mod memory;

use std::sync::{Arc, Mutex};

use bma_executor_sdk::harness::{CompactOptions, UserMessage};
use bma_executor_sdk::protocol::types::InteractionScope;
use bma_tests::log_of;
use fastrand::Rng;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use self::agent::Facts;
use crate::simulation::audit::Totals;
use crate::simulation::world::{LEASE, World};
use crate::simulation::{chosen_seeds, millis, on_paused_time, people, seconds, storm};

/// The first stays on one executor. The pool places the others.
const SESSIONS: [&str; 3] = ["fixed", "pooled-a", "pooled-b"];
const MESSAGES: usize = 5;
/// Each has a rare race: a start behind a cancelled turn, or a second run of a turn that was abandoned.
const ONCE_FAILED: [u64; 2] = [5886, 14666];

async fn user(world: Arc<World>, id: &'static str, seed: u64, mut random: Rng) {
    let home = random.usize(..3);
    for number in 0..MESSAGES {
        sleep(millis(&mut random, 8000)).await;
        let input_id = format!("{id}-{seed}-{number}");
        let message =
            UserMessage::from("x".repeat([1, 3000][random.usize(..2)])).with_id(&input_id);
        let sent = loop {
            let session = if id == SESSIONS[0] {
                world.executor(home, &mut random).session(id)
            } else {
                world.any_harness(&mut random).pool().session(id)
            };
            let sent = session.send(message.clone()).await;
            world.diary().note(format_args!(
                "{input_id}: {:?}",
                sent.as_ref().map(|sent| &sent.turn_id).map_err(ToString::to_string)
            ));
            match sent {
                Ok(sent) => break sent,
                Err(_) => sleep(seconds(1) / 2).await,
            }
        };
        world.diary().taken.entry(id).or_default().insert(input_id, sent.turn_id);
    }
}

async fn approver(world: Arc<World>, id: &'static str, mut random: Rng) {
    for round in 0.. {
        sleep(millis(&mut random, 3000)).await;
        let session = world.any_harness(&mut random).session(id);
        match if round < 25 { random.u8(..40) } else { u8::MAX } {
            0 => {
                let canceled = session.cancel().await.ok();
                world.diary().note(format_args!("cancel of {id}: {canceled:?}"));
            }
            1 | 2 => {
                let abandoned = session.abandon().await.ok();
                world.diary().note(format_args!("abandon of {id}: {abandoned:?}"));
            }
            _ => {}
        }
        let pending = session.pending().await.unwrap_or_default();
        for request in pending.interactions {
            let _ = if random.u8(..4) > 0 {
                session.allow(&request.interaction_id, InteractionScope::Once).await
            } else {
                session.deny(&request.interaction_id, "no").await
            };
        }
        for (tool_use_id, _) in pending.custom_tools {
            let _ = session.finish_custom_tool(&tool_use_id, Ok(Vec::new())).await;
        }
    }
}

/// Some of its calls are dropped halfway, as when their process is killed.
async fn compactor(world: Arc<World>, id: &'static str, mut random: Rng) {
    for _ in 0..8 {
        sleep(millis(&mut random, 10_000)).await;
        let session = world.any_harness(&mut random).session(id);
        let patience = if random.bool() { millis(&mut random, 2000) } else { seconds(60) };
        let outcome = timeout(patience, session.compact(CompactOptions::new())).await;
        let version =
            outcome.map(|it| it.map(|it| it.context_version).map_err(|it| it.to_string()));
        world.diary().note(format_args!("compaction of {id}: {version:?}"));
    }
    std::future::pending().await
}

async fn simulate(seed: u64, totals: &mut Totals) {
    fastrand::seed(seed);
    let mut random = Rng::with_seed(seed);
    let facts = Arc::<Mutex<Facts>>::default();
    let world = Arc::new(World::new(&mut random, Some(facts.clone())));
    let mut helpers = JoinSet::new();
    let users = SESSIONS.map(|id| {
        helpers.spawn(people::watcher(world.clone(), id, random.fork()));
        helpers.spawn(approver(world.clone(), id, random.fork()));
        helpers.spawn(compactor(world.clone(), id, random.fork()));
        tokio::spawn(user(world.clone(), id, seed, random.fork()))
    });
    storm::rage(&world, random.fork()).await;
    for user in users {
        timeout(seconds(300), user).await.expect("a message was never taken").unwrap();
    }
    for _ in 0..20 {
        let length = world.diary().trace.len();
        sleep(2 * LEASE).await;
        if world.diary().trace.len() == length {
            break;
        }
    }
    assert!(helpers.try_join_next().is_none());
    world.check_that_all_run_and_are_acked();
    for id in SESSIONS {
        let log = log_of(&world.any_harness(&mut random).session(id)).await;
        audit::check(&log, &world.diary().taken[id], &facts.lock().unwrap(), totals);
    }
}

#[test]
fn a_turn_outlives_its_agent_and_no_effect_runs_twice() {
    let seeds = chosen_seeds().unwrap_or_else(|| (0..50).chain(ONCE_FAILED).collect());
    let mut totals = Totals::default();
    let failed =
        seeds.iter().filter(|seed| on_paused_time(**seed, simulate(**seed, &mut totals)).is_none());
    assert_eq!(failed.take(10).collect::<Vec<_>>(), [&0; 0], "these seeds failed");
    println!("{totals:?}");
    let kinds =
        ["completed", "canceled", "resumed", "moved", "effect", "outcome_unknown", "compacted"];
    assert!(
        seeds.len() < 50 || kinds.iter().all(|kind| totals.has(kind)),
        "the chaos is too mild: {totals:?}"
    );
}
