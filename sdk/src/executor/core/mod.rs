//! The executor's rules, as state machines with no I/O and no clock.

pub(super) mod admission;
pub(super) mod budget;
pub(super) mod history;
pub(super) mod journal;
pub(super) mod lease;
pub(super) mod outbox;
pub(super) mod replay;
pub(super) mod session;
pub(super) mod sessions;
pub(super) mod summary;
pub(super) mod tool_policy;
pub(super) mod turn_record;
pub(super) mod turn_settings;
