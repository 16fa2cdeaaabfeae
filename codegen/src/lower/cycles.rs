//! Gives recursive types a finite size. Optional members are always boxed, so that a new cycle
//! through one changes nothing; what is left to settle here is unions and required members.

use std::collections::{BTreeMap, BTreeSet};

use crate::error::Result;
use crate::model::{Contract, Kind, TypeDef};

/// The types that a value of `def` holds in place.
fn held(def: &TypeDef) -> BTreeSet<&str> {
    match &def.kind {
        Kind::Object(members) => (members.values())
            .filter(|member| member.required && !member.shape.nullable)
            .filter_map(|member| member.shape.name())
            .collect(),
        Kind::Union(union) => (union.variants.values())
            .filter(|variant| !variant.boxed)
            .filter_map(|variant| variant.shape.name())
            .collect(),
        _ => BTreeSet::new(),
    }
}

/// The types that hold a cycle, each with those of them that it holds.
fn unsized_types(contract: &Contract) -> BTreeMap<&str, BTreeSet<&str>> {
    let mut open: BTreeMap<_, _> =
        contract.types.iter().map(|(name, def)| (name.as_str(), held(def))).collect();
    let mut holders = BTreeMap::<&str, Vec<&str>>::new();
    for (holder, inner) in &open {
        inner.iter().for_each(|name| holders.entry(name).or_default().push(holder));
    }
    let mut sized: Vec<_> =
        open.iter().filter(|(_, inner)| inner.is_empty()).map(|(name, _)| *name).collect();
    while let Some(name) = sized.pop() {
        open.remove(name);
        for holder in holders.remove(name).unwrap_or_default() {
            if open.get_mut(holder).is_some_and(|inner| inner.remove(name) && inner.is_empty()) {
                sized.push(holder);
            }
        }
    }
    open
}

fn reaches(graph: &BTreeMap<&str, BTreeSet<&str>>, from: &str, to: &str) -> bool {
    let (mut pending, mut seen) = (vec![from], BTreeSet::new());
    while let Some(name) = pending.pop() {
        if name == to {
            return true;
        }
        if seen.insert(name) {
            pending.extend(graph.get(name).into_iter().flatten());
        }
    }
    false
}

pub(super) fn break_cycles(contract: &mut Contract) -> Result<()> {
    let graph = unsized_types(contract);
    let mut cyclic = BTreeSet::new();
    for (name, inner) in &graph {
        if contract.types.get(*name).is_some_and(|def| matches!(def.kind, Kind::Union(_))) {
            let back = inner.iter().filter(|payload| reaches(&graph, payload, name));
            cyclic.extend(back.map(|payload| (name.to_string(), payload.to_string())));
        }
    }
    for (name, def) in &mut contract.types {
        let Kind::Union(union) = &mut def.kind else { continue };
        for variant in union.variants.values_mut() {
            let edge = variant.shape.name().map(|payload| (name.clone(), payload.to_owned()));
            variant.boxed = edge.is_some_and(|edge| cyclic.contains(&edge));
        }
    }
    match unsized_types(contract).keys().find_map(|name| contract.types.get(*name)) {
        None => Ok(()),
        Some(def) => Err(def.place.error(
            format!(
                "the required members of `{}` lead into a cycle, so no message can hold it",
                def.label
            ),
            "make one member of the cycle optional",
        )),
    }
}
