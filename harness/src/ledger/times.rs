//! When a session began and was last active, in microseconds since 1970. Part of every store's format.

use serde::{Deserialize, Serialize};

/// A time that moves costs the store an index entry, so within a turn it moves this often at most.
const GRAIN: u64 = 1_000_000;

/// A session from a store of format 1 has neither.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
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

    /// After new entries, if that changes them.
    pub(crate) fn after_entries(self, now: u64) -> Option<Self> {
        (now > self.active_at).then_some(Self { active_at: now, ..self })
    }

    /// The same, for events within a turn.
    pub(crate) fn after_routine_entries(self, now: u64) -> Option<Self> {
        if now > self.active_at.saturating_add(GRAIN) { self.after_entries(now) } else { None }
    }
}
