//! The tables, and the statements on them.

use std::sync::Arc;

use tokio::time::{sleep, timeout};
use tokio_postgres::error::SqlState;
use tokio_postgres::types::ToSql;
use tokio_postgres::{Client, Row};

use super::pool::{self, Failure, PATIENCE, Pool};
use super::url::Server;
use crate::error::{Error, ErrorKind};
use crate::harness::store::sql::{
    CommitQueue, GroupWriter, Outcome, entries_of, signed, text, text_pairs, versioned,
};
use crate::harness::store::traits::{Commit, Committed, Store, StoreError, Versioned};
use crate::json::to_json;
use crate::support::{Backoff, debug_as, new_id};

/// Step `n` takes version `n` to `n + 1`. Steps are only ever added.
const MIGRATIONS: &[&str] = &["
    CREATE TABLE bma_format (version integer NOT NULL);
    INSERT INTO bma_format VALUES (0);
    CREATE TABLE bma_states (
        id bytea PRIMARY KEY, version bigint NOT NULL, holder bytea, state bytea NOT NULL
    ) WITH (fillfactor = 50);
    CREATE INDEX bma_open_states ON bma_states (holder) WHERE holder IS NOT NULL;
    CREATE TABLE bma_entries (
        id bytea NOT NULL, position bigint NOT NULL, key bytea, json bytea NOT NULL,
        PRIMARY KEY (id, position)
    );
    CREATE UNIQUE INDEX bma_entry_keys ON bma_entries (key, id) WHERE key IS NOT NULL"];
const MIGRATION_LOCK: i64 = i64::from_be_bytes(*b"BMAstore");
const CHANNEL: &str = "bma_entries";
const READERS: usize = 8;

/// A notice is `<origin> <JSON list of ids>`. The server takes 8,000 bytes of it; beyond this, the
/// list is left out and means any.
const MAX_NOTICE_BYTES: usize = 7900;

/// One statement, so one round trip and one sync for a whole group. The version is checked again
/// once its row is locked, since another process may have been first.
const WRITE_GROUP: &str = "
    WITH stepped AS (
        INSERT INTO bma_states AS stored
        SELECT id,
            CASE WHEN version - 1 = coalesce((SELECT version FROM bma_states WHERE id = step.id), 0)
                THEN version END,
            holder, state
        FROM unnest($1::bytea[], $2::bigint[], $3::bytea[], $4::bytea[])
            AS step (id, version, holder, state)
        ON CONFLICT (id) DO UPDATE
        SET version = CASE WHEN stored.version = excluded.version - 1 THEN excluded.version END,
            holder = excluded.holder, state = excluded.state
        RETURNING 1
    ), appended AS (
        INSERT INTO bma_entries SELECT * FROM unnest($5::bytea[], $6::bigint[], $7::bytea[], $8::bytea[])
    )
    SELECT count(*), CASE WHEN cardinality($5) > 0 THEN pg_notify($9, $10)::text END FROM stepped";

/// Sessions in PostgreSQL, in three tables whose names start with `bma_`. Give each harness a
/// store of its own: its subscribers then see what the others store. Clones share up to ten
/// connections, which close when the last is dropped.
#[derive(Clone)]
pub struct PostgresStore {
    server: Arc<Server>,
    readers: Arc<Pool>,
    commits: CommitQueue,
    /// Marks this store's own notices.
    origin: Arc<str>,
}

impl PostgresStore {
    /// Connects to a `postgres://` URL, and makes or migrates the tables. Several processes may do
    /// so at once. The URL, the `PG*` variables and `.pgpass` are read as libpq reads them, but for
    /// `verify-full`, which trusts the system's roots if no others are named. Cancel safe.
    ///
    /// # Errors
    /// [`ErrorKind::Invalid`] for a malformed URL, or one with a setting that is not supported,
    /// which is named. [`ErrorKind::Storage`] if the server cannot be reached, or the tables are of
    /// a newer format or someone else's; they are then left as they were.
    pub async fn connect(url: &str) -> crate::error::Result<Self> {
        let server = Arc::new(Server::from_url(url)?);
        let refusal =
            |cause| Error::caused(ErrorKind::Storage, "cannot use the PostgreSQL store", cause);
        let (mut client, _task) = pool::connect(&server, drop).await.map_err(refusal)?;
        migrate(&mut client).await.map_err(refusal)?;
        let origin: Arc<str> = format!("{} ", new_id("store")).into();
        let writer = Writer { connection: Pool::new(server.clone(), 1), origin: origin.clone() };
        let readers = Arc::new(Pool::new(server.clone(), READERS));
        Ok(Self { server, readers, commits: CommitQueue::spawn(writer), origin })
    }

    async fn listen(&self, changed: &(impl Fn(Option<&str>) + Sync)) -> Result<(), Failure> {
        let (sender, mut notices) = tokio::sync::mpsc::unbounded_channel();
        let listening = pool::connect(&self.server, move |notice| drop(sender.send(notice)));
        let (client, _task) = listening.await?;
        timeout(PATIENCE, client.batch_execute(&format!("LISTEN {CHANNEL}"))).await??;
        changed(None);
        loop {
            match timeout(PATIENCE, notices.recv()).await {
                Ok(Some(notice)) => {
                    let theirs =
                        Some(notice.payload()).filter(|text| !text.starts_with(&*self.origin));
                    let ids = theirs.and_then(|text| text.split_once(' '));
                    match ids.map(|(_, ids)| serde_json::from_str::<Vec<String>>(ids)) {
                        Some(Ok(ids)) => ids.iter().for_each(|id| changed(Some(id))),
                        Some(Err(_)) => changed(None),
                        None => {}
                    }
                }
                Ok(None) => return Ok(()),
                // Silence can also be a link that died without closing.
                Err(_) => timeout(PATIENCE, client.check_connection()).await??,
            }
        }
    }

    async fn select<T>(
        &self,
        sql: &'static str,
        values: &[&(dyn ToSql + Sync)],
        read: impl Fn(&Row) -> Result<T, tokio_postgres::Error>,
    ) -> Result<Vec<T>, StoreError> {
        let rows = self.readers.query(sql, values).await.map_err(StoreError::unavailable)?;
        rows.iter().map(read).collect::<Result<_, _>>().map_err(StoreError::unavailable)
    }
}

async fn migrate(client: &mut Client) -> Result<(), Failure> {
    let change = client.transaction().await?;
    change.batch_execute("SET LOCAL lock_timeout = 0; SET LOCAL statement_timeout = 0").await?;
    change.execute("SELECT pg_advisory_xact_lock($1)", &[&MIGRATION_LOCK]).await?;
    let count = "SELECT count(*) FROM pg_tables WHERE schemaname = current_schema()
                 AND tablename IN ('bma_format', 'bma_states', 'bma_entries')";
    let stored: Option<i32> = match change.query_one(count, &[]).await?.try_get(0)? {
        0_i64 => Some(0),
        3 => {
            let row = change.query_one("SELECT version FROM bma_format", &[]).await;
            row.and_then(|row| row.try_get(0)).ok()
        }
        _ => None,
    };
    let Some(version) = stored.and_then(|version| usize::try_from(version).ok()) else {
        return Err(Failure::new("its bma_ tables are incomplete, or belong to something else"));
    };
    let Some(steps) = MIGRATIONS.get(version..) else {
        let latest = MIGRATIONS.len();
        return Err(Failure::new(format!(
            "its format {version} is newer than this release's {latest}"
        )));
    };
    for step in steps {
        change
            .batch_execute(&format!("{step}; UPDATE bma_format SET version = version + 1"))
            .await?;
    }
    Ok(change.commit().await?)
}

impl Store for PostgresStore {
    async fn load(&self, id: &str) -> Result<Option<Versioned>, StoreError> {
        let sql = "SELECT version, state FROM bma_states WHERE id = $1";
        let read = |row: &Row| Ok((row.try_get(0)?, row.try_get(1)?));
        self.select(sql, &[&id.as_bytes()], read).await?.pop().map(versioned).transpose()
    }

    async fn commit(&self, commit: Commit) -> Result<Committed, StoreError> {
        self.commits.commit(commit).await
    }

    async fn read(&self, id: &str, from: u64, limit: usize) -> Result<Vec<Arc<str>>, StoreError> {
        let sql = "SELECT json FROM bma_entries WHERE id = $1 AND position >= $2
                   ORDER BY position LIMIT $3";
        let (from, limit) = (signed(from), signed(limit as u64));
        let rows = self.select(sql, &[&id.as_bytes(), &from, &limit], |row| row.try_get(0)).await?;
        rows.into_iter().map(|json| text(json).map(Arc::from)).collect()
    }

    async fn find(&self, id: &str, key: &str) -> Result<Option<u64>, StoreError> {
        let sql = "SELECT position FROM bma_entries WHERE id = $1 AND key = $2";
        let found =
            self.select(sql, &[&id.as_bytes(), &key.as_bytes()], |row| row.try_get(0)).await;
        Ok(found?.pop().map(i64::unsigned_abs))
    }

    async fn list_open(&self, holder: Option<&str>) -> Result<Vec<(String, String)>, StoreError> {
        let read = |row: &Row| Ok((row.try_get(0)?, row.try_get(1)?));
        let rows = if let Some(holder) = holder {
            let sql = "SELECT id, holder FROM bma_states WHERE holder = $1";
            self.select(sql, &[&holder.as_bytes()], read).await
        } else {
            self.select("SELECT id, holder FROM bma_states WHERE holder IS NOT NULL", &[], read)
                .await
        };
        text_pairs(rows?)
    }

    async fn watch(&self, changed: impl Fn(Option<&str>) + Send + Sync) {
        loop {
            if let Err(error) = self.listen(&changed).await {
                tracing::debug!(%error, "listening to PostgreSQL failed");
            }
            sleep(Backoff::RETRY.delay(1)).await;
        }
    }
}

debug_as!(PostgresStore);

struct Writer {
    connection: Pool,
    origin: Arc<str>,
}

impl GroupWriter for Writer {
    async fn write(&mut self, group: &[Commit]) -> Outcome {
        fn column<'a, R, T>(rows: &'a [R], cell: impl Fn(&'a R) -> T) -> Vec<T> {
            rows.iter().map(cell).collect()
        }
        let entries = entries_of(group);
        let grown = group.iter().filter(|commit| !commit.entries.is_empty());
        let grown = to_json(&grown.map(|commit| &commit.id).collect::<Vec<_>>());
        let grown = Some(grown.as_str()).filter(|ids| ids.len() <= MAX_NOTICE_BYTES);
        let values: [&(dyn ToSql + Sync); 10] = [
            &column(group, |commit| commit.id.as_bytes()),
            &column(group, |commit| signed(commit.version)),
            &column(group, |commit| commit.holder.as_deref().map(str::as_bytes)),
            &column(group, |commit| commit.state.as_bytes()),
            &column(&entries, |(id, _)| *id),
            &column(&entries, |(_, entry)| signed(entry.position)),
            &column(&entries, |(_, entry)| entry.key.as_deref().map(str::as_bytes)),
            &column(&entries, |(_, entry)| entry.json.as_bytes()),
            &CHANNEL,
            &[&self.origin, grown.unwrap_or_default()].concat(),
        ];
        let conflicts = [Some(&SqlState::UNIQUE_VIOLATION), Some(&SqlState::NOT_NULL_VIOLATION)];
        match self.connection.query(WRITE_GROUP, &values).await {
            Ok(_) => Ok(Committed::Done),
            Err(failure) if conflicts.contains(&failure.code()) => Ok(Committed::Conflict),
            Err(failure) => Err(StoreError::unavailable(failure)),
        }
    }
}
