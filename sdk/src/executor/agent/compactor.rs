//! The one function that an agent's author writes for compaction.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock};

use bma_executor_rpc::debug_as;
use bma_executor_rpc::sync::lock;
use bma_executor_rpc::usage::{Tokens, Usage};
use futures_util::future::BoxFuture;

use super::error::AgentError;
use super::model_credentials::ModelCredentials;
use crate::executor::core::history::HistoryItem;

/// Makes a summary of a conversation, for [`Client::compact_with`](crate::executor::Client::compact_with).
/// An `async fn(Compaction) -> Result<String, AgentError>` is one.
pub trait Compactor: Send + Sync + 'static {
    /// Gives the text that is to stand for the whole history from now on. It must not be blank, and has
    /// at most 512 KiB. A history of over 32 MiB comes in parts, each beginning with the summary so far.
    /// On a cancel or at the deadline, the future is dropped.
    ///
    /// # Errors
    /// An error leaves the conversation as it was.
    fn summarize(
        &self,
        compaction: Compaction,
    ) -> impl Future<Output = Result<String, AgentError>> + Send;
}

impl<F, Summary> Compactor for F
where
    F: Fn(Compaction) -> Summary + Send + Sync + 'static,
    Summary: Future<Output = Result<String, AgentError>> + Send,
{
    fn summarize(
        &self,
        compaction: Compaction,
    ) -> impl Future<Output = Result<String, AgentError>> + Send {
        self(compaction)
    }
}

pub(crate) type Summarize =
    Arc<dyn Fn(Compaction) -> BoxFuture<'static, Result<String, AgentError>> + Send + Sync>;
pub(crate) type SharedCompactor = Arc<OnceLock<Summarize>>;

pub(crate) fn erase(compactor: impl Compactor) -> Summarize {
    let compactor = Arc::new(compactor);
    Arc::new(move |compaction| {
        let compactor = compactor.clone();
        Box::pin(async move { compactor.summarize(compaction).await })
    })
}

/// What a [`Compactor`] works from.
pub struct Compaction {
    history: Vec<HistoryItem>,
    setting: Arc<Setting>,
}

/// What the parts of one compaction share.
pub(super) struct Setting {
    pub(super) session_id: Arc<str>,
    pub(super) model: Option<String>,
    pub(super) metadata: BTreeMap<String, String>,
    pub(super) credentials: Option<ModelCredentials>,
    pub(super) usage: Mutex<Usage>,
}

impl Compaction {
    pub(super) fn new(history: Vec<HistoryItem>, setting: &Arc<Setting>) -> Self {
        Self { history, setting: setting.clone() }
    }

    /// All that the summary is to stand for, oldest first. It begins with the last summary, if there is one.
    #[must_use]
    pub fn history(&self) -> &[HistoryItem] {
        &self.history
    }

    /// Whose conversation it is.
    #[must_use]
    pub fn session_id(&self) -> &str {
        &self.setting.session_id
    }

    /// The model that the harness has named, or that the turn's config names.
    #[must_use]
    pub fn model(&self) -> Option<&str> {
        self.setting.model.as_deref()
    }

    /// That of the harness's request, or of the turn.
    #[must_use]
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.setting.metadata
    }

    /// The platform's model credentials, if the request or the turn brought any.
    #[must_use]
    pub fn model_credentials(&self) -> Option<&ModelCredentials> {
        self.setting.credentials.as_ref()
    }

    /// Counts the tokens that the summary took, as [`Turn::report_usage`](crate::executor::Turn::report_usage)
    /// does. Outside a turn they travel with the receipt, so those of a failed compaction are not counted.
    pub fn report_usage(&self, model: &str, tokens: Tokens) {
        lock(&self.setting.usage).add(model, tokens);
    }
}

debug_as!(Compaction, |it| session_id: it.session_id(), items: it.history.len());
