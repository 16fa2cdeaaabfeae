//! A session's present conversation, and how far it is from closed. Part of every store's format.

use std::sync::Arc;

use bma_executor_rpc::events::is_unasked_end;
use serde::{Deserialize, Serialize};

/// An event of a turn from before so many closes is refused.
const SEARCHED_CONVERSATIONS: u64 = 8;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Conversation {
    /// Turn ids count anew after each close, whoever asked for it.
    number: u64,
    stage: Stage,
    /// How often the application has closed it.
    #[serde(default, skip_serializing_if = "is_zero")]
    closes: u64,
    /// The position after the last close that the application asked for. Store format 1 lacks it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    history_start: Option<u64>,
    /// That of the last close that the application asked for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    close_reason: Option<Arc<str>>,
    /// The agent's name for it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    session_ref: Option<Arc<str>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Stage {
    #[default]
    Open,
    /// A close was sent, and has no answer.
    Closing {
        reason: Arc<str>,
        /// Unless there was more than one.
        only_attempt: Option<Arc<str>>,
    },
    /// At the application's word. The history begins anew.
    Closed,
    /// By the executor, as with its lease. The history goes on.
    Dropped,
}

/// Tells a conversation's working log from those of the conversations before it, deleted ones too.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct WorkingLogName {
    pub(crate) created_at: Option<u64>,
    pub(crate) closes: u64,
}

impl Stage {
    pub(crate) fn is_over(&self) -> bool {
        matches!(self, Self::Closed | Self::Dropped)
    }

    pub(crate) fn is_closing(&self) -> bool {
        matches!(self, Self::Closing { .. })
    }
}

fn is_zero(count: &u64) -> bool {
    *count == 0
}

fn turn_key(conversation: u64, turn_id: &str) -> String {
    format!("turn:{conversation}:{turn_id}")
}

impl Conversation {
    pub(crate) fn stage(&self) -> &Stage {
        &self.stage
    }

    pub(crate) fn closes(&self) -> u64 {
        self.closes
    }

    /// Whether an end for this reason tells of the last close again, as when the ack of its report was lost.
    pub(crate) fn is_echo_of_close(&self, reason: &str) -> bool {
        !is_unasked_end(reason) && self.close_reason.as_deref() == Some(reason)
    }

    pub(crate) fn set_stage(&mut self, stage: Stage) {
        self.stage = stage;
    }

    /// The key of the entry with which this turn starts.
    pub(crate) fn turn_key(&self, turn_id: &str) -> String {
        turn_key(self.number, turn_id)
    }

    /// The same, in this conversation and then in those before it.
    pub(crate) fn recent_turn_keys(&self, turn_id: &str) -> impl Iterator<Item = String> {
        (self.number.saturating_sub(SEARCHED_CONVERSATIONS)..=self.number)
            .rev()
            .map(move |number| turn_key(number, turn_id))
    }

    pub(crate) fn session_ref(&self) -> Option<&str> {
        self.session_ref.as_deref()
    }

    pub(crate) fn set_session_ref(&mut self, session_ref: Option<&str>) {
        self.session_ref = session_ref.map(Arc::from);
    }

    /// Where the history begins, unless only the log can tell.
    pub(crate) fn history_start(&self) -> Option<u64> {
        if self.number == 0 { Some(0) } else { self.history_start }
    }

    /// Keeps what the log has told, unless a close has settled it meanwhile.
    pub(crate) fn note_history_start(&mut self, position: u64) {
        self.history_start.get_or_insert(position);
    }

    /// `position` is that after the entry which says so.
    pub(crate) fn end(&mut self, position: u64) {
        if let Stage::Closing { reason, .. } = &self.stage {
            self.close_reason = Some(reason.clone());
            self.stage = Stage::Closed;
            self.closes += 1;
            self.history_start = Some(position);
            self.session_ref = None;
        } else {
            self.stage = Stage::Dropped;
            self.history_start = self.history_start();
        }
        self.number += 1;
    }
}
