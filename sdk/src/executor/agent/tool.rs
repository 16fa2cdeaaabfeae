//! Tool calls that the agent runs itself, and those that the application runs for it.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use bma_executor_rpc::events::{NEVER_RAN, OUTCOME_UNKNOWN, text_content};
use bma_executor_rpc::ids::{hex, new_id};
use bma_executor_rpc::{ErrorKind, Result, check_params};
use tokio::sync::oneshot;

use super::interaction::Interaction;
use super::link::TurnLink;
#[cfg(doc)]
use crate::executor::Turn;
use crate::executor::core::outbox::NewEvent;
use crate::executor::runtime::live_turn::turn_over;
use crate::protocol::capability::Capability;
use crate::protocol::stubs::Refusal;
use crate::protocol::types::{
    AgentCustomToolResultParams, AgentCustomToolUseEvent, AgentToolResultEvent, AgentToolUseEvent,
    ContentBlock, InteractionOutcome, InteractionResponseParams, InteractionScope,
};

/// Makes sure that a tool call in the log is followed by its result.
#[derive(Debug)]
struct OwedResult {
    link: TurnLink,
    tool_use_id: String,
    unannounced: Option<NewEvent>,
    is_settled: bool,
    /// Whether it was asked for, and has not been allowed.
    lacks_approval: AtomicBool,
}

impl OwedResult {
    fn new(link: &TurnLink, call: &impl serde::Serialize) -> Self {
        let tool_use_id = new_id("evt");
        let unannounced = Some(NewEvent::new(tool_use_id.clone(), call));
        Self {
            link: link.clone(),
            tool_use_id,
            unannounced,
            is_settled: false,
            lacks_approval: AtomicBool::new(false),
        }
    }

    async fn announce(&mut self) -> Result<()> {
        self.link.emit(&mut self.unannounced).await.inspect_err(|_| self.is_settled = true)
    }

    fn event(&self) -> AgentToolResultEvent {
        AgentToolResultEvent::new(&self.tool_use_id)
    }

    fn failure(&self, why: impl Into<String>) -> AgentToolResultEvent {
        self.event().with_content(text_content(why)).with_is_error(true)
    }

    async fn settle(&mut self, result: AgentToolResultEvent) -> Result<()> {
        check_params(result.validate())?;
        self.is_settled = true;
        let emitted = self.link.emit_surely(NewEvent::new(new_id("evt"), &result)).await;
        // A result that was refused leaves the call open, so the drop closes it as failed.
        emitted.inspect_err(|error| self.is_settled = error.kind() != ErrorKind::TooLarge)
    }
}

impl Drop for OwedResult {
    fn drop(&mut self) {
        if !self.is_settled && self.unannounced.is_none() {
            let why = if *self.lacks_approval.get_mut() { NEVER_RAN } else { OUTCOME_UNKNOWN };
            self.link.emit_now(NewEvent::new(new_id("evt"), &self.failure(why)));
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
    pub(super) async fn announce(link: &TurnLink, event: AgentToolUseEvent) -> Result<Self> {
        check_params(event.validate())?;
        let mut result = OwedResult::new(link, &event);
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
        let turn = self.result.link.turn();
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
        let approval = Approval(adjust(request).ask(&self.result.link).await?);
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
        let result = self.result.event().with_content(content).with_is_error(false);
        self.result.settle(result).await
    }

    /// Emits a failed result, as for a call that was denied.
    ///
    /// # Errors
    /// Those of [`Self::finish`], whose cancel safety this shares.
    pub async fn fail(mut self, reason: impl Into<String>) -> Result<()> {
        let result = self.result.failure(reason);
        self.result.settle(result).await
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
    pub(super) async fn announce(link: &TurnLink, event: AgentCustomToolUseEvent) -> Result<Self> {
        let needed = Capability::AGENT_CUSTOM_TOOLS;
        if !link.client().uplink().capabilities(|declared| needed.is_granted_by(declared)) {
            return Err(Refusal::undeclared(needed).into());
        }
        check_params(event.validate())?;
        let result = OwedResult::new(link, &event);
        let answer = link.waits(|waits| waits.await_custom_tool(&result.tool_use_id))??;
        let mut call = Self { answer, result };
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
        self.result.link.turn().check_lease()?;
        answer.map_err(|_| turn_over())
    }
}

impl Drop for CustomToolCall {
    fn drop(&mut self) {
        // If it no longer waits, it was answered or its turn was cancelled.
        if !self.result.link.waits(|waits| waits.give_up_custom_tool(self.id())).unwrap_or(false) {
            self.result.is_settled = true;
        }
    }
}

#[test]
fn an_approval_id_is_the_start_of_a_digest_over_its_three_ids() {
    // printf 's\0t\0c' | sha256sum
    assert_eq!(approval_id("s", "t", "c"), "appr_de3534979e12849c8f0d44ec");
}
