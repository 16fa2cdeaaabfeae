//! A conversation, as an application sees it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::cluster::members::Members;
use super::cluster::remote::{Remote, require_fresh};
use super::ledger::draft::input_key;
use super::ledger::entry::Record;
use super::ledger::state::Ledger;
use super::log::subscription::Subscription;
use crate::error::{Error, ErrorKind, Result};
#[cfg(doc)]
use crate::harness::Executor;
use crate::json::to_json;
use crate::protocol::methods as m;
use crate::protocol::types::{
    AgentCustomToolResultParams, AgentCustomToolUseEvent, AgentEvent, AgentInputBlock,
    AgentInputBlockType, AgentTurnConfig, ContentBlock, InteractionOutcome,
    InteractionRequestParams, InteractionResponseParams, InteractionScope,
    JsonRpcErrorCode as Code, SessionCloseParams, TurnCancelParams, TurnInputParams,
    TurnStartParams,
};
use crate::support::{Backoff, debug_as, millis, new_id};

/// For a turn that takes no more input and is about to end, or a connection about to return.
const SEND_RETRY: Backoff = Backoff::new(Duration::from_millis(10), Duration::from_secs(1));

/// An executor that cannot read a large request may just drop the connection, each time.
const LARGE_BYTES: usize = 1 << 20;
const MAX_LOSSES_IF_LARGE: u32 = 3;

/// A session, by its id. It holds no state of its own, so dropping it does nothing.
///
/// What talks to the agent goes through the process that holds its socket. It can fail as
/// [any call](Executor) can, and is as safe to cancel. Reading works from any process.
#[derive(Clone)]
#[must_use]
pub struct Session {
    members: Arc<Members>,
    id: Arc<str>,
    executor: Option<Remote>,
}

/// What a user says, and the settings of the turn if it starts one. Make one from text or from
/// input blocks. It has an id, so sending a clone of it again adds nothing.
#[derive(Clone, Debug)]
#[must_use]
pub struct UserMessage(TurnStartParams);

impl UserMessage {
    /// Replaces the id that the sdk made up, such as with a request's idempotency key.
    pub fn with_id(mut self, input_id: impl Into<String>) -> Self {
        self.0.input_id = input_id.into();
        self
    }

    /// Sets the model, the system prompt, the custom tools and so on.
    pub fn with_config(self, config: AgentTurnConfig) -> Self {
        Self(self.0.with_config(config))
    }

    /// Sets the turn's metadata. It is never stored, so it may hold credentials.
    pub fn with_metadata(self, metadata: BTreeMap<String, String>) -> Self {
        Self(self.0.with_metadata(metadata))
    }

    /// Has the executor fail the turn after this time.
    pub fn with_deadline(self, deadline: Duration) -> Self {
        Self(self.0.with_deadline_ms(millis(deadline)))
    }
}

impl From<Vec<AgentInputBlock>> for UserMessage {
    fn from(input: Vec<AgentInputBlock>) -> Self {
        Self(TurnStartParams::new(input, new_id("in"), "", ""))
    }
}

impl From<String> for UserMessage {
    fn from(text: String) -> Self {
        vec![AgentInputBlock::new(AgentInputBlockType::Text).with_text(text)].into()
    }
}

impl From<&str> for UserMessage {
    fn from(text: &str) -> Self {
        text.to_owned().into()
    }
}

/// Where a message went.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Sent {
    /// The turn that took it.
    pub turn_id: String,
    /// Its id in the log.
    pub input_id: String,
    /// Whether it started that turn. If not, it steered one that was running.
    pub started_turn: bool,
    /// Whether the agent said, at this start, that it has lost the earlier conversation and goes on
    /// without it.
    pub lost_context: bool,
    /// Whether it said that it has rebuilt the earlier conversation from the history.
    pub rebuilt_context: bool,
}

/// What a session waits for.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Pending {
    /// The turn that is running.
    pub turn_id: Option<String>,
    /// The approvals and questions, oldest first.
    pub interactions: Vec<InteractionRequestParams>,
    /// The custom tool calls, oldest first, each with its `tool_use_id`.
    pub custom_tools: Vec<(String, AgentCustomToolUseEvent)>,
    /// The position of the next entry. Subscribe from it to follow on from this.
    pub next_position: u64,
}

impl Session {
    pub(super) fn new(members: &Arc<Members>, id: &str, executor: Option<Remote>) -> Self {
        Self { members: members.clone(), id: id.into(), executor }
    }

    async fn ledger(&self) -> Result<Ledger> {
        self.members.logs().change(&self.id, |ledger, _| ledger.clone()).await
    }

    async fn record_at(&self, position: u64) -> Result<Option<Record>> {
        Ok(self.members.logs().open(&self.id).read(position, 1).await?.pop().map(|it| it.record))
    }

    /// The session's id.
    #[must_use]
    pub fn id(&self) -> &str {
        &self.id
    }

    /// The log from position `from` on, and then all that happens, with no gap and no repeat.
    /// 0 is the beginning.
    pub fn subscribe(&self, from: u64) -> Subscription {
        Subscription::new(self.members.logs(), &self.id, from)
    }

    /// Steers the running turn with a message, or else starts a turn with it. It rides out a lost
    /// answer and a turn that is just ending, for up to one request timeout.
    ///
    /// # Errors
    /// [`ErrorKind::Invalid`] for a new session that was not got from [`Executor::session`].
    /// [`ErrorKind::Refused`] for a file, unless the agent has declared `file_inputs`. After
    /// a [retryable](Error::is_retryable) error, send a clone of the same [`UserMessage`].
    pub async fn send(&self, message: impl Into<UserMessage>) -> Result<Sent> {
        let mut start = message.into().0;
        start.session_id = self.id.to_string();
        // From the message's id, so that a repeat names the same turn.
        start.turn_id = format!("turn_{}", start.input_id);
        let give_up = Instant::now() + self.members.settings().request_timeout;
        let (mut in_doubt, mut failures, mut losses) = (None, 0, 0);
        loop {
            let error = match Box::pin(self.send_once(&start)).await {
                Ok(sent) => return Ok(sent),
                Err(error) => error,
            };
            let is_passing = match error.kind() {
                ErrorKind::OutcomeUnknown => {
                    (in_doubt, losses) = (Some(error.clone()), losses + 1);
                    losses < MAX_LOSSES_IF_LARGE || to_json(&start).len() <= LARGE_BYTES
                }
                ErrorKind::Offline | ErrorKind::Storage => in_doubt.is_some(),
                _ => {
                    in_doubt = None;
                    error.code() == Some(Code::CONFLICT)
                }
            };
            if !is_passing || Instant::now() >= give_up {
                return Err(in_doubt.unwrap_or(error));
            }
            sleep(SEND_RETRY.delay(failures)).await;
            failures += 1;
        }
    }

    async fn send_once(&self, start: &TurnStartParams) -> Result<Sent> {
        let TurnStartParams { input, input_id, turn_id: own_turn, .. } = start;
        let sent = |turn_id: &str| Sent {
            turn_id: turn_id.to_owned(),
            input_id: input_id.clone(),
            started_turn: turn_id == own_turn,
            lost_context: false,
            rebuilt_context: false,
        };
        // The ledger first: an input that leaves it has reached the log by then.
        let (log, ledger) = (self.members.logs().open(&self.id), self.ledger().await?);
        if let Some(position) = log.find(&input_key(input_id)).await?
            && let Some(Record::Input(logged)) = self.record_at(position).await?
        {
            return Ok(sent(&logged.turn_id));
        }
        let is_repeat = ledger.turns().is_open(own_turn);
        let is_other = |executor: &Remote| ledger.owner().is_none_or(|id| **id != *executor.id());
        let can_move = ledger.holder().is_none() && self.executor.as_ref().is_some_and(is_other);
        let to_steer = ledger.unanswered_input(input_id).or(ledger.turns().running().next_back());
        if let Some(turn_id) = to_steer.filter(|_| !is_repeat) {
            let params = TurnInputParams::new(input.clone(), input_id, &*self.id, &**turn_id);
            match self.owner_in(&ledger)?.steer(params).await {
                Err(error) if error.kind() == ErrorKind::TurnOver => {}
                Err(error) if error.kind() == ErrorKind::Offline && can_move => {}
                steered => return steered.map(|()| sent(turn_id)),
            }
        }
        let chosen = self.executor.clone().filter(|_| !is_repeat || can_move);
        let (executor, mut start) =
            (chosen.map_or_else(|| self.owner_in(&ledger), Ok)?, start.clone());
        start.executor_session_ref = ledger.session_ref().map(str::to_owned);
        let result = executor.start(start, true).await;
        // Nobody can answer a turn that has ended in the log, so it might never make room.
        if let (Err(error), Some(turn_id)) = (&result, ledger.abandoned_turn())
            && error.code() == Some(Code::CONFLICT)
        {
            executor.call::<m::TurnCancel>(TurnCancelParams::new(&*self.id, &**turn_id)).await?;
        }
        let (result, earlier_ref) = (result?, ledger.session_ref());
        let goes_on = result.resumed || earlier_ref == Some(&result.executor_session_ref);
        let rebuilt_context = !goes_on && result.context_rebuilt == Some(true);
        let lost_context = !goes_on && !rebuilt_context && earlier_ref.is_some();
        Ok(Sent { lost_context, rebuilt_context, ..sent(own_turn) })
    }

    fn owner_in(&self, ledger: &Ledger) -> Result<Remote> {
        let remedy = "the session has no executor; get it from Executor::session";
        let owner = ledger.owner().ok_or_else(|| Error::new(ErrorKind::Invalid, remedy))?;
        Ok(Remote::new(&self.members, owner))
    }

    async fn respond(&self, response: InteractionResponseParams) -> Result<()> {
        let owner = self.owner_in(&self.ledger().await?)?;
        require_fresh(owner.call::<m::InteractionResponse>(response).await?.accepted)
    }

    /// The running turn, and what it waits for. Cancel safe.
    ///
    /// # Errors
    /// [`ErrorKind::Storage`].
    pub async fn pending(&self) -> Result<Pending> {
        let ledger = self.ledger().await?;
        let mut pending = Pending {
            turn_id: ledger.turns().running().next_back().map(Arc::to_string),
            next_position: ledger.next_position(),
            ..Pending::default()
        };
        for position in ledger.waits().positions() {
            match self.record_at(position).await? {
                Some(Record::Interaction(request)) => pending.interactions.push((*request).clone()),
                Some(Record::Event(stored)) => {
                    if let AgentEvent::AgentCustomToolUse(call) = &stored.event {
                        pending.custom_tools.push((stored.event_id.clone(), call.clone()));
                    }
                }
                _ => {}
            }
        }
        Ok(pending)
    }

    /// Allows a tool call.
    ///
    /// # Errors
    /// [`ErrorKind::Stale`] if it was answered or withdrawn before.
    pub async fn allow(&self, interaction_id: &str, scope: InteractionScope) -> Result<()> {
        let response =
            InteractionResponseParams::new(interaction_id, InteractionOutcome::Allow, &*self.id);
        self.respond(response.with_scope(scope)).await
    }

    /// Denies a tool call, with a word to the agent on why.
    ///
    /// # Errors
    /// [`ErrorKind::Stale`] if it was answered or withdrawn before.
    pub async fn deny(&self, interaction_id: &str, message: &str) -> Result<()> {
        let response =
            InteractionResponseParams::new(interaction_id, InteractionOutcome::Deny, &*self.id);
        self.respond(response.with_deny_message(message)).await
    }

    /// Answers a question, with option ids or free text.
    ///
    /// # Errors
    /// [`ErrorKind::Stale`] if it was answered or withdrawn before.
    pub async fn answer(&self, interaction_id: &str, answers: Vec<String>) -> Result<()> {
        let response =
            InteractionResponseParams::new(interaction_id, InteractionOutcome::Answered, &*self.id);
        self.respond(response.with_answers(answers)).await
    }

    /// Gives the content that a custom tool produced, or that tells of its failure.
    ///
    /// # Errors
    /// [`ErrorKind::Stale`] if the agent no longer waits for it.
    pub async fn finish_custom_tool(
        &self,
        tool_use_id: &str,
        result: Result<Vec<ContentBlock>, Vec<ContentBlock>>,
    ) -> Result<()> {
        let is_error = result.is_err();
        let content = result.unwrap_or_else(|failure| failure);
        let params = AgentCustomToolResultParams::new(content, &*self.id, tool_use_id);
        let (owner, params) =
            (self.owner_in(&self.ledger().await?)?, params.with_is_error(is_error));
        require_fresh(owner.call::<m::AgentCustomToolResult>(params).await?.accepted)
    }

    /// Cancels the running turn, and says whether there was one.
    ///
    /// # Errors
    /// Those of [any call](Executor).
    pub async fn cancel(&self) -> Result<bool> {
        let ledger = self.ledger().await?;
        let mut canceled = false;
        for turn_id in ledger.turns().ids() {
            let params = TurnCancelParams::new(&*self.id, &**turn_id);
            canceled |= self.owner_in(&ledger)?.call::<m::TurnCancel>(params).await?.canceled;
        }
        Ok(canceled)
    }

    /// Ends the conversation, and says whether its executor had it. The log stays, and a later
    /// message begins a new conversation in it. The agent's `close_session` is called also if it
    /// has restarted since, and on the connected executors that the session has moved away from.
    ///
    /// # Errors
    /// Those of [any call](Executor).
    pub async fn close(&self, reason: &str) -> Result<bool> {
        let ledger = self.ledger().await?;
        let Ok(owner) = self.owner_in(&ledger) else { return Ok(false) };
        let params = SessionCloseParams::new(reason, &*self.id);
        for executor_id in ledger.earlier_owners() {
            drop(
                Remote::new(&self.members, executor_id).send_unrecorded::<m::SessionClose>(&params),
            );
        }
        Ok(owner.call::<m::SessionClose>(params).await?.closed)
    }
}

debug_as!(Session, |it| id: it.id);
