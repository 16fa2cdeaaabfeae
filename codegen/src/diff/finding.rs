//! One change, with the methods and the ends that it reaches.

use std::cmp::Reverse;

use serde::Serialize;

use super::change::{Change, Effect};
use super::flow::{End, Reach};
use super::rules::{self, Level};
use super::side::Position;

/// The order of upgrade that keeps running peers working.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Upgrade {
    /// Running peers do not notice.
    AnyOrder,
    /// Every executor, then the harnesses.
    ExecutorFirst,
    /// Every harness, then the executors.
    HarnessFirst,
    /// No order is safe.
    Together,
}

/// One change of the contract.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// The id of its rule.
    pub rule: &'static str,
    /// How bad it is.
    pub level: Level,
    /// What changed, such as `turn.start.params.deadline_ms`. Allow files name it.
    pub location: String,
    /// The rule's sentence.
    pub message: &'static str,
    /// The old value, if there was one.
    pub old: Option<String>,
    /// The new value, if there is one.
    pub new: Option<String>,
    /// The methods whose params, result or errors hold it.
    pub methods: Vec<String>,
    /// The ends that read the value, and can refuse it while only one end is upgraded.
    pub breaks: Vec<End>,
    /// Which end this change alone needs upgraded first.
    pub upgrade: Upgrade,
    /// Its file in the new contract, or in the old one if it was removed.
    pub file: String,
    /// Its line there.
    pub line: u64,
    /// The reason, if the allow file accepts it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// The location of the finding from which this one only follows.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub follows: Option<String>,
    /// That finding's rule.
    #[serde(skip)]
    follows_rule: &'static str,
    /// The other types that the same edit shows in.
    #[serde(skip)]
    other_locations: Vec<String>,
    #[serde(skip)]
    position: Position,
    #[serde(skip)]
    is_gone: bool,
}

impl Finding {
    pub(super) fn new(
        change: &Change,
        locations: impl IntoIterator<Item = String>,
        reach: Reach,
        position: Position,
    ) -> Self {
        let mut locations = locations.into_iter();
        let readers: Vec<_> =
            reach.readers.into_iter().filter(|_| change.effect != Effect::Harmless).collect();
        let first =
            |end| if end == End::Executor { Upgrade::ExecutorFirst } else { Upgrade::HarnessFirst };
        // The executor declares a capability, whichever end calls.
        let declares = change.rule == rules::GATE_ADDED;
        let upgrade = match (change.effect, &readers[..]) {
            (_, []) => Upgrade::AnyOrder,
            _ if change.rule.level == Level::Compatible => Upgrade::AnyOrder,
            _ if declares => Upgrade::ExecutorFirst,
            (Effect::Widens, [reader]) => first(*reader),
            (Effect::Narrows, [reader]) => first(reader.peer()),
            _ => Upgrade::Together,
        };
        Self {
            rule: change.rule.id,
            level: change.rule.level,
            location: locations.next().unwrap_or_default(),
            message: change.rule.sentence,
            old: change.old.clone(),
            new: change.new.clone(),
            methods: reach.methods.into_iter().collect(),
            breaks: if change.rule.level == Level::Compatible { Vec::new() } else { readers },
            upgrade,
            file: position.file.clone(),
            line: position.line,
            reason: None,
            follows: None,
            follows_rule: "",
            other_locations: locations.collect(),
            position,
            is_gone: change.is_gone,
        }
    }

    /// `cause` is a finding's rule and location.
    pub(super) fn following(self, cause: Option<(&'static str, String)>) -> Self {
        let (follows_rule, follows) = cause.unzip();
        Self { follows, follows_rule: follows_rule.unwrap_or_default(), ..self }
    }

    /// The rule and location of the finding that this one follows from.
    pub(super) fn cause(&self) -> Option<(&str, &str)> {
        Some((self.follows_rule, self.follows.as_deref()?))
    }

    pub(super) fn locations(&self) -> Vec<String> {
        [&self.location].into_iter().chain(&self.other_locations).cloned().collect()
    }

    pub(super) fn position(&self) -> &Position {
        &self.position
    }

    /// Whether its position is in the old contract.
    pub(super) fn is_gone(&self) -> bool {
        self.is_gone
    }

    /// The worst first.
    pub(super) fn order(&self) -> (Reverse<Level>, String, &'static str) {
        (Reverse(self.level), self.location.clone(), self.rule)
    }
}
