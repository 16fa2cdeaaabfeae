//! What a store must do.

use std::fmt;
use std::sync::Arc;

use crate::error::{Error, ErrorKind};
use crate::protocol::types::JsonRpcErrorCode;

/// Versioned states with their logs, by id. Write the methods as `async fn`, and test them with
/// [`check_conformance`](super::check_conformance).
///
/// Ids and keys are any text of up to 1,100 bytes, NUL included. States and entries are JSON, and
/// must come back byte for byte. A call that takes longer than the harness's request timeout is
/// dropped, and counts as failed.
pub trait Store: Send + Sync + 'static {
    /// The latest state, or `None` if nothing was ever committed under `id`.
    ///
    /// # Errors
    /// When the store cannot answer now.
    fn load(&self, id: &str) -> impl Future<Output = Result<Option<Versioned>, StoreError>> + Send;

    /// Writes the state and appends the entries, all or nothing, and returns once they are as safe
    /// as the store can make them. The harness acks an event right after.
    ///
    /// # Errors
    /// [`StoreError::unavailable`], after which the commit may or may not have happened, or
    /// [`StoreError::rejected`].
    fn commit(&self, commit: Commit) -> impl Future<Output = Result<Committed, StoreError>> + Send;

    /// The entries from position `from` on, in order: at most `limit`, and at least one if there
    /// is one.
    ///
    /// # Errors
    /// When the store cannot answer now.
    fn read(
        &self,
        id: &str,
        from: u64,
        limit: usize,
    ) -> impl Future<Output = Result<Vec<Arc<str>>, StoreError>> + Send;

    /// The position of the entry that was committed with this key.
    ///
    /// # Errors
    /// When the store cannot answer now.
    fn find(
        &self,
        id: &str,
        key: &str,
    ) -> impl Future<Output = Result<Option<u64>, StoreError>> + Send;

    /// The sessions with an open turn, as pairs of id and [holder](Commit::holder): those of one
    /// holder, or all.
    ///
    /// # Errors
    /// When the store cannot answer now.
    fn list_open(
        &self,
        holder: Option<&str>,
    ) -> impl Future<Output = Result<Vec<(String, String)>, StoreError>> + Send;

    /// Reports what other processes append, for as long as it is polled: `Some(id)`, or `None` if
    /// reports may have been missed. A store for one process keeps the default, which does nothing.
    fn watch(
        &self,
        changed: impl Fn(Option<&str>) + Send + Sync,
    ) -> impl Future<Output = ()> + Send {
        drop(changed);
        async {}
    }
}

/// A state, and how many commits led to it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Versioned {
    /// [`Commit::version`] of the latest commit.
    pub version: u64,
    /// [`Commit::state`] of the latest commit.
    pub state: String,
}

impl Versioned {
    /// What [`Store::load`] gives.
    #[must_use]
    pub fn new(version: u64, state: String) -> Self {
        Self { version, state }
    }
}

/// One step of a session.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Commit {
    /// Whose state this is.
    pub id: Arc<str>,
    /// The new version. The commit holds only if the stored one is one less, 0 being none.
    pub version: u64,
    /// The new state.
    pub state: String,
    /// Who holds the session's open turn, if it has one.
    pub holder: Option<Arc<str>>,
    /// What to append to the log.
    pub entries: Vec<NewEntry>,
}

/// An entry on its way into a log.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct NewEntry {
    /// Its place in the log. Positions start at 0 and have no gaps.
    pub position: u64,
    /// If set, no other entry of this log may have it.
    pub key: Option<String>,
    /// The entry.
    pub json: Arc<str>,
}

/// How a commit went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Committed {
    /// All of it is stored.
    Done,
    /// Nothing is stored, since the version has moved on or an entry's key is known.
    Conflict,
}

/// Why a store failed. The text is logged, and is not sent to an executor.
#[derive(Clone, Debug)]
pub struct StoreError {
    message: String,
    is_final: bool,
}

impl StoreError {
    /// It failed for now. The executor keeps its event and sends it again.
    pub fn unavailable(cause: impl fmt::Display) -> Self {
        Self { message: cause.to_string(), is_final: false }
    }

    /// It will never take this commit. The executor drops the event and fails its turn.
    pub fn rejected(cause: impl fmt::Display) -> Self {
        Self { message: cause.to_string(), is_final: true }
    }
}

impl fmt::Display for StoreError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for StoreError {}

impl From<StoreError> for Error {
    fn from(error: StoreError) -> Self {
        tracing::warn!(cause = ?error.message, "the store failed");
        match error.is_final {
            true => Self::refused(JsonRpcErrorCode::INVALID_PARAMS, "the store rejected it"),
            false => Self::caused(ErrorKind::Storage, "the store failed", error),
        }
    }
}
