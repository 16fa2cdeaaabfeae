//! The store that several harness processes can share.

use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use sqlx::postgres::{PgConnectOptions, PgListener, PgPoolOptions};
use sqlx::{ConnectOptions, Connection, PgConnection, PgPool};
use tokio::time::{sleep, timeout};

use super::sql::{
    CommitQueue, GroupWriter, entries_of, is_conflict, signed, text, text_pairs, versioned,
};
use super::{Commit, Committed, Store, StoreError, Versioned};
use crate::events::to_raw;
use crate::harness::AgentPlatform;
use crate::support::{Backoff, new_id};
use crate::{Error, ErrorKind};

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
/// How long the server may leave a connection attempt or a write unanswered.
const PATIENCE: Duration = Duration::from_secs(15);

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
    readers: PgPool,
    commits: CommitQueue,
    /// Marks this store's own notices.
    origin: Arc<str>,
}

impl PostgresStore {
    /// Connects to a `postgres://` URL, and makes or migrates the tables. Several processes may do
    /// so at once. Cancel safe.
    ///
    /// # Errors
    /// [`ErrorKind::Invalid`] for a malformed URL. [`ErrorKind::Storage`] if the server cannot be
    /// reached, or the tables are of a newer format or someone else's; they are then left as they
    /// were.
    pub async fn connect(url: &str) -> crate::Result<Self> {
        // The cause is not quoted: it can repeat part of the URL, which holds the password.
        let malformed = |_| Error::new(ErrorKind::Invalid, "the PostgreSQL URL is malformed");
        let options =
            url.parse::<PgConnectOptions>().map_err(malformed)?.disable_statement_logging();
        let refusal = |cause: &dyn fmt::Display| {
            Error::new(ErrorKind::Storage, format!("cannot use the PostgreSQL store: {cause}"))
        };
        let mut connection = in_time(options.connect()).await.map_err(|error| refusal(&error))?;
        if let Some(objection) = migrate(&mut connection).await.map_err(|error| refusal(&error))? {
            return Err(refusal(&objection));
        }
        let origin: Arc<str> = format!("{} ", new_id("store")).into();
        let pool = PgPoolOptions::new().max_connections(9).acquire_timeout(PATIENCE);
        let writer = Writer {
            options: options.clone(),
            connection: Some(connection),
            origin: origin.clone(),
        };
        let commits = CommitQueue::spawn(writer);
        Ok(Self { readers: pool.connect_lazy_with(options), commits, origin })
    }

    async fn listen(&self, changed: &(impl Fn(Option<&str>) + Sync)) -> sqlx::Result<()> {
        let mut listener = PgListener::connect_with(&self.readers).await?;
        listener.eager_reconnect(false);
        in_time(listener.listen(CHANNEL)).await?;
        changed(None);
        loop {
            match timeout(PATIENCE, listener.try_recv()).await {
                Ok(notice) => {
                    let Some(notice) = notice? else { return Ok(()) };
                    let theirs =
                        Some(notice.payload()).filter(|text| !text.starts_with(&*self.origin));
                    let ids = theirs.and_then(|text| text.split_once(' '));
                    match ids.map(|(_, ids)| serde_json::from_str::<Vec<String>>(ids)) {
                        Some(Ok(ids)) => ids.iter().for_each(|id| changed(Some(id))),
                        Some(Err(_)) => changed(None),
                        None => {}
                    }
                }
                // Silence can also be a link that died without closing.
                Err(_) => _ = in_time(sqlx::query("SELECT 1").execute(&mut listener)).await?,
            }
        }
    }
}

async fn in_time<T>(work: impl Future<Output = sqlx::Result<T>>) -> sqlx::Result<T> {
    timeout(PATIENCE, work).await.unwrap_or_else(|late| Err(io::Error::from(late).into()))
}

/// Gives the reason why the tables are not ours to use, if there is one.
async fn migrate(connection: &mut PgConnection) -> sqlx::Result<Option<String>> {
    let mut change = connection.begin().await?;
    sqlx::query("SELECT pg_advisory_xact_lock($1)")
        .bind(MIGRATION_LOCK)
        .execute(&mut *change)
        .await?;
    let count = "SELECT count(*) FROM pg_tables WHERE schemaname = current_schema()
                 AND tablename IN ('bma_format', 'bma_states', 'bma_entries')";
    let tables: i64 = sqlx::query_scalar(count).fetch_one(&mut *change).await?;
    let stored = match tables {
        0 => Some(0),
        3 => sqlx::query_scalar::<_, i32>("SELECT version FROM bma_format")
            .fetch_one(&mut *change)
            .await
            .ok(),
        _ => None,
    };
    let Some(version) = stored.and_then(|version| usize::try_from(version).ok()) else {
        return Ok(Some("its bma_ tables are incomplete, or belong to something else".to_owned()));
    };
    let Some(steps) = MIGRATIONS.get(version..) else {
        return Ok(Some(format!(
            "its format {version} is newer than this release's {}",
            MIGRATIONS.len()
        )));
    };
    for step in steps {
        sqlx::raw_sql(*step).execute(&mut *change).await?;
        sqlx::query("UPDATE bma_format SET version = version + 1").execute(&mut *change).await?;
    }
    change.commit().await.map(|()| None)
}

impl Store for PostgresStore {
    async fn load(&self, id: &str) -> Result<Option<Versioned>, StoreError> {
        let query = sqlx::query_as("SELECT version, state FROM bma_states WHERE id = $1")
            .bind(id.as_bytes());
        let row = query.fetch_optional(&self.readers).await.map_err(StoreError::unavailable)?;
        row.map(versioned).transpose()
    }

    async fn commit(&self, commit: Commit) -> Result<Committed, StoreError> {
        self.commits.commit(commit).await
    }

    async fn read(&self, id: &str, from: u64, limit: usize) -> Result<Vec<Arc<str>>, StoreError> {
        let sql = "SELECT json FROM bma_entries WHERE id = $1 AND position >= $2 ORDER BY position LIMIT $3";
        let query = sqlx::query_scalar(sql)
            .bind(id.as_bytes())
            .bind(signed(from))
            .bind(signed(limit as u64));
        let rows = query.fetch_all(&self.readers).await.map_err(StoreError::unavailable)?;
        rows.into_iter().map(|json| text(json).map(Arc::from)).collect()
    }

    async fn find(&self, id: &str, key: &str) -> Result<Option<u64>, StoreError> {
        let sql = "SELECT position FROM bma_entries WHERE id = $1 AND key = $2";
        let query = sqlx::query_scalar(sql).bind(id.as_bytes()).bind(key.as_bytes());
        let position =
            query.fetch_optional(&self.readers).await.map_err(StoreError::unavailable)?;
        Ok(position.map(i64::unsigned_abs))
    }

    async fn list_open(&self, holder: Option<&str>) -> Result<Vec<(String, String)>, StoreError> {
        let query = match holder {
            Some(holder) => sqlx::query_as("SELECT id, holder FROM bma_states WHERE holder = $1")
                .bind(holder.as_bytes()),
            None => sqlx::query_as("SELECT id, holder FROM bma_states WHERE holder IS NOT NULL"),
        };
        text_pairs(query.fetch_all(&self.readers).await.map_err(StoreError::unavailable)?)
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

impl AgentPlatform for PostgresStore {
    type Store = Self;

    fn store(&self) -> &Self {
        self
    }
}

impl fmt::Debug for PostgresStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PostgresStore").finish_non_exhaustive()
    }
}

struct Writer {
    options: PgConnectOptions,
    /// Dropped after any failure, and opened again for the next group.
    connection: Option<PgConnection>,
    origin: Arc<str>,
}

impl GroupWriter for Writer {
    async fn write(&mut self, group: &[Commit]) -> sqlx::Result<()> {
        fn column<'a, R, T>(rows: &'a [R], cell: impl Fn(&'a R) -> T) -> Vec<T> {
            rows.iter().map(cell).collect()
        }
        let mut connection = match self.connection.take() {
            Some(connection) => connection,
            None => in_time(self.options.connect()).await?,
        };
        let entries = entries_of(group);
        let grown = group.iter().filter(|commit| !commit.entries.is_empty());
        let grown = to_raw(&grown.map(|commit| &commit.id).collect::<Vec<_>>());
        let grown = Some(grown.get()).filter(|ids| ids.len() <= MAX_NOTICE_BYTES);
        let query = sqlx::query(WRITE_GROUP)
            .bind(column(group, |commit| commit.id.as_bytes()))
            .bind(column(group, |commit| signed(commit.version)))
            .bind(column(group, |commit| commit.holder.as_deref().map(str::as_bytes)))
            .bind(column(group, |commit| commit.state.as_bytes()))
            .bind(column(&entries, |(id, _)| *id))
            .bind(column(&entries, |(_, entry)| signed(entry.position)))
            .bind(column(&entries, |(_, entry)| entry.key.as_deref().map(str::as_bytes)))
            .bind(column(&entries, |(_, entry)| entry.json.as_bytes()))
            .bind(CHANNEL)
            .bind([&self.origin, grown.unwrap_or_default()].concat());
        let written = in_time(query.execute(&mut connection)).await;
        if written.as_ref().err().is_none_or(is_conflict) {
            self.connection = Some(connection);
        }
        written.map(drop)
    }
}
