//! Chooses the executors for a pool's sessions.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use bma_executor_rpc::Result;
use bma_executor_rpc::sync::lock;

use super::members::Members;
use super::remote::Remote;

type Filter = Arc<dyn Fn(&Remote) -> bool + Send + Sync>;

/// Clones know of each other's starts, so that a burst of them spreads out.
#[derive(Clone, Default)]
pub(crate) struct Placement {
    filters: Vec<Filter>,
    /// By executor: the starts that are under way, and perhaps not yet in the store.
    claims: Arc<Mutex<BTreeMap<String, usize>>>,
}

/// Agents that are yet to be tried, each with its room by the store.
pub(crate) struct Candidates<'a>(&'a Placement, Vec<(Remote, i64)>);

/// A place on an executor, for as long as a start is under way.
pub(crate) struct Claim<'a>(&'a Placement, Remote);

impl Placement {
    pub(crate) fn narrow(&mut self, filter: impl Fn(&Remote) -> bool + Send + Sync + 'static) {
        self.filters.push(Arc::new(filter));
    }

    /// Its `max_sessions`, if it may be given a session.
    pub(crate) fn capacity_of(&self, executor: &Remote) -> Option<i64> {
        let presence = executor.presence().filter(|presence| !presence.is_draining)?;
        let capacity = presence.agent()?.max_sessions.unwrap_or(i32::MAX.into());
        self.filters.iter().all(|admits| admits(executor)).then_some(capacity)
    }

    pub(crate) fn only(&self, executor: Remote) -> Candidates<'_> {
        Candidates(self, vec![(executor, i64::MAX)])
    }

    pub(crate) async fn candidates(&self, members: &Arc<Members>) -> Result<Candidates<'_>> {
        let mut loads = BTreeMap::<String, i64>::new();
        for (_, holder) in members.logs().storage().open_sessions(None).await? {
            *loads.entry(holder).or_default() += 1;
        }
        let with_room = |id: Arc<str>| {
            let executor = Remote::new(members, &id);
            let room = self.capacity_of(&executor)?.saturating_sub(*loads.get(&*id).unwrap_or(&0));
            (room > 0).then_some((executor, room))
        };
        Ok(Candidates(self, members.ids().into_iter().rev().filter_map(with_room).collect()))
    }
}

impl<'a> Iterator for Candidates<'a> {
    type Item = Claim<'a>;

    /// The one with the most room.
    fn next(&mut self) -> Option<Claim<'a>> {
        let mut claims = lock(&self.0.claims);
        let room = |(executor, room): &(Remote, i64)| {
            room.saturating_sub_unsigned(*claims.get(executor.id()).unwrap_or(&0) as u64)
        };
        let best = (0..self.1.len()).max_by_key(|at| room(&self.1[*at]))?;
        let (executor, _) = self.1.remove(best);
        *claims.entry(executor.id().to_owned()).or_default() += 1;
        Some(Claim(self.0, executor))
    }
}

impl Claim<'_> {
    pub(crate) fn executor(&self) -> &Remote {
        &self.1
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        let mut claims = lock(&self.0.claims);
        let rest = claims.remove_entry(self.1.id()).filter(|(_, count)| *count > 1);
        claims.extend(rest.map(|(id, count)| (id, count - 1)));
    }
}
