//! One connection, from its token to its close: register, heartbeats, token refresh.

use std::convert::Infallible;
use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::dial::{Dialer, PROTOCOL};
use super::network::offline;
use super::requests::Requests;
use super::state::{Admission, Shared};
use super::token::{DynTokenSource, Token};
use super::{ClientHandle, ConnectionState};
use crate::protocol::methods::{
    ExecutorCapabilitiesUpdate, ExecutorHeartbeat, ExecutorRegister, ExecutorTokenRefresh,
};
use crate::protocol::types::{
    Capabilities, ExecutorCapabilitiesUpdateParams, ExecutorHeartbeatParams, ExecutorInfo,
    ExecutorRegisterParams, ExecutorRegisterResult, ExecutorResume, ExecutorTokenRefreshParams,
    JsonRpcErrorCode as Code,
};
use crate::rpc::{Lane, Peer, Routes, close, drive};
use crate::support::bounded;
use crate::{ErrorKind, Result};

const DEFAULT_IN_FLIGHT: i64 = 8;
const DEFAULT_HEARTBEAT: Duration = Duration::from_secs(15);
const DEFAULT_LEASE: Duration = Duration::from_secs(60);

/// What it takes to connect, and stays the same from one connection to the next.
pub(super) struct Connector {
    pub(super) shared: Arc<Shared>,
    pub(super) tokens: Box<dyn DynTokenSource>,
    pub(super) dialer: Dialer,
    pub(super) info: ExecutorInfo,
    pub(super) environment_id: String,
    pub(super) routes: Arc<Routes<ClientHandle>>,
}

/// An open socket. Dropping it closes the socket without waiting.
pub(super) struct Connection {
    pub(super) peer: Arc<Peer>,
    /// Ends when the last frames are handed over.
    pub(super) task: JoinHandle<()>,
    /// Ends when every request on it has its answer or its failure.
    pub(super) settled: oneshot::Receiver<Infallible>,
    /// The reason of the harness's `executor.close`.
    pub(super) goodbye: oneshot::Receiver<String>,
    token_life: Option<(Instant, Duration)>,
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.peer.close(close::GOING_AWAY, "");
    }
}

pub(super) struct Registration {
    pub(super) executor_id: String,
    pub(super) connection_id: String,
    pub(super) heartbeat: Duration,
    pub(super) lease: Duration,
}

fn millis_or(millis: i64, default: Duration) -> Duration {
    let positive = u64::try_from(millis).ok().filter(|millis| *millis > 0);
    positive.map_or(default, |millis| bounded(Duration::from_millis(millis)))
}

impl Connector {
    fn request_timeout(&self) -> Duration {
        self.shared.lock().limits.request_timeout
    }

    async fn in_time<T>(&self, step: &str, work: impl Future<Output = Result<T>>) -> Result<T> {
        let limit = self.request_timeout();
        let late = |_| Err(offline(step, format_args!("no answer within {limit:?}")));
        timeout(limit, work).await.unwrap_or_else(late)
    }

    pub(super) async fn token(&self) -> Result<Token> {
        self.in_time("getting a token", self.tokens.fetch(&self.dialer, &self.info)).await
    }

    pub(super) async fn dial(&self, token: &Token) -> Result<Connection> {
        let token_life = token.lifetime.map(|lifetime| (Instant::now(), lifetime));
        let dialing = Box::pin(self.dialer.websocket(&token.url, &token.secret));
        let socket = self.in_time("connecting", dialing).await?;
        let peer = Peer::new("req_", self.request_timeout(), 1);
        let (on_goodbye, goodbye) = oneshot::channel();
        let (on_settled, settled) = oneshot::channel();
        let requests =
            Requests::new(self.shared.clone(), peer.clone(), self.routes.clone(), on_goodbye);
        let driving = drive(socket, peer.clone(), requests, None);
        let task = tokio::spawn(async {
            let hanging_up = driving.await;
            drop(on_settled);
            hanging_up.await;
        });
        Ok(Connection { peer, task, settled, goodbye, token_life })
    }

    pub(super) async fn register(
        &self,
        peer: &Arc<Peer>,
        previous: Option<&Registration>,
    ) -> Result<Registration> {
        let (capabilities, sessions) = {
            let state = self.shared.lock();
            (state.capabilities.clone(), state.active_sessions())
        };
        let info = self.info.clone();
        let mut params =
            ExecutorRegisterParams::new(capabilities.clone(), &self.environment_id, info, PROTOCOL);
        if previous.is_some() || !sessions.is_empty() {
            let mut resume = ExecutorResume::new().with_active_sessions(sessions);
            resume.executor_id = previous.map(|previous| previous.executor_id.clone());
            resume.last_connection_id = previous.map(|previous| previous.connection_id.clone());
            params = params.with_resume(resume);
        }
        // The harness's first request can follow at once, and must find the client online.
        let (shared, registered) = (self.shared.clone(), peer.clone());
        let go_online = move |result: Result<ExecutorRegisterResult>| {
            result.inspect(|result| shared.go_online(registered, result, &capabilities))
        };
        let result =
            peer.call_then::<ExecutorRegister, _>(&params, Lane::Urgent, go_online).await?;
        Ok(Registration {
            heartbeat: millis_or(result.heartbeat_interval_ms, DEFAULT_HEARTBEAT),
            lease: millis_or(result.lease_ttl_ms, DEFAULT_LEASE),
            executor_id: result.executor_id,
            connection_id: result.connection_id,
        })
    }

    /// Keeps the connection alive, and returns when it has closed.
    pub(super) async fn maintain(&self, connection: &Connection, registration: &mut Registration) {
        tokio::select! {
            biased;
            () = connection.peer.closed() => {}
            () = self.send_heartbeats(&connection.peer, registration) => {
                connection.peer.close(close::GOING_AWAY, "a heartbeat went unanswered");
            }
            never = async {
                self.refresh_tokens(connection).await;
                pending::<Infallible>().await
            } => match never {},
        }
    }

    async fn send_heartbeats(&self, peer: &Peer, registration: &mut Registration) {
        let mut due = Instant::now();
        loop {
            due = (due + registration.heartbeat).max(Instant::now());
            sleep_until(due).await;
            let sessions = self.shared.lock().active_sessions();
            let params = ExecutorHeartbeatParams::new(sessions, &registration.connection_id);
            match peer
                .call_then::<ExecutorHeartbeat, _>(&params, Lane::Urgent, |result| result)
                .await
            {
                Ok(result) => {
                    registration.lease = millis_or(result.lease_ttl_ms, registration.lease);
                    if result.drain {
                        self.shared.start_draining();
                    }
                }
                Err(error) if error.kind() == ErrorKind::OutcomeUnknown => return,
                Err(error) => tracing::debug!(code = ?error.code(), "a heartbeat failed"),
            }
        }
    }

    async fn refresh_tokens(&self, connection: &Connection) {
        let mut life = connection.token_life;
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
    }

    async fn swap_token(&self, peer: &Peer) -> Result<Option<Duration>> {
        let token = self.token().await?;
        peer.call::<ExecutorTokenRefresh>(&ExecutorTokenRefreshParams::new(token.secret)).await?;
        Ok(token.lifetime)
    }
}

impl Shared {
    fn go_online(
        self: &Arc<Self>,
        peer: Arc<Peer>,
        result: &ExecutorRegisterResult,
        declared: &Capabilities,
    ) {
        let offered = result.limits.as_ref().map(|limits| limits.max_inflight_requests);
        let in_flight = offered.filter(|limit| *limit > 0).unwrap_or(DEFAULT_IN_FLIGHT);
        // One is kept for the heartbeat.
        peer.set_places(usize::try_from(in_flight - 1).unwrap_or(usize::MAX).max(1));
        let state = &mut *self.lock();
        state.admission = match state.admission {
            Admission::Stopped => return,
            Admission::Open | Admission::Draining if result.drain => Admission::Draining,
            Admission::Open | Admission::Draining => Admission::Open,
            shutting_down => shutting_down,
        };
        if state.capabilities != *declared {
            let changed = ExecutorCapabilitiesUpdateParams::new(state.capabilities.clone());
            peer.notify::<ExecutorCapabilitiesUpdate>(&changed);
        }
        state.peer = Some(peer);
        self.online.notify_waiters();
        self.pump_all(state);
        self.connection.send_replace(match state.admission {
            Admission::Open => ConnectionState::Connected,
            _ => ConnectionState::Draining,
        });
    }

    pub(super) fn go_offline(&self) {
        let mut state = self.lock();
        if state.peer.take().is_some() {
            state.drop_held_deltas();
            self.connection.send_replace(ConnectionState::Reconnecting);
        }
    }
}
