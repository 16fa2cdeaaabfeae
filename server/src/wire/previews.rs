//! The previews of an event that an agent is still writing.

use std::collections::HashSet;

use bma_executor_sdk::protocol::types::{EventDeltaType, SessionEventDeltaParams};
use serde::{Deserialize, Serialize};

use super::blocks::Block;

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
pub(crate) enum PreviewedType {
    #[serde(rename = "agent.message")]
    Message,
    #[serde(rename = "agent.thinking")]
    Thinking,
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub(crate) enum Preview {
    EventStart { event: Coming },
    EventDelta { event_id: String, delta: Delta },
}

#[derive(Serialize)]
pub(crate) struct Coming {
    id: String,
    #[serde(rename = "type")]
    kind: PreviewedType,
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "content_delta")]
pub(crate) struct Delta {
    index: i64,
    content: Block,
}

impl Preview {
    pub(crate) fn type_name(&self) -> &'static str {
        match self {
            Self::EventStart { .. } => "event_start",
            Self::EventDelta { .. } => "event_delta",
        }
    }
}

/// Makes the previews of one stream.
pub(crate) struct Previewer {
    wanted: Vec<PreviewedType>,
    started: HashSet<String>,
}

impl Previewer {
    pub(crate) fn new(wanted: Vec<PreviewedType>) -> Self {
        Self { wanted, started: HashSet::new() }
    }

    pub(crate) fn previews_of(&mut self, delta: &SessionEventDeltaParams) -> Vec<Preview> {
        let kind = match delta.event_type {
            EventDeltaType::AgentMessage => PreviewedType::Message,
            EventDeltaType::AgentThinking => PreviewedType::Thinking,
            _ => return vec![],
        };
        if !self.wanted.contains(&kind) {
            return vec![];
        }
        let mut previews = Vec::new();
        if self.started.insert(delta.event_id.clone()) {
            previews
                .push(Preview::EventStart { event: Coming { id: delta.event_id.clone(), kind } });
        }
        // The API's thinking has no text.
        if kind == PreviewedType::Message {
            let content = Block::Text { text: delta.text.clone() };
            previews.push(Preview::EventDelta {
                event_id: delta.event_id.clone(),
                delta: Delta { index: delta.index, content },
            });
        }
        previews
    }

    pub(crate) fn end_turn(&mut self) {
        self.started.clear();
    }
}
