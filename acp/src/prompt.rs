//! One prompt, from sending it to what its ending means for the turn.

use std::time::Duration;

use agent_client_protocol::v1::schema::{
    AGENT_METHOD_NAMES as METHODS, ContentBlock, PromptRequest, SessionId, StopReason,
};
use bma_executor_sdk::Tokens;
use bma_executor_sdk::executor::{AgentError, Turn};
use bma_executor_sdk::protocol::types::{
    AgentErrorCode as Code, AgentErrorInfo, SessionErrorEvent,
};
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use crate::agent::{Agent, failure};
use crate::inbox::{Item, Mailbox};
use crate::mapping::Transcript;
use crate::recorder::Recorder;
use crate::settings::Setting;
use crate::wire::answers::PromptAnswer;

/// How long an agent may take to end a prompt that is cancelled.
const CANCEL_TIMEOUT: Duration = Duration::from_secs(10);
/// A stopped turn must outlast that, or the session's next prompt could overlap this one.
pub(crate) const CANCEL_GRACE: Duration = Duration::from_secs(12);
const HUNG: &str = "the agent did not end a cancelled prompt within 10 s, and was stopped";

/// Calls `on_heard` at the first sign that the agent has the prompt.
pub(crate) async fn run(
    agent: &Agent,
    id: &SessionId,
    turn: &Turn,
    blocks: Vec<ContentBlock>,
    on_heard: impl FnOnce(),
) -> Result<(), AgentError> {
    let mut on_heard = Some(on_heard);
    let mut heard = || on_heard.take().map_or((), |on_heard| on_heard());
    let mailbox = agent.inbox().open(id);
    let on_answer = CancellationToken::new();
    let on_failure = CancellationToken::new();

    let answer = async {
        let _answered = on_answer.drop_guard_ref();
        agent
            .request::<PromptAnswer>(METHODS.session_prompt, PromptRequest::new(id.clone(), blocks))
            .await
    };
    let recorded = async {
        record(mailbox, turn, &on_answer, &mut heard).await.inspect_err(|_| on_failure.cancel())
    };
    let hung = async {
        tokio::select! {
            _ = turn.stopped() => {}
            () = on_failure.cancelled() => {}
        }
        if !on_answer.is_cancelled() {
            agent.cancel(id);
        }
        if timeout(CANCEL_TIMEOUT, on_answer.cancelled()).await.is_ok() {
            std::future::pending::<()>().await;
        }
    };
    let (mut answer, recorded) = tokio::select! {
        biased;
        both = async { tokio::join!(answer, recorded) } => both,
        () = hung => return give_up(agent, turn).await,
    };

    let mut tokens = recorded.as_ref().ok().copied().flatten();
    if let Ok(answer) = &mut answer {
        heard();
        tokens = answer.take_tokens().or(tokens);
    }
    if let Some(tokens) = tokens {
        report(agent, id, turn, tokens);
    }
    recorded?;
    ending(&answer?)
}

async fn give_up(agent: &Agent, turn: &Turn) -> Result<(), AgentError> {
    agent.stop(HUNG);
    // A turn that was cancelled ends as that, whatever is returned.
    if turn.stop_cause().is_some() {
        turn.emit(SessionErrorEvent::new(
            AgentErrorInfo::new(Code::AgentUnavailable.as_str()).with_message(HUNG),
        ))
        .await?;
    }
    Err(failure(Code::AgentUnavailable, HUNG))
}

/// Updates come before the answer that follows them, so what is queued by then is all. Gives the usage that they told of.
async fn record(
    mut mailbox: Mailbox,
    turn: &Turn,
    on_answer: &CancellationToken,
    mut heard: impl FnMut(),
) -> Result<Option<Tokens>, AgentError> {
    let mut transcript = Transcript::default();
    let mut recorder = Recorder::new(turn);
    let mut is_answered = false;
    let outcome = loop {
        let due = transcript.due().map(Instant::from_std);
        let (steps, question) = tokio::select! {
            biased;
            () = on_answer.cancelled(), if !is_answered => {
                is_answered = true;
                mailbox.close();
                continue;
            }
            item = mailbox.next() => match item {
                Some(Item::Update(update)) => (transcript.take(update, Instant::now().into_std()), None),
                Some(Item::Ask(call, question)) => (transcript.ask(call), Some(question)),
                Some(Item::Unreadable(cause)) => break Err(failure(Code::AgentProtocolError, cause)),
                None => break Ok(transcript.tokens()),
            },
            () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => (transcript.tick(Instant::now().into_std()), None),
        };
        if !steps.is_empty() {
            heard();
        }
        recorder.record(steps, question).await?;
    };
    recorder.record(transcript.finish(), None).await?;
    outcome
}

fn report(agent: &Agent, id: &SessionId, turn: &Turn, tokens: Tokens) {
    let settings = agent.inbox().settings(id);
    let model = settings.get(Setting::Model).map_or("default", |model| &model.current);
    if let Err(error) = turn.report_usage(model, tokens) {
        tracing::warn!(%error, "the agent's usage is not recorded");
    }
}

fn ending(answer: &PromptAnswer) -> Result<(), AgentError> {
    Err(match &answer.stop_reason {
        StopReason::EndTurn => return Ok(()),
        StopReason::MaxTokens => {
            failure(Code::OutputLimitReached, "the agent stopped at its output limit (max_tokens)")
        }
        other => {
            failure(Code::AgentError, format!("the agent stopped: {}", serde_json::json!(other)))
        }
    })
}
