//! The steps around the harness's own calls: one before a call is sent, and one for its answer.

use std::sync::Arc;

use super::{CAME_BACK_WITHOUT, Caller, Closure, Draft, OpenTurn, Standing, Start, input_key};
use crate::harness::Record;
use crate::protocol::types::{
    AgentCustomToolResultParams, InteractionCancelReason, InteractionResponseParams,
    JsonRpcErrorCode as Code, TurnInputParams, TurnStartParams, TurnStartResult,
};
use crate::support::MAX_ID_BYTES;
use crate::{Error, ErrorKind, Result};

const MAX_OPEN_TURNS: usize = 64;
const MAX_UNANSWERED_INPUTS: usize = 64;

/// Whether the executor may have acted on a call all the same.
fn is_unknown(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::OutcomeUnknown | ErrorKind::Protocol)
}

impl Draft<'_> {
    fn is_owned_by(&self, caller: Caller<'_>) -> bool {
        self.ledger.owner.as_ref() == Some(caller.executor_id)
    }

    /// A call to an executor that is not the owner is sent, and is not recorded.
    fn attach_if_owner(&mut self, caller: Caller<'_>) -> Result<bool> {
        if self.is_owned_by(caller) { self.attach(caller).map(|()| true) } else { Ok(false) }
    }

    /// Gives the session to the caller, and opens the turn. `was_logged` is whether the log has
    /// the start of a turn with this id.
    pub(in crate::harness) fn before_start(
        &mut self,
        caller: Caller<'_>,
        params: &TurnStartParams,
        was_logged: bool,
    ) -> Result<()> {
        if self.is_owned_by(caller) {
            self.attach(caller)?;
        } else if self.ledger.holder().is_some() {
            return Err(Error::refused(Code::CONFLICT, "a turn is open on another executor"));
        } else if !was_logged {
            self.ledger.owner = Some(caller.executor_id.clone());
            self.ledger.generation = caller.generation;
            self.ledger.turns.clear();
            self.ledger.abandoned_turn = None;
            self.ledger.unanswered_inputs.clear();
            self.ledger.expects_ended = false;
            self.begin_epoch();
        } else {
            return Err(Error::refused(Code::CONFLICT, "that turn ran on another executor"));
        }
        if let Some(repeated) =
            self.ledger.turns.iter_mut().find(|turn| *turn.id == *params.turn_id)
        {
            if let Some(start) = &mut repeated.start {
                start.standing = Standing::InDoubt;
                start.repeated_in_close = matches!(self.ledger.closure, Closure::Asked(_));
            }
            return Ok(());
        }
        if was_logged {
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
        let TurnStartParams { input, input_id, session_id, turn_id, .. } = params;
        let start = Start {
            input: TurnInputParams::new(input.clone(), input_id, session_id, turn_id).into(),
            follows_close: self.ledger.closure != Closure::Open,
            repeated_in_close: false,
            standing: Standing::Sent,
        };
        self.ledger.turns.push(OpenTurn { id: turn_id.as_str().into(), start: Some(start) });
        Ok(())
    }

    pub(in crate::harness) fn after_start(
        &mut self,
        caller: Caller<'_>,
        turn_id: &str,
        answer: &Result<TurnStartResult>,
    ) {
        if !self.is_owned_by(caller) {
            return;
        }
        let is_it = |turn: &OpenTurn| &*turn.id == turn_id;
        match answer {
            Ok(result) if result.accepted => {
                let was_starting = self.ledger.is_starting(turn_id);
                let is_open = self.confirm(turn_id);
                if self.ledger.closure != Closure::Closed {
                    let session_ref = Some(result.executor_session_ref.as_str());
                    let fit = session_ref.filter(|name| name.len() <= 8 * MAX_ID_BYTES);
                    self.ledger.session_ref = fit.map(Arc::from);
                }
                // A slow store can let the executor's return overtake its acceptance.
                if was_starting && is_open && caller.generation < self.ledger.lost_at {
                    self.fail_turn(turn_id, CAME_BACK_WITHOUT);
                }
            }
            Err(error) if is_unknown(error) => {
                let unanswered = self.ledger.turns.iter_mut().filter(|turn| is_it(turn));
                unanswered.for_each(|turn| turn.demote(Standing::InDoubt));
            }
            // This attempt was not sent, and the mark in the ledger may be an earlier one's.
            Err(error) if error.kind() == ErrorKind::Storage => {
                let is_marked =
                    |turn: &&mut OpenTurn| is_it(turn) && turn.standing() == Some(Standing::Sent);
                self.ledger
                    .turns
                    .iter_mut()
                    .filter(is_marked)
                    .for_each(|turn| turn.demote(Standing::Lapsed));
            }
            // An attempt that was not sent, or not looked at, says nothing about an earlier one.
            Err(error) if error.is_retryable() => {
                self.ledger
                    .turns
                    .retain(|turn| !is_it(turn) || turn.standing() != Some(Standing::Sent));
            }
            _ => self.ledger.turns.retain(|turn| !is_it(turn) || turn.start.is_none()),
        }
    }

    pub(in crate::harness) fn before_input(
        &mut self,
        caller: Caller<'_>,
        params: &TurnInputParams,
    ) -> Result<()> {
        let is_noted = |(id, _): &(Arc<str>, _)| **id == *params.input_id;
        if self.attach_if_owner(caller)? && !self.ledger.unanswered_inputs.iter().any(is_noted) {
            let unanswered = &mut self.ledger.unanswered_inputs;
            unanswered.drain(..(unanswered.len() + 1).saturating_sub(MAX_UNANSWERED_INPUTS));
            unanswered.push((params.input_id.as_str().into(), params.turn_id.as_str().into()));
        }
        Ok(())
    }

    pub(in crate::harness) fn after_input(
        &mut self,
        caller: Caller<'_>,
        params: &TurnInputParams,
        accepted: Result<bool, &Error>,
    ) {
        let says_nothing = |error: &Error| {
            is_unknown(error) || matches!(error.kind(), ErrorKind::Offline | ErrorKind::Storage)
        };
        if !self.is_owned_by(caller) || accepted.is_err_and(says_nothing) {
            return;
        }
        self.ledger.unanswered_inputs.retain(|(id, _)| **id != *params.input_id);
        if matches!(accepted, Ok(true)) {
            self.confirm(&params.turn_id);
            let key = input_key(&params.input_id);
            if !self.knows(&key) {
                self.append(Record::Input(params.clone().into()), Some(key), None);
            }
        }
    }

    pub(in crate::harness) fn after_answer(
        &mut self,
        caller: Caller<'_>,
        params: &InteractionResponseParams,
        accepted: bool,
    ) {
        if !self.is_owned_by(caller) {
            return;
        }
        let was_waiting = self.end_wait(&params.interaction_id, true);
        if accepted {
            self.append(Record::InteractionAnswered(params.clone().into()), None, None);
        } else if was_waiting {
            self.log_cancel(&params.interaction_id, InteractionCancelReason::ResolvedLocally);
        }
    }

    pub(in crate::harness) fn after_tool_result(
        &mut self,
        caller: Caller<'_>,
        params: &AgentCustomToolResultParams,
        accepted: bool,
    ) {
        if self.is_owned_by(caller) {
            self.end_wait(&params.tool_use_id, false);
            if accepted {
                self.append(Record::CustomToolResult(params.clone().into()), None, None);
            }
        }
    }

    pub(in crate::harness) fn before_close(
        &mut self,
        caller: Caller<'_>,
        reason: &str,
    ) -> Result<()> {
        if self.attach_if_owner(caller)? && self.ledger.closure == Closure::Open {
            self.ledger.closure = Closure::Asked(reason.into());
        }
        Ok(())
    }

    pub(in crate::harness) fn after_close(
        &mut self,
        caller: Caller<'_>,
        closed: Result<bool, &Error>,
    ) {
        let Closure::Asked(reason) = self.ledger.closure.clone() else { return };
        match closed {
            _ if !self.is_owned_by(caller) => {}
            Ok(closed) => {
                self.close(&reason);
                self.ledger.expects_ended = closed;
            }
            Err(error) if is_unknown(error) => {}
            Err(_) => self.ledger.closure = Closure::Open,
        }
    }
}
