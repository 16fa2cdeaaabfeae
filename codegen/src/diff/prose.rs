//! The descriptions that changed. Behaviour often changes there alone.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::Value;

use super::side::{Position, Side};
use crate::model::Place;

/// A description that changed, of something that both contracts have.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Reworded {
    /// What it describes, named as in a finding.
    pub location: String,
    /// The old text, on one line. It is empty if there was none.
    pub old: String,
    /// The new text, likewise.
    pub new: String,
    /// Its file in the new contract.
    pub file: String,
    /// Its line there.
    pub line: u64,
    #[serde(skip)]
    pub(super) position: Position,
}

/// The words of each description, and its place, by location.
type Descriptions<'a> = BTreeMap<String, (Vec<&'a str>, Place)>;

pub(super) fn compare(old: &Side, new: &Side) -> Vec<Reworded> {
    let before = descriptions(old);
    let changed = descriptions(new).into_iter().filter_map(|(location, (words, place))| {
        let (old, _) = before.get(&location).filter(|(old, _)| *old != words)?;
        let position = new.position(&place);
        let file = position.file.clone();
        let line = position.line;
        Some(Reworded { location, old: old.join(" "), new: words.join(" "), file, line, position })
    });
    changed.collect()
}

fn descriptions(side: &Side) -> Descriptions<'_> {
    let mut found = Descriptions::new();
    for (path, document) in &side.sources.documents {
        let place = Place { file: document.shown.clone(), pointer: String::new() };
        collect(&document.root, &place, path, &mut found);
    }
    found
}

/// What a branch is called wherever it stands in its list.
fn branch_name(branch: &Value) -> Option<String> {
    let members = branch["properties"].as_object().into_iter().flat_map(|all| all.values());
    let constant = [branch].into_iter().chain(members).find_map(|schema| schema.get("const"));
    let referred = branch["$ref"].as_str().and_then(|reference| reference.rsplit('/').next());
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    constant.map(text).or(referred.map(str::to_owned)).or(branch.get("type").map(text))
}

fn collect<'a>(value: &'a Value, place: &Place, location: &str, found: &mut Descriptions<'a>) {
    let Some(members) = value.as_object() else { return };
    let (words, at) = found.entry(location.to_owned()).or_insert((Vec::new(), place.clone()));
    for key in ["summary", "description"] {
        if let Some(text) = value[key].as_str() {
            words.extend(text.split_whitespace());
            *at = place.child(key);
        }
    }
    for (key, inner) in members {
        let place = place.child(key);
        let start = match key.as_str() {
            "$defs" | "definitions" | "schemas" | "methods" => String::new(),
            "errors" if inner.is_object() => "errors.".to_owned(),
            "params" => format!("{location}.params."),
            "properties" | "patternProperties" | "oneOf" | "anyOf" | "allOf" | "prefixItems" => {
                format!("{location}.")
            }
            other => {
                let location = match other {
                    "info" | "components" => other.to_owned(),
                    "schema" => location.to_owned(),
                    "items" => format!("{location}[]"),
                    "additionalProperties" => format!("{location}{{}}"),
                    "result" | "data" | "not" | "if" | "then" | "else" => {
                        format!("{location}.{other}")
                    }
                    _ => continue,
                };
                collect(inner, &place, &location, found);
                continue;
            }
        };
        for (name, entry) in inner.as_object().into_iter().flatten() {
            collect(entry, &place.child(name), &format!("{start}{name}"), found);
        }
        for (at, item) in inner.as_array().into_iter().flatten().enumerate() {
            let name = item["name"].as_str().map(str::to_owned).or_else(|| branch_name(item));
            let name = name.filter(|_| key != "prefixItems").unwrap_or_else(|| at.to_string());
            collect(item, &place.child(&at.to_string()), &format!("{start}{name}"), found);
        }
    }
}
