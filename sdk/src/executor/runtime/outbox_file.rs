//! The outbox in a SQLite file.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use bma_executor_rpc::{Error, ErrorExt, ErrorKind, Result};
use bma_executor_sqlite::{Cause, Format, Worker, empty_journal};
use rusqlite::{Connection, TransactionBehavior};

use super::journal_writer::{OutboxCommit, OutboxStorage};
use crate::executor::core::journal::Record;

const FORMAT: Format = Format {
    name: "outbox file",
    application_id: i32::from_be_bytes(*b"BMAo"),
    migrations: &["CREATE TABLE records (key INTEGER PRIMARY KEY, json TEXT NOT NULL) STRICT"],
    is_exclusive: true,
    shrinks: true,
    checked_bytes: i64::MAX,
};

type Records = BTreeMap<i64, String>;

pub(crate) struct OutboxFile(Worker<File>);

struct File {
    path: PathBuf,
    state: State,
    /// Whether its journal still holds records that were to leave no trace.
    owes_scrub: bool,
}

enum State {
    Open(Connection),
    /// It is yet to be opened, or was deleted to free its space. These records must be put back.
    Closed(Records),
}

impl OutboxFile {
    pub(crate) fn new(path: PathBuf) -> Self {
        Self(Worker::new(File { path, state: State::Closed(Records::new()), owes_scrub: false }))
    }

    pub(crate) fn name(path: &Path) -> String {
        format!("{} as the {}", path.display(), FORMAT.name)
    }
}

fn failure(cause: Cause) -> Error {
    cause
        .downcast()
        .map_or_else(|cause| Error::caused(ErrorKind::Storage, "SQLite", cause), |error| *error)
}

impl OutboxStorage for OutboxFile {
    async fn load(&mut self) -> Result<Vec<(i64, String)>> {
        self.0.run(|file| Ok(file.open()?.into_iter().collect())).await.map_err(failure)
    }

    async fn commit(&mut self, commit: &OutboxCommit) -> Result<()> {
        let commit = commit.clone();
        self.0.run(move |file| file.commit(&commit)).await.map_err(failure)
    }
}

impl File {
    fn open(&mut self) -> Result<Records> {
        let connection = FORMAT.open(&self.path)?;
        let records = read(&connection).map_err(|error| FORMAT.refusal(&self.path, error))?;
        // Through any link, so that starting over replaces the file and not the link.
        self.path = self.path.canonicalize().map_err(|error| FORMAT.refusal(&self.path, error))?;
        self.state = State::Open(connection);
        Ok(records)
    }

    fn commit(&mut self, commit: &OutboxCommit) -> Result<(), Cause> {
        if let Err(error) = self.write(commit) {
            if !self.delete_to_make_room(commit) {
                return Err(error);
            }
            self.write(commit)?;
        }
        self.owes_scrub |= commit.wants_scrub();
        if let State::Open(connection) = &self.state
            && self.owes_scrub
        {
            self.owes_scrub = empty_journal(connection).is_err();
        }
        Ok(())
    }

    fn write(&mut self, commit: &OutboxCommit) -> Result<(), Cause> {
        match &mut self.state {
            State::Open(connection) => write(connection, commit.changes())?,
            State::Closed(kept) => {
                let mut connection = FORMAT.open(&self.path)?;
                let kept = kept.iter().map(|(key, json)| (*key, Some(json.as_str())));
                write(&mut connection, kept.chain(commit.changes()))?;
                self.state = State::Open(connection);
            }
        }
        Ok(())
    }

    /// SQLite needs room to delete, so nothing else frees a full disk. Says whether it was worth it. A
    /// crash before the next write loses the file, which must therefore hold no unacked event.
    fn delete_to_make_room(&mut self, commit: &OutboxCommit) -> bool {
        let State::Open(connection) = &self.state else { return false };
        let Ok(mut kept) = read(connection) else { return false };
        for (key, _) in commit.changes().filter(|(_, json)| json.is_none()) {
            kept.remove(&key);
        }
        let is_event =
            |json: &String| matches!(serde_json::from_str(json), Ok(Record::Event { .. }));
        if kept.values().any(is_event) {
            return false;
        }
        let mut journal = self.path.clone().into_os_string();
        journal.push("-wal");
        // The file goes first: SQLite discards a journal that has none, but not the other way round.
        let files = [self.path.clone(), journal.into()];
        let taken: u64 = files.iter().flat_map(|file| file.metadata()).map(|file| file.len()).sum();
        let texts =
            kept.values().map(String::as_str).chain(commit.changes().filter_map(|(_, json)| json));
        // A new file holds each record twice for a while, once in its journal.
        let needed = texts.map(|json| 3 * json.len() as u64).sum::<u64>() + (64 << 10);
        if taken < needed {
            return false;
        }
        self.state = State::Closed(kept);
        for file in files {
            let _ = std::fs::remove_file(file);
        }
        true
    }
}

fn read(connection: &Connection) -> rusqlite::Result<Records> {
    connection
        .prepare("SELECT key, json FROM records")?
        .query_map([], |row| row.try_into())?
        .collect()
}

fn write<'a>(
    connection: &mut Connection,
    changes: impl Iterator<Item = (i64, Option<&'a str>)>,
) -> rusqlite::Result<()> {
    let change = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
    for (key, json) in changes {
        match json {
            Some(json) => {
                change.prepare_cached("REPLACE INTO records VALUES (?, ?)")?.execute((key, json))?
            }
            None => change.prepare_cached("DELETE FROM records WHERE key = ?")?.execute([key])?,
        };
    }
    change.commit()
}
