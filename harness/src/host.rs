//! A harness, and its settings.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bma_executor_protocol::methods::HarnessServes;
use bma_executor_protocol::stubs::{HarnessHandler, dispatch_to_harness, served_by_harness};
use bma_executor_rpc::ids::{is_valid_id, trimmed};
use bma_executor_rpc::time::bounded;
use bma_executor_rpc::{
    BoxStream, Error, ErrorExt, ErrorKind, Link, MethodHandler, Result, Routes, debug_as,
};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, ToSocketAddrs};

use super::cluster::members::{Members, Settings};
use super::cluster::placement::Placement;
use super::cluster::relay;
use super::cluster::remote::Remote;
use super::executor::Executor;
use super::log::logs::Logs;
use super::log::storage::{DynStore, Storage, StoreOf};
use super::platform::{AgentPlatform, Hooks};
use super::pool::Pool;
use super::resumer::keep_resuming;
use super::serve::dispatch::RESERVED;
use super::serve::gate::{Authenticator, Gate, Identity};
use super::serve::server::Server;
use super::session::catalog::{self, SessionPage};
use super::session::destination::Destination;
use super::session::handle::Session;
use super::stats::{self, Stats};
use crate::ledger::changes::Change;
use crate::log::feed::{self, Feed};
use crate::platform::QueueSupplier;
use crate::session::filter::SessionFilter;
use crate::session::starter::keep_starting;
use crate::session::upload::Upload;

/// Hosts executors, and keeps one ordered log per session. Clones share it. Dropping it does not
/// stop what it serves; [`shutdown`](Self::shutdown) does.
#[derive(Clone)]
#[must_use]
pub struct Harness {
    server: Arc<Server>,
    placement: Placement,
}

/// The settings of a [`Harness`].
#[must_use]
pub struct HarnessBuilder {
    store: Arc<dyn DynStore>,
    hooks: Arc<dyn Hooks>,
    gate: Gate,
    routes: Routes<Executor>,
    settings: Settings,
    /// The first bad setting, which `build` reports.
    mistake: Option<&'static str>,
}

impl Harness {
    /// A harness with the default settings. With no token, it serves [pairs](Self::pair) only.
    pub fn new(platform: impl AgentPlatform) -> Self {
        Self::builder(platform).finish()
    }

    /// Begins a harness with settings of its own.
    pub fn builder(platform: impl AgentPlatform) -> HarnessBuilder {
        let platform = Arc::new(platform);
        HarnessBuilder {
            store: Arc::new(StoreOf { owner: platform.clone(), store_of: AgentPlatform::store }),
            hooks: platform,
            gate: Gate::default(),
            routes: Routes::default(),
            settings: Settings {
                heartbeat: Duration::from_secs(15),
                lease: Duration::from_secs(60),
                request_timeout: Duration::from_secs(30),
                max_frame_bytes: 17 << 20,
                max_request_bytes: 16 << 20,
                feed_retention: Duration::from_secs(7 * 24 * 3600),
            },
            mistake: None,
        }
    }

    /// The executor of this id, connected or not.
    #[must_use]
    pub fn executor(&self, executor_id: &str) -> Executor {
        Executor::new(Remote::new(self.server.members(), executor_id))
    }

    /// The executors that are connected to any process that shares the store, sorted by id.
    #[must_use]
    pub fn executors(&self) -> Vec<Executor> {
        self.server.members().ids().iter().map(|id| self.executor(id)).collect()
    }

    /// Waits until the executor is connected, to any process. Cancel safe.
    ///
    /// # Errors
    /// [`ErrorKind::Stopped`] when the harness shuts down.
    pub async fn wait_for(&self, executor_id: &str) -> Result<Executor> {
        self.server.members().wait_for(executor_id).await.map(|()| self.executor(executor_id))
    }

    /// A session whose turns start on the executor that it last ran on. For a new one, or to move
    /// one, use [`Executor::session`] or [`Pool::session`].
    pub fn session(&self, session_id: &str) -> Session {
        Session::new(self.server.members(), session_id, Destination::Owner)
    }

    /// All the connected agents, for sessions that place themselves.
    pub fn pool(&self) -> Pool {
        Pool::new(self.server.members(), self.placement.clone())
    }

    /// Up to `limit` sessions, the most recently active first. `after` is the `next` of the page
    /// before. A session that becomes active meanwhile moves to the first page. Cancel safe.
    ///
    /// # Errors
    /// [`ErrorKind::Storage`]. [`ErrorKind::Invalid`] if the store cannot list, `after` is not from
    /// a page, or `limit` is not from 1 to 1,000.
    pub async fn sessions(&self, after: Option<&str>, limit: usize) -> Result<SessionPage> {
        self.find_sessions(&SessionFilter::new(), after, limit).await
    }

    /// As [`Self::sessions`], for those that pass a filter. Its cost follows the sessions with the filter's
    /// rarest label or state, and not all that there are. Cancel safe.
    ///
    /// # Errors
    /// As [`Self::sessions`]. `after` must be of a page with the same order.
    pub async fn find_sessions(
        &self,
        filter: &SessionFilter,
        after: Option<&str>,
        limit: usize,
    ) -> Result<SessionPage> {
        catalog::find(self.server.members(), filter, after, limit).await
    }

    /// Deletes every session that passes a filter, 8 at a time, and says how many. It first drops each one's
    /// queue and ends its open turn. An executor that is away is told when it returns.
    ///
    /// # Errors
    /// [`ErrorKind::Invalid`] for a filter with no label, or a store that cannot delete.
    /// [`ErrorKind::Refused`] with a conflict (-32013) if turns keep starting in a session.
    /// [`ErrorKind::Storage`].
    ///
    /// # Cancel safety
    /// Repeat it after a drop, an error or a crash. A session has its labels until it is gone.
    pub async fn delete_sessions(&self, filter: &SessionFilter) -> Result<u64> {
        catalog::delete_all(self.server.members(), filter).await
    }

    /// A place for a file that belongs to no session yet. The same `key`, such as a request's idempotency key, gives the
    /// same place.
    pub fn new_upload(&self, key: Option<&str>) -> Upload {
        Upload::new(self.server.members().logs().storage(), key)
    }

    /// The upload with this [id](Upload::id), whether or not it is stored.
    pub fn upload(&self, id: &str) -> Upload {
        Upload::named(self.server.members().logs().storage(), id)
    }

    /// The changes of all sessions after a cursor, as they happen. The cursor is that of the last
    /// [`Change`] that was dealt with, or from [`Self::feed_cursor`]. 0 is the store's beginning.
    pub fn feed(&self, after: u64) -> Feed {
        Feed::new(self.server.members().logs(), after)
    }

    /// Up to `limit` of the changes that [`Self::feed`] would give, with no waiting. Cancel safe.
    ///
    /// # Errors
    /// [`ErrorKind::Stale`] if changes after the cursor have been [pruned](HarnessBuilder::feed_retention),
    /// or it is of another store. Its message says how to catch up. [`ErrorKind::Invalid`] unless `limit` is
    /// from 1 to 1,000, or if the store has no feed. [`ErrorKind::Storage`].
    pub async fn changes(&self, after: u64, limit: usize) -> Result<Vec<Change>> {
        catalog::check_limit(limit)?;
        feed::read(self.server.members().logs().storage(), after, limit).await
    }

    /// The cursor after which the feed has all that happens from now on. Cancel safe.
    ///
    /// # Errors
    /// [`ErrorKind::Invalid`] if the store has no feed, and [`ErrorKind::Storage`].
    pub async fn feed_cursor(&self) -> Result<u64> {
        self.server.members().logs().storage().ask(|store| store.feed_end()).await
    }

    /// [Deletes](Session::delete) each session that has no open turn and was last active before
    /// this time, a few at once, and says how many. A dropped call has deleted some of them.
    ///
    /// # Errors
    /// [`ErrorKind::Storage`], or [`ErrorKind::Invalid`] if the store cannot list and delete.
    pub async fn prune(&self, idle_since: SystemTime) -> Result<u64> {
        catalog::prune(self.server.members(), idle_since).await
    }

    /// What it has counted. Cancel safe.
    pub async fn stats(&self) -> Stats {
        stats::gather(self.server.members()).await
    }

    /// Binds a TCP address, serves it until [`Self::shutdown`], and gives the `ws://` URL to dial.
    /// Port 0 picks a free one. There is no TLS: see [`Self::accept`]. Cancel safe.
    ///
    /// # Errors
    /// [`ErrorKind::Invalid`] if the address cannot be bound, or there is no token or
    /// authenticator.
    pub async fn listen(&self, address: impl ToSocketAddrs) -> Result<String> {
        let failed = |error| Error::caused(ErrorKind::Invalid, "cannot listen", error);
        let listener = TcpListener::bind(address).await.map_err(failed)?;
        let url = format!("ws://{}", listener.local_addr().map_err(failed)?);
        self.serve(listener).map(|()| url)
    }

    /// Serves a TCP listener in the background, until [`Self::shutdown`].
    ///
    /// # Errors
    /// [`ErrorKind::Invalid`] if there is no token or authenticator.
    pub fn serve(&self, listener: TcpListener) -> Result<()> {
        self.server.listen(listener, |listener| {
            Box::pin(async {
                let (stream, _) = listener.accept().await?;
                let _ = stream.set_nodelay(true);
                Ok(Box::new(stream) as BoxStream)
            })
        })
    }

    /// Serves a Unix listener in the background, until [`Self::shutdown`].
    ///
    /// # Errors
    /// [`ErrorKind::Invalid`] if there is no token or authenticator.
    #[cfg(unix)]
    pub fn serve_unix(&self, listener: tokio::net::UnixListener) -> Result<()> {
        self.server.listen(listener, |listener| {
            Box::pin(async { Ok(Box::new(listener.accept().await?.0) as BoxStream) })
        })
    }

    /// Serves one stream that you have accepted, such as after a TLS handshake, until it closes.
    ///
    /// # Errors
    /// [`ErrorKind::Invalid`] if there is no token or authenticator, and [`ErrorKind::Refused`] if
    /// the stream did not get through the upgrade.
    ///
    /// # Cancel safety
    /// Once upgraded, the connection outlives a dropped call.
    pub async fn accept(
        &self,
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    ) -> Result<()> {
        self.server.clone().accept(Box::new(stream)).await
    }

    /// A link inside this process, whose other end is taken to be `executor_id` with no token.
    pub fn pair(&self, executor_id: &str) -> Link {
        self.server.clone().pair(Identity::new(executor_id))
    }

    /// A route on which executors connect, and below which they fetch files:
    /// `Router::new().nest_service("/executors", harness.axum_route()?)`.
    /// Have the server set `TCP_NODELAY`, or deltas can wait for the network's acks.
    ///
    /// # Errors
    /// [`ErrorKind::Invalid`] if there is no token or authenticator.
    #[cfg(feature = "axum08")]
    pub fn axum_route<S: Clone + Send + Sync + 'static>(
        &self,
    ) -> Result<axum::routing::MethodRouter<S>> {
        self.server.clone().axum_route()
    }

    /// Stops a tool session, whichever process has assigned it, and says whether there was one. If the
    /// call is dropped, repeat it.
    ///
    /// # Errors
    /// Those of [any call](Executor) to its executor.
    #[cfg(feature = "tools")]
    pub async fn stop_tool_session(&self, session_id: &str, reason: &str) -> Result<bool> {
        super::tools::stopping::stop_by_id(self.server.members(), session_id, reason).await
    }

    /// Stops the tool sessions that this process has assigned, for which it waits up to 5 s. Then it
    /// stops listening, ends the subscriptions and closes every connection. Executors keep their turns
    /// running and reconnect. A dropped call has stopped the harness too, but not waited for any of that.
    pub async fn shutdown(&self) {
        let stop = self.server.members().logs().tasks().stop_on_drop();
        #[cfg(feature = "tools")]
        super::tools::stopping::stop_own(self.server.members()).await;
        drop(stop);
        for connection in self.server.members().all() {
            connection.peer().closed().await;
        }
    }
}

impl HarnessBuilder {
    /// Lets whoever has `token` connect as `executor_id`. Tokens are compared in constant time.
    pub fn token(mut self, token: impl Into<String>, executor_id: &str) -> Self {
        let token = trimmed(&token.into()).to_owned();
        let executor_id = trimmed(executor_id);
        let is_fit = !token.is_empty() && is_valid_id(executor_id);
        self.gate.add_token(&token, executor_id);
        self.require(is_fit, "a token and its executor id must not be empty")
    }

    /// Judges the tokens that are not [fixed](Self::token).
    pub fn authenticator(mut self, authenticator: impl Authenticator) -> Self {
        self.gate.set_authenticator(Arc::new(authenticator));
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

    /// How long the feed keeps a change. The default is 7 days.
    pub fn feed_retention(mut self, retention: Duration) -> Self {
        self.settings.feed_retention = retention;
        self.require(!retention.is_zero(), "feed_retention must be above 0")
    }

    /// Serves another method, each call in a task of its own. The handler must check for itself
    /// that the executor may touch the session. An error made from a `JsonRpcError` keeps its
    /// code, and any other becomes an internal error.
    ///
    /// [`Self::build`] fails if the sdk serves `M` itself. A handler for `session.event`, or for a report
    /// of an assigned session, gets what concerns the sessions that you assign yourself.
    pub fn on<M: HarnessServes>(mut self, handler: impl MethodHandler<Executor, M>) -> Self {
        self.routes.add::<M>(handler);
        self
    }

    /// Serves each method that `H` overrides, as [`Self::on`] does. `handler` makes one for each
    /// call, and is told who is calling.
    pub fn serve_handler<H>(
        mut self,
        handler: impl Fn(Executor) -> H + Send + Sync + 'static,
    ) -> Self
    where
        H: HarnessHandler<Error: Into<Error>> + Send + 'static,
    {
        let handler = Arc::new(handler);
        self.routes.add_dispatcher(
            served_by_harness::<H>().into_iter().map(|info| info.name),
            move |caller, method, params| {
                let handler = handler.clone();
                async move {
                    dispatch_to_harness(&handler(caller), method, &params).await.map_err(Into::into)
                }
            },
        );
        self
    }

    fn require(mut self, holds: bool, rule: &'static str) -> Self {
        self.mistake = self.mistake.or((!holds).then_some(rule));
        self
    }

    /// Makes the harness. It serves nothing until it is given a listener, a stream or a route.
    ///
    /// # Errors
    /// [`ErrorKind::Invalid`], naming the bad setting.
    pub fn build(self) -> Result<Harness> {
        let Settings { heartbeat, lease, .. } = self.settings;
        let checked = self.require(heartbeat < lease, "lease must be longer than heartbeat");
        if let Some(rule) = checked.mistake {
            return Err(Error::new(ErrorKind::Invalid, rule));
        }
        checked.routes.require_none_of(RESERVED)?;
        Ok(checked.finish())
    }

    fn finish(self) -> Harness {
        let storage = Storage::new(self.store, self.settings.request_timeout);
        let members = Members::new(Logs::new(storage, self.hooks.clone()), self.settings);
        relay::start(&members);
        let placement = Placement::default();
        QueueSupplier::install(&members, self.hooks.clone());
        members.logs().tasks().spawn(keep_starting(Arc::downgrade(&members), placement.clone()));
        members.logs().tasks().spawn(keep_resuming(Arc::downgrade(&members), self.hooks.clone()));
        #[cfg(feature = "tools")]
        members
            .logs()
            .tasks()
            .spawn(super::tools::stopping::keep_sweeping(Arc::downgrade(&members)));
        Harness {
            server: Server::new(members, self.gate, self.hooks, self.routes).into(),
            placement,
        }
    }
}

debug_as!(Harness, |it| settings: it.server.members().settings());
debug_as!(HarnessBuilder, |it| settings: it.settings);
