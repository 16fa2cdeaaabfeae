//! A session's events as they happen. Nothing is read for a client until it has taken what it got.

use std::time::{Duration, SystemTime};

use axum::extract::State;
use axum::http::{HeaderMap, HeaderValue};
use axum::response::IntoResponse;
use axum::response::sse::{self, KeepAlive, Sse};
use bma_executor_sdk::harness::{Entry, Session, Subscription, Update};
use futures_util::{StreamExt, stream};
use serde::Deserialize;
use tokio::sync::OwnedSemaphorePermit;

use super::app::App;
use super::request::Query;
use crate::error::{ApiError, Result};
use crate::hosted::Hosted;
use crate::story::{Place, Reader, Retelling};
use crate::wire::events::{Body, Event};
use crate::wire::ids::derived_id;
use crate::wire::previews::{Preview, PreviewedType, Previewer};
use crate::wire::{Order, timestamp};

const PING_INTERVAL: Duration = Duration::from_secs(15);
const STORE_RETRY_PAUSE: Duration = Duration::from_millis(500);

type Frame = std::result::Result<sse::Event, axum::Error>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Wanted {
    #[serde(default, alias = "event_deltas[]")]
    event_deltas: Vec<PreviewedType>,
}

pub(crate) async fn open(
    State(app): State<App>,
    Query(wanted): Query<Wanted>,
    headers: HeaderMap,
    hosted: Hosted,
) -> Result<impl IntoResponse> {
    let admission = app.admit_stream()?;
    let last_seen = match headers.get("last-event-id").filter(|id| !id.is_empty()) {
        Some(id) => Some(place_of(&hosted, id).await?),
        None => None,
    };
    let session = hosted.session();
    let follower = Follower {
        updates: session
            .subscribe(last_seen.map_or(hosted.info().next_position, |place| place.position)),
        retelling: Retelling::new(session),
        previewer: Previewer::new(wanted.event_deltas),
        last_seen,
        _admission: admission,
    };
    let frames = stream::unfold(follower, Follower::advance).flat_map(stream::iter);
    let farewell = stream::once(farewell(session.clone())).flat_map(stream::iter);
    let frames = frames.chain(farewell).take_until(app.stopping().clone().cancelled_owned());
    let ping = sse::Event::default().event("ping").data(r#"{"type":"ping"}"#);
    Ok(Sse::new(frames).keep_alive(KeepAlive::new().interval(PING_INTERVAL).event(ping)))
}

async fn place_of(hosted: &Hosted, event_id: &HeaderValue) -> Result<Place> {
    let mut reader = Reader::new(hosted.session(), 0..hosted.info().next_position, Order::Desc);
    while let Some((place, event)) = reader.next().await? {
        if event.id == *event_id {
            return Ok(place);
        }
    }
    Err(ApiError::invalid("`Last-Event-ID` is no event of this session"))
}

struct Follower {
    updates: Subscription,
    retelling: Retelling,
    previewer: Previewer,
    last_seen: Option<Place>,
    _admission: OwnedSemaphorePermit,
}

impl Follower {
    async fn advance(mut self) -> Option<(Vec<Frame>, Self)> {
        let frames = match self.updates.next().await? {
            Update::Stored(entry) => self.frames_of(&entry).await,
            Update::Delta(delta) => {
                self.previewer.previews_of(&delta).iter().map(preview_frame).collect()
            }
            _ => vec![],
        };
        Some((frames, self))
    }

    async fn frames_of(&mut self, entry: &Entry) -> Vec<Frame> {
        if entry.turn_outcome().is_some() {
            self.previewer.end_turn();
        }
        let events = loop {
            match self.retelling.tell(entry).await {
                Ok(events) => break events,
                Err(_store_is_out) => tokio::time::sleep(STORE_RETRY_PAUSE).await,
            }
        };
        let unseen = events.iter().filter(|(place, _)| Some(*place) > self.last_seen);
        unseen.map(|(_, event)| event_frame(event)).collect()
    }
}

/// A subscription ends with its session, or with the harness.
async fn farewell(session: Session) -> Option<Frame> {
    let is_deleted = session.info().await.ok()?.is_none();
    let id = derived_id("sevt", &[session.id().as_bytes(), b"deleted"]);
    is_deleted.then(|| {
        event_frame(&Event {
            id,
            processed_at: Some(timestamp(SystemTime::now())),
            body: Body::Deleted,
        })
    })
}

fn event_frame(event: &Event) -> Frame {
    let frame = sse::Event::default().event(event.body.type_name());
    // An agent chooses its ids, and a frame has no way to escape these characters.
    let frame = if event.id.contains(['\n', '\r', '\0']) { frame } else { frame.id(&event.id) };
    frame.json_data(event)
}

fn preview_frame(preview: &Preview) -> Frame {
    sse::Event::default().event(preview.type_name()).json_data(preview)
}
