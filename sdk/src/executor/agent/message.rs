//! A message or a thought that is streamed, and the id that it has ahead of its event.

use std::fmt;

use bma_executor_rpc::Result;
use bma_executor_rpc::events::text_content;
use bma_executor_rpc::ids::new_id;

use super::link::TurnLink;
use crate::executor::core::outbox::NewEvent;
use crate::protocol::types::{AgentEvent, AgentMessageEvent, AgentThinkingEvent, EventDeltaType};

/// The id of an event that is yet to be emitted. No two are alike, across restarts too.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct EventId(String);

impl EventId {
    pub(super) fn new() -> Self {
        Self(new_id("evt"))
    }

    /// The id as it goes on the wire.
    #[must_use]
    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub(super) fn into_string(self) -> String {
        self.0
    }
}

impl fmt::Display for EventId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Deltas, and then the durable event under the same id. From
/// [`Turn::message`](crate::executor::Turn::message) and its twin for thinking.
///
/// Dropped unfinished, as on a cancel, it still emits the text so far. With no text it emits
/// nothing.
#[derive(Debug)]
#[must_use]
pub struct MessageStream {
    link: TurnLink,
    id: EventId,
    kind: EventDeltaType,
    text: String,
}

impl MessageStream {
    pub(super) fn new(link: &TurnLink, kind: EventDeltaType) -> Self {
        Self { link: link.clone(), id: EventId::new(), kind, text: String::new() }
    }

    /// The id that the event will have.
    #[must_use]
    pub fn id(&self) -> &str {
        self.id.as_str()
    }

    /// The text so far.
    #[must_use]
    pub fn text(&self) -> &str {
        &self.text
    }

    /// Adds text, and sends it as a delta.
    pub fn push(&mut self, text: &str) {
        if !text.is_empty() {
            self.link.delta(self.id.as_str(), self.kind.clone(), 0, text);
            self.text.push_str(text);
        }
    }

    /// Emits the whole text.
    ///
    /// # Errors
    /// Those of [`Turn::emit`](crate::executor::Turn::emit).
    ///
    /// # Cancel safety
    /// A dropped call emits the text all the same, once.
    pub async fn finish(mut self) -> Result<()> {
        let Some(event) = self.take_event() else { return Ok(()) };
        self.link.emit_surely(event).await
    }

    fn take_event(&mut self) -> Option<NewEvent> {
        if self.text.is_empty() {
            return None;
        }
        let content = text_content(std::mem::take(&mut self.text));
        let event: AgentEvent = match self.kind {
            EventDeltaType::AgentThinking => AgentThinkingEvent::new().with_content(content).into(),
            _ => AgentMessageEvent::new(content).into(),
        };
        self.link
            .recorded_like(&event)
            .is_none()
            .then(|| NewEvent::new(self.id.to_string(), &event))
    }
}

impl Drop for MessageStream {
    fn drop(&mut self) {
        if let Some(event) = self.take_event() {
            self.link.emit_now(event);
        }
    }
}
