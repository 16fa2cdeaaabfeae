//! The store's lists that a session is in, by which it is found. Their names are part of every
//! store's format.

use std::collections::BTreeMap;

use super::digest::digest;
use super::state::{Ledger, SessionState};
use crate::store::Listing;

/// A label's key and value.
type Label<'a> = (&'a str, &'a str);

#[derive(Clone, Copy)]
pub(crate) enum List<'a> {
    /// By the latest activity, as are the next three.
    Running,
    Waiting,
    Labelled(Label<'a>),
    /// So that one customer's inbox is read at the cost of its length.
    LabelledAndWaiting(Label<'a>),
    /// All sessions, by their creation.
    Created,
    LabelledByCreation(Label<'a>),
    /// Those with a queue, by when its first message came.
    Queued,
    /// Those of them whose first message may start.
    Ready,
}

impl List<'_> {
    /// A label is users' text of any length, so only its digest is in the name.
    pub(crate) fn name(self) -> String {
        match self {
            Self::Running => "running".into(),
            Self::Waiting => "waiting".into(),
            Self::Labelled(label) => format!("label:{}", digest("", &label)),
            Self::LabelledAndWaiting(label) => format!("waiting:{}", digest("", &label)),
            Self::Created => "created".into(),
            Self::LabelledByCreation(label) => format!("created:{}", digest("", &label)),
            Self::Queued => "queued".into(),
            Self::Ready => "ready".into(),
        }
    }
}

/// What a step that made `ledger` out of `earlier` changes in the lists.
pub(crate) fn between(earlier: &Ledger, ledger: &Ledger) -> Vec<Listing> {
    let earlier = Facts::of(earlier);
    let facts = Facts::of(ledger);
    if earlier == facts {
        return Vec::new();
    }
    let mut left = earlier.ranks();
    let mut listings = Vec::new();
    for (list, rank) in facts.ranks() {
        if left.remove(&list) != Some(rank) {
            listings.push(Listing { list, rank: Some(rank) });
        }
    }
    listings.extend(left.into_keys().map(|list| Listing { list, rank: None }));
    listings
}

/// All that a session's places depend on.
#[derive(PartialEq)]
struct Facts<'a> {
    state: SessionState,
    labels: &'a BTreeMap<String, String>,
    created_at: Option<u64>,
    active_at: u64,
    queued_at: Option<u64>,
    is_ready: bool,
}

impl<'a> Facts<'a> {
    fn of(ledger: &'a Ledger) -> Self {
        Self {
            state: ledger.state(),
            labels: ledger.labels().as_map(),
            created_at: ledger.times().created_at(),
            active_at: ledger.times().active_at(),
            queued_at: ledger.queue().iter().next().map(|first| first.queued_at()),
            is_ready: ledger.next_to_start().is_some(),
        }
    }

    fn ranks(&self) -> BTreeMap<String, u64> {
        let if_in = |state| (self.state == state).then_some(self.active_at);
        let mut ranks = vec![
            (List::Running, if_in(SessionState::Running)),
            (List::Waiting, if_in(SessionState::Waiting)),
            (List::Created, self.created_at),
            (List::Queued, self.queued_at),
            (List::Ready, self.queued_at.filter(|_| self.is_ready)),
        ];
        for (key, value) in self.labels {
            ranks.extend([
                (List::Labelled((key, value)), Some(self.active_at)),
                (List::LabelledAndWaiting((key, value)), if_in(SessionState::Waiting)),
                (List::LabelledByCreation((key, value)), Some(self.created_at.unwrap_or(0))),
            ]);
        }
        ranks.into_iter().filter_map(|(list, rank)| rank.map(|rank| (list.name(), rank))).collect()
    }
}
