//! Which of the harness's sessions has each of the agent's, so that no two share one.

use std::collections::HashMap;

use agent_client_protocol::v1::schema::SessionId;
use bma_executor_sdk::executor::AgentError;
use bma_executor_sdk::protocol::types::JsonRpcErrorCode;

#[derive(Default)]
pub(crate) struct Owners {
    by_ref: HashMap<SessionId, String>,
    by_session: HashMap<String, SessionId>,
}

impl Owners {
    /// In place of what the session had.
    pub(crate) fn claim(
        &mut self,
        session_id: &str,
        id: Option<&SessionId>,
    ) -> Result<(), AgentError> {
        if id.and_then(|id| self.by_ref.get(id)).is_some_and(|owner| owner != session_id) {
            return Err(AgentError::protocol(
                JsonRpcErrorCode::CONFLICT,
                "another session has that conversation open",
            ));
        }
        if let Some(last) = self.by_session.remove(session_id) {
            self.by_ref.remove(&last);
        }
        if let Some(id) = id {
            self.by_ref.insert(id.clone(), session_id.to_owned());
            self.by_session.insert(session_id.to_owned(), id.clone());
        }
        Ok(())
    }
}
