//! Who may call. A real product has a token for each user and each agent, and checks whose a session is.

use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use bma_executor_sdk::harness::{Authenticator, Identity};
use bma_executor_sdk::{Error, ErrorKind};
use subtle::ConstantTimeEq;

#[derive(Clone)]
pub(crate) struct Secret(String);

impl Secret {
    pub(crate) fn from_env(name: &str) -> Result<Self, String> {
        let secret = std::env::var(name).unwrap_or_default().trim().to_owned();
        if secret.is_empty() {
            Err(format!("set {name} to a secret of your own"))
        } else {
            Ok(Self(secret))
        }
    }

    fn is(&self, offered: &str) -> bool {
        self.0.as_bytes().ct_eq(offered.as_bytes()).into()
    }
}

impl Authenticator for Secret {
    async fn authenticate(&self, token: &str) -> Result<Identity, Error> {
        let known = token.split_once(':').filter(|(_, secret)| self.is(secret));
        known
            .map(|(name, _)| Identity::new(name))
            .ok_or_else(|| Error::new(ErrorKind::Unauthorized, "unknown token"))
    }
}

pub(crate) async fn require(
    State(secret): State<Secret>,
    request: Request,
    next: Next,
) -> Result<Response, StatusCode> {
    let offered =
        request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
    match offered.and_then(|value| value.strip_prefix("Bearer ")) {
        Some(token) if secret.is(token) => Ok(next.run(request).await),
        _ => Err(StatusCode::UNAUTHORIZED),
    }
}
