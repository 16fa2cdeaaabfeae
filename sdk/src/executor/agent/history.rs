//! Reads the conversation before a turn from the harness.

use std::sync::Arc;

use bma_executor_rpc::time::Backoff;
use bma_executor_rpc::{Error, ErrorKind, Result, debug_as};
use serde::Deserialize;
use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::link::TurnLink;
use crate::executor::core::history::{HistoryItem, MAX_HISTORY_BYTES, Mender, Payload};
use crate::executor::runtime::emitting::flush_earlier_turns;
use crate::executor::runtime::live_turn::turn_over;
use crate::executor::runtime::recording::Recording;
use crate::protocol::methods::SessionHistory;
use crate::protocol::types::{
    JsonRpcErrorCode as Code, SessionHistoryEventType as Kind, SessionHistoryParams,
    SessionHistoryResult,
};

type Event = (String, Kind, Payload);

/// The conversation before a turn, a page at a time, from
/// [`Turn::history_pages`](crate::executor::Turn::history_pages). Dropping it does nothing.
#[must_use]
pub struct HistoryPages {
    link: TurnLink,
    /// The last `bma_sequence` that was read, or `None` after the last page.
    after: Option<i64>,
    /// How many events of the turn's own recording follow.
    recorded: Option<usize>,
    mender: Mender,
}

fn recorded_events(
    recorded: impl IntoIterator<Item = (String, String)>,
) -> impl Iterator<Item = Event> {
    recorded.into_iter().filter_map(|(id, json)| {
        let event: Value = serde_json::from_str(&json).ok()?;
        Some((id, event["type"].as_str()?.into(), Payload::deserialize(event).ok()?))
    })
}

/// What a turn's recording has after the item at `run_start`, mended as a history is.
pub(super) fn after_run_start(recording: &Recording, run_start: usize) -> Result<Vec<HistoryItem>> {
    let mut mender = Mender::default();
    let recorded = recording.first(recording.count())?.into_iter().skip(run_start + 1);
    for (id, kind, payload) in recorded_events(recorded) {
        mender.add(id, kind, payload);
    }
    mender.finish();
    Ok(mender.take_items())
}

fn malformed(what: &str) -> Error {
    Error::new(ErrorKind::Protocol, format!("the history is malformed: {what}"))
}

impl HistoryPages {
    pub(super) fn new(link: &TurnLink, recorded: Option<usize>) -> Self {
        Self { link: link.clone(), after: Some(0), recorded, mender: Mender::default() }
    }

    /// The next items, oldest first, or `None` after the last. A call and its result can be on
    /// different pages. It waits through reconnects, and repeats a request that may yet work for
    /// one request timeout.
    ///
    /// # Errors
    /// [`ErrorKind::Refused`] with the harness's error, [`ErrorKind::TurnOver`],
    /// [`ErrorKind::Stopped`], [`ErrorKind::OutcomeUnknown`] if the harness does not answer,
    /// [`ErrorKind::Protocol`] for a malformed page, and those of
    /// [`Turn::file`](crate::executor::Turn::file) for a message that must be fetched.
    ///
    /// # Cancel safety
    /// After a dropped or failed call, the next gives the same items.
    pub async fn next(&mut self) -> Result<Option<Vec<HistoryItem>>> {
        while let Some(after) = self.after {
            let read = self.link.turn().on_finish().run_until_cancelled(Box::pin(self.read(after)));
            let (events, next) = read.await.unwrap_or_else(|| Err(turn_over()))?;
            self.after = next;
            for (id, kind, payload) in events {
                self.mender.add(id, kind, payload);
            }
            if next.is_none() {
                self.mender.finish();
            }
            let items = self.mender.take_items();
            if !items.is_empty() {
                return Ok(Some(items));
            }
        }
        Ok(None)
    }

    /// All that is left, or `None` if that is too much to hold.
    pub(super) async fn collect(mut self) -> Result<Option<Vec<HistoryItem>>> {
        let mut all = Vec::new();
        let mut bytes = 0;
        while let Some(items) = self.next().await? {
            bytes += items.iter().map(HistoryItem::weight).sum::<usize>();
            if bytes > MAX_HISTORY_BYTES {
                return Ok(None);
            }
            all.extend(items);
        }
        Ok(Some(all))
    }

    /// One page, and where the next begins.
    async fn read(&self, after: i64) -> Result<(Vec<Event>, Option<i64>)> {
        let turn = self.link.turn();
        let client = self.link.client();
        turn.check_live()?;
        flush_earlier_turns(client.table(), turn).await?;
        let page = self.ask(after).await?;
        let downloads = client.uplink().downloads()?;
        let next = page.events.last().map(|last| last.bma_sequence).filter(|_| page.has_more);
        if next.is_some_and(|next| next <= after) {
            return Err(malformed("its pages do not advance"));
        }
        let mut events = Vec::with_capacity(page.events.len());
        for event in page.events.into_iter().filter(|event| Kind::known().contains(&event.type_)) {
            let mut payload = Payload::deserialize(Value::Object(event.payload))
                .map_err(|_| malformed("a payload does not fit its type"))?;
            downloads.resolve(payload.blocks()).await?;
            events.push((event.id, event.type_, payload));
        }
        if let Some(count) = self.recorded.filter(|_| next.is_none()) {
            events.extend(recorded_events(turn.recording().first(count)?));
        }
        Ok((events, next))
    }

    async fn ask(&self, after: i64) -> Result<SessionHistoryResult> {
        let turn = self.link.turn();
        let uplink = self.link.client().uplink();
        let mut params = SessionHistoryParams::new(&**turn.session_id(), &**turn.turn_id());
        params.after = Some(after).filter(|after| *after > 0);
        let mut failing_since = None::<(Instant, _)>;
        let mut failures = 0;
        loop {
            let peer = uplink.next_peer().await?;
            let error = match peer.call::<SessionHistory>(&params).await {
                // A harness that keeps no history.
                Err(error) if error.code() == Some(Code::METHOD_NOT_FOUND) && after == 0 => {
                    return Ok(SessionHistoryResult::new(Vec::new(), false));
                }
                Err(error) if error.is_retryable() => error,
                answer => return answer,
            };
            // Each connection gets the whole time.
            failing_since.take_if(|(_, on)| !Arc::ptr_eq(on, &peer));
            let (since, _) = failing_since.get_or_insert((Instant::now(), peer));
            if since.elapsed() >= uplink.request_timeout() {
                return Err(error);
            }
            sleep(Backoff::RETRY.delay(failures)).await;
            failures += 1;
        }
    }
}

debug_as!(HistoryPages, |it| after: it.after);
