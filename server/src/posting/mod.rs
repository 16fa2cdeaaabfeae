//! Takes a client's events: all are checked first, and none is taken twice.
//!
//! A POST is first noted in the log, and the ids of its events come from that note's position. So
//! a repeat, in any process, finds the note and then sees in the log which events were taken.

mod action;
mod calls;
mod message;
mod repeats;

use std::collections::{HashMap, HashSet};

use bma_executor_sdk::harness::Harness;

use self::action::Action;
use crate::attempt::Attempt;
use crate::error::{ApiError, Result};
use crate::hosted::Hosted;
use crate::story::Reader;
use crate::wire::Order;
use crate::wire::events::{Body, Event};
use crate::wire::ids::{answer_id, event_id};
use crate::wire::user_events::UserEvent;

const MAX_EVENTS: usize = 50;

/// Gives the events as the log tells them.
pub(crate) async fn post(
    harness: &Harness,
    hosted: &Hosted,
    events: Vec<UserEvent>,
    attempt: &Attempt,
) -> Result<Vec<Event>> {
    if !(1..=MAX_EVENTS).contains(&events.len()) {
        return Err(ApiError::invalid(format!("a request has 1 to {MAX_EVENTS} events")));
    }
    let noted_at = repeats::note(hosted.session(), attempt).await?;
    let hosted = hosted.reload().await?;
    let ids = ids_of(hosted.session().id(), noted_at, &events)?;
    let taken = find(&hosted, noted_at, &ids).await?;
    for id in taken.keys() {
        action::finish_interrupt(&hosted, id).await?;
    }
    if attempt.is_blind_retry() && !taken.is_empty() {
        return Err(repeats::refusal(
            hosted.session().id(),
            ids.iter().filter(|id| taken.contains_key(*id)),
        ));
    }

    let mut actions = Vec::new();
    for (index, (id, event)) in ids.iter().zip(&events).enumerate() {
        if !taken.contains_key(id) {
            let action = Action::check(harness, &hosted, event).await;
            actions.push((
                index,
                id,
                action.map_err(|error| error.at(&format!("events[{index}]")))?,
            ));
        }
    }
    let outcome = take(&hosted, actions).await;
    let hosted = hosted.reload().await?;
    outcome?;

    let mut taken = find(&hosted, noted_at, &ids).await?;
    let as_logged = |(id, event)| {
        taken.remove(&id).unwrap_or(Event { id, processed_at: None, body: Body::User(event) })
    };
    Ok(ids.into_iter().zip(events).map(as_logged).collect())
}

fn ids_of(session_id: &str, noted_at: u64, events: &[UserEvent]) -> Result<Vec<String>> {
    let id_of = |(index, event): (usize, &UserEvent)| match event.call_id() {
        Some(call_id) => answer_id(session_id, call_id),
        None => event_id(session_id, noted_at, index),
    };
    let ids: Vec<String> = events.iter().enumerate().map(id_of).collect();
    if HashSet::<&String>::from_iter(&ids).len() < ids.len() {
        return Err(ApiError::invalid("two events answer the same call"));
    }
    Ok(ids)
}

async fn take(hosted: &Hosted, actions: Vec<(usize, &String, Action)>) -> Result<()> {
    for (index, id, action) in actions {
        action.take(hosted, id).await.map_err(|error| match index {
            0 => error,
            _ => error.at(&format!("the events before events[{index}] were taken, but no more")),
        })?;
    }
    Ok(())
}

/// Those of these events that the log has after the note.
async fn find(hosted: &Hosted, noted_at: u64, ids: &[String]) -> Result<HashMap<String, Event>> {
    let mut reader =
        Reader::new(hosted.session(), noted_at + 1..hosted.info().next_position, Order::Asc);
    let mut found = HashMap::new();
    while found.len() < ids.len()
        && let Some((_, event)) = reader.next().await?
    {
        if ids.contains(&event.id) {
            found.insert(event.id.clone(), event);
        }
    }
    Ok(found)
}
