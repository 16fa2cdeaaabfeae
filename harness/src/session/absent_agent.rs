//! What a user does in a resumable turn does not depend on an agent being there: it is logged, and
//! the agent gets it from the log.

use std::sync::Arc;

use bma_executor_protocol::methods::{Method, TurnCancel, TurnInput};
use bma_executor_protocol::types::{AgentInputBlockType, TurnCancelParams, TurnInputParams};
use bma_executor_rpc::end_cause::EndCause;
use bma_executor_rpc::json::to_raw;
use bma_executor_rpc::{Result, check_params};

use crate::cluster::members::Members;
use crate::cluster::messages::CallMode;
use crate::cluster::remote::{Remote, check_size};
use crate::ledger::answers::{self, AnswerMethod};
use crate::ledger::ending::Ending;
use crate::ledger::resumable::{Loss, Resumable};
use crate::ledger::resume;
use crate::ledger::state::Ledger;
use crate::log::notices::WITHDRAWN;

/// Whether its turn is one that goes on once an executor takes it up.
pub(super) fn waits_for_executor(members: &Members, ledger: &Ledger) -> bool {
    let is_owner_away = || ledger.owner().is_some_and(|owner| members.locate(owner).is_none());
    ledger.turns().resumable().is_some_and(|(_, turn)| !turn.is_running() || is_owner_away())
}

/// What is logged unsent must be fit to be sent later.
pub(super) fn check<M: Method>(members: &Members, params: &M::Params) -> Result<()> {
    check_params(M::validate_params(params))?;
    check_size(members, &to_raw(params)?)
}

/// Says whether it is taken, or gives `None` if it is for no resumable turn.
pub(super) async fn answer<M: AnswerMethod>(
    members: &Arc<Members>,
    params: &M::Params,
) -> Result<Option<bool>> {
    check::<M>(members, params)?;
    let session_id = M::session_id(params);
    let stored = members.logs().change(session_id, |ledger, draft| {
        Some((answers::store::<M>(params, ledger, draft)?, ledger.owner()?.clone()))
    });
    let Some((is_taken, owner)) = stored.await? else { return Ok(None) };
    Remote::new(members, &owner).hasten_news(session_id);
    Ok(Some(is_taken))
}

/// Says whether it is taken. A file is not, since only an agent that is there can say if it reads files.
pub(super) async fn input(owner: &Remote, input: &TurnInputParams) -> Result<bool> {
    if input.input.iter().any(|block| block.type_ != AgentInputBlockType::Text) {
        return Ok(false);
    }
    let members = owner.members();
    check::<TurnInput>(members, input)?;
    let session_id = &input.session_id;
    let stored = members.logs().transact(session_id, |ledger, draft| {
        Ok(resume::store_input(input, ledger, draft)?.then(|| ledger.owner().cloned()).flatten())
    });
    let Some(owner) = stored.await? else { return Ok(false) };
    Remote::new(members, &owner).hasten_news(session_id);
    Ok(true)
}

/// Cancels any turn, and says whether it was running. One that is resumable is first barred from going
/// on, and is ended here if its agent cannot be told.
pub(crate) async fn cancel(executor: &Remote, params: &TurnCancelParams) -> Result<bool> {
    let logs = executor.members().logs();
    let TurnCancelParams { session_id, turn_id, .. } = params;
    let barred = logs.change(session_id, |ledger, _| {
        let is_owner = ledger.owner().is_some_and(|owner| **owner == *executor.id());
        let resumable = ledger.turns_mut().resumable_mut(turn_id).filter(|_| is_owner)?;
        resumable.cancel();
        Some(resumable.is_running())
    });
    let Some(has_an_agent) = barred.await? else {
        return Ok(executor.call::<TurnCancel>(params, CallMode::Plain).await?.canceled);
    };
    if has_an_agent && executor.call::<TurnCancel>(params, CallMode::Plain).await.is_ok() {
        return Ok(true);
    }
    executor.leave_notice(session_id, WITHDRAWN).await?;
    let ended = logs.change(session_id, |ledger, draft| {
        if ledger.turns().resumable_of(turn_id).is_some_and(Resumable::is_canceled) {
            ledger.interrupt(
                Loss::OrderlyStop,
                Ending::new(EndCause::Canceled, "the turn before it was cancelled"),
                draft,
            );
        }
    });
    ended.await?;
    executor.hasten_news(session_id);
    Ok(true)
}
