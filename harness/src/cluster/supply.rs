//! Asking the application for what is never stored of a turn.

use std::collections::BTreeMap;

use bma_executor_rpc::Result;
use futures_util::future::BoxFuture;

/// A turn that is to start without its sender, for
/// [`AgentPlatform::resume_turn`](crate::AgentPlatform::resume_turn).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct InterruptedTurn {
    /// Its session.
    pub session_id: String,
    /// The turn.
    pub turn_id: String,
    /// The executor that was last sent a turn of the session, or empty if none was.
    pub executor_id: String,
    /// The session's labels.
    pub labels: BTreeMap<String, String>,
    /// Whether it is that of a queued message, and so has not lost an agent but has yet to get one.
    pub is_queued: bool,
}

pub(crate) struct Supplied {
    pub(crate) metadata: Option<BTreeMap<String, String>>,
    /// By an executor's id.
    pub(crate) admits: Box<dyn Fn(&str) -> bool + Send + Sync>,
}

pub(crate) trait Supplier: Send + Sync {
    fn supply<'a>(&'a self, turn: &'a InterruptedTurn) -> BoxFuture<'a, Result<Option<Supplied>>>;
}
