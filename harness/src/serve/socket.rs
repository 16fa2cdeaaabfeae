//! One executor's socket, from the upgrade to its close.

use std::sync::Arc;
use std::time::Duration;

use bma_executor_protocol::types::{
    ExecutorRegisterParams, ExecutorRegisterResult, JsonRpcErrorCode as Code, Limits,
};
use bma_executor_rpc::time::{millis, timestamp_in};
use bma_executor_rpc::{Error, ErrorExt, Result, Routes, Socket, close, drive};
use tokio::sync::oneshot;
use tokio::time::timeout;
use tracing::Instrument;

use super::dispatch::{Dispatcher, MAX_IN_FLIGHT};
use super::handlers::{Handlers, Registering, without_details};
use crate::cluster::connection::process_of;
use crate::cluster::redelivery::{keep_looking_for_news, keep_redelivering};
use crate::executor::Executor;

const REGISTER_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) async fn serve(
    socket: Socket,
    handlers: Arc<Handlers>,
    registering: oneshot::Receiver<Registering>,
    routes: Arc<Routes<Executor>>,
) {
    let members = handlers.members();
    let connection = handlers.connection();
    let peer = connection.peer();
    let span = tracing::info_span!("executor", executor_id = ?connection.executor_id());
    let driving = drive(
        socket,
        peer.clone(),
        Dispatcher::new(handlers.clone(), routes),
        Some(members.settings().lease),
    );
    // A task of its own, so that a frame wakes nothing but the driver.
    let driver = tokio::spawn(
        async {
            let last_frames = driving.await;
            last_frames.await;
        }
        .instrument(span.clone()),
    );
    tokio::select! {
        biased;
        () = members.logs().tasks().stopped() => peer.close(close::GOING_AWAY, "the harness is shutting down"),
        () = peer.closed() => {}
        () = Box::pin(attend(&handlers, registering).instrument(span)) => {}
    }
    members.leave(connection);
    let _ = driver.await;
}

/// Registers the executor, and then does what it needs for as long as it is connected.
async fn attend(handlers: &Handlers, registering: oneshot::Receiver<Registering>) {
    let members = handlers.members();
    let connection = handlers.connection();
    let peer = connection.peer();
    let Ok(Ok(Registering { params, reply })) = timeout(REGISTER_TIMEOUT, registering).await else {
        return peer.close(close::POLICY, "executor.register did not come in time");
    };
    if let Err(error) = register(handlers, params).await {
        reply.fail(&error);
        let is_protocol = error.code() == Some(Code::UNSUPPORTED_PROTOCOL);
        let code = if is_protocol { close::UNSUPPORTED_PROTOCOL } else { close::REFUSED };
        return peer.close(code, "registration failed");
    }
    if !members.join(connection, || reply.ok(&greeting(handlers))) {
        return;
    }
    tracing::info!(generation = connection.generation(), "registered");
    handlers.tell_registered();
    let leases = members.leases();
    let upkeep = async {
        tokio::join!(
            leases.review(connection),
            leases.keep(connection),
            leases.keep_delivering_notices(connection),
            keep_redelivering(members, connection),
            keep_looking_for_news(members, connection),
        )
    };
    tokio::select! {
        biased;
        _ = upkeep => {}
        () = handlers.token_expired() => peer.close(close::TOKEN_EXPIRED, "token expired"),
    }
}

async fn register(handlers: &Handlers, params: ExecutorRegisterParams) -> Result<()> {
    let connection = handlers.connection();
    let executor_id = connection.executor_id();
    let resume = params.resume.unwrap_or_default();
    if params.protocol.as_str() != connection.protocol() {
        return Err(Error::refused(
            Code::UNSUPPORTED_PROTOCOL,
            format!("this socket speaks {}", connection.protocol()),
        ));
    }
    if resume.executor_id.is_some_and(|claimed| !claimed.is_empty() && *claimed != **executor_id) {
        return Err(Error::refused(
            Code::FORBIDDEN,
            "resume names an executor that is not the token's",
        ));
    }
    let process = process_of(resume.last_connection_id.as_deref());
    let taken =
        handlers.members().leases().take(executor_id, process).await.map_err(without_details)?;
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

fn greeting(handlers: &Handlers) -> ExecutorRegisterResult {
    let settings = handlers.members().settings();
    let connection = handlers.connection();
    let frame_bytes = i64::try_from(settings.max_frame_bytes).unwrap_or(i64::MAX);
    let request_bytes = i64::try_from(settings.max_request_bytes).unwrap_or(i64::MAX);
    // All but the requests in flight concern tools that an application would serve itself.
    let limits = Limits::new(frame_bytes, 4, MAX_IN_FLIGHT as i64, 1 << 20, 1 << 16, 16);
    ExecutorRegisterResult::new(
        connection.make_id(),
        connection.is_draining(),
        &**connection.executor_id(),
        millis(settings.heartbeat),
        millis(settings.lease),
        request_bytes,
        frame_bytes,
        timestamp_in(Duration::ZERO),
    )
    .with_limits(limits)
    .with_protocol(connection.protocol().into())
}
