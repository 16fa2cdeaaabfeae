//! What a store must do.

use std::fmt;
use std::sync::Arc;

use bma_executor_protocol::types::JsonRpcErrorCode;
use bma_executor_rpc::{Error, ErrorExt, ErrorKind};

use super::relay::Relay;

/// Versioned states with their logs, by id. Write the methods as `async fn`, and test them with
/// [`check_conformance`](super::check_conformance).
///
/// Ids and keys are any text of up to 1,100 bytes, NUL included. States and entries are JSON, and
/// must come back byte for byte. A call that takes longer than the harness's request timeout is
/// dropped, and counts as failed.
///
/// The methods with a default are optional. A store that wraps another should pass them on.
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
    /// is one. An entry can have 16 MiB, so end the page with the one that takes it to 256 KiB, as
    /// the stores here do.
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

    /// Reports what other processes append to a log or to the feed, for as long as it is polled:
    /// `Some(id)`, or `None` if reports may have been missed. A store for one process keeps the default,
    /// which does nothing.
    fn watch(
        &self,
        changed: impl Fn(Option<&str>) + Send + Sync,
    ) -> impl Future<Output = ()> + Send {
        drop(changed);
        async {}
    }

    /// The states that have an [`active_at`](Commit::active_at), in falling order of that and then
    /// of their ids' bytes: the first `limit` that come after the pair `below`.
    ///
    /// # Errors
    /// When the store cannot answer now. By default, [`StoreError::unsupported`].
    fn list(
        &self,
        below: (u64, &str),
        limit: usize,
    ) -> impl Future<Output = Result<Vec<Listed>, StoreError>> + Send {
        let _ = (below, limit);
        async { Err(StoreError::unsupported("listing sessions")) }
    }

    /// The states that [`Commit::listings`] has put in a list, with their rank there as `active_at`.
    ///
    /// # Errors
    /// When the store cannot answer now. By default, [`StoreError::unsupported`]: sessions then have no
    /// queue, and are not found by label or state.
    fn list_in(
        &self,
        stretch: Stretch<'_>,
    ) -> impl Future<Output = Result<Vec<Listed>, StoreError>> + Send {
        let _ = stretch;
        async { Err(StoreError::unsupported("keeping lists of sessions")) }
    }

    /// The [`Commit::changes`] of all ids, each with its position: the first `limit` from `from` on.
    /// Positions start at 1 and have no gaps. None is ever filled behind one that has been read.
    ///
    /// # Errors
    /// When the store cannot answer now. By default, [`StoreError::unsupported`].
    fn read_feed(
        &self,
        from: u64,
        limit: usize,
    ) -> impl Future<Output = Result<Vec<(u64, String)>, StoreError>> + Send {
        let _ = (from, limit);
        async { Err(StoreError::unsupported("the feed")) }
    }

    /// The feed's last position, or 0.
    ///
    /// # Errors
    /// As [`Self::read_feed`].
    fn feed_end(&self) -> impl Future<Output = Result<u64, StoreError>> + Send {
        async { Err(StoreError::unsupported("the feed")) }
    }

    /// Removes the changes before this position. It is never beyond the last, which so stays.
    ///
    /// # Errors
    /// As [`Self::read_feed`].
    fn prune_feed(&self, before: u64) -> impl Future<Output = Result<(), StoreError>> + Send {
        let _ = before;
        async { Err(StoreError::unsupported("the feed")) }
    }

    /// Whether the store has [`erase`](Self::erase). It must then honour [`Commit::is_first`].
    fn can_erase(&self) -> bool {
        false
    }

    /// Removes as much of a log as can go without holding up other calls, and with its last entry
    /// the state and its listings, unless the version is another by now. Says whether it should be
    /// called again.
    ///
    /// # Errors
    /// When the store cannot answer now. By default, [`StoreError::unsupported`].
    fn erase(
        &self,
        id: &str,
        version: u64,
    ) -> impl Future<Output = Result<bool, StoreError>> + Send {
        let _ = (id, version);
        async { Err(StoreError::unsupported("deleting sessions")) }
    }

    /// Links this process with the others that share the store, as [`Relay`] describes, for as long
    /// as it is polled.
    ///
    /// # Errors
    /// As soon as a letter may have been lost. It is then called again, as a new process. By
    /// default [`StoreError::unsupported`], and each process reaches only its own executors.
    fn relay(&self, relay: &Relay) -> impl Future<Output = Result<(), StoreError>> + Send {
        let _ = relay;
        async { Err(StoreError::unsupported("relaying")) }
    }
}

/// What [`Store::list_in`] is asked for. A list is sorted by rank, and then by the bytes of the ids.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Stretch<'a> {
    /// The list's name, which is ASCII.
    pub list: &'a str,
    /// Whether it is read from the lowest rank up, and not from the highest down.
    pub is_rising: bool,
    /// The rank and the id that the first item comes after, in that direction.
    pub after: (u64, &'a str),
    /// How many at most. Fewer mean that the list ends there.
    pub limit: usize,
}

/// A change of a state's place in one list. A commit has at most one for each list.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Listing {
    /// The list's name, which is ASCII.
    pub list: String,
    /// The state's new rank there, or `None` to take it out, if it is in.
    pub rank: Option<u64>,
}

/// An item of [`Store::list`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Listed {
    /// Whose state this is.
    pub id: String,
    /// The latest [`Commit::active_at`] that was set.
    pub active_at: u64,
    /// [`Commit::state`] of the latest commit.
    pub state: String,
}

impl Listed {
    /// What [`Store::list`] gives.
    #[must_use]
    pub fn new(id: String, active_at: u64, state: String) -> Self {
        Self { id, active_at, state }
    }
}

/// A state, and its version.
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
    /// If set, the commit holds only if nothing is stored, whatever its version. A store that
    /// [can erase](Store::can_erase) is given a high one, so that an id's versions never repeat.
    pub is_first: bool,
    /// The new state.
    pub state: String,
    /// Who holds the session's open turn, if it has one. It is empty while the turn waits for an executor.
    pub holder: Option<Arc<str>>,
    /// Its new place in [`Store::list`], in microseconds since 1970. `None` leaves it as it was.
    pub active_at: Option<u64>,
    /// What to append to the log.
    pub entries: Vec<NewEntry>,
    /// What changes in the lists of [`Store::list_in`].
    pub listings: Vec<Listing>,
    /// What to append to [the feed](Store::read_feed), as JSON.
    pub changes: Vec<String>,
}

impl Commit {
    /// Of a state alone.
    pub(crate) fn of(id: impl Into<Arc<str>>, version: u64, state: String) -> Self {
        Self {
            id: id.into(),
            version,
            is_first: false,
            state,
            holder: Default::default(),
            active_at: Default::default(),
            entries: Default::default(),
            listings: Default::default(),
            changes: Default::default(),
        }
    }

    /// The version that must be stored, 0 being none.
    pub(crate) fn replaces(&self) -> u64 {
        if self.is_first { 0 } else { self.version.wrapping_sub(1) }
    }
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
    kind: Failure,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Failure {
    Unavailable,
    Rejected,
    Unsupported,
}

impl StoreError {
    /// It failed for now. The executor keeps its event and sends it again.
    pub fn unavailable(cause: impl fmt::Display) -> Self {
        Self { message: cause.to_string(), kind: Failure::Unavailable }
    }

    /// It will never take this commit. The executor drops the event and fails its turn.
    pub fn rejected(cause: impl fmt::Display) -> Self {
        Self { message: cause.to_string(), kind: Failure::Rejected }
    }

    /// It has no such method. The application gets [`ErrorKind::Invalid`].
    pub fn unsupported(what: impl fmt::Display) -> Self {
        Self {
            message: format!("{what} is not supported by this store"),
            kind: Failure::Unsupported,
        }
    }

    pub(crate) fn is_unsupported(&self) -> bool {
        self.kind == Failure::Unsupported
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
        if error.is_unsupported() {
            return Self::new(ErrorKind::Invalid, error);
        }
        tracing::warn!(cause = ?error.message, "the store failed");
        if error.kind == Failure::Rejected {
            Self::refused(JsonRpcErrorCode::INVALID_PARAMS, "the store rejected it")
        } else {
            Self::caused(ErrorKind::Storage, "the store failed", error)
        }
    }
}
