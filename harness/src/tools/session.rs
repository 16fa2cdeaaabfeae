//! An assigned session.

use std::collections::BTreeMap;
use std::sync::Arc;

use bma_executor_protocol::cases::Case;
use bma_executor_protocol::methods::SessionAssign;
use bma_executor_protocol::types::{Lease, SessionAssignParams, ToolCallParams, ToolResultParams};
use bma_executor_rpc::ids::{new_id, require_ids};
use bma_executor_rpc::sync::spawn_if_running;
use bma_executor_rpc::time::micros_now;
use bma_executor_rpc::tool_calls::{SOURCE, SOURCE_HARNESS};
use bma_executor_rpc::{Error, ErrorExt, ErrorKind, Result, debug_as};
use tokio::time::timeout;

use super::call::{RunningTool, ToolRequest};
use super::keeper;
use super::registration::Registration;
use super::stopping::send_stop;
use crate::cluster::assignments::{Assignment, Key, Phase};
use crate::cluster::fleet::Following;
use crate::cluster::messages::{CallMode, Topic};
use crate::cluster::remote::Remote;
use crate::tasks::run_in_order;

/// A session in which an executor runs tools, from [`Executor::assign`](crate::Executor::assign).
/// Clones share it. Dropping the last one, and its last [`RunningTool`], stops the session.
///
/// Its calls are made from this process, wherever the executor is connected. It ends when the
/// executor says so, is gone for a lease or comes back without it, and when this process shuts down.
/// The store has a record of it, so another process stops it if this one is killed.
#[derive(Clone)]
#[must_use]
pub struct ToolSession(Arc<Hold>);

/// One `assign`'s share in a session.
struct Hold {
    executor: Remote,
    key: Key,
    assignment: Arc<Assignment>,
    registration: Arc<Registration>,
    _following: Following,
}

impl ToolSession {
    pub(crate) async fn assign(
        executor: &Remote,
        session_id: &str,
        adjust: impl FnOnce(SessionAssignParams) -> SessionAssignParams,
    ) -> Result<Self> {
        require_ids([session_id])?;
        let members = executor.members();
        let key: Key = (executor.id().into(), session_id.into());
        members.introductions(Some(executor.id())).await?;
        let _following = members.fleet().follow(&Topic::ReportsOf(key.0.clone(), key.1.clone()));
        let assignment = members.assignments().hold(&key);
        let lease = Lease::new(micros_now().cast_signed(), assignment.lease_token());
        let registration = Arc::new(Registration::new(executor, session_id, &assignment));
        let session = Self(Arc::new(Hold {
            executor: executor.clone(),
            key,
            assignment: assignment.clone(),
            registration: registration.clone(),
            _following,
        }));
        let mut params =
            adjust(SessionAssignParams::new("", lease.clone(), session_id, new_id("work")));
        params
            .metadata
            .get_or_insert_with(BTreeMap::new)
            .entry(SOURCE.into())
            .or_insert(SOURCE_HARNESS.into());
        if (&*params.session_id, &params.lease) != (session_id, &lease) {
            return Err(Error::new(
                ErrorKind::Invalid,
                "the session's id and lease are the sdk's to set",
            ));
        }
        registration.open().await?;
        if !executor.call::<SessionAssign>(&params, CallMode::Plain).await?.accepted {
            return Err(Error::busy("the session was not accepted"));
        }
        if assignment.start_keeping() {
            spawn_if_running(keep(
                executor.clone(),
                session_id.into(),
                assignment.clone(),
                registration,
            ));
        }
        assignment.reaches(|phase| !matches!(phase, Phase::Assigning)).await;
        assignment.check_open().map(|()| session)
    }

    /// The session's id.
    #[must_use]
    pub fn id(&self) -> &str {
        &self.0.key.1
    }

    /// Calls the tool `T`, and waits for its result.
    ///
    /// # Errors
    /// Those of [`Self::start`] and [`RunningTool::result`].
    ///
    /// # Cancel safety
    /// A dropped call runs on.
    pub async fn call<T: Case<ToolCallParams>>(&self, input: T::Value) -> Result<ToolResultParams> {
        self.start(ToolRequest::new::<T>(input))?.result().await
    }

    /// Makes a call, to follow or cancel. A request whose id is known is not sent: it joins the
    /// wait, or gets the result.
    ///
    /// # Errors
    /// [`ErrorKind::Refused`] once the session is over (-32007), or while 1,024 calls wait (-32009).
    /// [`ErrorKind::Invalid`] for an input that is no `ToolInput`.
    pub fn start(&self, request: ToolRequest) -> Result<RunningTool> {
        let Hold { executor, assignment, registration, .. } = &*self.0;
        let params = request.into_params(self.id())?;
        require_ids([&params.tool_call_id])?;
        let (call, is_new) = assignment.begin_call(&params.tool_call_id.as_str().into())?;
        let running = RunningTool::new(executor.clone(), &params, call.clone(), self.0.clone());
        if is_new {
            run_in_order(keeper::send(
                executor.clone(),
                assignment.clone(),
                registration.clone(),
                call,
                params,
            ));
        }
        Ok(running)
    }

    /// Stops the session with its calls, and waits up to one request timeout for the executor to
    /// have released it.
    ///
    /// # Errors
    /// Those of [any call](crate::Executor). The session then goes on, as it may after a
    /// dropped call.
    pub async fn stop(&self, reason: &str) -> Result<()> {
        let Hold { executor, assignment, registration, .. } = &*self.0;
        if assignment.check_open().is_ok() {
            if send_stop(executor, self.id(), reason).await? {
                let patience = executor.members().settings().request_timeout;
                let _ = timeout(patience, keeper::until_over(assignment)).await;
            }
            assignment.end("the session was stopped");
            registration.close().await;
        }
        Ok(())
    }
}

/// Follows the session for as long as it lasts.
async fn keep(
    executor: Remote,
    id: Arc<str>,
    assignment: Arc<Assignment>,
    registration: Arc<Registration>,
) {
    tokio::select! {
        biased;
        () = keeper::until_over(&assignment) => {}
        () = executor.members().logs().tasks().stopped() => assignment.end("the harness has shut down"),
        () = registration.keep_renewing() => assignment.end("another process has stopped the session"),
        why = keeper::until_lost(&executor, &id) => assignment.lose(why),
    }
    // Otherwise the executor may still have it, and whoever stops it there closes the record.
    if assignment.is_lost() {
        registration.close().await;
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        if self.executor.members().assignments().release(&self.key, &self.assignment) {
            let executor = self.executor.clone();
            let session_id = self.key.1.clone();
            let registration = self.registration.clone();
            // If this fails, a sweep finds the record no longer renewed.
            run_in_order(async move {
                if send_stop(&executor, &session_id, "dropped").await.is_ok() {
                    registration.close().await;
                }
            });
        }
    }
}

debug_as!(ToolSession, |it| id: it.id());
