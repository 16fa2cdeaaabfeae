//! The sessions that are in use in this process. One that nobody uses is kept only while a turn
//! holds it, and then for a round of the sweep at most.

use std::collections::HashMap;
use std::ops::Deref;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bma_executor_rpc::Result;
use bma_executor_rpc::sync::lock;

use super::records::{DELETED_AT, Records};
use super::session_log::{Live, Observer, SessionLog};
use super::storage::{SESSION_PREFIX, Storage};
use crate::ledger::draft::Draft;
use crate::ledger::state::Ledger;
use crate::tasks::Tasks;

pub(crate) struct Logs {
    in_use: Mutex<HashMap<Box<str>, Arc<SessionLog>>>,
    storage: Storage,
    observer: Arc<dyn Observer>,
    tasks: Arc<Tasks>,
}

/// A session's log, for as long as it is needed.
pub(crate) struct OpenLog {
    log: Arc<SessionLog>,
    logs: Arc<Logs>,
}

impl Logs {
    pub(crate) fn new(storage: Storage, observer: Arc<dyn Observer>) -> Arc<Self> {
        let logs = Arc::new(Self {
            in_use: Default::default(),
            storage: storage.clone(),
            observer,
            tasks: Default::default(),
        });
        let watcher = Arc::downgrade(&logs);
        let changed = move |id: Option<&str>| {
            if let Some(logs) = watcher.upgrade() {
                logs.wake(id);
            }
        };
        logs.tasks.spawn(async move { storage.store().watch(&changed).await });
        logs
    }

    pub(crate) fn storage(&self) -> &Storage {
        &self.storage
    }

    pub(crate) fn tasks(&self) -> &Tasks {
        &self.tasks
    }

    pub(crate) fn open(self: &Arc<Self>, session_id: &str) -> OpenLog {
        let mut in_use = lock(&self.in_use);
        let log = in_use.get(session_id).cloned().unwrap_or_else(|| {
            let records = Records::new(session_id, self.storage.clone());
            let log = SessionLog::new(records, self.observer.clone(), self.tasks.clone());
            in_use.entry(session_id.into()).or_insert(log.into()).clone()
        });
        OpenLog { log, logs: self.clone() }
    }

    /// [`SessionLog::transact`], tried once.
    pub(crate) async fn transact<T>(
        self: &Arc<Self>,
        session_id: &str,
        step: impl FnMut(&mut Ledger, &mut Draft<'_>) -> Result<T>,
    ) -> Result<T> {
        self.open(session_id).transact(Duration::ZERO, step).await
    }

    /// A copy of the session's ledger as it stands.
    pub(crate) async fn ledger(self: &Arc<Self>, session_id: &str) -> Result<Ledger> {
        self.change(session_id, |ledger, _| ledger.clone()).await
    }

    /// For a step that cannot fail.
    pub(crate) async fn change<T>(
        self: &Arc<Self>,
        session_id: &str,
        mut step: impl FnMut(&mut Ledger, &mut Draft<'_>) -> T,
    ) -> Result<T> {
        self.transact(session_id, |ledger, draft| Ok(step(ledger, draft))).await
    }

    pub(crate) fn forget_unused(&self) {
        let mut in_use = lock(&self.in_use);
        in_use.retain(|_, log| Arc::strong_count(log) > 1);
        in_use.shrink_to_fit();
    }

    /// Goes on with the deletes that were cut short.
    pub(crate) async fn erase_buried(self: &Arc<Self>) -> Result<()> {
        for buried in self.storage.ask(|store| store.list((DELETED_AT + 1, ""), 16)).await? {
            if let Some(session_id) = buried.id.strip_prefix(SESSION_PREFIX) {
                self.open(session_id).stored().await?;
            }
        }
        Ok(())
    }

    pub(crate) fn publish(&self, session_id: &str, live: Live) {
        if let Some(log) = lock(&self.in_use).get(session_id) {
            log.publish(|| live);
        }
    }

    /// Tells subscribers that another process has changed one log, or with `None` any.
    pub(crate) fn wake(&self, store_id: Option<&str>) {
        self.storage.tell_of_change();
        let in_use = lock(&self.in_use);
        let wake = |log: &Arc<SessionLog>| log.publish(|| Live::Reached(u64::MAX));
        match store_id.map(|id| id.strip_prefix(SESSION_PREFIX)) {
            Some(id) => {
                if let Some(log) = id.and_then(|id| in_use.get(id)) {
                    wake(log);
                }
            }
            None => {
                // In an order of their own, so that a simulation can replay it.
                let mut all: Vec<_> = in_use.values().collect();
                all.sort_unstable_by_key(|log| log.id());
                for log in all {
                    wake(log);
                }
            }
        }
    }
}

impl Deref for OpenLog {
    type Target = SessionLog;

    fn deref(&self) -> &SessionLog {
        &self.log
    }
}

impl Drop for OpenLog {
    fn drop(&mut self) {
        if self.log.is_at_rest() {
            let mut in_use = lock(&self.logs.in_use);
            if Arc::strong_count(&self.log) == 2 {
                in_use.remove(self.log.id());
            }
        }
    }
}
