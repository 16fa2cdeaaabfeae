//! What a log holds of its queue. Part of every store's format.

use serde::{Deserialize, Serialize};

use bma_executor_protocol::types::{AgentInputBlock, AgentTurnConfig};

/// A message that waits for a turn of its own.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct QueuedMessage {
    /// Its id, which its [`Record::Input`](crate::Record::Input) will have too.
    pub input_id: String,
    /// The turn that it will start.
    pub turn_id: String,
    /// What it says.
    pub input: Vec<AgentInputBlock>,
    /// The config of its turn.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub config: Option<Box<AgentTurnConfig>>,
    /// How long its turn may take, from its start.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deadline_ms: Option<i64>,
    /// [Who sent it](crate::Session::by).
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub actor_id: Option<String>,
    /// The trace that its turn is part of.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub traceparent: Option<String>,
}

/// A message that left the queue and reached no agent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct DroppedMessage {
    /// The message.
    pub input_id: String,
    /// Why.
    pub cause: DropCause,
    /// [Who](crate::Session::by) withdrew it, or closed or deleted the session.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub actor_id: Option<String>,
}

/// Why a message was dropped. As JSON, its `type` is in snake case.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
#[non_exhaustive]
pub enum DropCause {
    /// It was [withdrawn](crate::Session::withdraw).
    Withdrawn,
    /// The session was closed.
    SessionClosed,
    /// The session was being deleted.
    SessionDeleted,
    /// Only its sender had its metadata or its pool's filter, and no longer waits.
    SenderGone,
    /// The executor or the platform refused it for good.
    Refused {
        /// What that said.
        message: String,
    },
}

impl DroppedMessage {
    pub(crate) fn new(input_id: &str, cause: DropCause, actor_id: Option<&str>) -> Self {
        Self { input_id: input_id.to_owned(), cause, actor_id: actor_id.map(str::to_owned) }
    }
}
