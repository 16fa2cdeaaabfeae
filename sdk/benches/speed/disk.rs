//! The lasting stores with 32 sessions, against one synced commit for each event.

use std::time::Instant;

use bma_executor_sdk::harness::store::{MemoryStore, PostgresStore, SqliteStore};

use crate::Result;
use crate::ours::{Load, event_rate};
use crate::threads::block_on;

const COMMITS: u32 = 2000;
const ROW: &[u8] = &[b'x'; 450];

fn load() -> Load {
    Load::new(32, 600)
}

/// Under `target`, since the system's temporary folder may be in memory.
pub(crate) fn folder() -> Result<tempfile::TempDir> {
    Ok(tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?)
}

pub(crate) fn outbox_file() -> Result<[f64; 1]> {
    let folder = folder()?;
    let load = Load { outbox: Some(folder.path().join("outbox")), ..load() };
    Ok([event_rate(async { Ok(MemoryStore::new()) }, &load)?])
}

pub(crate) fn sqlite_store() -> Result<[f64; 1]> {
    let folder = folder()?;
    let path = folder.path().join("store");
    Ok([event_rate(async { Ok(SqliteStore::open(path).await?) }, &load())?])
}

pub(crate) fn postgres_store(url: &str) -> Result<[f64; 1]> {
    let url = url.to_owned();
    Ok([event_rate(async move { Ok(PostgresStore::connect(&url).await?) }, &load())?])
}

async fn commit_rate(mut commit: impl AsyncFnMut() -> Result<()>) -> Result<[f64; 1]> {
    let began = Instant::now();
    for _ in 0..COMMITS {
        commit().await?;
    }
    Ok([f64::from(COMMITS) / began.elapsed().as_secs_f64()])
}

pub(crate) fn sqlite_baseline() -> Result<[f64; 1]> {
    let folder = folder()?;
    let connection = rusqlite::Connection::open(folder.path().join("baseline"))?;
    connection.execute_batch(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE events (json BLOB)",
    )?;
    let mut insert = connection.prepare("INSERT INTO events VALUES (?)")?;
    block_on(commit_rate(async || Ok(insert.execute([ROW]).map(drop)?)))
}

pub(crate) fn postgres_baseline(url: &str) -> Result<[f64; 1]> {
    block_on(async {
        let (client, connection) = tokio_postgres::connect(url, tokio_postgres::NoTls).await?;
        tokio::spawn(connection);
        client.batch_execute("CREATE TABLE IF NOT EXISTS baseline (json bytea)").await?;
        let insert = client.prepare("INSERT INTO baseline VALUES ($1)").await?;
        commit_rate(async || Ok(client.execute(&insert, &[&ROW]).await.map(drop)?)).await
    })
}
