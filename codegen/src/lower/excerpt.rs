//! Cuts a contract down to some of its entries, and all that those refer to.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::node::{Node, enclosing};
use super::refs::Index;
use crate::error::Faults;
use crate::load::Sources;
use crate::model::Place;

/// The lists and objects whose entries stand or go one by one.
const SECTIONS: [&str; 6] = [
    "/$defs",
    "/definitions",
    "/methods",
    "/components/contentDescriptors",
    "/components/errors",
    "/components/schemas",
];

/// The entry of a section that holds `pointer`, or else the whole document.
fn entry_around(pointer: &str) -> &str {
    let is_an_entry =
        |it: &&str| it.rsplit_once('/').is_some_and(|(section, _)| SECTIONS.contains(&section));
    enclosing(pointer).find(is_an_entry).unwrap_or("")
}

/// The documents of `sources`, by path, with no more than `places` need.
pub(crate) fn excerpt(sources: &Sources, places: &[&Place]) -> BTreeMap<String, Value> {
    let index = Index::new(sources, &mut Faults::default());
    let paths: BTreeMap<_, _> =
        sources.documents.iter().map(|(path, it)| (&it.shown, path)).collect();
    let node_at =
        |place: &Place| index.root(paths.get(&place.file)?)?.at(entry_around(&place.pointer));
    let mut pending: Vec<Node<'_>> = places.iter().filter_map(|place| node_at(place)).collect();
    let mut kept = BTreeSet::new();
    while let Some(node) = pending.pop() {
        if kept.insert((node.path, node.place.pointer.clone())) {
            let mapped = node.map("mapping").into_iter().map(|(_, reference)| reference);
            let targets = mapped.chain(node.get("$ref")).filter_map(|it| index.target(&it).ok());
            pending.extend(targets.filter_map(|target| node_at(&target.place)));
            pending.extend(node.containers());
        }
    }
    let is_used =
        |path: &str| path == sources.catalog || kept.iter().any(|(other, _)| *other == path);
    let documents = sources.documents.iter().filter(|(path, _)| is_used(path));
    let cut = documents.map(|(path, document)| {
        let mut root = document.root.clone();
        for section in SECTIONS {
            let place = Place { file: document.shown.clone(), pointer: section.to_owned() };
            let keeps = |key: &str| kept.contains(&(path.as_str(), place.child(key).pointer));
            let mut positions = 0..;
            match root.pointer_mut(section) {
                Some(Value::Object(entries)) => entries.retain(|key, _| keeps(key)),
                Some(Value::Array(items)) => {
                    items.retain(|_| {
                        positions.next().is_some_and(|at: usize| keeps(&at.to_string()))
                    });
                }
                _ => {}
            }
        }
        (path.clone(), root)
    });
    cut.collect()
}
