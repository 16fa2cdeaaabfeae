//! Sessions that choose their executors.

use std::sync::Arc;

use bma_executor_rpc::debug_as;

use super::cluster::members::Members;
use super::cluster::placement::Placement;
use super::executor::Executor;
use super::session::destination::Destination;
use super::session::handle::Session;

/// The connected agents of every process, from [`Harness::pool`](super::Harness::pool). Dropping it
/// does nothing.
///
/// A session stays with its owner while that is connected, is not draining and passes the filters.
/// Otherwise its next turn starts on the agent with the most room under its `max_sessions`, or on
/// the next if that one is busy. An open turn moves only if it is resumable, and its executor
/// has stopped, is gone for a lease, or was [abandoned](Session::abandon).
#[derive(Clone)]
#[must_use]
pub struct Pool {
    members: Arc<Members>,
    placement: Placement,
}

impl Pool {
    pub(super) fn new(members: &Arc<Members>, placement: Placement) -> Self {
        Self { members: members.clone(), placement }
    }

    /// Keeps only the executors that `admits` is true for. It is asked whenever a turn is to start,
    /// and must not block.
    pub fn filter(mut self, admits: impl Fn(&Executor) -> bool + Send + Sync + 'static) -> Self {
        self.placement.narrow(move |remote| admits(&Executor::new(remote.clone())));
        self
    }

    /// A session whose turns start in this pool.
    pub fn session(&self, session_id: &str) -> Session {
        Session::new(&self.members, session_id, Destination::Pool(self.placement.clone()))
    }
}

debug_as!(Pool);
