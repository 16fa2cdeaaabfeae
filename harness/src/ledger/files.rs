//! The list of a session's files, and its limits. Part of every store's format.

use std::collections::BTreeMap;

use bma_executor_rpc::files::MAX_FILE_BYTES;
use bma_executor_rpc::{Error, ErrorExt, Result};
use serde::{Deserialize, Serialize};

const MAX_SESSION_BYTES: u64 = 1 << 30;
const MAX_FILES: usize = 1000;

/// The size of each, by its id. A file is listed before any of it is stored, so that a delete finds it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct FileList {
    files: BTreeMap<String, u64>,
}

impl FileList {
    pub(crate) fn ids(&self) -> impl Iterator<Item = &str> {
        self.files.keys().map(String::as_str)
    }

    /// Lists the file with at least this size, if that fits.
    pub(crate) fn reserve(&mut self, file_id: &str, size: u64) -> Result<()> {
        let listed = self.files.get(file_id).copied();
        let others = self.files.values().sum::<u64>() - listed.unwrap_or(0);
        if size > MAX_FILE_BYTES as u64 {
            Err(Error::too_large("a file has at most 64 MiB"))
        } else if others + size > MAX_SESSION_BYTES {
            Err(Error::too_large("a session's files have at most 1 GiB"))
        } else if listed.is_none() && self.files.len() >= MAX_FILES {
            Err(Error::too_large("a session has at most 1,000 files"))
        } else {
            self.files.insert(file_id.to_owned(), size.max(listed.unwrap_or(0)));
            Ok(())
        }
    }

    pub(crate) fn remove(&mut self, file_id: &str) {
        self.files.remove(file_id);
    }
}

#[test]
fn a_session_is_full_by_bytes_or_by_number_and_a_repeat_takes_no_room() {
    let mut list = FileList::default();
    for number in 0..16 {
        list.reserve(&number.to_string(), 64 << 20).unwrap();
    }
    assert!(list.reserve("0", 64 << 20).is_ok());
    assert!(list.reserve("16", 1).unwrap_err().to_string().contains("1 GiB"));
    for number in 16..1000 {
        list.reserve(&number.to_string(), 0).unwrap();
    }
    assert!(list.reserve("1000", 0).unwrap_err().to_string().contains("1,000 files"));
}
