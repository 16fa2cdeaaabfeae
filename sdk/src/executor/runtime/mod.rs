//! The lock and the tasks that carry out what the cores decide.

mod compaction;
pub(super) mod context_log;
pub(super) mod emitting;
pub(super) mod hooks;
pub(super) mod journal_writer;
pub(super) mod live_turn;
mod opening;
#[cfg(feature = "sqlite")]
pub(super) mod outbox_file;
mod record_reader;
mod recorded_turn;
pub(super) mod recording;
pub(super) mod references;
pub(super) mod session_call;
pub(crate) mod spans;
pub(super) mod step_queue;
pub(super) mod table;
pub(super) mod turn_waits;
pub(super) mod turns;
