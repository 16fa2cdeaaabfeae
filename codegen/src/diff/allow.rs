//! The file of known breaks.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;
use serde_json::Value;

use super::change::{Change, Effect};
use super::finding::Finding;
use super::flow::Reach;
use super::report::Report;
use super::rules::{ALLOW_UNUSED, RULES};
use super::side::Position;
use crate::error::{Error, Faults, Result};
use crate::load::{Document, Lines};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    rule: String,
    location: String,
    reason: Option<String>,
}

fn entry(value: &Value) -> std::result::Result<Entry, String> {
    let entry = Entry::deserialize(value).map_err(|error| error.to_string())?;
    if !RULES.iter().any(|rule| rule.id == entry.rule) {
        return Err(format!("there is no rule `{}`", entry.rule));
    }
    if entry.reason.as_ref().is_none_or(|reason| reason.trim().is_empty()) {
        return Err(format!("the entry for `{}` gives no reason", entry.location));
    }
    Ok(entry)
}

/// Each entry, with its line.
fn entries(document: &Document) -> Result<Vec<(Entry, u64)>> {
    let refused = |line: u64, problem: String| {
        let remedy = "write a list whose entries each have a `rule` from `bma-codegen rules`, a \
                      `location` as a finding gives it, and a `reason`";
        Error::new(format!("{}:{line}", document.shown), problem, remedy)
    };
    let values = Option::<Vec<Value>>::deserialize(&document.root);
    let values = values.map_err(|error| refused(1, error.to_string()))?.unwrap_or_default();
    let lines = Lines::of(&document.text);
    let mut faults = Faults::default();
    let entries = values.iter().enumerate().filter_map(|(at, value)| {
        let line = lines.find(&format!("/{at}"));
        Some((faults.note(entry(value).map_err(|problem| refused(line, problem)))?, line))
    });
    let entries = entries.collect();
    faults.finish().map(|()| entries)
}

/// Moves the findings that the file at `path` accepts, and adds one for each entry that is unused.
pub(super) fn apply(path: &Path, report: &mut Report) -> Result<()> {
    let document = Document::read(path)?;
    let entries = entries(&document)?;
    let by_key: BTreeMap<_, _> = entries
        .iter()
        .map(|(entry, line)| ((entry.rule.clone(), entry.location.clone()), (entry, line)))
        .collect();
    let mut unused = by_key.clone();
    let mut findings = std::mem::take(&mut report.findings);
    for finding in &mut findings {
        for location in finding.locations() {
            let key = (finding.rule.to_owned(), location);
            if let Some((entry, _)) = by_key.get(&key) {
                finding.reason.clone_from(&entry.reason);
                unused.remove(&key);
            }
        }
    }
    for (entry, line) in unused.into_values() {
        let change = Change::new(ALLOW_UNUSED, Effect::Harmless).was(&entry.rule);
        let position = Position::new(&document, *line);
        findings.push(Finding::new(&change, [entry.location.clone()], Reach::default(), position));
    }
    findings.sort_by_cached_key(Finding::order);
    (report.allowed, report.findings) = findings.into_iter().partition(|it| it.reason.is_some());
    Ok(())
}
