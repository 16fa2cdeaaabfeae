//! A store whose commits go wrong on demand.

use std::sync::Arc;
use std::time::Duration;

use bma_executor_sdk::harness::AgentPlatform;
use bma_executor_sdk::harness::store::{
    Commit, Committed, MemoryStore, Store, StoreError, Versioned,
};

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
}

impl FaultyStore {
    pub fn new(plan: impl Fn(&Commit) -> Option<Fault> + Send + Sync + 'static) -> Self {
        Self { inner: MemoryStore::new(), plan: Arc::new(plan) }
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
                self.inner.commit(commit).await?;
                return Err(StoreError::unavailable("the answer was lost"));
            }
            Some(Fault::Delay(delay)) => tokio::time::sleep(delay).await,
            None => {}
        }
        self.inner.commit(commit).await
    }

    async fn load(&self, id: &str) -> Result<Option<Versioned>, StoreError> {
        self.inner.load(id).await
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
}

impl AgentPlatform for FaultyStore {
    type Store = Self;

    fn store(&self) -> &Self {
        self
    }
}
