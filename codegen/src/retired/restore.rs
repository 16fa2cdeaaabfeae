//! Puts what an older contract had back into the model of a newer one.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use crate::load::MAX_DEPTH;
use crate::model::{
    Choice, Contract, Deprecation, Form, Kind, Listed, Member, Place, Shape, TypeDef, Union,
};

/// Something that was put back.
pub(super) struct Lost {
    /// As the diff names it. An inline type has none, since it goes with its owner.
    pub(super) location: Option<String>,
    /// Where it and its owner are written.
    pub(super) places: Vec<Place>,
}

/// Adds to `contract` what only `old` has, unless its Rust name now means something else. Gives
/// what it added, by Rust path.
pub(super) fn restore(
    contract: &mut Contract,
    old: &Contract,
    revision: &str,
) -> BTreeMap<String, Lost> {
    let removed = Some(Deprecation::RemovedIn(revision.to_owned()));
    let mut lost = BTreeMap::new();
    let mut note = |path: String, location: Option<String>, places: &[&Place]| {
        lost.insert(path, Lost { location, places: places.iter().copied().cloned().collect() });
    };
    for (name, def) in &old.types {
        if !contract.types.contains_key(name) {
            contract
                .types
                .insert(name.clone(), TypeDef { deprecated: removed.clone(), ..def.clone() });
            contract
                .definitions
                .extend(old.definitions.get(name).map(|it| (name.clone(), it.clone())));
            note(format!("types::{name}"), (!def.inline).then(|| def.label.clone()), &[&def.place]);
        }
    }
    for (name, def) in &old.types {
        let Some(mut kind) = contract.types.get(name).map(|now| now.kind.clone()) else { continue };
        let added = match (&mut kind, &def.kind) {
            (Kind::Object(now), Kind::Object(before)) => members(contract, now, before, &removed),
            (Kind::Enum(now), Kind::Enum(before)) => values(now, before, &removed),
            (Kind::Codes(now), Kind::Codes(before)) => values(now, before, &removed),
            (Kind::Union(now), Kind::Union(before)) => variants(contract, now, before, &removed),
            _ => Vec::new(),
        };
        for (wire, rust) in added {
            note(
                format!("types::{name}::{rust}"),
                Some(format!("{}.{wire}", def.label)),
                &[&def.place],
            );
        }
        contract.types.entry(name.clone()).and_modify(|now| now.kind = kind);
    }
    for (name, method) in &old.methods {
        if let Some(now) = contract.methods.get_mut(name) {
            now.exact = now.exact.take().or_else(|| method.exact.clone());
        } else if contract.methods.values().all(|other| other.rust != method.rust) {
            contract.methods.entry(name.clone()).or_insert(method.clone()).deprecated =
                removed.clone();
            note(format!("methods::{}", method.rust), Some(name.clone()), &[&method.place]);
        }
    }
    for (name, error) in &old.errors {
        if !contract.errors.contains_key(name) {
            contract.errors.entry(name.clone()).or_insert(error.clone()).deprecated =
                removed.clone();
            note(format!("errors::{name}"), Some(format!("errors.{name}")), &[&error.place]);
        }
    }
    lost
}

/// The wire name and the Rust name of each part that a type got back.
type Added = Vec<(String, String)>;

fn members(
    contract: &Contract,
    now: &mut BTreeMap<String, Member>,
    before: &BTreeMap<String, Member>,
    removed: &Option<Deprecation>,
) -> Added {
    let mut added = Added::new();
    for (wire, member) in before {
        if now.contains_key(wire) || now.values().any(|other| other.rust == member.rust) {
            continue;
        }
        let placeholder = member.required.then(|| emptiest(contract, &member.shape, 0)).flatten();
        let required = placeholder.is_some();
        let deprecated = removed.clone();
        now.insert(wire.clone(), Member { required, deprecated, placeholder, ..member.clone() });
        added.push((wire.clone(), member.rust.clone()));
    }
    added
}

fn values<K: Ord + Clone + ToString>(
    now: &mut BTreeMap<K, Listed>,
    before: &BTreeMap<K, Listed>,
    removed: &Option<Deprecation>,
) -> Added {
    let mut added = Added::new();
    for (wire, value) in before {
        if !now.contains_key(wire) && now.values().all(|other| other.rust != value.rust) {
            now.insert(wire.clone(), Listed { deprecated: removed.clone(), ..value.clone() });
            added.push((wire.to_string(), value.rust.clone()));
        }
    }
    added
}

fn variants(
    contract: &Contract,
    now: &mut Union,
    before: &Union,
    removed: &Option<Deprecation>,
) -> Added {
    let mut added = Added::new();
    for (rust, variant) in before.variants.iter().filter(|_| now.choice == before.choice) {
        let has_its_tag = |member: &Member| member.fixed().is_none_or(|tag| *tag == variant.tag);
        let still_fits = match (&now.choice, contract.kind(&variant.shape)) {
            (Choice::Tag(by), Some(Kind::Object(members))) => {
                members.get(by).is_none_or(has_its_tag)
            }
            _ => true,
        };
        let is_there = now
            .variants
            .iter()
            .any(|(name, other)| name == rust || !other.tag.is_null() && other.tag == variant.tag);
        if still_fits && !is_there {
            now.variants.entry(rust.clone()).or_insert(variant.clone()).deprecated =
                removed.clone();
            added.push((variant.wire(rust), rust.clone()));
        }
    }
    added
}

/// The value of `shape` that says the least, if it has one of a finite size.
fn emptiest(contract: &Contract, shape: &Shape, depth: usize) -> Option<Value> {
    let inner = |shape: &Shape| emptiest(contract, shape, depth + 1);
    Some(match (&shape.form, contract.kind(shape)) {
        _ if depth > MAX_DEPTH => return None,
        _ if shape.nullable => Value::Null,
        _ if shape.rules.contains_key("const") => shape.rules.get("const")?.clone(),
        (Form::Boolean, _) => false.into(),
        (Form::Number, _) => 0.0.into(),
        (Form::Integer, _) | (_, Some(Kind::Codes(_))) => 0.into(),
        (Form::String, _) | (_, Some(Kind::Enum(_))) => "".into(),
        (Form::Array(_), _) => Value::Array(Vec::new()),
        (Form::Map(_), _) => Value::Object(Map::new()),
        (_, Some(Kind::Object(members))) => (members.iter())
            .filter(|(_, member)| member.required && member.placeholder.is_none())
            .map(|(wire, member)| Some((wire, inner(&member.shape)?)))
            .collect::<Option<_>>()?,
        (_, Some(Kind::Tuple { items, .. })) => items
            .iter()
            .filter(|it| it.required)
            .map(|it| inner(&it.shape))
            .collect::<Option<_>>()?,
        (_, Some(Kind::Union(Union { choice: Choice::Tag(by), .. }))) => {
            Value::from_iter([(by, "")])
        }
        (_, Some(Kind::Union(union))) => {
            inner(&union.variants.values().find(|it| !it.boxed)?.shape)?
        }
        _ => Value::Null,
    })
}
