//! Schemas that hold together, through `$ref`, `allOf` or a union's branch, read as one.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::node::Node;
use super::refs::{Index, Naming};
use super::rules::{applies_to, canonical, combine, rules};
use crate::model::{Place, Rules};

pub(super) const JSON_TYPES: [&str; 7] =
    ["array", "boolean", "integer", "null", "number", "object", "string"];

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

/// The JSON types that `node` itself allows, if it says.
pub(super) fn stated_kinds(node: &Node<'_>) -> Option<BTreeSet<&'static str>> {
    let named = |name: &Value| JSON_TYPES.into_iter().find(|known| name == known);
    let kinds = match &node.value["type"] {
        _ if *node.value == false => Some(BTreeSet::new()),
        Value::Array(names) => Some(names.iter().filter_map(named).collect()),
        Value::Null if node.has("const") || node.has("enum") => {
            Some(node.allowed().iter().map(|value| json_type(value.value)).collect())
        }
        name => named(name).map(|name| BTreeSet::from([name])),
    };
    kinds.map(|kinds| kinds.into_iter().chain(node.is_nullable().then_some("null")).collect())
}

/// A member before its schemas are read.
pub(super) struct Declared<'a> {
    /// All of these hold. A member that is only listed as required has none.
    pub(super) schemas: Vec<Node<'a>>,
    /// Where its description and Rust name stand.
    pub(super) entry: Node<'a>,
    /// The type after which an inline type is named, if not the one that is being made.
    pub(super) owner: Option<Naming>,
    pub(super) required: bool,
}

pub(super) type Declarations<'a> = BTreeMap<&'a str, Declared<'a>>;

#[derive(Clone)]
pub(super) struct Merged<'a> {
    head: Node<'a>,
    /// Each schema that holds, with the type that it belongs to, if that is another.
    parts: Vec<(Node<'a>, Option<Naming>)>,
    seen: BTreeSet<Place>,
    /// The unions among the parts of which no branch is chosen yet.
    open: Vec<(Node<'a>, &'static str)>,
    /// The head says it all.
    alone: bool,
    /// The head is a branch of a union that is written elsewhere.
    borrowed: bool,
    /// One of several JSON types that the parts allow.
    only: Option<&'static str>,
}

impl<'a> Merged<'a> {
    pub(super) fn of(index: &Index<'a>, head: &Node<'a>, more: &[Node<'a>]) -> Self {
        let mut merged = Self {
            head: head.clone(),
            parts: Vec::new(),
            seen: BTreeSet::new(),
            open: Vec::new(),
            alone: more.is_empty(),
            borrowed: false,
            only: None,
        };
        for node in [head].into_iter().chain(more) {
            merged.add(index, node);
        }
        merged
    }

    fn add(&mut self, index: &Index<'a>, node: &Node<'a>) {
        let mut pending = vec![(node.clone(), None)];
        while let Some((part, owner)) = pending.pop() {
            if self.seen.insert(part.place.clone()) {
                let target = part.get("$ref").and_then(|reference| index.definition(&reference));
                pending.extend(target.map(|target| (target.node, Some(target.naming))));
                pending.extend(part.list("allOf").into_iter().map(|inner| (inner, owner.clone())));
                self.open.extend(part.union_keys().into_iter().map(|key| (part.clone(), key)));
                self.parts.push((part, owner));
            }
        }
    }

    /// Where it is written.
    pub(super) fn head(&self) -> &Node<'a> {
        &self.head
    }

    /// The head, if that says it all.
    pub(super) fn alone(&self) -> Option<&Node<'a>> {
        Some(&self.head).filter(|_| self.alone && self.only.is_none())
    }

    pub(super) fn is_a_copy(&self) -> bool {
        self.borrowed || !self.alone
    }

    pub(super) fn parts(&self) -> impl Iterator<Item = &Node<'a>> {
        self.parts.iter().map(|(part, _)| part)
    }

    /// What each part has under `key`.
    pub(super) fn all(&self, key: &str) -> Vec<Node<'a>> {
        self.parts().filter_map(|part| part.get(key)).collect()
    }

    pub(super) fn has(&self, key: &str) -> bool {
        self.parts().any(|part| part.has(key))
    }

    /// Whether more than one part has a say in the form.
    pub(super) fn merges(&self) -> bool {
        self.parts().filter(|part| part.gives_a_form()).count() > 1
    }

    /// A constant leaves nothing to choose.
    pub(super) fn is_a_union(&self) -> bool {
        !self.open.is_empty() && !self.has("const")
    }

    /// The JSON types that it allows, stated or implied. None means any.
    pub(super) fn kinds(&self) -> Option<BTreeSet<&'static str>> {
        let with_integers = |mut kinds: BTreeSet<_>| {
            if kinds.contains("number") {
                kinds.insert("integer");
            }
            kinds
        };
        let stated = self.parts().filter_map(stated_kinds).map(with_integers);
        let implied = if self.has("properties") || self.has("additionalProperties") {
            Some("object")
        } else if self.has("items") || self.has("prefixItems") {
            Some("array")
        } else {
            (self.merges() && self.has("required")).then_some("object")
        };
        let mut kinds = (self.only.map(|only| BTreeSet::from([only])))
            .or_else(|| stated.reduce(|left, right| &left & &right))
            .or_else(|| implied.map(|kind| BTreeSet::from([kind])))?;
        if kinds.contains("number") {
            kinds.remove("integer");
        }
        Some(kinds)
    }

    /// The one JSON type that it allows beside null.
    pub(super) fn kind(&self) -> Option<&'static str> {
        let kinds = Vec::from_iter(self.kinds()?.into_iter().filter(|kind| *kind != "null"));
        if let [only] = kinds[..] { Some(only) } else { None }
    }

    /// Its values of the JSON type `kind`.
    pub(super) fn narrowed_to(&self, kind: &'static str) -> Self {
        Self { only: self.only.or((self.kind() != Some(kind)).then_some(kind)), ..self.clone() }
    }

    /// The values that every list among the parts has, each with the part that lists it.
    pub(super) fn values(&self) -> Option<Vec<(Node<'a>, &Node<'a>)>> {
        let mut lists = self.parts().filter(|part| part.has("const") || part.has("enum"));
        let first = lists.next()?;
        let mut values = first.allowed();
        for other in lists {
            let texts: BTreeSet<_> =
                other.allowed().iter().map(|it| it.value.to_string()).collect();
            values.retain(|value| texts.contains(&value.value.to_string()));
        }
        Some(values.into_iter().map(|value| (value, first)).collect())
    }

    /// The keywords of all parts that are not `used`, and that no union stands for.
    pub(super) fn rules(&self, index: &Index<'a>, used: &[&str]) -> Rules {
        let mut all = Rules::new();
        for part in self.parts() {
            let used = [used, &["$ref", "allOf", "type"], &part.union_keys()].concat();
            let mut more = rules(index, part, &used);
            if let Some(kind) = self.only {
                more.retain(|key, _| applies_to(key, kind));
                if let Some(Value::Array(values)) = more.get_mut("enum") {
                    values.retain(|it| json_type(it) == kind || kind == "number" && it.is_number());
                }
            }
            combine(&mut all, more);
        }
        all
    }

    /// Every keyword, for a schema of which the Rust type says nothing.
    pub(super) fn all_rules(&self, index: &Index<'a>) -> Rules {
        let mut all = Rules::new();
        for (part, _) in self.parts.iter().filter(|(_, owner)| owner.is_none()) {
            combine(&mut all, rules(index, part, &["allOf"]));
            if *part.value == false {
                all.insert("not".to_owned(), true.into());
            }
        }
        all
    }

    /// Whether the first open union's branches can be read without what stands beside them.
    pub(super) fn has_bare_branches(&self) -> bool {
        self.open.len() == 1 && !self.has("properties")
    }

    /// Each branch of the first open union, under all else that holds. `naming` is the union's.
    pub(super) fn branches(&self, index: &Index<'a>, naming: &Naming) -> Vec<Self> {
        let Some((holder, key)) = self.open.first() else { return Vec::new() };
        let borrowed = self.is_a_copy() || holder.place != self.head.place;
        let is_bare = self.has_bare_branches();
        let branch = |head: Node<'a>| {
            if is_bare && head.gives_a_form() {
                return Self { borrowed, ..Self::of(index, &head, &[]) };
            }
            let mut branch = Self { head: head.clone(), alone: false, ..self.clone() };
            branch.open.remove(0);
            for (_, owner) in &mut branch.parts {
                owner.get_or_insert_with(|| naming.clone());
            }
            branch.add(index, &head);
            branch
        };
        holder.list(key).into_iter().map(branch).collect()
    }

    pub(super) fn declarations(&self, index: &Index<'a>) -> Declarations<'a> {
        let mut members = Declarations::new();
        for (part, owner) in &self.parts {
            for (name, schema) in part.map("properties") {
                let declared = |schema: Node<'a>| {
                    let entry = schema.clone();
                    let owner = owner.clone();
                    Declared { schemas: vec![schema], entry, owner, required: false }
                };
                match members.get_mut(name) {
                    // A base may declare the tag that each of its heirs fixes.
                    Some(earlier) if earlier.entry.has("const") && !schema.has("const") => {}
                    Some(earlier) if earlier.entry.has("const") || !schema.has("const") => {
                        let facts = canonical(index, &schema);
                        if earlier.schemas.iter().all(|other| canonical(index, other) != facts) {
                            earlier.schemas.push(schema);
                            earlier.owner = None;
                        }
                    }
                    _ => {
                        members.insert(name, declared(schema));
                    }
                }
            }
        }
        for entry in self.parts().flat_map(|part| part.list("required")) {
            let Some(name) = entry.value.as_str() else { continue };
            let unlisted = || Declared { schemas: Vec::new(), entry, owner: None, required: true };
            members.entry(name).or_insert_with(unlisted).required = true;
        }
        members
    }
}
