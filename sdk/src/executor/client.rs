//! An executor's settings, and its start.

use std::fmt;
use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use bma_executor_rpc::time::{Backoff, bounded};
use bma_executor_rpc::{
    Error, ErrorKind, Link, MethodHandler, Result, Routes, check_params, debug_as,
};
use futures_util::future::BoxFuture;

use super::agent::compactor::{self, Compactor, SharedCompactor};
use super::agent::handler::{Adapter, AgentHandler};
use super::connect::connection::Connector;
use super::connect::credentials::{Credentials, read_variables};
use super::connect::dial::Dialer;
use super::connect::download::Downloads;
use super::connect::network::Network;
use super::connect::supervisor::Supervisor;
use super::connect::token::{Token, TokenSource, Tokens};
use super::connect::versions;
use super::core::budget::Limits;
use super::dispatch::Dispatcher;
use super::handle::ClientHandle;
use super::runtime::hooks::Agent;
use super::runtime::journal_writer::{JournalWriter, OutboxStorage};
#[cfg(feature = "sqlite")]
use super::runtime::outbox_file::OutboxFile;
use super::runtime::table::SessionTable;
use super::runtime::turns::{Shutdown, Turns};
#[cfg(feature = "tools")]
use super::tools::{
    handler::{ToolHandler, ToolSessionHooks},
    toolbox::Toolbox,
};
use crate::protocol::methods::ExecutorServes;
use crate::protocol::stubs::{ExecutorHandler, dispatch_to_executor, served_by_executor};
use crate::protocol::types::{AgentCapability, Capabilities, ExecutorInfo, ProtocolVersion};
#[cfg(feature = "tools")]
use crate::protocol::{cases::Case, types::ToolCallParams};

/// An executor that is yet to run. Set it up, then call [`run`](Self::run).
#[must_use]
pub struct Client {
    handle: StopOnDrop,
    agent: Option<Arc<dyn Agent>>,
    /// The agent has it too, whichever was set first.
    compactor: SharedCompactor,
    routes: Routes<ClientHandle>,
    tokens: Tokens,
    network: Network,
    link: Option<Link>,
    info: ExecutorInfo,
    versions: Option<Vec<ProtocolVersion>>,
    #[cfg(feature = "tools")]
    toolbox: Toolbox,
    reconnect: Backoff,
    keeps_trying: bool,
    cancel_grace: Duration,
    shutdown_grace: Duration,
    start_journal: Option<StartJournal>,
    /// The first bad setting, which `run` reports.
    mistake: Option<Error>,
}

type StartJournal =
    Box<dyn FnOnce(Arc<SessionTable>) -> BoxFuture<'static, Result<JournalWriter>> + Send + Sync>;

struct StopOnDrop {
    client: ClientHandle,
}

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.client.uplink().stop();
        self.client.table().lock().stop();
    }
}

impl Client {
    /// A client of the platform, which trades its credentials for a token at each connection.
    ///
    /// # Errors
    /// [`ErrorKind::Invalid`] if the base URL or the secret is malformed.
    pub fn new(credentials: Credentials) -> Result<Self> {
        credentials.into_tokens().map(Self::from_tokens)
    }

    /// A client as the environment describes it.
    ///
    /// | Variables | Connects |
    /// |---|---|
    /// | `BMA_WS_URL`, `BMA_WS_TOKEN` | Straight to a harness |
    /// | `BMA_ENVIRONMENT_ID`, `BMA_ENVIRONMENT_KEY` | To the platform, as an environment |
    /// | `BMA_MACHINE_TOKEN`, and `BMA_MACHINE_ID` if known | To the platform, as a machine |
    ///
    /// `BMA_BASE_URL` replaces the hosted platform's URL.
    ///
    /// # Errors
    /// [`ErrorKind::Invalid`], naming the variable that is missing or contradicts another.
    pub fn from_env() -> Result<Self> {
        read_variables(|name| std::env::var(name).ok()).map(Self::from_tokens)
    }

    /// A client that dials a harness at a `ws://`, `wss://` or `unix://` URL.
    pub fn direct(url: impl Into<String>, token: impl Into<String>) -> Self {
        Self::with_token_source(Token::new(url, token))
    }

    /// A client that asks `source` where to connect, and with which token.
    pub fn with_token_source(source: impl TokenSource) -> Self {
        Self::from_tokens(Tokens::from_source(source))
    }

    /// A client that connects through a link, with no token.
    pub fn over(link: Link) -> Self {
        Self::direct("", "").link(link)
    }

    fn from_tokens(tokens: Tokens) -> Self {
        // The platform knows systems by Go's names for them.
        let os = std::env::consts::OS.replace("macos", "darwin");
        let arch = std::env::consts::ARCH.replace("x86_64", "amd64").replace("aarch64", "arm64");
        Self {
            handle: StopOnDrop { client: ClientHandle::new() },
            agent: None,
            compactor: SharedCompactor::default(),
            routes: Routes::default(),
            tokens,
            network: Network::new(),
            link: None,
            info: ExecutorInfo::new(arch, env!("CARGO_PKG_NAME"), os, env!("CARGO_PKG_VERSION")),
            versions: None,
            #[cfg(feature = "tools")]
            toolbox: Toolbox::default(),
            reconnect: Backoff::new(Duration::from_secs(1), Duration::from_secs(60)),
            cancel_grace: Duration::ZERO,
            keeps_trying: false,
            shutdown_grace: Duration::from_secs(30),
            start_journal: None,
            mistake: None,
        }
    }

    /// Serves an agent, and declares `capability` for it with `enabled` set.
    ///
    /// With `turn_resume`, its turns outlive it: see [`Turn::is_resumed`](super::Turn::is_resumed). That
    /// also declares `working_log`, which lets a pool move them, unless you set it to `false`.
    pub fn serve_agent(
        mut self,
        agent: impl AgentHandler,
        mut capability: AgentCapability,
    ) -> Self {
        capability.enabled = true;
        if capability.turn_resume == Some(true) {
            capability.working_log.get_or_insert(true);
        }
        self.handle.client.update_capabilities(|all| all.with_agent(capability));
        self.agent = Some(Arc::new(Adapter::new(agent, self.handle(), self.compactor.clone())));
        self
    }

    /// Lets the agent's conversations be compacted, by the harness or by [`Turn::compact`](super::Turn::compact),
    /// and declares `context_maintenance`. Its history then begins with a [summary](super::HistoryItem::Summary).
    /// [`Self::run`] fails if there is no agent, or a route for `session.compact` or its cancel.
    pub fn compact_with(self, compactor: impl Compactor) -> Self {
        let is_first = self.compactor.set(compactor::erase(compactor)).is_ok();
        self.require(is_first, format_args!("compact_with is called twice"))
    }

    #[cfg(feature = "harness")]
    pub(crate) fn compactor(&self) -> Option<compactor::Summarize> {
        self.compactor.get().cloned()
    }

    /// Serves one tool in assigned sessions, and declares the capability that goes with it:
    /// `serve_tool::<tools::Read>(|input, call| async move { … })`. Each call runs in a task of its
    /// own. [`Self::run`] fails if a tool is served twice, or there is a route for `tool.call`,
    /// `tool.cancel`, `session.assign` or `session.stop`.
    #[cfg(feature = "tools")]
    pub fn serve_tool<T: Case<ToolCallParams>>(mut self, handler: impl ToolHandler<T>) -> Self {
        let is_new = self.toolbox.add(handler);
        self.require(is_new, format_args!("the tool {} is served twice", T::TAG))
    }

    /// Prepares and releases each assigned session.
    #[cfg(feature = "tools")]
    pub fn tool_session_hooks(mut self, hooks: impl ToolSessionHooks) -> Self {
        self.toolbox.set_hooks(hooks);
        self
    }

    /// Sets how many sessions may be assigned at once (16).
    #[cfg(feature = "tools")]
    pub fn max_tool_sessions(mut self, count: usize) -> Self {
        self.toolbox.set_max_sessions(count);
        self.require(count > 0, "max_tool_sessions must be at least 1")
    }

    /// Declares what else the executor can do. The agent's capability stays as it is.
    pub fn capabilities(self, mut capabilities: Capabilities) -> Self {
        self.handle.client.update_capabilities(|earlier| {
            capabilities.agent = earlier.agent;
            capabilities
        });
        self
    }

    /// Serves another method, each call in a task of its own. A method behind a capability is
    /// served only if that is [declared](Self::capabilities). An error made from a `JsonRpcError`
    /// keeps its code, and any other becomes an internal error.
    ///
    /// [`Self::run`] fails if `M` is one that the sdk serves itself.
    pub fn on<M: ExecutorServes>(mut self, handler: impl MethodHandler<ClientHandle, M>) -> Self {
        self.routes.add::<M>(handler);
        self
    }

    /// Serves each method that `handler` overrides, as [`Self::on`] does.
    pub fn serve_handler<H>(self, handler: H) -> Self
    where
        H: ExecutorHandler<Error: Into<Error>> + Send + 'static,
    {
        let handler = Arc::new(handler);
        self.serve_by_name(served_by_executor::<H>().into_iter().map(|info| info.name), move |method, params| {
            let handler = handler.clone();
            async move { dispatch_to_executor(&*handler, method, &params).await.map_err(Into::into) }
        })
    }

    /// As [`Self::on`], for methods of other bindings. `dispatch` gets a method's name and its
    /// params as JSON, and gives its result as JSON, as their `dispatch_to_executor` does.
    pub fn serve_by_name<F: Future<Output = Result<Option<String>>> + Send + 'static>(
        mut self,
        methods: impl IntoIterator<Item = &'static str>,
        dispatch: impl Fn(&'static str, String) -> F + Send + Sync + 'static,
    ) -> Self {
        self.routes.add_dispatcher(methods, move |_, method, params| dispatch(method, params));
        self
    }

    /// Offers these versions, the preferred first. By default it is v1.1 alone. v1.0 has no agents
    /// and no token refresh: on it, tools are served, and the client reconnects when its token ends.
    pub fn offer(mut self, versions: impl IntoIterator<Item = ProtocolVersion>) -> Self {
        self.versions = Some(versions.into_iter().collect());
        self
    }

    /// Names the program to the harness. The platform wants a version like `1.2.3`.
    pub fn identify(mut self, name: impl Into<String>, version: impl Into<String>) -> Self {
        self.info.name = name.into();
        self.info.version = version.into();
        self
    }

    /// Opens the socket's stream through `link`, whatever the URL.
    pub fn link(mut self, link: Link) -> Self {
        self.link = Some(link);
        self
    }

    /// Trusts the certificates in `pem` besides the system's, for the exchange and the socket.
    pub fn trust_ca(mut self, pem: &[u8]) -> Self {
        self.mistake = self.mistake.or(self.network.trust(pem).err());
        self
    }

    /// Connects through this HTTP or SOCKS proxy, or with `None` through none. By default
    /// `HTTPS_PROXY`, `HTTP_PROXY`, `ALL_PROXY` and `NO_PROXY` decide, for all hosts but loopback.
    pub fn proxy(mut self, url: Option<&str>) -> Self {
        self.mistake = self.mistake.or(self.network.set_proxy(url).err());
        self
    }

    /// Retries a failed first connection too. By default [`Self::run`] returns its error.
    pub fn keep_trying(mut self) -> Self {
        self.keeps_trying = true;
        self
    }

    /// Sets the wait before a reconnect, which doubles from `first` (1 s) to `longest` (60 s).
    pub fn reconnect_backoff(mut self, first: Duration, longest: Duration) -> Self {
        self.reconnect = Backoff::new(first, longest);
        self.require(
            !first.is_zero() && first <= longest,
            "reconnect_backoff needs 0 < first <= longest",
        )
    }

    /// Sets how long a request, a token or a connection attempt may take (30 s).
    pub fn request_timeout(self, timeout: Duration) -> Self {
        self.handle.client.uplink().set_request_timeout(bounded(timeout));
        self.require(!timeout.is_zero(), "request_timeout must be above 0")
    }

    /// Sets how many of a session's events may be in flight (1). More hides the round trip; the
    /// order in the log stays the same.
    pub fn event_window(self, events: usize) -> Self {
        self.limit(|limits| limits.event_window = events)
            .require(events > 0, "event_window must be at least 1")
    }

    /// Sets the size of JSON above which `emit` refuses an event, and a tool's result becomes a
    /// failed one (16 MiB).
    pub fn max_event_bytes(self, bytes: usize) -> Self {
        self.limit(|limits| limits.max_event_bytes = bytes)
    }

    /// Sets the size of unacked events at which `emit` waits (64 MiB). A session with none may
    /// still queue one, up to twice this size in all.
    pub fn max_outbox_bytes(self, bytes: usize) -> Self {
        self.limit(|limits| limits.max_outbox_bytes = bytes)
            .require(bytes > 0, "max_outbox_bytes must be above 0")
    }

    /// Sets how long a cancelled `run_turn` or tool may go on before it is dropped (not at all).
    pub fn cancel_grace(mut self, grace: Duration) -> Self {
        self.cancel_grace = bounded(grace);
        self
    }

    /// Sets how long running turns and tools may go on once [`Self::run_until`] has its signal (30 s).
    /// A resumable turn is handed over sooner, once none of its guarded calls is running.
    pub fn shutdown_grace(mut self, grace: Duration) -> Self {
        self.shutdown_grace = bounded(grace);
        self
    }

    /// Keeps the outbox in this SQLite file, so that no emitted event is lost in a crash. The file
    /// is made if need be, and admits one process.
    #[cfg(feature = "sqlite")]
    pub fn outbox_file(self, path: impl Into<std::path::PathBuf>) -> Self {
        let path = path.into();
        self.keep_outbox_in(OutboxFile::name(&path), OutboxFile::new(path))
    }

    /// As `outbox_file`, in a storage of your own.
    pub fn outbox_storage(self, storage: impl OutboxStorage) -> Self {
        self.keep_outbox_in("the outbox's storage".into(), storage)
    }

    fn keep_outbox_in(mut self, name: String, storage: impl OutboxStorage) -> Self {
        self.start_journal =
            Some(Box::new(|table| Box::pin(JournalWriter::start(table, storage, name))));
        self
    }

    fn limit(self, set: impl FnOnce(&mut Limits)) -> Self {
        set(self.handle.client.table().lock().sessions().budget().limits());
        self
    }

    fn require(mut self, holds: bool, rule: impl fmt::Display) -> Self {
        self.mistake = self.mistake.or((!holds).then(|| Error::new(ErrorKind::Invalid, rule)));
        self
    }

    /// A handle for calls, the connection's state and the counters while the client runs.
    pub fn handle(&self) -> ClientHandle {
        self.handle.client.clone()
    }

    /// Connects and serves, reconnecting as needed, until the harness sends `executor.close`.
    ///
    /// # Errors
    /// [`ErrorKind::Invalid`] for a bad setting or a capability that nothing serves,
    /// [`ErrorKind::Storage`] if the outbox file cannot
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

    /// As [`Self::run`], until `signal` completes. Then it takes no new turn, lets turns finish
    /// for the [grace period](Self::shutdown_grace), cancels the rest, waits one request timeout
    /// for acks, and says goodbye.
    ///
    /// # Errors
    /// Those of [`Self::run`], whose cancel safety this shares.
    pub async fn run_until(self, signal: impl Future) -> Result<Shutdown> {
        if let Some(mistake) = self.mistake {
            return Err(mistake);
        }
        let client = &self.handle.client;
        let uplink = client.uplink();
        let has_compactor = self.compactor.get().is_some();
        if has_compactor {
            if self.agent.is_none() {
                return Err(Error::new(ErrorKind::Invalid, "compact_with needs serve_agent"));
            }
            uplink.update_capabilities(|mut all| {
                if let Some(agent) = &mut all.agent {
                    agent.context_maintenance = Some(true);
                }
                all
            });
        }
        let versions = versions::to_offer(self.versions, self.agent.is_some())?;
        #[cfg(feature = "tools")]
        let tools = self.toolbox.open(client, self.cancel_grace)?;
        check_params(uplink.capabilities(Capabilities::validate).and(self.info.validate()))?;
        let dialer = Arc::new(Dialer::new(self.network, self.link, uplink.request_timeout()));
        uplink.set_downloads(Downloads::new(dialer.clone(), self.tokens.machine()));
        let turns =
            Turns::new(self.agent, self.cancel_grace, uplink.clone(), client.table().clone());
        let dispatcher =
            Dispatcher::new(client.clone(), turns.clone(), self.routes, has_compactor)?;
        #[cfg(feature = "tools")]
        let dispatcher = dispatcher.with_tools(tools.clone())?;
        let journal = match self.start_journal {
            Some(start) => Some(start(client.table().clone()).await?),
            None => None,
        };
        let connector =
            Connector::new(dispatcher, uplink.clone(), self.tokens, dialer, self.info, versions);
        let mut supervisor = Supervisor::new(connector, self.reconnect, self.keeps_trying);
        // Gives the number of turns that it cancelled.
        let wind_down = async |grace, patience| {
            #[cfg(feature = "tools")]
            if let Some(tools) = &tools {
                return futures_util::future::join(
                    turns.wind_down(grace, patience),
                    tools.wind_down(grace, patience),
                )
                .await
                .0;
            }
            turns.wind_down(grace, patience).await
        };
        let orderly_stop = async {
            signal.await;
            wind_down(self.shutdown_grace, uplink.request_timeout()).await
        };
        let canceled_turns = tokio::select! {
            biased;
            ending = Box::pin(supervisor.stay_connected()) => {
                // Nothing more can be delivered, but the agent still learns that its turns ended.
                let canceled_turns = wind_down(Duration::ZERO, Duration::ZERO).await;
                ending.map(|()| canceled_turns)
            }
            canceled_turns = orderly_stop => Ok(canceled_turns),
        };
        supervisor.say_goodbye().await;
        if let Some(journal) = journal {
            journal.close().await;
        }
        canceled_turns.map(|canceled_turns| turns.report(canceled_turns))
    }
}

debug_as!(Client, |it| info: it.info);
