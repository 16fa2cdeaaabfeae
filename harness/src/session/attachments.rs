//! Stores the files that an application attaches to its messages.

use std::io;
use std::pin::pin;
use std::sync::Arc;

use bma_executor_protocol::types::{AgentInputBlock, AgentInputBlockType};
use bma_executor_rpc::files::STORED_FILE_PREFIX;
use bma_executor_rpc::ids::{new_id, require_ids, sha256_hex};
use bma_executor_rpc::json::to_json;
use bma_executor_rpc::time::micros_now;
use bma_executor_rpc::{Error, ErrorExt, ErrorKind, Result, debug_as};
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio_util::io::StreamReader;

use crate::cluster::members::Members;
use crate::log::files::{CHUNK_BYTES, Description, Files};

const MAX_LABEL_BYTES: usize = 255;

/// A file that is in memory, and is stored when its message is sent.
pub(super) struct Attachment {
    id: String,
    description: Description,
    bytes: Vec<u8>,
}

impl Attachment {
    pub(super) fn new(name: String, media_type: String, bytes: Vec<u8>) -> Self {
        // From all that it is, so that a repeat of its message stores nothing twice.
        let digest = sha256_hex(to_json(&[&name, &media_type, &sha256_hex(&bytes)]).as_bytes());
        Self {
            id: format!("{STORED_FILE_PREFIX}{digest:.32}"),
            description: Description::new(name, media_type, bytes.len() as u64),
            bytes,
        }
    }

    pub(super) fn block(&self) -> AgentInputBlock {
        block_of(&self.id, &self.description)
    }
}

debug_as!(Attachment, |it| id: it.id);

fn block_of(file_id: &str, description: &Description) -> AgentInputBlock {
    AgentInputBlock::new(AgentInputBlockType::File)
        .with_file_id(file_id)
        .with_name(&description.name)
        .with_mime_type(&description.media_type)
        .with_size_bytes(description.size.try_into().unwrap_or(i64::MAX))
}

pub(super) async fn store(members: &Members, session_id: &str, file: &Attachment) -> Result<()> {
    write(members, session_id, &file.id, file.description.clone(), &*file.bytes).await.map(drop)
}

pub(super) async fn upload(
    members: &Arc<Members>,
    session_id: &str,
    name: &str,
    media_type: &str,
    content: impl AsyncRead + Unpin,
) -> Result<AgentInputBlock> {
    let file_id = new_id(STORED_FILE_PREFIX.trim_end_matches('_'));
    let so_far = Description::new(name.to_owned(), media_type.to_owned(), 0);
    Ok(block_of(&file_id, &write(members, session_id, &file_id, so_far, content).await?))
}

/// Gives the session a copy of a file, a chunk at a time.
pub(super) async fn copy(
    members: &Members,
    session_id: &str,
    source: &Files,
    file_id: &str,
) -> Result<AgentInputBlock> {
    let missing = || Error::new(ErrorKind::Invalid, "the upload is not stored");
    let description = source.describe(file_id).await?.ok_or_else(missing)?;
    let positions = stream::iter(0..description.size.div_ceil(CHUNK_BYTES as u64));
    let chunks = positions.then(|position| source.chunk(file_id, position));
    let content = StreamReader::new(chunks.map_ok(io::Cursor::new).map_err(io::Error::other));
    Ok(block_of(file_id, &write(members, session_id, file_id, description, pin!(content)).await?))
}

pub(super) fn check_labels(file: &Description) -> Result<()> {
    let fit =
        [&file.name, &file.media_type].iter().all(|it| (1..=MAX_LABEL_BYTES).contains(&it.len()));
    let rule = "a file's name and its media type have 1 to 255 bytes each";
    fit.then_some(()).ok_or_else(|| Error::new(ErrorKind::Invalid, rule))
}

/// `known` has the size as far as it is known ahead.
async fn write(
    members: &Members,
    session_id: &str,
    file_id: &str,
    known: Description,
    content: impl AsyncRead + Unpin,
) -> Result<Description> {
    require_ids([session_id])?;
    check_labels(&known)?;
    let log = members.logs().open(session_id);
    let created_at =
        async || Ok::<_, Error>(log.stored().await?.map(|(_, it)| it.times().created_at()));
    let deleted = || Error::new(ErrorKind::Storage, "the session was deleted meanwhile");

    members.logs().change(session_id, |ledger, _| ledger.expect_files()).await?;
    let session = created_at().await?.ok_or_else(deleted)?;
    let files = log.records().files(session);
    if let Some(stored_before) = files.describe(file_id).await? {
        return Ok(stored_before);
    }
    let written = write_chunks(&files, file_id, known, content).await;
    if created_at().await? != Some(session) {
        // The delete has not found what came after it.
        files.erase(file_id).await?;
        files.erase_all().await?;
        return Err(deleted());
    }
    // After a failure of the store, a repeat goes on with what is there.
    if written.as_ref().is_err_and(|error| error.kind() != ErrorKind::Storage) {
        files.erase(file_id).await?;
    }
    written
}

pub(super) async fn write_chunks(
    files: &Files,
    file_id: &str,
    known: Description,
    mut content: impl AsyncRead + Unpin,
) -> Result<Description> {
    files.reserve(file_id, known.size).await?;
    let mut size = 0;
    let mut chunk = Vec::new();
    for position in 0.. {
        chunk.clear();
        let read = (&mut content).take(CHUNK_BYTES as u64).read_to_end(&mut chunk).await;
        // The source of a copy is the store, and its error keeps its kind.
        let unreadable =
            |error| Error::caused(ErrorKind::Invalid, "the file cannot be read", error);
        read.map_err(|error| error.downcast::<Error>().unwrap_or_else(unreadable))?;
        if chunk.is_empty() {
            break;
        }
        size += chunk.len() as u64;
        if size > known.size {
            files.reserve(file_id, size).await?;
        }
        files.add_chunk(file_id, position, &chunk).await?;
    }
    let whole = Description { size, stored_at: micros_now(), ..known };
    files.complete(file_id, &whole).await.map(|()| whole)
}
