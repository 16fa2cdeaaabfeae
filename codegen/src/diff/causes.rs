//! Tells which changes only follow from another, such as the types of a removed method.

use std::collections::{BTreeMap, BTreeSet};

use super::change::{Change, Site, Subject};
use super::rules::{self, Rule};
use crate::model::{Contract, Shape};

/// The index of its cause, by the index of each change in `found` that has one.
pub(super) fn causes(
    found: &[(Site, Change)],
    contracts: [&Contract; 2],
) -> BTreeMap<usize, usize> {
    let with_rule = |wanted: &'static [Rule]| {
        let all = found.iter().enumerate();
        all.filter(move |(_, (_, change))| wanted.contains(&change.rule))
    };
    let mut causes = BTreeMap::new();

    let types: BTreeMap<_, _> = with_rule(&[rules::TYPE_REMOVED, rules::TYPE_ADDED])
        .map(|(at, (site, _))| (&site.subject, at))
        .collect();
    let mut seen = BTreeSet::new();
    for (cause, (_, change)) in found.iter().enumerate() {
        let mut pending: Vec<_> = change.types.iter().map(String::as_str).collect();
        while let Some(name) = pending.pop() {
            let ([Some(def), None] | [None, Some(def)]) = contracts.map(|it| it.types.get(name))
            else {
                continue;
            };
            if seen.insert(name) {
                if let Some(at) = types.get(&Subject::Type(name.to_owned())) {
                    causes.insert(*at, cause);
                }
                pending.extend(def.shapes().into_iter().flat_map(Shape::mentions));
            }
        }
    }

    // An error comes and goes with its code, and with its place in each method's list.
    let mut errors = BTreeMap::new();
    for (at, (site, change)) in with_rule(&[rules::ERROR_REMOVED, rules::ERROR_ADDED]) {
        let Subject::Error(name) = &site.subject else { continue };
        errors.insert((change.old.as_ref(), change.new.as_ref()), at);
        errors.insert((change.old.as_ref().map(|_| name), change.new.as_ref().map(|_| name)), at);
    }
    for (at, (_, change)) in found.iter().enumerate() {
        let is_a_code = || change.old.iter().chain(&change.new).all(|it| it.parse::<i64>().is_ok());
        if [rules::METHOD_ERROR_REMOVED, rules::METHOD_ERROR_ADDED].contains(&change.rule)
            || change.rule == rules::ENUM_VALUE_REMOVED && is_a_code()
        {
            causes.extend(
                errors.get(&(change.old.as_ref(), change.new.as_ref())).map(|it| (at, *it)),
            );
        }
    }

    // An inline type is named after its owner.
    let renamed: BTreeMap<_, _> =
        with_rule(&[rules::TYPE_RENAMED]).map(|(at, (site, _))| (&*site.location, at)).collect();
    for (label, at) in &renamed {
        let mut owners = label.match_indices(['.', '[', '{']).map(|(end, _)| &label[..end]);
        if let Some(cause) = owners.find_map(|owner| renamed.get(owner)) {
            causes.insert(*at, *cause);
        }
    }
    causes.retain(|at, cause| found[*at].1.rule.level <= found[*cause].1.rule.level);
    causes
}
