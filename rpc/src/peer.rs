//! The sending side of a connection: what waits to be written, and what waits for an answer.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::task::Waker;
use std::time::Duration;

use bma_executor_protocol::methods::{Direction, Kind, Method, MethodInfo};
use bma_executor_protocol::types::{JsonRpcErrorCode as Code, ProtocolVersion};
use bma_executor_protocol::validation::Violation;
use serde::Serialize;
use serde_json::value::RawValue;
use tokio::sync::{Notify, oneshot};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::close::{self, Closed};
use crate::debug_as;
use crate::error::{Error, ErrorExt, ErrorKind, Result};
use crate::flight::{Flight, Lane};
use crate::frame::{self, RequestId};
use crate::json::decode;
use crate::sync::{Counter, lock, until};

/// Behind this much that is unwritten, a notification that may be dropped is.
const MAX_BACKLOG_BYTES: usize = 4 << 20;
/// A peer that leaves this much of answers and notifications unread loses its connection.
const MAX_ONE_WAY_BYTES: usize = 32 << 20;

/// For the whole process, since a harness may tell repeats by id. All ids have one length.
static NEXT_ID: AtomicU64 = AtomicU64::new(1_000_000_000);

/// Why a request has no result.
#[derive(Debug)]
pub enum Failure {
    /// The peer answered with an error.
    Refused(Error),
    /// No answer came in time.
    TimedOut,
    /// The connection was closed already.
    NotSent,
    /// It got no place in flight.
    Crowded,
    /// The connection ended under it.
    Lost {
        /// Whether no larger frame was on its way. If a frame's size was the cause, it was the largest's.
        was_largest: bool,
        /// Whether the peer closed for a frame's size.
        too_big: bool,
    },
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Refused(error) => error,
            Failure::TimedOut => Self::new(ErrorKind::OutcomeUnknown, "no answer came in time"),
            Failure::NotSent => Self::new(ErrorKind::Offline, "the connection is closed"),
            Failure::Crowded => {
                Self::new(ErrorKind::Offline, "the call was not sent: too many others are waiting")
            }
            Failure::Lost { was_largest: true, too_big: true } => {
                Self::too_large("the request is larger than the peer reads")
            }
            Failure::Lost { .. } => {
                Self::new(ErrorKind::OutcomeUnknown, "the connection ended before the answer")
            }
        }
    }
}

/// Runs on the connection's task, in wire order, with no lock of the peer held.
pub type OnAnswer = Box<dyn FnOnce(Result<&RawValue, Failure>) + Send>;

struct Queues {
    frames: VecDeque<String>,
    one_way_bytes: usize,
    largest_one_way: usize,
    flight: Flight<OnAnswer>,
    /// How long the link's clock has stood still, while large frames were crossing.
    clock_lag: Duration,
    closed: Option<Closed>,
    parked_driver: Option<Waker>,
}

impl Queues {
    fn now(&self) -> std::time::Instant {
        (Instant::now() - self.clock_lag).into_std()
    }

    fn fill_free_places(&mut self) {
        let lag = self.clock_lag;
        while let Some(frame) = self.flight.next_to_send(|| (Instant::now() - lag).into_std()) {
            self.frames.push_back(frame);
        }
    }
}

/// The other end of a connection, to send to. What is sent goes out in the order of the calls.
pub struct Peer {
    id_prefix: &'static str,
    served_requests: Load,
    served_notifications: Load,
    queues: Mutex<Queues>,
    on_close: CancellationToken,
    /// Held by the next answer that may be large, while it waits for the backlog to be written.
    next_large_answer: tokio::sync::Mutex<()>,
    on_room: Notify,
    refusals: OnceLock<Counter>,
    protocol: OnceLock<ProtocolVersion>,
}

impl Peer {
    /// `timeout` is each request's, and `places` is how many may be in flight.
    pub fn new(id_prefix: &'static str, timeout: Duration, places: usize) -> Arc<Self> {
        let queues = Mutex::new(Queues {
            frames: VecDeque::new(),
            one_way_bytes: 0,
            largest_one_way: 0,
            flight: Flight::new(timeout, places),
            clock_lag: Duration::ZERO,
            closed: None,
            parked_driver: None,
        });
        Arc::new(Self {
            id_prefix,
            served_requests: Load::default(),
            served_notifications: Load::default(),
            queues,
            on_close: Default::default(),
            next_large_answer: Default::default(),
            on_room: Notify::new(),
            refusals: OnceLock::new(),
            protocol: OnceLock::new(),
        })
    }

    pub(crate) fn id_prefix(&self) -> &'static str {
        self.id_prefix
    }

    /// From here on, each call of the peer's that we fail is counted there.
    pub fn count_refusals_in(&self, counter: &Counter) {
        self.refusals.get_or_init(|| counter.clone());
    }

    pub(crate) fn count_refusal(&self) {
        if let Some(refusals) = self.refusals.get() {
            refusals.add_one();
        }
    }

    pub(crate) fn load(&self, kind: Kind) -> &Load {
        if kind == Kind::Request { &self.served_requests } else { &self.served_notifications }
    }

    /// From here on, a method that this version lacks is not sent.
    pub fn keep_to(&self, protocol: &ProtocolVersion) {
        self.protocol.get_or_init(|| protocol.clone());
    }

    /// Checks a method against the version that the connection keeps to.
    ///
    /// # Errors
    /// "Method not found".
    pub fn check_version(&self, method: &MethodInfo) -> Result<()> {
        match self.protocol.get() {
            Some(protocol) => Ok(method.check_version(protocol.as_str())?),
            None => Ok(()),
        }
    }

    /// Sets how many requests may be in flight.
    pub fn set_places(&self, places: usize) {
        lock(&self.queues).flight.set_places(places);
    }

    /// Queues a request whose params are checked already, such as a borrowed view of them.
    ///
    /// # Errors
    /// If the connection does not take it. `on_answer` then comes back unused.
    pub fn request(
        &self,
        method: &str,
        lane: Lane,
        params: &impl Serialize,
        on_answer: OnAnswer,
    ) -> Result<(), (OnAnswer, Failure)> {
        let number = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        let frame = frame::call(Some(RequestId { prefix: self.id_prefix, number }), method, params);
        let mut queues = lock(&self.queues);
        if queues.closed.is_some() {
            return Err((on_answer, Failure::NotSent));
        }
        let now = queues.now();
        match queues.flight.submit(number, frame, lane, on_answer, now) {
            Ok(Some(frame)) => queues.frames.push_back(frame),
            Ok(None) => {}
            Err(on_answer) => return Err((on_answer, Failure::Crowded)),
        }
        wake(queues);
        Ok(())
    }

    /// Sends `M` now. The future only waits for the answer, so dropping it changes nothing.
    ///
    /// # Errors
    /// A [`Failure`]. Params that break a bound of the contract, or a method that the version lacks,
    /// fail unsent.
    pub fn call<M: Method>(
        &self,
        params: &M::Params,
    ) -> impl Future<Output = Result<M::Result>> + use<M> {
        self.call_then::<M, _>(params, Lane::Call, |_| ())
    }

    /// As [`Self::call`]. `then` sees a result before the next frame is read.
    ///
    /// # Errors
    /// Those of [`Self::call`].
    pub fn call_then<M: Method, F>(
        &self,
        params: &M::Params,
        lane: Lane,
        then: F,
    ) -> impl Future<Output = Result<M::Result>> + use<M, F>
    where
        F: FnOnce(&M::Result) + Send + 'static,
    {
        let (sender, answer) = oneshot::channel();
        self.call_with::<M>(params, lane, move |answer| drop(sender.send(answer.inspect(then))));
        async { answer.await.unwrap_or_else(|_| Err(Failure::NotSent.into())) }
    }

    /// Sends `M` now. `on_answer` runs once: in wire order, or right here if there is no wait.
    pub fn call_with<M: Method>(
        &self,
        params: &M::Params,
        lane: Lane,
        on_answer: impl FnOnce(Result<M::Result>) + Send + 'static,
    ) {
        if let Err(unfit) = self.check_call::<M>(params) {
            return on_answer(Err(unfit));
        }
        self.send(M::NAME, M::INFO.kind, params, lane, move |answer| {
            on_answer(answer.and_then(|result| read_result(M::NAME, result)))
        });
    }

    fn check_call<M: Method>(&self, params: &M::Params) -> Result<()> {
        self.check_version(M::INFO)?;
        check_params(M::validate_params(params))
    }

    /// As [`Self::call`], for a method that is known by its name alone.
    ///
    /// # Errors
    /// A [`Failure`].
    pub fn call_raw(
        &self,
        method: &str,
        kind: Kind,
        params: &RawValue,
    ) -> impl Future<Output = Result<Box<RawValue>>> + use<> {
        let (sender, answer) = oneshot::channel();
        self.send(method, kind, &params, Lane::Call, move |answer| {
            let _ = sender.send(answer.map(RawValue::to_owned));
        });
        async { answer.await.unwrap_or_else(|_| Err(Failure::NotSent.into())) }
    }

    fn send(
        &self,
        method: &str,
        kind: Kind,
        params: &impl Serialize,
        lane: Lane,
        on_answer: impl FnOnce(Result<&RawValue>) + Send + 'static,
    ) {
        let on_answer =
            move |answer: Result<&RawValue, Failure>| on_answer(answer.map_err(Error::from));
        if kind != Kind::Request {
            let is_sent = self.has_room() && self.send_one_way(frame::call(None, method, params));
            on_answer(if is_sent { Ok(RawValue::NULL) } else { Err(Failure::NotSent) });
        } else if let Err((on_answer, why)) =
            self.request(method, lane, params, Box::new(on_answer))
        {
            on_answer(Err(why));
        }
    }

    /// Queues a notification, and says whether it could.
    pub fn notify<M: Method>(&self, params: &M::Params) -> bool {
        self.check_call::<M>(params).is_ok()
            && self.send_one_way(frame::call(None, M::NAME, params))
    }

    /// As [`Self::notify`], but it drops the notification if the connection is far behind.
    pub fn try_notify<M: Method>(&self, params: &M::Params) -> bool {
        self.has_room() && self.notify::<M>(params)
    }

    fn has_room(&self) -> bool {
        lock(&self.queues).one_way_bytes <= MAX_BACKLOG_BYTES
    }

    /// Waits until little is unwritten. Only one holds the guard at a time.
    pub(crate) async fn room_for_an_answer(&self) -> tokio::sync::MutexGuard<'_, ()> {
        let turn = self.next_large_answer.lock().await;
        self.on_close.run_until_cancelled(until(&self.on_room, || self.has_room())).await;
        turn
    }

    pub(crate) fn send_one_way(&self, frame: String) -> bool {
        let mut queues = lock(&self.queues);
        if queues.closed.is_some() || queues.one_way_bytes > MAX_ONE_WAY_BYTES {
            drop(queues);
            self.close(close::POLICY, "what was sent is not being read");
            return false;
        }
        queues.one_way_bytes += frame.capacity();
        queues.largest_one_way = queues.largest_one_way.max(frame.len());
        queues.frames.push_back(frame);
        wake(queues);
        true
    }

    /// Writes what is queued, then closes. The first cause counts.
    pub fn close(&self, code: u16, reason: &str) {
        self.mark_closed(Closed::by_us(code, reason));
    }

    pub(crate) fn mark_closed(&self, closed: Closed) {
        let mut queues = lock(&self.queues);
        queues.closed.get_or_insert(closed);
        wake(queues);
        self.on_close.cancel();
    }

    /// Whether it takes nothing more to send.
    pub fn is_closed(&self) -> bool {
        self.on_close.is_cancelled()
    }

    /// The first cause, once it is closed.
    pub fn how_closed(&self) -> Option<Closed> {
        lock(&self.queues).closed.clone()
    }

    /// Waits until it is closed. Cancel safe.
    pub async fn closed(&self) {
        self.on_close.cancelled().await;
    }

    /// Hands the driver what is queued, if it has written all that it had.
    pub(crate) fn take_frames(&self, unwritten: &mut VecDeque<String>) {
        if unwritten.is_empty() {
            let mut queues = lock(&self.queues);
            std::mem::swap(unwritten, &mut queues.frames);
            if std::mem::take(&mut queues.one_way_bytes) > MAX_BACKLOG_BYTES {
                self.on_room.notify_waiters();
            }
        }
    }

    /// Spares the driver a wake-up for what it queues itself, and says whether it should go on.
    pub(crate) fn unpark(&self) -> bool {
        let mut queues = lock(&self.queues);
        queues.parked_driver = None;
        queues.closed.is_none()
    }

    /// Asks for a wake-up at the next frame, and gives the earliest deadline. `silent_at` is one
    /// of the driver's own, which is put off while the peer may be reading what we sent.
    pub(crate) fn park(
        &self,
        driver: &Waker,
        can_write: bool,
        silent_at: Option<Instant>,
    ) -> Option<Instant> {
        let mut queues = lock(&self.queues);
        if queues.closed.is_some() || (can_write && !queues.frames.is_empty()) {
            driver.wake_by_ref();
        } else {
            queues.parked_driver = Some(driver.clone());
        }
        let request = queues.flight.next_deadline().map(|due| (due + queues.clock_lag).into());
        request.into_iter().chain(silent_at.map(|at| at + queues.flight.time_to_drain())).min()
    }

    /// How long large frames have taken to cross, in all.
    pub fn crossing_time(&self) -> Duration {
        lock(&self.queues).clock_lag
    }

    /// Takes time that a frame spent in crossing off every request's account.
    pub(crate) fn stop_clock_for(&self, time: Duration) {
        lock(&self.queues).clock_lag += time;
    }

    pub(crate) fn resolve(&self, id: u64, answer: Result<&RawValue, Failure>) {
        let mut queues = lock(&self.queues);
        let Some(on_answer) = queues.flight.resolve(id) else { return };
        queues.fill_free_places();
        drop(queues);
        on_answer(answer);
    }

    pub(crate) fn time_out_overdue(&self, silent_at: Option<Instant>) {
        let mut queues = lock(&self.queues);
        let time_to_drain = queues.flight.time_to_drain();
        let now = queues.now();
        let (sent, unsent) = queues.flight.expire(now);
        queues.fill_free_places();
        drop(queues);
        for on_answer in sent {
            on_answer(Err(Failure::TimedOut));
        }
        for on_answer in unsent {
            on_answer(Err(Failure::Crowded));
        }
        if silent_at.is_some_and(|at| at + time_to_drain <= Instant::now()) {
            self.mark_closed(Closed::for_silence());
        }
    }

    pub(crate) fn fail_unanswered(&self) {
        let mut queues = lock(&self.queues);
        let is_too_big = |end: &Closed| end.code == close::TOO_BIG && !end.is_by_us;
        let too_big = queues.closed.as_ref().is_some_and(is_too_big);
        let (sent, unsent) = queues.flight.abandon();
        let largest = sent.iter().map(|(size, _)| *size).fold(queues.largest_one_way, usize::max);
        drop(queues);
        for (size, on_answer) in sent {
            on_answer(Err(Failure::Lost { was_largest: size == largest, too_big }));
        }
        for on_answer in unsent {
            on_answer(Err(Failure::NotSent));
        }
    }
}

debug_as!(Peer, |peer| closed: peer.how_closed());

fn wake(mut queues: MutexGuard<'_, Queues>) {
    let driver = queues.parked_driver.take();
    drop(queues);
    if let Some(driver) = driver {
        driver.wake();
    }
}

/// Reads the result of a call of ours.
///
/// # Errors
/// [`ErrorKind::Protocol`].
pub fn read_result<R: serde::de::DeserializeOwned>(method: &str, result: &RawValue) -> Result<R> {
    decode(result.get()).map_err(|error| {
        let cause = error.rpc_error().map_or("", |error| &error.message);
        Error::new(ErrorKind::Protocol, format!("the result of {method} is malformed: {cause}"))
    })
}

/// Takes the verdict of a generated `validate` on something that is about to be sent.
///
/// # Errors
/// [`ErrorKind::Invalid`] with the code of "invalid params", naming the member and the bound.
pub fn check_params(verdict: Result<(), Violation>) -> Result<()> {
    verdict.map_err(|violation| {
        Error::refused(Code::INVALID_PARAMS, format!("invalid params: {violation}"))
            .with_kind(ErrorKind::Invalid)
    })
}

/// For a call whose method's type does not tell that it may travel this way.
///
/// # Errors
/// [`ErrorKind::Invalid`].
pub fn check_direction<M: Method>(way: Direction) -> Result<()> {
    if [way, Direction::Both].contains(&M::INFO.direction) {
        Ok(())
    } else {
        Err(Error::new(ErrorKind::Invalid, format!("{} goes the other way", M::NAME)))
    }
}

/// The calls of one kind that are being served.
#[derive(Default)]
pub(crate) struct Load {
    calls: AtomicUsize,
    bytes: AtomicUsize,
}

impl Load {
    pub(crate) fn add(&self, bytes: usize) {
        self.calls.fetch_add(1, Ordering::Relaxed);
        self.bytes.fetch_add(bytes, Ordering::Relaxed);
    }

    pub(crate) fn remove(&self, bytes: usize) {
        self.calls.fetch_sub(1, Ordering::Relaxed);
        self.bytes.fetch_sub(bytes, Ordering::Relaxed);
    }

    /// One call alone is never too large.
    pub(crate) fn is_beyond(&self, max_calls: usize, max_bytes: usize) -> bool {
        let calls = self.calls.load(Ordering::Relaxed);
        calls > max_calls || (calls > 1 && self.bytes.load(Ordering::Relaxed) > max_bytes)
    }
}
