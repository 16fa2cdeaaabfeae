//! Reads the conversation before a turn from the harness.

use std::sync::Arc;

use bma_executor_rpc::time::Backoff;
use bma_executor_rpc::{Error, ErrorKind, Result, debug_as};
use serde::Deserialize;
use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::link::TurnLink;
use crate::executor::core::history::{HistoryItem, MAX_HISTORY_BYTES, Mender, Payload};
use crate::executor::core::summary::{Covered, Summary};
use crate::executor::runtime::context_log;
use crate::executor::runtime::emitting::flush_earlier_turns;
use crate::executor::runtime::live_turn::turn_over;
use crate::executor::runtime::recording::Recording;
use crate::protocol::methods::SessionHistory;
use crate::protocol::types::{
    JsonRpcErrorCode as Code, SessionHistoryEventType as Kind, SessionHistoryParams,
    SessionHistoryResult,
};

type Event = (String, Kind, Payload);

/// Where a history begins.
pub(super) enum Start {
    /// With the latest summary, which is yet to be looked up.
    LatestSummary,
    /// With this one, or else with the conversation.
    After(Option<Box<Summary>>),
}

struct Page {
    events: Vec<Event>,
    last_sequence: i64,
    has_more: bool,
}

/// The conversation before a turn, a page at a time, from
/// [`Turn::history_pages`](crate::executor::Turn::history_pages). Dropping it does nothing.
#[must_use]
pub struct HistoryPages {
    link: TurnLink,
    must_find_summary: bool,
    /// The last `bma_sequence` that was read, or that the summary stands for.
    read_through: i64,
    has_more: bool,
    /// What the summary stands for beyond that.
    covered: Covered,
    last_input_id: String,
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
    let mut covered = recording.covered();
    for (index, recorded) in recording.first(recording.count())?.into_iter().enumerate() {
        for (id, kind, payload) in recorded_events([recorded]) {
            if !covered.passes_over(&id, &kind) && index > run_start {
                mender.add(id, kind, payload);
            }
        }
    }
    mender.finish();
    Ok(mender.take_items())
}

/// The first `count` events of a turn's recording, unless a call among them has no result.
pub(super) fn finished_steps(recording: &Recording, count: usize) -> Result<Covered> {
    let mut covered = Covered::default();
    let mut mender = Mender::default();
    for (id, kind, payload) in recorded_events(recording.first(count)?) {
        covered.add(&id, &kind);
        mender.add(id, kind, payload);
    }
    if mender.has_open_calls() {
        return Err(Error::new(ErrorKind::Invalid, "a tool call of the turn has no result yet"));
    }
    Ok(covered)
}

fn malformed(what: &str) -> Error {
    Error::new(ErrorKind::Protocol, format!("the history is malformed: {what}"))
}

impl HistoryPages {
    pub(super) fn new(link: &TurnLink, start: Start, recorded: Option<usize>) -> Self {
        let mut pages = Self {
            link: link.clone(),
            must_find_summary: matches!(start, Start::LatestSummary),
            read_through: 0,
            has_more: true,
            covered: Covered::default(),
            last_input_id: String::new(),
            recorded,
            mender: Mender::default(),
        };
        if let Start::After(summary) = start {
            pages.begin_with(summary.map(|summary| *summary));
        }
        pages
    }

    fn begin_with(&mut self, summary: Option<Summary>) {
        self.must_find_summary = false;
        if let Some(summary) = summary {
            self.covered = summary.covered();
            self.read_through = summary.after;
            self.last_input_id = summary.last_input_id;
            self.mender.add_summary(summary.text);
        }
    }

    pub(super) fn read_through(&self) -> i64 {
        self.read_through
    }

    /// Of the latest message of the user's so far.
    pub(super) fn last_input_id(&self) -> &str {
        &self.last_input_id
    }

    async fn while_turn_lasts<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let work = self.link.turn().on_finish().run_until_cancelled(Box::pin(work));
        work.await.unwrap_or_else(|| Err(turn_over()))
    }

    /// The next items, oldest first, or `None` after the last. A call and its result can be on
    /// different pages. It waits through reconnects, and repeats a request that may yet work for
    /// one request timeout.
    ///
    /// # Errors
    /// [`ErrorKind::Refused`] with the harness's error, [`ErrorKind::TurnOver`],
    /// [`ErrorKind::Stopped`], [`ErrorKind::OutcomeUnknown`] if the harness does not answer,
    /// [`ErrorKind::Protocol`] for a malformed page or working log, and those of
    /// [`Turn::file`](crate::executor::Turn::file) for a message that must be fetched.
    ///
    /// # Cancel safety
    /// After a dropped or failed call, the next gives the same items.
    pub async fn next(&mut self) -> Result<Option<Vec<HistoryItem>>> {
        if self.must_find_summary {
            let summary =
                self.while_turn_lasts(context_log::latest_summary(self.link.turn())).await?;
            self.begin_with(summary);
        }
        while self.has_more {
            let page = self.while_turn_lasts(self.read(self.read_through)).await?;
            self.read_through = page.last_sequence;
            self.has_more = page.has_more;
            for (id, kind, payload) in page.events {
                if kind == Kind::UserMessage {
                    self.last_input_id.clone_from(&id);
                }
                if !self.covered.passes_over(&id, &kind) {
                    self.mender.add(id, kind, payload);
                }
            }
            if !self.has_more {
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

    async fn read(&self, after: i64) -> Result<Page> {
        let turn = self.link.turn();
        let client = self.link.client();
        turn.check_live()?;
        flush_earlier_turns(client.table(), turn).await?;
        let page = self.ask(after).await?;
        let downloads = client.uplink().downloads()?;
        let last_sequence = page.events.last().map_or(after, |last| last.bma_sequence);
        let has_more = page.has_more && !page.events.is_empty();
        if has_more && last_sequence <= after {
            return Err(malformed("its pages do not advance"));
        }
        let mut events = Vec::with_capacity(page.events.len());
        for event in page.events.into_iter().filter(|event| Kind::known().contains(&event.type_)) {
            let mut payload = Payload::deserialize(Value::Object(event.payload))
                .map_err(|_| malformed("a payload does not fit its type"))?;
            downloads.resolve(payload.blocks()).await?;
            events.push((event.id, event.type_, payload));
        }
        if let Some(count) = self.recorded.filter(|_| !has_more) {
            events.extend(recorded_events(turn.recording().first(count)?));
        }
        Ok(Page { events, last_sequence, has_more })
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

debug_as!(HistoryPages, |it| read_through: it.read_through);
