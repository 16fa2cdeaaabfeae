//! Tells the harness which executors may take a turn that is queued or interrupted.

use bma_executor_sdk::harness::store::Store;
use bma_executor_sdk::harness::{AgentPlatform, InterruptedTurn, Resumption};
use bma_executor_sdk::{Error, ErrorKind, Result};

use super::labels::group_in;

pub(crate) struct Platform<S>(S);

impl<S> Platform<S> {
    pub(crate) fn new(store: S) -> Self {
        Self(store)
    }
}

impl<S: Store> AgentPlatform for Platform<S> {
    type Store = S;

    fn store(&self) -> &S {
        &self.0
    }

    async fn resume_turn(&self, turn: &InterruptedTurn) -> Result<Option<Resumption>> {
        let no_agent = || Error::new(ErrorKind::Invalid, "the session has no agent");
        let group = group_in(&turn.labels).ok_or_else(no_agent)?;
        Ok(Some(Resumption::new().filter(group.into_filter())))
    }
}
