//! All the sessions of a store: in pages, and pruned.

use std::sync::Arc;
use std::time::SystemTime;

use bma_executor_protocol::types::JsonRpcErrorCode as Code;
use bma_executor_rpc::time::{from_micros, micros};
use bma_executor_rpc::{Error, ErrorKind, Result};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Serialize;

use super::{absent_agent, removal};
use crate::cluster::members::Members;
use crate::ledger::entry::as_timestamp;
use crate::ledger::state::Ledger;
use crate::log::records::DELETED_AT;
use crate::log::storage::SESSION_PREFIX;
use crate::store::Listed;

/// The most that one call reads, of sessions or of entries.
const MAX_PAGE: usize = 1000;
const PRUNED_PAGE: usize = 256;
const PRUNED_AT_A_TIME: usize = 8;

/// A session in a list. As JSON, its times are RFC 3339.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct SessionInfo {
    /// Its id.
    pub id: String,
    /// The executor that was last sent a turn for it, or `None` if there is none or its state cannot be
    /// read.
    pub owner: Option<String>,
    /// When its first turn was sent, unless that was in a store of format 1.
    #[serde(serialize_with = "as_timestamp")]
    pub created_at: Option<SystemTime>,
    /// When its log last grew. Within a turn this moves once a second. For a session that has not
    /// been used since its store had format 1, it is when the store was migrated.
    #[serde(serialize_with = "as_timestamp")]
    pub active_at: SystemTime,
    /// Whether a turn is open.
    pub has_open_turn: bool,
    /// Whether that turn has lost its agent, and goes on once an executor takes it up. As JSON it is left
    /// out unless true.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub waits_for_executor: bool,
    /// The length of its log.
    pub next_position: u64,
}

/// Some sessions, the most recently active first.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct SessionPage {
    /// The sessions.
    pub sessions: Vec<SessionInfo>,
    /// What to ask for the next page with, unless this is known to be the last.
    pub next: Option<String>,
}

pub(super) fn check_limit(limit: usize) -> Result<()> {
    let wrong = || Error::new(ErrorKind::Invalid, format!("limit is from 1 to {MAX_PAGE}"));
    (1..=MAX_PAGE).contains(&limit).then_some(()).ok_or_else(wrong)
}

fn describe(members: &Members, listed: &Listed) -> Option<SessionInfo> {
    let id = listed.id.strip_prefix(SESSION_PREFIX).filter(|_| listed.active_at != DELETED_AT)?;
    let ledger = Ledger::parse(&listed.state).unwrap_or_default();
    Some(SessionInfo {
        id: id.to_owned(),
        owner: ledger.owner().map(Arc::to_string),
        created_at: ledger.times().created_at().map(from_micros),
        active_at: from_micros(listed.active_at),
        has_open_turn: ledger.holder().is_some(),
        waits_for_executor: absent_agent::waits_for_executor(members, &ledger),
        next_position: ledger.next_position(),
    })
}

/// A cursor is `<time>:<id in the store>`.
pub(crate) async fn list(
    members: &Members,
    after: Option<&str>,
    limit: usize,
) -> Result<SessionPage> {
    check_limit(limit)?;
    let below = after.map_or(Some((u64::MAX, "")), |cursor| {
        cursor.split_once(':').and_then(|(time, id)| Some((time.parse().ok()?, id)))
    });
    let below =
        below.ok_or_else(|| Error::new(ErrorKind::Invalid, "that is no `next` of a page"))?;
    let listed = members.logs().storage().ask(|store| store.list(below, limit)).await?;
    let last = listed.last().filter(|_| listed.len() >= limit);
    let next = last.map(|last| format!("{}:{}", last.active_at, last.id));
    Ok(SessionPage {
        sessions: listed.iter().filter_map(|listed| describe(members, listed)).collect(),
        next,
    })
}

pub(crate) async fn prune(members: &Arc<Members>, idle_since: SystemTime) -> Result<u64> {
    removal::require_erase(members)?;
    let mut next = Some(format!("{}:", micros(idle_since)));
    let mut count = 0;
    while let Some(cursor) = next {
        let page = list(members, Some(&cursor), PRUNED_PAGE).await?;
        let idle = page.sessions.into_iter().filter(|session| {
            // One whose state cannot be read has neither.
            let is_readable = session.owner.is_some() || session.created_at.is_some();
            is_readable && !session.has_open_turn
        });
        let deletes = stream::iter(idle).map(|it| delete_if_idle(members, it));
        let deleted: Vec<_> = deletes.buffer_unordered(PRUNED_AT_A_TIME).try_collect().await?;
        next = page.next;
        count += deleted.into_iter().map(u64::from).sum::<u64>();
    }
    Ok(count)
}

async fn delete_if_idle(members: &Arc<Members>, session: SessionInfo) -> Result<bool> {
    match removal::delete(members, &session.id, Some(session.next_position)).await {
        Err(error) if error.code() == Some(Code::CONFLICT) => Ok(false),
        deleted => deleted,
    }
}
