//! A file that is stored before its session is known.

use bma_executor_rpc::files::STORED_FILE_PREFIX;
use bma_executor_rpc::ids::{new_id, sha256_hex};
use bma_executor_rpc::time::from_micros;
use bma_executor_rpc::{Error, ErrorKind, Result, debug_as};
use std::time::SystemTime;
use tokio::io::AsyncRead;

use super::attachments;
use crate::log::files::{Description, Files};
use crate::log::storage::Storage;

/// A file that belongs to no session, from [`Harness::new_upload`](crate::Harness::new_upload) or
/// [`Harness::upload`](crate::Harness::upload). [`Session::attach`](crate::Session::attach) gives a session a copy.
#[derive(Clone)]
#[must_use]
pub struct Upload {
    id: String,
    files: Files,
}

/// What an [`Upload`] holds.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct UploadInfo {
    /// The file's name.
    pub name: String,
    /// Its media type.
    pub media_type: String,
    /// Its size in bytes.
    pub size: u64,
    /// When it was complete.
    pub stored_at: SystemTime,
}

impl From<Description> for UploadInfo {
    fn from(Description { name, media_type, size, stored_at }: Description) -> Self {
        Self { name, media_type, size, stored_at: from_micros(stored_at) }
    }
}

impl Upload {
    pub(crate) fn named(storage: &Storage, id: &str) -> Self {
        Self { id: id.to_owned(), files: Files::of_upload(storage, id) }
    }

    pub(crate) fn new(storage: &Storage, key: Option<&str>) -> Self {
        let key = key.map_or_else(|| new_id("upload"), str::to_owned);
        Self::named(storage, &format!("{STORED_FILE_PREFIX}{:.32}", sha256_hex(key.as_bytes())))
    }

    /// Its id, which is also the `file_id` of its copies.
    #[must_use]
    pub fn id(&self) -> &str {
        &self.id
    }

    pub(super) fn files(&self) -> &Files {
        &self.files
    }

    /// Stores the file as it is read. If it is stored already, it stays as it is.
    ///
    /// # Errors
    /// [`ErrorKind::TooLarge`] as soon as the file is over 64 MiB. [`ErrorKind::Invalid`] if `content` fails,
    /// the name or the type is over 255 bytes, or the id is not from `new_upload`. [`ErrorKind::Storage`].
    ///
    /// # Cancel safety
    /// What a dropped call has stored is never served. Repeat it with the same content, or [`Self::delete`] it.
    pub async fn store(
        &self,
        name: &str,
        media_type: &str,
        content: impl AsyncRead + Unpin,
    ) -> Result<UploadInfo> {
        if !self.has_valid_id() {
            return Err(Error::new(ErrorKind::Invalid, "that is no id of an upload"));
        }
        let known = Description::new(name.to_owned(), media_type.to_owned(), 0);
        attachments::check_labels(&known)?;
        if let Some(stored_before) = self.info().await? {
            return Ok(stored_before);
        }
        let written = attachments::write_chunks(&self.files, &self.id, known, content).await;
        if written.as_ref().is_err_and(|error| error.kind() != ErrorKind::Storage) {
            self.files.erase_all().await?;
        }
        written.map(UploadInfo::from)
    }

    /// What it holds, or `None` unless it is stored in whole. Cancel safe.
    ///
    /// # Errors
    /// [`ErrorKind::Storage`].
    pub async fn info(&self) -> Result<Option<UploadInfo>> {
        if !self.has_valid_id() {
            return Ok(None);
        }
        Ok(self.files.describe(&self.id).await?.map(UploadInfo::from))
    }

    /// Removes it, and says whether it was stored. The copies in sessions stay. Cancel safe.
    ///
    /// # Errors
    /// [`ErrorKind::Storage`].
    pub async fn delete(&self) -> Result<bool> {
        let was_stored = self.info().await?.is_some();
        if self.has_valid_id() {
            self.files.erase_all().await?;
        }
        Ok(was_stored)
    }

    fn has_valid_id(&self) -> bool {
        let digest = self.id.strip_prefix(STORED_FILE_PREFIX);
        digest.is_some_and(|it| it.len() == 32 && it.bytes().all(|byte| byte.is_ascii_hexdigit()))
    }
}

debug_as!(Upload, |it| id: it.id);
