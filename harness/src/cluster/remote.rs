//! Calls to one executor, from whichever process.

use std::sync::Arc;
use std::time::Duration;

use bma_executor_protocol::methods::{self as m, Method};
use bma_executor_protocol::stubs::Refusal;
use bma_executor_protocol::types::{
    JsonRpcErrorCode as Code, TurnInputParams, TurnStartParams, TurnStartResult,
};
use bma_executor_rpc::json::{decode, to_raw};
use bma_executor_rpc::{Error, ErrorExt, ErrorKind, Result, check_params, read_result};
use futures_util::future::{BoxFuture, FutureExt};
use serde_json::value::RawValue;
use tokio::sync::oneshot;

use super::connection::Connection;
use super::members::{Holder, Members};
use super::messages::{CallMode, Question, RelayMessage, Request};
use super::presence::Presence;
use super::recorded;
use crate::ledger::calls::{Intent, Recorded};
use crate::ledger::resumable::Reach;
use crate::log::notices::{Notice, NoticeQueue};
use crate::tasks::{run_in_order, stopped};

/// What a frame adds to its params, at most.
const ENVELOPE_BYTES: usize = 128;

type Answer = BoxFuture<'static, Result<Box<RawValue>>>;

/// An executor, on whichever connection it has to whichever process.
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

    pub(crate) fn presence(&self) -> Option<Presence> {
        self.members.locate(&self.id).map(|(_, presence)| presence)
    }

    pub(crate) fn disconnect(&self) {
        match self.members.locate(&self.id) {
            Some((Holder::This(connection), _)) => connection.close_as_drained(),
            Some((Holder::Other(peer), _)) => {
                self.members.fleet().post(peer, &RelayMessage::Disconnect(self.id.clone()))
            }
            None => {}
        }
    }

    /// Has the executor catch up with a session, now or when it is back: cancel what was abandoned,
    /// and close it for `reason` if it is no longer its own.
    pub(crate) async fn leave_notice(&self, session_id: &str, reason: &str) -> Result<()> {
        let notice = Notice { session_id: session_id.to_owned(), reason: reason.to_owned() };
        NoticeQueue::of(self.members.logs().storage(), &self.id).add(&notice).await
    }

    /// Has it get its notices without waiting for the next round.
    pub(crate) fn hasten_notices(&self) {
        match self.members.locate(&self.id) {
            Some((Holder::This(connection), _)) => connection.on_notice().notify_one(),
            Some((Holder::Other(peer), _)) => {
                self.members.fleet().post(peer, &RelayMessage::HasNotices(self.id.clone()))
            }
            None => {}
        }
    }

    /// Has its agent get what the session's log has for it. All processes are told, since it may just
    /// have connected to any.
    pub(crate) fn hasten_news(&self, session_id: &str) {
        if let Some(connection) = self.members.get(&self.id) {
            connection.ask_for_redelivery(session_id);
        }
        self.members.fleet().post_to_all(|| RelayMessage::HasNews {
            executor_id: self.id.clone(),
            session_id: session_id.into(),
        });
    }

    pub(crate) async fn call<M: Method>(
        &self,
        params: &M::Params,
        mode: CallMode,
    ) -> Result<M::Result> {
        if !self.members.fleet().is_known() {
            let _ = self.members.introductions(Some(&self.id)).await;
        }
        read_result(M::NAME, &self.send::<M>(params, mode)?.await?)
    }

    /// Sends a call that leaves no mark in the ledger, and whose answer nobody needs.
    pub(crate) fn tell<M: Method>(&self, params: &M::Params) {
        drop(self.send::<M>(params, CallMode::Unrecorded));
    }

    fn send<M: Method>(&self, params: &M::Params, mode: CallMode) -> Result<Answer> {
        check_params(M::validate_params(params))?;
        let params = to_raw(params)?;
        let request =
            Request { executor_id: self.id.clone(), method: M::NAME.to_owned(), params, mode };
        let Some((Holder::Other(peer), _)) = self.members.locate(&self.id) else {
            return send_here(&self.members, request);
        };
        // The other process times the call itself, and gives a large one longer.
        let allowance = Duration::from_secs(1 + request.params.get().len() as u64 / 64_000);
        let patience = self.members.settings().request_timeout + allowance;
        self.members.fleet().ask(peer, Question::Call(request), patience).map(FutureExt::boxed)
    }

    pub(crate) async fn start(
        &self,
        params: &TurnStartParams,
        mode: CallMode,
    ) -> Result<TurnStartResult> {
        let result = self.call::<m::TurnStart>(params, mode).await?;
        result.accepted.then_some(result).ok_or_else(|| Error::busy("the turn was not accepted"))
    }

    pub(crate) async fn steer(&self, params: &TurnInputParams, mode: CallMode) -> Result<()> {
        match self.call::<m::TurnInput>(params, mode).await {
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
}

/// For a call that another process has relayed. It is never relayed further.
pub(super) async fn call_here(members: &Arc<Members>, request: Request) -> Result<Box<RawValue>> {
    send_here(members, request)?.await
}

pub(crate) fn check_size(members: &Members, params: &RawValue) -> Result<()> {
    let limit = members.settings().max_request_bytes;
    if params.get().len() + ENVELOPE_BYTES > limit {
        return Err(Error::too_large(format!("a request has at most {limit} bytes")));
    }
    Ok(())
}

/// A call that is not recorded needs no polling to be sent.
fn send_here(members: &Arc<Members>, request: Request) -> Result<Answer> {
    let Request { executor_id, method, params, mode } = &request;
    let Some((Holder::This(connection), presence)) = members.locate(executor_id) else {
        return Err(Error::new(ErrorKind::Offline, format!("executor {executor_id} is offline")));
    };
    let method = m::find(method).ok_or_else(|| Refusal::unserved_by_executor(method))?;
    presence.check_method(method)?;
    check_size(members, params)?;
    if *mode != CallMode::Unrecorded {
        match method.name {
            m::TurnStart::NAME => return with_steps::<m::TurnStart>(members, connection, &request),
            m::TurnInput::NAME => return with_steps::<m::TurnInput>(members, connection, &request),
            m::SessionClose::NAME => {
                return with_steps::<m::SessionClose>(members, connection, &request);
            }
            m::SessionCompact::NAME => {
                return with_steps::<m::SessionCompact>(members, connection, &request);
            }
            m::SessionCompactCancel::NAME => {
                return with_steps::<m::SessionCompactCancel>(members, connection, &request);
            }
            m::InteractionResponse::NAME => {
                return with_steps::<m::InteractionResponse>(members, connection, &request);
            }
            m::AgentCustomToolResult::NAME => {
                return with_steps::<m::AgentCustomToolResult>(members, connection, &request);
            }
            _ => {}
        }
    }
    if method.name == m::ExecutorDrain::NAME {
        return Ok(drain(members.clone(), connection, request.params).boxed());
    }
    let answer = connection.peer().call_raw(method.name, method.kind, params);
    if method.name == m::ExecutorClose::NAME {
        connection.close_for_good();
    }
    Ok(answer.boxed())
}

async fn drain(
    members: Arc<Members>,
    connection: Arc<Connection>,
    params: Box<RawValue>,
) -> Result<Box<RawValue>> {
    let (done, answer) = oneshot::channel();
    // It runs on if the call is dropped.
    run_in_order(async move {
        connection.drain();
        members.announce(connection.executor_id());
        let noted = members.leases().note_drain(&connection).await;
        let method = m::ExecutorDrain::INFO;
        let answer = connection.peer().call_raw(method.name, method.kind, &params).await;
        let _ = done.send(noted.and(answer));
    });
    answer.await.unwrap_or_else(|_| Err(stopped()))
}

fn with_steps<M: Recorded>(
    members: &Arc<Members>,
    connection: Arc<Connection>,
    request: &Request,
) -> Result<Answer> {
    let members = members.clone();
    let params = decode(request.params.get())?;
    let (intent, reach) = match request.mode {
        CallMode::Pooled(reach) => (Intent::Guarded, reach),
        CallMode::Queued(reach) => (Intent::Queued, reach),
        CallMode::Guarded => (Intent::Guarded, Reach::SameExecutor),
        CallMode::Plain | CallMode::Unrecorded => (Intent::Plain, Reach::SameExecutor),
    };
    Ok(Box::pin(async move {
        to_raw(&recorded::call_within::<M>(&members, connection, params, intent, reach).await?)
    }))
}

/// For an answer to an interaction or a custom tool call.
pub(crate) fn require_fresh(accepted: bool) -> Result<()> {
    let stale = || Error::new(ErrorKind::Stale, "the agent no longer waits for this answer");
    accepted.then_some(()).ok_or_else(stale)
}
