//! Decides which Rust form a schema takes.

use serde_json::Value;

use super::node::Node;
use super::refs::{Definition, Naming};
use super::rules::{combine, is_annotation, make_bounds_inclusive, rules};
use super::{Job, Lowering};
use crate::error::Result;
use crate::load::MAX_DEPTH;
use crate::model::{Form, Kind, Rules, Shape};

const JSON_TYPES: [&str; 7] = ["array", "boolean", "integer", "null", "number", "object", "string"];
const NO_RUST_FORM: [&str; 4] = ["$dynamicRef", "$recursiveRef", "additionalItems", "prefixItems"];
const GIVES_A_FORM: [&str; 9] =
    ["$ref", "allOf", "anyOf", "const", "enum", "items", "oneOf", "properties", "type"];

pub(super) fn json_type(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(number) if number.is_i64() => "integer",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

impl<'a> Node<'a> {
    /// The JSON types that this schema itself allows, stated or implied. None means any.
    pub(super) fn json_types(&self) -> Result<Vec<&'a str>> {
        let mut types = Vec::new();
        if let Some(stated) = self.get("type") {
            for name in if stated.value.is_array() { self.items("type")? } else { vec![stated] } {
                let known = name.value.as_str().filter(|name| JSON_TYPES.contains(name));
                let wanted = || name.unexpected(&format!("one of {}", JSON_TYPES.join(", ")));
                types.push(known.ok_or_else(wanted)?);
            }
        } else if self.has("const") || self.has("enum") {
            types.extend(self.allowed()?.iter().map(|value| json_type(value.value)));
        } else if self.has("properties") || self.has("additionalProperties") {
            types.push("object");
        } else if self.has("items") {
            types.push("array");
        }
        if types.contains(&"number") {
            types.retain(|name| *name != "integer");
        }
        types.sort_unstable();
        types.dedup();
        Ok(types)
    }

    /// The values of `const` or `enum`.
    pub(super) fn allowed(&self) -> Result<Vec<Self>> {
        self.get("const").map_or_else(|| self.items("enum"), |value| Ok(vec![value]))
    }

    pub(super) fn gives_a_form(&self) -> bool {
        GIVES_A_FORM.iter().any(|key| self.has(key))
    }

    /// The key whose branches are alternative forms, rather than conditions on one form.
    pub(super) fn union_key(&self) -> Result<Option<&'static str>> {
        for key in ["oneOf", "anyOf"] {
            if self.items(key)?.iter().any(Node::gives_a_form) {
                return Ok(Some(key));
            }
        }
        Ok(None)
    }
}

impl<'a> Lowering<'a> {
    /// What a ref to `definition` stands for.
    pub(super) fn definition(&mut self, definition: &Definition<'a>) -> Result<Shape> {
        let Definition { naming, node } = definition;
        let origin = Some(naming.rust.clone());
        if let Some(shape) = self.resolved.get(&naming.rust) {
            return Ok(Shape { origin, ..shape.clone() });
        }
        if self.resolving.contains(&naming.rust) {
            return Err(node.place.error(
                format!("`{}` is defined by itself alone", naming.label),
                "let the cycle pass through a member of an object",
            ));
        }
        let too_deep = || {
            let problem = format!("refs and lists nest over the limit of {MAX_DEPTH}");
            node.place.error(problem, "refer to the last definition directly")
        };
        if self.resolving.len() > MAX_DEPTH {
            return Err(too_deep());
        }
        self.resolving.push(naming.rust.clone());
        let shape = self.shape(node, naming)?;
        self.resolving.pop();
        if shape.layers().count() > MAX_DEPTH {
            return Err(too_deep());
        }
        if shape.name() != Some(&naming.rust) {
            self.claim(&naming.rust, &node.place)?;
            self.define(naming.clone(), node, Kind::Alias(shape.clone()), Rules::new());
        }
        self.resolved.insert(naming.rust.clone(), shape.clone());
        Ok(Shape { origin, ..shape })
    }

    /// The shape of the schema at `node`. If it needs a type of its own, that gets `naming`.
    pub(super) fn shape(&mut self, node: &Node<'a>, naming: &Naming) -> Result<Shape> {
        match node.value {
            Value::Bool(true) => return Ok(Shape::plain(Form::Any)),
            Value::Object(_) => {}
            _ => return Err(node.unexpected("a schema that allows some value")),
        }
        if let Some(key) = NO_RUST_FORM.iter().find(|key| node.has(key)) {
            let problem = format!("`{key}` has no faithful Rust form");
            return Err(node
                .place
                .error(problem, "describe the value with `items`, `properties` or `$ref`"));
        }
        if let Some(key) = node.union_key()? {
            return self.alternatives(node, key, naming);
        }
        let mut parts = node.items("allOf")?;
        parts.retain(Node::gives_a_form);
        let extends = node.has("properties") || node.has("required");
        match (node.get("$ref"), &parts[..]) {
            (Some(reference), []) if !extends && !node.has("const") => {
                let shape = self.definition(self.index.definition(&reference)?)?;
                self.narrowed(shape, node, &["$ref"])
            }
            (None, [only]) if !extends && node.items("allOf")?.len() == 1 => {
                let shape = self.shape(only, naming)?;
                self.narrowed(shape, node, &["allOf"])
            }
            (None, []) => self.typed(node, naming),
            (Some(_), []) if !extends => self.typed(node, naming),
            _ => self.enqueue(naming, node, Job::Object),
        }
    }

    /// `shape` under the keywords that stand beside it in `node`.
    pub(super) fn narrowed(
        &self,
        mut shape: Shape,
        node: &Node<'a>,
        used: &[&str],
    ) -> Result<Shape> {
        let mut more = rules(self.index, node, used)?;
        if matches!(shape.form, Form::Integer) {
            make_bounds_inclusive(&mut more);
        }
        combine(&mut shape.rules, more);
        Ok(shape)
    }

    fn typed(&mut self, node: &Node<'a>, naming: &Naming) -> Result<Shape> {
        let mut types = node.json_types()?;
        let nullable = types.len() > 1 && types.contains(&"null");
        types.retain(|name| !nullable || *name != "null");
        let mut shape = match types[..] {
            [] => self.narrowed(Shape::plain(Form::Any), node, &[])?,
            [only] => self.of_type(node, only, naming)?,
            _ => self.enqueue(naming, node, Job::Union(Vec::new()))?,
        };
        shape.nullable = nullable;
        Ok(shape)
    }

    /// The shape that `node` has when its value is of the JSON type `name`.
    pub(super) fn of_type(
        &mut self,
        node: &Node<'a>,
        name: &str,
        naming: &Naming,
    ) -> Result<Shape> {
        for value in node.allowed()? {
            let found = json_type(value.value);
            let stated = node.json_types()?;
            if !(stated.contains(&found) || found == "integer" && stated.contains(&"number")) {
                return Err(value.unexpected(&format!("a value of type {name}")));
            }
        }
        let listed = node.has("enum") && !node.has("const");
        let (form, used): (Form, &[&str]) = match name {
            "string" if listed => return self.enqueue(naming, node, Job::Enum(vec![node.clone()])),
            "integer" if listed && node.has(super::enums::ENUM_NAMES) => {
                return self.enqueue(naming, node, Job::Enum(vec![node.clone()]));
            }
            "object" if is_struct(node, naming) => return self.enqueue(naming, node, Job::Object),
            "object" => {
                let values =
                    self.inside(node, "additionalProperties", &naming.inner("Value", "{}"))?;
                (Form::Map(values), &["type", "additionalProperties"])
            }
            "array" => {
                let items = self.inside(node, "items", &naming.inner("Item", "[]"))?;
                (Form::Array(items), &["type", "items"])
            }
            "string" => (Form::String, &["type"]),
            "integer" => (Form::Integer, &["type"]),
            "number" => (Form::Number, &["type"]),
            "boolean" => (Form::Boolean, &["type"]),
            _ => (Form::Null, &["type"]),
        };
        self.narrowed(Shape::plain(form), node, used)
    }

    fn inside(&mut self, node: &Node<'a>, key: &str, naming: &Naming) -> Result<Box<Shape>> {
        let shape = node.get(key).map(|inner| self.shape(&inner, naming)).transpose()?;
        Ok(Box::new(shape.unwrap_or(Shape::plain(Form::Any))))
    }
}

/// A definition with no members yet is a struct all the same, so that it can gain some.
fn is_struct(node: &Node<'_>, naming: &Naming) -> bool {
    let has_members = node.has("properties")
        || node
            .value
            .get("required")
            .and_then(Value::as_array)
            .is_some_and(|names| !names.is_empty());
    match node.value.get("additionalProperties") {
        Some(Value::Bool(false)) => true,
        Some(Value::Object(values)) if !values.keys().all(|key| is_annotation(key)) => has_members,
        _ => has_members || !naming.inline,
    }
}
