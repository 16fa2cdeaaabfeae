//! Tells what a change of the contract breaks, and which end to upgrade first.
//!
//! It compares the generator's model, so wording, order, file moves and file format are no change.

mod allow;
mod causes;
mod change;
mod comparison;
mod finding;
mod flow;
mod keywords;
mod methods;
mod plan;
mod prose;
mod render;
mod report;
mod rules;
mod side;
mod types;
mod untagged;

use std::path::PathBuf;

pub(crate) use self::comparison::compare;
pub use self::finding::{Finding, Upgrade};
pub use self::flow::End;
pub use self::plan::Plan;
pub use self::prose::Reworded;
pub use self::render::{Format, rules_table};
pub use self::report::{Bump, Report, Version};
pub use self::rules::{Level, RULES, Rule};
pub(crate) use self::side::Side;
use crate::error::Error;
use crate::load::Sources;

/// A comparison of two contracts.
#[derive(Clone, Debug)]
pub struct Diff {
    old: PathBuf,
    new: PathBuf,
    protocol: Option<String>,
    allow: Option<PathBuf>,
    prose: bool,
}

impl Diff {
    /// Each side is a folder, or `REVISION:PATH` in the git repository of the current directory.
    pub fn new(old: impl Into<PathBuf>, new: impl Into<PathBuf>) -> Self {
        Self { old: old.into(), new: new.into(), protocol: None, allow: None, prose: false }
    }

    /// Looks only at the methods of one protocol version, and the types that they reach.
    #[must_use]
    pub fn protocol(mut self, version: impl Into<String>) -> Self {
        self.protocol = Some(version.into());
        self
    }

    /// Accepts the findings in `file`: a YAML or JSON list of `rule`, `location` and `reason`.
    #[must_use]
    pub fn allow(mut self, file: impl Into<PathBuf>) -> Self {
        self.allow = Some(file.into());
        self
    }

    /// Whether to list the descriptions that changed, in [`Report::prose`]. They are no findings.
    #[must_use]
    pub fn prose(mut self, list: bool) -> Self {
        self.prose = list;
        self
    }

    /// Compares the two.
    ///
    /// # Errors
    /// If a side or the allow file is missing or unsound, or neither side has the protocol.
    pub fn run(&self) -> Result<Report, Error> {
        let [old, new] = [&self.old, &self.new].map(|side| Sources::from_folder_or_git(side));
        let [old, new] = Side::both(old, new)?;
        let prose = self.prose.then(|| prose::compare(&old, &new));
        let mut report = Report { prose, ..compare(old, new, self.protocol.as_deref())? };
        if let Some(file) = &self.allow {
            allow::apply(file, &mut report)?;
        }
        Ok(report)
    }
}
