//! One session's unacked events: which to send next, and what each answer means.
//!
//! An event's sequence is its place in the queue, so renumbering is one assignment. An answer
//! changes the numbering, or discards anything, only if its event travelled alone: within a
//! window, the harness may have seen the events in any order.

use std::collections::VecDeque;
use std::sync::Arc;

use bma_executor_rpc::end_cause::{self, EndCause};
use bma_executor_rpc::events::failure_events;
use bma_executor_rpc::json::to_raw;
use serde::Serialize;
use serde_json::value::RawValue;

use super::journal::Record;
use crate::protocol::types::{AgentErrorCode, StopReasonType};
use crate::protocol::views;

/// Above this an event travels alone, and is suspected when connections die under it.
const LARGE_EVENT_BYTES: usize = 1 << 20;
const STRIKES_TO_REJECT: u8 = 3;
/// What the ids and the queue add to each event's share of the outbox.
const OVERHEAD_BYTES: usize = 160;
/// Keeps sums in range, whatever sequence a peer names.
const HIGHEST_SEQUENCE: i64 = 1 << 53;
/// Beyond any log, and within what every SDK reads as a number.
const PROBING_SEQUENCE: i64 = i32::MAX as i64 >> 1;

/// An event that is yet to be queued. It is serialised once, however often it is sent.
#[derive(Clone, Debug)]
pub(crate) struct NewEvent {
    pub(crate) id: String,
    pub(crate) body: Box<RawValue>,
}

impl NewEvent {
    /// `event` is of a generated type, which always has a JSON form.
    pub(crate) fn new(id: String, event: &impl Serialize) -> Self {
        Self { id, body: to_raw(event).unwrap_or_default() }
    }
}

#[derive(Debug)]
pub(crate) struct Event {
    /// Its key in the journal. These rise through the queue, and substitutes take its and the next.
    serial: i64,
    /// The commit of the journal that must be done before it is sent.
    commit: u64,
    turn_id: Arc<str>,
    id: String,
    body: Box<RawValue>,
    /// One of the two that end a turn in place of a rejected event.
    is_substitute: bool,
    strikes: u8,
}

impl Event {
    pub(crate) fn new(serial: i64, commit: u64, turn_id: Arc<str>, event: NewEvent) -> Self {
        let NewEvent { id, body } = event;
        Self { serial, commit, turn_id, id, body, is_substitute: false, strikes: 0 }
    }

    pub(crate) fn substitute_if(self, is_substitute: bool) -> Self {
        Self { is_substitute, ..self }
    }

    pub(crate) fn serial(&self) -> i64 {
        self.serial
    }

    pub(crate) fn turn_id(&self) -> &Arc<str> {
        &self.turn_id
    }

    pub(crate) fn commit(&self) -> u64 {
        self.commit
    }

    pub(crate) fn weight(&self) -> usize {
        self.body.get().len() + OVERHEAD_BYTES
    }

    pub(crate) fn params<'a>(
        &'a self,
        session_id: &'a str,
        ticket: Ticket,
    ) -> views::SessionEventParams<'a, &'a RawValue> {
        let mut params = views::SessionEventParams::default();
        params.session_id = Some(session_id.into());
        params.turn_id = Some((*self.turn_id).into());
        params.event_id = Some((*self.id).into());
        params.idempotency_key = Some((*self.id).into());
        params.sequence = Some(ticket.sequence);
        params.event = Some(&*self.body);
        params
    }

    pub(crate) fn record<'a>(&'a self, session_id: &'a str) -> Record<'a> {
        Record::Event {
            session_id: session_id.into(),
            turn_id: (*self.turn_id).into(),
            event_id: (*self.id).into(),
            event: &self.body,
            is_substitute: self.is_substitute,
        }
    }

    fn is_large(&self) -> bool {
        self.body.get().len() > LARGE_EVENT_BYTES
    }
}

/// Names one attempt to send an event.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ticket {
    sequence: i64,
    alone: bool,
    highest_before: i64,
}

impl Ticket {
    pub(crate) fn is_resend(self) -> bool {
        self.sequence <= self.highest_before
    }
}

#[derive(Debug)]
pub(crate) enum Answer {
    Stored {
        acked: Option<i64>,
    },
    Gap {
        expected: i64,
    },
    Rejected(String),
    /// It may work after a rest.
    Failed,
    /// The connection ended.
    Lost {
        was_largest: bool,
        too_big: bool,
    },
}

/// What an answer did, for the driver to account for.
#[derive(Debug, Default)]
pub(crate) struct Effects {
    pub(crate) stored: Vec<Event>,
    /// A rejected event, and the rest of its turn.
    pub(crate) discarded: Vec<Event>,
    /// That turn, and why, if two substitutes now head the queue in their place.
    pub(crate) rejection: Option<(Arc<str>, String)>,
    /// That turn, if the discarded event was the last that could have ended it.
    pub(crate) lost_ending: Option<Arc<str>>,
    pub(crate) renumbered: bool,
    /// Call [`Outbox::wake`] after the backoff for this many earlier failures.
    pub(crate) rest: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Flow {
    Open,
    /// Nothing more is sent until all in flight is answered; then it starts again at the head.
    Draining {
        then_rest: bool,
    },
    Resting,
}

#[derive(Debug)]
pub(crate) struct Outbox {
    queue: VecDeque<Event>,
    head_sequence: i64,
    highest_sent: i64,
    /// How many events, from the head, this pass has sent.
    sent: usize,
    in_flight: usize,
    flow: Flow,
    /// Whether the next event must travel alone.
    probing: bool,
    /// Whether the harness has acked anything under this numbering.
    is_proven: bool,
    failures: u32,
}

impl Default for Outbox {
    fn default() -> Self {
        Self::restored(1, false, VecDeque::new())
    }
}

impl Outbox {
    /// The queue as a file kept it. Whatever may have been sent counts as sent.
    pub(crate) fn restored(head_sequence: i64, is_proven: bool, queue: VecDeque<Event>) -> Self {
        let head_sequence = head_sequence.clamp(1, HIGHEST_SEQUENCE);
        let maybe_sent = if is_proven { queue.len() } else { queue.len().min(1) };
        Self {
            highest_sent: head_sequence + maybe_sent as i64 - 1,
            queue,
            head_sequence,
            sent: 0,
            in_flight: 0,
            flow: Flow::Open,
            probing: true,
            is_proven,
            failures: 0,
        }
    }

    /// For a session that began elsewhere. A harness without epochs would ack sequence 1 as a repeat,
    /// so the first event goes far ahead, and the refusal of that gap names the right number.
    pub(crate) fn ask_for_numbering(&mut self) {
        if self.highest_sent == 0 && !self.is_proven && self.is_settled() {
            *self = Self::restored(PROBING_SEQUENCE, false, VecDeque::new());
        }
    }

    /// Gives up all its events, and its numbering. Nothing may be pushed until it is settled, or a late
    /// answer could be taken for the new event's.
    pub(crate) fn discard_all(&mut self) -> VecDeque<Event> {
        let empty = Self {
            in_flight: self.in_flight,
            ..Self::restored(PROBING_SEQUENCE, false, VecDeque::new())
        };
        std::mem::replace(self, empty).queue
    }

    pub(crate) fn head_sequence(&self) -> i64 {
        self.head_sequence
    }

    pub(crate) fn is_proven(&self) -> bool {
        self.is_proven
    }

    pub(crate) fn events(&self) -> &VecDeque<Event> {
        &self.queue
    }

    pub(crate) fn into_events(self) -> VecDeque<Event> {
        self.queue
    }

    /// All events with a lower serial have left the queue.
    pub(crate) fn first_serial(&self) -> i64 {
        self.queue.front().map_or(i64::MAX, Event::serial)
    }

    pub(crate) fn is_settled(&self) -> bool {
        self.queue.is_empty() && self.in_flight == 0
    }

    pub(crate) fn push(&mut self, event: Event) {
        self.queue.push_back(event);
    }

    /// Takes back an event that never reached the disk, and so was never sent.
    pub(crate) fn retract(&mut self, serial: i64) -> Option<Event> {
        let at = self.queue.binary_search_by_key(&serial, |event| event.serial).ok()?;
        self.queue.remove(at)
    }

    pub(crate) fn release_memory(&mut self) {
        self.queue.shrink_to_fit();
    }

    /// The next event to send, if the window has room and it `may_go`.
    pub(crate) fn next(
        &mut self,
        window: usize,
        may_go: impl Fn(&Event) -> bool,
    ) -> Option<(Ticket, &Event)> {
        let event = self.queue.get(self.sent)?;
        let alone = self.probing || window == 1 || event.is_large() || event.strikes > 0;
        let room = if alone { 1 } else { window };
        if self.flow != Flow::Open || self.in_flight.max(self.sent) >= room || !may_go(event) {
            return None;
        }
        let sequence = self.head_sequence + self.sent as i64;
        let highest_before = self.highest_sent;
        self.highest_sent = highest_before.max(sequence);
        self.probing = alone;
        self.sent += 1;
        self.in_flight += 1;
        Some((Ticket { sequence, alone, highest_before }, event))
    }

    pub(crate) fn wake(&mut self) {
        if self.flow == Flow::Resting {
            self.flow = Flow::Open;
        }
    }

    pub(crate) fn answer(&mut self, ticket: Ticket, answer: Answer, effects: &mut Effects) {
        self.in_flight = self.in_flight.saturating_sub(1);
        // A later event's ack may have settled this one already.
        if ticket.sequence >= self.head_sequence {
            self.apply(ticket, answer, effects);
        }
        if let (0, Flow::Draining { then_rest }) = (self.in_flight, self.flow) {
            self.sent = 0;
            self.flow = if then_rest { Flow::Resting } else { Flow::Open };
            if then_rest {
                effects.rest = Some(self.failures);
                self.failures = self.failures.saturating_add(1);
            }
        }
    }

    fn apply(&mut self, ticket: Ticket, answer: Answer, effects: &mut Effects) {
        let Ticket { sequence, alone, highest_before, .. } = ticket;
        if let Some(event) = self.queue.get_mut((sequence - self.head_sequence) as usize) {
            event.strikes = match answer {
                Answer::Lost { was_largest: true, too_big: true } if alone => STRIKES_TO_REJECT,
                Answer::Lost { was_largest: true, .. } if event.is_large() => event.strikes + 1,
                Answer::Lost { was_largest: true, too_big: true } => 1,
                Answer::Lost { .. } => event.strikes,
                _ => 0,
            };
            if alone && event.strikes >= STRIKES_TO_REJECT {
                return self.reject("the connection does not carry an event of this size", effects);
            }
        }
        match answer {
            Answer::Stored { acked: Some(acked) } if acked > self.highest_sent && alone => {
                self.renumber(acked.saturating_add(1), effects);
            }
            Answer::Stored { acked }
                if alone || acked.is_none_or(|at| (sequence..=self.highest_sent).contains(&at)) =>
            {
                self.probing &= !alone;
                self.settle_through(sequence, effects);
            }
            Answer::Gap { expected } if alone => match expected.saturating_sub(1) {
                stored if (sequence..=highest_before).contains(&stored) => {
                    self.settle_through(stored, effects);
                }
                _ if expected.clamp(1, HIGHEST_SEQUENCE) == sequence => self.halt(true),
                _ => self.renumber(expected, effects),
            },
            Answer::Gap { expected } if (self.head_sequence..sequence).contains(&expected) => {
                let was_probing = self.probing;
                self.halt(false);
                // Overtaken within the window: the numbering is not in doubt.
                self.probing = was_probing;
            }
            Answer::Rejected(reason) if alone => self.reject(&reason, effects),
            Answer::Failed => self.halt(true),
            _ => self.halt(false),
        }
    }

    fn halt(&mut self, rest: bool) {
        let then_rest = rest || self.flow == Flow::Draining { then_rest: true };
        self.flow = Flow::Draining { then_rest };
        self.probing = true;
    }

    fn settle_through(&mut self, sequence: i64, effects: &mut Effects) {
        let count = ((sequence - self.head_sequence + 1) as usize).min(self.queue.len());
        effects.stored.extend(self.queue.drain(..count));
        self.head_sequence += count as i64;
        self.sent = self.sent.saturating_sub(count);
        self.is_proven = true;
        self.failures = 0;
    }

    fn renumber(&mut self, head_sequence: i64, effects: &mut Effects) {
        self.head_sequence = head_sequence.clamp(1, HIGHEST_SEQUENCE);
        self.highest_sent = self.head_sequence - 1;
        self.is_proven = false;
        effects.renumbered = true;
        // Once is routine. A harness that keeps moving the numbers gets the backoff.
        self.halt(self.failures > 2);
        self.failures = self.failures.saturating_add(1);
    }

    fn reject(&mut self, reason: &str, effects: &mut Effects) {
        self.highest_sent = self.head_sequence - 1;
        self.halt(false);
        let Some(head) = self.queue.pop_front() else { return };
        if head.is_substitute {
            let is_last = self.queue.front().is_none_or(|next| next.turn_id != head.turn_id);
            effects.lost_ending = is_last.then(|| head.turn_id.clone());
            return effects.discarded.push(head);
        }
        let rest = self.queue.iter().take_while(|event| event.turn_id == head.turn_id).count();
        let rest: Vec<_> = self.queue.drain(..rest).collect();
        let reason = format!("event_rejected: {reason:.500}");
        let code = AgentErrorCode::AgentError;
        let [error, idle] =
            failure_events(code.as_str(), &reason, StopReasonType::RetriesExhausted)
                .map(|event| end_cause::mark(event, EndCause::Undeliverable));
        for (offset, suffix, event) in [(1, "ended", idle), (0, "rejected", error)] {
            let event = NewEvent::new(format!("{:.180}_{suffix}", head.id), &event);
            let event = Event::new(head.serial + offset, 0, head.turn_id.clone(), event);
            self.queue.push_front(event.substitute_if(true));
        }
        effects.rejection = Some((head.turn_id.clone(), reason));
        effects.discarded.push(head);
        effects.discarded.extend(rest);
    }
}

#[cfg(test)]
mod tests;
