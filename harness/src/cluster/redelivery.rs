//! Sends again the answers and inputs that may not have reached their agent.

use std::sync::Arc;

use bma_executor_protocol::methods::{
    AgentCustomToolResult, InteractionResponse, TurnCancel, TurnInput,
};
use bma_executor_protocol::types::TurnCancelParams;
use bma_executor_rpc::Result;
use bma_executor_rpc::time::Backoff;
use tokio::time::sleep;

use super::connection::Connection;
use super::leases::for_each;
use super::members::Members;
use super::{recorded, replay};
use crate::ledger::calls::{Intent, Recorded};
use crate::ledger::entry::Record;

/// Runs for as long as the connection lasts.
pub(crate) async fn keep_redelivering(members: &Arc<Members>, connection: &Arc<Connection>) {
    let mut failures = 0_u32;
    loop {
        let sessions = connection.take_sessions_to_redeliver().await;
        let round = for_each(sessions, |session_id| async move {
            let outcome = redeliver(members, connection, &session_id).await;
            outcome.inspect_err(|_| connection.ask_for_redelivery(&session_id))
        });
        if round.await.is_ok() {
            failures = 0;
        } else {
            sleep(Backoff::RETRY.delay(failures)).await;
            failures = failures.saturating_add(1);
        }
    }
}

/// Another process can log an input or an answer, and die before it has said so.
pub(crate) async fn keep_looking_for_news(members: &Members, connection: &Connection) {
    loop {
        sleep(members.leases().round()).await;
        let can_resume = connection.presence().is_some_and(|presence| presence.can_resume());
        if can_resume
            && let Ok(sessions) = members.leases().open_sessions(connection.executor_id()).await
        {
            for session_id in sessions {
                connection.ask_for_redelivery(&session_id);
            }
        }
    }
}

async fn redeliver(
    members: &Arc<Members>,
    connection: &Arc<Connection>,
    session_id: &str,
) -> Result<()> {
    let logs = members.logs();
    let owed = logs.change(session_id, |ledger, draft| {
        let in_flight = connection.attempts_in_flight(session_id);
        let inputs = ledger.turns().inputs_in_doubt(&in_flight).map(|held| draft.whole_input(held));
        let answers = ledger
            .waits()
            .undelivered_answers()
            // Those of a resumable turn are replayed.
            .filter(|answer| {
                ledger.turns().resumable().is_none() && !answer.attempts.is_first_among(&in_flight)
            });
        (Vec::from_iter(inputs), Vec::from_iter(answers.map(|answer| answer.position)))
    });
    let (inputs, positions) = owed.await?;
    for input in inputs {
        send::<TurnInput>(members, connection, &input).await?;
    }
    for position in positions {
        match logs.open(session_id).read(position, 1).await?.pop().map(|entry| entry.record) {
            Some(Record::InteractionAnswered(answer)) => {
                send::<InteractionResponse>(members, connection, &answer).await?
            }
            Some(Record::CustomToolResult(result)) => {
                send::<AgentCustomToolResult>(members, connection, &result).await?
            }
            _ => {}
        }
    }
    replay::replay(members, connection, session_id).await?;
    // A turn whose doubt could not be settled has ended in the log.
    for turn_id in
        logs.change(session_id, |ledger, _| ledger.abandoned_on(connection.executor_id())).await?
    {
        let cancel = TurnCancelParams::new(session_id, &*turn_id).with_reason("abandoned");
        drop(connection.peer().call::<TurnCancel>(&cancel));
    }
    Ok(())
}

/// Fails only if it is worth another try. The ledger has dealt with any other outcome.
async fn send<M: Recorded>(
    members: &Arc<Members>,
    connection: &Arc<Connection>,
    params: &M::Params,
) -> Result<()> {
    match recorded::call::<M>(members, connection.clone(), params.clone(), Intent::Redelivery).await
    {
        Err(error) if recorded::may_be_unsettled(&error) => Err(error),
        _ => Ok(()),
    }
}
