//! How much is read from a SQLite store whose entries have 1 MiB each.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bma_executor_sdk::executor::{AgentError, AgentHandler, Client, Turn};
use bma_executor_sdk::harness::Harness;
use bma_executor_sdk::harness::store::{
    Commit, Committed, SqliteStore, Store, StoreError, Versioned,
};
use bma_executor_sdk::protocol::types::AgentCapability;

use crate::Result;
use crate::disk::folder;
use crate::threads::block_on;

const MIB: usize = 1 << 20;
pub(crate) const ENTRIES: usize = 64;

struct Counting {
    store: SqliteStore,
    bytes_read: Arc<AtomicUsize>,
}

impl Store for Counting {
    async fn load(&self, id: &str) -> std::result::Result<Option<Versioned>, StoreError> {
        self.store.load(id).await
    }

    async fn commit(&self, commit: Commit) -> std::result::Result<Committed, StoreError> {
        self.store.commit(commit).await
    }

    async fn read(
        &self,
        id: &str,
        from: u64,
        limit: usize,
    ) -> std::result::Result<Vec<Arc<str>>, StoreError> {
        let page = self.store.read(id, from, limit).await?;
        self.bytes_read.fetch_add(page.iter().map(|json| json.len()).sum(), Ordering::Relaxed);
        Ok(page)
    }

    async fn find(&self, id: &str, key: &str) -> std::result::Result<Option<u64>, StoreError> {
        self.store.find(id, key).await
    }

    async fn list_open(
        &self,
        holder: Option<&str>,
    ) -> std::result::Result<Vec<(String, String)>, StoreError> {
        self.store.list_open(holder).await
    }
}

impl bma_executor_sdk::harness::AgentPlatform for Counting {
    type Store = Self;

    fn store(&self) -> &Self {
        self
    }
}

/// Fills the log in its first turn, and reads the history in its second.
struct Verbose;

impl AgentHandler for Verbose {
    async fn run_turn(&self, turn: Turn) -> std::result::Result<(), AgentError> {
        if turn.is_continuation() {
            let mut pages = turn.history_pages();
            while pages.next().await?.is_some() {}
        } else {
            for _ in 0..ENTRIES {
                turn.say("x".repeat(MIB)).await?;
            }
        }
        Ok(())
    }
}

/// The MiB read for the history, and for a subscriber that takes one entry and no more.
pub(crate) fn reads() -> Result<[f64; 2]> {
    block_on(async {
        let folder = folder()?;
        let bytes_read = Arc::<AtomicUsize>::default();
        let store = SqliteStore::open(folder.path().join("store")).await?;
        let harness =
            Harness::builder(Counting { store, bytes_read: bytes_read.clone() }).build()?;
        let declared = AgentCapability::new(true).with_history_rebuild(true);
        tokio::spawn(Client::over(harness.pair("e")).serve_agent(Verbose, declared).run());
        let session = harness.wait_for("e").await?.session("s");
        let take_mib = || bytes_read.swap(0, Ordering::Relaxed) as f64 / MIB as f64;
        for _ in 0..2 {
            take_mib();
            let mut updates = session.subscribe(session.pending().await?.next_position);
            session.send("go").await?;
            while updates.next().await.is_some_and(|update| update.turn_outcome().is_none()) {}
        }
        let for_the_history = take_mib();
        session.subscribe(0).next().await.ok_or("the log is empty")?;
        Ok([for_the_history, take_mib()])
    })
}
