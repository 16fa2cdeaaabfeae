//! Who did what, as a log holds it. Part of every store's format.

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// The member of a message that names its sender. An answer has the protocol's `responder`.
pub(crate) const ACTOR: &str = "actor_id";

/// Someone [named](crate::Session::by) asked to cancel a turn. Its last event says how it ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CancelRequest {
    /// The turn.
    pub turn_id: String,
    /// Who asked.
    pub actor_id: String,
}

/// The end of a [`SessionApproval`](crate::SessionApproval), other than by a close.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Revocation {
    /// The tool.
    pub tool_name: String,
    /// [Who](crate::Session::by) revoked it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub actor_id: Option<String>,
}

pub(crate) fn text_of(member: Option<Value>) -> Option<String> {
    serde_json::from_value(member?).ok()
}
