//! A message's way to a turn: the running one, or a new one on the right executor.

use std::sync::Arc;
use std::time::Duration;

use bma_executor_protocol::methods::TurnCancel;
use bma_executor_protocol::types::{
    JsonRpcErrorCode as Code, TurnCancelParams, TurnInputParams, TurnStartParams,
};
use bma_executor_rpc::json::to_json;
use bma_executor_rpc::time::Backoff;
use bma_executor_rpc::{Error, ErrorExt, ErrorKind, Result, reasons};
use tokio::time::{Instant, sleep};

use super::destination::{Destination, owner_in};
use super::message::{Sent, UserMessage};
use super::{absent_agent, compacting};
use crate::cluster::members::Members;
use crate::cluster::messages::CallMode;
use crate::cluster::placement::Placement;
use crate::cluster::remote::Remote;
use crate::ledger::attempts::{LARGE_BYTES, MAX_ATTEMPTS_IF_LARGE};
use crate::ledger::draft::input_key;
use crate::ledger::entry::{Entry, Record};
use crate::ledger::state::Ledger;

/// For a turn that is about to end, a connection about to return, or a pool about to have room.
const RETRY: Backoff = Backoff::new(Duration::from_millis(10), Duration::from_secs(1));

pub(super) struct Sending<'a> {
    members: &'a Arc<Members>,
    destination: &'a Destination,
    start: TurnStartParams,
    may_steer_anyway: bool,
}

impl<'a> Sending<'a> {
    pub(super) fn new(
        members: &'a Arc<Members>,
        destination: &'a Destination,
        message: UserMessage,
        session_id: &str,
    ) -> Self {
        Self {
            members,
            destination,
            may_steer_anyway: message.may_steer_anyway(),
            start: message.into_start(session_id),
        }
    }

    pub(super) async fn run(mut self) -> Result<Sent> {
        let mut give_up = Instant::now() + self.members.settings().request_timeout;
        let mut in_doubt = None;
        let mut failures = 0;
        let mut losses = 0;
        loop {
            let error = match Box::pin(self.attempt()).await {
                Ok(sent) => return Ok(sent),
                Err(error) => error,
            };
            if error.has_reason(reasons::COMPACTING) {
                let session_id = &self.start.session_id;
                let outcome = compacting::wait_out(self.members, self.destination, session_id);
                Box::pin(outcome).await?;
                give_up = Instant::now() + self.members.settings().request_timeout;
                continue;
            }
            let is_pooled = matches!(self.destination, Destination::Pool(_));
            let is_passing = match error.kind() {
                ErrorKind::OutcomeUnknown => {
                    in_doubt = Some(error.clone());
                    losses += 1;
                    losses < MAX_ATTEMPTS_IF_LARGE || to_json(&self.start).len() <= LARGE_BYTES
                }
                ErrorKind::Offline | ErrorKind::Storage => in_doubt.is_some(),
                _ if is_pooled && error.code() == Some(Code::EXECUTOR_BUSY) => true,
                _ => {
                    in_doubt = None;
                    error.code() == Some(Code::CONFLICT)
                        && !error.has_reason(reasons::SETTINGS_DIFFER)
                }
            };
            if !is_passing || Instant::now() >= give_up {
                return Err(in_doubt.unwrap_or(error));
            }
            sleep(RETRY.delay(failures).min(give_up - Instant::now())).await;
            failures += 1;
        }
    }

    fn sent(&self, turn_id: &str, executor_id: &str) -> Sent {
        Sent {
            turn_id: turn_id.to_owned(),
            executor_id: executor_id.to_owned(),
            input_id: self.start.input_id.clone(),
            started_turn: turn_id == self.start.turn_id,
            lost_context: false,
            rebuilt_context: false,
        }
    }

    async fn attempt(&mut self) -> Result<Sent> {
        if let Destination::Pool(_) = self.destination {
            self.members.introductions(None).await?;
        }
        let log = self.members.logs().open(&self.start.session_id);
        let read_ledger = || log.transact(Duration::ZERO, |ledger, _| Ok(ledger.clone()));
        // The ledger first: an input that leaves it has reached the log by then.
        let ledger = read_ledger().await?;
        self.start.executor_session_ref = ledger.conversation().session_ref().map(str::to_owned);
        let TurnStartParams { input, input_id, session_id, turn_id: own_turn, .. } = &self.start;
        if let Some(position) = log.records().find(&input_key(input_id)).await?
            && let Some(Entry { record: Record::Input(logged), .. }) =
                log.read(position, 1).await?.pop()
        {
            return Ok(self.sent(&logged.turn_id, read_ledger().await?.owner().map_or("", |id| id)));
        }
        let owner = owner_in(self.members, &ledger);
        let is_repeat = ledger.turns().is_open(own_turn);
        let wants_to_move = match (self.destination, &owner) {
            (Destination::Owner, _) => false,
            (_, Err(_)) => true,
            (Destination::Executor(chosen), Ok(owner)) => chosen.id() != owner.id(),
            (Destination::Pool(_), Ok(owner)) if is_repeat => owner.presence().is_none(),
            (Destination::Pool(pool), Ok(owner)) => {
                ledger.is_owner_on_trial() || pool.capacity_of(owner).is_none()
            }
        };
        let can_move = wants_to_move && ledger.holder().is_none();
        let sent_to = ledger.turns().turn_holding(input_id);
        let to_steer = sent_to.or(ledger.turns().running().next_back().map(|id| &**id));
        if let Some(turn_id) = to_steer.filter(|_| !is_repeat) {
            if sent_to.is_none()
                && !self.may_steer_anyway
                && !ledger.turns().admits_settings(turn_id, &self.start)
            {
                let why = "the running turn has other metadata or config than the message";
                return Err(
                    Error::refused(Code::CONFLICT, why).with_reason(reasons::SETTINGS_DIFFER)
                );
            }
            let params = TurnInputParams::new(input.clone(), input_id, session_id, turn_id);
            let owner = owner.clone()?;
            match owner.steer(&params, CallMode::Guarded).await {
                Err(error) if is_out_of_reach(&error) && ledger.turns().can_resume(turn_id) => {
                    let is_stored = absent_agent::input(&owner, &params).await?;
                    return if is_stored { Ok(self.sent(turn_id, owner.id())) } else { Err(error) };
                }
                Err(error) if error.kind() == ErrorKind::TurnOver => {}
                Err(error) if error.kind() == ErrorKind::Offline && can_move => {}
                steered => return steered.map(|()| self.sent(turn_id, owner.id())),
            }
        }
        match self.destination {
            Destination::Executor(chosen) if !is_repeat || can_move => {
                self.start_on(chosen, &ledger).await
            }
            Destination::Pool(pool) if ledger.holder().is_none() => {
                self.start_in(pool, owner.ok().filter(|_| !wants_to_move), &ledger).await
            }
            _ => self.start_on(&owner?, &ledger).await,
        }
    }

    async fn start_in(
        &self,
        pool: &Placement,
        keeper: Option<Remote>,
        ledger: &Ledger,
    ) -> Result<Sent> {
        if let Some(owner) = keeper {
            let claim = pool.only(owner).next();
            if let Some(claim) = claim {
                match self.start_on(claim.executor(), ledger).await {
                    // It will never have room again, so the session moves.
                    Err(error) if error.has_reason(reasons::SHUTTING_DOWN) => {}
                    Err(error) if has_no_room(&error) => return Err(no_room()),
                    outcome => return outcome,
                }
            }
        }
        for claim in pool.candidates(self.members).await? {
            match self.start_on(claim.executor(), ledger).await {
                Err(error) if has_no_room(&error) => {}
                outcome => return outcome,
            }
        }
        Err(no_room())
    }

    async fn start_on(&self, executor: &Remote, ledger: &Ledger) -> Result<Sent> {
        let mode = match self.destination {
            Destination::Pool(pool) => CallMode::Pooled(pool.reach()),
            Destination::Owner | Destination::Executor(_) => CallMode::Guarded,
        };
        let result = executor.start(&self.start, mode).await;
        // Nobody can answer a turn that has ended in the log, so it might never make room.
        if let (Err(error), Some(turn_id)) = (&result, ledger.abandoned_turn())
            && error.code() == Some(Code::CONFLICT)
        {
            let cancel = TurnCancelParams::new(&self.start.session_id, &**turn_id);
            executor.call::<TurnCancel>(&cancel, CallMode::Plain).await?;
        }
        let result = result?;
        let earlier_ref = ledger.conversation().session_ref();
        let goes_on = result.resumed || earlier_ref == Some(&result.executor_session_ref);
        let rebuilt_context = !goes_on && result.context_rebuilt == Some(true);
        let lost_context = !goes_on && !rebuilt_context && earlier_ref.is_some();
        Ok(Sent { lost_context, rebuilt_context, ..self.sent(&self.start.turn_id, executor.id()) })
    }
}

fn is_out_of_reach(error: &Error) -> bool {
    error.kind() == ErrorKind::Offline || error.has_reason(reasons::SHUTTING_DOWN)
}

fn has_no_room(error: &Error) -> bool {
    error.code() == Some(Code::EXECUTOR_BUSY) || error.kind() == ErrorKind::Offline
}

fn no_room() -> Error {
    Error::busy("no connected agent of the pool has room for the session")
}
