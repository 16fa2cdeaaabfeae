//! The ways in: listeners, accepted streams and in-process links, each with one HTTP request, for the
//! upgrade or for a file.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bma_executor_protocol::methods::PROTOCOLS;
use bma_executor_protocol::types::ChannelScope;
use bma_executor_rpc::ids::is_valid_id;
use bma_executor_rpc::{
    BoxStream, Error, ErrorExt, ErrorKind, Link, Peer, Result, Role, Routes, Socket,
};
use futures_util::TryStreamExt;
use futures_util::future::BoxFuture;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{sleep, timeout};
use tokio_tungstenite::tungstenite::handshake::machine::TryParse;
use tokio_tungstenite::tungstenite::handshake::server::{
    Request, Response, create_response, write_response,
};
use tokio_tungstenite::tungstenite::http::header::{
    AUTHORIZATION, CONNECTION, CONTENT_LENGTH, SEC_WEBSOCKET_PROTOCOL,
};
use tokio_tungstenite::tungstenite::http::{self, HeaderValue, StatusCode};

use super::dispatch::MAX_IN_FLIGHT;
use super::downloads::{Chunks, FileRoute};
use super::gate::{Gate, Identity};
use super::handlers::Handlers;
use super::socket;
use crate::cluster::connection::Connection;
use crate::cluster::members::Members;
use crate::executor::Executor;
use crate::platform::Hooks;
use crate::tasks::Tasks;

const UPGRADE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_UPGRADE_BYTES: usize = 16 << 10;
/// The rest after a failed `accept`, which usually means that file descriptors ran out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// Streams that have not got through the upgrade. Each holds a file descriptor, and the store
/// needs those too.
const LOBBY_PLACES: usize = 128;
/// How long a stream may keep its place without sending its request, while all are taken.
const CROWDED_TIMEOUT: Duration = Duration::from_millis(500);
const PAIR_BUFFER_BYTES: usize = 256 << 10;

pub(crate) struct Server {
    members: Arc<Members>,
    gate: Arc<Gate>,
    hooks: Arc<dyn Hooks>,
    routes: Arc<Routes<Executor>>,
    lobby: Arc<Semaphore>,
}

/// What a request that is not refused gets.
enum Granted {
    Upgrade(Admitted),
    File(http::Response<Chunks>),
}

struct Admitted {
    response: Response,
    identity: Identity,
    protocol: &'static str,
}

impl Server {
    pub(crate) fn new(
        members: Arc<Members>,
        gate: Gate,
        hooks: Arc<dyn Hooks>,
        routes: Routes<Executor>,
    ) -> Self {
        let lobby = Arc::new(Semaphore::new(LOBBY_PLACES));
        Self { members, gate: gate.into(), hooks, routes: routes.into(), lobby }
    }

    pub(crate) fn members(&self) -> &Arc<Members> {
        &self.members
    }

    fn tasks(&self) -> &Tasks {
        self.members.logs().tasks()
    }

    pub(crate) fn listen<L: Send + Sync + 'static>(
        self: &Arc<Self>,
        listener: L,
        accept: fn(&L) -> BoxFuture<'_, io::Result<BoxStream>>,
    ) -> Result<()> {
        self.gate.require_a_way_in()?;
        let server = self.clone();
        self.tasks().spawn(async move {
            loop {
                let place = server.lobby.clone().acquire_owned().await.ok();
                match accept(&listener).await {
                    Ok(stream) => {
                        tokio::spawn(server.clone().serve(stream, None, place));
                    }
                    Err(error) => {
                        tracing::warn!(%error, "accept failed");
                        sleep(ACCEPT_PAUSE).await;
                    }
                }
            }
        });
        Ok(())
    }

    pub(crate) async fn accept(self: Arc<Self>, stream: BoxStream) -> Result<()> {
        self.gate.require_a_way_in()?;
        let place = self.lobby.clone().acquire_owned().await.ok();
        self.serve(stream, None, place).await
    }

    pub(crate) fn pair(self: Arc<Self>, identity: Identity) -> Link {
        Link::new(move || {
            let (ours, theirs) = tokio::io::duplex(PAIR_BUFFER_BYTES);
            let serving = self.clone().serve(Box::new(ours), Some(identity.clone()), None);
            async {
                tokio::spawn(serving);
                Ok(theirs)
            }
        })
    }

    #[cfg(feature = "axum08")]
    pub(crate) fn axum_route<S: Clone + Send + Sync + 'static>(
        self: Arc<Self>,
    ) -> Result<axum::routing::MethodRouter<S>> {
        self.gate.require_a_way_in()?;
        self.tasks().start_waiting();
        Ok(axum::routing::get(async move |mut request: axum::extract::Request| {
            let upgrading = hyper::upgrade::on(&mut request);
            let request = request.map(drop);
            let verdict = timeout(UPGRADE_TIMEOUT, self.judge(&request, None)).await;
            let response = match verdict.unwrap_or(Err(StatusCode::SERVICE_UNAVAILABLE)) {
                Ok(Granted::File(file)) => return file.map(axum::body::Body::from_stream),
                Ok(Granted::Upgrade(admitted)) => {
                    let response = admitted.response.clone();
                    tokio::spawn(async move {
                        let stream = Box::new(hyper_util::rt::TokioIo::new(upgrading.await?));
                        self.attend(stream, Vec::new(), &admitted).await;
                        hyper::Result::Ok(())
                    });
                    response
                }
                Err(status) => refusal(status),
            };
            response.map(|()| axum::body::Body::empty())
        }))
    }

    async fn serve(
        self: Arc<Self>,
        mut stream: BoxStream,
        known: Option<Identity>,
        place: Option<OwnedSemaphorePermit>,
    ) -> Result<()> {
        self.tasks().check_running()?;
        let answered = timeout(UPGRADE_TIMEOUT, Box::pin(self.answer(&mut stream, known))).await;
        drop(place);
        let failed = |error| Error::caused(ErrorKind::Refused, "the request failed", error);
        match answered.unwrap_or_else(|late| Err(late.into())).map_err(failed)? {
            (Granted::Upgrade(admitted), unread) => {
                // In a task, so that the connection outlives a dropped call.
                let _ =
                    tokio::spawn(async move { self.attend(stream, unread, &admitted).await }).await;
                Ok(())
            }
            (Granted::File(file), _) => {
                Box::pin(self.send_body(file.into_body(), stream)).await.map_err(failed)
            }
        }
    }

    async fn send_body(&self, mut chunks: Chunks, mut stream: BoxStream) -> io::Result<()> {
        let patience = self.members.settings().request_timeout;
        while let Some(chunk) = chunks.try_next().await.map_err(io::Error::other)? {
            timeout(patience, stream.write_all(&chunk)).await??;
        }
        timeout(patience, stream.shutdown()).await?
    }

    async fn attend(&self, stream: BoxStream, unread: Vec<u8>, admitted: &Admitted) {
        self.tasks().start_waiting();
        let settings = self.members.settings();
        let socket = Socket::new(stream, unread, Role::Server, settings.max_frame_bytes).await;
        let peer = Peer::new("h_", settings.request_timeout, MAX_IN_FLIGHT);
        peer.count_refusals_in(self.members.refusals());
        let connection = Connection::new(
            admitted.identity.executor_id().clone(),
            peer,
            admitted.protocol,
            settings.lease,
        );
        let (handlers, registering) = Handlers::new(
            connection.into(),
            self.members.clone(),
            self.gate.clone(),
            self.hooks.clone(),
            admitted.identity.lifetime(),
        );
        socket::serve(socket, handlers, registering, self.routes.clone()).await;
    }

    /// Reads the request, and writes the head of its answer. tungstenite's own handshake cannot wait for an
    /// authenticator.
    async fn answer(
        &self,
        stream: &mut BoxStream,
        known: Option<Identity>,
    ) -> io::Result<(Granted, Vec<u8>)> {
        let mut bytes = Vec::with_capacity(1024);
        let mut crowded_out = std::pin::pin!(async {
            sleep(CROWDED_TIMEOUT).await;
            while self.lobby.available_permits() > 0 {
                sleep(CROWDED_TIMEOUT).await;
            }
        });
        let mut verdict = loop {
            let count = tokio::select! {
                biased;
                count = stream.read_buf(&mut bytes) => count?,
                () = &mut crowded_out => return Err(io::ErrorKind::TimedOut.into()),
            };
            if count == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            match Request::try_parse(&bytes) {
                Ok(Some((length, request))) if length <= MAX_UPGRADE_BYTES => {
                    bytes.drain(..length);
                    break self.judge(&request, known).await;
                }
                Ok(None) if bytes.len() <= MAX_UPGRADE_BYTES => {}
                Ok(_) => break Err(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE),
                Err(_) => break Err(StatusCode::BAD_REQUEST),
            }
        };
        let mut answer = Vec::new();
        match &mut verdict {
            Ok(Granted::Upgrade(admitted)) => write_response(&mut answer, &admitted.response),
            Ok(Granted::File(file)) => {
                file.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
                write_response(&mut answer, file)
            }
            Err(status) => write_response(&mut answer, &refusal(*status)),
        }
        .map_err(io::Error::other)?;
        stream.write_all(&answer).await?;
        stream.flush().await?;
        Ok((verdict.map_err(|status| io::Error::other(format!("HTTP {status}")))?, bytes))
    }

    async fn judge(
        &self,
        request: &Request,
        known: Option<Identity>,
    ) -> Result<Granted, StatusCode> {
        let verdict = match FileRoute::parse(request.uri().path()) {
            Some(route) => self.find_file(route, request, known).await.map(Granted::File),
            None => self.admit(request, known).await.map(Granted::Upgrade),
        };
        verdict.inspect_err(|_| self.members.refusals().add_one())
    }

    async fn identify(
        &self,
        request: &Request,
        known: Option<Identity>,
    ) -> Result<Identity, StatusCode> {
        let bearer = header_values(request, AUTHORIZATION).find_map(|value| value.split_once(' '));
        let token = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        let identity = match known {
            Some(identity) => Ok(identity),
            None => self.gate.admit(token.map_or("", |(_, token)| token.trim())).await,
        };
        match identity {
            Ok(identity)
                if is_valid_id(identity.executor_id()) && self.tasks().check_running().is_ok() =>
            {
                Ok(identity)
            }
            Err(error) if error.kind() == ErrorKind::Unauthorized => Err(StatusCode::UNAUTHORIZED),
            _ => Err(StatusCode::SERVICE_UNAVAILABLE),
        }
    }

    async fn find_file(
        &self,
        route: FileRoute,
        request: &Request,
        known: Option<Identity>,
    ) -> Result<http::Response<Chunks>, StatusCode> {
        let caller = self.identify(request, known).await?;
        route.answer(caller.executor_id(), self.members.logs()).await
    }

    async fn admit(
        &self,
        request: &Request,
        known: Option<Identity>,
    ) -> Result<Admitted, StatusCode> {
        let mut response = create_response(request).map_err(|_| StatusCode::BAD_REQUEST)?;
        let identity = self.identify(request, known).await?;
        let query = request.uri().query().unwrap_or_default();
        let mut channels = query.split('&').filter_map(|pair| pair.strip_prefix("channel="));
        let is_offered = |name: &str| {
            header_values(request, SEC_WEBSOCKET_PROTOCOL)
                .flat_map(|list| list.split(','))
                .any(|one| one.trim() == name)
        };
        let newest = PROTOCOLS.iter().rev().find(|name| is_offered(name));
        let is_control = channels.all(|channel| channel == ChannelScope::Control.as_str());
        let name = *newest.filter(|_| is_control).ok_or(StatusCode::BAD_REQUEST)?;
        response.headers_mut().insert(SEC_WEBSOCKET_PROTOCOL, HeaderValue::from_static(name));
        Ok(Admitted { response, identity, protocol: name })
    }
}

fn header_values(request: &Request, name: http::HeaderName) -> impl Iterator<Item = &str> {
    request.headers().get_all(name).iter().filter_map(|value| value.to_str().ok())
}

fn refusal(status: StatusCode) -> Response {
    let mut response = Response::default();
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_LENGTH, 0.into());
    response
}
