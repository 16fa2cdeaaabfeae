//! A conversation's summaries and cancelled compactions in the working log. Each entry of the log points
//! at the latest of them before it, so finding one reads nothing else.

use bma_executor_rpc::compaction::Identity;
use bma_executor_rpc::ids::new_id;
use bma_executor_rpc::resume::APPENDING_TURN;
use bma_executor_rpc::{Error, ErrorKind, Result};

use super::live_turn::LiveTurn;
use super::record_reader::{Failure, call, last_sequence, read_step};
use crate::executor::core::summary::Summary;
use crate::executor::core::turn_record::{NewStep, Place, Step, damaged, entry_of};
use crate::protocol::methods::WorkingLogAppend;
use crate::protocol::types::WorkingLogAppendParams;

/// The log as it stood when it was opened.
pub(crate) struct ContextLog<'a> {
    /// The turn or the compaction that reads it.
    scope: &'a LiveTurn,
    next_place: Place,
}

pub(super) enum Entry {
    Summarized(Summary),
    Barred(Identity),
}

impl Entry {
    pub(super) fn identity(&self) -> Option<&Identity> {
        match self {
            Self::Summarized(summary) => summary.identity(),
            Self::Barred(identity) => Some(identity),
        }
    }
}

impl<'a> ContextLog<'a> {
    pub(super) async fn open(scope: &'a LiveTurn) -> Result<Self, Failure> {
        let next_place = match last_sequence(scope).await? {
            0 => Place { turn_id: String::new(), first_sequence: 1, context_at: None },
            last => read_step(scope, last).await?.next_place(),
        };
        Ok(Self { scope, next_place })
    }

    /// The latest entry for which `is_last` holds.
    async fn search(&self, is_last: impl Fn(&Entry) -> bool) -> Result<Option<Entry>, Failure> {
        let mut next = self.next_place.context_at;
        while let Some(sequence) = next {
            let recorded = read_step(self.scope, sequence).await?;
            let entry = match recorded.step {
                Step::Summarized(summary) => Entry::Summarized(*summary),
                Step::Barred(identity) => Entry::Barred(identity),
                _ => return Err(Failure::Unreadable(damaged())),
            };
            if is_last(&entry) {
                return Ok(Some(entry));
            }
            next = recorded.place.context_at;
        }
        Ok(None)
    }

    pub(super) async fn latest_summary(&self) -> Result<Option<Summary>, Failure> {
        Ok(match self.search(|entry| matches!(entry, Entry::Summarized(_))).await? {
            Some(Entry::Summarized(summary)) => Some(summary),
            _ => None,
        })
    }

    /// What has become of the compaction with this operation's id.
    pub(super) async fn outcome_of(&self, identity: &Identity) -> Result<Option<Entry>, Failure> {
        let is_meant = |entry: &Entry| {
            entry.identity().is_some_and(|found| found.operation_id == identity.operation_id)
        };
        // It was asked for after the compaction that made the version which it expects.
        let is_too_old = |entry: &Entry| {
            entry.identity().is_some_and(|found| {
                matches!(entry, Entry::Summarized(_))
                    && found.expected_context_version < identity.expected_context_version
            })
        };
        Ok(self.search(|entry| is_meant(entry) || is_too_old(entry)).await?.filter(is_meant))
    }

    /// The harness skips a known key, so a compaction gets a summary or a bar, and never both.
    pub(super) async fn append(self, entry: Entry) -> Result<()> {
        let key = entry.identity().map_or_else(
            || new_id("step"),
            |identity| format!("compaction:{}", identity.operation_id),
        );
        let mut params = WorkingLogAppendParams::new(&**self.scope.session_id());
        let step: NewStep = match entry {
            Entry::Summarized(summary) => {
                // So that it cannot land after its conversation has gone on, or been closed.
                let _ = params.set_member(APPENDING_TURN, self.scope.turn_id().to_string().into());
                Step::Summarized(summary.into())
            }
            Entry::Barred(identity) => Step::Barred(identity),
        };
        let entry = entry_of(&key, self.next_place, &step);
        params.entries = Some(vec![entry.map_err(|error| Error::new(ErrorKind::Invalid, error))?]);
        call::<WorkingLogAppend>(self.scope, &params).await.map(drop)
    }
}

/// A harness that keeps no working log has none.
pub(crate) async fn latest_summary(turn: &LiveTurn) -> Result<Option<Summary>> {
    match ContextLog::open(turn).await {
        Ok(log) => Ok(log.latest_summary().await?),
        Err(Failure::NotKept) => Ok(None),
        Err(failure) => Err(failure.into()),
    }
}

/// Stores a summary that the agent has made in the middle of its turn.
pub(crate) async fn store_in_turn(turn: &LiveTurn, summary: Summary) -> Result<()> {
    match turn.steps() {
        Some(steps) => {
            steps.add(Step::Summarized(summary.into()));
            turn.flush_record().await
        }
        None => ContextLog::open(turn).await?.append(Entry::Summarized(summary)).await,
    }
}
