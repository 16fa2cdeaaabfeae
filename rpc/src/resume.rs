//! Members of our own, by which the two ends keep a resumed turn apart from its earlier runs. A peer
//! that does not know them ignores them.

/// On a `turn.start` that takes up an interrupted turn: a number that no earlier start of that turn
/// had. It tells an executor that still holds the turn to drop it and begin anew.
pub const RESUME_NUMBER: &str = "resume_number";

/// On a `working_log.append`: the turn that must be running for the entries to be stored. With no
/// entries, the append is refused as busy until the agent has been sent all that turn's inputs.
pub const APPENDING_TURN: &str = "turn_id";
