//! Where to connect, and with which token.

use std::time::Duration;

use bma_executor_rpc::ids::trimmed;
use bma_executor_rpc::json::decode;
use bma_executor_rpc::time::bounded;
use bma_executor_rpc::{Result, debug_as};
use futures_util::future::BoxFuture;
use hyper::Uri;

use super::dial::Dialer;
use super::network::offline;
use crate::protocol::types::{ExecutorInfo, ExecutorTokenRequest, ExecutorTokenResponse};

/// A URL to dial, and the token that opens it. `Debug` shows neither.
#[derive(Clone)]
#[must_use]
pub struct Token {
    url: String,
    secret: String,
    lifetime: Option<Duration>,
}

impl Token {
    /// A token that is never refreshed. The URL is `ws://`, `wss://` or `unix://`.
    pub fn new(url: impl Into<String>, token: impl Into<String>) -> Self {
        let url = trimmed(&url.into()).to_owned();
        let secret = trimmed(&token.into()).to_owned();
        Self { url, secret, lifetime: None }
    }

    /// Has the client fetch the next token at 70% of this time, and swap it in place.
    pub fn expires_in(mut self, lifetime: Duration) -> Self {
        self.lifetime = Some(bounded(lifetime)).filter(|lifetime| !lifetime.is_zero());
        self
    }

    pub(crate) fn url(&self) -> &str {
        &self.url
    }

    pub(crate) fn secret(&self) -> &str {
        &self.secret
    }

    pub(crate) fn lifetime(&self) -> Option<Duration> {
        self.lifetime
    }
}

debug_as!(Token, |it| lifetime: it.lifetime);

/// Replaces the platform's token exchange.
pub trait TokenSource: Send + Sync + 'static {
    /// Gives a token for each connection and each refresh. The future is dropped after one request
    /// timeout.
    ///
    /// # Errors
    /// [`ErrorKind::Unauthorized`](crate::ErrorKind::Unauthorized) stops the client. After any
    /// other, it tries again.
    fn token(&self) -> impl Future<Output = Result<Token>> + Send;
}

impl TokenSource for Token {
    async fn token(&self) -> Result<Token> {
        Ok(self.clone())
    }
}

pub(crate) enum Tokens {
    Source(Box<dyn Fn() -> BoxFuture<'static, Result<Token>> + Send + Sync>),
    /// The platform's token exchange, on one of its routes.
    Exchange {
        url: Uri,
        credential: String,
        environment_id: String,
        /// Whether `url` names a machine, whose other routes take the same credential.
        has_machine_id: bool,
    },
}

impl Tokens {
    pub(crate) fn from_source(source: impl TokenSource) -> Self {
        let source = std::sync::Arc::new(source);
        Self::Source(Box::new(move || {
            let source = source.clone();
            Box::pin(async move { source.token().await })
        }))
    }

    pub(crate) fn environment_id(&self) -> &str {
        if let Self::Exchange { environment_id, .. } = self { environment_id } else { "" }
    }

    /// The URL that the machine's routes begin with, and their credential.
    pub(crate) fn machine(&self) -> Option<(String, String)> {
        let Self::Exchange { url, credential, has_machine_id: true, .. } = self else {
            return None;
        };
        Some((url.to_string().strip_suffix("/token")?.to_owned(), credential.clone()))
    }

    pub(crate) async fn fetch(&self, dialer: &Dialer, info: &ExecutorInfo) -> Result<Token> {
        let (url, credential) = match self {
            Self::Source(source) => return source().await,
            Self::Exchange { url, credential, .. } => (url, credential),
        };
        let request = ExecutorTokenRequest::new(self.environment_id(), info.clone());
        let request = serde_json::to_vec(&request).unwrap_or_default();
        let body = Box::pin(dialer.post_json(url, credential, request)).await?;
        let issued: ExecutorTokenResponse = decode(&String::from_utf8_lossy(&body))
            .map_err(|error| offline("the token exchange", error))?;
        let lifetime = Duration::from_secs(issued.expires_in.try_into().unwrap_or(0));
        Ok(Token::new(issued.ws_url, issued.token).expires_in(lifetime))
    }
}
