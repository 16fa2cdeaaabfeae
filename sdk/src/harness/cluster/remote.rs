//! Calls to one executor, each with its steps in the ledger.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use tokio::sync::oneshot;

use super::connection::Connection;
use super::members::Members;
use crate::error::{Error, ErrorKind, Result};
use crate::harness::ledger::calls::{Attempt, Plan, Recorded};
use crate::harness::tasks::{run_in_order, stopped};
use crate::json::to_json;
use crate::protocol::capability::Capability;
use crate::protocol::methods::{self as m, Method};
use crate::protocol::stubs::Refusal;
use crate::protocol::types::{
    AgentInputBlock, AgentInputBlockType, Capabilities, JsonRpcErrorCode as Code,
    SessionCloseParams, TurnInputParams, TurnStartParams, TurnStartResult,
};
use crate::rpc::Lane;
use crate::support::{decode, new_id, require_ids};

/// What a frame adds to its params, at most.
const ENVELOPE_BYTES: usize = 128;

/// An executor, on whichever connection it has to this process.
#[derive(Clone)]
pub(crate) struct Remote {
    members: Arc<Members>,
    id: Arc<str>,
}

impl Remote {
    pub(crate) fn new(members: &Arc<Members>, id: &str) -> Self {
        Self { members: members.clone(), id: id.into() }
    }

    pub(crate) fn id(&self) -> &str {
        &self.id
    }

    pub(crate) fn members(&self) -> &Arc<Members> {
        &self.members
    }

    pub(crate) fn connection(&self) -> Option<Arc<Connection>> {
        self.members.get(&self.id)
    }

    pub(crate) async fn call<M: Method>(&self, params: M::Params) -> Result<M::Result> {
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
            _ => self.send_unrecorded::<M>(&params)?.await,
        }
    }

    /// The call is on its way when this returns.
    pub(crate) fn send_unrecorded<M: Method>(
        &self,
        params: &M::Params,
    ) -> Result<impl Future<Output = Result<M::Result>> + use<M>> {
        let connection = self.connection_for::<M>(params)?;
        let answer = connection.peer().call::<M>(params);
        match M::NAME {
            m::ExecutorDrain::NAME => connection.drain(),
            m::ExecutorClose::NAME => connection.close_for_good(),
            _ => {}
        }
        Ok(answer)
    }

    /// With `is_message`, it fails with a conflict if the input is in the log.
    pub(crate) async fn start(
        &self,
        params: TurnStartParams,
        is_message: bool,
    ) -> Result<TurnStartResult> {
        let result = self.recorded::<m::TurnStart>(params, is_message).await?;
        result.accepted.then_some(result).ok_or_else(|| Error::busy("the turn was not accepted"))
    }

    pub(crate) async fn steer(&self, params: TurnInputParams) -> Result<()> {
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

    fn connection_for<M: Method>(&self, params: &M::Params) -> Result<Arc<Connection>> {
        let offline = || Error::new(ErrorKind::Offline, format!("executor {} is offline", self.id));
        let connection = self.connection().ok_or_else(offline)?;
        let limit = self.members.settings().max_request_bytes;
        let exists = M::INFO.exists_in(connection.protocol());
        match M::INFO.capability {
            Some(needed) if !exists || !needed.is_granted_by(&connection.capabilities()) => {
                Err(Refusal::undeclared(needed).into())
            }
            None if !exists => Err(Refusal::unserved_by_executor(M::NAME).into()),
            _ if to_json(params).len() + ENVELOPE_BYTES > limit => {
                Err(Error::too_large(format!("a request has at most {limit} bytes")))
            }
            _ => Ok(connection.clone()),
        }
    }

    /// `R` and `M` are one method.
    async fn recorded_as<R: Recorded, M: Method>(&self, params: &M::Params) -> Result<M::Result> {
        decode(&to_json(&self.recorded::<R>(decode(&to_json(params))?, false).await?))
    }

    /// Commits the step before the call, sends it, and commits the step for its answer in that
    /// answer's place among the session's events.
    async fn recorded<M: Recorded>(
        &self,
        params: M::Params,
        is_message: bool,
    ) -> Result<M::Result> {
        let (session_id, others) = M::ids(&params);
        require_ids(others.into_iter().chain([session_id]))?;
        let (connection, session_id) = (self.connection_for::<M>(&params)?, session_id.to_owned());
        M::input(&params)
            .iter()
            .try_for_each(|block| check_block(block, &connection.capabilities()))?;
        let (remote, id, (done, answer)) = (self.clone(), new_id("call"), oneshot::channel());
        run_in_order(
            Arc::new(Call::<M> { remote, connection, session_id, id, is_message, params })
                .run(done),
        );
        answer.await.unwrap_or_else(|_| Err(stopped())).map_err(|error| match error.code() {
            Some(Code::PAYLOAD_TOO_LARGE) => error.with_kind(ErrorKind::TooLarge),
            _ => error,
        })
    }
}

/// An agent that has not declared a kind of input would drop it without a word.
fn check_block(block: &AgentInputBlock, declared: &Capabilities) -> Result<()> {
    let needed = match block.type_ {
        AgentInputBlockType::File => Capability::AGENT_FILE_INPUTS,
        AgentInputBlockType::InputRef => Capability::AGENT_INPUT_BY_REFERENCE,
        _ => return Ok(()),
    };
    let wrapped = declared.agent.as_ref().and_then(|agent| agent.harness.as_ref());
    let is_an_image = block.mime_type.as_ref().is_some_and(|kind| kind.starts_with("image/"));
    if !needed.is_granted_by(declared) {
        Err(Refusal::undeclared(needed).into())
    } else if is_an_image && wrapped.is_some_and(|agent| agent.image_inputs != Some(true)) {
        let why = "capability unavailable: agent.harness.image_inputs";
        Err(Error::refused(Code::CAPABILITY_UNAVAILABLE, why))
    } else {
        Ok(())
    }
}

/// For an answer to an interaction or a custom tool call.
pub(crate) fn require_fresh(accepted: bool) -> Result<()> {
    let stale = || Error::new(ErrorKind::Stale, "the agent no longer waits for this answer");
    accepted.then_some(()).ok_or_else(stale)
}

struct Call<M: Recorded> {
    remote: Remote,
    connection: Arc<Connection>,
    session_id: String,
    id: String,
    is_message: bool,
    params: M::Params,
}

impl<M: Recorded> Call<M> {
    fn attempt(&self) -> Attempt<'_, M> {
        let to = self.connection.caller(&self.session_id);
        Attempt { to, params: &self.params, id: &self.id, is_message: self.is_message }
    }

    fn run(self: Arc<Self>, done: oneshot::Sender<Result<M::Result>>) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            let (logs, attempt) = (self.remote.members.logs(), self.attempt());
            match logs
                .transact(&self.session_id, |ledger, draft| M::before(&attempt, ledger, draft))
                .await
            {
                Ok(Plan::Send) => {
                    let call = self.clone();
                    self.connection.peer().call_with::<M>(
                        &self.params,
                        Lane::Call,
                        move |answer| {
                            run_in_order(async move { drop(done.send(call.record(answer).await)) });
                        },
                    );
                }
                Ok(Plan::Answer(result)) => drop(done.send(Ok(result))),
                Ok(Plan::CloseFirst(reason)) => {
                    let close = SessionCloseParams::new(&*reason, &self.session_id);
                    match self.remote.recorded::<m::SessionClose>(close, false).await {
                        Ok(_) => self.run(done).await,
                        Err(error) => drop(done.send(Err(error))),
                    }
                }
                Err(error) => {
                    let _ = done.send(Err(error.clone()));
                    // The commit may have happened, and must not stand for a call that was never sent.
                    if error.kind() == ErrorKind::Storage {
                        let _ = self.record(Err(error)).await;
                    }
                }
            }
        })
    }

    async fn record(&self, answer: Result<M::Result>) -> Result<M::Result> {
        let (members, attempt) = (&self.remote.members, self.attempt());
        let log = members.logs().open(&self.session_id);
        let recorded = log.transact(members.settings().request_timeout, |ledger, draft| {
            let is_owner = ledger.owner() == Some(attempt.to.executor_id);
            Ok(is_owner.then(|| M::after(&attempt, &answer, ledger, draft)))
        });
        let recorded = recorded.await;
        answer.and_then(|result| recorded.map(|_| result))
    }
}
