//! Where to connect, and with which token.

use std::fmt;
use std::time::Duration;

use futures_util::future::BoxFuture;
use hyper::Uri;

use super::dial::Dialer;
use super::network::offline;
use crate::protocol::types::{ExecutorInfo, ExecutorTokenRequest, ExecutorTokenResponse};
use crate::support::{bounded, trimmed};
use crate::{Error, Result};

/// A URL to dial, and the token that opens it. `Debug` shows neither.
#[derive(Clone)]
pub struct Token {
    pub(super) url: String,
    pub(super) secret: String,
    pub(super) lifetime: Option<Duration>,
}

impl Token {
    /// A token that is never refreshed. The URL is `ws://`, `wss://` or `unix://`.
    pub fn new(url: impl Into<String>, token: impl Into<String>) -> Self {
        let (url, secret) = (trimmed(&url.into()).to_owned(), trimmed(&token.into()).to_owned());
        Self { url, secret, lifetime: None }
    }

    /// Has the client fetch the next token at 70% of this time, and swap it in place.
    #[must_use]
    pub fn expires_in(mut self, lifetime: Duration) -> Self {
        self.lifetime = Some(bounded(lifetime)).filter(|lifetime| !lifetime.is_zero());
        self
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Token").field("lifetime", &self.lifetime).finish_non_exhaustive()
    }
}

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

pub(super) trait DynTokenSource: Send + Sync {
    fn fetch<'a>(
        &'a self,
        dialer: &'a Dialer,
        info: &'a ExecutorInfo,
    ) -> BoxFuture<'a, Result<Token>>;
}

impl<S: TokenSource> DynTokenSource for S {
    fn fetch<'a>(&'a self, _: &'a Dialer, _: &'a ExecutorInfo) -> BoxFuture<'a, Result<Token>> {
        Box::pin(self.token())
    }
}

/// The platform's token exchange, on one of its routes.
pub(super) struct Exchange {
    pub(super) url: Uri,
    pub(super) credential: String,
    pub(super) environment_id: String,
}

impl DynTokenSource for Exchange {
    fn fetch<'a>(
        &'a self,
        dialer: &'a Dialer,
        info: &'a ExecutorInfo,
    ) -> BoxFuture<'a, Result<Token>> {
        Box::pin(self.exchange(dialer, info))
    }
}

impl Exchange {
    async fn exchange(&self, dialer: &Dialer, info: &ExecutorInfo) -> Result<Token> {
        let request = ExecutorTokenRequest::new(&self.environment_id, info.clone());
        let request = serde_json::to_vec(&request).unwrap_or_default();
        let body = dialer.post_json(&self.url, &self.credential, request).await?;
        let issued: ExecutorTokenResponse = serde_json::from_slice(&body)
            .map_err(|error| offline("the token exchange", Error::invalid_params(&error)))?;
        let lifetime = Duration::from_secs(issued.expires_in.try_into().unwrap_or(0));
        Ok(Token::new(issued.ws_url, issued.token).expires_in(lifetime))
    }
}
