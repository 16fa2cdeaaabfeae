//! What a diff found.

use serde::Serialize;

use super::change::{Change, Effect};
use super::flow::Reach;
use super::rules::{self, Level};

/// One end of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum End {
    /// The end that runs the agent.
    Executor,
    /// The end that sends turns.
    Harness,
}

impl End {
    pub(super) fn peer(self) -> Self {
        if self == Self::Executor { Self::Harness } else { Self::Executor }
    }
}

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
    /// Which end to upgrade first.
    pub upgrade: Upgrade,
    /// Its file in the new contract.
    pub file: String,
    /// Its line there, or that of the nearest thing that remains.
    pub line: u64,
    /// The reason, if the allow file accepts it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}

impl Finding {
    pub(super) fn new(change: Change, location: &str, reach: Reach, file: &str, line: u64) -> Self {
        let readers: Vec<_> =
            reach.readers.into_iter().filter(|_| change.effect != Effect::Harmless).collect();
        let first =
            |end| if end == End::Executor { Upgrade::ExecutorFirst } else { Upgrade::HarnessFirst };
        // The executor declares a capability, whichever end calls.
        let declares = change.rule == rules::GATE_ADDED;
        let upgrade = match (change.effect, &readers[..]) {
            (_, []) => Upgrade::AnyOrder,
            _ if declares => Upgrade::ExecutorFirst,
            (Effect::Widens, [reader]) => first(*reader),
            (Effect::Narrows, [reader]) => first(reader.peer()),
            _ if change.rule.level == Level::Compatible => Upgrade::AnyOrder,
            _ => Upgrade::Together,
        };
        Self {
            rule: change.rule.id,
            level: change.rule.level,
            location: format!("{location}{}", change.suffix),
            message: change.rule.sentence,
            old: change.old,
            new: change.new,
            methods: reach.methods.into_iter().collect(),
            breaks: if change.rule.level == Level::Compatible { Vec::new() } else { readers },
            upgrade,
            file: file.to_owned(),
            line,
            reason: None,
        }
    }
}

/// A step of a semantic version. Larger steps compare greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Bump {
    /// No step.
    None,
    /// The second number rises.
    Minor,
    /// The first number rises, or the second while the first is 0.
    Major,
}

/// Whether `info.version` rose as far as the changes require.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Version {
    /// The old contract's version.
    pub old: String,
    /// The new contract's version.
    pub new: String,
    /// The step that the changes require, accepted ones included.
    pub needs: Bump,
    /// Whether the version took that step.
    pub enough: bool,
}

impl Version {
    pub(super) fn judge(old: &str, new: &str, worst: Option<Level>) -> Self {
        let needs = match worst {
            None => Bump::None,
            Some(Level::Breaking) => Bump::Major,
            Some(_) => Bump::Minor,
        };
        let numbers = |version: &str| -> Option<[u64; 3]> {
            let mut parts = version
                .trim_start_matches('v')
                .split(['.', '-', '+'])
                .map(|part| part.parse().ok());
            Some([parts.next()??, parts.next()??, parts.next().flatten().unwrap_or(0)])
        };
        let rose = numbers(old).zip(numbers(new)).is_some_and(|(old, new)| {
            let places = usize::from(old[0] == 0) + if needs == Bump::Major { 1 } else { 2 };
            new[..places] > old[..places]
        });
        Self {
            old: old.to_owned(),
            new: new.to_owned(),
            needs,
            enough: needs == Bump::None || rose,
        }
    }
}

/// The result of a diff.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// What is not accepted, the worst first.
    pub findings: Vec<Finding>,
    /// What the allow file accepts.
    pub allowed: Vec<Finding>,
    /// The verdict on `info.version`.
    pub version: Version,
}

impl Report {
    /// The level of the worst finding that is not accepted.
    #[must_use]
    pub fn worst(&self) -> Option<Level> {
        self.findings.iter().map(|finding| finding.level).max()
    }
}
