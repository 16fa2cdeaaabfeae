//! The task of a turn, from `open_turn` to `turn_ended`.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::task::JoinError;
use tokio::time::{Instant, sleep_until, timeout};
use tracing::Instrument;

use super::delivery::{record_session, record_turn};
use super::handler::DynAgent;
use super::session::{InputQueue, PastTurn, Phase, Running};
use super::state::{Admission, Shared, State, stopped};
use super::{AgentError, EndedTurn, StopCause, Turn};
use crate::events::{error_event, idle_event, to_raw};
use crate::protocol::types::{
    InteractionCancelReason, JsonRpcErrorCode as Code, SessionStatusRunningEvent, StopReasonType,
    TurnOutcome, TurnStartParams, TurnStartResult,
};
use crate::rpc::Reply;
use crate::support::{OwnedTask, bounded, new_id};
use crate::{Error, Result};

const HOOK_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a dropped handler may take to unwind. One that blocks its thread is left behind.
const UNWIND_TIMEOUT: Duration = Duration::from_secs(2);
/// The type of the `session.error` for a missed deadline. It is no `AgentErrorCode`.
const DEADLINE_ERROR_TYPE: &str = "timeout";

/// Runs a short hook of the user's, so that neither its panic nor its hang spreads.
pub(super) async fn run_hook<T: Send + 'static>(
    call: BoxFuture<'static, Result<T, AgentError>>,
) -> Result<T> {
    let mut task = OwnedTask::spawn(call.in_current_span());
    match timeout(HOOK_TIMEOUT, &mut task.0).await {
        Ok(joined) => joined_result(joined).map_err(AgentError::into_refusal),
        Err(_) => Err(Error::refused(Code::INTERNAL_ERROR, "the agent did not answer in time")),
    }
}

fn joined_result<T>(joined: Result<Result<T, AgentError>, JoinError>) -> Result<T, AgentError> {
    // A panic's text is for the operator, who has it on stderr.
    joined.unwrap_or_else(|_| Err(AgentError::new("the agent panicked")))
}

impl Shared {
    pub(super) fn spawn_turn(
        self: &Arc<Self>,
        state: &mut State,
        agent: Arc<dyn DynAgent>,
        params: TurnStartParams,
        reply: Reply,
    ) {
        if !state.sessions.contains_key(params.session_id.as_str()) {
            self.evict_unused_sessions(state);
        }
        let entry = state.sessions.entry(params.session_id.as_str().into());
        let session_id = entry.key().clone();
        let session = entry.or_default();
        (session.phase, session.is_opening) = (Phase::InHook, true);
        state.slots_taken += 1;
        state.turn_tasks += 1;
        let span = tracing::info_span!("turn", ?session_id, turn_id = ?params.turn_id);
        let turn = Turn::new(self.clone(), session_id, Arc::new(params));
        tokio::spawn(self.clone().serve_turn(agent, turn, reply).instrument(span));
    }

    async fn serve_turn(self: Arc<Self>, agent: Arc<dyn DynAgent>, turn: Turn, reply: Reply) {
        let refusal = match Box::pin(self.open(&agent, &turn)).await {
            Ok(result) => {
                self.begin(&turn, &result, reply);
                let returned = self.run(&agent, &turn, &result.executor_session_ref).await;
                let ended = self.end(&turn, returned);
                tracing::debug!(outcome = %ended.outcome, "turn ended");
                let _ = Box::pin(run_hook(agent.ended(ended))).await;
                None
            }
            Err(error) => Some((reply, error)),
        };
        let state = &mut *self.lock();
        if let Some((reply, error)) = refusal {
            state.slots_taken -= 1;
            reply.fail(&error);
        }
        if let Some(session) = state.sessions.get_mut(turn.session_id()) {
            (session.phase, session.is_opening) = (Phase::Idle, false);
        }
        self.admit_deferred(state, turn.session_id());
        state.turn_tasks -= 1;
        turn.signal_finished();
        if state.turn_tasks == 0 {
            self.quiet.notify_waiters();
        }
    }

    /// Asks the agent, and remembers its yes on disk before the harness hears it.
    async fn open(&self, agent: &Arc<dyn DynAgent>, turn: &Turn) -> Result<TurnStartResult> {
        let mut opened = run_hook(agent.clone().open(turn.shared_params())).await?;
        turn.set_state(opened.state.take());
        let (session_id, turn_id) = turn.ids();
        let (result, was_open, durable) = {
            let state = &mut *self.lock();
            let key = state.next_serial();
            let session = state.sessions.get_mut(session_id).ok_or_else(stopped)?;
            let known_ref =
                session.memory.turns.back().filter(|_| session.is_open).and_then(|last| {
                    let last: TurnStartResult = serde_json::from_str(last.result.get()).ok()?;
                    Some(last.executor_session_ref)
                });
            let result = opened.result(turn.params(), known_ref);
            let past =
                PastTurn { key, id: turn_id.clone(), result: to_raw(&result), owes_ending: false };
            if let Some(forgotten) = session.memory.remember_turn(past) {
                state.journal.delete(forgotten.key);
            }
            if session.key == 0 {
                session.key = key + 1;
            }
            session.last_used = key;
            let was_open = std::mem::replace(&mut session.is_open, true);
            record_session(&mut state.journal, session_id, session);
            record_turn(&mut state.journal, (session_id, turn_id), session, true);
            (result, was_open, state.journal.durable(None))
        };
        let Err(failure) = durable.wait().await else { return Ok(result) };
        let state = &mut *self.lock();
        if let Some(session) = state.sessions.get_mut(session_id) {
            session.memory.turns.pop_back().inspect(|turn| state.journal.delete(turn.key));
            session.is_open = was_open;
            record_session(&mut state.journal, session_id, session);
        }
        Err(failure)
    }

    fn begin(self: &Arc<Self>, turn: &Turn, result: &TurnStartResult, reply: Reply) {
        let state = &mut *self.lock();
        let Some(session) = state.sessions.get_mut(turn.session_id()) else { return };
        session.memory.remember_input(&turn.params().input_id);
        let mut running = Box::new(Running {
            turn: turn.clone(),
            inputs: InputQueue::default(),
            interactions: Default::default(),
            used_interaction_ids: Default::default(),
            custom_calls: Default::default(),
            rejection: None,
        });
        if state.admission >= Admission::Closed {
            self.stop_turn(&mut running, StopCause::Shutdown);
        }
        session.phase = Phase::Running(running);
        (session.is_opening, session.has_lapsed) = (false, false);
        reply.ok(result);
        let started = to_raw(&SessionStatusRunningEvent::new());
        self.enqueue(state, turn.ids(), new_id("evt"), started);
        self.admit_deferred(state, turn.session_id());
    }

    /// Runs the handler, and again for each input that it has left unread.
    async fn run(
        self: &Arc<Self>,
        agent: &Arc<dyn DynAgent>,
        turn: &Turn,
        session_ref: &str,
    ) -> Result<(), AgentError> {
        let millis = turn.params().deadline_ms.filter(|millis| *millis > 0).map(i64::unsigned_abs);
        let deadline = millis.map(|millis| Instant::now() + bounded(Duration::from_millis(millis)));
        let mut turn = turn.clone();
        while self.supervise(agent.clone().run(turn.clone()), &turn, deadline).await?.is_some()
            && turn.stop_cause().is_none()
            && let Some(input) = turn.inputs().next_or_close()
        {
            turn = turn.for_input(&input, session_ref);
            if !turn.has_spent_its_state() {
                continue;
            }
            let open = run_hook(agent.clone().open(turn.shared_params()));
            match self.supervise(Box::pin(async { Ok(open.await?) }), &turn, deadline).await {
                Ok(Some(mut opened)) => turn.set_state(opened.state.take()),
                unopened => {
                    if let Some(running) = turn.running_in(&mut self.lock()) {
                        running.inputs.waiting.push_front(input);
                    }
                    return unopened.map(drop);
                }
            }
        }
        Ok(())
    }

    /// Runs the agent's code in a task of its own. Gives `None` if the turn was stopped first.
    async fn supervise<T: Send + 'static>(
        self: &Arc<Self>,
        work: BoxFuture<'static, Result<T, AgentError>>,
        turn: &Turn,
        deadline: Option<Instant>,
    ) -> Result<Option<T>, AgentError> {
        let mut task = OwnedTask::spawn(work.in_current_span());
        let late = pin!(sleep_until(deadline.unwrap_or_else(Instant::now)));
        tokio::select! {
            biased;
            _ = turn.stopped() => {}
            joined = &mut task.0 => return joined_result(joined).map(Some),
            () = late, if deadline.is_some() => {
                if let Some(running) = turn.running_in(&mut self.lock()) {
                    self.stop_turn(running, StopCause::Deadline);
                }
            }
        }
        let grace = self.lock().limits.cancel_grace;
        if grace.is_zero() || timeout(grace, &mut task.0).await.is_err() {
            task.0.abort();
            // Handles that it held emit their last events as they drop, ahead of the idle event.
            let _ = timeout(UNWIND_TIMEOUT, &mut task.0).await;
        }
        Ok(None)
    }

    /// Tells the handler to stop, and withdraws what it waits for.
    pub(super) fn stop_turn(self: &Arc<Self>, running: &mut Running, cause: StopCause) {
        running.turn.signal_stop(cause);
        running.inputs.is_closed = true;
        running.custom_calls.clear();
        for (id, open) in std::mem::take(&mut running.interactions) {
            let reason = InteractionCancelReason::TurnCanceled;
            self.withdraw(running.turn.session_id(), &id, &open, reason);
        }
    }

    fn end(self: &Arc<Self>, turn: &Turn, returned: Result<(), AgentError>) -> EndedTurn {
        let state = &mut *self.lock();
        state.slots_taken -= 1;
        let (error, outcome) = match (turn.stop_cause(), returned) {
            (Some(StopCause::Deadline), _) => {
                let error = error_event(DEADLINE_ERROR_TYPE, "the turn passed its deadline");
                (Some(error), TurnOutcome::Failed)
            }
            (Some(_), _) => (None, TurnOutcome::Canceled),
            (None, Err(error)) => {
                let message = format!("{:.8000}", error.to_string());
                (Some(error_event(error.code().as_str(), &message)), TurnOutcome::Failed)
            }
            (None, Ok(())) => (None, TurnOutcome::Completed),
        };
        let (session_id, turn_id) = turn.ids();
        let mut ended = EndedTurn {
            session_id: session_id.to_string(),
            turn_id: turn_id.to_string(),
            outcome,
            unread_inputs: Vec::new(),
        };
        let Some(session) = state.sessions.get_mut(session_id) else { return ended };
        let Phase::Running(mut running) = std::mem::replace(&mut session.phase, Phase::InHook)
        else {
            return ended;
        };
        self.stop_turn(&mut running, StopCause::Returned);
        ended.unread_inputs = running.inputs.waiting.into();
        if running.rejection.is_some() {
            ended.outcome = TurnOutcome::Failed;
            return ended;
        }
        record_turn(&mut state.journal, (session_id, turn_id), session, false);
        let idle = idle_event(StopReasonType::EndTurn, ended.outcome.clone());
        for event in error.into_iter().chain([idle]) {
            self.enqueue(state, turn.ids(), new_id("evt"), to_raw(&event));
        }
        ended
    }
}
