//! The harness's account of one session: who owns it, what is acked, and what is open.
//! It knows no socket, store or clock: each step changes a [`Draft`], which is then committed whole.

mod calls;
mod reports;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub(super) use self::calls::{Attempt, Plan, Recorded};
use super::store::NewEntry;
use super::{Record, StartedTurn, StoredEvent};
use crate::events::{error_event, idle_event};
use crate::protocol::types::{
    AgentErrorCode, InteractionCancelParams, InteractionCancelReason, InteractionKind,
    JsonRpcErrorCode as Code, SessionEndedParams, StopReasonType, TurnInputParams, TurnOutcome,
};
use crate::support::new_id;
use crate::{Error, ErrorKind, Result};

const FORMAT: u32 = 1;
const CAME_BACK_WITHOUT: &str = "the executor came back without the session";

/// A session's stored state. Part of every store's format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Ledger {
    format: u32,
    pub(super) owner: Option<Arc<str>>,
    /// The owner's latest connection to have touched the session.
    generation: u64,
    /// The latest of them that registered without it.
    #[serde(skip_serializing_if = "is_default")]
    lost_at: u64,
    /// The executors that had this conversation before, and may still hold something for it.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) earlier_owners: Vec<Arc<str>>,
    /// The owner may have forgotten the turns that started before this position.
    #[serde(skip_serializing_if = "is_default")]
    remembered_from: u64,
    /// Sequences and event ids count within an epoch.
    epoch: u64,
    acked: i64,
    pub(super) next_position: u64,
    /// Turn ids count within a conversation.
    #[serde(skip_serializing_if = "is_default")]
    conversation: u64,
    #[serde(skip_serializing_if = "is_default")]
    closure: Closure,
    /// The attempt that asked for the close, unless there was more than one.
    #[serde(skip_serializing_if = "is_default")]
    close_attempt: Option<Arc<str>>,
    /// Whether a `session.ended` for a conversation that is already closed may still come.
    #[serde(skip_serializing_if = "is_default")]
    expects_ended: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub(super) session_ref: Option<Arc<str>>,
    /// A turn that has ended in the log, and may still be running on its executor.
    #[serde(skip_serializing_if = "is_default")]
    pub(super) abandoned_turn: Option<Arc<str>>,
    /// The abandoned turns of earlier owners, each after its executor.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    stranded_turns: Vec<(Arc<str>, Arc<str>)>,
    /// More than one while a turn starts before the last one's idle event has arrived.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) turns: Vec<OpenTurn>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) waits: Vec<Wait>,
    /// The ids of inputs that were sent and not answered, each with its turn's.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) unanswered_inputs: Vec<(Arc<str>, Arc<str>)>,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Closure {
    #[default]
    Open,
    /// A close was sent, for this reason.
    Asked(Arc<str>),
    Closed,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct OpenTurn {
    pub(super) id: Arc<str>,
    /// Set until the executor is known to have accepted the turn.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) start: Option<Start>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Start {
    /// Logged once the turn is accepted.
    input: Arc<TurnInputParams>,
    /// Whether the input's blocks are in a record of their own, and not here.
    #[serde(default, skip_serializing_if = "is_default")]
    is_parked: bool,
    /// The first attempt to send it.
    #[serde(default)]
    attempt: Arc<str>,
    /// Unused, but a process of release 0.1 that shares the store needs it.
    follows_close: bool,
    standing: Standing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Standing {
    Sent,
    /// Its answer was lost.
    InDoubt,
    /// Its executor has been gone, too. It holds the session no longer, but an event of the turn
    /// can still prove that it was accepted.
    Lapsed,
}

impl OpenTurn {
    fn standing(&self) -> Option<Standing> {
        self.start.as_ref().map(|start| start.standing)
    }

    fn demote(&mut self, standing: Standing) {
        if let Some(start) = &mut self.start {
            start.standing = start.standing.max(standing);
        }
    }
}

/// An interaction or a custom tool call that waits for the application. The log has the rest.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Wait {
    id: Arc<str>,
    turn_id: Arc<str>,
    pub(super) position: u64,
    /// `None` for a custom tool call.
    interaction: Option<(InteractionKind, Option<String>)>,
}

impl Ledger {
    pub(super) fn parse(state: &str) -> Result<Self> {
        match serde_json::from_str::<Self>(state) {
            Ok(mut ledger) if ledger.format == FORMAT => {
                // Release 0.1 kept an earlier owner's `lost_at`, and noted no position.
                if ledger.lost_at != 0 && ledger.remembered_from == 0 {
                    ledger.remembered_from = ledger.next_position;
                }
                ledger.lost_at = ledger.lost_at.min(ledger.generation);
                Ok(ledger)
            }
            _ => Err(Error::new(ErrorKind::Storage, "a session's state is damaged, or too new")),
        }
    }

    pub(super) fn empty() -> Self {
        Self { format: FORMAT, ..Self::default() }
    }

    pub(super) fn holder(&self) -> Option<Arc<str>> {
        let is_held = self.turns.iter().any(|turn| turn.standing() != Some(Standing::Lapsed));
        self.owner.clone().filter(|_| is_held)
    }

    /// The latest turn that is known to have been accepted, and has not ended.
    pub(super) fn running_turn(&self) -> Option<&Arc<str>> {
        self.turns.iter().rev().find(|turn| turn.start.is_none()).map(|turn| &turn.id)
    }

    pub(super) fn turn_key(&self, turn_id: &str) -> String {
        format!("turn:{}:{turn_id}", self.conversation)
    }

    /// Whether the turn was sent, and is not known to have been accepted.
    pub(super) fn is_starting(&self, turn_id: &str) -> bool {
        self.turns.iter().any(|turn| &*turn.id == turn_id && turn.start.is_some())
    }

    /// Whether a delta of this turn, on this connection, is a preview of what is yet to be stored.
    pub(super) fn expects_delta(&self, caller: Caller<'_>, turn_id: &str) -> bool {
        self.owner.as_ref() == Some(caller.executor_id)
            && self.generation <= caller.generation
            && self.is_open(turn_id)
    }

    /// The turns that have ended in the log, and may still be running on this executor.
    pub(super) fn abandoned_on(&self, executor_id: &Arc<str>) -> Vec<Arc<str>> {
        let own = self.owner.iter().zip(&self.abandoned_turn);
        let all = self.stranded_turns.iter().map(|(on, turn_id)| (on, turn_id)).chain(own);
        all.filter(|(on, _)| *on == executor_id).map(|(_, turn_id)| turn_id.clone()).collect()
    }

    pub(super) fn forget_stranded(&mut self, turn_id: &Arc<str>) {
        self.stranded_turns.retain(|(_, stranded)| stranded != turn_id);
    }

    /// The turns whose inputs are parked.
    pub(super) fn parked(&self) -> impl Iterator<Item = &Arc<str>> {
        let is_parked = |turn: &&OpenTurn| turn.start.as_ref().is_some_and(|start| start.is_parked);
        self.turns.iter().filter(is_parked).map(|turn| &turn.id)
    }

    /// Takes out the inputs of the starts that `earlier` had too. They are to be parked, since
    /// they would else be written again with every step.
    pub(super) fn park_inputs(&mut self, earlier: &Self) -> Vec<Arc<TurnInputParams>> {
        let lingering = self.turns.iter_mut().filter(|turn| earlier.is_starting(&turn.id));
        let starts = lingering.filter_map(|turn| turn.start.as_mut());
        let park = |start: &mut Start| {
            let TurnInputParams { input_id, session_id, turn_id, .. } = &*start.input;
            let stub = TurnInputParams::new(Vec::new(), input_id, session_id, turn_id);
            start.is_parked = true;
            std::mem::replace(&mut start.input, stub.into())
        };
        starts.filter(|start| !start.is_parked).map(park).collect()
    }

    pub(super) fn is_open(&self, turn_id: &str) -> bool {
        self.turns.iter().any(|turn| &*turn.id == turn_id)
    }
}

pub(super) fn input_key(input_id: &str) -> String {
    format!("input:{input_id}")
}

/// An executor's connection, as far as one session is concerned.
#[derive(Clone, Copy)]
pub(super) struct Caller<'a> {
    pub(super) executor_id: &'a Arc<str>,
    /// Rises with each registration of this executor, in any process.
    pub(super) generation: u64,
    /// Whether it named the session when it registered.
    pub(super) listed_session: bool,
}

/// What a step needs from the store, besides the ledger.
pub(super) enum Question {
    PositionOfKey(String),
    ParkedInputOfTurn(Arc<str>),
}

/// What the store has said to a step's questions, or about the keys that it refused.
#[derive(Default)]
pub(super) struct Answers {
    pub(super) positions: Vec<(String, Option<u64>)>,
    pub(super) inputs: Vec<(Arc<str>, Option<Arc<TurnInputParams>>)>,
}

/// A ledger being changed, and the entries that go with the change.
pub(super) struct Draft<'a> {
    session_id: &'a str,
    pub(super) ledger: Ledger,
    pub(super) entries: Vec<NewEntry>,
    pub(super) records: Vec<Record>,
    /// If there are any, the draft is void, and the step is run again with their answers.
    pub(super) questions: Vec<Question>,
    answers: &'a Answers,
}

impl<'a> Draft<'a> {
    pub(super) fn new(session_id: &'a str, ledger: Ledger, answers: &'a Answers) -> Self {
        let (entries, records, questions) = Default::default();
        Self { session_id, ledger, entries, records, questions, answers }
    }

    /// Asks nothing: if the log has the key after all, the store refuses the commit.
    fn knows(&self, key: &String) -> bool {
        self.answers.positions.iter().any(|(known, position)| known == key && position.is_some())
            || self.entries.iter().any(|entry| entry.key.as_ref() == Some(key))
    }

    fn position_of(&mut self, key: String) -> Option<u64> {
        let answer = self.answers.positions.iter().find(|(asked, _)| *asked == key);
        self.questions.extend(answer.is_none().then_some(Question::PositionOfKey(key)));
        answer?.1
    }

    fn parked_input(&mut self, turn_id: &str) -> Option<Arc<TurnInputParams>> {
        let answer = self.answers.inputs.iter().find(|(asked, _)| **asked == *turn_id);
        self.questions
            .extend(answer.is_none().then(|| Question::ParkedInputOfTurn(turn_id.into())));
        answer?.1.clone()
    }

    fn append(&mut self, record: Record, key: Option<String>, received: Option<&str>) -> u64 {
        let json = record.to_json(received);
        self.append_json(record, key, json)
    }

    fn append_json(&mut self, record: Record, key: Option<String>, json: Arc<str>) -> u64 {
        let position = self.ledger.next_position;
        self.ledger.next_position += 1;
        let key = key.filter(|key| !self.knows(key));
        self.entries.push(NewEntry { position, key, json });
        self.records.push(record);
        position
    }

    /// Checks that the caller owns the session, and takes note of a new connection of its.
    pub(super) fn attach(&mut self, caller: Caller<'_>) -> Result<()> {
        match &self.ledger.owner {
            None => Err(Error::refused(Code::SESSION_NOT_ACTIVE, "no such session")),
            Some(owner) if owner != caller.executor_id => {
                Err(Error::refused(Code::FORBIDDEN, "the session belongs to another executor"))
            }
            _ if caller.generation < self.ledger.generation => {
                Err(Error::new(ErrorKind::Offline, "the executor has a newer connection"))
            }
            _ if caller.generation == self.ledger.generation => Ok(()),
            _ => {
                self.ledger.generation = caller.generation;
                let standing =
                    if caller.listed_session { Standing::InDoubt } else { Standing::Lapsed };
                self.ledger.turns.iter_mut().for_each(|turn| turn.demote(standing));
                if !caller.listed_session {
                    self.ledger.lost_at = caller.generation;
                    self.fail_accepted_turns(CAME_BACK_WITHOUT);
                    self.begin_epoch();
                }
                Ok(())
            }
        }
    }

    /// Ends what an executor left open, unless it has been back since `generation`.
    pub(super) fn expire(&mut self, executor_id: &str, generation: u64) {
        let ledger = &self.ledger;
        if ledger.owner.as_deref() == Some(executor_id) && ledger.generation <= generation {
            self.ledger.abandoned_turn =
                ledger.running_turn().or(ledger.abandoned_turn.as_ref()).cloned();
            self.fail_accepted_turns("the executor is gone");
            self.ledger.turns.iter_mut().for_each(|turn| turn.demote(Standing::Lapsed));
        }
    }

    fn begin_epoch(&mut self) {
        self.ledger.epoch += 1;
        self.ledger.acked = 0;
        self.ledger.remembered_from = self.ledger.next_position;
    }

    /// Takes a turn as accepted, and says whether it is open.
    fn confirm(&mut self, turn_id: &str) -> bool {
        let turn = self.ledger.turns.iter().find(|turn| &*turn.id == turn_id);
        let Some(turn) = turn else { return false };
        let Some(start) = turn.start.clone() else { return true };
        if self.ledger.closure == Closure::Closed {
            self.ledger.closure = Closure::Open;
        }
        self.ledger.turns.retain(|turn| &*turn.id != turn_id);
        let key = self.ledger.turn_key(turn_id);
        if self.knows(&key) {
            return false;
        }
        self.ledger.turns.push(OpenTurn { id: turn_id.into(), start: None });
        self.ledger.abandoned_turn = None;
        let executor_id = self.ledger.owner.as_deref().unwrap_or_default().to_owned();
        let started = StartedTurn { turn_id: turn_id.to_owned(), executor_id };
        self.append(Record::TurnStarted(started.into()), Some(key), None);
        let key = input_key(&start.input.input_id);
        let parked = start.is_parked.then(|| self.parked_input(turn_id)).flatten();
        self.append(Record::Input(parked.unwrap_or(start.input)), Some(key), None);
        true
    }

    fn fail_accepted_turns(&mut self, why: &str) {
        while let Some(turn) = self.ledger.turns.iter().find(|turn| turn.start.is_none()) {
            self.fail_turn(&turn.id.clone(), why);
        }
    }

    fn fail_turn(&mut self, turn_id: &str, why: &str) {
        self.end_turn(turn_id);
        let error = error_event(AgentErrorCode::AgentUnavailable.as_str(), why);
        for event in [error, idle_event(StopReasonType::EndTurn, TurnOutcome::Failed)] {
            let stored = StoredEvent {
                session_id: self.session_id.to_owned(),
                turn_id: turn_id.to_owned(),
                event_id: new_id("evt"),
                sequence: None,
                event,
                idempotency_key: None,
            };
            self.append(Record::Event(stored.into()), None, None);
        }
    }

    /// All but the idle event, which comes last.
    fn end_turn(&mut self, turn_id: &str) {
        self.ledger.turns.retain(|turn| &*turn.id != turn_id);
        let ended = self.ledger.waits.extract_if(.., |wait| &*wait.turn_id == turn_id);
        for wait in ended.filter(|wait| wait.interaction.is_some()).collect::<Vec<_>>() {
            self.log_cancel(&wait.id, InteractionCancelReason::TurnCanceled);
        }
    }

    fn log_cancel(&mut self, interaction_id: &str, reason: InteractionCancelReason) {
        let cancel = InteractionCancelParams::new(interaction_id, reason, self.session_id);
        self.append(Record::InteractionCanceled(cancel.into()), None, None);
    }

    /// Says whether it was waiting.
    fn end_wait(&mut self, id: &str, is_interaction: bool) -> bool {
        let is_it =
            |wait: &mut Wait| &*wait.id == id && wait.interaction.is_some() == is_interaction;
        self.ledger.waits.extract_if(.., is_it).count() > 0
    }

    fn close(&mut self, reason: &str) {
        self.fail_accepted_turns("the session was closed");
        self.ledger.turns.retain(|turn| turn.standing() == Some(Standing::Sent));
        self.ledger.earlier_owners.clear();
        self.ledger.close_attempt = None;
        self.ledger.abandoned_turn = None;
        self.begin_epoch();
        self.ledger.conversation += 1;
        self.ledger.closure = Closure::Closed;
        self.ledger.session_ref = None;
        self.ledger.unanswered_inputs.clear();
        let ended = SessionEndedParams::new(reason, self.session_id);
        self.append(Record::SessionClosed(ended.into()), None, None);
    }
}
