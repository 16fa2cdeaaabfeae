//! The ways in: listeners, accepted streams and in-process links, each through the upgrade.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, ToSocketAddrs};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{sleep, timeout};
use tungstenite::handshake::machine::TryParse;
use tungstenite::handshake::server::{Request, Response, create_response, write_response};
use tungstenite::http::header::{AUTHORIZATION, CONTENT_LENGTH, SEC_WEBSOCKET_PROTOCOL};
use tungstenite::http::{HeaderValue, StatusCode};

use super::hub::{Hub, stopped};
use super::{Harness, Identity};
use crate::link::BoxStream;
use crate::protocol::methods::PROTOCOLS;
use crate::protocol::types::{ChannelScope, ProtocolVersion};
use crate::rpc::{Role, Socket};
use crate::support::is_valid_id;
use crate::{Error, ErrorKind, Link, Result};

pub(super) const UPGRADE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_UPGRADE_BYTES: usize = 16 << 10;
/// The rest after a failed `accept`, which usually means that file descriptors ran out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// Streams that have not got through the upgrade. Each holds a file descriptor, and the store
/// needs those too.
pub(super) const LOBBY_PLACES: usize = 128;
/// How long a stream may keep its place without sending its request, while all are taken.
const CROWDED_TIMEOUT: Duration = Duration::from_millis(500);
const PAIR_BUFFER_BYTES: usize = 256 << 10;

impl Harness {
    /// Binds a TCP address, serves it until [`Self::shutdown`], and gives the `ws://` URL to dial.
    /// Port 0 picks a free one. There is no TLS: see [`Self::accept`]. Cancel safe.
    ///
    /// # Errors
    /// [`ErrorKind::Invalid`] if the address cannot be bound, or there is no token or
    /// authenticator.
    pub async fn listen(&self, address: impl ToSocketAddrs) -> Result<String> {
        let failed = |error| Error::new(ErrorKind::Invalid, format!("cannot listen: {error}"));
        let listener = TcpListener::bind(address).await.map_err(failed)?;
        let url = format!("ws://{}", listener.local_addr().map_err(failed)?);
        self.serve(listener).map(|()| url)
    }

    /// Serves a TCP listener in the background, until [`Self::shutdown`].
    ///
    /// # Errors
    /// [`ErrorKind::Invalid`] if there is no token or authenticator.
    pub fn serve(&self, listener: TcpListener) -> Result<()> {
        self.serve_streams(listener, |listener| {
            Box::pin(async {
                let (stream, _) = listener.accept().await?;
                let _ = stream.set_nodelay(true);
                Ok(Box::new(stream) as BoxStream)
            })
        })
    }

    /// Serves a Unix listener in the background, until [`Self::shutdown`].
    ///
    /// # Errors
    /// [`ErrorKind::Invalid`] if there is no token or authenticator.
    #[cfg(unix)]
    pub fn serve_unix(&self, listener: tokio::net::UnixListener) -> Result<()> {
        self.serve_streams(listener, |listener| {
            Box::pin(async { Ok(Box::new(listener.accept().await?.0) as BoxStream) })
        })
    }

    fn serve_streams<L: Send + Sync + 'static>(
        &self,
        listener: L,
        accept: fn(&L) -> futures_util::future::BoxFuture<'_, io::Result<BoxStream>>,
    ) -> Result<()> {
        self.0.gate.require_a_way_in()?;
        self.0.start_upkeep();
        let hub = self.0.clone();
        self.0.spawn(async move {
            loop {
                let place = hub.lobby.clone().acquire_owned().await.ok();
                match accept(&listener).await {
                    Ok(stream) => drop(tokio::spawn(hub.clone().serve_stream(stream, None, place))),
                    Err(error) => {
                        tracing::warn!(%error, "accept failed");
                        sleep(ACCEPT_PAUSE).await;
                    }
                }
            }
        });
        Ok(())
    }

    /// Serves one stream that you have accepted, such as after a TLS handshake, until it closes.
    ///
    /// # Errors
    /// [`ErrorKind::Invalid`] if there is no token or authenticator, and [`ErrorKind::Refused`] if
    /// the stream did not get through the upgrade.
    ///
    /// # Cancel safety
    /// Once upgraded, the connection outlives a dropped call.
    pub async fn accept(
        &self,
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    ) -> Result<()> {
        self.0.gate.require_a_way_in()?;
        let place = self.0.lobby.clone().acquire_owned().await.ok();
        self.0.clone().serve_stream(Box::new(stream), None, place).await
    }

    /// A link inside this process, whose other end is taken to be `executor_id` with no token.
    #[must_use]
    pub fn pair(&self, executor_id: &str) -> Link {
        let (hub, identity) = (self.0.clone(), Identity::new(executor_id));
        Link::new(move || {
            let (ours, theirs) = tokio::io::duplex(PAIR_BUFFER_BYTES);
            let serving = hub.clone().serve_stream(Box::new(ours), Some(identity.clone()), None);
            async {
                tokio::spawn(serving);
                Ok(theirs)
            }
        })
    }
}

pub(super) struct Admitted {
    pub(super) response: Response,
    pub(super) identity: Identity,
    pub(super) protocol: ProtocolVersion,
}

impl Hub {
    async fn serve_stream(
        self: Arc<Self>,
        mut stream: BoxStream,
        known: Option<Identity>,
        place: Option<OwnedSemaphorePermit>,
    ) -> Result<()> {
        if self.on_stop.is_cancelled() {
            return Err(stopped());
        }
        let upgraded = timeout(UPGRADE_TIMEOUT, Box::pin(self.upgrade(&mut stream, known))).await;
        drop(place);
        let (admitted, unread) =
            upgraded.unwrap_or_else(|late| Err(late.into())).map_err(|error| {
                Error::new(ErrorKind::Refused, format!("the upgrade failed: {error}"))
            })?;
        let _ =
            tokio::spawn(self.serve_upgraded(stream, unread, admitted.identity, admitted.protocol))
                .await;
        Ok(())
    }

    pub(super) async fn serve_upgraded(
        self: Arc<Self>,
        stream: BoxStream,
        unread: Vec<u8>,
        identity: Identity,
        protocol: ProtocolVersion,
    ) {
        let socket = Socket::new(stream, unread, Role::Server, self.settings.max_frame_bytes);
        self.serve_socket(socket, identity, protocol).await;
    }

    /// tungstenite's own handshake cannot wait for an authenticator.
    async fn upgrade(
        &self,
        stream: &mut BoxStream,
        known: Option<Identity>,
    ) -> io::Result<(Admitted, Vec<u8>)> {
        let mut bytes = Vec::with_capacity(1024);
        let mut crowded_out = std::pin::pin!(async {
            sleep(CROWDED_TIMEOUT).await;
            while self.lobby.available_permits() > 0 {
                sleep(CROWDED_TIMEOUT).await;
            }
        });
        let verdict = loop {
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
                    break self.judge_upgrade(&request, known).await;
                }
                Ok(None) if bytes.len() <= MAX_UPGRADE_BYTES => {}
                Ok(_) => break Err(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE),
                Err(_) => break Err(StatusCode::BAD_REQUEST),
            }
        };
        let mut answer = Vec::new();
        match &verdict {
            Ok(admitted) => write_response(&mut answer, &admitted.response),
            Err(status) => write_response(&mut answer, &refusal(*status)),
        }
        .map_err(io::Error::other)?;
        stream.write_all(&answer).await?;
        stream.flush().await?;
        Ok((verdict.map_err(|status| io::Error::other(format!("HTTP {status}")))?, bytes))
    }

    pub(super) async fn judge_upgrade(
        &self,
        request: &Request,
        known: Option<Identity>,
    ) -> Result<Admitted, StatusCode> {
        let mut response = create_response(request).map_err(|_| StatusCode::BAD_REQUEST)?;
        let values = |name| request.headers().get_all(name).iter().filter_map(|v| v.to_str().ok());
        let bearer = values(AUTHORIZATION).filter_map(|value| value.split_once(' ')).next();
        let token = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        let identity = match known {
            Some(identity) => Ok(identity),
            None => self.gate.admit(token.map_or("", |(_, token)| token.trim())).await,
        };
        let identity = match identity {
            Ok(identity) if is_valid_id(&identity.executor_id) && !self.on_stop.is_cancelled() => {
                identity
            }
            Err(error) if error.kind() == ErrorKind::Unauthorized => {
                return Err(StatusCode::UNAUTHORIZED);
            }
            _ => return Err(StatusCode::SERVICE_UNAVAILABLE),
        };
        let query = request.uri().query().unwrap_or_default();
        let mut channels = query.split('&').filter_map(|pair| pair.strip_prefix("channel="));
        let is_offered = |name: &str| {
            values(SEC_WEBSOCKET_PROTOCOL)
                .flat_map(|list| list.split(','))
                .any(|one| one.trim() == name)
        };
        let newest = PROTOCOLS.iter().rev().find(|name| is_offered(name));
        let is_control = channels.all(|channel| channel == ChannelScope::Control.as_str());
        let name = *newest.filter(|_| is_control).ok_or(StatusCode::BAD_REQUEST)?;
        response.headers_mut().insert(SEC_WEBSOCKET_PROTOCOL, HeaderValue::from_static(name));
        Ok(Admitted { response, identity, protocol: name.into() })
    }
}

pub(super) fn refusal(status: StatusCode) -> Response {
    let mut response = Response::default();
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_LENGTH, 0.into());
    response
}
