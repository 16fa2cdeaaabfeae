//! Abandoning a turn and deleting a session, and telling the executors that are concerned.

use std::sync::Arc;

use crate::error::Result;
use crate::harness::cluster::errands::Errands;
use crate::harness::cluster::letters::Manner;
use crate::harness::cluster::members::Members;
use crate::harness::cluster::remote::Remote;
use crate::harness::ledger::calls::require_no_open_turn;
use crate::harness::ledger::state::{Closure, Ledger};
use crate::harness::store::StoreError;
use crate::protocol::methods::{SessionClose, TurnCancel};
use crate::protocol::types::{JsonRpcErrorCode as Code, SessionCloseParams, TurnCancelParams};

pub(super) async fn abandon(members: &Arc<Members>, session_id: &str) -> Result<bool> {
    let logs = members.logs();
    let holder = logs.change(session_id, |ledger, _| ledger.holder().cloned()).await?;
    let Some(holder) = holder else { return Ok(false) };
    // First, since a link that looks alive may not carry the cancel.
    Errands::add(logs.storage(), &holder, session_id).await?;
    let abandoned = logs.change(session_id, |ledger, draft| {
        let is_held = ledger.holder() == Some(&holder);
        let turns: Vec<_> = ledger.turns().ids().filter(|_| is_held).cloned().collect();
        is_held.then(|| ledger.abandon("the turn was abandoned", draft));
        turns
    });
    let abandoned = abandoned.await?;
    for turn_id in &abandoned {
        let cancel = TurnCancelParams::new(session_id, &**turn_id).with_reason("abandoned");
        Remote::new(members, &holder).tell::<TurnCancel>(&cancel);
    }
    Ok(!abandoned.is_empty())
}

pub(super) fn require_erase(members: &Members) -> Result<()> {
    let can_erase = members.logs().storage().store().can_erase();
    Ok(can_erase.then_some(()).ok_or_else(|| StoreError::unsupported("deleting sessions"))?)
}

/// With a `length`, only if the log has grown no longer.
pub(super) async fn delete(
    members: &Arc<Members>,
    session_id: &str,
    length: Option<u64>,
) -> Result<bool> {
    require_erase(members)?;
    let is_meant = |ledger: &Ledger, added: u64| {
        require_no_open_turn(ledger)
            .map(|()| length.is_none_or(|it| ledger.next_position() <= it + added))
    };
    let ledger = members.logs().change(session_id, |ledger, _| ledger.clone()).await?;
    let (true, Some(owner)) = (is_meant(&ledger, 0)?, ledger.owner()) else { return Ok(false) };

    // Or the next turn under this id would go on with what an executor holds.
    let (close, mut unreached) = (SessionCloseParams::new("deleted", session_id), Vec::new());
    if *ledger.closure() != Closure::Closed || !ledger.was_last_close_asked() {
        match Remote::new(members, owner).call::<SessionClose>(&close, Manner::Guarded).await {
            Err(error) if error.code() == Some(Code::CONFLICT) => return Err(error),
            closed => unreached.extend(closed.is_err().then_some(owner)),
        }
    }
    for executor_id in ledger.earlier_owners() {
        let executor = Remote::new(members, executor_id);
        executor.tell::<SessionClose>(&close);
        unreached.extend(executor.presence().is_none().then_some(executor_id));
    }
    // Both before and after: a failure may come between, and an errand that is run early is void.
    let leave_errands = async || {
        for executor_id in &unreached {
            Errands::add(members.logs().storage(), executor_id, session_id).await?;
        }
        Result::Ok(())
    };
    leave_errands().await?;
    // The close is one more entry.
    let is_deleted = members.logs().open(session_id).delete(|ledger| is_meant(ledger, 1)).await;
    leave_errands().await.and(is_deleted)
}
