//! A session's log and its live updates, merged by position.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bma_executor_protocol::types::{AgentEvent, SessionEventDeltaParams, TurnOutcome};
use bma_executor_rpc::debug_as;
use bma_executor_rpc::time::Backoff;
use futures_util::stream::{self, BoxStream, Stream, StreamExt};
use serde::Serialize;
use tokio::sync::broadcast::Receiver;
use tokio::sync::broadcast::error::TryRecvError;
use tokio::time::sleep;

use super::logs::{Logs, OpenLog};
use super::session_log::{Live, Place, end_of};
use crate::ledger::entry::Entry;

const PAGE: usize = 64;

/// What a subscriber gets. As JSON it is the [`Entry`] itself, or `{"type": "delta", "data": {…}}`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Update {
    /// The next entry of the log.
    Stored(Entry),
    /// A preview of a coming event, which then has the whole text. Only subscribers that keep up
    /// get deltas.
    Delta(Arc<SessionEventDeltaParams>),
}

impl Serialize for Update {
    fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        #[serde(tag = "type", rename = "delta")]
        struct Delta<'a> {
            data: &'a SessionEventDeltaParams,
        }
        match self {
            Self::Stored(entry) => entry.serialize(out),
            Self::Delta(data) => Delta { data }.serialize(out),
        }
    }
}

impl Update {
    /// [`Entry::event`], if this is an entry.
    #[must_use]
    pub fn event(&self) -> Option<&AgentEvent> {
        self.entry()?.event()
    }

    /// [`Entry::turn_outcome`], if this is an entry.
    #[must_use]
    pub fn turn_outcome(&self) -> Option<&TurnOutcome> {
        self.entry()?.turn_outcome()
    }

    /// The entry, unless this is a delta.
    #[must_use]
    pub fn entry(&self) -> Option<&Entry> {
        match self {
            Self::Stored(entry) => Some(entry),
            Self::Delta(_) => None,
        }
    }
}

/// The updates of one session, from [`Session::subscribe`](crate::Session::subscribe). It is also
/// a `Stream`. One that falls behind reads the store and holds up nobody; while the store fails,
/// it waits. Dropping it unsubscribes.
#[must_use]
pub struct Subscription(BoxStream<'static, Update>);

impl Subscription {
    /// `kept` is dropped with it.
    pub(crate) fn new(
        logs: &Arc<Logs>,
        session_id: &str,
        from: u64,
        kept: impl Send + 'static,
    ) -> Self {
        let log = logs.open(session_id);
        let reader = Reader {
            logs: logs.clone(),
            live: log.subscribe(),
            log,
            position: from,
            created_at: None,
            held: None,
            backlog: VecDeque::new(),
            store_has_more: true,
        };
        let updates = stream::unfold((reader, kept), async |(mut reader, kept)| {
            let update = reader.next().await?;
            Some((update, (reader, kept)))
        });
        Self(updates.fuse().take_until(logs.tasks().stopped()).boxed())
    }

    /// The next update, or `None` once the session is deleted or the harness has shut down.
    /// Cancel safe.
    pub async fn next(&mut self) -> Option<Update> {
        self.0.next().await
    }
}

impl Stream for Subscription {
    type Item = Update;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Update>> {
        self.0.poll_next_unpin(cx)
    }
}

debug_as!(Subscription);

struct Reader {
    logs: Arc<Logs>,
    log: OpenLog,
    live: Receiver<Live>,
    /// Of the next entry to give.
    position: u64,
    /// [`Place::created_at`] of the session, once the store has had one.
    created_at: Option<Option<u64>>,
    /// A live update whose turn has not come.
    held: Option<(Place, Update)>,
    backlog: VecDeque<Entry>,
    store_has_more: bool,
}

impl Reader {
    async fn next(&mut self) -> Option<Update> {
        let mut failures = 0_u32;
        loop {
            while self.held.is_none() {
                match self.live.try_recv() {
                    Ok(live) => self.hold(live)?,
                    Err(TryRecvError::Lagged(_)) => self.store_has_more = true,
                    Err(_) => break,
                }
            }
            let due = self.held.take_if(|(place, _)| {
                Some(place.created_at) == self.created_at && place.position <= self.position
            });
            let due = due.map(|(place, update)| (place.position, update));
            let due =
                due.or_else(|| self.backlog.pop_front().map(|e| (e.position, Update::Stored(e))));
            match due {
                Some((position, _)) if position < self.position => {}
                Some((_, update)) => {
                    self.position += u64::from(matches!(update, Update::Stored(_)));
                    return Some(update);
                }
                None if self.held.is_some() || self.store_has_more => {
                    if !Box::pin(self.catch_up()).await? {
                        // The first time, a commit may only have come between its two reads.
                        if let Some(earlier) = failures.checked_sub(1) {
                            sleep(Backoff::RETRY.delay(earlier)).await;
                        }
                        failures = failures.saturating_add(1);
                    }
                }
                None => match self.live.recv().await {
                    Ok(live) => self.hold(live)?,
                    Err(_) => self.store_has_more = true,
                },
            }
        }
    }

    /// Gives `None` if the session is deleted.
    fn hold(&mut self, live: Live) -> Option<()> {
        match live {
            Live::Stored(place, entry) => self.held = Some((place, Update::Stored(entry))),
            Live::Delta(place, delta) => self.held = Some((place, Update::Delta(delta))),
            Live::Reached(length) => self.store_has_more |= length > self.position,
            Live::Deleted => return None,
            Live::Padding => {}
        }
        Some(())
    }

    /// Reads a page, and says whether the store had what it should. Gives `None` if the session is
    /// deleted. The ledger comes after the page, and so vouches that it is this session's.
    async fn catch_up(&mut self) -> Option<bool> {
        self.logs.tasks().start_waiting();
        let is_known = self.created_at.is_some();
        let page = if is_known { self.log.read(self.position, PAGE).await } else { Ok(Vec::new()) };
        let Ok(page) = page else { return Some(false) };
        let Ok(loaded) = self.log.stored().await else { return Some(false) };
        let end = loaded.map(|(_, ledger)| end_of(&ledger));
        let created_at = end.map(|end| end.created_at);
        if is_known && self.created_at != created_at {
            return None;
        }
        self.created_at = created_at;
        self.held.take_if(|(place, _)| Some(place.created_at) != created_at);
        let read_to = self.position.saturating_add(page.len() as u64);
        self.store_has_more = end.is_some_and(|end| end.position > read_to);
        self.backlog = page.into();
        Some(!is_known || !self.backlog.is_empty() || !(self.store_has_more || self.held.is_some()))
    }
}
