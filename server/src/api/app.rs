//! What the routes share. It has nothing about any session.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use axum::http::StatusCode;
use bma_executor_sdk::harness::Harness;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;

use crate::error::{ApiError, Result};

/// Below the limit on connections, so that requests and executors still get in.
const MAX_STREAMS: usize = 8_000;

#[derive(Clone)]
pub(crate) struct App {
    harness: Harness,
    stopping: CancellationToken,
    stream_places: Arc<Semaphore>,
    responses: Arc<Mutex<BTreeMap<StatusCode, u64>>>,
}

impl App {
    pub(crate) fn new(harness: &Harness, stopping: &CancellationToken) -> Self {
        Self {
            harness: harness.clone(),
            stopping: stopping.clone(),
            stream_places: Semaphore::new(MAX_STREAMS).into(),
            responses: Arc::default(),
        }
    }

    pub(crate) fn harness(&self) -> &Harness {
        &self.harness
    }

    pub(crate) fn stopping(&self) -> &CancellationToken {
        &self.stopping
    }

    pub(crate) fn admit_stream(&self) -> Result<OwnedSemaphorePermit> {
        let full = |_| {
            ApiError::new(StatusCode::TOO_MANY_REQUESTS, format!("{MAX_STREAMS} streams are open"))
        };
        self.stream_places.clone().try_acquire_owned().map_err(full)
    }

    pub(crate) fn open_streams(&self) -> usize {
        MAX_STREAMS - self.stream_places.available_permits()
    }

    pub(crate) fn count_response(&self, status: StatusCode) {
        *self
            .responses
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .entry(status)
            .or_default() += 1;
    }

    pub(crate) fn responses(&self) -> BTreeMap<StatusCode, u64> {
        self.responses.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }
}
