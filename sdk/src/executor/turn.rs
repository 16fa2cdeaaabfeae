//! The handle through which an agent speaks and listens during one turn.

use std::any::Any;
use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use serde_json::value::RawValue;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::credentials::Cache;
use super::session::Running;
use super::state::{Admission, Shared, State, stopped, turn_over};
use super::{Inputs, MessageStream};
use crate::events::{BlockText, text_content, to_raw};
use crate::protocol::types::{
    AgentEvent, AgentMessageEvent, EventDeltaType, SessionEventDeltaParams, TurnInputParams,
    TurnStartParams,
};
use crate::support::{lock, new_id};
use crate::{Error, ErrorKind, Result};

/// A longer delta is dropped, since it could overrun the harness's frame limit.
const MAX_DELTA_BYTES: usize = 128 << 10;

/// One running turn. Clones share it, and dropping one does nothing: the turn ends when
/// [`run_turn`](super::AgentHandler::run_turn) returns, and then its methods fail with
/// [`ErrorKind::TurnOver`].
#[derive(Clone)]
pub struct Turn(pub(super) Arc<Inner>, Arc<TurnStartParams>);

pub(super) struct Inner {
    pub(super) shared: Arc<Shared>,
    session_id: Arc<str>,
    turn_id: Arc<str>,
    stop_cause: OnceLock<StopCause>,
    on_stop: CancellationToken,
    on_finish: CancellationToken,
    outbox_emptied: Notify,
    /// Whether the last event had to queue behind a full window.
    has_backlog: AtomicBool,
    pub(super) input_arrived: Notify,
    state: Mutex<Option<Box<dyn Any + Send>>>,
    has_spent_its_state: AtomicBool,
    pub(super) credentials: tokio::sync::Mutex<Option<Box<Cache>>>,
}

/// Why a turn's work should stop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum StopCause {
    /// `run_turn` has returned.
    Returned,
    /// The harness cancelled the turn.
    Canceled,
    /// The harness is closing the session.
    SessionClosed,
    /// The turn's `deadline_ms` has passed.
    Deadline,
    /// The harness rejected one of its events for good.
    EventRejected,
    /// The client was offline for longer than its lease.
    LeaseExpired,
    /// The client is stopping.
    Shutdown,
}

/// The id of an event that is yet to be emitted. No two are alike, across restarts too.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct EventId(pub(super) String);

impl EventId {
    /// The id as it goes on the wire.
    #[must_use]
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for EventId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Turn {
    /// The session that this turn belongs to.
    #[must_use]
    pub fn session_id(&self) -> &str {
        &self.0.session_id
    }

    /// The harness's id of this turn.
    #[must_use]
    pub fn turn_id(&self) -> &str {
        &self.0.turn_id
    }

    /// The request that started the turn: its opening input, config and metadata. In a
    /// [later run](super::AgentHandler::run_turn), `input` and `input_id` are that run's.
    #[must_use]
    pub fn params(&self) -> &TurnStartParams {
        &self.1
    }

    /// The text blocks of the input that this run is to answer, a line apart.
    #[must_use]
    pub fn text(&self) -> String {
        self.1.input.text()
    }

    /// The inputs that arrive while the turn runs.
    #[must_use]
    pub fn inputs(&self) -> Inputs {
        Inputs(self.clone())
    }

    /// The value from [`OpenedTurn::with_state`](super::OpenedTurn::with_state), once, if it is a
    /// `T`.
    #[must_use]
    pub fn take_state<T: Any>(&self) -> Option<T> {
        let state = lock(&self.0.state).take_if(|state| state.is::<T>())?;
        self.0.has_spent_its_state.store(true, Ordering::Relaxed);
        state.downcast().ok().map(|state| *state)
    }

    /// Waits until the turn is cancelled or over, which is the signal for work that was spawned
    /// from it. Cancel safe.
    pub async fn stopped(&self) -> StopCause {
        self.0.on_stop.cancelled().await;
        self.stop_cause().unwrap_or(StopCause::Shutdown)
    }

    /// What [`Self::stopped`] would return, without waiting.
    #[must_use]
    pub fn stop_cause(&self) -> Option<StopCause> {
        self.0.stop_cause.get().copied()
    }

    /// Queues a durable event, and gives its id. From then on it is resent until it is acked.
    /// This waits only while the outbox is full and, with an outbox file, for the disk.
    ///
    /// # Errors
    /// [`ErrorKind::TooLarge`], [`ErrorKind::TurnOver`], [`ErrorKind::Discarded`] once the harness
    /// has rejected an event of this turn, [`ErrorKind::Storage`], [`ErrorKind::Stopped`], and
    /// [`ErrorKind::Invalid`] for a status event, which only the sdk emits. The event is then not
    /// sent, unless it had reached the disk as the client stopped.
    ///
    /// # Cancel safety
    /// A dropped call has queued the whole event or nothing.
    pub async fn emit(&self, event: impl Into<AgentEvent>) -> Result<String> {
        self.emit_as(self.next_event_id(), event).await
    }

    /// Emits an `agent.message` of one text block.
    ///
    /// # Errors
    /// Those of [`Self::emit`], whose cancel safety this shares.
    pub async fn say(&self, text: impl Into<String>) -> Result<String> {
        self.emit(AgentMessageEvent::new(text_content(text))).await
    }

    /// An id ahead of its event, for [`Self::delta`] and then [`Self::emit_as`].
    #[must_use]
    pub fn next_event_id(&self) -> EventId {
        EventId(new_id("evt"))
    }

    /// Emits an event under an id that was taken earlier.
    ///
    /// # Errors
    /// Those of [`Self::emit`], whose cancel safety this shares.
    pub async fn emit_as(&self, id: EventId, event: impl Into<AgentEvent>) -> Result<String> {
        let mut unqueued = Some((id.0.clone(), encode(&event.into())?));
        self.emit_from(&mut unqueued).await?;
        Ok(id.0)
    }

    /// Empties `unqueued` at the moment that it queues or refuses the event.
    pub(super) async fn emit_from(&self, unqueued: &mut Option<Unqueued>) -> Result<()> {
        // A loop of emits never waits otherwise, and would starve the connection's task.
        if self.0.has_backlog.load(Ordering::Relaxed) {
            tokio::task::yield_now().await;
        } else {
            tokio::task::consume_budget().await;
        }
        let shared = &self.0.shared;
        let durable = loop {
            let (room, emptied) = {
                let state = &mut *shared.lock();
                let Some(size) = unqueued.as_ref().map(|(_, body)| body.get().len()) else {
                    return Ok(());
                };
                if self.may_queue(state, size).inspect_err(|_| *unqueued = None)?
                    && let Some((id, body)) = unqueued.take()
                {
                    let (serial, is_backlog) = shared.enqueue(state, self.ids(), id, body);
                    self.0
                        .has_backlog
                        .store(is_backlog && state.journal.writer.is_none(), Ordering::Relaxed);
                    break state.journal.durable(Some((&self.0.session_id, serial)));
                }
                (shared.room.notified(), self.0.outbox_emptied.notified())
            };
            tokio::select! {
                biased;
                () = room => {}
                () = emptied => {}
            }
        };
        durable.wait().await
    }

    /// For destructors, which cannot wait for room or report an error.
    pub(super) fn emit_now(&self, (id, body): Unqueued) {
        let state = &mut *self.0.shared.lock();
        if self.may_queue(state, body.get().len()).is_ok() {
            self.0.shared.enqueue(state, self.ids(), id, body);
        }
    }

    /// Whether the outbox has room, or why the event can never be queued.
    fn may_queue(&self, state: &mut State, size: usize) -> Result<bool> {
        self.live_in(state)?;
        let (limit, outbox_limit) = (state.limits.max_event_bytes, state.limits.max_outbox_bytes);
        if size > limit {
            let message = format!("the event has {size} bytes, and the limit is {limit}");
            return Err(Error::new(ErrorKind::TooLarge, message));
        }
        // A session with nothing queued may overdraw, so that a stalled one cannot stop the rest.
        let is_clear =
            || state.sessions.get(self.session_id()).is_some_and(|s| s.outbox.is_settled());
        Ok(state.outbox_bytes < outbox_limit
            || (state.outbox_bytes / 2 < outbox_limit && is_clear()))
    }

    /// Sends a preview of a coming message or thinking event. `index` is the content block that
    /// the text adds to. It waits up to 3 s for the events before it to be stored. A delta is never resent,
    /// and is dropped while offline, when 4 MiB of them are waiting, or if it is over 128 KiB.
    pub fn delta(&self, event_id: &EventId, kind: EventDeltaType, index: u32, text: &str) {
        if text.len() <= MAX_DELTA_BYTES {
            let (id, session_id, turn_id) = (&event_id.0, self.session_id(), self.turn_id());
            let delta =
                SessionEventDeltaParams::new(id, kind, index.into(), session_id, text, turn_id);
            let state = &mut *self.0.shared.lock();
            if self.live_in(state).is_ok() {
                self.0.shared.send_delta(state, delta);
            }
        }
    }

    /// Starts an `agent.message` that is streamed as it is written.
    #[must_use]
    pub fn message(&self) -> MessageStream {
        MessageStream::new(self.clone(), EventDeltaType::AgentMessage)
    }

    /// Starts an `agent.thinking` that is streamed as it is written.
    #[must_use]
    pub fn thinking(&self) -> MessageStream {
        MessageStream::new(self.clone(), EventDeltaType::AgentThinking)
    }

    /// Waits until the harness has stored all that was emitted so far. Cancel safe.
    ///
    /// # Errors
    /// [`ErrorKind::Discarded`] if it rejected any of that, [`ErrorKind::TurnOver`] if the turn
    /// ends first, and [`ErrorKind::Stopped`].
    pub async fn flush(&self) -> Result<()> {
        let acked = {
            let state = &mut *self.0.shared.lock();
            self.live_in(state)?;
            state.flush(self.session_id(), Some(&self.0.turn_id))
        };
        tokio::select! {
            biased;
            result = acked => result,
            () = self.finished() => Err(turn_over()),
        }
    }
}

/// An event's id and JSON.
pub(super) type Unqueued = (String, Box<RawValue>);

pub(super) fn encode(event: &AgentEvent) -> Result<Box<RawValue>> {
    match event {
        AgentEvent::SessionStatusIdle(_) | AgentEvent::SessionStatusRunning(_) => {
            Err(Error::new(ErrorKind::Invalid, "the sdk emits a turn's status events itself"))
        }
        _ => Ok(to_raw(event)),
    }
}

impl Turn {
    pub(super) fn new(
        shared: Arc<Shared>,
        session_id: Arc<str>,
        params: Arc<TurnStartParams>,
    ) -> Self {
        let inner = Inner {
            shared,
            session_id,
            turn_id: params.turn_id.as_str().into(),
            stop_cause: OnceLock::new(),
            on_stop: CancellationToken::new(),
            on_finish: CancellationToken::new(),
            outbox_emptied: Notify::new(),
            has_backlog: AtomicBool::new(false),
            input_arrived: Notify::new(),
            state: Mutex::new(None),
            has_spent_its_state: AtomicBool::new(false),
            credentials: tokio::sync::Mutex::new(None),
        };
        Self(Arc::new(inner), params)
    }

    /// The same turn, for a run that answers `input` in the conversation named `session_ref`.
    pub(super) fn for_input(&self, input: &TurnInputParams, session_ref: &str) -> Self {
        let mut params = self.params().clone().with_executor_session_ref(session_ref);
        (params.input, params.input_id) = (input.input.clone(), input.input_id.clone());
        Self(self.0.clone(), Arc::new(params))
    }

    pub(super) fn has_spent_its_state(&self) -> bool {
        self.0.has_spent_its_state.swap(false, Ordering::Relaxed)
    }

    pub(super) fn ids(&self) -> (&Arc<str>, &Arc<str>) {
        (&self.0.session_id, &self.0.turn_id)
    }

    pub(super) fn shared_params(&self) -> Arc<TurnStartParams> {
        self.1.clone()
    }

    pub(super) fn set_state(&self, state: Option<Box<dyn Any + Send>>) {
        *lock(&self.0.state) = state;
    }

    /// This very turn, and not one of the same id in a reopened session.
    pub(super) fn running_in<'s>(&self, state: &'s mut State) -> Option<&'s mut Running> {
        let running = state.sessions.get_mut(self.session_id())?.running(self.turn_id())?;
        Arc::ptr_eq(&running.turn.0, &self.0).then_some(running)
    }

    /// As [`Self::running_in`], while the turn can still emit.
    pub(super) fn live_in<'s>(&self, state: &'s mut State) -> Result<&'s mut Running> {
        if state.admission == Admission::Stopped {
            return Err(stopped());
        }
        let running = self.running_in(state).ok_or_else(turn_over)?;
        match &running.rejection {
            Some(reason) => Err(Error::new(ErrorKind::Discarded, reason)),
            None => Ok(running),
        }
    }

    /// The first cause stands.
    pub(super) fn signal_stop(&self, cause: StopCause) {
        let _ = self.0.stop_cause.set(cause);
        self.0.on_stop.cancel();
        self.wake_emitters();
        self.wake_readers();
    }

    pub(super) fn signal_finished(&self) {
        self.0.on_finish.cancel();
    }

    pub(super) async fn finished(&self) {
        self.0.on_finish.cancelled().await;
    }

    pub(super) fn wake_emitters(&self) {
        self.0.outbox_emptied.notify_waiters();
    }

    pub(super) fn wake_readers(&self) {
        self.0.input_arrived.notify_waiters();
    }
}

impl fmt::Debug for Turn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Turn")
            .field("session_id", &self.0.session_id)
            .field("turn_id", &self.0.turn_id)
            .finish_non_exhaustive()
    }
}
