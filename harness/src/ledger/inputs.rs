//! The steps around an input to a running turn.
//!
//! It cannot be logged first, since the turn may refuse it. So the ledger holds it until the answer.
//! If that is lost, the turn's events wait until a repeat has settled it.

use bma_executor_protocol::methods::TurnInput;
use bma_executor_protocol::types::{Ack, AgentInputBlock, JsonRpcErrorCode as Code};
use bma_executor_rpc::{Error, ErrorExt, ErrorKind, reasons};

use super::attempts::Ordinal;
use super::calls::{
    Answered, Attempt, Intent, Plan, Planned, Recorded, attach_if_owner, is_unknown,
};
use super::draft::{Draft, input_key};
use super::ending::Ending;
use super::entry::Record;
use super::resume;
use super::state::Ledger;

impl Recorded for TurnInput {
    const IS_REDELIVERED: bool = true;

    fn ids(params: &Self::Params) -> (&str, Vec<&str>) {
        (&params.session_id, vec![&params.turn_id, &params.input_id])
    }

    fn input(params: &Self::Params) -> &[AgentInputBlock] {
        &params.input
    }

    fn before(
        attempt: &Attempt<'_, Self>,
        ledger: &mut Ledger,
        draft: &mut Draft<'_>,
    ) -> Planned<Self> {
        let input = attempt.params;
        let is_owner = attach_if_owner(attempt.to, ledger, draft)?;
        if is_owner && let Some(attempts) = ledger.turns_mut().attempts_of(&input.input_id) {
            let ordinal = attempts.add(attempt.id);
            if attempts.are_used_up() {
                ledger.abandon(Ending::UNREADABLE, draft);
                return Err(Error::too_large(Ending::UNREADABLE.why));
            }
            return Ok(Plan::Send(ordinal));
        }
        if is_owner
            && attempt.intent != Intent::Redelivery
            && resume::must_store_input(&input.turn_id, ledger)
        {
            let is_logged = draft.position_of(input_key(&input.input_id)).is_some();
            return if resume::store_input(input, ledger, draft)?
                || (is_logged && attempt.intent == Intent::Plain)
            {
                Ok(Plan::Answer(Ack::new(true)))
            } else {
                Err(Error::refused(Code::CONFLICT, "the turn takes no input now"))
            };
        }
        let is_open = is_owner && ledger.turns().is_open(&input.turn_id);
        let has_a_turn = ledger.turns().is_starting_with(&input.input_id)
            || draft.position_of(input_key(&input.input_id)).is_some();
        match attempt.intent {
            Intent::Redelivery => Ok(Plan::Answer(Ack::new(false))),
            // The executor would ack it as a repeat, and it would pass for an input of the wrong turn.
            Intent::Guarded | Intent::Queued if has_a_turn => {
                Err(Error::refused(Code::CONFLICT, "the message has a turn"))
            }
            _ if is_open && !has_a_turn => {
                ledger.turns_mut().hold_input(input, attempt.id)?;
                Ok(Plan::Send(Ordinal::First))
            }
            // The agent may still run a turn that has ended in the log, and must get no more of it.
            Intent::Guarded | Intent::Queued => Ok(Plan::Answer(Ack::new(false))),
            Intent::Plain if !has_a_turn && ledger.is_abandoned(&input.turn_id) => {
                Ok(Plan::Answer(Ack::new(false)))
            }
            Intent::Plain => Ok(Plan::Send(Ordinal::Uncounted)),
        }
    }

    fn after(
        attempt: &Attempt<'_, Self>,
        ordinal: Ordinal,
        answer: &mut Answered<Self>,
        ledger: &mut Ledger,
        draft: &mut Draft<'_>,
    ) {
        let input = attempt.params;
        match &*answer {
            Ok(ack) if ack.accepted => {
                ledger.confirm(&input.turn_id, draft);
                ledger.turns_mut().release_input(&input.input_id);
                draft.append_once(Record::Input(input.clone().into()), input_key(&input.input_id));
            }
            Err(error) if is_unknown(error) => {}
            // An attempt that was not sent, or not looked at, says nothing about another.
            Err(error) if error.is_retryable() => {
                let attempts = ledger.turns_mut().attempts_of(&input.input_id);
                if attempts.is_some_and(|attempts| attempts.is_only(attempt.id)) {
                    ledger.turns_mut().release_input(&input.input_id);
                }
            }
            refusal
                if ordinal == Ordinal::First
                    || refusal.as_ref().is_err_and(proves_that_none_was_taken) =>
            {
                ledger.turns_mut().release_input(&input.input_id);
            }
            _ if ledger.turns().turn_holding(&input.input_id).is_some() => {
                ledger.abandon(Ending::INPUT_IN_DOUBT, draft)
            }
            _ => {}
        }
    }
}

fn proves_that_none_was_taken(refusal: &Error) -> bool {
    refusal.has_reason(reasons::INPUT_NOT_TAKEN) || refusal.kind() == ErrorKind::TooLarge
}
