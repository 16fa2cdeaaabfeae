//! Carries out what [`Admission`] decides: a task for each turn, and one for each close.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::timeout;
use tracing::Instrument;

use super::delivery::Delivery;
use super::hooks::{Agent, EndedTurn, run_hook, run_work};
use super::live_turn::{FAREWELL_TIMEOUT, LiveTurn, StopCause};
use crate::error::ErrorKind;
use crate::events::{EVICTED, LEASE_EXPIRED};
use crate::executor::connect::uplink::Uplink;
use crate::executor::core::admission::{Admission, Facts, Phase, Request, Verdict};
use crate::executor::core::session::Session;
use crate::protocol::methods::{Method, SessionEnded, TurnStart};
use crate::protocol::stubs::Refusal;
use crate::protocol::types::{
    Ack, SessionCloseResult, SessionEndedParams, TurnCancelResult, TurnOutcome, TurnStartParams,
    TurnStartResult,
};
use crate::rpc::{Peer, Reply};
use crate::support::{lock, until};

type Desk = Admission<Reply, Arc<LiveTurn>>;

/// What was left when a client stopped in good order.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Shutdown {
    /// Turns that were still running after the grace period.
    pub canceled_turns: usize,
    /// Events that the harness has not acked. Only an outbox file keeps them.
    pub unacked_events: u64,
    /// The sessions that those belong to.
    pub unacked_sessions: Vec<String>,
}

/// Its lock is taken before [`Delivery`]'s, and that before a [`LiveTurn`]'s.
pub(crate) struct Turns {
    admission: Mutex<Desk>,
    on_turn_finished: Notify,
    agent: Option<Arc<dyn Agent>>,
    cancel_grace: Duration,
    uplink: Arc<Uplink>,
    delivery: Arc<Delivery>,
}

impl Turns {
    pub(crate) fn new(
        agent: Option<Arc<dyn Agent>>,
        cancel_grace: Duration,
        (uplink, delivery): (Arc<Uplink>, Arc<Delivery>),
    ) -> Arc<Self> {
        let (admission, on_turn_finished) = (Mutex::new(Desk::new()), Notify::new());
        Arc::new(Self { admission, on_turn_finished, agent, cancel_grace, uplink, delivery })
    }

    pub(crate) fn running(&self, session_id: &str) -> Option<Arc<LiveTurn>> {
        lock(&self.admission).phase(session_id)?.turn().cloned()
    }

    pub(crate) fn has_any(&self) -> bool {
        lock(&self.admission).with_turns().next().is_some()
    }

    pub(crate) fn active_sessions(&self) -> Vec<String> {
        let (mut in_use, admission) =
            (self.uplink.assigned(|ids| ids.clone()), lock(&self.admission));
        in_use.extend(admission.with_turns().map(|(id, _)| id.to_string()));
        self.delivery.sessions(|sessions| sessions.list(in_use))
    }

    pub(crate) fn submit(self: &Arc<Self>, request: Request, reply: Reply) {
        self.admit(&mut lock(&self.admission), [(request, reply)].into());
    }

    /// Whether its turn or input was accepted before.
    pub(crate) fn is_repeat(&self, request: &Request) -> bool {
        self.facts(&lock(&self.admission), request).is_repeat
    }

    fn admit(self: &Arc<Self>, admission: &mut Desk, requests: VecDeque<(Request, Reply)>) {
        for (request, reply) in requests {
            // It has waited, and the harness may have given up on it. If not, it comes again.
            let is_work = matches!(request, Request::Start(_) | Request::Input(_));
            if is_work && (reply.peer().is_closed() || self.uplink.lease().is_over()) {
                continue;
            }
            let (id, facts) = (Arc::from(request.session_id()), self.facts(admission, &request));
            match admission.judge(request, reply, &facts) {
                Verdict::Wait => {}
                Verdict::Refuse(reply, error) => reply.fail(&error),
                Verdict::Repeat(reply, Request::Start(params)) => {
                    self.delivery.change(&id, |session, books| {
                        reply.ok(&session.result_of(Some(&params.turn_id)));
                        let why = "the turn's events were refused";
                        session.pay_endings(Some(&params.turn_id), why, books);
                    });
                }
                Verdict::Repeat(reply, _) => reply.ok(&Ack::new(true)),
                Verdict::Open(reply, params) => {
                    let is_busy = |id: &str| admission.phase(id).is_some();
                    for old in self.delivery.sessions(|sessions| sessions.to_evict(&id, is_busy)) {
                        self.close_unasked(admission, old, EVICTED);
                    }
                    let span =
                        tracing::info_span!("turn", session_id = ?id, turn_id = ?params.turn_id);
                    tokio::spawn(self.clone().serve(params, reply).instrument(span));
                }
                Verdict::Steer(reply, input, turn) => {
                    let input_id = input.input_id.clone();
                    if turn.offer_input(input, reply) {
                        self.delivery.change(&id, |session, _| session.remember_input(&input_id));
                    }
                }
                Verdict::Cancel(reply, turn) => {
                    reply.ok(&TurnCancelResult::new(turn.is_some()));
                    turn.inspect(|turn| turn.stop(StopCause::Canceled));
                }
                Verdict::Close(params) => {
                    self.spawn_close(admission, id, params.reason, StopCause::SessionClosed);
                }
            }
        }
    }

    fn facts(&self, admission: &Desk, request: &Request) -> Facts {
        let turn = admission.phase(request.session_id()).and_then(Phase::turn);
        let end = turn.and_then(|turn| turn.check_live().err());
        let max_turns = self.uplink.capabilities(|all| all.agent.as_ref()?.max_sessions);
        let is_draining = self.uplink.is_draining();
        let is_shutting_down = self.uplink.is_shutting_down();
        self.delivery.sessions(|sessions| {
            let is_overdrawn = sessions.books().is_overdrawn();
            let unsettled_id_bytes = sessions.books().unsettled_id_bytes();
            let session = sessions.get(request.session_id());
            let is_repeat = session.is_some_and(|session| match request {
                Request::Start(params) => session.result_of(Some(&params.turn_id)).is_some(),
                Request::Input(params) => session.knows_input(&params.input_id),
                _ => false,
            });
            let is_open = session.is_some_and(Session::is_open);
            let is_rejected = end.is_some_and(|end| end.kind() == ErrorKind::Discarded);
            let is_unsettled = session.is_some_and(|session| !session.outbox().is_settled());
            Facts {
                is_open,
                is_repeat,
                is_rejected,
                is_draining,
                is_shutting_down,
                is_overdrawn,
                is_unsettled,
                unsettled_id_bytes,
                max_turns,
            }
        })
    }

    /// `then` runs before the requests that waited.
    fn advance(self: &Arc<Self>, id: &str, phase: Phase<Arc<LiveTurn>>, then: impl FnOnce(&Desk)) {
        let admission = &mut *lock(&self.admission);
        let waiting = admission.advance(id, phase);
        then(admission);
        self.admit(admission, waiting);
    }

    /// A turn's life, from `open_turn` to `turn_ended`.
    async fn serve(self: Arc<Self>, params: TurnStartParams, reply: Reply) {
        let turn = LiveTurn::new(&params.session_id, &params.turn_id, self.uplink.clone());
        let (id, input_id, deadline_ms) =
            (turn.session_id(), params.input_id.clone(), params.deadline_ms);
        let opened = Box::pin(async {
            let unserved = || Refusal::unserved_by_executor(TurnStart::NAME);
            self.uplink.check_running()?;
            let agent = self.agent.clone().ok_or_else(unserved)?;
            let known_ref = self.delivery.sessions(|sessions| {
                // An agent that rebuilds holds nothing across a restart, whatever the file has.
                let session = sessions.get(id).filter(|session| session.is_open());
                let last =
                    session.filter(|it| it.has_run_here() || !self.uplink.rebuilds_history())?;
                let last = last.result_of(None)?;
                Some(serde_json::from_str::<TurnStartResult>(last.get()).ok()?.executor_session_ref)
            });
            let has_past =
                params.executor_session_ref.as_ref().is_some_and(|name| !name.is_empty());
            let (result, work) =
                run_hook(agent.clone().open(turn.clone(), params, known_ref)).await?;
            self.delivery.accept(&turn, &result, has_past).await.map(|()| (agent, result, work))
        });
        match opened.await {
            Ok((agent, result, work)) => {
                self.advance(
                    id,
                    Phase::Running(turn.turn_id().clone(), turn.clone()),
                    |admission| {
                        admission.is_shut().then(|| turn.stop(StopCause::Shutdown));
                        reply.ok(&result);
                        self.delivery.begin(&turn, &input_id);
                    },
                );
                let (mut outcome, last) =
                    run_work(work, &turn, deadline_ms, self.cancel_grace).await;
                self.advance(id, Phase::Ending, |_| {
                    if !self.delivery.end(&turn, &last) {
                        outcome = TurnOutcome::Failed;
                    }
                });
                tracing::debug!(%outcome, "turn ended");
                let (session_id, turn_id) = (id.to_string(), turn.turn_id().to_string());
                let unread_inputs = turn.inputs(|unread, _| std::mem::take(unread).into());
                let ended = EndedTurn { session_id, turn_id, outcome, unread_inputs };
                let _ = Box::pin(run_hook(agent.ended(ended))).await;
                self.advance(id, Phase::Idle, |_| ());
            }
            Err(error) => self.advance(id, Phase::Idle, |_| reply.fail(&error)),
        }
        turn.on_finish().cancel();
        self.on_turn_finished.notify_waiters();
    }

    /// The harness has given up on the running turns by now. Idle sessions lose nothing by staying.
    pub(crate) fn expire_lease(self: &Arc<Self>) {
        let admission = &mut *lock(&self.admission);
        let running = admission.with_turns().filter_map(|(id, turn)| turn.map(|_| id.clone()));
        for id in running.collect::<Vec<_>>() {
            self.close_unasked(admission, id, LEASE_EXPIRED);
        }
    }

    fn close_unasked(self: &Arc<Self>, admission: &mut Desk, id: Arc<str>, reason: &str) {
        if admission.begin_close(&id, None) {
            self.spawn_close(admission, id, reason.to_owned(), StopCause::LeaseExpired);
        }
    }

    fn spawn_close(
        self: &Arc<Self>,
        admission: &Desk,
        id: Arc<str>,
        reason: String,
        cause: StopCause,
    ) {
        let turn = admission.phase(&id).and_then(Phase::turn).cloned();
        let span = tracing::info_span!("close", session_id = ?id);
        let closing = self.clone().close(id, reason, turn.inspect(|turn| turn.stop(cause)), cause);
        tokio::spawn(closing.instrument(span));
    }

    /// The agent is told even of a session that is unknown here, since it may have restarted.
    async fn close(
        self: Arc<Self>,
        id: Arc<str>,
        reason: String,
        turn: Option<Arc<LiveTurn>>,
        cause: StopCause,
    ) {
        if let Some(turn) = &turn {
            turn.on_finish().cancelled().await;
        }
        if cause == StopCause::SessionClosed {
            let is_acked = |session: &Session| session.outbox().events().is_empty();
            let acked =
                self.delivery.until_settled(|sessions| sessions.get(&id).is_none_or(is_acked));
            let _ = timeout(FAREWELL_TIMEOUT, acked).await;
        }
        let closed = match (self.uplink.check_running(), self.agent.clone()) {
            (Ok(()), Some(agent)) => run_hook(agent.close(id.clone(), reason.clone())).await,
            (running, _) => running,
        };
        let is_news = {
            let admission = &mut *lock(&self.admission);
            let (replies, waiting) = admission.end_close(&id);
            // A turn that the lease ended has been failed by the harness already.
            let is_announced = !replies.is_empty() || turn.is_none();
            let closed = if replies.is_empty() { Ok(()) } else { closed }.map(|()| {
                Some(true)
                    == self
                        .delivery
                        .change(&id, |session, books| session.close(is_announced, books))
            });
            replies.into_iter().for_each(|it| it.send(closed.clone().map(SessionCloseResult::new)));
            self.admit(admission, waiting);
            is_announced && closed.unwrap_or(false)
        };
        let params = SessionEndedParams::new(reason, &*id);
        // Once the session is reopened, this would be news of the wrong conversation.
        let announce = |peer: &Peer| {
            let admission = lock(&self.admission);
            let is_reopened = matches!(admission.phase(&id), Some(Phase::Opening))
                || self
                    .delivery
                    .sessions(|sessions| sessions.get(&id).is_some_and(Session::is_open));
            (!is_reopened).then(|| peer.call::<SessionEnded>(&params))
        };
        if is_news {
            let _ = timeout(FAREWELL_TIMEOUT, self.uplink.repeat_until_answered(announce)).await;
        }
    }

    /// Lets the turns finish for `grace`, cancels the rest, and waits up to `patience` for acks.
    pub(crate) async fn wind_down(&self, grace: Duration, patience: Duration) -> usize {
        let no_turns = || until(&self.on_turn_finished, || !self.has_any());
        self.uplink.begin_shutdown();
        let _ = timeout(grace, no_turns()).await;
        let canceled = {
            let admission = &mut *lock(&self.admission);
            admission.shut();
            let running = admission.with_turns().filter_map(|(_, turn)| turn);
            running.map(|turn| turn.stop(StopCause::Shutdown)).fold(0, |count, ()| count + 1)
        };
        no_turns().await;
        let acked = self.delivery.until_settled(|sessions| sessions.books().stats().unacked() == 0);
        let _ = timeout(patience, acked).await;
        canceled
    }

    pub(crate) fn report(&self, canceled_turns: usize) -> Shutdown {
        self.delivery.sessions(|sessions| {
            let unacked = sessions.oldest_first(|session| !session.outbox().events().is_empty());
            let mut unacked_sessions: Vec<_> = unacked.iter().map(Arc::to_string).collect();
            unacked_sessions.sort_unstable();
            let unacked_events = sessions.books().stats().unacked();
            Shutdown { canceled_turns, unacked_events, unacked_sessions }
        })
    }
}
