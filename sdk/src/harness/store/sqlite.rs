//! The embedded store: one SQLite file.

use std::path::Path;
use std::sync::Arc;

use sqlx::error::ErrorKind::{NotNullViolation, UniqueViolation};
use sqlx::sqlite::SqlitePoolOptions;
use sqlx::{Connection, QueryBuilder, SqliteConnection, SqlitePool};
use tokio::sync::Mutex;

use super::sql::{
    CommitQueue, ERASED_AT_A_TIME, GroupWriter, Outcome, entries_of, listed, signed, text,
    text_pairs, versioned,
};
use super::traits::{Commit, Committed, Listed, Store, StoreError, Versioned};
use crate::sqlite::{Format, ROWS_PER_STATEMENT, commit_script, empty_journal, options};

/// An index by position would cost a page for each session in each commit. So `positions` is filled
/// once in this many entries, and a read also scans those after `indexed`.
const MAX_UNINDEXED: usize = 512;
const INDEX_POSITIONS: &str = "
    INSERT OR IGNORE INTO positions SELECT id, position, serial FROM entries
    WHERE serial > (SELECT serial FROM indexed);
    UPDATE indexed SET serial = coalesce((SELECT max(serial) FROM entries), 0);";

const FORMAT: Format = Format {
    name: "SQLite store",
    application_id: i32::from_be_bytes(*b"BMAs"),
    migrations: &["
        CREATE TABLE states (
            id BLOB NOT NULL PRIMARY KEY, version INTEGER NOT NULL, holder BLOB, state BLOB NOT NULL
        ) STRICT;
        CREATE INDEX open_states ON states (holder) WHERE holder IS NOT NULL;
        CREATE TABLE entries (
            id BLOB NOT NULL, position INTEGER NOT NULL, key BLOB, json BLOB NOT NULL,
            serial INTEGER PRIMARY KEY
        ) STRICT;
        CREATE TABLE positions (
            id BLOB NOT NULL, position INTEGER NOT NULL, serial INTEGER NOT NULL,
            PRIMARY KEY (id, position)
        ) STRICT, WITHOUT ROWID;
        CREATE TABLE indexed (serial INTEGER NOT NULL) STRICT;
        INSERT INTO indexed VALUES (0);
        CREATE UNIQUE INDEX entry_keys ON entries (key, id) WHERE key IS NOT NULL",
    // SQLite gives the serials of deleted last rows out again, so `indexed` must fall with them.
    "
        DELETE FROM states WHERE substr(id, 1, 6) = CAST('input:' AS BLOB) AND state = CAST('null' AS BLOB);
        ALTER TABLE states ADD COLUMN active_at INTEGER;
        UPDATE states SET active_at = unixepoch() * 1000000 WHERE substr(id, 1, 8) = CAST('session:' AS BLOB);
        CREATE INDEX active_states ON states (active_at, id) WHERE active_at IS NOT NULL;
        CREATE TRIGGER entry_deleted AFTER DELETE ON entries BEGIN
            DELETE FROM positions WHERE id = old.id AND position = old.position;
            UPDATE indexed SET serial = min(serial, coalesce((SELECT max(serial) FROM entries), 0));
        END"],
    locking: "PRAGMA locking_mode = NORMAL; PRAGMA secure_delete = ON",
    vacuum: "PRAGMA auto_vacuum = NONE",
    checked_bytes: 4 << 20,
};

/// Sessions in a SQLite file, for one harness process. A commit returns once it is synced to disk.
/// Clones share the connections, which close when the last is dropped.
#[derive(Clone, Debug)]
pub struct SqliteStore {
    readers: SqlitePool,
    commits: CommitQueue,
    /// A fair lock, so that erasing and committing take turns.
    writer: Arc<Mutex<Writer>>,
}

impl SqliteStore {
    /// Opens the file, or makes it, readable by its owner alone. One of up to 4 MiB is checked
    /// through. Cancel safe.
    ///
    /// # Errors
    /// [`ErrorKind::Storage`](crate::ErrorKind::Storage) if it cannot be opened, is damaged, is of a
    /// newer format or is some other database. The file is then left as it was.
    pub async fn open(path: impl AsRef<Path>) -> crate::error::Result<Self> {
        let path = path.as_ref();
        let connection = FORMAT.open(path).await?;
        let writer = Arc::new(Mutex::new(Writer { connection, unindexed: MAX_UNINDEXED }));
        let file = std::path::absolute(path).map_err(|error| FORMAT.refusal(path, error))?;
        let pool = SqlitePoolOptions::new().max_connections(4).test_before_acquire(false);
        Ok(Self {
            readers: pool.connect_lazy_with(options(&file)),
            commits: CommitQueue::spawn(writer.clone()),
            writer,
        })
    }
}

impl Store for SqliteStore {
    async fn load(&self, id: &str) -> Result<Option<Versioned>, StoreError> {
        let query =
            sqlx::query_as("SELECT version, state FROM states WHERE id = ?").bind(id.as_bytes());
        let row = query.fetch_optional(&self.readers).await.map_err(StoreError::unavailable)?;
        row.map(versioned).transpose()
    }

    async fn commit(&self, commit: Commit) -> Result<Committed, StoreError> {
        self.commits.commit(commit).await
    }

    async fn read(&self, id: &str, from: u64, limit: usize) -> Result<Vec<Arc<str>>, StoreError> {
        let sql = "
            SELECT json FROM entries WHERE serial IN (
                SELECT serial FROM (
                    SELECT serial FROM positions WHERE id = ?1 AND position >= ?2 ORDER BY position LIMIT ?3
                )
                UNION ALL
                SELECT serial FROM entries
                WHERE serial > (SELECT serial FROM indexed) AND id = ?1 AND position >= ?2
            )
            ORDER BY serial LIMIT ?3";
        let query = sqlx::query_scalar(sql)
            .bind(id.as_bytes())
            .bind(signed(from))
            .bind(signed(limit as u64));
        let rows = query.fetch_all(&self.readers).await.map_err(StoreError::unavailable)?;
        rows.into_iter().map(|json| text(json).map(Arc::from)).collect()
    }

    async fn find(&self, id: &str, key: &str) -> Result<Option<u64>, StoreError> {
        let sql = "SELECT position FROM entries WHERE id = ? AND key = ?";
        let query = sqlx::query_scalar(sql).bind(id.as_bytes()).bind(key.as_bytes());
        query.fetch_optional(&self.readers).await.map_err(StoreError::unavailable)
    }

    async fn list_open(&self, holder: Option<&str>) -> Result<Vec<(String, String)>, StoreError> {
        let query = match holder {
            Some(holder) => sqlx::query_as("SELECT id, holder FROM states WHERE holder = ?")
                .bind(holder.as_bytes()),
            None => sqlx::query_as("SELECT id, holder FROM states WHERE holder IS NOT NULL"),
        };
        text_pairs(query.fetch_all(&self.readers).await.map_err(StoreError::unavailable)?)
    }

    async fn list(&self, below: (u64, &str), limit: usize) -> Result<Vec<Listed>, StoreError> {
        let sql = "SELECT id, active_at, state FROM states
                   WHERE active_at IS NOT NULL AND (active_at, id) < (?, ?)
                   ORDER BY active_at DESC, id DESC LIMIT ?";
        let query = sqlx::query_as(sql).bind(signed(below.0)).bind(below.1.as_bytes());
        let rows = query.bind(signed(limit as u64)).fetch_all(&self.readers).await;
        rows.map_err(StoreError::unavailable)?.into_iter().map(listed).collect()
    }

    fn can_erase(&self) -> bool {
        true
    }

    async fn erase(&self, id: &str, version: u64) -> Result<bool, StoreError> {
        let (writer, id) = (self.writer.clone(), id.to_owned());
        // In a task, so that no dropped call leaves the connection in a transaction.
        let erased = tokio::spawn(async move { writer.lock().await.erase(&id, version).await });
        erased.await.map_err(StoreError::unavailable)?.map_err(StoreError::unavailable)
    }
}

#[derive(Debug)]
struct Writer {
    connection: SqliteConnection,
    /// Entries since `positions` was brought up to date. An earlier process may have left some.
    unindexed: usize,
}

impl GroupWriter for Arc<Mutex<Writer>> {
    async fn write(&mut self, group: &[Commit]) -> Outcome {
        self.lock().await.write(group).await
    }
}

impl Writer {
    async fn erase(&mut self, id: &str, version: u64) -> sqlx::Result<bool> {
        let (id, mut change) =
            (id.as_bytes(), self.connection.begin_with("BEGIN IMMEDIATE").await?);
        let meant = sqlx::query_scalar(
            "SELECT active_at IS NOT NULL FROM states WHERE id = ? AND version = ?",
        )
        .bind(id);
        let Some::<bool>(is_session) =
            meant.bind(signed(version)).fetch_optional(&mut *change).await?
        else {
            return change.rollback().await.map(|()| false);
        };
        sqlx::raw_sql(INDEX_POSITIONS).execute(&mut *change).await?;
        let some = "DELETE FROM entries WHERE serial IN (SELECT serial FROM positions WHERE id = ? LIMIT ?)";
        let erased =
            sqlx::query(some).bind(id).bind(ERASED_AT_A_TIME).execute(&mut *change).await?;
        let has_more = erased.rows_affected().cast_signed() == ERASED_AT_A_TIME;
        change.commit().await?;
        if has_more {
            return Ok(true);
        }
        // The state stays until the text has left the journal, so that the delete is tried again.
        if is_session {
            empty_journal(&mut self.connection).await?;
        }
        sqlx::query("DELETE FROM states WHERE id = ?")
            .bind(id)
            .execute(&mut self.connection)
            .await?;
        if is_session {
            // Only its id is left in there.
            let _ = empty_journal(&mut self.connection).await;
        }
        Ok(false)
    }

    async fn write(&mut self, group: &[Commit]) -> Outcome {
        // OR FAIL spares SQLite a journal for each statement. A failure rolls all back anyway.
        let mut script = QueryBuilder::new(
            "BEGIN IMMEDIATE;
             INSERT OR FAIL INTO states (id, version, holder, state) SELECT column1,
                 iif(column5 = coalesce((SELECT version FROM states WHERE id = column1), 0), column2, NULL),
                 column3, column4
             FROM (",
        );
        script.push_values(group, |mut row, commit| {
            row.push_bind(commit.id.as_bytes()).push_bind(signed(commit.version));
            row.push_bind(commit.holder.as_deref().map(str::as_bytes))
                .push_bind(commit.state.as_bytes());
            row.push_bind(signed(commit.replaces()));
        });
        script.push(
            ") WHERE true ON CONFLICT (id) DO UPDATE
             SET version = excluded.version, holder = excluded.holder, state = excluded.state;",
        );
        // Apart, since SQLite rewrites an index for a column that is set to what it was.
        let active: Vec<_> = group.iter().filter_map(|it| Some((&it.id, it.active_at?))).collect();
        if !active.is_empty() {
            script.push("UPDATE OR FAIL states SET active_at = column2 FROM (");
            script.push_values(active, |mut row, (id, time)| {
                row.push_bind(id.as_bytes()).push_bind(signed(time));
            });
            script.push(") WHERE id = column1;");
        }
        let entries = entries_of(group);
        for entries in entries.chunks(ROWS_PER_STATEMENT) {
            script.push("INSERT OR FAIL INTO entries (id, position, key, json) ").push_values(
                entries,
                |mut row, (id, entry)| {
                    row.push_bind(*id).push_bind(signed(entry.position));
                    row.push_bind(entry.key.as_deref().map(str::as_bytes))
                        .push_bind(entry.json.as_bytes());
                },
            );
            script.push(";");
        }
        let unindexed = self.unindexed + entries.len();
        let is_due = unindexed >= MAX_UNINDEXED;
        if is_due {
            script.push(INDEX_POSITIONS);
        }
        if let Err(error) = commit_script(&mut self.connection, script).await {
            return match error.as_database_error().map(|error| error.kind()) {
                Some(UniqueViolation | NotNullViolation) => Ok(Committed::Conflict),
                _ => Err(StoreError::unavailable(error)),
            };
        }
        self.unindexed = if is_due { 0 } else { unindexed };
        Ok(Committed::Done)
    }
}
