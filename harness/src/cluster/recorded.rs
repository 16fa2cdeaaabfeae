//! A call on a connection of this process, with its steps in the ledger.

use std::sync::Arc;

use bma_executor_protocol::methods as m;
use bma_executor_protocol::types::{JsonRpcErrorCode as Code, SessionCloseParams};
use bma_executor_rpc::ids::{new_id, require_ids};
use bma_executor_rpc::{Error, ErrorExt, ErrorKind, Lane, Result};
use futures_util::future::BoxFuture;
use tokio::sync::oneshot;

use super::connection::{Connection, InFlight};
use super::members::Members;
use crate::ledger::attempts::Ordinal;
use crate::ledger::calls::{Attempt, Intent, Plan, Recorded};
use crate::ledger::resumable::Reach;
use crate::tasks::{run_in_order, stopped};

/// Commits the step before the call, sends it, and commits the step for its answer in that
/// answer's place among the session's events.
pub(super) async fn call<M: Recorded>(
    members: &Arc<Members>,
    connection: Arc<Connection>,
    params: M::Params,
    intent: Intent,
) -> Result<M::Result> {
    call_within::<M>(members, connection, params, intent, Reach::SameExecutor).await
}

/// The same. A turn that it starts may be resumed within `reach`, as far as its executor can do that.
pub(super) async fn call_within<M: Recorded>(
    members: &Arc<Members>,
    connection: Arc<Connection>,
    params: M::Params,
    intent: Intent,
    reach: Reach,
) -> Result<M::Result> {
    let reach = match connection.presence() {
        Some(presence) if presence.can_exchange_turns() => Some(reach),
        Some(presence) if presence.can_resume() => Some(Reach::SameExecutor),
        _ => None,
    };
    let (session_id, others) = M::ids(&params);
    require_ids(others.into_iter().chain([session_id]))?;
    if let Some(presence) = connection.presence().filter(|_| intent != Intent::Redelivery) {
        M::input(&params).iter().try_for_each(|block| presence.check_block(block))?;
    }
    let id = new_id("call");
    let in_flight = M::IS_REDELIVERED.then(|| connection.launch(session_id, &id));
    let (done, answer) = oneshot::channel();
    let call = Call::<M> {
        members: members.clone(),
        connection,
        session_id: session_id.to_owned(),
        id,
        intent,
        reach,
        has_closed_first: false,
        params,
    };
    run_in_order(call.run(in_flight, done));
    answer.await.unwrap_or_else(|_| Err(stopped()))
}

/// Whether the ledger can still owe the agent what a call was to bring it.
pub(super) fn may_be_unsettled(error: &Error) -> bool {
    error.is_retryable() || error.kind() == ErrorKind::Protocol
}

struct Call<M: Recorded> {
    members: Arc<Members>,
    connection: Arc<Connection>,
    session_id: String,
    id: String,
    intent: Intent,
    reach: Option<Reach>,
    has_closed_first: bool,
    params: M::Params,
}

impl<M: Recorded> Call<M> {
    fn attempt(&self) -> Attempt<'_, M> {
        Attempt {
            to: self.connection.caller(&self.session_id),
            params: &self.params,
            id: &self.id,
            intent: self.intent,
            reach: self.reach,
            has_closed_first: self.has_closed_first,
            can_compact: self.connection.presence().is_some_and(|presence| presence.can_compact()),
        }
    }

    fn run(
        self,
        in_flight: Option<InFlight>,
        done: oneshot::Sender<Result<M::Result>>,
    ) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            let attempt = self.attempt();
            let plan = self
                .members
                .logs()
                .transact(&self.session_id, |ledger, draft| M::before(&attempt, ledger, draft));
            match plan.await {
                Ok(Plan::Send(ordinal)) => self.send(ordinal, in_flight, done),
                Ok(Plan::Answer(result)) => {
                    // It may have been logged for a resumable turn.
                    if self.reach.is_some() {
                        self.ask_for_redelivery();
                    }
                    let _ = done.send(Ok(result));
                }
                Ok(Plan::CloseFirst(reason)) => {
                    let close = SessionCloseParams::new(&*reason, &self.session_id);
                    match call::<m::SessionClose>(
                        &self.members,
                        self.connection.clone(),
                        close,
                        Intent::Plain,
                    )
                    .await
                    {
                        Ok(_) => Self { has_closed_first: true, ..self }.run(in_flight, done).await,
                        Err(error) => {
                            let _ = done.send(Err(error));
                        }
                    }
                }
                Err(error) => {
                    drop(in_flight);
                    let _ = done.send(Err(error.clone()));
                    // The commit may have happened, and must not stand for a call that was never sent.
                    if error.kind() == ErrorKind::Storage {
                        let _ = self.record(Ordinal::Uncounted, Err(error)).await;
                    } else {
                        self.ask_for_redelivery();
                    }
                }
            }
        })
    }

    fn send(
        self,
        ordinal: Ordinal,
        in_flight: Option<InFlight>,
        done: oneshot::Sender<Result<M::Result>>,
    ) {
        let call = Arc::new(self);
        let sent = call.clone();
        call.connection.peer().call_with::<M>(&call.params, Lane::Call, move |answer| {
            // Right here, so that the events behind the answer on the wire find it gone.
            drop(in_flight);
            let answer = answer.map_err(|error| match error.code() {
                Some(Code::PAYLOAD_TOO_LARGE) => error.with_kind(ErrorKind::TooLarge),
                _ => error,
            });
            run_in_order(async move { drop(done.send(sent.record(ordinal, answer).await)) });
        });
    }

    async fn record(&self, ordinal: Ordinal, answer: Result<M::Result>) -> Result<M::Result> {
        let attempt = self.attempt();
        let log = self.members.logs().open(&self.session_id);
        let recorded = log.transact(self.members.settings().request_timeout, |ledger, draft| {
            let mut answer = answer.clone();
            if ledger.owner() == Some(attempt.to.executor_id) {
                M::after(&attempt, ordinal, &mut answer, ledger, draft);
            }
            Ok((answer, ledger.abandoned_turn().is_some()))
        });
        match recorded.await {
            Ok((answer, has_abandoned)) => {
                if has_abandoned || answer.as_ref().is_err_and(may_be_unsettled) {
                    self.ask_for_redelivery();
                }
                answer
            }
            Err(error) => {
                self.ask_for_redelivery();
                // Until the ledger has settled it, a refusal is not final either.
                if M::IS_REDELIVERED { Err(error) } else { answer.and(Err(error)) }
            }
        }
    }

    fn ask_for_redelivery(&self) {
        if M::IS_REDELIVERED && self.intent != Intent::Redelivery {
            self.connection.ask_for_redelivery(&self.session_id);
        }
    }
}
