//! Takes each call of an executor to the sdk's handler or to the program's route.

use std::sync::Arc;

use bma_executor_protocol::methods::{self as m, Kind, Method};
use bma_executor_protocol::stubs::Refusal;
use bma_executor_protocol::types::JsonRpcErrorCode as Code;
use bma_executor_protocol::{ToHarness, views};
use bma_executor_rpc::json::decode;
use bma_executor_rpc::{Error, ErrorExt, Inbound, Incoming, Reply, Result, Routes};
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use super::handlers::{Handlers, without_details};
use crate::executor::Executor;
use crate::tasks::run_in_order;

/// Requests that one connection may have in flight, in each direction. Heartbeats are on top.
pub(super) const MAX_IN_FLIGHT: usize = 256;
const MAX_NOTIFICATIONS: usize = 4096;
/// The size of requests that one connection may have waiting, and of notifications likewise.
const MAX_WAITING_BYTES: usize = 64 << 20;

/// The methods that the sdk alone serves.
pub(crate) const RESERVED: &[&str] = &[
    m::ExecutorCapabilitiesUpdate::NAME,
    m::ExecutorClose::NAME,
    m::ExecutorHeartbeat::NAME,
    m::ExecutorRegister::NAME,
    m::ExecutorTokenRefresh::NAME,
    m::InteractionCancel::NAME,
    m::InteractionRequest::NAME,
    m::ModelTokenRefresh::NAME,
    m::SessionEventDelta::NAME,
    m::SessionHistory::NAME,
    m::WorkingLogAppend::NAME,
    m::WorkingLogRead::NAME,
];

pub(super) struct Dispatcher {
    handlers: Arc<Handlers>,
    routes: Arc<Routes<Executor>>,
}

impl Inbound for Dispatcher {
    const ANSWERS_JUNK: bool = true;

    fn receive(&mut self, method: &str, params: &RawValue, call: Incoming) {
        if let Err(objection) = self.admit(method, &call) {
            return call.fail(&objection);
        }
        #[cfg(feature = "tools")]
        let Some(call) = super::tool_reports::deliver(&self.handlers, method, params, call) else {
            return;
        };
        let is_sent_rightly = m::find(method).is_some_and(|info| info.kind == call.kind());
        if is_sent_rightly && self.is_for_the_sdk(method, params) {
            return self.serve(method, params, call);
        }
        // A program that assigns sessions itself answers for them, and the ledger hears of it too.
        if method == m::SessionEnded::NAME
            && let Ok(ended) = decode(params.get())
        {
            let noting = self.handlers.clone().session_ended(ended);
            run_in_order(async { drop(noting.await) });
        }
        if let Some(call) = self.routes.serve(self.handlers.executor(), method, params, call) {
            call.fail(&self.refusal_of(method));
        }
    }
}

impl Dispatcher {
    pub(super) fn new(handlers: Arc<Handlers>, routes: Arc<Routes<Executor>>) -> Self {
        Self { handlers, routes }
    }

    fn admit(&self, method: &str, call: &Incoming) -> Result<()> {
        let max_calls =
            if call.kind() == Kind::Request { MAX_IN_FLIGHT } else { MAX_NOTIFICATIONS };
        match method {
            m::ExecutorRegister::NAME | m::ExecutorCapabilitiesUpdate::NAME => Ok(()),
            _ if !self.handlers.connection().is_registered() => {
                Err(Error::refused(Code::INVALID_REQUEST, "register first"))
            }
            m::ExecutorHeartbeat::NAME | m::ExecutorClose::NAME => Ok(()),
            _ if call.is_beyond(max_calls, MAX_WAITING_BYTES) => {
                Err(Error::busy("too many requests in flight"))
            }
            _ => Ok(()),
        }
    }

    fn is_for_the_sdk(&self, method: &str, params: &RawValue) -> bool {
        match method {
            // Only an agent's events have ids. The others are of sessions that the program has assigned.
            m::SessionEvent::NAME if self.routes.has(method) => decode(params.get()).is_ok_and(
                |event: views::SessionEventParams<'_, IgnoredAny>| event.event_id.is_some(),
            ),
            m::SessionEvent::NAME | m::SessionEnded::NAME => !self.routes.has(method),
            _ => RESERVED.contains(&method),
        }
    }

    fn serve(&self, method: &str, params: &RawValue, call: Incoming) {
        let handlers = self.handlers.clone();
        match method {
            // It is stored as it came, and read into the log's own type.
            m::SessionEvent::NAME => {
                return answer(call.typed::<m::SessionEvent>(), handlers.take_event(params));
            }
            // A goodbye counts, whatever its params.
            m::ExecutorClose::NAME => return handlers.connection().close_for_good(),
            _ => {}
        }
        let message = match ToHarness::decode(method, params.get()) {
            Ok(message) => message,
            Err(refusal) => return call.fail(&refusal.into()),
        };
        match message {
            ToHarness::ExecutorRegister(params) => handlers.register(params, call.typed()),
            ToHarness::ExecutorHeartbeat(_) => {
                call.typed::<m::ExecutorHeartbeat>().ok(&handlers.heartbeat())
            }
            ToHarness::ExecutorCapabilitiesUpdate(params) => handlers.declare(params.capabilities),
            ToHarness::ExecutorTokenRefresh(params) => answer::<m::ExecutorTokenRefresh>(
                call.typed(),
                handlers.refresh_token(params.token),
            ),
            ToHarness::SessionEventDelta(delta) => {
                answer::<m::SessionEventDelta>(call.typed(), handlers.pass_on(delta))
            }
            ToHarness::InteractionRequest(request) => answer::<m::InteractionRequest>(
                call.typed(),
                handlers.open_interaction(request.into(), params.to_owned()),
            ),
            ToHarness::InteractionCancel(params) => {
                answer::<m::InteractionCancel>(call.typed(), handlers.cancel_interaction(params))
            }
            ToHarness::ModelTokenRefresh(params) => {
                answer::<m::ModelTokenRefresh>(call.typed(), handlers.model_token(params))
            }
            ToHarness::SessionEnded(params) => {
                answer::<m::SessionEnded>(call.typed(), handlers.session_ended(params))
            }
            ToHarness::SessionHistory(params) => run_in_order(handlers.send_history(params, call)),
            ToHarness::WorkingLogAppend(params) => {
                answer::<m::WorkingLogAppend>(call.typed(), handlers.append_to_working_log(params))
            }
            ToHarness::WorkingLogRead(params) => {
                run_in_order(handlers.send_working_log(params, call))
            }
            _ => call.fail(&self.refusal_of(method)),
        }
    }

    fn refusal_of(&self, method: &str) -> Error {
        #[cfg(feature = "tools")]
        if let Some(refusal) = super::tool_reports::refusal_of(&self.handlers, method) {
            return refusal;
        }
        Refusal::unserved_by_harness(method).into()
    }
}

fn answer<M: Method>(
    reply: Reply<M>,
    work: impl Future<Output = Result<M::Result>> + Send + 'static,
) {
    run_in_order(async move { reply.send(work.await.map_err(without_details)) });
}
