//! The handle through which an agent speaks and listens during one turn.

use std::any::Any;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use bma_executor_rpc::events::{BlockText, text_content};
use bma_executor_rpc::sync::lock;
use bma_executor_rpc::{Error, ErrorExt, ErrorKind, Result, check_params, debug_as};
use serde_json::{Map, Value};

use super::history::{HistoryPages, after_run_start};
use super::inputs::Inputs;
use super::interaction::Interaction;
use super::link::TurnLink;
use super::message::{EventId, MessageStream};
use super::model_credentials::{Cache, ModelCredentials};
use super::tool::{CustomToolCall, OpenCall, ToolCall};
use crate::executor::core::history::HistoryItem;
use crate::executor::core::outbox::NewEvent;
use crate::executor::handle::ClientHandle;
use crate::executor::runtime::live_turn::{LiveTurn, StopCause, turn_over};
use crate::executor::runtime::turn_waits::TurnWaits;
use crate::protocol::methods::ToolsTokenRefresh;
use crate::protocol::types::{
    AgentCustomToolUseEvent, AgentEvent, AgentInputBlock, AgentMessageEvent, AgentToolUseEvent,
    EvaluatedPermission, EvaluatedPermissionType, EventDeltaType, InteractionCancelReason,
    InteractionOutcome, InteractionResponseParams, ModelTokenRefreshResult,
    ToolsTokenRefreshParams, TurnInputParams, TurnStartParams, TurnStartResult,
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
    state: Mutex<Option<Box<dyn Any + Send>>>,
    has_spent_its_state: AtomicBool,
    continues_conversation: AtomicBool,
    /// The history, if it was read to accept the turn.
    past: Mutex<Option<Vec<HistoryItem>>>,
    credentials: tokio::sync::Mutex<Option<Box<Cache>>>,
}

impl Turn {
    pub(super) fn new(live: Arc<LiveTurn>, params: TurnStartParams, client: ClientHandle) -> Self {
        let credentials = Cache::of_turn(&params).map(Box::new).into();
        let link = TurnLink::new(live, client);
        let shared = Shared {
            link,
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
        self.shared.continues_conversation.store(result.resumed, Ordering::Relaxed);
        let is_settled = result.resumed || result.context_rebuilt.is_some();
        if !is_settled && rebuilds {
            let past = HistoryPages::new(&self.shared.link, None).collect().await?;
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

    /// The bytes of a `file` block of this turn's input, up to 64 MiB. They come from the turn's
    /// `tools_mcp_url` if its metadata has one, and else from the platform's route for this
    /// machine, through the client's proxy and within its request timeout. Cancel safe.
    ///
    /// # Errors
    /// [`ErrorKind::Invalid`] if the block is no file or there is neither source,
    /// [`ErrorKind::TooLarge`], [`ErrorKind::Unauthorized`], [`ErrorKind::Refused`] if the file is
    /// not there, and [`ErrorKind::Offline`] for any other failure.
    pub async fn file(&self, block: &AgentInputBlock) -> Result<Vec<u8>> {
        let uplink = self.shared.link.client().uplink();
        let downloads = uplink.downloads()?;
        let ids = [self.session_id(), self.turn_id()];
        let setting = |name| Some(self.params().metadata.as_ref()?.get(name)?.as_str());
        let endpoint = setting("tools_mcp_url").zip(setting("tools_mcp_token"));
        match downloads.file(block, ids, endpoint).await {
            // That token expires, and a new epoch voids it.
            Err(error) if error.kind() == ErrorKind::Unauthorized && endpoint.is_some() => {
                let refresh =
                    uplink.call::<ToolsTokenRefresh>(ToolsTokenRefreshParams::new(ids[0], ids[1]));
                let new = refresh.await.map_err(|_| error)?;
                downloads.file(block, ids, Some((&new.tools_mcp_url, &new.tools_mcp_token))).await
            }
            answer => answer,
        }
    }

    /// Whether this run continues the conversation as the agent last had it. If not, what it holds
    /// for the session is missing or out of date, and [`Self::history`] has the whole.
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
        HistoryPages::new(&self.shared.link, self.run.recorded_before)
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
        ToolCall::announce(&self.shared.link, event).await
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
