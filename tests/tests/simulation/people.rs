//! Those who use a session: one sends, one answers, and one watches.

use std::sync::Arc;

use bma_executor_sdk::harness::{Record, Update, UserMessage};
use bma_executor_sdk::protocol::types::{
    AgentInputBlock, AgentInputBlockType, InteractionScope, TurnStartParams,
};
use fastrand::Rng;
use tokio::time::sleep;

use crate::simulation::world::{EXECUTORS, SESSIONS, World};
use crate::simulation::{millis, seconds};

const MESSAGES: usize = 6;

/// Sends each message until it is taken, and meanwhile moves, cancels, closes and repeats.
pub async fn user(world: Arc<World>, id: &'static str, mut random: Rng) {
    let home: Option<usize> = id.strip_prefix('s').map(|number| number.parse().unwrap());
    let mut executor = home.unwrap_or(2);
    let mut started = Vec::new();
    for number in 0..MESSAGES {
        sleep(millis(&mut random, 6000)).await;
        let input_id = format!("{id}-{number}");
        // A long one is parked if its start lingers.
        let text = input_id.clone() + &" ".repeat([0, 0, 3000][random.usize(..3)]);
        let input = vec![AgentInputBlock::new(AgentInputBlockType::Text).with_text(text)];
        let message = UserMessage::from(input.clone()).with_id(&input_id);
        if world.has_closes && random.u8(..4) == 0 {
            // A close is on its way when the message is sent, and its answer may be lost.
            let session = world.executor(executor, &mut random).session(id);
            tokio::spawn(async move { session.close("tidy").await });
            sleep(millis(&mut random, 100)).await;
            random.bool().then(|| world.cut(executor));
        }
        let sent = loop {
            if home.is_none() && random.u8(..3) == 0 {
                executor = random.usize(..EXECUTORS.len());
            }
            let session = if id == SESSIONS[3] {
                world.any_harness(&mut random).pool().session(id)
            } else {
                world.executor(executor, &mut random).session(id)
            };
            let sent = session.send(message.clone()).await;
            let outcome = sent.as_ref().map_err(ToString::to_string).map(|sent| &sent.turn_id);
            world.diary().note(format_args!("{input_id} by e{executor}: {outcome:?}"));
            match sent {
                Ok(sent) => break sent,
                Err(_) => sleep(seconds(1) / 2).await,
            }
        };
        if sent.started_turn {
            started.push(TurnStartParams::new(input, &input_id, id, &sent.turn_id));
        }
        world.diary().taken.entry(id).or_default().insert(input_id, sent.turn_id);
        if !world.has_closes
            && let Some(earlier) = random.choice(&started)
        {
            let repeat = world.executor(executor, &mut random).start_turn(earlier.clone()).await;
            world.diary().note(format_args!("repeat of {}: {}", earlier.turn_id, repeat.is_ok()));
        }
    }
}

pub async fn approver(world: Arc<World>, id: &'static str, mut random: Rng) {
    for round in 0.. {
        sleep(millis(&mut random, 2000)).await;
        let whim = if round < 30 { random.u8(..25) } else { u8::MAX };
        let session = world.any_harness(&mut random).session(id);
        if whim == 0 && world.has_closes {
            let closed = session.close("tidy").await.map_err(|error| error.kind());
            world.diary().note(format_args!("close of {id}: {closed:?}"));
        } else if whim == 1 {
            let _ = session.cancel().await;
        }
        let pending = session.pending().await.unwrap_or_default();
        for request in pending.interactions {
            let _ = if random.bool() {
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

/// Follows the log live, on one harness after another as they stop.
pub async fn watcher(world: Arc<World>, id: &'static str, mut random: Rng) {
    let mut from = 0;
    loop {
        let mut updates = world.any_harness(&mut random).session(id).subscribe(from);
        while let Some(update) = updates.next().await {
            from += u64::from(update.entry().is_some());
            let diary = &mut *world.diary();
            diary.note(format_args!("  {id} {}", describe(&update)));
            let now = diary.now();
            diary.seen.entry(id).or_default().push((now, update));
        }
        sleep(seconds(1) / 10).await;
    }
}

fn describe(update: &Update) -> String {
    let Some(entry) = update.entry() else { return "delta".to_owned() };
    let outcome = entry.turn_outcome().map(ToString::to_string).unwrap_or_default();
    match &entry.record {
        Record::TurnStarted(turn) => format!("started {} on {}", turn.turn_id, turn.executor_id),
        Record::TurnResumed(turn) => format!("resumed {} on {}", turn.turn_id, turn.executor_id),
        Record::Input(input) => format!("input {} of {}", input.input_id, input.turn_id),
        Record::Event(it) => {
            format!("{:?} {} {} {outcome}", it.sequence, it.turn_id, it.event.tag())
        }
        Record::LateEvent(it) => {
            format!("{:?} late {} {}", it.sequence, it.turn_id, it.event.tag())
        }
        other => format!("{other:?}").split('(').take(1).collect(),
    }
}
