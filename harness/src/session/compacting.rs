//! Sees a compaction through to a known outcome, be it the caller's own or one that was left behind.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bma_executor_protocol::methods::{Method, SessionCompact, SessionCompactCancel};
use bma_executor_protocol::types::{
    JsonRpcErrorCode as Code, SessionCompactParams, SessionCompactResult,
};
use bma_executor_rpc::compaction::Identity;
use bma_executor_rpc::ids::new_id;
use bma_executor_rpc::time::{Backoff, millis};
use bma_executor_rpc::{Error, ErrorExt, ErrorKind, Result, check_params, debug_as, reasons};
use tokio::time::{Instant, sleep};

use super::destination::{Destination, owner_in};
use crate::cluster::members::Members;
use crate::cluster::messages::CallMode;
use crate::cluster::remote::Remote;
use crate::ledger::calls::require_no_open_turn;
use crate::ledger::compaction::receipt_key;
use crate::ledger::compaction_calls::MAX_SILENCE;
use crate::ledger::entry::Record;
use crate::ledger::state::Ledger;
use crate::log::history;

const RETRY: Backoff = Backoff::new(Duration::from_millis(10), Duration::from_millis(500));
/// The most that the protocol allows.
const DEFAULT_DEADLINE: Duration = Duration::from_secs(300);
/// The protocol needs a name, also for an agent that has declared none.
const UNNAMED_MODEL: &str = "default";

/// The settings of [`Session::compact`](crate::Session::compact).
#[derive(Clone, Default)]
#[must_use]
pub struct CompactOptions {
    model: Option<String>,
    metadata: BTreeMap<String, String>,
    deadline: Option<Duration>,
}

impl CompactOptions {
    /// The agent's first declared model, no metadata, and five minutes.
    pub fn new() -> Self {
        Self::default()
    }

    /// Names the model that is to write the summary.
    pub fn with_model(self, model: impl Into<String>) -> Self {
        Self { model: Some(model.into()), ..self }
    }

    /// Gives the agent metadata, such as model credentials. It is never stored.
    pub fn with_metadata(self, metadata: BTreeMap<String, String>) -> Self {
        Self { metadata, ..self }
    }

    /// Gives up after this time, which is at most five minutes.
    pub fn with_deadline(self, deadline: Duration) -> Self {
        Self { deadline: Some(deadline), ..self }
    }
}

debug_as!(CompactOptions, |it| model: it.model, deadline: it.deadline);

struct Compacting<'a> {
    members: &'a Arc<Members>,
    destination: &'a Destination,
    session_id: &'a str,
}

pub(super) async fn compact(
    members: &Arc<Members>,
    destination: &Destination,
    session_id: &str,
    options: CompactOptions,
) -> Result<SessionCompactResult> {
    let compacting = Compacting { members, destination, session_id };
    loop {
        require_no_open_turn(&compacting.ledger().await?)?;
        // It may be the caller's own, from before a crash.
        if let Some(operation_id) = compacting.wait_out().await?
            && let Some(receipt) = compacting.latest_receipt(&operation_id).await?
        {
            return Ok(receipt);
        }
        let request = compacting.request(&options).await?;
        let outcome = tokio::select! {
            biased;
            outcome = compacting.see_through(&request) => outcome,
            never = compacting.give_signs_of_life(&request.operation_id) => match never {},
        };
        if !outcome.as_ref().is_err_and(|error| error.has_reason(reasons::COMPACTING)) {
            return outcome;
        }
    }
}

/// Waits until the session has no unsettled compaction.
pub(super) async fn wait_out(
    members: &Arc<Members>,
    destination: &Destination,
    session_id: &str,
) -> Result<()> {
    Compacting { members, destination, session_id }.wait_out().await.map(drop)
}

impl Compacting<'_> {
    async fn ledger(&self) -> Result<Ledger> {
        self.members.logs().ledger(self.session_id).await
    }

    /// The owner if it can, and in a pool else another that can.
    async fn executor(&self) -> Result<Remote> {
        let pool = match self.destination {
            Destination::Executor(chosen) => return Ok(chosen.clone()),
            Destination::Owner => return owner_in(self.members, &self.ledger().await?),
            Destination::Pool(pool) => pool,
        };
        self.members.introductions(None).await?;
        let can_compact = |executor: &Remote| {
            pool.capacity_of(executor).is_some()
                && executor.presence().is_some_and(|presence| presence.can_compact())
        };
        let owner = owner_in(self.members, &self.ledger().await?)?;
        if can_compact(&owner) {
            return Ok(owner);
        }
        let candidates = pool.candidates(self.members).await?;
        Ok(candidates.map(|claim| claim.executor().clone()).find(can_compact).unwrap_or(owner))
    }

    async fn call<M: Method>(&self, params: &M::Params) -> Result<M::Result> {
        self.executor().await?.call::<M>(params, CallMode::Guarded).await
    }

    async fn request(&self, options: &CompactOptions) -> Result<SessionCompactParams> {
        let ledger = self.ledger().await?;
        let log = self.members.logs().open(self.session_id);
        let Some(last_input_id) = history::last_input_id(&log, &ledger).await? else {
            return Err(Error::refused(Code::CONFLICT, "the conversation is empty"));
        };
        let presence = self.executor().await?.presence();
        let declared = presence.as_ref().and_then(|it| it.agent()?.models.as_ref()?.first());
        let model = options.model.as_ref().or(declared.map(|model| &model.id));
        let request = SessionCompactParams::new(
            millis(options.deadline.unwrap_or(DEFAULT_DEADLINE)),
            ledger.compactions().context_version(),
            last_input_id,
            options.metadata.clone(),
            model.map_or(UNNAMED_MODEL, String::as_str),
            new_id("compact"),
            self.session_id,
        );
        check_params(request.validate()).map(|()| request)
    }

    async fn give_signs_of_life(&self, operation_id: &str) -> Infallible {
        loop {
            sleep(MAX_SILENCE / 3).await;
            let noted = self.members.logs().change(self.session_id, |ledger, _| {
                ledger.compactions_mut().note_sign_of_life(operation_id);
            });
            let _ = noted.await;
        }
    }

    async fn see_through(&self, request: &SessionCompactParams) -> Result<SessionCompactResult> {
        let failure = match self.ask_until_answered(request).await {
            Ok(receipt) => return Ok(receipt),
            Err(failure) => failure,
        };
        let ledger = self.ledger().await?;
        let own = ledger.compactions().unsettled().map(|unsettled| unsettled.identity());
        if let Some(own) = own.filter(|own| own.operation_id == request.operation_id) {
            self.cancel(own).await.map_err(|error| {
                Error::caused(ErrorKind::OutcomeUnknown, "the compaction is not settled", error)
            })?;
        }
        let logged = self.logged_receipt(&request.operation_id).await?;
        logged.map(|(_, receipt)| receipt).ok_or(failure)
    }

    /// A repeat joins the work that is under way, or gets its receipt.
    async fn ask_until_answered(
        &self,
        request: &SessionCompactParams,
    ) -> Result<SessionCompactResult> {
        let give_up = Instant::now() + Duration::from_millis(request.deadline_ms.unsigned_abs());
        let mut is_in_doubt = false;
        let mut failures = 0;
        loop {
            let error = match self.call::<SessionCompact>(request).await {
                Ok(receipt) => return Ok(receipt),
                Err(error) => error,
            };
            is_in_doubt |= error.kind() == ErrorKind::OutcomeUnknown
                || error.has_reason(reasons::SHUTTING_DOWN);
            let is_passing = matches!(
                error.kind(),
                ErrorKind::OutcomeUnknown | ErrorKind::Offline | ErrorKind::Storage
            ) || error.code() == Some(Code::EXECUTOR_BUSY)
                || error.has_reason(reasons::SHUTTING_DOWN);
            if !(is_in_doubt && is_passing) || Instant::now() >= give_up {
                return Err(error);
            }
            sleep(RETRY.delay(failures)).await;
            failures += 1;
        }
    }

    /// Afterwards the compaction is barred for good, or its receipt is in the log.
    async fn cancel(&self, identity: &Identity) -> Result<()> {
        let give_up = Instant::now() + self.members.settings().request_timeout;
        let mut failures = 0;
        loop {
            let answer = self.call::<SessionCompactCancel>(identity).await;
            if !self.ledger().await?.compactions().is_unsettled(&identity.operation_id) {
                return Ok(());
            } else if Instant::now() >= give_up {
                return answer.and(Err(Error::busy("the agent has not stopped compacting")));
            }
            sleep(RETRY.delay(failures)).await;
            failures += 1;
        }
    }

    /// Waits for the unsettled compaction, and cancels it if its caller is gone. Gives its id, if there
    /// was one.
    async fn wait_out(&self) -> Result<Option<String>> {
        let Some(mut seen) = self.ledger().await?.compactions().unsettled().cloned() else {
            return Ok(None);
        };
        let mut seen_since = Instant::now();
        for looks in 0.. {
            sleep(RETRY.delay(looks)).await;
            let Some(now) = self.ledger().await?.compactions().unsettled().cloned() else { break };
            if now != seen {
                seen = now;
                seen_since = Instant::now();
            } else if seen_since.elapsed() >= seen.max_silence() {
                self.cancel(seen.identity()).await?;
                break;
            }
        }
        Ok(Some(seen.identity().operation_id.clone()))
    }

    /// With its position.
    async fn logged_receipt(
        &self,
        operation_id: &str,
    ) -> Result<Option<(u64, SessionCompactResult)>> {
        let log = self.members.logs().open(self.session_id);
        let Some(position) = log.records().find(&receipt_key(operation_id)).await? else {
            return Ok(None);
        };
        Ok(match log.read(position, 1).await?.pop().map(|entry| entry.record) {
            Some(Record::Compacted(receipt)) => Some((position, Arc::unwrap_or_clone(receipt))),
            _ => None,
        })
    }

    /// Its receipt, if nothing has happened since.
    async fn latest_receipt(&self, operation_id: &str) -> Result<Option<SessionCompactResult>> {
        let Some((position, receipt)) = self.logged_receipt(operation_id).await? else {
            return Ok(None);
        };
        Ok((position + 1 == self.ledger().await?.next_position()).then_some(receipt))
    }
}
