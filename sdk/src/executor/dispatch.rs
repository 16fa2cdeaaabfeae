//! Takes each call of the harness to the runtime, to the tools or to the program's route.

use std::sync::Arc;

use bma_executor_rpc::compaction::{Identity, identity_of};
use bma_executor_rpc::ids::{MAX_ID_BYTES, is_valid_id, require_ids};
use bma_executor_rpc::json::{decode, require};
use bma_executor_rpc::{
    Error, ErrorExt, ErrorKind, Inbound, Incoming, Peer, Result, Routes, close,
};
use serde_json::value::RawValue;

use super::connect::connection::Host;
use super::connect::download::Downloads;
use super::handle::ClientHandle;
use super::runtime::references::References;
use super::runtime::session_call::SessionCall;
use super::runtime::turns::Turns;
#[cfg(feature = "tools")]
use super::tools::service::{TOOL_METHODS, Tools};
use crate::protocol::ToExecutor;
use crate::protocol::capability::{self, Capability};
use crate::protocol::methods::{self as m, Method};
use crate::protocol::stubs::Refusal;
use crate::protocol::types::{
    Capabilities, CustomToolResultResult, ExecutorCloseParams, ExecutorDrainResult,
    InteractionResponseResult, JsonRpcErrorCode as Code, SessionCloseResult,
};
use crate::protocol::validation::Violation;

/// Requests served at once, and notifications likewise. The platform sends 8.
const MAX_INBOUND: usize = 1024;

/// The methods that the sdk alone serves.
const RESERVED: &[&str] = &[
    m::AgentCustomToolResult::NAME,
    m::ExecutorClose::NAME,
    m::ExecutorDrain::NAME,
    m::InteractionResponse::NAME,
    m::SessionClose::NAME,
    m::TurnCancel::NAME,
    m::TurnInput::NAME,
    m::TurnStart::NAME,
];

/// Those that it serves for an agent that has a compactor.
const COMPACTION: &[&str] = &[m::SessionCompact::NAME, m::SessionCompactCancel::NAME];

#[derive(Clone)]
pub(super) struct Dispatcher {
    client: ClientHandle,
    turns: Arc<Turns>,
    references: Arc<References>,
    routes: Arc<Routes<ClientHandle>>,
    /// The methods that the sdk serves for this agent.
    own_methods: Arc<[&'static str]>,
    #[cfg(feature = "tools")]
    tools: Option<Arc<Tools>>,
}

impl Dispatcher {
    pub(super) fn new(
        client: ClientHandle,
        turns: Arc<Turns>,
        routes: Routes<ClientHandle>,
        has_compactor: bool,
    ) -> Result<Self> {
        let downloads = client.uplink().downloads()?;
        let own_methods = [RESERVED, if has_compactor { COMPACTION } else { &[] }].concat();
        routes.require_none_of(&own_methods)?;
        let is_served = |method: &str| own_methods.contains(&method) || routes.has(method);
        require_served(&client.uplink().capabilities(Clone::clone), &is_served, &downloads)?;
        Ok(Self {
            client,
            references: References::new(downloads, turns.clone()),
            turns,
            routes: routes.into(),
            own_methods: own_methods.into(),
            #[cfg(feature = "tools")]
            tools: None,
        })
    }

    /// Without tools, a program may serve their methods itself.
    #[cfg(feature = "tools")]
    pub(super) fn with_tools(self, tools: Option<Arc<Tools>>) -> Result<Self> {
        if tools.is_some() {
            self.routes.require_none_of(TOOL_METHODS)?;
        }
        Ok(Self { tools, ..self })
    }

    fn admit(&self, method: &str, call: &Incoming) -> Result<()> {
        if call.is_beyond(MAX_INBOUND, usize::MAX) {
            return Err(Error::busy("too many requests in flight"));
        }
        if let Some(info) = m::find(method).filter(|info| info.direction != m::Direction::ToHarness)
        {
            call.peer().check_version(info)?;
            self.client.uplink().capabilities(|declared| info.check_capability(declared))?;
        }
        Ok(())
    }

    fn serve(&self, message: ToExecutor, call: Incoming) {
        let table = self.client.table();
        match message {
            ToExecutor::TurnStart(start)
                if start.input.is_empty()
                    || !is_valid_id(&start.session_id)
                    || !is_valid_id(&start.turn_id)
                    || start.input_id.len() > MAX_ID_BYTES =>
            {
                call.fail(&malformed_input())
            }
            ToExecutor::TurnStart(start) => {
                self.references.submit(SessionCall::Start(start, call.typed()))
            }
            ToExecutor::TurnInput(input)
                if input.input.is_empty() || !is_valid_id(&input.input_id) =>
            {
                call.fail(&malformed_input())
            }
            ToExecutor::TurnInput(input) => {
                self.references.submit(SessionCall::Input(input, call.typed()))
            }
            ToExecutor::TurnCancel(cancel) => {
                self.references.submit(SessionCall::Cancel(cancel, call.typed()))
            }
            ToExecutor::SessionClose(close) if !is_valid_id(&close.session_id) => {
                call.typed::<m::SessionClose>().ok(&SessionCloseResult::new(false))
            }
            ToExecutor::SessionClose(close) => {
                self.references.submit(SessionCall::Close(close, call.typed()))
            }
            ToExecutor::SessionCompact(request) => {
                let identity = identity_of(&request);
                match check_compaction(request.validate(), &identity) {
                    Ok(()) => self.references.submit(SessionCall::Compact(
                        request,
                        identity.into(),
                        call.typed(),
                    )),
                    Err(error) => call.fail(&error),
                }
            }
            ToExecutor::SessionCompactCancel(identity) => {
                match check_compaction(identity.validate(), &identity) {
                    Ok(()) => self
                        .references
                        .submit(SessionCall::CancelCompaction(identity, call.typed())),
                    Err(error) => call.fail(&error),
                }
            }
            ToExecutor::InteractionResponse(answer) => match table.lock().waits(&answer.session_id)
            {
                Some(waits) => waits.answer_interaction(answer, call.typed()),
                None => call
                    .typed::<m::InteractionResponse>()
                    .ok(&InteractionResponseResult::new(false)),
            },
            ToExecutor::AgentCustomToolResult(result) => {
                match table.lock().waits(&result.session_id) {
                    Some(waits) => waits.answer_custom_tool(result, call.typed()),
                    None => call
                        .typed::<m::AgentCustomToolResult>()
                        .ok(&CustomToolResultResult::new(false)),
                }
            }
            ToExecutor::ExecutorDrain(_) => {
                self.client.uplink().drain();
                call.typed::<m::ExecutorDrain>()
                    .ok(&ExecutorDrainResult::new(true, self.turns.active_sessions()));
            }
            other => call.fail(&Refusal::unserved_by_executor(other.method()).into()),
        }
    }

    /// A goodbye counts, whatever its params.
    fn take_goodbye(&self, params: &RawValue, peer: &Peer) {
        let reason = decode(params.get()).map(|params: ExecutorCloseParams| params.reason);
        tracing::info!(reason = ?reason.unwrap_or_default(), "the harness closed the executor");
        self.client.uplink().dismiss();
        peer.close(close::NORMAL, "");
    }
}

fn malformed_input() -> Error {
    Error::refused(
        Code::INVALID_PARAMS,
        format!("input must not be empty, and each id has 1 to {MAX_ID_BYTES} bytes"),
    )
}

fn check_compaction(bounds: Result<(), Violation>, identity: &Identity) -> Result<()> {
    bounds.map_err(|violation| Error::refused(Code::INVALID_PARAMS, violation.to_string()))?;
    require_ids([&identity.session_id, &identity.expected_last_input_id])?;
    require(!identity.model.trim().is_empty(), "model must not be blank")
}

/// A harness counts on what is declared.
fn require_served(
    declared: &Capabilities,
    is_served: &dyn Fn(&str) -> bool,
    downloads: &Downloads,
) -> Result<()> {
    for &capability in capability::ALL.iter().filter(|known| known.is_granted_by(declared)) {
        if let Some(why) = why_unserved(capability, is_served, downloads) {
            let message = format!("{capability} is declared and not served: {why}");
            return Err(Error::new(ErrorKind::Invalid, message));
        }
    }
    Ok(())
}

fn why_unserved(
    capability: Capability,
    is_served: &dyn Fn(&str) -> bool,
    downloads: &Downloads,
) -> Option<String> {
    let methods = capability.methods().filter(|info| info.direction != m::Direction::ToHarness);
    let (served, unserved): (Vec<_>, Vec<_>) =
        methods.map(|info| info.name).partition(|name| is_served(name));
    let missing = format!("there is no route for {}", unserved.join(", "));
    match capability {
        Capability::AGENT_INPUT_BY_REFERENCE if !downloads.is_a_machine() => {
            Some("fetching needs a machine id".into())
        }
        Capability::AGENT_CONTEXT_MAINTENANCE if !unserved.is_empty() => {
            Some(format!("Client::compact_with is not called, and {missing}"))
        }
        _ if served.is_empty() && !unserved.is_empty() => Some(missing),
        _ => None,
    }
}

impl Inbound for Dispatcher {
    const ANSWERS_JUNK: bool = false;

    fn receive(&mut self, method: &str, params: &RawValue, call: Incoming) {
        // A request can have waited in the socket while the process was stopped.
        self.enforce_lease();
        if call.peer().is_closed() {
            return;
        }
        if let Err(objection) = self.admit(method, &call) {
            return call.fail(&objection);
        }
        let is_sent_rightly = m::find(method).is_some_and(|info| info.kind == call.kind());
        #[cfg(feature = "tools")]
        if let Some(tools) = &self.tools
            && is_sent_rightly
            && TOOL_METHODS.contains(&method)
        {
            return tools.serve(method, params, call);
        }
        if is_sent_rightly && method == m::ExecutorClose::NAME {
            self.take_goodbye(params, call.peer());
        } else if is_sent_rightly && self.own_methods.contains(&method) {
            match ToExecutor::decode(method, params.get()) {
                Ok(message) => self.serve(message, call),
                Err(refusal) => call.fail(&refusal.into()),
            }
        } else if let Some(call) = self.routes.serve(self.client.clone(), method, params, call) {
            call.fail(&Refusal::unserved_by_executor(method).into());
        }
    }
}

impl Host for Dispatcher {
    fn active_sessions(&self) -> Vec<String> {
        self.turns.active_sessions()
    }

    fn set_peer(&self, peer: Option<Arc<Peer>>) {
        self.client.table().lock().set_peer(peer);
    }

    fn is_busy(&self) -> bool {
        self.turns.has_any() || self.client.uplink().assigned(|ids| !ids.is_empty())
    }

    fn enforce_lease(&self) {
        let close_connection = |peer: &Peer| peer.close(close::GOING_AWAY, "the lease has ended");
        if self.client.uplink().lease().end_if_over(close_connection) {
            self.turns.expire_lease();
        }
    }
}
