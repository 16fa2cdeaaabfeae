//! Agent events as both ends frame them.

use bma_executor_protocol::types::{
    AgentErrorInfo, AgentEvent, AgentInputBlock, ContentBlock, ContentBlockType, SessionErrorEvent,
    SessionStatusIdleEvent, StopReason, StopReasonType, TurnOutcome,
};

/// A member of our own, on a delta that could wait no longer for the events before it. The
/// protocol lets it overtake them; our harness drops it, to keep the agent's order.
pub const OVERTAKES: &str = "overtakes_events";

/// A member of our own, on a permission request for a tool of an MCP server.
pub const MCP_SERVER_NAME: &str = "mcp_server_name";

/// The reason of a session that an executor ends unasked, to make room.
pub const EVICTED: &str = "evicted";
/// The reason of one that it ends with its lease.
pub const LEASE_EXPIRED: &str = "lease_expired";

/// Whether an executor gives this reason for a session's end when nobody has asked it.
pub fn is_unasked_end(reason: &str) -> bool {
    reason == EVICTED || reason == LEASE_EXPIRED
}

/// The result that the sdk gives a call which has none of its own, and was not allowed.
pub const NEVER_RAN: &str = "The call was not allowed, and never ran.";
/// The result that it gives any other such call.
pub const OUTCOME_UNKNOWN: &str =
    "The call was interrupted, and its outcome is unknown (outcome_unknown).";

/// The two events that end a turn as failed.
pub fn failure_events(code: &str, message: &str, stop: StopReasonType) -> [AgentEvent; 2] {
    let error = SessionErrorEvent::new(AgentErrorInfo::new(code).with_message(message));
    [error.into(), idle_event(stop, TurnOutcome::Failed)]
}

/// The event that ends a turn.
pub fn idle_event(stop: StopReasonType, outcome: TurnOutcome) -> AgentEvent {
    SessionStatusIdleEvent::new(StopReason::new(stop), outcome).into()
}

/// The text of a list of content or input blocks.
pub trait BlockText: sealed::Sealed {
    /// The text blocks, a line apart. Other blocks are left out.
    fn text(&self) -> String;
}

mod sealed {
    pub trait Sealed {}
    impl Sealed for [super::ContentBlock] {}
    impl Sealed for [super::AgentInputBlock] {}
}

impl BlockText for [ContentBlock] {
    fn text(&self) -> String {
        self.iter().filter_map(|block| block.text.as_deref()).collect::<Vec<_>>().join("\n")
    }
}

impl BlockText for [AgentInputBlock] {
    fn text(&self) -> String {
        self.iter().filter_map(|block| block.text.as_deref()).collect::<Vec<_>>().join("\n")
    }
}

/// Content of one text block, for a message or a tool's result.
pub fn text_content(text: impl Into<String>) -> Vec<ContentBlock> {
    vec![ContentBlock::new(ContentBlockType::Text).with_text(text)]
}
