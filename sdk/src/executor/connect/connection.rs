//! One connection, from its token to its close: register, heartbeats, token refresh.

use std::sync::Arc;
use std::time::Duration;

use bma_executor_rpc::time::bounded;
use bma_executor_rpc::{ErrorExt, ErrorKind, Inbound, Lane, Peer, Result, close, drive};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, sleep_until};

use super::dial::Dialer;
use super::lease_clock::{DEFAULT_LEASE, Renewal};
use super::token::{Token, Tokens};
use super::uplink::Uplink;
use crate::protocol::methods::{
    ExecutorHeartbeat, ExecutorRegister, ExecutorTokenRefresh, Method, TurnStart,
};
use crate::protocol::types::{
    ExecutorHeartbeatParams, ExecutorInfo, ExecutorRegisterParams, ExecutorRegisterResult,
    ExecutorResume, ExecutorTokenRefreshParams, JsonRpcErrorCode as Code, ProtocolVersion,
};

const DEFAULT_IN_FLIGHT: i64 = 8;
const DEFAULT_HEARTBEAT: Duration = Duration::from_secs(15);
/// The lease counts from the last heartbeat, so frequent ones leave more of it for an outage.
const HEARTBEATS_PER_LEASE_WHILE_BUSY: u32 = 10;

/// What runs on top of the connections.
pub(crate) trait Host: Inbound + Clone + Sync + 'static {
    fn active_sessions(&self) -> Vec<String>;
    /// With `None` once every request on the last one has its answer or its failure.
    fn set_peer(&self, peer: Option<Arc<Peer>>);
    /// Whether a turn or an assigned session would end with the lease.
    fn is_busy(&self) -> bool;

    /// If the lease is over, closes the connection and stops all that ran under it.
    fn enforce_lease(&self);
}

/// What it takes to connect, and stays the same from one connection to the next.
pub(crate) struct Connector<H> {
    host: H,
    uplink: Arc<Uplink>,
    tokens: Tokens,
    dialer: Arc<Dialer>,
    info: ExecutorInfo,
    offered: Vec<ProtocolVersion>,
}

/// An open socket. Dropping it closes the socket without waiting.
pub(crate) struct Connection {
    peer: Arc<Peer>,
    protocol: ProtocolVersion,
    /// Ends when every request is resolved, with the task that hands over the last frames.
    driver: JoinHandle<JoinHandle<()>>,
    token_life: Option<(Instant, Duration)>,
}

impl Connection {
    pub(crate) fn peer(&self) -> &Peer {
        &self.peer
    }

    /// Waits until every request is resolved, and gives the wait for the last frames.
    pub(crate) async fn close(mut self, code: u16) -> Option<JoinHandle<()>> {
        self.peer.close(code, "");
        (&mut self.driver).await.ok()
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.peer.close(close::GOING_AWAY, "");
    }
}

fn millis_or(millis: i64, default: Duration) -> Duration {
    let positive = u64::try_from(millis).ok().filter(|millis| *millis > 0);
    positive.map_or(default, |millis| bounded(Duration::from_millis(millis)))
}

pub(crate) fn heartbeat_of(registration: &ExecutorRegisterResult) -> Duration {
    millis_or(registration.heartbeat_interval_ms, DEFAULT_HEARTBEAT)
}

impl<H: Host> Connector<H> {
    pub(crate) fn new(
        host: H,
        uplink: Arc<Uplink>,
        tokens: Tokens,
        dialer: Arc<Dialer>,
        info: ExecutorInfo,
        offered: Vec<ProtocolVersion>,
    ) -> Self {
        Self { host, uplink, tokens, dialer, info, offered }
    }

    pub(crate) fn uplink(&self) -> &Uplink {
        &self.uplink
    }

    pub(crate) fn is_busy(&self) -> bool {
        self.host.is_busy()
    }

    /// Ends each lease that runs out, for as long as it is polled.
    pub(crate) fn watch_lease(&self) -> impl Future<Output = ()> + use<H> {
        let host = self.host.clone();
        let uplink = self.uplink.clone();
        async move {
            while uplink.check_running().is_ok() {
                host.enforce_lease();
                uplink.lease().next_look().await;
            }
        }
    }

    pub(crate) async fn token(&self) -> Result<Token> {
        self.dialer.in_time("getting a token", self.tokens.fetch(&self.dialer, &self.info)).await
    }

    pub(crate) async fn dial(&self, token: &Token) -> Result<Connection> {
        let token_life = token.lifetime().map(|lifetime| (Instant::now(), lifetime));
        let dialing = Box::pin(self.dialer.websocket(token.url(), token.secret(), &self.offered));
        let (socket, protocol) = self.dialer.in_time("connecting", dialing).await?;
        self.uplink.downloads()?.note_token(token);
        let peer = Peer::new("req_", self.uplink.request_timeout(), 1);
        peer.keep_to(&protocol);
        let driving = drive(socket, peer.clone(), self.host.clone(), None);
        #[allow(clippy::async_yields_async, reason = "the two ends of it are awaited apart")]
        let driver = tokio::spawn(async { tokio::spawn(driving.await) });
        Ok(Connection { peer, protocol, driver, token_life })
    }

    pub(crate) async fn register(
        &self,
        Connection { peer, protocol, .. }: &Connection,
        previous: Option<&ExecutorRegisterResult>,
    ) -> Result<ExecutorRegisterResult> {
        let declared = self.uplink.capabilities(Clone::clone);
        let list_version = self.uplink.list_version();
        let sessions = self.host.active_sessions();
        let environment_id = self.tokens.environment_id();
        let info = self.info.clone();
        let mut params =
            ExecutorRegisterParams::new(declared.clone(), environment_id, info, protocol.clone());
        let has_turns = peer.check_version(TurnStart::INFO).is_ok();
        if params.capabilities.agent.take_if(|_| !has_turns).is_some() {
            tracing::warn!("{protocol} has no agents, so ours gets no turns on this connection");
        }
        if previous.is_some() || !sessions.is_empty() {
            let mut resume = ExecutorResume::new().with_active_sessions(sessions);
            resume.executor_id = previous.map(|previous| previous.executor_id.clone());
            resume.last_connection_id = previous.map(|previous| previous.connection_id.clone());
            params = params.with_resume(resume);
        }
        // The harness's first request can follow at once, and must find the client online.
        let host = self.host.clone();
        let uplink = self.uplink.clone();
        let registered = peer.clone();
        let protocol = protocol.clone();
        let renewal = Renewal::sent_now(peer);
        let downloads = self.uplink.downloads()?;
        let go_online = move |result: &ExecutorRegisterResult| {
            downloads.note_executor_id(&result.executor_id);
            host.enforce_lease();
            uplink.lease().renew(renewal, millis_or(result.lease_ttl_ms, DEFAULT_LEASE));
            let offered = result.limits.as_ref().map(|limits| limits.max_inflight_requests);
            let in_flight = offered.filter(|limit| *limit > 0).unwrap_or(DEFAULT_IN_FLIGHT);
            // One is kept for the heartbeat.
            registered.set_places(usize::try_from(in_flight - 1).unwrap_or(usize::MAX).max(1));
            uplink.go_online(registered.clone(), protocol, result.drain, &declared);
            host.set_peer(has_turns.then_some(registered));
            if uplink.list_version() != list_version {
                uplink.register_anew();
            }
        };
        peer.call_then::<ExecutorRegister, _>(&params, Lane::Urgent, go_online).await
    }

    /// Keeps the connection alive until it has closed.
    pub(crate) async fn maintain(
        &self,
        connection: &Connection,
        registration: &ExecutorRegisterResult,
    ) {
        tokio::select! {
            biased;
            () = connection.peer.closed() => {}
            () = self.refresh_tokens(connection) => {}
            () = self.send_heartbeats(&connection.peer, registration) => {
                connection.peer.close(close::GOING_AWAY, "a heartbeat went unanswered");
            }
        }
    }

    pub(crate) fn go_offline(&self) {
        self.uplink.go_offline();
        self.host.set_peer(None);
    }

    async fn send_heartbeats(&self, peer: &Arc<Peer>, registration: &ExecutorRegisterResult) {
        let lease = self.uplink.lease();
        let mut last = Instant::now();
        loop {
            self.until_heartbeat(last, heartbeat_of(registration)).await;
            last = Instant::now();
            let sessions = self.host.active_sessions();
            let params = ExecutorHeartbeatParams::new(sessions, &registration.connection_id);
            let renewal = Renewal::sent_now(peer);
            match peer.call_then::<ExecutorHeartbeat, _>(&params, Lane::Urgent, |_| ()).await {
                Ok(result) => {
                    self.host.enforce_lease();
                    lease.renew(renewal, millis_or(result.lease_ttl_ms, lease.length()));
                    if result.drain {
                        self.uplink.drain();
                    }
                }
                Err(error) if error.kind() == ErrorKind::OutcomeUnknown => return,
                Err(error) => tracing::debug!(code = ?error.code(), "a heartbeat failed"),
            }
        }
    }

    async fn until_heartbeat(&self, last: Instant, interval: Duration) {
        let lease = self.uplink.lease().length();
        let due = last + interval.min(lease / 2);
        let step = lease / HEARTBEATS_PER_LEASE_WHILE_BUSY;
        let mut next = last;
        while next < due {
            next = (next + step).min(due);
            sleep_until(next).await;
            if self.host.is_busy() {
                return;
            }
        }
    }

    async fn refresh_tokens(&self, connection: &Connection) {
        let can_refresh = connection.peer.check_version(ExecutorTokenRefresh::INFO).is_ok();
        let mut life = connection.token_life.filter(|_| can_refresh);
        while let Some((issued, lifetime)) = life {
            sleep_until(issued + lifetime.mul_f64(0.7)).await;
            life = loop {
                let asked = Instant::now();
                let error = match self.swap_token(&connection.peer).await {
                    Ok(lifetime) => break lifetime.map(|lifetime| (asked, lifetime)),
                    Err(error) => error,
                };
                tracing::debug!(kind = ?error.kind(), code = ?error.code(), "token refresh failed");
                let left = (issued + lifetime).saturating_duration_since(Instant::now());
                let unsupported =
                    [Some(Code::METHOD_NOT_FOUND), Some(Code::CAPABILITY_UNAVAILABLE)];
                if unsupported.contains(&error.code()) || left < Duration::from_secs(2) {
                    break None;
                }
                sleep((left / 2).max(error.retry_after())).await;
            };
        }
        std::future::pending().await
    }

    async fn swap_token(&self, peer: &Peer) -> Result<Option<Duration>> {
        let token = self.token().await?;
        peer.call::<ExecutorTokenRefresh>(&ExecutorTokenRefreshParams::new(token.secret())).await?;
        self.uplink.downloads()?.note_token(&token);
        Ok(token.lifetime())
    }
}
