//! The sending side of a connection: what waits to be written, and what waits for an answer.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::Waker;
use std::time::Duration;

use serde::Serialize;
use tokio::sync::{oneshot, watch};
use tokio::time::Instant;

use super::{close, frame};
use crate::protocol::methods::{Kind, Method};
use crate::protocol::types::JsonRpcErrorCode as Code;
use crate::support::lock;
use crate::{Error, ErrorKind, Result};

/// Unwritten notifications beyond this are dropped.
const MAX_NOTIFICATION_BYTES: usize = 4 << 20;
/// A peer that keeps asking while this much of its answers is unread loses its connection.
const MAX_ANSWER_BYTES: usize = 32 << 20;

pub(super) const SILENT: &str = "silent for a whole lease";

/// How a connection ended.
#[derive(Clone, Debug)]
pub(crate) struct Closed {
    pub(crate) code: u16,
    pub(crate) reason: String,
    pub(crate) by_us: bool,
}

/// Why a request has no result.
pub(crate) enum Failure {
    Refused(Error),
    TimedOut,
    NotSent,
    /// The connection ended under it. If a frame's size was the cause, it was the largest's.
    Lost {
        was_largest: bool,
        too_big: bool,
    },
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Refused(error) => error,
            Failure::TimedOut => Self::new(ErrorKind::OutcomeUnknown, "no answer came in time"),
            Failure::NotSent => Self::new(ErrorKind::Offline, "the connection is closed"),
            Failure::Lost { .. } => {
                Self::new(ErrorKind::OutcomeUnknown, "the connection ended before the answer")
            }
        }
    }
}

/// Runs on the connection's task, in wire order, with no lock of the peer held.
type OnAnswer = Box<dyn FnOnce(Result<&str, Failure>) + Send>;

struct Sent {
    id: u64,
    deadline: Instant,
    size: usize,
    holds_slot: bool,
    on_answer: OnAnswer,
}

#[derive(Default)]
struct Queues {
    frames: VecDeque<Vec<u8>>,
    notification_bytes: usize,
    answer_bytes: usize,
    largest_one_way: usize,
    /// In the order sent, which is that of their deadlines.
    sent: VecDeque<Sent>,
    /// First come, first served, which shares the slots fairly among sessions.
    awaiting_slot: VecDeque<(u64, Vec<u8>, OnAnswer)>,
    slots: usize,
    slots_taken: usize,
    is_closed: bool,
    parked_driver: Option<Waker>,
}

pub(crate) struct Peer {
    pub(super) id_prefix: &'static str,
    timeout: Duration,
    next_id: AtomicU64,
    unanswered: AtomicUsize,
    queues: Mutex<Queues>,
    closed: watch::Sender<Option<Closed>>,
}

impl Peer {
    pub(crate) fn new(id_prefix: &'static str, timeout: Duration, slots: usize) -> Arc<Self> {
        Arc::new(Self {
            id_prefix,
            timeout,
            next_id: AtomicU64::new(1),
            unanswered: AtomicUsize::new(0),
            queues: Mutex::new(Queues { slots, ..Queues::default() }),
            closed: watch::Sender::new(None),
        })
    }

    pub(crate) fn set_slots(&self, slots: usize) {
        lock(&self.queues).slots = slots;
    }

    /// Queues a request, and says whether the connection took it. If not, `on_answer` never runs.
    pub(crate) fn request(
        &self,
        method: &str,
        params: &impl Serialize,
        size_hint: usize,
        on_answer: impl FnOnce(Result<&str, Failure>) + Send + 'static,
    ) -> bool {
        self.submit(method, params, size_hint, true, Box::new(on_answer)).is_ok()
    }

    fn submit(
        &self,
        method: &str,
        params: &impl Serialize,
        size_hint: usize,
        needs_slot: bool,
        on_answer: OnAnswer,
    ) -> Result<(), OnAnswer> {
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        let frame = frame::request((self.id_prefix, id), method, params, size_hint);
        let mut queues = lock(&self.queues);
        if queues.is_closed {
            return Err(on_answer);
        }
        if needs_slot && queues.slots_taken >= queues.slots {
            queues.awaiting_slot.push_back((id, frame, on_answer));
        } else {
            self.send(&mut queues, (id, frame, on_answer), needs_slot);
            wake(queues);
        }
        Ok(())
    }

    fn send(&self, queues: &mut Queues, request: (u64, Vec<u8>, OnAnswer), holds_slot: bool) {
        let (id, frame, on_answer) = request;
        let deadline = Instant::now() + self.timeout;
        queues.sent.push_back(Sent { id, deadline, size: frame.len(), holds_slot, on_answer });
        queues.slots_taken += usize::from(holds_slot);
        queues.frames.push_back(frame);
    }

    /// Sends `M` now, in order. The future only waits for the answer.
    pub(crate) fn call<M: Method>(
        &self,
        params: &M::Params,
    ) -> impl Future<Output = Result<M::Result>> + use<M> {
        self.call_then::<M, _>(params, true, |result| result)
    }

    /// As [`Self::call`]. `then` sees the answer before the next frame is read.
    pub(crate) fn call_then<M: Method, F>(
        &self,
        params: &M::Params,
        needs_slot: bool,
        then: F,
    ) -> impl Future<Output = Result<M::Result>> + use<M, F>
    where
        F: FnOnce(Result<M::Result>) -> Result<M::Result> + Send + 'static,
    {
        let (sender, answer) = oneshot::channel();
        self.call_with::<M>(params, needs_slot, move |answer| drop(sender.send(then(answer))));
        async { answer.await.unwrap_or_else(|_| Err(Failure::NotSent.into())) }
    }

    /// Sends `M` now. `on_answer` runs once: in wire order, or right here if there is no wait.
    pub(crate) fn call_with<M: Method>(
        &self,
        params: &M::Params,
        needs_slot: bool,
        on_answer: impl FnOnce(Result<M::Result>) + Send + 'static,
    ) {
        let on_answer = move |answer: Result<&str, Failure>| {
            on_answer(answer.map_err(Error::from).and_then(read_result::<M>));
        };
        if M::INFO.kind != Kind::Request {
            on_answer(self.notify(M::NAME, params).then_some("null").ok_or(Failure::NotSent));
        } else if let Err(unsent) = self.submit(M::NAME, params, 0, needs_slot, Box::new(on_answer))
        {
            unsent(Err(Failure::NotSent));
        }
    }

    /// Queues a notification, unless the connection is closed or far behind.
    pub(crate) fn notify(&self, method: &str, params: &impl Serialize) -> bool {
        let frame = frame::notification(method, params);
        let mut queues = lock(&self.queues);
        if queues.is_closed || queues.notification_bytes > MAX_NOTIFICATION_BYTES {
            return false;
        }
        queues.notification_bytes += frame.len();
        push_one_way(queues, frame);
        true
    }

    pub(super) fn answer(&self, frame: Vec<u8>) {
        let mut queues = lock(&self.queues);
        if queues.answer_bytes > MAX_ANSWER_BYTES {
            drop(queues);
            self.close(close::POLICY, "answers are not being read");
        } else if !queues.is_closed {
            queues.answer_bytes += frame.capacity();
            push_one_way(queues, frame);
        }
    }

    /// Writes what is queued, then closes. The first cause counts.
    pub(crate) fn close(&self, code: u16, reason: &str) {
        self.mark_closed(Closed { code, reason: reason.to_owned(), by_us: true });
    }

    pub(super) fn mark_closed(&self, closed: Closed) {
        let mut queues = lock(&self.queues);
        if !std::mem::replace(&mut queues.is_closed, true) {
            self.closed.send_replace(Some(closed));
            wake(queues);
        }
    }

    pub(crate) fn how_closed(&self) -> Option<Closed> {
        self.closed.borrow().clone()
    }

    pub(crate) fn fell_silent(&self) -> bool {
        self.how_closed().is_some_and(|closed| closed.by_us && closed.reason == SILENT)
    }

    pub(crate) async fn closed(&self) {
        let _ = self.closed.subscribe().wait_for(Option::is_some).await;
    }

    /// How many of the peer's requests are being served.
    pub(crate) fn unanswered(&self) -> usize {
        self.unanswered.load(Ordering::Relaxed)
    }

    /// Hands the driver what is queued, if it has written all that it had.
    pub(super) fn take_frames(&self, unwritten: &mut VecDeque<Vec<u8>>) {
        if unwritten.is_empty() {
            let mut queues = lock(&self.queues);
            std::mem::swap(unwritten, &mut queues.frames);
            (queues.notification_bytes, queues.answer_bytes) = (0, 0);
        }
    }

    /// Spares the driver a wake-up for what it queues itself, and says whether it should go on.
    pub(super) fn unpark(&self) -> bool {
        let mut queues = lock(&self.queues);
        queues.parked_driver = None;
        !queues.is_closed
    }

    /// Asks for a wake-up at the next frame, and gives the earliest deadline.
    pub(super) fn park(&self, driver: &Waker, can_write: bool) -> Option<Instant> {
        let mut queues = lock(&self.queues);
        if queues.is_closed || (can_write && !queues.frames.is_empty()) {
            driver.wake_by_ref();
        } else {
            queues.parked_driver = Some(driver.clone());
        }
        queues.sent.front().map(|sent| sent.deadline)
    }

    pub(super) fn resolve(&self, id: u64, answer: Result<&str, Failure>) {
        let mut queues = lock(&self.queues);
        let position = queues.sent.iter().position(|sent| sent.id == id);
        let Some(sent) = position.and_then(|at| queues.sent.remove(at)) else { return };
        queues.slots_taken -= usize::from(sent.holds_slot);
        if queues.slots_taken < queues.slots
            && let Some(next) = queues.awaiting_slot.pop_front()
        {
            self.send(&mut queues, next, true);
        }
        drop(queues);
        (sent.on_answer)(answer);
    }

    pub(super) fn time_out_overdue(&self) {
        let now = Instant::now();
        let overdue =
            || lock(&self.queues).sent.front().filter(|s| s.deadline <= now).map(|s| s.id);
        while let Some(id) = overdue() {
            self.resolve(id, Err(Failure::TimedOut));
        }
    }

    pub(super) fn fail_unanswered(&self) {
        let too_big = self.how_closed().is_some_and(|end| end.code == close::TOO_BIG && !end.by_us);
        let mut queues = lock(&self.queues);
        let sent = std::mem::take(&mut queues.sent);
        let unsent = std::mem::take(&mut queues.awaiting_slot);
        let largest = sent.iter().map(|sent| sent.size).fold(queues.largest_one_way, usize::max);
        drop(queues);
        for Sent { size, on_answer, .. } in sent {
            on_answer(Err(Failure::Lost { was_largest: size == largest, too_big }));
        }
        unsent.into_iter().for_each(|(.., on_answer)| on_answer(Err(Failure::NotSent)));
    }
}

fn push_one_way(mut queues: MutexGuard<'_, Queues>, frame: Vec<u8>) {
    queues.largest_one_way = queues.largest_one_way.max(frame.len());
    queues.frames.push_back(frame);
    wake(queues);
}

fn wake(mut queues: MutexGuard<'_, Queues>) {
    let driver = queues.parked_driver.take();
    drop(queues);
    driver.into_iter().for_each(Waker::wake);
}

fn read_result<M: Method>(result: &str) -> Result<M::Result> {
    frame::decode(result).map_err(|error| {
        let cause = error.rpc_error().map_or("", |error| &error.message);
        Error::new(ErrorKind::Protocol, format!("the result of {} is malformed: {cause}", M::NAME))
    })
}

/// The duty to answer one request. Dropped unused, as by a panic, it answers an internal error.
pub(crate) struct Reply {
    peer: Arc<Peer>,
    /// JSON text, and empty once answered.
    id: String,
}

impl Reply {
    pub(super) fn new(peer: &Arc<Peer>, id: &str) -> Self {
        peer.unanswered.fetch_add(1, Ordering::Relaxed);
        Self { peer: peer.clone(), id: id.to_owned() }
    }

    pub(crate) fn ok(mut self, result: &(impl Serialize + ?Sized)) {
        self.finish(frame::result(&self.id, result));
    }

    pub(crate) fn fail(mut self, error: &Error) {
        self.finish(frame::error(&self.id, &error.to_rpc()));
    }

    pub(crate) fn send(self, answer: Result<impl Serialize>) {
        match answer {
            Ok(result) => self.ok(&result),
            Err(error) => self.fail(&error),
        }
    }

    fn finish(&mut self, frame: Vec<u8>) {
        self.id.clear();
        self.peer.unanswered.fetch_sub(1, Ordering::Relaxed);
        self.peer.answer(frame);
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        if !self.id.is_empty() {
            let error = Error::refused(Code::INTERNAL_ERROR, "the handler gave no answer");
            self.finish(frame::error(&self.id, &error.to_rpc()));
        }
    }
}
