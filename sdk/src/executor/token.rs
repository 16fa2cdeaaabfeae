//! Where to connect, and with which token.

use std::fmt;
use std::time::Duration;

use futures_util::future::BoxFuture;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Bytes;
use hyper::header::{AUTHORIZATION, CONTENT_TYPE};
use hyper::{Request, StatusCode, Uri};

use super::dial::{Dialer, bearer, offline};
use crate::protocol::types::{ExecutorInfo, ExecutorTokenRequest, ExecutorTokenResponse};
use crate::support::bounded;
use crate::{Error, ErrorKind, Result};

const MAX_RESPONSE_BYTES: usize = 1 << 20;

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
        Self { url: url.into(), secret: token.into(), lifetime: None }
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
    /// [`ErrorKind::Unauthorized`] stops the client. After any other, it tries again.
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
        let failed = |cause: &dyn fmt::Display| offline("the token exchange", cause);
        let body = ExecutorTokenRequest::new(&self.environment_id, info.clone());
        let request = Request::post(&self.url)
            .header(AUTHORIZATION, bearer(&self.credential)?)
            .header(CONTENT_TYPE, "application/json")
            .body(Full::<Bytes>::from(serde_json::to_vec(&body).unwrap_or_default()))
            .map_err(|error| failed(&error))?;
        let (response, _connection) = dialer.http(request).await?;
        // A body is never quoted: it may repeat the credential.
        match response.status() {
            StatusCode::OK => {}
            status @ (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) => {
                let message = format!("the token exchange refused the credential: HTTP {status}");
                return Err(Error::new(ErrorKind::Unauthorized, message));
            }
            status => return Err(failed(&format_args!("HTTP {status}"))),
        }
        let body = Limited::new(response.into_body(), MAX_RESPONSE_BYTES).collect().await;
        let body = body.map_err(|error| failed(&error))?.to_bytes();
        let issued: ExecutorTokenResponse = serde_json::from_slice(&body)
            .map_err(|error| failed(&Error::invalid_params(&error)))?;
        let lifetime = Duration::from_secs(issued.expires_in.try_into().unwrap_or(0));
        Ok(Token::new(issued.ws_url, issued.token).expires_in(lifetime))
    }
}
