//! The outbox file as SQLite keeps it: a map from integer keys to text.

use std::path::{Path, PathBuf};

use futures_util::future::BoxFuture;
use sqlx::{Connection, QueryBuilder, SqliteConnection};

use crate::error::{Error, ErrorKind, Result};
use crate::executor::core::journal::Changes;
use crate::json::to_json;
use crate::sqlite::{Format, ROWS_PER_STATEMENT, commit_script, empty_journal};

const FORMAT: Format = Format {
    name: "outbox file",
    application_id: i32::from_be_bytes(*b"BMAo"),
    migrations: &["CREATE TABLE records (key INTEGER PRIMARY KEY, json TEXT NOT NULL) STRICT"],
    locking: "PRAGMA locking_mode = EXCLUSIVE; PRAGMA secure_delete = ON",
    vacuum: "PRAGMA auto_vacuum = FULL",
    checked_bytes: i64::MAX,
};

type Rows = Vec<(i64, String)>;
type SimulatedCommit = Box<dyn Fn(&Changes) -> BoxFuture<'static, Result<()>> + Send + Sync>;

pub(crate) enum Source {
    File(PathBuf),
    Simulated(Rows, SimulatedCommit),
}

pub(crate) enum Disk {
    Open(PathBuf, SqliteConnection),
    /// Deleted to free its space, and to be made again with these records.
    Deleted(PathBuf, Changes),
    Simulated(SimulatedCommit),
}

impl Disk {
    pub(crate) async fn open(source: Source) -> Result<(Self, Rows)> {
        let path = match source {
            Source::File(path) => path,
            Source::Simulated(rows, commit) => return Ok((Self::Simulated(commit), rows)),
        };
        let mut connection = FORMAT.open(&path).await?;
        let rows = read(&mut connection, &Changes::new()).await;
        let rows = rows.map_err(|error| FORMAT.refusal(&path, error))?;
        // Through any link, so that starting over replaces the file and not the link.
        let path = path.canonicalize().map_err(|error| FORMAT.refusal(&path, error))?;
        Ok((Self::Open(path, connection), rows))
    }

    pub(crate) fn unreadable_record(&self) -> Error {
        let path = if let Self::Open(path, _) = self { path } else { Path::new("") };
        FORMAT.refusal(path, "it is damaged: a record cannot be read")
    }

    pub(crate) async fn write(&mut self, changes: &Changes) -> Result<()> {
        match self {
            Self::Simulated(commit) => commit(changes).await,
            Self::Open(_, connection) => write(connection, changes).await,
            Self::Deleted(path, kept) => {
                let mut all = kept.clone();
                all.extend(changes.clone());
                let mut connection = FORMAT.open(path).await?;
                write(&mut connection, &all).await?;
                *self = Self::Open(std::mem::take(path), connection);
                Ok(())
            }
        }
    }

    /// Replaces the file with a new one of what `changes` leave, and says whether that worked.
    /// SQLite needs room to delete, so nothing else frees a full disk. A crash in between loses
    /// the file, which must therefore hold no unacked event.
    pub(crate) async fn start_over(&mut self, changes: &Changes) -> bool {
        let Self::Open(path, connection) = self else { return false };
        let Ok(kept) = read(connection, changes).await else { return false };
        let mut journal = path.clone().into_os_string();
        journal.push("-wal");
        let files = [journal.into(), path.clone()];
        let taken: u64 = files.iter().flat_map(|file| file.metadata()).map(|file| file.len()).sum();
        let texts = kept.iter().map(|(_, json)| json).chain(changes.values().flatten());
        // A new file holds each record twice for a while, once in its journal.
        if taken < texts.map(|json| 3 * json.len() as u64).sum::<u64>() + (64 << 10) {
            return false;
        }
        let kept = kept.into_iter().map(|(key, json)| (key, Some(json))).collect();
        let deleted = Self::Deleted(path.clone(), kept);
        std::mem::replace(self, deleted).close().await;
        // The file first: SQLite discards a journal that has none, but not the other way round.
        files.iter().rev().for_each(|file| drop(std::fs::remove_file(file)));
        self.write(changes).await.is_ok()
    }

    /// Has the deleted records leave the disk, and says whether that worked.
    pub(crate) async fn scrub(&mut self) -> bool {
        match self {
            Self::Open(_, connection) => empty_journal(connection).await.is_ok(),
            Self::Deleted(..) | Self::Simulated(_) => true,
        }
    }

    pub(crate) async fn close(self) {
        if let Self::Open(_, connection) = self {
            let _ = connection.close().await;
        }
    }
}

/// The records that `changes` do not touch.
async fn read(connection: &mut SqliteConnection, changes: &Changes) -> sqlx::Result<Rows> {
    let sql = "SELECT key, json FROM records
               WHERE key NOT IN (SELECT value FROM json_each(?)) ORDER BY key";
    let touched = to_json(&Vec::from_iter(changes.keys()));
    sqlx::query_as(sql).bind(&touched).fetch_all(connection).await
}

async fn write(connection: &mut SqliteConnection, changes: &Changes) -> Result<()> {
    if changes.is_empty() {
        return Ok(());
    }
    let deleted: Vec<_> =
        changes.iter().filter(|(_, json)| json.is_none()).map(|(key, _)| key).collect();
    let put: Vec<_> =
        changes.iter().filter_map(|(key, json)| Some((key, json.as_deref()?))).collect();
    let mut script = QueryBuilder::new("BEGIN IMMEDIATE;");
    script.push("DELETE FROM records WHERE key IN (SELECT value FROM json_each(");
    script.push_bind(to_json(&deleted)).push("));");
    for rows in put.chunks(ROWS_PER_STATEMENT) {
        script.push("REPLACE INTO records ").push_values(rows, |mut row, (key, json)| {
            row.push_bind(**key).push_bind(*json);
        });
        script.push(";");
    }
    commit_script(connection, script)
        .await
        .map_err(|error| Error::caused(ErrorKind::Storage, "SQLite", error))
}
