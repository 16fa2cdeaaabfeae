//! A running client, seen from outside.

use std::fmt;
use std::sync::Arc;

use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::state::{Admission, Shared, State, stopped};
use crate::protocol::methods::{
    ExecutorCapabilitiesUpdate, HarnessServes, Method, ModelTokenRefresh,
};
use crate::protocol::types::{
    Capabilities, ExecutorCapabilitiesUpdateParams, ModelTokenRefreshParams,
    ModelTokenRefreshResult,
};
use crate::support::{Backoff, lock};
use crate::{Error, ErrorKind, Result};

/// Where a client stands with its harness.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ConnectionState {
    /// It has not registered yet.
    Connecting,
    /// It is registered.
    Connected,
    /// It is registered, and takes no new session.
    Draining,
    /// It lost its connection and is getting a new one. Turns keep running.
    Reconnecting,
    /// It has stopped for good.
    Stopped,
}

/// Counts of events since the client started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Events that entered the outbox, from the file too.
    pub queued: u64,
    /// Events that the harness has stored.
    pub acked: u64,
    /// Times that an event was sent again.
    pub resent: u64,
    /// Events that were dropped because the harness, or the disk, rejected one.
    pub discarded: u64,
}

impl Stats {
    /// Events in the outbox now.
    #[must_use]
    pub fn unacked(&self) -> u64 {
        self.queued - self.acked - self.discarded
    }
}

/// Calls the harness through a [`Client`](super::Client), and watches it. Dropping it does nothing.
#[derive(Clone)]
pub struct ClientHandle(pub(super) Arc<Shared>);

impl ClientHandle {
    /// Sends any method once. While offline it waits one request timeout for a connection.
    ///
    /// # Errors
    /// [`ErrorKind::Refused`] with the harness's error, [`ErrorKind::Offline`],
    /// [`ErrorKind::OutcomeUnknown`], [`ErrorKind::TooLarge`] if the harness reads no frame of that
    /// size, [`ErrorKind::Protocol`] for a malformed result, and [`ErrorKind::Stopped`].
    ///
    /// # Cancel safety
    /// A dropped call may have been sent.
    pub async fn call<M: HarnessServes>(&self, params: M::Params) -> Result<M::Result> {
        let patience = self.0.lock().limits.request_timeout;
        let _ = timeout(patience, self.0.online()).await;
        let answer = {
            let state = self.0.lock();
            match &state.peer {
                Some(peer) => peer.call::<M>(&params),
                None if state.admission == Admission::Stopped => return Err(stopped()),
                None => return Err(Error::new(ErrorKind::Offline, "the client is offline")),
            }
        };
        answer.await
    }

    /// Asks once for a new model token for a running turn.
    ///
    /// # Errors
    /// Those of [`Self::call`], whose cancel safety this shares.
    pub async fn refresh_model_token(
        &self,
        session_id: &str,
        turn_id: &str,
    ) -> Result<ModelTokenRefreshResult> {
        self.call::<ModelTokenRefresh>(ModelTokenRefreshParams::new(session_id, turn_id)).await
    }

    /// The connection's state, now and as it changes.
    #[must_use]
    pub fn state(&self) -> watch::Receiver<ConnectionState> {
        self.0.connection.subscribe()
    }

    /// The counters as they stand.
    #[must_use]
    pub fn stats(&self) -> Stats {
        self.0.lock().stats
    }

    /// Changes what the executor declares, on this connection and all later ones. Calls take
    /// turns, so `change` must not make another.
    pub fn update_capabilities(&self, change: impl FnOnce(Capabilities) -> Capabilities) {
        let _one_at_a_time = lock(&self.0.capability_update);
        let current = self.0.lock().capabilities.clone();
        let params = ExecutorCapabilitiesUpdateParams::new(change(current));
        let mut state = self.0.lock();
        if let Some(peer) = &state.peer {
            peer.notify::<ExecutorCapabilitiesUpdate>(&params);
        }
        state.capabilities = params.capabilities;
    }

    /// Lists a session in heartbeats and resumes, or stops listing it. This is for sessions that
    /// you took through `session.assign`; agent sessions are listed anyway.
    pub fn set_session_active(&self, session_id: &str, is_active: bool) {
        let tracked = &mut self.0.lock().tracked;
        match is_active {
            true => tracked.insert(session_id.to_owned()),
            false => tracked.remove(session_id),
        };
    }
}

impl fmt::Debug for ClientHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ClientHandle").field(&*self.0.connection.borrow()).finish()
    }
}

impl Shared {
    /// Waits until the client is registered, or has stopped.
    async fn online(&self) {
        let is_settled =
            |state: &State| state.peer.is_some() || state.admission == Admission::Stopped;
        self.until(&self.online, is_settled).await;
    }

    /// Repeats a call until it is answered for good. It gives `None` as soon as `is_wanted`,
    /// which is asked in the same step as each send, says no.
    pub(super) async fn insist<M: Method>(
        &self,
        params: &M::Params,
        is_wanted: impl Fn(&mut State) -> bool,
    ) -> Result<Option<M::Result>> {
        let mut failures = 0_u32;
        loop {
            self.online().await;
            let answer = {
                let state = &mut *self.lock();
                if state.admission == Admission::Stopped {
                    return Err(stopped());
                }
                if !is_wanted(state) {
                    return Ok(None);
                }
                state.peer.as_ref().map(|peer| peer.call::<M>(params))
            };
            if let Some(answer) = answer {
                match answer.await {
                    Err(error) if error.is_retryable() => {}
                    answer => return answer.map(Some),
                }
            }
            sleep(Backoff::RETRY.delay(failures)).await;
            failures = failures.saturating_add(1);
        }
    }
}
