//! What an executor is to be told as soon as it can be: that a session of its was abandoned, closed
//! or deleted. Each executor has a queue in the store. Its lease cannot carry this, since each write
//! to that is a sign of life.

use std::sync::Arc;

use bma_executor_rpc::ids::new_id;
use bma_executor_rpc::json::{Unknown, to_json};
use bma_executor_rpc::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};

use super::storage::Storage;
use crate::store::{Commit, Committed, NewEntry};

const BATCH: usize = 256;
const MAX_CONFLICTS: usize = 32;
/// The reason of the close that a notice brings about, if it names no other.
pub(crate) const WITHDRAWN: &str = "withdrawn";

/// An entry of the queue. Part of every store's format.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Notice {
    pub(crate) session_id: String,
    /// For the close, if the session is no longer the executor's.
    pub(crate) reason: String,
}

/// The queue's state. Part of every store's format.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Head {
    /// Store format 2 has the sessions here, and no entries.
    sessions: Vec<String>,
    /// Tells the queue from an earlier one that was erased.
    life: String,
    delivered: u64,
    length: u64,
    is_being_erased: bool,
    #[serde(flatten)]
    unknown: Unknown,
}

/// The first notices of a queue.
pub(crate) struct Batch {
    notices: Vec<Notice>,
    life: String,
    end: u64,
}

impl Batch {
    pub(crate) fn notices(&self) -> &[Notice] {
        &self.notices
    }
}

pub(crate) struct NoticeQueue<'a> {
    storage: &'a Storage,
    id: Arc<str>,
}

impl<'a> NoticeQueue<'a> {
    pub(crate) fn of(storage: &'a Storage, executor_id: &str) -> Self {
        Self { storage, id: format!("errands:{executor_id}").into() }
    }

    /// With its version. Whoever meets a queue that is being erased helps to erase it.
    async fn head(&self) -> Result<(u64, Head)> {
        let Some(stored) = self.storage.ask(|store| store.load(&self.id)).await? else {
            return Ok(Default::default());
        };
        let head: Head = serde_json::from_str(&stored.state).unwrap_or_default();
        if head.is_being_erased {
            self.storage.erase(&self.id, stored.version).await?;
            return Ok(Default::default());
        }
        Ok((stored.version, head))
    }

    /// `change` gives the entries to append.
    async fn update(&self, change: impl Fn(&mut Head) -> Vec<NewEntry>) -> Result<()> {
        let _one_at_a_time = self.storage.queue_writer().lock().await;
        for _ in 0..MAX_CONFLICTS {
            let (version, mut head) = self.head().await?;
            let entries = change(&mut head);
            let commit =
                Commit { entries, ..self.storage.step(self.id.clone(), version, to_json(&head)) };
            if self.storage.ask(|store| store.commit(commit)).await? == Committed::Done {
                return Ok(());
            }
        }
        Err(Error::new(ErrorKind::Storage, "the executor's record keeps changing"))
    }

    async fn read(&self, from: u64) -> Result<(Vec<Notice>, u64)> {
        let entries = self.storage.ask(|store| store.read(&self.id, from, BATCH)).await?;
        let notices = entries.iter().filter_map(|json| serde_json::from_str(json).ok()).collect();
        Ok((notices, from + entries.len() as u64))
    }

    pub(crate) async fn add(&self, notice: &Notice) -> Result<()> {
        self.update(|head| {
            if head.life.is_empty() {
                head.life = new_id("queue");
            }
            head.length += 1;
            vec![NewEntry { position: head.length - 1, key: None, json: to_json(notice).into() }]
        })
        .await
    }

    pub(crate) async fn next_batch(&self) -> Result<Option<Batch>> {
        let (_, head) = self.head().await?;
        if head.sessions.is_empty() && head.delivered >= head.length {
            return Ok(None);
        }
        let (mut notices, end) = self.read(head.delivered).await?;
        notices.extend(
            head.sessions
                .into_iter()
                .map(|session_id| Notice { session_id, reason: WITHDRAWN.into() }),
        );
        let has_any = !notices.is_empty() || end > head.delivered;
        Ok(has_any.then_some(Batch { notices, life: head.life, end }))
    }

    pub(crate) async fn mark_delivered(&self, batch: &Batch) -> Result<()> {
        let can_erase = self.storage.store().can_erase();
        self.update(|head| {
            head.sessions.retain(|id| batch.notices.iter().all(|notice| notice.session_id != *id));
            if head.life == batch.life {
                head.delivered = head.delivered.max(batch.end);
            }
            head.is_being_erased =
                can_erase && head.sessions.is_empty() && head.delivered >= head.length;
            Vec::new()
        })
        .await
    }

    /// The reason of an undelivered notice about this session.
    pub(crate) async fn find(&self, session_id: &str) -> Result<Option<Arc<str>>> {
        let (_, head) = self.head().await?;
        if head.sessions.iter().any(|id| id == session_id) {
            return Ok(Some(WITHDRAWN.into()));
        }
        let mut from = head.delivered;
        while from < head.length {
            let (notices, end) = self.read(from).await?;
            if let Some(notice) = notices.into_iter().find(|notice| notice.session_id == session_id)
            {
                return Ok(Some(notice.reason.into()));
            } else if end == from {
                break;
            }
            from = end;
        }
        Ok(None)
    }
}
