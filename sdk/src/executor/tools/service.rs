//! The four methods of a tool executor, and what they share.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bma_executor_rpc::ids::require_ids;
use bma_executor_rpc::json::{decode, require};
use bma_executor_rpc::sync::{lock, until};
use bma_executor_rpc::tool_calls::{Known, KnownCalls};
use bma_executor_rpc::{Error, ErrorExt, Incoming, Reply, Result};
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;

use super::assigned::{Assigned, Hooks, allowed};
use super::calls::{self, Tool};
use super::handler::ToolContext;
use crate::executor::handle::ClientHandle;
use crate::protocol::methods::Method;
use crate::protocol::stubs::Refusal;
use crate::protocol::types::{
    Ack, JsonRpcError, JsonRpcErrorCode as Code, JsonRpcErrorData, SessionAssignParams,
    SessionAssignResult, SessionStopParams, SessionStopResult, ToolCancelParams, ToolCancelResult,
};
use crate::protocol::{ToExecutor, methods as m};

/// Calls whose results the harness does not have yet.
const MAX_CALLS: usize = 256;

pub(crate) const TOOL_METHODS: &[&str] =
    &[m::SessionAssign::NAME, m::SessionStop::NAME, m::ToolCall::NAME, m::ToolCancel::NAME];

pub(crate) struct Tools {
    client: ClientHandle,
    served: BTreeMap<&'static str, Tool>,
    hooks: Option<Arc<dyn Hooks>>,
    max_sessions: usize,
    cancel_grace: Duration,
    state: Mutex<State>,
    /// Rung when a call or a session is done.
    on_done: Notify,
}

#[derive(Default)]
struct State {
    sessions: BTreeMap<String, Arc<Assigned>>,
    /// Each with its stop signal. They outlast their sessions.
    calls: KnownCalls<CallId, CancellationToken>,
    /// Finished calls whose results are being sent again.
    resends: usize,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct CallId {
    session_id: Arc<str>,
    tool_call_id: Arc<str>,
}

/// `ToolCallParams`, but for an input that does not fit: that is a failed result, and no refusal.
#[derive(Deserialize)]
struct Call<'a> {
    session_id: Arc<str>,
    tool_call_id: Arc<str>,
    tool: String,
    #[serde(borrow)]
    input: Option<&'a RawValue>,
    deadline_ms: Option<f64>,
}

impl State {
    fn active(&self, session_id: &str) -> Result<Arc<Assigned>> {
        let session = self.sessions.get(session_id).filter(|session| !session.is_stopping());
        session.cloned().ok_or_else(|| Error::refused(Code::SESSION_NOT_ACTIVE, "no such session"))
    }
}

impl Tools {
    pub(super) fn new(
        client: ClientHandle,
        served: BTreeMap<&'static str, Tool>,
        hooks: Option<Arc<dyn Hooks>>,
        max_sessions: usize,
        cancel_grace: Duration,
    ) -> Arc<Self> {
        Arc::new(Self {
            client,
            served,
            hooks,
            max_sessions,
            cancel_grace,
            state: Default::default(),
            on_done: Default::default(),
        })
    }

    pub(crate) fn serve(self: &Arc<Self>, method: &str, params: &RawValue, call: Incoming) {
        // Its input is read by the tool.
        if method == m::ToolCall::NAME {
            return self.call(params.get(), call.typed());
        }
        match ToExecutor::decode(method, params.get()) {
            Ok(ToExecutor::SessionAssign(params)) => self.assign(params, call.typed()),
            Ok(ToExecutor::SessionStop(params)) => self.stop(&params, call.typed()),
            Ok(ToExecutor::ToolCancel(params)) => self.cancel(params, call.typed()),
            Ok(_) => call.fail(&Refusal::unserved_by_executor(method).into()),
            Err(refusal) => call.fail(&refusal.into()),
        }
    }

    /// Each method answers before it acts, so that no report overtakes the answer.
    fn assign(self: &Arc<Self>, params: SessionAssignParams, reply: Reply<m::SessionAssign>) {
        let mut state = lock(&self.state);
        let id = params.session_id.clone();
        let known = state.sessions.get(&id).cloned();
        let checked =
            require_ids([&id]).and(require(!params.lease.token.is_empty(), "lease.token is empty"));
        let busy = match &known {
            Some(session) => session.is_stopping().then_some("the session is still stopping"),
            None if self.client.uplink().is_draining() => Some("the executor is draining"),
            None => (state.sessions.len() >= self.max_sessions).then_some("the executor is full"),
        };
        if let Some(refusal) = checked.err().or(busy.map(Error::busy)) {
            return reply.fail(&refusal);
        }
        reply.ok(&SessionAssignResult::new(true, &id));
        if let Some(session) = known {
            return session.assign_again(params);
        }
        let needs_more = params.mcp_servers.iter().flatten().count()
            + params.resources.iter().flatten().count()
            > 0;
        if needs_more && self.hooks.is_none() {
            tracing::warn!(session_id = ?id, "no hook prepares the session's MCP servers and resources");
        }
        let tools = self.clone();
        let session = Arc::new(Assigned::new(params));
        state.sessions.insert(id.clone(), session.clone());
        self.client.set_session_active(&id, true);
        tokio::spawn(async move {
            session.live(&tools.client, tools.hooks.clone()).await;
            tools.client.set_session_active(&id, false);
            lock(&tools.state).sessions.remove(&id);
            tools.on_done.notify_waiters();
        });
    }

    fn stop(&self, params: &SessionStopParams, reply: Reply<m::SessionStop>) {
        let Some(session) = lock(&self.state).sessions.get(&params.session_id).cloned() else {
            return reply.fail(&Error::refused(Code::SESSION_NOT_ACTIVE, "no such session"));
        };
        reply.ok(&SessionStopResult::new(true));
        session.stop(&params.reason, allowed(params.deadline_ms.map(|it| it as f64)));
    }

    fn cancel(&self, params: ToolCancelParams, reply: Reply<m::ToolCancel>) {
        let id = CallId {
            session_id: params.session_id.into(),
            tool_call_id: params.tool_call_id.into(),
        };
        let running = match lock(&self.state).calls.get(&id) {
            Some(Known::Running(on_stop)) if !on_stop.is_cancelled() => Some(on_stop),
            _ => None,
        };
        reply.ok(&ToolCancelResult::new(running.is_some()));
        if let Some(on_stop) = running {
            on_stop.cancel();
        }
    }

    fn admit<'a>(
        &self,
        state: &State,
        params: &'a str,
    ) -> Result<(Call<'a>, Arc<Assigned>, &Tool)> {
        let call: Call<'_> = decode(params)?;
        require_ids([&call.tool_call_id])?;
        let session = state.active(&call.session_id)?;
        let tool = self.served.get(&*call.tool).ok_or_else(|| {
            let data = JsonRpcErrorData::new().with_capability(format!("tool:{:.200}", call.tool));
            JsonRpcError::new(
                Code::CAPABILITY_UNAVAILABLE,
                format!("the tool {:.200} is not served", call.tool),
            )
            .with_data(data)
        })?;
        Ok((call, session, tool))
    }

    fn call(self: &Arc<Self>, params: &str, reply: Reply<m::ToolCall>) {
        let mut state = lock(&self.state);
        let (call, session, tool) = match self.admit(&state, params) {
            Ok(admitted) => admitted,
            Err(refusal) => return reply.fail(&refusal),
        };
        let tools = self.clone();
        let id = CallId { session_id: call.session_id, tool_call_id: call.tool_call_id };
        let known = state.calls.get(&id);
        if !matches!(known, Some(Known::Running(_)))
            && state.calls.running().len() + state.resends >= MAX_CALLS
        {
            return reply.fail(&Error::busy("too many calls are running"));
        }
        reply.ok(&Ack::new(true));
        let (on_stop, [is_handling, is_reporting]) = session.enter_call();
        match known {
            Some(Known::Running(_)) => {}
            Some(Known::Finished(result)) => {
                let gone = || {
                    calls::failed(
                        &id.session_id,
                        &id.tool_call_id,
                        "the call has run, and its result is no longer kept",
                    )
                };
                let result = result.unwrap_or_else(gone);
                state.resends += 1;
                tokio::spawn(async move {
                    calls::deliver(&tools.client, &session, result).await;
                    lock(&tools.state).resends -= 1;
                });
            }
            None => {
                let deadline = allowed(call.deadline_ms).map(|time| Instant::now() + time);
                let context = ToolContext::new(
                    self.client.clone(),
                    session.assignment(),
                    id.tool_call_id.clone(),
                    deadline,
                    on_stop.clone(),
                );
                state.calls.begin(id.clone(), on_stop.clone());
                drop(state);
                let work = tool(call.input.map_or("{}", RawValue::get), context.clone());
                tokio::spawn(async move {
                    let result = Arc::new(
                        calls::run(work, &session, &context, &on_stop, tools.cancel_grace).await,
                    );
                    drop(is_handling);
                    let (result, bytes) = if session.has_lost_its_lease() {
                        (
                            calls::failed(
                                &id.session_id,
                                &id.tool_call_id,
                                "the call was stopped with its lease",
                            ),
                            0,
                        )
                    } else {
                        calls::deliver(&tools.client, &session, result).await
                    };
                    lock(&tools.state).calls.finish(&id, result, bytes);
                    if session.ends_after_one_result() {
                        session.stop("completed", None);
                    }
                    drop(is_reporting);
                    tools.on_done.notify_waiters();
                });
            }
        }
    }

    /// Lets the calls finish for `grace`, stops every session, and waits up to `patience` for the
    /// harness to hear of that.
    pub(crate) async fn wind_down(&self, grace: Duration, patience: Duration) {
        let sessions = || lock(&self.state).sessions.values().cloned().collect::<Vec<_>>();
        let _ =
            timeout(grace, until(&self.on_done, || !sessions().iter().any(|it| it.has_calls())))
                .await;
        for session in &sessions() {
            session.stop("shutdown", None);
        }
        for session in sessions() {
            session.released().await;
        }
        let _ = timeout(patience, until(&self.on_done, || sessions().is_empty())).await;
    }
}
