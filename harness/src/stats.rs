//! What a harness counts.

use serde::Serialize;

use super::cluster::members::Members;

/// From [`Harness::stats`](super::Harness::stats). The first three are of all the processes that
/// share the store. The rest are this process's own, since its start.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// The processes that are in touch, this one included.
    pub processes: usize,
    /// The executors that are connected.
    pub executors: usize,
    /// The sessions with an open turn, or `None` if the store did not answer.
    pub open_turns: Option<usize>,
    /// The events that it has stored, late ones included.
    pub events_stored: u64,
    /// The upgrades that it has refused, and the messages of executors that it has failed.
    pub refusals: u64,
    /// The calls that it has sent through another process.
    pub relayed_calls: u64,
    /// The calls to the store that failed or took too long.
    pub store_failures: u64,
}

pub(super) async fn gather(members: &Members) -> Stats {
    let storage = members.logs().storage();
    let open = storage.open_sessions(None).await;
    Stats {
        processes: members.fleet().peers().len() + 1,
        executors: members.ids().len(),
        open_turns: open.ok().map(|open| open.len()),
        events_stored: storage.events_stored().get(),
        refusals: members.refusals().get(),
        relayed_calls: members.fleet().relayed_calls(),
        store_failures: storage.failures(),
    }
}
