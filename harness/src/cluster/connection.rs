//! One executor's socket, and what it has said of itself.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use bma_executor_protocol::methods::{Method, SessionClose};
use bma_executor_protocol::types::{Capabilities, ExecutorInfo, SessionCloseParams};
use bma_executor_rpc::close::{self, Closed};
use bma_executor_rpc::ids::new_id;
use bma_executor_rpc::sync::{lock, until};
use bma_executor_rpc::{Peer, Result};
use futures_util::future::OptionFuture;
use tokio::sync::Notify;

use super::presence::Presence;
use crate::ledger::owner::Caller;

pub(crate) struct Connection {
    executor_id: Arc<str>,
    peer: Arc<Peer>,
    protocol: &'static str,
    /// An update can come before the registration is answered.
    capabilities: Mutex<Arc<Capabilities>>,
    registration: OnceLock<Registration>,
    is_draining: AtomicBool,
    has_left: AtomicBool,
    lease: Duration,
    /// By session: the answers and inputs that are on their way.
    attempts_in_flight: Mutex<BTreeMap<String, Vec<Arc<str>>>>,
    /// The sessions in which one of those has failed.
    to_redeliver: Mutex<BTreeSet<String>>,
    on_failed_delivery: Notify,
    on_notice: Notify,
}

/// An attempt counts as in flight until this is dropped.
pub(crate) struct InFlight {
    connection: Arc<Connection>,
    session_id: String,
    attempt: Arc<str>,
}

/// The process behind a registration. A connection's id names it, and an executor that has not
/// restarted gives its last id back.
pub(crate) fn process_of(last_connection_id: Option<&str>) -> u64 {
    let named = last_connection_id.and_then(|id| id.strip_prefix("conn_")?.split_once('_'));
    named
        .and_then(|(process, _)| u64::from_str_radix(process, 16).ok())
        .unwrap_or_else(rand::random)
}

struct Registration {
    generation: u64,
    process: u64,
    info: Arc<ExecutorInfo>,
    /// The sessions that it resumed, as keyed hashes, since idle ones can be many.
    resumed: HashSet<u64>,
    hasher: RandomState,
}

impl Connection {
    pub(crate) fn new(
        executor_id: Arc<str>,
        peer: Arc<Peer>,
        protocol: &'static str,
        lease: Duration,
    ) -> Self {
        Self {
            executor_id,
            peer,
            protocol,
            capabilities: Mutex::default(),
            registration: OnceLock::new(),
            is_draining: AtomicBool::new(false),
            has_left: AtomicBool::new(false),
            lease,
            attempts_in_flight: Mutex::default(),
            to_redeliver: Mutex::default(),
            on_failed_delivery: Notify::new(),
            on_notice: Notify::new(),
        }
    }

    pub(crate) fn register(
        &self,
        generation: u64,
        process: u64,
        info: ExecutorInfo,
        resumed: &[String],
    ) {
        let hasher = RandomState::new();
        let resumed = resumed.iter().map(|id| hasher.hash_one(id.as_str())).collect();
        let _ = self.registration.set(Registration {
            generation,
            process,
            info: info.into(),
            resumed,
            hasher,
        });
    }

    pub(crate) fn executor_id(&self) -> &Arc<str> {
        &self.executor_id
    }

    pub(crate) fn peer(&self) -> &Arc<Peer> {
        &self.peer
    }

    pub(crate) fn protocol(&self) -> &'static str {
        self.protocol
    }

    pub(crate) fn declare(&self, capabilities: Capabilities) {
        *lock(&self.capabilities) = capabilities.into();
    }

    pub(crate) fn is_registered(&self) -> bool {
        self.registration.get().is_some()
    }

    /// `None` until it is registered.
    pub(crate) fn presence(&self) -> Option<Presence> {
        self.registration.get().map(|registration| Presence {
            generation: registration.generation,
            process: registration.process,
            protocol: self.protocol.into(),
            info: registration.info.clone(),
            capabilities: lock(&self.capabilities).clone(),
            is_draining: self.is_draining(),
        })
    }

    pub(crate) fn generation(&self) -> u64 {
        self.registration.get().map_or(0, |registration| registration.generation)
    }

    pub(crate) fn process(&self) -> u64 {
        self.registration.get().map_or(0, |registration| registration.process)
    }

    /// An id for the executor to know this connection by, which [`process_of`] reads.
    pub(crate) fn make_id(&self) -> String {
        new_id(&format!("conn_{:x}", self.process()))
    }

    pub(crate) fn launch(self: &Arc<Self>, session_id: &str, attempt: &str) -> InFlight {
        lock(&self.attempts_in_flight)
            .entry(session_id.to_owned())
            .or_default()
            .push(attempt.into());
        InFlight {
            connection: self.clone(),
            session_id: session_id.to_owned(),
            attempt: attempt.into(),
        }
    }

    pub(crate) fn attempts_in_flight(&self, session_id: &str) -> Vec<Arc<str>> {
        lock(&self.attempts_in_flight).get(session_id).cloned().unwrap_or_default()
    }

    pub(crate) fn ask_for_redelivery(&self, session_id: &str) {
        lock(&self.to_redeliver).insert(session_id.to_owned());
        self.on_failed_delivery.notify_waiters();
    }

    /// Waits until there are any.
    pub(crate) async fn take_sessions_to_redeliver(&self) -> BTreeSet<String> {
        until(&self.on_failed_delivery, || !lock(&self.to_redeliver).is_empty()).await;
        std::mem::take(&mut lock(&self.to_redeliver))
    }

    /// Rung when the executor's queue of notices has grown.
    pub(crate) fn on_notice(&self) -> &Notify {
        &self.on_notice
    }

    pub(crate) fn caller(&self, session_id: &str) -> Caller<'_> {
        let resumed = self.registration.get().filter(|it| !it.resumed.is_empty());
        let listed_session =
            resumed.is_some_and(|it| it.resumed.contains(&it.hasher.hash_one(session_id)));
        Caller {
            executor_id: &self.executor_id,
            generation: self.generation(),
            listed_session,
            process: self.process(),
            lease: self.lease,
        }
    }

    pub(crate) fn drain(&self) {
        self.is_draining.store(true, Ordering::Relaxed);
    }

    pub(crate) fn is_draining(&self) -> bool {
        self.is_draining.load(Ordering::Relaxed)
    }

    /// Either end has said `executor.close`.
    pub(crate) fn close_for_good(&self) {
        self.has_left.store(true, Ordering::Relaxed);
        self.peer.close(close::NORMAL, "");
    }

    /// Has the executor free a session that is no longer its own. It is on its way when this returns.
    pub(crate) fn withdraw(
        &self,
        session_id: &str,
        reason: &str,
    ) -> impl Future<Output = Result<()>> + use<> {
        let close = || self.peer.call::<SessionClose>(&SessionCloseParams::new(reason, session_id));
        let closing = SessionClose::INFO.exists_in(self.protocol).then(close);
        async { OptionFuture::from(closing).await.transpose().map(drop) }
    }

    pub(crate) fn close_as_drained(&self) {
        self.peer.close(close::DRAINED, "drained");
    }

    pub(crate) fn close_as_replaced(&self) {
        self.peer.close(close::REPLACED, "replaced by a newer connection");
    }

    pub(crate) fn has_left(&self) -> bool {
        self.has_left.load(Ordering::Relaxed)
    }

    /// Whether nobody should wait a lease for the executor's return.
    pub(crate) fn is_lease_spent(&self) -> bool {
        self.has_left() || self.peer.how_closed() == Some(Closed::for_silence())
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        let mut by_session = lock(&self.connection.attempts_in_flight);
        if let Some(attempts) = by_session.get_mut(&self.session_id) {
            attempts.retain(|attempt| *attempt != self.attempt);
            if attempts.is_empty() {
                by_session.remove(&self.session_id);
            }
        }
    }
}
