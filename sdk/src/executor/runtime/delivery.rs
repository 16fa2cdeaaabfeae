//! Drives the sessions' outboxes: from a turn to the queue, from the queue to the wire, and from
//! an answer back to the queue and to those who wait.
#![cfg_attr(not(feature = "sqlite"), allow(dead_code))]

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::value::to_raw_value;
use tokio::sync::{Notify, oneshot};

use super::live_turn::{LiveTurn, StopCause, turn_over};
use crate::error::{Error, ErrorKind, Result};
use crate::events::{ACK_OPENING, OVERTAKES};
use crate::executor::connect::uplink::stopped;
use crate::executor::core::books::Books;
use crate::executor::core::journal::{Changes, Journal};
use crate::executor::core::outbox::{Answer, Event, Ticket, Unqueued};
use crate::executor::core::session::Session;
use crate::executor::core::sessions::Sessions;
use crate::json::to_json;
use crate::protocol::methods::{Method, SessionEvent, SessionEventDelta};
use crate::protocol::types::{
    AgentEvent, JsonRpcErrorCode as Code, SessionEventDeltaParams, SessionEventResult,
    SessionStatusRunningEvent, TurnStartResult,
};
use crate::rpc::{Failure, Lane, Peer};
use crate::support::{Backoff, lock, new_id, spawn_if_running, until};

const MAX_DELTA_HOLD: Duration = Duration::from_secs(3);

#[derive(Default)]
pub(crate) struct Delivery {
    state: Mutex<State>,
    on_room: Notify,
    /// Rings when a session has nothing left to deliver.
    on_settled: Notify,
    /// Rings when the journal has something to write.
    on_news: Notify,
}

#[derive(Default)]
struct State {
    sessions: Sessions,
    turns: HashMap<Arc<str>, Arc<LiveTurn>>,
    peer: Option<Arc<Peer>>,
    is_stopped: bool,
    next_commit: Commit,
}

/// Who waits for a commit of the journal.
#[derive(Default)]
pub(crate) struct Commit {
    wants_scrub: bool,
    sessions: BTreeSet<Arc<str>>,
    /// Each with the event that is taken back if the commit fails.
    waiters: Vec<(Option<SessionAndSerial>, oneshot::Sender<Result<()>>)>,
}

impl Commit {
    pub(crate) fn wants_scrub(&self) -> bool {
        self.wants_scrub
    }
}

type SessionAndSerial = (Arc<str>, i64);

impl State {
    /// A wait until all that is recorded so far is on disk.
    fn durable(
        &mut self,
        event: Option<(&Arc<str>, i64)>,
    ) -> impl Future<Output = Result<()>> + use<> {
        let commit = self.sessions.books().journal().has_file().then(|| {
            let (done, commit) = oneshot::channel();
            self.next_commit.waiters.push((event.map(|(id, serial)| (id.clone(), serial)), done));
            commit
        });
        async {
            let Some(commit) = commit else { return Ok(()) };
            commit.await.unwrap_or_else(|_| Err(stopped()))
        }
    }
}

impl Delivery {
    /// For what changes no session.
    pub(crate) fn sessions<T>(&self, read: impl FnOnce(&mut Sessions) -> T) -> T {
        read(&mut lock(&self.state).sessions)
    }

    /// Changes a session if there is one, and then sends, writes and wakes all that follows.
    pub(crate) fn change<T>(
        self: &Arc<Self>,
        session_id: &Arc<str>,
        change: impl FnOnce(&mut Session, &mut Books) -> T,
    ) -> Option<T> {
        self.change_in(&mut lock(&self.state), session_id, change)
    }

    fn change_in<T>(
        self: &Arc<Self>,
        state: &mut State,
        session_id: &Arc<str>,
        change: impl FnOnce(&mut Session, &mut Books) -> T,
    ) -> Option<T> {
        let (session, books) = state.sessions.get_mut(session_id)?;
        let first_before = session.outbox().first_serial();
        let result = change(session, books);
        self.send(state.peer.as_deref(), session, books);
        session.recount(books);
        let first = session.outbox().first_serial();
        if first > first_before || first == i64::MAX {
            match state.turns.get(session_id) {
                Some(turn) => turn.note_first_unacked(first),
                None => {
                    state.sessions.release_memory(session_id);
                    self.on_settled.notify_waiters();
                }
            }
        }
        let books = state.sessions.books();
        if books.has_room_again() {
            self.on_room.notify_waiters();
        }
        if books.journal().take_news() {
            state.next_commit.sessions.insert(session_id.clone());
            self.on_news.notify_one();
        }
        Some(result)
    }

    /// Sends what the session's window allows. While offline, deltas are dropped.
    fn send(self: &Arc<Self>, peer: Option<&Peer>, session: &mut Session, books: &mut Books) {
        while let Some(delta) = session.next_delta(if peer.is_some() { 0 } else { i64::MAX }, books)
        {
            peer.inspect(|peer| _ = peer.try_notify::<SessionEventDelta>(&delta));
        }
        let Some(peer) = peer else { return };
        while let Some((ticket, event, session_id)) = session.next_event(books) {
            let (params, size) = (event.params(session_id, ticket), event.weight());
            let (delivery, session_id) = (self.clone(), session_id.clone());
            let on_answer = Box::new(move |answer: Result<&str, Failure>| {
                delivery.take_answer(&session_id, ticket, classify(answer));
            });
            if peer.request((SessionEvent::NAME, Lane::Event), &params, size, on_answer).is_err() {
                // The next connection sends it.
                return drop(session.answer(ticket, classify(Err(Failure::NotSent)), books));
            }
        }
    }

    fn take_answer(self: &Arc<Self>, session_id: &Arc<str>, ticket: Ticket, answer: Answer) {
        let state = &mut *lock(&self.state);
        let apply =
            |session: &mut Session, books: &mut Books| session.answer(ticket, answer, books);
        let Some(effects) = self.change_in(state, session_id, apply) else { return };
        if let Some((turn_id, reason)) = effects.rejection {
            tracing::warn!(?session_id, ?turn_id, "the harness rejected an event for good");
            let turn = state.turns.get(session_id).filter(|turn| *turn.turn_id() == turn_id);
            let error = Error::new(ErrorKind::Discarded, reason);
            turn.map(|turn| turn.end(StopCause::EventRejected, error));
        }
        if let Some(failures) = effects.rest {
            self.change_after(Backoff::RETRY.delay(failures), session_id, |it, _, _| it.wake());
        }
    }

    fn change_after(
        self: &Arc<Self>,
        delay: Duration,
        session_id: &Arc<str>,
        change: impl FnOnce(&mut Session, &mut Books, Option<Arc<Peer>>) + Send + 'static,
    ) {
        let (delivery, session_id) = (Arc::downgrade(self), session_id.clone());
        spawn_if_running(async move {
            tokio::time::sleep(delay).await;
            let Some(delivery) = delivery.upgrade() else { return };
            let state = &mut *lock(&delivery.state);
            let peer = state.peer.clone();
            delivery.change_in(state, &session_id, |session, books| change(session, books, peer));
        });
    }

    pub(crate) fn set_peer(self: &Arc<Self>, peer: Option<Arc<Peer>>) {
        let state = &mut *lock(&self.state);
        state.peer = peer.filter(|_| !state.is_stopped);
        for id in state.sessions.oldest_first(|session| !session.outbox().is_settled()) {
            self.change_in(state, &id, |session, _| session.wake());
        }
    }

    /// Ends every wait and every turn. Nothing is sent or written from here on.
    pub(crate) fn stop(&self) {
        let state = &mut *lock(&self.state);
        (state.is_stopped, state.peer, state.next_commit) = (true, None, Commit::default());
        *state.sessions.books().journal() = Journal::default();
        for id in state.sessions.oldest_first(|session| state.turns.contains_key(session.id())) {
            state.turns[&id].end(StopCause::Shutdown, stopped());
        }
    }

    /// Remembers the turn, on disk, before the harness hears that it is accepted.
    pub(crate) async fn accept(
        self: &Arc<Self>,
        turn: &LiveTurn,
        result: &TurnStartResult,
        has_past: bool,
    ) -> Result<()> {
        let (was_open, durable) = {
            let state = &mut *lock(&self.state);
            state.sessions.add_if_new(turn.session_id());
            let was_open = self.change_in(state, turn.session_id(), |session, books| {
                if has_past {
                    session.ask_for_numbering();
                }
                session.accept_turn(turn.turn_id(), to_raw_value(result).unwrap_or_default(), books)
            });
            (was_open == Some(true), state.durable(None))
        };
        let take_back =
            |session: &mut Session, books: &mut Books| session.take_back_turn(was_open, books);
        durable.await.inspect_err(|_| _ = self.change(turn.session_id(), take_back))
    }

    pub(crate) fn begin(self: &Arc<Self>, turn: &Arc<LiveTurn>, input_id: &str) {
        let state = &mut *lock(&self.state);
        if state.is_stopped {
            turn.end(StopCause::Shutdown, stopped());
        }
        state.turns.insert(turn.session_id().clone(), turn.clone());
        let running = (new_id("evt"), to_json(&SessionStatusRunningEvent::new()));
        self.change_in(state, turn.session_id(), |session, books| {
            session.remember_input(input_id);
            session.push(turn.turn_id(), running, books);
        });
    }

    /// Queues the turn's last events, unless a rejection has done so. Says whether it did.
    pub(crate) fn end(self: &Arc<Self>, turn: &LiveTurn, last: &[AgentEvent]) -> bool {
        let state = &mut *lock(&self.state);
        state.turns.remove(turn.session_id());
        let earlier =
            turn.end(StopCause::Returned, if state.is_stopped { stopped() } else { turn_over() });
        let is_due = earlier.is_none_or(|end| end.kind() != ErrorKind::Discarded);
        self.change_in(state, turn.session_id(), |session, books| {
            is_due.then(|| session.end_turn(turn.turn_id(), last, books))
        });
        is_due
    }

    /// Empties `event` at the moment that it queues or refuses it.
    pub(crate) async fn emit(
        self: &Arc<Self>,
        turn: &LiveTurn,
        event: &mut Option<Unqueued>,
    ) -> Result<()> {
        tokio::task::consume_budget().await;
        if event.is_none() {
            return Ok(());
        }
        let (durable, must_yield) = loop {
            let (room, change) = {
                let state = &mut *lock(&self.state);
                let queued =
                    self.try_queue(state, turn, event, false).inspect_err(|_| *event = None)?;
                if let Some((serial, must_yield)) = queued {
                    break (state.durable(Some((turn.session_id(), serial))), must_yield);
                }
                (self.on_room.notified(), turn.changed(i64::MAX))
            };
            tokio::select! {
                biased;
                () = room => {}
                () = change => {}
            }
        };
        if must_yield {
            // A loop of emits never waits otherwise, and would starve the connection's task.
            tokio::task::yield_now().await;
        }
        durable.await
    }

    /// For destructors, which cannot wait for room or report an error.
    pub(crate) fn emit_now(self: &Arc<Self>, turn: &LiveTurn, event: Unqueued) {
        let _ = self.try_queue(&mut lock(&self.state), turn, &mut Some(event), true);
    }

    /// Gives the event's serial, and whether it queues behind a full window with no disk to wait for.
    fn try_queue(
        self: &Arc<Self>,
        state: &mut State,
        turn: &LiveTurn,
        event: &mut Option<Unqueued>,
        may_overdraw: bool,
    ) -> Result<Option<(i64, bool)>> {
        turn.check_live()?;
        let size = event.as_ref().map_or(0, |(_, body)| body.len());
        let queue = |session: &mut Session, books: &mut Books| {
            let fits = books.has_room(size, session.outbox().is_settled())? || may_overdraw;
            Ok(event.take_if(|_| fits).map(|event| {
                turn.recording().add_event(&event.0, &event.1);
                let is_behind = session.outbox().events().len() >= books.limits().event_window;
                (
                    session.push(turn.turn_id(), event, books),
                    is_behind && !books.journal().has_file(),
                )
            }))
        };
        self.change_in(state, turn.session_id(), queue).unwrap_or_else(|| Err(turn_over()))
    }

    /// Sends a delta once the events before it are stored, so that it does not overtake them.
    pub(crate) fn send_delta(self: &Arc<Self>, turn: &LiveTurn, delta: SessionEventDeltaParams) {
        let state = &mut *lock(&self.state);
        let hold = |session: &mut Session, books: &mut Books| session.push_delta(delta, books);
        if state.peer.is_some()
            && turn.check_live().is_ok()
            && let Some(Some(serial)) = self.change_in(state, turn.session_id(), hold)
        {
            self.change_after(MAX_DELTA_HOLD, turn.session_id(), move |session, books, peer| {
                while let Some((mut delta, peer)) =
                    session.next_delta(serial, books).zip(peer.as_ref())
                {
                    let _ = delta.set_member(OVERTAKES, true.into());
                    peer.try_notify::<SessionEventDelta>(&delta);
                }
            });
        }
    }

    /// Waits until all that the session has queued so far is stored, for as long as the turn lives.
    pub(crate) async fn flush(&self, turn: &LiveTurn) -> Result<()> {
        let mut last = None;
        loop {
            let change = {
                let state = lock(&self.state);
                let outbox = state.sessions.get(turn.session_id()).map(Session::outbox);
                let queued = outbox.and_then(|outbox| outbox.events().back()).map(Event::serial);
                let serial = *last.get_or_insert(queued.unwrap_or(0));
                let change = turn.changed(serial);
                turn.check_live()?;
                if outbox.is_none_or(|outbox| outbox.first_serial() > serial) {
                    return Ok(());
                }
                change
            };
            change.await;
        }
    }

    /// Waits until the session's earlier turns have nothing left to deliver.
    pub(crate) async fn flush_earlier_turns(&self, turn: &LiveTurn) -> Result<()> {
        loop {
            let (settled, change) = {
                let state = lock(&self.state);
                let session = state.sessions.get(turn.session_id());
                let first = session.and_then(|session| session.outbox().events().front());
                let Some(first) = first.filter(|it| it.turn_id() != turn.turn_id()) else {
                    return Ok(());
                };
                let waits = (self.on_settled.notified(), turn.changed(first.serial()));
                turn.check_live().map(|()| waits)?
            };
            // Which of the two rings depends on whether the turn has begun.
            tokio::select! {
                biased;
                () = settled => {}
                () = change => {}
            }
        }
    }

    /// Waits until `holds`, which is asked whenever a session without a turn has delivered events.
    pub(crate) async fn until_settled(&self, holds: impl Fn(&mut Sessions) -> bool) {
        until(&self.on_settled, || self.sessions(&holds)).await;
    }

    /// The endings that a restart adds wait for the first commit, which must then send them.
    pub(crate) fn restore(&self, rows: &[(i64, String)]) -> Option<()> {
        let state = &mut *lock(&self.state);
        state.sessions.restore(rows)?;
        let waiting = state.sessions.oldest_first(|session| !session.outbox().is_settled());
        state.next_commit.sessions.extend(waiting);
        Some(())
    }

    pub(crate) async fn news(&self) {
        self.on_news.notified().await;
    }

    /// Also says whether every event is acked.
    pub(crate) fn begin_commit(&self) -> (Changes, Commit, bool) {
        let state = &mut *lock(&self.state);
        let books = state.sessions.books();
        let is_all_acked = books.stats().unacked() == 0;
        state.next_commit.wants_scrub = books.journal().take_scrub();
        (books.journal().begin_commit(), std::mem::take(&mut state.next_commit), is_all_acked)
    }

    /// A failure takes back the events whose emits it fails, and keeps the rest for the next.
    pub(crate) fn end_commit(self: &Arc<Self>, commit: Commit, failure: Option<(Error, Changes)>) {
        let state = &mut *lock(&self.state);
        let (error, unwritten) = failure.unzip();
        for (event, done) in commit.waiters {
            if let Some((id, serial)) = event.filter(|_| error.is_some()) {
                self.change_in(state, &id, |session, books| session.retract(serial, books));
            }
            let _ = done.send(error.clone().map_or(Ok(()), Err));
        }
        state.sessions.books().journal().end_commit(unwritten.unwrap_or_default());
        commit.sessions.iter().for_each(|id| _ = self.change_in(state, id, |_, _| ()));
    }
}

fn classify(answer: Result<&str, Failure>) -> Answer {
    // As a harness on this sdk begins it.
    let acked = |json: &str| {
        let (number, _) = json.strip_prefix(ACK_OPENING)?.split_once(',')?;
        number.parse().ok()
    };
    if let Some(acked) = answer.as_ref().ok().and_then(|json| acked(json)) {
        return Answer::Stored { acked: Some(acked) };
    }
    match answer.map(serde_json::from_str::<SessionEventResult>) {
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
