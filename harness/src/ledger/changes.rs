//! What the feed tells of a step. The stored form is part of every store's format.

use std::collections::BTreeSet;
use std::time::SystemTime;

use bma_executor_rpc::json::to_json;
use bma_executor_rpc::time::from_micros;
use bma_executor_rpc::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};

use super::entry::{Record, as_timestamp};
use super::state::{Ledger, SessionState};

/// One item of the feed. It holds ids and no text. As JSON, its time is RFC 3339, and its kind's
/// members stand beside the others, under a `type` in snake case.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Change {
    /// What to go on after, once this change is dealt with.
    pub cursor: u64,
    /// The session.
    pub session_id: String,
    /// What happened.
    #[serde(flatten)]
    pub kind: ChangeKind,
    /// The session's state after this and whatever happened in the same instant, or `None` if it is
    /// deleted.
    pub state: Option<SessionState>,
    /// By the clock of the process that stored it.
    #[serde(serialize_with = "as_timestamp")]
    pub stored_at: SystemTime,
}

/// What a [`Change`] tells of.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
#[non_exhaustive]
pub enum ChangeKind {
    /// A turn started.
    TurnStarted {
        /// The turn.
        turn_id: String,
    },
    /// A turn ended, in whichever way.
    TurnEnded {
        /// The turn.
        turn_id: String,
    },
    /// An approval, a question or a custom tool call began to wait.
    WaitBegan {
        /// Its `interaction_id`, or the custom call's `tool_use_id`.
        id: String,
    },
    /// It was answered or withdrawn.
    WaitEnded {
        /// As when it began.
        id: String,
    },
    /// A message began to wait for its turn.
    MessageQueued {
        /// The message.
        input_id: String,
    },
    /// It started its turn, or was dropped.
    MessageLeftQueue {
        /// The message.
        input_id: String,
    },
    /// The session was deleted, and with it all that waited.
    Deleted,
    /// A kind that a later release wrote.
    #[serde(other)]
    Unknown,
}

#[derive(Serialize, Deserialize)]
struct StoredChange {
    session_id: String,
    #[serde(flatten)]
    kind: ChangeKind,
    state: Option<SessionState>,
    /// In microseconds since 1970.
    at: u64,
}

impl Change {
    pub(crate) fn from_json(cursor: u64, json: &str) -> Result<Self> {
        let StoredChange { session_id, kind, state, at } = serde_json::from_str(json)
            .map_err(|_| Error::new(ErrorKind::Storage, "a change in the feed is damaged"))?;
        Ok(Self { cursor, session_id, kind, state, stored_at: from_micros(at) })
    }
}

pub(crate) fn deletion(session_id: &str, now: u64) -> String {
    let session_id = session_id.to_owned();
    to_json(&StoredChange { session_id, kind: ChangeKind::Deleted, state: None, at: now })
}

/// The changes of a step that made `ledger` out of `earlier` and logged `records`.
pub(crate) fn between(
    session_id: &str,
    earlier: &Ledger,
    ledger: &Ledger,
    records: &[Record],
    now: u64,
) -> Vec<String> {
    let kinds = waits_only_in(earlier, ledger)
        .map(|id| ChangeKind::WaitEnded { id })
        .chain(
            queued_only_in(earlier, ledger)
                .map(|input_id| ChangeKind::MessageLeftQueue { input_id }),
        )
        .chain(records.iter().filter_map(change_of_turn))
        .chain(waits_only_in(ledger, earlier).map(|id| ChangeKind::WaitBegan { id }))
        .chain(
            queued_only_in(ledger, earlier).map(|input_id| ChangeKind::MessageQueued { input_id }),
        );
    let stored = |kind| {
        let session_id = session_id.to_owned();
        to_json(&StoredChange { session_id, kind, state: Some(ledger.state()), at: now })
    };
    kinds.map(stored).collect()
}

fn change_of_turn(record: &Record) -> Option<ChangeKind> {
    match record {
        Record::TurnStarted(turn) => {
            Some(ChangeKind::TurnStarted { turn_id: turn.turn_id.clone() })
        }
        Record::Event(stored) if stored.is_idle() => {
            Some(ChangeKind::TurnEnded { turn_id: stored.turn_id.clone() })
        }
        _ => None,
    }
}

fn waits_only_in(one: &Ledger, other: &Ledger) -> impl Iterator<Item = String> {
    let in_other: BTreeSet<_> = other.waits().unanswered_positions().collect();
    let waits = one.waits().unanswered().filter(move |(position, _)| !in_other.contains(position));
    waits.map(|(_, id)| id.to_owned())
}

fn queued_only_in(one: &Ledger, other: &Ledger) -> impl Iterator<Item = String> {
    let ids = one.queue().iter().map(|waiting| waiting.input_id());
    ids.filter(|id| !other.queue().has(id)).map(str::to_owned)
}
