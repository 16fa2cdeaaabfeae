//! The steps by which an interrupted turn goes on: its offer to an executor, and what users send
//! while no agent has it.
//!
//! From the interruption until an offer is accepted, the turn's events and appends are refused as
//! busy. So whatever is left of its earlier run can change nothing.

use std::sync::Arc;

use bma_executor_protocol::types::{
    JsonRpcErrorCode as Code, TurnInputParams, TurnOutcome, TurnStartParams, TurnStartResult,
};
use bma_executor_rpc::end_cause::EndCause;
use bma_executor_rpc::ids::MAX_ID_BYTES;
use bma_executor_rpc::resume::RESUME_NUMBER;
use bma_executor_rpc::trace::add_traceparent;
use bma_executor_rpc::{Error, ErrorExt, Result};

use super::draft::{Draft, input_key};
use super::ending::Ending;
use super::entry::{Record, StartedTurn};
use super::labels::Labels;
use super::owner::Caller;
use super::resumable::{Loss, Reach};
use super::state::Ledger;

/// A turn that no agent has.
pub(crate) struct WaitingTurn {
    /// Without its input, which is in the log after `started_at`, and without metadata.
    pub(crate) start: TurnStartParams,
    pub(crate) started_at: u64,
    pub(crate) owner: Arc<str>,
    pub(crate) reach: Reach,
    pub(crate) had_metadata: bool,
    pub(crate) labels: Labels,
    pub(crate) resumes: u32,
}

/// A start that takes up a waiting turn.
pub(crate) struct Offer<'a> {
    pub(crate) to: Caller<'a>,
    pub(crate) start: &'a TurnStartParams,
    /// No other attempt has it.
    pub(crate) attempt: &'a str,
}

/// What the step before an offer decides.
pub(crate) struct Offered {
    /// With its number and what is left of its deadline.
    pub(crate) start: TurnStartParams,
    /// The executor that it was taken from, if that may still be running it.
    pub(crate) abandoned_on: Option<Arc<str>>,
}

pub(crate) fn waiting_turn(ledger: &Ledger, draft: &mut Draft<'_>) -> Option<WaitingTurn> {
    let (turn_id, resumable) = ledger.turns().resumable()?;
    if !resumable.is_waiting() {
        return None;
    }
    let mut start = TurnStartParams::new(Vec::new(), "", draft.session_id(), &**turn_id);
    start.config = ledger.turns().config_of(turn_id, |held| draft.whole_input(held));
    add_traceparent(&mut start, ledger.turns().traceparent_of(turn_id).map(str::to_owned));
    start.executor_session_ref = ledger.conversation().session_ref().map(str::to_owned);
    Some(WaitingTurn {
        start,
        started_at: draft.position_of(ledger.conversation().turn_key(turn_id))?,
        owner: ledger.owner()?.clone(),
        reach: resumable.reach(),
        had_metadata: ledger.turns().had_metadata(turn_id),
        labels: ledger.labels().clone(),
        resumes: resumable.resumes(),
    })
}

/// Fails the turn, if it is still waiting.
pub(crate) fn give_up(turn: &WaitingTurn, why: &str, ledger: &mut Ledger, draft: &mut Draft<'_>) {
    let resumable = ledger.turns().resumable_of(&turn.start.turn_id);
    if resumable.is_some_and(|now| now.is_waiting() && now.resumes() == turn.resumes) {
        ledger.abandon(Ending::not_resumed(why), draft);
    }
}

/// Gives the session to the executor. Gives `None` if the turn is not to be had, as when another
/// process was first.
pub(crate) fn before_offer(
    offer: &Offer<'_>,
    ledger: &mut Ledger,
    draft: &mut Draft<'_>,
) -> Result<Option<Offered>> {
    let Offer { to, start, attempt } = *offer;
    let Some(resumable) = ledger.turns().resumable_of(&start.turn_id) else { return Ok(None) };
    if !resumable.is_waiting() || resumable.shuns(to.executor_id, to.generation) {
        return Ok(None);
    }
    let abandoned_on = ledger.owner().filter(|owner| resumable.shuns(owner, 0)).cloned();
    let abandoned_on = abandoned_on.filter(|owner| owner != to.executor_id);
    if ledger.owner() == Some(to.executor_id) {
        ledger.attach(to, draft)?;
    } else if draft.owed_close(to.executor_id).is_some() {
        // That close would end the turn again.
        return Ok(None);
    } else {
        ledger.replace_owner(to);
    }
    ledger.numbering_mut().begin_epoch(draft.next_position());
    ledger.turns_mut().replace_settings(start);
    let Some(resumable) = ledger.turns_mut().resumable_mut(&start.turn_id) else { return Ok(None) };
    resumable.offer(attempt);

    let mut start = start.clone();
    let millis_left = resumable.deadline_at().map(|at| at.saturating_sub(draft.now()) / 1000);
    start.deadline_ms = millis_left.map(|left| left.max(1).try_into().unwrap_or(i64::MAX));
    let _ = start.set_member(RESUME_NUMBER, resumable.offers().into());
    Ok(Some(Offered { start, abandoned_on }))
}

/// Says whether the turn needs no further offer.
pub(crate) fn after_offer(
    offer: &Offer<'_>,
    answer: &Result<TurnStartResult>,
    ledger: &mut Ledger,
    draft: &mut Draft<'_>,
) -> bool {
    let turn_id = &offer.start.turn_id;
    let started_at = draft.position_of(ledger.conversation().turn_key(turn_id)).unwrap_or_default();
    let Some(resumable) = ledger.turns_mut().resumable_mut(turn_id) else { return true };
    if resumable.open_offer().is_none_or(|open| **open != *offer.attempt) {
        return !resumable.is_waiting();
    }
    match answer {
        Ok(result) if result.accepted => {
            // The opening input follows the turn's first entry, and the start has brought it.
            resumable.accept_offer(started_at + 2..draft.next_position());
            let name = Some(result.executor_session_ref.as_str());
            ledger
                .conversation_mut()
                .set_session_ref(name.filter(|name| name.len() <= 8 * MAX_ID_BYTES));
            if let Some(owner) = ledger.owner_mut() {
                owner.note_accepted_turn();
            }
            let executor_id = offer.to.executor_id.to_string();
            let resumed = StartedTurn { turn_id: turn_id.clone(), executor_id, was_queued: false };
            draft.append(Record::TurnResumed(resumed.into()), None);
            true
        }
        Err(error) if !error.is_retryable() && error.code() != Some(Code::CONFLICT) => {
            let why = format!("the turn could not be resumed: {:.500}", error.to_string());
            ledger.abandon(Ending::not_resumed(&why), draft);
            true
        }
        _ => {
            resumable.withdraw_offer();
            false
        }
    }
}

/// Takes back an offer whose answer was never recorded. `in_flight` are the attempts that the
/// caller's connection still has on their way.
pub(crate) fn withdraw_lost_offer(caller: Caller<'_>, in_flight: &[Arc<str>], ledger: &mut Ledger) {
    if !ledger.is_current_connection(caller) {
        return;
    }
    if let Some(resumable) = ledger.turns_mut().oldest_resumable_mut()
        && resumable.open_offer().is_some_and(|attempt| !in_flight.contains(attempt))
    {
        resumable.withdraw_offer();
    }
}

/// Refuses what an interrupted turn reports, for now.
pub(crate) fn require_an_agent(turn_id: &str, ledger: &Ledger) -> Result<()> {
    if ledger.turns().resumable_of(turn_id).is_some_and(|resumable| !resumable.is_running()) {
        return Err(Error::busy("the turn is yet to be resumed"));
    }
    Ok(())
}

/// A turn must not complete while the log has an input of it that its agent has not taken. If the agent
/// has refused one, the turn is started again, with that input.
pub(crate) fn require_all_inputs_taken(
    turn_id: &str,
    outcome: &TurnOutcome,
    ledger: &mut Ledger,
    draft: &mut Draft<'_>,
) -> Result<()> {
    let Some(resumable) = ledger.turns().resumable_of(turn_id) else { return Ok(()) };
    if *outcome != TurnOutcome::Completed {
        Ok(())
    } else if resumable.owes_inputs() {
        Err(Error::busy("the turn's inputs are being delivered"))
    } else if resumable.has_refused_input() {
        ledger.interrupt(
            Loss::Crash,
            Ending::new(EndCause::Undeliverable, "the agent did not take a message"),
            draft,
        );
        Err(Error::busy("the turn has a further input"))
    } else {
        Ok(())
    }
}

/// Whether an input of this turn must be [stored](store_input), so as not to overtake others. No
/// later turn may start meanwhile.
pub(crate) fn must_store_input(turn_id: &str, ledger: &Ledger) -> bool {
    let resumable = ledger.turns().resumable_of(turn_id);
    resumable.is_some_and(|resumable| {
        !resumable.is_running() || resumable.owes_inputs() || resumable.has_refused_input()
    })
}

/// Logs an input that cannot be sent now. Says whether the turn is one that gets it later.
pub(crate) fn store_input(
    input: &TurnInputParams,
    ledger: &mut Ledger,
    draft: &mut Draft<'_>,
) -> Result<bool> {
    let key = input_key(&input.input_id);
    let is_logged = draft.position_of(key.clone()).is_some();
    // The executor would keep it waiting behind a later turn's start.
    let is_only_turn = ledger.turns().ids().count() == 1;
    // A turn with skills takes no further input.
    let config = ledger.turns().config_of(&input.turn_id, |held| draft.whole_input(held));
    let has_skills = config.is_some_and(|config| config.input_skills.is_some());
    let Some(resumable) = ledger.turns_mut().resumable_mut(&input.turn_id) else {
        return Ok(false);
    };
    if is_logged || has_skills || resumable.is_canceled() || !is_only_turn {
        return Ok(false);
    }
    if !resumable.count_stored_input() {
        return Err(Error::busy("the turn has too many unread inputs"));
    }
    let position = draft.next_position();
    resumable.owe(position..position + 1);
    ledger.turns_mut().release_input(&input.input_id);
    draft.append(Record::Input(input.clone().into()), Some(key));
    Ok(true)
}
