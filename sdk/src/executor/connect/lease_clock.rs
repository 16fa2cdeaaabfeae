//! The client's lease against the clocks, and the signal that it has ended.

use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use bma_executor_rpc::Peer;
use bma_executor_rpc::sync::lock;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;

use crate::executor::core::lease::{Lease, Moment};

/// What holds until a harness has named its own.
pub(crate) const DEFAULT_LEASE: Duration = Duration::from_secs(60);
/// No timer runs while the host sleeps, so the clocks are also read this often in a lease.
const LOOKS_PER_LEASE: u32 = 10;

/// The sending of a request whose answer will renew the lease.
pub(crate) struct Renewal {
    sent_at: Moment,
    peer: Arc<Peer>,
    crossing_time: Duration,
}

pub(crate) struct LeaseClock {
    state: Mutex<State>,
    on_renewal: Notify,
}

struct State {
    lease: Lease,
    renewal: Option<Renewal>,
    /// Cancelled, and replaced, each time that the lease ends.
    on_end: CancellationToken,
    is_stopped: bool,
}

fn now() -> Moment {
    Moment::new(Instant::now().into_std(), SystemTime::now())
}

impl Renewal {
    pub(crate) fn sent_now(peer: &Arc<Peer>) -> Self {
        Self { sent_at: now(), peer: peer.clone(), crossing_time: peer.crossing_time() }
    }
}

impl State {
    fn left(&self) -> Duration {
        let excused = match &self.renewal {
            Some(renewal) => renewal.peer.crossing_time().saturating_sub(renewal.crossing_time),
            None => Duration::ZERO,
        };
        self.lease.left(now(), excused)
    }
}

impl LeaseClock {
    pub(crate) fn new() -> Self {
        let state = State {
            lease: Lease::new(now(), DEFAULT_LEASE),
            renewal: None,
            on_end: CancellationToken::new(),
            is_stopped: false,
        };
        Self { state: Mutex::new(state), on_renewal: Notify::new() }
    }

    pub(crate) fn length(&self) -> Duration {
        lock(&self.state).lease.length()
    }

    /// A lease that is over must have been [ended](Self::end_if_over) first.
    pub(crate) fn renew(&self, renewal: Renewal, length: Duration) {
        let mut state = lock(&self.state);
        state.lease = Lease::new(renewal.sent_at, length);
        state.renewal = Some(renewal);
        self.on_renewal.notify_waiters();
    }

    /// The present lease's signal. [`Self::holds`] knows of its end before it is given.
    pub(crate) fn signal(&self) -> CancellationToken {
        lock(&self.state).on_end.clone()
    }

    /// Whether the lease that gave out `signal` still holds.
    pub(crate) fn holds(&self, signal: &CancellationToken) -> bool {
        let state = lock(&self.state);
        !signal.is_cancelled() && !state.left().is_zero()
    }

    pub(crate) fn is_over(&self) -> bool {
        lock(&self.state).left().is_zero()
    }

    /// Says whether it was over. The count then starts again, so that no later wait is endless.
    pub(crate) fn end_if_over(&self, close_connection: impl FnOnce(&Peer)) -> bool {
        let mut state = lock(&self.state);
        if state.is_stopped || !state.left().is_zero() {
            return false;
        }
        if let Some(renewal) = state.renewal.take() {
            close_connection(&renewal.peer);
        }
        state.lease = Lease::new(now(), state.lease.length());
        std::mem::take(&mut state.on_end).cancel();
        true
    }

    /// Waits until the lease may be over.
    pub(crate) async fn next_look(&self) {
        let renewed = self.on_renewal.notified();
        let pause = {
            let state = lock(&self.state);
            state.left().min(state.lease.length() / LOOKS_PER_LEASE)
        };
        let _ = timeout(pause, renewed).await;
    }

    pub(crate) fn stop(&self) {
        let mut state = lock(&self.state);
        state.is_stopped = true;
        state.on_end.cancel();
    }
}
