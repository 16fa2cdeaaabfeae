//! Abandoning a turn and deleting a session, and telling the executors that are concerned.

use std::sync::Arc;

use bma_executor_protocol::methods::{SessionClose, TurnCancel};
use bma_executor_protocol::types::{
    JsonRpcErrorCode as Code, SessionCloseParams, TurnCancelParams,
};
use bma_executor_rpc::end_cause::EndCause;
use bma_executor_rpc::{Error, ErrorExt, Result};

use crate::cluster::members::Members;
use crate::cluster::messages::CallMode;
use crate::cluster::remote::Remote;
use crate::ledger::calls::require_no_open_turn;
use crate::ledger::conversation::Stage;
use crate::ledger::draft::Draft;
use crate::ledger::ending::Ending;
use crate::ledger::queue_records::DropCause;
use crate::ledger::state::Ledger;
use crate::log::history;
use crate::log::notices::WITHDRAWN;
use crate::store::StoreError;

const DELETED: &str = "deleted";

const MAX_DELETE_ATTEMPTS: usize = 8;

pub(super) async fn abandon(members: &Arc<Members>, session_id: &str) -> Result<bool> {
    let ending = Ending::new(EndCause::Abandoned, "the turn was abandoned");
    take_from_holder(members, session_id, |ledger, draft| ledger.give_up_on_owner(ending, draft))
        .await
}

/// Says whether an executor held the session.
async fn take_from_holder(
    members: &Arc<Members>,
    session_id: &str,
    end_turns: impl Fn(&mut Ledger, &mut Draft<'_>),
) -> Result<bool> {
    let logs = members.logs();
    let holder = logs.change(session_id, |ledger, _| ledger.holder().cloned()).await?;
    let Some(holder) = holder else { return Ok(false) };
    // First, since a link that looks alive may not carry the cancel.
    Remote::new(members, &holder).leave_notice(session_id, WITHDRAWN).await?;
    let abandoned = logs.change(session_id, |ledger, draft| {
        let is_held = ledger.holder() == Some(&holder);
        let turns: Vec<_> = ledger.turns().ids().filter(|_| is_held).cloned().collect();
        if is_held {
            end_turns(ledger, draft);
        }
        let ended: Vec<_> = turns.into_iter().filter(|id| !ledger.turns().is_open(id)).collect();
        (is_held, ended)
    });
    let (was_held, ended) = abandoned.await?;
    for turn_id in &ended {
        let cancel = TurnCancelParams::new(session_id, &**turn_id).with_reason("abandoned");
        Remote::new(members, &holder).tell::<TurnCancel>(&cancel);
    }
    Ok(was_held)
}

pub(super) fn require_erase(members: &Members) -> Result<()> {
    let can_erase = members.logs().storage().store().can_erase();
    Ok(can_erase.then_some(()).ok_or_else(|| StoreError::unsupported("deleting sessions"))?)
}

/// Deletes a session whatever it is doing, if it `is_meant` when this begins.
pub(super) async fn end_and_delete(
    members: &Arc<Members>,
    session_id: &str,
    is_meant: impl Fn(&Ledger) -> bool,
) -> Result<bool> {
    if !is_meant(&members.logs().ledger(session_id).await?) {
        return Ok(false);
    }
    let ending = Ending::new(EndCause::SessionClosed, "the session was deleted");
    let mut attempts = 0;
    loop {
        // First, or the end of the turn would start the next.
        let emptied = members.logs().change(session_id, |ledger, _| {
            ledger.queue_mut().drop_all(&DropCause::SessionDeleted, None)
        });
        emptied.await?;
        take_from_holder(members, session_id, |ledger, draft| ledger.abandon(ending, draft))
            .await?;
        attempts += 1;
        match delete(members, session_id, None, None).await {
            // Someone has started another turn.
            Err(error)
                if error.code() == Some(Code::CONFLICT) && attempts < MAX_DELETE_ATTEMPTS => {}
            outcome => return outcome,
        }
    }
}

/// With a `length`, only if the log has grown no longer.
pub(super) async fn delete(
    members: &Arc<Members>,
    session_id: &str,
    length: Option<u64>,
    actor_id: Option<&str>,
) -> Result<bool> {
    require_erase(members)?;
    let is_meant = |ledger: &Ledger, added: u64| {
        require_no_open_turn(ledger).map(|()| {
            length
                .is_none_or(|it| ledger.next_position() <= it + added && ledger.queue().is_empty())
        })
    };
    let emptied = members.logs().transact(session_id, |ledger, _| {
        if !is_meant(ledger, 0)? {
            return Ok(None);
        }
        ledger.queue_mut().drop_all(&DropCause::SessionDeleted, actor_id);
        Ok(Some(ledger.clone()))
    });
    let Some(ledger) = emptied.await? else { return Ok(false) };
    let log = members.logs().open(session_id);
    let Some(owner) = ledger.owner() else {
        // It has files and labels at most, and no executor has heard of it.
        return log.delete(|ledger| require_owner(ledger, None).map(|()| true)).await;
    };

    // Or the next turn under this id would go on with what an executor holds.
    close_on_earlier_owners(members, session_id, &ledger, DELETED).await?;
    if *ledger.conversation().stage() != Stage::Closed {
        let owner = Remote::new(members, owner);
        match owner
            .call::<SessionClose>(&SessionCloseParams::new(DELETED, session_id), CallMode::Guarded)
            .await
        {
            Ok(_) => {}
            Err(error) if error.code() == Some(Code::CONFLICT) => return Err(error),
            Err(_) => owe_close(&owner, session_id).await?,
        }
    }
    // The close is one more entry.
    log.delete(|ledger| require_owner(ledger, Some(owner)).and_then(|()| is_meant(ledger, 1))).await
}

fn require_owner(ledger: &Ledger, owner: Option<&Arc<str>>) -> Result<()> {
    let moved = || Error::refused(Code::CONFLICT, "the session has moved");
    (ledger.owner() == owner).then_some(()).ok_or_else(moved)
}

/// For an owner that is out of reach. The ledger says so first, or a notice that came before the
/// delete would find nothing to close.
async fn owe_close(owner: &Remote, session_id: &str) -> Result<()> {
    let asked = owner.members().logs().transact(session_id, |ledger, _| {
        require_no_open_turn(ledger)?;
        if ledger.owner().is_some() {
            ledger
                .conversation_mut()
                .set_stage(Stage::Closing { reason: DELETED.into(), only_attempt: None });
        }
        Ok(())
    });
    asked.await?;
    owner.leave_notice(session_id, DELETED).await?;
    owner.hasten_notices();
    Ok(())
}

/// Those that are away are told when they return.
pub(super) async fn close_on_earlier_owners(
    members: &Arc<Members>,
    session_id: &str,
    ledger: &Ledger,
    reason: &str,
) -> Result<()> {
    for executor_id in history::earlier_owners(&members.logs().open(session_id), ledger).await? {
        let executor = Remote::new(members, &executor_id);
        executor.leave_notice(session_id, reason).await?;
        executor.hasten_notices();
    }
    Ok(())
}
