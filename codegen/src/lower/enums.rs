//! Lists of strings, and of named numbers.

use std::collections::BTreeMap;

use super::lowering::Lowering;
use super::merged::{Merged, json_type, stated_kinds};
use super::node::{ENUM_NAMES, Node};
use super::rules::{canonical, combine};
use crate::model::{Kind, Listed, Rules};
use crate::names;

/// A value as it is written: itself, the schema that lists it, and the name chosen for it.
type Written<'a> = (Node<'a>, Node<'a>, String);

impl<'a> Lowering<'a> {
    /// The enum at `node`, whose values stand in `branches`.
    pub(super) fn enumeration(
        &mut self,
        node: &Node<'a>,
        branches: &[Merged<'a>],
        mut rules: Rules,
    ) -> (Kind, Rules) {
        let mut texts = BTreeMap::new();
        let mut codes = BTreeMap::new();
        for branch in branches {
            let Some(values) = branch.values() else {
                let free = canonical(self.index(), branch.head());
                combine(&mut rules, Rules::from([("anyOf".to_owned(), free)]));
                continue;
            };
            let name = |wire: &str| {
                let mut tables = [node].into_iter().chain(branch.parts());
                tables.find_map(|table| table.value[ENUM_NAMES][wire].as_str())
            };
            let kind = branch.kind();
            for (value, holder) in values {
                if let Some(wire) = value.value.as_str().filter(|_| kind == Some("string")) {
                    let name = names::pascal(name(wire).unwrap_or(wire));
                    texts.entry(wire.to_owned()).or_insert((value, holder.clone(), name));
                } else if let Some(code) = value.value.as_i64().filter(|_| kind != Some("string")) {
                    let wire = code.to_string();
                    let title = title(holder).map(|title| title.replace(' ', "_"));
                    let name = names::shouted(name(&wire).or(title.as_deref()).unwrap_or(&wire));
                    codes.entry(code).or_insert((value, holder.clone(), name));
                }
            }
        }
        if codes.is_empty() {
            (Kind::Enum(self.listed(texts)), rules)
        } else {
            (Kind::Codes(self.listed(codes)), rules)
        }
    }

    /// Notes each listed value that the `type` beside it rules out.
    pub(super) fn note_impossible_values(&mut self, schema: &Merged<'a>) {
        for part in schema.parts() {
            let Some(kinds) = stated_kinds(part) else { continue };
            for value in part.allowed() {
                let is_allowed = kinds.contains(json_type(value.value))
                    || value.value.is_number() && kinds.contains("number")
                    || value.value.as_f64().is_some_and(|it| it.fract() == 0.0)
                        && kinds.contains("integer");
                if !is_allowed {
                    let note = format!(
                        "{:.60} is left out, since `type` does not allow it",
                        value.value.to_string()
                    );
                    self.note(&value.place, note);
                }
            }
        }
    }

    fn listed<K: Ord>(&mut self, values: BTreeMap<K, Written<'a>>) -> BTreeMap<K, Listed> {
        let wanted = values.values().map(|(value, _, name)| {
            (name.clone(), value.value.as_str().unwrap_or_default(), &value.place)
        });
        let names = self.names(&wanted.collect::<Vec<_>>(), ENUM_NAMES);
        let listed = values.into_iter().zip(names).map(|((key, (value, holder, _)), rust)| {
            // A constant has a schema to itself, which can describe it.
            let own = Some(holder).filter(|holder| holder.has("const"));
            let docs = own.as_ref().map(Node::docs).unwrap_or_default();
            let deprecated = own.and_then(|own| own.deprecation());
            (key, Listed { rust, docs, place: value.place, deprecated })
        });
        listed.collect()
    }
}

/// JSON Schema's way to name a constant.
pub(super) fn title<'a>(holder: &Node<'a>) -> Option<&'a str> {
    holder.value["title"].as_str().filter(|_| holder.has("const"))
}
