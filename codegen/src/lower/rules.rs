//! The keywords that narrow a value, in one spelling.

use serde_json::{Map, Value};

use super::node::Node;
use super::refs::Index;
use crate::model::Rules;

const ANNOTATIONS: &[&str] = &[
    "$anchor",
    "$comment",
    "$defs",
    "$id",
    "$schema",
    "definitions",
    "deprecated",
    "description",
    "example",
    "examples",
    "externalDocs",
    "summary",
    "title",
];
pub(super) const HOLDS_A_SCHEMA: &[&str] = &[
    "additionalItems",
    "additionalProperties",
    "contains",
    "else",
    "if",
    "items",
    "not",
    "propertyNames",
    "then",
    "unevaluatedItems",
    "unevaluatedProperties",
];
pub(super) const HOLDS_A_LIST: &[&str] = &["allOf", "anyOf", "oneOf", "prefixItems"];
pub(super) const HOLDS_BY_NAME: &[&str] = &["dependentSchemas", "patternProperties", "properties"];
/// The keywords that say nothing of a value unless it has one of these JSON types.
const SPEAK_OF: [(&[&str], &str); 4] = [
    (&["string"], "contentEncoding contentMediaType maxLength minLength pattern"),
    (&["integer", "number"], "exclusiveMaximum exclusiveMinimum maximum minimum multipleOf"),
    (&["array"], "additionalItems contains items maxItems minItems prefixItems uniqueItems"),
    (
        &["object"],
        "additionalProperties dependentRequired maxProperties minProperties patternProperties \
         properties propertyNames required",
    ),
];

pub(super) fn applies_to(key: &str, kind: &str) -> bool {
    let speaks_of = SPEAK_OF.iter().find(|(_, keys)| keys.split(' ').any(|other| other == key));
    speaks_of.is_none_or(|(kinds, _)| kinds.contains(&kind))
}

pub(super) fn is_annotation(key: &str) -> bool {
    ANNOTATIONS.contains(&key) || key.starts_with("x-")
}

/// The keywords of `node` that are not `used`, and that say more than their absence would.
pub(super) fn rules<'a>(index: &Index<'a>, node: &Node<'a>, used: &[&str]) -> Rules {
    let mut rules = Rules::new();
    for key in node.value.as_object().into_iter().flat_map(Map::keys) {
        if is_annotation(key) || used.contains(&key.as_str()) {
            continue;
        }
        let value = keyword(index, node, key);
        let says_nothing = match key.as_str() {
            "minItems" | "minLength" | "minProperties" => value == 0,
            "uniqueItems" => value == false,
            // The shape says it.
            "nullable" => value.is_boolean(),
            "additionalProperties" | "items" => value == true,
            "required" => value.as_array().is_some_and(Vec::is_empty),
            _ => false,
        };
        if !says_nothing {
            rules.insert(key.clone(), value);
        }
    }
    rules
}

/// Among integers, "above 0" and "at least 1" are the same bound.
pub(super) fn make_bounds_inclusive(rules: &mut Rules) {
    for (exclusive, inclusive, step) in
        [("exclusiveMinimum", "minimum", 1), ("exclusiveMaximum", "maximum", -1)]
    {
        let bound = rules.get(exclusive).and_then(Value::as_i64).and_then(|n| n.checked_add(step));
        if let Some(bound) = bound.filter(|_| !rules.contains_key(inclusive)) {
            rules.remove(exclusive);
            rules.insert(inclusive.to_owned(), bound.into());
        }
    }
}

/// Adds `more` to `rules`. Where both have a keyword, both values hold.
pub(super) fn combine(rules: &mut Rules, more: Rules) {
    for (mut key, value) in more {
        while rules.get(&key).is_some_and(|present| *present != value) {
            key.push('\'');
        }
        rules.insert(key, value);
    }
}

/// The schema at `node` without prose, order and file names.
pub(super) fn canonical<'a>(index: &Index<'a>, node: &Node<'a>) -> Value {
    if !node.value.is_object() {
        return node.value.clone();
    }
    let rules = rules(index, node, &[]);
    if rules.is_empty() { Value::Bool(true) } else { rules.into_iter().collect() }
}

pub(super) fn sorted(mut values: Vec<Value>) -> Value {
    values.sort_by_cached_key(Value::to_string);
    Value::Array(values)
}

fn keyword<'a>(index: &Index<'a>, owner: &Node<'a>, key: &str) -> Value {
    let Some(node) = owner.get(key) else { return Value::Null };
    let each = || owner.list(key).iter().map(|item| canonical(index, item)).collect();
    match node.value {
        _ if key == "$ref" => {
            index.definition(&node).map_or(node.value.clone(), |it| it.naming.label.into())
        }
        Value::Array(_) if matches!(key, "items" | "prefixItems") => Value::Array(each()),
        _ if HOLDS_A_SCHEMA.contains(&key) => canonical(index, &node),
        _ if HOLDS_A_LIST.contains(&key) => sorted(each()),
        _ if HOLDS_BY_NAME.contains(&key) => {
            owner.map(key).into_iter().map(|(name, item)| (name, canonical(index, &item))).collect()
        }
        Value::Array(values) if matches!(key, "enum" | "required" | "type") => {
            sorted(values.clone())
        }
        Value::Number(number) => match number.as_f64() {
            Some(float) if number.is_f64() && float.fract() == 0.0 && float.abs() < 1e15 => {
                (float as i64).into()
            }
            _ => node.value.clone(),
        },
        other => other.clone(),
    }
}
