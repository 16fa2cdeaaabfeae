//! A session's labels: its metadata, and the server's own. Part of the stored format.

use std::collections::BTreeMap;

use crate::error::{ApiError, Result};
use crate::executors::Group;

pub(crate) type Labels = BTreeMap<String, String>;

const OWN_PREFIX: &str = "bma.";
pub(crate) const AGENT: &str = "bma.agent";
pub(crate) const ENVIRONMENT: &str = "bma.environment";
pub(crate) const TITLE: &str = "bma.title";
/// A label can only be matched, so the default list needs one that archived sessions do not match.
pub(crate) const IS_ARCHIVED: &str = "bma.is_archived";
pub(crate) const ARCHIVED_AT: &str = "bma.archived_at";
/// The digest of the request that made it, if that had events.
pub(crate) const MADE_BY: &str = "bma.made_by";

const MAX_PAIRS: usize = 16;
const MAX_KEY_CHARS: usize = 64;
const MAX_VALUE_CHARS: usize = 512;
/// Leaves room for the server's own among a session's 16 KiB.
const MAX_METADATA_BYTES: usize = 12 << 10;
const MAX_TITLE_BYTES: usize = 2048;
const MAX_ENVIRONMENT_BYTES: usize = 256;

/// There is none unless the session is one of this API.
pub(crate) fn group_in(labels: &Labels) -> Option<Group> {
    labels.get(AGENT)?.parse().ok()
}

pub(crate) fn metadata_in(labels: &Labels) -> Labels {
    let mut metadata = labels.clone();
    metadata.retain(|key, _| !key.starts_with(OWN_PREFIX));
    metadata
}

pub(crate) fn check_key(key: &str) -> Result<()> {
    let is_fit = (1..=MAX_KEY_CHARS).contains(&key.chars().count()) && !key.starts_with(OWN_PREFIX);
    require(is_fit, || {
        format!(
            "a key of `metadata` has 1 to {MAX_KEY_CHARS} characters, and does not begin with `{OWN_PREFIX}`"
        )
    })
}

pub(crate) fn check_metadata(metadata: &Labels) -> Result<()> {
    metadata.keys().try_for_each(|key| check_key(key))?;
    let bytes: usize = metadata.iter().map(|(key, value)| key.len() + value.len()).sum();
    let values_fit = metadata.values().all(|value| value.chars().count() <= MAX_VALUE_CHARS);
    require(metadata.len() <= MAX_PAIRS && values_fit && bytes <= MAX_METADATA_BYTES, || {
        format!(
            "`metadata` has at most {MAX_PAIRS} pairs, {MAX_VALUE_CHARS} characters in a value, and {MAX_METADATA_BYTES} bytes"
        )
    })
}

pub(crate) fn check_title(title: &str) -> Result<()> {
    require(title.len() <= MAX_TITLE_BYTES, || {
        format!("`title` has at most {MAX_TITLE_BYTES} bytes")
    })
}

pub(crate) fn check_environment(id: &str) -> Result<()> {
    require(id.len() <= MAX_ENVIRONMENT_BYTES, || {
        format!("`environment_id` has at most {MAX_ENVIRONMENT_BYTES} bytes")
    })
}

fn require(holds: bool, rule: impl FnOnce() -> String) -> Result<()> {
    holds.then_some(()).ok_or_else(|| ApiError::invalid(rule()))
}
