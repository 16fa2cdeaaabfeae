//! The methods that the sdk serves on an executor, and what a connection needs of the runtime.

use std::sync::Arc;

use super::delivery::Delivery;
use super::references::References;
use super::turns::Turns;
use crate::error::{Error, ErrorKind, Result};
use crate::executor::connect::connection::Host;
use crate::executor::connect::download::Downloads;
use crate::executor::connect::uplink::Uplink;
use crate::executor::core::admission::Request;
use crate::protocol::capability::{self, Capability};
use crate::protocol::methods as m;
use crate::protocol::stubs::Refusal;
use crate::protocol::types::{
    Capabilities, CustomToolResultResult, ExecutorCloseParams, ExecutorDrainResult,
    InteractionResponseResult, JsonRpcErrorCode as Code, SessionCloseResult,
};
use crate::rpc::{Inbound, Peer, Reply, Router, close};
use crate::support::{MAX_ID_BYTES, decode, is_valid_id};

/// Requests served at once, and notifications likewise. The platform sends 8.
const MAX_INBOUND: usize = 1024;

#[derive(Clone)]
pub(crate) struct Service {
    router: Arc<Router<Self>>,
    references: Arc<References>,
    turns: Arc<Turns>,
    uplink: Arc<Uplink>,
    delivery: Arc<Delivery>,
}

impl Service {
    /// Adds the sdk's own routes to the user's.
    pub(crate) fn new(
        mut router: Router<Self>,
        turns: Arc<Turns>,
        (uplink, delivery): (Arc<Uplink>, Arc<Delivery>),
    ) -> Result<Self> {
        router.reserve::<m::TurnStart>(|it, params, reply| {
            let is_valid = [&params.session_id, &params.turn_id].iter().all(|id| is_valid_id(id))
                && params.input_id.len() <= MAX_ID_BYTES;
            it.submit_if(is_valid && !params.input.is_empty(), Request::Start(params), reply);
        });
        router.reserve::<m::TurnInput>(|it, params, reply| {
            let is_valid = is_valid_id(&params.input_id) && !params.input.is_empty();
            it.submit_if(is_valid, Request::Input(params), reply);
        });
        router.reserve::<m::TurnCancel>(|it, params, reply| {
            it.references.submit(Request::Cancel(params), reply)
        });
        router.reserve::<m::SessionClose>(|it, params, reply| {
            match is_valid_id(&params.session_id) {
                true => it.references.submit(Request::Close(params), reply),
                false => reply.ok(&SessionCloseResult::new(false)),
            }
        });
        router.reserve::<m::InteractionResponse>(|it, params, reply| {
            match it.turns.running(&params.session_id) {
                Some(turn) => turn.answer_interaction(params, reply),
                None => reply.ok(&InteractionResponseResult::new(false)),
            }
        });
        router.reserve::<m::AgentCustomToolResult>(|it, params, reply| {
            match it.turns.running(&params.session_id) {
                Some(turn) => turn.answer_custom_tool(params, reply),
                None => reply.ok(&CustomToolResultResult::new(false)),
            }
        });
        router.reserve::<m::ExecutorDrain>(|it, _, reply| {
            it.uplink.drain();
            reply.ok(&ExecutorDrainResult::new(true, it.turns.active_sessions()));
        });
        router.reserve_raw::<m::ExecutorClose>(|it, params, reply| {
            let reason = decode(params).map(|params: ExecutorCloseParams| params.reason);
            tracing::info!(reason = ?reason.unwrap_or_default(), "the harness closed the executor");
            it.uplink.dismiss();
            reply.peer().close(close::NORMAL, "");
        });
        let downloads = uplink.downloads()?;
        require_served(&uplink.capabilities(Clone::clone), &router, &downloads)?;
        let references = References::new(downloads, turns.clone());
        router.check().map(|()| Self { router: router.into(), references, turns, uplink, delivery })
    }

    fn submit_if(&self, is_valid: bool, request: Request, reply: Reply) {
        if is_valid {
            return self.references.submit(request, reply);
        }
        let rule = format!("input must not be empty, and each id has 1 to {MAX_ID_BYTES} bytes");
        reply.fail(&Error::refused(Code::INVALID_PARAMS, rule));
    }
}

/// A harness counts on what is declared.
fn require_served(
    declared: &Capabilities,
    router: &Router<Service>,
    downloads: &Downloads,
) -> Result<()> {
    for &capability in capability::ALL.iter().filter(|known| known.is_granted_by(declared)) {
        if let Some(why) = why_unserved(capability, router, downloads) {
            let message = format!("{capability} is declared and not served: {why}");
            return Err(Error::new(ErrorKind::Invalid, message));
        }
    }
    Ok(())
}

fn why_unserved(
    capability: Capability,
    router: &Router<Service>,
    downloads: &Downloads,
) -> Option<String> {
    let methods = capability.methods().filter(|info| info.direction != m::Direction::ToHarness);
    let (served, unserved): (Vec<_>, Vec<_>) =
        methods.map(|info| info.name).partition(|name| router.has_route(name));
    let missing = format!("there is no route for {}", unserved.join(", "));
    match capability {
        Capability::AGENT_TURN_RESUME => Some("an interrupted turn ends as failed".into()),
        Capability::AGENT_INPUT_SKILLS => {
            Some("the sdk neither checks skills nor gives a receipt".into())
        }
        Capability::AGENT_INPUT_BY_REFERENCE if !downloads.is_a_machine() => {
            Some("fetching needs a machine id".into())
        }
        Capability::AGENT_CONTEXT_MAINTENANCE if !unserved.is_empty() => Some(missing),
        _ if served.is_empty() && !unserved.is_empty() => Some(missing),
        _ => None,
    }
}

impl Inbound for Service {
    const ANSWERS_JUNK: bool = false;

    fn receive(&mut self, method: &str, params: &str, reply: Reply) {
        // A request can have waited in the socket while the process was stopped.
        self.enforce_lease();
        if reply.peer().is_closed() {
            return;
        }
        let info = m::find(method).filter(|info| info.direction != m::Direction::ToHarness);
        let needed = info.and_then(|info| info.capability);
        if reply.is_beyond(MAX_INBOUND, usize::MAX) {
            reply.fail(&Error::busy("too many requests in flight"));
        } else if let Some(Err(lacking)) = info.map(|info| reply.peer().check_version(info)) {
            reply.fail(&lacking);
        } else if let Some(needed) =
            needed.filter(|it| !self.uplink.capabilities(|all| it.is_granted_by(all)))
        {
            reply.fail(&Refusal::undeclared(needed).into());
        } else if let Some(unserved) = self.router.serve(self, method, params, reply) {
            unserved.fail(&Refusal::unserved_by_executor(method).into());
        }
    }
}

impl Host for Service {
    fn active_sessions(&self) -> Vec<String> {
        self.turns.active_sessions()
    }

    fn set_peer(&self, peer: Option<Arc<Peer>>) {
        self.delivery.set_peer(peer);
    }

    fn is_busy(&self) -> bool {
        self.turns.has_any() || self.uplink.assigned(|ids| !ids.is_empty())
    }

    fn enforce_lease(&self) {
        if self
            .uplink
            .lease()
            .end_if_over(|peer| peer.close(close::GOING_AWAY, "the lease has ended"))
        {
            self.turns.expire_lease();
        }
    }
}
