//! Opens one of our SQLite files: makes it, migrates it, or refuses it untouched.

use std::path::Path;
use std::time::Duration;

use sqlx::sqlite::SqliteConnectOptions;
use sqlx::{AssertSqlSafe, ConnectOptions, Connection, QueryBuilder, Sqlite, SqliteConnection};

use crate::error::{Error, ErrorKind, Result};

/// Long enough for a process that was just killed to let go of the file.
const BUSY_TIMEOUT: Duration = Duration::from_secs(2);
/// Keeps a statement below SQLite's limit on bound values.
pub(crate) const ROWS_PER_STATEMENT: usize = 1024;
const SQLITE_BUSY: i32 = 5;
const SQLITE_CORRUPT: i32 = 11;
const SQLITE_NOTADB: i32 = 26;

pub(crate) struct Format {
    pub(crate) name: &'static str,
    pub(crate) application_id: i32,
    /// Step `n` takes version `n` to `n + 1`. Steps are only ever added.
    pub(crate) migrations: &'static [&'static str],
    /// Run before the file is first read.
    pub(crate) locking: &'static str,
    /// Run on a new file only, since it is a write, and the disk may be full.
    pub(crate) vacuum: &'static str,
    /// A larger file is not checked through, which takes time in step with its size.
    pub(crate) checked_bytes: i64,
}

pub(crate) fn options(path: &Path) -> SqliteConnectOptions {
    SqliteConnectOptions::new()
        .filename(path)
        .busy_timeout(BUSY_TIMEOUT)
        .disable_statement_logging()
}

impl Format {
    pub(crate) fn refusal(
        &self,
        path: &Path,
        cause: impl Into<Box<dyn std::error::Error + Send + Sync>>,
    ) -> Error {
        let what = format!("cannot use {} as the {}", path.display(), self.name);
        Error::caused(ErrorKind::Storage, what, cause)
    }

    pub(crate) async fn open(&self, path: &Path) -> Result<SqliteConnection> {
        // Absolute, so that SQLite reads no name as `:memory:` or as a URI.
        let file = std::path::absolute(path).map_err(|error| self.refusal(path, error))?;
        create_private(&file).map_err(|error| self.refusal(path, error))?;
        let failed = |error| self.refusal(path, explain(error));
        let mut connection = options(&file).connect().await.map_err(failed)?;
        let error = match self.prepare(&mut connection).await {
            Ok(None) => return Ok(connection),
            Ok(Some(objection)) => self.refusal(path, objection),
            Err(error) => failed(error),
        };
        let _ = connection.close().await;
        Err(error)
    }

    /// Gives the reason why the file is not ours to use, if there is one.
    async fn prepare(&self, connection: &mut SqliteConnection) -> sqlx::Result<Option<String>> {
        sqlx::raw_sql(self.locking).execute(&mut *connection).await?;
        let header = "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_schema) \
                      FROM pragma_application_id, pragma_user_version";
        let found: (i32, u32, u32) = sqlx::query_as(header).fetch_one(&mut *connection).await?;
        let latest = self.migrations.len();
        if found != (0, 0, 0) && found.0 != self.application_id {
            return Ok(Some("it is a database of something else".to_owned()));
        }
        if found.1 as usize > latest {
            return Ok(Some(format!(
                "its format {} is newer than this release's {latest}",
                found.1
            )));
        }
        let size = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size";
        let bytes: i64 = sqlx::query_scalar(size).fetch_one(&mut *connection).await?;
        if bytes <= self.checked_bytes {
            let check = sqlx::query_scalar("PRAGMA quick_check(1)").fetch_one(&mut *connection);
            let verdict: String = check.await?;
            if verdict != "ok" {
                return Ok(Some(format!("it is damaged: {verdict}")));
            }
        }
        // The journal's limit is above its usual 4 MB, since syncing a file that grows costs double.
        let settings =
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;
                        PRAGMA temp_store = MEMORY; PRAGMA journal_size_limit = 8000000";
        if found == (0, 0, 0) {
            sqlx::raw_sql(self.vacuum).execute(&mut *connection).await?;
        }
        sqlx::raw_sql(settings).execute(&mut *connection).await?;

        let mut change = connection.begin_with("BEGIN IMMEDIATE").await?;
        let (_, version, _): (i32, u32, u32) =
            sqlx::query_as(header).fetch_one(&mut *change).await?;
        for (step, reached) in self.migrations.iter().zip(1..).skip(version as usize) {
            let id = self.application_id;
            let sql =
                format!("{step}; PRAGMA application_id = {id}; PRAGMA user_version = {reached}");
            sqlx::raw_sql(AssertSqlSafe(sql)).execute(&mut *change).await?;
        }
        change.commit().await.map(|()| None)
    }
}

/// Ends a script that opens a transaction, and runs it in one trip to the connection's thread.
pub(crate) async fn commit_script(
    connection: &mut SqliteConnection,
    mut script: QueryBuilder<Sqlite>,
) -> sqlx::Result<()> {
    let written = script.push("COMMIT").build().execute(&mut *connection).await;
    if written.is_err() {
        // After some errors SQLite has rolled back already, and this one fails.
        let _ = sqlx::query("ROLLBACK").execute(connection).await;
    }
    written.map(drop)
}

/// Moves the journal into the file and empties it, since it has the pages as they were.
pub(crate) async fn empty_journal(connection: &mut SqliteConnection) -> sqlx::Result<()> {
    let checkpoint = sqlx::query_scalar("PRAGMA wal_checkpoint(TRUNCATE)");
    // SQLite reports a reader in the way as a row, and not as an error.
    let was_busy: bool = checkpoint.fetch_one(connection).await?;
    if was_busy {
        return Err(std::io::Error::other("a reader keeps the journal from being emptied").into());
    }
    Ok(())
}

fn explain(error: sqlx::Error) -> Box<dyn std::error::Error + Send + Sync> {
    let code = error.as_database_error().and_then(|error| error.code()?.parse::<i32>().ok());
    match code.map(|extended| extended & 0xff) {
        Some(SQLITE_BUSY) => "it is in use by another process".into(),
        Some(SQLITE_CORRUPT | SQLITE_NOTADB) => "it is damaged, or is no database".into(),
        _ => error.into(),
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
