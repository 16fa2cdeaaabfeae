//! A store whose commits go wrong on demand.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bma_executor_sdk::harness::AgentPlatform;
use bma_executor_sdk::harness::store::{
    Commit, Committed, Listed, MemoryStore, Relay, Store, StoreError, Stretch, Versioned,
};
use tokio::sync::broadcast;

use crate::PostOffice;

#[derive(Clone, Copy)]
pub enum Fault {
    Fail,
    /// The commit happens, and the caller hears of a failure.
    FailAfterwards,
    Reject,
    Delay(Duration),
}

type Plan = dyn Fn(&Commit) -> Option<Fault> + Send + Sync;

#[derive(Clone)]
pub struct FaultyStore {
    inner: MemoryStore,
    plan: Arc<Plan>,
    /// Each commit's id, with the process that made it.
    notices: broadcast::Sender<(usize, Arc<str>)>,
    post_office: Arc<PostOffice>,
    fails_to_erase: Arc<AtomicBool>,
    process: usize,
    garbled_id: Option<&'static str>,
    dropped_member: Option<&'static str>,
}

impl FaultyStore {
    pub fn new(plan: impl Fn(&Commit) -> Option<Fault> + Send + Sync + 'static) -> Self {
        let notices = broadcast::Sender::new(64);
        Self {
            inner: MemoryStore::new(),
            plan: Arc::new(plan),
            notices,
            post_office: Arc::default(),
            fails_to_erase: Arc::default(),
            process: 0,
            garbled_id: None,
            dropped_member: None,
        }
    }

    /// The same data, as a harness in another process has it.
    pub fn in_process(&self, process: usize) -> Self {
        Self { process, ..self.clone() }
    }

    pub fn fail_to_erase(&self, fails: bool) {
        self.fails_to_erase.store(fails, Ordering::Relaxed);
    }

    pub fn post_office(&self) -> &PostOffice {
        &self.post_office
    }

    /// Loads this record as something that is no state.
    pub fn garbling(self, id: &'static str) -> Self {
        Self { garbled_id: Some(id), ..self }
    }

    /// Writes each state without this member, as a release that does not know it would.
    pub fn dropping(self, member: &'static str) -> Self {
        Self { dropped_member: Some(member), ..self }
    }

    async fn write(&self, mut commit: Commit) -> Result<Committed, StoreError> {
        if let Some(member) = self.dropped_member {
            commit.state = commit.state.replace(member, "unknown");
        }
        let grown =
            (!commit.entries.is_empty() || !commit.changes.is_empty()).then(|| commit.id.clone());
        let committed = self.inner.commit(commit).await;
        let _ = grown.map(|id| self.notices.send((self.process, id)));
        committed
    }

    /// Has this fault at every commit with an entry that contains `text`.
    pub fn on(text: &'static str, fault: Fault) -> Self {
        Self::new(move |commit| {
            commit.entries.iter().any(|e| e.json.contains(text)).then_some(fault)
        })
    }
}

impl Store for FaultyStore {
    async fn commit(&self, commit: Commit) -> Result<Committed, StoreError> {
        match (self.plan)(&commit) {
            Some(Fault::Fail) => return Err(StoreError::unavailable("secret-dsn is down")),
            Some(Fault::Reject) => return Err(StoreError::rejected("never")),
            Some(Fault::FailAfterwards) => {
                self.write(commit).await?;
                return Err(StoreError::unavailable("the answer was lost"));
            }
            Some(Fault::Delay(delay)) => tokio::time::sleep(delay).await,
            None => {}
        }
        self.write(commit).await
    }

    async fn watch(&self, changed: impl Fn(Option<&str>) + Send + Sync) {
        let mut notices = self.notices.subscribe();
        changed(None);
        loop {
            match notices.recv().await {
                Ok((process, _)) if process == self.process => {}
                notice => changed(notice.ok().as_ref().map(|(_, id)| &**id)),
            }
        }
    }

    async fn load(&self, id: &str) -> Result<Option<Versioned>, StoreError> {
        let mut stored = self.inner.load(id).await?;
        for it in stored.iter_mut().filter(|_| self.garbled_id == Some(id)) {
            it.state.clear();
        }
        Ok(stored)
    }

    async fn read(&self, id: &str, from: u64, limit: usize) -> Result<Vec<Arc<str>>, StoreError> {
        self.inner.read(id, from, limit).await
    }

    async fn find(&self, id: &str, key: &str) -> Result<Option<u64>, StoreError> {
        self.inner.find(id, key).await
    }

    async fn list_open(&self, holder: Option<&str>) -> Result<Vec<(String, String)>, StoreError> {
        self.inner.list_open(holder).await
    }

    async fn list(&self, below: (u64, &str), limit: usize) -> Result<Vec<Listed>, StoreError> {
        self.inner.list(below, limit).await
    }

    async fn list_in(&self, stretch: Stretch<'_>) -> Result<Vec<Listed>, StoreError> {
        self.inner.list_in(stretch).await
    }

    async fn read_feed(&self, from: u64, limit: usize) -> Result<Vec<(u64, String)>, StoreError> {
        self.inner.read_feed(from, limit).await
    }

    async fn feed_end(&self) -> Result<u64, StoreError> {
        self.inner.feed_end().await
    }

    async fn prune_feed(&self, before: u64) -> Result<(), StoreError> {
        self.inner.prune_feed(before).await
    }

    fn can_erase(&self) -> bool {
        true
    }

    async fn erase(&self, id: &str, version: u64) -> Result<bool, StoreError> {
        if self.fails_to_erase.load(Ordering::Relaxed) {
            return Err(StoreError::unavailable("it cannot erase now"));
        }
        let has_more = self.inner.erase(id, version).await;
        let _ = self.notices.send((self.process, id.into()));
        has_more
    }

    async fn relay(&self, relay: &Relay) -> Result<(), StoreError> {
        self.post_office.serve(self.process, relay).await
    }
}

impl AgentPlatform for FaultyStore {
    type Store = Self;

    fn store(&self) -> &Self {
        self
    }
}
