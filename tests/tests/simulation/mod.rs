//! Real executors and harnesses under seeded chaos, on paused time. A seed replays exactly.
//! `SIMULATION_SEEDS=from..to` picks the seeds, and `SIMULATION_TRACE=1` prints what happens.

mod agent;
mod audit;
mod diary;
mod doomed;
mod people;
mod queuer;
mod resuming;
mod storm;
mod truth;
mod world;

use std::sync::Arc;
use std::time::Duration;

use bma_tests::log_of;
use fastrand::Rng;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use world::{SESSIONS, World};

const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

fn millis(random: &mut Rng, up_to: u64) -> Duration {
    Duration::from_millis(random.u64(..=up_to))
}

/// Gives the trace of the run.
async fn simulate(seed: u64, totals: &mut audit::Totals) -> Vec<String> {
    // The sdk's own jitter.
    fastrand::seed(seed);
    let mut random = Rng::with_seed(seed);
    let world = Arc::new(World::new(&mut random, None));
    let mut helpers = JoinSet::new();
    helpers.spawn(world.clone().monitor_health());
    let users = SESSIONS.map(|id| {
        helpers.spawn(people::watcher(world.clone(), id, random.fork()));
        helpers.spawn(people::approver(world.clone(), id, random.fork()));
        tokio::spawn(people::user(world.clone(), id, random.fork()))
    });
    let deleter = tokio::spawn(doomed::use_and_delete(world.clone(), random.fork()));
    helpers.spawn(people::approver(world.clone(), queuer::SESSION, random.fork()));
    let queuer = tokio::spawn(queuer::queue_and_withdraw(world.clone(), random.fork()));
    let changes = Arc::default();
    helpers.spawn(queuer::read_the_feed(world.clone(), Arc::clone(&changes), random.fork()));
    helpers.spawn(people::watcher(world.clone(), queuer::SESSION, random.fork()));
    storm::rage(&world, random.fork()).await;
    let withdrawn =
        timeout(seconds(900), queuer).await.expect("a message was never queued").unwrap();
    timeout(seconds(900), deleter).await.expect("a session was never deleted").unwrap();
    for user in users {
        timeout(seconds(300), user).await.expect("a message was never taken").unwrap();
    }
    // Until nothing has happened for longer than any timeout.
    for _ in 0..20 {
        let length = world.diary().trace.len();
        sleep(2 * world::LEASE).await;
        if world.diary().trace.len() == length {
            break;
        }
    }
    assert!(helpers.try_join_next().is_none());
    world.check_that_all_run_and_are_acked();
    for id in SESSIONS {
        let session = world.any_harness(&mut random).session(id);
        let log = log_of(&session).await;
        let pending = session.pending().await.unwrap();
        assert_eq!(
            (pending.turn_id, pending.interactions, pending.custom_tools),
            (None, vec![], vec![])
        );
        audit::check(id, &log, &world.diary(), totals);
        queuer::check_the_feed(id, &log, &changes);
    }
    let log = log_of(&world.any_harness(&mut random).session(queuer::SESSION)).await;
    queuer::check_the_queue(&log, &withdrawn, totals);
    queuer::check_the_feed(queuer::SESSION, &log, &changes);
    doomed::check_that_nothing_is_left(&world).await;
    std::mem::take(&mut world.diary().trace)
}

/// Gives `None` if it fails.
fn on_paused_time<T>(seed: u64, simulation: impl Future<Output = T>) -> Option<T> {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_time().start_paused(true).build().unwrap();
    let run = std::panic::AssertUnwindSafe(|| runtime.block_on(simulation));
    let failed = |_: &_| println!("failed: SIMULATION_SEEDS={seed}..{}", seed + 1);
    std::panic::catch_unwind(run).inspect_err(failed).ok()
}

fn run(seed: u64, totals: &mut audit::Totals) -> Option<Vec<String>> {
    on_paused_time(seed, simulate(seed, totals))
}

fn chosen_seeds() -> Option<Vec<u64>> {
    let range = std::env::var("SIMULATION_SEEDS").ok()?;
    let (from, to) = range.split_once("..").expect("SIMULATION_SEEDS takes from..to");
    Some((from.parse().unwrap()..to.parse().unwrap()).collect())
}

#[test]
fn nothing_is_lost_repeated_or_left_hanging() {
    let seeds = chosen_seeds().unwrap_or_else(|| (0..60).collect());
    let mut totals = audit::Totals::default();
    let failed = seeds.iter().filter(|seed| run(**seed, &mut totals).is_none()).take(10);
    assert_eq!(failed.collect::<Vec<_>>(), [&0; 0], "these seeds failed");
    println!("{totals:?}");
    assert!(seeds.len() < 50 || totals.covers_every_kind(), "the chaos is too mild: {totals:?}");
}

#[test]
fn a_seed_replays_exactly() {
    for seed in chosen_seeds().unwrap_or_else(|| (0..4).collect()) {
        let [first, second] = [(); 2].map(|()| run(seed, &mut audit::Totals::default()).unwrap());
        let difference = first.iter().zip(&second).find(|(first, second)| first != second);
        assert_eq!((difference, first.len()), (None, second.len()), "seed {seed}");
    }
}
