//! What a POST says about being a repeat of an earlier one.

use std::time::{Duration, SystemTime};

use axum::http::request::Parts;

use crate::error::{ApiError, Result};
use crate::wire::ids::derived_id;

const REPEAT_WINDOW: Duration = Duration::from_secs(15 * 60);

pub(crate) struct Attempt {
    digest: String,
    key: Option<Vec<u8>>,
    is_retry: bool,
}

impl Attempt {
    pub(crate) fn new(head: &Parts, body: &[u8]) -> Self {
        let header = |name| head.headers.get(name).filter(|value| !value.is_empty());
        Self {
            digest: derived_id("request", &[head.uri.path().as_bytes(), body]),
            key: header("idempotency-key").map(|key| key.as_bytes().to_vec()),
            is_retry: header("x-stainless-retry-count").is_some_and(|count| count != "0"),
        }
    }

    /// Of its path and its body.
    pub(crate) fn digest(&self) -> &str {
        &self.digest
    }

    /// An id that all attempts with its idempotency key share, if it has one.
    pub(crate) fn keyed_id(&self, prefix: &str) -> Option<String> {
        Some(derived_id(prefix, &[self.key.as_ref()?]))
    }

    pub(crate) fn has_key(&self) -> bool {
        self.key.is_some()
    }

    /// Whether it may repeat a request that only its body can identify.
    pub(crate) fn is_blind_retry(&self) -> bool {
        self.is_retry && !self.has_key()
    }

    /// `first_digest` is that of the first request with its key.
    pub(crate) fn require_same_as(&self, first_digest: &str) -> Result<()> {
        if self.digest == first_digest { Ok(()) } else { Err(key_was_used()) }
    }
}

pub(crate) fn key_was_used() -> ApiError {
    ApiError::conflict("this `Idempotency-Key` was used for another request")
}

/// No client still retries a request from before this time.
pub(crate) fn earliest_retried() -> SystemTime {
    SystemTime::now() - REPEAT_WINDOW
}
