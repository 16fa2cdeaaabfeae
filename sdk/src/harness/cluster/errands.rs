//! What an executor is to be told as soon as it can be: that a session of its was abandoned or
//! deleted. The lease cannot carry this, since each write to it is a sign of life.

use serde::{Deserialize, Serialize};

use crate::error::{Error, ErrorKind, Result};
use crate::harness::log::storage::Storage;
use crate::json::{Unknown, to_json};

/// The oldest are forgotten, since an executor may never return.
const MAX_SESSIONS: usize = 256;

/// Part of every store's format.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Errands {
    sessions: Vec<String>,
    #[serde(skip)]
    version: u64,
    #[serde(flatten)]
    unknown: Unknown,
}

fn record_id(executor_id: &str) -> String {
    ["errands:", executor_id].concat()
}

impl Errands {
    pub(crate) async fn load(storage: &Storage, executor_id: &str) -> Result<Self> {
        let id = record_id(executor_id);
        let stored = storage.ask(|store| store.load(&id)).await?;
        Ok(stored.map_or_else(Self::default, |it| Self {
            version: it.version,
            ..serde_json::from_str(&it.state).unwrap_or_default()
        }))
    }

    async fn save(&self, storage: &Storage, executor_id: &str) -> Result<bool> {
        storage.save(&record_id(executor_id), self.version + 1, to_json(self)).await
    }

    pub(crate) async fn add(storage: &Storage, executor_id: &str, session_id: &str) -> Result<()> {
        for _ in 0..32 {
            let mut errands = Self::load(storage, executor_id).await?;
            errands.sessions.retain(|id| id != session_id);
            errands.sessions.push(session_id.to_owned());
            errands.sessions.drain(..errands.sessions.len().saturating_sub(MAX_SESSIONS));
            if errands.save(storage, executor_id).await? {
                return Ok(());
            }
        }
        Err(Error::new(ErrorKind::Storage, "the executor's record keeps changing"))
    }

    pub(crate) fn sessions(&self) -> &[String] {
        &self.sessions
    }

    /// If one was added meanwhile, all are done again, which is harmless.
    pub(crate) async fn finish(mut self, storage: &Storage, executor_id: &str) {
        if !std::mem::take(&mut self.sessions).is_empty() {
            let _ = self.save(storage, executor_id).await;
        }
    }
}
