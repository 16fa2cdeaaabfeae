//! One of the two contracts, and where in its files a place is.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::sync::Arc;

use crate::error::{Faults, Result};
use crate::load::{Document, Lines, Sources};
use crate::lower::lower;
use crate::model::{Contract, Place};

pub(crate) struct Side {
    pub(crate) sources: Sources,
    pub(crate) contract: Contract,
    /// Each file's path within the contract and its lines, by the name that a place has for it.
    files: BTreeMap<Arc<str>, (String, OnceCell<Lines>)>,
}

/// A line of a file.
#[derive(Clone, Debug, Default)]
pub(super) struct Position {
    /// As the user would type it.
    pub(super) shown: String,
    pub(super) file: String,
    /// As GitHub wants it.
    pub(super) from_root: String,
    pub(super) line: u64,
}

impl Position {
    pub(super) fn new(document: &Document, line: u64) -> Self {
        let from_root = document.from_root.as_ref().unwrap_or(&document.file).clone();
        Self { shown: document.shown.to_string(), file: document.file.clone(), from_root, line }
    }
}

impl Side {
    /// The old side and the new, or the faults of both.
    pub(crate) fn both(old: Result<Sources>, new: Result<Sources>) -> Result<[Self; 2]> {
        let side = |sources: Sources| {
            let files = sources.documents.iter();
            let files = files.map(|(path, it)| (it.shown.clone(), (path.clone(), OnceCell::new())));
            Ok(Self { files: files.collect(), contract: lower(&sources)?, sources })
        };
        let old = old.and_then(side);
        let new = new.and_then(side);
        let mut faults = Faults::default();
        for error in [&old, &new].into_iter().filter_map(|side| side.as_ref().err()) {
            faults.add(error.clone());
        }
        faults.finish()?;
        Ok([old?, new?])
    }

    pub(super) fn position(&self, place: &Place) -> Position {
        let found = self.files.get(&place.file).and_then(|(path, lines)| {
            let document = self.sources.documents.get(path)?;
            let line = lines.get_or_init(|| Lines::of(&document.text)).find(&place.pointer);
            Some(Position::new(document, line))
        });
        found.unwrap_or_default()
    }
}
