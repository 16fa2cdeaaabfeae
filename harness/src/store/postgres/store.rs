//! The store itself, and its statements.

use std::sync::Arc;

use bma_executor_rpc::{Error, ErrorExt, ErrorKind, debug_as};
use tokio_postgres::Row;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::ToSql;

use super::company::Company;
use super::growth::Growth;
use super::pool::{self, Pool};
use super::server::Server;
use super::{relay, schema};
use crate::store::page::PAGE_BYTES;
use crate::store::relay::Relay;
use crate::store::sql::{
    CommitQueue, ERASED_AT_A_TIME, GroupWriter, Outcome, change, listed, signed, text, text_pairs,
    versioned,
};
use crate::store::traits::{Commit, Committed, Listed, Store, StoreError, Stretch, Versioned};

/// With the writer's and two that listen, ten connections.
const READERS: usize = 7;

/// One statement, so one round trip and one sync for a whole group. An update checks the version
/// again once its row is locked. A conflict ends the statement by breaking a constraint: a
/// known key breaks a unique index, and a version that is not the next is written as null.
const WRITE_GROUP: &str = "
    WITH step AS (
        SELECT * FROM unnest($1::bytea[], $2::bigint[], $3::bigint[], $4::bytea[], $5::bytea[], $6::bigint[])
            AS step (id, replaces, version, holder, state, active_at)
    ), updated AS (
        UPDATE bma_states AS stored SET version = step.version, holder = step.holder, state = step.state,
            active_at = coalesce(step.active_at, stored.active_at)
        FROM step WHERE stored.id = step.id AND stored.version = step.replaces
        RETURNING stored.id
    ), made AS (
        INSERT INTO bma_states
        SELECT id, CASE WHEN replaces = 0 THEN version END, holder, state, active_at
        FROM step WHERE id NOT IN (SELECT id FROM updated)
        RETURNING 1
    ), listing AS (
        SELECT * FROM unnest($11::bytea[], $12::text[], $13::bigint[]) AS listing (id, list, rank)
    ), ranked AS (
        INSERT INTO bma_listings SELECT * FROM listing WHERE rank IS NOT NULL
        ON CONFLICT (id, list) DO UPDATE SET rank = excluded.rank
    ), unlisted AS (
        DELETE FROM bma_listings AS stored USING listing
        WHERE listing.rank IS NULL AND stored.id = listing.id AND stored.list = listing.list
    ), fed AS (
        INSERT INTO bma_changes (json) SELECT * FROM unnest($14::bytea[])
    )
    INSERT INTO bma_entries SELECT * FROM unnest($7::bytea[], $8::bigint[], $9::bytea[], $10::bytea[])
    WHERE (SELECT count(*) FROM made) >= 0";

/// The server knows a large value's length without reading it.
const READ_PAGE: &str = "
    SELECT json FROM (
        SELECT position, json, sum(octet_length(json)) OVER (ORDER BY position) AS bytes_so_far
        FROM bma_entries WHERE id = $1 AND position >= $2 ORDER BY position LIMIT $3
    ) AS page WHERE bytes_so_far - octet_length(json) < $4 ORDER BY position";

/// The state's lock keeps two who erase in step.
const ERASE: &str = "
    WITH meant AS (
        SELECT id FROM bma_states WHERE id = $1 AND version = $2 FOR UPDATE
    ), first AS (
        SELECT position FROM bma_entries WHERE id = $1 AND EXISTS (SELECT FROM meant)
        ORDER BY position LIMIT $3
    ), erased AS (
        DELETE FROM bma_entries WHERE id = $1 AND position <= (SELECT max(position) FROM first)
    ), unlisted AS (
        DELETE FROM bma_listings WHERE id IN (SELECT id FROM meant)
    ), ended AS (
        DELETE FROM bma_states WHERE id IN (SELECT id FROM meant) AND (SELECT count(*) FROM first) < $3
    )
    SELECT count(*) = $3 FROM first";

/// Sessions in PostgreSQL, in tables whose names start with `bma_`. Give each harness a store of
/// its own: they then act as one. Clones share up to ten connections, which close when the last is
/// dropped.
#[derive(Clone)]
pub struct PostgresStore {
    server: Arc<Server>,
    company: Arc<Company>,
    readers: Arc<Pool>,
    commits: CommitQueue,
    growth: Arc<Growth>,
}

impl PostgresStore {
    /// Connects to a `postgres://` URL, and makes or migrates the tables. Several processes may do
    /// so at once. The URL, the `PG*` variables and `.pgpass` are read as libpq reads them, but for
    /// `verify-full`, which trusts the system's roots if no others are named. Cancel safe.
    ///
    /// # Errors
    /// [`ErrorKind::Invalid`] for a malformed URL, or one with a setting that is not supported,
    /// which is named. [`ErrorKind::Storage`] if the server cannot be reached, or the tables are of
    /// a newer format or someone else's; they are then left as they were. Likewise if there is
    /// another process, and `LISTEN` does not work for one of the two.
    pub async fn connect(url: &str) -> bma_executor_rpc::Result<Self> {
        let server = Arc::new(Server::from_url(url)?);
        let refusal =
            |cause| Error::caused(ErrorKind::Storage, "cannot use the PostgreSQL store", cause);
        let company = Arc::new(Company::find_out(&server).await.map_err(refusal)?);
        let (mut client, _task) = pool::connect(&server, None).await.map_err(refusal)?;
        schema::migrate(&mut client).await.map_err(refusal)?;
        let readers = Arc::new(Pool::new(server.clone(), READERS));
        let growth = Growth::new(readers.clone());
        if !company.is_possible() {
            growth.note_solitude();
        }
        let writer = Writer { connection: Pool::new(server.clone(), 1), growth: growth.clone() };
        Ok(Self { server, company, readers, commits: CommitQueue::spawn(writer), growth })
    }

    async fn place_changes(&self) -> Result<(), StoreError> {
        self.write("SELECT bma_place_changes()", &[]).await.map(drop)
    }

    async fn write(
        &self,
        sql: &'static str,
        values: &[&(dyn ToSql + Sync)],
    ) -> Result<Vec<Row>, StoreError> {
        self.readers.write(sql, values).await.map_err(StoreError::unavailable)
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
        let from = signed(from);
        let limit = signed(limit as u64);
        let rows = self
            .select(
                READ_PAGE,
                &[&id.as_bytes(), &from, &limit, &signed(PAGE_BYTES as u64)],
                |row| row.try_get(0),
            )
            .await?;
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
        if self.company.is_possible() {
            self.growth.watch(&self.server, &changed).await;
        }
    }

    async fn list(&self, below: (u64, &str), limit: usize) -> Result<Vec<Listed>, StoreError> {
        let sql = "SELECT id, active_at, state FROM bma_states
                   WHERE active_at IS NOT NULL AND (active_at, id) < ($1, $2)
                   ORDER BY active_at DESC, id DESC LIMIT $3";
        let values: [&(dyn ToSql + Sync); 3] =
            [&signed(below.0), &below.1.as_bytes(), &signed(limit as u64)];
        let read = |row: &Row| Ok((row.try_get(0)?, row.try_get(1)?, row.try_get(2)?));
        self.select(sql, &values, read).await?.into_iter().map(listed).collect()
    }

    async fn list_in(&self, stretch: Stretch<'_>) -> Result<Vec<Listed>, StoreError> {
        let Stretch { list, is_rising, after: (rank, id), limit } = stretch;
        let sql = if is_rising {
            "SELECT id, rank, (SELECT state FROM bma_states WHERE id = listing.id) FROM bma_listings AS listing
             WHERE list = $1 AND (rank, id) > ($2, $3) ORDER BY rank, id LIMIT $4"
        } else {
            "SELECT id, rank, (SELECT state FROM bma_states WHERE id = listing.id) FROM bma_listings AS listing
             WHERE list = $1 AND (rank, id) < ($2, $3) ORDER BY rank DESC, id DESC LIMIT $4"
        };
        let values: [&(dyn ToSql + Sync); 4] =
            [&list, &signed(rank), &id.as_bytes(), &signed(limit as u64)];
        let read = |row: &Row| Ok((row.try_get(0)?, row.try_get(1)?, row.try_get(2)?));
        self.select(sql, &values, read).await?.into_iter().map(listed).collect()
    }

    async fn read_feed(&self, from: u64, limit: usize) -> Result<Vec<(u64, String)>, StoreError> {
        self.place_changes().await?;
        let sql = "SELECT position, json FROM bma_changes WHERE position >= $1 ORDER BY position LIMIT $2";
        let read = |row: &Row| Ok((row.try_get(0)?, row.try_get(1)?));
        let rows = self.select(sql, &[&signed(from), &signed(limit as u64)], read).await?;
        rows.into_iter().map(change).collect()
    }

    async fn feed_end(&self) -> Result<u64, StoreError> {
        self.place_changes().await?;
        let sql = "SELECT coalesce(max(position), 0) FROM bma_changes";
        Ok(self.select(sql, &[], |row| row.try_get(0)).await?.pop().map_or(0, i64::unsigned_abs))
    }

    async fn prune_feed(&self, before: u64) -> Result<(), StoreError> {
        let sql = "DELETE FROM bma_changes WHERE position < $1";
        self.write(sql, &[&signed(before)]).await.map(drop)
    }

    fn can_erase(&self) -> bool {
        true
    }

    async fn erase(&self, id: &str, version: u64) -> Result<bool, StoreError> {
        let values: [&(dyn ToSql + Sync); 3] =
            [&id.as_bytes(), &signed(version), &ERASED_AT_A_TIME];
        let rows = self.write(ERASE, &values).await;
        self.growth.note([id]);
        rows?.first().map_or(Ok(false), |row| row.try_get(0)).map_err(StoreError::unavailable)
    }

    async fn relay(&self, relay: &Relay) -> Result<(), StoreError> {
        if !self.company.is_possible() {
            return Err(StoreError::unsupported("relaying without LISTEN"));
        }
        relay::run(&self.server, &self.readers, relay).await.map_err(StoreError::unavailable)
    }
}

debug_as!(PostgresStore);

struct Writer {
    connection: Pool,
    growth: Arc<Growth>,
}

impl GroupWriter for Writer {
    async fn write(&mut self, group: Arc<[Commit]>) -> Outcome {
        fn column<'a, R, T>(rows: &'a [R], cell: impl Fn(&'a R) -> T) -> Vec<T> {
            rows.iter().map(cell).collect()
        }
        let group = &*group;
        let entries: Vec<_> = group
            .iter()
            .flat_map(|commit| commit.entries.iter().map(|entry| (commit.id.as_bytes(), entry)))
            .collect();
        let listings: Vec<_> = group
            .iter()
            .flat_map(|commit| commit.listings.iter().map(|it| (commit.id.as_bytes(), it)))
            .collect();
        let changes: Vec<_> =
            group.iter().flat_map(|commit| &commit.changes).map(String::as_bytes).collect();
        let values: [&(dyn ToSql + Sync); 14] = [
            &column(group, |commit| commit.id.as_bytes()),
            &column(group, |commit| signed(commit.replaces())),
            &column(group, |commit| signed(commit.version)),
            &column(group, |commit| commit.holder.as_deref().map(str::as_bytes)),
            &column(group, |commit| commit.state.as_bytes()),
            &column(group, |commit| commit.active_at.map(signed)),
            &column(&entries, |(id, _)| *id),
            &column(&entries, |(_, entry)| signed(entry.position)),
            &column(&entries, |(_, entry)| entry.key.as_deref().map(str::as_bytes)),
            &column(&entries, |(_, entry)| entry.json.as_bytes()),
            &column(&listings, |(id, _)| *id),
            &column(&listings, |(_, listing)| listing.list.as_str()),
            &column(&listings, |(_, listing)| listing.rank.map(signed)),
            &changes,
        ];
        // Two processes may lock the rows of their groups in different orders.
        let conflicts = [
            SqlState::UNIQUE_VIOLATION,
            SqlState::NOT_NULL_VIOLATION,
            SqlState::T_R_DEADLOCK_DETECTED,
        ];
        let outcome = match self.connection.write(WRITE_GROUP, &values).await {
            Err(failure) if failure.code().is_some_and(|code| conflicts.contains(code)) => {
                return Ok(Committed::Conflict);
            }
            written => written.map(|_| Committed::Done).map_err(StoreError::unavailable),
        };
        // One that failed may have happened.
        let grown = group.iter().filter(|it| !it.entries.is_empty() || !it.changes.is_empty());
        self.growth.note(grown.map(|it| &*it.id));
        outcome
    }
}
