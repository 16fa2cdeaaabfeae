//! A session of the pool that is deleted again and again, and whose id is used anew each time.

use std::sync::Arc;

use bma_executor_sdk::harness::store::Store;
use bma_executor_sdk::harness::{Entry, Record, UserMessage};
use fastrand::Rng;
use futures_util::StreamExt;
use tokio::time::{sleep, timeout};

use crate::simulation::world::World;
use crate::simulation::{millis, seconds};

const ID: &str = "doomed";
const LIVES: usize = 4;

fn turn_of(entry: &Entry) -> Option<&str> {
    match &entry.record {
        Record::TurnStarted(turn) => Some(&turn.turn_id),
        Record::Input(input) => Some(&input.turn_id),
        Record::Event(stored) | Record::LateEvent(stored) => Some(&stored.turn_id),
        Record::Interaction(request) => Some(&request.turn_id),
        _ => None,
    }
}

pub async fn use_and_delete(world: Arc<World>, mut random: Rng) {
    let session = |random: &mut Rng| world.any_harness(random).pool().session(ID);
    for life in 0..LIVES {
        sleep(millis(&mut random, 4000)).await;
        let input_id = format!("{ID}-{life}");
        let text = input_id.clone() + &" ".repeat([0, 3000][random.usize(..2)]);
        while session(&mut random).send(UserMessage::from(&*text).with_id(&input_id)).await.is_err()
        {
            sleep(seconds(1) / 2).await;
        }
        let mut updates = session(&mut random).subscribe(0);
        let first = updates.next().await;
        let seen = tokio::spawn(updates.collect::<Vec<_>>());
        let mut log = Vec::new();
        loop {
            sleep(millis(&mut random, 2000)).await;
            log.extend(session(&mut random).read(0, 1000).await.unwrap_or_default());
            let deleted = session(&mut random).delete().await.map_err(|error| error.kind());
            world.diary().note(format_args!("delete of {ID}: {deleted:?}"));
            if deleted.is_ok() {
                break;
            } else if random.u8(..3) == 0 {
                let _ = session(&mut random).abandon().await;
            }
        }
        let seen =
            timeout(seconds(60), seen).await.expect("a subscription outlived its session").unwrap();
        let seen = first.iter().chain(&seen).filter_map(|update| update.entry());
        for entry in seen.chain(&log) {
            assert!(
                turn_of(entry).is_none_or(|id| id.ends_with(&input_id)),
                "of another life: {entry:?}"
            );
        }
    }
}

pub async fn check_that_nothing_is_left(world: &World) {
    let store = world.store();
    let id = &format!("session:{ID}");
    assert_eq!(
        (store.load(id).await.unwrap(), store.read(id, 0, 1).await.unwrap()),
        (None, vec![])
    );
    for run in world.diary().runs.iter().filter(|run| run.session_id == ID) {
        assert!(
            run.history.as_ref().is_none_or(Vec::is_empty),
            "it recalls a deleted session: {run:?}"
        );
        assert!(run.has_ended || run.has_crashed, "left hanging: {run:?}");
    }
}
