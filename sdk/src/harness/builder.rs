//! A harness, and its settings.

use std::fmt;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use tokio::sync::{Notify, Semaphore};

use super::hub::{Hub, Settings, stopped};
use super::platform::{DynPlatform, Gate};
use super::requests::BUILT_IN;
use super::{AgentPlatform, Authenticator, Executor, Identity, Session};
use crate::protocol::methods::HarnessServes;
use crate::rpc::Routes;
use crate::support::{bounded, is_valid_id, lock, trimmed};
use crate::{Error, ErrorKind, MethodHandler, Result};

/// Hosts executors, and keeps one ordered log per session. Clones share it. Dropping it does not
/// stop what it serves; [`shutdown`](Self::shutdown) does.
#[derive(Clone)]
pub struct Harness(pub(super) Arc<Hub>);

/// The settings of a [`Harness`].
#[must_use]
pub struct HarnessBuilder {
    platform: Arc<dyn DynPlatform>,
    gate: Gate,
    routes: Routes<Executor>,
    settings: Settings,
    /// The first bad setting, which `build` reports.
    mistake: Option<String>,
}

impl Harness {
    /// A harness with the default settings. With no token, it serves [pairs](Self::pair) only.
    pub fn new(platform: impl AgentPlatform) -> Self {
        Self::builder(platform).finish()
    }

    /// Begins a harness with settings of its own.
    pub fn builder(platform: impl AgentPlatform) -> HarnessBuilder {
        HarnessBuilder {
            platform: Arc::new(platform),
            gate: Gate::default(),
            routes: Routes::default(),
            settings: Settings {
                heartbeat: Duration::from_secs(15),
                lease: Duration::from_secs(60),
                request_timeout: Duration::from_secs(30),
                max_frame_bytes: 17 << 20,
                max_request_bytes: 16 << 20,
            },
            mistake: None,
        }
    }

    /// The executor of this id, connected or not.
    #[must_use]
    pub fn executor(&self, executor_id: &str) -> Executor {
        Executor::new(&self.0, executor_id)
    }

    /// The executors that are connected to this process, sorted by id.
    #[must_use]
    pub fn executors(&self) -> Vec<Executor> {
        let mut all: Vec<_> =
            lock(&self.0.connections).keys().map(|id| self.executor(id)).collect();
        all.sort_unstable_by(|a, b| a.id().cmp(b.id()));
        all
    }

    /// Waits until the executor is connected to this process. Cancel safe.
    ///
    /// # Errors
    /// [`ErrorKind::Stopped`] when the harness shuts down.
    pub async fn wait_for(&self, executor_id: &str) -> Result<Executor> {
        let executor = self.executor(executor_id);
        loop {
            let registered = self.0.registered.notified();
            if executor.is_connected() {
                return Ok(executor);
            }
            tokio::select! {
                biased;
                () = registered => {}
                () = self.0.stopped() => return Err(stopped()),
            }
        }
    }

    /// A session whose turns start on the executor that it last ran on. For a new one, or to move
    /// one, use [`Executor::session`].
    #[must_use]
    pub fn session(&self, session_id: &str) -> Session {
        Session::new(&self.0, session_id, None)
    }

    /// Stops listening, ends the subscriptions and closes every connection. Executors keep their
    /// turns running and reconnect. A dropped call has done all that, but not waited for it.
    pub async fn shutdown(&self) {
        self.0.on_stop.cancel();
        let mut connections: Vec<_> = lock(&self.0.connections).values().cloned().collect();
        connections.sort_unstable_by_key(|connection| connection.executor_id.clone());
        for connection in connections {
            connection.peer.closed().await;
        }
    }
}

impl HarnessBuilder {
    /// Lets whoever has `token` connect as `executor_id`. Tokens are compared in constant time.
    pub fn token(mut self, token: impl Into<String>, executor_id: &str) -> Self {
        let (token, executor_id) = (trimmed(&token.into()).to_owned(), trimmed(executor_id));
        let is_fit = !token.is_empty() && is_valid_id(executor_id);
        self.gate.tokens.push((token, Identity::new(executor_id)));
        self.require(is_fit, "a token and its executor id must not be empty")
    }

    /// Judges the tokens that are not [fixed](Self::token).
    pub fn authenticator(mut self, authenticator: impl Authenticator) -> Self {
        self.gate.authenticator = Some(Box::new(authenticator));
        self
    }

    /// Sets how often executors send a heartbeat (15 s).
    pub fn heartbeat(mut self, interval: Duration) -> Self {
        self.settings.heartbeat = bounded(interval);
        self.require(interval.as_millis() > 0, "heartbeat must be at least 1 ms")
    }

    /// Sets how long an executor may be silent or gone before its open turns fail (60 s). Processes
    /// that share a store need the same lease.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.settings.lease = bounded(lease);
        self
    }

    /// Sets how long a call to an executor, the store or a hook may take (30 s).
    pub fn request_timeout(mut self, timeout: Duration) -> Self {
        self.settings.request_timeout = bounded(timeout);
        self.require(!timeout.is_zero(), "request_timeout must be above 0")
    }

    /// Sets the size of frame above which an executor is disconnected with close 1009 (17 MiB).
    pub fn max_frame_bytes(mut self, bytes: usize) -> Self {
        self.settings.max_frame_bytes = bytes;
        self.require(bytes >= 4096, "max_frame_bytes must be at least 4096")
    }

    /// Sets the size of frame above which a call to an executor fails with
    /// [`ErrorKind::TooLarge`] unsent (16 MiB). One that is sent and is too large for the executor
    /// fails likewise, but costs the connection. The Python SDK reads 1 MiB, and the Go SDK 4 MiB.
    pub fn max_request_bytes(mut self, bytes: usize) -> Self {
        self.settings.max_request_bytes = bytes;
        self.require(bytes >= 4096, "max_request_bytes must be at least 4096")
    }

    /// Serves another method, each call in a task of its own. The handler must check for itself
    /// that the executor may touch the session. An error made from a `JsonRpcError` keeps its
    /// code, and any other becomes an internal error.
    ///
    /// A handler for `session.event` gets only the events that are not an agent's.
    pub fn on<M: HarnessServes>(mut self, handler: impl MethodHandler<Executor, M>) -> Self {
        self.routes.add::<M>(handler);
        self.require(!BUILT_IN.contains(&M::NAME), &format!("the sdk serves {} itself", M::NAME))
    }

    fn require(mut self, holds: bool, rule: &str) -> Self {
        self.mistake = self.mistake.or((!holds).then(|| rule.to_owned()));
        self
    }

    /// Makes the harness. It serves nothing until it is given a listener, a stream or a route.
    ///
    /// # Errors
    /// [`ErrorKind::Invalid`], naming the bad setting.
    pub fn build(self) -> Result<Harness> {
        let Settings { heartbeat, lease, .. } = self.settings;
        let checked = self.require(heartbeat < lease, "lease must be longer than heartbeat");
        match &checked.mistake {
            Some(mistake) => Err(Error::new(ErrorKind::Invalid, mistake)),
            None => Ok(checked.finish()),
        }
    }

    fn finish(self) -> Harness {
        let hub = Arc::new(Hub {
            platform: self.platform,
            gate: self.gate,
            routes: self.routes,
            settings: self.settings,
            connections: Mutex::default(),
            registered: Notify::new(),
            slots: Mutex::default(),
            lobby: Arc::new(Semaphore::new(super::serve::LOBBY_PLACES)),
            on_stop: Default::default(),
            upkeep: OnceLock::new(),
        });
        hub.start_upkeep();
        Harness(hub)
    }
}

impl fmt::Debug for Harness {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Harness").field(&self.0.settings).finish()
    }
}

impl fmt::Debug for HarnessBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("HarnessBuilder").field(&self.settings).finish()
    }
}
