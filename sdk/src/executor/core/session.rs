//! All that an executor has of one session: what it is doing, the turns that it remembers, and what it
//! has yet to deliver. The journal follows each change.

use std::collections::VecDeque;
use std::sync::Arc;

use bma_executor_rpc::compaction::Identity;
use bma_executor_rpc::end_cause::{self, EndCause};
use bma_executor_rpc::events::failure_events;
use bma_executor_rpc::ids::new_id;
use serde_json::value::RawValue;

use super::budget::{Budget, Usage, listed_bytes};
use super::journal::Record;
use super::outbox::{Answer, Effects, Event, NewEvent, Outbox, Ticket};
use crate::protocol::types::{
    AgentErrorCode, AgentEvent, SessionEventDeltaParams as Delta, StopReasonType,
};

const REMEMBERED_TURNS: usize = 1024;
const REMEMBERED_INPUTS: usize = 4096;

struct PastTurn {
    key: i64,
    id: Arc<str>,
    result: Box<RawValue>,
    /// Whether the harness refused its ending, as it does once the session has moved.
    owes_ending: bool,
    keeping: Keeping,
}

/// Where a turn and its events last through a crash.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Keeping {
    /// In the outbox file, if there is one.
    Journal,
    /// In the working log, and never in the file. The number is that of the start which took it up.
    WorkingLog { resume_number: Option<u64> },
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) enum Phase {
    #[default]
    Idle,
    /// The agent decides whether to take a turn.
    Opening,
    Running(Arc<str>),
    /// The turn is over, and its last hook runs.
    Ending,
    Compacting(Arc<Identity>),
    /// A compaction is being cancelled for good.
    Barring,
}

/// Who has brought about a close that is under way.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Closing {
    /// The harness.
    Asked,
    /// The executor, to make room or with its lease.
    Unasked,
}

/// `A` is what the runtime keeps while a turn or a close is under way.
#[derive(Default)]
pub(crate) struct Session<A> {
    id: Arc<str>,
    id_bytes: usize,
    phase: Phase,
    closing: Option<Closing>,
    activity: Option<Box<A>>,
    /// Its share of the budget, as last counted.
    usage: Usage,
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
    /// While a turn is being recorded: the last event that the working log has. No later one is sent.
    recorded_through: Option<i64>,
    /// Whether it has dropped a turn, which the harness learns by missing it in a registration.
    is_unlisted: bool,
    /// Whether it has been compacted since its last turn.
    is_newly_compacted: bool,
}

impl<A: Default> Session<A> {
    pub(crate) fn new(id: Arc<str>, key: i64) -> Self {
        Self { id_bytes: listed_bytes(&id), id, key, ..Self::default() }
    }

    pub(crate) fn activity_mut(&mut self) -> &mut A {
        self.activity.get_or_insert_default()
    }
}

impl<A> Session<A> {
    pub(crate) fn activity(&self) -> Option<&A> {
        self.activity.as_deref()
    }

    pub(crate) fn phase(&self) -> &Phase {
        &self.phase
    }

    pub(crate) fn set_phase(&mut self, phase: Phase) {
        self.is_unlisted &= phase != Phase::Opening;
        self.phase = phase;
    }

    pub(crate) fn is_running(&self, turn_id: &str) -> bool {
        matches!(&self.phase, Phase::Running(id) if **id == *turn_id)
    }

    pub(crate) fn closing(&self) -> Option<Closing> {
        self.closing
    }

    pub(crate) fn set_closing(&mut self, closing: Option<Closing>) {
        self.closing = closing;
    }

    /// Whether a turn or a close is under way.
    pub(crate) fn is_active(&self) -> bool {
        self.phase != Phase::Idle || self.closing.is_some()
    }

    /// Whether a registration must list it.
    pub(crate) fn is_in_use(&self) -> bool {
        self.phase != Phase::Idle || !self.outbox.is_settled()
    }

    pub(crate) fn is_unlisted(&self) -> bool {
        self.is_unlisted
    }

    pub(crate) fn is_newly_compacted(&self) -> bool {
        self.is_newly_compacted
    }

    pub(crate) fn set_newly_compacted(&mut self, is_so: bool) {
        self.is_newly_compacted = is_so;
    }

    pub(crate) fn has_turns(&self) -> bool {
        !self.turns.is_empty()
    }

    /// Takes in its records from the file: the session's own last, as that needs the events.
    pub(crate) fn restore(&mut self, key: i64, record: Record<'_>, budget: &mut Budget) {
        match record {
            Record::Session { head_sequence, is_proven, is_open, .. } => {
                let events = std::mem::take(&mut self.outbox).into_events();
                self.outbox = Outbox::restored(head_sequence, is_proven, events);
                self.is_open = is_open;
            }
            Record::Turn { turn_id, result, is_running: owes_ending, .. } => {
                let turn = PastTurn {
                    key,
                    id: turn_id.into(),
                    result: result.to_owned(),
                    owes_ending,
                    keeping: Keeping::Journal,
                };
                remember(&mut self.turns, turn, REMEMBERED_TURNS);
            }
            Record::Event { turn_id, event_id, event, is_substitute, .. } => {
                let event = Event::new(
                    key,
                    0,
                    turn_id.into(),
                    NewEvent { id: event_id.into(), body: event.to_owned() },
                );
                budget.add_event(event.weight());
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

    /// What this turn's start was answered with.
    pub(crate) fn result_of(&self, turn_id: &str) -> Option<&RawValue> {
        Some(&self.turns.iter().rfind(|turn| *turn.id == *turn_id)?.result)
    }

    pub(crate) fn latest_result(&self) -> Option<&RawValue> {
        Some(&self.turns.back()?.result)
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
        keeping: Keeping,
        budget: &mut Budget,
    ) -> bool {
        let key = budget.journal().next_key();
        let turn = PastTurn { key, id: id.clone(), result, owes_ending: false, keeping };
        if let Some(forgotten) = remember(&mut self.turns, turn, REMEMBERED_TURNS) {
            budget.journal().set(forgotten.key, None);
        }
        let was_open = std::mem::replace(&mut self.is_open, true);
        self.record(budget);
        self.record_turn(id, true, budget);
        was_open
    }

    /// Undoes [`Self::accept_turn`], which did not reach the disk.
    pub(crate) fn take_back_turn(&mut self, was_open: bool, budget: &mut Budget) {
        if let Some(turn) = self.turns.pop_back() {
            budget.journal().set(turn.key, None);
        }
        self.is_open = was_open;
        self.record(budget);
    }

    /// Queues a turn's last events, whatever the outbox holds.
    pub(crate) fn end_turn(
        &mut self,
        turn_id: &Arc<str>,
        last: &[AgentEvent],
        budget: &mut Budget,
    ) {
        self.record_turn(turn_id, false, budget);
        for event in last {
            self.push(turn_id, NewEvent::new(new_id("evt"), event), budget);
        }
    }

    /// Holds back the events after this serial, or with `None` no longer any.
    pub(crate) fn set_recorded_through(&mut self, serial: Option<i64>) {
        self.recorded_through = serial;
    }

    /// Whether a start with this number is more than a repeat of the one that began the turn here.
    pub(crate) fn is_new_resume(&self, turn_id: &str, number: u64) -> bool {
        let same = Keeping::WorkingLog { resume_number: Some(number) };
        !self.turns.iter().any(|turn| *turn.id == *turn_id && turn.keeping == same)
    }

    /// Forgets a turn that is to go on from its record, with its inputs and its unacked events. Says whether
    /// it had the turn.
    pub(crate) fn drop_turn(&mut self, turn_id: &str, budget: &mut Budget) -> bool {
        let events = self.outbox.events();
        if !events.is_empty() && events.iter().all(|event| **event.turn_id() == *turn_id) {
            for event in self.outbox.discard_all() {
                note_discarded(&event, budget);
            }
            self.drop_deltas(budget);
        }
        let Some(at) = self.turns.iter().position(|turn| *turn.id == *turn_id) else {
            return false;
        };
        if let Some(turn) = self.turns.remove(at) {
            budget.journal().set(turn.key, None);
        }
        self.inputs.clear();
        self.is_unlisted = self.phase != Phase::Opening;
        true
    }

    /// Ends this turn as failed, if its ending is owed.
    pub(crate) fn pay_ending(
        &mut self,
        turn_id: &str,
        cause: EndCause,
        why: &str,
        budget: &mut Budget,
    ) {
        if let Some(turn) =
            self.turns.iter_mut().find(|turn| turn.owes_ending && *turn.id == *turn_id)
        {
            turn.owes_ending = false;
            let turn_id = turn.id.clone();
            let events =
                failure_events(AgentErrorCode::AgentError.as_str(), why, StopReasonType::EndTurn);
            self.end_turn(&turn_id, &events.map(|event| end_cause::mark(event, cause)), budget);
        }
    }

    pub(crate) fn turns_that_owe_an_ending(&self) -> Vec<Arc<str>> {
        self.turns.iter().filter(|turn| turn.owes_ending).map(|turn| turn.id.clone()).collect()
    }

    /// Says whether a conversation was open.
    pub(crate) fn close(&mut self, budget: &mut Budget) -> bool {
        let was_open = std::mem::take(&mut self.is_open);
        self.record(budget);
        was_open
    }

    /// Only after a close that the harness knows of, since it can else still repeat a start.
    pub(crate) fn forget_turns(&mut self, budget: &mut Budget) {
        for turn in self.turns.drain(..) {
            budget.journal().set(turn.key, None);
        }
        self.inputs.clear();
        budget.journal().ask_for_scrub();
    }

    /// Brings its share of the budget up to date, after any change.
    pub(crate) fn recount(&mut self, budget: &mut Budget) {
        let usage = Usage {
            running_turns: matches!(
                self.phase,
                Phase::Opening | Phase::Running(_) | Phase::Compacting(_)
            )
            .into(),
            unfinished_turns: (self.phase != Phase::Idle).into(),
            listed_bytes: if self.is_in_use() { self.id_bytes } else { 0 },
        };
        budget.replace_usage(self.usage, usage);
        self.usage = usage;
        if !self.is_active() {
            self.activity = None;
        }
    }

    pub(crate) fn ask_for_numbering(&mut self) {
        self.outbox.ask_for_numbering();
    }

    /// Frees what it does not need while all is delivered, and says whether that is everything.
    pub(crate) fn release_memory(&mut self, budget: &mut Budget) -> bool {
        if self.is_active() || !self.outbox.is_settled() {
            return false;
        }
        self.outbox.release_memory();
        self.held_deltas.shrink_to_fit();
        let is_spent = !self.is_open && self.turns.is_empty();
        if is_spent {
            budget.journal().set(self.key, None);
        }
        is_spent
    }

    /// Gives the event's serial.
    pub(crate) fn push(&mut self, turn_id: &Arc<str>, event: NewEvent, budget: &mut Budget) -> i64 {
        let serial = budget.journal().next_key();
        let commit =
            if self.recorded_through.is_some() { 0 } else { budget.journal().next_commit() };
        let event = Event::new(serial, commit, turn_id.clone(), event);
        self.note_queued(&event, budget);
        self.outbox.push(event);
        serial
    }

    /// Takes back an event that never reached the disk, and so was never sent.
    pub(crate) fn retract(&mut self, serial: i64, budget: &mut Budget) {
        if let Some(event) = self.outbox.retract(serial) {
            note_discarded(&event, budget);
        }
    }

    /// Queues a delta behind the events so far. If it is the first to wait for the last of them,
    /// this gives that event's serial.
    pub(crate) fn push_delta(&mut self, delta: Delta, budget: &mut Budget) -> Option<i64> {
        let last = self.outbox.events().back().map(Event::serial);
        let is_first = self.held_deltas.back().map(|(after, _)| *after) != last;
        if !budget.add_delta(weight_of(&delta)) {
            return None;
        }
        self.held_deltas.push_back((last.unwrap_or(0), delta));
        last.filter(|_| is_first)
    }

    /// The next delta that waits for no unacked event.
    pub(crate) fn next_delta(&mut self, budget: &mut Budget) -> Option<Delta> {
        self.next_delta_behind(self.outbox.first_serial() - 1, budget)
    }

    /// The next delta that waits for no event after `serial`, acked or not.
    pub(crate) fn next_delta_behind(&mut self, serial: i64, budget: &mut Budget) -> Option<Delta> {
        self.held_deltas.front().filter(|(after, _)| *after <= serial)?;
        let (_, delta) = self.held_deltas.pop_front()?;
        budget.remove_delta(weight_of(&delta));
        Some(delta)
    }

    pub(crate) fn drop_deltas(&mut self, budget: &mut Budget) {
        for (_, delta) in self.held_deltas.drain(..) {
            budget.remove_delta(weight_of(&delta));
        }
    }

    pub(crate) fn next_event(
        &mut self,
        budget: &mut Budget,
    ) -> Option<(Ticket, &Event, &Arc<str>)> {
        let window = budget.limits().event_window;
        let journal = budget.journal();
        let last_serial = self.held_deltas.front().map_or(i64::MAX, |(after, _)| *after);
        let last_serial = last_serial.min(self.recorded_through.unwrap_or(i64::MAX));
        let may_go = |event: &Event| {
            event.serial() <= last_serial
                && journal.is_done(event.commit().max(self.numbering_commit))
        };
        let (ticket, event) = self.outbox.next(window, may_go)?;
        if ticket.is_resend() {
            budget.count_resend();
        }
        Some((ticket, event, &self.id))
    }

    pub(crate) fn wake(&mut self) {
        self.outbox.wake();
    }

    pub(crate) fn answer(
        &mut self,
        ticket: Ticket,
        answer: Answer,
        budget: &mut Budget,
    ) -> Effects {
        let mut effects = Effects::default();
        let was_proven = self.outbox.is_proven();
        self.outbox.answer(ticket, answer, &mut effects);
        for event in &effects.stored {
            budget.remove_acked(event.weight());
            budget.journal().set(event.serial(), None);
        }
        for event in &effects.discarded {
            note_discarded(event, budget);
        }
        if let Some((turn_id, _)) = &effects.rejection {
            self.recorded_through = None;
            for event in self.outbox.events().iter().take(2) {
                self.note_queued(event, budget);
            }
            self.record_turn(turn_id, false, budget);
        }
        if let Some(turn_id) = &effects.lost_ending {
            for turn in &mut self.turns {
                turn.owes_ending |= turn.id == *turn_id;
            }
            self.record_turn(turn_id, true, budget);
        }
        // Either can be the last of a deleted session.
        if !effects.discarded.is_empty() || (!self.is_open && !effects.stored.is_empty()) {
            budget.journal().ask_for_scrub();
        }
        let renumbered = effects.renumbered || !effects.discarded.is_empty();
        if renumbered || was_proven != self.outbox.is_proven() {
            self.numbering_commit = budget.journal().next_commit();
        }
        if renumbered || !effects.stored.is_empty() {
            self.record(budget);
        }
        effects
    }

    fn note_queued(&self, event: &Event, budget: &mut Budget) {
        budget.add_event(event.weight());
        if budget.journal().has_file() && self.recorded_through.is_none() {
            budget.journal().set(event.serial(), Some(event.record(&self.id)));
        }
    }

    fn record(&self, budget: &mut Budget) {
        let session_id = (*self.id).into();
        let is_open = self.is_open;
        let head_sequence = self.outbox.head_sequence();
        let is_proven = self.outbox.is_proven();
        let record = Record::Session { session_id, head_sequence, is_proven, is_open };
        budget.journal().set(self.key, Some(record));
    }

    fn record_turn(&self, turn_id: &str, is_running: bool, budget: &mut Budget) {
        if let Some(PastTurn { key, result, keeping: Keeping::Journal, .. }) =
            self.turns.iter().rfind(|it| *it.id == *turn_id)
        {
            let session_id = (*self.id).into();
            let turn_id = turn_id.into();
            budget
                .journal()
                .set(*key, Some(Record::Turn { session_id, turn_id, result, is_running }));
        }
    }
}

fn note_discarded(event: &Event, budget: &mut Budget) {
    budget.remove_discarded(event.weight());
    budget.journal().set(event.serial(), None);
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
