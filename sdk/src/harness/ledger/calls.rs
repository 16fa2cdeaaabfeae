//! The steps around the harness's own calls: one before a call is sent, and one for its answer.

use std::sync::Arc;

use super::{CAME_BACK_WITHOUT, Caller, Closure, Draft, OpenTurn, Standing, Start, input_key};
use crate::harness::Record;
use crate::protocol::methods::{self as m, Method};
use crate::protocol::types::{
    Ack, AgentCustomToolResultParams, AgentTurnConfig, CustomToolResultResult,
    InteractionCancelReason, InteractionResponseParams, InteractionResponseResult,
    JsonRpcErrorCode as Code, SessionCloseParams, SessionCloseResult, TurnInputParams,
    TurnStartParams, TurnStartResult,
};
use crate::support::MAX_ID_BYTES;
use crate::{Error, ErrorKind, Result};

const MAX_OPEN_TURNS: usize = 64;
const MAX_UNANSWERED_INPUTS: usize = 64;
const MAX_EARLIER_OWNERS: usize = 8;
/// An executor remembers 1,024 turns, and a turn has three entries at least.
const REMEMBERED_ENTRIES: u64 = 3 * 1024;

/// One sending of a call.
#[derive(Clone, Copy)]
pub(in crate::harness) struct Attempt<'a> {
    pub(in crate::harness) to: Caller<'a>,
    /// No other attempt has it.
    pub(in crate::harness) id: &'a str,
    /// Whether it carries a user's message, which is never sent once it is in the log.
    pub(in crate::harness) is_message: bool,
}

/// What is to become of a call.
#[derive(Debug, PartialEq)]
pub(in crate::harness) enum Plan<R> {
    Send,
    /// It is not sent, and this is its result.
    Answer(R),
    /// A close for this reason went unanswered. It must be settled first.
    CloseFirst(Arc<str>),
}

/// A method whose calls leave their mark in the ledger.
pub(in crate::harness) trait Recorded: Method {
    /// The session's, and then the others that are remembered.
    fn ids(params: &Self::Params) -> (&str, Vec<&str>);

    fn before(_: &mut Draft<'_>, _: Attempt<'_>, _: &Self::Params) -> Result<Plan<Self::Result>> {
        Ok(Plan::Send)
    }

    /// Run only for the session's owner: a call to another executor is sent, and not recorded.
    fn after(_: &mut Draft<'_>, _: Attempt<'_>, _: &Self::Params, _: &Result<Self::Result>);
}

/// Whether the executor may have acted on a call all the same.
fn is_unknown(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::OutcomeUnknown | ErrorKind::Protocol)
}

fn was_not_sent(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Offline | ErrorKind::Storage)
}

impl Draft<'_> {
    pub(in crate::harness) fn is_owned_by(&self, caller: Caller<'_>) -> bool {
        self.ledger.owner.as_ref() == Some(caller.executor_id)
    }

    fn attach_if_owner(&mut self, caller: Caller<'_>) -> Result<bool> {
        if self.is_owned_by(caller) { self.attach(caller).map(|()| true) } else { Ok(false) }
    }

    /// All that the ledger knows of the last owner's connections means nothing for the next.
    fn hand_over(&mut self, to: Caller<'_>) {
        let stranded = &mut self.ledger.stranded_turns;
        stranded.extend(self.ledger.owner.clone().zip(self.ledger.abandoned_turn.take()));
        stranded.drain(..stranded.len().saturating_sub(MAX_EARLIER_OWNERS));
        let earlier = &mut self.ledger.earlier_owners;
        earlier.extend(self.ledger.owner.replace(to.executor_id.clone()));
        earlier.retain(|owner| owner != to.executor_id);
        earlier.drain(..earlier.len().saturating_sub(MAX_EARLIER_OWNERS));
        if let Closure::Asked(reason) = self.ledger.closure.clone() {
            self.close(&reason);
        }
        (self.ledger.generation, self.ledger.lost_at) = (to.generation, 0);
        self.ledger.turns.clear();
        self.ledger.unanswered_inputs.clear();
        self.ledger.expects_ended = false;
        self.begin_epoch();
    }

    /// A turn that is in the log is sent again only to an owner that surely remembers it.
    fn plan_repeat(&self, turn_id: &str, started_at: u64) -> Plan<TurnStartResult> {
        let ledger = &self.ledger;
        let is_recent = ledger.next_position.saturating_sub(started_at) <= REMEMBERED_ENTRIES;
        if ledger.closure == Closure::Open
            && (ledger.is_open(turn_id) || (is_recent && started_at >= ledger.remembered_from))
        {
            return Plan::Send;
        }
        let session_ref = ledger.session_ref.as_deref().unwrap_or_default();
        Plan::Answer(TurnStartResult::new(true, AgentTurnConfig::new(), session_ref, true, turn_id))
    }

    fn note_start(&mut self, attempt: Attempt<'_>, params: &TurnStartParams) -> Result<()> {
        let TurnStartParams { input, input_id, session_id, turn_id, .. } = params;
        if let Some(repeated) = self.ledger.turns.iter_mut().find(|turn| *turn.id == **turn_id) {
            let of_another = repeated.start.as_mut().filter(|start| *start.attempt != *attempt.id);
            of_another.into_iter().for_each(|start| start.standing = Standing::InDoubt);
            return Ok(());
        }
        if self.ledger.turns.len() >= MAX_OPEN_TURNS {
            self.ledger.turns.retain(|turn| turn.standing() < Some(Standing::InDoubt));
        }
        if self.ledger.turns.len() >= MAX_OPEN_TURNS {
            return Err(Error::busy("the session has too many open turns"));
        }
        if self.ledger.closure == Closure::Closed && self.ledger.acked > 0 {
            // Late events have used sequences that the new conversation starts with.
            self.begin_epoch();
        }
        let start = Start {
            input: TurnInputParams::new(input.clone(), input_id, session_id, turn_id).into(),
            is_parked: false,
            attempt: attempt.id.into(),
            follows_close: false,
            standing: Standing::Sent,
        };
        self.ledger.turns.push(OpenTurn { id: turn_id.as_str().into(), start: Some(start) });
        Ok(())
    }

    /// Logs what the agent took, once, however often the step is run.
    fn log_once(&mut self, key: String, record: Record) {
        if !self.knows(&key) {
            self.append(record, Some(key), None);
        }
    }
}

impl Recorded for m::TurnStart {
    fn ids(params: &TurnStartParams) -> (&str, Vec<&str>) {
        (&params.session_id, vec![&params.turn_id, &params.input_id])
    }

    /// Gives the session to the executor, and opens the turn.
    fn before(
        draft: &mut Draft<'_>,
        attempt: Attempt<'_>,
        params: &TurnStartParams,
    ) -> Result<Plan<TurnStartResult>> {
        let conflict = |why| Err(Error::refused(Code::CONFLICT, why));
        let started_at = draft.position_of(draft.ledger.turn_key(&params.turn_id));
        if attempt.is_message && draft.position_of(input_key(&params.input_id)).is_some() {
            return conflict("the message is in the log");
        }
        if !draft.attach_if_owner(attempt.to)? {
            if draft.ledger.holder().is_some() {
                return conflict("a turn is open on another executor");
            } else if started_at.is_some() {
                return conflict("that turn ran on another executor");
            }
            draft.hand_over(attempt.to);
        }
        match (started_at, &draft.ledger.closure) {
            (Some(position), _) => Ok(draft.plan_repeat(&params.turn_id, position)),
            // A close makes the executor forget its turns, so a start must not cross one.
            (None, Closure::Asked(reason)) => Ok(Plan::CloseFirst(reason.clone())),
            (None, _) => draft.note_start(attempt, params).map(|()| Plan::Send),
        }
    }

    fn after(
        draft: &mut Draft<'_>,
        attempt: Attempt<'_>,
        TurnStartParams { turn_id, .. }: &TurnStartParams,
        answer: &Result<TurnStartResult>,
    ) {
        let is_it = |turn: &OpenTurn| *turn.id == **turn_id;
        let turns = &mut draft.ledger.turns;
        match answer {
            Ok(result) if result.accepted => {
                let was_starting = draft.ledger.is_starting(turn_id);
                let is_open = draft.confirm(turn_id);
                if draft.ledger.closure != Closure::Closed {
                    let session_ref = Some(result.executor_session_ref.as_str());
                    let fit = session_ref.filter(|name| name.len() <= 8 * MAX_ID_BYTES);
                    draft.ledger.session_ref = fit.map(Arc::from);
                }
                // A slow store can let the executor's return overtake its acceptance.
                if was_starting && is_open && attempt.to.generation < draft.ledger.lost_at {
                    draft.fail_turn(turn_id, CAME_BACK_WITHOUT);
                }
            }
            Err(error) if is_unknown(error) => {
                let unanswered = turns.iter_mut().filter(|turn| is_it(turn));
                unanswered.for_each(|turn| turn.demote(Standing::InDoubt));
            }
            // An attempt that was not sent, or not looked at, says nothing about another.
            Err(error) if error.is_retryable() => turns.retain(|turn| {
                let is_alone = |start: &Start| {
                    start.standing == Standing::Sent && *start.attempt == *attempt.id
                };
                !(is_it(turn) && turn.start.as_ref().is_some_and(is_alone))
            }),
            _ => turns.retain(|turn| !is_it(turn) || turn.start.is_none()),
        }
    }
}

impl Recorded for m::TurnInput {
    fn ids(params: &TurnInputParams) -> (&str, Vec<&str>) {
        (&params.session_id, vec![&params.turn_id, &params.input_id])
    }

    fn before(
        draft: &mut Draft<'_>,
        attempt: Attempt<'_>,
        params: &TurnInputParams,
    ) -> Result<Plan<Ack>> {
        let is_noted = |(id, _): &(Arc<str>, _)| **id == *params.input_id;
        if draft.attach_if_owner(attempt.to)?
            && !draft.ledger.unanswered_inputs.iter().any(is_noted)
        {
            let unanswered = &mut draft.ledger.unanswered_inputs;
            unanswered.drain(..(unanswered.len() + 1).saturating_sub(MAX_UNANSWERED_INPUTS));
            unanswered.push((params.input_id.as_str().into(), params.turn_id.as_str().into()));
        }
        Ok(Plan::Send)
    }

    fn after(
        draft: &mut Draft<'_>,
        _: Attempt<'_>,
        params: &TurnInputParams,
        answer: &Result<Ack>,
    ) {
        if answer.as_ref().is_err_and(|error| is_unknown(error) || was_not_sent(error)) {
            return;
        }
        draft.ledger.unanswered_inputs.retain(|(id, _)| **id != *params.input_id);
        if answer.as_ref().is_ok_and(|ack| ack.accepted) {
            draft.confirm(&params.turn_id);
            draft.log_once(input_key(&params.input_id), Record::Input(params.clone().into()));
        }
    }
}

impl Recorded for m::InteractionResponse {
    fn ids(params: &InteractionResponseParams) -> (&str, Vec<&str>) {
        (&params.session_id, Vec::new())
    }

    fn after(
        draft: &mut Draft<'_>,
        attempt: Attempt<'_>,
        params: &InteractionResponseParams,
        answer: &Result<InteractionResponseResult>,
    ) {
        let Ok(result) = answer else { return };
        let was_waiting = draft.end_wait(&params.interaction_id, true);
        if result.accepted {
            draft.log_once(attempt.id.into(), Record::InteractionAnswered(params.clone().into()));
        } else if was_waiting {
            draft.log_cancel(&params.interaction_id, InteractionCancelReason::ResolvedLocally);
        }
    }
}

impl Recorded for m::AgentCustomToolResult {
    fn ids(params: &AgentCustomToolResultParams) -> (&str, Vec<&str>) {
        (&params.session_id, Vec::new())
    }

    fn after(
        draft: &mut Draft<'_>,
        attempt: Attempt<'_>,
        params: &AgentCustomToolResultParams,
        answer: &Result<CustomToolResultResult>,
    ) {
        let Ok(result) = answer else { return };
        draft.end_wait(&params.tool_use_id, false);
        if result.accepted {
            draft.log_once(attempt.id.into(), Record::CustomToolResult(params.clone().into()));
        }
    }
}

impl Recorded for m::SessionClose {
    fn ids(params: &SessionCloseParams) -> (&str, Vec<&str>) {
        (&params.session_id, Vec::new())
    }

    fn before(
        draft: &mut Draft<'_>,
        attempt: Attempt<'_>,
        params: &SessionCloseParams,
    ) -> Result<Plan<SessionCloseResult>> {
        if draft.attach_if_owner(attempt.to)? {
            let ledger = &mut draft.ledger;
            ledger.close_attempt.take_if(|earlier| **earlier != *attempt.id);
            // A start that is on its way can open the session again, ahead of this close.
            let is_open = match ledger.closure {
                Closure::Open => true,
                Closure::Asked(_) => false,
                Closure::Closed => !ledger.turns.is_empty(),
            };
            if is_open {
                ledger.closure = Closure::Asked(params.reason.as_str().into());
                ledger.close_attempt = Some(attempt.id.into());
            }
        }
        Ok(Plan::Send)
    }

    fn after(
        draft: &mut Draft<'_>,
        attempt: Attempt<'_>,
        _: &SessionCloseParams,
        answer: &Result<SessionCloseResult>,
    ) {
        let Closure::Asked(reason) = draft.ledger.closure.clone() else { return };
        let is_only_attempt = draft.ledger.close_attempt.as_deref() == Some(attempt.id);
        match answer {
            Ok(result) => {
                draft.close(&reason);
                draft.ledger.expects_ended = result.closed || !is_only_attempt;
            }
            Err(error) if is_unknown(error) || (was_not_sent(error) && !is_only_attempt) => {}
            Err(_) => (draft.ledger.closure, draft.ledger.close_attempt) = (Closure::Open, None),
        }
    }
}
