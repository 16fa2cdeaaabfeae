//! An executor's settings, and its start.

use std::fmt;
use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use super::connection::Connector;
use super::dial::Dialer;
use super::network::Network;
use super::requests::BUILT_IN;
use super::state::{Limits, Shared};
use super::supervisor::Supervisor;
use super::token::DynTokenSource;
use super::{AgentHandler, ClientHandle, Credentials, Shutdown, Token, TokenSource};
use crate::protocol::methods::ExecutorServes;
use crate::protocol::types::{AgentCapability, Capabilities, ExecutorInfo};
use crate::rpc::Routes;
use crate::support::{Backoff, bounded};
use crate::{Error, ErrorKind, Link, MethodHandler, Result};

/// An executor that is yet to run. Set it up, then call [`run`](Self::run).
pub struct Client {
    shared: StopOnDrop,
    tokens: Box<dyn DynTokenSource>,
    network: Network,
    link: Option<Link>,
    info: ExecutorInfo,
    environment_id: String,
    routes: Routes<ClientHandle>,
    reconnect: Backoff,
    keeps_trying: bool,
    shutdown_grace: Duration,
    #[cfg(feature = "sqlite")]
    outbox_file: Option<super::outbox_file::Source>,
    /// The first bad setting, which `run` reports.
    mistake: Option<Error>,
}

struct StopOnDrop(Arc<Shared>);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.0.stop();
    }
}

impl Client {
    /// A client of the platform, which trades its credentials for a token at each connection.
    ///
    /// # Errors
    /// [`ErrorKind::Invalid`] if the base URL or the secret is malformed.
    pub fn new(credentials: Credentials) -> Result<Self> {
        let exchange = credentials.into_exchange()?;
        let environment_id = exchange.environment_id.clone();
        Ok(Self { environment_id, ..Self::from_tokens(Box::new(exchange)) })
    }

    /// A client that dials a harness at a `ws://`, `wss://` or `unix://` URL.
    pub fn direct(url: impl Into<String>, token: impl Into<String>) -> Self {
        Self::with_token_source(Token::new(url, token))
    }

    /// A client that asks `source` where to connect, and with which token.
    pub fn with_token_source(source: impl TokenSource) -> Self {
        Self::from_tokens(Box::new(source))
    }

    /// A client that connects through a link, with no token.
    #[must_use]
    pub fn over(link: Link) -> Self {
        Self::direct("", "").link(link)
    }

    fn from_tokens(tokens: Box<dyn DynTokenSource>) -> Self {
        // The platform knows systems by Go's names for them.
        let os = std::env::consts::OS.replace("macos", "darwin");
        let arch = std::env::consts::ARCH.replace("x86_64", "amd64").replace("aarch64", "arm64");
        Self {
            shared: StopOnDrop(Shared::new()),
            tokens,
            network: Network::new(),
            link: None,
            info: ExecutorInfo::new(arch, env!("CARGO_PKG_NAME"), os, env!("CARGO_PKG_VERSION")),
            environment_id: String::new(),
            routes: Routes::default(),
            reconnect: Backoff { first: Duration::from_secs(1), longest: Duration::from_secs(60) },
            keeps_trying: false,
            shutdown_grace: Duration::from_secs(30),
            #[cfg(feature = "sqlite")]
            outbox_file: None,
            mistake: None,
        }
    }

    /// Serves an agent, and declares `capability` for it with `enabled` set.
    #[must_use]
    pub fn serve_agent(self, agent: impl AgentHandler, mut capability: AgentCapability) -> Self {
        capability.enabled = true;
        let mut state = self.shared.0.lock();
        state.capabilities.agent = Some(Box::new(capability));
        state.agent = Some(Arc::new(agent));
        drop(state);
        self
    }

    /// Declares what else the executor can do. The agent's capability stays as it is.
    #[must_use]
    pub fn capabilities(self, mut capabilities: Capabilities) -> Self {
        let mut state = self.shared.0.lock();
        capabilities.agent = state.capabilities.agent.take();
        state.capabilities = capabilities;
        drop(state);
        self
    }

    /// Serves another method, each call in a task of its own. A method behind a capability is
    /// served only if that is [declared](Self::capabilities). An error made from a `JsonRpcError`
    /// keeps its code, and any other becomes an internal error.
    ///
    /// [`Self::run`] fails if `M` is one that the sdk serves itself.
    #[must_use]
    pub fn on<M: ExecutorServes>(mut self, handler: impl MethodHandler<ClientHandle, M>) -> Self {
        self.routes.add::<M>(handler);
        self.require(
            !BUILT_IN.contains(&M::NAME),
            format_args!("the sdk serves {} itself", M::NAME),
        )
    }

    /// Names the program to the harness. The platform wants a version like `1.2.3`.
    #[must_use]
    pub fn identify(mut self, name: impl Into<String>, version: impl Into<String>) -> Self {
        (self.info.name, self.info.version) = (name.into(), version.into());
        self
    }

    /// Opens the socket's stream through `link`, whatever the URL.
    #[must_use]
    pub fn link(mut self, link: Link) -> Self {
        self.link = Some(link);
        self
    }

    /// Trusts the certificates in `pem` besides the system's, for the exchange and the socket.
    #[must_use]
    pub fn trust_ca(mut self, pem: &[u8]) -> Self {
        self.mistake = self.mistake.or(self.network.trust(pem).err());
        self
    }

    /// Connects through this HTTP or SOCKS proxy, or with `None` through none. By default
    /// `HTTPS_PROXY`, `HTTP_PROXY`, `ALL_PROXY` and `NO_PROXY` decide, for all hosts but loopback.
    #[must_use]
    pub fn proxy(mut self, url: Option<&str>) -> Self {
        self.mistake = self.mistake.or(self.network.set_proxy(url).err());
        self
    }

    /// Retries a failed first connection too. By default [`Self::run`] returns its error.
    #[must_use]
    pub fn keep_trying(mut self) -> Self {
        self.keeps_trying = true;
        self
    }

    /// Sets the wait before a reconnect, which doubles from `first` (1 s) to `longest` (60 s).
    #[must_use]
    pub fn reconnect_backoff(mut self, first: Duration, longest: Duration) -> Self {
        self.reconnect = Backoff { first, longest };
        self.require(
            !first.is_zero() && first <= longest,
            "reconnect_backoff needs 0 < first <= longest",
        )
    }

    /// Sets how long a request, a token or a connection attempt may take (30 s).
    #[must_use]
    pub fn request_timeout(self, timeout: Duration) -> Self {
        self.limit(|limits| limits.request_timeout = bounded(timeout))
            .require(!timeout.is_zero(), "request_timeout must be above 0")
    }

    /// Sets how many of a session's events may be in flight (1). More hides the round trip; the
    /// order in the log stays the same.
    #[must_use]
    pub fn event_window(self, events: usize) -> Self {
        self.limit(|limits| limits.event_window = events)
            .require(events > 0, "event_window must be at least 1")
    }

    /// Sets the size of JSON above which `emit` refuses an event (16 MiB).
    #[must_use]
    pub fn max_event_bytes(self, bytes: usize) -> Self {
        self.limit(|limits| limits.max_event_bytes = bytes)
    }

    /// Sets the size of unacked events at which `emit` waits (64 MiB). A session with none may
    /// still queue one, up to twice this size in all.
    #[must_use]
    pub fn max_outbox_bytes(self, bytes: usize) -> Self {
        self.limit(|limits| limits.max_outbox_bytes = bytes)
            .require(bytes > 0, "max_outbox_bytes must be above 0")
    }

    /// Sets how long a cancelled `run_turn` may go on before it is dropped (not at all).
    #[must_use]
    pub fn cancel_grace(self, grace: Duration) -> Self {
        self.limit(|limits| limits.cancel_grace = bounded(grace))
    }

    /// Sets how long running turns may go on once [`Self::run_until`] has its signal (30 s).
    #[must_use]
    pub fn shutdown_grace(mut self, grace: Duration) -> Self {
        self.shutdown_grace = bounded(grace);
        self
    }

    /// Keeps the outbox in this SQLite file, so that no emitted event is lost in a crash. The file
    /// is made if need be, and admits one process.
    #[cfg(feature = "sqlite")]
    #[must_use]
    pub fn outbox_file(mut self, path: impl Into<std::path::PathBuf>) -> Self {
        self.outbox_file = Some(super::outbox_file::Source::File(path.into()));
        self
    }

    /// For the project's simulation, which cannot replay SQLite's thread: an outbox file that
    /// holds `records`, and to which `commit` writes. It is no part of the API.
    #[cfg(feature = "sqlite")]
    #[doc(hidden)]
    #[must_use]
    pub fn simulated_outbox_file<F: Future<Output = Result<()>> + Send + 'static>(
        mut self,
        records: Vec<(i64, String)>,
        commit: impl Fn(&super::journal::Changes) -> F + Send + Sync + 'static,
    ) -> Self {
        let commit = Box::new(move |changes: &_| Box::pin(commit(changes)) as _);
        self.outbox_file = Some(super::outbox_file::Source::Simulated(records, commit));
        self
    }

    fn limit(self, set: impl FnOnce(&mut Limits)) -> Self {
        set(&mut self.shared.0.lock().limits);
        self
    }

    fn require(mut self, holds: bool, rule: impl fmt::Display) -> Self {
        self.mistake = self.mistake.or((!holds).then(|| Error::new(ErrorKind::Invalid, rule)));
        self
    }

    /// A handle for calls, the connection's state and the counters while the client runs.
    #[must_use]
    pub fn handle(&self) -> ClientHandle {
        ClientHandle(self.shared.0.clone())
    }

    /// Connects and serves, reconnecting as needed, until the harness sends `executor.close`.
    ///
    /// # Errors
    /// [`ErrorKind::Invalid`] for a bad setting, [`ErrorKind::Storage`] if the outbox file cannot
    /// be opened, and the failure of the first connection. Later, only what no retry can mend:
    /// [`ErrorKind::Unauthorized`], [`ErrorKind::Protocol`], [`ErrorKind::Refused`] after three
    /// refused registrations, and [`ErrorKind::Stopped`] when another connection took this one's
    /// place.
    ///
    /// # Cancel safety
    /// Dropping the future stops the client as a crash would: turns are dropped, and unacked
    /// events are lost unless there is an outbox file. [`Self::run_until`] stops in good order.
    pub async fn run(self) -> Result<()> {
        self.run_until(pending::<()>()).await.map(drop)
    }

    /// As [`Self::run`], until `signal` completes. Then it takes no new session, lets turns finish
    /// for the [grace period](Self::shutdown_grace), cancels the rest, waits one request timeout
    /// for acks, and says goodbye.
    ///
    /// # Errors
    /// Those of [`Self::run`], whose cancel safety this shares.
    pub async fn run_until(self, signal: impl Future) -> Result<Shutdown> {
        self.mistake.map_or(Ok(()), Err)?;
        let shared = &self.shared.0;
        #[cfg(feature = "sqlite")]
        let file = match self.outbox_file {
            Some(source) => Some(super::outbox_file::attach(shared, source).await?),
            None => None,
        };
        let patience = shared.lock().limits.request_timeout;
        let connector = Connector {
            shared: shared.clone(),
            tokens: self.tokens,
            dialer: Dialer::new(self.network, self.link, patience),
            info: self.info,
            environment_id: self.environment_id,
            routes: Arc::new(self.routes),
        };
        let mut supervisor = Supervisor::new(connector, self.reconnect, self.keeps_trying);
        let wind_down = async {
            signal.await;
            shared.wind_down(self.shutdown_grace, patience).await
        };
        let ending = tokio::select! {
            biased;
            ending = Box::pin(supervisor.stay_connected()) => Err(ending),
            canceled_turns = wind_down => Ok(canceled_turns),
        };
        let ending = match ending {
            Ok(canceled_turns) => Ok(canceled_turns),
            // Nothing more can be delivered, but the agent still learns that its turns ended.
            Err(ending) => {
                let canceled_turns = shared.wind_down(Duration::ZERO, Duration::ZERO).await;
                ending.map(|()| canceled_turns)
            }
        };
        supervisor.say_goodbye().await;
        #[cfg(feature = "sqlite")]
        if let Some(file) = file {
            file.close().await;
        }
        ending.map(|canceled_turns| shared.report(canceled_turns))
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("info", &self.info).finish_non_exhaustive()
    }
}
