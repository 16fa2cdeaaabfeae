//! Which connection an executor is on, across processes, and what happens when it has none.
//!
//! Each executor has a record in the store. The process that holds its socket keeps raising the
//! record's version, so another can tell that it is alive without the two sharing a clock.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use bma_executor_protocol::methods::TurnCancel;
use bma_executor_protocol::types::TurnCancelParams;
use bma_executor_rpc::json::{Unknown, to_json};
use bma_executor_rpc::time::Backoff;
use bma_executor_rpc::{Error, ErrorKind, Result};
use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use super::connection::Connection;
use crate::ledger::resumable::Loss;
use crate::ledger::state::{Ledger, NO_EXECUTOR};
use crate::log::logs::Logs;
use crate::log::notices::{Notice, NoticeQueue};

const EXECUTOR_PREFIX: &str = "executor:";
/// A lease is counted in rounds, so that a pause of this process uses up one at most.
const ROUNDS_PER_LEASE: u32 = 4;
/// A record is renewed once a round, so its executor may have been heard a round after that.
pub(crate) const ROUNDS_TO_EXPIRE: u32 = ROUNDS_PER_LEASE + 1;
/// How many sessions of one executor are brought up to date at once.
const AT_A_TIME: usize = 64;

/// Part of every store's format.
#[derive(Default, Serialize, Deserialize)]
struct Lease {
    /// The record's version at the executor's latest registration.
    generation: u64,
    /// The sessions whose turns were failed in its absence. It is told when it returns.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    abandoned: BTreeSet<String>,
    /// The process of the executor that was asked to drain.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    drained_process: Option<u64>,
    /// The version that an expiry wrote, which is no sign of life.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    expired_at: Option<u64>,
    #[serde(flatten)]
    unknown: Unknown,
}

/// The leases of the executors that are not in this process.
pub(crate) type Sightings = BTreeMap<String, Sighting>;

pub(crate) struct Sighting {
    version: u64,
    /// For how long that has stood.
    rounds: u32,
    was_expired: bool,
}

impl Sighting {
    /// If the lease has run out, no connection up to this generation is alive.
    pub(crate) fn lapsed_generation(&self) -> Option<u64> {
        (self.was_expired || self.rounds >= ROUNDS_TO_EXPIRE).then_some(self.version)
    }
}

pub(crate) struct Taken {
    pub(crate) generation: u64,
    pub(crate) is_draining: bool,
}

#[derive(Clone)]
pub(crate) struct Leases {
    logs: Arc<Logs>,
    round: Duration,
}

impl Leases {
    pub(crate) fn new(logs: Arc<Logs>, lease: Duration) -> Self {
        Self { logs, round: lease / ROUNDS_PER_LEASE }
    }

    pub(crate) fn round(&self) -> Duration {
        self.round
    }

    async fn load(&self, executor_id: &str) -> Result<(u64, Lease)> {
        let id = [EXECUTOR_PREFIX, executor_id].concat();
        let stored = self.logs.storage().ask(|store| store.load(&id)).await?;
        let Some(stored) = stored else { return Ok(Default::default()) };
        // Its version still tells whether the executor is alive, and the next write mends it.
        let lease = serde_json::from_str(&stored.state)
            .inspect_err(|_| tracing::warn!(?executor_id, "an executor's record is damaged"));
        Ok((stored.version, lease.unwrap_or_default()))
    }

    async fn save(&self, executor_id: &str, version: u64, lease: &Lease) -> Result<bool> {
        let id = [EXECUTOR_PREFIX, executor_id].concat();
        self.logs.storage().save(&id, version, to_json(lease)).await
    }

    /// Takes the lease for a new connection of this process of the executor.
    pub(crate) async fn take(&self, executor_id: &str, process: u64) -> Result<Taken> {
        for _ in 0..8 {
            let (version, lease) = self.load(executor_id).await?;
            let generation = version + 1;
            let is_draining = lease.drained_process == Some(process);
            if self.save(executor_id, generation, &Lease { generation, ..lease }).await? {
                return Ok(Taken { generation, is_draining });
            }
        }
        Err(Error::new(ErrorKind::Storage, "the executor keeps registering elsewhere"))
    }

    /// Has the drain hold for all later connections of the same process.
    pub(crate) async fn note_drain(&self, connection: &Connection) -> Result<()> {
        for _ in 0..8 {
            let (version, lease) = self.load(connection.executor_id()).await?;
            let drained = Lease { drained_process: Some(connection.process()), ..lease };
            if self.save(connection.executor_id(), version + 1, &drained).await? {
                return Ok(());
            }
        }
        Err(Error::new(ErrorKind::Storage, "the executor's record keeps changing"))
    }

    /// Renews the lease until another connection has taken it, and then closes this one.
    pub(crate) async fn keep(&self, connection: &Connection) {
        let executor_id = connection.executor_id();
        let generation = connection.generation();
        let mut pause = self.round;
        loop {
            sleep(pause).await;
            pause = Backoff::RETRY.delay(1).min(self.round);
            let Ok((version, lease)) = self.load(executor_id).await else { continue };
            if lease.generation > generation {
                return connection.close_as_replaced();
            }
            if let Ok(true) =
                self.save(executor_id, version + 1, &Lease { generation, ..lease }).await
            {
                pause = self.round;
            }
        }
    }

    pub(crate) async fn open_sessions(&self, executor_id: &str) -> Result<BTreeSet<String>> {
        let open = self.logs.storage().open_sessions(Some(executor_id)).await?;
        Ok(open.into_iter().map(|(session_id, _)| session_id).collect())
    }

    /// Also once a round, since a notice can be left by a process that cannot reach this one.
    pub(crate) async fn keep_delivering_notices(&self, connection: &Connection) {
        loop {
            let _ = self.deliver_notices(connection).await;
            let _ = timeout(self.round, connection.on_notice().notified()).await;
        }
    }

    async fn deliver_notices(&self, connection: &Connection) -> Result<()> {
        let queue = NoticeQueue::of(self.logs.storage(), connection.executor_id());
        while let Some(batch) = queue.next_batch().await? {
            // The latest about each session says all.
            let latest: BTreeMap<_, _> =
                batch.notices().iter().map(|notice| (&notice.session_id, notice)).collect();
            let notices = latest.into_values().cloned().collect();
            for_each(notices, |notice| self.deliver_notice(connection, notice)).await?;
            queue.mark_delivered(&batch).await?;
        }
        Ok(())
    }

    async fn deliver_notice(&self, connection: &Connection, notice: Notice) -> Result<()> {
        let executor_id = connection.executor_id();
        if !self
            .logs
            .change(&notice.session_id, |ledger, _| must_close(ledger, executor_id))
            .await?
        {
            return self.review_session(connection, notice.session_id).await;
        }
        match connection.withdraw(&notice.session_id, &notice.reason).await {
            Err(error) if error.is_retryable() => Err(error),
            _ => Ok(()),
        }
    }

    /// Ends the open turns that a new connection did not list, and cancels those that were ended
    /// while it was away. Sessions at rest are checked when they are next used.
    pub(crate) async fn review(&self, connection: &Connection) {
        let mut failures = 0_u32;
        while self.review_once(connection).await.is_err() {
            sleep(Backoff::RETRY.delay(failures)).await;
            failures = failures.saturating_add(1);
        }
    }

    async fn review_once(&self, connection: &Connection) -> Result<()> {
        let executor_id = connection.executor_id();
        let mut sessions = self.open_sessions(executor_id).await?;
        let (version, mut lease) = self.load(executor_id).await?;
        let has_abandoned = !lease.abandoned.is_empty();
        sessions.append(&mut lease.abandoned);
        for_each(sessions, |session_id| self.review_session(connection, session_id)).await?;
        if has_abandoned && lease.generation == connection.generation() {
            // If this loses to a renewal, the next registration repeats harmless cancels.
            self.save(executor_id, version + 1, &lease).await?;
        }
        Ok(())
    }

    pub(super) async fn review_session(
        &self,
        connection: &Connection,
        session_id: String,
    ) -> Result<()> {
        let caller = connection.caller(&session_id);
        let abandoned = self.logs.transact(&session_id, |ledger, draft| {
            let _ = ledger.attach(caller, draft);
            if ledger.owes_the_agent() {
                connection.ask_for_redelivery(&session_id);
            }
            Ok(ledger.abandoned_on(caller.executor_id))
        });
        for turn_id in abandoned.await? {
            let cancel = TurnCancelParams::new(&session_id, &*turn_id).with_reason("lease_expired");
            // Also if it did not list the session, since that may have begun on this connection.
            if let Err(error) = connection.peer().call::<TurnCancel>(&cancel).await
                && error.is_retryable()
            {
                return Err(error);
            }
            self.logs
                .change(&session_id, |ledger, _| ledger.former_owners_mut().forget_turn(&turn_id))
                .await?;
        }
        Ok(())
    }

    /// Gives the executor of a closed connection what is left of its lease to come back.
    pub(crate) async fn run_out(self, connection: Arc<Connection>) {
        if !connection.is_lease_spent() {
            for _ in 0..ROUNDS_PER_LEASE {
                sleep(self.round).await;
            }
        }
        let loss = if connection.has_left() { Loss::OrderlyStop } else { Loss::Crash };
        // If the store fails, the sweep does it later.
        let _ = self.expire(connection.executor_id(), connection.generation(), loss).await;
    }

    /// Interrupts an executor's open turns, unless it has registered since `generation`.
    async fn expire(&self, executor_id: &str, generation: u64, loss: Loss) -> Result<()> {
        let sessions = self.open_sessions(executor_id).await?;
        let (version, mut lease) = self.load(executor_id).await?;
        let is_noted = sessions.is_subset(&lease.abandoned);
        lease.abandoned.extend(sessions.iter().cloned());
        lease.expired_at = Some(version + 1);
        if lease.generation > generation
            || !(is_noted || self.save(executor_id, version + 1, &lease).await?)
        {
            return Ok(());
        }
        for_each(sessions, |id| async move {
            self.logs
                .change(&id, |ledger, draft| ledger.expire(executor_id, generation, loss, draft))
                .await
        })
        .await
    }

    /// One round of ending the turns that a dead process, or this one's last life, left open.
    /// `claimed` are the executors that other processes say they have.
    pub(crate) async fn sweep(
        &self,
        earlier: &Sightings,
        claimed: BTreeSet<Arc<str>>,
        is_here: impl Fn(&str) -> bool,
    ) -> Result<Sightings> {
        let open = self.logs.storage().open_sessions(None).await?;
        let absent: BTreeSet<_> = open
            .into_iter()
            .map(|(_, id)| id)
            .chain(claimed.iter().map(Arc::to_string))
            .filter(|id| id != NO_EXECUTOR && !is_here(id))
            .collect();
        let mut seen = Sightings::new();
        for executor_id in absent {
            if let Ok((version, lease)) = self.load(&executor_id).await {
                let unchanged = earlier.get(&executor_id).filter(|then| then.version == version);
                let rounds = unchanged.map_or(0, |then| then.rounds.saturating_add(1));
                let was_expired = lease.expired_at == Some(version);
                seen.insert(executor_id, Sighting { version, rounds, was_expired });
            }
        }
        if seen.values().any(|it| it.rounds > 0) {
            self.logs.storage().require_writable().await?;
        }
        for (executor_id, it) in seen.iter().filter(|(_, it)| it.rounds >= ROUNDS_TO_EXPIRE) {
            // Each registration since then has a higher generation than this version.
            let _ = self.expire(executor_id, it.version, Loss::Crash).await;
        }
        Ok(seen)
    }
}

/// Tries every session, and gives the first failure.
pub(super) async fn for_each<T, F: Future<Output = Result<()>>>(
    sessions: BTreeSet<T>,
    step: impl Fn(T) -> F,
) -> Result<()> {
    let steps = stream::iter(sessions).map(step).buffer_unordered(AT_A_TIME);
    steps.fold(Ok(()), async |all, one| all.and(one)).await
}

/// Whether what this executor holds for the session is of a conversation that is over for it.
fn must_close(ledger: &Ledger, executor_id: &Arc<str>) -> bool {
    let has_taken_none = ledger.is_owner_on_trial() && ledger.turns().is_empty();
    ledger.owner() != Some(executor_id)
        || has_taken_none
        || ledger.conversation().stage().is_closing()
}
