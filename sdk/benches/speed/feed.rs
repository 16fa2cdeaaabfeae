//! What the feed costs, and how soon it tells another process.

use std::sync::Arc;
use std::time::Instant;

use bma_executor_sdk::executor::Client;
use bma_executor_sdk::harness::store::{
    Commit, Committed, PostgresStore, SqliteStore, Store, StoreError, Versioned,
};
use bma_executor_sdk::harness::{AgentPlatform, ChangeKind, Executor, Harness};
use bma_executor_sdk::protocol::types::AgentCapability;
use futures_util::future::try_join_all;

use crate::ours::Talker;
use crate::threads::block_on;
use crate::{Result, percentile};

const SESSIONS: usize = 32;
const TURNS: usize = 10;
const EVENTS_PER_TURN: usize = 20;
const SAMPLES: usize = 200;

type Stored<T> = std::result::Result<T, StoreError>;

/// A store that can be kept from writing the feed.
struct Switched<S> {
    store: S,
    has_feed: bool,
}

impl<S: Store> Store for Switched<S> {
    async fn load(&self, id: &str) -> Stored<Option<Versioned>> {
        self.store.load(id).await
    }

    async fn commit(&self, mut commit: Commit) -> Stored<Committed> {
        commit.changes.retain(|_| self.has_feed);
        self.store.commit(commit).await
    }

    async fn read(&self, id: &str, from: u64, limit: usize) -> Stored<Vec<Arc<str>>> {
        self.store.read(id, from, limit).await
    }

    async fn find(&self, id: &str, key: &str) -> Stored<Option<u64>> {
        self.store.find(id, key).await
    }

    async fn list_open(&self, holder: Option<&str>) -> Stored<Vec<(String, String)>> {
        self.store.list_open(holder).await
    }

    async fn read_feed(&self, from: u64, limit: usize) -> Stored<Vec<(u64, String)>> {
        self.store.read_feed(from, limit).await
    }

    async fn feed_end(&self) -> Stored<u64> {
        self.store.feed_end().await
    }
}

impl<S: Store> AgentPlatform for Switched<S> {
    type Store = Self;

    fn store(&self) -> &Self {
        self
    }
}

async fn talker_on(harness: &Harness) -> Result<Executor> {
    let id = fastrand::u64(..).to_string();
    tokio::spawn(
        Client::over(harness.pair(&id)).serve_agent(Talker(None), AgentCapability::new(true)).run(),
    );
    Ok(harness.wait_for(&id).await?)
}

/// Of short turns, since the feed has two changes for each.
pub(crate) fn event_rate(url: Option<&str>, has_feed: bool) -> Result<[f64; 1]> {
    let folder = crate::disk::folder()?;
    block_on(async {
        let harness = match url {
            Some(url) => {
                Harness::new(Switched { store: PostgresStore::connect(url).await?, has_feed })
            }
            None => Harness::new(Switched {
                store: SqliteStore::open(folder.path().join("store")).await?,
                has_feed,
            }),
        };
        let executor = talker_on(&harness).await?;
        if has_feed {
            let mut feed = harness.feed(harness.feed_cursor().await?);
            tokio::spawn(async move { while feed.next().await.is_ok() {} });
        }
        let began = Instant::now();
        let users = (0..SESSIONS).map(async |_| {
            let session = executor.session(&fastrand::u64(..).to_string());
            let mut updates = session.subscribe(0);
            for _ in 0..TURNS {
                session.send(EVENTS_PER_TURN.to_string()).await?;
                while updates.next().await.is_some_and(|update| update.turn_outcome().is_none()) {}
            }
            Result::Ok(())
        });
        try_join_all(users).await?;
        Ok([(SESSIONS * TURNS * EVENTS_PER_TURN) as f64 / began.elapsed().as_secs_f64()])
    })
}

#[derive(Clone, Copy)]
pub(crate) enum Watcher {
    Feed,
    Subscriber,
}

/// From when a turn's end is stored until a second harness has it.
pub(crate) fn delay(url: &str, watcher: Watcher) -> Result<[f64; 1]> {
    block_on(async {
        let harness = Harness::new(PostgresStore::connect(url).await?);
        let other = Harness::new(PostgresStore::connect(url).await?);
        let session = talker_on(&harness).await?.session(&fastrand::u64(..).to_string());
        let mut feed = other.feed(other.feed_cursor().await?);
        let mut updates = other.session(session.id()).subscribe(0);
        let mut delays = Vec::new();
        for _ in 0..SAMPLES {
            let seen = async {
                let stored_at = loop {
                    let end = match watcher {
                        Watcher::Feed => {
                            let change = feed.next().await?;
                            matches!(change.kind, ChangeKind::TurnEnded { .. })
                                .then_some(change.stored_at)
                        }
                        Watcher::Subscriber => {
                            let update = updates.next().await.ok_or("the subscription ended")?;
                            update
                                .turn_outcome()
                                .and(update.entry())
                                .and_then(|entry| entry.stored_at)
                        }
                    };
                    if let Some(stored_at) = end {
                        break stored_at;
                    }
                };
                Result::Ok(stored_at.elapsed()?)
            };
            let (sent, delay) = tokio::join!(session.send("0"), seen);
            sent?;
            delays.push(delay?.as_secs_f64() * 1e6);
        }
        Ok([percentile(delays, 0.5)])
    })
}
