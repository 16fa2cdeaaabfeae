//! One assigned session, from `session.assign` to `session.ended`.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bma_executor_rpc::events::LEASE_EXPIRED;
use bma_executor_rpc::time::bounded;
use bma_executor_rpc::tool_calls::{SOURCE, SOURCE_HARNESS};
use futures_util::future::BoxFuture;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use super::handler::{ToolError, ToolSessionHooks};
use crate::executor::handle::ClientHandle;
use crate::protocol::methods::{SessionEnded, SessionReady};
use crate::protocol::types::{SessionAssignParams, SessionEndedParams, SessionReadyParams};

const RELEASE_TIMEOUT: Duration = Duration::from_secs(30);
/// The harness does not know the session, or no longer.
pub(super) const REFUSED: &str = "refused";

/// [`ToolSessionHooks`], with its futures boxed.
pub(super) trait Hooks: Send + Sync {
    fn prepare(
        self: Arc<Self>,
        assignment: Arc<SessionAssignParams>,
    ) -> BoxFuture<'static, Result<(), ToolError>>;
    fn release(self: Arc<Self>, session_id: String, reason: String) -> BoxFuture<'static, ()>;
}

impl<H: ToolSessionHooks> Hooks for H {
    fn prepare(
        self: Arc<Self>,
        assignment: Arc<SessionAssignParams>,
    ) -> BoxFuture<'static, Result<(), ToolError>> {
        Box::pin(async move { ToolSessionHooks::prepare(&*self, &assignment).await })
    }

    fn release(self: Arc<Self>, session_id: String, reason: String) -> BoxFuture<'static, ()> {
        Box::pin(async move { ToolSessionHooks::release(&*self, &session_id, &reason).await })
    }
}

/// A time that a peer has allowed, if it has set one.
pub(super) fn allowed(millis: Option<f64>) -> Option<Duration> {
    millis
        .filter(|millis| *millis > 0.0)
        .map(|millis| bounded(Duration::from_millis(millis as u64)))
}

pub(super) struct Assigned {
    assignment: watch::Sender<Arc<SessionAssignParams>>,
    /// The reason, and how long the harness gives its calls to stop.
    ending: OnceLock<(String, Option<Duration>)>,
    has_lost_its_lease: AtomicBool,
    on_prepared: CancellationToken,
    on_stop: CancellationToken,
    on_released: CancellationToken,
    /// The calls until their handlers are gone, and until their results are answered.
    handlers: TaskTracker,
    results: TaskTracker,
}

impl Assigned {
    pub(super) fn new(assignment: SessionAssignParams) -> Self {
        let assignment = watch::Sender::new(assignment.into());
        Self {
            assignment,
            ending: Default::default(),
            has_lost_its_lease: Default::default(),
            on_prepared: Default::default(),
            on_stop: Default::default(),
            on_released: Default::default(),
            handlers: Default::default(),
            results: Default::default(),
        }
    }

    pub(super) fn assignment(&self) -> Arc<SessionAssignParams> {
        self.assignment.borrow().clone()
    }

    /// The harness may be a new one, so it is told again that the session is ready.
    pub(super) fn assign_again(&self, assignment: SessionAssignParams) {
        self.assignment.send_replace(assignment.into());
    }

    pub(super) fn ends_after_one_result(&self) -> bool {
        let assignment = self.assignment.borrow();
        assignment
            .metadata
            .as_ref()
            .and_then(|all| all.get(SOURCE))
            .is_none_or(|it| it != SOURCE_HARNESS)
    }

    /// The first reason counts.
    pub(super) fn stop(&self, reason: &str, grace: Option<Duration>) {
        self.ending.get_or_init(|| (reason.to_owned(), grace));
        self.on_stop.cancel();
    }

    pub(super) fn is_stopping(&self) -> bool {
        self.ending.get().is_some()
    }

    /// `usual`, unless the harness has given less.
    pub(super) fn grace(&self, usual: Duration) -> Duration {
        self.ending.get().and_then(|(_, grace)| *grace).map_or(usual, |grace| grace.min(usual))
    }

    /// A call's stop signal, and what it must hold while its handler runs and until it is done.
    pub(super) fn enter_call(&self) -> (CancellationToken, [impl Send + use<>; 2]) {
        (self.on_stop.child_token(), [self.handlers.token(), self.results.token()])
    }

    pub(super) fn has_calls(&self) -> bool {
        !self.results.is_empty()
    }

    pub(super) fn has_lost_its_lease(&self) -> bool {
        self.has_lost_its_lease.load(Ordering::Relaxed)
    }

    pub(super) async fn prepared(&self) {
        self.on_prepared.cancelled().await;
    }

    pub(super) async fn released(&self) {
        self.on_released.cancelled().await;
    }

    pub(super) async fn live(&self, client: &ClientHandle, hooks: Option<Arc<dyn Hooks>>) {
        let first = self.assignment();
        let mut lease_ended = std::pin::pin!(client.lease_ended());
        let id = &first.session_id;
        let deadline = allowed(first.deadline_ms.map(|it| it as f64));
        let reason = tokio::select! {
            biased;
            () = &mut lease_ended => {
                self.has_lost_its_lease.store(true, Ordering::Relaxed);
                client.set_session_active(id, false);
                LEASE_EXPIRED.to_owned()
            }
            () = self.on_stop.cancelled() => String::new(),
            () = sleep(deadline.unwrap_or_default()), if deadline.is_some() => "deadline".to_owned(),
            reason = self.offer(client, hooks.clone()) => reason,
        };
        self.stop(&reason, None);
        let reason = self.ending.get().map_or(reason, |(first, _)| first.clone());
        self.handlers.close();
        self.handlers.wait().await;
        if let Some(hooks) = hooks {
            let releasing =
                AbortOnDropHandle::new(tokio::spawn(hooks.release(id.clone(), reason.clone())));
            let _ = timeout(RELEASE_TIMEOUT, releasing).await;
        }
        self.on_released.cancel();
        self.results.close();
        let report = async {
            self.results.wait().await;
            client.deliver::<SessionEnded>(&SessionEndedParams::new(reason, id)).await
        };
        if !self.has_lost_its_lease() {
            tokio::select! {
                biased;
                () = lease_ended => {}
                _ = report => {}
            }
        }
    }

    /// Prepares the session and says that it is ready. Ends only if that fails, with the reason.
    async fn offer(&self, client: &ClientHandle, hooks: Option<Arc<dyn Hooks>>) -> String {
        let mut assignments = self.assignment.subscribe();
        if let Some(hooks) = hooks {
            let preparing = AbortOnDropHandle::new(tokio::spawn(hooks.prepare(self.assignment())));
            if let Err(error) =
                preparing.await.unwrap_or_else(|_| Err(ToolError::failed("it panicked")))
            {
                return format!("prepare_failed: {:.1000}", error.to_string());
            }
        }
        self.on_prepared.cancel();
        loop {
            let latest = assignments.borrow_and_update().clone();
            let ready =
                SessionReadyParams::new(&latest.lease.token, &latest.session_id, &latest.work_id);
            let is_taken =
                client.deliver::<SessionReady>(&ready).await.is_ok_and(|ack| ack.accepted);
            if !is_taken && assignments.has_changed().is_ok_and(|has| !has) {
                return REFUSED.to_owned();
            }
            let _ = assignments.changed().await;
        }
    }
}
