//! The list of sessions.

use axum::Json;
use axum::extract::State;
use bma_executor_sdk::harness::{SessionFilter, SessionOrder};
use jiff::Timestamp;
use serde::Deserialize;

use super::app::App;
use super::request::{Query, limit_within, period};
use crate::error::{ApiError, Result};
use crate::hosted::{Hosted, labels, status_of};
use crate::wire::sessions::{AGENT_VERSION, SessionObject, Status};
use crate::wire::{Order, Page};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Wanted {
    agent_id: Option<String>,
    agent_version: Option<u32>,
    #[serde(rename = "created_at[gt]")]
    gt: Option<Timestamp>,
    #[serde(rename = "created_at[gte]")]
    gte: Option<Timestamp>,
    #[serde(rename = "created_at[lt]")]
    lt: Option<Timestamp>,
    #[serde(rename = "created_at[lte]")]
    lte: Option<Timestamp>,
    #[serde(default)]
    include_archived: bool,
    #[serde(default, alias = "statuses[]")]
    statuses: Vec<Status>,
    order: Option<Order>,
    limit: Option<usize>,
    page: Option<String>,
}

impl Wanted {
    fn filter(&self) -> Result<SessionFilter> {
        if self.agent_version.is_some_and(|version| version != AGENT_VERSION) {
            return Err(ApiError::invalid(format!("`agent_version` can only be {AGENT_VERSION}")));
        }
        let order = if self.order == Some(Order::Asc) {
            SessionOrder::Oldest
        } else {
            SessionOrder::Newest
        };
        let mut filter = SessionFilter::new()
            .order(order)
            .created(period([self.gt, self.gte, self.lt, self.lte]));
        if let Some(agent) = &self.agent_id {
            filter = filter.label(labels::AGENT, agent);
        }
        if !self.include_archived && !self.statuses.contains(&Status::Terminated) {
            filter = filter.label(labels::IS_ARCHIVED, "false");
        }
        let statuses = self.statuses.clone();
        Ok(filter.such_that(move |info| {
            labels::group_in(&info.labels).is_some()
                && (statuses.is_empty() || statuses.contains(&status_of(info)))
        }))
    }
}

pub(crate) async fn list(
    State(app): State<App>,
    Query(wanted): Query<Wanted>,
) -> Result<Json<Page<SessionObject>>> {
    let harness = app.harness();
    let filter = wanted.filter()?;
    let limit = limit_within(wanted.limit, 20, 1..=100)?;
    let page = harness.find_sessions(&filter, wanted.page.as_deref(), limit).await?;
    // A client takes a cursor to mean that there is more.
    let has_more = page.next.is_some()
        && !harness.find_sessions(&filter, page.next.as_deref(), 1).await?.sessions.is_empty();
    let mut data = Vec::new();
    for hosted in page.sessions.into_iter().filter_map(|info| Hosted::of(harness, info)) {
        match hosted.describe().await {
            Ok(session) => data.push(session),
            Err(error) if error.is_retryable() => return Err(error),
            Err(_deleted_meanwhile) => {}
        }
    }
    Ok(Json(Page { data, next_page: page.next.filter(|_| has_more) }))
}
