//! Gives recursive types a finite size. Optional members are always boxed, so that a new cycle
//! through one changes nothing; what is left to settle here is unions and required members.

use std::collections::{BTreeMap, BTreeSet};

use crate::model::{Contract, Kind, Shape, TypeDef};

/// The types that a value of `def` holds in place.
fn held(def: &TypeDef) -> BTreeSet<&str> {
    match &def.kind {
        Kind::Union(union) => (union.variants.values())
            .filter(|variant| !variant.boxed)
            .filter_map(|variant| variant.shape.name())
            .collect(),
        other => (other.members().into_iter())
            .filter(|member| member.required && !member.shape.nullable && !member.closes_a_cycle)
            .filter_map(|member| member.shape.name())
            .collect(),
    }
}

/// The types that hold a cycle, each with those of them that it holds.
fn unsized_types(contract: &Contract) -> BTreeMap<&str, BTreeSet<&str>> {
    let mut open: BTreeMap<_, _> =
        contract.types.iter().map(|(name, def)| (name.as_str(), held(def))).collect();
    let mut holders = BTreeMap::<&str, Vec<&str>>::new();
    for (holder, inner) in &open {
        for name in inner {
            holders.entry(name).or_default().push(holder);
        }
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
    let mut pending = vec![from];
    let mut seen = BTreeSet::new();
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

/// Each mark of `def` that puts a value in a box, with the value's shape.
fn marks(def: &mut TypeDef) -> Vec<(&mut bool, &Shape)> {
    let members: Vec<_> = match &mut def.kind {
        Kind::Union(union) => {
            return union.variants.values_mut().map(|it| (&mut it.boxed, &it.shape)).collect();
        }
        Kind::Object(members) => members.values_mut().collect(),
        Kind::Tuple { items, .. } => items.iter_mut().collect(),
        _ => Vec::new(),
    };
    members.into_iter().map(|member| (&mut member.closes_a_cycle, &member.shape)).collect()
}

/// Boxes the variants that lead back to their union, and then the members of any cycle that is left.
pub(crate) fn break_cycles(contract: &mut Contract) {
    for (boxed, _) in contract.types.values_mut().flat_map(marks) {
        *boxed = false;
    }
    for in_unions in [true, false] {
        let graph = unsized_types(contract);
        let mut cyclic = BTreeMap::new();
        for (name, inner) in &graph {
            let kind = contract.types.get(*name).map(|def| &def.kind);
            if matches!(kind, Some(Kind::Union(_))) == in_unions {
                let back = inner.iter().filter(|payload| reaches(&graph, payload, name));
                cyclic.insert(
                    name.to_string(),
                    back.map(ToString::to_string).collect::<BTreeSet<_>>(),
                );
            }
        }
        for (name, back) in cyclic {
            for (boxed, shape) in contract.types.get_mut(&name).into_iter().flat_map(marks) {
                *boxed = shape.name().is_some_and(|payload| back.contains(payload));
            }
        }
    }
}
