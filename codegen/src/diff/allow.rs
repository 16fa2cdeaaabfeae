//! The file of known breaks.

use std::path::Path;

use serde::Deserialize;

use super::rules::RULES;
use crate::error::{Error, Result};
use crate::load::Document;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Entry {
    pub(super) rule: String,
    pub(super) location: String,
    pub(super) reason: String,
}

pub(super) fn read(path: &Path) -> Result<(Document, Vec<Entry>)> {
    let document = Document::read(path)?;
    let refused = |problem: String| {
        let remedy = "write a list whose entries each have a `rule` from `bma-codegen rules`, a \
                      `location` as a finding gives it, and a `reason`";
        Error::new(path.display(), problem, remedy)
    };
    let entries = Option::<Vec<Entry>>::deserialize(&document.root)
        .map_err(|error| refused(error.to_string()))?;
    let entries = entries.unwrap_or_default();
    for entry in &entries {
        if !RULES.iter().any(|rule| rule.id == entry.rule) {
            return Err(refused(format!("there is no rule `{}`", entry.rule)));
        }
        if entry.reason.trim().is_empty() {
            return Err(refused(format!("the entry for `{}` gives no reason", entry.location)));
        }
    }
    Ok((document, entries))
}
