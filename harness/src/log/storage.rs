//! The application's store, as a trait object whose calls have a deadline.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use bma_executor_rpc::sync::Counter;
use bma_executor_rpc::time::micros_now;
use bma_executor_rpc::{Error, ErrorKind, Result};
use futures_util::future::{BoxFuture, FutureExt};
use tokio::sync::watch;

use crate::store::{Commit, Committed, Listed, Relay, Store, StoreError, Stretch, Versioned};

/// Sessions share the store's ids with other records.
pub(crate) const SESSION_PREFIX: &str = "session:";
const PROBE_ID: &str = "probe:";

type Call<'a, T> = BoxFuture<'a, Result<T, StoreError>>;
type Changed<'a> = &'a (dyn Fn(Option<&str>) + Send + Sync);

/// [`Store`], with its futures boxed.
pub(crate) trait DynStore: Send + Sync {
    fn load<'a>(&'a self, id: &'a str) -> Call<'a, Option<Versioned>>;
    fn commit(&self, commit: Commit) -> Call<'_, Committed>;
    fn read<'a>(&'a self, id: &'a str, from: u64, limit: usize) -> Call<'a, Vec<Arc<str>>>;
    fn find<'a>(&'a self, id: &'a str, key: &'a str) -> Call<'a, Option<u64>>;
    fn list_open<'a>(&'a self, holder: Option<&'a str>) -> Call<'a, Vec<(String, String)>>;
    fn watch<'a>(&'a self, changed: Changed<'a>) -> BoxFuture<'a, ()>;
    fn list<'a>(&'a self, below: (u64, &'a str), limit: usize) -> Call<'a, Vec<Listed>>;
    fn list_in<'a>(&'a self, stretch: Stretch<'a>) -> Call<'a, Vec<Listed>>;
    fn read_feed(&self, from: u64, limit: usize) -> Call<'_, Vec<(u64, String)>>;
    fn feed_end(&self) -> Call<'_, u64>;
    fn prune_feed(&self, before: u64) -> Call<'_, ()>;
    fn can_erase(&self) -> bool;
    fn erase<'a>(&'a self, id: &'a str, version: u64) -> Call<'a, bool>;
    fn relay<'a>(&'a self, relay: &'a Relay) -> Call<'a, ()>;
}

/// Something that has a store, and the way to it.
pub(crate) struct StoreOf<P, S> {
    pub(crate) owner: Arc<P>,
    pub(crate) store_of: fn(&P) -> &S,
}

impl<P, S> StoreOf<P, S> {
    fn store(&self) -> &S {
        (self.store_of)(&self.owner)
    }
}

impl<P: Send + Sync, S: Store> DynStore for StoreOf<P, S> {
    fn load<'a>(&'a self, id: &'a str) -> Call<'a, Option<Versioned>> {
        Box::pin(self.store().load(id))
    }

    fn commit(&self, commit: Commit) -> Call<'_, Committed> {
        Box::pin(self.store().commit(commit))
    }

    fn read<'a>(&'a self, id: &'a str, from: u64, limit: usize) -> Call<'a, Vec<Arc<str>>> {
        Box::pin(self.store().read(id, from, limit))
    }

    fn find<'a>(&'a self, id: &'a str, key: &'a str) -> Call<'a, Option<u64>> {
        Box::pin(self.store().find(id, key))
    }

    fn list_open<'a>(&'a self, holder: Option<&'a str>) -> Call<'a, Vec<(String, String)>> {
        Box::pin(self.store().list_open(holder))
    }

    fn watch<'a>(&'a self, changed: Changed<'a>) -> BoxFuture<'a, ()> {
        Box::pin(self.store().watch(changed))
    }

    fn list<'a>(&'a self, below: (u64, &'a str), limit: usize) -> Call<'a, Vec<Listed>> {
        Box::pin(self.store().list(below, limit))
    }

    fn list_in<'a>(&'a self, stretch: Stretch<'a>) -> Call<'a, Vec<Listed>> {
        Box::pin(self.store().list_in(stretch))
    }

    fn read_feed(&self, from: u64, limit: usize) -> Call<'_, Vec<(u64, String)>> {
        Box::pin(self.store().read_feed(from, limit))
    }

    fn feed_end(&self) -> Call<'_, u64> {
        Box::pin(self.store().feed_end())
    }

    fn prune_feed(&self, before: u64) -> Call<'_, ()> {
        Box::pin(self.store().prune_feed(before))
    }

    fn can_erase(&self) -> bool {
        self.store().can_erase()
    }

    fn erase<'a>(&'a self, id: &'a str, version: u64) -> Call<'a, bool> {
        Box::pin(self.store().erase(id, version))
    }

    fn relay<'a>(&'a self, relay: &'a Relay) -> Call<'a, ()> {
        Box::pin(self.store().relay(relay))
    }
}

#[derive(Clone)]
pub(crate) struct Storage {
    store: Arc<dyn DynStore>,
    timeout: Duration,
    failures: Counter,
    events_stored: Counter,
    queue_writer: Arc<tokio::sync::Mutex<()>>,
    turns_resumed: Counter,
    on_change: watch::Sender<()>,
}

impl Storage {
    pub(crate) fn new(store: Arc<dyn DynStore>, timeout: Duration) -> Self {
        Self {
            store,
            timeout,
            failures: Counter::default(),
            events_stored: Counter::default(),
            queue_writer: Arc::default(),
            turns_resumed: Counter::default(),
            on_change: watch::Sender::default(),
        }
    }

    /// Held to change a queue of notices, so that a burst of deletes does not conflict with itself.
    pub(crate) fn queue_writer(&self) -> &tokio::sync::Mutex<()> {
        &self.queue_writer
    }

    pub(crate) fn failures(&self) -> u64 {
        self.failures.get()
    }

    pub(crate) fn events_stored(&self) -> &Counter {
        &self.events_stored
    }

    /// For the calls that have no deadline.
    pub(crate) fn turns_resumed(&self) -> &Counter {
        &self.turns_resumed
    }

    /// Rings when the feed may have grown, in whichever process.
    pub(crate) fn on_change(&self) -> watch::Receiver<()> {
        self.on_change.subscribe()
    }

    pub(crate) fn tell_of_change(&self) {
        self.on_change.send_replace(());
    }

    pub(crate) fn store(&self) -> &dyn DynStore {
        &*self.store
    }

    /// A call that is ready at once costs no timer.
    pub(crate) async fn ask<'a, T>(
        &'a self,
        call: impl FnOnce(&'a dyn DynStore) -> Call<'a, T>,
    ) -> Result<T> {
        let mut call = call(&*self.store);
        let answer = match poll_fn(|cx| Poll::Ready(call.poll_unpin(cx))).await {
            Poll::Ready(answer) => answer,
            Poll::Pending => {
                Box::pin(tokio::time::timeout(self.timeout, call)).await.map_err(|_| {
                    self.failures.add_one();
                    Error::new(ErrorKind::Storage, "the store did not answer in time")
                })?
            }
        };
        if answer.as_ref().is_err_and(|error| !error.is_unsupported()) {
            self.failures.add_one();
        }
        Ok(answer?)
    }

    /// The commit that follows `version` of a record that can be erased. It begins at the clock's
    /// microseconds, so that no state of an earlier life, cached anywhere, has a current version.
    pub(crate) fn step(&self, id: Arc<str>, version: u64, state: String) -> Commit {
        let is_first = version == 0 && self.store.can_erase();
        Commit {
            is_first,
            ..Commit::of(id, if is_first { micros_now().max(1) } else { version + 1 }, state)
        }
    }

    /// Commits a record that has no log, and says whether `version` was the next.
    pub(crate) async fn save(&self, id: &str, version: u64, state: String) -> Result<bool> {
        Ok(self.ask(|store| store.commit(Commit::of(id, version, state))).await? == Committed::Done)
    }

    /// As [`Self::save`], where whoever writes at the same time writes the same.
    pub(crate) async fn overwrite(&self, id: &str, state: String) -> Result<()> {
        let version = self.ask(|store| store.load(id)).await?.map_or(0, |stored| stored.version);
        self.save(id, version + 1, state).await.map(drop)
    }

    /// Removes a record, or blanks it if the store cannot.
    pub(crate) async fn clear(&self, id: &str) -> Result<()> {
        match self.ask(|store| store.load(id)).await? {
            Some(stored) if self.store.can_erase() => self.erase(id, stored.version).await,
            Some(stored) => self.save(id, stored.version + 1, "null".into()).await.map(drop),
            None => Ok(()),
        }
    }

    /// The sessions with an open turn, each with its holder: those of one holder, or all.
    pub(crate) async fn open_sessions(
        &self,
        holder: Option<&str>,
    ) -> Result<Vec<(String, String)>> {
        let open = self.ask(|store| store.list_open(holder)).await?;
        let session = |(id, holder): (String, String)| {
            Some((id.strip_prefix(SESSION_PREFIX)?.to_owned(), holder))
        };
        Ok(open.into_iter().filter_map(session).collect())
    }

    /// Fails if the store takes no writes. Nobody could then renew a lease, so none may run out.
    pub(crate) async fn require_writable(&self) -> Result<()> {
        self.overwrite(PROBE_ID, "null".into()).await
    }

    pub(crate) async fn erase(&self, id: &str, version: u64) -> Result<()> {
        while self.ask(|store| store.erase(id, version)).await? {}
        Ok(())
    }
}
