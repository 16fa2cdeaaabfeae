//! One connection after another: when to try again, when to give up, and how to leave.

use std::time::Duration;

use bma_executor_rpc::close::{self, Closed};
use bma_executor_rpc::time::{Backoff, jittered};
use bma_executor_rpc::{Error, ErrorExt, ErrorKind, Result};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::connection::{Connection, Connector, Host, heartbeat_of};
use crate::protocol::methods::ExecutorClose;
use crate::protocol::types::{
    ExecutorCloseParams, ExecutorRegisterResult, JsonRpcErrorCode as Code,
};

const REFUSALS_TO_STOP: u32 = 3;
/// How often it tries to connect while work would end with the lease.
const TRIES_PER_LEASE: u32 = 12;

pub(crate) struct Supervisor<H> {
    connector: Connector<H>,
    backoff: Backoff,
    /// Whether a failure is worth another try: after the first registration it always is.
    keeps_trying: bool,
    connection: Option<Connection>,
    registration: Option<ExecutorRegisterResult>,
    _lease_watch: AbortOnDropHandle<()>,
    failures: u32,
    refusals: u32,
}

/// How one connection ended.
enum Ending {
    Retry(Error),
    Fatal(Error),
    Dismissed,
}

impl<H: Host> Supervisor<H> {
    pub(crate) fn new(connector: Connector<H>, backoff: Backoff, keeps_trying: bool) -> Self {
        Self {
            _lease_watch: AbortOnDropHandle::new(tokio::spawn(connector.watch_lease())),
            connector,
            backoff,
            keeps_trying,
            connection: None,
            registration: None,
            failures: 0,
            refusals: 0,
        }
    }

    /// Returns when the harness has dismissed the executor, or no retry can help.
    pub(crate) async fn stay_connected(&mut self) -> Result<()> {
        loop {
            let error = match self.connect_once().await {
                Ending::Dismissed => return Ok(()),
                Ending::Retry(error) if self.keeps_trying => error,
                Ending::Retry(error) | Ending::Fatal(error) => return Err(error),
            };
            tracing::warn!(%error, "reconnecting");
            let mut pause = self.backoff.delay(self.failures);
            if self.connector.is_busy() {
                pause = pause.min(jittered(self.urgent_pause()));
            }
            // On top, so that clients who were all told the same time do not return as one.
            sleep(error.retry_after() + pause).await;
            self.failures = self.failures.saturating_add(1);
        }
    }

    fn urgent_pause(&self) -> Duration {
        self.connector.uplink().lease().length() / TRIES_PER_LEASE
    }

    async fn dial(&self) -> Result<Connection, Ending> {
        let token = self.connector.token().await.map_err(|error| match error.kind() {
            ErrorKind::Unauthorized => Ending::Fatal(error),
            _ => Ending::Retry(error),
        })?;
        self.connector.dial(&token).await.map_err(|error| match error.kind() {
            ErrorKind::Invalid => Ending::Fatal(error),
            // The next try would present the same token.
            ErrorKind::Unauthorized if token.lifetime().is_none() => Ending::Fatal(error),
            _ => Ending::Retry(error),
        })
    }

    /// One try that hangs could use up the lease, so others begin beside it. The first to end counts.
    async fn dial_in_time(&self) -> Result<Connection, Ending> {
        let mut tries = FuturesUnordered::new();
        tries.push(self.dial());
        loop {
            match timeout(self.urgent_pause(), tries.next()).await {
                Ok(Some(dialed)) => return dialed,
                _ if self.connector.is_busy() => tries.push(self.dial()),
                _ => {}
            }
        }
    }

    async fn connect_once(&mut self) -> Ending {
        let connection = match self.dial_in_time().await {
            Ok(connection) => self.connection.insert(connection),
            Err(ending) => return ending,
        };
        let connector = &self.connector;
        let failure = match connector.register(connection, self.registration.as_ref()).await {
            Ok(registration) => {
                tracing::info!(executor_id = ?registration.executor_id, "registered");
                self.keeps_trying = true;
                let since = Instant::now();
                let registration = self.registration.insert(registration);
                connector.maintain(connection, registration).await;
                if since.elapsed() >= heartbeat_of(registration) {
                    self.failures = 0;
                    self.refusals = 0;
                }
                None
            }
            Err(error) => Some(error),
        };
        let closed = connection.peer().how_closed().unwrap_or(Closed::by_us(close::GOING_AWAY, ""));
        // The outboxes must have all the old answers before they send anew.
        if let Some(connection) = self.connection.take() {
            connection.close(close::GOING_AWAY).await;
        }
        connector.go_offline();
        if connector.uplink().is_dismissed() {
            Ending::Dismissed
        } else {
            self.judge(failure, closed)
        }
    }

    fn judge(
        &mut self,
        register_failure: Option<Error>,
        Closed { code, reason, .. }: Closed,
    ) -> Ending {
        let answer = register_failure.as_ref().and_then(Error::code);
        let message = format!("the connection closed with {code}: {reason}");
        let lasting = [Code::CAPABILITY_UNAVAILABLE, Code::INVALID_PARAMS, Code::PAYLOAD_TOO_LARGE];
        let is_refusal = code == close::REFUSED && reason == "runtime registration refused"
            || answer.is_some_and(|answer| lasting.contains(&answer));
        self.refusals = if is_refusal { self.refusals + 1 } else { 0 };
        if code == close::UNSUPPORTED_PROTOCOL || answer == Some(Code::UNSUPPORTED_PROTOCOL) {
            let message = "the harness refused the protocol version";
            Ending::Fatal(Error::new(ErrorKind::Protocol, message))
        } else if code == close::REPLACED {
            let message = "a newer connection with the same executor id has replaced this one";
            Ending::Fatal(Error::new(ErrorKind::Stopped, message))
        } else if self.refusals >= REFUSALS_TO_STOP {
            Ending::Fatal(register_failure.unwrap_or(Error::new(ErrorKind::Refused, message)))
        } else {
            if answer == Some(Code::FORBIDDEN) {
                // The credential names another executor now, so the old id must not be sent.
                self.registration = None;
            }
            Ending::Retry(register_failure.unwrap_or(Error::new(ErrorKind::Offline, message)))
        }
    }

    pub(crate) async fn say_goodbye(self) {
        let goodbye = ExecutorCloseParams::new("shutdown");
        if let Some(peer) = self.connector.uplink().peer() {
            peer.notify::<ExecutorClose>(&goodbye);
        }
        if let Some(connection) = self.connection
            && let Some(last_frames) = connection.close(close::NORMAL).await
        {
            let _ = last_frames.await;
        }
    }
}
