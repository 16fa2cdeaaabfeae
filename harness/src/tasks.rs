//! A harness's background work, which ends when the harness stops or is dropped.

use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Mutex};
use std::task::{Context, Waker};

use bma_executor_rpc::sync::{lock, spawn_if_running};
use bma_executor_rpc::{Error, ErrorKind, Result};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::Notify;
use tokio::task::unconstrained;
use tokio_util::sync::{CancellationToken, DropGuard};
use tracing::Instrument;

#[derive(Default)]
pub(crate) struct Tasks {
    on_stop: CancellationToken,
    on_interrupted_turn: Arc<Notify>,
    queues: Arc<ChangedQueues>,
    /// A harness can be made outside a runtime.
    unstarted: Mutex<Vec<BoxFuture<'static, ()>>>,
}

impl Tasks {
    pub(crate) fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        let work = self.on_stop.clone().run_until_cancelled_owned(work).map(drop);
        lock(&self.unstarted).push(Box::pin(work));
        self.start_waiting();
    }

    pub(crate) fn start_waiting(&self) {
        if tokio::runtime::Handle::try_current().is_ok() {
            let waiting = std::mem::take(&mut *lock(&self.unstarted));
            for work in waiting {
                spawn_if_running(work);
            }
        }
    }

    /// Rung when a commit of this process has left a turn waiting for an executor.
    pub(crate) fn on_interrupted_turn(&self) -> &Arc<Notify> {
        &self.on_interrupted_turn
    }

    pub(crate) fn queues(&self) -> &Arc<ChangedQueues> {
        &self.queues
    }

    pub(crate) fn stop_on_drop(&self) -> DropGuard {
        self.on_stop.clone().drop_guard()
    }

    pub(crate) fn stopped(&self) -> impl Future<Output = ()> + use<> {
        self.on_stop.clone().cancelled_owned()
    }

    pub(crate) fn check_running(&self) -> Result<()> {
        if self.on_stop.is_cancelled() { Err(stopped()) } else { Ok(()) }
    }
}

/// The sessions in which a step of this process has changed which message is to start next.
#[derive(Default)]
pub(crate) struct ChangedQueues {
    session_ids: Mutex<Vec<String>>,
    bell: Notify,
}

impl ChangedQueues {
    pub(crate) fn tell_of(&self, session_id: &str) {
        lock(&self.session_ids).push(session_id.to_owned());
        self.bell.notify_one();
    }

    /// Waits for some. Cancel safe.
    pub(crate) async fn take(&self) -> Vec<String> {
        self.bell.notified().await;
        std::mem::take(&mut *lock(&self.session_ids))
    }
}

impl Drop for Tasks {
    fn drop(&mut self) {
        self.on_stop.cancel();
    }
}

/// Runs `work` up to its first wait right here, and spawns only what is left. So work joins its
/// session's queue in wire order, and an event that never waits costs no task.
pub(crate) fn run_in_order(work: impl Future<Output = ()> + Send + 'static) {
    let mut work = Box::pin(AssertUnwindSafe(work).catch_unwind());
    let started = unconstrained(&mut work).poll_unpin(&mut Context::from_waker(Waker::noop()));
    if started.is_pending() {
        spawn_if_running(work.map(drop).in_current_span());
    }
}

pub(crate) fn stopped() -> Error {
    Error::new(ErrorKind::Stopped, "the harness has shut down")
}
