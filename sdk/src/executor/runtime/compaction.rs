//! The work of `session.compact` and of its cancel. All that outlasts it is in the working log.

use std::sync::Arc;
use std::time::Duration;

use bma_executor_rpc::compaction::{Identity, identity_of};
use bma_executor_rpc::{Error, ErrorExt, Result, reasons};
use tokio::time::sleep;

use super::context_log::{ContextLog, Entry};
use super::hooks::{Agent, run_apart};
use super::live_turn::LiveTurn;
use super::record_reader::Failure;
use crate::protocol::types::{
    JsonRpcErrorCode as Code, SessionCompactCancelResult, SessionCompactParams,
    SessionCompactResult,
};

/// A harness takes a conflict or a busy for a request that was not begun, so no other failure may pass
/// on such a code.
fn failed(why: impl std::fmt::Display) -> Error {
    Error::refused(Code::INTERNAL_ERROR, format!("the compaction failed: {why}"))
}

fn unread(failure: Failure) -> Error {
    failed(Error::from(failure))
}

fn conflict(why: &str) -> Error {
    Error::refused(Code::CONFLICT, why)
}

/// Gives the receipt, or `None` for a compaction that is barred.
fn receipt_in(entry: Entry, identity: &Identity) -> Result<Option<SessionCompactResult>> {
    if entry.identity() != Some(identity) {
        return Err(conflict("that operation_id names another compaction"));
    }
    Ok(match entry {
        Entry::Summarized(summary) => summary.receipt(),
        Entry::Barred(_) => None,
    })
}

/// Appends the entry, and gives the one that counts, which can be another attempt's.
async fn settle(
    log: ContextLog<'_>,
    scope: &LiveTurn,
    identity: &Identity,
    entry: Entry,
) -> Result<Entry> {
    log.append(entry).await.map_err(failed)?;
    let log = ContextLog::open(scope).await.map_err(unread)?;
    let stored = log.outcome_of(identity).await.map_err(unread)?;
    stored.ok_or_else(|| conflict("that operation_id was used before"))
}

/// Runs until it has a receipt, its deadline passes, or `scope` is stopped.
pub(super) async fn compact(
    agent: Arc<dyn Agent>,
    scope: &Arc<LiveTurn>,
    request: SessionCompactParams,
) -> Result<SessionCompactResult> {
    let deadline = Duration::from_millis(request.deadline_ms.unsigned_abs());
    tokio::select! {
        biased;
        _ = scope.stopped() => Err(if scope.uplink().is_shutting_down() {
            failed("the executor is shutting down").with_reason(reasons::SHUTTING_DOWN)
        } else {
            failed("it was cancelled")
        }),
        () = sleep(deadline) => Err(failed("it passed its deadline")),
        receipt = summarize_once(agent, scope, request) => receipt,
    }
}

async fn summarize_once(
    agent: Arc<dyn Agent>,
    scope: &Arc<LiveTurn>,
    request: SessionCompactParams,
) -> Result<SessionCompactResult> {
    let identity = identity_of(&request);
    let log = ContextLog::open(scope).await.map_err(unread)?;
    let outcome = match log.outcome_of(&identity).await.map_err(unread)? {
        Some(earlier_outcome) => earlier_outcome,
        None => {
            let latest = log.latest_summary().await.map_err(unread)?;
            let version = latest.as_ref().map_or(0, |summary| summary.context_version);
            if version != identity.expected_context_version {
                return Err(conflict("expected_context_version is stale"));
            }
            let summary = run_apart(agent.summarize(scope.clone(), request, latest)).await?;
            settle(log, scope, &identity, Entry::Summarized(summary)).await?
        }
    };
    receipt_in(outcome, &identity)?.ok_or_else(|| conflict("the compaction was cancelled"))
}

/// Bars a compaction that is not running, unless it has taken effect.
pub(super) async fn bar(
    scope: &LiveTurn,
    identity: &Identity,
) -> Result<SessionCompactCancelResult> {
    let outcome = tokio::select! {
        biased;
        _ = scope.stopped() => return Err(Error::busy("the cancel was interrupted")),
        outcome = find_or_bar(scope, identity) => outcome?,
    };
    let receipt = receipt_in(outcome, identity)?;
    let Identity { operation_id, session_id, .. } = identity;
    let mut result =
        SessionCompactCancelResult::new(receipt.is_none(), operation_id, session_id, true);
    result.receipt = receipt.map(Box::new);
    Ok(result)
}

async fn find_or_bar(scope: &LiveTurn, identity: &Identity) -> Result<Entry> {
    let barred = Entry::Barred(identity.clone());
    let found = async {
        let log = ContextLog::open(scope).await?;
        Ok((log.outcome_of(identity).await?, log))
    };
    match found.await {
        Ok((Some(outcome), _)) => Ok(outcome),
        Ok((None, log)) => settle(log, scope, identity, barred).await,
        // No compaction gets past such a log.
        Err(Failure::NotKept | Failure::Unreadable(_)) => Ok(barred),
        Err(Failure::Call(error)) => Err(failed(error)),
    }
}
