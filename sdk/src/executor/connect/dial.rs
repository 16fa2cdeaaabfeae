//! The executor's HTTP requests: the token exchange, the upgrade and downloads, and their redirects.

use std::time::Duration;

use bma_executor_rpc::time::time_left;
use bma_executor_rpc::{
    BoxStream, Error, ErrorExt, ErrorKind, Link, Result, Role, Socket, close, open_link,
};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::{Body, Bytes, Incoming};
use hyper::header::{self, HeaderName, HeaderValue};
use hyper::{Request, Response, StatusCode, Uri};
use hyper_util::rt::TokioIo;
use jiff::fmt::rfc2822::DateTimeParser;
use tokio_tungstenite::tungstenite::handshake::client::generate_key;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;
use tokio_util::task::AbortOnDropHandle;

use super::network::{Network, offline};
use crate::protocol::types::ProtocolVersion;

const MAX_FRAME_BYTES: usize = 17 << 20;
const MAX_RESPONSE_BYTES: usize = 1 << 20;
const MAX_REDIRECTS: usize = 5;
const MAX_RETRY_AFTER: Duration = Duration::from_secs(15 * 60);
/// What a request over a link is addressed to.
pub(super) const LINK_URL: &str = "http://local/";
const USER_AGENT: &str = concat!(env!("CARGO_PKG_NAME"), "/", env!("CARGO_PKG_VERSION"));

pub(crate) struct Dialer {
    network: Network,
    /// Carries the socket, whatever its URL.
    link: Option<Link>,
    patience: Duration,
}

/// A response, whose connection lives as long as the task.
type Exchanged = (Response<Incoming>, AbortOnDropHandle<()>);

impl Dialer {
    pub(crate) fn new(network: Network, link: Option<Link>, patience: Duration) -> Self {
        Self { network, link, patience }
    }

    /// What carries requests to the harness at this URL, unless the network does.
    pub(super) fn link_for(&self, url: &str) -> Option<Link> {
        self.link.clone().or_else(|| unix_link(url))
    }

    #[cfg(feature = "mcp")]
    pub(super) fn network(&self) -> &Network {
        &self.network
    }

    async fn open(&self, url: &Uri, link: Option<&Link>) -> Result<BoxStream> {
        match link {
            Some(link) => open_link(link).await.map_err(|error| offline("opening the link", error)),
            None => self.network.open(url, self.patience).await,
        }
    }

    pub(crate) async fn in_time<T>(
        &self,
        step: &str,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let late = |_| Err(offline(step, format!("no answer within {:?}", self.patience)));
        tokio::time::timeout(self.patience, work).await.unwrap_or_else(late)
    }

    /// Gives the body of a 200. No other is read, since it may repeat the credential.
    pub(crate) async fn post_json(&self, url: &Uri, secret: &str, json: Vec<u8>) -> Result<Bytes> {
        const STEP: &str = "the token exchange";
        let request = Request::post(url).header(header::CONTENT_TYPE, "application/json");
        let request = request.body(json.into()).map_err(|error| offline(STEP, error))?;
        let (response, _connection) = self.follow(request, secret, None).await?;
        if response.status() != StatusCode::OK {
            return Err(refusal(STEP, &response));
        }
        let body = Limited::new(response.into_body(), MAX_RESPONSE_BYTES).collect().await;
        Ok(body.map_err(|error| offline(STEP, error))?.to_bytes())
    }

    /// Gives the body of a 200, or else the status. A redirect to another origin is followed
    /// without the credential, as for a file that an object store holds.
    pub(super) async fn get(
        &self,
        url: &str,
        secret: &str,
        link: Option<&Link>,
        max_bytes: usize,
    ) -> Result<Result<Vec<u8>, StatusCode>> {
        const STEP: &str = "the download";
        let first = as_http(url)
            .ok_or_else(|| Error::new(ErrorKind::Invalid, "a download's URL is malformed"))?;
        let mut url = first.clone();
        for _ in 0..=MAX_REDIRECTS {
            let mut request = Request::get(&url).header(header::USER_AGENT, USER_AGENT);
            let is_first_origin =
                (url.scheme(), url.authority()) == (first.scheme(), first.authority());
            if is_first_origin && !secret.is_empty() {
                request = request.header(header::AUTHORIZATION, bearer(secret)?);
            }
            let request = request.body(Full::default()).map_err(|error| offline(STEP, error))?;
            let stream = self.open(&url, link.filter(|_| is_first_origin)).await?;
            let (response, _connection) = send(stream, request).await?;
            let status = response.status();
            if let Some(location) =
                header_of(&response, header::LOCATION).filter(|_| status.is_redirection())
            {
                url = located(&url, location)?;
                continue;
            } else if status != StatusCode::OK {
                return Ok(Err(status));
            }
            let body = read_body(response.into_body(), max_bytes)
                .await
                .map_err(|error| offline(STEP, error))?;
            return Ok(body.ok_or(StatusCode::PAYLOAD_TOO_LARGE));
        }
        Err(offline(STEP, "it was redirected too often"))
    }

    /// Also gives the subprotocol that was agreed.
    pub(crate) async fn websocket(
        &self,
        url: &str,
        secret: &str,
        versions: &[ProtocolVersion],
    ) -> Result<(Socket, ProtocolVersion)> {
        const STEP: &str = "the upgrade";
        let offered: Vec<_> = versions.iter().map(ProtocolVersion::as_str).collect();
        let link = self.link_for(url);
        let url = match &link {
            Some(_) => Some(Uri::from_static(LINK_URL)),
            None => url.starts_with("ws").then(|| as_http(url)).flatten(),
        };
        let key = generate_key();
        let request = Request::get(url.ok_or_else(bad_url)?)
            .header(header::CONNECTION, "Upgrade")
            .header(header::UPGRADE, "websocket")
            .header(header::SEC_WEBSOCKET_VERSION, "13")
            .header(header::SEC_WEBSOCKET_KEY, &key)
            .header(header::SEC_WEBSOCKET_PROTOCOL, offered.join(", "));
        let request = request.body(Full::default()).map_err(|_| bad_url())?;
        let (response, _connection) = self.follow(request, secret, link.as_ref()).await?;
        let proof = derive_accept_key(key.as_bytes());
        if response.status() != StatusCode::SWITCHING_PROTOCOLS
            || header_of(&response, header::SEC_WEBSOCKET_ACCEPT) != Some(&proof)
        {
            return Err(refusal(STEP, &response));
        }
        let chosen = header_of(&response, header::SEC_WEBSOCKET_PROTOCOL);
        let agreed = versions.iter().find(|it| chosen == Some(it.as_str())).cloned();
        let upgraded = hyper::upgrade::on(response).await.map_err(|e| offline(STEP, e))?;
        let parts = upgraded.downcast::<TokioIo<BoxStream>>();
        let parts = parts.map_err(|_| offline(STEP, "the stream was not handed back"))?;
        let stream = parts.io.into_inner();
        let unread = parts.read_buf.into();
        let socket = Socket::new(stream, unread, Role::Client, MAX_FRAME_BYTES).await;
        if let Some(protocol) = agreed {
            return Ok((socket, protocol));
        }
        let _ = tokio::time::timeout(Duration::from_secs(1), socket.close(close::POLICY, "")).await;
        Err(Error::new(
            ErrorKind::Protocol,
            format!("the harness does not speak {}", offered.join(" or ")),
        ))
    }

    /// Sends the request, and again wherever a 307 or a 308 points.
    async fn follow(
        &self,
        mut request: Request<Full<Bytes>>,
        secret: &str,
        link: Option<&Link>,
    ) -> Result<Exchanged> {
        request.headers_mut().insert(header::USER_AGENT, HeaderValue::from_static(USER_AGENT));
        if !secret.is_empty() {
            request.headers_mut().insert(header::AUTHORIZATION, bearer(secret)?);
        }
        for _ in 0..=MAX_REDIRECTS {
            let stream = self.open(request.uri(), link).await?;
            let (response, connection) = send(stream, request.clone()).await?;
            let is_redirect = [StatusCode::TEMPORARY_REDIRECT, StatusCode::PERMANENT_REDIRECT]
                .contains(&response.status());
            match header_of(&response, header::LOCATION).filter(|_| is_redirect) {
                Some(location) => *request.uri_mut() = redirected(request.uri(), location)?,
                None => return Ok((response, connection)),
            }
        }
        Err(offline("the HTTP request", "it was redirected too often"))
    }
}

/// Gives `None` as soon as it is known to have more than `max_bytes`.
async fn read_body(mut body: Incoming, max_bytes: usize) -> hyper::Result<Option<Vec<u8>>> {
    let Some(announced) =
        usize::try_from(body.size_hint().lower()).ok().filter(|it| *it <= max_bytes)
    else {
        return Ok(None);
    };
    let mut bytes = Vec::with_capacity(announced);
    while let Some(frame) = body.frame().await {
        bytes.extend_from_slice(&frame?.into_data().unwrap_or_default());
        if bytes.len() > max_bytes {
            return Ok(None);
        }
    }
    Ok(Some(bytes))
}

fn unix_link(url: &str) -> Option<Link> {
    #[cfg(unix)]
    if let Some(path) = url.strip_prefix("unix://").map(str::to_owned) {
        return Some(Link::new(move || tokio::net::UnixStream::connect(path.clone())));
    }
    None
}

fn as_http(url: &str) -> Option<Uri> {
    let url = url.strip_prefix("ws").map_or_else(|| url.to_owned(), |rest| format!("http{rest}"));
    url.parse().ok().filter(|url: &Uri| matches!(url.scheme_str(), Some("http" | "https")))
}

/// Where a redirect leads, which is never out of TLS.
fn located(from: &Uri, location: &str) -> Result<Uri> {
    let scheme = from.scheme_str().unwrap_or_default();
    let authority = host_and_port(from);
    let to = match location.strip_prefix('/') {
        Some(rest) if rest.starts_with('/') => as_http(&format!("{scheme}:{location}")),
        Some(_) => as_http(&format!("{scheme}://{authority}{location}")),
        None => as_http(location),
    };
    let to = to.ok_or_else(|| offline("a redirect", "it names no URL or absolute path"))?;
    if scheme == "http" || to.scheme_str() == Some("https") { Ok(to) } else { Err(untrusted(&to)) }
}

/// The credential goes along, so this redirect may not change the host either.
fn redirected(from: &Uri, location: &str) -> Result<Uri> {
    let to = located(from, location)?;
    let is_same_host = from.host().zip(to.host()).is_some_and(|(a, b)| a.eq_ignore_ascii_case(b));
    if is_same_host { Ok(to) } else { Err(untrusted(&to)) }
}

fn untrusted(to: &Uri) -> Error {
    let scheme = to.scheme_str().unwrap_or_default();
    let host = to.host().unwrap_or_default();
    offline("a redirect", format!("it leads to {scheme}://{host}; set that URL if you trust it"))
}

fn host_and_port(url: &Uri) -> &str {
    url.authority().and_then(|authority| authority.as_str().rsplit('@').next()).unwrap_or_default()
}

async fn send(stream: BoxStream, mut request: Request<Full<Bytes>>) -> Result<Exchanged> {
    let url = request.uri().clone();
    if let Ok(host) = host_and_port(&url).parse() {
        request.headers_mut().insert(header::HOST, host);
    }
    let query = url.query().map(|query| format!("?{query}")).unwrap_or_default();
    *request.uri_mut() = format!("{}{query}", url.path()).parse().unwrap_or_default();

    let failed = |error: hyper::Error| offline("the HTTP request", error);
    let handshake = hyper::client::conn::http1::Builder::new()
        .title_case_headers(true)
        .handshake(TokioIo::new(stream));
    let (mut sender, connection) = handshake.await.map_err(failed)?;
    let connection = tokio::spawn(async { drop(connection.with_upgrades().await) });
    let connection = AbortOnDropHandle::new(connection);
    Ok((sender.send_request(request).await.map_err(failed)?, connection))
}

fn header_of(response: &Response<Incoming>, name: HeaderName) -> Option<&str> {
    response.headers().get(name)?.to_str().ok()
}

fn refusal(step: &str, response: &Response<Incoming>) -> Error {
    let error = offline(step, format!("HTTP {}", response.status()));
    if [StatusCode::UNAUTHORIZED, StatusCode::FORBIDDEN].contains(&response.status()) {
        return error.with_kind(ErrorKind::Unauthorized);
    }
    let wait = header_of(response, header::RETRY_AFTER).and_then(read_retry_after);
    error.with_retry_after(wait.unwrap_or_default().min(MAX_RETRY_AFTER))
}

/// It is a number of seconds, or a date.
fn read_retry_after(value: &str) -> Option<Duration> {
    match value.parse() {
        Ok(seconds) => Some(Duration::from_secs(seconds)),
        Err(_) => DateTimeParser::new().parse_timestamp(value).ok().map(time_left),
    }
}

pub(crate) fn bearer(secret: &str) -> Result<HeaderValue> {
    let unfit = || Error::new(ErrorKind::Invalid, "a key or token must be printable ASCII");
    let mut value = HeaderValue::try_from(format!("Bearer {secret}")).map_err(|_| unfit())?;
    value.set_sensitive(true);
    secret.is_ascii().then_some(value).ok_or_else(unfit)
}

pub(super) fn path_segment(id: &str) -> impl std::fmt::Display {
    const RESERVED: &percent_encoding::AsciiSet =
        &percent_encoding::NON_ALPHANUMERIC.remove(b'_').remove(b'-');
    percent_encoding::utf8_percent_encode(id, RESERVED)
}

/// The URL is not quoted: it may hold a credential.
fn bad_url() -> Error {
    Error::new(ErrorKind::Invalid, "the harness's URL must start with ws://, wss:// or unix://")
}

#[test]
fn a_redirect_stays_on_its_host_and_in_tls() {
    let from = Uri::from_static("https://h:1/a");
    for (location, to) in [
        ("/b?c", Some("https://h:1/b?c")),
        ("wss://H/b", Some("https://H/b")),
        ("http://h/b", None),
        ("//other/b", None),
        ("https://h@other/b", None),
    ] {
        let found = redirected(&from, location).ok().map(|url| url.to_string());
        assert_eq!(found.as_deref(), to, "{location}");
    }
}
