//! Decides which Rust form a schema takes.

use serde_json::Value;

use super::lowering::{Cycle, Group, Job, Lowering};
use super::merged::Merged;
use super::node::{ENUM_NAMES, Node};
use super::refs::{Definition, Naming};
use super::rules::{combine, make_bounds_inclusive, rules};
use crate::load::MAX_DEPTH;
use crate::model::{Choice, Form, Rules, Shape};

/// Without a `type`, these describe values that no Rust type stands for.
const HAS_NO_FORM: [&str; 9] = [
    "$dynamicRef",
    "$recursiveRef",
    "anyOf",
    "contains",
    "dependentSchemas",
    "if",
    "not",
    "oneOf",
    "patternProperties",
];

impl<'a> Lowering<'a> {
    /// What a ref to `definition` stands for.
    pub(super) fn definition(&mut self, definition: &Definition<'a>) -> Shape {
        let Definition { naming, node } = definition;
        let origin = Some(naming.rust.clone()).filter(|_| !naming.inline);
        if let Some(shape) = origin.as_ref().and_then(|name| self.definition_of(name)) {
            return Shape { origin, ..shape.clone() };
        }
        let too_deep = |this: &mut Self| {
            let problem = format!("refs and lists nest over the limit of {MAX_DEPTH}");
            this.faults().add(node.place.error(problem, "refer to the last definition directly"));
            Shape::plain(Form::Any)
        };
        if self.depth() > 2 * MAX_DEPTH {
            return too_deep(self);
        }
        let shape = match self.enter(vec![node.place.clone()], false, |it| it.shape(node, naming)) {
            Ok(shape) if shape.layers().count() > MAX_DEPTH => too_deep(self),
            Ok(shape) => shape,
            Err(Cycle::ThroughAContainer) => return self.recursive(node),
            Err(Cycle::Directly) => {
                self.faults().add(node.place.error(
                    format!("`{}` is defined by itself alone", naming.label),
                    "let the cycle pass through a member of an object",
                ));
                return Shape::plain(Form::Any);
            }
        };
        if naming.inline {
            return shape;
        }
        self.set_definition(definition, &shape);
        Shape { origin, ..shape }
    }

    fn recursive(&mut self, node: &Node<'a>) -> Shape {
        let note = "inside itself this stays JSON, since it recurs through lists and maps alone";
        self.note(&node.place, note.to_owned());
        Shape::plain(Form::Any)
    }

    /// The shape of the schema at `node`. If it needs a type of its own, that gets `naming`.
    pub(super) fn shape(&mut self, node: &Node<'a>, naming: &Naming) -> Shape {
        let shape = self.shape_by_json_schema(node, naming);
        let takes_null = matches!(shape.form, Form::Any | Form::Null);
        Shape { nullable: shape.nullable || node.is_nullable() && !takes_null, ..shape }
    }

    fn shape_by_json_schema(&mut self, node: &Node<'a>, naming: &Naming) -> Shape {
        let (forms, conditions): (Vec<_>, Vec<_>) =
            node.list("allOf").into_iter().partition(Node::gives_a_form);
        let extends = |node: &Node<'_>| node.has("properties") || node.has("required");
        let only_narrows = !extends(node) && node.union_keys().is_empty();
        match (node.get("$ref"), &forms[..]) {
            (Some(reference), []) if only_narrows && !node.has("const") => {
                let Some(target) = self.index().definition(&reference) else {
                    let schema = Merged::of(self.index(), node, &[]);
                    return self.kept_whole(&schema, "it is a schema itself");
                };
                let shape = self.definition(&target);
                self.narrowed(shape, node, &["$ref"])
            }
            (None, [only]) if only_narrows && conditions.is_empty() => {
                let shape = self.shape(only, naming);
                self.narrowed(shape, node, &["allOf"])
            }
            (reference, _) => {
                let schema = Merged::of(self.index(), node, &[]);
                // An object under further conditions gets a type of its own.
                let is_an_object = !schema.is_a_union() && schema.kind() == Some("object");
                let passes_on = only_narrows && !is_an_object && !conditions.iter().any(extends);
                let (None, [only], true) = (reference, &forms[..], passes_on) else {
                    return self.merged(&schema, naming);
                };
                let shape = self.shape(only, naming);
                let shape = conditions.iter().fold(shape, |it, more| self.narrowed(it, more, &[]));
                self.narrowed(shape, node, &["allOf"])
            }
        }
    }

    /// The shape of what all of `first` and `more` allow.
    pub(super) fn shape_of_all(
        &mut self,
        first: &Node<'a>,
        more: &[Node<'a>],
        naming: &Naming,
    ) -> Shape {
        let is_a_condition = |node: &&Node<'_>| {
            !node.gives_a_form() && !node.has("required") && *node.value != false
        };
        let (conditions, forms): (Vec<_>, Vec<_>) =
            [first].into_iter().chain(more).partition(is_a_condition);
        match forms[..] {
            _ if more.is_empty() => self.shape(first, naming),
            [only] => {
                let shape = self.shape(only, naming);
                conditions.iter().fold(shape, |shape, more| self.narrowed(shape, more, &[]))
            }
            _ => self.merged(&Merged::of(self.index(), first, more), &naming.copy_if(true)),
        }
    }

    /// `shape` under the keywords that stand beside it in `node`.
    fn narrowed(&self, shape: Shape, node: &Node<'a>, used: &[&str]) -> Shape {
        under(shape, rules(self.index(), node, used))
    }

    pub(super) fn merged(&mut self, schema: &Merged<'a>, naming: &Naming) -> Shape {
        if schema.is_a_union() {
            return self.alternatives(schema, naming);
        }
        self.note_impossible_values(schema);
        let Some(mut kinds) = schema.kinds() else {
            return match HAS_NO_FORM.iter().find(|key| schema.has(key)) {
                Some(key) => self.kept_whole(schema, &format!("`{key}` has no Rust form")),
                None => under(Shape::plain(Form::Any), schema.rules(self.index(), &[])),
            };
        };
        let nullable = kinds.len() > 1 && kinds.remove("null");
        let shape = match Vec::from_iter(kinds)[..] {
            [] => return self.kept_whole(schema, "it allows no value"),
            [only] => self.of_kind(schema, only, naming),
            ref several => {
                let group = |kind: &&'static str| Group {
                    name: (*kind).to_owned(),
                    tag: Value::Null,
                    branches: vec![schema.narrowed_to(kind)],
                };
                let groups = several.iter().map(group).collect();
                self.enqueue(
                    naming,
                    schema.head(),
                    Job::Union(Choice::JsonKind, groups, Rules::new()),
                )
            }
        };
        Shape { nullable: nullable && !matches!(shape.form, Form::Any), ..shape }
    }

    /// The shape that `schema` has when its value is of the JSON type `kind`.
    fn of_kind(&mut self, schema: &Merged<'a>, kind: &str, naming: &Naming) -> Shape {
        let values = schema.values().filter(|_| !schema.has("const")).unwrap_or_default();
        let is_an_enum = values.iter().any(|(value, _)| match kind {
            "string" => value.value.is_string(),
            "integer" => value.value.is_i64() && schema.has(ENUM_NAMES),
            _ => false,
        });
        let form = match kind {
            _ if is_an_enum => {
                let rules = schema.rules(self.index(), &["enum"]);
                return self.enqueue(naming, schema.head(), Job::Enum(vec![schema.clone()], rules));
            }
            "object" => return self.struct_or_map(schema, naming),
            "array" => return self.list_or_tuple(schema, naming),
            _ => scalar(kind),
        };
        under(Shape::plain(form), schema.rules(self.index(), &[]))
    }

    /// The shape of the items or values that all of `schemas` describe.
    pub(super) fn inside(&mut self, schemas: &[Node<'a>], naming: &Naming) -> Shape {
        let [first, more @ ..] = schemas else { return Shape::plain(Form::Any) };
        let places = schemas.iter().map(|schema| schema.place.clone()).collect();
        if self.depth() > 2 * MAX_DEPTH && (naming.copied || !more.is_empty()) {
            return self.recursive(first);
        }
        self.enter(places, true, |this| this.member_shape(first, more, naming))
            .unwrap_or_else(|_| self.recursive(first))
    }
}

pub(super) fn scalar(kind: &str) -> Form {
    match kind {
        "string" => Form::String,
        "integer" => Form::Integer,
        "number" => Form::Number,
        "boolean" => Form::Boolean,
        _ => Form::Null,
    }
}

/// `shape`, of which `more` holds too.
pub(super) fn under(mut shape: Shape, mut more: Rules) -> Shape {
    if matches!(shape.form, Form::Integer) {
        make_bounds_inclusive(&mut more);
    }
    combine(&mut shape.rules, more);
    shape
}
