//! All the sessions of a store: found in pages, and deleted by age or label.

use std::sync::Arc;
use std::time::SystemTime;

use bma_executor_protocol::types::JsonRpcErrorCode as Code;
use bma_executor_rpc::time::{from_micros, micros};
use bma_executor_rpc::{Error, ErrorKind, Result};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Serialize;

use super::filter::{SessionFilter, SessionOrder};
use super::info::SessionInfo;
use super::{absent_agent, removal};
use crate::cluster::members::Members;
use crate::ledger::listings::List;
use crate::ledger::state::Ledger;
use crate::log::records::DELETED_AT;
use crate::log::storage::SESSION_PREFIX;
use crate::store::{Listed, Stretch};

/// The most that one call reads, of sessions or of entries.
const MAX_PAGE: usize = 1000;
/// How many are read at a time, where a call goes through many.
const STRETCH: usize = 256;
const DELETED_AT_A_TIME: usize = 8;

/// Some sessions of a list.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct SessionPage {
    /// The sessions.
    pub sessions: Vec<SessionInfo>,
    /// What to ask for the next page with, unless this is known to be the last.
    pub next: Option<String>,
}

pub(crate) fn check_limit(limit: usize) -> Result<()> {
    let wrong = || Error::new(ErrorKind::Invalid, format!("limit is from 1 to {MAX_PAGE}"));
    (1..=MAX_PAGE).contains(&limit).then_some(()).ok_or_else(wrong)
}

pub(super) fn describe(
    members: &Members,
    id: &str,
    ledger: &Ledger,
    active_at: u64,
) -> SessionInfo {
    SessionInfo {
        id: id.to_owned(),
        owner: ledger.owner().map(Arc::to_string),
        created_at: ledger.times().created_at().map(from_micros),
        active_at: from_micros(active_at),
        state: ledger.state(),
        labels: ledger.labels().as_map().clone(),
        queued_messages: ledger.queue().iter().len(),
        has_open_turn: ledger.holder().is_some(),
        waits_for_executor: absent_agent::waits_for_executor(members, ledger),
        next_position: ledger.next_position(),
    }
}

/// A rank and an id in the store. As text it is `<rank>:<id>`.
type Cursor = (u64, String);

fn first_cursor(filter: &SessionFilter, after: Option<&str>) -> Result<Cursor> {
    let (lowest, highest) = filter.ranks();
    let Some(after) = after else {
        return Ok((
            if filter.is_rising() { lowest } else { highest.saturating_add(1) },
            String::new(),
        ));
    };
    let cursor =
        after.split_once(':').and_then(|(rank, id)| Some((rank.parse().ok()?, id.to_owned())));
    cursor.ok_or_else(|| Error::new(ErrorKind::Invalid, "that is no `next` of a page"))
}

/// With no `list`, of all sessions by their activity.
async fn read(
    members: &Members,
    list: Option<List<'_>>,
    is_rising: bool,
    (rank, id): &Cursor,
    limit: usize,
) -> Result<Vec<Listed>> {
    let storage = members.logs().storage();
    let after = (*rank, id.as_str());
    match list.map(List::name) {
        Some(list) => {
            storage
                .ask(|store| store.list_in(Stretch { list: &list, is_rising, after, limit }))
                .await
        }
        None => storage.ask(|store| store.list(after, limit)).await,
    }
}

/// Reads the filter's lists in turn, each from where the last has ended. So the work follows the
/// shortest of them, whichever that is.
pub(crate) async fn find(
    members: &Members,
    filter: &SessionFilter,
    after: Option<&str>,
    limit: usize,
) -> Result<SessionPage> {
    check_limit(limit)?;
    let mut cursor = first_cursor(filter, after)?;
    let (lowest, highest) = filter.ranks();
    let mut lists = filter.lists().into_iter().cycle();
    let mut sessions = Vec::new();
    // Most often all that is read matches. Where it does not, more is read at a time.
    let mut wanted = limit;
    loop {
        let list = lists.next();
        let mut stretch = read(members, list, filter.is_rising(), &cursor, wanted).await?;
        stretch.retain(|listed| (lowest..=highest).contains(&listed.active_at));
        let is_last = stretch.len() < wanted;
        for listed in stretch {
            sessions.extend(matching(members, filter, &listed, list.is_none()));
            cursor = (listed.active_at, listed.id);
            if sessions.len() == limit {
                return Ok(SessionPage {
                    sessions,
                    next: Some(format!("{}:{}", cursor.0, cursor.1)),
                });
            }
        }
        if is_last {
            return Ok(SessionPage { sessions, next: None });
        }
        wanted = wanted.max(STRETCH);
    }
}

/// The store's own list shows also a session whose state cannot be read.
fn matching(
    members: &Members,
    filter: &SessionFilter,
    listed: &Listed,
    is_of_all: bool,
) -> Option<SessionInfo> {
    let id = listed.id.strip_prefix(SESSION_PREFIX)?;
    let ledger = match Ledger::parse(&listed.state) {
        Ok(ledger) => ledger,
        Err(_) if is_of_all && listed.active_at != DELETED_AT => Ledger::default(),
        Err(_) => return None,
    };
    let active_at = if is_of_all { listed.active_at } else { ledger.times().active_at() };
    let session = filter.admits(&ledger).then(|| describe(members, id, &ledger, active_at));
    session.filter(|session| filter.meets_conditions(session))
}

/// Goes through a whole list, from its lowest rank up.
pub(crate) async fn for_each_in(
    members: &Members,
    list: List<'_>,
    mut visit: impl FnMut(&str, &Ledger),
) -> Result<()> {
    let mut cursor = Cursor::default();
    loop {
        let stretch = read(members, Some(list), true, &cursor, STRETCH).await?;
        let is_last = stretch.len() < STRETCH;
        for listed in stretch {
            if let (Some(id), Ok(ledger)) =
                (listed.id.strip_prefix(SESSION_PREFIX), Ledger::parse(&listed.state))
            {
                visit(id, &ledger);
            }
            cursor = (listed.active_at, listed.id);
        }
        if is_last {
            return Ok(());
        }
    }
}

/// Fails for a store that keeps no lists.
pub(super) async fn require_lists(members: &Members) -> Result<()> {
    read(members, Some(List::Ready), true, &Cursor::default(), 1).await.map(drop)
}

pub(crate) async fn delete_all(members: &Arc<Members>, filter: &SessionFilter) -> Result<u64> {
    if !filter.has_label() {
        return Err(Error::new(
            ErrorKind::Invalid,
            "sessions are deleted by a label, and the filter has none",
        ));
    }
    removal::require_erase(members)?;
    // An order in which no session moves.
    let filter = &filter.clone().order(SessionOrder::Oldest);
    let mut after = None;
    let mut count = 0;
    loop {
        let page = find(members, filter, after.as_deref(), STRETCH).await?;
        let deletes = stream::iter(page.sessions).map(|session| async move {
            removal::end_and_delete(members, &session.id, |ledger| filter.admits(ledger)).await
        });
        let deleted: Vec<_> = deletes.buffer_unordered(DELETED_AT_A_TIME).try_collect().await?;
        count += deleted.into_iter().map(u64::from).sum::<u64>();
        after = page.next;
        if after.is_none() {
            return Ok(count);
        }
    }
}

pub(crate) async fn prune(members: &Arc<Members>, idle_since: SystemTime) -> Result<u64> {
    removal::require_erase(members)?;
    let mut next = Some(format!("{}:", micros(idle_since)));
    let mut count = 0;
    while let Some(cursor) = next {
        let page = find(members, &SessionFilter::new(), Some(&cursor), STRETCH).await?;
        let idle = page.sessions.into_iter().filter(|session| {
            // One whose state cannot be read has neither.
            let is_readable = session.owner.is_some() || session.created_at.is_some();
            is_readable && !session.has_open_turn && session.queued_messages == 0
        });
        let deletes = stream::iter(idle).map(|it| delete_if_idle(members, it));
        let deleted: Vec<_> = deletes.buffer_unordered(DELETED_AT_A_TIME).try_collect().await?;
        next = page.next;
        count += deleted.into_iter().map(u64::from).sum::<u64>();
    }
    Ok(count)
}

async fn delete_if_idle(members: &Arc<Members>, session: SessionInfo) -> Result<bool> {
    match removal::delete(members, &session.id, Some(session.next_position), None).await {
        Err(error) if error.code() == Some(Code::CONFLICT) => Ok(false),
        deleted => deleted,
    }
}
