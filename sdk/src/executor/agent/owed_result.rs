//! Makes sure that a tool call in the log is followed by its result.

use std::sync::atomic::{AtomicBool, Ordering};

use bma_executor_rpc::events::{NEVER_RAN, OUTCOME_UNKNOWN, text_content};
use bma_executor_rpc::ids::new_id;
use bma_executor_rpc::{ErrorKind, Result, check_params};

use super::link::TurnLink;
use crate::executor::core::history::PastToolResult;
use crate::executor::core::outbox::NewEvent;
use crate::executor::core::replay::RecordedCall;
use crate::executor::core::turn_record::result_id;
use crate::protocol::types::{AgentEvent, AgentMcpToolResultEvent, AgentToolResultEvent};

#[derive(Debug)]
pub(super) struct OwedResult {
    link: TurnLink,
    tool_use_id: String,
    is_of_mcp_tool: bool,
    unannounced: Option<NewEvent>,
    is_settled: bool,
    /// Whether it was asked for, by the user or by the guard, and has not been allowed.
    lacks_approval: AtomicBool,
}

impl OwedResult {
    pub(super) fn new(link: &TurnLink, call: &AgentEvent) -> Self {
        let tool_use_id = new_id("evt");
        Self {
            link: link.clone(),
            unannounced: Some(NewEvent::new(tool_use_id.clone(), call)),
            tool_use_id,
            is_of_mcp_tool: matches!(call, AgentEvent::AgentMcpToolUse(_)),
            is_settled: false,
            lacks_approval: AtomicBool::new(false),
        }
    }

    /// For a call that is in the log already.
    pub(super) fn recorded(link: &TurnLink, call: &RecordedCall) -> Self {
        Self {
            link: link.clone(),
            tool_use_id: call.id.clone(),
            is_of_mcp_tool: matches!(call.event, AgentEvent::AgentMcpToolUse(_)),
            unannounced: None,
            is_settled: call.result.is_some(),
            lacks_approval: AtomicBool::new(false),
        }
    }

    pub(super) fn link(&self) -> &TurnLink {
        &self.link
    }

    pub(super) fn call_id(&self) -> &str {
        &self.tool_use_id
    }

    pub(super) fn lacks_approval(&self) -> bool {
        self.lacks_approval.load(Ordering::Relaxed)
    }

    pub(super) fn set_lacks_approval(&self, lacks_approval: bool) {
        self.lacks_approval.store(lacks_approval, Ordering::Relaxed);
    }

    /// For a call whose result is not the agent's to emit.
    pub(super) fn waive(&mut self) {
        self.is_settled = true;
    }

    pub(super) async fn announce(&mut self) -> Result<()> {
        self.link.emit(&mut self.unannounced).await.inspect_err(|_| self.is_settled = true)
    }

    pub(super) fn event(&self) -> AgentToolResultEvent {
        AgentToolResultEvent::new(&self.tool_use_id)
    }

    pub(super) fn failure(&self, why: impl Into<String>) -> AgentToolResultEvent {
        self.event().with_content(text_content(why)).with_is_error(true)
    }

    /// The event of the kind that the call needs, and what a history makes of it.
    fn in_kind(&self, result: AgentToolResultEvent) -> (NewEvent, PastToolResult) {
        let id = result_id(&self.tool_use_id);
        if !self.is_of_mcp_tool {
            return (NewEvent::new(id, &result), PastToolResult::of_event(&result));
        }
        let mut of_mcp_tool = AgentMcpToolResultEvent::new(result.tool_use_id);
        of_mcp_tool.content = result.content;
        of_mcp_tool.is_error = result.is_error;
        (NewEvent::new(id, &of_mcp_tool), PastToolResult::of_mcp_event(&of_mcp_tool))
    }

    pub(super) async fn settle(&mut self, result: AgentToolResultEvent) -> Result<PastToolResult> {
        check_params(result.validate())?;
        let (event, past) = self.in_kind(result);
        if !std::mem::replace(&mut self.is_settled, true) {
            let emitted = self.link.emit_surely(event).await;
            // A result that was refused leaves the call open, so the drop closes it as failed.
            emitted.inspect_err(|error| self.is_settled = error.kind() != ErrorKind::TooLarge)?;
        }
        Ok(past)
    }
}

impl Drop for OwedResult {
    fn drop(&mut self) {
        if !self.is_settled && self.unannounced.is_none() {
            let why = if self.lacks_approval() { NEVER_RAN } else { OUTCOME_UNKNOWN };
            self.link.emit_now(self.in_kind(self.failure(why)).0);
        }
    }
}
