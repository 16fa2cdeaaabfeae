//! A platform that prints what happens, over a store that misbehaves when a message asks it to.

use std::collections::HashSet;
use std::io::Write;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bma_executor_sdk::BlockText;
use bma_executor_sdk::harness::store::{
    Commit, Committed, Listed, Relay, Store, StoreError, Stretch, Versioned,
};
use bma_executor_sdk::harness::{AgentPlatform, Entry, Executor, Record, StoredEvent};
use bma_executor_sdk::protocol::types::{
    AgentCapability, AgentEvent, InteractionCancelParams, InteractionRequestParams,
    ModelTokenRefreshParams, ModelTokenRefreshResult, SessionEventDeltaParams,
};
use serde::Serialize;

/// What the harness prints of its own accord.
#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Line<'a> {
    Listening(&'a str),
    Registered { executor: &'a str, agent: Option<Box<AgentCapability>> },
    Event(&'a StoredEvent),
    Delta(&'a SessionEventDeltaParams),
    Interaction(&'a InteractionRequestParams),
    InteractionCanceled(&'a InteractionCancelParams),
}

pub(crate) fn print(line: &impl Serialize) {
    // A reader that has gone closes our input too, which ends the program.
    let _ = writeln!(std::io::stdout(), "{}", serde_json::to_string(line).unwrap_or_default());
}

pub(crate) struct Printing<S> {
    store: Moody<S>,
    is_quiet: bool,
}

impl<S> Printing<S> {
    pub(crate) fn new(inner: S, is_quiet: bool) -> Self {
        Self { store: Moody { inner, failed_once: Mutex::default() }, is_quiet }
    }
}

impl<S: Store> AgentPlatform for Printing<S> {
    type Store = Moody<S>;

    fn store(&self) -> &Moody<S> {
        &self.store
    }

    fn registered(&self, executor: &Executor) {
        let agent = executor.agent_capability().map(Box::new);
        print(&Line::Registered { executor: executor.id(), agent });
    }

    fn stored(&self, _: &str, entry: &Entry) {
        if let Record::Event(stored) | Record::LateEvent(stored) = &entry.record
            && (!self.is_quiet || entry.turn_outcome().is_some())
        {
            print(&Line::Event(stored));
        }
    }

    fn delta(&self, delta: &SessionEventDeltaParams) {
        if !self.is_quiet {
            print(&Line::Delta(delta));
        }
    }

    fn interaction_opened(&self, request: &InteractionRequestParams) {
        print(&Line::Interaction(request));
    }

    fn interaction_canceled(&self, cancel: &InteractionCancelParams) {
        print(&Line::InteractionCanceled(cancel));
    }

    async fn issue_model_token(
        &self,
        _: &str,
        params: &ModelTokenRefreshParams,
    ) -> bma_executor_sdk::Result<ModelTokenRefreshResult> {
        let token = format!("model-token-{}", params.turn_id);
        Ok(ModelTokenRefreshResult::new("2099-01-01T00:00:00Z", "http://127.0.0.1/v1", token))
    }
}

/// Fails its first attempt at the message `store:fail-once`, and dawdles over `store:slow`.
pub(crate) struct Moody<S> {
    inner: S,
    failed_once: Mutex<HashSet<(String, String)>>,
}

impl<S: Store> Store for Moody<S> {
    async fn commit(&self, commit: Commit) -> Result<Committed, StoreError> {
        for entry in commit.entries.iter().filter(|entry| entry.json.contains("store:")) {
            let Record::Event(stored) = Record::from_json(&entry.json) else { continue };
            let AgentEvent::AgentMessage(message) = &stored.event else { continue };
            let ids = (stored.session_id.clone(), stored.event_id.clone());
            match message.content.text().as_str() {
                "store:slow" => tokio::time::sleep(Duration::from_millis(300)).await,
                "store:fail-once"
                    if self.failed_once.lock().is_ok_and(|mut all| all.insert(ids)) =>
                {
                    return Err(StoreError::unavailable("the message asked for a failure"));
                }
                _ => {}
            }
        }
        self.inner.commit(commit).await
    }

    async fn load(&self, id: &str) -> Result<Option<Versioned>, StoreError> {
        self.inner.load(id).await
    }

    async fn read(&self, id: &str, from: u64, limit: usize) -> Result<Vec<Arc<str>>, StoreError> {
        self.inner.read(id, from, limit).await
    }

    async fn find(&self, id: &str, key: &str) -> Result<Option<u64>, StoreError> {
        self.inner.find(id, key).await
    }

    async fn list_open(&self, holder: Option<&str>) -> Result<Vec<(String, String)>, StoreError> {
        self.inner.list_open(holder).await
    }

    async fn watch(&self, changed: impl Fn(Option<&str>) + Send + Sync) {
        self.inner.watch(changed).await;
    }

    async fn list(&self, below: (u64, &str), limit: usize) -> Result<Vec<Listed>, StoreError> {
        self.inner.list(below, limit).await
    }

    async fn list_in(&self, stretch: Stretch<'_>) -> Result<Vec<Listed>, StoreError> {
        self.inner.list_in(stretch).await
    }

    async fn read_feed(&self, from: u64, limit: usize) -> Result<Vec<(u64, String)>, StoreError> {
        self.inner.read_feed(from, limit).await
    }

    async fn feed_end(&self) -> Result<u64, StoreError> {
        self.inner.feed_end().await
    }

    async fn prune_feed(&self, before: u64) -> Result<(), StoreError> {
        self.inner.prune_feed(before).await
    }

    fn can_erase(&self) -> bool {
        self.inner.can_erase()
    }

    async fn erase(&self, id: &str, version: u64) -> Result<bool, StoreError> {
        self.inner.erase(id, version).await
    }

    async fn relay(&self, relay: &Relay) -> Result<(), StoreError> {
        self.inner.relay(relay).await
    }
}
