//! Serves a stored file to the executor of its session's open turn.

use std::sync::Arc;

use bma_executor_rpc::Result;
use bma_executor_rpc::ids::is_valid_id;
use futures_util::stream::{self, BoxStream, StreamExt};
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use tokio_tungstenite::tungstenite::http::header::{
    CACHE_CONTROL, CONTENT_DISPOSITION, CONTENT_LENGTH, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS,
};
use tokio_tungstenite::tungstenite::http::{HeaderValue, Response, StatusCode};

use crate::log::files::{Description, Files};
use crate::log::logs::Logs;

const ANY_TYPE: HeaderValue = HeaderValue::from_static("application/octet-stream");

/// A file's bytes, read from the store as they are sent.
pub(super) type Chunks = BoxStream<'static, Result<Vec<u8>>>;

/// What the path of a download names.
pub(super) struct FileRoute {
    executor_id: String,
    session_id: String,
    turn_id: String,
    file_id: String,
}

impl FileRoute {
    /// The protocol's route, below any prefix at which the harness is mounted.
    pub(super) fn parse(path: &str) -> Option<Self> {
        let segments: Vec<_> = path.split('/').collect();
        let [
            ..,
            "v1",
            "machines",
            executor,
            "sessions",
            session,
            "turns",
            turn,
            "input_files",
            file,
            "content",
        ] = segments[..]
        else {
            return None;
        };
        let id = |segment| {
            let id = percent_decode_str(segment).decode_utf8().ok()?;
            is_valid_id(&id).then(|| id.into_owned())
        };
        Some(Self {
            executor_id: id(executor)?,
            session_id: id(session)?,
            turn_id: id(turn)?,
            file_id: id(file)?,
        })
    }

    /// `caller` is the executor whose token came. Any other learns nothing of the file.
    pub(super) async fn answer(
        self,
        caller: &str,
        logs: &Arc<Logs>,
    ) -> Result<Response<Chunks>, StatusCode> {
        let unavailable = |_| StatusCode::SERVICE_UNAVAILABLE;
        let log = logs.open(&self.session_id);
        let (_, ledger) = log.stored().await.map_err(unavailable)?.ok_or(StatusCode::NOT_FOUND)?;
        let runs_the_turn = caller == self.executor_id
            && ledger.listed_holder().is_some_and(|holder| *holder == *caller)
            && ledger.turns().is_open(&self.turn_id);
        if !runs_the_turn {
            return Err(StatusCode::NOT_FOUND);
        }
        let files = log.records().files(ledger.times().created_at());
        let description = files.describe(&self.file_id).await.map_err(unavailable)?;
        let description = description.ok_or(StatusCode::NOT_FOUND)?;
        response(&description, chunks(files, self.file_id, description.size))
    }
}

fn chunks(files: Files, file_id: String, size: u64) -> Chunks {
    let next = move |(position, sent): (u64, u64)| {
        let files = files.clone();
        let file_id = file_id.clone();
        async move {
            if sent >= size {
                return Ok(None);
            }
            let chunk = files.chunk(&file_id, position).await?;
            let sent = sent + chunk.len() as u64;
            Ok(Some((chunk, (position + 1, sent))))
        }
    };
    stream::try_unfold((0, 0), next).boxed()
}

fn response(file: &Description, chunks: Chunks) -> Result<Response<Chunks>, StatusCode> {
    let name = utf8_percent_encode(&file.name, NON_ALPHANUMERIC);
    let media_type = HeaderValue::from_str(&file.media_type).ok().filter(|it| it.to_str().is_ok());
    Response::builder()
        .header(CONTENT_LENGTH, file.size)
        .header(CONTENT_TYPE, media_type.unwrap_or(ANY_TYPE))
        .header(CONTENT_DISPOSITION, format!("attachment; filename*=UTF-8''{name}"))
        .header(X_CONTENT_TYPE_OPTIONS, "nosniff")
        .header(CACHE_CONTROL, "no-store")
        .body(chunks)
        .map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)
}
