//! The interactions and custom tool calls that wait for the application, or whose answer has yet to
//! reach the agent. The log has their details. Part of every store's format.

use std::sync::Arc;

use bma_executor_protocol::types::InteractionKind;
use bma_executor_rpc::json::Unknown;
use serde::{Deserialize, Serialize};

use super::approvals::Tool;
use super::attempts::Attempts;

/// An interaction's kind and `tool_use_id`, or `None` for a custom tool call.
pub(crate) type Subject = Option<(InteractionKind, Option<String>)>;

/// The two kinds have ids of their own.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum WaitKind {
    Interaction,
    CustomCall,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Waits(Vec<Wait>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Wait {
    id: Arc<str>,
    turn_id: Arc<str>,
    position: u64,
    interaction: Subject,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    tool: Option<Tool>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    answer: Option<LoggedAnswer>,
    #[serde(flatten)]
    unknown: Unknown,
}

/// An answer that is in the log, and that the agent is not known to have.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct LoggedAnswer {
    pub(crate) position: u64,
    pub(crate) digest: String,
    pub(crate) attempts: Attempts,
}

impl Wait {
    fn kind(&self) -> WaitKind {
        if self.interaction.is_some() { WaitKind::Interaction } else { WaitKind::CustomCall }
    }

    fn is(&self, id: &str, kind: WaitKind) -> bool {
        *self.id == *id && self.kind() == kind
    }
}

impl Waits {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Where the log has those that lack an answer.
    pub(crate) fn unanswered_positions(&self) -> impl Iterator<Item = u64> {
        self.unanswered().map(|(position, _)| position)
    }

    /// The position and the id of each that lacks an answer.
    pub(crate) fn unanswered(&self) -> impl Iterator<Item = (u64, &str)> {
        self.0.iter().filter(|wait| wait.answer.is_none()).map(|wait| (wait.position, &*wait.id))
    }

    /// The tool that an answer to this interaction can allow for the whole session.
    pub(crate) fn tool_of(&self, id: &str) -> Option<&Tool> {
        self.0.iter().find(|wait| wait.is(id, WaitKind::Interaction))?.tool.as_ref()
    }

    pub(crate) fn undelivered_answers(&self) -> impl Iterator<Item = &LoggedAnswer> {
        self.0.iter().filter_map(|wait| wait.answer.as_ref())
    }

    pub(crate) fn is_of_turn(&self, id: &str, kind: WaitKind, turn_id: &str) -> bool {
        self.0.iter().any(|wait| wait.is(id, kind) && *wait.turn_id == *turn_id)
    }

    /// Ends the waits whose answers, at these positions, the agent has taken.
    pub(crate) fn end_answered_at(&mut self, positions: &[u64]) {
        self.0.retain(|wait| {
            wait.answer.as_ref().is_none_or(|answer| !positions.contains(&answer.position))
        });
    }

    pub(crate) fn find(&self, id: &str, kind: WaitKind) -> Option<&Subject> {
        self.0.iter().find(|wait| wait.is(id, kind)).map(|wait| &wait.interaction)
    }

    /// The place for its answer, if there is such a wait.
    pub(crate) fn answer_mut(
        &mut self,
        id: &str,
        kind: WaitKind,
    ) -> Option<&mut Option<LoggedAnswer>> {
        self.0.iter_mut().find(|wait| wait.is(id, kind)).map(|wait| &mut wait.answer)
    }

    pub(crate) fn count(&self, turn_id: &str, kind: WaitKind) -> usize {
        self.0.iter().filter(|wait| *wait.turn_id == *turn_id && wait.kind() == kind).count()
    }

    pub(crate) fn add(
        &mut self,
        id: &str,
        turn_id: &str,
        position: u64,
        interaction: Subject,
        tool: Option<Tool>,
    ) {
        self.0.push(Wait {
            id: id.into(),
            turn_id: turn_id.into(),
            position,
            interaction,
            tool,
            answer: None,
            unknown: Unknown::new(),
        });
    }

    /// Says whether it was waiting.
    pub(crate) fn end(&mut self, id: &str, kind: WaitKind) -> bool {
        let before = self.0.len();
        self.0.retain(|wait| !wait.is(id, kind));
        self.0.len() < before
    }

    /// Gives the interactions among them that had no answer.
    pub(crate) fn end_all_of(&mut self, turn_id: &str) -> Vec<Arc<str>> {
        let ended = self.0.extract_if(.., |wait| *wait.turn_id == *turn_id);
        let unanswered =
            ended.filter(|wait| wait.kind() == WaitKind::Interaction && wait.answer.is_none());
        unanswered.map(|wait| wait.id).collect()
    }
}
