//! One prompt's updates, as a turn's events in the agent's order.

use agent_client_protocol::v1::schema::{
    ContentChunk, MessageId, SessionUpdate, ToolCallStatus, ToolCallUpdate,
};
use bma_executor_sdk::Result;
use bma_executor_sdk::executor::{MessageStream, Turn};
use tokio::time::Instant;

use crate::calls::Calls;
use crate::inbox::Item;
use crate::settings::Settings;
use crate::text::{self, MAX_TEXT_BYTES};

/// The sdk drops a delta of over twice this.
const MAX_PIECE_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, PartialEq)]
enum StreamKind {
    Message,
    Thinking,
}

struct OpenStream {
    kind: StreamKind,
    message_id: Option<MessageId>,
    stream: MessageStream,
}

pub(crate) struct Transcript {
    turn: Turn,
    calls: Calls,
    stream: Option<OpenStream>,
    plan: String,
}

impl Transcript {
    pub(crate) fn new(turn: &Turn) -> Self {
        Self {
            turn: turn.clone(),
            calls: Calls::new(turn.clone()),
            stream: None,
            plan: String::new(),
        }
    }

    pub(crate) async fn take(&mut self, item: Item, settings: &mut Settings) -> Result<()> {
        let update = match item {
            Item::Update(update) => *update,
            Item::Ask(call, question) => {
                self.end_stream().await?;
                return self.calls.ask(*call, question).await;
            }
        };
        match update {
            SessionUpdate::AgentMessageChunk(chunk) => self.say(StreamKind::Message, chunk).await?,
            SessionUpdate::AgentThoughtChunk(chunk) => {
                self.say(StreamKind::Thinking, chunk).await?
            }
            SessionUpdate::ToolCall(call) => {
                if matches!(call.status, ToolCallStatus::Pending | ToolCallStatus::InProgress) {
                    self.calls.forget_finished(&call.tool_call_id);
                }
                self.update_call(call.into()).await?;
            }
            SessionUpdate::ToolCallUpdate(update) => self.update_call(update).await?,
            SessionUpdate::Plan(plan) => {
                let plan = text::of_plan(&plan);
                if std::mem::replace(&mut self.plan, plan.clone()) != plan {
                    self.end_stream().await?;
                    self.push(StreamKind::Thinking, None, &plan).await?;
                    self.end_stream().await?;
                }
            }
            SessionUpdate::ConfigOptionUpdate(update) => {
                settings.take_options(update.config_options)
            }
            SessionUpdate::CurrentModeUpdate(update) => {
                settings.take_mode(&update.current_mode_id.to_string())
            }
            // The rest has no event in the protocol.
            _ => {}
        }
        Ok(())
    }

    async fn update_call(&mut self, update: ToolCallUpdate) -> Result<()> {
        let is_final = matches!(
            update.fields.status,
            Some(ToolCallStatus::Completed | ToolCallStatus::Failed)
        );
        if is_final || self.calls.is_new(&update.tool_call_id) {
            self.end_stream().await?;
        }
        self.calls.update(update).await
    }

    async fn say(&mut self, kind: StreamKind, chunk: ContentChunk) -> Result<()> {
        let text = text::of_block(chunk.content);
        if !text.is_empty() {
            self.calls.log_held(None).await?;
        }
        self.push(kind, chunk.message_id, &text).await
    }

    /// A message that grows too long for an event goes on in the next.
    async fn push(
        &mut self,
        kind: StreamKind,
        id: Option<MessageId>,
        mut text: &str,
    ) -> Result<()> {
        while !text.is_empty() {
            let goes_on = |open: &OpenStream| {
                open.kind == kind
                    && (id.is_none() || open.message_id == id)
                    && open.stream.text().len() < MAX_TEXT_BYTES
            };
            if !self.stream.as_ref().is_some_and(goes_on) {
                self.end_stream().await?;
            }
            let open = self.stream.get_or_insert_with(|| {
                let stream = match kind {
                    StreamKind::Message => self.turn.message(),
                    StreamKind::Thinking => self.turn.thinking(),
                };
                OpenStream { kind, message_id: id.clone(), stream }
            });
            let (piece, rest) = text::split_within(text, MAX_PIECE_BYTES);
            open.stream.push(piece);
            text = rest;
        }
        Ok(())
    }

    async fn end_stream(&mut self) -> Result<()> {
        match self.stream.take() {
            Some(open) => open.stream.finish().await,
            None => Ok(()),
        }
    }

    /// When [`Self::log_due`] must be called.
    pub(crate) fn due(&self) -> Option<Instant> {
        self.calls.due()
    }

    pub(crate) async fn log_due(&mut self) -> Result<()> {
        self.calls.log_held(Some(Instant::now())).await
    }

    pub(crate) async fn finish(mut self) -> Result<()> {
        self.end_stream().await?;
        self.calls.finish().await
    }
}
