//! Carries out what admission decides: a task for each turn, compaction and close.

use std::sync::Arc;
use std::time::Duration;

use bma_executor_rpc::end_cause::EndCause;
use bma_executor_rpc::events::{EVICTED, LEASE_EXPIRED};
use bma_executor_rpc::ids::new_id;
use bma_executor_rpc::json::decode;
use bma_executor_rpc::resume::RESUME_NUMBER;
use bma_executor_rpc::{Peer, Reply, Result};
use serde_json::value::RawValue;
use tokio::time::timeout;
use tracing::Instrument;

use super::emitting::push;
use super::hooks::{Agent, EndedTurn, run_hook, run_work};
use super::live_turn::{LiveTurn, StopCause, turn_over};
use super::opening::{self, Job, Opened};
use super::recorded_turn::{self, Recorder};
use super::session_call::SessionCall;
use super::table::{Locked, Session, SessionTable, running_compaction, running_turn};
use super::turn_waits::{FAREWELL_TIMEOUT, TurnWaits};
use super::{compaction, spans};
use crate::executor::connect::uplink::{Uplink, stopped};
use crate::executor::core::admission::{self, Circumstances, Verdict, takes_no_input};
use crate::executor::core::outbox::NewEvent;
use crate::executor::core::session::{Closing, Phase};
use crate::protocol::methods::{Method, SessionCompact, SessionEnded, TurnStart};
use crate::protocol::stubs::Refusal;
use crate::protocol::types::{
    Ack, AgentEvent, SessionCloseResult, SessionEndedParams, SessionStatusRunningEvent,
    TurnCancelResult, TurnOutcome, TurnStartParams,
};

/// What was left when a client stopped in good order.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Shutdown {
    /// Turns that were still running after the grace period. Resumable ones are handed over, and do not count.
    pub canceled_turns: usize,
    /// Events that the harness has not acked. Only an outbox file keeps them.
    pub unacked_events: u64,
    /// The sessions that those belong to.
    pub unacked_sessions: Vec<String>,
}

pub(crate) struct Turns {
    agent: Option<Arc<dyn Agent>>,
    cancel_grace: Duration,
    uplink: Arc<Uplink>,
    table: Arc<SessionTable>,
}

/// A close that is under way.
struct Close {
    session_id: Arc<str>,
    reason: String,
    closing: Closing,
    /// The turn that it has stopped.
    turn: Option<Arc<LiveTurn>>,
    /// Or the compaction.
    compaction: Option<Arc<LiveTurn>>,
}

impl Turns {
    pub(crate) fn new(
        agent: Option<Arc<dyn Agent>>,
        cancel_grace: Duration,
        uplink: Arc<Uplink>,
        table: Arc<SessionTable>,
    ) -> Arc<Self> {
        Arc::new(Self { agent, cancel_grace, uplink, table })
    }

    pub(crate) fn has_any(&self) -> bool {
        self.table.lock().sessions().budget().usage().unfinished_turns > 0
    }

    pub(crate) fn active_sessions(&self) -> Vec<String> {
        let assigned = self.uplink.assigned(|ids| ids.clone());
        let resumes_turns = self.uplink.resumes_turns();
        self.table.lock().sessions().list(assigned, resumes_turns)
    }

    pub(crate) fn is_repeat(&self, call: &SessionCall) -> bool {
        let mut locked = self.table.lock();
        locked.sessions().get(call.session_id()).is_some_and(|session| {
            admission::is_repeat(call.request(), session) && resumed_anew(call, session).is_none()
        })
    }

    pub(crate) fn submit(self: &Arc<Self>, call: SessionCall) {
        self.admit(&mut self.table.lock(), call);
    }

    fn admit(self: &Arc<Self>, locked: &mut Locked<'_>, call: SessionCall) {
        // It has waited, and the harness may have given up on it. If not, it comes again.
        if call
            .source_of_work()
            .is_some_and(|peer| peer.is_closed() || self.uplink.lease().is_over())
        {
            return;
        }
        let id: Arc<str> = call.session_id().into();
        if let Some(turn_id) =
            locked.sessions().get(&id).and_then(|session| resumed_anew(&call, session))
        {
            drop_earlier_run(locked, &id, turn_id);
        }
        let now = Circumstances {
            is_draining: self.uplink.is_draining(),
            is_shutting_down: self.uplink.is_shutting_down(),
            max_turns: self.uplink.capabilities(|all| all.agent.as_ref()?.max_sessions),
            is_turn_unwinding: locked
                .waits(&id)
                .is_some_and(|waits| waits.turn().is_rejected() || waits.turn().is_handed_over()),
        };
        match locked.sessions().judge(&id, call.request(), &now) {
            Verdict::Take => self.take(locked, &id, call),
            Verdict::Refuse(error) => call.fail(&error),
            Verdict::Wait => {
                locked.change(&id, |session, _| session.activity_mut().waiting.push_back(call));
            }
            Verdict::Repeat => answer_again(locked, &id, call),
        }
    }

    fn take(self: &Arc<Self>, locked: &mut Locked<'_>, id: &Arc<str>, call: SessionCall) {
        match call {
            SessionCall::Start(params, reply) => {
                for old in locked.sessions().to_evict(id) {
                    self.begin_close(locked, &old, EVICTED, Closing::Unasked);
                }
                locked.sessions().add_if_new(id);
                locked.change(id, |session, _| session.set_phase(Phase::Opening));
                let turn = LiveTurn::new(id, &params.turn_id, self.uplink.clone());
                let span = spans::of_turn(&params);
                tokio::spawn(self.clone().serve(turn, params, reply).instrument(span));
            }
            SessionCall::Input(input, reply) => {
                let Some(waits) = locked.waits(id) else { return reply.fail(&takes_no_input()) };
                let input_id = input.input_id.clone();
                if waits.offer_input(input, reply) {
                    locked.change(id, |session, _| session.remember_input(&input_id));
                }
            }
            SessionCall::Cancel(params, reply) => {
                let waits =
                    locked.waits(id).filter(|waits| **waits.turn().turn_id() == *params.turn_id);
                reply.ok(&TurnCancelResult::new(waits.is_some()));
                if let Some(waits) = waits {
                    waits.stop(StopCause::Canceled);
                }
            }
            SessionCall::Close(params, reply) => {
                self.begin_close(locked, id, &params.reason, Closing::Asked);
                locked.change(id, |session, _| session.activity_mut().close_replies.push(reply));
            }
            SessionCall::Compact(request, identity, reply) => {
                let Some(agent) = self.agent.clone() else {
                    return reply.fail(&Refusal::unserved_by_executor(SessionCompact::NAME).into());
                };
                let scope = self.begin_compaction(
                    locked,
                    id,
                    &request.operation_id,
                    Phase::Compacting(identity),
                );
                locked.change(id, |session, _| session.activity_mut().compact_replies.push(reply));
                let turns = self.clone();
                tokio::spawn(async move {
                    let receipt = compaction::compact(agent, &scope, request).await;
                    turns.end_compaction(&scope, |session| {
                        session
                            .set_newly_compacted(session.is_newly_compacted() || receipt.is_ok());
                        for reply in std::mem::take(&mut session.activity_mut().compact_replies) {
                            reply.send(receipt.clone());
                        }
                    });
                });
            }
            SessionCall::CancelCompaction(identity, reply) => {
                if let Some(running) = locked.sessions().get(id).and_then(running_compaction) {
                    if **running.turn_id() == *identity.operation_id {
                        running.signal_stop(StopCause::Canceled);
                    }
                    let call = SessionCall::CancelCompaction(identity, reply);
                    locked.change(id, |session, _| session.activity_mut().waiting.push_back(call));
                    return;
                }
                let scope =
                    self.begin_compaction(locked, id, &identity.operation_id, Phase::Barring);
                let turns = self.clone();
                tokio::spawn(async move {
                    let result = compaction::bar(&scope, &identity).await;
                    turns.end_compaction(&scope, |session| {
                        let has_receipt = result.as_ref().is_ok_and(|it| it.receipt.is_some());
                        session.set_newly_compacted(session.is_newly_compacted() || has_receipt);
                        reply.send(result);
                    });
                });
            }
        }
    }

    fn begin_compaction(
        &self,
        locked: &mut Locked<'_>,
        id: &Arc<str>,
        operation_id: &str,
        phase: Phase,
    ) -> Arc<LiveTurn> {
        let scope = LiveTurn::new(id, operation_id, self.uplink.clone());
        locked.sessions().add_if_new(id);
        locked.change(id, |session, _| {
            session.set_phase(phase);
            session.activity_mut().compaction = Some(scope.clone());
        });
        scope
    }

    /// It answers under the lock, so that the harness's next call finds the session idle.
    fn end_compaction(self: &Arc<Self>, scope: &LiveTurn, answer: impl FnOnce(&mut Session)) {
        self.advance(&mut self.table.lock(), scope.session_id(), |session| {
            answer(session);
            session.activity_mut().compaction = None;
            session.set_phase(Phase::Idle);
        });
        scope.on_finish().cancel();
    }

    /// Moves a session on, and judges the calls that waited for that.
    fn advance(
        self: &Arc<Self>,
        locked: &mut Locked<'_>,
        id: &Arc<str>,
        step: impl FnOnce(&mut Session),
    ) {
        let waiting = locked.change(id, |session, _| {
            step(session);
            std::mem::take(&mut session.activity_mut().waiting)
        });
        for call in waiting.unwrap_or_default() {
            self.admit(locked, call);
        }
    }

    /// A turn's life, from `open_turn` to `turn_ended`.
    async fn serve(
        self: Arc<Self>,
        turn: Arc<LiveTurn>,
        params: TurnStartParams,
        reply: Reply<TurnStart>,
    ) {
        match Box::pin(opening::open(self.agent.clone(), &self.table, &turn, params)).await {
            Ok(opened) => {
                let recorder = self.begin(&turn, &opened, reply);
                let running = self.run(&turn, opened.job);
                match recorder {
                    Some(recorder) => Box::pin(recorder.beside(running, &self.table, &turn)).await,
                    None => running.await,
                }
            }
            Err(error) => reply.fail(&error),
        }
        self.advance(&mut self.table.lock(), turn.session_id(), |session| {
            session.set_phase(Phase::Idle)
        });
        turn.on_finish().cancel();
    }

    /// Answers the start, which must go ahead of the turn's first event.
    fn begin(
        self: &Arc<Self>,
        turn: &Arc<LiveTurn>,
        opened: &Opened,
        reply: Reply<TurnStart>,
    ) -> Option<Recorder> {
        let mut locked = self.table.lock();
        reply.ok(&opened.result);
        let recorder = locked.change(turn.session_id(), |session, budget| {
            let mut waits = TurnWaits::new(turn.clone());
            if opened.result.effective.input_skill_receipt.is_some() {
                waits.refuse_input();
            }
            session.activity_mut().turn = Some(waits);
            session.set_newly_compacted(false);
            session.remember_input(&opened.input_id);
            let recorder =
                opened.past.as_ref().map(|past| Recorder::begin(turn, past, session, budget));
            if opened.past.as_ref().is_none_or(|past| past.record.steps().is_empty()) {
                push(
                    turn,
                    NewEvent::new(new_id("evt"), &SessionStatusRunningEvent::new()),
                    session,
                    budget,
                );
            }
            recorder
        });
        let is_stopped = locked.is_stopped();
        match locked.waits(turn.session_id()) {
            Some(waits) if is_stopped => waits.end(StopCause::Shutdown, stopped()),
            Some(waits) if self.uplink.is_past_its_grace() => waits.stop(StopCause::Shutdown),
            _ => {}
        }
        self.advance(&mut locked, turn.session_id(), |session| {
            session.set_phase(Phase::Running(turn.turn_id().clone()))
        });
        recorder.flatten()
    }

    async fn run(self: &Arc<Self>, turn: &Arc<LiveTurn>, job: Job) {
        match job {
            Job::Run { agent, work, deadline_ms } => {
                let stop = |cause| {
                    if let Some(waits) = self.table.lock().waits_of(turn) {
                        waits.stop(cause);
                    }
                };
                let (outcome, last_events) =
                    run_work(work, turn, stop, deadline_ms, self.cancel_grace).await;
                let ended = self.end(turn, outcome, &last_events);
                tracing::debug!(outcome = %ended.outcome, "turn ended");
                let _ = Box::pin(run_hook(agent.ended(ended))).await;
            }
            Job::End { outcome, last_events } => {
                self.end(turn, outcome, &last_events);
            }
        }
    }

    /// Queues the turn's last events, unless a rejection has put others in their place or it is handed over.
    fn end(
        self: &Arc<Self>,
        turn: &LiveTurn,
        outcome: TurnOutcome,
        last_events: &[AgentEvent],
    ) -> EndedTurn {
        let mut locked = self.table.lock();
        let mut unread_inputs = Vec::new();
        let is_handed_over = turn.is_handed_over();
        locked.change(turn.session_id(), |session, budget| {
            if let Some(mut waits) = session.activity_mut().turn.take() {
                waits.end(StopCause::Returned, turn_over());
                unread_inputs = waits.into_unread_inputs();
            }
            if !turn.is_rejected() && !is_handed_over {
                session.end_turn(turn.turn_id(), &[], budget);
                for event in last_events {
                    push(turn, NewEvent::new(new_id("evt"), event), session, budget);
                }
            }
        });
        if let Some(steps) = turn.steps() {
            steps.complete();
        }
        self.advance(&mut locked, turn.session_id(), |session| session.set_phase(Phase::Ending));
        EndedTurn {
            session_id: turn.session_id().to_string(),
            turn_id: turn.turn_id().to_string(),
            outcome: if turn.is_rejected() {
                TurnOutcome::Failed
            } else if is_handed_over {
                TurnOutcome::Canceled
            } else {
                outcome
            },
            unread_inputs,
            is_handed_over,
        }
    }

    /// The harness has given up on the running turns by now. Idle sessions lose nothing by staying.
    pub(crate) fn expire_lease(self: &Arc<Self>) {
        let mut locked = self.table.lock();
        for turn in locked.recorded_turns() {
            recorded_turn::hand_over(&mut locked, &turn);
        }
        for id in locked.running() {
            self.begin_close(&mut locked, &id, LEASE_EXPIRED, Closing::Unasked);
        }
    }

    /// It joins a close that is under way. The agent is told even of a session that is unknown here,
    /// since it may have restarted.
    fn begin_close(
        self: &Arc<Self>,
        locked: &mut Locked<'_>,
        id: &Arc<str>,
        reason: &str,
        closing: Closing,
    ) {
        locked.sessions().add_if_new(id);
        locked.change(id, |session, _| {
            let earlier = session.closing();
            if earlier != Some(Closing::Asked) {
                session.set_closing(Some(closing));
            }
            if earlier.is_some() {
                return;
            }
            let turn = running_turn(session).cloned();
            if let Some(waits) = &mut session.activity_mut().turn {
                waits.stop(if closing == Closing::Asked {
                    StopCause::SessionClosed
                } else {
                    StopCause::LeaseExpired
                });
            }
            let compaction = running_compaction(session).cloned();
            if let Some(compaction) = &compaction {
                compaction.signal_stop(StopCause::SessionClosed);
            }
            let close = Close {
                session_id: id.clone(),
                reason: reason.to_owned(),
                closing,
                turn,
                compaction,
            };
            tokio::spawn(
                self.clone()
                    .close(close)
                    .instrument(tracing::info_span!("close", session_id = ?id)),
            );
        });
    }

    async fn close(self: Arc<Self>, close: Close) {
        let id = &close.session_id;
        for stopped in close.turn.iter().chain(&close.compaction) {
            stopped.on_finish().cancelled().await;
        }
        if close.closing == Closing::Asked {
            let is_acked = |session: &Session| session.outbox().events().is_empty();
            let acked = self.table.until_settled(|sessions| sessions.get(id).is_none_or(is_acked));
            let _ = timeout(FAREWELL_TIMEOUT, acked).await;
        }
        let told = match (self.uplink.check_running(), self.agent.clone()) {
            (Ok(()), Some(agent)) => run_hook(agent.close(id.clone(), close.reason.clone())).await,
            (running, _) => running,
        };
        if self.end_close(&close, told) {
            self.announce_end(close).await;
        }
    }

    /// `told` is how the agent took it. Says whether the harness is to hear that a conversation ended.
    fn end_close(self: &Arc<Self>, close: &Close, told: Result<()>) -> bool {
        let mut locked = self.table.lock();
        let is_news = locked.change(&close.session_id, |session, budget| {
            let replies = std::mem::take(&mut session.activity_mut().close_replies);
            if let Err(error) = told
                && !replies.is_empty()
            {
                for reply in replies {
                    reply.fail(&error);
                }
                return false;
            }
            // A turn that the lease ended has been failed by the harness already.
            let is_announced = !replies.is_empty() || close.turn.is_none();
            if is_announced {
                session.forget_turns(budget);
            }
            let was_open = session.close(budget);
            for reply in replies {
                reply.ok(&SessionCloseResult::new(was_open));
            }
            is_announced && was_open
        });
        self.advance(&mut locked, &close.session_id, |session| session.set_closing(None));
        is_news == Some(true)
    }

    async fn announce_end(&self, close: Close) {
        let params = SessionEndedParams::new(close.reason, &*close.session_id);
        // Once the session is reopened, this would be news of the wrong conversation.
        let announce = |peer: &Peer| {
            let mut locked = self.table.lock();
            let session = locked.sessions().get(&close.session_id);
            let is_reopened = session
                .is_some_and(|session| session.is_open() || *session.phase() == Phase::Opening);
            (!is_reopened).then(|| peer.call::<SessionEnded>(&params))
        };
        let _ = timeout(FAREWELL_TIMEOUT, self.uplink.repeat_until_answered(announce)).await;
    }

    /// Lets the turns finish for `grace`, cancels the rest, and waits up to `patience` for acks. Gives
    /// the number that it cancelled.
    pub(crate) async fn wind_down(&self, grace: Duration, patience: Duration) -> usize {
        let no_turns =
            || self.table.until_settled(|sessions| sessions.budget().usage().unfinished_turns == 0);
        self.uplink.begin_shutdown();
        let _ = timeout(grace, no_turns()).await;
        self.uplink.end_grace();
        let canceled = self.cancel_all();
        no_turns().await;
        let acked = self.table.until_settled(|sessions| sessions.budget().stats().unacked() == 0);
        let _ = timeout(patience, acked).await;
        canceled
    }

    fn cancel_all(&self) -> usize {
        let mut locked = self.table.lock();
        for turn in locked.recorded_turns() {
            recorded_turn::hand_over(&mut locked, &turn);
        }
        locked.stop_compactions();
        let mut canceled = 0;
        for id in locked.running() {
            if let Some(waits) = locked.waits(&id).filter(|waits| !waits.turn().is_handed_over()) {
                waits.stop(StopCause::Shutdown);
                canceled += 1;
            }
        }
        canceled
    }

    pub(crate) fn report(&self, canceled_turns: usize) -> Shutdown {
        let mut locked = self.table.lock();
        let unacked =
            locked.sessions().oldest_first(|session| !session.outbox().events().is_empty());
        let mut unacked_sessions: Vec<_> = unacked.iter().map(Arc::to_string).collect();
        unacked_sessions.sort_unstable();
        Shutdown {
            canceled_turns,
            unacked_events: locked.sessions().budget().stats().unacked(),
            unacked_sessions,
        }
    }
}

/// The turn that this call takes up again, in place of whatever the session has of it.
fn resumed_anew<'a>(call: &'a SessionCall, session: &Session) -> Option<&'a str> {
    let SessionCall::Start(start, _) = call else { return None };
    let number = start.member(RESUME_NUMBER)?.as_u64()?;
    // It may be this very turn that is opening. The start then waits, and is judged again.
    let has_events =
        session.outbox().events().front().is_some_and(|event| **event.turn_id() == *start.turn_id);
    let can_drop = *session.phase() != Phase::Opening || has_events;
    (can_drop && session.is_new_resume(&start.turn_id, number)).then_some(&start.turn_id)
}

fn drop_earlier_run(locked: &mut Locked<'_>, id: &Arc<str>, turn_id: &str) {
    match locked.recorded_turn(id).filter(|turn| **turn.turn_id() == *turn_id) {
        Some(turn) => recorded_turn::hand_over(locked, &turn),
        // One that still runs unrecorded has its ending to deliver.
        None if locked.waits(id).is_some() => {}
        None => {
            locked.change(id, |session, budget| session.drop_turn(turn_id, budget));
        }
    }
}

fn answer_again(locked: &mut Locked<'_>, id: &Arc<str>, call: SessionCall) {
    match call {
        SessionCall::Start(params, reply) => {
            locked.change(id, |session, budget| {
                reply
                    .send(decode(session.result_of(&params.turn_id).map_or("null", RawValue::get)));
                session.pay_ending(
                    &params.turn_id,
                    EndCause::Undeliverable,
                    "the turn's events were refused",
                    budget,
                );
            });
        }
        SessionCall::Input(_, reply) => reply.ok(&Ack::new(true)),
        SessionCall::Compact(.., reply) => {
            locked.change(id, |session, _| {
                let replies = &mut session.activity_mut().compact_replies;
                replies.retain(|earlier| !earlier.peer().is_closed());
                replies.push(reply);
            });
        }
        // None of these is ever a repeat.
        SessionCall::Cancel(..) | SessionCall::Close(..) | SessionCall::CancelCompaction(..) => {}
    }
}
