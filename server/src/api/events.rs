//! The routes that send and list a session's events.

use axum::Json;
use axum::extract::State;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::app::App;
use super::request::{Nothing, Posted, Query, limit_within, period};
use crate::error::{ApiError, Result};
use crate::hosted::Hosted;
use crate::posting;
use crate::story::{Place, Reader};
use crate::wire::events::Event;
use crate::wire::user_events::UserEvent;
use crate::wire::{Order, Page, system_time};

/// A page ends with the event that takes it past this size.
const PAGE_BYTES: usize = 4 << 20;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct ToSend {
    events: Vec<UserEvent>,
}

#[derive(Serialize)]
pub(crate) struct Taken {
    data: Vec<Event>,
}

pub(crate) async fn send(
    State(app): State<App>,
    _: Query<Nothing>,
    hosted: Hosted,
    Posted(body, attempt): Posted<ToSend>,
) -> Result<Json<Taken>> {
    Ok(Json(Taken { data: posting::post(app.harness(), &hosted, body.events, &attempt).await? }))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Wanted {
    #[serde(rename = "created_at[gt]")]
    gt: Option<Timestamp>,
    #[serde(rename = "created_at[gte]")]
    gte: Option<Timestamp>,
    #[serde(rename = "created_at[lt]")]
    lt: Option<Timestamp>,
    #[serde(rename = "created_at[lte]")]
    lte: Option<Timestamp>,
    #[serde(default, alias = "types[]")]
    types: Vec<String>,
    order: Option<Order>,
    limit: Option<usize>,
    /// The place of its first event.
    page: Option<String>,
}

impl Wanted {
    fn admits(&self, event: &Event) -> bool {
        let period = period([self.gt, self.gte, self.lt, self.lte]);
        let has_type =
            self.types.is_empty() || self.types.iter().any(|name| name == event.body.type_name());
        has_type && event.processed_at.is_some_and(|time| period.contains(&system_time(time)))
    }
}

pub(crate) async fn list(
    Query(wanted): Query<Wanted>,
    hosted: Hosted,
) -> Result<Json<Page<Event>>> {
    let limit = limit_within(wanted.limit, 100, 1..=1000)?;
    let first = wanted.page.as_deref().map(str::parse::<Place>).transpose();
    let first = first.map_err(|_| ApiError::invalid("`page` is no `next_page` of this list"))?;
    let order = wanted.order.unwrap_or(Order::Asc);
    let end = hosted.info().next_position;
    let places = match order {
        Order::Asc => first.unwrap_or(Place::new(0, 0))..=Place::new(end, 0),
        Order::Desc => Place::new(0, 0)..=first.unwrap_or(Place::new(end, 0)),
    };
    let positions = places.start().position..end.min(places.end().position.saturating_add(1));

    let mut reader = Reader::new(hosted.session(), positions, order);
    let mut data = Vec::new();
    let mut bytes = 0;
    while let Some((place, event)) = reader.next().await? {
        if !places.contains(&place) || !wanted.admits(&event) {
            continue;
        }
        if data.len() == limit || bytes > PAGE_BYTES {
            return Ok(Json(Page { data, next_page: Some(place.to_string()) }));
        }
        bytes += serde_json::to_vec(&event).map_or(0, |json| json.len());
        data.push(event);
    }
    Ok(Json(Page { data, next_page: None }))
}
