//! The calls on one session.

use std::sync::Arc;

use bma_executor_protocol::methods::{self as m};
use bma_executor_protocol::types::{
    AgentCustomToolResultParams, AgentCustomToolUseEvent, AgentEvent, AgentInputBlock,
    ContentBlock, InteractionOutcome, InteractionRequestParams, InteractionResponder,
    InteractionResponseParams, InteractionScope, SessionCloseParams, SessionCompactResult,
    TurnCancelParams,
};
use bma_executor_rpc::ids::{MAX_ID_BYTES, is_valid_id, require_ids};
use bma_executor_rpc::trace::{add_traceparent, traceparent_for};
use bma_executor_rpc::usage::Usage;
use bma_executor_rpc::{Error, ErrorKind, Result, debug_as};
use serde::{Serialize, Serializer};
use tokio::io::AsyncRead;
use tracing::Instrument;

use super::compacting::{self, CompactOptions};
use super::destination::{Destination, owner_in};
use super::info::SessionInfo;
use super::message::{Sent, UserMessage};
use super::sending::Manner;
use super::upload::Upload;
use super::{absent_agent, attachments, catalog, notes, queueing, removal};
#[cfg(doc)]
use crate::Executor;
use crate::cluster::members::Members;
use crate::cluster::messages::{CallMode, Topic};
use crate::cluster::remote::require_fresh;
use crate::ledger::answers::AnswerMethod;
use crate::ledger::approvals::SessionApproval;
use crate::ledger::audit::ACTOR;
use crate::ledger::calls;
use crate::ledger::entry::{Entry, Record};
use crate::ledger::labels::LabelChanges;
use crate::ledger::notes::Note;
use crate::ledger::queue_records::{DropCause, QueuedMessage};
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
    actor_id: Option<Arc<str>>,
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
    /// The messages that wait for turns of their own, in their order. As JSON it is left out if empty.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub queued: Vec<QueuedMessage>,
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
        Self { members: members.clone(), id: id.into(), destination, actor_id: None }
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

    /// The same session, for someone whom the log is to name. That goes for the messages, answers,
    /// cancels, withdrawals and revocations of the handle that this gives: see [`Entry::actor`]. The
    /// agent is told the name too. A name has 1 to 512 bytes, and with any other those calls fail as
    /// [`ErrorKind::Invalid`].
    pub fn by(&self, actor_id: &str) -> Self {
        Self { actor_id: Some(actor_id.into()), ..self.clone() }
    }

    fn actor_id(&self) -> Result<Option<&str>> {
        match self.actor_id.as_deref() {
            Some(name) if !is_valid_id(name) => Err(Error::new(
                ErrorKind::Invalid,
                format!("an actor's name has 1 to {MAX_ID_BYTES} bytes"),
            )),
            name => Ok(name),
        }
    }

    /// Its labels, its state and its times, if there is such a session. Cancel safe.
    ///
    /// # Errors
    /// [`ErrorKind::Storage`].
    pub async fn info(&self) -> Result<Option<SessionInfo>> {
        let stored = self.members.logs().open(&self.id).stored().await?;
        Ok(stored.map(|(_, ledger)| {
            catalog::describe(&self.members, &self.id, &ledger, ledger.times().active_at())
        }))
    }

    /// Sets these labels and keeps the others, all in one step. It makes the session if there is none.
    /// Cancel safe.
    ///
    /// # Errors
    /// [`ErrorKind::Invalid`] if the session would have over 32 labels or over 16 KiB of them, a key that
    /// is empty or over 256 bytes, or a value over 2,048 bytes. [`ErrorKind::Storage`].
    pub async fn set_labels(
        &self,
        labels: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
    ) -> Result<()> {
        let changes =
            labels.into_iter().map(|(key, value)| (key.into(), Some(value.into()))).collect();
        self.change_labels(&changes).await
    }

    /// Removes the labels with these keys, where there are any. Cancel safe.
    ///
    /// # Errors
    /// [`ErrorKind::Storage`].
    pub async fn remove_labels(
        &self,
        keys: impl IntoIterator<Item = impl Into<String>>,
    ) -> Result<()> {
        let changes = keys.into_iter().map(|key| (key.into(), None)).collect();
        self.change_labels(&changes).await
    }

    async fn change_labels(&self, changes: &LabelChanges) -> Result<()> {
        require_ids([&self.id])?;
        self.members.logs().transact(&self.id, |ledger, _| ledger.labels_mut().apply(changes)).await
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
    /// [compaction](Self::compact) to end. [`UserMessage::with_delivery`] has a message start a turn only,
    /// or wait in the queue.
    ///
    /// A queued message gets its receipt at once, unless it has metadata or a filtered pool and
    /// [`AgentPlatform::resume_turn`](crate::AgentPlatform::resume_turn) gives none. The call then waits
    /// until the turn starts, with no limit, and to drop it withdraws the message.
    ///
    /// # Errors
    /// [`ErrorKind::Invalid`] for a new session that was got from neither an executor nor a pool.
    /// [`ErrorKind::Refused`] for a file, unless the agent has declared `file_inputs`, and as busy
    /// (-32009) if a pool has had no room for that long. A conflict (-32013) if the message has other
    /// metadata or config than the running turn, unless it may
    /// [steer anyway](UserMessage::steer_anyway). After
    /// a [retryable](Error::is_retryable) error, send a clone of the same [`UserMessage`]. For its files, those of
    /// [`Self::upload`], and for its labels those of [`Self::set_labels`]. A refusal (-32011) if 64 messages are
    /// queued, and [`ErrorKind::Stale`] if it was dropped from the queue while the call waited.
    pub async fn send(&self, message: impl Into<UserMessage>) -> Result<Sent> {
        let message = message.into();
        let actor_id = self.actor_id()?;
        if !message.labels().is_empty() {
            Box::pin(self.change_labels(message.labels())).await?;
        }
        for file in message.files() {
            Box::pin(attachments::store(&self.members, &self.id, file)).await?;
        }
        let manner = Manner::Sent {
            delivery: message.delivery(),
            may_steer_anyway: message.may_steer_anyway(),
        };
        let mut start = message.into_start(&self.id);
        if let Some(actor_id) = actor_id {
            // Only a member that the contract declares can be refused.
            let _ = start.set_member(ACTOR, actor_id.into());
        }
        let span = tracing::info_span!(
            "invoke_agent",
            otel.kind = "client",
            gen_ai.operation.name = "invoke_agent",
            gen_ai.conversation.id = start.session_id,
            input_id = start.input_id,
        );
        add_traceparent(&mut start, traceparent_for(&span));
        queueing::send(&self.members, &self.destination, start, manner).instrument(span).await
    }

    /// Takes a message out of the queue, and says whether it was there. Cancel safe.
    ///
    /// # Errors
    /// [`ErrorKind::Refused`] with a conflict (-32013) while it is on its way to an agent.
    /// [`ErrorKind::Storage`].
    pub async fn withdraw(&self, input_id: &str) -> Result<bool> {
        queueing::withdraw(&self.members, &self.id, input_id, self.actor_id()?).await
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

    /// Gives the session a copy of an upload, as [`Self::upload`] would, and the block that refers to it. A repeat
    /// copies nothing twice. Cancel safe.
    ///
    /// # Errors
    /// [`ErrorKind::Invalid`] if the upload is not stored, and those of [`Self::upload`].
    pub async fn attach(&self, upload: &Upload) -> Result<AgentInputBlock> {
        attachments::copy(&self.members, &self.id, upload.files(), upload.id()).await
    }

    /// Adds a [`Note`] to the log, unless one with this key is there. Either way it gives the entry that has the key.
    /// It makes the session if there is none. Cancel safe.
    ///
    /// # Errors
    /// [`ErrorKind::Invalid`] unless the key has 1 to 512 bytes and `data` can be JSON. [`ErrorKind::TooLarge`] if that is over
    /// 1 MiB or 100 levels deep. [`ErrorKind::Storage`].
    pub async fn note(&self, key: &str, data: &(impl Serialize + Sync)) -> Result<Entry> {
        notes::add(self.members.logs(), &self.id, Note::new(key, data)?).await
    }

    /// The entry of the [`Note`] with this key. Cancel safe.
    ///
    /// # Errors
    /// [`ErrorKind::Storage`].
    pub async fn find_note(&self, key: &str) -> Result<Option<Entry>> {
        notes::find(self.members.logs(), &self.id, key).await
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

    async fn respond_to_interaction(&self, mut answer: InteractionResponseParams) -> Result<()> {
        answer.responder =
            self.actor_id()?.map(|id| InteractionResponder::new().with_actor_id(id).into());
        self.respond::<m::InteractionResponse>(&answer).await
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

    /// The running turn, what it waits for, and the queue. Cancel safe.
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
        for waiting in ledger.queue().iter() {
            if let Some(Record::Queued(message)) = self.record_at(waiting.position()).await? {
                pending.queued.push(Arc::unwrap_or_clone(message));
            }
        }
        Ok(pending)
    }

    /// The tools that are allowed for the whole session, the oldest first. Cancel safe.
    ///
    /// # Errors
    /// [`ErrorKind::Storage`].
    pub async fn approvals(&self) -> Result<Vec<SessionApproval>> {
        Ok(self.ledger().await?.approvals().all().to_vec())
    }

    /// Has requests for the tools of this name wait for an answer again, and says whether one was allowed.
    /// An agent that keeps such approvals itself, and no longer asks, is not affected. Cancel safe.
    ///
    /// # Errors
    /// [`ErrorKind::Storage`].
    pub async fn revoke_approval(&self, tool_name: &str) -> Result<bool> {
        let actor_id = self.actor_id()?;
        self.members
            .logs()
            .change(&self.id, |ledger, draft| {
                ledger.approvals_mut().revoke(tool_name, actor_id, draft)
            })
            .await
    }

    /// Allows a tool call. With [`InteractionScope::Session`] the harness answers later requests for that
    /// tool itself, until a close or a [revocation](Self::revoke_approval). It keeps the latest 64 such tools.
    ///
    /// # Errors
    /// [`ErrorKind::Stale`] if it was answered or withdrawn before.
    pub async fn allow(&self, interaction_id: &str, scope: InteractionScope) -> Result<()> {
        let response =
            InteractionResponseParams::new(interaction_id, InteractionOutcome::Allow, &*self.id);
        self.respond_to_interaction(response.with_scope(scope)).await
    }

    /// Denies a tool call, with a word to the agent on why.
    ///
    /// # Errors
    /// [`ErrorKind::Stale`] if it was answered or withdrawn before.
    pub async fn deny(&self, interaction_id: &str, message: &str) -> Result<()> {
        let response =
            InteractionResponseParams::new(interaction_id, InteractionOutcome::Deny, &*self.id);
        self.respond_to_interaction(response.with_deny_message(message)).await
    }

    /// Answers a question, with option ids or free text.
    ///
    /// # Errors
    /// [`ErrorKind::Stale`] if it was answered or withdrawn before.
    pub async fn answer(&self, interaction_id: &str, answers: Vec<String>) -> Result<()> {
        let response =
            InteractionResponseParams::new(interaction_id, InteractionOutcome::Answered, &*self.id);
        self.respond_to_interaction(response.with_answers(answers)).await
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
        let mut params = params.with_is_error(is_error);
        if let Some(actor_id) = self.actor_id()? {
            // Only a member that the contract declares can be refused.
            let _ = params.set_member(ACTOR, actor_id.into());
        }
        self.respond::<m::AgentCustomToolResult>(&params).await
    }

    /// Cancels the running turn, and says whether there was one. A resumable turn that no agent has
    /// ends at once. The queue goes on.
    ///
    /// # Errors
    /// Those of [any call](Executor).
    pub async fn cancel(&self) -> Result<bool> {
        let actor_id = self.actor_id()?;
        let noted = self.members.logs().change(&self.id, |ledger, draft| {
            if let Some(actor_id) = actor_id {
                calls::note_cancel(actor_id, ledger, draft);
            }
            ledger.clone()
        });
        let ledger = noted.await?;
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
    /// are connected. The queued messages are dropped first, also if the close then fails.
    ///
    /// # Errors
    /// Those of [any call](Executor).
    pub async fn close(&self, reason: &str) -> Result<bool> {
        let params = SessionCloseParams::new(reason, &*self.id);
        let actor_id = self.actor_id()?;
        let emptied = self.members.logs().change(&self.id, |ledger, _| {
            ledger.queue_mut().drop_all(&DropCause::SessionClosed, actor_id);
            ledger.clone()
        });
        let mut ledger = emptied.await?;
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
        removal::delete(&self.members, &self.id, None, self.actor_id()?).await
    }

    /// As [`Self::delete`], but first ends a turn that is open, also if its executor is away.
    ///
    /// # Errors
    /// As [`Self::delete`]. The conflict comes only if turns keep starting.
    ///
    /// # Cancel safety
    /// As [`Self::delete`].
    pub async fn end_and_delete(&self) -> Result<bool> {
        removal::end_and_delete(&self.members, &self.id, |_| true).await
    }
}

debug_as!(Session, |it| id: it.id);
