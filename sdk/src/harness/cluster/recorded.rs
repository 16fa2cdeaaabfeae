//! A call on a connection of this process, with its steps in the ledger.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use tokio::sync::oneshot;

use super::connection::Connection;
use super::members::Members;
use crate::error::{ErrorKind, Result};
use crate::harness::ledger::calls::{Attempt, Plan, Recorded};
use crate::harness::tasks::{run_in_order, stopped};
use crate::protocol::methods as m;
use crate::protocol::types::{JsonRpcErrorCode as Code, SessionCloseParams};
use crate::rpc::Lane;
use crate::support::{new_id, require_ids};

/// Commits the step before the call, sends it, and commits the step for its answer in that
/// answer's place among the session's events.
pub(super) async fn call<M: Recorded>(
    members: &Arc<Members>,
    connection: Arc<Connection>,
    params: M::Params,
    is_guarded: bool,
) -> Result<M::Result> {
    let (session_id, others) = M::ids(&params);
    require_ids(others.into_iter().chain([session_id]))?;
    if let Some(presence) = connection.presence() {
        M::input(&params).iter().try_for_each(|block| presence.check_block(block))?;
    }
    let (members, session_id, id) = (members.clone(), session_id.to_owned(), new_id("call"));
    let (done, answer) = oneshot::channel();
    run_in_order(
        Arc::new(Call::<M> { members, connection, session_id, id, is_guarded, params }).run(done),
    );
    answer.await.unwrap_or_else(|_| Err(stopped())).map_err(|error| match error.code() {
        Some(Code::PAYLOAD_TOO_LARGE) => error.with_kind(ErrorKind::TooLarge),
        _ => error,
    })
}

/// Closes a session on an executor that it has left. The check takes its place among the steps,
/// or the close could end a turn that has come back meanwhile.
pub(super) fn close_if_left(
    members: &Arc<Members>,
    connection: Arc<Connection>,
    params: SessionCloseParams,
) {
    let logs = members.logs().clone();
    run_in_order(async move {
        let id = connection.caller(&params.session_id).executor_id;
        let has_left = logs.change(&params.session_id, |ledger, _| ledger.owner() != Some(id));
        if let Ok(true) = has_left.await {
            drop(connection.peer().call::<m::SessionClose>(&params));
        }
    });
}

struct Call<M: Recorded> {
    members: Arc<Members>,
    connection: Arc<Connection>,
    session_id: String,
    id: String,
    is_guarded: bool,
    params: M::Params,
}

impl<M: Recorded> Call<M> {
    fn attempt(&self) -> Attempt<'_, M> {
        let to = self.connection.caller(&self.session_id);
        Attempt { to, params: &self.params, id: &self.id, is_guarded: self.is_guarded }
    }

    fn run(self: Arc<Self>, done: oneshot::Sender<Result<M::Result>>) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            let (logs, attempt) = (self.members.logs(), self.attempt());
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
                    match call::<m::SessionClose>(
                        &self.members,
                        self.connection.clone(),
                        close,
                        false,
                    )
                    .await
                    {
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
        let (members, attempt) = (&self.members, self.attempt());
        let log = members.logs().open(&self.session_id);
        let recorded = log.transact(members.settings().request_timeout, |ledger, draft| {
            let is_owner = ledger.owner() == Some(attempt.to.executor_id);
            Ok(is_owner.then(|| M::after(&attempt, &answer, ledger, draft)))
        });
        let recorded = recorded.await;
        answer.and_then(|result| recorded.map(|_| result))
    }
}
