//! The outbox file: read back at the start, and then written one group of changes at a time.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::path::Path;
use std::sync::Arc;

use sqlx::{Connection, QueryBuilder, SqliteConnection};
use tokio::sync::{Notify, oneshot};

use super::delivery::record_last_turn;
use super::journal::{Batch, Journal, Record};
use super::outbox::{Event, Outbox};
use super::session::{PastTurn, Session};
use super::state::{Shared, State};
use crate::events::{error_event, idle_event, to_raw};
use crate::protocol::types::{AgentErrorCode, StopReasonType, TurnOutcome};
use crate::sqlite::{Format, ROWS_PER_STATEMENT, commit_script};
use crate::support::{Backoff, OwnedTask, new_id};
use crate::{Error, ErrorKind, Result};

const FORMAT: Format = Format {
    name: "outbox file",
    application_id: i32::from_be_bytes(*b"BMAo"),
    migrations: &["CREATE TABLE records (key INTEGER PRIMARY KEY, json TEXT NOT NULL) STRICT"],
    locking: "PRAGMA locking_mode = EXCLUSIVE",
    vacuum: "PRAGMA auto_vacuum = FULL",
};

/// The task that writes the file. Dropping it is as a crash.
pub(super) struct OutboxFile {
    writer: OwnedTask<()>,
    on_close: oneshot::Sender<()>,
}

impl OutboxFile {
    pub(super) async fn close(mut self) {
        let _ = self.on_close.send(());
        let _ = (&mut self.writer.0).await;
    }
}

pub(super) async fn attach(shared: &Arc<Shared>, path: &Path) -> Result<OutboxFile> {
    let mut connection = FORMAT.open(path).await?;
    let rows =
        sqlx::query_as("SELECT key, json FROM records ORDER BY key").fetch_all(&mut connection);
    let rows: Vec<(i64, String)> = rows.await.map_err(|error| FORMAT.refusal(path, error))?;
    let wake = Arc::new(Notify::new());
    {
        let state = &mut *shared.lock();
        state.journal =
            Journal { writer: Some(wake.clone()), next_commit: 1, ..Journal::default() };
        let interrupted = restore(state, &rows)
            .ok_or_else(|| FORMAT.refusal(path, "it is damaged: a record cannot be read"))?;
        for (session_id, turn_id) in interrupted {
            end_interrupted_turn(shared, state, &session_id, &turn_id);
        }
    }
    let (on_close, closing) = oneshot::channel();
    let writer = OwnedTask::spawn(keep_writing(shared.clone(), connection, wake, closing));
    Ok(OutboxFile { writer, on_close })
}

/// Gives each session whose turn was running, with that turn.
fn restore(state: &mut State, rows: &[(i64, String)]) -> Option<Vec<(Arc<str>, Arc<str>)>> {
    let mut parts = HashMap::<Arc<str>, (Session, VecDeque<Event>)>::new();
    let mut interrupted = Vec::new();
    for (key, json) in rows {
        let key = Some(*key).filter(|key| (1..i64::MAX / 2).contains(key))?;
        state.last_serial = key + key % 2;
        match serde_json::from_str(json).ok()? {
            Record::Session { session_id, head_sequence, is_proven, is_open } => {
                let (session, _) = parts.entry(session_id.into()).or_default();
                (session.key, session.is_open) = (key, is_open);
                session.outbox = Outbox::restored(head_sequence, is_proven, VecDeque::new());
            }
            Record::Turn { session_id, turn_id, result, is_running } => {
                let (session_id, id): (Arc<str>, Arc<str>) = (session_id.into(), turn_id.into());
                interrupted.extend(is_running.then(|| (session_id.clone(), id.clone())));
                let (session, _) = parts.entry(session_id).or_default();
                session.memory.remember_turn(PastTurn { key, id, result: result.to_owned() });
                session.last_used = key;
            }
            Record::Event { session_id, turn_id, event_id, event, is_substitute } => {
                parts.entry(session_id.into()).or_default().1.push_back(Event {
                    serial: key,
                    commit: 0,
                    turn_id: turn_id.into(),
                    id: event_id.into(),
                    body: event.to_owned(),
                    is_substitute,
                    strikes: 0,
                });
            }
        }
    }
    for (session_id, (mut session, events)) in parts {
        if session.key == 0 {
            return None;
        }
        state.outbox_bytes += events.iter().map(Event::weight).sum::<usize>();
        state.stats.queued += events.len() as u64;
        let numbering = &session.outbox;
        session.outbox = Outbox::restored(numbering.head_sequence(), numbering.is_proven(), events);
        state.sessions.insert(session_id.clone(), Box::new(session));
        state.tidy(&session_id);
    }
    Some(interrupted)
}

fn end_interrupted_turn(
    shared: &Arc<Shared>,
    state: &mut State,
    session_id: &Arc<str>,
    turn_id: &Arc<str>,
) {
    if let Some(session) = state.sessions.get(session_id) {
        record_last_turn(&mut state.journal, session_id, session, false);
    }
    let error =
        error_event(AgentErrorCode::AgentError.as_str(), "the executor restarted in mid-turn");
    for event in [error, idle_event(StopReasonType::EndTurn, TurnOutcome::Failed)] {
        shared.enqueue(state, (session_id, turn_id), new_id("evt"), to_raw(&event));
    }
}

async fn keep_writing(
    shared: Arc<Shared>,
    mut connection: SqliteConnection,
    wake: Arc<Notify>,
    mut closing: oneshot::Receiver<()>,
) {
    let (mut failures, mut is_last) = (0_u32, false);
    while !is_last {
        is_last = tokio::select! {
            biased;
            _ = &mut closing => true,
            () = wake.notified() => false,
            () = tokio::time::sleep(Backoff::RETRY.delay(failures)), if failures > 0 => false,
        };
        // The emitters that the last commit woke get to join this one.
        tokio::task::yield_now().await;
        let (batch, number) = {
            let journal = &mut shared.lock().journal;
            journal.next_commit += 1;
            (std::mem::take(&mut journal.batch), journal.next_commit - 1)
        };
        let written = write(&mut connection, &batch.changes).await;
        let state = &mut *shared.lock();
        match written {
            Ok(()) => {
                failures = 0;
                state.journal.committed = number;
                batch.sessions.iter().for_each(|session_id| shared.pump(state, session_id));
                batch.waiters.into_iter().for_each(|waiter| drop(waiter.done.send(Ok(()))));
            }
            Err(error) => {
                failures = failures.saturating_add(1);
                tracing::warn!(%error, "the outbox file cannot be written");
                let message = format!("the outbox file cannot be written: {error}");
                take_back(&shared, state, batch, &Error::new(ErrorKind::Storage, message));
            }
        }
    }
    let _ = connection.close().await;
}

/// Fails the emits of a batch that was not written, and keeps the rest for the next commit.
fn take_back(shared: &Shared, state: &mut State, mut batch: Batch, error: &Error) {
    for waiter in batch.waiters {
        if let Some((session_id, serial)) = waiter.event
            && let Some(session) = state.sessions.get_mut(&session_id)
            && let Some(event) = session.outbox.retract(serial)
        {
            batch.changes.insert(serial, None);
            let bytes_before = state.outbox_bytes;
            state.outbox_bytes -= event.weight();
            state.stats.discarded += 1;
            shared.after_shrinking(state, &session_id, bytes_before);
        }
        let _ = waiter.done.send(Err(error.clone()));
    }
    let next = &mut state.journal.batch;
    batch.changes.append(&mut next.changes);
    next.changes = batch.changes;
    next.sessions.extend(batch.sessions);
}

async fn write(
    connection: &mut SqliteConnection,
    changes: &BTreeMap<i64, Option<String>>,
) -> sqlx::Result<()> {
    if changes.is_empty() {
        return Ok(());
    }
    let deleted: Vec<_> =
        changes.iter().filter(|(_, json)| json.is_none()).map(|(key, _)| key).collect();
    let put: Vec<_> =
        changes.iter().filter_map(|(key, json)| Some((key, json.as_deref()?))).collect();
    let mut script = QueryBuilder::new("BEGIN IMMEDIATE;");
    script.push("DELETE FROM records WHERE key IN (SELECT value FROM json_each(");
    script.push_bind(to_raw(&deleted).get()).push("));");
    for rows in put.chunks(ROWS_PER_STATEMENT) {
        script.push("REPLACE INTO records ").push_values(rows, |mut row, (key, json)| {
            row.push_bind(**key).push_bind(*json);
        });
        script.push(";");
    }
    commit_script(connection, script).await
}
