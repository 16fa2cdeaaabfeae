//! One call of a tool, from its handler to its result.

use std::sync::Arc;
use std::time::Duration;

use bma_executor_rpc::ErrorKind;
use bma_executor_rpc::events::text_content;
use bma_executor_rpc::json::to_json;
use bma_executor_rpc::time::millis;
use futures_util::future::BoxFuture;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::assigned::{Assigned, REFUSED};
use super::handler::{ToolContext, ToolError};
use crate::executor::handle::ClientHandle;
use crate::protocol::methods::ToolResult;
use crate::protocol::types::{
    ContentBlock, JsonRpcErrorCode as Code, ToolOutcome, ToolResultParams,
};

/// How long a handler that blocks may take to notice that it was dropped.
const UNWIND_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) type Work = BoxFuture<'static, Result<Vec<ContentBlock>, ToolError>>;
/// Takes its input as JSON. No code of the user's runs until the future is polled.
pub(super) type Tool = Box<dyn Fn(&str, ToolContext) -> Work + Send + Sync>;

/// `on_stop` is the call's signal, which is set by the time this returns.
pub(super) async fn run(
    work: Work,
    session: &Assigned,
    context: &ToolContext,
    on_stop: &CancellationToken,
    grace: Duration,
) -> ToolResultParams {
    let began = Instant::now();
    let mut task = None;
    let working = async {
        session.prepared().await;
        task.insert(AbortOnDropHandle::new(tokio::spawn(work))).await
    };
    let (ending, has_returned) = tokio::select! {
        biased;
        () = on_stop.cancelled() => (None, false),
        joined = working => (Some(joined.unwrap_or_else(|_| Err(ToolError::failed("the tool panicked")))), true),
        () = async { sleep_until(context.deadline().unwrap_or(began)).await }, if context.deadline().is_some() => {
            (Some(Err(ToolError::failed("the call passed its deadline"))), false)
        }
    };
    on_stop.cancel();
    if let Some(mut task) = task.filter(|_| !has_returned)
        && timeout(session.grace(grace), &mut task).await.is_err()
    {
        task.abort();
        let _ = timeout(UNWIND_TIMEOUT, task).await;
    }
    let (content, is_error, outcome) = match ending {
        None => (Vec::new(), false, ToolOutcome::Canceled),
        Some(Ok(content)) => (content, false, ToolOutcome::Succeeded),
        Some(Err(error)) if error.is_for_model() => {
            (text_content(error.to_string()), true, ToolOutcome::Succeeded)
        }
        Some(Err(error)) => (text_content(error.to_string()), true, ToolOutcome::Failed),
    };
    ToolResultParams::new(content, is_error, outcome, context.session_id(), context.tool_call_id())
        .with_duration_ms(millis(began.elapsed()))
}

pub(super) fn failed(session_id: &str, tool_call_id: &str, why: &str) -> Arc<ToolResultParams> {
    ToolResultParams::new(text_content(why), true, ToolOutcome::Failed, session_id, tool_call_id)
        .into()
}

/// Gives the result that was sent in the end, with its size.
pub(super) async fn deliver(
    client: &ClientHandle,
    session: &Assigned,
    mut result: Arc<ToolResultParams>,
) -> (Arc<ToolResultParams>, usize) {
    let mut limit = client.table().lock().sessions().budget().limits().max_event_bytes;
    loop {
        if let Err(violation) = result.validate() {
            result = failed(
                &result.session_id,
                &result.tool_call_id,
                &format!("the result cannot be sent: {violation}"),
            );
        }
        let mut bytes = to_json(&result).len();
        if bytes > limit {
            let why = format!("the result has {bytes} bytes, which is too large to send");
            result = failed(&result.session_id, &result.tool_call_id, &why);
            bytes = why.len();
        }
        match client.deliver::<ToolResult>(&result).await {
            Err(error)
                if limit > 0
                    && (error.kind() == ErrorKind::TooLarge
                        || error.code() == Some(Code::PAYLOAD_TOO_LARGE)) =>
            {
                limit = 0;
                continue;
            }
            Err(error) => {
                tracing::warn!(session_id = ?result.session_id, tool_call_id = ?result.tool_call_id, %error, "a tool's result was lost");
                (error.code() == Some(Code::SESSION_NOT_ACTIVE))
                    .then(|| session.stop(REFUSED, None));
            }
            Ok(_) => {}
        }
        return (result, bytes);
    }
}
