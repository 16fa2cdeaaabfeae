//! Finds the member that tells objects apart.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::discriminator;
use super::lowering::Group;
use super::merged::Merged;
use super::node::Node;
use super::refs::Index;
use crate::model::can_be_a_tag;

pub(super) struct Tag<'a> {
    pub(super) member: &'a str,
    pub(super) groups: Vec<Group<'a>>,
    /// Each branch has a value of its own, written in place.
    pub(super) is_plain: bool,
    /// The branches that stand for every other value.
    pub(super) others: Vec<Node<'a>>,
}

#[derive(Default)]
struct Candidate<'a> {
    /// Each value, by its JSON, with the branches that allow it.
    values: BTreeMap<String, (&'a Value, Vec<usize>)>,
    branches: BTreeSet<usize>,
    is_behind_a_ref: bool,
    has_several_values: bool,
}

/// The best tag for `branches`, the alternatives of the union at `node`.
pub(super) fn find<'a>(
    index: &Index<'a>,
    node: &Node<'a>,
    branches: &[Merged<'a>],
) -> Option<Tag<'a>> {
    by_listed_values(index, node, branches).or_else(|| {
        let stated = node.get("discriminator")?;
        let member = stated.value["propertyName"].as_str()?;
        let groups = discriminator::groups(index, &stated, branches)?;
        Some(Tag { member, groups, is_plain: false, others: Vec::new() })
    })
}

fn by_listed_values<'a>(
    index: &Index<'a>,
    node: &Node<'a>,
    branches: &[Merged<'a>],
) -> Option<Tag<'a>> {
    let mut candidates = BTreeMap::<&str, Candidate<'a>>::new();
    for (at, branch) in branches.iter().enumerate() {
        for (name, member) in branch.declarations(index) {
            let ([first, more @ ..], true) = (&member.schemas[..], member.required) else {
                continue;
            };
            let schema = Merged::of(index, first, more);
            let Some(values) = schema.values() else { continue };
            if values.is_empty() || !values.iter().all(|(value, _)| can_be_a_tag(value.value)) {
                continue;
            }
            let candidate = candidates.entry(name).or_default();
            candidate.branches.insert(at);
            candidate.is_behind_a_ref |= first.allowed().is_empty();
            candidate.has_several_values |= values.len() > 1;
            for (Node { value, .. }, _) in values {
                candidate.values.entry(value.to_string()).or_insert((value, Vec::new())).1.push(at);
            }
        }
    }
    let stated = node.value["discriminator"]["propertyName"].as_str();
    let ranked = candidates.into_iter().filter_map(|(member, candidate)| {
        let others = || (0..branches.len()).filter(|at| !candidate.branches.contains(at));
        let largest = candidate.values.values().map(|(_, group)| group.len()).max()?;
        let tells_apart = largest == 1 || largest < candidate.branches.len();
        let covers_all =
            others().all(|at| takes_the_rest(index, &branches[at], member, &candidate));
        let Candidate { has_several_values, is_behind_a_ref, .. } = candidate;
        let flaws = [largest > 1, has_several_values, others().next().is_some(), is_behind_a_ref];
        (tells_apart && covers_all).then_some(((flaws, stated != Some(member), member), candidate))
    });
    let ((flaws, _, member), best) = ranked.min_by_key(|(rank, _)| *rank)?;
    let groups = best.values.into_iter().map(|(text, (tag, group))| Group {
        name: tag.as_str().map_or(text, str::to_owned),
        tag: tag.clone(),
        branches: group.into_iter().map(|at| branches[at].clone()).collect(),
    });
    let others = branches.iter().enumerate().filter(|(at, _)| !best.branches.contains(at));
    let others = others.map(|(_, branch)| branch.head().clone()).collect();
    Some(Tag { member, groups: groups.collect(), is_plain: flaws == [false; 4], others })
}

/// Whether `branch` requires the text `member`, and with `not` rules out each value that is listed.
fn takes_the_rest<'a>(
    index: &Index<'a>,
    branch: &Merged<'a>,
    member: &str,
    listed: &Candidate<'a>,
) -> bool {
    let mut ruled_out = BTreeSet::new();
    for not in branch.all("not") {
        for case in [not.list("anyOf"), vec![not]].concat() {
            let only_this = case.list("required").iter().all(|name| name.value == member);
            if let ([(name, schema)], true) = (&case.map("properties")[..], only_this)
                && *name == member
            {
                ruled_out.extend(schema.allowed().iter().map(|value| value.value.to_string()));
            }
        }
    }
    listed.values.iter().all(|(text, (value, _))| value.is_string() && ruled_out.contains(text))
        && branch.declarations(index).get(member).is_some_and(|tag| {
            tag.required && tag.schemas.iter().any(|schema| schema.value["type"] == "string")
        })
}
