//! The parts of a request, as types. Each refusal is in the API's format, and names its cause.

use std::ops::{Range, RangeInclusive};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use axum::body::Bytes;
use axum::extract::{FromRequest, FromRequestParts, Path, Request};
use axum::http::StatusCode;
use axum::http::request::Parts;
use jiff::Timestamp;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::app::App;
use crate::attempt::Attempt;
use crate::error::{ApiError, Result};
use crate::hosted::Hosted;
use crate::wire::system_time;

pub(crate) const MAX_BODY_BYTES: usize = 32 << 20;

/// A body or a query with no members.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Nothing {}

/// The JSON of a POST.
pub(crate) struct Posted<T>(pub T, pub Attempt);

impl<T: DeserializeOwned> FromRequest<App> for Posted<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, app: &App) -> Result<Self> {
        let (head, body) = request.into_parts();
        let body = Bytes::from_request(Request::from_parts(head.clone(), body), app).await;
        let body = body.map_err(|refusal| match refusal.status() {
            StatusCode::PAYLOAD_TOO_LARGE => {
                ApiError::too_large(format!("a body has at most {MAX_BODY_BYTES} bytes"))
            }
            status => ApiError::new(status, refusal.body_text()),
        })?;
        let json = if body.is_empty() { b"{}" } else { &body[..] };
        let axum::Json(value) = axum::Json::from_bytes(json)
            .map_err(|refusal| ApiError::invalid(refusal.body_text()))?;
        Ok(Self(value, Attempt::new(&head, &body)))
    }
}

pub(crate) struct Query<T>(pub T);

impl<T: DeserializeOwned> FromRequestParts<App> for Query<T> {
    type Rejection = ApiError;

    async fn from_request_parts(head: &mut Parts, _: &App) -> Result<Self> {
        // The official clients add this pair to every request.
        let pairs =
            head.uri.query().unwrap_or_default().split('&').filter(|pair| *pair != "beta=true");
        let query = Vec::from_iter(pairs).join("&");
        let value = serde_path_to_error::deserialize(serde_html_form::Deserializer::from_bytes(
            query.as_bytes(),
        ));
        value.map(Self).map_err(|error| ApiError::invalid(format!("in the query, {error}")))
    }
}

/// The `{id}` of the path.
pub(crate) struct Id(pub String);

impl FromRequestParts<App> for Id {
    type Rejection = ApiError;

    async fn from_request_parts(head: &mut Parts, app: &App) -> Result<Self> {
        let path = Path::from_request_parts(head, app).await;
        path.map(|Path(id)| Self(id)).map_err(|refusal| ApiError::invalid(refusal.body_text()))
    }
}

impl FromRequestParts<App> for Hosted {
    type Rejection = ApiError;

    async fn from_request_parts(head: &mut Parts, app: &App) -> Result<Self> {
        let Id(id) = Id::from_request_parts(head, app).await?;
        Self::open(app.harness(), &id).await
    }
}

pub(crate) fn limit_within(
    limit: Option<usize>,
    default: usize,
    allowed: RangeInclusive<usize>,
) -> Result<usize> {
    let rule =
        || ApiError::invalid(format!("`limit` is from {} to {}", allowed.start(), allowed.end()));
    Some(limit.unwrap_or(default)).filter(|limit| allowed.contains(limit)).ok_or_else(rule)
}

/// The times that the four bounds of `created_at` leave.
pub(crate) fn period([gt, gte, lt, lte]: [Option<Timestamp>; 4]) -> Range<SystemTime> {
    // The log's times are whole microseconds.
    let just_after = |time: Timestamp| system_time(time) + Duration::from_micros(1);
    let start = gte.map(system_time).into_iter().chain(gt.map(just_after)).max();
    let end = lt.map(system_time).into_iter().chain(lte.map(just_after)).min();
    start.unwrap_or(UNIX_EPOCH)..end.unwrap_or(system_time(Timestamp::MAX))
}
