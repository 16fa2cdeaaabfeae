//! What survives a crash: real files, real processes and a real database server.

mod conversation;
mod deleting;
mod formats;
mod kills;
mod large_entries;
mod long_conversations;
mod pooler;
mod postgres;
mod postgres_links;
mod postgres_logins;
mod postgres_relay;
mod postgres_tls;
mod process;
mod product;
mod resume;

use std::collections::BTreeMap;
use std::time::Duration;

use bma_executor_sdk::BlockText;
use bma_executor_sdk::harness::{Entry, Record};
use bma_executor_sdk::protocol::types::AgentEvent;

/// Turns a hang into a failure. No test depends on how long anything takes.
async fn in_time<T>(work: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(120), work).await.expect("it hangs")
}

pub(crate) fn message(entry: &Entry) -> Option<String> {
    match entry.event()? {
        AgentEvent::AgentMessage(message) => Some(message.content.text()),
        _ => None,
    }
}

/// Checks that each turn ends once and counts from 0 with no gap or repeat, and gives how far
/// each one counted.
fn audit(log: &[Entry]) -> BTreeMap<String, usize> {
    let mut counted = BTreeMap::new();
    let mut ended = Vec::new();
    for entry in log {
        match &entry.record {
            Record::TurnStarted(turn) => assert_eq!(counted.insert(turn.turn_id.clone(), 0), None),
            Record::Event(stored) => {
                assert!(!ended.contains(&stored.turn_id), "after the end: {entry:?}");
                ended.extend(entry.turn_outcome().map(|_| stored.turn_id.clone()));
                if let Some(text) = message(entry) {
                    let next = counted.get_mut(&stored.turn_id).unwrap();
                    assert_eq!(text, next.to_string(), "{entry:?}");
                    *next += 1;
                }
            }
            Record::Input(_) => {}
            other => panic!("unexpected: {other:?}"),
        }
    }
    assert_eq!(ended.len(), counted.len(), "a turn is still open");
    counted
}
