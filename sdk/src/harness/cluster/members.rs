//! The executors whose sockets this process holds, and all that calls to them need.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use tokio::sync::Notify;

use super::connection::Connection;
use super::leases::{Leases, Sightings};
use crate::error::Result;
use crate::harness::log::logs::Logs;
use crate::harness::tasks::stopped;
use crate::support::{lock, until};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Settings {
    pub(crate) heartbeat: Duration,
    pub(crate) lease: Duration,
    pub(crate) request_timeout: Duration,
    pub(crate) max_frame_bytes: usize,
    pub(crate) max_request_bytes: usize,
}

pub(crate) struct Members {
    connections: Mutex<BTreeMap<Arc<str>, Arc<Connection>>>,
    on_join: Notify,
    leases: Leases,
    logs: Arc<Logs>,
    settings: Settings,
}

impl Members {
    pub(crate) fn new(logs: Arc<Logs>, settings: Settings) -> Arc<Self> {
        let ((connections, on_join), leases) =
            (Default::default(), Leases::new(logs.clone(), settings.lease));
        let members = Arc::new(Self { connections, on_join, leases, logs, settings });
        members.logs.tasks().spawn(keep_sweeping(Arc::downgrade(&members)));
        members
    }

    pub(crate) fn logs(&self) -> &Arc<Logs> {
        &self.logs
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

    pub(crate) async fn wait_for(&self, executor_id: &str) -> Result<()> {
        tokio::select! {
            biased;
            () = until(&self.on_join, || self.get(executor_id).is_some()) => Ok(()),
            () = self.logs.tasks().stopped() => Err(stopped()),
        }
    }

    /// Says whether it is the executor's newest connection, and closes the other. No call to the
    /// executor goes out ahead of what `greet` sends.
    pub(crate) fn join(&self, connection: &Arc<Connection>, greet: impl FnOnce()) -> bool {
        let (mut connections, id) = (lock(&self.connections), connection.executor_id());
        if connections.get(id).is_some_and(|other| other.generation() > connection.generation()) {
            connection.close_as_replaced();
            return false;
        }
        greet();
        connections.insert(id.clone(), connection.clone()).inspect(|old| old.close_as_replaced());
        self.on_join.notify_waiters();
        true
    }

    pub(crate) fn leave(&self, connection: &Arc<Connection>) {
        let (mut connections, id) = (lock(&self.connections), connection.executor_id());
        if connections.get(id).is_some_and(|current| Arc::ptr_eq(current, connection)) {
            connections.remove(id);
            self.logs.tasks().spawn(self.leases.clone().run_out(connection.clone()));
        }
    }
}

async fn keep_sweeping(members: Weak<Members>) {
    let mut seen = Sightings::new();
    while let Some(members) = members.upgrade() {
        // If the store fails, nobody could renew a lease either, so every lease starts over.
        seen =
            members.leases.sweep(&seen, |id| members.get(id).is_some()).await.unwrap_or_default();
        members.logs.forget_unused();
        let pause = members.leases.round();
        drop(members);
        tokio::time::sleep(pause).await;
    }
}
