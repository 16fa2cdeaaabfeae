//! One prompt, from sending it to what its ending means for the turn.

use std::time::Duration;

use agent_client_protocol::v1::schema::{PromptRequest, PromptResponse, StopReason};
use bma_executor_sdk::executor::{AgentError, Turn};
use bma_executor_sdk::protocol::types::{
    AgentErrorCode as Code, AgentErrorInfo, SessionErrorEvent,
};
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use crate::agent::failure;

use crate::conversation::Conversation;
use crate::inbox::Mailbox;
use crate::settings::Settings;
use crate::transcript::Transcript;

/// How long an agent may take to end a prompt that is cancelled.
const CANCEL_TIMEOUT: Duration = Duration::from_secs(10);
/// A stopped turn must outlast that, or the session's next prompt could overlap this one.
pub(crate) const CANCEL_GRACE: Duration = Duration::from_secs(12);
const HUNG: &str = "the agent did not end a cancelled prompt within 10 s, and was stopped";

pub(crate) async fn run(
    conversation: &mut Conversation,
    turn: &Turn,
    texts: Vec<String>,
) -> Result<(), AgentError> {
    let agent = conversation.agent().clone();
    let id = conversation.id().clone();
    let mailbox = agent.mailbox(&id);
    let on_answer = CancellationToken::new();
    let on_failure = CancellationToken::new();
    let answer = async {
        let _answered = on_answer.drop_guard_ref();
        agent
            .request(PromptRequest::new(id.clone(), texts.into_iter().map(Into::into).collect()))
            .await
    };
    let logged = async {
        let transcript = Transcript::new(turn);
        record(mailbox, transcript, conversation.settings(), &on_answer)
            .await
            .inspect_err(|_| on_failure.cancel())
    };
    let hung = async {
        tokio::select! {
            _ = turn.stopped() => {}
            () = on_failure.cancelled() => {}
        }
        if !on_answer.is_cancelled() {
            agent.cancel(&id);
        }
        if timeout(CANCEL_TIMEOUT, on_answer.cancelled()).await.is_ok() {
            std::future::pending::<()>().await;
        }
    };
    tokio::select! {
        biased;
        (answer, logged) = async { tokio::join!(answer, logged) } => {
            return logged.map_err(Into::into).and_then(|()| ending(answer?));
        }
        () = hung => agent.stop(HUNG),
    }
    // A turn that was cancelled ends as that, whatever is returned.
    if turn.stop_cause().is_some() {
        turn.emit(SessionErrorEvent::new(
            AgentErrorInfo::new(Code::AgentUnavailable.as_str()).with_message(HUNG),
        ))
        .await?;
    }
    Err(failure(Code::AgentUnavailable, HUNG))
}

/// Updates come before the answer that follows them, so what is queued by then is all.
async fn record(
    mut mailbox: Mailbox,
    mut transcript: Transcript,
    settings: &mut Settings,
    on_answer: &CancellationToken,
) -> bma_executor_sdk::Result<()> {
    let mut is_answered = false;
    loop {
        let due = transcript.due();
        tokio::select! {
            biased;
            () = on_answer.cancelled(), if !is_answered => {
                is_answered = true;
                mailbox.close();
            }
            item = mailbox.next() => match item {
                Some(item) => transcript.take(item, settings).await?,
                None => return transcript.finish().await,
            },
            () = async { sleep_until(due.unwrap_or_else(Instant::now)).await }, if due.is_some() => transcript.log_due().await?,
        }
    }
}

fn ending(response: PromptResponse) -> Result<(), AgentError> {
    Err(match response.stop_reason {
        StopReason::EndTurn => return Ok(()),
        StopReason::MaxTokens => {
            failure(Code::OutputLimitReached, "the agent stopped at its output limit (max_tokens)")
        }
        other => {
            failure(Code::AgentError, format!("the agent stopped: {}", serde_json::json!(other)))
        }
    })
}
