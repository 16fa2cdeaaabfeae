//! Reading the changes of all sessions, and pruning them.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::Duration;

use bma_executor_rpc::time::{from_micros, micros_now};
use bma_executor_rpc::{Error, ErrorKind, Result, debug_as};
use tokio::sync::watch;

use super::logs::Logs;
use super::storage::Storage;
use crate::ledger::changes::Change;
use crate::tasks::stopped;

const PAGE: usize = 256;

/// The changes of all sessions from a cursor on, as they happen, from
/// [`Harness::feed`](crate::Harness::feed). None is missed, and each session's come in their order.
pub struct Feed {
    logs: Weak<Logs>,
    read_through: u64,
    unread: VecDeque<Change>,
    on_change: watch::Receiver<()>,
    is_caught_up: bool,
}

impl Feed {
    pub(crate) fn new(logs: &Arc<Logs>, after: u64) -> Self {
        Self {
            logs: Arc::downgrade(logs),
            read_through: after,
            unread: VecDeque::new(),
            on_change: logs.storage().on_change(),
            is_caught_up: false,
        }
    }

    /// Waits for the next change. Cancel safe.
    ///
    /// # Errors
    /// As [`Harness::changes`](crate::Harness::changes), and [`ErrorKind::Stopped`] once the harness has
    /// shut down. After [`ErrorKind::Storage`] it can be called again, and goes on where it was.
    pub async fn next(&mut self) -> Result<Change> {
        loop {
            if let Some(change) = self.unread.pop_front() {
                return Ok(change);
            }
            if self.is_caught_up {
                let on_stop = self.logs.upgrade().ok_or_else(stopped)?.tasks().stopped();
                tokio::select! {
                    biased;
                    () = on_stop => return Err(stopped()),
                    _ = self.on_change.changed() => self.is_caught_up = false,
                }
            }
            let logs = self.logs.upgrade().ok_or_else(stopped)?;
            logs.tasks().check_running()?;
            self.on_change.mark_unchanged();
            let page = read(logs.storage(), self.read_through, PAGE).await?;
            self.is_caught_up = page.len() < PAGE;
            self.read_through = page.last().map_or(self.read_through, |last| last.cursor);
            self.unread = page.into();
        }
    }
}

debug_as!(Feed, |it| read_through: it.read_through);

pub(crate) async fn read(storage: &Storage, after: u64, limit: usize) -> Result<Vec<Change>> {
    // With the cursor's own change, so that no answer at all shows a cursor beyond the end.
    let rows = storage.ask(|store| store.read_feed(after, limit + 1)).await?;
    match rows.first() {
        None if after > 0 => return Err(lost("is beyond the end of this store's feed")),
        Some((first, _)) if *first > after.saturating_add(1) => {
            return Err(lost("is older than the changes that are kept"));
        }
        _ => {}
    }
    let later = rows.iter().filter(|(position, _)| *position > after).take(limit);
    later.map(|(position, json)| Change::from_json(*position, json)).collect()
}

fn lost(how: &str) -> Error {
    let remedy = "take a new one from Harness::feed_cursor, then read the sessions' states with \
        Harness::find_sessions, and go on from the new cursor";
    Error::new(ErrorKind::Stale, format!("the cursor {how}: {remedy}"))
}

/// Removes the changes that are older than `retention`, a page at a time.
pub(crate) async fn prune(storage: &Storage, retention: Duration) -> Result<()> {
    let now = from_micros(micros_now());
    let is_old = |(position, json): &&(u64, String)| {
        let age = Change::from_json(*position, json).map(|it| now.duration_since(it.stored_at));
        age.map_or(true, |age| age.is_ok_and(|age| age > retention))
    };
    loop {
        let rows = storage.ask(|store| store.read_feed(0, PAGE)).await?;
        let old = rows.iter().take_while(is_old).count();
        // The last one stays, however old.
        let first_kept = old.min(rows.len().saturating_sub(1));
        let Some((position, _)) = rows.get(first_kept).filter(|_| first_kept > 0) else {
            return Ok(());
        };
        storage.ask(|store| store.prune_feed(*position)).await?;
        if old < PAGE {
            return Ok(());
        }
    }
}
