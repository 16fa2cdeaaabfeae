//! Brings a resumable turn's agent the inputs and answers that the log has for it. After a resume that
//! is all of them, and the agent knows a repeat by its id.

use std::sync::Arc;

use bma_executor_protocol::methods::{AgentCustomToolResult, InteractionResponse, TurnInput};
use bma_executor_rpc::{ErrorKind, Result};

use super::connection::Connection;
use super::members::Members;
use crate::ledger::ending::Ending;
use crate::ledger::entry::{Record, UnreadEvent};
use crate::ledger::resume;
use crate::log::history::Reader;

/// How the agent took what it was sent.
#[derive(Default)]
struct Receipts {
    /// By their positions in the log.
    taken_answers: Vec<u64>,
    has_refused_input: bool,
    has_met_unreadable: bool,
}

/// Fails only if it is worth another try.
pub(super) async fn replay(
    members: &Members,
    connection: &Arc<Connection>,
    session_id: &str,
) -> Result<()> {
    let logs = members.logs();
    let caller = connection.caller(session_id);
    let owed = logs.change(session_id, |ledger, draft| {
        ledger.attach(caller, draft).ok()?;
        resume::withdraw_lost_offer(caller, &connection.attempts_in_flight(session_id), ledger);
        let (turn_id, resumable) =
            ledger.turns().resumable().filter(|(_, turn)| turn.is_running())?;
        Some((turn_id.clone(), resumable.resumes(), resumable.owed()?))
    });
    let Some((turn_id, resumes, positions)) = owed.await? else { return Ok(()) };

    let log = logs.open(session_id);
    let mut reader = Reader::new(&log, positions.clone());
    let mut receipts = Receipts::default();
    while let Some(entries) = reader.next().await? {
        for (position, json) in entries.filter(|(_, json)| UnreadEvent::from_json(json).is_none()) {
            send(connection, &turn_id, position, &Record::from_json(&json), &mut receipts).await?;
        }
    }

    let noted = logs.change(session_id, |ledger, draft| {
        let resumable = ledger.turns_mut().resumable_mut(&turn_id);
        // Unless the agent that took them has been lost meanwhile.
        if let Some(resumable) =
            resumable.filter(|turn| turn.is_running() && turn.resumes() == resumes)
        {
            resumable.note_replay(&positions, receipts.has_refused_input);
            ledger.waits_mut().end_answered_at(&receipts.taken_answers);
            if receipts.has_met_unreadable {
                ledger.abandon(Ending::UNREADABLE, draft);
            }
        }
    });
    noted.await
}

async fn send(
    connection: &Connection,
    turn_id: &str,
    position: u64,
    record: &Record,
    receipts: &mut Receipts,
) -> Result<()> {
    let peer = connection.peer();
    let is_accepted = match record {
        Record::Input(input) if input.turn_id == turn_id => {
            peer.call::<TurnInput>(input).await.map(|ack| ack.accepted)
        }
        Record::InteractionAnswered(answer) => {
            peer.call::<InteractionResponse>(answer).await.map(|receipt| receipt.accepted)
        }
        Record::CustomToolResult(result) => {
            peer.call::<AgentCustomToolResult>(result).await.map(|receipt| receipt.accepted)
        }
        _ => return Ok(()),
    };
    let is_input = matches!(record, Record::Input(_));
    match is_accepted {
        Err(error) if error.is_retryable() => return Err(error),
        Err(error) if error.kind() == ErrorKind::TooLarge => receipts.has_met_unreadable = true,
        Ok(true) if is_input => {}
        Ok(true) => receipts.taken_answers.push(position),
        _ => receipts.has_refused_input |= is_input,
    }
    Ok(())
}
