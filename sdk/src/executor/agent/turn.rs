//! The handle through which an agent speaks and listens during one turn.

use std::any::Any;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use bma_executor_rpc::events::{BlockText, text_content};
use bma_executor_rpc::sync::lock;
use bma_executor_rpc::usage::{Tokens, Usage};
use bma_executor_rpc::{Error, ErrorExt, ErrorKind, Result, check_params, debug_as};
use serde_json::{Map, Value};

use super::compactor::Summarize;
use super::custom_tool::CustomToolCall;
use super::files;
use super::history::{HistoryPages, Start, after_run_start};
use super::inputs::Inputs;
use super::interaction::Interaction;
use super::link::TurnLink;
use super::message::{EventId, MessageStream};
use super::model_credentials::{Cache, ModelCredentials};
use super::tool::{OpenCall, ToolCall};
use crate::executor::core::history::HistoryItem;
use crate::executor::core::outbox::NewEvent;
use crate::executor::core::tool_policy::ToolPolicy;
use crate::executor::handle::ClientHandle;
use crate::executor::runtime::emitting;
use crate::executor::runtime::live_turn::{LiveTurn, StopCause, turn_over};
use crate::executor::runtime::turn_waits::TurnWaits;

use crate::protocol::types::{
    AgentCustomToolUseEvent, AgentEvent, AgentInputBlock, AgentMessageEvent, AgentToolUseEvent,
    EvaluatedPermission, EvaluatedPermissionType, EventDeltaType, InputSkillDocument,
    InteractionCancelReason, InteractionOutcome, InteractionResponseParams,
    ModelTokenRefreshResult, TurnInputParams, TurnStartParams, TurnStartResult,
};

/// One running turn. Clones share it, and dropping one does nothing: the turn ends when
/// [`run_turn`](crate::executor::AgentHandler::run_turn) returns, and then its methods fail with
/// [`ErrorKind::TurnOver`].
#[derive(Clone)]
pub struct Turn {
    shared: Arc<Shared>,
    run: Arc<Run>,
}

/// One call of `run_turn`.
struct Run {
    params: TurnStartParams,
    /// For a later run, how many events the turn had recorded before it.
    recorded_before: Option<usize>,
    /// Whether it is the first since the turn was opened here.
    is_first_here: bool,
}

/// What the runs of one turn share.
struct Shared {
    link: TurnLink,
    compactor: Option<Summarize>,
    tool_policy: ToolPolicy,
    state: Mutex<Option<Box<dyn Any + Send>>>,
    has_spent_its_state: AtomicBool,
    continues_conversation: AtomicBool,
    /// The history, if it was read to accept the turn.
    past: Mutex<Option<Vec<HistoryItem>>>,
    credentials: tokio::sync::Mutex<Option<Box<Cache>>>,
}

impl Turn {
    pub(super) fn new(
        live: Arc<LiveTurn>,
        params: TurnStartParams,
        client: ClientHandle,
        compactor: Option<Summarize>,
    ) -> Self {
        if compactor.is_some() {
            live.recording().begin(&params.input_id, &params.input);
        }
        let credentials = Cache::of_turn(&params).map(Box::new).into();
        let link = TurnLink::new(live, client).for_turn(&params);
        let shared = Shared {
            link,
            compactor,
            // A turn with a malformed one is refused before this.
            tool_policy: ToolPolicy::of_turn(&params).unwrap_or_default(),
            state: Default::default(),
            has_spent_its_state: Default::default(),
            continues_conversation: Default::default(),
            past: Default::default(),
            credentials,
        };
        Self {
            shared: shared.into(),
            run: Run { params, recorded_before: None, is_first_here: true }.into(),
        }
    }

    /// The same turn, for a run that answers `input` in the conversation named `session_ref`.
    pub(super) fn for_input(
        &self,
        input: &TurnInputParams,
        session_ref: &str,
        is_first_here: bool,
    ) -> Self {
        let mut params = self.params().clone().with_executor_session_ref(session_ref);
        params.input = input.input.clone();
        params.input_id = input.input_id.clone();
        let interrupted_at =
            self.live().resumed().and_then(|resumed| resumed.run_start).filter(|_| is_first_here);
        let recorded_before =
            Some(interrupted_at.unwrap_or_else(|| self.live().recording().count()));
        Self {
            shared: self.shared.clone(),
            run: Run { params, recorded_before, is_first_here }.into(),
        }
    }

    /// Keeps the promise of `history_rebuild`: no turn is accepted without the past that it lacks.
    pub(super) async fn settle_context(&self, result: &mut TurnStartResult) -> Result<()> {
        let rebuilds = self.shared.link.client().uplink().rebuilds_history();
        if self.live().resumed().is_some() {
            // The turn was accepted long ago, so its history is read only if the agent asks.
            if rebuilds && !result.resumed {
                result.context_rebuilt.get_or_insert(true);
            }
            return Ok(());
        }
        self.shared
            .continues_conversation
            .store(result.resumed && !self.shared.link.is_newly_compacted(), Ordering::Relaxed);
        let is_settled = result.resumed || result.context_rebuilt.is_some();
        if !is_settled && rebuilds {
            let past = self.pages(None).collect().await?;
            result.context_rebuilt = past.as_ref().is_none_or(|it| !it.is_empty()).then_some(true);
            *lock(&self.shared.past) = past;
        }
        Ok(())
    }

    pub(super) fn set_state(&self, state: Option<Box<dyn Any + Send>>) {
        *lock(&self.shared.state) = state;
    }

    pub(super) fn has_spent_its_state(&self) -> bool {
        self.shared.has_spent_its_state.swap(false, Ordering::Relaxed)
    }

    /// Whether an interrupted turn had finished the run for its opening input.
    pub(super) fn is_opening_input_answered(&self) -> bool {
        self.live().resumed().is_some_and(|resumed| !resumed.is_first_run)
    }

    /// After `run_turn` has returned `Ok`.
    pub(super) fn finish_run(&self) {
        if self.live().steps().is_some() {
            drop(self.take_open_calls());
            self.live().end_replay();
            let _ = self.shared.link.waits(TurnWaits::finish_run);
        }
    }

    pub(super) fn has_lease(&self) -> bool {
        self.live().has_lease()
    }

    fn live(&self) -> &Arc<LiveTurn> {
        self.shared.link.turn()
    }

    pub(super) fn link(&self) -> &TurnLink {
        &self.shared.link
    }

    pub(super) fn compactor(&self) -> Option<&Summarize> {
        self.shared.compactor.as_ref()
    }

    pub(super) fn forget_past(&self) {
        *lock(&self.shared.past) = None;
    }

    /// An agent that does not compact would not know what to do with a summary.
    fn pages(&self, recorded: Option<usize>) -> HistoryPages {
        let start =
            if self.compactor().is_some() { Start::LatestSummary } else { Start::After(None) };
        HistoryPages::new(&self.shared.link, start, recorded)
    }

    /// The session that this turn belongs to.
    #[must_use]
    pub fn session_id(&self) -> &str {
        self.live().session_id()
    }

    /// The harness's id of this turn.
    #[must_use]
    pub fn turn_id(&self) -> &str {
        self.live().turn_id()
    }

    /// The request that started the turn: its opening input, config and metadata. In a
    /// [later run](crate::executor::AgentHandler::run_turn), `input` and `input_id` are that run's.
    #[must_use]
    pub fn params(&self) -> &TurnStartParams {
        &self.run.params
    }

    /// The text blocks of the input that this run is to answer, a line apart. It leaves out files
    /// and images: their blocks are in [`Self::params`], and [`Self::file`] gives their bytes.
    #[must_use]
    pub fn text(&self) -> String {
        self.params().input.text()
    }

    /// The skills that the message came with, whose digests the sdk has checked. Only an agent that declares
    /// `input_skills` gets any, and such a turn takes no further input.
    #[must_use]
    pub fn skills(&self) -> &[InputSkillDocument] {
        let config = self.params().config.as_ref();
        config.and_then(|config| config.input_skills.as_deref()).unwrap_or_default()
    }

    /// What the application says of each tool. [`Self::tool_call`] obeys it.
    #[must_use]
    pub fn tool_policy(&self) -> &ToolPolicy {
        &self.shared.tool_policy
    }

    /// Whether the turn's tools are on another machine, as `brain_tools` has it. No tool may then run here,
    /// even if that machine cannot be reached, and [`ToolCall::run`] refuses to.
    #[must_use]
    pub fn has_remote_tools(&self) -> bool {
        self.shared.link.has_remote_tools()
    }

    /// The bytes of a `file` block of this turn's input or of its history, up to 64 MiB. A file that was
    /// attached on this sdk's harness comes from there, the way that the client is connected. Any other comes
    /// from the turn's `tools_mcp_url` if its metadata has one, and else from the platform's route for this
    /// machine. A download uses the client's proxy, and has its request timeout. Cancel safe.
    ///
    /// # Errors
    /// [`ErrorKind::Invalid`] if the block is no file or has no source,
    /// [`ErrorKind::TooLarge`], [`ErrorKind::Unauthorized`], [`ErrorKind::Refused`] if the file is
    /// not there, and [`ErrorKind::Offline`] for any other failure.
    pub async fn file(&self, block: &AgentInputBlock) -> Result<Vec<u8>> {
        Box::pin(files::fetch(&self.shared.link, self.params(), block)).await
    }

    /// Whether this run continues the conversation as the agent last had it. If not, what it holds
    /// for the session is missing, out of date or compacted, and [`Self::history`] has the whole.
    #[must_use]
    pub fn is_continuation(&self) -> bool {
        !self.run.is_first_here || self.shared.continues_conversation.load(Ordering::Relaxed)
    }

    /// The conversation before this run, oldest first, ready for a model. It is empty if the harness
    /// keeps none. Ask at the start of each run: a
    /// [later one](crate::executor::AgentHandler::run_turn) then also gets the earlier runs of its
    /// turn. Cancel safe.
    ///
    /// # Errors
    /// [`ErrorKind::TooLarge`] beyond 64 MiB, and those of [`HistoryPages::next`].
    pub async fn history(&self) -> Result<Vec<HistoryItem>> {
        let pages = self.history_pages();
        if let Some(past) =
            lock(&self.shared.past).take().filter(|_| self.run.recorded_before.is_none())
        {
            return Ok(past);
        }
        let too_large =
            || Error::too_large("the history is over 64 MiB; read it with history_pages");
        pages.collect().await?.ok_or_else(too_large)
    }

    /// As [`Self::history`], a page at a time, for one of any length.
    pub fn history_pages(&self) -> HistoryPages {
        if self.run.recorded_before.is_none() {
            self.live().recording().begin(&self.params().input_id, &self.params().input);
        }
        self.pages(self.run.recorded_before)
    }

    /// Whether this run takes up one that was interrupted, which needs `turn_resume` declared.
    ///
    /// An agent that does the same each time need not ask. It starts over, and each event, call and
    /// question that the interrupted run had is answered from the record, and not made again. Any other,
    /// such as a model loop, [settles its open calls](Self::take_open_calls), reads its
    /// [progress](Self::progress), and goes on from there.
    #[must_use]
    pub fn is_resumed(&self) -> bool {
        self.resumed_run_start().is_some()
    }

    fn resumed_run_start(&self) -> Option<usize> {
        self.live().resumed()?.run_start.filter(|_| self.run.is_first_here)
    }

    /// The calls that the interrupted run left without a result, oldest first, and each once. One whose
    /// effect had begun is not among them unless it is repeatable: it has ended as `outcome_unknown`.
    #[must_use]
    pub fn take_open_calls(&self) -> Vec<OpenCall> {
        let calls = self.live().replay(|replay| replay.take_open_calls()).unwrap_or_default();
        calls.into_iter().filter_map(|call| OpenCall::of(&self.shared.link, call)).collect()
    }

    /// What a [resumed](Self::is_resumed) run has done so far, ready for a model: all that follows
    /// [`Self::history`] and its own input. It is empty for any other run. Settle the open calls first, since one
    /// that has no result is given a failed one here.
    ///
    /// From now on the agent is taken to know all this. So what it says or calls is new, even if the
    /// interrupted run did the same, and the inputs in here do not come again.
    ///
    /// # Errors
    /// [`ErrorKind::TooLarge`] beyond 64 MiB, and [`ErrorKind::TurnOver`].
    pub fn progress(&self) -> Result<Vec<HistoryItem>> {
        let Some(run_start) = self.resumed_run_start() else { return Ok(Vec::new()) };
        let items = after_run_start(self.live().recording(), run_start)?;
        self.live().replay(|replay| replay.skip_what_is_finished());
        self.shared.link.waits(TurnWaits::skip_restored_inputs)?;
        Ok(items)
    }

    /// For a [resumed](Self::is_resumed) run, words for its model on what was interrupted.
    #[must_use]
    pub fn recovery_note(&self) -> Option<String> {
        self.resumed_run_start()?;
        self.live().replay(|replay| replay.recovery_note())
    }

    /// The inputs that arrive while the turn runs.
    pub fn inputs(&self) -> Inputs {
        Inputs::of(&self.shared.link)
    }

    /// The value from [`OpenedTurn::with_state`](crate::executor::OpenedTurn::with_state), once, if it is a
    /// `T`.
    #[must_use]
    pub fn take_state<T: Any>(&self) -> Option<T> {
        let state = lock(&self.shared.state).take_if(|state| state.is::<T>())?;
        self.shared.has_spent_its_state.store(true, Ordering::Relaxed);
        state.downcast().ok().map(|state| *state)
    }

    /// Waits until the turn is cancelled or over, which is the signal for work that was spawned
    /// from it. Cancel safe.
    pub async fn stopped(&self) -> StopCause {
        self.live().stopped().await
    }

    /// What [`Self::stopped`] would return, without waiting.
    #[must_use]
    pub fn stop_cause(&self) -> Option<StopCause> {
        self.live().stop_cause()
    }

    /// Queues a durable event, and gives its id. From then on it is resent until it is acked.
    /// This waits only while the outbox is full, with an outbox file for the disk, and in a resumable turn
    /// until the harness has it in the working log.
    ///
    /// # Errors
    /// [`ErrorKind::TooLarge`], [`ErrorKind::TurnOver`], [`ErrorKind::Discarded`] once the harness
    /// has rejected an event of this turn, [`ErrorKind::Storage`], [`ErrorKind::Stopped`], and
    /// [`ErrorKind::Invalid`] for one that breaks a bound of the contract, or a status event, which only
    /// the sdk emits. The event is then not
    /// sent, unless it had reached the disk as the client stopped.
    ///
    /// # Cancel safety
    /// A dropped call has queued the whole event or nothing.
    pub async fn emit(&self, event: impl Into<AgentEvent>) -> Result<String> {
        self.emit_as(self.next_event_id(), event).await
    }

    /// Emits an `agent.message` of one text block.
    ///
    /// # Errors
    /// Those of [`Self::emit`], whose cancel safety this shares.
    pub async fn say(&self, text: impl Into<String>) -> Result<String> {
        self.emit(AgentMessageEvent::new(text_content(text))).await
    }

    /// An id ahead of its event, for [`Self::delta`] and then [`Self::emit_as`].
    #[must_use]
    pub fn next_event_id(&self) -> EventId {
        EventId::new()
    }

    /// Emits an event under an id that was taken earlier.
    ///
    /// # Errors
    /// Those of [`Self::emit`], whose cancel safety this shares.
    pub async fn emit_as(&self, id: EventId, event: impl Into<AgentEvent>) -> Result<String> {
        let id = id.into_string();
        let event = event.into();
        if matches!(event, AgentEvent::SessionStatusIdle(_) | AgentEvent::SessionStatusRunning(_)) {
            return Err(Error::new(
                ErrorKind::Invalid,
                "the sdk emits a turn's status events itself",
            ));
        }
        check_params(event.validate())?;
        if let Some(recorded) = self.shared.link.recorded_like(&event) {
            return Ok(recorded.id);
        }
        self.shared.link.emit(&mut Some(NewEvent::new(id.clone(), &event))).await?;
        Ok(id)
    }

    /// Sends a preview of a coming message or thinking event. `index` is the content block that
    /// the text adds to. It waits up to 3 s for the events before it to be stored. A delta is never resent,
    /// and is dropped while offline, when 4 MiB of them are waiting, or if it is over 128 KiB.
    pub fn delta(&self, event_id: &EventId, kind: EventDeltaType, index: u32, text: &str) {
        self.shared.link.delta(event_id.as_str(), kind, index, text);
    }

    /// Starts an `agent.message` that is streamed as it is written.
    pub fn message(&self) -> MessageStream {
        MessageStream::new(&self.shared.link, EventDeltaType::AgentMessage)
    }

    /// Starts an `agent.thinking` that is streamed as it is written.
    pub fn thinking(&self) -> MessageStream {
        MessageStream::new(&self.shared.link, EventDeltaType::AgentThinking)
    }

    /// Counts the tokens of a model request. They travel with the turn's next event, and this sdk's harness
    /// sums them. In a [resumed](Self::is_resumed) run that starts over, a report that the interrupted run
    /// had made is not counted again.
    ///
    /// # Errors
    /// [`ErrorKind::TurnOver`], [`ErrorKind::Discarded`] and [`ErrorKind::Stopped`], as for [`Self::emit`].
    pub fn report_usage(&self, model: &str, tokens: Tokens) -> Result<()> {
        let mut usage = Usage::default();
        usage.add(model, tokens);
        emitting::report_usage(self.live(), usage)
    }

    /// Waits until the harness has stored all that was emitted so far. Cancel safe.
    ///
    /// # Errors
    /// [`ErrorKind::Discarded`] if it rejected any of that, [`ErrorKind::TurnOver`] if the turn
    /// ends first, and [`ErrorKind::Stopped`].
    pub async fn flush(&self) -> Result<()> {
        self.shared.link.flush().await
    }

    /// Emits `agent.tool_use` for a tool that the agent is about to run. Pass `Ask` if you will
    /// call [`ToolCall::ask`].
    ///
    /// The turn's [policy](Self::tool_policy) overrides `Allow` and `Ask`. After `Ask`, [`ToolCall::ask`] gives
    /// its `allow` or `deny` with no card. After `Allow`, this call itself asks the user if the policy says so.
    ///
    /// # Errors
    /// Those of [`Self::emit`]. After `Allow`, also [`ErrorKind::Refused`] with -32001 if the policy or the
    /// user says no, and the call then has its failed result.
    ///
    /// # Cancel safety
    /// A dropped call has emitted nothing, or the event and a failed result.
    pub async fn tool_call(
        &self,
        name: impl Into<String>,
        input: Map<String, Value>,
        permission: EvaluatedPermissionType,
    ) -> Result<ToolCall> {
        let name = name.into();
        let decided = self.tool_policy().decide(&name, &permission);
        let call = self.report_tool_call(name, input, decided).await?;
        call.in_place_of(&permission).await
    }

    /// As [`Self::tool_call`], for a call that is not this agent's to hold back, such as one that a wrapped
    /// program has begun. The policy plays no part.
    ///
    /// # Errors
    /// Those of [`Self::emit`].
    ///
    /// # Cancel safety
    /// A dropped call has emitted nothing, or the event and a failed result.
    pub async fn report_tool_call(
        &self,
        name: impl Into<String>,
        input: Map<String, Value>,
        permission: EvaluatedPermissionType,
    ) -> Result<ToolCall> {
        let event = AgentToolUseEvent::new(input, name)
            .with_evaluated_permission(EvaluatedPermission::new(permission));
        ToolCall::announce(&self.shared.link, event.into()).await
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
        CustomToolCall::announce(&self.shared.link, AgentCustomToolUseEvent::new(input, name)).await
    }

    /// Asks the user, once all earlier events are stored, and waits for the answer through any
    /// reconnects. An expiry or a [`Self::cancel_interaction`] is an answer too, with the outcome
    /// `expired` or `canceled`.
    ///
    /// # Errors
    /// [`ErrorKind::TurnOver`] when the turn is cancelled, [`ErrorKind::Refused`] if the harness
    /// refuses the request, [`ErrorKind::Invalid`] if the turn has used its id, and those of
    /// [`Self::flush`].
    ///
    /// # Cancel safety
    /// A dropped call withdraws the interaction.
    pub async fn request_interaction(
        &self,
        interaction: Interaction,
    ) -> Result<InteractionResponseParams> {
        interaction.ask(&self.shared.link).await
    }

    /// Withdraws an interaction, and wakes its waiter with the outcome `canceled`. Says whether it
    /// was still waiting.
    pub fn cancel_interaction(
        &self,
        interaction_id: &str,
        reason: InteractionCancelReason,
    ) -> bool {
        self.shared.link.settle(interaction_id, reason, InteractionOutcome::Canceled)
    }

    /// The platform's model credentials, if the turn brought any. Call it before each model
    /// request: with under ten minutes left it refreshes them first. If that fails it gives the
    /// old ones, and tries again on a later call. Cancel safe.
    pub async fn model_credentials(&self) -> Option<ModelCredentials> {
        Some(self.shared.credentials.lock().await.as_mut()?.get(self.refresh_model_token()).await)
    }

    /// Asks once for a new model token. Cancel safe.
    ///
    /// # Errors
    /// Those of [`ClientHandle::call`], and [`ErrorKind::TurnOver`].
    pub async fn refresh_model_token(&self) -> Result<ModelTokenRefreshResult> {
        let refresh =
            self.shared.link.client().refresh_model_token(self.session_id(), self.turn_id());
        self.live()
            .on_finish()
            .run_until_cancelled(refresh)
            .await
            .unwrap_or_else(|| Err(turn_over()))
    }

    /// The client that runs this turn, for any other call to the harness.
    pub fn client(&self) -> ClientHandle {
        self.shared.link.client().clone()
    }
}

debug_as!(Turn, |it| session_id: it.session_id(), turn_id: it.turn_id());
