//! A message's way into a session's queue, and out of it other than by its turn.

use std::sync::Arc;

use bma_executor_protocol::methods::TurnStart;
use bma_executor_protocol::types::{JsonRpcErrorCode as Code, TurnStartParams};
use bma_executor_rpc::ids::require_ids;
use bma_executor_rpc::time::micros_now;
use bma_executor_rpc::trace::traceparent_of;
use bma_executor_rpc::{Error, ErrorExt, ErrorKind, Result};
use tokio::time::sleep;

use super::destination::Destination;
use super::message::Sent;
use super::sending::{Manner, Sending};
use super::{absent_agent, catalog, starter};
use crate::cluster::line::Place;
use crate::cluster::members::Members;
use crate::ledger::audit::{ACTOR, text_of};
use crate::ledger::digest::SettingsDigest;
use crate::ledger::draft::input_key;
use crate::ledger::queue::{Supply, Target};
use crate::ledger::queue_records::{DropCause, DroppedMessage, QueuedMessage};
use crate::ledger::resumable::Reach;

/// Sends a message, and queues it if it may wait and has to.
pub(super) async fn send(
    members: &Arc<Members>,
    destination: &Destination,
    mut start: TurnStartParams,
    manner: Manner,
) -> Result<Sent> {
    let mut place = members.place_in_line(micros_now());
    loop {
        if let Some(sent) =
            Sending::new(members, destination, &mut start, manner, &mut place).run().await?
        {
            return Ok(sent);
        }
        match Box::pin(enqueue(members, destination, &start)).await? {
            // A repeat of it has been taken meanwhile.
            None => {}
            Some((Supply::Sender { .. }, _)) => {
                return Box::pin(hold(members, destination, start, place)).await;
            }
            Some((_, executor_id)) => {
                return Ok(Sent {
                    turn_id: start.turn_id,
                    executor_id,
                    input_id: start.input_id,
                    started_turn: false,
                    is_queued: true,
                    lost_context: false,
                    rebuilt_context: false,
                });
            }
        }
    }
}

/// Gives who supplies the message and who has the session, unless the message has gone to a turn.
async fn enqueue(
    members: &Arc<Members>,
    destination: &Destination,
    start: &TurnStartParams,
) -> Result<Option<(Supply, String)>> {
    require_ids([&start.session_id, &start.turn_id, &start.input_id])?;
    absent_agent::check::<TurnStart>(members, start)?;
    // After a restart only the store's lists lead to it.
    catalog::require_lists(members).await?;
    let supply = supply_for(members, destination, start).await?;
    let target = match destination {
        Destination::Owner => Target::Owner,
        Destination::Executor(executor) => Target::Executor(executor.id().into()),
        Destination::Pool(_) => Target::Pool,
    };
    let message = Arc::new(QueuedMessage {
        input_id: start.input_id.clone(),
        turn_id: start.turn_id.clone(),
        input: start.input.clone(),
        config: start.config.clone(),
        deadline_ms: start.deadline_ms,
        actor_id: text_of(start.member(ACTOR)),
        traceparent: traceparent_of(start).map(str::to_owned),
    });
    let queued = members.logs().transact(&start.session_id, |ledger, draft| {
        if ledger.turns().turn_holding(&start.input_id).is_some()
            || draft.position_of(input_key(&start.input_id)).is_some()
        {
            return Ok(None);
        }
        ledger.queue_mut().add(&message, &target, supply, draft)?;
        let owner = ledger.owner().map(Arc::to_string).unwrap_or_default();
        Ok(ledger.queue().get(&start.input_id).map(|waiting| (waiting.supply(), owner)))
    });
    queued.await
}

async fn supply_for(
    members: &Arc<Members>,
    destination: &Destination,
    start: &TurnStartParams,
) -> Result<Supply> {
    let has_filter =
        matches!(destination, Destination::Pool(pool) if pool.reach() == Reach::FilteredPool);
    if !has_filter && !SettingsDigest::new(&start.turn_id, start).has_metadata() {
        return Ok(Supply::NotNeeded);
    }
    let supplied = starter::ask_the_platform(members, start).await?;
    Ok(supplied.map_or(Supply::Sender { renewals: 0 }, |_| Supply::Platform))
}

/// Waits beside a queued message, and starts it when its time has come.
async fn hold(
    members: &Arc<Members>,
    destination: &Destination,
    mut start: TurnStartParams,
    mut place: Place,
) -> Result<Sent> {
    let held =
        Held { members, session_id: start.session_id.clone(), input_id: start.input_id.clone() };
    let started = async {
        loop {
            if let Some(sent) =
                starter::try_to_start(members, destination, &mut start, &mut place).await?
            {
                return Ok(sent);
            }
            place.wait(members.leases().round()).await;
        }
    };
    tokio::select! {
        biased;
        outcome = started => outcome,
        stopped = held.keep_renewing() => Err(stopped),
    }
}

/// A queued message that only this sender can start, and that goes with it.
struct Held<'a> {
    members: &'a Arc<Members>,
    session_id: String,
    input_id: String,
}

impl Held<'_> {
    async fn keep_renewing(&self) -> Error {
        loop {
            sleep(self.members.leases().round()).await;
            let renewed = self.members.logs().change(&self.session_id, |ledger, _| {
                ledger.queue_mut().renew(&self.input_id);
            });
            if let Err(error) = renewed.await
                && error.kind() == ErrorKind::Stopped
            {
                return error;
            }
        }
    }
}

impl Drop for Held<'_> {
    fn drop(&mut self) {
        let logs = self.members.logs().clone();
        let session_id = self.session_id.clone();
        let dropped = DroppedMessage::new(&self.input_id, DropCause::SenderGone, None);
        self.members.logs().tasks().spawn(async move {
            // If the store fails, it goes when its renewals have been missed for a lease.
            let _ = logs
                .change(&session_id, |ledger, _| ledger.queue_mut().drop_one(dropped.clone()))
                .await;
        });
    }
}

pub(super) async fn withdraw(
    members: &Members,
    session_id: &str,
    input_id: &str,
    actor_id: Option<&str>,
) -> Result<bool> {
    let withdrawn = members.logs().transact(session_id, |ledger, _| {
        if !ledger.queue().has(input_id) {
            return Ok(false);
        } else if ledger.turns().may_have_started_with(input_id) {
            return Err(Error::refused(Code::CONFLICT, "the message is on its way to an agent"));
        }
        ledger.queue_mut().drop_one(DroppedMessage::new(input_id, DropCause::Withdrawn, actor_id));
        Ok(true)
    });
    withdrawn.await
}
