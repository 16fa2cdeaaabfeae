//! Tells what a change of the contract breaks, and which end to upgrade first.
//!
//! It compares the generator's model, so wording, order, file moves and file format are no change.

mod allow;
mod change;
mod flow;
mod keywords;
mod methods;
mod render;
mod report;
mod rules;
mod types;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use self::change::{Change, Effect};
use self::flow::{Flow, Reach};
pub use self::render::{Format, rules_table};
pub use self::report::{Bump, End, Finding, Report, Upgrade, Version};
pub use self::rules::{Level, RULES, Rule};
use self::types::Comparison;
use crate::error::Error;
use crate::load::{Lines, Sources};
use crate::lower::lower;
use crate::model::Place;

/// A comparison of two contracts.
#[derive(Clone, Debug)]
pub struct Diff {
    old: PathBuf,
    new: PathBuf,
    protocol: Option<String>,
    allow: Option<PathBuf>,
}

impl Diff {
    /// Each side is a folder, or `REVISION:PATH` in the git repository of the current directory.
    pub fn new(old: impl Into<PathBuf>, new: impl Into<PathBuf>) -> Self {
        Self { old: old.into(), new: new.into(), protocol: None, allow: None }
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

    /// Compares the two.
    ///
    /// # Errors
    /// If a side or the allow file is missing or unsound, or neither side has the protocol.
    pub fn run(&self) -> Result<Report, Error> {
        let mut old = lower(&Sources::from_folder_or_git(&self.old)?)?;
        let sources = Sources::from_folder_or_git(&self.new)?;
        let mut new = lower(&sources)?;
        if let Some(asked) = &self.protocol {
            let protocol = old.protocol(asked).or_else(|_| new.protocol(asked))?;
            if old.goes_beyond(&protocol) || new.goes_beyond(&protocol) {
                old.keep(&protocol);
                new.keep(&protocol);
            }
        }

        let catalog = sources.documents.get(&sources.catalog).map(|catalog| catalog.shown.clone());
        let catalog = Place { file: catalog.unwrap_or_default(), pointer: String::new() };
        let mut comparison = Comparison::new(&old, &new, catalog);
        comparison.methods();
        comparison.errors();
        comparison.types();

        let mut flow = Flow::new([&old, &new]);
        let texts: BTreeMap<_, _> =
            sources.documents.values().map(|it| (&it.shown, &it.text)).collect();
        let mut lines = BTreeMap::new();
        let mut findings = Vec::new();
        for (site, change) in comparison.found {
            let Place { file, pointer } = site.place;
            let index = lines
                .entry(file.clone())
                .or_insert_with(|| texts.get(&file).map(|text| Lines::of(text)));
            let line = index.as_ref().map_or(1, |index| index.find(&pointer));
            let in_repository = file
                .split_once(':')
                .filter(|_| !self.new.exists())
                .map_or(&*file, |(_, path)| path);
            findings.push(Finding::new(
                change,
                &site.location,
                flow.reach(&site.subject),
                in_repository,
                line,
            ));
        }

        let version =
            Version::judge(&old.version, &new.version, findings.iter().map(|it| it.level).max());
        if let Some(file) = &self.allow {
            apply_allow_file(file, &mut findings)?;
        }
        findings.sort_by_cached_key(|finding| {
            (Reverse(finding.level), finding.location.clone(), finding.rule)
        });
        let (allowed, findings) =
            findings.into_iter().partition(|finding| finding.reason.is_some());
        Ok(Report { findings, allowed, version })
    }
}

fn apply_allow_file(file: &Path, findings: &mut Vec<Finding>) -> Result<(), Error> {
    let (document, entries) = allow::read(file)?;
    let by_key: BTreeMap<_, _> = entries
        .iter()
        .enumerate()
        .map(|(at, entry)| ((&*entry.rule, &*entry.location), (at, entry)))
        .collect();
    let mut unused: BTreeMap<_, _> = by_key.values().copied().collect();
    for finding in findings.iter_mut() {
        if let Some((at, entry)) = by_key.get(&(finding.rule, &*finding.location)).copied() {
            finding.reason = Some(entry.reason.clone());
            unused.remove(&at);
        }
    }
    let lines = Lines::of(&document.text);
    for (at, entry) in unused {
        let change = Change::new(rules::ALLOW_UNUSED, Effect::Harmless).was(&entry.rule);
        let line = lines.find(&format!("/{at}"));
        findings.push(Finding::new(
            change,
            &entry.location,
            Reach::default(),
            &document.shown,
            line,
        ));
    }
    Ok(())
}
