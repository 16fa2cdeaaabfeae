//! The routes that make, give and change one session.

use axum::Json;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use bma_executor_sdk::harness::{Harness, Session, SessionFilter, SessionOrder};
use bma_executor_sdk::protocol::types::AgentTurnConfig;

use super::app::App;
use super::request::{Nothing, Posted, Query};
use crate::attempt::{Attempt, earliest_retried, key_was_used};
use crate::error::{ApiError, Result};
use crate::executors::Group;
use crate::hosted::Hosted;
use crate::hosted::labels::{self, Labels};
use crate::hosted::notes::Noted;
use crate::posting;
use crate::wire::ids::random_id;
use crate::wire::sessions::{AGENT_VERSION, Deleted, NewSession, SessionObject, SessionPatch};

/// So that an answer which repeats it fits into a note.
const MAX_CONFIG_BYTES: usize = 400 << 10;

pub(crate) async fn create(
    State(app): State<App>,
    _: Query<Nothing>,
    Posted(mut new, attempt): Posted<NewSession>,
) -> Result<Response> {
    let harness = app.harness();
    let events = std::mem::take(&mut new.initial_events);
    let (config, mut labels) = settings_of(new)?;
    if !events.is_empty() {
        labels.insert(labels::MADE_BY.to_owned(), attempt.digest().to_owned());
    }
    let id = id_for(harness, &attempt).await?;
    once(&harness.session(&id), &attempt, async {
        let earlier = Hosted::find(harness, &id).await?;
        let is_new = earlier.is_none();
        let hosted = match earlier {
            Some(earlier) => earlier,
            None => Hosted::create(harness, &id, config, labels).await?,
        };
        if !events.is_empty()
            && let Err(error) = posting::post(harness, &hosted, events, &attempt).await
        {
            if is_new && !error.is_retryable() {
                hosted.session().end_and_delete().await?;
            }
            return Err(error);
        }
        hosted.reload().await
    })
    .await
}

fn settings_of(new: NewSession) -> Result<(AgentTurnConfig, Labels)> {
    let (agent, version, config) = new.agent.into_parts();
    let group: Group = agent.parse().map_err(|rule: String| ApiError::invalid(rule).at("agent"))?;
    if version.is_some_and(|version| version != AGENT_VERSION) {
        return Err(ApiError::invalid(format!("an agent has only the `version` {AGENT_VERSION}")));
    }
    if !serde_json::to_vec(&config).is_ok_and(|json| json.len() <= MAX_CONFIG_BYTES) {
        return Err(ApiError::too_large(format!(
            "the overrides of `agent` have at most {MAX_CONFIG_BYTES} bytes"
        )));
    }
    labels::check_metadata(&new.metadata)?;
    labels::check_environment(&new.environment_id)?;
    labels::check_title(new.title.as_deref().unwrap_or_default())?;

    let mut labels = new.metadata;
    labels.insert(labels::AGENT.to_owned(), group.name().to_owned());
    labels.insert(labels::ENVIRONMENT.to_owned(), new.environment_id);
    labels.insert(labels::IS_ARCHIVED.to_owned(), false.to_string());
    labels.extend(new.title.map(|title| (labels::TITLE.to_owned(), title)));
    Ok((config, labels))
}

/// A retry goes to the session of its first attempt, so that no agent gets the initial events twice.
async fn id_for(harness: &Harness, attempt: &Attempt) -> Result<String> {
    if attempt.is_blind_retry() {
        let alike = SessionFilter::new().label(labels::MADE_BY, attempt.digest());
        let recent = alike.created(earliest_retried()..).order(SessionOrder::Newest);
        if let Some(latest) = harness.find_sessions(&recent, None, 1).await?.sessions.pop() {
            return Ok(latest.id);
        }
    }
    Ok(attempt.keyed_id("sesn").unwrap_or_else(|| random_id("sesn")))
}

pub(crate) async fn get(_: Query<Nothing>, hosted: Hosted) -> Result<Json<SessionObject>> {
    hosted.describe().await.map(Json)
}

pub(crate) async fn update(
    _: Query<Nothing>,
    hosted: Hosted,
    Posted(patch, attempt): Posted<SessionPatch>,
) -> Result<Response> {
    once(hosted.session(), &attempt, async {
        hosted.update(patch).await?;
        hosted.reload().await
    })
    .await
}

pub(crate) async fn archive(
    _: Query<Nothing>,
    hosted: Hosted,
    Posted(Nothing {}, attempt): Posted<Nothing>,
) -> Result<Response> {
    once(hosted.session(), &attempt, async {
        hosted.archive().await?;
        hosted.reload().await
    })
    .await
}

pub(crate) async fn delete(_: Query<Nothing>, hosted: Hosted) -> Result<Json<Deleted>> {
    hosted.session().end_and_delete().await?;
    Ok(Json(Deleted::SessionDeleted { id: hosted.info().id.clone() }))
}

/// Makes the change and answers with the session, unless the idempotency key has its answer already.
async fn once(
    session: &Session,
    attempt: &Attempt,
    change: impl Future<Output = Result<Hosted>>,
) -> Result<Response> {
    let Some(key) = attempt.keyed_id("answer") else {
        return Ok(Json(change.await?.describe().await?).into_response());
    };
    let first = if let Some(first) = session.find_note(&key).await? {
        first
    } else {
        let changed = change.await?;
        let json = serde_json::json!(changed.describe().await?).to_string();
        let first = session
            .note(&key, &Noted::Answer { digest: attempt.digest().to_owned(), json })
            .await?;
        changed.reload().await?;
        first
    };
    let Some(Noted::Answer { digest, json }) = Noted::of(&first) else {
        return Err(key_was_used());
    };
    attempt.require_same_as(&digest)?;
    Ok(([(CONTENT_TYPE, "application/json")], json).into_response())
}
