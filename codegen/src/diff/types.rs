//! Compares types. Each pair is visited once, however often it is referred to.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::discriminant;

use super::change::Effect::{Harmless, Narrows, Shifts, Widens};
use super::change::{Change, Pair, Site, Subject, pairs};
use super::{keywords, rules};
use crate::model::{Choice, Contract, Form, Kind, Member, Place, Shape, TypeDef, Union};

pub(super) struct Comparison<'c> {
    pub(super) old: &'c Contract,
    pub(super) new: &'c Contract,
    /// Where a removal is reported, since what is gone has no place.
    pub(super) catalog: Place,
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
        Kind::Union(union) => match &union.choice {
            Choice::Tag(by) | Choice::Sibling { by, .. } => format!("union by {by}"),
            Choice::JsonKind => "union by JSON type".to_owned(),
        },
    }
}

impl<'c> Comparison<'c> {
    pub(super) fn new(old: &'c Contract, new: &'c Contract, catalog: Place) -> Self {
        let kept = old.types.keys().filter(|name| new.types.contains_key(*name));
        Self {
            old,
            new,
            catalog,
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
            let (def, place, change) = match pair {
                Pair::Removed(def) if !def.inline && !self.renamed.contains_key(name.as_str()) => {
                    (def, &self.catalog, Change::new(rules::TYPE_REMOVED, Harmless))
                }
                Pair::Added(def) if !def.inline && !new_names.contains(name.as_str()) => {
                    (def, &def.place, Change::new(rules::TYPE_ADDED, Harmless))
                }
                _ => continue,
            };
            let site = Site {
                subject: Subject::Type(name.clone()),
                location: def.label.clone(),
                place: place.clone(),
            };
            self.report(&site, [change]);
        }
    }

    fn type_def(&mut self, site: &Site, name: &'c str, old: &'c TypeDef, new: &'c TypeDef) {
        match (&old.kind, &new.kind) {
            (Kind::Object(before), Kind::Object(after)) => {
                let closed = old.rules.contains_key("additionalProperties");
                self.members(site, before, after, closed);
            }
            (Kind::Enum(before), Kind::Enum(after)) => self.report(site, values(before, after)),
            (Kind::Codes(before), Kind::Codes(after)) => self.report(site, values(before, after)),
            (Kind::Union(before), Kind::Union(after)) if before.choice == after.choice => {
                self.variants(site, before, after)
            }
            (Kind::Alias(_), Kind::Alias(_)) => {}
            (before, after) => {
                let rule = if discriminant(before) == discriminant(after) {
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
        let changes = self.definition(name);
        self.report(site, changes.into_iter().chain(keywords::compare(&old.rules, &new.rules)));
    }

    fn members(
        &mut self,
        owner: &Site,
        old: &'c BTreeMap<String, Member>,
        new: &'c BTreeMap<String, Member>,
        closed: bool,
    ) {
        for (name, pair) in pairs(old, new) {
            let changes = match pair {
                Pair::Removed(member) => {
                    let effect = if member.required { Widens } else { Narrows };
                    vec![Change::new(rules::MEMBER_REMOVED, effect).was(describe(&member.shape))]
                }
                Pair::Added(member) => {
                    let change = match (member.required, closed) {
                        (true, _) => Change::new(rules::REQUIRED_MEMBER_ADDED, Narrows),
                        (false, true) => Change::new(rules::CLOSED_MEMBER_ADDED, Widens),
                        (false, false) => Change::new(rules::MEMBER_ADDED, Harmless),
                    };
                    vec![change.now(describe(&member.shape))]
                }
                Pair::Kept(before, after) => self.member(before, after),
            };
            let place = new.get(name).map_or(&owner.place, |member| &member.place).clone();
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
            (_, _, Some(value), None) => {
                changes.push(Change::new(rules::TAG_CHANGED, Widens).was(value))
            }
            _ => {}
        }
        changes.extend(respelled(&old.rust, &new.rust));
        changes
    }

    fn variants(&mut self, site: &Site, old: &'c Union, new: &'c Union) {
        let by_tag = |union: &'c Union| -> BTreeMap<_, _> {
            let variants = union.variants.iter();
            variants.map(|(name, variant)| (variant.wire(name), (name, variant))).collect()
        };
        for (tag, pair) in pairs(&by_tag(old), &by_tag(new)) {
            let changes = match pair {
                Pair::Removed(_) => vec![Change::new(rules::VARIANT_REMOVED, Narrows).was(tag)],
                // Only a tag lets an old reader keep what it does not know.
                Pair::Added(_)
                    if new.choice == Choice::JsonKind
                        || old.has_text_tags() != new.has_text_tags() =>
                {
                    vec![Change::new(rules::TYPE_CHANGED, Widens).now(format!("also {tag}"))]
                }
                Pair::Added(_) => vec![Change::new(rules::VARIANT_ADDED, Widens).now(tag)],
                Pair::Kept((old_name, before), (new_name, after)) => {
                    let spelled =
                        |name, boxed| format!("{name}{}", if boxed { ", boxed" } else { "" });
                    let mut changes = self.shapes(&before.shape, &after.shape);
                    changes.extend(respelled(
                        &spelled(old_name, before.boxed),
                        &spelled(new_name, after.boxed),
                    ));
                    changes
                }
            };
            self.report(site, changes.into_iter().map(|change| change.under(&format!(".{tag}"))));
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
            _ => changes = vec![self.retyped(old, new).was(describe(old)).now(describe(new))],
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
            changes.retain(|change| !inherited.contains(change));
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
fn values<K: Ord + ToString>(old: &BTreeMap<K, String>, new: &BTreeMap<K, String>) -> Vec<Change> {
    let changes = pairs(old, new).filter_map(|(value, pair)| {
        let value = value.to_string();
        let change = match pair {
            Pair::Removed(_) => Change::new(rules::ENUM_VALUE_REMOVED, Narrows).was(&value),
            Pair::Added(_) => Change::new(rules::ENUM_VALUE_ADDED, Widens).now(&value),
            Pair::Kept(before, after) => respelled(before, after)?,
        };
        Some(change.under(&format!(".{value}")))
    });
    changes.collect()
}
