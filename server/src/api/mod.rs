//! The routes, and what every request passes through.

mod app;
mod events;
mod files;
mod listing;
mod operations;
mod request;
mod sessions;
mod stream;

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::{DefaultBodyLimit, Request, State};
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::middleware::{Next, from_fn, from_fn_with_state};
use axum::response::Response;
use axum::routing::{delete, get, post};
use bma_executor_sdk::harness::Harness;
use tokio_util::sync::CancellationToken;
use tower_http::timeout::RequestBodyTimeoutLayer;

use self::app::App;
use crate::error::{ApiError, Result};
use crate::secrets::Secret;

/// The longest pause within a request's body.
const BODY_TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) fn router(
    harness: &Harness,
    api_key: Secret,
    stopping: &CancellationToken,
) -> bma_executor_sdk::Result<Router> {
    let app = App::new(harness, stopping);
    let for_clients = Router::new()
        .route("/v1/sessions", post(sessions::create).get(listing::list))
        .route(
            "/v1/sessions/{id}",
            get(sessions::get).post(sessions::update).delete(sessions::delete),
        )
        .route("/v1/sessions/{id}/archive", post(sessions::archive))
        .route("/v1/sessions/{id}/events", post(events::send).get(events::list))
        .route("/v1/sessions/{id}/events/stream", get(stream::open))
        .route("/v1/files", post(files::upload).layer(DefaultBodyLimit::max(files::MAX_BODY_BYTES)))
        .route("/v1/files/{id}", delete(files::delete))
        .route("/metrics", get(operations::metrics))
        .fallback(unserved)
        .method_not_allowed_fallback(unserved)
        .layer(DefaultBodyLimit::max(request::MAX_BODY_BYTES))
        .layer(RequestBodyTimeoutLayer::new(BODY_TIMEOUT))
        .layer(from_fn(finish_changes))
        .layer(from_fn_with_state(Arc::new(api_key), require_key))
        .layer(from_fn_with_state(app.clone(), operations::observe));
    let router = for_clients
        .route("/healthz", get(operations::health))
        .nest_service("/executors", harness.axum_route()?);
    Ok(router.with_state(app))
}

async fn unserved(method: Method, uri: Uri) -> ApiError {
    let served = "sessions, their events, and uploads of files";
    ApiError::not_found(format!("bma-server has no {method} {}: it serves {served}", uri.path()))
}

async fn require_key(
    State(key): State<Arc<Secret>>,
    request: Request,
    next: Next,
) -> Result<Response> {
    if !offered_keys(request.headers()).any(|offered| key.is(offered.as_bytes())) {
        return Err(ApiError::new(
            StatusCode::UNAUTHORIZED,
            "send the server's API key, as `x-api-key` or as a bearer",
        ));
    }
    Ok(next.run(request).await)
}

fn offered_keys(headers: &HeaderMap) -> impl Iterator<Item = &str> {
    let header = |name| headers.get(name)?.to_str().ok();
    let bearer = header("authorization").and_then(|value| value.split_once(' '));
    let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    header("x-api-key").into_iter().chain(bearer.map(|(_, token)| token))
}

/// A change has several steps, and a client that hangs up must not leave it half done.
async fn finish_changes(request: Request, next: Next) -> Result<Response> {
    if request.method().is_safe() {
        return Ok(next.run(request).await);
    }
    let response = tokio::spawn(next.run(request)).await;
    response
        .map_err(|_| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "the request was cut short"))
}
