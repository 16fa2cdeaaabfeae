//! The agent as the runtime sees it, and how its code is run so that no panic or hang spreads.

use std::sync::Arc;
use std::time::Duration;

use bma_executor_rpc::end_cause::{self, EndCause};
use bma_executor_rpc::events::{failure_events, idle_event};
use bma_executor_rpc::time::bounded;
use bma_executor_rpc::{Error, ErrorExt, Result};
use futures_util::future::BoxFuture;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::live_turn::{LiveTurn, StopCause};
use crate::executor::core::summary::Summary;
use crate::protocol::types::{
    AgentErrorCode, AgentEvent, JsonRpcErrorCode as Code, SessionCompactParams, StopReasonType,
    TurnInputParams, TurnOutcome, TurnStartParams, TurnStartResult,
};

const HOOK_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a dropped handler may take to unwind. One that blocks its thread is left behind.
const UNWIND_TIMEOUT: Duration = Duration::from_secs(2);
/// The type of the `session.error` for a missed deadline. It is no `AgentErrorCode`.
const DEADLINE_ERROR_TYPE: &str = "timeout";
/// A panic's own text is for the operator, who has it on stderr.
const PANICKED: &str = "the agent panicked";

/// How a turn ended, for [`AgentHandler::turn_ended`](crate::executor::AgentHandler::turn_ended).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EndedTurn {
    /// The turn's session.
    pub session_id: String,
    /// The turn.
    pub turn_id: String,
    /// What its idle event says.
    pub outcome: TurnOutcome,
    /// Inputs that were accepted, and that a failure, a cancel or a deadline left unread. The
    /// harness will not send them again.
    pub unread_inputs: Vec<TurnInputParams>,
    /// Whether it has only ended here, and is to be resumed. It then has no idle event yet, `outcome` is
    /// `canceled`, and its unread inputs go with it.
    pub is_handed_over: bool,
}

pub(crate) type Hook<T> = BoxFuture<'static, Result<T>>;
/// A turn's work, which can fail with a code and a message.
pub(crate) type Work = BoxFuture<'static, Result<(), (AgentErrorCode, String)>>;

/// No code of the user's runs until a future is polled.
pub(crate) trait Agent: Send + Sync {
    /// `known_ref` is what the session's last turn reported.
    fn open(
        self: Arc<Self>,
        turn: Arc<LiveTurn>,
        params: TurnStartParams,
        known_ref: Option<String>,
    ) -> Hook<(TurnStartResult, Work)>;
    fn ended(self: Arc<Self>, ended: EndedTurn) -> Hook<()>;
    /// `scope` stands for the compaction as for a turn, and `latest` is the summary to go on from.
    fn summarize(
        self: Arc<Self>,
        scope: Arc<LiveTurn>,
        request: SessionCompactParams,
        latest: Option<Summary>,
    ) -> Hook<Summary>;
    fn close(self: Arc<Self>, session_id: Arc<str>, reason: String) -> Hook<()>;
}

fn spawn<T: Send + 'static>(work: BoxFuture<'static, T>) -> AbortOnDropHandle<T> {
    AbortOnDropHandle::new(tokio::spawn(work.in_current_span()))
}

/// With no limit of time. Dropping this drops the hook.
pub(crate) async fn run_apart<T: Send + 'static>(hook: Hook<T>) -> Result<T> {
    spawn(hook).await.unwrap_or_else(|_| Err(Error::refused(Code::INTERNAL_ERROR, PANICKED)))
}

pub(crate) async fn run_hook<T: Send + 'static>(hook: Hook<T>) -> Result<T> {
    let late = |_| Err(Error::refused(Code::INTERNAL_ERROR, "the agent did not answer in time"));
    timeout(HOOK_TIMEOUT, run_apart(hook)).await.unwrap_or_else(late)
}

/// Runs until the work is done or the turn is stopped, and gives the events that end the turn.
pub(crate) async fn run_work(
    work: Work,
    turn: &LiveTurn,
    stop: impl Fn(StopCause),
    deadline_ms: Option<i64>,
    grace: Duration,
) -> (TurnOutcome, Vec<AgentEvent>) {
    if !turn.has_lease() {
        stop(StopCause::LeaseExpired);
    }
    if matches!(turn.stop_cause(), Some(StopCause::LeaseExpired | StopCause::HandedOver)) {
        let idle = idle_event(StopReasonType::EndTurn, TurnOutcome::Canceled);
        return (TurnOutcome::Canceled, with_cause(vec![idle], turn));
    }
    let mut task = spawn(work);
    let deadline = deadline_ms.filter(|millis| *millis > 0).map(i64::unsigned_abs);
    let late = sleep(bounded(Duration::from_millis(deadline.unwrap_or(0))));
    let joined = tokio::select! {
        biased;
        _ = turn.stopped() => None,
        joined = &mut task => Some(joined),
        () = late, if deadline.is_some() => {
            stop(StopCause::Deadline);
            None
        }
    };
    if joined.is_none() && (grace.is_zero() || timeout(grace, &mut task).await.is_err()) {
        task.abort();
        // Handles that it held emit their last events as they drop, ahead of the idle event.
        let _ = timeout(UNWIND_TIMEOUT, &mut task).await;
    }
    stop(if turn.has_lease() { StopCause::Returned } else { StopCause::LeaseExpired });
    let failed = |code: &str, message: &str| {
        (TurnOutcome::Failed, failure_events(code, message, StopReasonType::EndTurn).into())
    };
    let ended = |outcome: TurnOutcome| {
        (outcome.clone(), vec![idle_event(StopReasonType::EndTurn, outcome)])
    };
    let (outcome, events): (_, Vec<_>) = match (turn.stop_cause(), joined) {
        (Some(StopCause::Deadline), _) => {
            failed(DEADLINE_ERROR_TYPE, "the turn passed its deadline")
        }
        (Some(StopCause::NotRecorded), _) => {
            let cause =
                turn.flush_record().await.err().map(|error| error.to_string()).unwrap_or_default();
            failed(
                AgentErrorCode::AgentError.as_str(),
                &format!("the turn cannot be recorded: {cause:.500}"),
            )
        }
        (Some(StopCause::Returned), Some(Ok(Ok(())))) => ended(TurnOutcome::Completed),
        (Some(StopCause::Returned), Some(Ok(Err((code, message))))) => {
            failed(code.as_str(), &format!("{message:.8000}"))
        }
        (Some(StopCause::Returned), _) => failed(AgentErrorCode::AgentError.as_str(), PANICKED),
        _ => ended(TurnOutcome::Canceled),
    };
    (outcome, with_cause(events, turn))
}

fn with_cause(events: Vec<AgentEvent>, turn: &LiveTurn) -> Vec<AgentEvent> {
    let cause = match turn.stop_cause() {
        None | Some(StopCause::Returned) => return events,
        Some(StopCause::Canceled) => EndCause::Canceled,
        Some(StopCause::SessionClosed) => EndCause::SessionClosed,
        Some(StopCause::Deadline) => EndCause::Deadline,
        Some(StopCause::EventRejected | StopCause::NotRecorded) => EndCause::Undeliverable,
        Some(StopCause::LeaseExpired) => EndCause::LeaseLost,
        Some(StopCause::Shutdown | StopCause::HandedOver) => EndCause::Shutdown,
    };
    events.into_iter().map(|event| end_cause::mark(event, cause)).collect()
}
