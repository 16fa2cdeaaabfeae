//! One agent session: its phase, what it remembers, and how each request is judged.
//! It knows no socket, disk or clock.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::sync::Arc;

use serde_json::value::RawValue;
use tokio::sync::oneshot;

use super::Turn;
use super::journal::Journal;
use super::outbox::Outbox;
use crate::protocol::types::{
    AgentCustomToolResultParams, InteractionResponseParams, JsonRpcErrorCode as Code,
    SessionCloseParams, SessionEventDeltaParams, TurnCancelParams, TurnInputParams,
    TurnStartParams,
};
use crate::rpc::Reply;
use crate::{Error, Result};

const REMEMBERED_TURNS: usize = 1024;
const REMEMBERED_INPUTS: usize = 4096;
const MAX_QUEUED_INPUTS: usize = 256;

/// The requests whose order matters within a session.
pub(super) enum Request {
    Start(TurnStartParams),
    Input(TurnInputParams),
    Cancel(TurnCancelParams),
    Close(SessionCloseParams),
}

impl Request {
    pub(super) fn session_id(&self) -> &str {
        match self {
            Self::Start(params) => &params.session_id,
            Self::Input(params) => &params.session_id,
            Self::Cancel(params) => &params.session_id,
            Self::Close(params) => &params.session_id,
        }
    }
}

#[derive(Default)]
pub(super) enum Phase {
    #[default]
    Idle,
    /// `open_turn` or `turn_ended` runs, and requests wait for it.
    InHook,
    Running(Box<Running>),
}

pub(super) struct Running {
    pub(super) turn: Turn,
    pub(super) inputs: InputQueue,
    pub(super) interactions: BTreeMap<String, OpenInteraction>,
    /// A harness answers an id once.
    pub(super) used_interaction_ids: HashSet<String>,
    pub(super) custom_calls: BTreeMap<String, oneshot::Sender<AgentCustomToolResultParams>>,
    /// Set once the outbox has ended the turn in place of a rejected event.
    pub(super) rejection: Option<String>,
}

pub(super) struct OpenInteraction {
    pub(super) answer: oneshot::Sender<InteractionResponseParams>,
    /// Only what the harness may have seen needs withdrawing.
    pub(super) was_sent: bool,
}

#[derive(Default)]
pub(super) struct InputQueue {
    pub(super) waiting: VecDeque<TurnInputParams>,
    pub(super) is_closed: bool,
}

impl InputQueue {
    pub(super) fn offer(&mut self, input: TurnInputParams) -> Result<()> {
        if self.is_closed {
            Err(not_the_running_turn())
        } else if self.waiting.len() >= MAX_QUEUED_INPUTS {
            Err(Error::busy("the turn has too many unread inputs"))
        } else {
            self.waiting.push_back(input);
            Ok(())
        }
    }
}

pub(super) fn not_the_running_turn() -> Error {
    Error::refused(Code::CONFLICT, "that turn takes no more input")
}

pub(super) struct PastTurn {
    /// Its key in the outbox file.
    pub(super) key: i64,
    pub(super) id: Arc<str>,
    pub(super) result: Box<RawValue>,
    /// Whether the harness refused its ending, as it does once the session has moved.
    pub(super) owes_ending: bool,
}

/// The turns and inputs that were accepted, so that a repeat runs nothing.
#[derive(Default)]
pub(super) struct Memory {
    pub(super) turns: VecDeque<PastTurn>,
    inputs: VecDeque<Box<str>>,
}

impl Memory {
    pub(super) fn result_of(&self, turn_id: &str) -> Option<&RawValue> {
        self.turns.iter().rev().find(|turn| &*turn.id == turn_id).map(|turn| &*turn.result)
    }

    /// Gives back the turn that this pushes out.
    pub(super) fn remember_turn(&mut self, turn: PastTurn) -> Option<PastTurn> {
        remember(&mut self.turns, turn, REMEMBERED_TURNS)
    }

    pub(super) fn knows_input(&self, input_id: &str) -> bool {
        self.inputs.iter().any(|known| &**known == input_id)
    }

    pub(super) fn remember_input(&mut self, input_id: &str) {
        if !input_id.is_empty() {
            remember(&mut self.inputs, input_id.into(), REMEMBERED_INPUTS);
        }
    }
}

fn remember<T>(list: &mut VecDeque<T>, item: T, limit: usize) -> Option<T> {
    let oldest = if list.len() >= limit { list.pop_front() } else { None };
    if list.is_empty() {
        // Most sessions stay short, and growth would start at four.
        list.reserve_exact(1);
    }
    list.push_back(item);
    oldest
}

/// A wait until every event up to `serial` has left the outbox.
pub(super) struct Flush {
    pub(super) serial: i64,
    pub(super) turn_id: Option<Arc<str>>,
    pub(super) done: oneshot::Sender<Result<()>>,
}

#[derive(Default)]
pub(super) struct Session {
    /// Its key in the outbox file, or 0 before it has accepted a turn.
    pub(super) key: i64,
    pub(super) outbox: Outbox,
    /// The commit that must be done before anything is sent, since it holds a renumbering.
    pub(super) numbering_commit: u64,
    pub(super) flushes: Vec<Flush>,
    /// Deltas that wait for the ack of the event with that serial, and hold up those behind it.
    pub(super) held_deltas: VecDeque<(i64, SessionEventDeltaParams)>,
    /// Whether `open_turn` runs. A harness must not take the start for lost meanwhile.
    pub(super) is_opening: bool,
    /// Whether it was closed without the harness, which can therefore still repeat a start.
    pub(super) has_lapsed: bool,
    pub(super) phase: Phase,
    pub(super) memory: Memory,
    pub(super) deferred: VecDeque<(Request, Reply)>,
    /// The requests that wait for a close under way.
    pub(super) closing: Option<Vec<Reply>>,
    /// Whether a conversation is open. If not, only a hook or undelivered events keep it here.
    pub(super) is_open: bool,
    /// The serial at its last turn, which tells the longest unused.
    pub(super) last_used: i64,
}

impl Session {
    pub(super) fn running(&mut self, turn_id: &str) -> Option<&mut Running> {
        match &mut self.phase {
            Phase::Running(running) if running.turn.turn_id() == turn_id => Some(running),
            _ => None,
        }
    }

    /// Whether a request must wait. Once the idle event is queued, a start must not be refused.
    pub(super) fn defers(&self) -> bool {
        match &self.phase {
            // Only a close of a conversation that the harness asked for refuses a start.
            Phase::Idle => self.closing.as_ref().is_some_and(|by| by.is_empty() || !self.is_open),
            Phase::InHook => true,
            Phase::Running(running) => running.rejection.is_some(),
        }
    }

    pub(super) fn forget_turns(&mut self, journal: &mut Journal) {
        std::mem::take(&mut self.memory).turns.iter().for_each(|turn| journal.delete(turn.key));
    }

    pub(super) fn is_at_rest(&self) -> bool {
        matches!(self.phase, Phase::Idle) && self.closing.is_none() && self.outbox.is_settled()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::events::to_raw;

    #[test]
    fn the_oldest_turn_is_forgotten_first() {
        let mut memory = Memory::default();
        let forgotten: Vec<_> = (0..=REMEMBERED_TURNS as i64)
            .map(|key| PastTurn {
                key,
                id: key.to_string().into(),
                result: to_raw(&key),
                owes_ending: false,
            })
            .filter_map(|turn| memory.remember_turn(turn).map(|turn| turn.key))
            .collect();
        assert_eq!(forgotten, [0]);
        assert!(memory.result_of("0").is_none());
        assert_eq!(memory.result_of("1").map(RawValue::get), Some("1"));
    }

    #[test]
    fn a_full_input_queue_is_busy_and_a_closed_one_conflicts() {
        let input = || TurnInputParams::new(Vec::new(), "i", "s", "t");
        let mut queue = InputQueue::default();
        (0..MAX_QUEUED_INPUTS).for_each(|_| queue.offer(input()).unwrap());
        assert_eq!(queue.offer(input()).unwrap_err().code(), Some(Code::EXECUTOR_BUSY));
        queue.is_closed = true;
        assert_eq!(queue.offer(input()).unwrap_err().code(), Some(Code::CONFLICT));
    }
}
