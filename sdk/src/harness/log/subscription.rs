//! A session's log and its live updates, merged by position.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::stream::{self, BoxStream, Stream, StreamExt};
use tokio::sync::broadcast::Receiver;
use tokio::sync::broadcast::error::TryRecvError;
use tokio::time::sleep;

use super::logs::{Logs, OpenLog};
use super::session_log::Live;
use crate::harness::ledger::entry::Entry;
use crate::protocol::types::{AgentEvent, SessionEventDeltaParams, TurnOutcome};
use crate::support::{Backoff, debug_as};

const PAGE: usize = 64;

/// What a subscriber gets.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Update {
    /// The next entry of the log.
    Stored(Entry),
    /// A preview of a coming event, which then has the whole text. Only subscribers that keep up,
    /// in the process that holds the executor's socket, get deltas.
    Delta(Arc<SessionEventDeltaParams>),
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

/// The updates of one session, from [`Session::subscribe`](crate::harness::Session::subscribe). It is also
/// a `Stream`. One that falls behind reads the store and holds up nobody; while the store fails,
/// it waits. Dropping it unsubscribes.
#[must_use]
pub struct Subscription(BoxStream<'static, Update>);

impl Subscription {
    pub(crate) fn new(logs: &Arc<Logs>, session_id: &str, from: u64) -> Self {
        let log = logs.open(session_id);
        let reader = Reader {
            logs: logs.clone(),
            live: log.subscribe(),
            log,
            position: from,
            held: None,
            backlog: VecDeque::new(),
            store_has_more: true,
        };
        let updates =
            stream::unfold(reader, async |mut reader| Some((reader.next().await, reader)));
        Self(updates.take_until(logs.tasks().stopped()).boxed())
    }

    /// The next update, or `None` once the harness has shut down. Cancel safe.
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
    /// A live update that is ahead of `position`, with its own.
    held: Option<(u64, Update)>,
    backlog: VecDeque<Entry>,
    store_has_more: bool,
}

impl Reader {
    async fn next(&mut self) -> Update {
        let mut failures = 0_u32;
        loop {
            while self.held.is_none() {
                match self.live.try_recv() {
                    Ok(live) => self.hold(live),
                    Err(TryRecvError::Lagged(_)) => self.store_has_more = true,
                    Err(_) => break,
                }
            }
            let due = self.held.take_if(|(position, _)| *position <= self.position);
            let due =
                due.or_else(|| self.backlog.pop_front().map(|e| (e.position, Update::Stored(e))));
            match due {
                Some((position, _)) if position < self.position => {}
                Some((_, update)) => {
                    self.position += u64::from(matches!(update, Update::Stored(_)));
                    return update;
                }
                None if self.held.is_some() || self.store_has_more => {
                    if !Box::pin(self.catch_up()).await {
                        sleep(Backoff::RETRY.delay(failures)).await;
                        failures = failures.saturating_add(1);
                    }
                }
                None => match self.live.recv().await {
                    Ok(live) => self.hold(live),
                    Err(_) => self.store_has_more = true,
                },
            }
        }
    }

    fn hold(&mut self, live: Live) {
        match live {
            Live::Stored(entry) => self.held = Some((entry.position, Update::Stored(entry))),
            Live::Delta(position, delta) => self.held = Some((position, Update::Delta(delta))),
            Live::Reached(length) => self.store_has_more |= length > self.position,
        }
    }

    /// Reads a page, and says whether the store had what it should.
    async fn catch_up(&mut self) -> bool {
        self.logs.tasks().start_waiting();
        let Ok(page) = self.log.read(self.position, PAGE).await else { return false };
        self.store_has_more = !page.is_empty();
        self.backlog = page.into();
        self.store_has_more || self.held.is_none()
    }
}
