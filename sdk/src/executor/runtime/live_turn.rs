//! A turn while it runs: its signals, and what it waits for from the harness.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicI64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use tokio::sync::futures::Notified;
use tokio::sync::{Notify, oneshot};
use tokio_util::sync::CancellationToken;

use super::recording::Recording;
use crate::error::{Error, ErrorKind, Result};
use crate::executor::connect::uplink::Uplink;
use crate::executor::core::admission::takes_no_input;
use crate::protocol::methods::InteractionCancel;
use crate::protocol::types::{
    Ack, AgentCustomToolResultParams as ToolResult, CustomToolResultResult,
    InteractionCancelParams, InteractionCancelReason as Reason, InteractionOutcome,
    InteractionResponseParams as Response, InteractionResponseResult, TurnInputParams,
};
use crate::rpc::Reply;
use crate::support::{lock, spawn_if_running};

/// How long a close waits for acks, and how long a last word to the harness is tried.
pub(crate) const FAREWELL_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_QUEUED_INPUTS: usize = 256;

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
    /// No heartbeat was answered for a whole lease, so the harness has given up on the turn.
    LeaseExpired,
    /// The client is stopping.
    Shutdown,
}

/// What the harness sends is answered under the turn's lock, before the turn can act on it. So
/// no event overtakes its cause in the log.
pub(crate) struct LiveTurn {
    session_id: Arc<str>,
    turn_id: Arc<str>,
    uplink: Arc<Uplink>,
    /// The signal of the lease that it began under.
    lease: CancellationToken,
    stop_cause: OnceLock<StopCause>,
    on_stop: CancellationToken,
    on_finish: CancellationToken,
    on_change: Notify,
    /// The lowest serial whose ack is awaited.
    awaited_serial: AtomicI64,
    waits: Mutex<Waits>,
    recording: Recording,
}

#[derive(Default)]
struct Waits {
    inputs: VecDeque<TurnInputParams>,
    takes_no_input: bool,
    /// Settled ones stay, since a harness answers an id once.
    interactions: BTreeMap<String, Interaction>,
    custom_calls: BTreeMap<String, oneshot::Sender<ToolResult>>,
    /// Why the turn can emit no more.
    end: Option<Error>,
}

struct Interaction {
    waiter: Option<oneshot::Sender<Response>>,
    /// Only what the harness may have seen needs withdrawing.
    was_sent: bool,
}

impl LiveTurn {
    pub(crate) fn new(session_id: &str, turn_id: &str, uplink: Arc<Uplink>) -> Arc<Self> {
        Arc::new(Self {
            session_id: session_id.into(),
            turn_id: turn_id.into(),
            lease: uplink.lease().signal(),
            uplink,
            stop_cause: OnceLock::new(),
            on_stop: CancellationToken::new(),
            on_finish: CancellationToken::new(),
            on_change: Notify::new(),
            awaited_serial: AtomicI64::new(i64::MAX),
            waits: Mutex::default(),
            recording: Recording::default(),
        })
    }

    pub(crate) fn session_id(&self) -> &Arc<str> {
        &self.session_id
    }

    pub(crate) fn turn_id(&self) -> &Arc<str> {
        &self.turn_id
    }

    pub(crate) fn recording(&self) -> &Recording {
        &self.recording
    }

    /// Tells the handler to stop, and withdraws what it waits for. The first cause stands.
    pub(crate) fn stop(&self, cause: StopCause) {
        let waits = &mut *lock(&self.waits);
        let _ = self.stop_cause.set(cause);
        waits.takes_no_input = true;
        waits.custom_calls.clear();
        for (id, interaction) in &mut waits.interactions {
            self.withdraw(id, interaction, Reason::TurnCanceled);
        }
        self.on_stop.cancel();
        self.on_change.notify_waiters();
    }

    /// Stops it, and fails with `error` all that it tries from now on. Gives an earlier end.
    pub(crate) fn end(&self, cause: StopCause, error: Error) -> Option<Error> {
        let earlier = lock(&self.waits).end.replace(error);
        self.stop(cause);
        earlier
    }

    pub(crate) fn check_live(&self) -> Result<()> {
        lock(&self.waits).end.clone().map_or(Ok(()), Err)
    }

    pub(crate) fn has_lease(&self) -> bool {
        self.uplink.lease().holds(&self.lease)
    }

    /// Asked just before the agent gets an answer or an input, since the process may have been
    /// stopped after that arrived.
    pub(crate) fn check_lease(&self) -> Result<()> {
        if self.has_lease() { Ok(()) } else { Err(turn_over()) }
    }

    pub(crate) fn stop_cause(&self) -> Option<StopCause> {
        self.stop_cause.get().copied()
    }

    pub(crate) async fn stopped(&self) -> StopCause {
        self.on_stop.cancelled().await;
        self.stop_cause().unwrap_or(StopCause::Shutdown)
    }

    /// Cancelled once its last hook has returned.
    pub(crate) fn on_finish(&self) -> &CancellationToken {
        &self.on_finish
    }

    /// Completes at a stop, at an input, and once the event `serial` or the whole outbox has left.
    pub(crate) fn changed(&self, serial: i64) -> Notified<'_> {
        self.awaited_serial.fetch_min(serial, Ordering::Relaxed);
        self.on_change.notified()
    }

    pub(crate) fn note_first_unacked(&self, serial: i64) {
        if serial > self.awaited_serial.load(Ordering::Relaxed) || serial == i64::MAX {
            self.awaited_serial.store(i64::MAX, Ordering::Relaxed);
            self.on_change.notify_waiters();
        }
    }

    /// Says whether it was taken.
    pub(crate) fn offer_input(&self, input: TurnInputParams, reply: Reply) -> bool {
        let waits = &mut *lock(&self.waits);
        let is_full = waits.inputs.len() >= MAX_QUEUED_INPUTS;
        if waits.takes_no_input || is_full {
            let full = || Error::busy("the turn has too many unread inputs");
            reply.fail(&if waits.takes_no_input { takes_no_input() } else { full() });
            return false;
        }
        reply.ok(&Ack::new(true));
        waits.inputs.push_back(input);
        self.on_change.notify_waiters();
        true
    }

    /// Lets `read` at the unread inputs, and at whether the queue is closed.
    pub(crate) fn inputs<T>(
        &self,
        read: impl FnOnce(&mut VecDeque<TurnInputParams>, &mut bool) -> T,
    ) -> T {
        let waits = &mut *lock(&self.waits);
        let was_closed = waits.takes_no_input;
        let result = read(&mut waits.inputs, &mut waits.takes_no_input);
        if waits.takes_no_input != was_closed {
            self.on_change.notify_waiters();
        }
        result
    }

    fn waits_if_running(&self) -> Result<MutexGuard<'_, Waits>> {
        let waits = lock(&self.waits);
        let stop = waits.end.clone().or_else(|| self.stop_cause().map(|_| turn_over()));
        stop.map_or(Ok(waits), Err)
    }

    pub(crate) fn await_interaction(&self, id: &str) -> Result<oneshot::Receiver<Response>> {
        let mut waits = self.waits_if_running()?;
        if waits.interactions.contains_key(id) {
            return Err(Error::new(ErrorKind::Invalid, "the turn has used that interaction id"));
        }
        let (waiter, answer) = oneshot::channel();
        waits.interactions.insert(id.into(), Interaction { waiter: Some(waiter), was_sent: false });
        Ok(answer)
    }

    /// Calls `send` if the interaction still waits, so that no withdrawal can go ahead of it.
    pub(crate) fn send_interaction<T>(&self, id: &str, send: impl FnOnce() -> T) -> Option<T> {
        let waits = &mut *lock(&self.waits);
        waits.interactions.get_mut(id).filter(|it| it.waiter.is_some())?.was_sent = true;
        Some(send())
    }

    /// Withdraws an interaction, and wakes its waiter with `outcome`. Says whether it was waiting.
    pub(crate) fn settle(&self, id: &str, reason: Reason, outcome: InteractionOutcome) -> bool {
        let waits = &mut *lock(&self.waits);
        let waiter = waits.interactions.get_mut(id).and_then(|it| self.withdraw(id, it, reason));
        let Some(waiter) = waiter else { return false };
        let _ = waiter.send(Response::new(id, outcome, &*self.session_id));
        true
    }

    fn withdraw(
        &self,
        id: &str,
        it: &mut Interaction,
        why: Reason,
    ) -> Option<oneshot::Sender<Response>> {
        if it.was_sent && it.waiter.is_some() {
            let params = InteractionCancelParams::new(id, why, &*self.session_id);
            let uplink = self.uplink.clone();
            spawn_if_running(async move {
                let calls =
                    uplink.repeat_until_answered(|to| Some(to.call::<InteractionCancel>(&params)));
                let _ = tokio::time::timeout(FAREWELL_TIMEOUT, calls).await;
            });
        }
        it.waiter.take()
    }

    pub(crate) fn answer_interaction(&self, params: Response, reply: Reply) {
        let waits = &mut *lock(&self.waits);
        let waiter =
            waits.interactions.get_mut(&params.interaction_id).and_then(|it| it.waiter.take());
        let waiter = waiter.filter(|waiter| !waiter.is_closed());
        reply.ok(&InteractionResponseResult::new(waiter.is_some()));
        if let Some(waiter) = waiter {
            let _ = waiter.send(params);
        }
    }

    pub(crate) fn await_custom_tool(&self, id: &str) -> Result<oneshot::Receiver<ToolResult>> {
        let (waiter, answer) = oneshot::channel();
        self.waits_if_running()?.custom_calls.insert(id.to_owned(), waiter);
        Ok(answer)
    }

    /// Says whether it was still waiting.
    pub(crate) fn give_up_custom_tool(&self, id: &str) -> bool {
        lock(&self.waits).custom_calls.remove(id).is_some()
    }

    pub(crate) fn answer_custom_tool(&self, params: ToolResult, reply: Reply) {
        let waits = &mut *lock(&self.waits);
        let waiter = waits.custom_calls.remove(&params.tool_use_id);
        reply.ok(&CustomToolResultResult::new(waiter.is_some()));
        if let Some(waiter) = waiter {
            self.recording.add_custom_result(&params);
            let _ = waiter.send(params);
        }
    }
}

pub(crate) fn turn_over() -> Error {
    Error::new(ErrorKind::TurnOver, "the turn is over")
}
