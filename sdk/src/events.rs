//! Agent events as both ends frame them.

use crate::protocol::types::{
    AgentErrorInfo, AgentEvent, AgentInputBlock, ContentBlock, SessionErrorEvent,
    SessionStatusIdleEvent, StopReason, StopReasonType, TurnOutcome,
};

/// A member of our own, on a delta that could wait no longer for the events before it. The
/// protocol lets it overtake them; our harness drops it, to keep the agent's order.
pub(crate) const OVERTAKES: &str = "overtakes_events";

/// The reasons for which an executor ends a session unasked.
pub(crate) const EVICTED: &str = "evicted";
pub(crate) const LEASE_EXPIRED: &str = "lease_expired";

/// The results that the sdk gives a call which has none of its own.
pub(crate) const NEVER_RAN: &str = "The call was not allowed, and never ran.";
pub(crate) const OUTCOME_UNKNOWN: &str = "The call was interrupted, and its outcome is unknown.";

/// How our harness begins the `SessionEventResult` of an event that is stored.
pub(crate) const ACK_OPENING: &str = r#"{"accepted":true,"acked_sequence":"#;

/// The two events that end a turn as failed.
pub(crate) fn failure_events(code: &str, message: &str, stop: StopReasonType) -> [AgentEvent; 2] {
    let error = SessionErrorEvent::new(AgentErrorInfo::new(code).with_message(message));
    [error.into(), idle_event(stop, TurnOutcome::Failed)]
}

pub(crate) fn idle_event(stop: StopReasonType, outcome: TurnOutcome) -> AgentEvent {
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
    vec![ContentBlock::new(crate::protocol::types::ContentBlockType::Text).with_text(text)]
}
