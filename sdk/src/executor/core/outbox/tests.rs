//! The outbox, by example and against a model of the platform.

use std::collections::{HashMap, HashSet};

use super::*;
use crate::protocol::types::SessionEventParams;

fn event(serial: i64, turn: usize, text: &str) -> Event {
    Event::new(serial * 2, 0, turn.to_string().into(), NewEvent::new(format!("e{serial}"), &text))
}

fn outbox_of(count: i64) -> Outbox {
    let mut outbox = Outbox::default();
    for serial in 1..=count {
        outbox.push(event(serial, 0, "text"));
    }
    outbox
}

fn send_all(outbox: &mut Outbox, window: usize) -> Vec<Ticket> {
    std::iter::from_fn(|| outbox.next(window, |_| true).map(|(ticket, _)| ticket)).collect()
}

fn answer(outbox: &mut Outbox, ticket: Ticket, answer: Answer) -> Effects {
    let mut effects = Effects::default();
    outbox.answer(ticket, answer, &mut effects);
    effects
}

fn sequences(tickets: &[Ticket]) -> Vec<i64> {
    tickets.iter().map(|ticket| ticket.sequence).collect()
}

#[test]
fn the_first_event_travels_alone_and_then_the_window_opens() {
    let mut outbox = outbox_of(9);
    let first = send_all(&mut outbox, 4);
    assert_eq!(sequences(&first), [1]);
    answer(&mut outbox, first[0], Answer::Stored { acked: Some(1) });
    assert_eq!(sequences(&send_all(&mut outbox, 4)), [2, 3, 4, 5]);
}

#[test]
fn an_ack_beyond_what_was_sent_renumbers_and_loses_nothing() {
    let mut outbox = outbox_of(2);
    let first = send_all(&mut outbox, 1)[0];
    let effects = answer(&mut outbox, first, Answer::Stored { acked: Some(40) });
    assert!(effects.renumbered && effects.stored.is_empty());
    assert_eq!(sequences(&send_all(&mut outbox, 1)), [41]);
}

#[test]
fn the_borrowed_params_are_the_generated_ones() {
    let mut outbox = Outbox::default();
    let body = serde_json::json!({"type": "session.error"});
    outbox.push(Event::new(2, 0, "t".into(), NewEvent::new("e".into(), &body)));
    let (ticket, event) = outbox.next(1, |_| true).unwrap();
    let generated = SessionEventParams::new(serde_json::from_value(body).unwrap(), "s\"\n");
    let generated = generated.with_turn_id("t").with_event_id("e").with_idempotency_key("e");
    let borrowed = serde_json::json!(event.params("s\"\n", ticket));
    assert_eq!(borrowed, serde_json::json!(generated.with_sequence(1)));
}

#[test]
fn a_large_event_is_rejected_at_its_third_lost_connection() {
    let mut outbox = Outbox::default();
    outbox.push(event(1, 0, &"x".repeat(LARGE_EVENT_BYTES)));
    let rejections = [(); 3].map(|()| {
        let ticket = send_all(&mut outbox, 8)[0];
        answer(&mut outbox, ticket, Answer::Lost { was_largest: true, too_big: false })
            .rejection
            .is_some()
    });
    assert_eq!(rejections, [false, false, true]);
}

#[test]
fn no_sequence_from_a_peer_overflows() {
    for extreme in [i64::MIN, -1, 0, i64::MAX] {
        for reply in [Answer::Gap { expected: extreme }, Answer::Stored { acked: Some(extreme) }] {
            let mut outbox = outbox_of(3);
            let ticket = send_all(&mut outbox, 2)[0];
            answer(&mut outbox, ticket, reply);
            outbox.wake();
            assert!(send_all(&mut outbox, 2)[0].sequence >= 1);
        }
    }
}

/// The platform: it acks by sequence, has epochs, and drops a repeated idempotency key.
#[derive(Default)]
struct Platform {
    acked: i64,
    log: Vec<String>,
    refuses: HashSet<String>,
}

impl Platform {
    fn receive(&mut self, sequence: i64, id: &str) -> Answer {
        if sequence > self.acked + 1 {
            return Answer::Gap { expected: self.acked + 1 };
        }
        if sequence == self.acked + 1 {
            if self.refuses.contains(id) {
                return Answer::Rejected("no".to_owned());
            }
            self.acked = sequence;
            if !self.log.iter().any(|known| known == id) {
                self.log.push(id.to_owned());
            }
        }
        Answer::Stored { acked: Some(self.acked) }
    }
}

struct World {
    random: fastrand::Rng,
    window: usize,
    outbox: Outbox,
    platform: Platform,
    requests: Vec<(Ticket, String)>,
    answers: Vec<(Ticket, Answer)>,
    discarded: HashSet<String>,
    /// Every event that entered the queue: its serial, its turn, and whether it ends the turn.
    queued: HashMap<String, (i64, Arc<str>, bool)>,
    ended_turns: HashSet<Arc<str>>,
}

impl World {
    fn push(&mut self, event: Event, is_idle: bool) {
        self.queued.insert(event.id.to_string(), (event.serial, event.turn_id.clone(), is_idle));
        self.outbox.push(event);
    }

    fn settle(&mut self, ticket: Ticket, reply: Answer) {
        let effects = answer(&mut self.outbox, ticket, reply);
        self.discarded.extend(effects.discarded.iter().map(|event| event.id.to_string()));
        if effects.rejection.is_some() {
            for (event, is_idle) in self.outbox.events().iter().zip([false, true]) {
                self.queued
                    .insert(event.id.to_string(), (event.serial, event.turn_id.clone(), is_idle));
                self.ended_turns.insert(event.turn_id.clone());
            }
        }
    }

    fn cut(&mut self) {
        let answered = std::mem::take(&mut self.answers).into_iter().map(|(ticket, _)| ticket);
        let unanswered = std::mem::take(&mut self.requests).into_iter().map(|(ticket, _)| ticket);
        for ticket in answered.chain(unanswered) {
            self.settle(ticket, Answer::Lost { was_largest: true, too_big: false });
        }
    }

    /// Moves one request and one answer, each picked at random.
    fn step(&mut self, is_stormy: bool) {
        self.outbox.wake();
        while let Some((ticket, event)) = self.outbox.next(self.window, |_| true) {
            self.requests.push((ticket, event.id.to_string()));
        }
        assert!(self.requests.len() + self.answers.len() <= self.window);
        if !self.requests.is_empty() {
            let (ticket, id) = self.requests.remove(self.random.usize(..self.requests.len()));
            let reply = match self.random.u8(..20) {
                0 if is_stormy => Answer::Failed,
                1 if is_stormy => {
                    self.platform.receive(ticket.sequence, &id);
                    Answer::Failed
                }
                _ => self.platform.receive(ticket.sequence, &id),
            };
            self.answers.push((ticket, reply));
        }
        if !self.answers.is_empty() && self.random.u8(..3) > 0 {
            let (ticket, reply) = self.answers.remove(self.random.usize(..self.answers.len()));
            self.settle(ticket, reply);
        }
        match self.random.u8(..60) {
            0 | 1 if is_stormy => self.cut(),
            2 if is_stormy => self.platform.acked = 0,
            3 if is_stormy => {
                // A restart with an outbox file.
                self.cut();
                let queue = std::mem::take(&mut self.outbox.queue);
                self.outbox =
                    Outbox::restored(self.outbox.head_sequence, self.outbox.is_proven, queue);
            }
            _ => {}
        }
    }

    fn drain(&mut self) {
        for _ in 0..10_000 {
            if self.outbox.is_settled() {
                return;
            }
            self.step(false);
        }
        panic!("the outbox is stuck: {:?}", self.outbox);
    }
}

fn run_world(seed: u64) -> World {
    const TURNS: usize = 6;
    let mut random = fastrand::Rng::with_seed(seed);
    let mut world = World {
        window: [1, 2, 8][random.usize(..3)],
        random: random.fork(),
        outbox: Outbox::default(),
        platform: Platform::default(),
        requests: Vec::new(),
        answers: Vec::new(),
        discarded: HashSet::new(),
        queued: HashMap::new(),
        ended_turns: HashSet::new(),
    };
    let mut serial = 0;
    for turn in 0..TURNS {
        let length = random.usize(2..12);
        for index in 1..=length {
            serial += 1;
            let event = event(serial, turn, "text");
            if world.ended_turns.contains(&event.turn_id) {
                break;
            }
            if random.u8(..25) == 0 {
                world.platform.refuses.insert(event.id.to_string());
            }
            world.push(event, index == length);
            for _ in 0..random.u8(..4) {
                world.step(true);
            }
        }
        if random.u8(..5) == 0 {
            world.drain();
            // A restart without a file, against a harness without epochs.
            world.outbox = Outbox::default();
            world.outbox.ask_for_numbering();
        }
    }
    world.drain();

    let log = &world.platform.log;
    for id in world.queued.keys() {
        assert!(log.contains(id) != world.discarded.contains(id), "seed {seed}: {id} in {log:?}");
    }
    assert!(log.is_sorted_by_key(|id| world.queued[id].0), "seed {seed}: {log:?}");
    let idle_turns = log.iter().map(|id| &world.queued[id]).filter(|event| event.2);
    let idle_turns: Vec<usize> = idle_turns.map(|event| event.1.parse().unwrap()).collect();
    assert_eq!(idle_turns, Vec::from_iter(0..TURNS), "seed {seed}: {log:?}");
    world
}

#[test]
fn every_event_is_stored_once_and_in_order_or_reported_as_discarded() {
    let with_rejections = (0..3000).filter(|seed| !run_world(*seed).discarded.is_empty()).count();
    assert!(with_rejections > 1000, "the model rejects too seldom: {with_rejections}");
}
