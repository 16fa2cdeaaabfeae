//! Writes and finds an application's notes.

use std::sync::Arc;

use bma_executor_rpc::ids::require_ids;
use bma_executor_rpc::{Error, ErrorKind, Result};

use crate::ledger::entry::{Entry, Record};
use crate::ledger::notes::{Note, note_key};
use crate::log::logs::Logs;

pub(super) async fn add(logs: &Arc<Logs>, session_id: &str, note: Note) -> Result<Entry> {
    require_ids([session_id])?;
    let key = note_key(note.key());
    let note = Arc::new(note);
    let position = logs.change(session_id, |_, draft| {
        draft.position_of(key.clone()).unwrap_or_else(|| {
            let position = draft.next_position();
            draft.append(Record::Note(note.clone()), Some(key.clone()));
            position
        })
    });
    let entry = logs.open(session_id).read(position.await?, 1).await?.pop();
    entry.ok_or_else(|| Error::new(ErrorKind::Storage, "the session was deleted meanwhile"))
}

pub(super) async fn find(logs: &Arc<Logs>, session_id: &str, key: &str) -> Result<Option<Entry>> {
    let log = logs.open(session_id);
    let Some(position) = log.records().find(&note_key(key)).await? else { return Ok(None) };
    let entry = log.read(position, 1).await?.pop();
    // A session that is being deleted still has its entries.
    Ok(log.stored().await?.and(entry))
}
