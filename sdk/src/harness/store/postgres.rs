//! The store that several harness processes can share.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use sqlx::postgres::{PgConnectOptions, PgListener, PgPoolOptions};
use sqlx::{ConnectOptions, Connection, PgConnection, PgPool};
use tokio::time::{sleep, timeout};

use super::sql::{CommitQueue, GroupWriter, signed, text, text_pairs, versioned};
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

/// One statement, so one round trip and one sync for a whole group. Rows are locked in the order
/// of their ids, so processes cannot deadlock. The scalar subqueries keep the planner to the
/// indexes, whatever it remembers of the tables' size.
const WRITE_GROUP: &str = "
    WITH step AS (
        SELECT * FROM unnest($1::bytea[], $2::bigint[], $3::bytea[], $4::bytea[], $5::text[])
            AS step (id, version, holder, state, notice)
    ), entry AS (
        SELECT * FROM unnest($6::bytea[], $7::bigint[], $8::bytea[], $9::bytea[])
            AS entry (id, position, key, json)
    ), refused AS (
        SELECT id FROM entry
        WHERE (SELECT true FROM bma_entries known WHERE known.key = entry.key AND known.id = entry.id)
    ), held AS (
        INSERT INTO bma_states AS stored
        SELECT id, version, holder, state FROM step
        WHERE id NOT IN (SELECT id FROM refused)
          AND version - 1 = coalesce((SELECT version FROM bma_states WHERE id = step.id), 0)
        ORDER BY id
        ON CONFLICT (id) DO UPDATE
        SET version = excluded.version, holder = excluded.holder, state = excluded.state
        WHERE stored.version = excluded.version - 1
        RETURNING id
    ), appended AS (
        INSERT INTO bma_entries SELECT entry.* FROM entry JOIN held USING (id)
    )
    SELECT id, CASE WHEN notice IS NOT NULL THEN pg_notify($10, notice)::text END
    FROM held JOIN step USING (id)";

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
        Ok(Self {
            readers: pool.connect_lazy_with(options),
            commits: CommitQueue::spawn(writer),
            origin,
        })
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
                    if let Some((_, id)) = theirs.and_then(|text| text.split_once(' ')) {
                        changed(serde_json::from_str::<String>(id).ok().as_deref());
                    }
                }
                // Silence can also be a link that died without closing.
                Err(_) => drop(in_time(sqlx::query("SELECT 1").execute(&mut listener)).await?),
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
    async fn write(&mut self, group: &[Commit]) -> sqlx::Result<HashSet<Vec<u8>>> {
        fn column<'a, R, T>(rows: &'a [R], cell: impl Fn(&'a R) -> T) -> Vec<T> {
            rows.iter().map(cell).collect()
        }
        let mut connection = match self.connection.take() {
            Some(connection) => connection,
            None => in_time(self.options.connect()).await?,
        };
        let mut entries = Vec::new();
        for commit in group {
            entries.extend(commit.entries.iter().map(|entry| (commit.id.as_bytes(), entry)));
        }
        let notice = |commit: &Commit| {
            (!commit.entries.is_empty()).then(|| [&self.origin, to_raw(&commit.id).get()].concat())
        };
        let query = sqlx::query_scalar(WRITE_GROUP)
            .bind(column(group, |commit| commit.id.as_bytes()))
            .bind(column(group, |commit| signed(commit.version)))
            .bind(column(group, |commit| commit.holder.as_deref().map(str::as_bytes)))
            .bind(column(group, |commit| commit.state.as_bytes()))
            .bind(column(group, notice))
            .bind(column(&entries, |(id, _)| *id))
            .bind(column(&entries, |(_, entry)| signed(entry.position)))
            .bind(column(&entries, |(_, entry)| entry.key.as_deref().map(str::as_bytes)))
            .bind(column(&entries, |(_, entry)| entry.json.as_bytes()))
            .bind(CHANNEL);
        let held = in_time(query.fetch_all(&mut connection)).await?;
        self.connection = Some(connection);
        Ok(held.into_iter().collect())
    }
}
