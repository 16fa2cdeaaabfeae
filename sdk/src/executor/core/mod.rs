//! The executor's rules, as state machines with no I/O and no clock.
#![cfg_attr(not(feature = "sqlite"), allow(dead_code))]

pub(super) mod admission;
pub(super) mod books;
pub(super) mod history;
pub(super) mod journal;
pub(super) mod lease;
pub(super) mod outbox;
pub(super) mod session;
pub(super) mod sessions;
