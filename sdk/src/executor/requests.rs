//! Answers the harness's requests.

use std::sync::Arc;

use tokio::sync::{Semaphore, oneshot};

use super::session::{Phase, Request, Running, not_the_running_turn};
use super::state::{Admission, Shared, State};
use super::{ClientHandle, StopCause};
use crate::protocol::methods::{self as m, Direction, Method};
use crate::protocol::stubs::Refusal;
use crate::protocol::types::{
    Ack, AgentCustomToolResultParams, CustomToolResultResult, ExecutorCloseParams,
    ExecutorDrainParams, ExecutorDrainResult, InteractionResponseParams, InteractionResponseResult,
    JsonRpcErrorCode as Code, SessionCloseResult, TurnCancelParams, TurnCancelResult,
    TurnInputParams, TurnStartParams,
};
use crate::rpc::{Inbound, Peer, Reply, Routes, close, decode};
use crate::support::{MAX_ID_BYTES, is_valid_id};
use crate::{Error, Result};

/// Requests served at once, and notification handlers likewise. The platform sends 8.
const MAX_INBOUND: usize = 1024;

pub(super) struct Requests {
    shared: Arc<Shared>,
    peer: Arc<Peer>,
    routes: Arc<Routes<ClientHandle>>,
    notification_slots: Arc<Semaphore>,
    on_goodbye: Option<tokio::sync::oneshot::Sender<String>>,
}

impl Requests {
    /// `on_goodbye` gets the reason of the harness's `executor.close`.
    pub(super) fn new(
        shared: Arc<Shared>,
        peer: Arc<Peer>,
        routes: Arc<Routes<ClientHandle>>,
        on_goodbye: tokio::sync::oneshot::Sender<String>,
    ) -> Self {
        let notification_slots = Arc::new(Semaphore::new(MAX_INBOUND));
        Self { shared, peer, routes, notification_slots, on_goodbye: Some(on_goodbye) }
    }

    fn check_capability(&self, method: &str) -> Result<()> {
        let info = m::find(method).filter(|info| info.direction != Direction::ToHarness);
        match info.and_then(|info| info.capability) {
            Some(needed) if !needed.is_granted_by(&self.shared.lock().capabilities) => {
                Err(Refusal::undeclared(needed).into())
            }
            _ => Ok(()),
        }
    }

    fn drain(&self, _: ExecutorDrainParams) -> ExecutorDrainResult {
        self.shared.start_draining();
        ExecutorDrainResult::new(true, self.shared.lock().active_sessions())
    }

    /// Answers before the turn wakes, so that its next events cannot overtake the answer.
    fn deliver<P, R: serde::Serialize>(
        &self,
        (params, reply): (Result<P>, Reply),
        result: fn(bool) -> R,
        take_waiter: impl FnOnce(&mut State, &P) -> Option<oneshot::Sender<P>>,
    ) {
        let params = match params {
            Ok(params) => params,
            Err(error) => return reply.fail(&error),
        };
        let state = &mut *self.shared.lock();
        let waiter = take_waiter(state, &params).filter(|waiter| !waiter.is_closed());
        reply.ok(&result(waiter.is_some()));
        let _ = waiter.map(|waiter| waiter.send(params));
    }
}

fn running<'s>(state: &'s mut State, session_id: &str) -> Option<&'s mut Running> {
    match &mut state.sessions.get_mut(session_id)?.phase {
        Phase::Running(running) => Some(running),
        _ => None,
    }
}

/// The methods that a user's handler cannot replace.
pub(super) const BUILT_IN: [&str; 8] = [
    m::TurnStart::NAME,
    m::TurnInput::NAME,
    m::TurnCancel::NAME,
    m::SessionClose::NAME,
    m::InteractionResponse::NAME,
    m::AgentCustomToolResult::NAME,
    m::ExecutorDrain::NAME,
    m::ExecutorClose::NAME,
];

impl Inbound for Requests {
    const ANSWERS_JUNK: bool = false;

    fn request(&mut self, method: &str, params: &str, reply: Reply) {
        if self.peer.unanswered() > MAX_INBOUND {
            return reply.fail(&Error::busy("too many requests in flight"));
        }
        if let Err(refusal) = self.check_capability(method) {
            return reply.fail(&refusal);
        }
        let request = match method {
            m::TurnStart::NAME => decode(params).and_then(check_start).map(Request::Start),
            m::TurnInput::NAME => decode(params).and_then(check_input).map(Request::Input),
            m::TurnCancel::NAME => decode(params).map(Request::Cancel),
            m::SessionClose::NAME => decode(params).map(Request::Close),
            m::InteractionResponse::NAME => {
                let take = |state: &mut State, params: &InteractionResponseParams| {
                    let interactions = &mut running(state, &params.session_id)?.interactions;
                    Some(interactions.remove(&params.interaction_id)?.answer)
                };
                return self.deliver((decode(params), reply), InteractionResponseResult::new, take);
            }
            m::AgentCustomToolResult::NAME => {
                let take = |state: &mut State, params: &AgentCustomToolResultParams| {
                    running(state, &params.session_id)?.custom_calls.remove(&params.tool_use_id)
                };
                return self.deliver((decode(params), reply), CustomToolResultResult::new, take);
            }
            m::ExecutorDrain::NAME => {
                return reply.send(decode(params).map(|params| self.drain(params)));
            }
            _ if self.routes.serves(method) => {
                let handle = ClientHandle(self.shared.clone());
                return self.routes.spawn((method, params), handle, Some(reply), ());
            }
            _ => Err(Refusal::unserved_by_executor(method).into()),
        };
        match request {
            Ok(request) => self.shared.admit(&mut self.shared.lock(), request, reply),
            Err(error) => reply.fail(&error),
        }
    }

    fn notification(&mut self, method: &str, params: &str) {
        if method == m::ExecutorClose::NAME {
            let reason = decode::<ExecutorCloseParams>(params).map(|params| params.reason);
            if let Some(on_goodbye) = self.on_goodbye.take() {
                let _ = on_goodbye.send(reason.unwrap_or_default());
            }
            self.peer.close(close::NORMAL, "");
        } else if self.check_capability(method).is_ok()
            && m::find(method).is_some_and(|info| info.kind == m::Kind::Notification)
            && let Ok(slot) = self.notification_slots.clone().try_acquire_owned()
        {
            self.routes.spawn((method, params), ClientHandle(self.shared.clone()), None, slot);
        }
    }
}

fn check_start(params: TurnStartParams) -> Result<TurnStartParams> {
    let is_valid = is_valid_id(&params.session_id)
        && is_valid_id(&params.turn_id)
        && params.input_id.len() <= MAX_ID_BYTES
        && !params.input.is_empty();
    is_valid.then_some(params).ok_or_else(empty_params)
}

fn check_input(params: TurnInputParams) -> Result<TurnInputParams> {
    let is_valid = is_valid_id(&params.input_id) && !params.input.is_empty();
    is_valid.then_some(params).ok_or_else(empty_params)
}

fn empty_params() -> Error {
    let rule = format!("input must not be empty, and each id has 1 to {MAX_ID_BYTES} bytes");
    Error::refused(Code::INVALID_PARAMS, rule)
}

impl Shared {
    /// Takes a session's requests in the order of their arrival.
    fn admit(self: &Arc<Self>, state: &mut State, request: Request, reply: Reply) {
        if let Some(session) = state.sessions.get_mut(request.session_id())
            && session.defers()
        {
            return session.deferred.push_back((request, reply));
        }
        match request {
            Request::Start(params) => self.start(state, params, reply),
            Request::Input(params) => reply.send(take_input(state, params)),
            Request::Cancel(params) => reply.ok(&self.cancel(state, &params)),
            // The agent may hold something for a session from before a restart.
            Request::Close(params) if state.agent.is_some() && is_valid_id(&params.session_id) => {
                state.sessions.entry(params.session_id.as_str().into()).or_default();
                self.close_session(state, &params.session_id, params.reason, Some(reply));
            }
            Request::Close(_) => reply.ok(&SessionCloseResult::new(false)),
        }
    }

    /// Goes on with the requests that waited for a hook.
    pub(super) fn admit_deferred(self: &Arc<Self>, state: &mut State, session_id: &str) {
        let Some(session) = state.sessions.get_mut(session_id) else { return };
        for (request, reply) in std::mem::take(&mut session.deferred) {
            self.admit(state, request, reply);
        }
        state.tidy(session_id);
    }

    fn start(self: &Arc<Self>, state: &mut State, params: TurnStartParams, reply: Reply) {
        let session = state.sessions.get(&*params.session_id);
        if let Some(result) = session.and_then(|s| s.memory.result_of(&params.turn_id)) {
            reply.ok(result);
            let session = state.sessions.get_mut(&*params.session_id);
            let turns = session.into_iter().flat_map(|session| &mut session.memory.turns);
            let mut repeated = turns.filter(|turn| *turn.id == *params.turn_id);
            if repeated.any(|turn| std::mem::take(&mut turn.owes_ending)) {
                let ids = (&params.session_id.into(), &params.turn_id.into());
                self.end_as_failed(state, ids, "the turn's events were refused");
            }
            return;
        }
        let max_turns = state.capabilities.agent.as_ref().and_then(|agent| agent.max_sessions);
        let is_known = session.is_some_and(|session| session.is_open);
        let refusal = if session.is_some_and(|session| session.closing.is_some()) {
            Error::refused(Code::CONFLICT, "the session is closing")
        } else if session.is_some_and(|session| !matches!(session.phase, Phase::Idle)) {
            Error::refused(Code::CONFLICT, "another turn is running")
        } else if max_turns.is_some_and(|max| max > 0 && state.slots_taken as i64 >= max) {
            Error::busy("as many turns are running as max_sessions allows")
        } else if state.admission >= Admission::Closed
            || (state.admission > Admission::Open && !is_known)
        {
            Error::busy("the executor is draining")
        } else if state.outbox_bytes >= state.limits.max_outbox_bytes.saturating_mul(2).max(1 << 20)
        {
            Error::busy("too many events are unacked")
        } else if let Some(agent) = state.agent.clone() {
            return self.spawn_turn(state, agent, params, reply);
        } else {
            Refusal::unserved_by_executor(m::TurnStart::NAME).into()
        };
        reply.fail(&refusal);
    }

    fn cancel(self: &Arc<Self>, state: &mut State, params: &TurnCancelParams) -> TurnCancelResult {
        let session = state.sessions.get_mut(&*params.session_id);
        let running = session.and_then(|session| session.running(&params.turn_id));
        let canceled = running.map(|running| self.stop_turn(running, StopCause::Canceled));
        TurnCancelResult::new(canceled.is_some())
    }
}

fn take_input(state: &mut State, params: TurnInputParams) -> Result<Ack> {
    let session = state
        .sessions
        .get_mut(&*params.session_id)
        .filter(|session| session.is_open)
        .ok_or_else(|| Error::refused(Code::SESSION_NOT_ACTIVE, "no such session"))?;
    if !session.memory.knows_input(&params.input_id) {
        let input_id = params.input_id.clone();
        let running = session.running(&params.turn_id).ok_or_else(not_the_running_turn)?;
        running.inputs.offer(params)?;
        running.turn.wake_readers();
        session.memory.remember_input(&input_id);
    }
    Ok(Ack::new(true))
}
