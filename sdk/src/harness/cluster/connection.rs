//! One executor's socket, and what it has said of itself.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use futures_util::future::OptionFuture;

use super::presence::Presence;
use crate::error::Result;
use crate::harness::ledger::state::Caller;
use crate::protocol::methods::{Method, SessionClose};
use crate::protocol::types::{Capabilities, ExecutorInfo, SessionCloseParams};
use crate::rpc::{Closed, Peer, close};
use crate::support::lock;

pub(crate) struct Connection {
    executor_id: Arc<str>,
    peer: Arc<Peer>,
    protocol: &'static str,
    /// An update can come before the registration is answered.
    capabilities: Mutex<Arc<Capabilities>>,
    registration: OnceLock<Registration>,
    is_draining: AtomicBool,
    has_left: AtomicBool,
}

struct Registration {
    generation: u64,
    info: Arc<ExecutorInfo>,
    /// The sessions that it resumed, as keyed hashes, since idle ones can be many.
    resumed: HashSet<u64>,
    hasher: RandomState,
}

impl Connection {
    pub(crate) fn new(executor_id: Arc<str>, peer: Arc<Peer>, protocol: &'static str) -> Self {
        let (capabilities, registration, is_draining, has_left) = Default::default();
        Self { executor_id, peer, protocol, capabilities, registration, is_draining, has_left }
    }

    pub(crate) fn register(&self, generation: u64, info: ExecutorInfo, resumed: &[String]) {
        let hasher = RandomState::new();
        let resumed = resumed.iter().map(|id| hasher.hash_one(id.as_str())).collect();
        let _ =
            self.registration.set(Registration { generation, info: info.into(), resumed, hasher });
    }

    pub(crate) fn executor_id(&self) -> &Arc<str> {
        &self.executor_id
    }

    pub(crate) fn peer(&self) -> &Peer {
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
            protocol: self.protocol.into(),
            info: registration.info.clone(),
            capabilities: lock(&self.capabilities).clone(),
            is_draining: self.is_draining(),
        })
    }

    pub(crate) fn generation(&self) -> u64 {
        self.registration.get().map_or(0, |registration| registration.generation)
    }

    pub(crate) fn caller(&self, session_id: &str) -> Caller<'_> {
        let resumed = self.registration.get().filter(|it| !it.resumed.is_empty());
        let listed_session =
            resumed.is_some_and(|it| it.resumed.contains(&it.hasher.hash_one(session_id)));
        Caller { executor_id: &self.executor_id, generation: self.generation(), listed_session }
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
    pub(crate) fn withdraw(&self, session_id: &str) -> impl Future<Output = Result<()>> + use<> {
        let close =
            || self.peer.call::<SessionClose>(&SessionCloseParams::new("withdrawn", session_id));
        let closing = SessionClose::INFO.exists_in(self.protocol).then(close);
        async { OptionFuture::from(closing).await.transpose().map(drop) }
    }

    pub(crate) fn close_as_drained(&self) {
        self.peer.close(close::DRAINED, "drained");
    }

    pub(crate) fn close_as_replaced(&self) {
        self.peer.close(close::REPLACED, "replaced by a newer connection");
    }

    /// Whether nobody should wait a lease for the executor's return.
    pub(crate) fn is_lease_spent(&self) -> bool {
        self.has_left.load(Ordering::Relaxed)
            || self.peer.how_closed() == Some(Closed::for_silence())
    }
}
