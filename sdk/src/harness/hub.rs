//! What a harness's tasks share.

use std::collections::HashMap;
use std::future::poll_fn;
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Mutex, OnceLock};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::{Notify, Semaphore};
use tokio::task::unconstrained;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::Executor;
use super::connection::Connection;
use super::platform::{DynPlatform, Gate, StoreCall};
use super::slot::Slot;
use crate::protocol::types::JsonRpcErrorCode as Code;
use crate::rpc::Routes;
use crate::support::{MAX_ID_BYTES, OwnedTask, is_valid_id, lock, spawn_if_running};
use crate::{Error, ErrorKind, Result};

#[derive(Clone, Copy, Debug)]
pub(super) struct Settings {
    pub(super) heartbeat: Duration,
    pub(super) lease: Duration,
    pub(super) request_timeout: Duration,
    pub(super) max_frame_bytes: usize,
    pub(super) max_request_bytes: usize,
}

pub(super) struct Hub {
    pub(super) platform: Arc<dyn DynPlatform>,
    pub(super) gate: Gate,
    pub(super) routes: Routes<Executor>,
    pub(super) settings: Settings,
    /// The executors whose sockets this process holds.
    pub(super) connections: Mutex<HashMap<Arc<str>, Arc<Connection>>>,
    pub(super) registered: Notify,
    /// The sessions that are in use in this process.
    pub(super) slots: Mutex<HashMap<Arc<str>, Arc<Slot>>>,
    /// The places for streams that have not got through the upgrade.
    pub(super) lobby: Arc<Semaphore>,
    pub(super) on_stop: CancellationToken,
    pub(super) upkeep: OnceLock<OwnedTask<()>>,
}

impl Hub {
    pub(super) fn connection(&self, executor_id: &str) -> Option<Arc<Connection>> {
        lock(&self.connections).get(executor_id).cloned()
    }

    /// Starts the work that needs a runtime, if there is one and it has not begun.
    pub(super) fn start_upkeep(self: &Arc<Self>) {
        if tokio::runtime::Handle::try_current().is_err() {
            return;
        }
        self.upkeep.get_or_init(|| {
            let (hub, platform) = (Arc::downgrade(self), self.platform.clone());
            let stopped = self.stopped();
            OwnedTask::spawn(async move {
                let changed = |id: Option<&str>| {
                    hub.upgrade().inspect(|hub| hub.wake_subscribers(id));
                };
                let sweeping = super::lease::sweep(hub.clone());
                tokio::select! {
                    biased;
                    () = stopped => {}
                    _ = async { tokio::join!(sweeping, platform.watch(&changed)) } => {}
                }
            })
        });
    }

    pub(super) fn stopped(&self) -> impl Future<Output = ()> + use<> {
        self.on_stop.clone().cancelled_owned()
    }

    /// Runs `work` until the harness stops.
    pub(super) fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        let stopped = self.stopped();
        spawn_if_running(async {
            tokio::select! {
                biased;
                () = stopped => {}
                () = work => {}
            }
        });
    }

    /// Bounds a call to the store. One that is ready at once costs no timer.
    pub(super) async fn ask_store<T>(&self, mut call: StoreCall<'_, T>) -> Result<T> {
        if let Poll::Ready(answer) = poll_fn(|cx| Poll::Ready(call.poll_unpin(cx))).await {
            return Ok(answer?);
        }
        match Box::pin(tokio::time::timeout(self.settings.request_timeout, call)).await {
            Ok(answer) => Ok(answer?),
            Err(_) => Err(Error::new(ErrorKind::Storage, "the store did not answer in time")),
        }
    }
}

/// Runs `work` up to its first wait right here, and spawns only what is left. So work joins its
/// session's queue in wire order, and an event that never waits costs no task.
pub(super) fn run_in_order(work: impl Future<Output = ()> + Send + 'static) {
    let mut work = Box::pin(AssertUnwindSafe(work).catch_unwind());
    let started = unconstrained(&mut work).poll_unpin(&mut Context::from_waker(Waker::noop()));
    if started.is_pending() {
        spawn_if_running(work.map(drop).in_current_span());
    }
}

pub(super) fn require_ids<'a, S: AsRef<str> + ?Sized + 'a>(
    ids: impl IntoIterator<Item = &'a S>,
) -> Result<()> {
    let unfit =
        || Error::refused(Code::INVALID_PARAMS, format!("each id has 1 to {MAX_ID_BYTES} bytes"));
    ids.into_iter().all(|id| is_valid_id(id.as_ref())).then_some(()).ok_or_else(unfit)
}

pub(super) fn stopped() -> Error {
    Error::new(ErrorKind::Stopped, "the harness has shut down")
}
