//! What must hold before a tool's effect begins.

use bma_executor_rpc::{Error, ErrorKind, Result};
use tokio::sync::OwnedRwLockReadGuard;

use super::link::TurnLink;
use crate::executor::core::turn_record::{Repetition, Step};
use crate::executor::runtime::live_turn::{Safeguard, turn_over};
use crate::protocol::methods::SessionHistory;
use crate::protocol::types::{JsonRpcErrorCode as Code, SessionHistoryParams};

/// Beyond any log, and within what every SDK reads as a number.
const AFTER_ALL: i64 = i32::MAX as i64;

/// The call that an effect belongs to.
pub(super) struct GuardedCall<'a> {
    pub(super) id: &'a str,
    pub(super) repetition: Repetition,
    /// Whether an interrupted run had made it.
    pub(super) is_recorded: bool,
}

/// While this lives, an orderly stop does not hand the turn over.
pub(super) struct Permit {
    _running: Option<OwnedRwLockReadGuard<()>>,
}

/// Returns once the call is in the log, and the harness has said that the turn is still this agent's.
pub(super) async fn permit(link: &TurnLink, call: GuardedCall<'_>) -> Result<Permit> {
    let turn = link.turn();
    let permit = tokio::select! {
        biased;
        _ = turn.stopped() => return Err(turn.over()),
        permit = ask_for_permit(link, &call) => permit?,
    };
    turn.check_lease()?;
    if turn.stop_cause().is_some() { Err(turn.over()) } else { Ok(permit) }
}

async fn ask_for_permit(link: &TurnLink, call: &GuardedCall<'_>) -> Result<Permit> {
    let turn = link.turn();
    match turn.safeguard() {
        Some(Safeguard::Record(steps)) => {
            if !call.is_recorded && call.repetition != Repetition::Harmless {
                require_no_unmet_effect(link)?;
            }
            link.flush().await?;
            let running = steps.begin_effect().await;
            steps.add(Step::Began { call_id: call.id.to_owned(), repetition: call.repetition });
            turn.flush_record().await?;
            Ok(Permit { _running: Some(running) })
        }
        Some(Safeguard::None) if call.repetition != Repetition::Harmless => {
            let why = "the harness keeps no working log, so this call may have run before. Give the client an outbox file, or do not declare turn_resume";
            Err(Error::new(ErrorKind::Invalid, why))
        }
        Some(Safeguard::None) | None => {
            link.flush().await?;
            require_open_turn(link).await?;
            Ok(Permit { _running: None })
        }
    }
}

fn require_no_unmet_effect(link: &TurnLink) -> Result<()> {
    let Some(name) =
        link.turn().replay(|replay| replay.unmet_effect().map(str::to_owned)).flatten()
    else {
        return Ok(());
    };
    let why = format!(
        "the resumed turn has not repeated its earlier call of {name:?}, so a new call could repeat that effect. An agent that does not do the same each time must read Turn::progress first"
    );
    Err(Error::new(ErrorKind::Invalid, why))
}

/// A harness gives the history only to the executor of an open turn, so an empty page of it proves both.
async fn require_open_turn(link: &TurnLink) -> Result<()> {
    let turn = link.turn();
    let params = SessionHistoryParams::new(&**turn.session_id(), &**turn.turn_id())
        .with_after(AFTER_ALL)
        .with_limit(1);
    let asked = turn.uplink().insist(|peer| Some(peer.call::<SessionHistory>(&params))).await;
    match asked {
        Ok(_) => Ok(()),
        // With no history to ask for, the lease is all there is to go by.
        Err(error) if error.code() == Some(Code::METHOD_NOT_FOUND) => Ok(()),
        Err(error) if error.code().is_some() => Err(turn_over()),
        Err(error) => Err(error),
    }
}
