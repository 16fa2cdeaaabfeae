//! A session while this process uses it: its queue of steps, its cached ledger, its subscribers.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::sync::{Mutex, broadcast};
use tokio::time::{Instant, sleep};

use super::storage::Storage;
use crate::error::{Error, ErrorKind, Result};
use crate::harness::ledger::draft::{Answer, Draft, Question};
use crate::harness::ledger::entry::{Entry, Record};
use crate::harness::ledger::state::{Caller, Ledger};
use crate::harness::store::{Commit, Committed};
use crate::harness::tasks::Tasks;
use crate::json::to_json;
use crate::protocol::types::SessionEventDeltaParams;
use crate::support::Backoff;

/// Sessions share the store's ids with other records.
pub(crate) const SESSION_PREFIX: &str = "session:";
/// A subscriber further behind than this reads the store.
const LIVE_CAPACITY: usize = 256;
/// A larger entry or delta is not held for a slow subscriber.
const MAX_LIVE_BYTES: usize = 128 << 10;
const MAX_CONFLICTS: usize = 32;
/// Above this, the inputs of unanswered starts are parked.
const MAX_STATE_BYTES: usize = 2 << 10;

/// Is told what happens in this process, in each session's order.
pub(crate) trait Observer: Send + Sync {
    fn stored(&self, session_id: &str, entry: &Entry);
    fn delta(&self, delta: &SessionEventDeltaParams);
}

/// What subscribers are sent.
#[derive(Clone)]
pub(crate) enum Live {
    Stored(Entry),
    /// With the position that the next entry will have.
    Delta(u64, Arc<SessionEventDeltaParams>),
    /// The log is this long, or with `u64::MAX` longer than was told. A commit that was given up
    /// on can land unannounced.
    Reached(u64),
}

/// A ledger with its version.
type Cached = Option<(u64, Ledger)>;

pub(crate) struct SessionLog {
    store_id: Arc<str>,
    /// A fair lock, so its queue is the order of the session's steps.
    cached: Mutex<Cached>,
    live: OnceLock<broadcast::Sender<Live>>,
    storage: Storage,
    observer: Arc<dyn Observer>,
    tasks: Arc<Tasks>,
}

impl SessionLog {
    pub(crate) fn new(
        id: &str,
        storage: Storage,
        observer: Arc<dyn Observer>,
        tasks: Arc<Tasks>,
    ) -> Self {
        let (store_id, (cached, live)) = ([SESSION_PREFIX, id].concat().into(), Default::default());
        Self { store_id, cached, live, storage, observer, tasks }
    }

    pub(crate) fn id(&self) -> &str {
        &self.store_id[SESSION_PREFIX.len()..]
    }

    fn parking_id(&self, turn_id: &str) -> String {
        format!("input:{}:{}:{turn_id}", self.id().len(), self.id())
    }

    pub(crate) fn subscribe(&self) -> broadcast::Receiver<Live> {
        self.live.get_or_init(|| broadcast::Sender::new(LIVE_CAPACITY)).subscribe()
    }

    pub(crate) fn publish(&self, update: impl FnOnce() -> Live) {
        let _ = self.live.get().map(|live| live.send(update()));
    }

    /// Whether no turn holds it, as far as is known without waiting.
    pub(crate) fn is_at_rest(&self) -> bool {
        self.cached
            .try_lock()
            .is_ok_and(|it| it.as_ref().is_none_or(|(_, it)| it.holder().is_none()))
    }

    pub(crate) async fn read_json(&self, from: u64, limit: usize) -> Result<Vec<Arc<str>>> {
        self.storage.ask(|store| store.read(&self.store_id, from, limit)).await
    }

    pub(crate) async fn read(&self, from: u64, limit: usize) -> Result<Vec<Entry>> {
        let page = self.read_json(from, limit).await?;
        let entry = |(json, position)| Entry { position, record: Record::from_json(json) };
        Ok(page.iter().zip(from..).map(entry).collect())
    }

    pub(crate) async fn find(&self, key: &str) -> Result<Option<u64>> {
        self.storage.ask(|store| store.find(&self.store_id, key)).await
    }

    async fn load(&self) -> Result<(u64, Ledger)> {
        let stored = self.storage.ask(|store| store.load(&self.store_id)).await?;
        let Some(stored) = stored else { return Ok(Default::default()) };
        let ledger = Ledger::parse(&stored.state)?;
        self.publish(|| Live::Reached(ledger.next_position()));
        Ok((stored.version, ledger))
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
        let (mut cached, mut failures) = (self.cached.lock().await, 0);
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
            let (outcome, mut ledger, (entries, records)) = loop {
                let mut ledger = earlier.clone();
                let mut draft = Draft::new(self.id(), ledger.next_position(), &answers);
                let outcome = step(&mut ledger, &mut draft);
                ledger.take_in(&draft);
                match draft.finish() {
                    Ok(drafted) => break (outcome, ledger, drafted),
                    Err(questions) => Box::pin(self.look_up(questions, &mut answers)).await?,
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
            let mut state = ledger.to_json();
            if state.len() > MAX_STATE_BYTES
                && ledger.turns().ids().count() > ledger.turns().running().count()
            {
                for input in ledger.turns_mut().park_inputs(earlier.turns()) {
                    let (id, json) = (self.parking_id(&input.turn_id), to_json(&input));
                    Box::pin(self.storage.overwrite(&id, json)).await?;
                    state = ledger.to_json();
                }
            }
            let size: usize = entries.iter().map(|entry| entry.json.len()).sum();
            // A conflict from the cache is first put down to the version.
            let keys = entries.iter().filter(|_| is_fresh).filter_map(|entry| entry.key.clone());
            let keys: Vec<_> = keys.map(Question::PositionOfKey).collect();
            let (id, holder) = (self.store_id.clone(), ledger.holder().cloned());
            let commit = Commit { id, version: version + 1, state, holder, entries };
            let committed = self.storage.ask(|store| store.commit(commit)).await;
            // A commit that failed may have happened.
            if committed.inspect_err(|_| self.publish(|| Live::Reached(u64::MAX)))?
                != Committed::Done
            {
                Box::pin(self.look_up(keys, &mut answers)).await?;
                continue;
            }
            for (position, record) in (earlier.next_position()..).zip(records) {
                let entry = Entry { position, record };
                self.observer.stored(self.id(), &entry);
                self.publish(|| {
                    if size > MAX_LIVE_BYTES {
                        Live::Reached(position + 1)
                    } else {
                        Live::Stored(entry)
                    }
                });
            }
            for turn_id in
                earlier.turns().parked().filter(|id| ledger.turns().start_of(id).is_none())
            {
                let _ = Box::pin(self.storage.overwrite(&self.parking_id(turn_id), "null".into()))
                    .await;
            }
            *cached = Some((version + 1, ledger));
            return outcome;
        }
        Err(Error::new(ErrorKind::Storage, "the session keeps changing in another process"))
    }

    async fn look_up(&self, questions: Vec<Question>, answers: &mut Vec<Answer>) -> Result<()> {
        for question in questions {
            answers.push(match question {
                Question::PositionOfKey(key) => {
                    let position = self.find(&key).await?;
                    Answer::Position(key, position)
                }
                Question::ParkedInputOfTurn(turn_id) => {
                    let id = self.parking_id(&turn_id);
                    let parked = self.storage.ask(|store| store.load(&id)).await?;
                    Answer::ParkedInput(
                        turn_id,
                        parked.and_then(|it| serde_json::from_str(&it.state).ok()),
                    )
                }
            });
        }
        Ok(())
    }

    /// Passes a delta on, in its place among the entries, if the ledger expects it.
    pub(crate) async fn relay(&self, caller: Caller<'_>, delta: SessionEventDeltaParams) {
        let mut cached = self.cached.lock().await;
        let position = |cached: &Cached| {
            let (_, ledger) = cached.as_ref()?;
            ledger.expects_delta(caller, &delta.turn_id).then(|| ledger.next_position())
        };
        if position(&cached).is_none() {
            *cached = Box::pin(self.load()).await.ok();
        }
        if let Some(position) = position(&cached) {
            self.observer.delta(&delta);
            if delta.text.len() <= MAX_LIVE_BYTES {
                self.publish(|| Live::Delta(position, delta.into()));
            }
        }
    }
}
