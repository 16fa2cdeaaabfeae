//! A running client, seen from outside.

use std::sync::Arc;

use tokio::sync::watch;

use super::connect::uplink::{ConnectionState, Uplink};
use super::core::books::Stats;
use super::runtime::delivery::Delivery;
#[cfg(doc)]
use crate::ErrorKind;
use crate::error::Result;
use crate::protocol::methods::{Direction, HarnessServes, Method, ModelTokenRefresh};
use crate::protocol::stubs::Transport;
use crate::protocol::types::{Capabilities, ModelTokenRefreshParams, ModelTokenRefreshResult};
use crate::rpc::check_direction;
use crate::support::debug_as;

/// Calls the harness through a [`Client`](super::Client), and watches it. Dropping it does nothing.
///
/// It is a [`Transport`], so [`HarnessStub`](crate::protocol::stubs::HarnessStub) gives it a
/// method for each of the harness's.
#[derive(Clone)]
#[must_use]
pub struct ClientHandle(Arc<Uplink>, Arc<Delivery>);

impl ClientHandle {
    pub(crate) fn new() -> Self {
        Self(Uplink::new(), Arc::default())
    }

    pub(crate) fn uplink(&self) -> &Arc<Uplink> {
        &self.0
    }

    pub(crate) fn delivery(&self) -> &Arc<Delivery> {
        &self.1
    }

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
        self.0.call::<M>(params).await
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
        self.0.watch()
    }

    /// The counters as they stand.
    #[must_use]
    pub fn stats(&self) -> Stats {
        self.1.sessions(|sessions| sessions.books().stats())
    }

    /// Changes what the executor declares, on this connection and all later ones. Calls take
    /// turns, so `change` must not make another.
    pub fn update_capabilities(&self, change: impl FnOnce(Capabilities) -> Capabilities) {
        self.0.update_capabilities(change);
    }

    /// Lists a session in heartbeats and resumes, or stops listing it. This is for sessions that
    /// you took through `session.assign`; agent sessions are listed anyway.
    pub fn set_session_active(&self, session_id: &str, is_active: bool) {
        let id = session_id.to_owned();
        self.0.assigned(|ids| if is_active { ids.insert(id) } else { ids.remove(&id) });
    }
}

/// As [`ClientHandle::call`]. A method that no harness serves fails with [`ErrorKind::Invalid`].
impl Transport for ClientHandle {
    type Error = crate::error::Error;

    async fn call<M: Method>(&self, params: M::Params) -> Result<M::Result> {
        check_direction::<M>(Direction::ToHarness)?;
        self.0.call::<M>(params).await
    }
}

debug_as!(ClientHandle, |it| state: *it.state().borrow());
