//! One executor's socket, from the upgrade to its close.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::timeout;
use tracing::Instrument;

use super::routes::{Guest, Registering, Routes, without_details};
use crate::error::{Error, Result};
use crate::harness::cluster::connection::process_of;
use crate::harness::cluster::redelivery::keep_redelivering;
use crate::harness::ledger::entry::Received;
use crate::protocol::methods::{self as m, Kind, Method};
use crate::protocol::stubs::Refusal;
use crate::protocol::types::{
    ExecutorRegisterParams, ExecutorRegisterResult, JsonRpcErrorCode as Code, Limits,
};
use crate::rpc::{Inbound, Peer, Reply, Socket, close, drive};
use crate::support::{millis, timestamp_in};

const REGISTER_TIMEOUT: Duration = Duration::from_secs(10);
/// Requests that one connection may have in flight, in each direction. Heartbeats are on top.
pub(super) const MAX_IN_FLIGHT: usize = 256;
const MAX_NOTIFICATIONS: usize = 4096;
/// The size of requests that one connection may have waiting, and of notifications likewise.
const MAX_WAITING_BYTES: usize = 64 << 20;

struct Reception(Arc<Guest>, Arc<Routes>);

impl Reception {
    fn objection(&self, method: &str, reply: &Reply) -> Option<Error> {
        let max_calls =
            if reply.kind() == Kind::Request { MAX_IN_FLIGHT } else { MAX_NOTIFICATIONS };
        match method {
            m::ExecutorRegister::NAME | m::ExecutorCapabilitiesUpdate::NAME => None,
            _ if !self.0.connection().is_registered() => {
                Some(Error::refused(Code::INVALID_REQUEST, "register first"))
            }
            m::ExecutorHeartbeat::NAME | m::ExecutorClose::NAME => None,
            _ => reply
                .is_beyond(max_calls, MAX_WAITING_BYTES)
                .then(|| Error::busy("too many requests in flight")),
        }
    }
}

impl Inbound for Reception {
    const ANSWERS_JUNK: bool = true;

    fn receive(&mut self, method: &str, params: &str, reply: Reply) {
        if let Some(objection) = self.objection(method, &reply) {
            reply.fail(&objection);
        } else if let Some(unserved) = self.1.serve(&self.0, method, params, reply) {
            unserved.fail(&Refusal::unserved_by_harness(method).into());
        }
    }

    fn receive_unread(
        &mut self,
        method: &str,
        params: &str,
        reply: impl FnOnce() -> Reply,
    ) -> bool {
        let Some(Ok(event)) = (method == m::SessionEvent::NAME).then(|| Received::parse(params))
        else {
            return false;
        };
        let reply = reply();
        self.0.take_event(self.objection(method, &reply).map_or(Ok(event), Err), reply);
        true
    }
}

pub(super) async fn serve(
    (socket, peer): (Socket, Arc<Peer>),
    (guest, registering): (Arc<Guest>, oneshot::Receiver<Registering>),
    routes: Arc<Routes>,
) {
    let (members, connection) = (guest.members(), guest.connection());
    let span = tracing::info_span!("executor", executor_id = ?connection.executor_id());
    let reception = Reception(guest.clone(), routes);
    let driving = drive(socket, peer.clone(), reception, Some(members.settings().lease));
    // A task of its own, so that a frame wakes nothing but the driver.
    let driver = tokio::spawn(async { driving.await.await }.instrument(span.clone()));
    let attend = async {
        let Ok(Ok((params, reply))) = timeout(REGISTER_TIMEOUT, registering).await else {
            return peer.close(close::POLICY, "executor.register did not come in time");
        };
        if let Err(error) = register(&guest, params).await {
            reply.fail(&error);
            let is_protocol = error.code() == Some(Code::UNSUPPORTED_PROTOCOL);
            let code = if is_protocol { close::UNSUPPORTED_PROTOCOL } else { close::REFUSED };
            return peer.close(code, "registration failed");
        }
        if !members.join(connection, || reply.ok(&greeting(&guest))) {
            return;
        }
        tracing::info!(generation = connection.generation(), "registered");
        guest.tell_registered();
        let leases = members.leases();
        let upkeep = async {
            tokio::join!(
                leases.review(connection),
                leases.keep(connection),
                leases.keep_delivering_notices(connection),
                keep_redelivering(members, connection)
            )
        };
        tokio::select! {
            biased;
            _ = upkeep => {}
            () = guest.token_expired() => peer.close(close::TOKEN_EXPIRED, "token expired"),
        }
    };
    tokio::select! {
        biased;
        () = members.logs().tasks().stopped() => peer.close(close::GOING_AWAY, "the harness is shutting down"),
        () = peer.closed() => {}
        () = Box::pin(attend.instrument(span)) => {}
    }
    members.leave(connection);
    let _ = driver.await;
}

async fn register(guest: &Guest, params: ExecutorRegisterParams) -> Result<()> {
    let (connection, resume) = (guest.connection(), params.resume.unwrap_or_default());
    let (executor_id, protocol) = (connection.executor_id(), connection.protocol());
    if params.protocol.as_str() != protocol {
        return Err(Error::refused(
            Code::UNSUPPORTED_PROTOCOL,
            format!("this socket speaks {protocol}"),
        ));
    } else if resume
        .executor_id
        .is_some_and(|claimed| !claimed.is_empty() && *claimed != **executor_id)
    {
        return Err(Error::refused(
            Code::FORBIDDEN,
            "resume names an executor that is not the token's",
        ));
    }
    let process = process_of(resume.last_connection_id.as_deref());
    let taken =
        guest.members().leases().take(executor_id, process).await.map_err(without_details)?;
    if taken.is_draining {
        connection.drain();
    }
    connection.register(
        taken.generation,
        process,
        params.executor,
        &resume.active_sessions.unwrap_or_default(),
    );
    Ok(())
}

fn greeting(guest: &Guest) -> ExecutorRegisterResult {
    let (settings, connection) = (guest.members().settings(), guest.connection());
    let [frame_bytes, request_bytes] = [settings.max_frame_bytes, settings.max_request_bytes]
        .map(|bytes| i64::try_from(bytes).unwrap_or(i64::MAX));
    // All but the requests in flight concern tools that an application would serve itself.
    let limits = Limits::new(frame_bytes, 4, MAX_IN_FLIGHT as i64, 1 << 20, 1 << 16, 16);
    let (id, executor_id, now) =
        (connection.make_id(), &**connection.executor_id(), timestamp_in(Duration::ZERO));
    let (heartbeat, lease) = (millis(settings.heartbeat), millis(settings.lease));
    ExecutorRegisterResult::new(
        id,
        connection.is_draining(),
        executor_id,
        heartbeat,
        lease,
        request_bytes,
        frame_bytes,
        now,
    )
    .with_limits(limits)
    .with_protocol(connection.protocol().into())
}
