//! A value in a document that knows its place, so that every complaint has one.

use serde_json::Value;

use crate::error::{Error, Result};
use crate::model::Place;

/// The key by which a contract's author chooses a Rust name.
pub(super) const RUST_NAME: &str = "x-rust-name";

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

    pub(super) fn docs(&self) -> String {
        let texts =
            ["summary", "description"].map(|key| self.value.get(key).and_then(Value::as_str));
        texts.into_iter().flatten().collect::<Vec<_>>().join("\n\n")
    }

    /// What the Rust name is made from: the author's choice, or else `wire`.
    pub(super) fn naming<'n>(&self, wire: &'n str) -> Result<&'n str>
    where
        'a: 'n,
    {
        Ok(self.text_at(RUST_NAME)?.unwrap_or(wire))
    }
}
