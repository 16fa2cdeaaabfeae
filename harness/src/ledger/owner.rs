//! The executor that has a session, and those that had it before. Part of every store's format.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

const MAX_FORMER_OWNERS: usize = 8;

/// An executor's connection, as far as one session is concerned.
#[derive(Clone, Copy)]
pub(crate) struct Caller<'a> {
    pub(crate) executor_id: &'a Arc<str>,
    /// Rises with each registration of this executor, in any harness process.
    pub(crate) generation: u64,
    /// Whether it named the session when it registered.
    pub(crate) listed_session: bool,
    /// The same for all connections of one process of the executor.
    pub(crate) process: u64,
    /// How long an executor remembers a session while it is offline.
    pub(crate) lease: Duration,
}

/// The executor that was last sent a turn. None of this means anything for the next.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Owner {
    id: Arc<str>,
    /// Its latest connection to have touched the session.
    generation: u64,
    /// The process behind that connection.
    #[serde(default)]
    process: u64,
    /// Its latest connection that registered without the session.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    lost_at: Option<u64>,
    /// Whether it has yet to accept a turn.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_on_trial: bool,
    /// Whether its `session.ended` for a conversation that is closed already may still come.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    expects_ended: bool,
    /// A turn that has ended in the log, and that it may still be running.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    abandoned_turn: Option<Arc<str>>,
}

impl Owner {
    pub(crate) fn new(caller: Caller<'_>) -> Self {
        Self {
            id: caller.executor_id.clone(),
            generation: caller.generation,
            process: caller.process,
            lost_at: None,
            is_on_trial: true,
            expects_ended: false,
            abandoned_turn: None,
        }
    }

    pub(crate) fn id(&self) -> &Arc<str> {
        &self.id
    }

    pub(crate) fn generation(&self) -> u64 {
        self.generation
    }

    pub(crate) fn process(&self) -> u64 {
        self.process
    }

    pub(crate) fn note_connection(&mut self, caller: Caller<'_>) {
        self.generation = caller.generation;
        self.process = caller.process;
        if !caller.listed_session {
            self.lost_at = Some(caller.generation);
        }
    }

    pub(crate) fn has_lost_the_session_since(&self, generation: u64) -> bool {
        self.lost_at > Some(generation)
    }

    pub(crate) fn is_on_trial(&self) -> bool {
        self.is_on_trial
    }

    /// An executor runs one turn of a session at a time, so any abandoned one is over.
    pub(crate) fn note_accepted_turn(&mut self) {
        self.is_on_trial = false;
        self.abandoned_turn = None;
    }

    pub(crate) fn abandoned_turn(&self) -> Option<&Arc<str>> {
        self.abandoned_turn.as_ref()
    }

    pub(crate) fn set_abandoned_turn(&mut self, turn_id: Option<Arc<str>>) {
        self.abandoned_turn = turn_id;
    }

    pub(crate) fn expect_ended(&mut self, is_expected: bool) {
        self.expects_ended = is_expected;
    }

    /// Says whether a `session.ended` that has come is the expected one, and so is old news.
    pub(crate) fn take_expected_ended(&mut self) -> bool {
        std::mem::take(&mut self.expects_ended)
    }
}

/// The latest few executors that the session has left.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct FormerOwners {
    /// They may still hold something for the present conversation.
    ids: Vec<Arc<str>>,
    abandoned_turns: Vec<AbandonedTurn>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct AbandonedTurn {
    executor_id: Arc<str>,
    turn_id: Arc<str>,
}

fn push_bounded<T>(list: &mut Vec<T>, item: T) {
    list.push(item);
    if list.len() > MAX_FORMER_OWNERS {
        list.remove(0);
    }
}

impl FormerOwners {
    pub(crate) fn is_empty(&self) -> bool {
        self.ids.is_empty() && self.abandoned_turns.is_empty()
    }

    pub(crate) fn ids(&self) -> &[Arc<str>] {
        &self.ids
    }

    /// The list is one short of full while the session is back with one of them.
    pub(crate) fn may_have_forgotten_some(&self) -> bool {
        self.ids.len() + 1 >= MAX_FORMER_OWNERS
    }

    pub(crate) fn add(&mut self, owner: Owner) {
        if let Some(turn_id) = &owner.abandoned_turn {
            self.add_abandoned_turn(&owner.id, turn_id);
        }
        push_bounded(&mut self.ids, owner.id);
    }

    pub(crate) fn add_abandoned_turn(&mut self, executor_id: &Arc<str>, turn_id: &Arc<str>) {
        let abandoned =
            AbandonedTurn { executor_id: executor_id.clone(), turn_id: turn_id.clone() };
        push_bounded(&mut self.abandoned_turns, abandoned);
    }

    pub(crate) fn remove(&mut self, executor_id: &str) {
        self.ids.retain(|id| **id != *executor_id);
    }

    /// They have been told that the conversation is closed.
    pub(crate) fn clear_ids(&mut self) {
        self.ids.clear();
    }

    pub(crate) fn abandoned_on(&self, executor_id: &str) -> impl Iterator<Item = &Arc<str>> {
        self.abandoned_turns
            .iter()
            .filter(move |turn| *turn.executor_id == *executor_id)
            .map(|turn| &turn.turn_id)
    }

    pub(crate) fn forget_turn(&mut self, turn_id: &str) {
        self.abandoned_turns.retain(|turn| *turn.turn_id != *turn_id);
    }
}
