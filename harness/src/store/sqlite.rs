//! The embedded store: one SQLite file.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use bma_executor_rpc::sync::lock;
use bma_executor_sqlite::{Cause, Format, Worker, connect, empty_journal, unblock};
use rusqlite::{
    Connection, ErrorCode, OptionalExtension, Params, Row, Transaction, TransactionBehavior, params,
};
use tokio::sync::Semaphore;

use super::page::first_page;
use super::sql::{
    CommitQueue, ERASED_AT_A_TIME, GroupWriter, Outcome, change, listed, signed, text, text_pairs,
    versioned,
};
use super::traits::{Commit, Committed, Listed, Store, StoreError, Stretch, Versioned};

const READERS: usize = 4;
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
        END",
    // The tables stay as they are. States are written in a form that format 2 lacks.
    "",
    // A reader goes by the state itself, so a session with an open turn can stand in both lists.
    "
        CREATE TABLE listings (
            id BLOB NOT NULL, list TEXT NOT NULL, rank INTEGER NOT NULL, PRIMARY KEY (id, list)
        ) STRICT, WITHOUT ROWID;
        INSERT INTO listings SELECT id, 'created',
            CASE WHEN json_valid(state) THEN coalesce(state ->> 'created_at', 0) ELSE 0 END
        FROM states WHERE active_at > 0;
        INSERT INTO listings SELECT id, column1, active_at FROM states, (VALUES ('running'), ('waiting'))
        WHERE active_at > 0 AND holder IS NOT NULL;
        CREATE INDEX ranked_listings ON listings (list, rank, id);
        CREATE TABLE changes (position INTEGER PRIMARY KEY, json BLOB NOT NULL) STRICT"],
    is_exclusive: false,
    shrinks: false,
    checked_bytes: 4 << 20,
};

const READ_ENTRIES: &str = "
    SELECT json FROM entries WHERE serial IN (
        SELECT serial FROM (
            SELECT serial FROM positions WHERE id = ?1 AND position >= ?2 ORDER BY position LIMIT ?3
        )
        UNION ALL
        SELECT serial FROM entries WHERE serial > (SELECT serial FROM indexed) AND id = ?1 AND position >= ?2
    ) ORDER BY serial LIMIT ?3";

/// Sessions in a SQLite file, for one harness process. A commit returns once it is synced to disk.
/// Clones share the connections, which close when the last is dropped.
#[derive(Clone, Debug)]
pub struct SqliteStore {
    readers: Arc<Readers>,
    commits: CommitQueue,
    writer: Worker<Writer>,
}

#[derive(Debug)]
struct Readers {
    file: PathBuf,
    places: Semaphore,
    idle: Mutex<Vec<Connection>>,
}

impl SqliteStore {
    /// Opens the file, or makes it, readable by its owner alone. One of up to 4 MiB is checked
    /// through. Cancel safe.
    ///
    /// # Errors
    /// [`ErrorKind::Storage`](bma_executor_rpc::ErrorKind::Storage) if it cannot be opened, is damaged, is of a
    /// newer format or is some other database. The file is then left as it was.
    pub async fn open(path: impl AsRef<Path>) -> bma_executor_rpc::Result<Self> {
        let path = path.as_ref().to_owned();
        let file = std::path::absolute(&path).map_err(|error| FORMAT.refusal(&path, error))?;
        let connection = unblock(move || FORMAT.open(&path)).await?;
        let writer = Worker::new(Writer { connection, unindexed: MAX_UNINDEXED });
        let readers = Readers { file, places: Semaphore::new(READERS), idle: Mutex::default() };
        Ok(Self { readers: readers.into(), commits: CommitQueue::spawn(writer.clone()), writer })
    }

    async fn select<T: Send + 'static>(
        &self,
        sql: &'static str,
        values: impl Params + Send + 'static,
        read: fn(&Row<'_>) -> rusqlite::Result<T>,
    ) -> Result<Vec<T>, StoreError> {
        self.with_statement(sql, move |statement| statement.query_map(values, read)?.collect())
            .await
    }

    async fn with_statement<T: Send + 'static>(
        &self,
        sql: &'static str,
        query: impl FnOnce(&mut rusqlite::Statement<'_>) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T, StoreError> {
        let _place = self.readers.places.acquire().await;
        let readers = self.readers.clone();
        let rows = unblock(move || -> Result<_, Cause> {
            let idle = lock(&readers.idle).pop();
            let connection = idle.map_or_else(|| connect(&readers.file), Ok)?;
            let rows = query(&mut *connection.prepare_cached(sql)?)?;
            lock(&readers.idle).push(connection);
            Ok(rows)
        });
        rows.await.map_err(StoreError::unavailable)
    }
}

fn blob(text: &str) -> Vec<u8> {
    text.into()
}

impl Store for SqliteStore {
    async fn load(&self, id: &str) -> Result<Option<Versioned>, StoreError> {
        let sql = "SELECT version, state FROM states WHERE id = ?";
        self.select(sql, [blob(id)], |row| row.try_into()).await?.pop().map(versioned).transpose()
    }

    async fn commit(&self, commit: Commit) -> Result<Committed, StoreError> {
        self.commits.commit(commit).await
    }

    async fn read(&self, id: &str, from: u64, limit: usize) -> Result<Vec<Arc<str>>, StoreError> {
        let values = (blob(id), signed(from), signed(limit as u64));
        let rows = self.with_statement(READ_ENTRIES, |statement| {
            let rows = statement.query_map(values, |row| row.get(0))?;
            first_page(rows, |row| row.as_ref().map_or(0, Vec::len)).into_iter().collect()
        });
        let rows: Vec<Vec<u8>> = rows.await?;
        rows.into_iter().map(|json| text(json).map(Arc::from)).collect()
    }

    async fn find(&self, id: &str, key: &str) -> Result<Option<u64>, StoreError> {
        let sql = "SELECT position FROM entries WHERE id = ? AND key = ?";
        Ok(self
            .select(sql, [blob(id), blob(key)], |row| row.get(0))
            .await?
            .pop()
            .map(i64::unsigned_abs))
    }

    async fn list_open(&self, holder: Option<&str>) -> Result<Vec<(String, String)>, StoreError> {
        let rows = match holder {
            Some(holder) => {
                self.select(
                    "SELECT id, holder FROM states WHERE holder = ?",
                    [blob(holder)],
                    |row| row.try_into(),
                )
                .await
            }
            None => {
                self.select("SELECT id, holder FROM states WHERE holder IS NOT NULL", (), |row| {
                    row.try_into()
                })
                .await
            }
        };
        text_pairs(rows?)
    }

    async fn list(&self, below: (u64, &str), limit: usize) -> Result<Vec<Listed>, StoreError> {
        let sql = "SELECT id, active_at, state FROM states WHERE active_at IS NOT NULL AND (active_at, id) < (?, ?)
                   ORDER BY active_at DESC, id DESC LIMIT ?";
        let (time, id) = below;
        let rows = self
            .select(sql, (signed(time), blob(id), signed(limit as u64)), |row| row.try_into())
            .await?;
        rows.into_iter().map(listed).collect()
    }

    async fn list_in(&self, stretch: Stretch<'_>) -> Result<Vec<Listed>, StoreError> {
        let Stretch { list, is_rising, after: (rank, id), limit } = stretch;
        let sql = if is_rising {
            "SELECT id, rank, state FROM listings CROSS JOIN states USING (id)
             WHERE list = ? AND (rank, listings.id) > (?, ?) ORDER BY rank, listings.id LIMIT ?"
        } else {
            "SELECT id, rank, state FROM listings CROSS JOIN states USING (id)
             WHERE list = ? AND (rank, listings.id) < (?, ?) ORDER BY rank DESC, listings.id DESC LIMIT ?"
        };
        let values = (list.to_owned(), signed(rank), blob(id), signed(limit as u64));
        self.select(sql, values, |row| row.try_into()).await?.into_iter().map(listed).collect()
    }

    async fn read_feed(&self, from: u64, limit: usize) -> Result<Vec<(u64, String)>, StoreError> {
        let sql =
            "SELECT position, json FROM changes WHERE position >= ? ORDER BY position LIMIT ?";
        let values = (signed(from), signed(limit as u64));
        self.select(sql, values, |row| row.try_into()).await?.into_iter().map(change).collect()
    }

    async fn feed_end(&self) -> Result<u64, StoreError> {
        let sql = "SELECT coalesce(max(position), 0) FROM changes";
        Ok(self.select(sql, (), |row| row.get(0)).await?.pop().map_or(0, i64::unsigned_abs))
    }

    async fn prune_feed(&self, before: u64) -> Result<(), StoreError> {
        let sql = "DELETE FROM changes WHERE position < ?";
        let pruned =
            self.writer.run(move |writer| Ok(writer.connection.execute(sql, [signed(before)])?));
        pruned.await.map(drop).map_err(StoreError::unavailable)
    }

    fn can_erase(&self) -> bool {
        true
    }

    async fn erase(&self, id: &str, version: u64) -> Result<bool, StoreError> {
        let id = blob(id);
        self.writer
            .run(move |writer| writer.erase(&id, signed(version)))
            .await
            .map_err(StoreError::unavailable)
    }
}

#[derive(Debug)]
struct Writer {
    connection: Connection,
    /// Entries since `positions` was brought up to date. An earlier process may have left some.
    unindexed: usize,
}

impl GroupWriter for Worker<Writer> {
    async fn write(&mut self, group: Arc<[Commit]>) -> Outcome {
        self.run(move |writer| Ok(writer.write(&group)?)).await.map_err(StoreError::unavailable)
    }
}

impl Writer {
    fn erase(&mut self, id: &[u8], version: i64) -> Result<bool, Cause> {
        let change = self.connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        let meant = "SELECT active_at IS NOT NULL FROM states WHERE id = ? AND version = ?";
        let Some(is_session): Option<bool> =
            change.query_row(meant, (id, version), |row| row.get(0)).optional()?
        else {
            return Ok(false);
        };
        change.execute_batch(INDEX_POSITIONS)?;
        let some = "DELETE FROM entries WHERE serial IN (SELECT serial FROM positions WHERE id = ? LIMIT ?)";
        change.execute("DELETE FROM listings WHERE id = ?", [id])?;
        let erased = change.execute(some, (id, ERASED_AT_A_TIME))?;
        change.commit()?;
        if signed(erased as u64) == ERASED_AT_A_TIME {
            return Ok(true);
        }
        // The state stays until the text has left the journal, so that the delete is tried again.
        if is_session {
            empty_journal(&self.connection)?;
        }
        self.connection.execute("DELETE FROM states WHERE id = ?", [id])?;
        if is_session {
            // Only its id is left in there.
            let _ = empty_journal(&self.connection);
        }
        Ok(false)
    }

    /// A transaction that is dropped rolls back.
    fn write(&mut self, group: &[Commit]) -> rusqlite::Result<Committed> {
        let change = self.connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        for commit in group {
            match write_commit(&change, commit) {
                Ok(Committed::Done) => {}
                Err(error) if error.sqlite_error_code() != Some(ErrorCode::ConstraintViolation) => {
                    return Err(error);
                }
                _ => return Ok(Committed::Conflict),
            }
        }
        let mut unindexed =
            self.unindexed + group.iter().map(|commit| commit.entries.len()).sum::<usize>();
        if unindexed >= MAX_UNINDEXED {
            change.execute_batch(INDEX_POSITIONS)?;
            unindexed = 0;
        }
        change.commit()?;
        self.unindexed = unindexed;
        Ok(Committed::Done)
    }
}

/// A known id or key breaks a constraint. OR FAIL spares SQLite a journal for each statement.
fn write_commit(change: &Transaction<'_>, commit: &Commit) -> rusqlite::Result<Committed> {
    let id = commit.id.as_bytes();
    let version = signed(commit.version);
    let holder = commit.holder.as_deref().map(str::as_bytes);
    let state = commit.state.as_bytes();
    if commit.replaces() == 0 {
        let sql = "INSERT OR FAIL INTO states (id, version, holder, state) VALUES (?, ?, ?, ?)";
        change.prepare_cached(sql)?.execute(params![id, version, holder, state])?;
    } else {
        let sql = "UPDATE OR FAIL states SET version = ?2, holder = ?3, state = ?4 WHERE id = ?1 AND version = ?5";
        if change.prepare_cached(sql)?.execute(params![
            id,
            version,
            holder,
            state,
            signed(commit.replaces())
        ])? == 0
        {
            return Ok(Committed::Conflict);
        }
    }
    // Apart, since SQLite rewrites an index for a column that is set to what it was.
    if let Some(time) = commit.active_at {
        change
            .prepare_cached("UPDATE OR FAIL states SET active_at = ? WHERE id = ?")?
            .execute((signed(time), id))?;
    }
    for listing in &commit.listings {
        match listing.rank {
            Some(rank) => change
                .prepare_cached("REPLACE INTO listings VALUES (?, ?, ?)")?
                .execute((id, &listing.list, signed(rank)))?,
            None => change
                .prepare_cached("DELETE FROM listings WHERE id = ? AND list = ?")?
                .execute((id, &listing.list))?,
        };
    }
    for json in &commit.changes {
        change
            .prepare_cached("INSERT OR FAIL INTO changes (json) VALUES (?)")?
            .execute([json.as_bytes()])?;
    }
    let mut insert = change.prepare_cached(
        "INSERT OR FAIL INTO entries (id, position, key, json) VALUES (?, ?, ?, ?)",
    )?;
    for entry in &commit.entries {
        insert.execute((
            id,
            signed(entry.position),
            entry.key.as_deref().map(str::as_bytes),
            entry.json.as_bytes(),
        ))?;
    }
    Ok(Committed::Done)
}
