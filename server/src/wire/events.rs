//! The events that a client reads.

use bma_executor_sdk::protocol::types::{
    AgentErrorInfo, AgentEvent, ContentBlock, EvaluatedPermission, EvaluatedPermissionType,
    StopReasonType,
};
use jiff::Timestamp;
use serde::Serialize;
use serde_json::{Map, Value};

use super::blocks::Block;
use super::user_events::UserEvent;

/// The client's types of error that need no member which ours lack.
const KNOWN_ERRORS: [&str; 4] = [
    "billing_error",
    "model_overloaded_error",
    "model_rate_limited_error",
    "model_request_failed_error",
];

#[derive(Clone, Serialize)]
pub(crate) struct Event {
    pub(crate) id: String,
    pub(crate) processed_at: Option<Timestamp>,
    #[serde(flatten)]
    pub(crate) body: Body,
}

#[derive(Clone, Serialize)]
#[serde(tag = "type")]
pub(crate) enum Body {
    #[serde(rename = "agent.message")]
    Message { content: Vec<Block> },
    #[serde(rename = "agent.thinking")]
    Thinking,
    #[serde(rename = "agent.tool_use")]
    ToolUse(Call),
    #[serde(rename = "agent.tool_result")]
    ToolResult { tool_use_id: String, content: Option<Vec<Block>>, is_error: Option<bool> },
    #[serde(rename = "agent.mcp_tool_use")]
    McpToolUse {
        mcp_server_name: String,
        #[serde(flatten)]
        call: Call,
    },
    #[serde(rename = "agent.mcp_tool_result")]
    McpToolResult { mcp_tool_use_id: String, content: Option<Vec<Block>>, is_error: Option<bool> },
    #[serde(rename = "agent.custom_tool_use")]
    CustomToolUse(Call),
    #[serde(rename = "agent.thread_context_compacted")]
    Compacted,
    #[serde(rename = "session.error")]
    Error { error: Failure },
    #[serde(rename = "session.status_running")]
    Running,
    #[serde(rename = "session.status_idle")]
    Idle { stop_reason: StopReason },
    #[serde(rename = "session.status_terminated")]
    Terminated,
    #[serde(rename = "session.deleted")]
    Deleted,
    #[serde(untagged)]
    User(UserEvent),
}

#[derive(Clone, Serialize)]
pub(crate) struct Call {
    pub(crate) name: String,
    pub(crate) input: Map<String, Value>,
    pub(crate) evaluated_permission: Option<EvaluatedPermissionType>,
}

#[derive(Clone, Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub(crate) enum StopReason {
    EndTurn,
    RetriesExhausted,
    RequiresAction { event_ids: Vec<String> },
}

#[derive(Clone, Serialize)]
pub(crate) struct Failure {
    #[serde(rename = "type")]
    kind: &'static str,
    message: String,
    retry_status: Exhausted,
}

/// The turn is over, and the session takes the next message.
#[derive(Clone, Serialize)]
#[serde(tag = "type", rename = "exhausted")]
struct Exhausted {}

impl Failure {
    pub(crate) fn unknown(message: &str) -> Self {
        Self { kind: "unknown_error", message: message.to_owned(), retry_status: Exhausted {} }
    }

    fn of(error: &AgentErrorInfo) -> Self {
        let failure = Self::unknown(error.message.as_ref().unwrap_or(&error.type_));
        let known = KNOWN_ERRORS.into_iter().find(|kind| *kind == error.type_);
        Self { kind: known.unwrap_or(failure.kind), ..failure }
    }
}

impl Call {
    fn new(
        name: &str,
        input: &Map<String, Value>,
        permission: Option<&EvaluatedPermission>,
    ) -> Self {
        use EvaluatedPermissionType::{Allow, Ask, Deny};
        let permission = permission.map(|it| it.type_.clone());
        let evaluated_permission = permission.filter(|it| matches!(it, Allow | Ask | Deny));
        Self { name: name.to_owned(), input: input.clone(), evaluated_permission }
    }
}

fn result_content(blocks: Option<&[ContentBlock]>) -> Option<Vec<Block>> {
    Some(blocks?.iter().map(Block::of_result).collect())
}

impl Body {
    /// There is none for a type of a later revision.
    pub(crate) fn of(event: &AgentEvent) -> Option<Self> {
        Some(match event {
            AgentEvent::AgentMessage(it) => {
                Self::Message { content: it.content.iter().map(Block::text_of).collect() }
            }
            AgentEvent::AgentThinking(_) => Self::Thinking,
            AgentEvent::AgentToolUse(it) => {
                Self::ToolUse(Call::new(&it.name, &it.input, it.evaluated_permission.as_deref()))
            }
            AgentEvent::AgentToolResult(it) => Self::ToolResult {
                tool_use_id: it.tool_use_id.clone(),
                content: result_content(it.content.as_deref()),
                is_error: it.is_error,
            },
            AgentEvent::AgentMcpToolUse(it) => Self::McpToolUse {
                mcp_server_name: it.mcp_server_name.clone(),
                call: Call::new(&it.name, &it.input, it.evaluated_permission.as_deref()),
            },
            AgentEvent::AgentMcpToolResult(it) => Self::McpToolResult {
                mcp_tool_use_id: it.mcp_tool_use_id.clone(),
                content: result_content(it.content.as_deref()),
                is_error: it.is_error,
            },
            AgentEvent::AgentCustomToolUse(it) => {
                Self::CustomToolUse(Call::new(&it.name, &it.input, None))
            }
            AgentEvent::SessionError(it) => Self::Error { error: Failure::of(&it.error) },
            AgentEvent::SessionStatusRunning(_) => Self::Running,
            AgentEvent::SessionStatusIdle(it)
                if it.stop_reason.type_ == StopReasonType::RetriesExhausted =>
            {
                Self::Idle { stop_reason: StopReason::RetriesExhausted }
            }
            AgentEvent::SessionStatusIdle(_) => Self::Idle { stop_reason: StopReason::EndTurn },
            _ => return None,
        })
    }

    pub(crate) fn type_name(&self) -> &'static str {
        match self {
            Self::Message { .. } => "agent.message",
            Self::Thinking => "agent.thinking",
            Self::ToolUse(_) => "agent.tool_use",
            Self::ToolResult { .. } => "agent.tool_result",
            Self::McpToolUse { .. } => "agent.mcp_tool_use",
            Self::McpToolResult { .. } => "agent.mcp_tool_result",
            Self::CustomToolUse(_) => "agent.custom_tool_use",
            Self::Compacted => "agent.thread_context_compacted",
            Self::Error { .. } => "session.error",
            Self::Running => "session.status_running",
            Self::Idle { .. } => "session.status_idle",
            Self::Terminated => "session.status_terminated",
            Self::Deleted => "session.deleted",
            Self::User(event) => event.type_name(),
        }
    }
}
