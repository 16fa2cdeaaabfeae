//! What a tool's author touches.

use std::fmt;
use std::sync::Arc;

use bma_executor_rpc::debug_as;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::executor::handle::ClientHandle;
use crate::protocol::cases::Case;
use crate::protocol::methods::ToolProgress;
use crate::protocol::types::{
    ContentBlock, SessionAssignParams, ToolCallParams, ToolProgressParams,
};

/// A closure that serves the tool `T`: `|input, call| async move { Ok(content) }`. Every closure of
/// that shape has this trait.
///
/// On a cancel, a deadline or the end of its session, the future is dropped at its next `await`, or
/// after [`Client::cancel_grace`](crate::executor::Client::cancel_grace). A panic fails that call alone.
pub trait ToolHandler<T: Case<ToolCallParams>>:
    Fn(T::Value, ToolContext) -> Self::Answer + Send + Sync + 'static
{
    /// The closure's future.
    type Answer: Future<Output = Result<Vec<ContentBlock>, ToolError>> + Send + 'static;
}

impl<T: Case<ToolCallParams>, H, F> ToolHandler<T> for H
where
    H: Fn(T::Value, ToolContext) -> F + Send + Sync + 'static,
    F: Future<Output = Result<Vec<ContentBlock>, ToolError>> + Send + 'static,
{
    type Answer = F;
}

/// Optional work around each assigned session. Write the methods as `async fn`. Each runs in a task
/// of its own.
pub trait ToolSessionHooks: Send + Sync + 'static {
    /// Makes what the session needs, such as its folder and its MCP servers. The harness is told
    /// that the session is ready once this returns. It is dropped if the session ends first.
    ///
    /// # Errors
    /// An error ends the session, with its text in the reason.
    fn prepare(
        &self,
        assignment: &SessionAssignParams,
    ) -> impl Future<Output = Result<(), ToolError>> + Send {
        let _ = assignment;
        async { Ok(()) }
    }

    /// Frees all that, after the session's last call, and also after a `prepare` that did not
    /// finish. It has 30 seconds. `reason` is the harness's, or `completed`, `deadline`,
    /// `lease_expired`, `shutdown`, `refused` or that of a failed `prepare`.
    fn release(&self, session_id: &str, reason: &str) -> impl Future<Output = ()> + Send {
        let _ = (session_id, reason);
        async {}
    }
}

/// One call of a tool. Clones are for work that it spawns, and dropping one does nothing.
#[derive(Clone)]
pub struct ToolContext {
    client: ClientHandle,
    assignment: Arc<SessionAssignParams>,
    tool_call_id: Arc<str>,
    deadline: Option<Instant>,
    on_stop: CancellationToken,
}

impl ToolContext {
    pub(super) fn new(
        client: ClientHandle,
        assignment: Arc<SessionAssignParams>,
        tool_call_id: Arc<str>,
        deadline: Option<Instant>,
        on_stop: CancellationToken,
    ) -> Self {
        Self { client, assignment, tool_call_id, deadline, on_stop }
    }

    /// The session's id.
    #[must_use]
    pub fn session_id(&self) -> &str {
        &self.assignment.session_id
    }

    /// The call's id.
    #[must_use]
    pub fn tool_call_id(&self) -> &str {
        &self.tool_call_id
    }

    /// The session's latest `session.assign` at the time of the call, with its metadata.
    #[must_use]
    pub fn assignment(&self) -> &SessionAssignParams {
        &self.assignment
    }

    /// When the call fails for being late, if the harness has set a time.
    #[must_use]
    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// Sends a note on how far it is, cut at 8,000 characters. It is dropped while the client is
    /// offline or behind, and once the call has stopped.
    pub fn progress(&self, message: &str) {
        if let Some(peer) = self.client.uplink().peer().filter(|_| !self.is_stopped()) {
            let message = format!("{message:.8000}");
            peer.try_notify::<ToolProgress>(&ToolProgressParams::new(
                message,
                self.session_id(),
                self.tool_call_id(),
            ));
        }
    }

    /// Whether the call is over: cancelled, late, returned, or ended with its session.
    #[must_use]
    pub fn is_stopped(&self) -> bool {
        self.on_stop.is_cancelled()
    }

    /// Completes once [it is](Self::is_stopped). Cancel safe.
    pub async fn stopped(&self) {
        self.on_stop.cancelled().await;
    }
}

debug_as!(ToolContext, |it| session_id: it.session_id(), tool_call_id: it.tool_call_id);

/// Why a tool gave no content. `?` makes a failure of any error. Its text goes to the harness.
#[derive(Debug)]
pub struct ToolError {
    message: String,
    is_for_model: bool,
}

impl ToolError {
    /// The tool worked, and the model asked for something wrong: `succeeded`, with `is_error`.
    pub fn for_model(message: impl fmt::Display) -> Self {
        Self { message: message.to_string(), is_for_model: true }
    }

    /// The tool itself failed: `failed`.
    pub fn failed(message: impl fmt::Display) -> Self {
        Self { message: message.to_string(), is_for_model: false }
    }

    /// Whether it was made by [`Self::for_model`].
    #[must_use]
    pub fn is_for_model(&self) -> bool {
        self.is_for_model
    }
}

impl<E: Into<Box<dyn std::error::Error + Send + Sync>>> From<E> for ToolError {
    fn from(error: E) -> Self {
        Self::failed(error.into())
    }
}

impl fmt::Display for ToolError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}
