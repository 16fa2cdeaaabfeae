//! Reads a contract out of a git revision, leaving the work tree alone.

use std::collections::BTreeMap;
use std::process::Command;

use super::{Document, MAX_FILE_BYTES, belongs, too_large};
use crate::error::{Error, Result};

pub(super) fn read(spec: &str) -> Result<BTreeMap<String, Document>> {
    let git = |arguments: &[&str]| {
        let output = Command::new("git")
            .args(arguments)
            .output()
            .map_err(|error| Error::new(spec, format!("cannot run git: {error}"), "install git"))?;
        if output.status.success() {
            return Ok(output.stdout);
        }
        Err(Error::new(
            spec,
            format!(
                "this is no folder, and git has no such revision and path ({})",
                String::from_utf8_lossy(&output.stderr).trim()
            ),
            "a shallow clone lacks other revisions: run `git fetch --unshallow`, or check out \
             with `fetch-depth: 0`. The path counts from the repository's root",
        ))
    };
    let listing = git(&["ls-tree", "--full-tree", "-r", "-z", "-l", "--end-of-options", spec])?;
    let mut documents = BTreeMap::new();
    for entry in String::from_utf8_lossy(&listing).split('\0') {
        let Some((facts, path)) = entry.split_once('\t').filter(|(_, path)| belongs(path)) else {
            continue;
        };
        if let [_, "blob", object, size] = facts.split_whitespace().collect::<Vec<_>>()[..] {
            let shown = format!("{}/{path}", spec.trim_end_matches('/'));
            if size.parse().is_ok_and(|size: u64| size > MAX_FILE_BYTES) {
                return Err(too_large(&shown));
            }
            documents.insert(
                path.to_owned(),
                Document::new(shown, git(&["cat-file", "blob", object])?)?,
            );
        }
    }
    Ok(documents)
}
