//! From a URL to a stream, for the token exchange and the socket alike: proxy, TCP, TLS, upgrade.

use std::fmt::Display;
use std::sync::{Arc, OnceLock};

use http_body_util::Full;
use hyper::body::{Bytes, Incoming};
use hyper::header::{
    AUTHORIZATION, HOST, HeaderValue, PROXY_AUTHORIZATION, SEC_WEBSOCKET_ACCEPT, SEC_WEBSOCKET_KEY,
    SEC_WEBSOCKET_PROTOCOL,
};
use hyper::{Request, Response, StatusCode, Uri};
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName};
use tokio_rustls::rustls::{ClientConfig, RootCertStore, crypto};
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;
use tokio_tungstenite::tungstenite::protocol::{CloseFrame, Role};

use super::token::Token;
use crate::link::BoxStream;
use crate::protocol::types::ProtocolVersion;
use crate::rpc::{Socket, close, socket_config};
use crate::support::OwnedTask;
use crate::{Error, ErrorKind, Link, Result};

pub(super) const PROTOCOL: ProtocolVersion = ProtocolVersion::BmaExecutorV11;
/// The URL asked for over a stream that has none.
pub(super) const LOCAL_URL: &str = "ws://local/";
const MAX_FRAME_BYTES: usize = 17 << 20;

type HttpRequest = Request<Full<Bytes>>;

pub(super) struct Dialer {
    pub(super) link: Option<Link>,
    pub(super) proxies: Matcher,
    private_roots: RootCertStore,
    /// Built on first use: the system's roots cost more memory than all the rest.
    tls: OnceLock<Result<TlsConnector>>,
}

/// A host to reach, whatever the scheme calls it.
struct Target<'a> {
    host: &'a str,
    port: u16,
    is_secure: bool,
}

impl<'a> Target<'a> {
    fn of(url: &'a Uri) -> Result<Self> {
        let is_secure = match url.scheme_str() {
            Some("https" | "wss") => true,
            Some("http" | "ws") => false,
            _ => return Err(bad_url()),
        };
        let port = url.port_u16().unwrap_or(if is_secure { 443 } else { 80 });
        Ok(Self { host: url.host().ok_or_else(bad_url)?, port, is_secure })
    }

    fn authority(&self) -> String {
        format!("{}:{}", self.host, self.port)
    }

    fn bare_host(&self) -> &str {
        self.host.trim_matches(['[', ']'])
    }
}

impl Dialer {
    pub(super) fn new() -> Self {
        let (proxies, private_roots) = (Matcher::from_env(), RootCertStore::empty());
        Self { link: None, proxies, private_roots, tls: OnceLock::new() }
    }

    pub(super) fn trust(&mut self, pem: &[u8]) -> Result<()> {
        let pem = pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(pem);
        let certificates = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>();
        match self.private_roots.add_parsable_certificates(certificates.unwrap_or_default()) {
            (1.., 0) => Ok(()),
            _ => Err(Error::new(ErrorKind::Invalid, "the CA is not a list of PEM certificates")),
        }
    }

    pub(super) async fn websocket(&self, token: &Token) -> Result<Socket> {
        let (stream, url): (BoxStream, Uri) = match (&self.link, token.url.strip_prefix("unix://"))
        {
            (Some(link), _) => {
                let stream = link.0().await.map_err(|error| offline("opening the link", &error))?;
                (stream, Uri::from_static(LOCAL_URL))
            }
            #[cfg(unix)]
            (None, Some(path)) => {
                let stream = tokio::net::UnixStream::connect(path).await;
                let stream =
                    stream.map_err(|e| offline(format_args!("connecting to {path}"), &e))?;
                (Box::new(stream), Uri::from_static(LOCAL_URL))
            }
            _ => {
                let url: Uri = token.url.parse().map_err(|_| bad_url())?;
                if !matches!(url.scheme_str(), Some("ws" | "wss")) {
                    return Err(bad_url());
                }
                (self.open(&Target::of(&url)?).await?, url)
            }
        };
        upgrade(stream, url, &token.secret).await
    }

    /// One request on a connection of its own, which lives as long as the returned task.
    pub(super) async fn http(
        &self,
        mut request: HttpRequest,
    ) -> Result<(Response<Incoming>, OwnedTask<()>)> {
        let url = request.uri().clone();
        let target = Target::of(&url)?;
        let host = url.authority().and_then(|authority| authority.as_str().parse().ok());
        request.headers_mut().extend(host.map(|host| (HOST, host)));
        *request.uri_mut() = origin_form(&url);
        send(self.open(&target).await?, request).await
    }

    async fn open(&self, target: &Target<'_>) -> Result<BoxStream> {
        let scheme = if target.is_secure { "https" } else { "http" };
        let as_http =
            format!("{scheme}://{}", target.authority()).parse().map_err(|_| bad_url())?;
        let stream = match self.proxies.intercept(&as_http) {
            Some(proxy) => self.tunnel(&proxy, target).await?,
            None => tcp(target).await?,
        };
        self.secure(stream, target).await
    }

    async fn tunnel(&self, proxy: &Intercept, target: &Target<'_>) -> Result<BoxStream> {
        let via = Target::of(proxy.uri())
            .map_err(|_| Error::new(ErrorKind::Invalid, "the proxy must be http:// or https://"))?;
        let stream = self.secure(tcp(&via).await?, &via).await?;
        let mut request = Request::connect(target.authority()).header(HOST, target.authority());
        if let Some(credentials) = proxy.basic_auth() {
            request = request.header(PROXY_AUTHORIZATION, credentials);
        }
        let request = request.body(Full::default()).map_err(|_| bad_url())?;
        let (response, _connection) = send(stream, request).await?;
        if !response.status().is_success() {
            return Err(offline("the proxy", &format_args!("HTTP {}", response.status())));
        }
        let tunnel = hyper::upgrade::on(response).await.map_err(|e| offline("the proxy", &e))?;
        Ok(Box::new(TokioIo::new(tunnel)))
    }

    async fn secure(&self, stream: BoxStream, target: &Target<'_>) -> Result<BoxStream> {
        if !target.is_secure {
            return Ok(stream);
        }
        let name = ServerName::try_from(target.bare_host().to_owned()).map_err(|_| bad_url())?;
        let connector = self.tls.get_or_init(|| self.tls_connector()).clone()?;
        match connector.connect(name, stream).await {
            Ok(stream) => Ok(Box::new(stream)),
            Err(error) => Err(offline(format_args!("TLS with {}", target.host), &error)),
        }
    }

    fn tls_connector(&self) -> Result<TlsConnector> {
        let mut roots = self.private_roots.clone();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        // Named, because another crate of the program may enable a second provider.
        #[allow(deprecated, reason = "it has no post-quantum key exchange, but builds anywhere")]
        let provider = crypto::ring::default_provider();
        let config = ClientConfig::builder_with_provider(Arc::new(provider))
            .with_safe_default_protocol_versions()
            .map_err(|error| Error::new(ErrorKind::Invalid, error))?
            .with_root_certificates(roots)
            .with_no_client_auth();
        Ok(Arc::new(config).into())
    }
}

async fn upgrade(stream: BoxStream, url: Uri, secret: &str) -> Result<Socket> {
    let mut request =
        (&url).into_client_request().map_err(|_| bad_url())?.map(|()| Full::default());
    *request.uri_mut() = origin_form(&url);
    let headers = request.headers_mut();
    let proof = headers.get(SEC_WEBSOCKET_KEY).map(|key| derive_accept_key(key.as_bytes()));
    headers.extend(PROTOCOL.as_str().parse().ok().map(|name| (SEC_WEBSOCKET_PROTOCOL, name)));
    if !secret.is_empty() {
        headers.insert(AUTHORIZATION, bearer(secret)?);
    }
    let (response, _connection) = send(stream, request).await?;
    let header = |name| response.headers().get(name).and_then(|value| value.to_str().ok());
    let status = response.status();
    if status != StatusCode::SWITCHING_PROTOCOLS || header(SEC_WEBSOCKET_ACCEPT) != proof.as_deref()
    {
        let kind = match status {
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => ErrorKind::Unauthorized,
            _ => ErrorKind::Offline,
        };
        return Err(Error::new(kind, format!("the harness refused the upgrade: HTTP {status}")));
    }
    let is_our_protocol = header(SEC_WEBSOCKET_PROTOCOL) == Some(PROTOCOL.as_str());
    let upgraded = hyper::upgrade::on(response).await.map_err(|e| offline("the upgrade", &e))?;
    let parts = upgraded.downcast::<TokioIo<BoxStream>>();
    let parts = parts.map_err(|_| offline("the upgrade", &"the stream was not handed back"))?;
    let (stream, config) = (parts.io.into_inner(), Some(socket_config(MAX_FRAME_BYTES)));
    let mut socket =
        Socket::from_partially_read(stream, parts.read_buf.into(), Role::Client, config).await;
    if is_our_protocol {
        return Ok(socket);
    }
    let _ = socket.close(Some(CloseFrame { code: close::POLICY.into(), reason: "".into() })).await;
    Err(Error::new(ErrorKind::Protocol, format!("the harness does not speak {PROTOCOL}")))
}

fn origin_form(url: &Uri) -> Uri {
    let query = url.query().map(|query| format!("?{query}")).unwrap_or_default();
    format!("{}{query}", url.path()).parse().unwrap_or_default()
}

async fn tcp(target: &Target<'_>) -> Result<BoxStream> {
    let failed = |error| offline(format_args!("connecting to {}", target.authority()), &error);
    let stream = TcpStream::connect((target.bare_host(), target.port)).await.map_err(failed)?;
    stream.set_nodelay(true).map_err(failed)?;
    Ok(Box::new(stream))
}

async fn send(
    stream: BoxStream,
    request: HttpRequest,
) -> Result<(Response<Incoming>, OwnedTask<()>)> {
    let failed = |error| offline("the HTTP request", &error);
    let handshake = hyper::client::conn::http1::Builder::new()
        .title_case_headers(true)
        .handshake(TokioIo::new(stream));
    let (mut sender, connection) = handshake.await.map_err(failed)?;
    let connection = OwnedTask::spawn(async { drop(connection.with_upgrades().await) });
    Ok((sender.send_request(request).await.map_err(failed)?, connection))
}

pub(super) fn bearer(secret: &str) -> Result<HeaderValue> {
    let unfit = || Error::new(ErrorKind::Invalid, "a key or token must be printable ASCII");
    let mut value = HeaderValue::try_from(format!("Bearer {secret}")).map_err(|_| unfit())?;
    value.set_sensitive(true);
    secret.is_ascii().then_some(value).ok_or_else(unfit)
}

pub(super) fn offline(step: impl Display, cause: &dyn Display) -> Error {
    Error::new(ErrorKind::Offline, format!("{step} failed: {cause}"))
}

/// The URL is not quoted: it may hold a credential.
fn bad_url() -> Error {
    Error::new(ErrorKind::Invalid, "the harness's URL must start with ws://, wss:// or unix://")
}
