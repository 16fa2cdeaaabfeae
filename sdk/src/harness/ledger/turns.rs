//! A session's open turns, and how much is known of each one's start. Part of every store's format.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::json::Unknown;
use crate::protocol::types::{TurnInputParams, TurnStartParams};

const MAX_OPEN_TURNS: usize = 64;

/// More than one while a turn starts before the last one's idle event has arrived.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct OpenTurns(Vec<OpenTurn>);

#[derive(Clone, Debug, Serialize, Deserialize)]
struct OpenTurn {
    id: Arc<str>,
    /// Set until the executor is known to have accepted the turn.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    start: Option<Start>,
    #[serde(flatten)]
    unknown: Unknown,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Start {
    /// Logged once the turn is accepted.
    input: Arc<TurnInputParams>,
    /// Whether the input's blocks are in a record of their own, and not here.
    #[serde(default)]
    is_parked: bool,
    /// The first attempt to send it.
    #[serde(default)]
    attempt: Arc<str>,
    /// Unused, but a process of release 0.1 that shares the store needs it.
    follows_close: bool,
    #[serde(rename = "standing")]
    doubt: Doubt,
    #[serde(flatten)]
    unknown: Unknown,
}

/// How far a start is from being known as accepted or not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Doubt {
    #[serde(rename = "sent")]
    AwaitsAnswer,
    #[serde(rename = "in_doubt")]
    AnswerLost,
    /// It holds the session no longer, but an event of the turn can still prove it accepted.
    #[serde(rename = "lapsed")]
    ExecutorLost,
}

impl OpenTurn {
    fn doubt(&self) -> Option<Doubt> {
        self.start.as_ref().map(|start| start.doubt)
    }
}

impl OpenTurns {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn ids(&self) -> impl Iterator<Item = &Arc<str>> {
        self.0.iter().map(|turn| &turn.id)
    }

    /// Those that are known to have been accepted, the oldest first.
    pub(crate) fn running(&self) -> impl DoubleEndedIterator<Item = &Arc<str>> {
        self.0.iter().filter(|turn| turn.start.is_none()).map(|turn| &turn.id)
    }

    pub(crate) fn is_open(&self, turn_id: &str) -> bool {
        self.ids().any(|id| **id == *turn_id)
    }

    /// For a turn that was sent and is not known as accepted: its input, and whether that is parked.
    pub(crate) fn start_of(&self, turn_id: &str) -> Option<(Arc<TurnInputParams>, bool)> {
        let start = self.0.iter().find(|turn| *turn.id == *turn_id)?.start.as_ref()?;
        Some((start.input.clone(), start.is_parked))
    }

    pub(crate) fn is_starting_with(&self, input_id: &str) -> bool {
        self.0.iter().filter_map(|turn| turn.start.as_ref()).any(|it| it.input.input_id == input_id)
    }

    pub(crate) fn hold_the_session(&self) -> bool {
        self.0.iter().any(|turn| turn.doubt() != Some(Doubt::ExecutorLost))
    }

    pub(crate) fn note_start(&mut self, params: &TurnStartParams, attempt: &str) -> Result<()> {
        let TurnStartParams { input, input_id, session_id, turn_id, .. } = params;
        if let Some(repeated) = self.0.iter_mut().find(|turn| *turn.id == **turn_id) {
            let of_another = repeated.start.as_mut().filter(|start| *start.attempt != *attempt);
            of_another.into_iter().for_each(|start| start.doubt = Doubt::AnswerLost);
            return Ok(());
        }
        if self.0.len() >= MAX_OPEN_TURNS {
            self.drop_unanswered();
        }
        if self.0.len() >= MAX_OPEN_TURNS {
            return Err(Error::busy("the session has too many open turns"));
        }
        let input = TurnInputParams::new(input.clone(), input_id, session_id, turn_id).into();
        let (attempt, doubt) = (attempt.into(), Doubt::AwaitsAnswer);
        let start = Start {
            input,
            is_parked: false,
            attempt,
            follows_close: false,
            doubt,
            unknown: Unknown::new(),
        };
        self.0.push(OpenTurn {
            id: turn_id.as_str().into(),
            start: Some(start),
            unknown: Unknown::new(),
        });
        Ok(())
    }

    pub(crate) fn add_running(&mut self, turn_id: &str) {
        self.0.push(OpenTurn { id: turn_id.into(), start: None, unknown: Unknown::new() });
    }

    /// Of one turn's start, or with `None` of each.
    pub(crate) fn raise_doubt(&mut self, turn_id: Option<&str>, doubt: Doubt) {
        let turns = self.0.iter_mut().filter(|turn| turn_id.is_none_or(|id| *id == *turn.id));
        turns.filter_map(|turn| turn.start.as_mut()).for_each(|it| it.doubt = it.doubt.max(doubt));
    }

    pub(crate) fn remove(&mut self, turn_id: &str) {
        self.0.retain(|turn| *turn.id != *turn_id);
    }

    /// Removes a start. With an `attempt`, only if there has been no other.
    pub(crate) fn drop_start(&mut self, turn_id: &str, attempt: Option<&str>) {
        let is_meant = |start: &Start| {
            attempt.is_none_or(|id| start.doubt == Doubt::AwaitsAnswer && *start.attempt == *id)
        };
        self.0.retain(|turn| *turn.id != *turn_id || !turn.start.as_ref().is_some_and(is_meant));
    }

    pub(crate) fn drop_unanswered(&mut self) {
        self.0.retain(|turn| turn.doubt() < Some(Doubt::AnswerLost));
    }

    /// The turns whose inputs are parked.
    pub(crate) fn parked(&self) -> impl Iterator<Item = &Arc<str>> {
        let is_parked = |turn: &&OpenTurn| turn.start.as_ref().is_some_and(|start| start.is_parked);
        self.0.iter().filter(is_parked).map(|turn| &turn.id)
    }

    /// Takes out the inputs of the starts that `earlier` had too. They are to be parked, since
    /// they would else be written again with every step.
    pub(crate) fn park_inputs(&mut self, earlier: &Self) -> Vec<Arc<TurnInputParams>> {
        let lingering = self.0.iter_mut().filter(|turn| earlier.is_open(&turn.id));
        let park = |start: &mut Start| {
            let TurnInputParams { input_id, session_id, turn_id, .. } = &*start.input;
            let stub = TurnInputParams::new(Vec::new(), input_id, session_id, turn_id);
            start.is_parked = true;
            std::mem::replace(&mut start.input, stub.into())
        };
        let starts = lingering.filter_map(|turn| turn.start.as_mut());
        starts.filter(|start| !start.is_parked).map(park).collect()
    }
}
