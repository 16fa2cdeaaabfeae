//! What the outbox file holds, and the changes that wait for its next commit.
//!
//! The file is a map from integer keys to [`Record`]s. Changes are committed whole, so the file
//! always shows a state that the executor has been in.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

/// Part of the file's format: a change here needs a new format version.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Record<'a> {
    Session {
        session_id: Cow<'a, str>,
        head_sequence: i64,
        is_proven: bool,
        is_open: bool,
    },
    Turn {
        session_id: Cow<'a, str>,
        turn_id: Cow<'a, str>,
        #[serde(borrow)]
        result: &'a RawValue,
        is_running: bool,
    },
    Event {
        session_id: Cow<'a, str>,
        turn_id: Cow<'a, str>,
        event_id: Cow<'a, str>,
        #[serde(borrow)]
        event: &'a RawValue,
        is_substitute: bool,
    },
}

/// `None` deletes.
pub(crate) type Changes = BTreeMap<i64, Option<String>>;

/// Without a file it records nothing, and every commit counts as done.
#[derive(Default)]
pub(crate) struct Journal {
    changes: Changes,
    has_news: bool,
    wants_scrub: bool,
    last_key: i64,
    /// The number of the commit that will hold `changes`, or 0 without a file.
    next_commit: u64,
    done_commit: u64,
}

impl Journal {
    pub(crate) fn of_file(last_key: i64) -> Self {
        // The last process may have died between a delete and its scrub.
        Self {
            last_key: last_key + last_key % 2,
            next_commit: 1,
            wants_scrub: true,
            ..Self::default()
        }
    }

    pub(crate) fn has_file(&self) -> bool {
        self.next_commit > 0
    }

    /// Keys rise in steps of two, which leaves room for one beside each.
    pub(crate) fn next_key(&mut self) -> i64 {
        self.last_key += 2;
        self.last_key
    }

    pub(crate) fn set(&mut self, key: i64, record: Option<Record<'_>>) {
        if self.has_file() {
            self.changes.insert(key, record.and_then(|record| serde_json::to_string(&record).ok()));
            self.has_news = true;
        }
    }

    /// What is deleted by now must leave the disk after the next commit.
    pub(crate) fn ask_for_scrub(&mut self) {
        self.wants_scrub = true;
    }

    pub(crate) fn take_scrub(&mut self) -> bool {
        std::mem::take(&mut self.wants_scrub)
    }

    /// Whether anything was set since the last call.
    pub(crate) fn take_news(&mut self) -> bool {
        std::mem::take(&mut self.has_news)
    }

    pub(crate) fn next_commit(&self) -> u64 {
        self.next_commit
    }

    pub(crate) fn is_done(&self, commit: u64) -> bool {
        commit <= self.done_commit
    }

    pub(crate) fn begin_commit(&mut self) -> Changes {
        self.next_commit += 1;
        std::mem::take(&mut self.changes)
    }

    /// What is `unwritten` joins the next commit. Its events may be sent all the same, since only
    /// acks can free a full disk.
    pub(crate) fn end_commit(&mut self, mut unwritten: Changes) {
        self.done_commit += 1;
        unwritten.append(&mut self.changes);
        self.changes = unwritten;
    }
}
