//! Calls to one executor.

use bma_executor_protocol::methods::{self as m, Direction, ExecutorServes, Method};
use bma_executor_protocol::stubs::Transport;
#[cfg(feature = "tools")]
use bma_executor_protocol::types::SessionAssignParams;
use bma_executor_protocol::types::{
    AgentCapability, AgentCustomToolResultParams, Capabilities, ExecutorDrainParams,
    ExecutorDrainResult, ExecutorInfo, InteractionResponseParams, SessionCloseParams,
    TurnCancelParams, TurnInputParams, TurnStartParams, TurnStartResult,
};
#[cfg(doc)]
use bma_executor_rpc::ErrorKind;
use bma_executor_rpc::{Error, Result, check_direction, debug_as};

use super::cluster::messages::CallMode;
use super::cluster::remote::{Remote, require_fresh};
use super::session::absent_agent;
use super::session::destination::Destination;
use super::session::handle::Session;
#[cfg(feature = "tools")]
use super::tools::session::ToolSession;

/// An executor, by its id, on whichever connection it has to any process that shares the store.
/// Dropping it does nothing.
///
/// Each call is one attempt. Besides what it names, it can fail with [`ErrorKind::Offline`] at
/// once, [`ErrorKind::OutcomeUnknown`] (repeat it with the same ids), [`ErrorKind::Storage`]
/// (likewise), [`ErrorKind::TooLarge`] above
/// [our limit](super::HarnessBuilder::max_request_bytes) or the executor's, or [`ErrorKind::Refused`], by the executor or
/// because it lacks the method's capability.
///
/// Every call is cancel safe: a dropped one runs on, and its answer is recorded.
///
/// It is a [`Transport`], so [`ExecutorStub`](bma_executor_protocol::stubs::ExecutorStub) gives it a
/// method for each of the executor's.
#[derive(Clone)]
pub struct Executor(Remote);

impl Executor {
    pub(super) fn new(remote: Remote) -> Self {
        Self(remote)
    }

    /// The id that its token gave it.
    #[must_use]
    pub fn id(&self) -> &str {
        self.0.id()
    }

    /// Whether it is registered, with any process.
    #[must_use]
    pub fn is_connected(&self) -> bool {
        self.0.presence().is_some()
    }

    /// Its name, system and version, while it is connected.
    #[must_use]
    pub fn info(&self) -> Option<ExecutorInfo> {
        Some((*self.0.presence()?.info).clone())
    }

    /// What it declares, while it is connected.
    #[must_use]
    pub fn capabilities(&self) -> Option<Capabilities> {
        Some((*self.0.presence()?.capabilities).clone())
    }

    /// Its agent, if it is connected and can be sent turns.
    #[must_use]
    pub fn agent_capability(&self) -> Option<AgentCapability> {
        self.0.presence()?.agent().cloned()
    }

    /// Whether its connection has been asked to [drain](Self::drain).
    #[must_use]
    pub fn is_draining(&self) -> bool {
        self.0.presence().is_some_and(|presence| presence.is_draining)
    }

    /// How many sessions have a turn open on it.
    ///
    /// # Errors
    /// [`ErrorKind::Storage`].
    pub async fn load(&self) -> Result<usize> {
        Ok(self.0.members().leases().open_sessions(self.id()).await?.len())
    }

    /// A session whose turns start on this executor.
    pub fn session(&self, session_id: &str) -> Session {
        Session::new(self.0.members(), session_id, Destination::Executor(self.0.clone()))
    }

    /// Assigns a session for tool calls, and waits until the executor has prepared it. An id that it
    /// has already is taken over, with what was prepared.
    ///
    /// # Errors
    /// Those of [every call](Self). [`ErrorKind::Refused`] with -32009 if it is full or drains, and
    /// with -32007 and the reason if the session ends before it is ready.
    ///
    /// # Cancel safety
    /// A dropped call stops the session. Preparing has no time limit, so give it your own.
    #[cfg(feature = "tools")]
    pub async fn assign(&self, session_id: &str) -> Result<ToolSession> {
        self.assign_with(session_id, |params| params).await
    }

    /// As [`Self::assign`], where `adjust` adds metadata, MCP servers, a deadline and so on.
    ///
    /// # Errors
    /// Also [`ErrorKind::Invalid`] if it changes the session's id or the lease.
    #[cfg(feature = "tools")]
    pub async fn assign_with(
        &self,
        session_id: &str,
        adjust: impl FnOnce(SessionAssignParams) -> SessionAssignParams,
    ) -> Result<ToolSession> {
        ToolSession::assign(&self.0, session_id, adjust).await
    }

    /// Starts a turn, which makes the session this executor's. Only its idle event ends the turn.
    ///
    /// A repeat never runs a turn of the log again. If the executor may have forgotten the turn,
    /// the harness answers for it, with the session's ref and no `effective` settings.
    ///
    /// # Errors
    /// [`ErrorKind::Refused`] with a conflict while another executor has a turn open in the session.
    pub async fn start_turn(&self, params: TurnStartParams) -> Result<TurnStartResult> {
        self.0.start(&params, CallMode::Plain).await
    }

    /// Adds input to a running turn.
    ///
    /// # Errors
    /// [`ErrorKind::TurnOver`] if the input belongs in a new turn.
    pub async fn send_turn_input(&self, params: TurnInputParams) -> Result<()> {
        self.0.steer(&params, CallMode::Plain).await
    }

    /// Cancels a turn, and says whether it was running.
    ///
    /// # Errors
    /// Those of [every call](Self).
    pub async fn cancel_turn(&self, params: TurnCancelParams) -> Result<bool> {
        absent_agent::cancel(&self.0, &params).await
    }

    /// Answers an approval or a question.
    ///
    /// # Errors
    /// [`ErrorKind::Stale`] if it was answered or withdrawn before.
    pub async fn respond_interaction(&self, params: InteractionResponseParams) -> Result<()> {
        require_fresh(self.call::<m::InteractionResponse>(params).await?.accepted)
    }

    /// Gives the result of a custom tool call.
    ///
    /// # Errors
    /// [`ErrorKind::Stale`] if the agent no longer waits for it.
    pub async fn respond_custom_tool_result(
        &self,
        params: AgentCustomToolResultParams,
    ) -> Result<()> {
        require_fresh(self.call::<m::AgentCustomToolResult>(params).await?.accepted)
    }

    /// Ends a conversation, and says whether the executor had it. The log stays.
    ///
    /// # Errors
    /// Those of [every call](Self).
    pub async fn close_agent_session(&self, params: SessionCloseParams) -> Result<bool> {
        Ok(self.call::<m::SessionClose>(params).await?.closed)
    }

    /// Asks the executor to finish its work and take no new session. That holds until its process
    /// ends, through reconnects and restarts of the harness.
    ///
    /// # Errors
    /// Those of [every call](Self).
    pub async fn drain(&self, reason: &str) -> Result<ExecutorDrainResult> {
        self.call::<m::ExecutorDrain>(ExecutorDrainParams::new(reason)).await
    }

    /// Closes its connection as drained. The executor then reconnects, perhaps to another process,
    /// and its turns go on.
    pub fn disconnect(&self) {
        self.0.disconnect();
    }

    /// Sends any method, and gives the executor's result as it came. The agent methods are recorded
    /// just as under their own names.
    ///
    /// # Errors
    /// Those of [every call](Self).
    pub async fn call<M: ExecutorServes>(&self, params: M::Params) -> Result<M::Result> {
        self.0.call::<M>(&params, CallMode::Plain).await
    }
}

/// As [`Executor::call`]. A method that no executor serves fails with [`ErrorKind::Invalid`].
impl Transport for Executor {
    type Error = Error;

    async fn call<M: Method>(&self, params: M::Params) -> Result<M::Result> {
        check_direction::<M>(Direction::ToExecutor)?;
        self.0.call::<M>(&params, CallMode::Plain).await
    }
}

debug_as!(Executor, |it| id: it.id());
