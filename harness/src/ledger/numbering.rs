//! How far a session's events are acked. Part of every store's format.

use serde::{Deserialize, Serialize};

/// An executor remembers 1,024 turns, and a turn has three entries at least.
const REMEMBERED_ENTRIES: u64 = 3 * 1024;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Numbering {
    /// Sequences and event ids count within an epoch.
    epoch: u64,
    /// The highest sequence that is stored.
    acked: i64,
    /// The owner may have forgotten the turns that started before this position.
    remembered_from: u64,
}

impl Numbering {
    pub(crate) fn epoch(self) -> u64 {
        self.epoch
    }

    pub(crate) fn acked(self) -> i64 {
        self.acked
    }

    pub(crate) fn ack_next(&mut self) -> i64 {
        self.acked += 1;
        self.acked
    }

    /// For an owner that holds nothing of what the log has before `position`.
    pub(crate) fn begin_epoch(&mut self, position: u64) {
        *self = Self { epoch: self.epoch + 1, acked: 0, remembered_from: position };
    }

    pub(crate) fn forget_turns_before(&mut self, position: u64) {
        self.remembered_from = position;
    }

    /// Whether the owner surely remembers a turn that started there, in a log of this length.
    pub(crate) fn is_remembered(self, started_at: u64, length: u64) -> bool {
        started_at >= self.remembered_from
            && length.saturating_sub(started_at) <= REMEMBERED_ENTRIES
    }
}
