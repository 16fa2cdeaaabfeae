//! When a session began and was last active, in microseconds since 1970. Part of every store's format.

use serde::{Deserialize, Serialize};

/// A time that moves costs the store an index entry, so within a turn it moves this often at most.
const GRAIN: u64 = 1_000_000;

/// Release 0.1 has neither, and drops both.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Times {
    #[serde(skip_serializing_if = "Option::is_none")]
    created_at: Option<u64>,
    active_at: u64,
}

impl Times {
    pub(crate) fn beginning(now: u64) -> Self {
        Self { created_at: Some(now), active_at: now }
    }

    /// Also tells a session from an earlier one of the same id.
    pub(crate) fn created_at(self) -> Option<u64> {
        self.created_at
    }

    pub(crate) fn active_at(self) -> u64 {
        self.active_at
    }

    /// After new entries, if that changes them. They are routine if they are events within a turn.
    pub(crate) fn after_entries(self, now: u64, are_routine: bool) -> Option<Self> {
        let is_due = now > self.active_at.saturating_add(if are_routine { GRAIN } else { 0 });
        is_due.then_some(Self { active_at: now, ..self })
    }
}
