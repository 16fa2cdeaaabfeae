//! How often a conversation has been compacted, and the compaction whose outcome is not known yet. Part of
//! every store's format.

use std::sync::Arc;
use std::time::Duration;

use bma_executor_rpc::compaction::Identity;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Compactions {
    context_version: i64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    unsettled: Option<Unsettled>,
}

/// It holds back the session's messages.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Unsettled {
    identity: Arc<Identity>,
    /// Unless it was sent more than once.
    only_attempt: Option<Arc<str>>,
    /// Its caller raises this for as long as it waits.
    signs_of_life: u64,
    /// Once the caller has given no sign for so long, anyone may cancel it.
    max_silence: Duration,
}

impl Unsettled {
    pub(crate) fn identity(&self) -> &Identity {
        &self.identity
    }

    pub(crate) fn max_silence(&self) -> Duration {
        self.max_silence
    }
}

impl Compactions {
    pub(crate) fn is_unused(&self) -> bool {
        *self == Self::default()
    }

    pub(crate) fn context_version(&self) -> i64 {
        self.context_version
    }

    pub(crate) fn unsettled(&self) -> Option<&Unsettled> {
        self.unsettled.as_ref()
    }

    pub(crate) fn is_unsettled(&self, operation_id: &str) -> bool {
        self.unsettled.as_ref().is_some_and(|it| it.identity.operation_id == operation_id)
    }

    fn unsettled_mut(&mut self, operation_id: &str) -> Option<&mut Unsettled> {
        self.unsettled.as_mut().filter(|it| it.identity.operation_id == operation_id)
    }

    /// Does nothing while another is unsettled.
    pub(crate) fn note_attempt(
        &mut self,
        identity: Identity,
        attempt: &str,
        max_silence: Duration,
    ) {
        if let Some(repeated) = self.unsettled_mut(&identity.operation_id) {
            repeated.only_attempt.take_if(|only| **only != *attempt);
        }
        self.unsettled.get_or_insert_with(|| Unsettled {
            identity: identity.into(),
            only_attempt: Some(attempt.into()),
            signs_of_life: 0,
            max_silence,
        });
    }

    pub(crate) fn note_sign_of_life(&mut self, operation_id: &str) {
        if let Some(unsettled) = self.unsettled_mut(operation_id) {
            unsettled.signs_of_life += 1;
        }
    }

    /// An attempt that was not looked at says nothing about another.
    pub(crate) fn drop_attempt(&mut self, attempt: &str) {
        self.unsettled.take_if(|it| it.only_attempt.as_deref() == Some(attempt));
    }

    pub(crate) fn settle(&mut self, operation_id: &str) {
        self.unsettled.take_if(|it| it.identity.operation_id == operation_id);
    }

    pub(crate) fn reach_version(&mut self, context_version: i64) {
        self.context_version = self.context_version.max(context_version);
    }
}

/// The key of the entry that has its receipt.
pub(crate) fn receipt_key(operation_id: &str) -> String {
    format!("compacted:{operation_id}")
}
