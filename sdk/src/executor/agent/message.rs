//! Events on their way into the outbox, and the message or thought that is streamed first.

use std::fmt;
use std::sync::Arc;

use crate::error::Result;
use crate::events::text_content;
use crate::executor::core::outbox::Unqueued;
use crate::executor::handle::ClientHandle;
use crate::executor::runtime::live_turn::LiveTurn;
use crate::json::to_json;
use crate::protocol::types::{
    AgentMessageEvent, AgentThinkingEvent, EventDeltaType, SessionEventDeltaParams,
};
use crate::support::{debug_as, new_id};

/// A longer delta is dropped, since it could overrun the harness's frame limit.
const MAX_DELTA_BYTES: usize = 128 << 10;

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

/// A turn's way to the harness, which each of its handles has.
#[derive(Clone)]
pub(super) struct Voice(Arc<LiveTurn>, ClientHandle);

impl Voice {
    pub(super) fn new(turn: Arc<LiveTurn>, client: ClientHandle) -> Self {
        Self(turn, client)
    }

    pub(super) fn turn(&self) -> &Arc<LiveTurn> {
        &self.0
    }

    pub(super) fn client(&self) -> &ClientHandle {
        &self.1
    }

    /// Empties `event` at the moment that it queues or refuses it.
    pub(super) fn emit(&self, event: &mut Option<Unqueued>) -> impl Future<Output = Result<()>> {
        self.1.delivery().emit(&self.0, event)
    }

    /// Emits the event even if the wait for room is dropped.
    pub(super) async fn emit_surely(&self, event: Option<Unqueued>) -> Result<()> {
        struct Owed<'a>(&'a Voice, Option<Unqueued>);
        impl Drop for Owed<'_> {
            fn drop(&mut self) {
                self.0.emit_now(self.1.take());
            }
        }
        self.emit(&mut Owed(self, event).1).await
    }

    /// For destructors, which cannot wait for room or report an error.
    pub(super) fn emit_now(&self, event: Option<Unqueued>) {
        event.into_iter().for_each(|event| self.1.delivery().emit_now(&self.0, event));
    }

    pub(super) fn delta(&self, id: &EventId, kind: EventDeltaType, index: u32, text: &str) {
        if text.len() <= MAX_DELTA_BYTES {
            let (session_id, turn_id) = (&**self.0.session_id(), &**self.0.turn_id());
            let delta =
                SessionEventDeltaParams::new(&id.0, kind, index.into(), session_id, text, turn_id);
            self.1.delivery().send_delta(&self.0, delta);
        }
    }
}

debug_as!(Voice, |it| session_id: it.0.session_id(), turn_id: it.0.turn_id());

/// Deltas, and then the durable event under the same id. From
/// [`Turn::message`](crate::executor::Turn::message) and its twin for thinking.
///
/// Dropped unfinished, as on a cancel, it still emits the text so far. With no text it emits
/// nothing.
#[derive(Debug)]
#[must_use]
pub struct MessageStream {
    voice: Voice,
    id: EventId,
    kind: EventDeltaType,
    text: String,
}

impl MessageStream {
    pub(super) fn new(voice: &Voice, kind: EventDeltaType) -> Self {
        Self { voice: voice.clone(), id: EventId::new(), kind, text: String::new() }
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
            self.voice.delta(&self.id, self.kind.clone(), 0, text);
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
        let event = self.take_event();
        self.voice.emit_surely(event).await
    }

    fn take_event(&mut self) -> Option<Unqueued> {
        let content =
            text_content(Some(std::mem::take(&mut self.text)).filter(|it| !it.is_empty())?);
        let body = match self.kind {
            EventDeltaType::AgentThinking => {
                to_json(&AgentThinkingEvent::new().with_content(content))
            }
            _ => to_json(&AgentMessageEvent::new(content)),
        };
        Some((self.id.to_string(), body))
    }
}

impl Drop for MessageStream {
    fn drop(&mut self) {
        let event = self.take_event();
        self.voice.emit_now(event);
    }
}
