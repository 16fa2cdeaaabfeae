//! A session's labels. Part of every store's format.

use std::collections::BTreeMap;
use std::sync::Arc;

use bma_executor_rpc::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};

const MAX_LABELS: usize = 32;
const MAX_KEY_BYTES: usize = 256;
const MAX_VALUE_BYTES: usize = 2048;
/// They are written with every step of the session.
const MAX_TOTAL_BYTES: usize = 16 << 10;

/// Shared, since every step copies the ledger.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Labels(Arc<BTreeMap<String, String>>);

/// The new value of each key, or `None` to remove it.
pub(crate) type LabelChanges = BTreeMap<String, Option<String>>;

impl Labels {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn as_map(&self) -> &BTreeMap<String, String> {
        &self.0
    }

    /// Makes all of the changes, or none.
    pub(crate) fn apply(&mut self, changes: &LabelChanges) -> Result<()> {
        let mut labels = BTreeMap::clone(&self.0);
        for (key, value) in changes {
            match value {
                Some(value) => labels.insert(key.clone(), value.clone()),
                None => labels.remove(key),
            };
        }
        if let Some(rule) = broken_rule(&labels) {
            return Err(Error::new(ErrorKind::Invalid, rule));
        }
        self.0 = labels.into();
        Ok(())
    }
}

fn broken_rule(labels: &BTreeMap<String, String>) -> Option<String> {
    let total_bytes: usize = labels.iter().map(|(key, value)| key.len() + value.len()).sum();
    if labels.len() > MAX_LABELS {
        Some(format!("a session has at most {MAX_LABELS} labels"))
    } else if labels.keys().any(|key| key.is_empty() || key.len() > MAX_KEY_BYTES) {
        Some(format!("a label's key has 1 to {MAX_KEY_BYTES} bytes"))
    } else if labels.values().any(|value| value.len() > MAX_VALUE_BYTES) {
        Some(format!("a label's value has at most {MAX_VALUE_BYTES} bytes"))
    } else if total_bytes > MAX_TOTAL_BYTES {
        Some(format!("a session's labels have at most {MAX_TOTAL_BYTES} bytes in all"))
    } else {
        None
    }
}
