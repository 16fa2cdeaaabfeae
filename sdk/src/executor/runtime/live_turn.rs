//! A turn's ids and signals, which all its handles share. Its state is in the session table.

use std::sync::atomic::{AtomicI64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use bma_executor_rpc::sync::lock;
use bma_executor_rpc::usage::Usage;
use bma_executor_rpc::{Error, ErrorKind, Result};
use tokio::sync::Notify;
use tokio::sync::futures::Notified;
use tokio_util::sync::CancellationToken;

use super::recording::Recording;
use super::step_queue::{Halt, StepQueue};
use crate::executor::connect::uplink::Uplink;
use crate::executor::core::replay::Replay;
use crate::executor::core::turn_record::NewStep;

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
    /// The turn is resumable, and goes on from its record, here or elsewhere.
    HandedOver,
    /// The turn is resumable, and the harness has refused a step of its record for good.
    NotRecorded,
}

/// What keeps a turn's effects from running twice, if its agent has declared `turn_resume`.
pub(crate) enum Safeguard {
    Record(StepQueue),
    /// The harness keeps no working log and there is no outbox file, so the turn may have run before.
    None,
}

/// What a turn that is not new has of its past.
pub(crate) struct Resumed {
    /// Whether the run for the opening input is yet to finish.
    pub(crate) is_first_run: bool,
    /// Where the interrupted run's input is in the turn's recording, if a run was under way.
    pub(crate) run_start: Option<usize>,
    /// Until that run has finished.
    pub(crate) replay: Mutex<Option<Replay>>,
}

pub(crate) struct LiveTurn {
    session_id: Arc<str>,
    turn_id: Arc<str>,
    uplink: Arc<Uplink>,
    /// The signal of the lease that it began under.
    lease: CancellationToken,
    stop_cause: OnceLock<StopCause>,
    /// Why it can emit no more.
    end: OnceLock<Error>,
    on_stop: CancellationToken,
    on_finish: CancellationToken,
    on_change: Notify,
    /// The lowest serial whose ack is awaited.
    awaited_serial: AtomicI64,
    recording: Recording,
    /// The tokens that its next event is to tell of.
    untold_usage: Mutex<Usage>,
    safeguard: OnceLock<Box<Safeguard>>,
    resumed: OnceLock<Box<Resumed>>,
}

impl LiveTurn {
    pub(crate) fn new(session_id: &str, turn_id: &str, uplink: Arc<Uplink>) -> Arc<Self> {
        Arc::new(Self {
            session_id: session_id.into(),
            turn_id: turn_id.into(),
            lease: uplink.lease().signal(),
            uplink,
            stop_cause: OnceLock::new(),
            end: OnceLock::new(),
            on_stop: CancellationToken::new(),
            on_finish: CancellationToken::new(),
            on_change: Notify::new(),
            awaited_serial: AtomicI64::new(i64::MAX),
            recording: Recording::default(),
            untold_usage: Mutex::default(),
            safeguard: OnceLock::new(),
            resumed: OnceLock::new(),
        })
    }

    pub(crate) fn session_id(&self) -> &Arc<str> {
        &self.session_id
    }

    pub(crate) fn turn_id(&self) -> &Arc<str> {
        &self.turn_id
    }

    pub(crate) fn uplink(&self) -> &Arc<Uplink> {
        &self.uplink
    }

    pub(crate) fn recording(&self) -> &Recording {
        &self.recording
    }

    /// Held while a report or an event is recorded, so that the record has them in the order that counts.
    pub(crate) fn untold_usage(&self) -> MutexGuard<'_, Usage> {
        lock(&self.untold_usage)
    }

    pub(super) fn set_safeguard(&self, safeguard: Safeguard) {
        let _ = self.safeguard.set(safeguard.into());
    }

    pub(crate) fn safeguard(&self) -> Option<&Safeguard> {
        self.safeguard.get().map(Box::as_ref)
    }

    /// If the turn is recorded.
    pub(crate) fn steps(&self) -> Option<&StepQueue> {
        match self.safeguard()? {
            Safeguard::Record(steps) => Some(steps),
            Safeguard::None => None,
        }
    }

    /// Adds a step to its record, if it has one.
    pub(crate) fn record(&self, step: impl FnOnce() -> NewStep) {
        if let Some(steps) = self.steps() {
            steps.add(step());
        }
    }

    /// Waits until the harness has stored its record as it stands, if it has one.
    pub(crate) async fn flush_record(&self) -> Result<()> {
        let Some(steps) = self.steps() else { return Ok(()) };
        steps.flush().await.map_err(|halt| match halt {
            Halt::HandedOver => turn_over(),
            Halt::Failed(error) => error,
        })
    }

    pub(crate) fn is_handed_over(&self) -> bool {
        matches!(self.steps().and_then(StepQueue::halted), Some(Halt::HandedOver))
    }

    pub(super) fn set_resumed(&self, resumed: Resumed) {
        let _ = self.resumed.set(resumed.into());
    }

    pub(crate) fn resumed(&self) -> Option<&Resumed> {
        self.resumed.get().map(Box::as_ref)
    }

    /// Gives `None` unless the run that was interrupted is under way again.
    pub(crate) fn replay<T>(&self, access: impl FnOnce(&mut Replay) -> T) -> Option<T> {
        lock(&self.resumed()?.replay).as_mut().map(access)
    }

    pub(crate) fn end_replay(&self) {
        if let Some(resumed) = self.resumed() {
            *lock(&resumed.replay) = None;
        }
    }

    /// The first cause stands.
    pub(super) fn signal_stop(&self, cause: StopCause) {
        self.stop_cause.get_or_init(|| cause);
        self.on_stop.cancel();
        self.signal_change();
    }

    /// All that it tries from now on fails with the first such error.
    pub(super) fn signal_end(&self, error: Error) {
        self.end.get_or_init(|| error);
    }

    pub(super) fn signal_change(&self) {
        self.on_change.notify_waiters();
    }

    pub(crate) fn check_live(&self) -> Result<()> {
        self.end.get().cloned().map_or(Ok(()), Err)
    }

    /// Whether the harness has rejected one of its events, so that its ending is queued already.
    pub(crate) fn is_rejected(&self) -> bool {
        self.end.get().is_some_and(|error| error.kind() == ErrorKind::Discarded)
    }

    pub(crate) fn has_lease(&self) -> bool {
        self.uplink.lease().holds(&self.lease)
    }

    /// Asked just before the agent gets an answer or an input, since the process may have been
    /// stopped after that arrived.
    pub(crate) fn check_lease(&self) -> Result<()> {
        if self.has_lease() { Ok(()) } else { Err(turn_over()) }
    }

    /// The error for a wait that its stop has ended.
    pub(crate) fn over(&self) -> Error {
        self.end.get().cloned().unwrap_or_else(turn_over)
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

    /// Completes at a stop, at an input, and once the whole outbox has left.
    pub(crate) fn changed(&self) -> Notified<'_> {
        self.on_change.notified()
    }

    /// As [`Self::changed`], and also once the event `serial` has left.
    pub(crate) fn changed_or_acked(&self, serial: i64) -> Notified<'_> {
        self.awaited_serial.fetch_min(serial, Ordering::Relaxed);
        self.changed()
    }

    pub(super) fn note_first_unacked(&self, serial: i64) {
        if serial > self.awaited_serial.load(Ordering::Relaxed) || serial == i64::MAX {
            self.awaited_serial.store(i64::MAX, Ordering::Relaxed);
            self.signal_change();
        }
    }
}

pub(crate) fn turn_over() -> Error {
    Error::new(ErrorKind::TurnOver, "the turn is over")
}
