//! Finds the variants of an untagged union again. Their names come from their members, and change with them.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use crate::model::{Contract, Kind, Union};

/// Pairing takes the square of this.
const MAX_CHANGED_VARIANTS: usize = 256;

/// The members of each variant of `union` whose name `other` lacks.
fn changed<'c>(
    (contract, union): (&'c Contract, &'c Union),
    other: &Union,
) -> Vec<(&'c str, BTreeSet<&'c str>)> {
    let changed = union.variants.iter().filter(|(name, _)| !other.variants.contains_key(*name));
    let objects = changed.filter_map(|(name, variant)| {
        let definition = contract.types.get(variant.shape.name()?).filter(|it| it.inline)?;
        let Kind::Object(members) = &definition.kind else { return None };
        Some((&**name, members.keys().map(String::as_str).collect()))
    });
    objects.take(MAX_CHANGED_VARIANTS).collect()
}

/// The new name of each old variant that has one: those with the most members in common pair first.
pub(super) fn renamed<'c>(
    old: (&'c Contract, &'c Union),
    new: (&'c Contract, &'c Union),
) -> BTreeMap<&'c str, &'c str> {
    let gone = changed(old, new.1);
    let added = changed(new, old.1);
    let mut pairs = Vec::new();
    for (old_name, before) in &gone {
        for (new_name, after) in &added {
            let common = before.intersection(after).count();
            let differing = before.symmetric_difference(after).count();
            if common >= differing {
                pairs.push((Reverse(common), differing, *old_name, *new_name));
            }
        }
    }
    pairs.sort();
    let mut renamed = BTreeMap::new();
    let mut taken = BTreeSet::new();
    for (_, _, old_name, new_name) in pairs {
        if !renamed.contains_key(old_name) && taken.insert(new_name) {
            renamed.insert(old_name, new_name);
        }
    }
    renamed
}
