//! One connection after another: when to try again, when to give up, and how to leave.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::StopCause;
use super::connection::{Connection, Connector, Registration};
use super::session::Phase;
use super::state::{Admission, Shared};
use crate::protocol::methods::ExecutorClose;
use crate::protocol::types::{ExecutorCloseParams, JsonRpcErrorCode as Code};
use crate::rpc::{Closed, close};
use crate::support::{Backoff, OwnedTask};
use crate::{Error, ErrorKind, Result};

const REFUSALS_TO_STOP: u32 = 3;

/// What was left when a client stopped in good order.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Shutdown {
    /// Turns that were still running after the grace period.
    pub canceled_turns: usize,
    /// Events that the harness has not acked. Only an outbox file keeps them.
    pub unacked_events: u64,
    /// The sessions that those belong to.
    pub unacked_sessions: Vec<String>,
}

pub(super) struct Supervisor {
    connector: Connector,
    backoff: Backoff,
    /// Whether a failure is worth another try: after the first registration it always is.
    keeps_trying: bool,
    connection: Option<Connection>,
    registration: Option<Registration>,
    lease_timer: Option<OwnedTask<()>>,
    failures: u32,
    refusals: u32,
}

/// How one connection ended.
enum Ending {
    Retry(Error),
    Fatal(Error),
    Dismissed,
}

impl Supervisor {
    pub(super) fn new(connector: Connector, backoff: Backoff, keeps_trying: bool) -> Self {
        Self {
            connector,
            backoff,
            keeps_trying,
            connection: None,
            registration: None,
            lease_timer: None,
            failures: 0,
            refusals: 0,
        }
    }

    /// Returns when the harness has dismissed the executor, or no retry can help.
    pub(super) async fn stay_connected(&mut self) -> Result<()> {
        loop {
            let ending = self.connect_once().await;
            self.connection = None;
            let error = match ending {
                Ending::Dismissed => return Ok(()),
                Ending::Retry(error) if self.keeps_trying => error,
                Ending::Retry(error) | Ending::Fatal(error) => return Err(error),
            };
            tracing::warn!(%error, "reconnecting");
            // On top, so that clients who were all told the same time do not return as one.
            sleep(error.retry_after() + self.backoff.delay(self.failures)).await;
            self.failures = self.failures.saturating_add(1);
        }
    }

    async fn connect_once(&mut self) -> Ending {
        let connector = &self.connector;
        let token = match connector.token().await {
            Ok(token) => token,
            Err(error) if error.kind() == ErrorKind::Unauthorized => return Ending::Fatal(error),
            Err(error) => return Ending::Retry(error),
        };
        let connection = match connector.dial(&token).await {
            Ok(connection) => self.connection.insert(connection),
            Err(error) => {
                return match error.kind() {
                    ErrorKind::Invalid => Ending::Fatal(error),
                    // The next try would present the same token.
                    ErrorKind::Unauthorized if token.lifetime.is_none() => Ending::Fatal(error),
                    _ => Ending::Retry(error),
                };
            }
        };
        let registered = connector.register(&connection.peer, self.registration.as_ref()).await;
        let failure = match registered {
            Ok(registration) => {
                tracing::info!(executor_id = ?registration.executor_id, "registered");
                (self.keeps_trying, self.lease_timer) = (true, None);
                let since = Instant::now();
                let registration = self.registration.insert(registration);
                connector.maintain(connection, registration).await;
                if since.elapsed() >= registration.heartbeat {
                    (self.failures, self.refusals) = (0, 0);
                }
                let (shared, lease) = (connector.shared.clone(), registration.lease);
                self.lease_timer = Some(OwnedTask::spawn(async move {
                    sleep(lease).await;
                    shared.expire_lease();
                }));
                None
            }
            Err(error) => Some(error),
        };
        connection.peer.close(close::GOING_AWAY, "");
        // The outboxes must have all the old answers before they send anew.
        let _ = (&mut connection.settled).await;
        connector.shared.go_offline();
        if let Ok(reason) = connection.goodbye.try_recv() {
            tracing::info!(?reason, "the harness closed the executor");
            return Ending::Dismissed;
        }
        let closed = connection.peer.how_closed();
        self.judge(failure, closed)
    }

    fn judge(&mut self, register_failure: Option<Error>, closed: Option<Closed>) -> Ending {
        let Closed { code, reason, .. } = closed.unwrap_or(Closed::by_peer(close::LOST, ""));
        let answer = register_failure.as_ref().and_then(Error::code);
        let message = format!("the connection closed with {code}: {reason}");
        let lasting = [Code::CAPABILITY_UNAVAILABLE, Code::INVALID_PARAMS, Code::PAYLOAD_TOO_LARGE];
        let is_refusal = code == close::REFUSED && reason == "runtime registration refused"
            || answer.is_some_and(|answer| lasting.contains(&answer));
        self.refusals = if is_refusal { self.refusals + 1 } else { 0 };
        if code == close::UNSUPPORTED_PROTOCOL || answer == Some(Code::UNSUPPORTED_PROTOCOL) {
            Ending::Fatal(Error::new(
                ErrorKind::Protocol,
                "the harness refused the protocol version",
            ))
        } else if code == close::REPLACED {
            let message = "a newer connection with the same executor id has replaced this one";
            Ending::Fatal(Error::new(ErrorKind::Stopped, message))
        } else if self.refusals >= REFUSALS_TO_STOP {
            Ending::Fatal(
                register_failure.unwrap_or_else(|| Error::new(ErrorKind::Refused, message)),
            )
        } else {
            if answer == Some(Code::FORBIDDEN) {
                // The credential names another executor now, so the old id must not be sent.
                self.registration = None;
            }
            Ending::Retry(
                register_failure.unwrap_or_else(|| Error::new(ErrorKind::Offline, message)),
            )
        }
    }

    pub(super) async fn say_goodbye(&mut self) {
        let Some(connection) = &mut self.connection else { return };
        if self.connector.shared.lock().peer.is_some() {
            connection.peer.notify::<ExecutorClose>(&ExecutorCloseParams::new("shutdown"));
        }
        connection.peer.close(close::NORMAL, "");
        let _ = (&mut connection.task).await;
    }
}

impl Shared {
    /// Lets the turns finish for `grace`, cancels the rest, and waits up to `patience` for acks.
    /// Gives the number of cancelled turns.
    pub(super) async fn wind_down(self: &Arc<Self>, grace: Duration, patience: Duration) -> usize {
        self.lock().admission = Admission::ShuttingDown;
        self.start_draining();
        let _ = timeout(grace, self.quiet_when(|state| state.turn_tasks == 0)).await;
        let mut canceled = 0;
        {
            let state = &mut *self.lock();
            state.admission = Admission::Closed;
            for session in state.sessions.values_mut() {
                if let Phase::Running(running) = &mut session.phase {
                    self.stop_turn(running, StopCause::Shutdown);
                    canceled += 1;
                }
            }
        }
        self.quiet_when(|state| state.turn_tasks == 0).await;
        let _ = timeout(patience, self.quiet_when(|state| state.outbox_bytes == 0)).await;
        canceled
    }

    pub(super) fn report(&self, canceled_turns: usize) -> Shutdown {
        let state = self.lock();
        let unacked = state.sessions.iter().filter(|(_, s)| !s.outbox.events().is_empty());
        let mut unacked_sessions: Vec<_> = unacked.map(|(id, _)| id.to_string()).collect();
        unacked_sessions.sort_unstable();
        Shutdown { canceled_turns, unacked_events: state.stats.unacked(), unacked_sessions }
    }
}
