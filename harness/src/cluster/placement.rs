//! Chooses the executors for a pool's sessions.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use bma_executor_rpc::Result;
use bma_executor_rpc::sync::lock;

use super::members::Members;
use super::remote::Remote;
use crate::ledger::resumable::Reach;

type Filter = Arc<dyn Fn(&Remote) -> bool + Send + Sync>;

/// Clones know of each other's starts, so that a burst of them spreads out.
#[derive(Clone, Default)]
pub(crate) struct Placement {
    filters: Vec<Filter>,
    /// By executor: the starts that are under way, and perhaps not yet in the store.
    claims: Arc<Mutex<BTreeMap<String, usize>>>,
}

/// Agents that are yet to be tried.
pub(crate) struct Candidates<'a> {
    placement: &'a Placement,
    untried: Vec<Candidate>,
}

struct Candidate {
    executor: Remote,
    /// By the store.
    room: i64,
}

/// A place on an executor, for as long as a start is under way.
pub(crate) struct Claim<'a> {
    placement: &'a Placement,
    executor: Remote,
    /// By the store.
    room: usize,
}

impl Placement {
    pub(crate) fn narrow(&mut self, filter: impl Fn(&Remote) -> bool + Send + Sync + 'static) {
        self.filters.push(Arc::new(filter));
    }

    /// Where its turns may be resumed.
    pub(crate) fn reach(&self) -> Reach {
        if self.filters.is_empty() { Reach::Pool } else { Reach::FilteredPool }
    }

    /// Its `max_sessions`, if it may be given a session.
    pub(crate) fn capacity_of(&self, executor: &Remote) -> Option<i64> {
        let presence = executor.presence().filter(|presence| !presence.is_draining)?;
        let capacity = presence.agent()?.max_sessions.unwrap_or(i32::MAX.into());
        self.filters.iter().all(|admits| admits(executor)).then_some(capacity)
    }

    /// The ids of those that may be given a session, full or not.
    pub(crate) fn admitted(&self, members: &Arc<Members>) -> Vec<Arc<str>> {
        members
            .ids()
            .into_iter()
            .filter(|id| self.capacity_of(&Remote::new(members, id)).is_some())
            .collect()
    }

    pub(crate) fn only(&self, executor: Remote) -> Candidates<'_> {
        Candidates { placement: self, untried: vec![Candidate { executor, room: i64::MAX }] }
    }

    pub(crate) async fn candidates(&self, members: &Arc<Members>) -> Result<Candidates<'_>> {
        let mut loads = BTreeMap::<String, i64>::new();
        for (_, holder) in members.logs().storage().open_sessions(None).await? {
            *loads.entry(holder).or_default() += 1;
        }
        let with_room = |id: Arc<str>| {
            let executor = Remote::new(members, &id);
            let room = self.capacity_of(&executor)?.saturating_sub(*loads.get(&*id).unwrap_or(&0));
            (room > 0).then_some(Candidate { executor, room })
        };
        let untried = members.ids().into_iter().rev().filter_map(with_room).collect();
        Ok(Candidates { placement: self, untried })
    }
}

/// How many more turns an executor takes, by the store.
pub(crate) async fn room_on(executor: &Remote) -> Result<usize> {
    let Some(presence) = executor.presence() else { return Ok(0) };
    let Some(capacity) = presence.agent().and_then(|agent| agent.max_sessions) else {
        return Ok(usize::MAX);
    };
    let open = executor.members().logs().storage().open_sessions(Some(executor.id())).await?;
    Ok(usize::try_from(capacity).unwrap_or(0).saturating_sub(open.len()))
}

impl<'a> Iterator for Candidates<'a> {
    type Item = Claim<'a>;

    /// The one with the most room.
    fn next(&mut self) -> Option<Claim<'a>> {
        let mut claims = lock(&self.placement.claims);
        let room = |Candidate { executor, room }: &Candidate| {
            room.saturating_sub_unsigned(*claims.get(executor.id()).unwrap_or(&0) as u64)
        };
        let best = (0..self.untried.len()).max_by_key(|at| room(&self.untried[*at]))?;
        let Candidate { executor, room } = self.untried.remove(best);
        *claims.entry(executor.id().to_owned()).or_default() += 1;
        Some(Claim {
            placement: self.placement,
            executor,
            room: room.try_into().unwrap_or(usize::MAX),
        })
    }
}

impl Claim<'_> {
    pub(crate) fn room(&self) -> usize {
        self.room
    }

    pub(crate) fn executor(&self) -> &Remote {
        &self.executor
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        let mut claims = lock(&self.placement.claims);
        if let Some((id, count)) = claims.remove_entry(self.executor.id())
            && count > 1
        {
            claims.insert(id, count - 1);
        }
    }
}
