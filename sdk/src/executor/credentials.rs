//! The platform's model credentials, kept fresh.

use std::fmt;
use std::time::Duration;

use tokio::time::Instant;

use super::state::turn_over;
use super::{ClientHandle, Turn, time_until};
use crate::Result;
use crate::protocol::types::ModelTokenRefreshResult;
use crate::support::Backoff;

const REFRESH_MARGIN: Duration = Duration::from_secs(10 * 60);
const RETRY: Backoff = Backoff { first: Duration::from_secs(5), longest: Duration::from_secs(60) };

/// Where and as whom to call the platform's model. `Debug` leaves the token out.
#[derive(Clone)]
pub struct ModelCredentials {
    base_url: String,
    token: String,
}

impl ModelCredentials {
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

impl fmt::Debug for ModelCredentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ModelCredentials").finish_non_exhaustive()
    }
}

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
}

impl Turn {
    /// The platform's model credentials, if the turn brought any. Call it before each model
    /// request: with under ten minutes left it refreshes them first. If that fails it gives the
    /// old ones, and tries again on a later call. Cancel safe.
    pub async fn model_credentials(&self) -> Option<ModelCredentials> {
        let mut slot = self.0.credentials.lock().await;
        let cache = match &mut *slot {
            Some(cache) => cache,
            None => {
                let metadata = self.params().metadata.as_ref()?;
                let expires_at = metadata.get("model_token_expires_at").map(String::as_str);
                let (url, token) = (metadata.get("model_base_url")?, metadata.get("model_token")?);
                slot.insert(Box::new(Cache::new(url, token, expires_at, Duration::ZERO)))
            }
        };
        if cache.refresh_at.is_some_and(|due| due <= Instant::now()) {
            if let Ok(new) = self.refresh_model_token().await {
                let expires_at = Some(new.expires_at.as_str());
                **cache =
                    Cache::new(&new.model_base_url, &new.model_token, expires_at, RETRY.first);
            } else {
                let wait = RETRY.delay(cache.failures).max(RETRY.first);
                cache.refresh_at = Some(Instant::now() + wait);
                cache.failures = cache.failures.saturating_add(1);
            }
        }
        Some(cache.current.clone())
    }

    /// Asks once for a new model token. Cancel safe.
    ///
    /// # Errors
    /// Those of [`ClientHandle::call`], and [`ErrorKind::TurnOver`](crate::ErrorKind::TurnOver).
    pub async fn refresh_model_token(&self) -> Result<ModelTokenRefreshResult> {
        let client = self.client();
        tokio::select! {
            biased;
            () = self.finished() => Err(turn_over()),
            result = client.refresh_model_token(self.session_id(), self.turn_id()) => result,
        }
    }

    /// The client that runs this turn, for any other call to the harness.
    #[must_use]
    pub fn client(&self) -> ClientHandle {
        ClientHandle(self.0.shared.clone())
    }
}
