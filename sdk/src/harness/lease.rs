//! Which connection an executor is on, across processes, and what happens when it has none.
//!
//! Each executor has a record in the store. The process that holds its socket keeps raising the
//! record's version, so another can tell that it is alive without the two sharing a clock.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Weak;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use super::connection::Connection;
use super::hub::Hub;
use super::ledger::Draft;
use super::slot::SESSION_PREFIX;
use super::store::{Commit, Committed};
use crate::events::to_raw;
use crate::protocol::methods::TurnCancel;
use crate::protocol::types::TurnCancelParams;
use crate::rpc::close;
use crate::support::Backoff;
use crate::{Error, ErrorKind, Result};

const EXECUTOR_PREFIX: &str = "executor:";
/// A record that the sweep writes, to learn whether leases could be renewed.
const PROBE_ID: &str = "probe:";
/// A lease is counted in rounds, so that a pause of this process uses up one at most.
pub(super) const ROUNDS_PER_LEASE: u32 = 4;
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
}

impl Hub {
    pub(super) fn round(&self) -> Duration {
        self.settings.lease / ROUNDS_PER_LEASE
    }

    async fn load_lease(&self, executor_id: &str) -> Result<(u64, Lease)> {
        let id = [EXECUTOR_PREFIX, executor_id].concat();
        let Some(stored) = self.ask_store(self.platform.load(&id)).await? else {
            return Ok((0, Lease::default()));
        };
        // Its version still tells whether the executor is alive, and the next write mends it.
        let lease = serde_json::from_str(&stored.state)
            .inspect_err(|_| tracing::warn!(?executor_id, "an executor's record is damaged"));
        Ok((stored.version, lease.unwrap_or_default()))
    }

    async fn save_lease(&self, executor_id: &str, version: u64, lease: &Lease) -> Result<bool> {
        let commit = Commit {
            id: [EXECUTOR_PREFIX, executor_id].concat().into(),
            version,
            state: to_raw(lease).to_string(),
            holder: None,
            entries: Vec::new(),
        };
        Ok(self.ask_store(self.platform.commit(commit)).await? == Committed::Done)
    }

    /// Takes the lease for a new connection, and gives that connection's generation.
    pub(super) async fn take_lease(&self, executor_id: &str) -> Result<u64> {
        for _ in 0..8 {
            let (version, lease) = self.load_lease(executor_id).await?;
            let generation = version + 1;
            if self.save_lease(executor_id, generation, &Lease { generation, ..lease }).await? {
                return Ok(generation);
            }
        }
        Err(Error::new(ErrorKind::Storage, "the executor keeps registering elsewhere"))
    }

    /// Renews the lease until another connection has taken it, and then closes this one.
    pub(super) async fn keep_lease(&self, connection: &Connection) {
        let Connection { executor_id, generation, .. } = connection;
        let mut pause = self.round();
        loop {
            sleep(pause).await;
            pause = Backoff::RETRY.delay(1).min(self.round());
            let Ok((version, lease)) = self.load_lease(executor_id).await else { continue };
            if lease.generation > *generation {
                return connection.peer.close(close::REPLACED, "replaced by a newer connection");
            }
            let renewed = Lease { generation: *generation, ..lease };
            if let Ok(true) = self.save_lease(executor_id, version + 1, &renewed).await {
                pause = self.round();
            }
        }
    }

    async fn open_sessions(&self, executor_id: &str) -> Result<BTreeSet<String>> {
        let open = self.ask_store(self.platform.list_open(Some(executor_id))).await?;
        Ok(open
            .iter()
            .filter_map(|(id, _)| id.strip_prefix(SESSION_PREFIX))
            .map(Into::into)
            .collect())
    }

    /// Ends the open turns that a new connection did not list, and cancels those that were ended
    /// while it was away. Sessions at rest are checked when they are next used.
    pub(super) async fn review_sessions(&self, connection: &Connection) {
        let mut failures = 0_u32;
        while self.review_once(connection).await.is_err() {
            sleep(Backoff::RETRY.delay(failures)).await;
            failures = failures.saturating_add(1);
        }
    }

    async fn review_once(&self, connection: &Connection) -> Result<()> {
        let executor_id = &connection.executor_id;
        let mut sessions = self.open_sessions(executor_id).await?;
        let (version, mut lease) = self.load_lease(executor_id).await?;
        let has_abandoned = !lease.abandoned.is_empty();
        sessions.append(&mut lease.abandoned);
        for_each(sessions, |session_id| self.review(connection, session_id)).await?;
        if has_abandoned && lease.generation == connection.generation {
            // If this loses to a renewal, the next registration repeats harmless cancels.
            self.save_lease(executor_id, version + 1, &lease).await?;
        }
        Ok(())
    }

    async fn review(&self, connection: &Connection, session_id: String) -> Result<()> {
        let caller = connection.caller(&session_id);
        let attach = |draft: &mut Draft<'_>| {
            let _ = draft.attach(caller);
            Ok(draft.ledger.abandoned_on(caller.executor_id))
        };
        for turn_id in self.transact(&session_id, attach).await? {
            let cancel = TurnCancelParams::new(&session_id, &*turn_id).with_reason("lease_expired");
            if caller.listed_session
                && let Err(error) = connection.peer.call::<TurnCancel>(&cancel).await
                && error.is_retryable()
            {
                return Err(error);
            }
            let forget = |draft: &mut Draft<'_>| {
                draft.ledger.forget_stranded(&turn_id);
                Ok(())
            };
            self.transact(&session_id, forget).await?;
        }
        Ok(())
    }

    /// Ends an executor's open turns, unless it has registered since `generation`.
    pub(super) async fn expire(&self, executor_id: &str, generation: u64) -> Result<()> {
        let sessions = self.open_sessions(executor_id).await?;
        let (version, mut lease) = self.load_lease(executor_id).await?;
        if lease.generation > generation {
            return Ok(());
        }
        if !sessions.is_subset(&lease.abandoned) {
            lease.abandoned.extend(sessions.iter().cloned());
            if !self.save_lease(executor_id, version + 1, &lease).await? {
                return Ok(());
            }
        }
        let expire = |draft: &mut Draft<'_>| {
            draft.expire(executor_id, generation);
            Ok(())
        };
        for_each(sessions, |session_id| async move { self.transact(&session_id, expire).await })
            .await
    }

    /// Gives each absent executor's lease version, and for how many rounds it has stood. `earlier`
    /// is what the last round gave.
    async fn sweep_once(&self, earlier: &Sightings) -> Result<Sightings> {
        let open = self.ask_store(self.platform.list_open(None)).await?;
        let holders: BTreeSet<_> = open.into_iter().map(|(_, holder)| holder).collect();
        let mut seen = Sightings::new();
        for executor_id in holders.into_iter().filter(|id| self.connection(id).is_none()) {
            if let Ok((version, _)) = self.load_lease(&executor_id).await {
                let unchanged = earlier.get(&executor_id).filter(|(then, _)| *then == version);
                let rounds = unchanged.map_or(0, |(_, rounds)| rounds.saturating_add(1));
                seen.insert(executor_id, (version, rounds));
            }
        }
        if seen.values().any(|(_, rounds)| *rounds > 0) {
            self.overwrite(PROBE_ID, "null".into()).await?;
        }
        for (executor_id, (version, rounds)) in &seen {
            if *rounds >= ROUNDS_PER_LEASE {
                // Each registration since then has a higher generation than this version.
                let _ = self.expire(executor_id, *version).await;
            }
        }
        Ok(seen)
    }
}

type Sightings = BTreeMap<String, (u64, u32)>;

/// Tries every session, and gives the first failure.
async fn for_each<F: Future<Output = Result<()>>>(
    sessions: BTreeSet<String>,
    step: impl Fn(String) -> F,
) -> Result<()> {
    let steps = stream::iter(sessions).map(step).buffer_unordered(AT_A_TIME);
    steps.fold(Ok(()), async |all, one| all.and(one)).await
}

/// Ends the turns that a dead process, or this one's last life, left open.
pub(super) async fn sweep(hub: Weak<Hub>) {
    let mut seen = Sightings::new();
    while let Some(hub) = hub.upgrade() {
        // If the store fails, nobody could renew a lease either, so every lease starts over.
        seen = hub.sweep_once(&seen).await.unwrap_or_default();
        hub.forget_unused_slots();
        let pause = hub.round();
        drop(hub);
        sleep(pause).await;
    }
}
