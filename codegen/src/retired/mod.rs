//! What bumps have removed from a contract, and the bindings keep.
//!
//! Each bump that removes something leaves `retired/<number>.json`: the entries of the old contract
//! that lost something, and all that they refer to, as they were written.

mod restore;

use std::collections::BTreeMap;
use std::path::Path;
use std::{fs, io};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use self::restore::restore;
use crate::error::{Error, Result, printable};
use crate::load::{Document, Sources};
use crate::lower::{break_cycles, excerpt, lower};
use crate::model::Contract;
use crate::output::Edit;

const FOLDER: &str = "retired";
const FORMAT: u64 = 1;

#[derive(Serialize, Deserialize)]
struct Stored {
    format: u64,
    removed_in: String,
    /// By their path within the contract.
    documents: BTreeMap<String, Value>,
}

/// What one bump removed.
struct Layer {
    path: String,
    file: Document,
    removed_in: String,
    contract: Contract,
    is_on_disk: bool,
    /// Not all of it has come back.
    is_needed: bool,
}

impl Layer {
    fn new(path: String, file: Document, is_on_disk: bool) -> Result<Self> {
        let refused = |problem: String, remedy| Error::new(&file.shown, problem, remedy);
        if file.root["format"].as_u64().is_some_and(|format| format > FORMAT) {
            return Err(refused("a later bma-codegen wrote this".into(), "upgrade bma-codegen"));
        }
        let Stored { removed_in, documents, .. } = Stored::deserialize(&file.root)
            .map_err(|error| refused(error.to_string(), "restore the file, or delete it"))?;
        let documents = documents.into_iter().map(|(path, root)| {
            let document = Document::holding(format!("{} ({path})", file.shown), root);
            (path, Ok(document))
        });
        let contract = lower(&Sources::new(&file.shown, documents.collect())?)?;
        Ok(Self { path, file, removed_in, contract, is_on_disk, is_needed: true })
    }
}

/// By number, so the oldest first.
#[derive(Default)]
pub(crate) struct Retired(BTreeMap<u32, Layer>);

impl Retired {
    pub(crate) fn read(contract: &Path) -> Result<Self> {
        let folder = contract.join(FOLDER);
        let mut layers = BTreeMap::new();
        let entries = match fs::read_dir(&folder) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Self::default()),
            entries => entries.and_then(Iterator::collect::<io::Result<Vec<_>>>),
        };
        for entry in entries.map_err(|error| Error::io(&folder, &error))? {
            let name = entry.file_name().to_string_lossy().into_owned();
            let Some(stem) = name.strip_suffix(".json").filter(|_| !name.starts_with('.')) else {
                continue;
            };
            let number = stem.parse().ok().filter(|number| !layers.contains_key(number));
            let number = number.ok_or_else(|| {
                let remedy = "move it out of the folder, or give it back its number";
                Error::new(entry.path().display(), "a bump did not name this file", remedy)
            })?;
            let file = Document::read(&entry.path())?;
            layers.insert(number, Layer::new(format!("{FOLDER}/{name}"), file, true)?);
        }
        Ok(Self(layers))
    }

    /// Adds to `contract` all that it has lost, as deprecated.
    pub(crate) fn restore(&mut self, contract: &mut Contract) {
        for layer in self.0.values_mut().rev() {
            layer.is_needed = !restore(contract, &layer.contract, &layer.removed_in).is_empty();
        }
        if !self.0.is_empty() {
            break_cycles(contract);
        }
    }

    /// Keeps what `old`, which is read from `sources`, has and `new` lacks. Gives its names.
    pub(crate) fn add(
        &mut self,
        sources: &Sources,
        old: &Contract,
        new: &Contract,
    ) -> Result<Vec<String>> {
        let lost = restore(&mut new.clone(), old, &new.version);
        if lost.is_empty() {
            return Ok(Vec::new());
        }
        let number = self.0.keys().last().map_or(1, |last| last.saturating_add(1));
        let layer = |documents| {
            let stored = Stored { format: FORMAT, removed_in: new.version.clone(), documents };
            let text = serde_json::to_string_pretty(&stored).unwrap_or_default() + "\n";
            let path = format!("{FOLDER}/{number}.json");
            Layer::new(path.clone(), Document::new(path, text.into_bytes())?, false)
        };
        // An entry's Rust name can depend on one that it does not refer to. Then all are kept.
        let is_enough = |layer: &Layer| {
            restore(&mut new.clone(), &layer.contract, &new.version).keys().eq(lost.keys())
        };
        let places: Vec<_> = lost.values().flat_map(|lost| &lost.places).collect();
        let all = sources.documents.iter().map(|(path, it)| (path.clone(), it.root.clone()));
        let cut = layer(excerpt(sources, &places)).ok().filter(is_enough);
        self.0.insert(number, cut.map_or_else(|| layer(all.collect()), Ok)?);
        Ok(lost.into_values().filter_map(|lost| lost.location).map(|it| printable(&it)).collect())
    }

    /// Writes what is new into the contract at `folder`, and removes what has all come back.
    pub(crate) fn settle(&mut self, folder: &Path, edit: &mut Edit) {
        for layer in self.0.values() {
            match (layer.is_needed, layer.is_on_disk) {
                (true, false) => edit.write(folder.join(&layer.path), &layer.file.text),
                (false, true) => edit.remove(folder.join(&layer.path)),
                _ => {}
            }
        }
        self.0.retain(|_, layer| layer.is_needed);
    }

    pub(crate) fn digest(&self) -> String {
        self.0.values().map(|layer| layer.file.digest(&layer.path)).collect()
    }
}
