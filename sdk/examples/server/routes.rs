//! A route for each call on a session. None of them cares which process has the agent.

use axum::extract::{Path, Query, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use axum::routing::{delete, get, post};
use axum::{Json, Router};
use bma_executor_sdk::harness::{Harness, Pending, Sent, SessionPage, Update, UserMessage};
use bma_executor_sdk::protocol::types::{InteractionScope, JsonRpcErrorCode};
use bma_executor_sdk::{Error, ErrorKind};
use futures_util::StreamExt;
use serde::Deserialize;

type App = State<Harness>;
type Reply<T> = Result<Json<T>, Failure>;

pub(crate) fn for_users(harness: Harness) -> Router {
    Router::new()
        .route("/stats", get(async |State(app): App| Json(app.stats().await)))
        .route("/sessions", get(list))
        .route("/sessions/{id}", delete(remove))
        .route("/sessions/{id}/messages", post(send))
        .route("/sessions/{id}/events", get(events))
        .route("/sessions/{id}/pending", get(pending))
        .route("/sessions/{id}/interactions/{interaction}", post(answer))
        .route("/sessions/{id}/cancel", post(cancel))
        .route("/sessions/{id}/abandon", post(abandon))
        .with_state(harness)
}

struct Failure(Error);

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let status = match self.0.kind() {
            _ if self.0.is_retryable() => StatusCode::SERVICE_UNAVAILABLE,
            _ if self.0.code() == Some(JsonRpcErrorCode::CONFLICT) => StatusCode::CONFLICT,
            ErrorKind::Stale => StatusCode::CONFLICT,
            ErrorKind::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            ErrorKind::Stopped => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::BAD_REQUEST,
        };
        // A store's own words stay in the log.
        let is_private = self.0.kind() == ErrorKind::Storage;
        let error =
            if is_private { "the store is unavailable".to_owned() } else { self.0.to_string() };
        (status, Json(serde_json::json!({"error": error}))).into_response()
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Paging {
    after: Option<String>,
    limit: Option<usize>,
}

async fn list(State(app): App, Query(paging): Query<Paging>) -> Reply<SessionPage> {
    Ok(Json(app.sessions(paging.after.as_deref(), paging.limit.unwrap_or(50)).await?))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Message {
    text: String,
    /// With it, a request that is repeated after a 503 adds nothing.
    id: Option<String>,
}

async fn send(
    State(app): App,
    Path(id): Path<String>,
    Json(message): Json<Message>,
) -> Reply<Sent> {
    let message =
        message.id.into_iter().fold(UserMessage::from(message.text), UserMessage::with_id);
    Ok(Json(app.pool().session(&id).send(message).await?))
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Answer {
    Allow(InteractionScope),
    Deny(String),
    Answers(Vec<String>),
}

async fn answer(
    State(app): App,
    Path((id, asked)): Path<(String, String)>,
    Json(answer): Json<Answer>,
) -> Reply<()> {
    let session = app.session(&id);
    let answered = match answer {
        Answer::Allow(scope) => session.allow(&asked, scope).await,
        Answer::Deny(why) => session.deny(&asked, &why).await,
        Answer::Answers(answers) => session.answer(&asked, answers).await,
    };
    Ok(answered.map(Json)?)
}

async fn pending(State(app): App, Path(id): Path<String>) -> Reply<Pending> {
    Ok(Json(app.session(&id).pending().await?))
}

async fn cancel(State(app): App, Path(id): Path<String>) -> Reply<bool> {
    Ok(Json(app.session(&id).cancel().await?))
}

async fn abandon(State(app): App, Path(id): Path<String>) -> Reply<bool> {
    Ok(Json(app.session(&id).abandon().await?))
}

async fn remove(State(app): App, Path(id): Path<String>) -> Reply<bool> {
    Ok(Json(app.session(&id).delete().await?))
}

/// An entry's position is its event id, so a browser resumes by itself, in any process.
async fn events(
    State(app): App,
    Path(id): Path<String>,
    headers: HeaderMap,
) -> Result<Response, Failure> {
    let next = |last: &[u8]| str::from_utf8(last).ok()?.trim().parse::<u64>().ok()?.checked_add(1);
    let from = headers.get("last-event-id").map_or(Some(0), |last| next(last.as_bytes()));
    let from =
        from.ok_or_else(|| Error::new(ErrorKind::Invalid, "Last-Event-ID is no position"))?;
    let session = app.session(&id);
    if from > session.pending().await?.next_position {
        // It has been deleted since.
        return Ok(StatusCode::GONE.into_response());
    }
    let event = |update: Update| match update.entry() {
        Some(entry) => Event::default().id(entry.position.to_string()).json_data(entry),
        None => Event::default().json_data(&update),
    };
    Ok(Sse::new(session.subscribe(from).map(event))
        .keep_alive(KeepAlive::default())
        .into_response())
}
