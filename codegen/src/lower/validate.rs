//! Finds what makes a schema invalid, so that the rest of the lowering can take each as it comes.

use std::collections::BTreeSet;

use super::merged::JSON_TYPES;
use super::node::{ENUM_NAMES, Node, RUST_NAME};
use super::refs::{Index, is_metaschema};
use super::rules::{HOLDS_A_LIST, HOLDS_A_SCHEMA, HOLDS_BY_NAME};
use crate::error::Faults;
use crate::model::Place;

/// Notes the faults of `start` and of every schema that it leads to, but for those `seen`.
pub(super) fn schema<'a>(
    index: &Index<'a>,
    start: &Node<'a>,
    seen: &mut BTreeSet<Place>,
    faults: &mut Faults,
) {
    let mut pending = vec![start.clone()];
    while let Some(node) = pending.pop() {
        if !seen.insert(node.place.clone()) {
            continue;
        }
        let Some(keywords) = node.value.as_object() else {
            if !node.value.is_boolean() {
                faults.add(node.unexpected("a schema"));
            }
            continue;
        };
        for (key, value) in keywords {
            let key = key.as_str();
            if key == "$ref" && !is_metaschema(value) {
                pending.extend(faults.note(node.need(key).and_then(|it| index.target(&it))));
            } else if HOLDS_A_LIST.contains(&key) || key == "items" && value.is_array() {
                pending.extend(faults.note(node.items(key)).into_iter().flatten());
            } else if HOLDS_A_SCHEMA.contains(&key) {
                pending.extend(node.get(key));
            } else if HOLDS_BY_NAME.contains(&key) {
                let entries = faults.note(node.entries(key)).into_iter().flatten();
                pending.extend(entries.map(|(_, inner)| inner));
            }
        }
        plain_keywords(&node, faults);
    }
}

fn plain_keywords(node: &Node<'_>, faults: &mut Faults) {
    for name in node.items("type").unwrap_or_else(|_| Vec::from_iter(node.get("type"))) {
        if !JSON_TYPES.iter().any(|known| name.value == known) {
            faults.add(name.unexpected(&format!("one of {}", JSON_TYPES.join(", "))));
        }
    }
    faults.note(node.items("enum"));
    // Older drafts say `required: true` on the member itself, which stays a plain rule.
    let required = node.items("required").or_else(|error| match node.value["required"].as_bool() {
        Some(_) if !node.has("properties") => Ok(Vec::new()),
        _ => Err(error),
    });
    let required = faults.note(required).into_iter().flatten();
    let names = faults.note(node.entries(ENUM_NAMES)).into_iter().flatten().map(|(_, name)| name);
    for name in required.chain(names).chain(node.get(RUST_NAME)) {
        faults.note(name.text());
    }
}
