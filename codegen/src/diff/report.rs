//! What a diff found.

use serde::Serialize;

use super::finding::Finding;
use super::plan::Plan;
use super::prose::Reworded;
use super::rules::Level;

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
    /// The order of upgrade for all the changes together.
    pub plan: Plan,
    /// The descriptions that changed, if they were asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prose: Option<Vec<Reworded>>,
}

impl Report {
    /// The level of the worst finding that is not accepted.
    #[must_use]
    pub fn worst(&self) -> Option<Level> {
        self.findings.iter().map(|finding| finding.level).max()
    }
}
