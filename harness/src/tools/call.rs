//! One tool call, before it is sent and while it runs.

use std::sync::Arc;
use std::time::Duration;

use bma_executor_protocol::cases::Case;
use bma_executor_protocol::methods::ToolCancel;
use bma_executor_protocol::types::{
    ToolCallParams, ToolCancelParams, ToolPermission, ToolResultParams,
};
use bma_executor_rpc::ids::new_id;
use bma_executor_rpc::time::millis;
use bma_executor_rpc::{Error, ErrorExt, ErrorKind, Result, debug_as};
use tokio::sync::broadcast::error::RecvError;
use tokio::sync::broadcast::{self};

use crate::cluster::assignments::Call;
use crate::cluster::messages::CallMode;
use crate::cluster::remote::Remote;

/// A call that is yet to be made. It has an id, so making a clone of it again runs nothing twice.
#[derive(Clone, Debug)]
#[must_use]
pub struct ToolRequest(Result<ToolCallParams>);

impl ToolRequest {
    /// A call of the tool `T`: `ToolRequest::new::<tools::Read>(ReadInput::new("a.txt"))`.
    pub fn new<T: Case<ToolCallParams>>(input: T::Value) -> Self {
        Self::by_name(T::TAG, input)
    }

    /// A call as a model has asked for it. An input that is no `ToolInput` fails when the call is made.
    pub fn by_name(tool: &str, input: impl serde::Serialize) -> Self {
        let input = serde_json::to_value(input).and_then(serde_json::from_value);
        let input = input
            .map_err(|error| Error::caused(ErrorKind::Invalid, "that is no tool's input", error));
        Self(input.map(|input| ToolCallParams::new(input, "", tool.into(), new_id("call"))))
    }

    /// Replaces the id that the sdk made up, such as with the model's.
    pub fn with_id(mut self, tool_call_id: impl Into<String>) -> Self {
        if let Ok(params) = &mut self.0 {
            params.tool_call_id = tool_call_id.into();
        }
        self
    }

    /// Has the executor fail the call after this time.
    pub fn with_deadline(self, deadline: Duration) -> Self {
        Self(self.0.map(|params| params.with_deadline_ms(millis(deadline).max(1))))
    }

    /// Says under which permission it was approved.
    pub fn with_permission(self, permission: ToolPermission) -> Self {
        Self(self.0.map(|params| params.with_permission(permission)))
    }

    pub(super) fn into_params(mut self, session_id: &str) -> Result<ToolCallParams> {
        if let Ok(params) = &mut self.0 {
            session_id.clone_into(&mut params.session_id);
        }
        self.0
    }
}

/// A call under way. It keeps its session from being dropped. Dropping it does not cancel it.
#[must_use]
pub struct RunningTool {
    executor: Remote,
    ids: ToolCancelParams,
    call: Arc<Call>,
    notes: broadcast::Receiver<String>,
    _session: Arc<dyn Send + Sync>,
}

impl RunningTool {
    pub(super) fn new(
        executor: Remote,
        params: &ToolCallParams,
        call: Arc<Call>,
        session: Arc<dyn Send + Sync>,
    ) -> Self {
        let ids = ToolCancelParams::new(&params.session_id, &params.tool_call_id);
        Self { executor, ids, notes: call.notes(), call, _session: session }
    }

    /// The call's id.
    #[must_use]
    pub fn id(&self) -> &str {
        &self.ids.tool_call_id
    }

    /// The tool's next note on how far it is, or `None` once the call is over. Only the latest 32
    /// wait to be read. Cancel safe.
    pub async fn progress(&mut self) -> Option<String> {
        loop {
            tokio::select! {
                biased;
                note = self.notes.recv() => match note {
                    Err(RecvError::Lagged(_)) => {}
                    note => return note.ok(),
                },
                _ = self.call.outcome() => return None,
            }
        }
    }

    /// Asks the executor to stop it, and says whether it was running. Its result is then `canceled`.
    ///
    /// # Errors
    /// Those of [any call](crate::Executor), whose cancel safety this shares.
    pub async fn cancel(&self) -> Result<bool> {
        self.call.sent().await;
        Ok(self.executor.call::<ToolCancel>(&self.ids, CallMode::Plain).await?.canceled)
    }

    /// Waits for the result, through the executor's reconnects. A tool's own failure is a result
    /// too: see its `outcome` and `is_error`. Cancel safe.
    ///
    /// # Errors
    /// [`ErrorKind::OutcomeUnknown`] if the session ended first or its executor was lost: the call
    /// may have run, and is not sent again, to any executor that the session is assigned to later.
    /// [`ErrorKind::Stale`] for a repeat of a call whose
    /// result is no longer kept. After [`ErrorKind::Offline`], [`ErrorKind::Storage`], [`ErrorKind::Refused`] or
    /// [`ErrorKind::TooLarge`] it has not run, and its id is free.
    pub async fn result(&self) -> Result<ToolResultParams> {
        self.call.outcome().await.map(Arc::unwrap_or_clone)
    }
}

debug_as!(RunningTool, |it| id: it.id());
