//! Follows an assigned session's executor through its reconnects, and sends it the calls.

use std::sync::Arc;

use bma_executor_protocol::methods::ToolCall;
use bma_executor_protocol::types::{JsonRpcErrorCode as Code, ToolCallParams};
use bma_executor_rpc::json::decode;
use bma_executor_rpc::sync::until;
use bma_executor_rpc::time::Backoff;
use bma_executor_rpc::{Error, ErrorExt, ErrorKind, Result};
use tokio::time::{sleep, timeout};

use super::registration::Registration;
use crate::cluster::assignments::{Assignment, Call, Phase};
use crate::cluster::members::Holder;
use crate::cluster::messages::{CallMode, Question};
use crate::cluster::remote::Remote;

fn generation(executor: &Remote) -> Option<u64> {
    executor.presence().map(|presence| presence.generation)
}

/// The generation of the executor's connection, and whether that registered with the session.
async fn listing(executor: &Remote, session_id: &str) -> Result<(u64, bool)> {
    let members = executor.members();
    loop {
        members.wait_for(executor.id()).await?;
        match members.locate(executor.id()) {
            Some((Holder::This(connection), it)) => {
                return Ok((it.generation, connection.caller(session_id).listed_session));
            }
            Some((Holder::Other(peer), it)) => {
                let question = Question::IsListed(executor.id().into(), session_id.into());
                if let Ok(asked) =
                    members.fleet().ask(peer, question, members.settings().request_timeout)
                    && let Ok(answer) = asked.await
                {
                    return Ok((it.generation, decode(answer.get())?));
                }
            }
            None => {}
        }
        sleep(Backoff::RETRY.delay(0)).await;
    }
}

/// From the executor's acceptance on. Ends when it has lost the session, with the reason.
pub(super) async fn until_lost(executor: &Remote, session_id: &str) -> &'static str {
    let members = executor.members();
    let mut known = generation(executor);
    loop {
        until(members.fleet().on_change(), || known.is_none() || generation(executor) != known)
            .await;
        match timeout(members.settings().lease, listing(executor, session_id)).await {
            // Only the way to it was gone.
            Ok(Ok((now, is_listed))) if is_listed || Some(now) == known => known = Some(now),
            Ok(Ok(_)) => return "the executor came back without the session",
            _ => return "the executor is gone",
        }
    }
}

/// A call that went unacked is sent again, but only to an executor that has held the session since
/// before it was first sent. That one knows the id if the call has run.
pub(super) async fn send(
    executor: Remote,
    assignment: Arc<Assignment>,
    registration: Arc<Registration>,
    call: Arc<Call>,
    params: ToolCallParams,
) {
    let id: Arc<str> = params.tool_call_id.as_str().into();
    let first = generation(&executor);
    match registration.note_call(&id).await {
        Ok(true) => {}
        Ok(false) => {
            let why = "the call was sent under an earlier assignment, and may have run";
            return assignment.give_up_call(&id, &Error::new(ErrorKind::OutcomeUnknown, why));
        }
        Err(error) => return assignment.withdraw_call(&id, error),
    }
    let attempts = async {
        let mut failures = 0_u32;
        loop {
            let sending = executor.call::<ToolCall>(&params, CallMode::Plain);
            let (answer, ()) = tokio::join!(biased; sending, async { call.mark_sent() });
            let error = match answer {
                Ok(ack) if ack.accepted => return,
                Ok(_) => Error::busy("the call was not accepted"),
                Err(error) => error,
            };
            let is_in_doubt = failures > 0
                || matches!(error.kind(), ErrorKind::OutcomeUnknown | ErrorKind::Protocol);
            if !is_in_doubt {
                assignment.note_settled(&id);
                assignment.withdraw_call(&id, error.clone());
            }
            if error.code() == Some(Code::SESSION_NOT_ACTIVE) {
                return assignment.lose("the executor no longer has the session");
            } else if !is_in_doubt {
                return;
            } else if !error.is_retryable() {
                return assignment.give_up_call(&id, &error);
            }
            sleep(Backoff::RETRY.delay(failures)).await;
            failures = failures.saturating_add(1);
            if !listing(&executor, &params.session_id)
                .await
                .is_ok_and(|(now, is_listed)| is_listed || Some(now) == first)
            {
                return assignment.lose("the executor came back without the session");
            }
        }
    };
    tokio::select! {
        biased;
        _ = call.outcome() => {}
        () = attempts => {}
    }
}

pub(super) async fn until_over(assignment: &Assignment) {
    assignment.reaches(|phase| matches!(phase, Phase::Over(_))).await;
}
