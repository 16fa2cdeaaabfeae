//! What an executor keeps of one session between its turns: those that it remembers, and all that
//! it has yet to deliver. The journal follows each change.

use std::collections::VecDeque;
use std::sync::Arc;

use serde_json::value::RawValue;

use super::books::{Books, listed_bytes};
use super::journal::Record;
use super::outbox::{Answer, Effects, Event, Outbox, Ticket, Unqueued};
use crate::events::failure_events;
use crate::json::to_json;
use crate::protocol::types::{
    AgentErrorCode, AgentEvent, SessionEventDeltaParams as Delta, StopReasonType,
};
use crate::support::new_id;

const REMEMBERED_TURNS: usize = 1024;
const REMEMBERED_INPUTS: usize = 4096;

struct PastTurn {
    key: i64,
    id: Arc<str>,
    result: Box<RawValue>,
    /// Whether the harness refused its ending, as it does once the session has moved.
    owes_ending: bool,
}

#[derive(Default)]
pub(crate) struct Session {
    id: Arc<str>,
    id_bytes: usize,
    /// Whether it is counted among the sessions with events to deliver.
    is_counted: bool,
    key: i64,
    /// Whether a conversation is open.
    is_open: bool,
    /// Whether this process has taken an input of it, and not only read turns from the file.
    has_run_here: bool,
    /// The turns and inputs that were accepted, so that a repeat runs nothing.
    turns: VecDeque<PastTurn>,
    inputs: VecDeque<Box<str>>,
    outbox: Outbox,
    /// The commit that must be done before anything is sent, since it holds a renumbering.
    numbering_commit: u64,
    /// Deltas that wait for the ack of the event with that serial, and hold up those behind it.
    held_deltas: VecDeque<(i64, Delta)>,
}

impl Session {
    pub(crate) fn new(id: Arc<str>, key: i64) -> Self {
        Self { id_bytes: listed_bytes(&id), id, key, ..Self::default() }
    }

    /// Takes in its records from the file: the session's own last, as that needs the events.
    pub(crate) fn restore(&mut self, key: i64, record: Record<'_>, books: &mut Books) {
        match record {
            Record::Session { head_sequence, is_proven, is_open, .. } => {
                let events = std::mem::take(&mut self.outbox).into_events();
                self.outbox = Outbox::restored(head_sequence, is_proven, events);
                self.is_open = is_open;
            }
            Record::Turn { turn_id, result, is_running: owes_ending, .. } => {
                let turn =
                    PastTurn { key, id: turn_id.into(), result: result.to_owned(), owes_ending };
                remember(&mut self.turns, turn, REMEMBERED_TURNS);
            }
            Record::Event { turn_id, event_id, event, is_substitute, .. } => {
                let event =
                    Event::new(key, 0, turn_id.into(), (event_id.into(), event.to_string()));
                books.add_event(event.weight());
                self.outbox.push(event.substitute_if(is_substitute));
            }
        }
    }

    pub(crate) fn id(&self) -> &Arc<str> {
        &self.id
    }

    pub(crate) fn is_open(&self) -> bool {
        self.is_open
    }

    pub(crate) fn has_run_here(&self) -> bool {
        self.has_run_here
    }

    /// Rises with each turn of any session.
    pub(crate) fn last_used(&self) -> i64 {
        self.turns.back().map_or(0, |turn| turn.key)
    }

    pub(crate) fn outbox(&self) -> &Outbox {
        &self.outbox
    }

    /// What this turn's start was answered with, or with `None` the latest turn's.
    pub(crate) fn result_of(&self, turn_id: Option<&str>) -> Option<&RawValue> {
        let turn = self.turns.iter().rfind(|turn| turn_id.is_none_or(|id| *id == *turn.id));
        turn.map(|turn| &*turn.result)
    }

    pub(crate) fn knows_input(&self, input_id: &str) -> bool {
        self.inputs.iter().any(|known| **known == *input_id)
    }

    pub(crate) fn remember_input(&mut self, input_id: &str) {
        self.has_run_here = true;
        remember(&mut self.inputs, input_id.into(), REMEMBERED_INPUTS);
    }

    /// Says whether a conversation was open.
    pub(crate) fn accept_turn(
        &mut self,
        id: &Arc<str>,
        result: Box<RawValue>,
        books: &mut Books,
    ) -> bool {
        let key = books.journal().next_key();
        let turn = PastTurn { key, id: id.clone(), result, owes_ending: false };
        if let Some(forgotten) = remember(&mut self.turns, turn, REMEMBERED_TURNS) {
            books.journal().set(forgotten.key, None);
        }
        let was_open = std::mem::replace(&mut self.is_open, true);
        self.record(books);
        self.record_turn(id, true, books);
        was_open
    }

    /// Undoes [`Self::accept_turn`], which did not reach the disk.
    pub(crate) fn take_back_turn(&mut self, was_open: bool, books: &mut Books) {
        self.turns.pop_back().inspect(|turn| books.journal().set(turn.key, None));
        self.is_open = was_open;
        self.record(books);
    }

    /// Queues a turn's last events, whatever the outbox holds.
    pub(crate) fn end_turn(&mut self, turn_id: &Arc<str>, last: &[AgentEvent], books: &mut Books) {
        self.record_turn(turn_id, false, books);
        for event in last {
            self.push(turn_id, (new_id("evt"), to_json(event)), books);
        }
    }

    /// Ends this turn as failed, or with `None` each one, if its ending is owed.
    pub(crate) fn pay_endings(&mut self, turn_id: Option<&str>, why: &str, books: &mut Books) {
        let is_due = |turn: &PastTurn| turn.owes_ending && turn_id.is_none_or(|id| *id == *turn.id);
        while let Some(turn) = self.turns.iter_mut().find(|turn| is_due(turn)) {
            turn.owes_ending = false;
            let (turn_id, code) = (turn.id.clone(), AgentErrorCode::AgentError);
            let last = failure_events(code.as_str(), why, StopReasonType::EndTurn);
            self.end_turn(&turn_id, &last, books);
        }
    }

    /// A harness that does not hear of a close can still repeat a start, so the turns stay.
    /// Says whether a conversation was open.
    pub(crate) fn close(&mut self, is_announced: bool, books: &mut Books) -> bool {
        if is_announced {
            self.turns.drain(..).for_each(|turn| books.journal().set(turn.key, None));
            self.inputs.clear();
            books.journal().ask_for_scrub();
        }
        let was_open = std::mem::take(&mut self.is_open);
        self.record(books);
        was_open
    }

    /// Brings the count of sessions with events to deliver up to date.
    pub(crate) fn recount(&mut self, books: &mut Books) {
        let is_unsettled = !self.outbox.is_settled();
        if is_unsettled && !self.is_counted {
            books.add_unsettled(self.id_bytes);
        } else if !is_unsettled && self.is_counted {
            books.remove_unsettled(self.id_bytes);
        }
        self.is_counted = is_unsettled;
    }

    pub(crate) fn ask_for_numbering(&mut self) {
        self.outbox.ask_for_numbering();
    }

    /// Frees what it does not need while all is delivered, and says whether that is everything.
    pub(crate) fn release_memory(&mut self, books: &mut Books) -> bool {
        if !self.outbox.is_settled() {
            return false;
        }
        self.outbox.release_memory();
        self.held_deltas.shrink_to_fit();
        let is_spent = !self.is_open && self.turns.is_empty();
        if is_spent {
            books.journal().set(self.key, None);
        }
        is_spent
    }

    /// Gives the event's serial.
    pub(crate) fn push(&mut self, turn_id: &Arc<str>, event: Unqueued, books: &mut Books) -> i64 {
        let (serial, commit) = (books.journal().next_key(), books.journal().next_commit());
        let event = Event::new(serial, commit, turn_id.clone(), event);
        self.note_queued(&event, books);
        self.outbox.push(event);
        serial
    }

    /// Takes back an event that never reached the disk, and so was never sent.
    pub(crate) fn retract(&mut self, serial: i64, books: &mut Books) {
        self.outbox.retract(serial).inspect(|event| note_removed(event, false, books));
    }

    /// Queues a delta behind the events so far. If it is the first to wait for the last of them,
    /// this gives that event's serial.
    pub(crate) fn push_delta(&mut self, delta: Delta, books: &mut Books) -> Option<i64> {
        let last = self.outbox.events().back().map(Event::serial);
        let is_first = self.held_deltas.back().map(|(after, _)| *after) != last;
        books.add_delta(weight_of(&delta)).then_some(())?;
        self.held_deltas.push_back((last.unwrap_or(0), delta));
        last.filter(|_| is_first)
    }

    /// The next delta that waits for no unacked event, or for none after `serial`.
    pub(crate) fn next_delta(&mut self, serial: i64, books: &mut Books) -> Option<Delta> {
        let (after, _) = self.held_deltas.front()?;
        let is_due = *after <= serial || *after < self.outbox.first_serial();
        let (_, delta) = is_due.then(|| self.held_deltas.pop_front())??;
        books.remove_delta(weight_of(&delta));
        Some(delta)
    }

    pub(crate) fn next_event(&mut self, books: &mut Books) -> Option<(Ticket, &Event, &Arc<str>)> {
        let (window, journal) = (books.limits().event_window, books.journal());
        let last_serial = self.held_deltas.front().map_or(i64::MAX, |(after, _)| *after);
        let may_go = |event: &Event| {
            event.serial() <= last_serial
                && journal.is_done(event.commit().max(self.numbering_commit))
        };
        let (ticket, event) = self.outbox.next(window, may_go)?;
        books.count_resend(ticket.is_resend());
        Some((ticket, event, &self.id))
    }

    pub(crate) fn wake(&mut self) {
        self.outbox.wake();
    }

    pub(crate) fn answer(&mut self, ticket: Ticket, answer: Answer, books: &mut Books) -> Effects {
        let (mut effects, was_proven) = (Effects::default(), self.outbox.is_proven());
        self.outbox.answer(ticket, answer, &mut effects);
        effects.stored.iter().for_each(|event| note_removed(event, true, books));
        effects.discarded.iter().for_each(|event| note_removed(event, false, books));
        if let Some((turn_id, _)) = &effects.rejection {
            self.outbox.events().iter().take(2).for_each(|event| self.note_queued(event, books));
            self.record_turn(turn_id, false, books);
        }
        if let Some(turn_id) = &effects.lost_ending {
            self.turns.iter_mut().for_each(|turn| turn.owes_ending |= turn.id == *turn_id);
            self.record_turn(turn_id, true, books);
        }
        // Either can be the last of a deleted session.
        if !effects.discarded.is_empty() || (!self.is_open && !effects.stored.is_empty()) {
            books.journal().ask_for_scrub();
        }
        let renumbered = effects.renumbered || !effects.discarded.is_empty();
        if renumbered || was_proven != self.outbox.is_proven() {
            self.numbering_commit = books.journal().next_commit();
        }
        if renumbered || !effects.stored.is_empty() {
            self.record(books);
        }
        effects
    }

    fn note_queued(&self, event: &Event, books: &mut Books) {
        books.add_event(event.weight());
        if books.journal().has_file() {
            books.journal().set(event.serial(), event.record(&self.id));
        }
    }

    fn record(&self, books: &mut Books) {
        let (session_id, is_open) = ((*self.id).into(), self.is_open);
        let (head_sequence, is_proven) = (self.outbox.head_sequence(), self.outbox.is_proven());
        let record = Record::Session { session_id, head_sequence, is_proven, is_open };
        books.journal().set(self.key, Some(record));
    }

    fn record_turn(&self, turn_id: &str, is_running: bool, books: &mut Books) {
        if let Some(PastTurn { key, result, .. }) = self.turns.iter().rfind(|it| *it.id == *turn_id)
        {
            let (session_id, turn_id) = ((*self.id).into(), turn_id.into());
            books
                .journal()
                .set(*key, Some(Record::Turn { session_id, turn_id, result, is_running }));
        }
    }
}

fn note_removed(event: &Event, is_acked: bool, books: &mut Books) {
    books.remove_event(event.weight(), is_acked);
    books.journal().set(event.serial(), None);
}

fn weight_of(delta: &Delta) -> usize {
    delta.text.len() + delta.session_id.len() + delta.turn_id.len() + 256
}

/// Gives back the item that this pushes out.
fn remember<T>(list: &mut VecDeque<T>, item: T, limit: usize) -> Option<T> {
    let oldest = if list.len() >= limit { list.pop_front() } else { None };
    // Most sessions stay short, and growth would start at four.
    list.reserve_exact(usize::from(list.is_empty()));
    list.push_back(item);
    oldest
}
