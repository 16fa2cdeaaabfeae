//! Which sessions a list has, in which order, and the store's lists that lead to them.

use std::collections::BTreeSet;
use std::ops::{Bound, RangeBounds};
use std::sync::Arc;
use std::time::SystemTime;

use bma_executor_rpc::debug_as;
use bma_executor_rpc::time::micros;

use super::info::SessionInfo;
use crate::ledger::listings::List;
use crate::ledger::state::{Ledger, SessionState};

/// The sessions that meet all of some conditions, for
/// [`Harness::find_sessions`](crate::Harness::find_sessions).
#[derive(Clone, Default)]
#[must_use]
pub struct SessionFilter {
    labels: BTreeSet<(String, String)>,
    state: Option<SessionState>,
    order: SessionOrder,
    /// In microseconds since 1970, both ends included.
    created: Option<(u64, u64)>,
    conditions: Vec<Condition>,
}

type Condition = Arc<dyn Fn(&SessionInfo) -> bool + Send + Sync>;

debug_as!(SessionFilter, |it| labels: it.labels, state: it.state, order: it.order, created: it.created);

/// The order of a list of sessions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum SessionOrder {
    /// The most recently active first. One that is active while the pages are read can be missed.
    #[default]
    LatestActivity,
    /// The most recently created first.
    Newest,
    /// The earliest created first.
    Oldest,
}

impl SessionFilter {
    /// All sessions, the most recently active first.
    pub fn new() -> Self {
        Self::default()
    }

    /// Keeps those that have this label with exactly this value.
    pub fn label(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.labels.insert((key.into(), value.into()));
        self
    }

    /// Keeps those in this state. In an order of creation, those in other states are read too.
    pub fn state(self, state: SessionState) -> Self {
        Self { state: Some(state), ..self }
    }

    /// Keeps those that were created in this time. In the order of activity, the others are read too.
    pub fn created(self, range: impl RangeBounds<SystemTime>) -> Self {
        let (earliest, latest) = self.created.unwrap_or((0, u64::MAX));
        let first = match range.start_bound() {
            Bound::Included(time) => micros(*time),
            Bound::Excluded(time) => micros(*time).saturating_add(1),
            Bound::Unbounded => 0,
        };
        let last = match range.end_bound() {
            Bound::Included(time) => micros(*time),
            Bound::Excluded(time) => micros(*time).saturating_sub(1),
            Bound::Unbounded => u64::MAX,
        };
        Self { created: Some((earliest.max(first), latest.min(last))), ..self }
    }

    /// Sets the order.
    pub fn order(self, order: SessionOrder) -> Self {
        Self { order, ..self }
    }

    /// Only sessions that meet a condition of your own. No index helps with it, so a page costs as much as all the
    /// sessions that it passes over.
    pub fn such_that(
        mut self,
        holds: impl Fn(&SessionInfo) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.conditions.push(Arc::new(holds));
        self
    }

    pub(super) fn meets_conditions(&self, session: &SessionInfo) -> bool {
        self.conditions.iter().all(|holds| holds(session))
    }

    pub(super) fn has_label(&self) -> bool {
        !self.labels.is_empty()
    }

    pub(super) fn is_rising(&self) -> bool {
        self.order == SessionOrder::Oldest
    }

    /// The lowest and the highest rank that a match can have.
    pub(super) fn ranks(&self) -> (u64, u64) {
        self.created.filter(|_| self.order != SessionOrder::LatestActivity).unwrap_or((0, u64::MAX))
    }

    pub(super) fn admits(&self, ledger: &Ledger) -> bool {
        let labels = ledger.labels().as_map();
        let created_at = ledger.times().created_at().unwrap_or(0);
        self.labels.iter().all(|(key, value)| labels.get(key) == Some(value))
            && self.state.is_none_or(|state| state == ledger.state())
            && self.created.is_none_or(|(first, last)| (first..=last).contains(&created_at))
    }

    /// Each of these has every match, at the same rank. With none, it takes the store's own list.
    pub(super) fn lists(&self) -> Vec<List<'_>> {
        let labels = self.labels.iter().map(|(key, value)| (key.as_str(), value.as_str()));
        match (self.order, self.state) {
            (SessionOrder::LatestActivity, Some(SessionState::Waiting)) if self.has_label() => {
                labels.map(List::LabelledAndWaiting).collect()
            }
            (SessionOrder::LatestActivity, Some(SessionState::Waiting)) => vec![List::Waiting],
            (SessionOrder::LatestActivity, Some(SessionState::Running)) => {
                [List::Running].into_iter().chain(labels.map(List::Labelled)).collect()
            }
            (SessionOrder::LatestActivity, _) => labels.map(List::Labelled).collect(),
            _ if self.has_label() => labels.map(List::LabelledByCreation).collect(),
            _ => vec![List::Created],
        }
    }
}
