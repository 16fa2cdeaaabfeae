//! One difference, before it is tied to methods and ends.

use std::collections::{BTreeMap, BTreeSet};

use super::rules::Rule;
use crate::model::Place;

/// What a change does to the set of valid messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Effect {
    /// A new reader can refuse an old writer.
    Narrows,
    /// An old reader can refuse a new writer.
    Widens,
    /// Both at once, or no rule knows.
    Shifts,
    /// Running peers do not notice.
    Harmless,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Change {
    pub(super) rule: Rule,
    pub(super) effect: Effect,
    /// From the place that was compared to the place that changed, such as `[]`.
    pub(super) suffix: String,
    pub(super) old: Option<String>,
    pub(super) new: Option<String>,
}

impl Change {
    pub(super) fn new(rule: Rule, effect: Effect) -> Self {
        Self { rule, effect, suffix: String::new(), old: None, new: None }
    }

    pub(super) fn was(self, old: impl ToString) -> Self {
        Self { old: Some(old.to_string()), ..self }
    }

    pub(super) fn now(self, new: impl ToString) -> Self {
        Self { new: Some(new.to_string()), ..self }
    }

    pub(super) fn under(mut self, step: &str) -> Self {
        self.suffix.insert_str(0, step);
        self
    }
}

/// What a change belongs to, which decides who writes the value.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Subject {
    Type(String),
    Error(String),
    /// What a method's caller sends.
    Call(String),
    /// What a method's server answers.
    Answer(String),
}

#[derive(Clone)]
pub(super) struct Site {
    pub(super) subject: Subject,
    pub(super) location: String,
    /// In the new contract.
    pub(super) place: Place,
}

pub(super) enum Pair<'a, T> {
    Removed(&'a T),
    Added(&'a T),
    Kept(&'a T, &'a T),
}

/// The entries of two maps, side by side.
pub(super) fn pairs<'a, K: Ord, T>(
    old: &'a BTreeMap<K, T>,
    new: &'a BTreeMap<K, T>,
) -> impl Iterator<Item = (&'a K, Pair<'a, T>)> {
    let keys: BTreeSet<_> = old.keys().chain(new.keys()).collect();
    keys.into_iter().filter_map(|key| match (old.get(key), new.get(key)) {
        (Some(old), Some(new)) => Some((key, Pair::Kept(old, new))),
        (Some(old), None) => Some((key, Pair::Removed(old))),
        (None, new) => new.map(|new| (key, Pair::Added(new))),
    })
}
