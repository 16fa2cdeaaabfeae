//! How an agent's own code fails.

use std::fmt;

use bma_executor_rpc::{Error, ErrorExt};

use crate::protocol::types::{AgentErrorCode, JsonRpcError, JsonRpcErrorCode};

/// Why an agent failed. `?` makes one of any error, and its text goes to the harness.
#[derive(Debug)]
pub struct AgentError {
    message: String,
    code: Option<AgentErrorCode>,
    rpc: Option<Box<JsonRpcError>>,
}

impl AgentError {
    /// A failure with no particular code.
    pub fn new(message: impl fmt::Display) -> Self {
        Self { message: message.to_string(), code: None, rpc: None }
    }

    /// Sets the type of the turn's `session.error` event.
    #[must_use]
    pub fn with_code(mut self, code: AgentErrorCode) -> Self {
        self.code = Some(code);
        self
    }

    /// A refusal by `open_turn` or `close_session`, which the harness gets under this code.
    pub fn protocol(code: JsonRpcErrorCode, message: impl Into<String>) -> Self {
        Error::refused(code, message).into()
    }

    /// The type of the turn's `session.error` event.
    #[must_use]
    pub fn code(&self) -> AgentErrorCode {
        self.code.clone().unwrap_or(AgentErrorCode::AgentError)
    }

    pub(super) fn into_refusal(self) -> Error {
        match self.rpc {
            Some(error) => (*error).into(),
            None => Error::refused(JsonRpcErrorCode::INTERNAL_ERROR, self.message),
        }
    }
}

impl<E: Into<Box<dyn std::error::Error + Send + Sync>>> From<E> for AgentError {
    fn from(error: E) -> Self {
        let error = error.into();
        let rpc = error.downcast_ref::<Error>().and_then(Error::rpc_error).cloned().map(Box::new);
        Self { message: error.to_string(), code: None, rpc }
    }
}

impl fmt::Display for AgentError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}
