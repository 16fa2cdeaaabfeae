//! The requests of one connection: those in flight, those that wait for a place, and their
//! deadlines. It is told the time, and does no I/O.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// Calls beyond this many bytes of waiting ones fail at once.
const MAX_WAITING_BYTES: usize = 64 << 20;
/// Buffers on the way hide how a frame drains, so a request also gets the time for this rate.
const HIDDEN_BYTES_PER_MILLI: usize = 64;

/// What a request waits for before it is sent.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Lane {
    /// Nothing, as for a heartbeat.
    Urgent,
    /// A place in flight, for at most its timeout.
    Call,
    /// A place in flight, however long that takes. The outbox bounds these.
    Event,
}

struct Request<T> {
    id: u64,
    lane: Lane,
    size: usize,
    deadline: Instant,
    waiter: T,
}

/// `T` is whoever waits for a request's answer.
pub(crate) struct Flight<T> {
    timeout: Duration,
    places: usize,
    places_taken: usize,
    sent: VecDeque<Request<T>>,
    sent_bytes: usize,
    /// First come, first served, which shares the places fairly among sessions.
    waiting_calls: VecDeque<(Request<T>, String)>,
    waiting_call_bytes: usize,
    waiting_events: VecDeque<(Request<T>, String)>,
    /// The two lanes take turns, so that neither starves.
    is_turn_of_events: bool,
    /// No deadline is earlier.
    next_deadline: Option<Instant>,
}

impl<T> Flight<T> {
    pub(crate) fn new(timeout: Duration, places: usize) -> Self {
        Self {
            timeout,
            places,
            places_taken: 0,
            sent: VecDeque::new(),
            sent_bytes: 0,
            waiting_calls: VecDeque::new(),
            waiting_call_bytes: 0,
            waiting_events: VecDeque::new(),
            is_turn_of_events: false,
            next_deadline: None,
        }
    }

    pub(crate) fn set_places(&mut self, places: usize) {
        self.places = places;
    }

    pub(crate) fn next_deadline(&self) -> Option<Instant> {
        self.next_deadline
    }

    /// How long the unanswered requests may still be on their way.
    pub(crate) fn time_to_drain(&self) -> Duration {
        let millis = self.sent_bytes.saturating_sub(64 << 10) / HIDDEN_BYTES_PER_MILLI;
        Duration::from_millis(millis as u64).min(self.timeout * 2)
    }

    /// Gives the frame back if it is to be sent now, or the waiter if too many wait.
    pub(crate) fn submit(
        &mut self,
        id: u64,
        frame: String,
        lane: Lane,
        waiter: T,
        now: Instant,
    ) -> Result<Option<String>, T> {
        let size = frame.len();
        let deadline = now + self.timeout;
        if lane == Lane::Call && self.waiting_call_bytes >= MAX_WAITING_BYTES {
            return Err(waiter);
        }
        let request = Request { id, lane, size, deadline, waiter };
        if lane == Lane::Urgent || self.places_taken < self.places {
            self.mark_sent(request);
            return Ok(Some(frame));
        }
        if lane == Lane::Call {
            self.note(deadline);
            self.waiting_call_bytes += frame.capacity();
            self.waiting_calls.push_back((request, frame));
        } else {
            self.waiting_events.push_back((request, frame));
        }
        Ok(None)
    }

    fn mark_sent(&mut self, mut request: Request<T>) {
        self.places_taken += usize::from(request.lane != Lane::Urgent);
        self.sent_bytes += request.size;
        request.deadline += self.time_to_drain();
        self.note(request.deadline);
        self.sent.push_back(request);
    }

    fn note(&mut self, deadline: Instant) {
        self.next_deadline = Some(self.next_deadline.map_or(deadline, |next| next.min(deadline)));
    }

    /// Ends a request that was sent, and gives its waiter.
    pub(crate) fn resolve(&mut self, id: u64) -> Option<T> {
        let request = self.sent.remove(self.sent.iter().position(|sent| sent.id == id)?)?;
        self.places_taken -= usize::from(request.lane != Lane::Urgent);
        self.sent_bytes -= request.size;
        Some(request.waiter)
    }

    /// The frame of a waiting request, if a place has come free.
    pub(crate) fn next_to_send(&mut self, now: impl FnOnce() -> Instant) -> Option<String> {
        if self.places_taken >= self.places {
            return None;
        }
        let have_both_lanes = !self.waiting_calls.is_empty() && !self.waiting_events.is_empty();
        self.is_turn_of_events =
            if have_both_lanes { !self.is_turn_of_events } else { self.waiting_calls.is_empty() };
        let (request, frame) = if self.is_turn_of_events {
            let (request, frame) = self.waiting_events.pop_front()?;
            (Request { deadline: now() + self.timeout, ..request }, frame)
        } else {
            self.pop_waiting_call()?
        };
        self.mark_sent(request);
        Some(frame)
    }

    fn pop_waiting_call(&mut self) -> Option<(Request<T>, String)> {
        let (call, frame) = self.waiting_calls.pop_front()?;
        self.waiting_call_bytes -= frame.capacity();
        Some((call, frame))
    }

    /// Ends the overdue requests. Gives the waiters of those that were sent, and of the rest.
    pub(crate) fn expire(&mut self, now: Instant) -> (Vec<T>, Vec<T>) {
        let overdue = self.sent.iter().filter(|sent| sent.deadline <= now).map(|sent| sent.id);
        let overdue: Vec<_> = overdue.collect();
        let sent = overdue.into_iter().filter_map(|id| self.resolve(id)).collect();
        let mut unsent = Vec::new();
        while self.waiting_calls.front().is_some_and(|(call, _)| call.deadline <= now) {
            if let Some((call, _)) = self.pop_waiting_call() {
                unsent.push(call.waiter);
            }
        }
        let left = self.sent.iter().chain(self.waiting_calls.front().map(|(call, _)| call));
        self.next_deadline = left.map(|request| request.deadline).min();
        (sent, unsent)
    }

    /// Ends every request. Gives the sizes and waiters of those that were sent, and the rest.
    pub(crate) fn abandon(&mut self) -> (Vec<(usize, T)>, Vec<T>) {
        let all = std::mem::replace(self, Self::new(self.timeout, 0));
        let unsent = all.waiting_calls.into_iter().chain(all.waiting_events);
        let sent = all.sent.into_iter().map(|request| (request.size, request.waiter));
        (sent.collect(), unsent.map(|(request, _)| request.waiter).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(30);

    fn with_requests(lanes: &[Lane], size: usize, now: Instant) -> Flight<u64> {
        let mut flight = Flight::new(TIMEOUT, 1);
        for (id, lane) in (0..).zip(lanes) {
            flight.submit(id, id.to_string().repeat(size), *lane, id, now).unwrap();
        }
        flight
    }

    #[test]
    fn a_wait_for_a_place_counts_against_a_call_and_not_against_an_event() {
        let now = Instant::now();
        let mut flight = with_requests(&[Lane::Call, Lane::Call, Lane::Event], 1, now);
        assert_eq!(flight.expire(now + TIMEOUT), (vec![0], vec![1]));
        assert_eq!(flight.next_to_send(|| now + TIMEOUT), Some("2".into()));
        assert_eq!(flight.next_deadline(), Some(now + TIMEOUT * 2));
    }

    #[test]
    fn calls_and_events_take_turns() {
        use Lane::{Call, Event};
        let now = Instant::now();
        let mut flight = with_requests(&[Event, Event, Event, Event, Call, Call], 1, now);
        let order = std::iter::successors(Some(0), |id| {
            flight.resolve(*id);
            flight.next_to_send(|| now).map(|frame| frame.parse().unwrap())
        });
        assert_eq!(order.collect::<Vec<_>>(), [0, 1, 4, 2, 5, 3]);
    }

    #[test]
    fn waiting_calls_are_bounded_and_a_heartbeat_gets_the_time_of_the_frames_before_it() {
        let now = Instant::now();
        let mut flight = with_requests(&[Lane::Call; 5], 16 << 20, now);
        assert_eq!(flight.submit(5, String::new(), Lane::Call, 5, now), Err(5));
        assert!(flight.submit(6, String::new(), Lane::Urgent, 6, now).unwrap().is_some());
        assert!(flight.expire(now + TIMEOUT * 2).0.is_empty());
        assert_eq!(flight.expire(now + TIMEOUT * 3).0, [0, 6]);
    }
}
