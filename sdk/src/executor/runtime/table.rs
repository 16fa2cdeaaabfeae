//! The one owner of an executor's sessions. Each change goes through [`Locked::change`], which then
//! sends what may go, and wakes whoever waits.

use std::collections::{BTreeSet, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use bma_executor_rpc::sync::{lock, spawn_if_running, until};
use bma_executor_rpc::time::Backoff;
use bma_executor_rpc::{Error, ErrorKind, Failure, Lane, Peer, Reply, Result};
use serde_json::value::RawValue;
use tokio::sync::futures::Notified;
use tokio::sync::{Notify, oneshot};

use super::live_turn::{LiveTurn, StopCause};
use super::session_call::SessionCall;
use super::step_queue::Halt;
use super::turn_waits::TurnWaits;
use crate::executor::connect::uplink::stopped;
use crate::executor::core;
use crate::executor::core::budget::Budget;
use crate::executor::core::journal::{Changes, Journal};
use crate::executor::core::outbox::{Answer, Ticket};
use crate::protocol::methods::{
    Method, SessionClose, SessionCompact, SessionEvent, SessionEventDelta,
};
use crate::protocol::types::{JsonRpcErrorCode as Code, SessionEventResult};

pub(crate) type Session = core::session::Session<Activity>;
pub(crate) type Sessions = core::sessions::Sessions<Activity>;

/// What a session has besides its core while a turn, a compaction or a close is under way.
#[derive(Default)]
pub(crate) struct Activity {
    /// While the turn runs.
    pub(crate) turn: Option<TurnWaits>,
    /// Until its last step is in the working log.
    pub(crate) recorded_turn: Option<Arc<LiveTurn>>,
    /// What stands for a turn while a compaction runs, or is barred.
    pub(crate) compaction: Option<Arc<LiveTurn>>,
    /// The calls that asked for that compaction.
    pub(crate) compact_replies: Vec<Reply<SessionCompact>>,
    /// The calls that asked for the close.
    pub(crate) close_replies: Vec<Reply<SessionClose>>,
    /// The calls that are judged again at the session's next move.
    pub(crate) waiting: VecDeque<SessionCall>,
}

#[derive(Default)]
pub(crate) struct SessionTable {
    state: Mutex<State>,
    on_room: Notify,
    /// Rings when a session with no running turn has changed.
    on_settled: Notify,
    /// Rings when the journal has something to write.
    on_news: Notify,
}

#[derive(Default)]
struct State {
    sessions: Sessions,
    peer: Option<Arc<Peer>>,
    is_stopped: bool,
    next_commit: Commit,
}

/// Who waits for a commit of the journal.
#[derive(Default)]
pub(crate) struct Commit {
    sessions: BTreeSet<Arc<str>>,
    waiters: Vec<Waiter>,
}

struct Waiter {
    /// It is taken back if the commit fails.
    event: Option<QueuedEvent>,
    done: oneshot::Sender<Result<()>>,
}

pub(crate) struct QueuedEvent {
    pub(crate) session_id: Arc<str>,
    pub(crate) serial: i64,
}

pub(crate) struct Locked<'a> {
    table: &'a Arc<SessionTable>,
    state: MutexGuard<'a, State>,
}

pub(crate) fn running_turn(session: &Session) -> Option<&Arc<LiveTurn>> {
    Some(session.activity()?.turn.as_ref()?.turn())
}

pub(crate) fn running_compaction(session: &Session) -> Option<&Arc<LiveTurn>> {
    session.activity()?.compaction.as_ref()
}

impl SessionTable {
    pub(crate) fn lock(self: &Arc<Self>) -> Locked<'_> {
        Locked { table: self, state: lock(&self.state) }
    }

    pub(crate) fn room(&self) -> Notified<'_> {
        self.on_room.notified()
    }

    pub(crate) fn settled(&self) -> Notified<'_> {
        self.on_settled.notified()
    }

    /// Waits until `holds`, which is asked whenever a session with no running turn has changed.
    pub(crate) async fn until_settled(self: &Arc<Self>, holds: impl Fn(&mut Sessions) -> bool) {
        until(&self.on_settled, || holds(self.lock().sessions())).await;
    }

    pub(crate) async fn news(&self) {
        self.on_news.notified().await;
    }

    /// Runs `work` after a delay, if the table is still there.
    pub(crate) fn after(
        self: &Arc<Self>,
        delay: Duration,
        work: impl FnOnce(&mut Locked<'_>) + Send + 'static,
    ) {
        let table = Arc::downgrade(self);
        spawn_if_running(async move {
            tokio::time::sleep(delay).await;
            if let Some(table) = table.upgrade() {
                work(&mut table.lock());
            }
        });
    }

    /// Sends what the session's window allows.
    fn send(self: &Arc<Self>, peer: &Peer, session: &mut Session, budget: &mut Budget) {
        while let Some(delta) = session.next_delta(budget) {
            peer.try_notify::<SessionEventDelta>(&delta);
        }
        while let Some((ticket, event, session_id)) = session.next_event(budget) {
            let params = event.params(session_id, ticket);
            let table = self.clone();
            let session_id = session_id.clone();
            let on_answer = Box::new(move |answer: Result<&RawValue, Failure>| {
                let answer = classify(answer);
                table.lock().take_answer(&session_id, ticket, answer);
            });
            if peer.request(SessionEvent::NAME, Lane::Event, &params, on_answer).is_err() {
                // The next connection sends it.
                session.answer(ticket, classify(Err(Failure::NotSent)), budget);
                return;
            }
        }
    }
}

impl Locked<'_> {
    /// For what changes no session.
    pub(crate) fn sessions(&mut self) -> &mut Sessions {
        &mut self.state.sessions
    }

    pub(crate) fn peer(&self) -> Option<&Arc<Peer>> {
        self.state.peer.as_ref()
    }

    pub(crate) fn is_stopped(&self) -> bool {
        self.state.is_stopped
    }

    /// Of the session's running turn.
    pub(crate) fn waits(&mut self, session_id: &str) -> Option<&mut TurnWaits> {
        let (session, _) = self.state.sessions.get_mut(session_id)?;
        running_turn(session)?;
        session.activity_mut().turn.as_mut()
    }

    /// Of this very turn, unless it is over.
    pub(crate) fn waits_of(&mut self, turn: &Arc<LiveTurn>) -> Option<&mut TurnWaits> {
        self.waits(turn.session_id()).filter(|waits| Arc::ptr_eq(waits.turn(), turn))
    }

    /// Changes a session if there is one, and then sends, writes and wakes all that follows.
    pub(crate) fn change<T>(
        &mut self,
        session_id: &Arc<str>,
        change: impl FnOnce(&mut Session, &mut Budget) -> T,
    ) -> Option<T> {
        let State { sessions, peer, next_commit, .. } = &mut *self.state;
        let (session, budget) = sessions.get_mut(session_id)?;
        let first_before = session.outbox().first_serial();
        let result = change(session, budget);
        match peer {
            Some(peer) => self.table.send(peer, session, budget),
            None => session.drop_deltas(budget),
        }
        session.recount(budget);
        let first = session.outbox().first_serial();
        match running_turn(session) {
            Some(turn) if first > first_before => turn.note_first_unacked(first),
            Some(_) => {}
            None => {
                sessions.release_memory(session_id);
                self.table.on_settled.notify_waiters();
            }
        }
        if sessions.budget().has_room_again() {
            self.table.on_room.notify_waiters();
        }
        if sessions.budget().journal().take_news() {
            next_commit.sessions.insert(session_id.clone());
            self.table.on_news.notify_one();
        }
        Some(result)
    }

    fn take_answer(&mut self, session_id: &Arc<str>, ticket: Ticket, answer: Answer) {
        let Some(effects) =
            self.change(session_id, |session, budget| session.answer(ticket, answer, budget))
        else {
            return;
        };
        if let Some((turn_id, reason)) = effects.rejection {
            tracing::warn!(?session_id, ?turn_id, "the harness rejected an event for good");
            if let Some(turn) =
                self.recorded_turn(session_id).filter(|turn| *turn.turn_id() == turn_id)
                && let Some(steps) = turn.steps()
            {
                steps.halt(Halt::Failed(Error::new(ErrorKind::Discarded, &reason)));
            }
            if let Some(waits) =
                self.waits(session_id).filter(|waits| *waits.turn().turn_id() == turn_id)
            {
                waits.end(StopCause::EventRejected, Error::new(ErrorKind::Discarded, reason));
            }
        }
        if let Some(failures) = effects.rest {
            let session_id = session_id.clone();
            self.table.after(Backoff::RETRY.delay(failures), move |locked| {
                locked.change(&session_id, |session, _| session.wake());
            });
        }
    }

    pub(crate) fn set_peer(&mut self, peer: Option<Arc<Peer>>) {
        self.state.peer = peer.filter(|_| !self.state.is_stopped);
        for id in self.state.sessions.oldest_first(|session| !session.outbox().is_settled()) {
            self.change(&id, |session, _| session.wake());
        }
    }

    pub(crate) fn recorded_turn(&self, session_id: &str) -> Option<Arc<LiveTurn>> {
        self.state.sessions.get(session_id)?.activity()?.recorded_turn.clone()
    }

    pub(crate) fn recorded_turns(&self) -> Vec<Arc<LiveTurn>> {
        let ids = self.state.sessions.oldest_first(|session| session.activity().is_some());
        ids.iter().filter_map(|id| self.recorded_turn(id)).collect()
    }

    pub(crate) fn stop_compactions(&self) {
        let sessions = &self.state.sessions;
        for id in sessions.oldest_first(|session| session.activity().is_some()) {
            if let Some(scope) = sessions.get(&id).and_then(running_compaction) {
                scope.signal_stop(StopCause::Shutdown);
            }
        }
    }

    /// The sessions with a running turn.
    pub(crate) fn running(&self) -> Vec<Arc<str>> {
        self.state.sessions.oldest_first(|session| running_turn(session).is_some())
    }

    /// Ends every wait and every turn. Nothing is sent or written from here on.
    pub(crate) fn stop(&mut self) {
        self.state.is_stopped = true;
        self.state.peer = None;
        self.state.next_commit = Commit::default();
        self.stop_compactions();
        *self.sessions().budget().journal() = Journal::default();
        for id in self.running() {
            if let Some(waits) = self.waits(&id) {
                waits.end(StopCause::Shutdown, stopped());
            }
        }
        for steps in self.recorded_turns().iter().filter_map(|turn| turn.steps()) {
            steps.halt(Halt::HandedOver);
        }
    }

    /// A wait until all that is recorded so far is on disk.
    pub(crate) fn durable(
        &mut self,
        event: Option<QueuedEvent>,
    ) -> impl Future<Output = Result<()>> + use<> {
        let mut commit = None;
        if self.sessions().budget().journal().has_file() {
            let (done, outcome) = oneshot::channel();
            self.state.next_commit.waiters.push(Waiter { event, done });
            commit = Some(outcome);
        }
        async {
            let Some(commit) = commit else { return Ok(()) };
            commit.await.unwrap_or_else(|_| Err(stopped()))
        }
    }

    /// `None` if a record is damaged. The endings that a restart adds wait for the first commit, which
    /// must then send them.
    pub(crate) fn restore(&mut self, records: &[(i64, String)]) -> Option<()> {
        self.sessions().restore(records)?;
        let waiting = self.sessions().oldest_first(|session| !session.outbox().is_settled());
        self.state.next_commit.sessions.extend(waiting);
        Some(())
    }

    pub(crate) fn begin_commit(&mut self) -> (Changes, Commit) {
        (
            self.sessions().budget().journal().begin_commit(),
            std::mem::take(&mut self.state.next_commit),
        )
    }

    /// A failure takes back the events whose emits it fails, and keeps the other changes for the next.
    pub(crate) fn end_commit(&mut self, commit: Commit, changes: Changes, outcome: &Result<()>) {
        for waiter in commit.waiters {
            if let Some(event) = waiter.event
                && outcome.is_err()
            {
                self.change(&event.session_id, |session, budget| {
                    session.retract(event.serial, budget)
                });
            }
            let _ = waiter.done.send(outcome.clone());
        }
        let unwritten = if outcome.is_err() { changes } else { Changes::new() };
        self.sessions().budget().journal().end_commit(unwritten);
        for id in &commit.sessions {
            self.change(id, |_, _| ());
        }
    }
}

fn classify(answer: Result<&RawValue, Failure>) -> Answer {
    match answer.map(|result| serde_json::from_str::<SessionEventResult>(result.get())) {
        Ok(Ok(ack)) if ack.accepted => Answer::Stored { acked: ack.acked_sequence },
        Ok(Ok(_)) => Answer::Rejected("not accepted".to_owned()),
        Ok(Err(_)) | Err(Failure::TimedOut) => Answer::Failed,
        Err(Failure::NotSent | Failure::Crowded) => {
            Answer::Lost { was_largest: false, too_big: false }
        }
        Err(Failure::Lost { was_largest, too_big }) => Answer::Lost { was_largest, too_big },
        Err(Failure::Refused(error)) => {
            let conflict = error.rpc_error().filter(|error| error.code == Code::CONFLICT);
            match conflict.and_then(|error| error.data.as_ref()?.expected_sequence) {
                Some(expected) => Answer::Gap { expected },
                None if error.is_retryable() => Answer::Failed,
                None => Answer::Rejected(error.to_string()),
            }
        }
    }
}
