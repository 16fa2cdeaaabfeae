//! A value in a document that knows its place, so that every complaint has one.

use serde_json::Value;

use crate::error::{Error, Result};
use crate::model::{Deprecation, Place};

/// The key by which a contract's author chooses a Rust name.
pub(super) const RUST_NAME: &str = "x-rust-name";
/// The key by which a contract's author names the values of an enum.
pub(super) const ENUM_NAMES: &str = "x-bma-enum-names";
const GIVES_A_FORM: [&str; 10] = [
    "$ref",
    "allOf",
    "anyOf",
    "const",
    "enum",
    "items",
    "oneOf",
    "prefixItems",
    "properties",
    "type",
];

#[derive(Clone)]
pub(super) struct Node<'a> {
    pub(super) value: &'a Value,
    /// The document's path within the contract.
    pub(super) path: &'a str,
    pub(super) place: Place,
}

impl<'a> Node<'a> {
    fn child(&self, key: &str, value: &'a Value) -> Self {
        Self { value, path: self.path, place: self.place.child(key) }
    }

    pub(super) fn get(&self, key: &str) -> Option<Self> {
        self.value.get(key).map(|value| self.child(key, value))
    }

    pub(super) fn has(&self, key: &str) -> bool {
        self.value.get(key).is_some()
    }

    pub(super) fn need(&self, key: &str) -> Result<Self> {
        self.get(key).ok_or_else(|| self.place.error(format!("`{key}` is missing"), "add it"))
    }

    pub(super) fn unexpected(&self, wanted: &str) -> Error {
        let found: String = self.value.to_string().chars().take(60).collect();
        self.place
            .error(format!("expected {wanted}, found {found}"), format!("write {wanted} here"))
    }

    pub(super) fn text(&self) -> Result<&'a str> {
        self.value.as_str().ok_or_else(|| self.unexpected("a string"))
    }

    pub(super) fn text_at(&self, key: &str) -> Result<Option<&'a str>> {
        self.get(key).map(|node| node.text()).transpose()
    }

    /// The items of the list at `key`, which may be absent.
    pub(super) fn items(&self, key: &str) -> Result<Vec<Self>> {
        let Some(list) = self.get(key) else { return Ok(Vec::new()) };
        let items = list.value.as_array().ok_or_else(|| list.unexpected("a list"))?;
        Ok(items.iter().enumerate().map(|(at, item)| list.child(&at.to_string(), item)).collect())
    }

    /// The entries of the object at `key`, which may be absent, sorted by name.
    pub(super) fn entries(&self, key: &str) -> Result<Vec<(&'a str, Self)>> {
        let Some(object) = self.get(key) else { return Ok(Vec::new()) };
        let map = object.value.as_object().ok_or_else(|| object.unexpected("an object"))?;
        let mut entries: Vec<_> =
            map.iter().map(|(name, value)| (name.as_str(), object.child(name, value))).collect();
        entries.sort_by_key(|(name, _)| *name);
        Ok(entries)
    }

    /// As [`items`](Self::items), in a schema, whose faults validation reports.
    pub(super) fn list(&self, key: &str) -> Vec<Self> {
        self.items(key).unwrap_or_default()
    }

    /// As [`entries`](Self::entries), in a schema, whose faults validation reports.
    pub(super) fn map(&self, key: &str) -> Vec<(&'a str, Self)> {
        self.entries(key).unwrap_or_default()
    }

    /// The objects and lists directly inside this value.
    pub(super) fn containers(&self) -> Vec<Self> {
        let is_container = |value: &Value| value.is_object() || value.is_array();
        let members = self.value.as_object().into_iter().flatten();
        let members =
            members.filter(|(_, it)| is_container(it)).map(|(key, it)| self.child(key, it));
        let items = self.value.as_array().into_iter().flatten().enumerate();
        let items = items.filter(|(_, it)| is_container(it));
        members.chain(items.map(|(at, it)| self.child(&at.to_string(), it))).collect()
    }

    /// What `pointer` leads to from here.
    pub(super) fn at(&self, pointer: &str) -> Option<Self> {
        let value = self.value.pointer(pointer)?;
        let pointer = format!("{}{pointer}", self.place.pointer);
        Some(Self {
            value,
            path: self.path,
            place: Place { file: self.place.file.clone(), pointer },
        })
    }

    /// The values of `const` or `enum`.
    pub(super) fn allowed(&self) -> Vec<Self> {
        self.get("const").map_or_else(|| self.list("enum"), |value| vec![value])
    }

    pub(super) fn gives_a_form(&self) -> bool {
        GIVES_A_FORM.iter().any(|key| self.has(key))
    }

    /// The keys whose branches are alternative forms, rather than conditions on one form.
    pub(super) fn union_keys(&self) -> Vec<&'static str> {
        let has_forms = |key: &&str| {
            let mut branches = self.value[*key].as_array().into_iter().flatten();
            branches.any(|branch| GIVES_A_FORM.iter().any(|key| branch.get(key).is_some()))
        };
        ["oneOf", "anyOf"].into_iter().filter(has_forms).collect()
    }

    /// OpenAPI's way to allow null.
    pub(super) fn is_nullable(&self) -> bool {
        self.value["nullable"] == true
    }

    pub(super) fn deprecation(&self) -> Option<Deprecation> {
        (self.value["deprecated"] == true).then_some(Deprecation::Declared)
    }

    pub(super) fn docs(&self) -> String {
        let texts =
            ["summary", "description"].map(|key| self.value.get(key).and_then(Value::as_str));
        texts.into_iter().flatten().collect::<Vec<_>>().join("\n\n")
    }

    /// What the Rust name is made from: the author's choice, or else `wire`.
    pub(super) fn naming<'n>(&self, wire: &'n str) -> &'n str
    where
        'a: 'n,
    {
        self.value[RUST_NAME].as_str().unwrap_or(wire)
    }
}

/// `pointer`, and then the pointer of each value around it.
pub(super) fn enclosing(pointer: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(Some(pointer), |inner| inner.rsplit_once('/').map(|(outer, _)| outer))
}
