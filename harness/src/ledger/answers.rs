//! The steps around an answer to an interaction or to a custom tool call. It is logged first, and
//! then delivered until the agent has it or its turn is over.

use bma_executor_protocol::methods::{self as m, Method};
use bma_executor_protocol::types::{
    CustomToolResultResult, InteractionCancelReason, InteractionOutcome, InteractionResponseParams,
    InteractionResponseResult, InteractionScope,
};
use bma_executor_rpc::json::to_json;
use bma_executor_rpc::{Error, ErrorExt, ErrorKind};

use super::attempts::{Attempts, Ordinal};
use super::calls::{Answered, Attempt, Intent, Plan, Planned, Recorded, attach_if_owner};
use super::digest::digest;
use super::draft::Draft;
use super::ending::Ending;
use super::entry::Record;
use super::state::Ledger;
use super::waits::{LoggedAnswer, WaitKind};

/// What the two methods differ in.
pub(crate) trait AnswerMethod: Method + Sized {
    const KIND: WaitKind;

    fn session_id(params: &Self::Params) -> &str;
    fn wait_id(params: &Self::Params) -> &str;
    fn record(params: &Self::Params) -> Record;
    fn receipt(is_accepted: bool) -> Self::Result;
    fn is_accepted(receipt: &Self::Result) -> bool;
}

impl AnswerMethod for m::InteractionResponse {
    const KIND: WaitKind = WaitKind::Interaction;

    fn session_id(params: &Self::Params) -> &str {
        &params.session_id
    }

    fn wait_id(params: &Self::Params) -> &str {
        &params.interaction_id
    }

    fn record(params: &Self::Params) -> Record {
        Record::InteractionAnswered(params.clone().into())
    }

    fn receipt(is_accepted: bool) -> Self::Result {
        InteractionResponseResult::new(is_accepted)
    }

    fn is_accepted(receipt: &Self::Result) -> bool {
        receipt.accepted
    }
}

impl AnswerMethod for m::AgentCustomToolResult {
    const KIND: WaitKind = WaitKind::CustomCall;

    fn session_id(params: &Self::Params) -> &str {
        &params.session_id
    }

    fn wait_id(params: &Self::Params) -> &str {
        &params.tool_use_id
    }

    fn record(params: &Self::Params) -> Record {
        Record::CustomToolResult(params.clone().into())
    }

    fn receipt(is_accepted: bool) -> Self::Result {
        CustomToolResultResult::new(is_accepted)
    }

    fn is_accepted(receipt: &Self::Result) -> bool {
        receipt.accepted
    }
}

/// Logs an answer for a resumable turn, whose agent gets it from the log, wherever and whenever that
/// runs. Says whether it is taken, or gives `None` if the answer is for no such turn.
pub(crate) fn store<M: AnswerMethod>(
    params: &M::Params,
    ledger: &mut Ledger,
    draft: &mut Draft<'_>,
) -> Option<bool> {
    let (turn_id, resumable) = ledger.turns().resumable()?;
    if !ledger.waits().is_of_turn(M::wait_id(params), M::KIND, turn_id) {
        return (!resumable.is_running()).then_some(false);
    }
    let digest = digest("", params);
    let place = ledger.waits_mut().answer_mut(M::wait_id(params), M::KIND)?;
    if let Some(logged) = place {
        return Some(logged.digest == digest);
    }
    let position = draft.next_position();
    *place = Some(LoggedAnswer { position, digest, attempts: Attempts::new("", 0) });
    ledger.turns_mut().oldest_resumable_mut()?.owe(position..position + 1);
    log::<M>(params, ledger, draft);
    Some(true)
}

fn log<M: AnswerMethod>(params: &M::Params, ledger: &mut Ledger, draft: &mut Draft<'_>) {
    let record = M::record(params);
    draft.append(record.clone(), None);
    if let Record::InteractionAnswered(answer) = record
        && let Some(tool) = ledger.waits().tool_of(&answer.interaction_id).cloned()
    {
        ledger.approvals_mut().note(&answer, &tool, draft);
    }
}

/// Allows a request that has just been logged. The agent gets that from the log, and as `once`, so
/// that it asks again and a revocation holds.
pub(super) fn allow_unasked(interaction_id: &str, ledger: &mut Ledger, draft: &mut Draft<'_>) {
    let answer = InteractionResponseParams::new(
        interaction_id,
        InteractionOutcome::Allow,
        draft.session_id(),
    )
    .with_scope(InteractionScope::Once);
    if store::<m::InteractionResponse>(&answer, ledger, draft).is_none()
        && let Some(place) = ledger.waits_mut().answer_mut(interaction_id, WaitKind::Interaction)
    {
        let position = draft.next_position();
        let digest = digest("", &answer);
        *place = Some(LoggedAnswer { position, digest, attempts: Attempts::new("", 0) });
        draft.append(Record::InteractionAnswered(answer.into()), None);
    }
}

impl<M: AnswerMethod> Recorded for M {
    const IS_REDELIVERED: bool = true;

    fn ids(params: &Self::Params) -> (&str, Vec<&str>) {
        (M::session_id(params), Vec::new())
    }

    fn before(
        attempt: &Attempt<'_, Self>,
        ledger: &mut Ledger,
        draft: &mut Draft<'_>,
    ) -> Planned<Self> {
        let stale = Ok(Plan::Answer(M::receipt(false)));
        // An agent can still be waiting in a turn that has ended in the log, and must not go on.
        if !attach_if_owner(attempt.to, ledger, draft)? || ledger.holder().is_none() {
            return stale;
        }
        if attempt.intent != Intent::Redelivery
            && let Some(is_taken) = store::<M>(attempt.params, ledger, draft)
        {
            return Ok(Plan::Answer(M::receipt(is_taken)));
        }
        let digest = digest("", attempt.params);
        match ledger.waits_mut().answer_mut(M::wait_id(attempt.params), M::KIND) {
            Some(Some(logged))
                if logged.digest == digest || attempt.intent == Intent::Redelivery =>
            {
                let ordinal = logged.attempts.add(attempt.id);
                if logged.attempts.are_used_up() {
                    ledger.abandon(Ending::UNREADABLE, draft);
                    return Err(Error::too_large(Ending::UNREADABLE.why));
                }
                Ok(Plan::Send(ordinal))
            }
            Some(Some(_)) => stale,
            _ if attempt.intent == Intent::Redelivery => stale,
            Some(unanswered) => {
                let attempts = Attempts::new(attempt.id, to_json(attempt.params).len());
                *unanswered =
                    Some(LoggedAnswer { position: draft.next_position(), digest, attempts });
                log::<M>(attempt.params, ledger, draft);
                Ok(Plan::Send(Ordinal::First))
            }
            None => Ok(Plan::Send(Ordinal::Uncounted)),
        }
    }

    fn after(
        attempt: &Attempt<'_, Self>,
        ordinal: Ordinal,
        answer: &mut Answered<Self>,
        ledger: &mut Ledger,
        draft: &mut Draft<'_>,
    ) {
        let id = M::wait_id(attempt.params);
        match (ordinal, &*answer) {
            (Ordinal::Uncounted, Ok(receipt)) if M::is_accepted(receipt) => {
                draft.append_once(M::record(attempt.params), attempt.id.into());
            }
            (Ordinal::Uncounted, _) => {}
            (Ordinal::First, Ok(receipt)) => {
                let was_waiting = ledger.waits_mut().end(id, M::KIND);
                if was_waiting && !M::is_accepted(receipt) && M::KIND == WaitKind::Interaction {
                    draft.cancel_interaction(id, InteractionCancelReason::ResolvedLocally);
                }
            }
            // An agent that took the first attempt says no to a repeat.
            (Ordinal::Repeat, Ok(_)) => {
                ledger.waits_mut().end(id, M::KIND);
                *answer = Ok(M::receipt(true));
            }
            (_, Err(error)) if error.kind() == ErrorKind::Offline => {
                let why = "the answer is in the log, and reaches the agent when that is back";
                *answer = Err(Error::new(ErrorKind::OutcomeUnknown, why));
            }
            (_, Err(error)) if error.is_retryable() => {}
            // The agent could not take it and still waits, so another answer may be given.
            (_, Err(error))
                if error.kind() == ErrorKind::TooLarge
                    || (ordinal == Ordinal::First && error.kind() == ErrorKind::Refused) =>
            {
                if let Some(logged) = ledger.waits_mut().answer_mut(id, M::KIND) {
                    *logged = None;
                }
            }
            (_, Err(_)) => {
                ledger.waits_mut().end(id, M::KIND);
            }
        }
    }
}
