//! Appends to a session's working log, and reads pages of it.

use std::collections::BTreeSet;
use std::time::Duration;

use bma_executor_protocol::types::{
    JsonRpcErrorCode as Code, WorkingLogAppendParams, WorkingLogAppendResult, WorkingLogEntry,
    WorkingLogReadParams,
};
use bma_executor_rpc::json::{require, to_json};
use bma_executor_rpc::resume::APPENDING_TURN;
use bma_executor_rpc::time::micros_now;
use bma_executor_rpc::{Error, ErrorExt, ErrorKind, Result};
use serde::Serialize;
use serde_json::value::RawValue;

use super::session_log::SessionLog;
use super::storage::Storage;
use crate::ledger::owner::Caller;
use crate::ledger::working_log::{self, Access, Head, MAX_BATCH, Use};
use crate::store::{Commit, Committed};

const MAX_CONFLICTS: usize = 32;
const MAX_PAGE_BYTES: usize = 512 << 10;
/// Someone else's store may bound a read by the number of entries alone, and one can have 16 MiB.
const READ_AT_A_TIME: usize = 16;

/// A `WorkingLogReadResult` whose entries pass through unread.
#[derive(Serialize)]
pub(crate) struct Page {
    entries: Vec<Box<RawValue>>,
    has_more: bool,
    acked_sequence: u64,
}

fn damaged(_: serde_json::Error) -> Error {
    Error::refused(Code::RESOURCE_UNAVAILABLE, "the session's working log is damaged")
}

async fn access(log: &SessionLog, caller: Caller<'_>, wanted: Use<'_>) -> Result<Access> {
    log.transact(Duration::ZERO, |ledger, draft| working_log::access(caller, wanted, ledger, draft))
        .await
}

/// The entries whose keys come for the first time. Only with a `log_id` is the store asked too.
async fn without_known_keys<'a>(
    entries: &'a [WorkingLogEntry],
    storage: &Storage,
    log_id: Option<&str>,
) -> Result<Vec<&'a WorkingLogEntry>> {
    let mut seen = BTreeSet::new();
    let mut new = Vec::new();
    for entry in entries {
        if let Some(key) = entry.key.as_deref().filter(|key| !key.is_empty()) {
            if !seen.insert(key) {
                continue;
            }
            if let Some(id) = log_id
                && storage.ask(|store| store.find(id, key)).await?.is_some()
            {
                continue;
            }
        }
        new.push(entry);
    }
    Ok(new)
}

/// Gives the log's id in the store, and its state afterwards.
async fn update(
    log: &SessionLog,
    caller: Caller<'_>,
    params: &WorkingLogAppendParams,
) -> Result<(String, Head)> {
    let storage = log.records().storage();
    let entries = params.entries.as_deref().unwrap_or_default();
    let named_turn = params.member(APPENDING_TURN);
    let turn_id = named_turn.as_ref().and_then(|id| id.as_str());
    let wanted = match turn_id {
        _ if !entries.is_empty() => Use::Append { turn_id },
        Some(turn_id) => Use::AwaitInputs { turn_id },
        None => Use::Read,
    };
    for conflicts in 0..MAX_CONFLICTS {
        let allowed = access(log, caller, wanted).await?;
        let id = log.records().working_log_id(allowed.name);
        let (version, earlier) = match storage.ask(|store| store.load(&id)).await? {
            Some(stored) => (stored.version, serde_json::from_str(&stored.state).map_err(damaged)?),
            None => (0, Head::default()),
        };
        // A known key is rare, and shows as a conflict.
        let new = without_known_keys(entries, storage, (conflicts > 0).then_some(&*id)).await?;
        let mut head = earlier.clone();
        let entries = head.append(allowed, &new, params.acked_sequence, micros_now())?;
        if head == earlier {
            return Ok((id, head));
        }
        let commit =
            Commit { entries, ..storage.step(id.as_str().into(), version, to_json(&head)) };
        if storage.ask(|store| store.commit(commit)).await? == Committed::Conflict {
            continue;
        }
        // A close or a delete that came meanwhile found nothing to erase.
        if version == 0
            && log.stored().await?.is_none_or(|(_, now)| now.working_log() != allowed.name)
        {
            log.records().erase_working_log(allowed.name).await?;
            continue;
        }
        return Ok((id, head));
    }
    Err(Error::new(ErrorKind::Storage, "the working log keeps changing"))
}

pub(crate) async fn append(
    log: &SessionLog,
    caller: Caller<'_>,
    params: &WorkingLogAppendParams,
) -> Result<WorkingLogAppendResult> {
    working_log::check_batch(params.entries.as_deref().unwrap_or_default())?;
    let (_, head) = update(log, caller, params).await?;
    Ok(WorkingLogAppendResult::new(head.length().try_into().unwrap_or(i64::MAX)))
}

pub(crate) async fn page(
    log: &SessionLog,
    caller: Caller<'_>,
    params: &WorkingLogReadParams,
) -> Result<Page> {
    let after = params.after.unwrap_or(0);
    let limit = params.limit.map_or(MAX_BATCH, |limit| limit.try_into().unwrap_or(0));
    require(after >= 0, "after starts at 0")?;
    require((1..=MAX_BATCH).contains(&limit), "limit is from 1 to 500")?;
    let (id, head) = update(log, caller, &WorkingLogAppendParams::new(&params.session_id)).await?;

    let mut position = after.unsigned_abs();
    let end = head.length().min(position.saturating_add(limit as u64));
    let mut entries = Vec::new();
    let mut bytes = 0;
    'filling: while position < end {
        let count = READ_AT_A_TIME.min((end - position) as usize);
        let read = log.records().storage().ask(|store| store.read(&id, position, count)).await?;
        if read.is_empty() {
            return Err(Error::new(
                ErrorKind::Storage,
                "the store lacks a part of the working log",
            ));
        }
        for json in read {
            bytes += json.len();
            if bytes > MAX_PAGE_BYTES && !entries.is_empty() {
                break 'filling;
            }
            entries.push(RawValue::from_string(json.to_string()).map_err(damaged)?);
            position += 1;
        }
    }
    Ok(Page { entries, has_more: position < head.length(), acked_sequence: head.acked_sequence() })
}
