//! A running client, seen from outside.

use std::sync::Arc;

use bma_executor_rpc::json::to_raw;
use bma_executor_rpc::{Error, ErrorKind, Result, check_direction, debug_as, read_result};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::watch;

use super::connect::uplink::{ConnectionState, Uplink};
use super::core::budget::Stats;
use super::runtime::table::SessionTable;
use crate::protocol::methods::{
    self, Direction, HarnessServes, Kind, Method, ModelTokenRefresh, Request,
};
use crate::protocol::stubs::Transport;
use crate::protocol::types::{
    Capabilities, ModelTokenRefreshParams, ModelTokenRefreshResult, ProtocolVersion,
};

/// Calls the harness through a [`Client`](super::Client), and watches it. Dropping it does nothing.
///
/// It is a [`Transport`], so [`HarnessStub`](crate::protocol::stubs::HarnessStub) gives it a
/// method for each of the harness's.
#[derive(Clone)]
#[must_use]
pub struct ClientHandle {
    uplink: Arc<Uplink>,
    table: Arc<SessionTable>,
}

impl ClientHandle {
    pub(crate) fn new() -> Self {
        Self { uplink: Uplink::new(), table: Arc::default() }
    }

    pub(crate) fn uplink(&self) -> &Arc<Uplink> {
        &self.uplink
    }

    pub(crate) fn table(&self) -> &Arc<SessionTable> {
        &self.table
    }

    /// Sends any method once. While offline it waits one request timeout for a connection.
    ///
    /// # Errors
    /// [`ErrorKind::Refused`] with the harness's error, or unsent with "method not found" if the
    /// [agreed version](Self::protocol) lacks the method. [`ErrorKind::Offline`],
    /// [`ErrorKind::OutcomeUnknown`], [`ErrorKind::TooLarge`] if the harness reads no frame of that
    /// size, [`ErrorKind::Invalid`] unsent for params that break a bound of the contract,
    /// [`ErrorKind::Protocol`] for a malformed result, and [`ErrorKind::Stopped`].
    ///
    /// # Cancel safety
    /// A dropped call may have been sent.
    pub async fn call<M: HarnessServes>(&self, params: M::Params) -> Result<M::Result> {
        self.uplink.call::<M>(params).await
    }

    /// Sends a request until it is answered for good, through reconnects, for as long as the lease
    /// holds. The harness may get it more than once.
    ///
    /// # Errors
    /// Those of [`Self::call`] that no retry can mend, the harness's last error if it has failed the
    /// request for a whole lease, and [`ErrorKind::OutcomeUnknown`] once the
    /// [lease has ended](Self::lease_ended). Its cancel safety is that of [`Self::call`].
    pub async fn deliver<M: HarnessServes + Request>(
        &self,
        params: &M::Params,
    ) -> Result<M::Result> {
        let answer = tokio::select! {
            biased;
            answer = self.uplink.repeat_until_answered(|peer| Some(peer.call::<M>(params))) => answer?,
            () = self.lease_ended() => None,
        };
        answer.ok_or_else(|| {
            Error::new(ErrorKind::OutcomeUnknown, "the lease ended before the answer")
        })
    }

    /// As [`Self::call`], for a method of other bindings. A notification gives what `null` reads as.
    ///
    /// # Errors
    /// Those of [`Self::call`], whose cancel safety this shares. [`ErrorKind::Invalid`] if `params`
    /// cannot be written as JSON.
    pub async fn call_by_name<R: DeserializeOwned>(
        &self,
        method: &str,
        is_request: bool,
        params: impl Serialize,
    ) -> Result<R> {
        let params = to_raw(&params)?;
        let kind = if is_request { Kind::Request } else { Kind::Notification };
        let peer = self.uplink.peer_soon().await?;
        if let Some(info) = methods::find(method) {
            peer.check_version(info)?;
        }
        read_result(method, &peer.call_raw(method, kind, &params).await?)
    }

    /// The version that the latest connection agreed on, once there has been one.
    #[must_use]
    pub fn protocol(&self) -> Option<ProtocolVersion> {
        self.uplink.protocol()
    }

    /// Completes when the lease next ends, or the client stops. A lease ends when no heartbeat has
    /// been answered for that long, and the harness then gives up on the client's sessions. While the
    /// client stays offline, another ends after each such time. Cancel safe.
    pub fn lease_ended(&self) -> impl Future<Output = ()> + use<> {
        self.uplink.lease().signal().cancelled_owned()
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
        self.uplink.watch()
    }

    /// The counters as they stand.
    #[must_use]
    pub fn stats(&self) -> Stats {
        self.table.lock().sessions().budget().stats()
    }

    /// Changes what the executor declares, on this connection and all later ones. Calls take
    /// turns, so `change` must not make another. On v1.0 the harness learns of it at the next connection.
    /// A change that breaks a bound of the contract is not made, and is logged as an error; call
    /// `validate` on the capabilities to hear of that yourself.
    pub fn update_capabilities(&self, change: impl FnOnce(Capabilities) -> Capabilities) {
        self.uplink.update_capabilities(change);
    }

    /// Lists a session in heartbeats and resumes, or stops listing it. This is for sessions that
    /// you took through `session.assign`; agent sessions are listed anyway.
    pub fn set_session_active(&self, session_id: &str, is_active: bool) {
        let id = session_id.to_owned();
        self.uplink.assigned(|ids| if is_active { ids.insert(id) } else { ids.remove(&id) });
    }
}

/// As [`ClientHandle::call`]. A method that no harness serves fails with [`ErrorKind::Invalid`].
impl Transport for ClientHandle {
    type Error = Error;

    async fn call<M: Method>(&self, params: M::Params) -> Result<M::Result> {
        check_direction::<M>(Direction::ToHarness)?;
        self.uplink.call::<M>(params).await
    }
}

debug_as!(ClientHandle, |it| state: *it.state().borrow());
