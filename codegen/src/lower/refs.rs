//! Finds the definitions, and what each `$ref` points at. Nothing is ever fetched.

use std::collections::BTreeMap;

use percent_encoding::percent_decode_str;
use serde_json::Value;

use super::node::{Node, enclosing};
use super::resources::Resources;
use crate::error::{Error, Faults, Result};
use crate::load::{Sources, beside};
use crate::model::Place;
use crate::names;

/// A type's names and home.
#[derive(Clone)]
pub(super) struct Naming {
    pub(super) rust: String,
    pub(super) label: String,
    pub(super) module: String,
    pub(super) inline: bool,
    /// The type repeats schemas that are written elsewhere.
    pub(super) copied: bool,
}

impl Naming {
    /// For a type that the catalog spells out.
    pub(super) fn in_catalog(rust: String, label: String) -> Self {
        Self { rust, label, module: "params".to_owned(), inline: true, copied: false }
    }

    /// For a type written out inside this one.
    pub(super) fn inner(&self, rust: &str, label: &str) -> Self {
        Self {
            rust: format!("{}{}", names::stem(&self.rust), names::stem(rust)),
            label: format!("{}{label}", self.label),
            inline: true,
            ..self.clone()
        }
    }

    pub(super) fn copy_if(&self, copied: bool) -> Self {
        Self { copied: self.copied || copied, ..self.clone() }
    }
}

/// What a `$ref` points at. Its naming is inline unless it is a definition of the contract.
#[derive(Clone)]
pub(super) struct Definition<'a> {
    pub(super) naming: Naming,
    pub(super) node: Node<'a>,
}

pub(super) struct Index<'a> {
    roots: BTreeMap<&'a str, Node<'a>>,
    unreadable: &'a BTreeMap<String, Error>,
    resources: Resources<'a>,
    /// By path and JSON pointer.
    definitions: BTreeMap<(&'a str, String), Definition<'a>>,
    /// The key of each definition, by its Rust name.
    keys: BTreeMap<String, (&'a str, String)>,
    /// The name that a definition wanted, by the one that it got.
    renamed: BTreeMap<String, String>,
}

fn stem(path: &str) -> String {
    let stem = path.rsplit_once('.').map_or("", |(stem, _)| stem);
    stem.trim_start_matches("schemas/").replace(['/', '-'], "_")
}

fn definitions_of<'a>(root: &Node<'a>, is_catalog: bool) -> Result<Vec<(String, Node<'a>)>> {
    let found = if is_catalog {
        root.get("components").map_or(Ok(Vec::new()), |all| all.entries("schemas"))?
    } else if root.has("$defs") || root.has("definitions") {
        [root.entries("$defs")?, root.entries("definitions")?].concat()
    } else if root.gives_a_form() || root.has("$schema") {
        return Ok(vec![(stem(root.path), root.clone())]);
    } else {
        return Err(root.place.error(
            "this is no schema file: it has neither `$defs` nor a `type`",
            "put its types under `$defs`, or move the file out of schemas/",
        ));
    };
    Ok(found.into_iter().map(|(name, node)| (name.to_owned(), node)).collect())
}

impl<'a> Index<'a> {
    pub(super) fn new(sources: &'a Sources, faults: &mut Faults) -> Self {
        let mut index = Self {
            roots: BTreeMap::new(),
            unreadable: &sources.unreadable,
            resources: Resources::default(),
            definitions: BTreeMap::new(),
            keys: BTreeMap::new(),
            renamed: BTreeMap::new(),
        };
        for error in sources.unreadable.values() {
            faults.add(error.clone());
        }
        let mut found = Vec::new();
        for (path, document) in &sources.documents {
            let place = Place { file: document.shown.clone(), pointer: String::new() };
            let root = Node { value: &document.root, path, place };
            let definitions = faults.note(definitions_of(&root, *path == sources.catalog));
            found.extend(definitions.into_iter().flatten());
            index.resources.add_file(&root);
            index.roots.insert(path, root);
        }
        let wanted: Vec<_> =
            found.iter().map(|(name, node)| (names::pascal(node.naming(name)), &**name)).collect();
        let got = names::distinct(&wanted);
        for (((wanted, label), (_, node)), rust) in wanted.into_iter().zip(&found).zip(got) {
            let key = (node.path, node.place.pointer.clone());
            let node = node.clone();
            if wanted != rust {
                index.renamed.insert(rust.clone(), wanted);
            }
            index.keys.insert(rust.clone(), key.clone());
            let label = label.to_owned();
            let module = names::snake(&stem(node.path));
            let naming = Naming { rust, label, module, inline: false, copied: false };
            index.definitions.insert(key, Definition { naming, node });
        }
        index
    }

    pub(super) fn root(&self, path: &str) -> Option<&Node<'a>> {
        self.roots.get(path)
    }

    pub(super) fn definitions(&self) -> impl Iterator<Item = &Definition<'a>> {
        self.definitions.values()
    }

    pub(super) fn named(&self, rust: &str) -> Option<&Definition<'a>> {
        self.definitions.get(self.keys.get(rust)?)
    }

    /// Each definition whose name was taken, with the name that it wanted.
    pub(super) fn renamed(&self) -> impl Iterator<Item = (&str, &Definition<'a>)> {
        self.renamed.iter().filter_map(|(rust, wanted)| Some((&**wanted, self.named(rust)?)))
    }

    /// What the string `reference` names.
    pub(super) fn target(&self, reference: &Node<'a>) -> Result<Node<'a>> {
        let text = reference.text()?;
        let (file, fragment) = text.split_once('#').unwrap_or((text, ""));
        let fragment = percent_decode_str(fragment).decode_utf8_lossy();
        let path = match file {
            "" => reference.path.to_owned(),
            _ => beside(reference.path, &percent_decode_str(file).decode_utf8_lossy()),
        };
        let in_file = self.roots.get(&*path);
        let root = self.resources.find(reference, file).or(in_file);
        let root = root.ok_or_else(|| match self.unreadable.get(&path) {
            Some(error) => error.clone(),
            None => reference.place.error(
                format!("`{text}` leads to no file of the contract, and nothing is fetched"),
                "put the schema into schemas/ and refer to it by a relative path",
            ),
        })?;
        // Authors often give a definition an `$id`, and go on to point from the file's root.
        let found = [root]
            .into_iter()
            .chain(in_file)
            .find_map(|root| self.resources.within(root, &fragment));
        found.ok_or_else(|| {
            reference.place.error(
                format!("{} names no definition", reference.value),
                format!("point it at an entry of {}, or add that entry", root.place.file),
            )
        })
    }

    /// The schema that `reference` names. One that is no definition is named as an inline type.
    pub(super) fn definition(&self, reference: &Node<'a>) -> Option<Definition<'a>> {
        let node = self.target(reference).ok()?;
        let owner = enclosing(&node.place.pointer)
            .find_map(|pointer| self.definitions.get(&(node.path, pointer.to_owned())));
        let (mut naming, outer) = match owner {
            Some(owner) => (owner.naming.clone(), owner.node.place.pointer.len()),
            None => {
                let label = stem(node.path);
                let module = names::snake(&stem(node.path));
                (Naming { module, ..Naming::in_catalog(names::pascal(&label), label) }, 0)
            }
        };
        let mut steps = node.place.pointer[outer..].split('/').skip(1);
        while let Some(step) = steps.next() {
            naming = match step {
                "items" => naming.inner("Item", "[]"),
                "additionalProperties" => naming.inner("Value", "{}"),
                _ => {
                    let holds_names = matches!(step, "properties" | "$defs" | "definitions");
                    let name = if holds_names { steps.next().unwrap_or(step) } else { step };
                    let name = name.replace("~1", "/").replace("~0", "~");
                    naming.inner(&names::pascal(&name), &format!(".{name}"))
                }
            };
        }
        Some(Definition { naming, node })
    }

    /// `node`, or the catalog entry that it refers to.
    pub(super) fn entry(&self, node: Node<'a>) -> Result<Node<'a>> {
        node.get("$ref").map_or(Ok(node), |reference| self.target(&reference))
    }
}

/// Whether `reference` names JSON Schema's own schema, which is never part of a contract.
pub(super) fn is_metaschema(reference: &Value) -> bool {
    let address = reference.as_str().and_then(|text| text.split_once("://"));
    address.is_some_and(|(_, rest)| rest.starts_with("json-schema.org/"))
}
