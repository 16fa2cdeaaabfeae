//! Which connection an executor is on, across processes, and what happens when it has none.
//!
//! Each executor has a record in the store. The process that holds its socket keeps raising the
//! record's version, so another can tell that it is alive without the two sharing a clock.

use std::collections::{BTreeSet, HashMap};
use std::sync::Weak;

use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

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
    async fn load_lease(&self, executor_id: &str) -> Result<(u64, Lease)> {
        let id = [EXECUTOR_PREFIX, executor_id].concat();
        let Some(stored) = self.ask_store(self.platform.load(&id)).await? else {
            return Ok((0, Lease::default()));
        };
        let damaged = |_| Error::new(ErrorKind::Storage, "an executor's record is damaged");
        Ok((stored.version, serde_json::from_str(&stored.state).map_err(damaged)?))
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
        loop {
            sleep(self.settings.lease / 4).await;
            let Ok((version, lease)) = self.load_lease(&connection.executor_id).await else {
                continue;
            };
            if lease.generation > connection.generation {
                return connection.peer.close(close::REPLACED, "replaced by a newer connection");
            }
            let _ = self.save_lease(&connection.executor_id, version + 1, &lease).await;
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
            Ok(draft.attach(caller).ok().and_then(|()| draft.ledger.abandoned_turn.clone()))
        };
        let abandoned = self.transact(&session_id, attach).await?;
        let Some(turn_id) = abandoned.filter(|_| caller.listed_session) else { return Ok(()) };
        let cancel = TurnCancelParams::new(session_id, &*turn_id).with_reason("lease_expired");
        match connection.peer.call::<TurnCancel>(&cancel).await {
            Err(error) if error.is_retryable() => Err(error),
            _ => Ok(()),
        }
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

    /// `seen` has each absent executor's lease version, and since when it has stood.
    async fn sweep_once(&self, seen: &mut HashMap<String, (u64, Instant)>) -> Result<()> {
        let open = self.ask_store(self.platform.list_open(None)).await?;
        let earlier = std::mem::take(seen);
        for (_, executor_id) in open {
            if seen.contains_key(&executor_id) || self.connection(&executor_id).is_some() {
                continue;
            }
            let (version, lease) = self.load_lease(&executor_id).await?;
            let unchanged = earlier.get(&executor_id).filter(|(then, _)| *then == version);
            let since = unchanged.map_or_else(Instant::now, |(_, since)| *since);
            if since.elapsed() >= self.settings.lease {
                let _ = self.expire(&executor_id, lease.generation).await;
            }
            seen.insert(executor_id, (version, since));
        }
        Ok(())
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

/// Ends the turns that a dead process, or this one's last life, left open.
pub(super) async fn sweep(hub: Weak<Hub>) {
    let mut seen = HashMap::new();
    while let Some(hub) = hub.upgrade() {
        if hub.sweep_once(&mut seen).await.is_err() {
            // Nobody could renew a lease meanwhile, so every lease starts over.
            seen.clear();
        }
        hub.forget_unused_slots();
        let pause = hub.settings.lease / 4;
        drop(hub);
        sleep(pause).await;
    }
}
