//! The lock and the tasks that carry out what the cores decide.

pub(super) mod emitting;
pub(super) mod hooks;
pub(super) mod journal_writer;
pub(super) mod live_turn;
#[cfg(feature = "sqlite")]
pub(super) mod outbox_file;
pub(super) mod recording;
pub(super) mod references;
pub(super) mod session_call;
pub(super) mod table;
pub(super) mod turn_waits;
pub(super) mod turns;
