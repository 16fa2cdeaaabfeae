//! The routes for uploads. A file goes to the store as it arrives.

use std::io;

use axum::Json;
use axum::extract::multipart::{Field, MultipartError, MultipartRejection};
use axum::extract::{Multipart, State};
use axum::http::request::Parts;
use bma_executor_sdk::harness::{Upload, UploadInfo};
use futures_util::TryStreamExt;
use jiff::Timestamp;
use serde::Serialize;
use tokio_util::io::StreamReader;

use super::app::App;
use super::request::{Id, Nothing, Query};
use crate::attempt::{Attempt, key_was_used};
use crate::error::{ApiError, Result};
use crate::wire::sessions::Deleted;
use crate::wire::timestamp;

/// Above the harness's 64 MiB for a file, so that its error is the one that a client gets.
pub(crate) const MAX_BODY_BYTES: usize = 80 << 20;

#[derive(Serialize)]
#[serde(tag = "type", rename = "file")]
pub(crate) struct FileObject {
    id: String,
    filename: String,
    mime_type: String,
    size_bytes: u64,
    created_at: Timestamp,
}

pub(crate) async fn upload(
    State(app): State<App>,
    _: Query<Nothing>,
    head: Parts,
    form: std::result::Result<Multipart, MultipartRejection>,
) -> Result<Json<FileObject>> {
    let mut form = form.map_err(|refusal| ApiError::invalid(refusal.body_text()))?;
    let field =
        form.next_field().await?.ok_or_else(|| ApiError::invalid("the form has no `file`"))?;
    if field.name() != Some("file") {
        return Err(unserved(&field));
    }
    let upload = app.harness().new_upload(Attempt::new(&head, &[]).keyed_id("upload").as_deref());
    let is_new = upload.info().await?.is_none();
    let UploadInfo { name, media_type, size, stored_at, .. } = store(&upload, field).await?;
    if let Err(error) = require_end(&mut form).await {
        if is_new {
            upload.delete().await?;
        }
        return Err(error);
    }
    Ok(Json(FileObject {
        id: upload.id().to_owned(),
        filename: name,
        mime_type: media_type,
        size_bytes: size,
        created_at: timestamp(stored_at),
    }))
}

async fn store(upload: &Upload, field: Field<'_>) -> Result<UploadInfo> {
    let name = field.file_name().unwrap_or("file").to_owned();
    let media_type = field.content_type().unwrap_or("application/octet-stream").to_owned();
    let stored = upload
        .store(&name, &media_type, StreamReader::new(field.map_err(io::Error::other)))
        .await?;
    if stored.name == name && stored.media_type == media_type {
        Ok(stored)
    } else {
        Err(key_was_used())
    }
}

async fn require_end(form: &mut Multipart) -> Result<()> {
    form.next_field().await?.map_or(Ok(()), |extra| Err(unserved(&extra)))
}

fn unserved(field: &Field<'_>) -> ApiError {
    ApiError::invalid(format!(
        "the form has one `file`, and no further `{}`",
        field.name().unwrap_or_default()
    ))
}

impl From<MultipartError> for ApiError {
    fn from(error: MultipartError) -> Self {
        Self::new(error.status(), error.body_text())
    }
}

pub(crate) async fn delete(
    State(app): State<App>,
    _: Query<Nothing>,
    Id(id): Id,
) -> Result<Json<Deleted>> {
    if !app.harness().upload(&id).delete().await? {
        return Err(ApiError::not_found("there is no such file"));
    }
    Ok(Json(Deleted::FileDeleted { id }))
}
