//! The harness's account of one session, with no I/O and no clock. A step changes the ledger and
//! drafts entries, and the two are then committed together.

pub(super) mod answers;
pub(super) mod attempts;
pub(super) mod calls;
pub(super) mod compaction;
pub(super) mod compaction_calls;
pub(super) mod conversation;
pub(super) mod digest;
pub(super) mod draft;
pub(super) mod entry;
pub(super) mod files;
pub(super) mod history;
mod inputs;
mod numbering;
pub(super) mod owner;
pub(super) mod reports;
pub(super) mod resumable;
pub(super) mod resume;
pub(super) mod state;
pub(super) mod times;
pub(super) mod turns;
mod upgrade;
pub(super) mod waits;
pub(super) mod working_log;

pub(super) mod approvals;
pub(super) mod audit;
pub(super) mod changes;
pub(super) mod ending;
pub(super) mod labels;
pub(super) mod listings;
pub(super) mod queue;
pub(super) mod queue_records;
#[cfg(test)]
mod tests;

pub(crate) mod notes;
