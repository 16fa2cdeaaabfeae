//! What a harness counts.

use serde::Serialize;

use super::cluster::members::Members;
use crate::ledger::listings::List;
use crate::ledger::state::Ledger;
use crate::log::timing::Timing;
use crate::session::catalog;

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
    /// The approvals, questions and custom tool calls that wait for an answer, in the whole store, or `None`
    /// if that does not answer.
    pub waiting_approvals: Option<usize>,
    /// The messages in all queues of the store, or `None` if that does not answer.
    pub queued_messages: Option<usize>,
    /// The interrupted turns that this process has resumed.
    pub resumed_turns: u64,
    /// From sending a turn to its first event, for those whose first event came to this process.
    pub time_to_first_event: Timing,
    /// From an event's arrival in this process until it is stored and its ack is ready.
    pub time_to_ack: Timing,
}

pub(super) async fn gather(members: &Members) -> Stats {
    let storage = members.logs().storage();
    let (open, waiting_approvals, queued_messages) = tokio::join!(biased;
        storage.open_sessions(None),
        sum_over(members, List::Waiting, |ledger| ledger.waits().unanswered().count()),
        sum_over(members, List::Queued, |ledger| ledger.queue().iter().len()),
    );
    Stats {
        processes: members.fleet().peers().len() + 1,
        executors: members.ids().len(),
        open_turns: open.ok().map(|open| open.len()),
        events_stored: storage.events_stored().get(),
        refusals: members.refusals().get(),
        relayed_calls: members.fleet().relayed_calls(),
        store_failures: storage.failures(),
        waiting_approvals,
        queued_messages,
        resumed_turns: storage.turns_resumed().get(),
        time_to_first_event: members.time_to_first_event().read(),
        time_to_ack: members.time_to_ack().read(),
    }
}

async fn sum_over(
    members: &Members,
    list: List<'_>,
    count: impl Fn(&Ledger) -> usize,
) -> Option<usize> {
    let mut sum = 0;
    catalog::for_each_in(members, list, |_, ledger| sum += count(ledger)).await.ok()?;
    Some(sum)
}
