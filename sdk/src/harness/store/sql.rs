//! What the SQL stores share: commits that arrive during one write go to disk together in the next.

use std::collections::{HashSet, VecDeque};

use tokio::sync::{mpsc, oneshot};

use super::{Commit, Committed, StoreError, Versioned};

const MAX_GROUP_COMMITS: usize = 256;
const MAX_GROUP_BYTES: usize = 16 << 20;

type Queued = (Commit, oneshot::Sender<Result<Committed, StoreError>>);

pub(super) trait GroupWriter: Send + 'static {
    /// Writes commits of distinct ids in one transaction, and gives the ids of those that held.
    fn write(
        &mut self,
        group: &[Commit],
    ) -> impl Future<Output = sqlx::Result<HashSet<Vec<u8>>>> + Send;
}

/// The way to a writer's task, which ends when the last clone of this is dropped.
#[derive(Clone, Debug)]
pub(super) struct CommitQueue(mpsc::Sender<Queued>);

impl CommitQueue {
    pub(super) fn spawn(writer: impl GroupWriter) -> Self {
        let (sender, queue) = mpsc::channel(MAX_GROUP_COMMITS);
        tokio::spawn(keep_writing(writer, queue));
        Self(sender)
    }

    pub(super) async fn commit(&self, commit: Commit) -> Result<Committed, StoreError> {
        let (done, outcome) = oneshot::channel();
        let _ = self.0.send((commit, done)).await;
        outcome.await.unwrap_or_else(|_| Err(StoreError::unavailable("the writer has stopped")))
    }
}

async fn keep_writing(mut writer: impl GroupWriter, mut queue: mpsc::Receiver<Queued>) {
    let mut waiting = VecDeque::new();
    loop {
        if waiting.is_empty() {
            let Some(first) = queue.recv().await else { return };
            waiting.push_back(first);
            // The rest of the frames that came with it get to join.
            tokio::task::yield_now().await;
        }
        let room = MAX_GROUP_COMMITS.saturating_sub(waiting.len());
        waiting.extend(std::iter::from_fn(|| queue.try_recv().ok()).take(room));
        waiting.retain(|(_, done)| !done.is_closed());

        let (mut ids, mut bytes) = (HashSet::new(), 0);
        let joins = |(commit, _): &&Queued| {
            let has_room = bytes < MAX_GROUP_BYTES;
            bytes +=
                commit.state.len() + commit.entries.iter().map(|e| e.json.len()).sum::<usize>();
            has_room && ids.insert(commit.id.clone())
        };
        let size = waiting.iter().take_while(joins).count();
        if size == 0 {
            continue;
        }
        let (group, waiters): (Vec<_>, Vec<_>) = waiting.drain(..size).unzip();
        let written = writer.write(&group).await.map_err(StoreError::unavailable);
        for (commit, done) in group.iter().zip(waiters) {
            let outcome = written.as_ref().map(|held| match held.contains(commit.id.as_bytes()) {
                true => Committed::Done,
                false => Committed::Conflict,
            });
            let _ = done.send(outcome.map_err(StoreError::clone));
        }
    }
}

pub(super) fn signed(number: u64) -> i64 {
    number.try_into().unwrap_or(i64::MAX)
}

/// Text is stored as bytes, since SQL's text types end at, or refuse, a NUL.
pub(super) fn text(bytes: Vec<u8>) -> Result<String, StoreError> {
    String::from_utf8(bytes).map_err(StoreError::unavailable)
}

pub(super) fn versioned((version, state): (i64, Vec<u8>)) -> Result<Versioned, StoreError> {
    Ok(Versioned::new(version.unsigned_abs(), text(state)?))
}

pub(super) fn text_pairs(
    rows: Vec<(Vec<u8>, Vec<u8>)>,
) -> Result<Vec<(String, String)>, StoreError> {
    rows.into_iter().map(|(id, holder)| Ok((text(id)?, text(holder)?))).collect()
}
