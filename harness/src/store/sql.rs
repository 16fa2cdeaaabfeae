//! What the SQL stores share: commits that arrive during one write go to disk together in the next.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;

use tokio::sync::{mpsc, oneshot};

use super::traits::{Commit, Committed, Listed, StoreError, Versioned};

const MAX_GROUP_COMMITS: usize = 256;
const MAX_GROUP_ENTRIES: usize = 1024;
const MAX_GROUP_BYTES: usize = 16 << 20;
/// So many commits that came during a write are a group already. Theirs then runs beside the acks
/// of the last, and not after them.
const BACKLOG: usize = 4;

/// What one call of `erase` removes.
pub(super) const ERASED_AT_A_TIME: i64 = 1000;

pub(super) type Outcome = Result<Committed, StoreError>;
type Queued = (Commit, oneshot::Sender<Outcome>);

pub(super) trait GroupWriter: Send + 'static {
    /// Writes commits of distinct ids, in their order and in one transaction. With a conflict of any
    /// of them, it writes none.
    fn write(&mut self, group: Arc<[Commit]>) -> impl Future<Output = Outcome> + Send;
}

/// The way to a writer's task, which ends when the last clone of this is dropped.
#[derive(Clone, Debug)]
pub(super) struct CommitQueue(mpsc::Sender<Queued>);

impl CommitQueue {
    pub(super) fn spawn(mut writer: impl GroupWriter) -> Self {
        let (sender, queue) = mpsc::channel(MAX_GROUP_COMMITS);
        let mut intake = Intake { queue, waiting: VecDeque::new() };
        tokio::spawn(async move {
            while let Some(group) = intake.next_group().await {
                write_group(&mut writer, group).await;
            }
        });
        Self(sender)
    }

    pub(super) async fn commit(&self, commit: Commit) -> Result<Committed, StoreError> {
        let (done, outcome) = oneshot::channel();
        let _ = self.0.send((commit, done)).await;
        outcome.await.unwrap_or_else(|_| Err(StoreError::unavailable("the writer has stopped")))
    }
}

struct Intake {
    queue: mpsc::Receiver<Queued>,
    waiting: VecDeque<Queued>,
}

impl Intake {
    async fn next_group(&mut self) -> Option<Vec<Queued>> {
        let Self { queue, waiting } = self;
        let has_backlog = waiting.len() + queue.len() >= BACKLOG;
        if waiting.is_empty() {
            waiting.push_back(queue.recv().await?);
        }
        // Frames that have arrived and are not read yet get to join.
        while waiting.len() < MAX_GROUP_COMMITS {
            let room = MAX_GROUP_COMMITS - waiting.len();
            waiting.extend(std::iter::from_fn(|| queue.try_recv().ok()).take(room));
            if has_backlog {
                break;
            }
            tokio::task::yield_now().await;
            if queue.is_empty() {
                break;
            }
        }
        waiting.retain(|(_, done)| !done.is_closed());

        let mut ids = HashSet::new();
        let mut bytes = 0;
        let mut rows = 0;
        let joins = |(commit, _): &&Queued| {
            let has_room = bytes < MAX_GROUP_BYTES && rows < MAX_GROUP_ENTRIES;
            bytes +=
                commit.state.len() + commit.entries.iter().map(|e| e.json.len()).sum::<usize>();
            rows += commit.entries.len();
            has_room && ids.insert(commit.id.clone())
        };
        let size = waiting.iter().take_while(joins).count();
        let mut group: Vec<_> = waiting.drain(..size).collect();
        // Rows are locked in this order, so processes cannot deadlock.
        group.sort_unstable_by(|(a, _), (b, _)| a.id.cmp(&b.id));
        Some(group)
    }
}

/// Halves a group that has a conflict, until the commit that has it stands alone.
async fn write_group(writer: &mut impl GroupWriter, group: Vec<Queued>) {
    let (commits, waiters): (Vec<_>, Vec<_>) = group.into_iter().unzip();
    let mut parts = vec![(Arc::<[Commit]>::from(commits), waiters)];
    while let Some((commits, mut waiters)) = parts.pop()
        && !commits.is_empty()
    {
        let outcome = writer.write(commits.clone()).await;
        if matches!(outcome, Ok(Committed::Conflict)) && commits.len() > 1 {
            let (first, second) = commits.split_at(commits.len() / 2);
            parts.push((second.into(), waiters.split_off(first.len())));
            parts.push((first.into(), waiters));
            continue;
        }
        for done in waiters {
            let _ = done.send(outcome.clone());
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

pub(super) fn listed((id, time, state): (Vec<u8>, i64, Vec<u8>)) -> Result<Listed, StoreError> {
    Ok(Listed::new(text(id)?, time.unsigned_abs(), text(state)?))
}

pub(super) fn text_pairs(
    rows: Vec<(Vec<u8>, Vec<u8>)>,
) -> Result<Vec<(String, String)>, StoreError> {
    rows.into_iter().map(|(id, holder)| Ok((text(id)?, text(holder)?))).collect()
}

pub(super) fn change((position, json): (i64, Vec<u8>)) -> Result<(u64, String), StoreError> {
    Ok((position.unsigned_abs(), text(json)?))
}
