//! Values of an error's `data.reason` that our two ends give and act on.

/// A refusal of `turn.input` which proves that no earlier attempt was taken either.
pub const INPUT_NOT_TAKEN: &str = "input_not_taken";
/// A refusal of `turn.start` by an executor that will have no room again.
pub const SHUTTING_DOWN: &str = "shutting_down";
/// A message's settings are not those of the running turn.
pub const SETTINGS_DIFFER: &str = "settings_differ";
/// A refusal of a message or of a compaction, while the session's compaction is not settled.
pub const COMPACTING: &str = "compacting";
/// A refusal of a message that may only start a turn, while one is running.
pub const TURN_RUNNING: &str = "turn_running";
/// A refusal of a message by a session whose queue is at its bound.
pub const QUEUE_FULL: &str = "queue_full";
