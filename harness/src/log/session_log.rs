//! A session while this process uses it: its queue of steps, its cached ledger, its subscribers.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bma_executor_protocol::types::SessionEventDeltaParams;
use bma_executor_rpc::json::to_json;
use bma_executor_rpc::time::{Backoff, from_micros, micros_now};
use bma_executor_rpc::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, broadcast};
use tokio::time::{Instant, sleep};

use super::records::Records;
use crate::ledger::draft::{Answer, Draft, Question};
use crate::ledger::entry::{Entry, Record};
use crate::ledger::owner::Caller;
use crate::ledger::state::Ledger;
use crate::ledger::{changes, listings};
use crate::store::Commit;
use crate::store::page::first_page;
use crate::tasks::Tasks;

/// A subscriber further behind than this reads the store.
const LIVE_CAPACITY: usize = 256;
/// A larger update takes several of those places, so that they hold 1 MiB beyond one update.
const BYTES_PER_PLACE: usize = 4 << 10;
/// A larger entry or delta is not held for a slow subscriber.
const MAX_LIVE_BYTES: usize = 128 << 10;
const MAX_CONFLICTS: usize = 32;
/// Above this, unanswered inputs are parked.
const MAX_STATE_BYTES: usize = 2 << 10;

/// Is told what happens in this process, in each session's order.
pub(crate) trait Observer: Send + Sync {
    fn stored(&self, session_id: &str, entry: &Entry);
    fn delta(&self, delta: &SessionEventDeltaParams);
}

/// A place in a log. The session's time of creation tells it from a deleted one of the same id.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Place {
    pub(crate) created_at: Option<u64>,
    pub(crate) position: u64,
}

/// What subscribers are sent.
#[derive(Clone)]
pub(crate) enum Live {
    Stored(Place, Entry),
    /// With the place that the next entry will have.
    Delta(Place, Arc<SessionEventDeltaParams>),
    /// The log is this long, or with `u64::MAX` has changed in a way that was not told. A commit
    /// that was given up on can land unannounced.
    Reached(u64),
    /// Takes a place for the large update that follows.
    Padding,
    Deleted,
}

/// A ledger with its version.
type Cached = Option<(u64, Ledger)>;

pub(crate) struct SessionLog {
    records: Records,
    /// A fair lock, so its queue is the order of the session's steps.
    cached: Mutex<Cached>,
    live: OnceLock<broadcast::Sender<Live>>,
    observer: Arc<dyn Observer>,
    tasks: Arc<Tasks>,
}

impl SessionLog {
    pub(crate) fn new(records: Records, observer: Arc<dyn Observer>, tasks: Arc<Tasks>) -> Self {
        Self { records, cached: Default::default(), live: Default::default(), observer, tasks }
    }

    pub(crate) fn id(&self) -> &str {
        self.records.id()
    }

    pub(crate) fn records(&self) -> &Records {
        &self.records
    }

    pub(crate) fn subscribe(&self) -> broadcast::Receiver<Live> {
        self.live.get_or_init(|| broadcast::Sender::new(LIVE_CAPACITY)).subscribe()
    }

    pub(crate) fn publish(&self, update: impl FnOnce() -> Live) {
        if let Some(live) = self.live.get() {
            let update = update();
            if let Live::Delta(_, delta) = &update {
                self.pad_for(delta.text.len());
            }
            let _ = live.send(update);
        }
    }

    /// Whether no turn holds it, as far as is known without waiting.
    pub(crate) fn is_at_rest(&self) -> bool {
        self.cached
            .try_lock()
            .is_ok_and(|cached| cached.as_ref().is_none_or(|(_, ledger)| ledger.holder().is_none()))
    }

    pub(crate) async fn read(&self, from: u64, limit: usize) -> Result<Vec<Entry>> {
        // Someone else's store may go by the limit alone.
        let page = first_page(self.records.read(from, limit).await?, |json| json.len());
        Ok(page
            .iter()
            .zip(from..)
            .map(|(json, position)| Entry::from_json(position, json))
            .collect())
    }

    /// The ledger as the store has it, with its version, out of the steps' order.
    pub(crate) async fn stored(&self) -> Result<Option<(u64, Ledger)>> {
        self.records.load(|| self.publish(|| Live::Reached(u64::MAX))).await
    }

    async fn load(&self) -> Result<(u64, Ledger)> {
        let (version, ledger) = self.stored().await?.unwrap_or_default();
        self.publish(|| Live::Reached(ledger.next_position()));
        Ok((version, ledger))
    }

    /// Runs a step after all that were queued before it, and commits what it changed, also if it
    /// returns an error. It is run again whenever the store knew better. While the store fails, it
    /// is tried for `patience` and keeps its place, so that nothing overtakes it in the log.
    pub(crate) async fn transact<T>(
        &self,
        patience: Duration,
        mut step: impl FnMut(&mut Ledger, &mut Draft<'_>) -> Result<T>,
    ) -> Result<T> {
        let give_up = (!patience.is_zero()).then(|| Instant::now() + patience);
        let mut cached = self.cached.lock().await;
        let mut failures = 0;
        loop {
            match self.commit(&mut cached, &mut step).await {
                Err(error)
                    if error.is_retryable() && give_up.is_some_and(|at| Instant::now() < at) =>
                {
                    Box::pin(sleep(Backoff::RETRY.delay(failures))).await;
                    failures += 1;
                }
                outcome => return outcome,
            }
        }
    }

    async fn commit<T>(
        &self,
        cached: &mut Cached,
        step: &mut impl FnMut(&mut Ledger, &mut Draft<'_>) -> Result<T>,
    ) -> Result<T> {
        let mut answers = Vec::new();
        for _ in 0..MAX_CONFLICTS {
            self.tasks.check_running()?;
            // Taken, so that a failure or a drop leaves nothing doubtful in the cache.
            let (is_fresh, (version, earlier)) = match cached.take() {
                Some(cached) => (false, cached),
                None => (true, Box::pin(self.load()).await?),
            };
            // That a key is missing held for the last version only.
            answers.retain(|answer| !matches!(answer, Answer::Position(_, None)));
            let now = micros_now();
            let (outcome, mut ledger, (entries, records)) = loop {
                let mut ledger = earlier.clone();
                let mut draft = Draft::new(self.id(), ledger.next_position(), now, &answers);
                let outcome = step(&mut ledger, &mut draft);
                ledger.take_in(&mut draft);
                match draft.finish() {
                    Ok(drafted) => break (outcome, ledger, drafted),
                    Err(questions) => {
                        Box::pin(self.records.look_up(questions, &mut answers)).await?
                    }
                }
            };
            if ledger == earlier {
                // With no commit to check it, an answer from the cache could be out of date.
                if is_fresh {
                    *cached = Some((version, earlier));
                    return outcome;
                }
                continue;
            }
            if ledger.conversation().closes() != earlier.conversation().closes() {
                // First, so that a crash leaves the close to be repeated. That takes a ledger which is surely current.
                if !is_fresh {
                    continue;
                }
                Box::pin(self.records.erase_working_log(earlier.working_log())).await?;
            }
            let active_at = ledger.note_activity((version > 0).then_some(&earlier), now);
            let mut state = to_json(&ledger);
            if state.len() > MAX_STATE_BYTES {
                for (name, input) in ledger.turns_mut().park_inputs(earlier.turns()) {
                    Box::pin(self.records.park(&name, &input)).await?;
                    state = to_json(&ledger);
                }
            }
            let size: usize = entries.iter().map(|entry| entry.json.len()).sum();
            // A conflict from the cache is first put down to the version.
            let keys = entries.iter().filter(|_| is_fresh).filter_map(|entry| entry.key.clone());
            let keys: Vec<_> = keys.map(Question::PositionOfKey).collect();
            let commit = Commit {
                holder: ledger.listed_holder(),
                active_at,
                entries,
                listings: listings::between(&earlier, &ledger),
                changes: changes::between(self.id(), &earlier, &ledger, &records, now),
                ..self.records.step(version, state)
            };
            let version = commit.version;
            let committed = self.records.commit(commit).await;
            // A commit that failed may have happened.
            if !committed.inspect_err(|_| self.publish(|| Live::Reached(u64::MAX)))? {
                Box::pin(self.records.look_up(keys, &mut answers)).await?;
                continue;
            }
            if ledger.has_waiting_turn() && !earlier.has_waiting_turn() {
                self.tasks.on_interrupted_turn().notify_one();
            }
            if next_of(&ledger) != next_of(&earlier) {
                self.tasks.queues().tell_of(self.id());
            }
            let first = Place { position: earlier.next_position(), ..end_of(&ledger) };
            let are_small = size <= MAX_LIVE_BYTES;
            if are_small {
                self.pad_for(size);
            }
            self.announce(first, now, records, are_small);
            for name in Vec::from_iter(earlier.turns().parked()) {
                if ledger.turns().parked().all(|kept| kept != name) {
                    let _ = Box::pin(self.records.unpark(&name)).await;
                }
            }
            *cached = Some((version, ledger));
            return outcome;
        }
        Err(keeps_changing())
    }

    /// Comes before an update of this size.
    fn pad_for(&self, bytes: usize) {
        let Some(live) = self.live.get() else { return };
        for _ in 0..bytes / BYTES_PER_PLACE {
            let _ = live.send(Live::Padding);
        }
    }

    fn announce(&self, first: Place, time: u64, records: Vec<Record>, are_small: bool) {
        for (position, record) in (first.position..).zip(records) {
            self.records.count(&record);
            let entry = Entry { position, stored_at: Some(from_micros(time)), record };
            self.observer.stored(self.id(), &entry);
            self.publish(|| {
                if are_small {
                    Live::Stored(Place { position, ..first }, entry)
                } else {
                    Live::Reached(position + 1)
                }
            });
        }
    }

    /// Deletes the session if `is_meant` says so, and says whether it did.
    pub(crate) async fn delete(&self, is_meant: impl Fn(&Ledger) -> Result<bool>) -> Result<bool> {
        let mut cached = self.cached.lock().await;
        *cached = None;
        for _ in 0..MAX_CONFLICTS {
            let Some((version, ledger)) = self.stored().await? else { return Ok(false) };
            if !is_meant(&ledger)? {
                return Ok(false);
            }
            let is_buried = self.records.bury(version, &ledger).await;
            if is_buried.inspect_err(|_| self.publish(|| Live::Reached(u64::MAX)))? {
                self.publish(|| Live::Deleted);
                return self.stored().await.map(|_| true);
            }
        }
        Err(keeps_changing())
    }

    /// Passes a delta on, in its place among the entries, if the ledger expects it.
    pub(crate) async fn pass_on(
        &self,
        caller: Caller<'_>,
        delta: SessionEventDeltaParams,
        to_other_processes: impl FnOnce(Place, &Arc<SessionEventDeltaParams>),
    ) {
        let mut cached = self.cached.lock().await;
        let place = |cached: &Cached| {
            let (_, ledger) = cached.as_ref()?;
            ledger.expects_delta(caller, &delta.turn_id).then(|| end_of(ledger))
        };
        if place(&cached).is_none() {
            *cached = Box::pin(self.load()).await.ok();
        }
        if let Some(place) = place(&cached) {
            self.observer.delta(&delta);
            if delta.text.len() <= MAX_LIVE_BYTES {
                let delta = Arc::new(delta);
                to_other_processes(place, &delta);
                self.publish(|| Live::Delta(place, delta));
            }
        }
    }
}

pub(crate) fn end_of(ledger: &Ledger) -> Place {
    Place { created_at: ledger.times().created_at(), position: ledger.next_position() }
}

fn next_of(ledger: &Ledger) -> Option<u64> {
    ledger.next_to_start().map(|next| next.position())
}

fn keeps_changing() -> Error {
    Error::new(ErrorKind::Storage, "the session keeps changing in another process")
}
