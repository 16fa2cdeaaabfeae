//! Why a turn was cut short. It travels as a member of our own on the turn's idle event.

use bma_executor_protocol::types::AgentEvent;
use serde::{Deserialize, Serialize};

const MEMBER: &str = "end_cause";

/// What cut a turn short. As JSON it is in snake case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum EndCause {
    /// The application cancelled it.
    Canceled,
    /// It passed its deadline.
    Deadline,
    /// Its executor was shut down in good order.
    Shutdown,
    /// Its executor was out of reach for a whole lease.
    LeaseLost,
    /// The application abandoned it.
    Abandoned,
    /// Its session was closed or deleted.
    SessionClosed,
    /// Its executor came back without it, as after a crash.
    ExecutorRestarted,
    /// It lost its agent, and could go on with no other.
    NotResumed,
    /// An event, a message or an answer of it could not be delivered.
    Undeliverable,
}

/// Puts the cause on an idle event, and leaves any other as it is.
pub fn mark(mut event: AgentEvent, cause: EndCause) -> AgentEvent {
    if let AgentEvent::SessionStatusIdle(idle) = &mut event {
        // Only a member that the contract declares can be refused.
        let _ = idle.set_member(MEMBER, serde_json::json!(cause));
    }
    event
}

/// The cause that an idle event has.
pub fn read(event: &AgentEvent) -> Option<EndCause> {
    let AgentEvent::SessionStatusIdle(idle) = event else { return None };
    serde_json::from_value(idle.member(MEMBER)?).ok()
}
