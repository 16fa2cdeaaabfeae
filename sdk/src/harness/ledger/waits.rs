//! The interactions and custom tool calls that wait for the application. The log has their
//! details. Part of every store's format.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::json::Unknown;
use crate::protocol::types::InteractionKind;

/// An interaction's kind and `tool_use_id`, or `None` for a custom tool call.
pub(crate) type Subject = Option<(InteractionKind, Option<String>)>;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Waits(Vec<Wait>);

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Wait {
    id: Arc<str>,
    turn_id: Arc<str>,
    position: u64,
    interaction: Subject,
    #[serde(flatten)]
    unknown: Unknown,
}

impl Waits {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn positions(&self) -> impl Iterator<Item = u64> {
        self.0.iter().map(|wait| wait.position)
    }

    pub(crate) fn find(&self, id: &str, is_interaction: bool) -> Option<&Subject> {
        let is_it = |it: &&Wait| *it.id == *id && it.interaction.is_some() == is_interaction;
        self.0.iter().find(is_it).map(|wait| &wait.interaction)
    }

    pub(crate) fn count(&self, turn_id: &str, of_interactions: bool) -> usize {
        let waits = self.0.iter().filter(|wait| *wait.turn_id == *turn_id);
        waits.filter(|wait| wait.interaction.is_some() == of_interactions).count()
    }

    pub(crate) fn add(&mut self, id: &str, turn_id: &str, position: u64, interaction: Subject) {
        self.0.push(Wait {
            id: id.into(),
            turn_id: turn_id.into(),
            position,
            interaction,
            unknown: Unknown::new(),
        });
    }

    pub(crate) fn end(&mut self, id: &str, is_interaction: bool) {
        self.0.retain(|it| *it.id != *id || it.interaction.is_some() != is_interaction);
    }

    /// Gives the interactions among them.
    pub(crate) fn end_all_of(&mut self, turn_id: &str) -> Vec<Arc<str>> {
        let ended = self.0.extract_if(.., |wait| *wait.turn_id == *turn_id);
        ended.filter(|wait| wait.interaction.is_some()).map(|wait| wait.id).collect()
    }
}
