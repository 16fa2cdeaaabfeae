//! Starts the turns of queued messages.
//!
//! A process looks after the sessions in which it has made a message the next, and finds any other by a
//! look at the store in each round of the lease. If two try the same message, the ledger lets one through.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use bma_executor_protocol::types::{JsonRpcErrorCode as Code, TurnStartParams};
use bma_executor_rpc::trace::add_traceparent;
use bma_executor_rpc::{Error, ErrorExt, ErrorKind, Result, reasons};
use futures_util::FutureExt;
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::{Instant, MissedTickBehavior, interval, timeout};

use super::destination::Destination;
use super::message::Sent;
use super::sending::{Manner, Sending};
use super::{catalog, compacting};
use crate::cluster::line::Place;
use crate::cluster::members::Members;
use crate::cluster::placement::Placement;
use crate::cluster::remote::Remote;
use crate::cluster::supply::{InterruptedTurn, Supplied};
use crate::ledger::audit::ACTOR;
use crate::ledger::entry::Record;
use crate::ledger::listings::List;
use crate::ledger::queue::{Supply, Target, Waiting};
use crate::ledger::queue_records::{DropCause, DroppedMessage};

pub(crate) async fn keep_starting(members: Weak<Members>, pool: Placement) {
    let signals =
        |members: Arc<Members>| (members.logs().tasks().queues().clone(), members.leases().round());
    let Some((changed_queues, round)) = members.upgrade().map(signals) else { return };
    let mut rounds = interval(round);
    rounds.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut bells = BTreeMap::<String, Arc<Notify>>::new();
    let mut tasks = JoinSet::new();
    loop {
        let session_ids = tokio::select! {
            biased;
            Some(Ok(session_id)) = tasks.join_next() => {
                // Its queue can have changed after its last look.
                let was_rung = bells.remove(&session_id).and_then(|bell| bell.notified().now_or_never());
                Vec::from_iter(was_rung.map(|()| session_id))
            }
            session_ids = changed_queues.take() => {
                session_ids.iter().filter_map(|id| bells.get(id)).for_each(|bell| bell.notify_one());
                session_ids
            }
            _ = rounds.tick() => ready_sessions(&members).await,
        };
        for session_id in session_ids {
            bells.entry(session_id).or_insert_with_key(|session_id| {
                let bell = Arc::<Notify>::default();
                let starter =
                    Starter { session_id: session_id.clone(), pool: pool.clone(), next: None };
                tasks.spawn(starter.run(members.clone(), bell.clone()));
                bell
            });
        }
    }
}

/// Those that a failing store withholds are found in a later round.
async fn ready_sessions(members: &Weak<Members>) -> Vec<String> {
    let mut session_ids = Vec::new();
    if let Some(members) = members.upgrade() {
        let _ =
            catalog::for_each_in(&members, List::Ready, |id, _| session_ids.push(id.to_owned()))
                .await;
    }
    session_ids
}

/// Looks after one session, for as long as a message of it may start.
struct Starter {
    session_id: String,
    pool: Placement,
    next: Option<Next>,
}

struct Next {
    waiting: Waiting,
    /// When this process first saw it as it is.
    seen_at: Instant,
    place: Place,
}

impl Starter {
    async fn run(mut self, members: Weak<Members>, bell: Arc<Notify>) -> String {
        while let Some(members) = members.upgrade() {
            let round = members.leases().round();
            // After a failure of the store, one that has no place in line yet is left to the next round.
            let _ = self.look(&members).await;
            drop(members);
            let Some(next) = &mut self.next else { break };
            tokio::select! {
                biased;
                () = bell.notified() => {}
                () = next.place.wait(round) => {}
            }
        }
        self.session_id
    }

    async fn look(&mut self, members: &Arc<Members>) -> Result<()> {
        let waiting = members
            .logs()
            .change(&self.session_id, |ledger, _| ledger.next_to_start().cloned())
            .await?;
        if waiting.as_ref() != self.next.as_ref().map(|next| &next.waiting) {
            self.next = waiting.map(|waiting| Next {
                place: members.place_in_line(waiting.queued_at()),
                seen_at: Instant::now(),
                waiting,
            });
        }
        let Some(Next { waiting, seen_at, place }) = &mut self.next else { return Ok(()) };
        let cause = if let Supply::Sender { .. } = waiting.supply() {
            if seen_at.elapsed() < members.settings().lease {
                return Ok(());
            }
            DropCause::SenderGone
        } else {
            match prepare(members, &self.session_id, waiting, &self.pool).await {
                Ok((destination, mut start)) => {
                    if try_to_start(members, &destination, &mut start, place).await?.is_some() {
                        self.next = None;
                    }
                    return Ok(());
                }
                Err(error) if error.is_retryable() => return Err(error),
                Err(error) => refusal(&error),
            }
        };
        drop_message(members, &self.session_id, waiting.input_id(), cause).await
    }
}

/// Makes a start of what the log and the platform have of a message.
async fn prepare(
    members: &Arc<Members>,
    session_id: &str,
    waiting: &Waiting,
    pool: &Placement,
) -> Result<(Destination, TurnStartParams)> {
    let entry = members.logs().open(session_id).read(waiting.position(), 1).await?.pop();
    let Some(Record::Queued(message)) = entry.map(|entry| entry.record) else {
        return Err(Error::new(ErrorKind::Invalid, "the queued message cannot be read"));
    };
    let mut start = TurnStartParams::new(
        message.input.clone(),
        &message.input_id,
        session_id,
        &message.turn_id,
    );
    start.config.clone_from(&message.config);
    start.deadline_ms = message.deadline_ms;
    if let Some(actor_id) = &message.actor_id {
        // Only a member that the contract declares can be refused.
        let _ = start.set_member(ACTOR, actor_id.as_str().into());
    }
    let mut pool = pool.clone();
    if waiting.supply() == Supply::Platform {
        let unsupplied =
            || Error::new(ErrorKind::Invalid, "the platform no longer gives its metadata");
        let Supplied { metadata, admits } =
            ask_the_platform(members, &start).await?.ok_or_else(unsupplied)?;
        start.metadata = metadata;
        pool.narrow(move |executor| admits(executor.id()));
    }
    add_traceparent(&mut start, message.traceparent.clone());
    let destination = match waiting.target() {
        Target::Owner => Destination::Owner,
        Target::Executor(id) => Destination::Executor(Remote::new(members, id)),
        Target::Pool => Destination::Pool(pool),
    };
    Ok((destination, start))
}

pub(super) async fn ask_the_platform(
    members: &Members,
    start: &TurnStartParams,
) -> Result<Option<Supplied>> {
    let Some(supplier) = members.supplier().get() else { return Ok(None) };
    let ledger = members.logs().ledger(&start.session_id).await?;
    let turn = InterruptedTurn {
        session_id: start.session_id.clone(),
        turn_id: start.turn_id.clone(),
        executor_id: ledger.owner().map(Arc::to_string).unwrap_or_default(),
        labels: ledger.labels().as_map().clone(),
        is_queued: true,
    };
    let answer = timeout(members.settings().request_timeout, supplier.supply(&turn)).await;
    answer.unwrap_or_else(|_| Err(Error::new(ErrorKind::Offline, "the hook did not answer")))
}

/// Gives `None` if the message has to wait on. With an error it has left the queue, if the store works.
pub(super) async fn try_to_start(
    members: &Arc<Members>,
    destination: &Destination,
    start: &mut TurnStartParams,
    place: &mut Place,
) -> Result<Option<Sent>> {
    let mut sending = Sending::new(members, destination, start, Manner::FromQueue, place);
    match Box::pin(sending.attempt()).await {
        Ok(sent) => Ok(Some(sent)),
        Err(error) if error.has_reason(reasons::COMPACTING) => {
            let _ = Box::pin(compacting::wait_out(members, destination, &start.session_id)).await;
            Ok(None)
        }
        Err(error) if error.is_retryable() || error.code() == Some(Code::CONFLICT) => Ok(None),
        Err(error) => {
            drop_message(members, &start.session_id, &start.input_id, refusal(&error)).await?;
            Err(error)
        }
    }
}

fn refusal(error: &Error) -> DropCause {
    DropCause::Refused { message: format!("{:.500}", error.to_string()) }
}

async fn drop_message(
    members: &Members,
    session_id: &str,
    input_id: &str,
    cause: DropCause,
) -> Result<()> {
    let dropped = DroppedMessage::new(input_id, cause, None);
    members
        .logs()
        .change(session_id, |ledger, _| ledger.queue_mut().drop_one(dropped.clone()))
        .await
}
