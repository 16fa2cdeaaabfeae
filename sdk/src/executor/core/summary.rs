//! A summary that stands for the beginning of a conversation, and how the rest is told from it. Part of the
//! working log's format.

use std::collections::BTreeSet;

use bma_executor_rpc::compaction::Identity;
use bma_executor_rpc::ids::sha256_hex;
use bma_executor_rpc::usage::{USAGE_MEMBER, Usage};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::protocol::types::{SessionCompactResult, SessionHistoryEventType as Kind};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Summary {
    pub(crate) text: String,
    /// It counts the compactions that the harness has asked for, and not an agent's own.
    pub(crate) context_version: i64,
    pub(crate) last_input_id: String,
    /// The `bma_sequence` after which the history goes on.
    pub(crate) after: i64,
    pub(crate) origin: Origin,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Origin {
    /// The harness asked for it.
    Asked { identity: Identity, source_event_count: i64, usage: Usage },
    /// The agent made it in the middle of a turn.
    Turn { covered: Covered },
}

/// What a summary has of the turn in which it was made. An executor never learns the `bma_sequence` of
/// its running turn's events, so it counts them.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Covered {
    messages_and_calls: u64,
    /// By id, since the log has an input where it was accepted, and not where it was read.
    input_ids: BTreeSet<String>,
}

/// A result needs no counting: a history drops one whose call it lacks.
fn is_counted(kind: &Kind) -> bool {
    matches!(
        kind,
        Kind::AgentMessage | Kind::AgentToolUse | Kind::AgentCustomToolUse | Kind::AgentMcpToolUse
    )
}

impl Covered {
    pub(crate) fn add(&mut self, id: &str, kind: &Kind) {
        if *kind == Kind::UserMessage {
            self.input_ids.insert(id.to_owned());
        } else if is_counted(kind) {
            self.messages_and_calls += 1;
        }
    }

    /// Takes the turn's next event, and says whether the summary stands for it.
    pub(crate) fn passes_over(&mut self, id: &str, kind: &Kind) -> bool {
        if *kind == Kind::UserMessage {
            return self.input_ids.remove(id);
        }
        let is_covered = is_counted(kind) && self.messages_and_calls > 0;
        self.messages_and_calls -= u64::from(is_covered);
        is_covered
    }
}

impl Summary {
    pub(crate) fn covered(&self) -> Covered {
        match &self.origin {
            Origin::Turn { covered } => covered.clone(),
            Origin::Asked { .. } => Covered::default(),
        }
    }

    pub(crate) fn identity(&self) -> Option<&Identity> {
        match &self.origin {
            Origin::Asked { identity, .. } => Some(identity),
            Origin::Turn { .. } => None,
        }
    }

    pub(crate) fn receipt(&self) -> Option<SessionCompactResult> {
        let Origin::Asked { identity, source_event_count, usage } = &self.origin else {
            return None;
        };
        let mut receipt = SessionCompactResult::new(
            self.context_version,
            &identity.operation_id,
            identity.expected_context_version,
            &identity.session_id,
            *source_event_count,
            &self.text,
            sha256_hex(self.text.as_bytes()),
        );
        if !usage.is_empty() {
            receipt.set_member(USAGE_MEMBER, json!(usage)).ok()?;
        }
        Some(receipt)
    }
}
