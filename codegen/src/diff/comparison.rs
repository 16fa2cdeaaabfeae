//! From two contracts to a report.

use std::collections::BTreeMap;

use super::causes::causes;
use super::finding::Finding;
use super::flow::{Flow, Reach};
use super::plan::Plan;
use super::report::{Report, Version};
use super::side::Side;
use super::types::Comparison;
use crate::error::Result;

/// `protocol` narrows both sides to one version.
pub(crate) fn compare(mut old: Side, mut new: Side, protocol: Option<&str>) -> Result<Report> {
    if let Some(asked) = protocol {
        let protocol = old.contract.protocol(asked).or_else(|_| new.contract.protocol(asked))?;
        if old.contract.goes_beyond(&protocol) || new.contract.goes_beyond(&protocol) {
            old.contract.keep(&protocol);
            new.contract.keep(&protocol);
        }
    }
    let contracts = [&old.contract, &new.contract];
    let mut comparison = Comparison::new(&old.contract, &new.contract);
    comparison.methods();
    comparison.errors();
    comparison.types();
    let found = comparison.found;

    // One edit shows in each type that merges it in, and is one finding.
    let mut edits = BTreeMap::<_, Vec<usize>>::new();
    for (at, (site, change)) in found.iter().enumerate() {
        let place = change.place.as_ref().unwrap_or(&site.place);
        let edit = (change.rule.id, place, &change.suffix, &change.old, &change.new);
        edits.entry(edit).or_default().push(at);
    }
    let location = |at: usize| format!("{}{}", found[at].0.location, found[at].1.suffix);
    let mut flow = Flow::new(contracts);
    let causes = causes(&found, contracts);
    let mut findings = Vec::new();
    for ((_, place, ..), mut seen_at) in edits {
        seen_at.sort_by_cached_key(|at| location(*at));
        let Some(&first) = seen_at.first() else { continue };
        let mut reach = Reach::default();
        for at in &seen_at {
            reach.add(&flow.reach(&found[*at].0.subject));
        }
        let change = &found[first].1;
        let position = if change.is_gone { old.position(place) } else { new.position(place) };
        let cause = seen_at.iter().find_map(|at| causes.get(at));
        let finding = Finding::new(change, seen_at.iter().map(|at| location(*at)), reach, position);
        findings.push(finding.following(cause.map(|at| (found[*at].1.rule.id, location(*at)))));
    }

    let worst = findings.iter().map(|finding| finding.level).max();
    findings.sort_by_cached_key(Finding::order);
    Ok(Report {
        version: Version::judge(&old.contract.version, &new.contract.version, worst),
        plan: Plan::new(&findings),
        findings,
        allowed: Vec::new(),
        prose: None,
    })
}
