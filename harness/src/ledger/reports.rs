//! The steps for what an executor reports: events, interactions, and the end of a session. But for
//! that last, the caller is [attached](Ledger::attach) first.

use std::sync::Arc;

use bma_executor_protocol::types::{
    AgentEvent, InteractionCancelParams, InteractionRequestParams, JsonRpcError,
    JsonRpcErrorCode as Code, JsonRpcErrorData,
};
use bma_executor_rpc::{Error, ErrorExt, Result};
use serde_json::value::RawValue;

use super::approvals::Tool;
use super::conversation::Stage;
use super::draft::Draft;
use super::entry::{Received, Record};
use super::owner::{Caller, Owner};
use super::state::Ledger;
use super::waits::WaitKind;
use super::{answers, resume};

const MAX_OPEN_INTERACTIONS: usize = 64;
const MAX_OPEN_CUSTOM_CALLS: usize = 256;

/// Takes an event if it is the next, and gives the highest sequence that is acked.
pub(crate) fn event(event: &Received, ledger: &mut Ledger, draft: &mut Draft<'_>) -> Result<i64> {
    let stored = event.stored();
    let acked = ledger.numbering().acked();
    let is_open = ledger.confirm(&stored.turn_id, draft);
    if !is_open && ledger.is_foreign_turn(&stored.turn_id, draft) {
        return Err(turn_inactive());
    }
    resume::require_an_agent(&stored.turn_id, ledger)?;
    if stored.sequence <= Some(acked) {
        return Ok(acked);
    } else if stored.sequence > Some(acked + 1) {
        let gap = JsonRpcError::new(Code::CONFLICT, "an earlier event is missing");
        return Err(gap
            .with_data(JsonRpcErrorData::new().with_expected_sequence(acked + 1))
            .into());
    }
    let key = stored.key(ledger.numbering().epoch());
    if draft.knows(&key) {
        // It takes its sequence, and is not stored again.
    } else if is_open {
        follow(event, ledger, draft)?;
        if let Some(resumable) = ledger.turns_mut().resumable_mut(&stored.turn_id) {
            resumable.note_new_event();
        }
        draft.append_as(Record::Event(stored.clone()), Some(key), Some(event.json()));
    } else {
        ledger.note_late_event(stored);
        ledger.add_usage(event.usage());
        draft.append_as(Record::LateEvent(stored.clone()), Some(key), Some(event.json()));
    }
    Ok(ledger.numbering_mut().ack_next())
}

/// What an event of an open turn does to the ledger.
fn follow(event: &Received, ledger: &mut Ledger, draft: &mut Draft<'_>) -> Result<()> {
    let stored = event.stored();
    match &stored.event {
        AgentEvent::SessionStatusIdle(idle) => {
            resume::require_all_inputs_taken(&stored.turn_id, &idle.turn_outcome, ledger, draft)?;
        }
        AgentEvent::AgentToolResult(result) => {
            _ = ledger.waits_mut().end(&result.tool_use_id, WaitKind::CustomCall)
        }
        AgentEvent::AgentCustomToolUse(_) => {
            if ledger.waits().count(&stored.turn_id, WaitKind::CustomCall) >= MAX_OPEN_CUSTOM_CALLS
            {
                let rule = format!("a turn has at most {MAX_OPEN_CUSTOM_CALLS} open custom calls");
                return Err(Error::refused(Code::RESOURCE_UNAVAILABLE, rule));
            }
            ledger.waits_mut().add(
                &stored.event_id,
                &stored.turn_id,
                draft.next_position(),
                None,
                None,
            );
        }
        _ => {}
    }
    // Only now, since an event that is refused comes again.
    ledger.add_usage(event.usage());
    ledger.turns_mut().add_usage(&stored.turn_id, event.usage());
    if stored.is_idle() {
        ledger.end_turn(&stored.turn_id, draft);
    }
    Ok(())
}

/// What a turn reports may follow from an input whose answer was lost, so it waits for that to be
/// settled. `in_flight` are the attempts whose answers come after the report on the wire.
pub(crate) fn require_settled_inputs(
    turn_id: &str,
    in_flight: &[Arc<str>],
    ledger: &Ledger,
) -> Result<()> {
    if ledger.turns().inputs_in_doubt(in_flight).any(|held| held.input().turn_id == turn_id) {
        return Err(Error::busy("an input of the turn is being settled"));
    }
    Ok(())
}

/// Attaches a caller that wants to read, with the refusals that the protocol has for that.
pub(crate) fn require_owner(
    caller: Caller<'_>,
    ledger: &mut Ledger,
    draft: &mut Draft<'_>,
) -> Result<()> {
    match ledger.owner() {
        None => {
            Err(Error::refused(Code::NOT_FOUND, "no such session").with_reason("session_not_found"))
        }
        Some(owner) if owner == caller.executor_id => ledger.attach(caller, draft),
        Some(_) => {
            Err(Error::refused(Code::FORBIDDEN, "another executor runs it")
                .with_reason("forbidden"))
        }
    }
}

pub(crate) fn require_open(
    turn_id: &str,
    ledger: &mut Ledger,
    draft: &mut Draft<'_>,
) -> Result<()> {
    ledger.confirm(turn_id, draft).then_some(()).ok_or_else(turn_inactive)
}

fn turn_inactive() -> Error {
    let over = JsonRpcError::new(Code::SESSION_NOT_ACTIVE, "the turn is not open");
    over.with_data(JsonRpcErrorData::new().with_reason("turn_inactive")).into()
}

/// An id is answered once in a turn, and the next turn may use it again.
fn interaction_key(turn_id: &str, id: &str, ledger: &Ledger) -> String {
    if ledger.turns().can_resume(turn_id) {
        // It lasts through epochs.
        format!("interaction:{}:{id}", ledger.conversation().turn_key(turn_id))
    } else {
        format!("interaction:{}:{turn_id}:{id}", ledger.numbering().epoch())
    }
}

pub(crate) fn open_interaction(
    params: &Arc<InteractionRequestParams>,
    received: &RawValue,
    ledger: &mut Ledger,
    draft: &mut Draft<'_>,
) -> Result<()> {
    let InteractionRequestParams { turn_id, interaction_id: id, kind, tool_use_id, .. } = &**params;
    require_open(turn_id, ledger, draft)?;
    resume::require_an_agent(turn_id, ledger)?;
    let subject = Some((kind.clone(), tool_use_id.clone()));
    let key = interaction_key(turn_id, id, ledger);
    // A resumed agent asks again for what it has no answer to, and gets the one in the log.
    if ledger.turns().resumable_of(turn_id).is_some_and(|resumable| resumable.resumes() > 0)
        && let Some(asked_at) = draft.position_of(key.clone())
        && !ledger.waits().unanswered_positions().any(|position| position == asked_at)
        && let Some(resumable) = ledger.turns_mut().resumable_mut(turn_id)
    {
        resumable.owe(asked_at..draft.next_position());
    }
    match ledger.waits().find(id, WaitKind::Interaction) {
        Some(waiting) if *waiting != subject => {
            Err(Error::refused(Code::CONFLICT, "that id names another interaction"))
        }
        waiting if waiting.is_some() || draft.knows(&key) => Ok(()),
        _ if ledger.waits().count(turn_id, WaitKind::Interaction) >= MAX_OPEN_INTERACTIONS => {
            Err(Error::busy("the turn has too many open interactions"))
        }
        _ => {
            let tool = Tool::of(params);
            let is_allowed = tool.as_ref().is_some_and(|tool| ledger.approvals().covers(tool));
            ledger.waits_mut().add(id, turn_id, draft.next_position(), subject, tool);
            if is_allowed {
                draft.append_as(
                    Record::AllowedBySession(params.clone()),
                    Some(key),
                    Some(received),
                );
                answers::allow_unasked(id, ledger, draft);
            } else {
                draft.append_as(Record::Interaction(params.clone()), Some(key), Some(received));
            }
            Ok(())
        }
    }
}

pub(crate) fn cancel_interaction(
    params: &InteractionCancelParams,
    ledger: &mut Ledger,
    draft: &mut Draft<'_>,
) {
    if ledger.waits_mut().end(&params.interaction_id, WaitKind::Interaction) {
        draft.append(Record::InteractionCanceled(params.clone().into()), None);
    }
}

/// Another executor's word changes nothing, and neither does old news, such as from an owner that
/// has taken no turn since the session came back to it.
pub(crate) fn session_ended(
    caller: Caller<'_>,
    reason: &str,
    ledger: &mut Ledger,
    draft: &mut Draft<'_>,
) {
    if ledger.attach(caller, draft).is_err()
        || ledger.owner_mut().is_some_and(Owner::take_expected_ended)
    {
        return;
    }
    let is_news = match ledger.conversation().stage() {
        Stage::Open => {
            !ledger.is_owner_on_trial() && !ledger.conversation().is_echo_of_close(reason)
        }
        Stage::Closing { .. } => true,
        Stage::Closed | Stage::Dropped => false,
    };
    if is_news {
        ledger.close(reason, draft);
    }
}
