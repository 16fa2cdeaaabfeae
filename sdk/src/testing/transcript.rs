//! What a turn left in the log, in the shapes that a test asserts on.

use std::fmt;

use crate::BlockText;
use crate::harness::{Entry, Update};
use crate::protocol::types::{AgentErrorInfo, AgentEvent, InteractionRequestParams, TurnOutcome};

/// One turn, from [`TestSession::end_of_turn`](super::TestSession::end_of_turn). It displays as
/// a list of its events.
#[derive(Clone, Debug, Default)]
pub struct Transcript {
    entries: Vec<Entry>,
    deltas: Vec<String>,
}

impl Transcript {
    pub(super) fn push(&mut self, update: Update) {
        match update {
            Update::Stored(entry) => self.entries.push(entry),
            Update::Delta(delta) => self.deltas.push(delta.text.clone()),
            _ => {}
        }
    }

    /// All that was logged: events, inputs, interactions and their answers.
    #[must_use]
    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    /// The events, from `session.status_running` to `session.status_idle`.
    pub fn events(&self) -> impl Iterator<Item = &AgentEvent> {
        self.entries.iter().filter_map(Entry::event)
    }

    /// The `type` of each event.
    #[must_use]
    pub fn event_types(&self) -> Vec<&str> {
        self.events().map(AgentEvent::tag).collect()
    }

    /// The text of each `agent.message`.
    #[must_use]
    pub fn messages(&self) -> Vec<String> {
        self.messages_from(0).collect()
    }

    pub(super) fn messages_from(&self, entry: usize) -> impl Iterator<Item = String> {
        self.entries.iter().skip(entry).filter_map(|entry| match entry.event()? {
            AgentEvent::AgentMessage(message) => Some(message.content.text()),
            _ => None,
        })
    }

    /// The text of each `agent.tool_result` and `agent.mcp_tool_result`, as an `Err` if the call failed.
    #[must_use]
    pub fn tool_results(&self) -> Vec<Result<String, String>> {
        let result = |event: &AgentEvent| {
            let (content, is_error) = match event {
                AgentEvent::AgentToolResult(result) => (&result.content, result.is_error),
                AgentEvent::AgentMcpToolResult(result) => (&result.content, result.is_error),
                _ => return None,
            };
            let text = content.as_deref().unwrap_or_default().text();
            Some(if is_error == Some(true) { Err(text) } else { Ok(text) })
        };
        self.events().filter_map(result).collect()
    }

    /// The text of each delta that was read in time: the last 256 updates are held for a test.
    #[must_use]
    pub fn deltas(&self) -> &[String] {
        &self.deltas
    }

    /// Why the turn failed, if it did.
    #[must_use]
    pub fn error(&self) -> Option<&AgentErrorInfo> {
        self.events().find_map(|event| match event {
            AgentEvent::SessionError(failure) => Some(&failure.error),
            _ => None,
        })
    }

    /// How the turn ended.
    #[must_use]
    pub fn outcome(&self) -> Option<&TurnOutcome> {
        self.entries.last()?.turn_outcome()
    }
}

impl fmt::Display for Transcript {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let line = |event: &AgentEvent| {
            let detail = match event {
                AgentEvent::AgentMessage(message) => message.content.text(),
                AgentEvent::AgentToolUse(call) => call.name.clone(),
                AgentEvent::SessionError(failure) => {
                    failure.error.message.clone().unwrap_or_default()
                }
                _ => return event.tag().to_owned(),
            };
            format!("{} {:?}", event.tag(), format!("{detail:.200}"))
        };
        write!(f, "[{}]", self.events().map(line).collect::<Vec<_>>().join(", "))
    }
}

pub(super) fn describe(request: &InteractionRequestParams) -> String {
    let prompt = request.question.as_ref().map(|question| &question.prompt);
    let about = prompt.or(request.tool_name.as_ref()).unwrap_or(&request.interaction_id);
    format!("{} {about:?}", request.kind)
}
