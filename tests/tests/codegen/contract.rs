//! A contract in memory, to edit and write out again.

use std::fs;
use std::path::Path;

use bma_codegen::diff::{Diff, Report};
use bma_tests::project;
use serde_json::{Value, json};
use tempfile::TempDir;

pub(crate) const OURS: &str = "contracts/bma/executor";

/// `/catalog` is the OpenRPC document, and `/<name>` the file `schemas/<name>.json`.
#[derive(Clone)]
pub(crate) struct Contract(pub(crate) Value);

pub(crate) fn read_json(path: &Path) -> Value {
    serde_json::from_str(&fs::read_to_string(path).unwrap()).unwrap()
}

impl Contract {
    pub(crate) fn ours() -> Self {
        let catalog = fs::read_to_string(project(OURS).join("executor.openrpc.yaml")).unwrap();
        let mut files = json!({"catalog": serde_saphyr::from_str::<Value>(&catalog).unwrap()});
        for file in fs::read_dir(project(OURS).join("schemas")).unwrap() {
            let path = file.unwrap().path();
            files[path.file_stem().unwrap().to_str().unwrap()] = read_json(&path);
        }
        Self(files)
    }

    /// Sets the value at a JSON pointer. A last step of `-` appends, and `null` removes.
    pub(crate) fn with(mut self, pointer: &str, value: Value) -> Self {
        let (parent, last) = pointer.rsplit_once('/').unwrap();
        match (self.0.pointer_mut(parent).expect(pointer), value) {
            (Value::Array(items), value) if last == "-" => items.push(value),
            (Value::Array(items), Value::Null) => {
                items.remove(last.parse().unwrap());
            }
            (Value::Array(items), value) => items[last.parse::<usize>().unwrap()] = value,
            (Value::Object(members), Value::Null) => {
                members.remove(last).expect(pointer);
            }
            (members, value) => members[last] = value,
        }
        self
    }

    /// Applies each pair of an object of pointers.
    pub(crate) fn edited(self, edits: &Value) -> Self {
        edits.as_object().unwrap().iter().fold(self, |all, (at, value)| all.with(at, value.clone()))
    }

    pub(crate) fn write_to(&self, folder: &Path) {
        fs::create_dir_all(folder.join("schemas")).unwrap();
        for (name, document) in self.0.as_object().unwrap() {
            let file = match name.as_str() {
                "catalog" => "executor.openrpc.json".to_owned(),
                _ => format!("schemas/{name}.json"),
            };
            fs::write(folder.join(file), format!("{document:#}")).unwrap();
        }
    }

    pub(crate) fn write(&self) -> TempDir {
        let folder = tempfile::tempdir().unwrap();
        self.write_to(folder.path());
        folder
    }

    pub(crate) fn diff(&self, new: &Self) -> Result<Report, bma_codegen::Error> {
        Diff::new(self.write().path(), new.write().path()).run()
    }
}
