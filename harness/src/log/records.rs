//! A session's records in the store: its state, its log, its parked inputs, its working log, its
//! files, and their removal.

use std::sync::Arc;

use bma_executor_protocol::types::TurnInputParams;
use bma_executor_rpc::Result;
use bma_executor_rpc::json::to_json;
use bma_executor_rpc::time::micros_now;
use serde::{Deserialize, Serialize};

use super::files::Files;
use super::notices::NoticeQueue;
use super::storage::{SESSION_PREFIX, Storage};
use crate::ledger::changes;
use crate::ledger::conversation::WorkingLogName;
use crate::ledger::draft::{Answer, Question};
use crate::ledger::entry::Record;
use crate::ledger::state::Ledger;
use crate::store::{Commit, Committed};

/// Where a tombstone stands in the store's list, so that a sweep finds what a crash has left.
pub(crate) const DELETED_AT: u64 = 0;

/// The state of a session whose log is being erased. No release takes it for a ledger.
#[derive(Serialize, Deserialize)]
struct Tombstone {
    deleted_with_parked: Vec<Arc<str>>,
    #[serde(default)]
    working_log: Option<WorkingLogName>,
    #[serde(default)]
    has_files: bool,
}

pub(crate) struct Records {
    store_id: Arc<str>,
    storage: Storage,
}

impl Records {
    pub(crate) fn new(session_id: &str, storage: Storage) -> Self {
        Self { store_id: [SESSION_PREFIX, session_id].concat().into(), storage }
    }

    pub(crate) fn id(&self) -> &str {
        &self.store_id[SESSION_PREFIX.len()..]
    }

    pub(crate) fn storage(&self) -> &Storage {
        &self.storage
    }

    pub(crate) fn working_log_id(&self, name: WorkingLogName) -> String {
        format!("work:{}:{}:{}", name.created_at.unwrap_or(0), name.closes, self.id())
    }

    /// A store that cannot erase keeps it, out of any later conversation's reach.
    pub(crate) async fn erase_working_log(&self, name: WorkingLogName) -> Result<()> {
        let id = self.working_log_id(name);
        while self.storage.store().can_erase()
            && let Some(stored) = self.storage.ask(|store| store.load(&id)).await?
        {
            self.storage.erase(&id, stored.version).await?;
        }
        Ok(())
    }

    pub(crate) fn files(&self, created_at: Option<u64>) -> Files {
        Files::new(&self.storage, self.id(), created_at)
    }

    fn parking_id(&self, name: &str) -> String {
        format!("input:{}:{}:{name}", self.id().len(), self.id())
    }

    pub(crate) async fn read(&self, from: u64, limit: usize) -> Result<Vec<Arc<str>>> {
        self.storage.ask(|store| store.read(&self.store_id, from, limit)).await
    }

    pub(crate) async fn find(&self, key: &str) -> Result<Option<u64>> {
        self.storage.ask(|store| store.find(&self.store_id, key)).await
    }

    /// The ledger with its version, if there is such a session. Whoever meets a tombstone helps to
    /// erase what is under it, so the id is free when this returns.
    pub(crate) async fn load(&self, on_tombstone: impl FnOnce()) -> Result<Option<(u64, Ledger)>> {
        let stored = self.storage.ask(|store| store.load(&self.store_id)).await?;
        let Some(stored) = stored else { return Ok(None) };
        let unreadable = match Ledger::parse(&stored.state) {
            Ok(ledger) => return Ok(Some((stored.version, ledger))),
            Err(error) => error,
        };
        let tombstone: Tombstone = serde_json::from_str(&stored.state).map_err(|_| unreadable)?;
        on_tombstone();
        for name in &tombstone.deleted_with_parked {
            self.unpark(name).await?;
        }
        if let Some(name) = tombstone.working_log {
            self.erase_working_log(name).await?;
            if tombstone.has_files {
                self.files(name.created_at).erase_all().await?;
            }
        }
        self.storage.erase(&self.store_id, stored.version).await.map(|()| None)
    }

    /// A commit of `state`, to be filled in.
    pub(crate) fn step(&self, version: u64, state: String) -> Commit {
        self.storage.step(self.store_id.clone(), version, state)
    }

    /// Says whether it was the next.
    pub(crate) async fn commit(&self, commit: Commit) -> Result<bool> {
        let has_changes = !commit.changes.is_empty();
        let committed = self.storage.ask(|store| store.commit(commit)).await;
        // Also after a failure, since it may have happened.
        if has_changes {
            self.storage.tell_of_change();
        }
        Ok(committed? == Committed::Done)
    }

    pub(crate) fn count(&self, record: &Record) {
        match record {
            Record::Event(_) | Record::LateEvent(_) => self.storage.events_stored().add_one(),
            Record::TurnResumed(_) => self.storage.turns_resumed().add_one(),
            _ => {}
        }
    }

    /// Puts a tombstone in the ledger's place, and says whether `version` still held.
    pub(crate) async fn bury(&self, version: u64, ledger: &Ledger) -> Result<bool> {
        let tombstone = Tombstone {
            deleted_with_parked: ledger.turns().parked().collect(),
            working_log: Some(ledger.working_log()),
            has_files: ledger.has_files(),
        };
        self.commit(Commit {
            active_at: Some(DELETED_AT),
            changes: vec![changes::deletion(self.id(), micros_now())],
            ..self.step(version, to_json(&tombstone))
        })
        .await
    }

    pub(crate) async fn park(&self, name: &str, input: &TurnInputParams) -> Result<()> {
        self.storage.overwrite(&self.parking_id(name), to_json(input)).await
    }

    pub(crate) async fn unpark(&self, name: &str) -> Result<()> {
        self.storage.clear(&self.parking_id(name)).await
    }

    pub(crate) async fn look_up(
        &self,
        questions: Vec<Question>,
        answers: &mut Vec<Answer>,
    ) -> Result<()> {
        for question in questions {
            answers.push(match question {
                Question::PositionOfKey(key) => {
                    let position = self.find(&key).await?;
                    Answer::Position(key, position)
                }
                Question::OwedClose(executor_id) => Answer::OwedClose(
                    NoticeQueue::of(&self.storage, &executor_id).find(self.id()).await?,
                ),
                Question::ParkedInput(name) => {
                    let id = self.parking_id(&name);
                    let parked = self.storage.ask(|store| store.load(&id)).await?;
                    Answer::ParkedInput(
                        name,
                        parked.and_then(|it| serde_json::from_str(&it.state).ok()),
                    )
                }
            });
        }
        Ok(())
    }
}
