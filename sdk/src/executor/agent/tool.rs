//! Tool calls that the agent runs itself, and those that the application runs for it.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use tokio::sync::oneshot;

use super::interaction::Interaction;
use super::message::Voice;
use crate::error::{ErrorKind, Result};
use crate::events::{NEVER_RAN, OUTCOME_UNKNOWN, text_content};
#[cfg(doc)]
use crate::executor::Turn;
use crate::executor::core::outbox::Unqueued;
use crate::executor::runtime::live_turn::turn_over;
use crate::json::to_json;
use crate::protocol::capability::Capability;
use crate::protocol::stubs::Refusal;
use crate::protocol::types::{
    AgentCustomToolResultParams, AgentCustomToolUseEvent, AgentToolResultEvent, AgentToolUseEvent,
    ContentBlock, InteractionOutcome, InteractionResponseParams, InteractionScope,
};
use crate::support::{hex, new_id};

/// Makes sure that a tool call in the log is followed by its result.
#[derive(Debug)]
struct OwedResult {
    voice: Voice,
    tool_use_id: String,
    unannounced: Option<Unqueued>,
    is_settled: bool,
    /// Whether it was asked for, and has not been allowed.
    lacks_approval: AtomicBool,
}

impl OwedResult {
    fn new(voice: &Voice, call: &impl serde::Serialize) -> Self {
        let tool_use_id = new_id("evt");
        let unannounced = Some((tool_use_id.clone(), to_json(call)));
        Self {
            voice: voice.clone(),
            tool_use_id,
            unannounced,
            is_settled: false,
            lacks_approval: AtomicBool::new(false),
        }
    }

    async fn announce(&mut self) -> Result<()> {
        self.voice.emit(&mut self.unannounced).await.inspect_err(|_| self.is_settled = true)
    }

    fn event(&self, content: Vec<ContentBlock>, is_error: bool) -> Unqueued {
        let event = AgentToolResultEvent::new(&self.tool_use_id);
        (new_id("evt"), to_json(&event.with_content(content).with_is_error(is_error)))
    }

    async fn settle(&mut self, content: Vec<ContentBlock>, is_error: bool) -> Result<()> {
        self.is_settled = true;
        let emitted = self.voice.emit_surely(Some(self.event(content, is_error))).await;
        // A result that was refused leaves the call open, so the drop closes it as failed.
        emitted.inspect_err(|error| self.is_settled = error.kind() != ErrorKind::TooLarge)
    }
}

impl Drop for OwedResult {
    fn drop(&mut self) {
        if !self.is_settled && self.unannounced.is_none() {
            let why = if *self.lacks_approval.get_mut() { NEVER_RAN } else { OUTCOME_UNKNOWN };
            self.voice.emit_now(Some(self.event(text_content(why), true)));
        }
    }
}

/// A tool call in the log, from [`Turn::tool_call`]. Dropped unfinished, it emits a failed result.
#[derive(Debug)]
#[must_use]
pub struct ToolCall {
    result: OwedResult,
    event: AgentToolUseEvent,
    times_asked: AtomicU32,
}

impl ToolCall {
    pub(super) async fn announce(voice: &Voice, event: AgentToolUseEvent) -> Result<Self> {
        let mut result = OwedResult::new(voice, &event);
        result.announce().await.map(|()| Self { result, event, times_asked: AtomicU32::new(0) })
    }

    /// Its `tool_use_id`.
    #[must_use]
    pub fn id(&self) -> &str {
        &self.result.tool_use_id
    }

    /// Asks the user to allow the call, this once or for the session. Each call asks anew.
    ///
    /// # Errors
    /// Those of [`Turn::request_interaction`], whose cancel safety this shares.
    pub async fn ask(&self) -> Result<Approval> {
        self.ask_with(|request| request).await
    }

    /// As [`Self::ask`], after `adjust` has changed the request, such as by an expiry.
    ///
    /// # Errors
    /// Those of [`Turn::request_interaction`], whose cancel safety this shares.
    pub async fn ask_with(
        &self,
        adjust: impl FnOnce(Interaction) -> Interaction,
    ) -> Result<Approval> {
        let turn = self.result.voice.turn();
        let call_id = match self.times_asked.fetch_add(1, Ordering::Relaxed) {
            0 => {
                self.result.lacks_approval.store(true, Ordering::Relaxed);
                self.id().to_owned()
            }
            earlier => format!("{}#{earlier}", self.id()),
        };
        let request = Interaction::permission(self.id())
            .with_id(approval_id(turn.session_id(), turn.turn_id(), &call_id))
            .with_tool(&self.event.name, self.event.input.clone())
            .with_scopes(vec![InteractionScope::Once, InteractionScope::Session]);
        let approval = Approval(adjust(request).ask(&self.result.voice).await?);
        if approval.is_allowed() {
            self.result.lacks_approval.store(false, Ordering::Relaxed);
        }
        Ok(approval)
    }

    /// Emits the call's result.
    ///
    /// # Errors
    /// Those of [`Turn::emit`]. A result that is too large is replaced by a failed one.
    ///
    /// # Cancel safety
    /// A dropped call emits the result all the same, once.
    pub async fn finish(mut self, content: Vec<ContentBlock>) -> Result<()> {
        self.result.settle(content, false).await
    }

    /// Emits a failed result, as for a call that was denied.
    ///
    /// # Errors
    /// Those of [`Self::finish`], whose cancel safety this shares.
    pub async fn fail(mut self, reason: impl Into<String>) -> Result<()> {
        self.result.settle(text_content(reason), true).await
    }
}

/// The form of id that the platform adopts as its own.
fn approval_id(session_id: &str, turn_id: &str, call_id: &str) -> String {
    let name = [session_id, turn_id, call_id].join("\0");
    let digest = ring::digest::digest(&ring::digest::SHA256, name.as_bytes());
    format!("appr_{}", hex(&digest.as_ref()[..12]))
}

/// The user's answer to [`ToolCall::ask`].
#[derive(Clone, Debug)]
pub struct Approval(InteractionResponseParams);

impl Approval {
    /// Whether the outcome is `allow`. Any other, one unknown today included, is a no.
    #[must_use]
    pub fn is_allowed(&self) -> bool {
        self.0.outcome == InteractionOutcome::Allow
    }

    /// How far a yes reaches.
    #[must_use]
    pub fn scope(&self) -> InteractionScope {
        self.0.scope.clone().unwrap_or(InteractionScope::Once)
    }

    /// What the user said with a no.
    #[must_use]
    pub fn deny_message(&self) -> Option<&str> {
        self.0.deny_message.as_deref()
    }

    /// The answer as it came.
    #[must_use]
    pub fn response(&self) -> &InteractionResponseParams {
        &self.0
    }
}

/// A call that the application runs, from [`Turn::request_custom_tool`].
///
/// Dropping it gives up, as the protocol has it: by a failed `agent.tool_result`. So a timeout
/// around [`Self::result`] is all that giving up takes.
#[derive(Debug)]
#[must_use]
pub struct CustomToolCall {
    result: OwedResult,
    answer: oneshot::Receiver<AgentCustomToolResultParams>,
}

impl CustomToolCall {
    pub(super) async fn announce(voice: &Voice, event: AgentCustomToolUseEvent) -> Result<Self> {
        let needed = Capability::AGENT_CUSTOM_TOOLS;
        if !voice.client().uplink().capabilities(|declared| needed.is_granted_by(declared)) {
            return Err(Refusal::undeclared(needed).into());
        }
        let result = OwedResult::new(voice, &event);
        let mut call =
            Self { answer: voice.turn().await_custom_tool(&result.tool_use_id)?, result };
        call.result.announce().await.map(|()| call)
    }

    /// Its `tool_use_id`.
    #[must_use]
    pub fn id(&self) -> &str {
        &self.result.tool_use_id
    }

    /// Waits for the application's result.
    ///
    /// # Errors
    /// [`ErrorKind::TurnOver`] when the turn is cancelled.
    ///
    /// # Cancel safety
    /// A dropped call gives up.
    pub async fn result(mut self) -> Result<AgentCustomToolResultParams> {
        let answer = (&mut self.answer).await;
        self.result.is_settled = true;
        self.result.voice.turn().check_lease()?;
        answer.map_err(|_| turn_over())
    }
}

impl Drop for CustomToolCall {
    fn drop(&mut self) {
        // If it no longer waits, it was answered or its turn was cancelled.
        self.result.is_settled |= !self.result.voice.turn().give_up_custom_tool(self.id());
    }
}

#[test]
fn an_approval_id_is_the_start_of_a_digest_over_its_three_ids() {
    // printf 's\0t\0c' | sha256sum
    assert_eq!(approval_id("s", "t", "c"), "appr_de3534979e12849c8f0d44ec");
}
