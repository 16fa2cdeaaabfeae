//! All that a client's tasks share, under one lock that is never held across a wait.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use tokio::sync::{Notify, watch};

use super::handler::DynAgent;
use super::journal::Journal;
use super::session::{Phase, Session};
use super::{ConnectionState, Stats, StopCause};
use crate::protocol::types::Capabilities;
use crate::rpc::Peer;
use crate::support::lock;
use crate::{Error, ErrorKind};

/// A quarter of the smallest frame that a harness is known to read, the Python SDK's.
const MAX_LIST_BYTES: usize = 256 << 10;

#[derive(Clone, Copy, Debug)]
pub(super) struct Limits {
    pub(super) request_timeout: Duration,
    pub(super) cancel_grace: Duration,
    pub(super) event_window: usize,
    pub(super) max_event_bytes: usize,
    pub(super) max_outbox_bytes: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            request_timeout: Duration::from_secs(30),
            cancel_grace: Duration::ZERO,
            event_window: 1,
            max_event_bytes: 16 << 20,
            max_outbox_bytes: 64 << 20,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Admission {
    #[default]
    Open,
    /// Asked for by the harness, and good for that connection.
    Draining,
    ShuttingDown,
    /// The grace period is over, and no turn starts.
    Closed,
    Stopped,
}

pub(super) struct State {
    pub(super) sessions: BTreeMap<Arc<str>, Box<Session>>,
    /// Sessions that the user serves through other methods, and that must be listed too.
    pub(super) tracked: BTreeSet<String>,
    /// The connection, once it is registered.
    pub(super) peer: Option<Arc<Peer>>,
    pub(super) agent: Option<Arc<dyn DynAgent>>,
    pub(super) capabilities: Capabilities,
    pub(super) limits: Limits,
    pub(super) admission: Admission,
    /// Turns that are opening or running.
    pub(super) slots_taken: usize,
    /// Turns whose last hook has not returned.
    pub(super) turn_tasks: usize,
    pub(super) outbox_bytes: usize,
    pub(super) held_delta_bytes: usize,
    pub(super) last_serial: i64,
    pub(super) journal: Journal,
    pub(super) stats: Stats,
}

pub(super) struct Shared {
    state: Mutex<State>,
    pub(super) connection: watch::Sender<ConnectionState>,
    /// Rings when the client has registered, or stopped.
    pub(super) online: Notify,
    pub(super) capability_update: Mutex<()>,
    /// Rings when the outbox has room again.
    pub(super) room: Notify,
    /// Rings when the last turn has ended, and when the outbox is empty.
    pub(super) quiet: Notify,
}

impl Shared {
    pub(super) fn new() -> Arc<Self> {
        let state = State {
            sessions: BTreeMap::new(),
            tracked: BTreeSet::new(),
            peer: None,
            agent: None,
            capabilities: Capabilities::new(),
            limits: Limits::default(),
            admission: Admission::Open,
            slots_taken: 0,
            turn_tasks: 0,
            outbox_bytes: 0,
            held_delta_bytes: 0,
            last_serial: 0,
            journal: Journal::default(),
            stats: Stats::default(),
        };
        Arc::new(Self {
            state: Mutex::new(state),
            connection: watch::Sender::new(ConnectionState::Connecting),
            online: Notify::new(),
            capability_update: Mutex::new(()),
            room: Notify::new(),
            quiet: Notify::new(),
        })
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    pub(super) async fn quiet_when(&self, is_quiet: impl Fn(&State) -> bool) {
        self.until(&self.quiet, is_quiet).await;
    }

    pub(super) async fn until(&self, bell: &Notify, holds: impl Fn(&State) -> bool) {
        loop {
            let rung = bell.notified();
            if holds(&self.lock()) {
                return;
            }
            rung.await;
        }
    }

    pub(super) fn start_draining(&self) {
        let mut state = self.lock();
        state.admission = state.admission.max(Admission::Draining);
        if state.peer.is_some() {
            self.connection.send_replace(ConnectionState::Draining);
        }
    }

    /// Ends every wait and every turn. Nothing is sent or written from here on.
    pub(super) fn stop(&self) {
        let mut state = self.lock();
        state.admission = Admission::Stopped;
        state.peer = None;
        state.journal = Journal::default();
        let agent = state.agent.take();
        for session in state.sessions.values_mut() {
            session.flushes.clear();
            session.deferred.clear();
            if let Phase::Running(running) = &mut session.phase {
                running.turn.signal_stop(StopCause::Shutdown);
                running.interactions.clear();
                running.custom_calls.clear();
            }
        }
        drop(state);
        drop(agent);
        self.connection.send_replace(ConnectionState::Stopped);
        self.room.notify_waiters();
        self.online.notify_waiters();
    }
}

impl State {
    pub(super) fn next_serial(&mut self) -> i64 {
        self.last_serial += 2;
        self.last_serial
    }

    /// Every session that is in use, and as many idle ones as fit, the latest first. One that is
    /// left out loses nothing but its numbering.
    pub(super) fn active_sessions(&self) -> Vec<String> {
        let agents = self.sessions.iter().filter(|(id, _)| !self.tracked.contains(&***id));
        let (mut idle, busy): (Vec<_>, Vec<_>) = agents.partition(|(_, s)| s.is_at_rest());
        idle.sort_unstable_by_key(|(_, session)| Reverse(session.last_used));
        let busy = busy.iter().filter(|(_, session)| session.key != 0 || session.is_opening);
        let mut ids: Vec<_> = busy.map(|(id, _)| id.to_string()).collect();
        ids.extend(self.tracked.iter().cloned());
        let mut bytes: usize = ids.iter().map(|id| id.len() + 3).sum();
        ids.extend(idle.iter().map_while(|(id, _)| {
            bytes += id.len() + 3;
            (bytes <= MAX_LIST_BYTES).then(|| id.to_string())
        }));
        ids.sort_unstable();
        ids
    }
}

pub(super) fn stopped() -> Error {
    Error::new(ErrorKind::Stopped, "the client has stopped")
}

pub(super) fn turn_over() -> Error {
    Error::new(ErrorKind::TurnOver, "the turn is over")
}
