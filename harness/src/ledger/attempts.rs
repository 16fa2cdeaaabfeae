//! The attempts to bring a user's answer or input to its agent. Part of every store's format.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// An executor that cannot read a larger request may just drop the connection, each time.
pub(crate) const LARGE_BYTES: usize = 1 << 20;
pub(crate) const MAX_ATTEMPTS_IF_LARGE: u32 = 3;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Attempts {
    first: Arc<str>,
    /// A step can run twice, and must not count twice.
    latest: Arc<str>,
    count: u32,
    is_large: bool,
}

/// Which attempt a call is. Only the first one's refusal proves that nothing was taken.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Ordinal {
    /// The ledger keeps no count for this call.
    Uncounted,
    First,
    Repeat,
}

impl Attempts {
    pub(crate) fn new(attempt: &str, bytes: usize) -> Self {
        Self {
            first: attempt.into(),
            latest: attempt.into(),
            count: 1,
            is_large: bytes > LARGE_BYTES,
        }
    }

    pub(crate) fn add(&mut self, attempt: &str) -> Ordinal {
        if *self.latest != *attempt {
            self.latest = attempt.into();
            self.count = self.count.saturating_add(1);
        }
        if *self.first == *attempt { Ordinal::First } else { Ordinal::Repeat }
    }

    pub(crate) fn is_only(&self, attempt: &str) -> bool {
        self.count == 1 && *self.first == *attempt
    }

    pub(crate) fn is_first_among(&self, attempts: &[Arc<str>]) -> bool {
        attempts.contains(&self.first)
    }

    pub(crate) fn are_used_up(&self) -> bool {
        self.is_large && self.count > MAX_ATTEMPTS_IF_LARGE
    }
}
