//! The embedded store: one SQLite file.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use sqlx::sqlite::SqlitePoolOptions;
use sqlx::{QueryBuilder, SqliteConnection, SqlitePool};

use super::sql::{CommitQueue, GroupWriter, signed, text, text_pairs, versioned};
use super::{Commit, Committed, Store, StoreError, Versioned};
use crate::harness::AgentPlatform;
use crate::sqlite::{Format, options};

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
            PRIMARY KEY (id, position)
        ) STRICT;
        CREATE UNIQUE INDEX entry_keys ON entries (id, key) WHERE key IS NOT NULL"],
    locking: "PRAGMA locking_mode = NORMAL",
};
/// Keeps a statement below SQLite's limit on bound values.
const ROWS_PER_STATEMENT: usize = 1024;

/// Sessions in a SQLite file, for one harness process. A commit returns once it is synced to disk.
/// Clones share the connections, which close when the last is dropped.
#[derive(Clone, Debug)]
pub struct SqliteStore {
    readers: SqlitePool,
    commits: CommitQueue,
}

impl SqliteStore {
    /// Opens the file and checks it through, or makes it, readable by its owner alone. Cancel safe.
    ///
    /// # Errors
    /// [`ErrorKind::Storage`](crate::ErrorKind::Storage) if it cannot be opened, is damaged, is of a
    /// newer format or is some other database. The file is then left as it was.
    pub async fn open(path: impl AsRef<Path>) -> crate::Result<Self> {
        let path = path.as_ref();
        let writer = FORMAT.open(path).await?;
        let file = std::path::absolute(path).map_err(|error| FORMAT.refusal(path, error))?;
        let pool = SqlitePoolOptions::new().max_connections(4).test_before_acquire(false);
        Ok(Self {
            readers: pool.connect_lazy_with(options(&file)),
            commits: CommitQueue::spawn(writer),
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
        let sql =
            "SELECT json FROM entries WHERE id = ? AND position >= ? ORDER BY position LIMIT ?";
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
}

impl AgentPlatform for SqliteStore {
    type Store = Self;

    fn store(&self) -> &Self {
        self
    }
}

impl GroupWriter for SqliteConnection {
    async fn write(&mut self, group: &[Commit]) -> sqlx::Result<HashSet<Vec<u8>>> {
        let written = write_group(self, group).await;
        if written.is_err() {
            // After some errors SQLite has rolled back already, which sqlx's transactions lose
            // track of.
            let _ = sqlx::query("ROLLBACK").execute(self).await;
        }
        written
    }
}

/// A few statements for the whole group, since each costs a trip to the connection's thread.
async fn write_group(
    connection: &mut SqliteConnection,
    group: &[Commit],
) -> sqlx::Result<HashSet<Vec<u8>>> {
    sqlx::query("BEGIN IMMEDIATE").execute(&mut *connection).await?;
    let mut refused = HashSet::<Vec<u8>>::new();
    let mut claims = Vec::new();
    for commit in group {
        let keys = commit.entries.iter().map(|entry| entry.key.as_deref());
        claims
            .extend(keys.chain(commit.entries.is_empty().then_some(None)).map(|key| (commit, key)));
    }
    for claims in claims.chunks(ROWS_PER_STATEMENT) {
        let mut check = QueryBuilder::new("WITH claim (id, version, key) AS (");
        check.push_values(claims, |mut row, (commit, key)| {
            row.push_bind(commit.id.as_bytes()).push_bind(signed(commit.version));
            row.push_bind(key.map(str::as_bytes));
        });
        check.push(
            ") SELECT id FROM claim
             WHERE version - 1 != coalesce((SELECT version FROM states WHERE id = claim.id), 0)
                OR EXISTS (SELECT 1 FROM entries WHERE id = claim.id AND key = claim.key)",
        );
        refused.extend(check.build_query_scalar::<Vec<u8>>().fetch_all(&mut *connection).await?);
    }
    let held: Vec<_> =
        group.iter().filter(|commit| !refused.contains(commit.id.as_bytes())).collect();
    for commits in held.chunks(ROWS_PER_STATEMENT) {
        let mut upsert = QueryBuilder::new("INSERT INTO states ");
        upsert.push_values(commits, |mut row, commit| {
            row.push_bind(commit.id.as_bytes()).push_bind(signed(commit.version));
            row.push_bind(commit.holder.as_deref().map(str::as_bytes))
                .push_bind(commit.state.as_bytes());
        });
        upsert.push(
            " ON CONFLICT (id) DO UPDATE
              SET version = excluded.version, holder = excluded.holder, state = excluded.state",
        );
        upsert.build().execute(&mut *connection).await?;
    }
    let mut entries = Vec::new();
    for commit in &held {
        entries.extend(commit.entries.iter().map(|entry| (commit.id.as_bytes(), entry)));
    }
    for entries in entries.chunks(ROWS_PER_STATEMENT) {
        let mut append = QueryBuilder::new("INSERT INTO entries ");
        append.push_values(entries, |mut row, (id, entry)| {
            row.push_bind(*id).push_bind(signed(entry.position));
            row.push_bind(entry.key.as_deref().map(str::as_bytes)).push_bind(entry.json.as_bytes());
        });
        append.build().execute(&mut *connection).await?;
    }
    sqlx::query("COMMIT").execute(connection).await?;
    Ok(held.iter().map(|commit| commit.id.as_bytes().to_vec()).collect())
}
