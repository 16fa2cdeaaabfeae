//! The approvals with the scope `session`, which answer later requests for the same tool. Part of
//! every store's format.

use bma_executor_rpc::events::MCP_SERVER_NAME;
use bma_executor_rpc::ids::is_valid_id;
use serde::{Deserialize, Serialize};

use super::audit::{Revocation, text_of};
use super::draft::Draft;
use super::entry::Record;
use bma_executor_protocol::types::{
    InteractionKind, InteractionOutcome, InteractionRequestParams, InteractionResponseParams,
    InteractionScope,
};

/// One more revokes the oldest.
const MAX_APPROVALS: usize = 64;

/// A tool that is allowed until the session is closed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SessionApproval {
    /// The tool.
    pub tool_name: String,
    /// Its MCP server, if the agent named one. Another server's tool of that name is not allowed by this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mcp_server_name: Option<String>,
    /// [Who](crate::Session::by) allowed it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub actor_id: Option<String>,
}

/// What a request asks to use.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Tool {
    name: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    server: Option<String>,
}

impl Tool {
    /// Unless the request is one that only a person may answer, each time.
    pub(crate) fn of(request: &InteractionRequestParams) -> Option<Self> {
        let lasts =
            request.scopes.as_ref().is_none_or(|it| it.contains(&InteractionScope::Session));
        let name = request.tool_name.clone().filter(|name| is_valid_id(name))?;
        let server = text_of(request.member(MCP_SERVER_NAME));
        let is_fit = request.kind == InteractionKind::Permission
            && server.as_deref().is_none_or(is_valid_id);
        (lasts && is_fit).then_some(Self { name, server })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Approvals(Vec<SessionApproval>);

impl Approvals {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn all(&self) -> &[SessionApproval] {
        &self.0
    }

    pub(crate) fn covers(&self, tool: &Tool) -> bool {
        self.0.iter().any(|it| it.tool_name == tool.name && it.mcp_server_name == tool.server)
    }

    /// Remembers an answer that has just been logged, if it is for the whole session.
    pub(crate) fn note(
        &mut self,
        answer: &InteractionResponseParams,
        tool: &Tool,
        draft: &mut Draft<'_>,
    ) {
        let lasts = answer.outcome == InteractionOutcome::Allow
            && answer.scope == Some(InteractionScope::Session);
        if !lasts || self.covers(tool) {
            return;
        }
        if let Some(oldest) = self.0.first().filter(|_| self.0.len() >= MAX_APPROVALS) {
            self.revoke(&oldest.tool_name.clone(), None, draft);
        }
        self.0.push(SessionApproval {
            tool_name: tool.name.clone(),
            mcp_server_name: tool.server.clone(),
            actor_id: answer.responder.as_ref().and_then(|responder| responder.actor_id.clone()),
        });
    }

    /// For the tools of this name, on whichever server. Says whether there was one.
    pub(crate) fn revoke(
        &mut self,
        tool_name: &str,
        actor_id: Option<&str>,
        draft: &mut Draft<'_>,
    ) -> bool {
        let revoked = self.0.extract_if(.., |approval| approval.tool_name == tool_name).count();
        if revoked > 0 {
            let actor_id = actor_id.map(str::to_owned);
            let revocation = Revocation { tool_name: tool_name.to_owned(), actor_id };
            draft.append(Record::ApprovalRevoked(revocation.into()), None);
        }
        revoked > 0
    }
}
