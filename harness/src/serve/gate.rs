//! Who may connect, and as which executor.

use std::sync::Arc;
use std::time::Duration;

use bma_executor_rpc::time::bounded;
use bma_executor_rpc::{Error, ErrorKind, Result};
use futures_util::future::BoxFuture;
use subtle::ConstantTimeEq;

/// Tells which executor a bearer token belongs to, at the upgrade and at each token refresh.
pub trait Authenticator: Send + Sync + 'static {
    /// Looks the token up. Compare secrets in constant time.
    ///
    /// # Errors
    /// [`ErrorKind::Unauthorized`] is answered with 401, and any other with 503.
    fn authenticate(&self, token: &str) -> impl Future<Output = Result<Identity>> + Send;
}

/// Who is behind a token.
#[derive(Clone, Debug)]
#[must_use]
pub struct Identity {
    executor_id: Arc<str>,
    lifetime: Option<Duration>,
}

impl Identity {
    /// An executor whose token does not expire.
    pub fn new(executor_id: &str) -> Self {
        Self { executor_id: executor_id.into(), lifetime: None }
    }

    /// Closes the connection after this time, unless the executor has refreshed its token.
    pub fn expires_in(mut self, lifetime: Duration) -> Self {
        self.lifetime = Some(bounded(lifetime));
        self
    }

    pub(super) fn executor_id(&self) -> &Arc<str> {
        &self.executor_id
    }

    pub(super) fn lifetime(&self) -> Option<Duration> {
        self.lifetime
    }
}

type Authenticate = Box<dyn Fn(String) -> BoxFuture<'static, Result<Identity>> + Send + Sync>;

/// The fixed tokens, and then the application's authenticator.
#[derive(Default)]
pub(crate) struct Gate {
    tokens: Vec<(String, Identity)>,
    authenticate: Option<Authenticate>,
}

impl Gate {
    pub(crate) fn add_token(&mut self, token: &str, executor_id: &str) {
        self.tokens.push((token.to_owned(), Identity::new(executor_id)));
    }

    pub(crate) fn set_authenticator(&mut self, authenticator: Arc<impl Authenticator>) {
        self.authenticate = Some(Box::new(move |token| {
            let authenticator = authenticator.clone();
            Box::pin(async move { authenticator.authenticate(&token).await })
        }));
    }

    pub(crate) fn require_a_way_in(&self) -> Result<()> {
        let rule = "serving a socket needs HarnessBuilder::token or ::authenticator";
        let has_one = !self.tokens.is_empty() || self.authenticate.is_some();
        has_one.then_some(()).ok_or_else(|| Error::new(ErrorKind::Invalid, rule))
    }

    pub(crate) async fn admit(&self, token: &str) -> Result<Identity> {
        // Every token is compared, so the time does not tell which one matched.
        let matches = |known: &str| bool::from(known.as_bytes().ct_eq(token.as_bytes()));
        let mut fixed = None;
        for (known, identity) in &self.tokens {
            if matches(known) {
                fixed = Some(identity);
            }
        }
        match (fixed, &self.authenticate) {
            (Some(identity), _) if !token.is_empty() => Ok(identity.clone()),
            (None, Some(authenticate)) if !token.is_empty() => authenticate(token.to_owned()).await,
            _ => Err(Error::new(ErrorKind::Unauthorized, "the token is not known")),
        }
    }
}
