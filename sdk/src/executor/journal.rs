//! What the outbox file holds, and the changes that wait for its next commit.
//!
//! The file is a map from integer keys to [`Record`]s. Changes are made under the executor's lock
//! and committed whole, so the file always shows a state that the executor has been in.
#![cfg_attr(not(feature = "sqlite"), allow(dead_code))]

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tokio::sync::{Notify, oneshot};

use crate::Result;

/// Part of the file's format: a change here needs a new format version.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Record<'a> {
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

/// A wait for the next commit.
pub(super) struct Waiter {
    /// The session and serial of an event to take back if the commit fails.
    pub(super) event: Option<(Arc<str>, i64)>,
    pub(super) done: oneshot::Sender<Result<()>>,
}

/// `None` deletes.
pub(super) type Changes = BTreeMap<i64, Option<String>>;

#[derive(Default)]
pub(super) struct Batch {
    pub(super) changes: Changes,
    /// The sessions that can send once this is on disk.
    pub(super) sessions: BTreeSet<Arc<str>>,
    pub(super) waiters: Vec<Waiter>,
}

/// Without a file it records nothing, and every commit counts as done.
#[derive(Default)]
pub(super) struct Journal {
    pub(super) writer: Option<Arc<Notify>>,
    pub(super) batch: Batch,
    /// The number of the commit that will hold `batch`.
    pub(super) next_commit: u64,
    pub(super) committed: u64,
}

impl Journal {
    pub(super) fn put(&mut self, key: i64, session_id: &Arc<str>, record: &Record<'_>) {
        if let Some(writer) = &self.writer {
            self.batch.changes.insert(key, serde_json::to_string(record).ok());
            self.batch.sessions.insert(session_id.clone());
            writer.notify_one();
        }
    }

    pub(super) fn delete(&mut self, key: i64) {
        if let Some(writer) = &self.writer {
            self.batch.changes.insert(key, None);
            writer.notify_one();
        }
    }

    /// A wait until all recorded so far is on disk.
    pub(super) fn durable(&mut self, event: Option<(&Arc<str>, i64)>) -> Durable {
        Durable(self.writer.as_ref().map(|writer| {
            let (done, wait) = oneshot::channel();
            let event = event.map(|(session_id, serial)| (session_id.clone(), serial));
            self.batch.waiters.push(Waiter { event, done });
            writer.notify_one();
            wait
        }))
    }
}

pub(super) struct Durable(Option<oneshot::Receiver<Result<()>>>);

impl Durable {
    pub(super) async fn wait(self) -> Result<()> {
        match self.0 {
            Some(commit) => commit.await.unwrap_or_else(|_| Err(super::state::stopped())),
            None => Ok(()),
        }
    }
}
