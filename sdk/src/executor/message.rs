//! A message or a thought that is streamed as it is written.

use super::turn::Unqueued;
use super::{EventId, Turn};
use crate::Result;
use crate::events::{text_content, to_raw};
use crate::protocol::types::{AgentMessageEvent, AgentThinkingEvent, EventDeltaType};

/// Deltas, and then the durable event under the same id. From [`Turn::message`] and
/// [`Turn::thinking`].
///
/// Dropped unfinished, as on a cancel, it still emits the text so far. With no text it emits
/// nothing.
#[derive(Debug)]
pub struct MessageStream {
    turn: Turn,
    id: EventId,
    kind: EventDeltaType,
    text: String,
}

impl MessageStream {
    pub(super) fn new(turn: Turn, kind: EventDeltaType) -> Self {
        Self { id: turn.next_event_id(), turn, kind, text: String::new() }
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
            self.turn.delta(&self.id, self.kind.clone(), 0, text);
            self.text.push_str(text);
        }
    }

    /// Emits the whole text.
    ///
    /// # Errors
    /// Those of [`Turn::emit`].
    ///
    /// # Cancel safety
    /// A dropped call emits the text all the same, once.
    pub async fn finish(mut self) -> Result<()> {
        let event = self.take_event();
        Owed { turn: &self.turn, event }.emit().await
    }

    fn take_event(&mut self) -> Option<Unqueued> {
        let text = Some(std::mem::take(&mut self.text)).filter(|text| !text.is_empty())?;
        let body = match self.kind {
            EventDeltaType::AgentThinking => {
                to_raw(&AgentThinkingEvent::new().with_content(text_content(text)))
            }
            _ => to_raw(&AgentMessageEvent::new(text_content(text))),
        };
        Some((self.id.to_string(), body))
    }
}

impl Drop for MessageStream {
    fn drop(&mut self) {
        let event = self.take_event();
        drop(Owed { turn: &self.turn, event });
    }
}

/// An event that is emitted even if the wait for room is dropped.
pub(super) struct Owed<'a> {
    pub(super) turn: &'a Turn,
    pub(super) event: Option<Unqueued>,
}

impl Owed<'_> {
    pub(super) async fn emit(mut self) -> Result<()> {
        self.turn.emit_from(&mut self.event).await
    }
}

impl Drop for Owed<'_> {
    fn drop(&mut self) {
        if let Some(event) = self.event.take() {
            self.turn.emit_now(event);
        }
    }
}
