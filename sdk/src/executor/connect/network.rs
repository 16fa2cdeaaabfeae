//! From a host to a stream, for the token exchange and the socket alike: proxy, TCP and TLS.

use std::convert::Infallible;
use std::fmt::Display;
use std::future::{Ready, ready};
use std::io;
use std::net::IpAddr;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};
use std::time::Duration;

use bma_executor_rpc::ids::trimmed;
use bma_executor_rpc::{BoxStream, Error, ErrorExt, ErrorKind, Result, tls};
use hyper::Uri;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::{SocksV4, SocksV5, Tunnel};
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use hyper_util::rt::TokioIo;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::ServerName;
use tokio_rustls::rustls::{self, CertificateError, RootCertStore};
use tower_service::Service;

pub(crate) struct Network {
    proxies: Matcher,
    /// A proxy that was named in code serves loopback too. One from the environment does not.
    is_proxy_explicit: bool,
    private_roots: RootCertStore,
    /// With what was wrong with the system's roots. Built on first use: they cost more memory
    /// than all the rest.
    tls: OnceLock<Result<(TlsConnector, Option<String>)>>,
}

impl Network {
    pub(crate) fn new() -> Self {
        // The matcher applies `*` to names, but not to addresses.
        let exempt = std::env::var("NO_PROXY").or_else(|_| std::env::var("no_proxy"));
        let exempts_all = exempt.is_ok_and(|list| list.split(',').any(|host| host.trim() == "*"));
        Self {
            proxies: if exempts_all { Matcher::builder().build() } else { Matcher::from_env() },
            is_proxy_explicit: false,
            private_roots: RootCertStore::empty(),
            tls: OnceLock::new(),
        }
    }

    pub(crate) fn set_proxy(&mut self, url: Option<&str>) -> Result<()> {
        self.proxies = Matcher::builder().all(trimmed(url.unwrap_or_default())).build();
        self.is_proxy_explicit = true;
        let is_used = self.proxies.intercept(&Uri::from_static("http://h")).is_some();
        let malformed = || Error::new(ErrorKind::Invalid, "the proxy's URL is malformed");
        (is_used == url.is_some()).then_some(()).ok_or_else(malformed)
    }

    pub(crate) fn trust(&mut self, pem: &[u8]) -> Result<()> {
        let certificates = tls::certificates(pem).unwrap_or_default();
        match self.private_roots.add_parsable_certificates(certificates) {
            (1.., 0) => Ok(()),
            _ => Err(Error::new(ErrorKind::Invalid, "the CA is not a list of PEM certificates")),
        }
    }

    fn proxy_for(&self, url: &Uri) -> Option<Intercept> {
        let is_exempt = !self.is_proxy_explicit && is_loopback(bare_host(url));
        self.proxies.intercept(url).filter(|_| !is_exempt)
    }

    /// A client for this URL, with the same proxy and roots. It follows no redirect.
    #[cfg(feature = "mcp")]
    pub(super) fn http_client(&self, url: &str) -> Result<reqwest::Client> {
        // Neither URL is quoted: it may hold a credential.
        let malformed = || Error::new(ErrorKind::Invalid, "its URL, or the proxy's, is malformed");
        let url: Uri = url.parse().map_err(|_| malformed())?;
        let (connector, _) = self.tls.get_or_init(|| self.tls_connector()).clone()?;
        let mut builder = reqwest::Client::builder()
            .tls_backend_preconfigured(rustls::ClientConfig::clone(connector.config()))
            .redirect(reqwest::redirect::Policy::none())
            .no_proxy();
        if let Some(intercept) = self.proxy_for(&url) {
            let mut proxy =
                reqwest::Proxy::all(intercept.uri().to_string()).map_err(|_| malformed())?;
            if let Some(credentials) = intercept.basic_auth() {
                proxy = proxy.custom_http_auth(credentials.clone());
            }
            builder = builder.proxy(proxy);
        }
        builder.build().map_err(|error| offline("making an HTTP client", error))
    }

    /// `url` is `http` or `https`. `patience` is shared among the host's addresses.
    pub(crate) async fn open(&self, url: &Uri, patience: Duration) -> Result<BoxStream> {
        let stream = match self.proxy_for(url) {
            Some(proxy) => {
                let to_proxy = self.secure(tcp(proxy.uri(), patience).await?, proxy.uri()).await?;
                tunnel(to_proxy, &proxy, url).await?
            }
            None => tcp(url, patience).await?,
        };
        self.secure(stream, url).await
    }

    async fn secure(&self, stream: BoxStream, url: &Uri) -> Result<BoxStream> {
        if url.scheme_str() != Some("https") {
            return Ok(stream);
        }
        let step = format!("TLS with {}", bare_host(url));
        let name = ServerName::try_from(bare_host(url).to_owned());
        let name = name.map_err(|error| Error::new(ErrorKind::Invalid, error))?;
        let (connector, root_trouble) = self.tls.get_or_init(|| self.tls_connector()).clone()?;
        match connector.connect(name, stream).await {
            Ok(stream) => Ok(Box::new(stream)),
            Err(error) => Err(offline(step, explain(&error, root_trouble))),
        }
    }

    fn tls_connector(&self) -> Result<(TlsConnector, Option<String>)> {
        let mut roots = self.private_roots.clone();
        let trouble = tls::add_system_roots(&mut roots);
        let config = tls::builder()?.with_root_certificates(roots).with_no_client_auth();
        Ok((Arc::new(config).into(), trouble))
    }
}

fn explain(error: &io::Error, root_trouble: Option<String>) -> String {
    let remedy = match error.get_ref().and_then(|cause| cause.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(CertificateError::UnknownIssuer)) => {
            root_trouble.unwrap_or_else(|| "give its CA to Client::trust_ca".to_owned())
        }
        // rustls passes this one on with no variant of its own.
        _ if error.to_string().contains("CaUsedAsEndEntity") => {
            "the server's own certificate is marked as a CA, as a self-signed one from openssl is \
             by default; make it with -addext basicConstraints=critical,CA:FALSE"
                .to_owned()
        }
        _ => return error.to_string(),
    };
    format!("{error}; {remedy}")
}

fn bare_host(url: &Uri) -> &str {
    url.host().unwrap_or_default().trim_matches(['[', ']'])
}

fn is_loopback(host: &str) -> bool {
    let last_label = host.trim_end_matches('.').rsplit('.').next().unwrap_or_default();
    last_label.eq_ignore_ascii_case("localhost")
        || host.parse().is_ok_and(|address: IpAddr| address.to_canonical().is_loopback())
}

async fn tcp(url: &Uri, patience: Duration) -> Result<BoxStream> {
    let usual_port = match url.scheme_str() {
        Some("https") => 443,
        Some("http") => 80,
        _ => 1080,
    };
    let address = format!("{}:{}", url.host().unwrap_or(""), url.port_u16().unwrap_or(usual_port));
    let step = format!("connecting to {address}");
    let mut connector = HttpConnector::new();
    connector.set_nodelay(true);
    // Half, so that the last address to be tried leaves time for TLS and the upgrade.
    connector.set_connect_timeout(Some(patience / 2));
    let connecting =
        connector.call(format!("http://{address}").parse().map_err(|e| offline(&step, e))?);
    Ok(Box::new(connecting.await.map_err(|error| offline(step, error))?.into_inner()))
}

async fn tunnel(stream: BoxStream, proxy: &Intercept, to: &Uri) -> Result<BoxStream> {
    const STEP: &str = "the proxy";
    let via = proxy.uri().clone();
    let opened = Opened(Some(stream));
    let to = to.clone();
    let tunnel = match proxy.uri().scheme_str().unwrap_or_default() {
        scheme @ ("socks4" | "socks4a") => {
            let mut socks = SocksV4::new(via, opened).local_dns(scheme == "socks4");
            socks.call(to).await.map_err(|error| offline(STEP, error))?
        }
        scheme @ ("socks5" | "socks5h") => {
            let mut socks = SocksV5::new(via, opened).local_dns(scheme == "socks5");
            if let Some((user, password)) = proxy.raw_auth() {
                socks = socks.with_auth(user.to_owned(), password.to_owned());
            }
            socks.call(to).await.map_err(|error| offline(STEP, error))?
        }
        _ => {
            let plain = Tunnel::new(via, opened);
            let mut http = proxy.basic_auth().cloned().into_iter().fold(plain, Tunnel::with_auth);
            http.call(to).await.map_err(|error| offline(STEP, error))?
        }
    };
    Ok(tunnel.into_inner())
}

/// The stream to a proxy, as the connector that hyper-util's tunnels ask for one.
struct Opened(Option<BoxStream>);

impl Service<Uri> for Opened {
    type Response = TokioIo<BoxStream>;
    type Error = Infallible;
    type Future = Ready<Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Uri) -> Self::Future {
        ready(Ok(TokioIo::new(self.0.take().unwrap_or_else(|| Box::new(tokio::io::empty())))))
    }
}

pub(crate) fn offline(
    step: impl Display,
    cause: impl Into<Box<dyn std::error::Error + Send + Sync>>,
) -> Error {
    Error::caused(ErrorKind::Offline, format_args!("{step} failed"), cause)
}

#[test]
fn loopback_is_known_in_each_spelling() {
    let local = ["localhost", "LOCALHOST.", "a.localhost", "127.9.0.1", "::1", "::ffff:127.0.0.1"];
    assert_eq!(local.map(is_loopback), [true; 6]);
    assert_eq!(["localhost.example", "notlocalhost", "128.0.0.1"].map(is_loopback), [false; 3]);
}
