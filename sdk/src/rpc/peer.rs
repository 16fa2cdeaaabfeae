//! The sending side of a connection: what waits to be written, and what waits for an answer.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::task::Waker;
use std::time::Duration;

use serde_json::value::RawValue;
use tokio::sync::{Notify, oneshot};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::close::{self, Closed};
use super::flight::{Flight, Lane};
use super::frame;
use crate::error::{Error, ErrorKind, Result};
use crate::json::WriteJson;
use crate::protocol::methods::{Kind, Method, MethodInfo, PROTOCOLS};
use crate::protocol::types::{JsonRpcErrorCode as Code, ProtocolVersion};
use crate::support::{Counter, decode, lock, until};

/// Behind this much that is unwritten, a notification that may be dropped is.
const MAX_BACKLOG_BYTES: usize = 4 << 20;
/// A peer that leaves this much of answers and notifications unread loses its connection.
const MAX_ONE_WAY_BYTES: usize = 32 << 20;

/// For the whole process, since a harness may tell repeats by id. All ids have one length.
static NEXT_ID: AtomicU64 = AtomicU64::new(1_000_000_000);

/// Why a request has no result.
pub(crate) enum Failure {
    Refused(Error),
    TimedOut,
    NotSent,
    /// It got no place in flight.
    Crowded,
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
type OnAnswer = Box<dyn FnOnce(Result<&str, Failure>) + Send>;

struct Queues {
    frames: VecDeque<Vec<u8>>,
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

pub(crate) struct Peer {
    id_prefix: &'static str,
    loads: [Load; 2],
    queues: Mutex<Queues>,
    on_close: CancellationToken,
    /// Held by the next answer that may be large, while it waits for the backlog to be written.
    next_large_answer: tokio::sync::Mutex<()>,
    on_room: Notify,
    refusals: OnceLock<Counter>,
    protocol: OnceLock<ProtocolVersion>,
}

impl Peer {
    pub(crate) fn new(id_prefix: &'static str, timeout: Duration, places: usize) -> Arc<Self> {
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
            loads: Default::default(),
            queues,
            on_close: Default::default(),
            next_large_answer: Default::default(),
            on_room: Notify::new(),
            refusals: OnceLock::new(),
            protocol: OnceLock::new(),
        })
    }

    pub(super) fn id_prefix(&self) -> &'static str {
        self.id_prefix
    }

    pub(crate) fn count_refusals_in(&self, counter: &Counter) {
        self.refusals.get_or_init(|| counter.clone());
    }

    /// From here on, a method that this version lacks is not sent.
    pub(crate) fn keep_to(&self, protocol: &ProtocolVersion) {
        self.protocol.get_or_init(|| protocol.clone());
    }

    /// Nothing is known of what another contract's version has.
    pub(crate) fn check_version(&self, method: &MethodInfo) -> Result<()> {
        let protocol = self.protocol.get().map(ProtocolVersion::as_str);
        match protocol.filter(|it| !method.exists_in(it) && PROTOCOLS.contains(it)) {
            Some(it) => {
                Err(Error::refused(Code::METHOD_NOT_FOUND, format!("{it} has no {}", method.name)))
            }
            None => Ok(()),
        }
    }

    pub(crate) fn set_places(&self, places: usize) {
        lock(&self.queues).flight.set_places(places);
    }

    /// Queues a request. If the connection does not take it, this gives `on_answer` back.
    pub(crate) fn request(
        &self,
        (method, lane): (&str, Lane),
        params: &impl WriteJson,
        size_hint: usize,
        on_answer: OnAnswer,
    ) -> Result<(), (OnAnswer, Failure)> {
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        let frame = frame::request((self.id_prefix, id), method, params, size_hint);
        let mut queues = lock(&self.queues);
        if queues.closed.is_some() {
            return Err((on_answer, Failure::NotSent));
        }
        let now = queues.now();
        let submitted = queues.flight.submit((id, frame), lane, on_answer, now);
        queues.frames.extend(submitted.map_err(|on_answer| (on_answer, Failure::Crowded))?);
        wake(queues);
        Ok(())
    }

    /// Sends `M` now, in order. The future only waits for the answer.
    pub(crate) fn call<M: Method>(
        &self,
        params: &M::Params,
    ) -> impl Future<Output = Result<M::Result>> + use<M> {
        self.call_then::<M, _>(params, Lane::Call, |_| ())
    }

    /// As [`Self::call`]. `then` sees a result before the next frame is read.
    pub(crate) fn call_then<M: Method, F>(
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
    pub(crate) fn call_with<M: Method>(
        &self,
        params: &M::Params,
        lane: Lane,
        on_answer: impl FnOnce(Result<M::Result>) + Send + 'static,
    ) {
        if let Err(lacking) = self.check_version(M::INFO) {
            return on_answer(Err(lacking));
        }
        self.send((M::NAME, M::INFO.kind), params, lane, move |answer| {
            on_answer(answer.and_then(|it| read_result(M::NAME, it)))
        });
    }

    /// As [`Self::call`], for a method that is known by its name alone.
    pub(crate) fn call_raw(
        &self,
        method: (&str, Kind),
        params: &RawValue,
    ) -> impl Future<Output = Result<Box<RawValue>>> + use<> {
        let (sender, answer) = oneshot::channel();
        self.send(method, &params, Lane::Call, move |answer| {
            drop(sender.send(answer.and_then(decode)))
        });
        async { answer.await.unwrap_or_else(|_| Err(Failure::NotSent.into())) }
    }

    fn send(
        &self,
        (method, kind): (&str, Kind),
        params: &impl serde::Serialize,
        lane: Lane,
        on_answer: impl FnOnce(Result<&str>) + Send + 'static,
    ) {
        let on_answer = move |answer: Result<&str, Failure>| on_answer(answer.map_err(Error::from));
        if kind != Kind::Request {
            let is_sent = self.has_room() && self.send_one_way(frame::notification(method, params));
            on_answer(is_sent.then_some("null").ok_or(Failure::NotSent));
        } else if let Err((unsent, why)) =
            self.request((method, lane), params, 0, Box::new(on_answer))
        {
            unsent(Err(why));
        }
    }

    /// Queues a notification, and says whether it could.
    pub(crate) fn notify<M: Method>(&self, params: &M::Params) -> bool {
        self.check_version(M::INFO).is_ok()
            && self.send_one_way(frame::notification(M::NAME, params))
    }

    /// As [`Self::notify`], but it drops the notification if the connection is far behind.
    pub(crate) fn try_notify<M: Method>(&self, params: &M::Params) -> bool {
        self.has_room() && self.notify::<M>(params)
    }

    fn has_room(&self) -> bool {
        lock(&self.queues).one_way_bytes <= MAX_BACKLOG_BYTES
    }

    pub(super) fn send_one_way(&self, frame: Vec<u8>) -> bool {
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
    pub(crate) fn close(&self, code: u16, reason: &str) {
        self.mark_closed(Closed::by_us(code, reason));
    }

    pub(super) fn mark_closed(&self, closed: Closed) {
        let mut queues = lock(&self.queues);
        queues.closed.get_or_insert(closed);
        wake(queues);
        self.on_close.cancel();
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.on_close.is_cancelled()
    }

    pub(crate) fn how_closed(&self) -> Option<Closed> {
        lock(&self.queues).closed.clone()
    }

    pub(crate) async fn closed(&self) {
        self.on_close.cancelled().await;
    }

    /// Hands the driver what is queued, if it has written all that it had.
    pub(super) fn take_frames(&self, unwritten: &mut VecDeque<Vec<u8>>) {
        if unwritten.is_empty() {
            let mut queues = lock(&self.queues);
            std::mem::swap(unwritten, &mut queues.frames);
            if std::mem::take(&mut queues.one_way_bytes) > MAX_BACKLOG_BYTES {
                self.on_room.notify_waiters();
            }
        }
    }

    /// Spares the driver a wake-up for what it queues itself, and says whether it should go on.
    pub(super) fn unpark(&self) -> bool {
        let mut queues = lock(&self.queues);
        queues.parked_driver = None;
        queues.closed.is_none()
    }

    /// Asks for a wake-up at the next frame, and gives the earliest deadline. `silent_at` is one
    /// of the driver's own, which is put off while the peer may be reading what we sent.
    pub(super) fn park(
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
    pub(crate) fn crossing_time(&self) -> Duration {
        lock(&self.queues).clock_lag
    }

    /// Takes time that a frame spent in crossing off every request's account.
    pub(super) fn stop_clock_for(&self, time: Duration) {
        lock(&self.queues).clock_lag += time;
    }

    pub(super) fn resolve(&self, id: u64, answer: Result<&str, Failure>) {
        let mut queues = lock(&self.queues);
        let Some(on_answer) = queues.flight.resolve(id) else { return };
        queues.fill_free_places();
        drop(queues);
        on_answer(answer);
    }

    pub(super) fn time_out_overdue(&self, silent_at: Option<Instant>) {
        let mut queues = lock(&self.queues);
        let time_to_drain = queues.flight.time_to_drain();
        let now = queues.now();
        let (sent, unsent) = queues.flight.expire(now);
        queues.fill_free_places();
        drop(queues);
        sent.into_iter().for_each(|on_answer| on_answer(Err(Failure::TimedOut)));
        unsent.into_iter().for_each(|on_answer| on_answer(Err(Failure::Crowded)));
        if silent_at.is_some_and(|at| at + time_to_drain <= Instant::now()) {
            self.mark_closed(Closed::for_silence());
        }
    }

    pub(super) fn fail_unanswered(&self) {
        let mut queues = lock(&self.queues);
        let is_too_big = |end: &Closed| end.code == close::TOO_BIG && !end.is_by_us;
        let too_big = queues.closed.as_ref().is_some_and(is_too_big);
        let (sent, unsent) = queues.flight.abandon();
        let largest = sent.iter().map(|(size, _)| *size).fold(queues.largest_one_way, usize::max);
        drop(queues);
        for (size, on_answer) in sent {
            on_answer(Err(Failure::Lost { was_largest: size == largest, too_big }));
        }
        unsent.into_iter().for_each(|on_answer| on_answer(Err(Failure::NotSent)));
    }
}

fn wake(mut queues: MutexGuard<'_, Queues>) {
    let driver = queues.parked_driver.take();
    drop(queues);
    driver.into_iter().for_each(Waker::wake);
}

pub(crate) fn read_result<R: serde::de::DeserializeOwned>(method: &str, result: &str) -> Result<R> {
    decode(result).map_err(|error| {
        let cause = error.rpc_error().map_or("", |error| &error.message);
        Error::new(ErrorKind::Protocol, format!("the result of {method} is malformed: {cause}"))
    })
}

/// The calls of one kind that are being served.
#[derive(Default)]
struct Load {
    calls: AtomicUsize,
    bytes: AtomicUsize,
}

/// A call that is being served, with the duty to answer it if it is a request. Dropped unused, as
/// by a panic, it answers an internal error.
pub(crate) struct Reply {
    peer: Arc<Peer>,
    kind: Kind,
    /// JSON text, until it is answered.
    id: Option<String>,
    bytes: usize,
}

impl Reply {
    pub(super) fn new(peer: &Arc<Peer>, id: Option<&str>, bytes: usize) -> Self {
        let kind = if id.is_some() { Kind::Request } else { Kind::Notification };
        let reply = Self { peer: peer.clone(), kind, id: id.map(str::to_owned), bytes };
        reply.load().calls.fetch_add(1, Ordering::Relaxed);
        reply.load().bytes.fetch_add(bytes, Ordering::Relaxed);
        reply
    }

    fn load(&self) -> &Load {
        &self.peer.loads[usize::from(self.kind == Kind::Request)]
    }

    pub(crate) fn peer(&self) -> &Peer {
        &self.peer
    }

    pub(crate) fn kind(&self) -> Kind {
        self.kind
    }

    /// Whether more calls of its kind are being served, or with it more bytes of them.
    pub(crate) fn is_beyond(&self, max_calls: usize, max_bytes: usize) -> bool {
        let calls = self.load().calls.load(Ordering::Relaxed);
        calls > max_calls || (calls > 1 && self.load().bytes.load(Ordering::Relaxed) > max_bytes)
    }

    pub(crate) fn ok(mut self, result: &(impl WriteJson + ?Sized)) {
        let frame = self.id.take().map(|id| frame::result(&id, result));
        self.finish(frame);
    }

    pub(crate) fn fail(mut self, error: &Error) {
        if self.id.is_none()
            && matches!(error.code(), Some(Code::INVALID_PARAMS | Code::PAYLOAD_TOO_LARGE))
        {
            tracing::warn!(%error, "a notification was dropped");
        }
        self.peer.refusals.get().inspect(|refusals| refusals.add_one());
        let frame = self.id.take().map(|id| frame::error(&id, &error.to_rpc()));
        self.finish(frame);
    }

    pub(crate) fn send(self, answer: Result<impl WriteJson>) {
        match answer {
            Ok(result) => self.ok(&result),
            Err(error) => self.fail(&error),
        }
    }

    /// As [`Self::send`], for an answer that may be large. A burst of those would otherwise look like
    /// a peer that does not read.
    pub(crate) async fn send_when_room(self, answer: Result<impl WriteJson>) {
        let peer = self.peer.clone();
        let _turn = peer.next_large_answer.lock().await;
        peer.on_close.run_until_cancelled(until(&peer.on_room, || peer.has_room())).await;
        self.send(answer);
    }

    /// Its place is free before the peer can hear of that.
    fn finish(&mut self, frame: Option<Vec<u8>>) {
        if self.bytes > 0 {
            self.load().calls.fetch_sub(1, Ordering::Relaxed);
            self.load().bytes.fetch_sub(self.bytes, Ordering::Relaxed);
            self.bytes = 0;
        }
        frame.map(|frame| self.peer.send_one_way(frame));
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        let silence =
            || Error::refused(Code::INTERNAL_ERROR, "the handler gave no answer").to_rpc();
        let frame = self.id.take().map(|id| frame::error(&id, &silence()));
        self.finish(frame);
    }
}
