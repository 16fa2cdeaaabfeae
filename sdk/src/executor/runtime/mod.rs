//! The locks and the tasks that carry out what the cores decide.

pub(super) mod delivery;
#[cfg(feature = "sqlite")]
pub(super) mod disk;
pub(super) mod hooks;
pub(super) mod live_turn;
#[cfg(feature = "sqlite")]
pub(super) mod outbox_file;
pub(super) mod recording;
mod references;
pub(super) mod routes;
pub(super) mod turns;
