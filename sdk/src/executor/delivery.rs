//! Drives each session's [`Outbox`](super::outbox::Outbox): from the queue to the wire, and from
//! an answer back to the queue, the file and those who wait.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tokio::sync::oneshot;

use super::StopCause;
use super::journal::{Journal, Record};
use super::outbox::{Answer, Effects, Event, Ticket};
use super::session::{Flush, Phase, Session};
use super::state::{Admission, Shared, State, stopped};
use crate::events::{OVERTAKES, error_event, idle_event, to_raw};
use crate::protocol::methods::{self, Method};
use crate::protocol::types::{AgentErrorCode, StopReasonType, TurnOutcome};
use crate::protocol::types::{
    JsonRpcErrorCode as Code, SessionEventDeltaParams, SessionEventResult,
};
use crate::rpc::{Failure, Lane};
use crate::support::{Backoff, new_id, spawn_if_running};
use crate::{Error, ErrorKind, Result};

/// Deltas that wait for earlier events are dropped beyond this.
const MAX_HELD_DELTA_BYTES: usize = 4 << 20;
const MAX_DELTA_HOLD: std::time::Duration = std::time::Duration::from_secs(3);

/// `SessionEventParams` with the event left as JSON text, so that it is serialised once however
/// often it is sent. A test holds it to the generated type.
#[derive(Serialize)]
struct EventParams<'a> {
    session_id: &'a str,
    turn_id: &'a str,
    event_id: &'a str,
    idempotency_key: &'a str,
    sequence: i64,
    event: &'a RawValue,
}

impl Shared {
    /// Queues an event whatever the outbox holds. Gives its serial, and whether the window is full.
    pub(super) fn enqueue(
        self: &Arc<Self>,
        state: &mut State,
        (session_id, turn_id): (&Arc<str>, &Arc<str>),
        id: String,
        body: Box<RawValue>,
    ) -> (i64, bool) {
        let serial = state.next_serial();
        let Some(session) = state.sessions.get_mut(session_id) else { return (serial, false) };
        let event = Event {
            serial,
            commit: state.journal.next_commit,
            turn_id: turn_id.clone(),
            id: id.into(),
            body,
            is_substitute: false,
            strikes: 0,
        };
        record_event(&mut state.journal, session_id, &event);
        state.outbox_bytes += event.weight();
        state.stats.queued += 1;
        session.outbox.push(event);
        let is_backlog = session.outbox.events().len() > state.limits.event_window;
        if !is_backlog {
            self.pump(state, session_id);
        }
        (serial, is_backlog)
    }

    /// Ends a turn that is no longer running.
    pub(super) fn end_as_failed(
        self: &Arc<Self>,
        state: &mut State,
        ids: (&Arc<str>, &Arc<str>),
        why: &str,
    ) {
        if let Some(session) = state.sessions.get(ids.0) {
            record_turn(&mut state.journal, ids, session, false);
        }
        let error = error_event(AgentErrorCode::AgentError.as_str(), why);
        for event in [error, idle_event(StopReasonType::EndTurn, TurnOutcome::Failed)] {
            self.enqueue(state, ids, new_id("evt"), to_raw(&event));
        }
    }

    /// Sends what the session's window allows.
    pub(super) fn pump(self: &Arc<Self>, state: &mut State, session_id: &Arc<str>) {
        let (Some(peer), Some(session)) = (&state.peer, state.sessions.get_mut(session_id)) else {
            return;
        };
        let head = session.outbox.events().front().map_or(i64::MAX, |event| event.serial);
        while session.held_deltas.front().is_some_and(|(after, _)| *after < head)
            && let Some((_, delta)) = session.held_deltas.pop_front()
        {
            state.held_delta_bytes -= weight_of(&delta);
            peer.try_notify::<methods::SessionEventDelta>(&delta);
        }
        let committed = state.journal.committed;
        if session.numbering_commit > committed {
            return;
        }
        let last_serial = session.held_deltas.front().map_or(i64::MAX, |(after, _)| *after);
        let may_go = |event: &Event| event.commit <= committed && event.serial <= last_serial;
        while let Some((ticket, event)) = session.outbox.next(state.limits.event_window, may_go) {
            let params = EventParams {
                session_id,
                turn_id: &event.turn_id,
                event_id: &event.id,
                idempotency_key: &event.id,
                sequence: ticket.sequence,
                event: &event.body,
            };
            let (shared, session_id) = (self.clone(), session_id.clone());
            let on_answer = move |answer: Result<&str, Failure>| {
                shared.on_answer(&session_id, ticket, classify(answer));
            };
            let method = (methods::SessionEvent::NAME, Lane::Event);
            if peer.request(method, &params, event.weight(), Box::new(on_answer)).is_err() {
                let unsent = Answer::Lost { was_largest: false, too_big: false };
                let mut effects = Effects::default();
                session.outbox.answer(ticket, unsent, &mut effects);
                // The next connection wakes it.
                return;
            }
            state.stats.resent += u64::from(ticket.is_resend);
        }
    }

    pub(super) fn pump_all(self: &Arc<Self>, state: &mut State) {
        let mut waiting = Vec::new();
        for (session_id, session) in &mut state.sessions {
            session.outbox.wake();
            waiting.extend(session.outbox.events().front().map(|e| (e.serial, session_id.clone())));
        }
        waiting.sort_unstable();
        waiting.iter().for_each(|(_, session_id)| self.pump(state, session_id));
    }

    fn on_answer(self: &Arc<Self>, session_id: &Arc<str>, ticket: Ticket, answer: Answer) {
        let state = &mut *self.lock();
        let Some(session) = state.sessions.get_mut(session_id) else { return };
        let mut effects = Effects::default();
        let was_proven = session.outbox.is_proven();
        session.outbox.answer(ticket, answer, &mut effects);

        let bytes_before = state.outbox_bytes;
        for event in effects.stored.iter().chain(&effects.discarded) {
            state.outbox_bytes -= event.weight();
            state.journal.delete(event.serial);
        }
        state.stats.acked += effects.stored.len() as u64;
        state.stats.discarded += effects.discarded.len() as u64;
        if effects.rejection.is_some() {
            for substitute in session.outbox.events().iter().take(2) {
                state.outbox_bytes += substitute.weight();
                state.stats.queued += 1;
                record_event(&mut state.journal, session_id, substitute);
            }
        }
        let renumbered = effects.renumbered || !effects.discarded.is_empty();
        if renumbered || was_proven != session.outbox.is_proven() {
            session.numbering_commit = state.journal.next_commit;
        }
        if renumbered || !effects.stored.is_empty() {
            record_session(&mut state.journal, session_id, session);
        }
        if let Some(Event { turn_id, .. }) = effects.discarded.first() {
            let reason = effects.rejection.as_deref().unwrap_or("event_rejected");
            self.on_rejection(state, session_id, turn_id, reason);
            if let Some(session) =
                state.sessions.get_mut(session_id).filter(|_| effects.has_lost_ending)
            {
                let turns = session.memory.turns.iter_mut().filter(|turn| turn.id == *turn_id);
                turns.for_each(|turn| turn.owes_ending = true);
                record_turn(&mut state.journal, (session_id, turn_id), session, true);
            }
        }
        if let Some(failures) = effects.rest {
            self.wake_after(session_id.clone(), failures);
        }
        self.pump(state, session_id);
        self.after_shrinking(state, session_id, bytes_before);
    }

    fn on_rejection(
        self: &Arc<Self>,
        state: &mut State,
        session_id: &Arc<str>,
        turn_id: &Arc<str>,
        reason: &str,
    ) {
        tracing::warn!(?session_id, ?turn_id, "the harness rejected an event for good");
        let Some(session) = state.sessions.get_mut(session_id) else { return };
        for flush in session.flushes.extract_if(.., |flush| flush.turn_id.as_ref() == Some(turn_id))
        {
            let _ = flush.done.send(Err(Error::new(ErrorKind::Discarded, reason)));
        }
        if let Some(running) = session.running(turn_id) {
            running.rejection.get_or_insert_with(|| reason.to_owned());
            self.stop_turn(running, StopCause::EventRejected);
            record_turn(&mut state.journal, (session_id, turn_id), session, false);
        }
    }

    fn wake_after(self: &Arc<Self>, session_id: Arc<str>, failures: u32) {
        let shared = Arc::downgrade(self);
        spawn_if_running(async move {
            tokio::time::sleep(Backoff::RETRY.delay(failures)).await;
            let Some(shared) = shared.upgrade() else { return };
            let state = &mut *shared.lock();
            if let Some(session) = state.sessions.get_mut(&session_id) {
                session.outbox.wake();
                shared.pump(state, &session_id);
            }
        });
    }

    /// Tells those who wait on the outbox that it has shrunk from `bytes_before`.
    pub(super) fn after_shrinking(
        &self,
        state: &mut State,
        session_id: &Arc<str>,
        bytes_before: usize,
    ) {
        // Waking at the limit itself would wake every emitter for every ack.
        let low_water = state.limits.max_outbox_bytes - state.limits.max_outbox_bytes / 16;
        if bytes_before >= low_water && state.outbox_bytes < low_water {
            self.room.notify_waiters();
        }
        let Some(session) = state.sessions.get_mut(session_id) else { return };
        let head = session.outbox.events().front().map_or(i64::MAX, |event| event.serial);
        for flush in session.flushes.extract_if(.., |flush| flush.serial < head) {
            let _ = flush.done.send(Ok(()));
        }
        if session.outbox.events().is_empty() {
            match &session.phase {
                Phase::Running(running) => running.turn.wake_emitters(),
                _ => state.tidy(session_id),
            }
            if state.outbox_bytes == 0 {
                self.quiet.notify_waiters();
            }
        }
    }
}

impl Shared {
    /// Sends a delta once the events before it are stored, so that it does not overtake them.
    pub(super) fn send_delta(self: &Arc<Self>, state: &mut State, delta: SessionEventDeltaParams) {
        let session = state.sessions.get_mut(&*delta.session_id);
        let (Some(peer), Some(session)) = (&state.peer, session) else { return };
        match session.outbox.events().back() {
            None => _ = peer.try_notify::<methods::SessionEventDelta>(&delta),
            Some(last) if state.held_delta_bytes < MAX_HELD_DELTA_BYTES => {
                if session.held_deltas.back().is_none_or(|(after, _)| *after != last.serial) {
                    self.release_deltas_later(delta.session_id.as_str().into(), last.serial);
                }
                state.held_delta_bytes += weight_of(&delta);
                session.held_deltas.push_back((last.serial, delta));
            }
            Some(_) => {}
        }
    }

    fn release_deltas_later(self: &Arc<Self>, session_id: Arc<str>, serial: i64) {
        let shared = Arc::downgrade(self);
        spawn_if_running(async move {
            tokio::time::sleep(MAX_DELTA_HOLD).await;
            let Some(shared) = shared.upgrade() else { return };
            let state = &mut *shared.lock();
            while let Some(session) = state.sessions.get_mut(&session_id)
                && session.held_deltas.front().is_some_and(|(after, _)| *after <= serial)
                && let Some((_, mut delta)) = session.held_deltas.pop_front()
            {
                state.held_delta_bytes -= weight_of(&delta);
                let _ = delta.set_member(OVERTAKES, true.into());
                _ = state
                    .peer
                    .as_ref()
                    .map(|it| it.try_notify::<methods::SessionEventDelta>(&delta));
            }
            shared.pump(state, &session_id);
        });
    }
}

impl State {
    pub(super) fn drop_held_deltas(&mut self) {
        if std::mem::take(&mut self.held_delta_bytes) > 0 {
            self.sessions.values_mut().for_each(|session| session.held_deltas.clear());
        }
    }

    /// A wait until all that the session has queued so far has left the outbox. It fails if an
    /// event of `turn_id` is discarded.
    pub(super) fn flush(
        &mut self,
        session_id: &str,
        turn_id: Option<&Arc<str>>,
    ) -> impl Future<Output = Result<()>> + use<> {
        let (done, wait) = oneshot::channel();
        let session = self.sessions.get_mut(session_id);
        let last = session.as_ref().and_then(|s| s.outbox.events().back()).map(|last| last.serial);
        match session.zip(last) {
            _ if self.admission == Admission::Stopped => {}
            Some((session, serial)) => {
                session.flushes.retain(|flush| !flush.done.is_closed());
                session.flushes.push(Flush { serial, turn_id: turn_id.cloned(), done });
            }
            None => drop(done.send(Ok(()))),
        }
        async { wait.await.unwrap_or_else(|_| Err(stopped())) }
    }

    /// Frees what a session at rest does not need, and all of it once it is closed.
    pub(super) fn tidy(&mut self, session_id: &str) {
        let Some(session) = self.sessions.get_mut(session_id) else { return };
        if !session.is_at_rest() {
            return;
        }
        if session.is_open || session.has_lapsed {
            session.outbox.release_memory();
            session.held_deltas.shrink_to_fit();
            session.flushes = Vec::new();
            session.deferred.shrink_to_fit();
        } else {
            session.forget_turns(&mut self.journal);
            self.journal.delete(session.key);
            self.sessions.remove(session_id);
        }
    }
}

fn weight_of(delta: &SessionEventDeltaParams) -> usize {
    delta.text.len() + delta.session_id.len() + delta.turn_id.len() + 256
}

fn classify(answer: Result<&str, Failure>) -> Answer {
    /// What matters of `SessionEventResult`, as it is usually spelled.
    #[derive(Deserialize)]
    struct Ack {
        accepted: bool,
        acked_sequence: Option<i64>,
    }
    let in_full = |json| {
        let SessionEventResult { accepted, acked_sequence, .. } = serde_json::from_str(json)?;
        serde_json::Result::Ok(Ack { accepted, acked_sequence })
    };
    match answer.map(|json| serde_json::from_str(json).or_else(|_| in_full(json))) {
        Ok(Ok(Ack { accepted: true, acked_sequence })) => Answer::Stored { acked: acked_sequence },
        Ok(Ok(Ack { accepted: false, .. })) => Answer::Rejected("not accepted".to_owned()),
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

fn record_event(journal: &mut Journal, session_id: &Arc<str>, event: &Event) {
    let record = Record::Event {
        session_id: (&**session_id).into(),
        turn_id: (&*event.turn_id).into(),
        event_id: (&*event.id).into(),
        event: &event.body,
        is_substitute: event.is_substitute,
    };
    journal.put(event.serial, session_id, &record);
}

pub(super) fn record_session(journal: &mut Journal, session_id: &Arc<str>, session: &Session) {
    let record = Record::Session {
        session_id: (&**session_id).into(),
        head_sequence: session.outbox.head_sequence(),
        is_proven: session.outbox.is_proven(),
        is_open: session.is_open,
    };
    if session.key != 0 {
        journal.put(session.key, session_id, &record);
    }
}

pub(super) fn record_turn(
    journal: &mut Journal,
    (session_id, turn_id): (&Arc<str>, &Arc<str>),
    session: &Session,
    is_running: bool,
) {
    let Some(turn) = session.memory.turns.iter().rfind(|turn| turn.id == *turn_id) else { return };
    let record = Record::Turn {
        session_id: (&**session_id).into(),
        turn_id: (&*turn.id).into(),
        result: &turn.result,
        is_running,
    };
    journal.put(turn.key, session_id, &record);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::types::SessionEventParams;

    #[test]
    fn the_borrowed_params_are_the_generated_ones() {
        let event = to_raw(&error_event("code", "text"));
        let borrowed = EventParams {
            session_id: "s",
            turn_id: "t",
            event_id: "e",
            idempotency_key: "k",
            sequence: 7,
            event: &event,
        };
        let generated = SessionEventParams::new(serde_json::from_str(event.get()).unwrap(), "s")
            .with_turn_id("t")
            .with_event_id("e")
            .with_idempotency_key("k")
            .with_sequence(7);
        assert_eq!(
            serde_json::to_value(borrowed).unwrap(),
            serde_json::to_value(generated).unwrap()
        );
    }

    #[test]
    fn the_generated_result_reads_as_an_ack() {
        let result = to_raw(&SessionEventResult::new(true, "e").with_acked_sequence(7));
        assert!(matches!(classify(Ok(result.get())), Answer::Stored { acked: Some(7) }));
    }
}
