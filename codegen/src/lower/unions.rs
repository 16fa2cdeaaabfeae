//! Unions. Each must be decidable by a tag or by the kind of JSON value, never by trial.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::node::{Node, RUST_NAME};
use super::refs::Naming;
use super::rules::rules;
use super::shapes::json_type;
use super::{Job, Lowering};
use crate::error::{Error, Result};
use crate::model::{Choice, Contract, Form, Kind, Place, Rules, Shape, Union, Variant};
use crate::names::{self, Scope};

fn undecidable(place: &Place) -> Error {
    place.error(
        "nothing tells the branches of this union apart",
        "make each branch an object with a required member that has a `const` of its own, or \
         give each a different JSON type",
    )
}

impl<'a> Lowering<'a> {
    pub(super) fn alternatives(
        &mut self,
        node: &Node<'a>,
        key: &str,
        naming: &Naming,
    ) -> Result<Shape> {
        if ["$ref", "allOf", "properties"].iter().any(|other| node.has(other)) {
            return Err(node.place.error(
                format!("members beside `{key}` have no faithful Rust form"),
                "move them into each branch",
            ));
        }
        let (mut branches, mut nullable) = (Vec::new(), false);
        let mut only_strings = true;
        for branch in node.items(key)? {
            let types = branch.json_types()?;
            nullable |= types.contains(&"null");
            if types != ["null"] {
                only_strings &= types == ["string"];
                branches.push(branch);
            }
        }
        let lists_values = branches.iter().any(|branch| branch.has("const") || branch.has("enum"));
        let mut shape = match &branches[..] {
            [] => Shape::plain(Form::Null),
            _ if only_strings && lists_values => self.enqueue(naming, node, Job::Enum(branches))?,
            // A lone tagged branch stays a union, so that a second one can be added.
            [only] if nullable || self.tag(node, &branches, naming)?.is_none() => {
                let shape = self.shape(only, naming)?;
                self.narrowed(shape, node, &[key])?
            }
            _ => self.enqueue(naming, node, Job::Union(branches))?,
        };
        shape.nullable |= nullable && !matches!(shape.form, Form::Any | Form::Null);
        Ok(shape)
    }

    /// The member that tells `branches` apart, and its value in each.
    fn tag(
        &self,
        node: &Node<'a>,
        branches: &[Node<'a>],
        naming: &Naming,
    ) -> Result<Option<(&'a str, Vec<&'a Value>)>> {
        let mut candidates = BTreeMap::<&str, Vec<&Value>>::new();
        for branch in branches {
            for (name, member) in self.declarations(&self.parts(branch, naming)?)? {
                let Some(schema) = member.schema.filter(|_| member.required) else { continue };
                if let [value] = &schema.allowed()?[..]
                    && matches!(json_type(value.value), "string" | "integer" | "boolean")
                {
                    candidates.entry(name).or_default().push(value.value);
                }
            }
        }
        candidates.retain(|_, values| {
            let distinct: BTreeSet<_> = values.iter().map(ToString::to_string).collect();
            distinct.len() == branches.len()
        });
        let stated = node.value.pointer("/discriminator/propertyName").and_then(Value::as_str);
        Ok(stated.and_then(|name| candidates.remove_entry(name)).or_else(|| candidates.pop_first()))
    }

    /// The union at `node`. With no `branches`, its `type` lists them.
    pub(super) fn union(
        &mut self,
        node: &Node<'a>,
        branches: &[Node<'a>],
        naming: &Naming,
    ) -> Result<(Kind, Rules)> {
        let mut variants = BTreeMap::new();
        let mut own_rules = rules(self.index, node, &["anyOf", "discriminator", "oneOf", "type"])?;
        let choice = if let Some((member, tags)) = self.tag(node, branches, naming)? {
            let mut scope = Scope::default();
            for (branch, tag) in branches.iter().zip(tags) {
                let wire = tag.as_str().map_or_else(|| tag.to_string(), str::to_owned);
                let rust = names::pascal(branch.naming(&wire)?);
                scope.claim(&rust, &wire, &branch.place, RUST_NAME)?;
                let shape = self.shape(branch, &naming.inner(&rust, &format!(".{wire}")))?;
                variants.insert(rust, Variant { tag: tag.clone(), shape, boxed: false });
            }
            Choice::Tag(member.to_owned())
        } else {
            let mut shapes = Vec::new();
            for branch in branches {
                let kind =
                    self.json_kind(branch, naming)?.ok_or_else(|| undecidable(&node.place))?;
                shapes.push((kind, self.shape(branch, &by_kind(naming, kind))?));
            }
            if branches.is_empty() {
                own_rules.clear();
                for kind in node.json_types()?.into_iter().filter(|kind| *kind != "null") {
                    shapes.push((kind, self.of_type(node, kind, &by_kind(naming, kind))?));
                }
            }
            for (kind, shape) in shapes {
                let variant = Variant { tag: Value::Null, shape, boxed: false };
                if variants.insert(names::pascal(kind), variant).is_some() {
                    return Err(undecidable(&node.place));
                }
            }
            Choice::JsonKind
        };
        for variant in variants.values_mut() {
            variant.shape.nullable = false;
        }
        Ok((Kind::Union(Union { choice, variants }), own_rules))
    }

    /// The one JSON type that `branch` allows beside null.
    fn json_kind(&self, branch: &Node<'a>, naming: &Naming) -> Result<Option<&'a str>> {
        for (part, _) in self.parts(branch, naming)? {
            let mut types = part.json_types()?;
            types.retain(|name| *name != "null");
            if let [only] = types[..] {
                return Ok(Some(only));
            }
            if let Some(key) = part.union_key()?
                && self.tag(&part, &part.items(key)?, naming)?.is_some()
            {
                return Ok(Some("object"));
            }
        }
        Ok(None)
    }
}

fn by_kind(naming: &Naming, kind: &str) -> Naming {
    naming.inner(&names::pascal(kind), &format!(".{kind}"))
}

/// An integer is a number too, so a union cannot choose between the two.
pub(super) fn check_json_kinds(contract: &Contract) -> Result<()> {
    for def in contract.types.values() {
        if let Kind::Union(Union { choice: Choice::JsonKind, variants }) = &def.kind
            && ["Integer", "Number"].iter().all(|kind| variants.contains_key(*kind))
        {
            return Err(undecidable(&def.place));
        }
    }
    Ok(())
}
