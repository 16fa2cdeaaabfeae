//! One session, as it was when a request found it.

use std::time::SystemTime;

use bma_executor_sdk::ErrorKind;
use bma_executor_sdk::harness::{Harness, Session, SessionInfo, SessionState};
use bma_executor_sdk::protocol::types::AgentTurnConfig;

use super::labels::{self, Labels, group_in};
use super::notes::{self, Noted};
use crate::error::{ApiError, Result};
use crate::wire::sessions::SessionPatch;
use crate::wire::sessions::{Agent, SessionObject, Status, Unserved, Usage};
use crate::wire::timestamp;

pub(crate) struct Hosted {
    session: Session,
    info: SessionInfo,
}

fn no_session() -> ApiError {
    ApiError::not_found("there is no such session")
}

pub(crate) fn status_of(info: &SessionInfo) -> Status {
    match info.state {
        _ if info.labels.contains_key(labels::ARCHIVED_AT) => Status::Terminated,
        SessionState::Waiting => Status::Idle,
        _ if info.waits_for_executor => Status::Rescheduling,
        SessionState::Running => Status::Running,
        _ if info.queued_messages > 0 => Status::Rescheduling,
        _ => Status::Idle,
    }
}

impl Hosted {
    /// Unless it is no session of this API.
    pub(crate) fn of(harness: &Harness, info: SessionInfo) -> Option<Self> {
        let pool = harness.pool().filter(group_in(&info.labels)?.into_filter());
        Some(Self { session: pool.session(&info.id), info })
    }

    pub(crate) async fn find(harness: &Harness, id: &str) -> Result<Option<Self>> {
        Ok(harness.session(id).info().await?.and_then(|info| Self::of(harness, info)))
    }

    pub(crate) async fn open(harness: &Harness, id: &str) -> Result<Self> {
        Self::find(harness, id).await?.ok_or_else(no_session)
    }

    /// The labels come last, since with them it can be found.
    pub(crate) async fn create(
        harness: &Harness,
        id: &str,
        config: AgentTurnConfig,
        labels: Labels,
    ) -> Result<Self> {
        let session = harness.session(id);
        session.note(notes::SETTINGS, &Noted::Settings(config.into())).await?;
        session.set_labels(labels).await?;
        Self::open(harness, id).await
    }

    pub(crate) fn session(&self) -> &Session {
        &self.session
    }

    pub(crate) fn info(&self) -> &SessionInfo {
        &self.info
    }

    pub(crate) fn is_archived(&self) -> bool {
        status_of(&self.info) == Status::Terminated
    }

    pub(crate) async fn config(&self) -> Result<AgentTurnConfig> {
        match self.session.find_note(notes::SETTINGS).await?.as_ref().and_then(Noted::of) {
            Some(Noted::Settings(config)) => Ok(*config),
            _ => Err(no_session()),
        }
    }

    pub(crate) async fn describe(&self) -> Result<SessionObject> {
        let label = |key| self.info.labels.get(key).cloned();
        let tokens = self.session.usage().await?.total();
        Ok(SessionObject {
            id: self.info.id.clone(),
            agent: Agent::new(&label(labels::AGENT).unwrap_or_default(), self.config().await?),
            environment_id: label(labels::ENVIRONMENT).unwrap_or_default(),
            title: label(labels::TITLE),
            metadata: labels::metadata_in(&self.info.labels),
            status: status_of(&self.info),
            usage: Usage {
                // The API counts the cached ones apart.
                input_tokens: tokens.input.saturating_sub(tokens.cached),
                output_tokens: tokens.output,
                cache_read_input_tokens: tokens.cached,
            },
            created_at: timestamp(self.info.created_at.unwrap_or(self.info.active_at)),
            updated_at: timestamp(self.info.active_at),
            archived_at: label(labels::ARCHIVED_AT).and_then(|time| time.parse().ok()),
            unserved: Unserved::default(),
        })
    }

    pub(crate) async fn update(&self, patch: SessionPatch) -> Result<()> {
        let mut changes = patch.metadata.unwrap_or_default();
        changes.keys().try_for_each(|key| labels::check_key(key))?;
        if let Some(title) = patch.title {
            labels::check_title(title.as_deref().unwrap_or_default())?;
            changes.insert(labels::TITLE.to_owned(), title);
        }
        let mut merged = self.info.labels.clone();
        let mut set = Labels::new();
        let mut removed = Vec::new();
        for (key, value) in changes {
            merged.remove(&key);
            match value {
                Some(value) => set.extend([(key, value)]),
                None => removed.push(key),
            }
        }
        merged.extend(set.clone());
        labels::check_metadata(&labels::metadata_in(&merged))?;
        self.session.remove_labels(removed).await?;
        Ok(self.session.set_labels(set).await?)
    }

    /// Each step can be repeated, so a repeat finishes what a crash has left.
    pub(crate) async fn archive(&self) -> Result<()> {
        if !self.is_archived() {
            let now = timestamp(SystemTime::now()).to_string();
            self.session
                .set_labels([(labels::IS_ARCHIVED, "true"), (labels::ARCHIVED_AT, &now)])
                .await?;
        }
        self.or_abandon(self.session.close("archived").await).await?;
        self.session.note(notes::ARCHIVED, &Noted::Archived).await?;
        Ok(())
    }

    pub(crate) async fn cancel(&self) -> Result<()> {
        self.or_abandon(self.session.cancel().await).await
    }

    /// A turn that is to end does not wait for an executor that is away.
    async fn or_abandon(&self, ended: bma_executor_sdk::Result<bool>) -> Result<()> {
        match ended {
            Err(error) if error.kind() == ErrorKind::Offline => self.session.abandon().await?,
            ended => ended?,
        };
        Ok(())
    }

    /// Call it after each write. The harness makes a session anew for a write that comes just after its
    /// delete, and opens it again for one just after its close. This undoes either.
    pub(crate) async fn reload(&self) -> Result<Self> {
        let info = self.session.info().await?.filter(|info| group_in(&info.labels).is_some());
        let Some(info) = info else {
            self.session.end_and_delete().await?;
            return Err(no_session());
        };
        let now = Self { session: self.session.clone(), info };
        if now.is_archived() && (now.info.has_open_turn || now.info.queued_messages > 0) {
            now.archive().await?;
        }
        Ok(now)
    }
}
