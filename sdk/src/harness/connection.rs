//! One executor's socket, from the upgrade to the end of its lease.

use std::collections::HashSet;
use std::future::pending;
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tracing::Instrument;

use super::hub::Hub;
use super::lease::ROUNDS_PER_LEASE;
use super::ledger::Caller;
use super::platform::Notice;
use super::requests::{MAX_IN_FLIGHT, Requests};
use super::{Executor, Identity};
use crate::protocol::types::{
    Capabilities, ExecutorInfo, ExecutorRegisterParams, ExecutorRegisterResult,
    JsonRpcErrorCode as Code, Limits, ProtocolVersion,
};
use crate::rpc::{Closed, Peer, Reply, Socket, close, drive};
use crate::support::{lock, new_id, timestamp_in};
use crate::{Error, Result};

const REGISTER_TIMEOUT: Duration = Duration::from_secs(10);

/// A registered connection.
pub(super) struct Connection {
    pub(super) executor_id: Arc<str>,
    pub(super) generation: u64,
    pub(super) peer: Arc<Peer>,
    pub(super) protocol: ProtocolVersion,
    pub(super) info: ExecutorInfo,
    pub(super) capabilities: Declared,
    pub(super) is_draining: AtomicBool,
    pub(super) has_left: AtomicBool,
    pub(super) token_expiry: watch::Sender<Option<Instant>>,
    /// The sessions that it resumed, as keyed hashes, since idle ones can be many.
    resumed: HashSet<u64>,
    hasher: RandomState,
}

impl Connection {
    pub(super) fn caller(&self, session_id: &str) -> Caller<'_> {
        let listed_session =
            !self.resumed.is_empty() && self.resumed.contains(&self.hasher.hash_one(session_id));
        Caller { executor_id: &self.executor_id, generation: self.generation, listed_session }
    }

    async fn token_expired(&self) {
        let mut expiry = self.token_expiry.subscribe();
        loop {
            let due = *expiry.borrow_and_update();
            tokio::select! {
                biased;
                () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => return,
                _ = expiry.changed() => {}
            }
        }
    }
}

/// A socket's `executor.register`, on its way from the socket's reader to [`Hub::serve_socket`].
pub(super) type Registering =
    (ExecutorRegisterParams, Declared, Reply, oneshot::Sender<Arc<Connection>>);

/// What an executor declares. An update can come before its registration is answered.
pub(super) type Declared = Arc<Mutex<Capabilities>>;

impl Hub {
    pub(super) async fn serve_socket(
        self: Arc<Self>,
        socket: Socket,
        identity: Identity,
        protocol: ProtocolVersion,
    ) {
        self.start_upkeep();
        let span = tracing::info_span!("executor", executor_id = ?identity.executor_id);
        let peer = Peer::new("h_", self.settings.request_timeout, MAX_IN_FLIGHT);
        let (on_register, registering) = oneshot::channel();
        let requests = Requests::new(self.clone(), peer.clone(), on_register);
        let driving = drive(socket, peer.clone(), requests, Some(self.settings.lease));
        // A task of its own, so that a frame wakes nothing but the driver.
        let driver = tokio::spawn(async { driving.await.await }.instrument(span.clone()));

        let mut registered = None;
        let attend = async {
            let Ok(Ok(registering)) = timeout(REGISTER_TIMEOUT, registering).await else {
                return peer.close(close::POLICY, "executor.register did not come in time");
            };
            let Some(connection) = self.register(&peer, &identity, protocol, registering).await
            else {
                return;
            };
            let connection = registered.insert(connection);
            let review = async {
                self.review_sessions(connection).await;
                pending::<()>().await;
            };
            tokio::select! {
                biased;
                () = review => {}
                () = self.keep_lease(connection) => {}
                () = connection.token_expired() => peer.close(close::TOKEN_EXPIRED, "token expired"),
            }
        };
        tokio::select! {
            biased;
            () = self.stopped() => peer.close(close::GOING_AWAY, "the harness is shutting down"),
            () = peer.closed() => {}
            () = Box::pin(attend.instrument(span)) => {}
        }
        if let Some(connection) = registered {
            self.unregister(&connection);
        }
        let _ = driver.await;
    }

    async fn register(
        self: &Arc<Self>,
        peer: &Arc<Peer>,
        identity: &Identity,
        protocol: ProtocolVersion,
        (params, capabilities, reply, on_registered): Registering,
    ) -> Option<Arc<Connection>> {
        let executor_id = &identity.executor_id;
        let generation = match self.admit(executor_id, &protocol, &params).await {
            Ok(generation) => generation,
            Err(error) => {
                reply.fail(&error);
                let is_protocol = error.code() == Some(Code::UNSUPPORTED_PROTOCOL);
                let code = if is_protocol { close::UNSUPPORTED_PROTOCOL } else { close::REFUSED };
                peer.close(code, "registration failed");
                return None;
            }
        };
        let hasher = RandomState::new();
        let resumed = params.resume.and_then(|resume| resume.active_sessions).unwrap_or_default();
        let connection = Arc::new(Connection {
            executor_id: executor_id.clone(),
            generation,
            peer: peer.clone(),
            protocol,
            info: params.executor,
            capabilities,
            is_draining: AtomicBool::new(false),
            has_left: AtomicBool::new(false),
            token_expiry: watch::Sender::new(identity.lifetime.map(|life| Instant::now() + life)),
            resumed: resumed.iter().map(|id| hasher.hash_one(id.as_str())).collect(),
            hasher,
        });
        {
            // Under the lock, so that no call to the executor goes out ahead of this answer.
            let mut connections = lock(&self.connections);
            let replace = |old: &Connection| {
                old.peer.close(close::REPLACED, "replaced by a newer connection")
            };
            if connections.get(executor_id).is_some_and(|other| other.generation > generation) {
                replace(&connection);
                return None;
            }
            let _ = on_registered.send(connection.clone());
            reply.ok(&self.registration_result(&connection));
            connections.insert(executor_id.clone(), connection.clone()).inspect(|old| replace(old));
        }
        tracing::info!(generation, "registered");
        self.platform.tell(Notice::Registered(&Executor::new(self, executor_id)));
        self.registered.notify_waiters();
        Some(connection)
    }

    async fn admit(
        &self,
        executor_id: &str,
        protocol: &ProtocolVersion,
        params: &ExecutorRegisterParams,
    ) -> Result<u64> {
        let claimed = params.resume.as_ref().and_then(|resume| resume.executor_id.as_deref());
        if params.protocol != *protocol {
            Err(Error::refused(
                Code::UNSUPPORTED_PROTOCOL,
                format!("this socket speaks {protocol}"),
            ))
        } else if claimed.is_some_and(|claimed| !claimed.is_empty() && claimed != executor_id) {
            Err(Error::refused(Code::FORBIDDEN, "resume names an executor that is not the token's"))
        } else {
            self.take_lease(executor_id).await.map_err(super::requests::without_details)
        }
    }

    fn registration_result(&self, connection: &Connection) -> ExecutorRegisterResult {
        let frame_bytes = i64::try_from(self.settings.max_frame_bytes).unwrap_or(i64::MAX);
        // All but the requests in flight concern tools that an application would serve itself.
        let limits = Limits::new(frame_bytes, 4, MAX_IN_FLIGHT as i64, 1 << 20, 1 << 16, 16);
        let result = ExecutorRegisterResult::new(
            new_id("conn"),
            false,
            &*connection.executor_id,
            millis(self.settings.heartbeat),
            millis(self.settings.lease),
            i64::try_from(self.settings.max_request_bytes).unwrap_or(i64::MAX),
            frame_bytes,
            timestamp_in(Duration::ZERO),
        );
        result.with_limits(limits).with_protocol(connection.protocol.clone())
    }

    fn unregister(self: &Arc<Self>, connection: &Arc<Connection>) {
        let mut connections = lock(&self.connections);
        let Connection { executor_id, generation, peer, has_left, .. } = &**connection;
        if connections.get(executor_id).is_none_or(|current| !Arc::ptr_eq(current, connection)) {
            return;
        }
        connections.remove(executor_id);
        let is_spent =
            has_left.load(Ordering::Relaxed) || peer.how_closed() == Some(Closed::for_silence());
        let (rounds, round) = (if is_spent { 0 } else { ROUNDS_PER_LEASE }, self.round());
        let (hub, executor_id, generation) = (self.clone(), executor_id.clone(), *generation);
        self.spawn(async move {
            for _ in 0..rounds {
                sleep(round).await;
            }
            // If the store fails, the sweep does it later.
            let _ = hub.expire(&executor_id, generation).await;
        });
    }
}

pub(super) fn millis(duration: Duration) -> i64 {
    duration.as_millis().try_into().unwrap_or(i64::MAX)
}
