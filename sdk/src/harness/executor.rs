//! Calls to one executor.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use futures_util::future::BoxFuture;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::oneshot;

use super::Session;
use super::connection::Connection;
use super::hub::{Hub, require_ids, run_in_order, stopped};
use super::ledger::{Attempt, Draft, Plan, Recorded};
use crate::events::to_raw;
use crate::protocol::capability::Capability;
use crate::protocol::methods::{self as m, ExecutorServes, Method};
use crate::protocol::stubs::Refusal;
use crate::protocol::types::{
    AgentCapability, AgentCustomToolResultParams, Capabilities, ExecutorDrainParams,
    ExecutorDrainResult, ExecutorInfo, InteractionResponseParams, JsonRpcErrorCode as Code,
    SessionCloseParams, TurnCancelParams, TurnInputParams, TurnStartParams, TurnStartResult,
};
use crate::rpc::{Lane, close, decode};
use crate::support::{lock, new_id};
use crate::{Error, ErrorKind, Result};

/// What a frame adds to its params, at most.
const ENVELOPE_BYTES: usize = 128;

/// An executor, by its id, on whichever connection it has to this process. Dropping it does
/// nothing.
///
/// Each call is one attempt. Besides what it names, it can fail with [`ErrorKind::Offline`] at
/// once, [`ErrorKind::OutcomeUnknown`] (repeat it with the same ids), [`ErrorKind::Storage`]
/// (likewise), [`ErrorKind::TooLarge`] above
/// [our limit](super::HarnessBuilder::max_request_bytes) or the executor's, or [`ErrorKind::Refused`], by the executor or
/// because it lacks the method's capability.
///
/// Every call is cancel safe: a dropped one runs on, and its answer is recorded.
#[derive(Clone)]
pub struct Executor {
    pub(super) hub: Arc<Hub>,
    id: Arc<str>,
}

impl Executor {
    pub(super) fn new(hub: &Arc<Hub>, id: &str) -> Self {
        Self { hub: hub.clone(), id: id.into() }
    }

    /// The id that its token gave it.
    #[must_use]
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Whether this process holds a registered connection of it.
    #[must_use]
    pub fn is_connected(&self) -> bool {
        self.hub.connection(&self.id).is_some()
    }

    /// Its name, system and version, while it is connected.
    #[must_use]
    pub fn info(&self) -> Option<ExecutorInfo> {
        Some(self.hub.connection(&self.id)?.info.clone())
    }

    /// What it declares, while it is connected.
    #[must_use]
    pub fn capabilities(&self) -> Option<Capabilities> {
        Some(lock(&self.hub.connection(&self.id)?.capabilities).clone())
    }

    /// Its agent, if it is connected and can be sent turns.
    #[must_use]
    pub fn agent_capability(&self) -> Option<AgentCapability> {
        let connection = self.hub.connection(&self.id)?;
        let capabilities = lock(&connection.capabilities);
        let is_usable = m::TurnStart::INFO.exists_in(connection.protocol.as_str())
            && Capability::AGENT.is_granted_by(&capabilities);
        capabilities.agent.as_deref().filter(|_| is_usable).cloned()
    }

    /// A session whose turns start on this executor.
    #[must_use]
    pub fn session(&self, session_id: &str) -> Session {
        Session::new(&self.hub, session_id, Some(self.clone()))
    }

    /// Starts a turn, which makes the session this executor's. Only its idle event ends the turn.
    ///
    /// A repeat never runs a turn of the log again. If the executor may have forgotten the turn,
    /// the harness answers for it, with the session's ref and no `effective` settings.
    ///
    /// # Errors
    /// [`ErrorKind::Refused`] with a conflict while another executor has a turn open in the session.
    pub async fn start_turn(&self, params: TurnStartParams) -> Result<TurnStartResult> {
        self.start(params, false).await
    }

    /// With `is_message`, it fails with a conflict if the input is in the log.
    pub(super) async fn start(
        &self,
        params: TurnStartParams,
        is_message: bool,
    ) -> Result<TurnStartResult> {
        let result = self.recorded::<m::TurnStart>(params, is_message).await?;
        result.accepted.then_some(result).ok_or_else(|| Error::busy("the turn was not accepted"))
    }

    /// Adds input to a running turn.
    ///
    /// # Errors
    /// [`ErrorKind::TurnOver`] if the input belongs in a new turn.
    pub async fn send_turn_input(&self, params: TurnInputParams) -> Result<()> {
        match self.recorded::<m::TurnInput>(params, false).await {
            Ok(ack) if ack.accepted => Ok(()),
            Ok(_) => Err(Error::new(ErrorKind::TurnOver, "the turn did not take the input")),
            Err(error) => match error.code() {
                Some(Code::CONFLICT | Code::SESSION_NOT_ACTIVE) => {
                    Err(error.with_kind(ErrorKind::TurnOver))
                }
                _ => Err(error),
            },
        }
    }

    /// Cancels a turn, and says whether it was running.
    ///
    /// # Errors
    /// Those of [every call](Self).
    pub async fn cancel_turn(&self, params: TurnCancelParams) -> Result<bool> {
        Ok(self.call::<m::TurnCancel>(params).await?.canceled)
    }

    /// Answers an approval or a question.
    ///
    /// # Errors
    /// [`ErrorKind::Stale`] if it was answered or withdrawn before.
    pub async fn respond_interaction(&self, params: InteractionResponseParams) -> Result<()> {
        fresh(self.recorded::<m::InteractionResponse>(params, false).await?.accepted)
    }

    /// Gives the result of a custom tool call.
    ///
    /// # Errors
    /// [`ErrorKind::Stale`] if the agent no longer waits for it.
    pub async fn respond_custom_tool_result(
        &self,
        params: AgentCustomToolResultParams,
    ) -> Result<()> {
        fresh(self.recorded::<m::AgentCustomToolResult>(params, false).await?.accepted)
    }

    /// Ends a conversation, and says whether the executor had it. The log stays.
    ///
    /// # Errors
    /// Those of [every call](Self).
    pub async fn close_agent_session(&self, params: SessionCloseParams) -> Result<bool> {
        Ok(self.recorded::<m::SessionClose>(params, false).await?.closed)
    }

    /// Asks the executor to finish its work and take no new session, for as long as this
    /// connection lasts.
    ///
    /// # Errors
    /// Those of [every call](Self).
    pub async fn drain(&self, reason: &str) -> Result<ExecutorDrainResult> {
        self.call::<m::ExecutorDrain>(ExecutorDrainParams::new(reason)).await
    }

    /// Closes its connection as drained. The executor then reconnects, perhaps to another process,
    /// and its turns go on.
    pub fn disconnect(&self) {
        self.hub
            .connection(&self.id)
            .inspect(|connection| connection.peer.close(close::DRAINED, "drained"));
    }

    /// Sends any method, and gives the executor's result as it came. The agent methods are recorded
    /// just as under their own names.
    ///
    /// # Errors
    /// Those of [every call](Self).
    pub async fn call<M: ExecutorServes>(&self, params: M::Params) -> Result<M::Result> {
        match M::NAME {
            m::TurnStart::NAME => self.recorded_as::<m::TurnStart, M>(&params).await,
            m::TurnInput::NAME => self.recorded_as::<m::TurnInput, M>(&params).await,
            m::SessionClose::NAME => self.recorded_as::<m::SessionClose, M>(&params).await,
            m::InteractionResponse::NAME => {
                self.recorded_as::<m::InteractionResponse, M>(&params).await
            }
            m::AgentCustomToolResult::NAME => {
                self.recorded_as::<m::AgentCustomToolResult, M>(&params).await
            }
            name => {
                let connection = self.connection_for::<M>(&params)?;
                connection.is_draining.fetch_or(name == m::ExecutorDrain::NAME, Ordering::Relaxed);
                let answer = connection.peer.call::<M>(&params);
                if name == m::ExecutorClose::NAME {
                    connection.has_left.store(true, Ordering::Relaxed);
                    connection.peer.close(close::NORMAL, "");
                }
                answer.await
            }
        }
    }

    fn connection_for<M: Method>(&self, params: &M::Params) -> Result<Arc<Connection>> {
        let offline = || Error::new(ErrorKind::Offline, format!("executor {} is offline", self.id));
        let connection = self.hub.connection(&self.id).ok_or_else(offline)?;
        let limit = self.hub.settings.max_request_bytes;
        let exists = M::INFO.exists_in(connection.protocol.as_str());
        match M::INFO.capability {
            Some(needed) if !exists || !needed.is_granted_by(&lock(&connection.capabilities)) => {
                Err(Refusal::undeclared(needed).into())
            }
            None if !exists => Err(Refusal::unserved_by_executor(M::NAME).into()),
            _ if to_raw(params).get().len() + ENVELOPE_BYTES > limit => {
                Err(Error::too_large(format!("a request has at most {limit} bytes")))
            }
            _ => Ok(connection.clone()),
        }
    }

    /// `R` and `M` are one method.
    async fn recorded_as<R: Recorded, M: Method>(&self, params: &M::Params) -> Result<M::Result> {
        recast(&self.recorded::<R>(recast(params)?, false).await?)
    }

    /// Commits the step before the call, sends it, and commits the step for its answer in that
    /// answer's place among the session's events.
    async fn recorded<M: Recorded>(
        &self,
        params: M::Params,
        is_message: bool,
    ) -> Result<M::Result> {
        let (done, answer) = oneshot::channel();
        let call = self.prepare::<M>(params, is_message)?;
        run_in_order(call.run(done));
        answer.await.unwrap_or_else(|_| Err(stopped()))
    }

    fn prepare<M: Recorded>(&self, params: M::Params, is_message: bool) -> Result<Arc<Call<M>>> {
        let (session_id, others) = M::ids(&params);
        require_ids(others.into_iter().chain([session_id]))?;
        let (connection, session_id) = (self.connection_for::<M>(&params)?, session_id.to_owned());
        let (executor, id) = (self.clone(), new_id("call"));
        Ok(Arc::new(Call { executor, connection, session_id, id, is_message, params }))
    }

    /// Tells an executor that no longer has the session that it is closed, without waiting.
    pub(super) fn close_as_earlier_owner(&self, params: &SessionCloseParams) {
        if let Ok(connection) = self.connection_for::<m::SessionClose>(params) {
            connection.peer.call_with::<m::SessionClose>(params, Lane::Call, drop);
        }
    }
}

struct Call<M: Recorded> {
    executor: Executor,
    connection: Arc<Connection>,
    session_id: String,
    id: String,
    is_message: bool,
    params: M::Params,
}

impl<M: Recorded> Call<M> {
    fn attempt(&self) -> Attempt<'_> {
        let to = self.connection.caller(&self.session_id);
        Attempt { to, id: &self.id, is_message: self.is_message }
    }

    fn run(self: Arc<Self>, done: oneshot::Sender<Result<M::Result>>) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            let before = |draft: &mut Draft<'_>| M::before(draft, self.attempt(), &self.params);
            match self.executor.hub.transact(&self.session_id, before).await {
                Ok(Plan::Send) => self.send(done),
                Ok(Plan::Answer(result)) => drop(done.send(Ok(result))),
                Ok(Plan::CloseFirst(reason)) => {
                    let close = SessionCloseParams::new(&*reason, &self.session_id);
                    match self.executor.close_agent_session(close).await {
                        Ok(_) => self.run(done).await,
                        Err(error) => drop(done.send(Err(error))),
                    }
                }
                // The commit may have happened, and must not stand for a call that was never sent.
                Err(error) if error.kind() == ErrorKind::Storage => {
                    let _ = done.send(Err(error.clone()));
                    let _ = self.record(Err(error)).await;
                }
                Err(error) => drop(done.send(Err(error))),
            }
        })
    }

    fn send(self: Arc<Self>, done: oneshot::Sender<Result<M::Result>>) {
        let call = self.clone();
        self.connection.peer.call_with::<M>(&self.params, Lane::Call, move |answer| {
            run_in_order(async move { drop(done.send(call.record(answer).await)) });
        });
    }

    async fn record(&self, answer: Result<M::Result>) -> Result<M::Result> {
        let attempt = self.attempt();
        let step = |draft: &mut Draft<'_>| {
            if draft.is_owned_by(attempt.to) {
                M::after(draft, attempt, &self.params, &answer);
            }
            Ok(())
        };
        let hub = &self.executor.hub;
        match hub.transact_within(hub.settings.request_timeout, &self.session_id, step).await {
            Ok(()) => answer,
            Err(error) => answer.and(Err(error)),
        }
    }
}

/// Changes a generic method's type for the concrete one that it is.
fn recast<T: DeserializeOwned>(value: &impl Serialize) -> Result<T> {
    decode(to_raw(value).get())
}

fn fresh(accepted: bool) -> Result<()> {
    let stale = || Error::new(ErrorKind::Stale, "the agent no longer waits for this answer");
    accepted.then_some(()).ok_or_else(stale)
}

impl fmt::Debug for Executor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Executor").field(&self.id).finish()
    }
}
