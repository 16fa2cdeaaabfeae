//! The platform's model credentials, kept fresh.

use std::collections::BTreeMap;
use std::time::Duration;

use bma_executor_rpc::time::{Backoff, time_until};
use bma_executor_rpc::{Result, debug_as};
use tokio::time::Instant;

use crate::protocol::types::{ModelTokenRefreshResult, TurnStartParams};

const REFRESH_MARGIN: Duration = Duration::from_secs(10 * 60);
const SHORTEST_PAUSE: Duration = Duration::from_secs(5);
const RETRY: Backoff = Backoff::new(SHORTEST_PAUSE, Duration::from_secs(60));

/// Where and as whom to call the platform's model. `Debug` leaves the token out.
#[derive(Clone)]
pub struct ModelCredentials {
    base_url: String,
    token: String,
}

impl ModelCredentials {
    pub(super) fn in_metadata(metadata: &BTreeMap<String, String>) -> Option<Self> {
        Some(Self {
            base_url: metadata.get("model_base_url")?.clone(),
            token: metadata.get("model_token")?.clone(),
        })
    }

    /// The endpoint's base URL.
    #[must_use]
    pub fn base_url(&self) -> &str {
        &self.base_url
    }

    /// The bearer token.
    #[must_use]
    pub fn token(&self) -> &str {
        &self.token
    }
}

debug_as!(ModelCredentials);

pub(super) struct Cache {
    current: ModelCredentials,
    refresh_at: Option<Instant>,
    failures: u32,
}

impl Cache {
    fn new(base_url: &str, token: &str, expires_at: Option<&str>, not_before: Duration) -> Self {
        let life = expires_at.and_then(time_until);
        let wait = life.map(|life| life.saturating_sub(REFRESH_MARGIN).max(not_before));
        Self {
            current: ModelCredentials { base_url: base_url.to_owned(), token: token.to_owned() },
            refresh_at: wait.map(|wait| Instant::now() + wait),
            failures: 0,
        }
    }

    pub(super) fn of_turn(params: &TurnStartParams) -> Option<Self> {
        let metadata = params.metadata.as_ref()?;
        let expires_at = metadata.get("model_token_expires_at").map(String::as_str);
        let given = ModelCredentials::in_metadata(metadata)?;
        Some(Self::new(&given.base_url, &given.token, expires_at, Duration::ZERO))
    }

    /// Awaits `refresh` only if that is due.
    pub(super) async fn get(
        &mut self,
        refresh: impl Future<Output = Result<ModelTokenRefreshResult>>,
    ) -> ModelCredentials {
        if self.refresh_at.is_some_and(|due| due <= Instant::now()) {
            if let Ok(new) = refresh.await {
                let expires_at = Some(new.expires_at.as_str());
                *self =
                    Self::new(&new.model_base_url, &new.model_token, expires_at, SHORTEST_PAUSE);
            } else {
                let wait = RETRY.delay(self.failures).max(SHORTEST_PAUSE);
                self.refresh_at = Some(Instant::now() + wait);
                self.failures = self.failures.saturating_add(1);
            }
        }
        self.current.clone()
    }
}
