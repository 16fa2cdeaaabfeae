//! Which connection an executor is on, across processes, and what happens when it has none.
//!
//! Each executor has a record in the store. The process that holds its socket keeps raising the
//! record's version, so another can tell that it is alive without the two sharing a clock.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use super::connection::Connection;
use super::errands::Errands;
use crate::error::{Error, ErrorKind, Result};
use crate::harness::log::logs::Logs;
use crate::harness::log::records::SESSION_PREFIX;
use crate::json::{Unknown, to_json};
use crate::protocol::methods::TurnCancel;
use crate::protocol::types::TurnCancelParams;
use crate::support::Backoff;

const EXECUTOR_PREFIX: &str = "executor:";
/// A record that the sweep writes, to learn whether leases could be renewed.
const PROBE_ID: &str = "probe:";
/// A lease is counted in rounds, so that a pause of this process uses up one at most.
const ROUNDS_PER_LEASE: u32 = 4;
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
    #[serde(flatten)]
    unknown: Unknown,
}

/// Each absent executor's lease version, and for how many rounds it has stood.
pub(crate) type Sightings = BTreeMap<String, (u64, u32)>;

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

    /// Takes the lease for a new connection, and gives that connection's generation.
    pub(crate) async fn take(&self, executor_id: &str) -> Result<u64> {
        for _ in 0..8 {
            let (version, lease) = self.load(executor_id).await?;
            let generation = version + 1;
            if self.save(executor_id, generation, &Lease { generation, ..lease }).await? {
                return Ok(generation);
            }
        }
        Err(Error::new(ErrorKind::Storage, "the executor keeps registering elsewhere"))
    }

    /// Renews the lease until another connection has taken it, and then closes this one.
    pub(crate) async fn keep(&self, connection: &Connection) {
        let (executor_id, generation, mut pause) =
            (connection.executor_id(), connection.generation(), self.round);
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
        let open = self.logs.storage().ask(|store| store.list_open(Some(executor_id))).await?;
        let ids = open.iter().filter_map(|(id, _)| id.strip_prefix(SESSION_PREFIX));
        Ok(ids.map(Into::into).collect())
    }

    /// Whether the executor must close the session, or `None` while a start to it is unanswered.
    async fn is_withdrawn(&self, executor_id: &Arc<str>, session_id: &str) -> Result<Option<bool>> {
        let verdict =
            self.logs.change(session_id, |ledger, _| match ledger.owner() == Some(executor_id) {
                true if ledger.is_owner_on_trial() => ledger.turns().is_empty().then_some(true),
                is_owner => Some(!is_owner),
            });
        verdict.await
    }

    /// The sessions that a new connection must close before any turn could go on with what the
    /// executor holds for them.
    pub(crate) async fn withdrawn(&self, executor_id: &Arc<str>) -> Result<Vec<String>> {
        let mut withdrawn =
            Errands::load(self.logs.storage(), executor_id).await?.sessions().to_vec();
        for session_id in std::mem::take(&mut withdrawn) {
            let verdict = self.is_withdrawn(executor_id, &session_id).await;
            withdrawn.extend(matches!(verdict, Ok(Some(true))).then_some(session_id));
        }
        Ok(withdrawn)
    }

    /// Once a round, since an errand can be left by a process that cannot reach this one.
    pub(crate) async fn keep_running_errands(&self, connection: &Connection) {
        loop {
            let _ = self.run_errands(connection).await;
            sleep(self.round).await;
        }
    }

    async fn run_errands(&self, connection: &Connection) -> Result<()> {
        let (storage, executor_id) = (self.logs.storage(), connection.executor_id());
        let errands = Errands::load(storage, executor_id).await?;
        let run = |session_id: String| async move {
            match self.is_withdrawn(executor_id, &session_id).await? {
                Some(true) => match connection.withdraw(&session_id).await {
                    Err(error) if error.is_retryable() => Err(error),
                    _ => Ok(()),
                },
                Some(false) => self.review_session(connection, session_id).await,
                None => Err(Error::busy("a start is under way")),
            }
        };
        for_each(errands.sessions().iter().cloned().collect(), run).await?;
        errands.finish(storage, executor_id).await;
        Ok(())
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

    async fn review_session(&self, connection: &Connection, session_id: String) -> Result<()> {
        let caller = connection.caller(&session_id);
        let abandoned = self.logs.transact(&session_id, |ledger, draft| {
            let _ = ledger.attach(caller, draft);
            Ok(ledger.abandoned_on(caller.executor_id))
        });
        for turn_id in abandoned.await? {
            let cancel = TurnCancelParams::new(&session_id, &*turn_id).with_reason("lease_expired");
            if caller.listed_session
                && let Err(error) = connection.peer().call::<TurnCancel>(&cancel).await
                && error.is_retryable()
            {
                return Err(error);
            }
            self.logs.change(&session_id, |ledger, _| ledger.forget_stranded(&turn_id)).await?;
        }
        Ok(())
    }

    /// Gives the executor of a closed connection what is left of its lease to come back.
    pub(crate) async fn run_out(self, connection: Arc<Connection>) {
        for _ in 0..if connection.is_lease_spent() { 0 } else { ROUNDS_PER_LEASE } {
            sleep(self.round).await;
        }
        // If the store fails, the sweep does it later.
        let _ = self.expire(connection.executor_id(), connection.generation()).await;
    }

    /// Ends an executor's open turns, unless it has registered since `generation`.
    async fn expire(&self, executor_id: &str, generation: u64) -> Result<()> {
        let sessions = self.open_sessions(executor_id).await?;
        let (version, mut lease) = self.load(executor_id).await?;
        let is_noted = sessions.is_subset(&lease.abandoned);
        lease.abandoned.extend(sessions.iter().cloned());
        if lease.generation > generation
            || !(is_noted || self.save(executor_id, version + 1, &lease).await?)
        {
            return Ok(());
        }
        for_each(sessions, |id| async move {
            self.logs
                .change(&id, |ledger, draft| ledger.expire(executor_id, generation, draft))
                .await
        })
        .await
    }

    /// One round of ending the turns that a dead process, or this one's last life, left open.
    pub(crate) async fn sweep(
        &self,
        earlier: &Sightings,
        is_here: impl Fn(&str) -> bool,
    ) -> Result<Sightings> {
        let open = self.logs.storage().ask(|store| store.list_open(None)).await?;
        let absent: BTreeSet<_> =
            open.into_iter().map(|(_, id)| id).filter(|id| !is_here(id)).collect();
        let mut seen = Sightings::new();
        for executor_id in absent {
            if let Ok((version, _)) = self.load(&executor_id).await {
                let unchanged = earlier.get(&executor_id).filter(|(then, _)| *then == version);
                let rounds = unchanged.map_or(0, |(_, rounds)| rounds.saturating_add(1));
                seen.insert(executor_id, (version, rounds));
            }
        }
        if seen.values().any(|(_, rounds)| *rounds > 0) {
            self.logs.storage().overwrite(PROBE_ID, "null".into()).await?;
        }
        for (executor_id, (version, _)) in seen.iter().filter(|(_, it)| it.1 >= ROUNDS_PER_LEASE) {
            // Each registration since then has a higher generation than this version.
            let _ = self.expire(executor_id, *version).await;
        }
        Ok(seen)
    }
}

/// Tries every session, and gives the first failure.
async fn for_each<F: Future<Output = Result<()>>>(
    sessions: BTreeSet<String>,
    step: impl Fn(String) -> F,
) -> Result<()> {
    let steps = stream::iter(sessions).map(step).buffer_unordered(AT_A_TIME);
    steps.fold(Ok(()), async |all, one| all.and(one)).await
}
