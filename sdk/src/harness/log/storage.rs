//! The application's store, as a trait object whose calls have a deadline.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use futures_util::future::{BoxFuture, FutureExt};

use crate::error::{Error, ErrorKind, Result};
use crate::harness::store::{Commit, Committed, Store, StoreError, Versioned};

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
}

/// Something that has a store, and the way to it.
impl<P: Send + Sync, S: Store> DynStore for (Arc<P>, fn(&P) -> &S) {
    fn load<'a>(&'a self, id: &'a str) -> Call<'a, Option<Versioned>> {
        Box::pin(self.1(&self.0).load(id))
    }

    fn commit(&self, commit: Commit) -> Call<'_, Committed> {
        Box::pin(self.1(&self.0).commit(commit))
    }

    fn read<'a>(&'a self, id: &'a str, from: u64, limit: usize) -> Call<'a, Vec<Arc<str>>> {
        Box::pin(self.1(&self.0).read(id, from, limit))
    }

    fn find<'a>(&'a self, id: &'a str, key: &'a str) -> Call<'a, Option<u64>> {
        Box::pin(self.1(&self.0).find(id, key))
    }

    fn list_open<'a>(&'a self, holder: Option<&'a str>) -> Call<'a, Vec<(String, String)>> {
        Box::pin(self.1(&self.0).list_open(holder))
    }

    fn watch<'a>(&'a self, changed: Changed<'a>) -> BoxFuture<'a, ()> {
        Box::pin(self.1(&self.0).watch(changed))
    }
}

#[derive(Clone)]
pub(crate) struct Storage {
    store: Arc<dyn DynStore>,
    timeout: Duration,
}

impl Storage {
    pub(crate) fn new(store: Arc<dyn DynStore>, timeout: Duration) -> Self {
        Self { store, timeout }
    }

    /// A call that is ready at once costs no timer.
    pub(crate) async fn ask<'a, T>(
        &'a self,
        call: impl FnOnce(&'a dyn DynStore) -> Call<'a, T>,
    ) -> Result<T> {
        let mut call = call(&*self.store);
        if let Poll::Ready(answer) = poll_fn(|cx| Poll::Ready(call.poll_unpin(cx))).await {
            return Ok(answer?);
        }
        let late = |_| Error::new(ErrorKind::Storage, "the store did not answer in time");
        Ok(Box::pin(tokio::time::timeout(self.timeout, call)).await.map_err(late)??)
    }

    pub(crate) async fn watch(&self, changed: Changed<'_>) {
        self.store.watch(changed).await;
    }

    /// Commits a record that has no log, and says whether `version` was the next.
    pub(crate) async fn save(&self, id: &str, version: u64, state: String) -> Result<bool> {
        let commit = Commit { id: id.into(), version, state, holder: None, entries: Vec::new() };
        Ok(self.ask(|store| store.commit(commit)).await? == Committed::Done)
    }

    /// As [`Self::save`], where whoever writes at the same time writes the same.
    pub(crate) async fn overwrite(&self, id: &str, state: String) -> Result<()> {
        let version = self.ask(|store| store.load(id)).await?.map_or(0, |stored| stored.version);
        self.save(id, version + 1, state).await.map(drop)
    }
}
