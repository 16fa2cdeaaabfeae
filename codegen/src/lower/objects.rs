//! Structs and maps.

use std::collections::BTreeMap;

use serde_json::Value;

use super::lowering::{Job, Lowering};
use super::merged::{Declarations, Merged};
use super::node::{Node, RUST_NAME};
use super::refs::Naming;
use super::rules::{canonical, is_annotation};
use super::shapes::under;
use crate::model::{Form, Kind, Member, Rules, Shape};
use crate::names;

const PATTERNS: &str = "patternProperties";
const OTHERS: &str = "additionalProperties";

/// A definition with no members yet is a struct all the same, so that it can gain some.
fn is_struct(schema: &Merged<'_>, naming: &Naming) -> bool {
    let node = schema.head();
    let has_members = node.has("properties") || !node.list("required").is_empty();
    match &node.value[OTHERS] {
        _ if schema.merges() => true,
        Value::Bool(false) => true,
        Value::Object(values) if !values.keys().all(|key| is_annotation(key)) => has_members,
        _ => has_members || !naming.inline,
    }
}

/// How the names begin that `pattern` matches, if that is all it says.
fn prefix(pattern: &str) -> Option<&str> {
    let start = pattern.trim_end_matches('$');
    let start = start.strip_suffix(".*").or(start.strip_suffix("(.*)")).unwrap_or(pattern);
    let literal = start.strip_prefix('^').or(start.is_empty().then_some(""))?;
    literal.chars().all(|c| c.is_alphanumeric() || "-_/:@".contains(c)).then_some(literal)
}

impl<'a> Lowering<'a> {
    pub(super) fn struct_or_map(&mut self, schema: &Merged<'a>, naming: &Naming) -> Shape {
        if is_struct(schema, naming) {
            return self.enqueue(naming, schema.head(), Job::Object(schema.clone()));
        }
        let mut others = schema.all(OTHERS);
        let mut used = OTHERS;
        let facts = others.first().map_or(Value::Bool(true), |it| canonical(self.index(), it));
        if schema.head().map(PATTERNS).iter().any(|(_, it)| canonical(self.index(), it) != facts) {
            let note = "the values stay JSON, since their type depends on a pattern; \
                        `additionalProperties: false` gives them that of a lone pattern";
            self.note(&schema.head().place, note.to_owned());
            others = Vec::new();
            used = "";
        }
        let values = self.inside(&others, &naming.inner("Value", "{}"));
        under(Shape::plain(Form::Map(Box::new(values))), schema.rules(self.index(), &[used]))
    }

    pub(super) fn object(&mut self, schema: &Merged<'a>, naming: &Naming) -> (Kind, Rules) {
        let mut members = self.members(schema.declarations(self.index()), naming);
        let mut used = vec!["properties", "required"];
        if let Some(entries) = self.entries(schema, &members, naming) {
            members.insert(format!("{}*", entries.gathers.as_deref().unwrap_or("")), entries);
            used.push(PATTERNS);
        } else if let Some(patterns) = schema.all(PATTERNS).first() {
            let note = "these members stay JSON, since only a pattern tells them from others";
            self.note(&patterns.place, note.to_owned());
        }
        (Kind::Object(members), schema.rules(self.index(), &used))
    }

    /// The field for the members that a lone pattern describes, if they can be told without it.
    fn entries(
        &mut self,
        schema: &Merged<'a>,
        members: &BTreeMap<String, Member>,
        naming: &Naming,
    ) -> Option<Member> {
        let patterns: Vec<_> = schema.parts().flat_map(|part| part.map(PATTERNS)).collect();
        let [(pattern, values)] = &patterns[..] else { return None };
        let has_no_others =
            members.is_empty() && schema.all(OTHERS).iter().any(|it| *it.value == false);
        let prefix = prefix(pattern).or(has_no_others.then_some(""))?;
        if members.contains_key(&format!("{prefix}*")) {
            return None;
        }
        let shape = self.inside(std::slice::from_ref(values), &naming.inner("Value", "{}"));
        let mut shape = Shape::plain(Form::Map(Box::new(shape)));
        shape.rules.insert("propertyNames".into(), serde_json::json!({"pattern": pattern}));
        let is_free = |name: &String| members.values().all(|member| member.rust != *name);
        let rust = names::numbered("entries").find(is_free)?;
        let member = Member::new(rust, values.place.clone(), false, shape);
        Some(Member { docs: values.docs(), gathers: Some(prefix.to_owned()), ..member })
    }

    pub(super) fn members(
        &mut self,
        declarations: Declarations<'a>,
        naming: &Naming,
    ) -> BTreeMap<String, Member> {
        let wanted = declarations.iter().map(|(wire, declared)| {
            let chosen = declared.entry.naming(wire);
            (names::snake(chosen), chosen, &declared.entry.place)
        });
        let fields = self.names(&wanted.collect::<Vec<_>>(), RUST_NAME);
        let mut members = BTreeMap::new();
        for ((wire, declared), rust) in declarations.into_iter().zip(fields) {
            let owner = declared.owner.as_ref().unwrap_or(naming);
            let inner =
                owner.inner(&names::pascal(declared.entry.naming(wire)), &format!(".{wire}"));
            let shape = match &declared.schemas[..] {
                [] => Shape::plain(Form::Any),
                [first, more @ ..] => self.member_shape(first, more, &inner),
            };
            let described = || [&declared.entry].into_iter().chain(&declared.schemas);
            let member = Member {
                docs: described().map(Node::docs).find(|docs| !docs.is_empty()).unwrap_or_default(),
                deprecated: described().find_map(Node::deprecation),
                ..Member::new(rust, declared.entry.place.clone(), declared.required, shape)
            };
            members.insert(wire.to_owned(), member);
        }
        members
    }
}
