//! What an application keeps in a session's log for itself. Part of every store's format.

use bma_executor_rpc::ids::require_ids;
use bma_executor_rpc::{Error, ErrorExt, ErrorKind, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

const MAX_NOTE_BYTES: usize = 1 << 20;
/// Well below what serde_json reads, so that a note that was stored can be read.
const MAX_NOTE_DEPTH: usize = 100;

/// An entry of the application's own, from [`Session::note`](crate::Session::note). No agent sees it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Note {
    key: String,
    data: Value,
}

impl Note {
    pub(crate) fn new(key: &str, data: &impl Serialize) -> Result<Self> {
        require_ids([key])?;
        let data = serde_json::to_value(data)
            .map_err(|error| Error::caused(ErrorKind::Invalid, "the note is no JSON", error))?;
        if depth(&data) > MAX_NOTE_DEPTH || data.to_string().len() > MAX_NOTE_BYTES {
            return Err(Error::too_large("a note has at most 1 MiB, and 100 levels"));
        }
        Ok(Self { key: key.to_owned(), data })
    }

    /// What it is found by.
    #[must_use]
    pub fn key(&self) -> &str {
        &self.key
    }

    /// What it holds, or `None` if that is no `T`.
    #[must_use]
    pub fn data<T: DeserializeOwned>(&self) -> Option<T> {
        T::deserialize(&self.data).ok()
    }
}

fn depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Object(members) => 1 + members.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}

pub(crate) fn note_key(key: &str) -> String {
    format!("note:{key}")
}
