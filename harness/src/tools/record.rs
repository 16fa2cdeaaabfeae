//! What the store keeps of a tool session: where it is assigned, and the calls that may have run.
//! Part of every store's format.

use std::collections::BTreeMap;
use std::sync::Arc;

use bma_executor_rpc::json::{Unknown, to_json};
use bma_executor_rpc::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};

use crate::log::storage::Storage;
use crate::store::{Commit, Committed};

/// Begins a record's id. It is also the holder of each that is assigned, so the store can list those.
const PREFIX: &str = "tools:";
const MAX_UNFINISHED_CALLS: usize = 8192;
const MAX_CONFLICTS: usize = 32;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct ToolRecord {
    /// By executor.
    assigned: BTreeMap<String, Tenancy>,
    /// The calls that were sent and have no result, the oldest first.
    unfinished: Vec<SentCall>,
    #[serde(flatten)]
    unknown: Unknown,
}

/// An executor's hold on the session. It lasts through a take-over by another harness process, and
/// for that long the executor knows the ids of its calls.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Tenancy {
    id: String,
    executor_process: u64,
    /// Names the latest `assign`.
    keeper: String,
    /// Rises while a harness process has the session.
    renewals: u64,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct SentCall {
    id: Arc<str>,
    tenancy: String,
}

impl Tenancy {
    pub(super) fn keeper(&self) -> &str {
        &self.keeper
    }
}

impl ToolRecord {
    pub(super) fn assigned(&self) -> &BTreeMap<String, Tenancy> {
        &self.assigned
    }

    pub(super) fn assign(&mut self, executor_id: &str, executor_process: u64, keeper: &str) {
        let earlier = self
            .assigned
            .remove(executor_id)
            .filter(|earlier| earlier.executor_process == executor_process);
        let id = earlier.map_or_else(|| keeper.to_owned(), |earlier| earlier.id);
        self.assigned.insert(
            executor_id.to_owned(),
            Tenancy { id, executor_process, keeper: keeper.to_owned(), renewals: 0 },
        );
    }

    /// Says whether the session is still assigned there.
    pub(super) fn renew(&mut self, executor_id: &str) -> bool {
        let Some(tenancy) = self.assigned.get_mut(executor_id) else { return false };
        tenancy.renewals = tenancy.renewals.wrapping_add(1);
        true
    }

    /// It does nothing if the session has been assigned again since.
    pub(super) fn release(&mut self, executor_id: &str, keeper: &str) {
        self.assigned.retain(|id, tenancy| id != executor_id || tenancy.keeper != keeper);
    }

    /// Says whether the call may be sent: not if it was sent under another tenancy, and may have run.
    pub(super) fn note_call(&mut self, executor_id: &str, call_id: &Arc<str>) -> bool {
        let tenancy =
            self.assigned.get(executor_id).map(|tenancy| tenancy.id.clone()).unwrap_or_default();
        if let Some(sent) = self.unfinished.iter().find(|sent| sent.id == *call_id) {
            return sent.tenancy == tenancy;
        }
        self.unfinished.push(SentCall { id: call_id.clone(), tenancy });
        if self.unfinished.len() > MAX_UNFINISHED_CALLS {
            self.unfinished.remove(0);
        }
        true
    }

    pub(super) fn forget_calls(&mut self, call_ids: &[Arc<str>]) {
        self.unfinished.retain(|sent| !call_ids.contains(&sent.id));
    }

    /// With its version.
    pub(super) async fn load(storage: &Storage, session_id: &str) -> Result<(u64, Self)> {
        let id = [PREFIX, session_id].concat();
        let Some(stored) = storage.ask(|store| store.load(&id)).await? else {
            return Ok(Default::default());
        };
        let damaged = |_| Error::new(ErrorKind::Storage, "a tool session's record is damaged");
        Ok((stored.version, serde_json::from_str(&stored.state).map_err(damaged)?))
    }

    /// `change` is run again if another process was first. A record that holds nothing is erased.
    pub(super) async fn update<T>(
        storage: &Storage,
        session_id: &str,
        change: impl Fn(&mut Self) -> T,
    ) -> Result<T> {
        let id: Arc<str> = [PREFIX, session_id].concat().into();
        for _ in 0..MAX_CONFLICTS {
            let (version, earlier) = Self::load(storage, session_id).await?;
            let mut record = earlier.clone();
            let outcome = change(&mut record);
            if record == earlier {
                return Ok(outcome);
            }
            let holder = (!record.assigned.is_empty()).then(|| PREFIX.into());
            let commit = Commit { holder, ..storage.step(id.clone(), version, to_json(&record)) };
            let version = commit.version;
            if storage.ask(|store| store.commit(commit)).await? == Committed::Done {
                if record == Self::default() && storage.store().can_erase() {
                    storage.erase(&id, version).await?;
                }
                return Ok(outcome);
            }
        }
        Err(Error::new(ErrorKind::Storage, "the tool session's record keeps changing"))
    }

    pub(super) async fn assigned_sessions(storage: &Storage) -> Result<Vec<String>> {
        let open = storage.ask(|store| store.list_open(Some(PREFIX))).await?;
        Ok(open.iter().filter_map(|(id, _)| id.strip_prefix(PREFIX)).map(str::to_owned).collect())
    }
}
