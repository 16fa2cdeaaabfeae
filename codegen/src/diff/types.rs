//! Compares types. Each pair is visited once, however often it is referred to.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::discriminant;

use super::change::Effect::{Harmless, Narrows, Shifts, Widens};
use super::change::{Change, Pair, Site, Subject, pairs};
use super::keywords;
use super::rules::{self, Level};
use super::untagged;
use crate::model::{Choice, Contract, Form, Kind, Listed, Member, Shape, TypeDef, Union};

pub(super) struct Comparison<'c> {
    pub(super) old: &'c Contract,
    pub(super) new: &'c Contract,
    pub(super) found: Vec<(Site, Change)>,
    renamed: BTreeMap<&'c str, &'c str>,
    pending: Vec<(&'c str, &'c str)>,
    definition_changes: BTreeMap<&'c str, Vec<Change>>,
}

fn describe(shape: &Shape) -> String {
    match &shape.form {
        Form::Array(items) => format!("array of {}", describe(items)),
        Form::Map(values) => format!("map of {}", describe(values)),
        Form::Named(name) => name.clone(),
        scalar => format!("{scalar:?}").to_lowercase(),
    }
}

fn describe_kind(kind: &Kind) -> String {
    match kind {
        Kind::Object(_) => "object".to_owned(),
        Kind::Enum(_) => "enum of strings".to_owned(),
        Kind::Codes(_) => "enum of integers".to_owned(),
        Kind::Alias(shape) => describe(shape),
        Kind::Tuple { items, rest } => {
            let required = items.iter().filter(|item| item.required).count();
            let more = if rest.is_some() { " and more" } else { "" };
            format!("tuple of {} items{more}, {required} required", items.len())
        }
        Kind::Union(union) => match &union.choice {
            Choice::Tag(by) | Choice::Sibling { by, .. } => format!("union by {by}"),
            Choice::JsonKind => "union by JSON type".to_owned(),
            Choice::BestFit => "union with no tag".to_owned(),
        },
    }
}

impl<'c> Comparison<'c> {
    pub(super) fn new(old: &'c Contract, new: &'c Contract) -> Self {
        let kept = old.types.keys().filter(|name| new.types.contains_key(*name));
        Self {
            old,
            new,
            found: Vec::new(),
            renamed: BTreeMap::new(),
            pending: kept.map(|name| (name.as_str(), name.as_str())).collect(),
            definition_changes: BTreeMap::new(),
        }
    }

    pub(super) fn report(&mut self, site: &Site, changes: impl IntoIterator<Item = Change>) {
        self.found.extend(changes.into_iter().map(|change| (site.clone(), change)));
    }

    pub(super) fn types(&mut self) {
        while let Some((old_name, new_name)) = self.pending.pop() {
            let Some((old, new)) = self.old.types.get(old_name).zip(self.new.types.get(new_name))
            else {
                continue;
            };
            let site = Site {
                subject: Subject::Type(new_name.into()),
                location: new.label.clone(),
                place: new.place.clone(),
            };
            if old_name != new_name {
                self.report(
                    &site,
                    [Change::new(rules::TYPE_RENAMED, Harmless).was(old_name).now(new_name)],
                );
            }
            self.type_def(&site, new_name, old, new);
        }
        let new_names: BTreeSet<_> = self.renamed.values().copied().collect();
        for (name, pair) in pairs(&self.old.types, &self.new.types) {
            let (def, change) = match pair {
                Pair::Removed(def) if !def.inline && !self.renamed.contains_key(name.as_str()) => {
                    (def, Change::new(rules::TYPE_REMOVED, Harmless).gone_from(&def.place))
                }
                Pair::Added(def) if !def.inline && !new_names.contains(name.as_str()) => {
                    (def, Change::new(rules::TYPE_ADDED, Harmless))
                }
                _ => continue,
            };
            let site = Site {
                subject: Subject::Type(name.clone()),
                location: def.label.clone(),
                place: def.place.clone(),
            };
            self.report(&site, [change]);
        }
    }

    fn type_def(&mut self, site: &Site, name: &'c str, old: &'c TypeDef, new: &'c TypeDef) {
        match (&old.kind, &new.kind) {
            (Kind::Object(before), Kind::Object(after)) => {
                let closed = [old, new].map(|def| def.rules.contains_key("additionalProperties"));
                self.members(site, before, after, closed);
            }
            (Kind::Tuple { items: before, rest: old_rest }, Kind::Tuple { items: after, rest })
                if describe_kind(&old.kind) == describe_kind(&new.kind) =>
            {
                let items = before.iter().zip(after).map(|(a, b)| (&a.shape, &b.shape, &*b.rust));
                for (before, after, at) in
                    items.chain(old_rest.iter().zip(rest).map(|(a, b)| (a, b, "")))
                {
                    let changes = self.shapes(before, after).into_iter();
                    self.report(site, changes.map(|change| change.under(&format!("[{at}]"))));
                }
            }
            (Kind::Enum(before), Kind::Enum(after)) => self.report(site, values(before, after)),
            (Kind::Codes(before), Kind::Codes(after)) => self.report(site, values(before, after)),
            (Kind::Union(before), Kind::Union(after)) if before.choice == after.choice => {
                self.variants(site, before, after)
            }
            (Kind::Alias(_), Kind::Alias(_)) => {}
            (before, after) => {
                let rule = if matches!((before, after), (Kind::Union(_), Kind::Union(_))) {
                    rules::TAG_CHANGED
                } else {
                    rules::TYPE_CHANGED
                };
                return self.report(
                    site,
                    [Change::new(rule, Shifts)
                        .was(describe_kind(before))
                        .now(describe_kind(after))],
                );
            }
        }
        let mut changes = self.definition(name);
        changes.extend(Change::of_deprecation(&old.deprecated, &new.deprecated));
        self.report(site, changes.into_iter().chain(keywords::compare(&old.rules, &new.rules)));
    }

    fn members(
        &mut self,
        owner: &Site,
        old: &'c BTreeMap<String, Member>,
        new: &'c BTreeMap<String, Member>,
        [was_closed, is_closed]: [bool; 2],
    ) {
        for (name, pair) in pairs(old, new) {
            let place = pair.latest().place.clone();
            let changes = match pair {
                Pair::Removed(member) => {
                    let effect = match (member.required, is_closed) {
                        (true, true) => Shifts,
                        (true, false) => Widens,
                        (false, true) => Narrows,
                        // A new reader passes over it, as it does any member that it does not know.
                        (false, false) => Harmless,
                    };
                    let change =
                        Change::new(rules::MEMBER_REMOVED, effect).with_types([&member.shape]);
                    vec![change.was(describe(&member.shape)).gone_from(&member.place)]
                }
                Pair::Added(member) => {
                    let change = match (member.required, was_closed) {
                        (true, _) => Change::new(rules::REQUIRED_MEMBER_ADDED, Narrows),
                        (false, true) => Change::new(rules::CLOSED_MEMBER_ADDED, Widens),
                        (false, false) => Change::new(rules::MEMBER_ADDED, Harmless),
                    };
                    vec![change.now(describe(&member.shape)).with_types([&member.shape])]
                }
                Pair::Kept(before, after) => self.member(before, after),
            };
            self.report(
                &Site { location: format!("{}.{name}", owner.location), place, ..owner.clone() },
                changes,
            );
        }
    }

    fn member(&mut self, old: &'c Member, new: &'c Member) -> Vec<Change> {
        let mut changes = self.shapes(&old.shape, &new.shape);
        match (old.required, new.required, old.fixed(), new.fixed()) {
            (false, true, ..) => changes
                .push(Change::new(rules::MADE_REQUIRED, Narrows).was("optional").now("required")),
            (true, false, ..) => changes
                .push(Change::new(rules::MADE_OPTIONAL, Widens).was("required").now("optional")),
            (_, _, Some(value), None)
                if changes.iter().all(|it| it.rule.level < Level::Breaking) =>
            {
                changes.retain(|it| it.old != Some(format!("const: {value}")));
                changes.push(Change::new(rules::TAG_CHANGED, Widens).was(value))
            }
            _ => {}
        }
        changes.extend(respelled(&old.rust, &new.rust));
        changes.extend(Change::of_deprecation(&old.deprecated, &new.deprecated));
        changes
    }

    fn variants(&mut self, site: &Site, old: &'c Union, new: &'c Union) {
        let renamed = match new.choice {
            Choice::BestFit => untagged::renamed((self.old, old), (self.new, new)),
            _ => BTreeMap::new(),
        };
        let by_tag = |union: &'c Union| -> BTreeMap<_, _> {
            let latest = |name: &'c str| renamed.get(name).copied().unwrap_or(name);
            let variants = union.variants.iter();
            variants.map(|(name, variant)| (variant.wire(latest(name)), (name, variant))).collect()
        };
        for (tag, pair) in pairs(&by_tag(old), &by_tag(new)) {
            let (_, variant) = pair.latest();
            let whole = |rule, effect| Change::new(rule, effect).with_types([&variant.shape]);
            let changes = match pair {
                Pair::Removed(_) => {
                    vec![whole(rules::VARIANT_REMOVED, Narrows).was(tag).gone_from(&variant.place)]
                }
                // Only a tag lets an old reader keep what it does not know.
                Pair::Added(_)
                    if matches!(new.choice, Choice::JsonKind | Choice::BestFit)
                        || old.has_text_tags() != new.has_text_tags() =>
                {
                    vec![whole(rules::TYPE_CHANGED, Widens).now(format!("also {tag}"))]
                }
                Pair::Added(_) => vec![whole(rules::VARIANT_ADDED, Widens).now(tag)],
                Pair::Kept((old_name, before), (new_name, after)) => {
                    let spelled =
                        |name, boxed| format!("{name}{}", if boxed { ", boxed" } else { "" });
                    let mut changes = self.shapes(&before.shape, &after.shape);
                    changes.extend(respelled(
                        &spelled(old_name, before.boxed),
                        &spelled(new_name, after.boxed),
                    ));
                    changes.extend(Change::of_deprecation(&before.deprecated, &after.deprecated));
                    changes
                }
            };
            let step = format!(".{tag}");
            self.report(
                site,
                changes.into_iter().map(|change| change.under(&step).at(&variant.place)),
            );
        }
    }

    fn definition(&mut self, name: &'c str) -> Vec<Change> {
        if !self.definition_changes.contains_key(name) {
            let both = self.old.definitions.get(name).zip(self.new.definitions.get(name));
            let changes = both.map(|(old, new)| self.shapes(old, new)).unwrap_or_default();
            self.definition_changes.insert(name, changes);
        }
        self.definition_changes.get(name).cloned().unwrap_or_default()
    }

    /// Whether the type `new` is the type `old`, perhaps under another name.
    pub(super) fn same_type(&mut self, old: &'c str, new: &'c str) -> bool {
        let is_a_rename = !self.new.types.contains_key(old) && !self.old.types.contains_key(new);
        if is_a_rename && !self.renamed.contains_key(old) {
            self.renamed.insert(old, new);
            self.pending.push((old, new));
        }
        old == new || self.renamed.get(old) == Some(&new)
    }

    pub(super) fn shapes(&mut self, old: &'c Shape, new: &'c Shape) -> Vec<Change> {
        let mut changes = keywords::compare(&old.rules, &new.rules);
        match (&old.form, &new.form) {
            (Form::Array(before), Form::Array(after)) => {
                changes.extend(
                    self.shapes(before, after).into_iter().map(|change| change.under("[]")),
                );
            }
            (Form::Map(before), Form::Map(after)) => {
                changes.extend(
                    self.shapes(before, after).into_iter().map(|change| change.under("{}")),
                );
            }
            (Form::Named(before), Form::Named(after)) if self.same_type(before, after) => {}
            (before, after)
                if discriminant(before) == discriminant(after) && old.name().is_none() => {}
            _ => {
                let change = self.retyped(old, new).was(describe(old)).now(describe(new));
                changes = vec![change.with_types([old, new])];
            }
        }
        match (old.nullable, new.nullable) {
            (false, true) => changes.push(
                Change::new(rules::NULL_ALLOWED, Widens).was("never null").now("may be null"),
            ),
            (true, false) => changes.push(
                Change::new(rules::NULL_FORBIDDEN, Narrows).was("may be null").now("never null"),
            ),
            _ => {}
        }
        if let Some(origin) =
            new.origin.as_deref().filter(|_| !changes.is_empty() && old.origin == new.origin)
        {
            let inherited = self.definition(origin);
            let facts =
                |it: &Change| (it.rule.id, it.suffix.clone(), it.old.clone(), it.new.clone());
            changes.retain(|change| inherited.iter().all(|other| facts(other) != facts(change)));
        }
        changes
    }

    fn retyped(&self, old: &Shape, new: &Shape) -> Change {
        let lists = |contract: &Contract, listed: &Shape, free: &Shape| {
            let kind = listed.name().and_then(|name| contract.types.get(name)).map(|def| &def.kind);
            matches!(
                (kind, &free.form),
                (Some(Kind::Enum(_)), Form::String) | (Some(Kind::Codes(_)), Form::Integer)
            )
        };
        match (&old.form, &new.form) {
            _ if lists(self.new, new, old) => Change::new(rules::ENUM_IMPOSED, Narrows),
            _ if lists(self.old, old, new) => Change::new(rules::TYPE_CHANGED, Widens),
            (Form::Integer, Form::Number) | (_, Form::Any) => {
                Change::new(rules::TYPE_CHANGED, Widens)
            }
            (Form::Number, Form::Integer) | (Form::Any, _) => {
                Change::new(rules::TYPE_CHANGED, Narrows)
            }
            _ => Change::new(rules::TYPE_CHANGED, Shifts),
        }
    }
}

pub(super) fn respelled(old: &str, new: &str) -> Option<Change> {
    (old != new).then(|| Change::new(rules::RUST_CHANGED, Harmless).was(old).now(new))
}

/// Each value is a location of its own, so that an allow file accepts that one and no other.
fn values<K: Ord + ToString>(old: &BTreeMap<K, Listed>, new: &BTreeMap<K, Listed>) -> Vec<Change> {
    let changes = pairs(old, new).flat_map(|(value, pair)| {
        let value = value.to_string();
        let place = &pair.latest().place;
        let changes = match pair {
            Pair::Removed(_) => [
                Some(Change::new(rules::ENUM_VALUE_REMOVED, Narrows).was(&value).gone_from(place)),
                None,
            ],
            Pair::Added(_) => {
                [Some(Change::new(rules::ENUM_VALUE_ADDED, Widens).now(&value)), None]
            }
            Pair::Kept(before, after) => [
                respelled(&before.rust, &after.rust),
                Change::of_deprecation(&before.deprecated, &after.deprecated),
            ],
        };
        changes.into_iter().flatten().map(move |it| it.under(&format!(".{value}")).at(place))
    });
    changes.collect()
}
