//! A client's way to its harness, across connections: what it declares, where it stands, and calls.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bma_executor_rpc::sync::{lock, until};
use bma_executor_rpc::time::Backoff;
use bma_executor_rpc::{Error, ErrorKind, Peer, Result, close};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};

use super::download::Downloads;
use super::lease_clock::LeaseClock;
use crate::protocol::methods::{ExecutorCapabilitiesUpdate, Method};
use crate::protocol::types::{Capabilities, ExecutorCapabilitiesUpdateParams, ProtocolVersion};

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

pub(crate) struct Uplink {
    state: Mutex<State>,
    on_change: Notify,
    watchers: watch::Sender<ConnectionState>,
    /// Held while a user's closure changes the capabilities.
    updating: Mutex<()>,
    lease: LeaseClock,
}

#[derive(Default)]
struct State {
    /// The connection, once it is registered.
    peer: Option<Arc<Peer>>,
    capabilities: Capabilities,
    /// Sessions that the user serves through other methods, and that must be listed too.
    assigned: BTreeSet<String>,
    request_timeout: Duration,
    /// Set when the client runs.
    downloads: Option<Arc<Downloads>>,
    /// Of the latest registration.
    protocol: Option<ProtocolVersion>,

    /// At the harness's word, which is good for that connection.
    is_drained: bool,
    is_dismissed: bool,
    list_version: u64,
    life: Life,
}

/// How far a client is from having stopped.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Life {
    #[default]
    Running,
    /// Its turns may finish.
    InGrace,
    /// Its turns are cancelled, and its last events delivered.
    PastGrace,
    Stopped,
}

impl Uplink {
    pub(crate) fn new() -> Arc<Self> {
        let state =
            Mutex::new(State { request_timeout: Duration::from_secs(30), ..State::default() });
        let watchers = watch::Sender::new(ConnectionState::Connecting);
        Arc::new(Self {
            state,
            on_change: Notify::new(),
            watchers,
            updating: Mutex::new(()),
            lease: LeaseClock::new(),
        })
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        let state = &mut *lock(&self.state);
        change(state);
        state.peer.take_if(|_| state.life == Life::Stopped);
        let now = match state.peer {
            _ if state.life == Life::Stopped => ConnectionState::Stopped,
            Some(_) if state.is_drained || state.life >= Life::InGrace => ConnectionState::Draining,
            Some(_) => ConnectionState::Connected,
            None if state.protocol.is_some() => ConnectionState::Reconnecting,
            None => ConnectionState::Connecting,
        };
        self.watchers.send_if_modified(|shown| std::mem::replace(shown, now) != now);
        self.on_change.notify_waiters();
    }

    pub(crate) fn watch(&self) -> watch::Receiver<ConnectionState> {
        self.watchers.subscribe()
    }

    /// `declared` is what the connection registered with.
    pub(crate) fn go_online(
        &self,
        peer: Arc<Peer>,
        protocol: ProtocolVersion,
        is_drained: bool,
        declared: &Capabilities,
    ) {
        self.change(|state| {
            if state.capabilities != *declared {
                announce(&peer, &state.capabilities);
            }
            state.peer = Some(peer);
            state.is_drained = is_drained;
            state.protocol = Some(protocol);
        });
    }

    pub(crate) fn go_offline(&self) {
        self.change(|state| state.peer = None);
    }

    pub(crate) fn peer(&self) -> Option<Arc<Peer>> {
        lock(&self.state).peer.clone()
    }

    pub(crate) fn protocol(&self) -> Option<ProtocolVersion> {
        lock(&self.state).protocol.clone()
    }

    pub(crate) fn lease(&self) -> &LeaseClock {
        &self.lease
    }

    /// At the harness's word.
    pub(crate) fn drain(&self) {
        self.change(|state| state.is_drained = true);
    }

    pub(crate) fn begin_shutdown(&self) {
        self.advance_to(Life::InGrace);
    }

    pub(crate) fn end_grace(&self) {
        self.advance_to(Life::PastGrace);
    }

    fn advance_to(&self, life: Life) {
        self.change(|state| state.life = state.life.max(life));
    }

    pub(crate) fn is_past_its_grace(&self) -> bool {
        lock(&self.state).life >= Life::PastGrace
    }

    pub(crate) fn is_shutting_down(&self) -> bool {
        lock(&self.state).life >= Life::InGrace
    }

    pub(crate) fn is_draining(&self) -> bool {
        let state = lock(&self.state);
        state.is_drained || state.life >= Life::InGrace
    }

    /// The harness has said goodbye.
    pub(crate) fn dismiss(&self) {
        lock(&self.state).is_dismissed = true;
    }

    pub(crate) fn is_dismissed(&self) -> bool {
        lock(&self.state).is_dismissed
    }

    pub(crate) fn stop(&self) {
        self.advance_to(Life::Stopped);
        self.lease.stop();
    }

    pub(crate) fn check_running(&self) -> Result<()> {
        if lock(&self.state).life == Life::Stopped { Err(stopped()) } else { Ok(()) }
    }

    pub(crate) fn request_timeout(&self) -> Duration {
        lock(&self.state).request_timeout
    }

    pub(crate) fn set_request_timeout(&self, timeout: Duration) {
        lock(&self.state).request_timeout = timeout;
    }

    pub(crate) fn capabilities<T>(&self, read: impl FnOnce(&Capabilities) -> T) -> T {
        read(&lock(&self.state).capabilities)
    }

    /// By wire name, since revision 1.25.0 lacks the member.
    pub(crate) fn rebuilds_history(&self) -> bool {
        self.capabilities(|all| all.agent.as_ref()?.member("history_rebuild")) == Some(true.into())
    }

    pub(crate) fn resumes_turns(&self) -> bool {
        self.capabilities(|all| all.agent.as_ref()?.turn_resume) == Some(true)
    }

    /// Ends the connection, and any that is registering, since the sessions that it listed are out of date.
    pub(crate) fn register_anew(&self) {
        lock(&self.state).list_version += 1;
        if let Some(peer) = self.peer() {
            peer.close(close::GOING_AWAY, "a turn was handed over");
        }
    }

    /// Rises with each [`Self::register_anew`].
    pub(crate) fn list_version(&self) -> u64 {
        lock(&self.state).list_version
    }

    pub(crate) async fn until_shutting_down(&self) {
        until(&self.on_change, || self.is_shutting_down()).await;
    }

    pub(crate) fn set_downloads(&self, downloads: Downloads) {
        lock(&self.state).downloads = Some(downloads.into());
    }

    pub(crate) fn downloads(&self) -> Result<Arc<Downloads>> {
        lock(&self.state).downloads.clone().ok_or_else(stopped)
    }

    pub(crate) fn update_capabilities(&self, change: impl FnOnce(Capabilities) -> Capabilities) {
        let _one_at_a_time = lock(&self.updating);
        let changed = change(self.capabilities(Clone::clone));
        if let Err(violation) = changed.validate()
            && self.downloads().is_ok()
        {
            // Before the client runs, `run` reports it. From here on it would bar every registration.
            return tracing::error!("the capabilities stay as they were: {violation}");
        }
        let mut state = lock(&self.state);
        if let Some(peer) = &state.peer {
            announce(peer, &changed);
        }
        state.capabilities = changed;
    }

    pub(crate) fn assigned<T>(&self, access: impl FnOnce(&mut BTreeSet<String>) -> T) -> T {
        access(&mut lock(&self.state).assigned)
    }

    async fn online_or_stopped(&self) {
        until(&self.on_change, || self.peer().is_some() || self.check_running().is_err()).await;
    }

    /// The connection, however long that takes.
    pub(crate) async fn next_peer(&self) -> Result<Arc<Peer>> {
        loop {
            self.online_or_stopped().await;
            self.check_running()?;
            if let Some(peer) = self.peer() {
                return Ok(peer);
            }
        }
    }

    /// While offline it waits one request timeout for a connection.
    pub(crate) async fn peer_soon(&self) -> Result<Arc<Peer>> {
        let _ = timeout(self.request_timeout(), self.online_or_stopped()).await;
        self.check_running()?;
        self.peer().ok_or_else(|| Error::new(ErrorKind::Offline, "the client is offline"))
    }

    pub(crate) async fn call<M: Method>(&self, params: M::Params) -> Result<M::Result> {
        self.peer_soon().await?.call::<M>(&params).await
    }

    /// As [`Self::repeat_until_answered`], however long the harness fails it. That suits what a turn waits for.
    pub(crate) async fn insist<T, F: Future<Output = Result<T>>>(
        &self,
        send: impl Fn(&Peer) -> Option<F>,
    ) -> Result<Option<T>> {
        loop {
            match self.repeat_until_answered(&send).await {
                Err(error) if error.is_retryable() => {}
                answer => return answer,
            }
        }
    }

    /// Has `send` make a call until that is answered for good, or gives `None` once it makes none.
    /// A harness that is there and keeps failing it is given one lease.
    pub(crate) async fn repeat_until_answered<T, F: Future<Output = Result<T>>>(
        &self,
        send: impl Fn(&Peer) -> Option<F>,
    ) -> Result<Option<T>> {
        let mut failures = 0_u32;
        let mut failing_since = None;
        loop {
            let peer = self.next_peer().await?;
            let Some(answer) = send(&peer) else { return Ok(None) };
            let error = match answer.await {
                Err(error) if error.is_retryable() => error,
                answer => return answer.map(Some),
            };
            if peer.is_closed() {
                failing_since = None;
            } else if failing_since.get_or_insert_with(Instant::now).elapsed()
                >= self.lease.length()
            {
                return Err(error);
            }
            sleep(Backoff::RETRY.delay(failures)).await;
            failures = failures.saturating_add(1);
        }
    }
}

fn announce(peer: &Peer, capabilities: &Capabilities) {
    let params = ExecutorCapabilitiesUpdateParams::new(capabilities.clone());
    peer.notify::<ExecutorCapabilitiesUpdate>(&params);
}

pub(crate) fn stopped() -> Error {
    Error::new(ErrorKind::Stopped, "the client has stopped")
}
