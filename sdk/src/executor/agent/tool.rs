//! Tool calls that the agent runs itself, and those that the application runs for it.

use std::fmt::Display;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use bma_executor_rpc::events::{NEVER_RAN, OUTCOME_UNKNOWN, text_content};
use bma_executor_rpc::ids::{hex, new_id};
use bma_executor_rpc::{Error, ErrorKind, Result, check_params};
use serde_json::{Map, Value};
use tokio::sync::oneshot;

use super::guard::{self, GuardedCall};
use super::interaction::Interaction;
use super::link::TurnLink;
#[cfg(doc)]
use crate::executor::Turn;
use crate::executor::core::history::PastToolResult;
use crate::executor::core::outbox::NewEvent;
use crate::executor::core::replay::{Effect, RecordedCall};
use crate::executor::core::turn_record::result_id;
use crate::executor::runtime::live_turn::turn_over;
use crate::protocol::capability::Capability;
use crate::protocol::stubs::Refusal;
use crate::protocol::types::{
    AgentCustomToolResultParams, AgentCustomToolUseEvent, AgentEvent, AgentToolResultEvent,
    AgentToolUseEvent, ContentBlock, EvaluatedPermissionType, InteractionOutcome,
    InteractionResponseParams, InteractionScope,
};

/// Makes sure that a tool call in the log is followed by its result.
#[derive(Debug)]
struct OwedResult {
    link: TurnLink,
    tool_use_id: String,
    unannounced: Option<NewEvent>,
    is_settled: bool,
    /// Whether it was asked for, by the user or by the guard, and has not been allowed.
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

    /// For a call that is in the log already.
    fn recorded(link: &TurnLink, call: &RecordedCall, lacks_approval: bool) -> Self {
        Self {
            link: link.clone(),
            tool_use_id: call.id.clone(),
            unannounced: None,
            is_settled: call.result.is_some(),
            lacks_approval: lacks_approval.into(),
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
        if self.is_settled {
            return Ok(());
        }
        check_params(result.validate())?;
        self.is_settled = true;
        let emitted =
            self.link.emit_surely(NewEvent::new(result_id(&self.tool_use_id), &result)).await;
        // A result that was refused leaves the call open, so the drop closes it as failed.
        emitted.inspect_err(|error| self.is_settled = error.kind() != ErrorKind::TooLarge)
    }
}

impl Drop for OwedResult {
    fn drop(&mut self) {
        if !self.is_settled && self.unannounced.is_none() {
            let why = if *self.lacks_approval.get_mut() { NEVER_RAN } else { OUTCOME_UNKNOWN };
            self.link.emit_now(NewEvent::new(result_id(&self.tool_use_id), &self.failure(why)));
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
    is_repeatable: bool,
    /// If an interrupted run had made it.
    recorded: Option<RecordedCall>,
}

impl ToolCall {
    pub(super) async fn announce(link: &TurnLink, event: AgentToolUseEvent) -> Result<Self> {
        check_params(event.validate())?;
        if link.turn().resumed().is_some()
            && let Some(call) =
                link.recorded_like(&event.clone().into()).and_then(|found| found.call)
        {
            return Ok(Self::recorded(link, event, call));
        }
        let mut result = OwedResult::new(link, &event);
        result.announce().await?;
        Ok(Self {
            result,
            event,
            times_asked: AtomicU32::new(0),
            is_repeatable: false,
            recorded: None,
        })
    }

    fn recorded(link: &TurnLink, event: AgentToolUseEvent, call: RecordedCall) -> Self {
        let lacks_approval =
            must_ask(&event) && !call.is_allowed && call.effect == Effect::NotBegun;
        Self {
            result: OwedResult::recorded(link, &call, lacks_approval),
            event,
            times_asked: AtomicU32::new(0),
            is_repeatable: call.effect == Effect::Repeatable,
            recorded: Some(call),
        }
    }

    /// The tool's name.
    #[must_use]
    pub fn name(&self) -> &str {
        &self.event.name
    }

    /// The tool's input.
    #[must_use]
    pub fn input(&self) -> &Map<String, Value> {
        &self.event.input
    }

    /// Whether it was made with the permission `ask`.
    #[must_use]
    pub fn must_ask(&self) -> bool {
        must_ask(&self.event)
    }

    /// Its `tool_use_id`.
    #[must_use]
    pub fn id(&self) -> &str {
        &self.result.tool_use_id
    }

    /// Asks the user to allow the call, this once or for the session. Each call asks anew. In a resumed
    /// turn it waits for the same card as before, or gives the answer that came.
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

    /// Says that running its effect twice does no harm, as with a read. A resumed turn then runs it
    /// again if it was interrupted.
    pub fn repeatable(mut self) -> Self {
        self.is_repeatable = true;
        self
    }

    /// Runs the tool's effect, at most once whatever is killed, and emits and gives its result. An `Err`
    /// of the effect is a failed result, and no error of this call.
    ///
    /// The effect begins only after the harness has stored the call, and has said that the turn is still
    /// open. In a resumable turn the harness also stores that it began, and the result before this
    /// returns. Once that turn is resumed, this gives the stored result and runs nothing. If there is
    /// none, since the effect was interrupted, the result is a failed one that says `outcome_unknown`.
    ///
    /// # Errors
    /// The effect has not run after [`ErrorKind::TurnOver`] from the guard, or after
    /// [`ErrorKind::Invalid`]: the call was asked for and not allowed, or it cannot be known whether the
    /// effect has run before. Also those of [`Self::finish`], after it has run.
    ///
    /// # Cancel safety
    /// A dropped call drops the effect, and emits a failed result which says whether that had begun.
    pub async fn run<E: Display>(
        mut self,
        effect: impl Future<Output = Result<Vec<ContentBlock>, E>>,
    ) -> Result<PastToolResult> {
        if let Some(result) = self.recorded.as_mut().and_then(|call| call.result.take()) {
            return Ok(result);
        }
        if *self.result.lacks_approval.get_mut() {
            return Err(Error::new(ErrorKind::Invalid, "the user has not allowed the call"));
        }
        let has_begun = self.recorded.as_ref().is_some_and(|call| call.effect != Effect::NotBegun);
        *self.result.lacks_approval.get_mut() = !has_begun;
        let call = GuardedCall {
            id: self.id(),
            is_repeatable: self.is_repeatable,
            is_recorded: self.recorded.is_some(),
        };
        let _permit = guard::permit(&self.result.link, call).await?;
        *self.result.lacks_approval.get_mut() = false;
        let event = match effect.await {
            Ok(content) => self.result.event().with_content(content).with_is_error(false),
            Err(error) => self.result.failure(error.to_string()),
        };
        let result = PastToolResult::of_event(&event);
        self.result.settle(event).await?;
        Ok(result)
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

fn must_ask(call: &AgentToolUseEvent) -> bool {
    call.evaluated_permission
        .as_ref()
        .is_some_and(|permission| permission.type_ == EvaluatedPermissionType::Ask)
}

/// A call that an interrupted run left without a result, from [`Turn::take_open_calls`]. Dropping it
/// emits a failed result.
#[derive(Debug)]
#[must_use]
#[non_exhaustive]
pub enum OpenCall {
    /// One of the agent's tools. Its effect has not begun, or is [repeatable](ToolCall::repeatable).
    Own(Box<ToolCall>),
    /// One that the application runs.
    Custom(CustomToolCall),
}

impl OpenCall {
    pub(super) fn of(link: &TurnLink, call: RecordedCall) -> Option<Self> {
        match call.event.clone() {
            AgentEvent::AgentToolUse(event) => {
                Some(Self::Own(ToolCall::recorded(link, event, call).into()))
            }
            _ => CustomToolCall::recorded(link, &call).ok().map(Self::Custom),
        }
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
        if link.turn().resumed().is_some()
            && let Some(call) =
                link.recorded_like(&event.clone().into()).and_then(|found| found.call)
        {
            return Self::recorded(link, &call);
        }
        let result = OwedResult::new(link, &event);
        let answer = link.waits(|waits| waits.await_custom_tool(&result.tool_use_id))??;
        let mut call = Self { answer, result };
        call.result.announce().await.map(|()| call)
    }

    fn recorded(link: &TurnLink, call: &RecordedCall) -> Result<Self> {
        let answer = link.waits(|waits| waits.await_custom_tool(&call.id))??;
        Ok(Self { result: OwedResult::recorded(link, call, false), answer })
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
