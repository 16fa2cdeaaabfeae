//! A session's files in the store. Each is a record whose entries are its chunks, as JSON strings in
//! Base64, so that every store can hold one. Part of every store's format.

use std::sync::Arc;

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use bma_executor_rpc::json::to_json;
use bma_executor_rpc::{Error, ErrorKind, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::storage::Storage;
use crate::ledger::files::FileList;
use crate::store::{Commit, Committed, NewEntry};

/// It is what one download holds in memory.
pub(crate) const CHUNK_BYTES: usize = 768 << 10;
const MAX_CONFLICTS: usize = 1000;

/// A file's state.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Progress {
    chunks: u64,
    /// Set once all are stored.
    whole: Option<Description>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Description {
    pub(crate) name: String,
    pub(crate) media_type: String,
    pub(crate) size: u64,
    /// When it was complete, in microseconds since 1970.
    #[serde(default)]
    pub(crate) stored_at: u64,
}

impl Description {
    pub(crate) fn new(name: String, media_type: String, size: u64) -> Self {
        Self { name, media_type, size, stored_at: 0 }
    }
}

#[derive(Clone)]
pub(crate) struct Files {
    storage: Storage,
    /// Tells the session from a deleted one of the same id.
    owner: Arc<str>,
}

fn damaged() -> Error {
    Error::new(ErrorKind::Storage, "a stored file is damaged")
}

impl Files {
    pub(crate) fn new(storage: &Storage, session_id: &str, created_at: Option<u64>) -> Self {
        let owner = format!("{}:{session_id}", created_at.unwrap_or(0));
        Self { storage: storage.clone(), owner: owner.into() }
    }

    /// The files of a session have a number in the place of this word.
    pub(crate) fn of_upload(storage: &Storage, file_id: &str) -> Self {
        Self { storage: storage.clone(), owner: format!("upload:{file_id}").into() }
    }

    fn list_id(&self) -> String {
        format!("files:{}", self.owner)
    }

    /// No file's id has a colon.
    fn record_id(&self, file_id: &str) -> String {
        format!("file:{file_id}:{}", self.owner)
    }

    /// With its version.
    async fn load<State: Default + DeserializeOwned>(&self, id: &str) -> Result<(u64, State)> {
        let Some(stored) = self.storage.ask(|store| store.load(id)).await? else {
            return Ok(Default::default());
        };
        let state: Option<State> = serde_json::from_str(&stored.state).map_err(|_| damaged())?;
        Ok((stored.version, state.unwrap_or_default()))
    }

    /// Commits what `change` makes of a record, with the entries that it gives.
    async fn change<State: Default + DeserializeOwned + Serialize>(
        &self,
        id: &str,
        change: impl Fn(&mut State) -> Result<Vec<NewEntry>>,
    ) -> Result<()> {
        for _ in 0..MAX_CONFLICTS {
            let (version, mut state) = self.load(id).await?;
            let entries = change(&mut state)?;
            let commit =
                Commit { entries, ..self.storage.step(id.into(), version, to_json(&state)) };
            if self.storage.ask(|store| store.commit(commit)).await? == Committed::Done {
                return Ok(());
            }
        }
        Err(Error::new(ErrorKind::Storage, "the session's files keep changing"))
    }

    pub(crate) async fn reserve(&self, file_id: &str, size: u64) -> Result<()> {
        let reserve = |list: &mut FileList| list.reserve(file_id, size).map(|()| Vec::new());
        self.change(&self.list_id(), reserve).await
    }

    /// Whoever else stores a file of this id has the same bytes, so a chunk that is there stays.
    pub(crate) async fn add_chunk(&self, file_id: &str, position: u64, bytes: &[u8]) -> Result<()> {
        let json: Arc<str> = to_json(&BASE64_STANDARD.encode(bytes)).into();
        let add = |progress: &mut Progress| {
            if progress.chunks < position {
                return Err(Error::new(ErrorKind::Storage, "the file was erased meanwhile"));
            } else if progress.chunks > position {
                return Ok(Vec::new());
            }
            progress.chunks += 1;
            Ok(vec![NewEntry { position, key: None, json: json.clone() }])
        };
        self.change(&self.record_id(file_id), add).await
    }

    pub(crate) async fn complete(&self, file_id: &str, description: &Description) -> Result<()> {
        let complete = |progress: &mut Progress| {
            progress.whole = Some(description.clone());
            Ok(Vec::new())
        };
        self.change(&self.record_id(file_id), complete).await
    }

    /// If the file is there and whole.
    pub(crate) async fn describe(&self, file_id: &str) -> Result<Option<Description>> {
        if !file_id.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_') {
            return Ok(None);
        }
        Ok(self.load::<Progress>(&self.record_id(file_id)).await?.1.whole)
    }

    pub(crate) async fn chunk(&self, file_id: &str, position: u64) -> Result<Vec<u8>> {
        let id = self.record_id(file_id);
        let json = self.storage.ask(|store| store.read(&id, position, 1)).await?.pop();
        let json = json.ok_or_else(damaged)?;
        let base64: &str = serde_json::from_str(&json).map_err(|_| damaged())?;
        BASE64_STANDARD.decode(base64).ok().filter(|bytes| !bytes.is_empty()).ok_or_else(damaged)
    }

    pub(crate) async fn erase(&self, file_id: &str) -> Result<()> {
        self.storage.clear(&self.record_id(file_id)).await?;
        let remove = |list: &mut FileList| {
            list.remove(file_id);
            Ok(Vec::new())
        };
        self.change(&self.list_id(), remove).await
    }

    pub(crate) async fn erase_all(&self) -> Result<()> {
        let (_, list) = self.load::<FileList>(&self.list_id()).await?;
        for file_id in list.ids() {
            self.storage.clear(&self.record_id(file_id)).await?;
        }
        self.storage.clear(&self.list_id()).await
    }
}
