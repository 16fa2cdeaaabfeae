//! Finds the definitions, and what each `$ref` points at. Nothing is ever fetched.

use std::collections::BTreeMap;

use percent_encoding::percent_decode_str;

use super::node::{Node, RUST_NAME};
use crate::error::Result;
use crate::load::Sources;
use crate::model::Place;
use crate::names::{self, Scope};

/// A type's names and home.
#[derive(Clone)]
pub(super) struct Naming {
    pub(super) rust: String,
    pub(super) label: String,
    pub(super) module: String,
    pub(super) inline: bool,
}

impl Naming {
    /// For a type written out inside this one.
    pub(super) fn inner(&self, rust: &str, label: &str) -> Self {
        Self {
            rust: format!("{}{}", names::stem(&self.rust), names::stem(rust)),
            label: format!("{}{label}", self.label),
            module: self.module.clone(),
            inline: true,
        }
    }
}

#[derive(Clone)]
pub(super) struct Definition<'a> {
    pub(super) naming: Naming,
    pub(super) node: Node<'a>,
}

pub(super) struct Index<'a> {
    roots: BTreeMap<&'a str, Node<'a>>,
    /// Each document's `$id`, to its path.
    ids: BTreeMap<&'a str, &'a str>,
    /// By path and JSON pointer.
    pub(super) definitions: BTreeMap<(&'a str, String), Definition<'a>>,
}

impl<'a> Index<'a> {
    pub(super) fn new(sources: &'a Sources) -> Result<Self> {
        let mut index =
            Self { roots: BTreeMap::new(), ids: BTreeMap::new(), definitions: BTreeMap::new() };
        let mut scope = Scope::default();
        for (path, document) in &sources.documents {
            let place = Place { file: document.shown.clone(), pointer: String::new() };
            let root = Node { value: &document.root, path, place };
            let found = if *path == sources.catalog {
                root.get("components").map_or(Ok(Vec::new()), |all| all.entries("schemas"))?
            } else if root.has("$defs") || root.has("definitions") {
                [root.entries("$defs")?, root.entries("definitions")?].concat()
            } else {
                return Err(root.place.error(
                    "this is no schema file: it has no `$defs`",
                    "put its types under `$defs`, or move the file out of schemas/",
                ));
            };
            let stem = path.rsplit_once('.').map_or("", |(stem, _)| stem);
            let module =
                names::snake(&stem.trim_start_matches("schemas/").replace(['/', '-'], "_"));
            for (name, node) in found {
                let rust = names::pascal(node.naming(name)?);
                scope.claim(&rust, &node.place.to_string(), &node.place, RUST_NAME)?;
                let naming =
                    Naming { rust, label: name.into(), module: module.clone(), inline: false };
                index
                    .definitions
                    .insert((path, node.place.pointer.clone()), Definition { naming, node });
            }
            index
                .ids
                .extend(root.text_at("$id")?.map(|id| (id.trim_end_matches('#'), path.as_str())));
            index.roots.insert(path, root);
        }
        Ok(index)
    }

    pub(super) fn root(&self, path: &str) -> Option<&Node<'a>> {
        self.roots.get(path)
    }

    /// The document and the pointer that the string `reference` names.
    fn locate(&self, reference: &Node<'a>) -> Result<(&Node<'a>, String)> {
        let text = reference.text()?;
        let (file, pointer) = text.split_once('#').unwrap_or((text, ""));
        let path = match self.ids.get(file) {
            Some(path) => (*path).to_owned(),
            None if file.is_empty() => reference.path.to_owned(),
            None => beside(reference.path, &percent_decode_str(file).decode_utf8_lossy()),
        };
        let root = self.roots.get(path.as_str()).ok_or_else(|| {
            reference.place.error(
                format!("`{text}` leads to no file of the contract, and nothing is fetched"),
                "put the schema into schemas/ and refer to it by a relative path",
            )
        })?;
        Ok((root, percent_decode_str(pointer).decode_utf8_lossy().into_owned()))
    }

    pub(super) fn definition(&self, reference: &Node<'a>) -> Result<&Definition<'a>> {
        let (root, pointer) = self.locate(reference)?;
        self.definitions.get(&(root.path, pointer)).ok_or_else(|| {
            reference.place.error(
                format!("{} names no definition", reference.value),
                format!(
                    "point it at an entry of `$defs` in {}, or add that entry",
                    root.place.file
                ),
            )
        })
    }

    /// `node`, or the catalog entry that it refers to.
    pub(super) fn entry(&self, node: Node<'a>) -> Result<Node<'a>> {
        let Some(reference) = node.get("$ref") else { return Ok(node) };
        let (root, pointer) = self.locate(&reference)?;
        let value = root.value.pointer(&pointer).ok_or_else(|| {
            let problem = format!("{} names nothing", reference.value);
            reference.place.error(problem, "point it at an entry of `components`")
        })?;
        Ok(Node { value, path: root.path, place: Place { file: root.place.file.clone(), pointer } })
    }
}

/// The path that `relative` has when it stands in the document at `path`.
fn beside(path: &str, relative: &str) -> String {
    let mut steps: Vec<_> = path.split('/').collect();
    steps.pop();
    for step in relative.split('/') {
        match step {
            "." => {}
            ".." if steps.last().is_some_and(|last| *last != "..") => drop(steps.pop()),
            step => steps.push(step),
        }
    }
    steps.join("/")
}
