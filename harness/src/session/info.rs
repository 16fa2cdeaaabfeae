//! What a list tells of one session.

use std::collections::BTreeMap;
use std::time::SystemTime;

use serde::Serialize;

use crate::ledger::entry::as_timestamp;
use crate::ledger::state::SessionState;

/// A session in a list. As JSON, its times are RFC 3339.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct SessionInfo {
    /// Its id.
    pub id: String,
    /// The executor that was last sent a turn for it, or `None` if there is none or its state cannot be
    /// read.
    pub owner: Option<String>,
    /// When it was first given a message, a label or a file, unless that was in a store of format 1.
    #[serde(serialize_with = "as_timestamp")]
    pub created_at: Option<SystemTime>,
    /// When its log last grew, or its labels changed. Within a turn this moves once a second. For a
    /// session that has not been used since its store had format 1, it is when the store was migrated.
    #[serde(serialize_with = "as_timestamp")]
    pub active_at: SystemTime,
    /// What it is doing.
    pub state: SessionState,
    /// Its labels.
    pub labels: BTreeMap<String, String>,
    /// How many messages are in its queue.
    pub queued_messages: usize,
    /// Whether a turn is open.
    pub has_open_turn: bool,
    /// Whether that turn has lost its agent, and goes on once an executor takes it up. As JSON it is left
    /// out unless true.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub waits_for_executor: bool,
    /// The length of its log.
    pub next_position: u64,
}
