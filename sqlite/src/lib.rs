//! The SQLite files of the BMA Executor Protocol's SDK: each is made, migrated or refused untouched,
//! and its statements run off the async threads. Programs use it through `bma-executor-sdk`.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bma_executor_rpc::{Error, ErrorExt, ErrorKind, Result};
use rusqlite::{Connection, ErrorCode, OpenFlags, TransactionBehavior};
use tokio::sync::Mutex;

/// Long enough for a process that was just killed to let go of the file.
const BUSY_TIMEOUT: Duration = Duration::from_secs(2);
/// The journal's limit is above its usual 4 MB, since syncing a file that grows costs double.
const SETTINGS: &str = "
    PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;
    PRAGMA secure_delete = ON; PRAGMA temp_store = MEMORY; PRAGMA journal_size_limit = 8000000";

/// Why work on a file failed.
pub type Cause = Box<dyn std::error::Error + Send + Sync>;

/// One kind of file.
#[derive(Debug)]
pub struct Format {
    /// What errors call it.
    pub name: &'static str,
    /// Tells it from any other database.
    pub application_id: i32,
    /// Step `n` takes version `n` to `n + 1`. Steps are only ever added.
    pub migrations: &'static [&'static str],
    /// Whether one connection keeps the file to itself.
    pub is_exclusive: bool,
    /// Whether the file shrinks as rows are deleted.
    pub shrinks: bool,
    /// A larger file is not checked through, which takes time in step with its size.
    pub checked_bytes: i64,
}

/// What a file says that it is. A new one has all at 0.
#[derive(Default, PartialEq)]
struct Header {
    application_id: i32,
    version: u32,
    tables: u32,
}

impl Header {
    fn read(connection: &Connection) -> rusqlite::Result<Self> {
        let sql = "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_schema)
                   FROM pragma_application_id, pragma_user_version";
        connection.query_row(sql, [], |row| {
            Ok(Self { application_id: row.get(0)?, version: row.get(1)?, tables: row.get(2)? })
        })
    }
}

impl Format {
    /// The error for a file that cannot be used.
    pub fn refusal(&self, path: &Path, cause: impl Into<Cause>) -> Error {
        let what = format!("cannot use {} as the {}", path.display(), self.name);
        Error::caused(ErrorKind::Storage, what, cause)
    }

    /// Opens the file, or makes it, readable by its owner alone. It blocks: see [`unblock`].
    ///
    /// # Errors
    /// A [refusal](Self::refusal) that names the cause. The file is then as it was.
    pub fn open(&self, path: &Path) -> Result<Connection> {
        self.try_open(path).map_err(|cause| self.refusal(path, explain(cause)))
    }

    fn try_open(&self, path: &Path) -> Result<Connection, Cause> {
        create_private(path)?;
        let mut connection = connect(path)?;
        if self.is_exclusive {
            connection.execute_batch("PRAGMA locking_mode = EXCLUSIVE")?;
        }
        let header = Header::read(&connection)?;
        self.check(&connection, &header)?;
        // On a new file only, since it is a write, and the disk may be full.
        if self.shrinks && header == Header::default() {
            connection.execute_batch("PRAGMA auto_vacuum = FULL")?;
        }
        connection.execute_batch(SETTINGS)?;
        self.migrate(&mut connection)?;
        Ok(connection)
    }

    fn check(&self, connection: &Connection, header: &Header) -> Result<(), Cause> {
        let latest = self.migrations.len();
        if *header != Header::default() && header.application_id != self.application_id {
            return Err("it is a database of something else".into());
        } else if header.version as usize > latest {
            return Err(format!(
                "its format {} is newer than this release's {latest}",
                header.version
            )
            .into());
        }
        let size = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size";
        let bytes: i64 = connection.query_row(size, [], |row| row.get(0))?;
        if bytes <= self.checked_bytes {
            let verdict: String =
                connection.query_row("PRAGMA quick_check(1)", [], |row| row.get(0))?;
            if verdict != "ok" {
                return Err(format!("it is damaged: {verdict}").into());
            }
        }
        Ok(())
    }

    fn migrate(&self, connection: &mut Connection) -> rusqlite::Result<()> {
        let change = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        // Again, since another process may have migrated it before the lock was ours.
        let version = Header::read(&change)?.version;
        for (step, reached) in self.migrations.iter().zip(1..).skip(version as usize) {
            change.execute_batch(step)?;
            change.pragma_update(None, "application_id", self.application_id)?;
            change.pragma_update(None, "user_version", reached)?;
        }
        change.commit()
    }
}

/// One more connection to a file that exists. It blocks.
///
/// # Errors
/// If the file cannot be opened.
pub fn connect(path: &Path) -> Result<Connection, Cause> {
    // Absolute, so that SQLite reads no name as `:memory:`.
    let file = std::path::absolute(path)?;
    let connection = Connection::open_with_flags(
        file,
        OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX,
    )?;
    connection.busy_timeout(BUSY_TIMEOUT)?;
    Ok(connection)
}

/// Moves the journal into the file and empties it, since it has deleted rows as they were.
///
/// # Errors
/// Also if a reader is in the way, which SQLite itself reports as a row and not as an error.
pub fn empty_journal(connection: &Connection) -> Result<(), Cause> {
    let was_busy: bool =
        connection.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |row| row.get(0))?;
    if was_busy { Err("a reader keeps the journal from being emptied".into()) } else { Ok(()) }
}

/// Runs blocking work on a thread of the runtime's. A dropped call runs to its end.
///
/// # Errors
/// Those of `work`, and [`ErrorKind::Storage`] if the runtime is shutting down.
pub async fn unblock<T: Send + 'static, E: From<Error> + Send + 'static>(
    work: impl FnOnce() -> Result<T, E> + Send + 'static,
) -> Result<T, E> {
    tokio::task::spawn_blocking(work)
        .await
        .unwrap_or_else(|error| Err(Error::caused(ErrorKind::Storage, "SQLite", error).into()))
}

/// A connection, or what holds one, for async code. Clones share it, and take turns in order.
#[derive(Debug)]
pub struct Worker<T>(Arc<Mutex<T>>);

impl<T> Clone for Worker<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: Send + 'static> Worker<T> {
    /// It is dropped with the last clone.
    pub fn new(state: T) -> Self {
        Self(Arc::new(Mutex::new(state)))
    }

    /// As [`unblock`], with the state.
    ///
    /// # Errors
    /// Those of [`unblock`], whose cancel safety this shares once it has its turn.
    pub async fn run<R: Send + 'static>(
        &self,
        work: impl FnOnce(&mut T) -> Result<R, Cause> + Send + 'static,
    ) -> Result<R, Cause> {
        let mut state = self.0.clone().lock_owned().await;
        unblock(move || work(&mut state)).await
    }
}

fn explain(cause: Cause) -> Cause {
    match cause.downcast_ref().and_then(rusqlite::Error::sqlite_error_code) {
        Some(ErrorCode::DatabaseBusy) => "it is in use by another process".into(),
        Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) => {
            "it is damaged, or is no database".into()
        }
        _ => cause,
    }
}

/// SQLite would make the file readable by all. Its side files take this one's mode.
fn create_private(path: &Path) -> std::io::Result<()> {
    let mut options = std::fs::OpenOptions::new();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    match options.write(true).create_new(true).open(path) {
        Err(error) if error.kind() != std::io::ErrorKind::AlreadyExists => Err(error),
        _ => Ok(()),
    }
}
