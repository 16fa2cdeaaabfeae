//! The connected executors, and all that calls to them need.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use bma_executor_rpc::Result;
use bma_executor_rpc::sync::{Counter, lock, until};
use tokio::sync::Notify;

#[cfg(feature = "tools")]
use super::assignments::Assignments;
use super::connection::Connection;
use super::fleet::Fleet;
use super::leases::{Leases, Sightings};
use super::line::{Line, Place};
use super::messages::RelayMessage;
use super::presence::Presence;
use super::supply::Supplier;
use crate::log::feed;
use crate::log::logs::Logs;
use crate::log::timing::Timer;
use crate::tasks::stopped;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Settings {
    pub(crate) heartbeat: Duration,
    pub(crate) lease: Duration,
    pub(crate) request_timeout: Duration,
    pub(crate) max_frame_bytes: usize,
    pub(crate) max_request_bytes: usize,
    pub(crate) feed_retention: Duration,
}

/// Who holds an executor's socket.
pub(crate) enum Holder {
    This(Arc<Connection>),
    Other(u64),
}

pub(crate) struct Members {
    /// Those of this process. Others are told of each change under this lock, and so in order.
    connections: Mutex<BTreeMap<Arc<str>, Arc<Connection>>>,
    fleet: Arc<Fleet>,
    refusals: Counter,
    on_chance_to_resume: Arc<Notify>,
    #[cfg(feature = "tools")]
    assignments: Assignments,
    line: Arc<Line>,
    supplier: OnceLock<Box<dyn Supplier>>,
    time_to_first_event: Timer,
    time_to_ack: Timer,
    leases: Leases,
    logs: Arc<Logs>,
    settings: Settings,
}

impl Members {
    pub(crate) fn new(logs: Arc<Logs>, settings: Settings) -> Arc<Self> {
        let leases = Leases::new(logs.clone(), settings.lease);
        let members = Arc::new(Self {
            connections: Default::default(),
            fleet: Default::default(),
            refusals: Default::default(),
            on_chance_to_resume: Arc::default(),
            #[cfg(feature = "tools")]
            assignments: Assignments::default(),
            line: Arc::default(),
            supplier: OnceLock::new(),
            time_to_first_event: Timer::default(),
            time_to_ack: Timer::default(),
            leases,
            logs,
            settings,
        });
        members.logs.tasks().spawn(keep_sweeping(Arc::downgrade(&members)));
        members
    }

    pub(crate) fn logs(&self) -> &Arc<Logs> {
        &self.logs
    }

    pub(crate) fn fleet(&self) -> &Arc<Fleet> {
        &self.fleet
    }

    #[cfg(feature = "tools")]
    pub(crate) fn assignments(&self) -> &Assignments {
        &self.assignments
    }

    pub(crate) fn refusals(&self) -> &Counter {
        &self.refusals
    }

    /// Rung when a waiting turn and an executor of this process may have come to fit.
    pub(crate) fn on_chance_to_resume(&self) -> &Arc<Notify> {
        &self.on_chance_to_resume
    }

    pub(crate) fn line(&self) -> &Line {
        &self.line
    }

    /// For a message that came at this time.
    pub(crate) fn place_in_line(&self, came_at: u64) -> Place {
        self.line.place(came_at, self.logs.storage().on_change())
    }

    /// Set once, just after this was made, since the supplier looks executors up here.
    pub(crate) fn supplier(&self) -> &OnceLock<Box<dyn Supplier>> {
        &self.supplier
    }

    pub(crate) fn time_to_first_event(&self) -> &Timer {
        &self.time_to_first_event
    }

    pub(crate) fn time_to_ack(&self) -> &Timer {
        &self.time_to_ack
    }

    pub(crate) fn leases(&self) -> &Leases {
        &self.leases
    }

    pub(crate) fn settings(&self) -> &Settings {
        &self.settings
    }

    pub(crate) fn get(&self, executor_id: &str) -> Option<Arc<Connection>> {
        lock(&self.connections).get(executor_id).cloned()
    }

    /// Sorted by id.
    pub(crate) fn all(&self) -> Vec<Arc<Connection>> {
        lock(&self.connections).values().cloned().collect()
    }

    /// In any process.
    pub(crate) fn ids(&self) -> BTreeSet<Arc<str>> {
        let mut ids = self.fleet.executor_ids();
        ids.retain(|id| self.fleet.locate(id).is_some());
        ids.extend(lock(&self.connections).keys().cloned());
        ids
    }

    /// Its newest connection, in any process.
    pub(crate) fn locate(&self, executor_id: &str) -> Option<(Holder, Presence)> {
        let here =
            self.get(executor_id).and_then(|it| Some((Holder::This(it.clone()), it.presence()?)));
        let elsewhere = self.fleet.locate(executor_id).map(|(peer, it)| (Holder::Other(peer), it));
        elsewhere.into_iter().chain(here).max_by_key(|(_, presence)| presence.generation)
    }

    /// Just after the start, waits to hear of this executor from another process, or of all.
    pub(crate) async fn introductions(&self, executor_id: Option<&str>) -> Result<()> {
        let is_found = || executor_id.is_some_and(|id| self.locate(id).is_some());
        self.wait_until(|| self.fleet.is_known() || is_found()).await
    }

    pub(crate) async fn wait_for(&self, executor_id: &str) -> Result<()> {
        self.wait_until(|| self.locate(executor_id).is_some()).await
    }

    async fn wait_until(&self, holds: impl Fn() -> bool) -> Result<()> {
        self.logs.tasks().start_waiting();
        tokio::select! {
            biased;
            () = until(self.fleet.on_change(), holds) => Ok(()),
            () = self.logs.tasks().stopped() => Err(stopped()),
        }
    }

    /// Says whether it is the executor's newest connection, and closes the other. No call to the
    /// executor goes out ahead of what `greet` sends.
    pub(crate) fn join(&self, connection: &Arc<Connection>, greet: impl FnOnce()) -> bool {
        let mut connections = lock(&self.connections);
        let id = connection.executor_id();
        if connections.get(id).is_some_and(|other| other.generation() > connection.generation()) {
            connection.close_as_replaced();
            return false;
        }
        greet();
        if let Some(old) = connections.insert(id.clone(), connection.clone()) {
            old.close_as_replaced();
        }
        self.fleet.post_to_all(|| RelayMessage::Executor(id.clone(), connection.presence()));
        self.fleet.on_change().notify_waiters();
        self.line.wake_all();
        self.on_chance_to_resume.notify_one();
        true
    }

    /// Tells the other processes that its capabilities have changed, or that it drains.
    pub(crate) fn announce(&self, executor_id: &Arc<str>) {
        self.line.wake_all();
        if let Some(connection) = lock(&self.connections).get(executor_id) {
            self.fleet
                .post_to_all(|| RelayMessage::Executor(executor_id.clone(), connection.presence()));
        }
    }

    pub(crate) fn introduce_to(&self, peer: u64) {
        for (id, connection) in &*lock(&self.connections) {
            self.fleet.post(peer, &RelayMessage::Executor(id.clone(), connection.presence()));
        }
        self.fleet.post(peer, &RelayMessage::AllTold);
    }

    pub(crate) fn leave(&self, connection: &Arc<Connection>) {
        let mut connections = lock(&self.connections);
        let id = connection.executor_id();
        if connections.get(id).is_some_and(|current| Arc::ptr_eq(current, connection)) {
            connections.remove(id);
            self.fleet.post_to_all(|| RelayMessage::Executor(id.clone(), None));
            self.fleet.on_change().notify_waiters();
            self.line.wake_all();
            self.logs.tasks().spawn(self.leases.clone().run_out(connection.clone()));
        }
    }
}

async fn keep_sweeping(members: Weak<Members>) {
    let mut seen = Sightings::new();
    while let Some(members) = members.upgrade() {
        // If the store fails, nobody could renew a lease either, so every lease starts over.
        let claimed = members.fleet.executor_ids();
        seen = members
            .leases
            .sweep(&seen, claimed, |id| members.get(id).is_some())
            .await
            .unwrap_or_default();
        let lapsed = seen.iter().filter_map(|(id, it)| Some((id.clone(), it.lapsed_generation()?)));
        members.fleet.set_lapsed(lapsed.collect());
        let _ = members.logs.erase_buried().await;
        let _ = feed::prune(members.logs.storage(), members.settings.feed_retention).await;
        members.logs.forget_unused();
        let pause = members.leases.round();
        drop(members);
        tokio::time::sleep(pause).await;
    }
}
