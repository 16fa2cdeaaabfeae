//! The outbox file: read back at the start, and then written one group of changes at a time.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use tokio::sync::{Notify, oneshot};

use super::disk::Disk;
pub(super) use super::disk::Source;
use super::journal::{Batch, Journal, Record};
use super::outbox::{Event, Outbox};
use super::session::{PastTurn, Session};
use super::state::{Shared, State};
use crate::support::{Backoff, OwnedTask};
use crate::{Error, ErrorKind, Result};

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

pub(super) async fn attach(shared: &Arc<Shared>, source: Source) -> Result<OutboxFile> {
    let (disk, rows) = Disk::open(source).await?;
    let wake = Arc::new(Notify::new());
    {
        let state = &mut *shared.lock();
        state.journal =
            Journal { writer: Some(wake.clone()), next_commit: 1, ..Journal::default() };
        let interrupted = restore(state, &rows).ok_or_else(|| disk.unreadable_record())?;
        for (session_id, turn_id) in interrupted {
            shared.end_as_failed(
                state,
                (&session_id, &turn_id),
                "the executor restarted in mid-turn",
            );
        }
    }
    let (on_close, closing) = oneshot::channel();
    let writer = OwnedTask::spawn(keep_writing(shared.clone(), disk, wake, closing));
    Ok(OutboxFile { writer, on_close })
}

/// Gives each session whose turn was running, with that turn.
fn restore(state: &mut State, rows: &[(i64, String)]) -> Option<Vec<(Arc<str>, Arc<str>)>> {
    let mut parts = BTreeMap::<Arc<str>, (Session, VecDeque<Event>)>::new();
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
                session.memory.remember_turn(PastTurn {
                    key,
                    id,
                    result: result.to_owned(),
                    owes_ending: false,
                });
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
        session.has_lapsed = !session.is_open && !session.memory.turns.is_empty();
        state.stats.queued += events.len() as u64;
        let numbering = &session.outbox;
        session.outbox = Outbox::restored(numbering.head_sequence(), numbering.is_proven(), events);
        state.sessions.insert(session_id.clone(), Box::new(session));
        state.tidy(&session_id);
    }
    Some(interrupted)
}

async fn keep_writing(
    shared: Arc<Shared>,
    mut disk: Disk,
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
        let (mut batch, number, is_all_acked) = {
            let state = &mut *shared.lock();
            let journal = &mut state.journal;
            journal.next_commit += 1;
            (std::mem::take(&mut journal.batch), journal.next_commit - 1, state.outbox_bytes == 0)
        };
        let mut written = disk.write(&batch.changes).await;
        if written.is_err() && is_all_acked && disk.start_over(&batch.changes).await {
            written = Ok(());
        }
        let state = &mut *shared.lock();
        let sessions = std::mem::take(&mut batch.sessions);
        match written {
            Ok(()) => {
                failures = 0;
                batch.waiters.into_iter().for_each(|waiter| drop(waiter.done.send(Ok(()))));
            }
            Err(error) => {
                failures = failures.saturating_add(1);
                tracing::warn!(%error, "the outbox file cannot be written");
                let message = format!("the outbox file cannot be written: {error}");
                take_back(&shared, state, batch, &Error::new(ErrorKind::Storage, message));
            }
        }
        // What is left of a failed batch goes out all the same, since only acks can free the disk.
        state.journal.committed = number;
        sessions.iter().for_each(|session_id| shared.pump(state, session_id));
    }
    disk.close().await;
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
}
