//! The steps around `session.compact` and its cancel.

use std::sync::Arc;
use std::time::Duration;

use bma_executor_protocol::methods as m;
use bma_executor_protocol::types::{
    JsonRpcErrorCode as Code, SessionCompactCancelResult, SessionCompactParams,
    SessionCompactResult,
};
use bma_executor_rpc::compaction::{Identity, identity_of, is_receipt_of};
use bma_executor_rpc::usage::{self, USAGE_MEMBER};
use bma_executor_rpc::{Error, ErrorExt, ErrorKind, Result};

use super::attempts::Ordinal;
use super::calls::{
    Answered, Attempt, Intent, Plan, Planned, Recorded, attach_if_owner, compacting,
    require_no_open_turn, was_not_sent,
};
use super::compaction::receipt_key;
use super::conversation::Stage;
use super::draft::Draft;
use super::entry::Record;
use super::state::Ledger;

/// How long [`Session::compact`](crate::Session::compact) may give no sign of life.
pub(crate) const MAX_SILENCE: Duration = Duration::from_secs(3);

/// Makes the executor the session's owner, since only that may use the working log. Gives the reason of a
/// close that must come first.
fn take_over<M: Recorded>(
    attempt: &Attempt<'_, M>,
    ledger: &mut Ledger,
    draft: &mut Draft<'_>,
) -> Result<Option<Arc<str>>> {
    let is_owner = attach_if_owner(attempt.to, ledger, draft)?;
    require_no_open_turn(ledger)?;
    if !is_owner {
        if !attempt.has_closed_first
            && let Some(reason) = draft.owed_close(attempt.to.executor_id)
        {
            return Ok(Some(reason));
        }
        ledger.hand_over(attempt.to, draft);
    }
    Ok(match ledger.conversation().stage() {
        Stage::Closing { reason, .. } => Some(reason.clone()),
        _ => None,
    })
}

/// Whether the executor has refused an attempt before it did anything.
fn was_not_begun(error: &Error) -> bool {
    let at_the_door =
        [Code::INVALID_PARAMS, Code::CONFLICT, Code::EXECUTOR_BUSY, Code::CAPABILITY_UNAVAILABLE];
    was_not_sent(error) || error.code().is_some_and(|code| at_the_door.contains(&code))
}

fn take_receipt(
    identity: &Identity,
    receipt: &SessionCompactResult,
    ledger: &mut Ledger,
    draft: &mut Draft<'_>,
) -> Result<()> {
    if !is_receipt_of(receipt, identity) {
        return Err(Error::new(ErrorKind::Protocol, "the compaction's receipt does not fit it"));
    }
    // If not, it was logged before, or its conversation has been closed.
    if ledger.compactions().is_unsettled(&identity.operation_id) {
        ledger.compactions_mut().settle(&identity.operation_id);
        ledger.compactions_mut().reach_version(receipt.context_version);
        let key = receipt_key(&identity.operation_id);
        if draft.position_of(key.clone()).is_none() {
            ledger.add_usage(&usage::read_member(receipt.member(USAGE_MEMBER)));
            draft.append(Record::Compacted(receipt.clone().into()), Some(key));
        }
    }
    Ok(())
}

fn require_something_to_compact(params: &SessionCompactParams, ledger: &Ledger) -> Result<()> {
    let is_current = ledger.owner().is_some()
        && *ledger.conversation().stage() != Stage::Closed
        && ledger.compactions().context_version() == params.expected_context_version;
    let changed = || Error::refused(Code::CONFLICT, "the conversation has changed meanwhile");
    is_current.then_some(()).ok_or_else(changed)
}

impl Recorded for m::SessionCompact {
    fn ids(params: &Self::Params) -> (&str, Vec<&str>) {
        (&params.session_id, vec![&params.operation_id])
    }

    fn before(
        attempt: &Attempt<'_, Self>,
        ledger: &mut Ledger,
        draft: &mut Draft<'_>,
    ) -> Planned<Self> {
        let params = attempt.params;
        let max_silence = if attempt.intent == Intent::Guarded {
            require_something_to_compact(params, ledger)?;
            let compactions = ledger.compactions();
            if compactions.unsettled().is_some() && !compactions.is_unsettled(&params.operation_id)
            {
                return Err(compacting());
            } else if let Some(reason) = take_over(attempt, ledger, draft)? {
                return Ok(Plan::CloseFirst(reason));
            }
            MAX_SILENCE
        } else if attach_if_owner(attempt.to, ledger, draft)? && ledger.holder().is_none() {
            Duration::from_millis(params.deadline_ms.unsigned_abs())
        } else {
            return Ok(Plan::Send(Ordinal::Uncounted));
        };
        ledger.compactions_mut().note_attempt(identity_of(params), attempt.id, max_silence);
        Ok(Plan::Send(Ordinal::Uncounted))
    }

    fn after(
        attempt: &Attempt<'_, Self>,
        _: Ordinal,
        answer: &mut Answered<Self>,
        ledger: &mut Ledger,
        draft: &mut Draft<'_>,
    ) {
        match answer {
            Ok(receipt) => {
                if let Err(unfit) =
                    take_receipt(&identity_of(attempt.params), receipt, ledger, draft)
                {
                    *answer = Err(unfit);
                }
            }
            Err(error) if was_not_begun(error) => ledger.compactions_mut().drop_attempt(attempt.id),
            Err(_) => {}
        }
    }
}

impl Recorded for m::SessionCompactCancel {
    fn ids(params: &Self::Params) -> (&str, Vec<&str>) {
        (&params.session_id, vec![&params.operation_id])
    }

    fn before(
        attempt: &Attempt<'_, Self>,
        ledger: &mut Ledger,
        draft: &mut Draft<'_>,
    ) -> Planned<Self> {
        let Identity { operation_id, session_id, .. } = attempt.params;
        if attempt.intent != Intent::Guarded {
            attach_if_owner(attempt.to, ledger, draft)?;
        } else if !ledger.compactions().is_unsettled(operation_id) {
            let settled = SessionCompactCancelResult::new(false, operation_id, session_id, true);
            return Ok(Plan::Answer(settled));
        } else if let Some(reason) = take_over(attempt, ledger, draft)? {
            return Ok(Plan::CloseFirst(reason));
        }
        Ok(Plan::Send(Ordinal::Uncounted))
    }

    fn after(
        attempt: &Attempt<'_, Self>,
        _: Ordinal,
        answer: &mut Answered<Self>,
        ledger: &mut Ledger,
        draft: &mut Draft<'_>,
    ) {
        let is_settled = match answer {
            Ok(result) => {
                if let Some(receipt) = &result.receipt {
                    // One that does not fit stays out of the log. The work has ended all the same.
                    let _ = take_receipt(attempt.params, receipt, ledger, draft);
                }
                result.settled || result.receipt.is_some()
            }
            // No repeat would get a better answer, and the executor refuses a turn while it compacts.
            Err(error) => !error.is_retryable() && error.code() != Some(Code::CONFLICT),
        };
        if is_settled {
            ledger.compactions_mut().settle(&attempt.params.operation_id);
        }
    }
}
