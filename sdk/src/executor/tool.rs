//! Tool calls that the agent runs itself, and those that the application runs for it.

use std::fmt::Write as _;
use std::sync::atomic::{AtomicU32, Ordering};

use serde_json::{Map, Value};
use tokio::sync::oneshot;

use super::message::Owed;
use super::state::turn_over;
use super::turn::Unqueued;
use super::{Interaction, Turn};
use crate::events::{text_content, to_raw};
use crate::protocol::capability::Capability;
use crate::protocol::stubs::Refusal;
use crate::protocol::types::{
    AgentCustomToolResultParams, AgentCustomToolUseEvent, AgentToolResultEvent, AgentToolUseEvent,
    ContentBlock, EvaluatedPermission, EvaluatedPermissionType, InteractionOutcome,
    InteractionResponseParams, InteractionScope,
};
use crate::support::new_id;
use crate::{ErrorKind, Result};

impl Turn {
    /// Emits `agent.tool_use` for a tool that the agent is about to run. Pass `Ask` if you will
    /// call [`ToolCall::ask`].
    ///
    /// # Errors
    /// Those of [`Self::emit`].
    ///
    /// # Cancel safety
    /// A dropped call has emitted nothing, or the event and a failed result.
    pub async fn tool_call(
        &self,
        name: impl Into<String>,
        input: Map<String, Value>,
        permission: EvaluatedPermissionType,
    ) -> Result<ToolCall> {
        let event = AgentToolUseEvent::new(input, name)
            .with_evaluated_permission(EvaluatedPermission::new(permission));
        let mut result = OwedResult::new(self, &event);
        result.announce().await?;
        Ok(ToolCall { result, event, times_asked: AtomicU32::new(0) })
    }

    /// Emits `agent.custom_tool_use`, which asks the application to run one of its tools.
    ///
    /// # Errors
    /// Those of [`Self::emit`], and [`ErrorKind::Refused`] unless the agent's capability has
    /// `custom_tools`.
    ///
    /// # Cancel safety
    /// A dropped call has emitted nothing, or the event and a failed result.
    pub async fn request_custom_tool(
        &self,
        name: impl Into<String>,
        input: Map<String, Value>,
    ) -> Result<CustomToolCall> {
        let result = OwedResult::new(self, &AgentCustomToolUseEvent::new(input, name));
        let (waiter, answer) = oneshot::channel();
        {
            let state = &mut *self.0.shared.lock();
            if !Capability::AGENT_CUSTOM_TOOLS.is_granted_by(&state.capabilities) {
                return Err(Refusal::undeclared(Capability::AGENT_CUSTOM_TOOLS).into());
            }
            let running = self.live_in(state)?;
            if self.stop_cause().is_some() {
                return Err(turn_over());
            }
            running.custom_calls.insert(result.tool_use_id.clone(), waiter);
        }
        let mut call = CustomToolCall { result, answer };
        call.result.announce().await?;
        Ok(call)
    }
}

/// Makes sure that a tool call in the log is followed by its result.
#[derive(Debug)]
struct OwedResult {
    turn: Turn,
    tool_use_id: String,
    unannounced: Option<Unqueued>,
    is_settled: bool,
}

impl OwedResult {
    fn new(turn: &Turn, call: &impl serde::Serialize) -> Self {
        let tool_use_id = new_id("evt");
        let unannounced = Some((tool_use_id.clone(), to_raw(call)));
        Self { turn: turn.clone(), tool_use_id, unannounced, is_settled: false }
    }

    async fn announce(&mut self) -> Result<()> {
        self.turn.emit_from(&mut self.unannounced).await.inspect_err(|_| self.is_settled = true)
    }

    fn event(&self, content: Vec<ContentBlock>, is_error: bool) -> Unqueued {
        let event = AgentToolResultEvent::new(&self.tool_use_id);
        (new_id("evt"), to_raw(&event.with_content(content).with_is_error(is_error)))
    }

    async fn settle(&mut self, content: Vec<ContentBlock>, is_error: bool) -> Result<()> {
        self.is_settled = true;
        let event = Some(self.event(content, is_error));
        let emitted = Owed { turn: &self.turn, event }.emit().await;
        // A result that was refused leaves the call open, so the drop closes it as failed.
        emitted.inspect_err(|error| self.is_settled = error.kind() != ErrorKind::TooLarge)
    }
}

impl Drop for OwedResult {
    fn drop(&mut self) {
        if !self.is_settled && self.unannounced.is_none() {
            self.turn.emit_now(self.event(text_content("The call was abandoned."), true));
        }
    }
}

/// A tool call in the log, from [`Turn::tool_call`]. Dropped unfinished, it emits a failed result.
#[derive(Debug)]
pub struct ToolCall {
    result: OwedResult,
    event: AgentToolUseEvent,
    times_asked: AtomicU32,
}

impl ToolCall {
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
        let turn = &self.result.turn;
        let call_id = match self.times_asked.fetch_add(1, Ordering::Relaxed) {
            0 => self.id().to_owned(),
            earlier => format!("{}#{earlier}", self.id()),
        };
        let request = Interaction::permission(self.id())
            .with_id(approval_id(turn.session_id(), turn.turn_id(), &call_id))
            .with_tool(&self.event.name, self.event.input.clone())
            .with_scopes(vec![InteractionScope::Once, InteractionScope::Session]);
        turn.request_interaction(adjust(request)).await.map(Approval)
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
    digest.as_ref().iter().take(12).fold("appr_".to_owned(), |mut id, byte| {
        let _ = write!(id, "{byte:02x}");
        id
    })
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
pub struct CustomToolCall {
    result: OwedResult,
    answer: oneshot::Receiver<AgentCustomToolResultParams>,
}

impl CustomToolCall {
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
        answer.map_err(|_| turn_over())
    }
}

impl Drop for CustomToolCall {
    fn drop(&mut self) {
        let turn = &self.result.turn;
        let state = &mut *turn.0.shared.lock();
        let waiter = turn.running_in(state).and_then(|turn| turn.custom_calls.remove(self.id()));
        // Without a waiter the call was answered, or its turn was cancelled.
        self.result.is_settled |= waiter.is_none();
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_approval_id_is_the_start_of_a_digest_over_its_three_ids() {
        // printf 's\0t\0c' | sha256sum
        assert_eq!(super::approval_id("s", "t", "c"), "appr_de3534979e12849c8f0d44ec");
    }
}
