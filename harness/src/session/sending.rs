//! A message's way to a turn: the running one, or a new one on the right executor.

use std::sync::Arc;
use std::time::Duration;

use bma_executor_protocol::methods::TurnCancel;
use bma_executor_protocol::types::{JsonRpcErrorCode as Code, TurnCancelParams, TurnStartParams};
use bma_executor_rpc::json::to_json;
use bma_executor_rpc::{Error, ErrorExt, ErrorKind, Result, reasons};
use tokio::time::Instant;

use super::destination::{Destination, owner_in};
use super::message::{Delivery, Sent};
use super::{absent_agent, compacting};
use crate::cluster::line::Place;
use crate::cluster::members::Members;
use crate::cluster::messages::CallMode;
use crate::cluster::placement::{Placement, room_on};
use crate::cluster::remote::Remote;
use crate::ledger::attempts::{LARGE_BYTES, MAX_ATTEMPTS_IF_LARGE};
use crate::ledger::draft::input_key;
use crate::ledger::entry::{Entry, Record};
use crate::ledger::resumable::Reach;
use crate::ledger::state::{Ledger, NO_EXECUTOR};
use crate::ledger::turns::as_input;

/// A filter can come to admit an executor, and nothing tells of that.
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// How a message meets a running turn.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Manner {
    Sent { delivery: Delivery, may_steer_anyway: bool },
    FromQueue,
}

pub(super) struct Sending<'a> {
    members: &'a Arc<Members>,
    destination: &'a Destination,
    start: &'a mut TurnStartParams,
    manner: Manner,
    place: &'a mut Place,
    /// Whether the last attempt found that it may wait in the queue.
    may_queue: bool,
}

impl<'a> Sending<'a> {
    pub(super) fn new(
        members: &'a Arc<Members>,
        destination: &'a Destination,
        start: &'a mut TurnStartParams,
        manner: Manner,
        place: &'a mut Place,
    ) -> Self {
        Self { members, destination, start, manner, place, may_queue: false }
    }

    /// Gives `None` if the message is to be queued.
    pub(super) async fn run(mut self) -> Result<Option<Sent>> {
        let mut give_up = Instant::now() + self.members.settings().request_timeout;
        let mut in_doubt = None;

        let mut losses = 0;
        loop {
            let error = match Box::pin(self.attempt()).await {
                Ok(sent) => return Ok(Some(sent)),
                Err(error)
                    if self.may_queue
                        && (has_no_room(&error) || error.code() == Some(Code::CONFLICT)) =>
                {
                    return Ok(None);
                }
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
                        && !error.has_reason(reasons::TURN_RUNNING)
                }
            };
            if !is_passing || Instant::now() >= give_up {
                return Err(in_doubt.unwrap_or(error));
            }
            self.place.wait(LONGEST_PAUSE.min(give_up - Instant::now())).await;
        }
    }

    fn sent(&self, turn_id: &str, executor_id: &str) -> Sent {
        Sent {
            turn_id: turn_id.to_owned(),
            executor_id: executor_id.to_owned(),
            input_id: self.start.input_id.clone(),
            started_turn: turn_id == self.start.turn_id,
            is_queued: false,
            lost_context: false,
            rebuilt_context: false,
        }
    }

    /// One try, with no waiting.
    pub(super) async fn attempt(&mut self) -> Result<Sent> {
        let outcome = self.steer_or_start().await;
        if !outcome.as_ref().is_err_and(has_no_room) {
            self.place.want(Vec::new());
        }
        outcome
    }

    /// The turn that the message is for, unless it is to start its own.
    fn turn_to_steer<'l>(&mut self, ledger: &'l Ledger) -> Result<Option<&'l str>> {
        let conflict = |why| Error::refused(Code::CONFLICT, why);
        let input_id = &self.start.input_id;
        let turns = ledger.turns();
        let is_queued = ledger.queue().has(input_id);
        let Manner::Sent { delivery, may_steer_anyway } = self.manner else {
            return match ledger.next_to_start() {
                Some(next) if next.input_id() == input_id => Ok(None),
                _ if is_queued => Err(conflict("the message is not the next of the queue")),
                _ => Err(Error::new(ErrorKind::Stale, "the message was dropped from the queue")),
            };
        };
        let sent_to = turns.turn_holding(input_id);
        let queues = matches!(delivery, Delivery::NextTurn | Delivery::SteerOrQueue);
        self.may_queue = (queues || is_queued) && sent_to.is_none();
        if is_queued && self.may_queue {
            return Err(conflict("the message is queued"));
        } else if turns.is_open(&self.start.turn_id) {
            return Ok(None);
        } else if sent_to.is_some() {
            return Ok(sent_to);
        } else if queues && !ledger.queue().is_empty() {
            return Err(conflict("earlier messages are queued"));
        }
        match (turns.running().next_back(), delivery) {
            (None, Delivery::NextTurn) if ledger.holder().is_some() => {
                Err(conflict("a turn is starting"))
            }
            (None, _) => Ok(None),
            (Some(_), Delivery::StartOnly | Delivery::NextTurn) => {
                Err(conflict("a turn is running").with_reason(reasons::TURN_RUNNING))
            }
            (Some(turn_id), _)
                if may_steer_anyway || turns.admits_settings(turn_id, self.start) =>
            {
                Ok(Some(turn_id))
            }
            (Some(_), _) => {
                let why = "the running turn has other metadata or config than the message";
                Err(conflict(why).with_reason(reasons::SETTINGS_DIFFER))
            }
        }
    }

    async fn steer_or_start(&mut self) -> Result<Sent> {
        if let Destination::Pool(_) = self.destination {
            self.members.introductions(None).await?;
        }
        let log = self.members.logs().open(&self.start.session_id);
        let read_ledger = || log.transact(Duration::ZERO, |ledger, _| Ok(ledger.clone()));
        // The ledger first: an input that leaves it has reached the log by then.
        let ledger = read_ledger().await?;
        self.start.executor_session_ref = ledger.conversation().session_ref().map(str::to_owned);

        if let Some(position) = log.records().find(&input_key(&self.start.input_id)).await?
            && let Some(Entry { record: Record::Input(logged), .. }) =
                log.read(position, 1).await?.pop()
        {
            return Ok(self.sent(&logged.turn_id, read_ledger().await?.owner().map_or("", |id| id)));
        }
        let owner = owner_in(self.members, &ledger);
        let is_repeat = ledger.turns().is_open(&self.start.turn_id);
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
        if let Some(turn_id) = self.turn_to_steer(&ledger)? {
            let params = as_input(self.start, turn_id);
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
            Destination::Executor(chosen)
                if self.manner == Manner::FromQueue && ledger.holder().is_none() =>
            {
                self.start_in_line_for(chosen, &ledger).await
            }
            Destination::Owner if self.manner == Manner::FromQueue && ledger.holder().is_none() => {
                self.start_in_line_for(&owner?, &ledger).await
            }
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
        &mut self,
        pool: &Placement,
        keeper: Option<Remote>,
        ledger: &Ledger,
    ) -> Result<Sent> {
        if let Some(claim) = keeper.and_then(|owner| pool.only(owner).next()) {
            match self.start_in_line_for(claim.executor(), ledger).await {
                // It will never have room again, so the session moves.
                Err(error) if error.has_reason(reasons::SHUTTING_DOWN) => {}
                Err(error) if has_no_room(&error) => return Err(owner_is_full(claim.executor())),
                outcome => return outcome,
            }
        }
        for claim in pool.candidates(self.members).await? {
            if self.place.is_served_by(claim.executor().id(), claim.room()) {
                match self.start_on(claim.executor(), ledger).await {
                    Err(error) if has_no_room(&error) => {}
                    outcome => return outcome,
                }
            }
        }
        let admitted = pool.admitted(self.members);
        self.place.want(if admitted.is_empty() { vec![NO_EXECUTOR.into()] } else { admitted });
        Err(Error::busy("no connected agent of the pool has room for the session"))
    }

    /// Starts on this executor, unless its room is for those who have waited longer.
    async fn start_in_line_for(&mut self, executor: &Remote, ledger: &Ledger) -> Result<Sent> {
        let must_wait = self.place.is_contested(executor.id())
            && !self.place.is_served_by(executor.id(), room_on(executor).await?);
        let outcome = if must_wait {
            Err(owner_is_full(executor))
        } else {
            self.start_on(executor, ledger).await
        };
        if outcome.as_ref().is_err_and(has_no_room) {
            self.place.want(vec![executor.id().into()]);
        }
        outcome
    }

    async fn start_on(&self, executor: &Remote, ledger: &Ledger) -> Result<Sent> {
        let mode = match (self.manner, self.destination) {
            (Manner::FromQueue, Destination::Pool(pool)) => CallMode::Queued(pool.reach()),
            (Manner::FromQueue, _) => CallMode::Queued(Reach::SameExecutor),
            (_, Destination::Pool(pool)) => CallMode::Pooled(pool.reach()),
            _ => CallMode::Guarded,
        };
        let result = executor.start(self.start, mode).await;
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

fn owner_is_full(owner: &Remote) -> Error {
    Error::busy(&format!("the session waits for its executor {}, which has no room", owner.id()))
}
