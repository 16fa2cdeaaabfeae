//! Keeps the outbox in a storage: read back at the start, and then written one group of changes at a time.

use std::sync::Arc;

use bma_executor_rpc::time::Backoff;
use bma_executor_rpc::{Error, ErrorExt, ErrorKind, Result};
use tokio::sync::oneshot;
use tokio_util::task::AbortOnDropHandle;

use super::table::SessionTable;
use crate::executor::core::journal::Changes;

/// Where an outbox lasts through a crash, for a place other than the SQLite file of
/// `Client::outbox_file`. It is a map from integer keys to text. Write the methods as `async fn`.
///
/// Only one client may use it at a time. The text is in the outbox file's format, which every later
/// release reads. A call is dropped only when the client is.
pub trait OutboxStorage: Send + Sync + 'static {
    /// All the records. It is called once, before any commit.
    ///
    /// # Errors
    /// [`Client::run`](crate::executor::Client::run) fails with it.
    fn load(&mut self) -> impl Future<Output = Result<Vec<(i64, String)>>> + Send;

    /// Makes all the changes or none, and returns once they would outlast a crash.
    ///
    /// # Errors
    /// The `emit` calls that waited for it fail, and its other changes come again with the next.
    fn commit(&mut self, commit: &OutboxCommit) -> impl Future<Output = Result<()>> + Send;
}

/// What an [`OutboxStorage`] is to write. Clones share it.
#[derive(Clone, Debug)]
pub struct OutboxCommit {
    changes: Arc<Changes>,
    wants_scrub: bool,
}

impl OutboxCommit {
    /// Each key with its new text, or with `None` to delete it.
    pub fn changes(&self) -> impl Iterator<Item = (i64, Option<&str>)> {
        self.changes.iter().map(|(key, text)| (*key, text.as_deref()))
    }

    /// Whether a session was closed or deleted, so that no trace of the deleted records should stay.
    #[must_use]
    pub fn wants_scrub(&self) -> bool {
        self.wants_scrub
    }
}

/// The task that writes. Dropping it is as a crash.
pub(crate) struct JournalWriter {
    on_close: oneshot::Sender<()>,
    task: AbortOnDropHandle<()>,
}

impl JournalWriter {
    /// `name` is what an error calls the storage.
    pub(crate) async fn start(
        table: Arc<SessionTable>,
        mut storage: impl OutboxStorage,
        name: String,
    ) -> Result<Self> {
        let mut records = storage.load().await?;
        records.sort_unstable_by_key(|(key, _)| *key);
        if table.lock().restore(&records).is_none() {
            return Err(Error::new(
                ErrorKind::Storage,
                format!("cannot use {name}: it is damaged: a record cannot be read"),
            ));
        }
        let (on_close, closing) = oneshot::channel();
        Ok(Self {
            on_close,
            task: AbortOnDropHandle::new(tokio::spawn(keep_writing(table, storage, closing))),
        })
    }

    /// Writes what is left.
    pub(crate) async fn close(self) {
        let _ = self.on_close.send(());
        let _ = self.task.await;
    }
}

async fn keep_writing(
    table: Arc<SessionTable>,
    mut storage: impl OutboxStorage,
    mut closing: oneshot::Receiver<()>,
) {
    let mut failures = 0_u32;
    loop {
        let is_written = write_once(&table, &mut storage).await;
        failures = if is_written { 0 } else { failures.saturating_add(1) };
        tokio::select! {
            biased;
            _ = &mut closing => break,
            () = table.news() => {}
            () = tokio::time::sleep(Backoff::RETRY.delay(failures)), if !is_written => {}
        }
    }
    write_once(&table, &mut storage).await;
}

/// Says whether it worked.
async fn write_once(table: &Arc<SessionTable>, storage: &mut impl OutboxStorage) -> bool {
    // The emitters that the last commit woke get to join this one.
    tokio::task::yield_now().await;
    let (commit, waiters) = {
        let mut locked = table.lock();
        let (changes, waiters) = locked.begin_commit();
        let budget = locked.sessions().budget();
        let commit =
            OutboxCommit { changes: changes.into(), wants_scrub: budget.journal().take_scrub() };
        (commit, waiters)
    };
    let outcome = storage.commit(&commit).await.map_err(|cause| {
        Error::caused(ErrorKind::Storage, "the outbox file cannot be written", cause)
    });
    let mut locked = table.lock();
    if let Err(error) = &outcome {
        tracing::warn!("{error}");
        if commit.wants_scrub {
            locked.sessions().budget().journal().ask_for_scrub();
        }
    }
    locked.end_commit(waiters, Arc::unwrap_or_clone(commit.changes), &outcome);
    outcome.is_ok()
}
