//! Fills a page of a session's history from its log.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bma_executor_protocol::types::SessionHistoryParams;
use bma_executor_rpc::{Error, ErrorKind, Result};

use super::session_log::SessionLog;
use crate::ledger::entry::Record;
use crate::ledger::history::{Page, PageBuilder, is_an_asked_close};
use crate::ledger::owner::Caller;
use crate::ledger::state::Ledger;

/// Someone else's store may bound a read by the number of entries alone, and one can have 16 MiB. So
/// a read takes many only after one whose entries were small.
const FEW: u64 = 16;
const MANY: u64 = 496;
const SMALL_BYTES: usize = 4 << 10;

/// Reads a stretch of a log, as the store has it.
pub(crate) struct Reader<'a> {
    log: &'a SessionLog,
    unread: Range<u64>,
    batch: u64,
}

impl<'a> Reader<'a> {
    pub(crate) fn new(log: &'a SessionLog, unread: Range<u64>) -> Self {
        Self { log, unread, batch: FEW }
    }

    /// Some entries, each with its position.
    pub(crate) async fn next(
        &mut self,
    ) -> Result<Option<impl Iterator<Item = (u64, Arc<str>)> + use<>>> {
        let Range { start, end } = self.unread;
        if start >= end {
            return Ok(None);
        }
        let entries = self.log.records().read(start, self.batch.min(end - start) as usize).await?;
        if entries.is_empty() {
            return Err(Error::new(ErrorKind::Storage, "the store lacks a part of the log"));
        }
        let bytes: usize = entries.iter().map(|json| json.len()).sum();
        self.batch = if bytes <= entries.len() * SMALL_BYTES { MANY } else { FEW };
        self.unread.start += entries.len() as u64;
        Ok(Some((start..).zip(entries)))
    }
}

pub(crate) async fn page(
    log: &SessionLog,
    caller: Caller<'_>,
    params: &SessionHistoryParams,
) -> Result<Page> {
    let opened = log.transact(Duration::ZERO, |ledger, draft| {
        Ok((
            PageBuilder::open(params, caller, ledger, draft)?,
            ledger.conversation().history_start(),
        ))
    });
    let (mut page, start) = opened.await?;
    let start = match start {
        Some(start) => start,
        None => find_start(log, page.positions(0).end).await?,
    };
    let mut reader = Reader::new(log, page.positions(start));
    while let Some(mut entries) = reader.next().await? {
        if entries.try_for_each(|(position, json)| page.take(position, &json)).is_break() {
            break;
        }
    }
    Ok(page.finish())
}

/// Searches the log, once, for a session that was closed in a store of format 1.
async fn find_start(log: &SessionLog, end: u64) -> Result<u64> {
    let mut start = 0;
    let mut reader = Reader::new(log, 0..end);
    while let Some(entries) = reader.next().await? {
        let closes = entries.filter(|(_, json)| is_an_asked_close(&Record::from_json(json)));
        start = closes.last().map_or(start, |(position, _)| position + 1);
    }
    let noted = log.transact(Duration::ZERO, |ledger, _| {
        ledger.conversation_mut().note_history_start(start);
        Ok(start)
    });
    noted.await
}

/// The id of the present conversation's latest message, if it has one.
pub(crate) async fn last_input_id(log: &SessionLog, ledger: &Ledger) -> Result<Option<String>> {
    let first = ledger.conversation().history_start().unwrap_or(0);
    let mut end = ledger.next_position();
    while end > first {
        let start = end.saturating_sub(FEW).max(first);
        let mut found = None;
        let mut reader = Reader::new(log, start..end);
        while let Some(entries) = reader.next().await? {
            for (_, json) in entries {
                if let Record::Input(input) = Record::from_json(&json) {
                    found = Some(input.input_id.clone());
                }
            }
        }
        if found.is_some() {
            return Ok(found);
        }
        end = start;
    }
    Ok(None)
}

/// The executors other than its owner that have had the present conversation. The ledger names the
/// latest few, and the log all.
pub(crate) async fn earlier_owners(
    log: &SessionLog,
    ledger: &Ledger,
) -> Result<BTreeSet<Arc<str>>> {
    let mut owners: BTreeSet<_> = ledger.former_owners().ids().iter().cloned().collect();
    if ledger.former_owners().may_have_forgotten_some() {
        let mut reader = Reader::new(
            log,
            ledger.conversation().history_start().unwrap_or(0)..ledger.next_position(),
        );
        while let Some(entries) = reader.next().await? {
            for (_, json) in entries {
                if let Record::TurnStarted(turn) | Record::TurnResumed(turn) =
                    Record::from_json(&json)
                {
                    owners.insert(turn.executor_id.as_str().into());
                }
            }
        }
    }
    owners.retain(|owner| Some(owner) != ledger.owner());
    Ok(owners)
}
