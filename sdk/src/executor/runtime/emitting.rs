//! A turn's events and deltas on their way into the outbox, and the waits for their acks.

use std::sync::Arc;
use std::time::Duration;

use bma_executor_rpc::Result;
use bma_executor_rpc::events::OVERTAKES;
use bma_executor_rpc::json::decode;
use bma_executor_rpc::usage::{USAGE_MEMBER, Usage};
use serde_json::json;

use super::live_turn::{LiveTurn, turn_over};
use super::table::{Locked, QueuedEvent, Session, SessionTable};
use crate::executor::core::budget::Budget;
use crate::executor::core::outbox::{Event, NewEvent};
use crate::executor::core::turn_record::Step;
use crate::protocol::methods::SessionEventDelta;
use crate::protocol::types::{AgentEvent, SessionEventDeltaParams};

const MAX_DELTA_HOLD: Duration = Duration::from_secs(3);

/// What becomes of an event while the outbox is full.
#[derive(Clone, Copy, PartialEq)]
enum WhenFull {
    Wait,
    Overdraw,
}

struct Queued {
    serial: i64,
    /// Whether it is behind a full window, with no disk to wait for.
    is_behind: bool,
}

/// Empties `event` at the moment that it queues or refuses it, so a dropped call tells which it was.
pub(crate) async fn emit(
    table: &Arc<SessionTable>,
    turn: &LiveTurn,
    event: &mut Option<NewEvent>,
) -> Result<()> {
    tokio::task::consume_budget().await;
    if event.is_none() {
        return Ok(());
    }
    let (durable, is_behind) = loop {
        let (room, change) = {
            let mut locked = table.lock();
            let queued = try_queue(&mut locked, turn, event, WhenFull::Wait)
                .inspect_err(|_| *event = None)?;
            if let Some(Queued { serial, is_behind }) = queued {
                let event = QueuedEvent { session_id: turn.session_id().clone(), serial };
                // A recorded turn's events are kept in the working log, and not in the file.
                let durable = turn.steps().is_none().then(|| locked.durable(Some(event)));
                break (durable, is_behind);
            }
            (table.room(), turn.changed())
        };
        tokio::select! {
            biased;
            () = room => {}
            () = change => {}
        }
    };
    if is_behind {
        // A loop of emits never waits otherwise, and would starve the connection's task.
        tokio::task::yield_now().await;
    }
    match durable {
        Some(durable) => durable.await,
        None => turn.flush_record().await,
    }
}

/// For destructors, which cannot wait for room or report an error.
pub(crate) fn emit_now(table: &Arc<SessionTable>, turn: &LiveTurn, event: NewEvent) {
    let _ = try_queue(&mut table.lock(), turn, &mut Some(event), WhenFull::Overdraw);
}

fn try_queue(
    locked: &mut Locked<'_>,
    turn: &LiveTurn,
    event: &mut Option<NewEvent>,
    when_full: WhenFull,
) -> Result<Option<Queued>> {
    turn.check_live()?;
    let size = event.as_ref().map_or(0, |event| event.body.get().len());
    let queued = locked.change(turn.session_id(), |session, budget| {
        let fits = budget.has_room(size, session.outbox().is_settled())?
            || when_full == WhenFull::Overdraw;
        let Some(event) = event.take_if(|_| fits) else { return Ok(None) };

        let is_behind = session.outbox().events().len() >= budget.limits().event_window
            && !budget.journal().has_file();
        Ok(Some(Queued { serial: push(turn, event, session, budget), is_behind }))
    });
    queued.unwrap_or_else(|| Err(turn_over()))
}

/// Queues an event whatever the outbox holds, and gives its serial.
pub(crate) fn push(
    turn: &LiveTurn,
    event: NewEvent,
    session: &mut Session,
    budget: &mut Budget,
) -> i64 {
    let mut untold = turn.untold_usage();
    let event =
        if untold.is_empty() { event } else { with_usage(event, std::mem::take(&mut untold)) };
    turn.recording().add_event(&event.id, event.body.get());
    let Some(steps) = turn.steps() else { return session.push(turn.turn_id(), event, budget) };
    let serial = session.push(turn.turn_id(), event.clone(), budget);
    steps.add_event(event, serial);
    serial
}

fn with_usage(event: NewEvent, usage: Usage) -> NewEvent {
    let Ok(mut body) = decode::<AgentEvent>(event.body.get()) else { return event };
    let _ = body.set_member(USAGE_MEMBER, json!(usage));
    NewEvent::new(event.id, &body)
}

/// Has the turn's next event tell of these tokens, unless its interrupted run has reported them.
pub(crate) fn report_usage(turn: &LiveTurn, usage: Usage) -> Result<()> {
    let mut untold = turn.untold_usage();
    turn.check_live()?;
    if turn.replay(|replay| replay.match_usage(&usage)) != Some(true) {
        untold.add_all(&usage);
        turn.record(|| Step::Used(usage));
    }
    Ok(())
}

/// Sends a delta once the events before it are stored, so that it does not overtake them.
pub(crate) fn send_delta(
    table: &Arc<SessionTable>,
    turn: &LiveTurn,
    delta: SessionEventDeltaParams,
) {
    let mut locked = table.lock();
    if locked.peer().is_none() || turn.check_live().is_err() {
        return;
    }
    let awaited =
        locked.change(turn.session_id(), |session, budget| session.push_delta(delta, budget));
    if let Some(serial) = awaited.flatten() {
        let session_id = turn.session_id().clone();
        table.after(MAX_DELTA_HOLD, move |locked| let_deltas_overtake(locked, &session_id, serial));
    }
}

fn let_deltas_overtake(locked: &mut Locked<'_>, session_id: &Arc<str>, serial: i64) {
    let Some(peer) = locked.peer().cloned() else { return };
    locked.change(session_id, |session, budget| {
        while let Some(mut delta) = session.next_delta_behind(serial, budget) {
            let _ = delta.set_member(OVERTAKES, true.into());
            peer.try_notify::<SessionEventDelta>(&delta);
        }
    });
}

/// Waits until all that the session has queued so far is stored, for as long as the turn lives.
pub(crate) async fn flush(table: &Arc<SessionTable>, turn: &LiveTurn) -> Result<()> {
    let mut last = None;
    loop {
        let change = {
            let mut locked = table.lock();
            turn.check_live()?;
            let outbox = locked.sessions().get(turn.session_id()).map(Session::outbox);
            let newest = outbox.and_then(|outbox| outbox.events().back()).map_or(0, Event::serial);
            let serial = *last.get_or_insert(newest);
            if outbox.is_none_or(|outbox| outbox.first_serial() > serial) {
                return Ok(());
            }
            turn.changed_or_acked(serial)
        };
        change.await;
    }
}

/// Waits until the session's earlier turns have nothing left to deliver.
pub(crate) async fn flush_earlier_turns(table: &Arc<SessionTable>, turn: &LiveTurn) -> Result<()> {
    loop {
        let (settled, change) = {
            let mut locked = table.lock();
            let first = locked
                .sessions()
                .get(turn.session_id())
                .and_then(|session| session.outbox().events().front());
            let Some(first) = first.filter(|event| event.turn_id() != turn.turn_id()) else {
                return Ok(());
            };
            turn.check_live()?;
            (table.settled(), turn.changed_or_acked(first.serial()))
        };
        // Which of the two rings depends on whether the turn has begun.
        tokio::select! {
            biased;
            () = settled => {}
            () = change => {}
        }
    }
}
