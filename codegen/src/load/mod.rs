//! Reads a contract's files, from a folder or from git.

mod git;
mod lines;
mod parse;
mod scalars;
mod words;

use std::collections::BTreeMap;
use std::fs;
use std::io::Read as _;
use std::path::Path;
use std::sync::Arc;

use serde_json::Value;

pub(crate) use self::lines::Lines;
pub(crate) use self::parse::MAX_DEPTH;
use self::parse::parse;
use crate::error::{Error, Result};

const MAX_FILE_BYTES: u64 = 16 << 20;
const CATALOG_STEM: &str = "executor.openrpc";
const SCHEMAS: &str = "schemas";

pub(crate) struct Document {
    /// The path as the user would type it.
    pub(crate) shown: Arc<str>,
    /// The path in the work tree, which is `shown` unless it is read from git.
    pub(crate) file: String,
    /// The path from the root of the git repository around it, if there is one.
    pub(crate) from_root: Option<String>,
    pub(crate) text: String,
    pub(crate) root: Value,
}

impl Document {
    pub(crate) fn new(shown: String, bytes: Vec<u8>) -> Result<Self> {
        if bytes.len() as u64 > MAX_FILE_BYTES {
            return Err(too_large(&shown));
        }
        let text = String::from_utf8(bytes).map_err(|error| {
            Error::new(&shown, format!("the file is not UTF-8: {error}"), "save it as UTF-8")
        })?;
        let text = text.trim_start_matches('\u{feff}').to_owned();
        let mut root = parse(&shown, &text)?;
        // Another crate of a build can turn on serde_json's `preserve_order`.
        root.sort_all_objects();
        Ok(Self { text, ..Self::holding(shown, root) })
    }

    /// A document that is no file.
    pub(crate) fn holding(shown: String, root: Value) -> Self {
        Self {
            shown: shown.as_str().into(),
            file: shown,
            from_root: None,
            text: String::new(),
            root,
        }
    }

    pub(crate) fn read(path: &Path) -> Result<Self> {
        let mut bytes = Vec::new();
        fs::File::open(path)
            .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
            .map_err(|error| Error::io(path, &error))?;
        let document = Self::new(path.display().to_string(), bytes)?;
        Ok(Self { from_root: git::path_from_root(path), ..document })
    }

    /// Its FNV-1a hash and `path`, as a line that a build script can check with no dependency.
    pub(crate) fn digest(&self, path: &str) -> String {
        let bytes = self.text.bytes().filter(|byte| *byte != b'\r');
        let hash = bytes.fold(0xcbf2_9ce4_8422_2325_u64, |hash, byte| {
            (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3)
        });
        format!("{hash:016x} {path}\n")
    }
}

fn too_large(shown: &str) -> Error {
    let problem = format!("the file is over the limit of {} MiB", MAX_FILE_BYTES >> 20);
    Error::new(shown, problem, "split it into several schema files")
}

/// A contract's documents, by their path within it.
pub(crate) struct Sources {
    pub(crate) catalog: String,
    pub(crate) documents: BTreeMap<String, Document>,
    /// The files that are not sound. They are reported with the faults of the others.
    pub(crate) unreadable: BTreeMap<String, Error>,
}

impl Sources {
    pub(crate) fn from_folder(folder: &Path) -> Result<Self> {
        let mut documents = BTreeMap::new();
        let mut pending = vec![String::new()];
        while let Some(prefix) = pending.pop() {
            let inner = if prefix.is_empty() { folder.to_owned() } else { folder.join(&prefix) };
            let failed = |error| Error::io(&inner, &error);
            for entry in fs::read_dir(&inner).map_err(failed)? {
                let entry = entry.map_err(failed)?;
                let path = format!("{prefix}{}", entry.file_name().to_string_lossy());
                if path == SCHEMAS || entry.file_type().map_err(failed)?.is_dir() {
                    if in_schemas(&path) {
                        pending.push(format!("{path}/"));
                    }
                } else if belongs(&path) {
                    documents.insert(path, Document::read(&entry.path()));
                }
            }
        }
        Self::new(&folder.display().to_string(), documents)
    }

    /// Reads a folder, or else `REVISION:PATH` from the git repository around the current one.
    pub(crate) fn from_folder_or_git(side: &Path) -> Result<Self> {
        match side.to_str() {
            Some(spec) if spec.contains(':') && !side.is_absolute() && !side.exists() => {
                Self::new(spec, git::read(spec)?)
            }
            _ => Self::from_folder(side),
        }
    }

    pub(crate) fn new(shown: &str, files: BTreeMap<String, Result<Document>>) -> Result<Self> {
        let catalogs: Vec<_> = files.keys().filter(|path| !in_schemas(path)).cloned().collect();
        let mut documents = BTreeMap::new();
        let mut unreadable = BTreeMap::new();
        for (path, file) in files {
            match file {
                Ok(document) => {
                    documents.insert(path, document);
                }
                Err(error) => {
                    unreadable.insert(path, error);
                }
            }
        }
        match &catalogs[..] {
            [catalog] => Ok(Self { catalog: catalog.clone(), documents, unreadable }),
            [] => Err(Error::new(
                shown,
                format!("there is no {CATALOG_STEM}.yaml"),
                format!("name the folder that holds it, beside {SCHEMAS}/"),
            )),
            _ => Err(Error::new(
                shown,
                format!("there are several catalogs: {catalogs:?}"),
                "keep one",
            )),
        }
    }

    pub(crate) fn digest(&self) -> String {
        self.documents.iter().map(|(path, document)| document.digest(path)).collect()
    }
}

/// Hidden files are what editors and archivers leave behind.
fn in_schemas(path: &str) -> bool {
    path.split('/').next() == Some(SCHEMAS) && !path.contains("/.")
}

fn belongs(path: &str) -> bool {
    path.rsplit_once('.').is_some_and(|(stem, extension)| {
        matches!(extension, "json" | "yaml" | "yml") && (stem == CATALOG_STEM || in_schemas(path))
    })
}

/// The path that `relative` has when it stands in the document at `path`.
pub(crate) fn beside(path: &str, relative: &str) -> String {
    let mut steps: Vec<_> = path.split('/').collect();
    steps.pop();
    for step in relative.split('/') {
        match step {
            "." => {}
            ".." if steps.last().is_some_and(|last| *last != "..") => {
                steps.pop();
            }
            step => steps.push(step),
        }
    }
    steps.join("/")
}
