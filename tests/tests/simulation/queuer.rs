//! A user who queues messages and withdraws some, and a reader of the feed.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use bma_executor_sdk::harness::{
    Change, ChangeKind, Delivery, Entry, Record, SessionState, UserMessage,
};
use fastrand::Rng;
use tokio::time::sleep;

use super::audit::Totals;
use super::world::World;
use super::{millis, seconds};

pub const SESSION: &str = "queued";
const MESSAGES: usize = 8;

/// Gives the messages that it was told are withdrawn.
pub async fn queue_and_withdraw(world: Arc<World>, mut random: Rng) -> Vec<String> {
    let mut withdrawn = Vec::new();
    for number in 0..MESSAGES {
        sleep(millis(&mut random, 3000)).await;
        let id = format!("{SESSION}-{number}");
        let message = UserMessage::from(&*id).with_id(&id).with_delivery(Delivery::NextTurn);
        while world
            .any_harness(&mut random)
            .pool()
            .session(SESSION)
            .send(message.clone())
            .await
            .is_err()
        {
            sleep(seconds(1) / 2).await;
        }
        if random.u8(..4) == 0 {
            sleep(millis(&mut random, 3000)).await;
            let answer = world.any_harness(&mut random).session(SESSION).withdraw(&id).await;
            withdrawn.extend(answer.is_ok_and(|was_there| was_there).then_some(id));
        }
    }
    withdrawn
}

/// After each failure it goes on from its cursor, in whichever process.
pub async fn read_the_feed(world: Arc<World>, changes: Arc<Mutex<Vec<Change>>>, mut random: Rng) {
    let mut cursor = 0;
    loop {
        let mut feed = world.any_harness(&mut random).feed(cursor);
        while let Ok(change) = feed.next().await {
            assert_eq!(change.cursor, cursor + 1);
            cursor = change.cursor;
            changes.lock().unwrap().push(change);
        }
        sleep(seconds(1) / 10).await;
    }
}

/// Each message has started a turn once and in its order, or the log says that it was dropped.
pub fn check_the_queue(log: &[Entry], withdrawn: &[String], totals: &mut Totals) {
    let mut queue = Vec::new();
    let mut started = Vec::new();
    let mut dropped = BTreeSet::new();
    for (position, entry) in log.iter().enumerate() {
        match &entry.record {
            Record::Queued(message) => queue.push(&message.input_id),
            Record::Dropped(message) => {
                assert_eq!(queue.extract_if(.., |id| **id == message.input_id).count(), 1);
                dropped.insert(&message.input_id);
            }
            Record::Input(input) => {
                assert!(matches!(log[position - 1].record, Record::TurnStarted(_)), "it steered");
                if !queue.is_empty() {
                    assert_eq!(*queue.remove(0), input.input_id);
                    totals.count("dequeued");
                }
                started.push(&input.input_id);
            }
            _ => {}
        }
    }
    assert!(
        queue.is_empty() && started.is_sorted_by(|one, next| one < next),
        "{queue:?} {started:?}"
    );
    assert!(withdrawn.iter().all(|id| dropped.contains(id) && !started.contains(&id)));
    assert_eq!(BTreeSet::from_iter(started).union(&dropped).count(), MESSAGES);
}

/// The reader has seen what the log of a session at rest has, in the same order.
pub fn check_the_feed(session_id: &str, log: &[Entry], changes: &Mutex<Vec<Change>>) {
    let changes = changes.lock().unwrap();
    let changes = Vec::from_iter(changes.iter().filter(|change| change.session_id == session_id));
    let logged = log.iter().filter_map(|entry| match &entry.record {
        Record::TurnStarted(turn) => {
            Some(ChangeKind::TurnStarted { turn_id: turn.turn_id.clone() })
        }
        Record::Event(it) if entry.turn_outcome().is_some() => {
            Some(ChangeKind::TurnEnded { turn_id: it.turn_id.clone() })
        }
        Record::Event(it) if it.event.tag() == "agent.custom_tool_use" => {
            Some(ChangeKind::WaitBegan { id: it.event_id.clone() })
        }
        Record::Interaction(request) => {
            Some(ChangeKind::WaitBegan { id: request.interaction_id.clone() })
        }
        Record::Queued(message) => {
            Some(ChangeKind::MessageQueued { input_id: message.input_id.clone() })
        }
        _ => None,
    });
    let mut seen = Vec::new();
    let mut open = BTreeSet::new();
    for change in &changes {
        match &change.kind {
            ChangeKind::WaitEnded { id } | ChangeKind::MessageLeftQueue { input_id: id } => {
                assert!(open.remove(id))
            }
            kind => {
                if let ChangeKind::WaitBegan { id } | ChangeKind::MessageQueued { input_id: id } =
                    kind
                {
                    assert!(open.insert(id));
                }
                seen.push(kind.clone());
            }
        }
    }
    assert_eq!((seen, open), (logged.collect(), BTreeSet::new()));
    assert!(changes.last().is_none_or(|last| last.state == Some(SessionState::Idle)));
}
