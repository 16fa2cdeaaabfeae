//! Tool calls that the agent runs itself, or has the platform run.

use std::fmt::Display;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering};

use bma_executor_rpc::events::NEVER_RAN;
use bma_executor_rpc::ids::sha256_hex;
use bma_executor_rpc::{Error, ErrorExt, ErrorKind, Result, check_params};
use serde_json::{Map, Value};
use tracing::{Instrument, Span};

use super::custom_tool::CustomToolCall;
use super::guard::{self, GuardedCall, Permit};
use super::interaction::Interaction;
use super::link::TurnLink;
use super::owed_result::OwedResult;
#[cfg(doc)]
use crate::executor::Turn;
use crate::executor::core::history::PastToolResult;
use crate::executor::core::replay::RecordedCall;
use crate::executor::core::turn_record::Repetition;
use crate::executor::runtime::spans;
use crate::protocol::types::{
    AgentEvent, AgentToolResultEvent, ContentBlock, EvaluatedPermissionType as Permission,
    InteractionOutcome, InteractionResponseParams, InteractionScope, JsonRpcErrorCode as Code,
};

const DENIED_BY_POLICY: &str = "The tool policy does not allow it.";

/// A tool call in the log, from [`Turn::tool_call`]. Dropped unfinished, it emits a failed result.
#[derive(Debug)]
#[must_use]
pub struct ToolCall {
    result: OwedResult,
    tool: Tool,
    times_asked: AtomicU32,
    /// What `ask` gives with no card.
    known_answer: Option<Box<Approval>>,
    /// Of the card on which the user allowed it.
    approval_id: OnceLock<String>,
    is_repeatable: bool,
    /// If an interrupted run had made it.
    recorded: Option<RecordedCall>,
    span: Span,
}

/// What the two kinds of event have to say of a call.
#[derive(Debug)]
struct Tool {
    name: String,
    mcp_server_name: Option<String>,
    input: Map<String, Value>,
    permission: Option<Permission>,
}

/// What a call's effect is to do.
pub(super) enum Clearance {
    /// Run, while this is held.
    Run(Permit),
    /// Nothing, since the call has this result.
    Skip(PastToolResult),
}

impl Tool {
    fn of(event: AgentEvent) -> Option<Self> {
        let (name, mcp_server_name, input, evaluated) = match event {
            AgentEvent::AgentToolUse(call) => {
                (call.name, None, call.input, call.evaluated_permission)
            }
            AgentEvent::AgentMcpToolUse(call) => {
                (call.name, Some(call.mcp_server_name), call.input, call.evaluated_permission)
            }
            _ => return None,
        };
        Some(Self { name, mcp_server_name, input, permission: evaluated.map(|it| it.type_) })
    }
}

impl ToolCall {
    fn new(result: OwedResult, tool: Tool, recorded: Option<RecordedCall>) -> Self {
        let begun = recorded.as_ref().and_then(|call| call.begun);
        let awaits_approval =
            recorded.as_ref().is_some_and(|call| !call.is_allowed) && begun.is_none();
        result.set_lacks_approval(match tool.permission {
            Some(Permission::Ask) => awaits_approval,
            Some(Permission::Deny) => true,
            _ => false,
        });
        Self {
            span: spans::of_tool_call(&tool.name, result.call_id()),
            result,
            tool,
            times_asked: AtomicU32::new(0),
            known_answer: None,
            approval_id: OnceLock::new(),
            is_repeatable: begun == Some(Repetition::Harmless),
            recorded,
        }
    }

    /// `event` is an `agent.tool_use` or an `agent.mcp_tool_use`.
    pub(super) async fn announce(link: &TurnLink, event: AgentEvent) -> Result<Self> {
        check_params(event.validate())?;
        let recorded = link.recorded_like(&event).and_then(|found| found.call);
        let result = match &recorded {
            Some(call) => OwedResult::recorded(link, call),
            None => OwedResult::new(link, &event),
        };
        let tool = Tool::of(event)
            .ok_or_else(|| Error::new(ErrorKind::Invalid, "that is no tool call"))?;
        let mut call = Self::new(result, tool, recorded);
        call.result.announce().await.map(|()| call)
    }

    /// Obeys the policy, if that has put the call's permission in place of the one that the agent counts on.
    pub(super) async fn in_place_of(mut self, agents_own: &Permission) -> Result<Self> {
        let answer = match self.tool.permission.as_ref().filter(|decided| *decided != agents_own) {
            None => return Ok(self),
            Some(Permission::Ask) => self.ask().await?,
            Some(Permission::Allow) => self.answer_of_the_policy(InteractionOutcome::Allow),
            Some(_) => {
                let Approval(denial) = self.answer_of_the_policy(InteractionOutcome::Deny);
                Approval(denial.with_deny_message(DENIED_BY_POLICY))
            }
        };
        // This agent will not ask, so only an error keeps it from running the tool.
        if *agents_own == Permission::Allow && !answer.is_allowed() {
            let why = answer.refusal();
            self.fail(&why).await?;
            return Err(Error::refused(Code::FORBIDDEN, why));
        }
        self.known_answer = Some(answer.into());
        Ok(self)
    }

    fn answer_of_the_policy(&self, outcome: InteractionOutcome) -> Approval {
        Approval(InteractionResponseParams::new(
            "",
            outcome,
            &**self.result.link().turn().session_id(),
        ))
    }

    /// The tool's name.
    #[must_use]
    pub fn name(&self) -> &str {
        &self.tool.name
    }

    /// The MCP server that has the tool, if one does.
    #[must_use]
    pub fn mcp_server_name(&self) -> Option<&str> {
        self.tool.mcp_server_name.as_deref()
    }

    /// The tool's input.
    #[must_use]
    pub fn input(&self) -> &Map<String, Value> {
        &self.tool.input
    }

    /// Whether it may run only if [`Self::ask`] allows it.
    #[must_use]
    pub fn must_ask(&self) -> bool {
        match &self.known_answer {
            Some(answer) => !answer.is_allowed(),
            None => self.tool.permission == Some(Permission::Ask),
        }
    }

    /// Its `tool_use_id`.
    #[must_use]
    pub fn id(&self) -> &str {
        self.result.call_id()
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
        if let Some(answer) = &self.known_answer {
            return Ok(Approval::clone(answer));
        }
        let turn = self.result.link().turn();
        let call_id = match self.times_asked.fetch_add(1, Ordering::Relaxed) {
            0 => {
                self.result.set_lacks_approval(true);
                self.id().to_owned()
            }
            earlier => format!("{}#{earlier}", self.id()),
        };
        let request = Interaction::permission(self.id())
            .with_id(approval_id(turn.session_id(), turn.turn_id(), &call_id))
            .with_tool(self.name(), self.input().clone())
            .with_mcp_server(self.mcp_server_name())
            .with_scopes(vec![InteractionScope::Once, InteractionScope::Session]);
        let approval = Approval(adjust(request).ask(self.result.link()).await?);
        if approval.is_allowed() {
            self.result.set_lacks_approval(false);
            self.approval_id.get_or_init(|| approval.0.interaction_id.clone());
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
    /// of the effect is a failed result, and no error of this call. So is a call with the permission `deny`,
    /// whose effect never runs.
    ///
    /// The effect begins only after the harness has stored the call, and has said that the turn is still
    /// open. In a resumable turn the harness also stores that it began, and the result before this
    /// returns. Once that turn is resumed, this gives the stored result and runs nothing. If there is
    /// none, since the effect was interrupted, the result is a failed one that says `outcome_unknown`.
    ///
    /// # Errors
    /// The effect has not run after [`ErrorKind::TurnOver`] from the guard, or after
    /// [`ErrorKind::Invalid`]: the call was asked for and not allowed, the turn's
    /// [tools are remote](Turn::has_remote_tools), or it cannot be known whether the effect has run before.
    /// Also those of [`Self::finish`], after it has run.
    ///
    /// # Cancel safety
    /// A dropped call drops the effect, and emits a failed result which says whether that had begun.
    pub async fn run<E: Display>(
        mut self,
        effect: impl Future<Output = Result<Vec<ContentBlock>, E>>,
    ) -> Result<PastToolResult> {
        if self.result.link().has_remote_tools() {
            self.result.set_lacks_approval(true);
            return Err(Error::new(
                ErrorKind::Invalid,
                "the turn's tools are on another machine, so none runs here",
            ));
        }
        let repetition = if self.is_repeatable { Repetition::Harmless } else { Repetition::Never };
        let _permit = match self.clear(repetition).await? {
            Clearance::Run(permit) => permit,
            Clearance::Skip(result) => return Ok(result),
        };
        let event = match effect.instrument(self.span.clone()).await {
            Ok(content) => self.result.event().with_content(content).with_is_error(false),
            Err(error) => self.result.failure(error.to_string()),
        };
        self.settle(event).await
    }

    /// Whether its effect began in an interrupted run.
    pub(super) fn has_begun_before(&self) -> bool {
        self.recorded.as_ref().is_some_and(|call| call.begun.is_some())
    }

    pub(super) async fn clear(&mut self, repetition: Repetition) -> Result<Clearance> {
        if let Some(result) = self.recorded.as_mut().and_then(|call| call.result.take()) {
            return Ok(Clearance::Skip(result));
        } else if self.tool.permission == Some(Permission::Deny) {
            return self.settle(self.result.failure(NEVER_RAN)).await.map(Clearance::Skip);
        } else if self.result.lacks_approval() {
            return Err(Error::new(ErrorKind::Invalid, "the user has not allowed the call"));
        }
        self.result.set_lacks_approval(!self.has_begun_before());
        let call = GuardedCall { id: self.id(), repetition, is_recorded: self.recorded.is_some() };
        let permit = guard::permit(self.result.link(), call).await?;
        self.result.set_lacks_approval(false);
        Ok(Clearance::Run(permit))
    }

    pub(super) async fn settle(&mut self, result: AgentToolResultEvent) -> Result<PastToolResult> {
        self.result.settle(result).await
    }

    #[cfg(feature = "mcp")]
    pub(super) fn approval_id(&self) -> Option<&str> {
        self.approval_id.get().map(String::as_str)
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
        self.settle(result).await.map(drop)
    }

    /// Emits a failed result, as for a call that was denied.
    ///
    /// # Errors
    /// Those of [`Self::finish`], whose cancel safety this shares.
    pub async fn fail(mut self, reason: impl Into<String>) -> Result<()> {
        let result = self.result.failure(reason);
        self.settle(result).await.map(drop)
    }
}

/// A call that an interrupted run left without a result, from [`Turn::take_open_calls`]. Dropping it
/// emits a failed result.
#[derive(Debug)]
#[must_use]
#[non_exhaustive]
pub enum OpenCall {
    /// One of the agent's tools, or one that the platform supplies. Its effect has not begun, or may be
    /// repeated.
    Own(Box<ToolCall>),
    /// One that the application runs.
    Custom(CustomToolCall),
}

impl OpenCall {
    pub(super) fn of(link: &TurnLink, call: RecordedCall) -> Option<Self> {
        match Tool::of(call.event.clone()) {
            Some(tool) => {
                let result = OwedResult::recorded(link, &call);
                Some(Self::Own(ToolCall::new(result, tool, Some(call)).into()))
            }
            None => CustomToolCall::recorded(link, &call).ok().map(Self::Custom),
        }
    }
}

/// The form of id that the platform adopts as its own.
fn approval_id(session_id: &str, turn_id: &str, call_id: &str) -> String {
    let name = [session_id, turn_id, call_id].join("\0");
    format!("appr_{:.24}", sha256_hex(name.as_bytes()))
}

/// The user's answer to [`ToolCall::ask`].
#[derive(Clone, Debug)]
pub struct Approval(InteractionResponseParams);

impl Approval {
    /// What a call that was not allowed gets as its result.
    pub(super) fn refusal(&self) -> String {
        format!("{NEVER_RAN} {}", self.deny_message().unwrap_or_default()).trim_end().to_owned()
    }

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

#[test]
fn an_approval_id_is_the_start_of_a_digest_over_its_three_ids() {
    // printf 's\0t\0c' | sha256sum
    assert_eq!(approval_id("s", "t", "c"), "appr_de3534979e12849c8f0d44ec");
}
