//! Fills a page of a session's history from its log.

use std::ops::Range;
use std::time::Duration;

use super::session_log::SessionLog;
use crate::error::{Error, ErrorKind, Result};
use crate::harness::ledger::entry::Entry;
use crate::harness::ledger::history::{Page, is_an_asked_close};
use crate::harness::ledger::state::Caller;
use crate::protocol::types::SessionHistoryParams;

/// Entries read at a time. A store bounds a read by their number alone, and one can have 16 MiB.
const BATCH: u64 = 128;

pub(crate) async fn page<'a>(
    log: &SessionLog,
    caller: Caller<'_>,
    params: &'a SessionHistoryParams,
) -> Result<Page<'a>> {
    let opened = log.transact(Duration::ZERO, |ledger, draft| {
        Ok((Page::open(params, caller, ledger, draft)?, ledger.history_start()))
    });
    let (mut page, start) = opened.await?;
    let start = match start {
        Some(start) => start,
        None => find_start(log, page.positions(0).end).await?,
    };
    let mut unread = page.positions(start);
    while !unread.is_empty() {
        let entries = read_some(log, &mut unread).await?;
        if entries.iter().try_for_each(|entry| page.take(entry)).is_break() {
            break;
        }
    }
    Ok(page)
}

async fn read_some(log: &SessionLog, unread: &mut Range<u64>) -> Result<Vec<Entry>> {
    let entries = log.read(unread.start, BATCH.min(unread.end - unread.start) as usize).await?;
    unread.start += entries.len() as u64;
    let short = || Error::new(ErrorKind::Storage, "the store lacks a part of the log");
    (!entries.is_empty()).then_some(entries).ok_or_else(short)
}

/// Searches a log that release 0.1 has closed before, once.
async fn find_start(log: &SessionLog, end: u64) -> Result<u64> {
    let (mut start, mut unread) = (0, 0..end);
    while !unread.is_empty() {
        let last_close = read_some(log, &mut unread).await?.into_iter().rfind(is_an_asked_close);
        start = last_close.map_or(start, |close| close.position + 1);
    }
    let noted = log.transact(Duration::ZERO, |ledger, _| {
        ledger.note_history_start(start);
        Ok(start)
    });
    noted.await
}
