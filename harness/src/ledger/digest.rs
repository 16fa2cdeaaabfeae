//! Digests by which the ledger tells two values apart without holding either.

use std::collections::BTreeMap;

use bma_executor_protocol::types::TurnStartParams;
use bma_executor_rpc::ids::hex;
use bma_executor_rpc::json::to_json;
use bma_executor_rpc::trace::is_trace_key;
use ring::digest::{Context, SHA256};
use serde::{Deserialize, Serialize};

/// It does not depend on the order of members. `salt` keeps equal values from being recognised.
pub(crate) fn digest(salt: &str, value: &impl Serialize) -> String {
    let mut sorted = serde_json::to_value((salt, value)).unwrap_or_default();
    sorted.sort_all_objects();
    let mut context = Context::new(&SHA256);
    context.update(to_json(&sorted).as_bytes());
    hex(&context.finish().as_ref()[..16])
}

/// What a turn runs under. Part of every store's format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct SettingsDigest {
    metadata: Option<String>,
    config: Option<String>,
}

impl SettingsDigest {
    /// Of the settings in `params`, for comparison with those of the turn `turn_id`.
    pub(crate) fn new(turn_id: &str, params: &TurnStartParams) -> Self {
        let entries = params.metadata.iter().flatten().filter(|(key, _)| !is_trace_key(key));
        let metadata = Some(BTreeMap::from_iter(entries)).filter(|metadata| !metadata.is_empty());
        let config = params.config.as_ref().filter(|config| to_json(config) != "{}");
        Self {
            metadata: metadata.map(|metadata| digest(turn_id, &metadata)),
            config: config.map(|config| digest(turn_id, config)),
        }
    }

    pub(crate) fn has_metadata(&self) -> bool {
        self.metadata.is_some()
    }

    pub(crate) fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Whether a message with these settings may run under `turn`'s. What it lacks, it leaves open.
    pub(crate) fn agrees_with(&self, turn: &Self) -> bool {
        (self.metadata.is_none() || self.metadata == turn.metadata)
            && (self.config.is_none() || self.config == turn.config)
    }
}
