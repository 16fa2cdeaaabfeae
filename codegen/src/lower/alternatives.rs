//! Decides what tells the branches of a `oneOf` or `anyOf` apart: a tag if there is one, else the
//! JSON type, and among values of one type the best fit.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::enums::title;
use super::lowering::{Group, Job, Lowering};
use super::merged::{Merged, stated_kinds};
use super::node::{ENUM_NAMES, Node};
use super::refs::Naming;
use super::rules::{canonical, sorted};
use super::shapes::{scalar, under};
use super::tags::{self, Tag};
use super::unions::name_by_content;
use crate::load::MAX_DEPTH;
use crate::model::{Choice, Form, Place, Rules, Shape};

/// Unions within one union may have this many branches in all.
const MAX_NESTED_BRANCHES: usize = 4096;

/// A branch, and the schemas with no union and one JSON type that it comes down to.
struct Branch<'a> {
    whole: Merged<'a>,
    leaves: Vec<Merged<'a>>,
}

impl Branch<'_> {
    fn kinds(&self) -> BTreeSet<Option<&'static str>> {
        self.leaves.iter().map(Merged::kind).collect()
    }
}

impl<'a> Lowering<'a> {
    pub(super) fn alternatives(&mut self, schema: &Merged<'a>, naming: &Naming) -> Shape {
        let mut branches = Vec::new();
        let mut nullable = false;
        let mut states_null = false;
        let mut budget = MAX_NESTED_BRANCHES;
        for whole in schema.branches(self.index(), naming) {
            let mut leaves = Vec::new();
            if self.leaves(&whole, naming, &mut Vec::new(), &mut budget, &mut leaves).is_none() {
                let why = format!("its unions nest to more than {MAX_NESTED_BRANCHES} branches");
                return self.kept_whole(schema, &why);
            }
            let allows_null = |it: &Merged<'_>| it.kinds().is_some_and(|it| it.contains("null"));
            let leaves_it_open = whole.parts().all(|part| stated_kinds(part).is_none());
            nullable |= leaves.iter().any(allows_null) || leaves_it_open && allows_null(schema);
            nullable |= whole.head().is_nullable();
            states_null |= stated_kinds(whole.head()).is_some_and(|kinds| kinds.contains("null"));
            leaves.retain(|leaf| leaf.kind().is_some() || leaf.kinds().is_none());
            states_null |= leaves.is_empty();
            if !leaves.is_empty() {
                branches.push(Branch { whole, leaves });
            }
        }
        let rules = if schema.has_bare_branches() {
            schema.rules(self.index(), &["discriminator"])
        } else {
            Rules::new()
        };
        let wholes: Vec<_> = branches.iter().map(|branch| branch.whole.clone()).collect();
        let kinds: BTreeSet<_> = branches.iter().flat_map(Branch::kinds).collect();
        let tag = (kinds == [Some("object")].into())
            .then(|| tags::find(self.index(), schema.head(), &wholes))
            .flatten();
        let lists_strings = |only: &Node<'_>| {
            !only.allowed().is_empty() && stated_kinds(only) == Some(["string"].into())
        };
        let head = schema.head();
        let shape = match (&wholes[..], tag) {
            ([], _) if nullable => Shape::plain(Form::Null),
            ([], _) => self.kept_whole(schema, "it allows no value"),
            ([only], _) if lists_strings(only.head()) => {
                self.enqueue(naming, head, Job::Enum(wholes, rules))
            }
            // A lone tagged branch stays a union, so that a second one can be added.
            ([_], Some(tag)) if tag.is_plain && !states_null => {
                self.tagged(head, tag, rules, naming)
            }
            ([only], _) => under(self.payload(only, naming), rules),
            _ if kinds.contains(&None) => self.kept_whole(schema, "a branch allows any JSON type"),
            (_, Some(tag)) => self.tagged(head, tag, rules, naming),
            (_, None) => self.by_kind(head, branches, rules, naming),
        };
        Shape { nullable: nullable && !matches!(shape.form, Form::Any | Form::Null), ..shape }
    }

    /// Adds the leaves of `branch` to `found`, unless that takes more than the `budget`.
    fn leaves(
        &self,
        branch: &Merged<'a>,
        naming: &Naming,
        around: &mut Vec<Place>,
        budget: &mut usize,
        found: &mut Vec<Merged<'a>>,
    ) -> Option<()> {
        let kinds = branch.kinds();
        if !branch.is_a_union() {
            match kinds.filter(|_| branch.kind().is_none()) {
                Some(kinds) => found.extend(kinds.iter().map(|kind| branch.narrowed_to(kind))),
                None => found.push(branch.clone()),
            }
        // A union that is its own branch gains nothing by it.
        } else if branch.alone().is_none_or(|head| !around.contains(&head.place)) {
            around.push(branch.head().place.clone());
            for inner in branch.branches(self.index(), naming) {
                *budget = budget.checked_sub(1).filter(|_| around.len() <= MAX_DEPTH)?;
                self.leaves(&inner, naming, around, budget, found)?;
            }
            around.pop();
        }
        Some(())
    }

    /// The shape of one branch, without null.
    pub(super) fn payload(&mut self, branch: &Merged<'a>, naming: &Naming) -> Shape {
        let naming = naming.copy_if(branch.is_a_copy());
        let shape = match branch.alone() {
            Some(node) => self.shape(node, &naming),
            None => self.merged(branch, &naming),
        };
        Shape { nullable: false, ..shape }
    }

    fn tagged(
        &mut self,
        head: &Node<'a>,
        tag: Tag<'a>,
        mut rules: Rules,
        naming: &Naming,
    ) -> Shape {
        if !tag.others.is_empty() {
            let others = tag.others.iter().map(|other| canonical(self.index(), other));
            rules.insert("anyOf".to_owned(), sorted(others.collect()));
        }
        self.enqueue(
            naming,
            head,
            Job::Union(Choice::Tag(tag.member.to_owned()), tag.groups, rules),
        )
    }

    fn by_kind(
        &mut self,
        head: &Node<'a>,
        branches: Vec<Branch<'a>>,
        rules: Rules,
        naming: &Naming,
    ) -> Shape {
        let mut sharing = BTreeMap::<_, usize>::new();
        for kind in branches.iter().flat_map(Branch::kinds) {
            *sharing.entry(kind).or_default() += 1;
        }
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for branch in branches {
            match Vec::from_iter(branch.kinds())[..] {
                [kind] if sharing.get(&kind) == Some(&1) => {
                    groups.entry(kind).or_default().push(branch.whole);
                }
                _ => {
                    for leaf in branch.leaves {
                        groups.entry(leaf.kind()).or_default().push(leaf);
                    }
                }
            }
        }
        let groups = groups.into_iter().map(|(kind, branches)| Group {
            name: kind.unwrap_or_default().to_owned(),
            tag: Value::Null,
            branches,
        });
        match &groups.collect::<Vec<_>>()[..] {
            [only] => self.of_one_kind(head, &only.branches, rules, naming),
            several => {
                self.enqueue(naming, head, Job::Union(Choice::JsonKind, several.to_vec(), rules))
            }
        }
    }

    /// The shape of `branches`, which have one JSON type.
    pub(super) fn of_one_kind(
        &mut self,
        head: &Node<'a>,
        branches: &[Merged<'a>],
        mut rules: Rules,
        naming: &Naming,
    ) -> Shape {
        // In one order, however the contract has them, and a repeated one only once.
        let mut keyed: Vec<_> =
            (branches.iter()).map(|it| (canonical(self.index(), it.head()), it.clone())).collect();
        keyed.sort_by_cached_key(|(facts, _)| facts.to_string());
        keyed.dedup_by(|left, right| {
            left.0 == right.0 && left.1.alone().and(right.1.alone()).is_some()
        });
        let (facts, branches): (Vec<_>, Vec<_>) = keyed.into_iter().unzip();
        let values: Vec<_> = branches.iter().filter_map(Merged::values).flatten().collect();
        let is_named = head.has(ENUM_NAMES)
            || values.iter().any(|(_, holder)| holder.has(ENUM_NAMES) || title(holder).is_some());
        let lists = |fits: fn(&Value) -> bool| values.iter().any(|(value, _)| fits(value.value));
        let kind = branches.first().and_then(Merged::kind).unwrap_or("object");
        let job = match (&branches[..], kind) {
            ([only], _) => return under(self.payload(only, naming), rules),
            (_, "string") if lists(Value::is_string) => Job::Enum(branches, rules),
            (_, "integer") if lists(Value::is_i64) && is_named => Job::Enum(branches, rules),
            (_, "object" | "array") => match tags::find(self.index(), head, &branches) {
                Some(tag) if kind == "object" => return self.tagged(head, tag, rules, naming),
                _ => {
                    if let Some(stated) = head.get("discriminator") {
                        let note = "this is not followed, since a branch is no `$ref` to an object, or a mapping leads to no branch";
                        self.note(&stated.place, note.to_owned());
                    }
                    Job::Union(Choice::BestFit, name_by_content(self.index(), branches), rules)
                }
            },
            _ => {
                let listed = values.iter().map(|(value, _)| value.value.clone()).collect();
                if branches.iter().all(|branch| branch.values().is_some()) {
                    rules.insert("enum".to_owned(), sorted(listed))
                } else {
                    rules.insert("anyOf".to_owned(), Value::Array(facts))
                };
                return under(Shape::plain(scalar(kind)), rules);
            }
        };
        self.enqueue(naming, head, job)
    }
}
