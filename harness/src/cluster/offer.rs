//! Sends the start that takes up a waiting turn, with its two steps in the ledger.

use std::sync::Arc;

use bma_executor_protocol::methods::TurnStart;
use bma_executor_protocol::types::{TurnStartParams, TurnStartResult};
use bma_executor_rpc::ids::new_id;
use bma_executor_rpc::{Lane, Result};
use tokio::sync::oneshot;

use super::connection::Connection;
use super::members::Members;
use super::remote::Remote;
use crate::ledger::resume::{self, Offer};
use crate::log::notices::WITHDRAWN;
use crate::tasks::{run_in_order, stopped};

/// Says whether the turn needs no further offer.
pub(crate) async fn offer(
    members: &Arc<Members>,
    connection: &Arc<Connection>,
    start: &TurnStartParams,
) -> Result<bool> {
    let attempt = new_id("offer");
    let in_flight = connection.launch(&start.session_id, &attempt);
    let outcome = send_offer(members, connection, start, &attempt).await;
    drop(in_flight);
    // That brings the agent the turn's inputs, or takes back an offer whose steps failed.
    connection.ask_for_redelivery(&start.session_id);
    outcome
}

async fn send_offer(
    members: &Arc<Members>,
    connection: &Arc<Connection>,
    start: &TurnStartParams,
    attempt: &str,
) -> Result<bool> {
    let session_id = &start.session_id;
    let offer = Offer { to: connection.caller(session_id), start, attempt };
    let offered = members
        .logs()
        .transact(session_id, |ledger, draft| resume::before_offer(&offer, ledger, draft));
    let Some(offered) = offered.await? else { return Ok(false) };

    let (done, outcome) = oneshot::channel();
    let answered = AnsweredOffer {
        members: members.clone(),
        connection: connection.clone(),
        start: offered.start.clone(),
        attempt: attempt.to_owned(),
    };
    connection.peer().call_with::<TurnStart>(&offered.start, Lane::Call, move |answer| {
        // In its place on the wire, ahead of the turn's events.
        run_in_order(async move {
            let _ = done.send(answered.record(&answer).await);
        });
    });
    if let Some(executor_id) = offered.abandoned_on {
        let left = Remote::new(members, &executor_id);
        let _ = left.leave_notice(session_id, WITHDRAWN).await;
        left.hasten_notices();
    }
    outcome.await.unwrap_or_else(|_| Err(stopped()))
}

struct AnsweredOffer {
    members: Arc<Members>,
    connection: Arc<Connection>,
    start: TurnStartParams,
    attempt: String,
}

impl AnsweredOffer {
    async fn record(&self, answer: &Result<TurnStartResult>) -> Result<bool> {
        let session_id = &self.start.session_id;
        let offer = Offer {
            to: self.connection.caller(session_id),
            start: &self.start,
            attempt: &self.attempt,
        };
        let log = self.members.logs().open(session_id);
        let patience = self.members.settings().request_timeout;
        log.transact(patience, |ledger, draft| {
            Ok(resume::after_offer(&offer, answer, ledger, draft))
        })
        .await
    }
}
