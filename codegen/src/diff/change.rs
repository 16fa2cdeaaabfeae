//! One difference, before it is tied to methods and ends.

use std::collections::{BTreeMap, BTreeSet};

use super::rules::{self, Rule};
use crate::model::{Deprecation, Place, Shape};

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
    /// Where it is, if that is more exact than its site's place.
    pub(super) place: Option<Place>,
    /// Its place is in the old contract.
    pub(super) is_gone: bool,
    /// The types that it takes away or brings in.
    pub(super) types: Vec<String>,
}

impl Change {
    pub(super) fn new(rule: Rule, effect: Effect) -> Self {
        let suffix = String::new();
        let types = Vec::new();
        Self { rule, effect, suffix, old: None, new: None, place: None, is_gone: false, types }
    }

    /// The change from one deprecation to another, if any.
    pub(super) fn of_deprecation(
        old: &Option<Deprecation>,
        new: &Option<Deprecation>,
    ) -> Option<Self> {
        let rule = if new.is_some() { rules::DEPRECATED } else { rules::UNDEPRECATED };
        (old != new).then(|| Self::new(rule, Effect::Harmless))
    }

    pub(super) fn at(self, place: &Place) -> Self {
        Self { place: self.place.or(Some(place.clone())), ..self }
    }

    pub(super) fn gone_from(self, place: &Place) -> Self {
        Self { is_gone: true, ..self.at(place) }
    }

    pub(super) fn with_types<'s>(mut self, shapes: impl IntoIterator<Item = &'s Shape>) -> Self {
        self.types.extend(shapes.into_iter().flat_map(Shape::mentions).map(str::to_owned));
        self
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
    /// In the new contract, unless it is gone.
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

impl<'a, T> Pair<'a, T> {
    /// The new one, or the old one if it is removed.
    pub(super) fn latest(&self) -> &'a T {
        let (Self::Removed(item) | Self::Added(item) | Self::Kept(_, item)) = self;
        item
    }
}
