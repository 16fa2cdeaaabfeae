//! The events that a client sends.

use serde::{Deserialize, Serialize};

use super::blocks::Block;

#[derive(Clone, Deserialize, Serialize)]
#[serde(tag = "type", deny_unknown_fields)]
pub(crate) enum UserEvent {
    #[serde(rename = "user.message")]
    Message { content: Vec<Block> },
    #[serde(rename = "user.interrupt")]
    Interrupt {},
    #[serde(rename = "user.tool_confirmation")]
    ToolConfirmation { tool_use_id: String, result: Decision, deny_message: Option<String> },
    #[serde(rename = "user.custom_tool_result")]
    CustomToolResult {
        custom_tool_use_id: String,
        content: Option<Vec<Block>>,
        is_error: Option<bool>,
    },
}

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Decision {
    Allow,
    Deny,
}

impl UserEvent {
    pub(crate) fn type_name(&self) -> &'static str {
        match self {
            Self::Message { .. } => "user.message",
            Self::Interrupt {} => "user.interrupt",
            Self::ToolConfirmation { .. } => "user.tool_confirmation",
            Self::CustomToolResult { .. } => "user.custom_tool_result",
        }
    }

    /// The id of the call, if it is an answer.
    pub(crate) fn call_id(&self) -> Option<&str> {
        match self {
            Self::ToolConfirmation { tool_use_id: id, .. }
            | Self::CustomToolResult { custom_tool_use_id: id, .. } => Some(id),
            Self::Message { .. } | Self::Interrupt {} => None,
        }
    }
}
