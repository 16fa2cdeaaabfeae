//! Stops tool sessions by their records: at the application's word, at a shutdown, and when the
//! process that assigned them has died.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use bma_executor_protocol::methods::SessionStop;
use bma_executor_protocol::types::{JsonRpcErrorCode as Code, SessionStopParams};
use bma_executor_rpc::{ErrorKind, Result};
use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use super::record::{Tenancy, ToolRecord};
use super::registration::Registration;
use crate::cluster::leases::ROUNDS_TO_EXPIRE;
use crate::cluster::members::Members;
use crate::cluster::messages::CallMode;
use crate::cluster::remote::Remote;

/// How long a shutdown waits for the executors. Another process's sweep stops what is left.
const SHUTDOWN_PATIENCE: Duration = Duration::from_secs(5);

/// By session and executor: the tenancy as it was last seen, and for how many rounds it has stood.
type Sightings = BTreeMap<(String, String), (Tenancy, u32)>;

/// Says whether the executor had the session.
pub(super) async fn send_stop(executor: &Remote, session_id: &str, reason: &str) -> Result<bool> {
    match executor
        .call::<SessionStop>(&SessionStopParams::new(reason, session_id), CallMode::Plain)
        .await
    {
        Ok(_) => Ok(true),
        Err(error) if error.code() == Some(Code::SESSION_NOT_ACTIVE) => Ok(false),
        Err(error) => Err(error),
    }
}

async fn release(
    members: &Members,
    session_id: &str,
    executor_id: &str,
    tenancy: &Tenancy,
) -> Result<()> {
    ToolRecord::update(members.logs().storage(), session_id, |record| {
        record.release(executor_id, tenancy.keeper())
    })
    .await
}

/// Says whether it was assigned anywhere.
pub(crate) async fn stop_by_id(
    members: &Arc<Members>,
    session_id: &str,
    reason: &str,
) -> Result<bool> {
    let (_, record) = ToolRecord::load(members.logs().storage(), session_id).await?;
    for (executor_id, tenancy) in record.assigned() {
        send_stop(&Remote::new(members, executor_id), session_id, reason).await?;
        release(members, session_id, executor_id, tenancy).await?;
    }
    Ok(!record.assigned().is_empty())
}

/// Stops the sessions that this process has assigned.
pub(crate) async fn stop_own(members: &Arc<Members>) {
    let stops = members.assignments().open().into_iter().map(
        async |((executor_id, session_id), assignment)| {
            let executor = Remote::new(members, &executor_id);
            assignment.end("the harness has shut down");
            if send_stop(&executor, &session_id, "shutdown").await.is_ok() {
                Registration::new(&executor, &session_id, &assignment).close().await;
            }
        },
    );
    let _ = timeout(SHUTDOWN_PATIENCE, join_all(stops)).await;
}

pub(crate) async fn keep_sweeping(members: Weak<Members>) {
    let mut seen = Sightings::new();
    while let Some(members) = members.upgrade() {
        // If the store fails, nobody could renew a session either, so each count starts over.
        seen = sweep(&members, &seen).await.unwrap_or_default();
        let pause = members.leases().round();
        drop(members);
        sleep(pause).await;
    }
}

async fn sweep(members: &Arc<Members>, earlier: &Sightings) -> Result<Sightings> {
    let storage = members.logs().storage();
    let mut seen = Sightings::new();
    for session_id in ToolRecord::assigned_sessions(storage).await? {
        let Ok((_, record)) = ToolRecord::load(storage, &session_id).await else { continue };
        for (executor_id, tenancy) in record.assigned() {
            let key = (session_id.clone(), executor_id.clone());
            let unchanged = earlier.get(&key).filter(|(then, _)| then == tenancy);
            let rounds = unchanged.map_or(0, |(_, rounds)| rounds.saturating_add(1));
            seen.insert(key, (tenancy.clone(), rounds));
        }
    }
    if seen.values().any(|(_, rounds)| *rounds > 0) {
        storage.require_writable().await?;
    }
    let orphans = seen.iter().filter(|(_, (_, rounds))| *rounds >= ROUNDS_TO_EXPIRE);
    join_all(orphans.map(async |((session_id, executor_id), (tenancy, rounds))| {
        let is_over =
            match send_stop(&Remote::new(members, executor_id), session_id, "orphaned").await {
                // An executor that is offline for a lease stops its sessions itself.
                Err(error) if error.kind() == ErrorKind::Offline => *rounds >= 2 * ROUNDS_TO_EXPIRE,
                Err(error) => !error.is_retryable(),
                Ok(_) => true,
            };
        if is_over {
            let _ = release(members, session_id, executor_id, tenancy).await;
        }
    }))
    .await;
    Ok(seen)
}
