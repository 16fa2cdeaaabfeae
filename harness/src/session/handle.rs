//! The calls on one session.

use std::sync::Arc;

use bma_executor_protocol::methods::{self as m};
use bma_executor_protocol::types::{
    AgentCustomToolResultParams, AgentCustomToolUseEvent, AgentEvent, AgentInputBlock,
    ContentBlock, InteractionOutcome, InteractionRequestParams, InteractionResponseParams,
    InteractionScope, SessionCloseParams, SessionCompactResult, TurnCancelParams,
};
#[cfg(doc)]
use bma_executor_rpc::ErrorKind;
use bma_executor_rpc::usage::Usage;
use bma_executor_rpc::{Result, debug_as};
use serde::{Serialize, Serializer};
use tokio::io::AsyncRead;
#[cfg(doc)]
use {crate::Executor, bma_executor_rpc::Error};

use super::compacting::{self, CompactOptions};
use super::destination::{Destination, owner_in};
use super::message::{Sent, UserMessage};
use super::sending::Sending;
use super::{absent_agent, attachments, catalog, removal};
use crate::cluster::members::Members;
use crate::cluster::messages::{CallMode, Topic};
use crate::cluster::remote::require_fresh;
use crate::ledger::answers::AnswerMethod;
use crate::ledger::entry::{Entry, Record};
use crate::ledger::state::Ledger;
use crate::log::subscription::Subscription;

/// A session, by its id. It holds no state of its own, so dropping it does nothing.
///
/// It works in every process that shares the store. What talks to the agent can fail as
/// [any call](Executor) can, and is as safe to cancel.
#[derive(Clone)]
#[must_use]
pub struct Session {
    members: Arc<Members>,
    id: Arc<str>,
    destination: Destination,
}

/// What a session waits for. As JSON, a custom tool call is `{"tool_use_id": …, "call": {…}}`.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Pending {
    /// The turn that is running.
    pub turn_id: Option<String>,
    /// Whether that turn has lost its agent, and goes on once an executor takes it up. Answers and
    /// messages are taken meanwhile. As JSON it is left out unless true.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub waits_for_executor: bool,
    /// The approvals and questions, oldest first.
    pub interactions: Vec<InteractionRequestParams>,
    /// The custom tool calls, oldest first, each with its `tool_use_id`.
    #[serde(serialize_with = "as_objects")]
    pub custom_tools: Vec<(String, AgentCustomToolUseEvent)>,
    /// The position of the next entry. Subscribe from it to follow on from this.
    pub next_position: u64,
}

fn as_objects<S: Serializer>(
    calls: &[(String, AgentCustomToolUseEvent)],
    out: S,
) -> Result<S::Ok, S::Error> {
    out.collect_seq(
        calls.iter().map(|(id, call)| serde_json::json!({"tool_use_id": id, "call": call})),
    )
}

impl Session {
    pub(crate) fn new(members: &Arc<Members>, id: &str, destination: Destination) -> Self {
        Self { members: members.clone(), id: id.into(), destination }
    }

    async fn ledger(&self) -> Result<Ledger> {
        self.members.logs().ledger(&self.id).await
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
        Subscription::new(
            self.members.logs(),
            &self.id,
            from,
            self.members.fleet().follow(&Topic::DeltasOf(self.id.clone())),
        )
    }

    /// Steers the running turn with a message, or else starts a turn with it. It rides out a lost
    /// answer and a turn that is just ending, for up to one request timeout. It waits for a
    /// [compaction](Self::compact) to end.
    ///
    /// # Errors
    /// [`ErrorKind::Invalid`] for a new session that was got from neither an executor nor a pool.
    /// [`ErrorKind::Refused`] for a file, unless the agent has declared `file_inputs`, and as busy
    /// (-32009) if a pool has had no room for that long. A conflict (-32013) if the message has other
    /// metadata or config than the running turn, unless it may
    /// [steer anyway](UserMessage::steer_anyway). After
    /// a [retryable](Error::is_retryable) error, send a clone of the same [`UserMessage`]. For its files, those of
    /// [`Self::upload`].
    pub async fn send(&self, message: impl Into<UserMessage>) -> Result<Sent> {
        let message = message.into();
        for file in message.files() {
            Box::pin(attachments::store(&self.members, &self.id, file)).await?;
        }
        Sending::new(&self.members, &self.destination, message, &self.id).run().await
    }

    /// Stores a file as it is read, and gives the block by which messages of this session refer to it.
    /// [`UserMessage::with_file`] does both for bytes that are in memory. It makes the session if there is none.
    ///
    /// # Errors
    /// [`ErrorKind::TooLarge`] as soon as the file is over 64 MiB, or the session's files over 1 GiB or
    /// 1,000. [`ErrorKind::Invalid`] if `content` fails, or the name or the type is over 255 bytes.
    /// [`ErrorKind::Storage`].
    ///
    /// # Cancel safety
    /// What a dropped call has stored is never served, and goes with the session.
    pub async fn upload(
        &self,
        name: &str,
        media_type: &str,
        content: impl AsyncRead + Unpin,
    ) -> Result<AgentInputBlock> {
        attachments::upload(&self.members, &self.id, name, media_type, content).await
    }

    /// Has the agent replace the conversation so far by a summary, and gives its receipt. The log keeps
    /// everything. Messages wait meanwhile. It rides out lost answers and restarts until its deadline,
    /// and in a pool goes on with another executor.
    ///
    /// # Errors
    /// [`ErrorKind::Refused`]: with a conflict (-32013) while a turn is open or if nothing has been said,
    /// with -32012 if the agent does not compact, and with the agent's own error if that fails.
    /// [`ErrorKind::Offline`] if no executor is there. The conversation is then as it was.
    /// After [`ErrorKind::OutcomeUnknown`] or [`ErrorKind::Storage`], as for a dropped call.
    ///
    /// # Cancel safety
    /// The next message or compaction, in whichever process, cancels it or logs its receipt.
    pub async fn compact(&self, options: CompactOptions) -> Result<SessionCompactResult> {
        compacting::compact(&self.members, &self.destination, &self.id, options).await
    }

    /// The tokens that its agents have reported so far, over all its turns and compactions. Each turn's sum is
    /// in the log, as [`Record::TurnUsage`]. Cancel safe.
    ///
    /// # Errors
    /// [`ErrorKind::Storage`].
    pub async fn usage(&self) -> Result<Usage> {
        Ok(self.ledger().await?.usage().clone())
    }

    async fn respond<M: AnswerMethod>(&self, answer: &M::Params) -> Result<()> {
        if let Some(is_taken) = absent_agent::answer::<M>(&self.members, answer).await? {
            return require_fresh(is_taken);
        }
        let owner = owner_in(&self.members, &self.ledger().await?)?;
        require_fresh(M::is_accepted(&owner.call::<M>(answer, CallMode::Plain).await?))
    }

    /// The executor that was last sent a turn for it, if there is such a session. Cancel safe.
    ///
    /// # Errors
    /// [`ErrorKind::Storage`].
    pub async fn owner(&self) -> Result<Option<String>> {
        Ok(self.ledger().await?.owner().map(Arc::to_string))
    }

    /// Up to `limit` entries from position `from` on, and fewer only at the log's end. Cancel safe.
    ///
    /// # Errors
    /// [`ErrorKind::Storage`], or [`ErrorKind::Invalid`] unless `limit` is from 1 to 1,000.
    pub async fn read(&self, from: u64, limit: usize) -> Result<Vec<Entry>> {
        catalog::check_limit(limit)?;
        let log = self.members.logs().open(&self.id);
        let mut entries = Vec::new();
        let length = log.stored().await?.map_or(0, |(_, ledger)| ledger.next_position());
        let wanted = length.saturating_sub(from).min(limit as u64) as usize;
        while entries.len() < wanted {
            let page = log.read(from + entries.len() as u64, wanted - entries.len()).await?;
            // It is being deleted.
            if page.is_empty() || log.stored().await?.is_none() {
                return Ok(Vec::new());
            }
            entries.extend(page);
        }
        Ok(entries)
    }

    /// The running turn, and what it waits for. Cancel safe.
    ///
    /// # Errors
    /// [`ErrorKind::Storage`].
    pub async fn pending(&self) -> Result<Pending> {
        let ledger = self.ledger().await?;
        let mut pending = Pending {
            turn_id: ledger.turns().running().next_back().map(Arc::to_string),
            waits_for_executor: absent_agent::waits_for_executor(&self.members, &ledger),
            next_position: ledger.next_position(),
            ..Pending::default()
        };
        for position in ledger.waits().unanswered_positions() {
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
        self.respond::<m::InteractionResponse>(&response.with_scope(scope)).await
    }

    /// Denies a tool call, with a word to the agent on why.
    ///
    /// # Errors
    /// [`ErrorKind::Stale`] if it was answered or withdrawn before.
    pub async fn deny(&self, interaction_id: &str, message: &str) -> Result<()> {
        let response =
            InteractionResponseParams::new(interaction_id, InteractionOutcome::Deny, &*self.id);
        self.respond::<m::InteractionResponse>(&response.with_deny_message(message)).await
    }

    /// Answers a question, with option ids or free text.
    ///
    /// # Errors
    /// [`ErrorKind::Stale`] if it was answered or withdrawn before.
    pub async fn answer(&self, interaction_id: &str, answers: Vec<String>) -> Result<()> {
        let response =
            InteractionResponseParams::new(interaction_id, InteractionOutcome::Answered, &*self.id);
        self.respond::<m::InteractionResponse>(&response.with_answers(answers)).await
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
        let params = params.with_is_error(is_error);
        self.respond::<m::AgentCustomToolResult>(&params).await
    }

    /// Cancels the running turn, and says whether there was one. A resumable turn that no agent has
    /// ends at once.
    ///
    /// # Errors
    /// Those of [any call](Executor).
    pub async fn cancel(&self) -> Result<bool> {
        let ledger = self.ledger().await?;
        let mut canceled = false;
        for turn_id in ledger.turns().ids() {
            let params = TurnCancelParams::new(&*self.id, &**turn_id);
            canceled |= absent_agent::cancel(&owner_in(&self.members, &ledger)?, &params).await?;
        }
        Ok(canceled)
    }

    /// Ends the conversation, and says whether its executor had it. The log stays, and a later
    /// message begins a new conversation in it. The agent's `close_session` is called also if it
    /// has restarted since, and on the executors that the session has moved away from, once they
    /// are connected.
    ///
    /// # Errors
    /// Those of [any call](Executor).
    pub async fn close(&self, reason: &str) -> Result<bool> {
        let params = SessionCloseParams::new(reason, &*self.id);
        let mut ledger = self.ledger().await?;
        while let Ok(owner) = owner_in(&self.members, &ledger) {
            removal::close_on_earlier_owners(&self.members, &self.id, &ledger, reason).await?;
            let closed = owner.call::<m::SessionClose>(&params, CallMode::Plain).await?.closed;
            // If the session moved first, the close has left no mark, and must follow it.
            let before = std::mem::replace(&mut ledger, self.ledger().await?);
            if ledger.owner() == before.owner()
                || ledger.conversation().history_start() != before.conversation().history_start()
            {
                return Ok(closed);
            }
        }
        Ok(false)
    }

    /// Gives up on the open turn's executor now, as a lost lease would later. A pool's resumable turn
    /// then goes on elsewhere. Any other ends as failed, and the session can move. The executor is told
    /// to stop, at the latest when it returns. Says whether there was such a turn. If the call is
    /// dropped, repeat it.
    ///
    /// # Errors
    /// [`ErrorKind::Storage`].
    pub async fn abandon(&self) -> Result<bool> {
        removal::abandon(&self.members, &self.id).await
    }

    /// Closes the conversation, removes the session with its log, and ends its subscriptions. Says
    /// whether there was such a session. The id can be used again. An executor that is away is told
    /// when it returns.
    ///
    /// # Errors
    /// [`ErrorKind::Refused`] with a conflict (-32013) while a turn is open: cancel or
    /// [abandon](Self::abandon) it first. [`ErrorKind::Invalid`] if the store cannot delete, and
    /// [`ErrorKind::Storage`].
    ///
    /// # Cancel safety
    /// The session is then whole, though perhaps closed, or gone. The harness erases what is left.
    pub async fn delete(&self) -> Result<bool> {
        removal::delete(&self.members, &self.id, None).await
    }
}

debug_as!(Session, |it| id: it.id);
