//! What a prompt's updates become in the log, in the agent's order. It has no I/O and no clock.

mod call;
mod calls;
mod content;
pub(crate) mod policy;
#[cfg(test)]
mod tests;

use std::time::Instant;

use agent_client_protocol::v1::schema::{ToolCallId, ToolCallStatus, ToolCallUpdate};
use bma_executor_sdk::Tokens;

pub(crate) use self::call::Shown;
use self::call::is_final;
use self::calls::Calls;
use crate::text::{MAX_TEXT_BYTES, split_within};
use crate::wire::Maybe;
use crate::wire::news::{Chunk, Update};

/// The sdk drops a delta of over twice this.
const MAX_PIECE_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum TextKind {
    Message,
    Thinking,
}

pub(crate) enum Step {
    /// Adds to the open text, or begins one.
    Write(TextKind, String),
    EndText,
    /// A call that runs without asking.
    Use(ToolCallId, Shown),
    Ask(ToolCallId, Shown),
    Finish(ToolCallId, Result<String, String>),
}

struct OpenText {
    kind: TextKind,
    message_id: Option<String>,
    bytes: usize,
}

#[derive(Default)]
pub(crate) struct Transcript {
    calls: Calls,
    text: Option<OpenText>,
    plan: String,
    tokens: Option<Tokens>,
}

impl Transcript {
    pub(crate) fn take(&mut self, update: Update, now: Instant) -> Vec<Step> {
        let mut steps = Vec::new();
        match update {
            Update::Message(chunk) => self.say(TextKind::Message, chunk, &mut steps),
            Update::Thought(chunk) => self.say(TextKind::Thinking, chunk, &mut steps),
            Update::NewCall(call) => {
                if !is_final(call.fields.status.unwrap_or(ToolCallStatus::Pending)) {
                    self.calls.forget_finished(&call.tool_call_id);
                }
                self.update_call(call, now, &mut steps);
            }
            Update::Call(call) => self.update_call(call, now, &mut steps),
            Update::Plan(plan) => self.replan(content::of_plan(&plan), &mut steps),
            Update::Options(_) | Update::Mode(_) | Update::Other => {}
        }
        steps
    }

    /// The last step is the `Ask`.
    pub(crate) fn ask(&mut self, call: ToolCallUpdate) -> Vec<Step> {
        let mut steps = Vec::new();
        self.end_text(&mut steps);
        self.calls.ask(call, &mut steps);
        steps
    }

    /// When [`Self::tick`] has something to do.
    pub(crate) fn due(&self) -> Option<Instant> {
        self.calls.due()
    }

    pub(crate) fn tick(&mut self, now: Instant) -> Vec<Step> {
        let mut steps = Vec::new();
        self.calls.show_due(now, &mut steps);
        steps
    }

    pub(crate) fn finish(&mut self) -> Vec<Step> {
        let mut steps = Vec::new();
        self.end_text(&mut steps);
        self.calls.give_up_all(&mut steps);
        steps
    }

    /// The sum of what the chunks have told of.
    pub(crate) fn tokens(&self) -> Option<Tokens> {
        self.tokens
    }

    fn update_call(&mut self, call: ToolCallUpdate, now: Instant, steps: &mut Vec<Step>) {
        if call.fields.status.is_some_and(is_final) || self.calls.is_new(&call.tool_call_id) {
            self.end_text(steps);
        }
        self.calls.update(call, now, steps);
    }

    fn replan(&mut self, plan: String, steps: &mut Vec<Step>) {
        if plan != self.plan {
            self.end_text(steps);
            self.write(TextKind::Thinking, None, &plan, steps);
            self.end_text(steps);
            self.plan = plan;
        }
    }

    fn say(&mut self, kind: TextKind, chunk: Chunk, steps: &mut Vec<Step>) {
        if let Some(meta) = chunk.meta.and_then(Maybe::known) {
            self.tokens = Some(self.tokens.unwrap_or_default().plus(meta.usage.into_tokens()));
        }
        let text = content::of_chunk(chunk.content.known());
        if !text.is_empty() {
            self.calls.show_all(steps);
        }
        self.write(kind, chunk.message_id.as_ref(), &text, steps);
    }

    /// A text that grows too long for an event goes on in the next.
    fn write(
        &mut self,
        kind: TextKind,
        id: Option<&String>,
        mut text: &str,
        steps: &mut Vec<Step>,
    ) {
        while !text.is_empty() {
            let goes_on = |open: &OpenText| {
                open.kind == kind
                    && (id.is_none() || open.message_id.as_ref() == id)
                    && open.bytes < MAX_TEXT_BYTES
            };
            if !self.text.as_ref().is_some_and(goes_on) {
                self.end_text(steps);
            }
            let (piece, rest) = split_within(text, MAX_PIECE_BYTES);
            self.text
                .get_or_insert_with(|| OpenText { kind, message_id: id.cloned(), bytes: 0 })
                .bytes += piece.len();
            steps.push(Step::Write(kind, piece.to_owned()));
            text = rest;
        }
    }

    fn end_text(&mut self, steps: &mut Vec<Step>) {
        steps.extend(self.text.take().map(|_| Step::EndText));
    }
}
