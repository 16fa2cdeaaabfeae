//! Calls to one executor.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};

use super::Session;
use super::connection::{Connection, MAX_REQUEST_BYTES};
use super::hub::{Hub, require_ids, run_in_order, stopped};
use super::ledger::{Caller, Draft};
use crate::events::to_raw;
use crate::protocol::capability::Capability;
use crate::protocol::methods::{self as m, ExecutorServes, Method};
use crate::protocol::stubs::Refusal;
use crate::protocol::types::{
    Ack, AgentCapability, AgentCustomToolResultParams, Capabilities, CustomToolResultResult,
    ExecutorDrainParams, ExecutorDrainResult, ExecutorInfo, InteractionResponseParams,
    InteractionResponseResult, JsonRpcErrorCode as Code, SessionCloseParams, SessionCloseResult,
    TurnCancelParams, TurnInputParams, TurnStartParams, TurnStartResult,
};
use crate::rpc::{close, decode};
use crate::support::{Backoff, lock};
use crate::{Error, ErrorKind, Result};

/// An executor, by its id, on whichever connection it has to this process. Dropping it does
/// nothing.
///
/// Each call is one attempt. Besides what it names, it can fail with [`ErrorKind::Offline`] at
/// once, [`ErrorKind::OutcomeUnknown`] (repeat it with the same ids), [`ErrorKind::Storage`]
/// (likewise), [`ErrorKind::TooLarge`] above 16 MiB, or [`ErrorKind::Refused`], by the executor or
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
    /// # Errors
    /// [`ErrorKind::Refused`] with a conflict while another executor has a turn open in the session.
    pub async fn start_turn(&self, params: TurnStartParams) -> Result<TurnStartResult> {
        self.start(params, false).await
    }

    /// With `only_in_doubt`, a turn whose fate is known by now is not sent again: its executor may
    /// have forgotten it, and would run it twice.
    pub(super) async fn start(
        &self,
        params: TurnStartParams,
        only_in_doubt: bool,
    ) -> Result<TurnStartResult> {
        let result = self.recorded_start(params, only_in_doubt).await?;
        result.accepted.then_some(result).ok_or_else(|| Error::busy("the turn was not accepted"))
    }

    /// Adds input to a running turn.
    ///
    /// # Errors
    /// [`ErrorKind::TurnOver`] if the input belongs in a new turn.
    pub async fn send_turn_input(&self, params: TurnInputParams) -> Result<()> {
        match self.recorded_input(params).await {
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
        fresh(self.recorded_answer(params).await?.accepted)
    }

    /// Gives the result of a custom tool call.
    ///
    /// # Errors
    /// [`ErrorKind::Stale`] if the agent no longer waits for it.
    pub async fn respond_custom_tool_result(
        &self,
        params: AgentCustomToolResultParams,
    ) -> Result<()> {
        fresh(self.recorded_tool_result(params).await?.accepted)
    }

    /// Ends a conversation, and says whether the executor had it. The log stays.
    ///
    /// # Errors
    /// Those of [every call](Self).
    pub async fn close_agent_session(&self, params: SessionCloseParams) -> Result<bool> {
        Ok(self.recorded_close(params).await?.closed)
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
            m::TurnStart::NAME => recast(&self.recorded_start(recast(&params)?, false).await?),
            m::TurnInput::NAME => recast(&self.recorded_input(recast(&params)?).await?),
            m::SessionClose::NAME => recast(&self.recorded_close(recast(&params)?).await?),
            m::InteractionResponse::NAME => recast(&self.recorded_answer(recast(&params)?).await?),
            m::AgentCustomToolResult::NAME => {
                recast(&self.recorded_tool_result(recast(&params)?).await?)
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
        let exists = M::INFO.exists_in(connection.protocol.as_str());
        match M::INFO.capability {
            Some(needed) if !exists || !needed.is_granted_by(&lock(&connection.capabilities)) => {
                Err(Refusal::undeclared(needed).into())
            }
            None if !exists => Err(Refusal::unserved_by_executor(M::NAME).into()),
            _ if to_raw(params).get().len() > MAX_REQUEST_BYTES => {
                Err(Error::new(ErrorKind::TooLarge, "a request has at most 16 MiB"))
            }
            _ => Ok(connection.clone()),
        }
    }

    async fn recorded_start(
        &self,
        params: TurnStartParams,
        only_in_doubt: bool,
    ) -> Result<TurnStartResult> {
        require_ids([&params.session_id, &params.turn_id, &params.input_id])?;
        self.connection_for::<m::TurnStart>(&params)?;
        let key = self.hub.ledger(&params.session_id).await?.turn_key(&params.turn_id);
        let was_logged = self.hub.find(&params.session_id, &key).await?.is_some();
        self.recorded::<m::TurnStart>(
            params.session_id.clone(),
            params,
            move |draft, caller, params| {
                if only_in_doubt && !draft.ledger.is_starting(&params.turn_id) {
                    return Err(Error::refused(Code::CONFLICT, "the start is no longer in doubt"));
                }
                draft.before_start(caller, params, was_logged)
            },
            |draft, caller, params, answer| draft.after_start(caller, &params.turn_id, answer),
        )
        .await
    }

    async fn recorded_input(&self, params: TurnInputParams) -> Result<Ack> {
        require_ids([&params.session_id, &params.turn_id, &params.input_id])?;
        self.recorded::<m::TurnInput>(
            params.session_id.clone(),
            params,
            |draft, caller, params| draft.before_input(caller, params),
            |draft, caller, params, answer| {
                draft.after_input(caller, params, answer.as_ref().map(|ack| ack.accepted));
            },
        )
        .await
    }

    async fn recorded_answer(
        &self,
        params: InteractionResponseParams,
    ) -> Result<InteractionResponseResult> {
        require_ids([&params.session_id])?;
        self.recorded::<m::InteractionResponse>(
            params.session_id.clone(),
            params,
            |_, _, _| Ok(()),
            |draft, caller, params, answer| {
                answer
                    .iter()
                    .for_each(|result| draft.after_answer(caller, params, result.accepted));
            },
        )
        .await
    }

    async fn recorded_tool_result(
        &self,
        params: AgentCustomToolResultParams,
    ) -> Result<CustomToolResultResult> {
        require_ids([&params.session_id])?;
        self.recorded::<m::AgentCustomToolResult>(
            params.session_id.clone(),
            params,
            |_, _, _| Ok(()),
            |draft, caller, params, answer| {
                answer
                    .iter()
                    .for_each(|result| draft.after_tool_result(caller, params, result.accepted));
            },
        )
        .await
    }

    async fn recorded_close(&self, params: SessionCloseParams) -> Result<SessionCloseResult> {
        require_ids([&params.session_id])?;
        self.recorded::<m::SessionClose>(
            params.session_id.clone(),
            params,
            |draft, caller, params| draft.before_close(caller, &params.reason),
            |draft, caller, _, answer| {
                draft.after_close(caller, answer.as_ref().map(|result| result.closed))
            },
        )
        .await
    }

    /// Commits `before`, sends the call, and commits `after` in its answer's place among the
    /// session's events.
    async fn recorded<M: Method>(
        &self,
        session_id: String,
        params: M::Params,
        before: impl Fn(&mut Draft<'_>, Caller<'_>, &M::Params) -> Result<()> + Send + Sync + 'static,
        after: After<M>,
    ) -> Result<M::Result> {
        let connection = self.connection_for::<M>(&params)?;
        let (done, answer) = oneshot::channel();
        let call =
            Arc::new(Call::<M> { hub: self.hub.clone(), connection, session_id, params, after });
        run_in_order(async move {
            let caller = call.connection.caller(&call.session_id);
            let step =
                call.hub.transact(&call.session_id, |draft| before(draft, caller, &call.params));
            match step.await {
                Ok(()) => call.send(done),
                // The commit may have happened, and must not stand for a call that was never sent.
                Err(error) if error.kind() == ErrorKind::Storage => {
                    let _ = done.send(Err(error.clone()));
                    let _ = call.record(Err(error)).await;
                }
                Err(error) => drop(done.send(Err(error))),
            }
        });
        answer.await.unwrap_or_else(|_| Err(stopped()))
    }
}

type After<M> =
    fn(&mut Draft<'_>, Caller<'_>, &<M as Method>::Params, &Result<<M as Method>::Result>);

struct Call<M: Method> {
    hub: Arc<Hub>,
    connection: Arc<Connection>,
    session_id: String,
    params: M::Params,
    after: After<M>,
}

impl<M: Method> Call<M> {
    fn send(self: Arc<Self>, done: oneshot::Sender<Result<M::Result>>) {
        let call = self.clone();
        self.connection.peer.call_with::<M>(&self.params, true, move |answer| {
            run_in_order(async move { drop(done.send(call.record(answer).await)) });
        });
    }

    async fn record(&self, answer: Result<M::Result>) -> Result<M::Result> {
        let caller = self.connection.caller(&self.session_id);
        let step = |draft: &mut Draft<'_>| {
            (self.after)(draft, caller, &self.params, &answer);
            Ok(())
        };
        let give_up = Instant::now() + self.hub.settings.request_timeout;
        for failures in 0.. {
            match self.hub.transact(&self.session_id, step).await {
                Err(error) if error.is_retryable() && Instant::now() < give_up => {
                    sleep(Backoff::RETRY.delay(failures)).await;
                }
                Err(error) => return answer.and(Err(error)),
                Ok(()) => break,
            }
        }
        answer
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
