//! Finds the call that an event answers.

use std::time::Duration;

use bma_executor_sdk::harness::{Entry, Record, Session};
use bma_executor_sdk::protocol::types::{AgentEvent, InteractionKind, InteractionRequestParams};
use tokio::time::timeout;

use crate::error::{ApiError, Result};
use crate::story::{Backwards, call_id_of};

/// An agent emits a call first, and asks for its approval a moment later.
const REQUEST_PATIENCE: Duration = Duration::from_secs(10);

pub(super) enum Waiting {
    Approval { interaction_id: String },
    Question { interaction_id: String },
    CustomTool { call_id: String },
}

impl From<&InteractionRequestParams> for Waiting {
    fn from(request: &InteractionRequestParams) -> Self {
        let interaction_id = request.interaction_id.clone();
        match request.kind {
            InteractionKind::Question => Self::Question { interaction_id },
            _ => Self::Approval { interaction_id },
        }
    }
}

pub(super) async fn find(session: &Session, call_id: &str) -> Result<Waiting> {
    let pending = session.pending().await?;
    if let Some(request) =
        pending.interactions.iter().find(|request| call_id_of(request) == call_id)
    {
        return Ok(request.into());
    }
    if pending.custom_tools.iter().any(|(id, _)| id == call_id) {
        return Ok(Waiting::CustomTool { call_id: call_id.to_owned() });
    }
    if may_yet_be_asked(session, pending.next_position, call_id).await?
        && let Ok(Some(waiting)) =
            timeout(REQUEST_PATIENCE, coming_request(session, pending.next_position, call_id)).await
    {
        return Ok(waiting);
    }
    Err(ApiError::invalid("no call with that id waits for an answer"))
}

async fn may_yet_be_asked(session: &Session, position: u64, call_id: &str) -> Result<bool> {
    let mut earlier = Backwards::before(session, position);
    while let Some(entry) = earlier.next().await?
        && !settles(&entry, call_id)
    {
        if let Record::Event(stored) = &entry.record
            && stored.event_id == call_id
        {
            return Ok(matches!(
                stored.event,
                AgentEvent::AgentToolUse(_) | AgentEvent::AgentMcpToolUse(_)
            ));
        }
    }
    Ok(false)
}

async fn coming_request(session: &Session, position: u64, call_id: &str) -> Option<Waiting> {
    let mut updates = session.subscribe(position);
    loop {
        let update = updates.next().await?;
        if let Some(entry) = update.entry()
            && settles(entry, call_id)
        {
            let Record::Interaction(request) = &entry.record else { return None };
            return Some(request.as_ref().into());
        }
    }
}

/// Whether no request for the call can come after this entry.
fn settles(entry: &Entry, call_id: &str) -> bool {
    match (&entry.record, entry.event()) {
        (Record::Interaction(request) | Record::AllowedBySession(request), _) => {
            call_id_of(request) == call_id
        }
        (_, Some(AgentEvent::AgentToolResult(result))) => result.tool_use_id == call_id,
        (_, Some(AgentEvent::AgentMcpToolResult(result))) => result.mcp_tool_use_id == call_id,
        _ => entry.turn_outcome().is_some(),
    }
}
