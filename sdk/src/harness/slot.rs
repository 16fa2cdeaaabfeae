//! A session while this process uses it: its queue of steps, its cached ledger, its subscribers.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::sync::broadcast;
use tokio::time::{Instant, sleep};

use super::hub::{Hub, stopped};
use super::ledger::{Answers, Caller, Draft, Ledger, Question};
use super::platform::Notice;
use super::store::{Commit, Committed};
use super::{Entry, Record};
use crate::events::to_raw;
use crate::protocol::types::SessionEventDeltaParams;
use crate::support::{Backoff, lock};
use crate::{Error, ErrorKind, Result};

/// Sessions and executors share the store's ids.
pub(super) const SESSION_PREFIX: &str = "session:";
/// A subscriber further behind than this reads the store.
const LIVE_CAPACITY: usize = 256;
/// A larger entry or delta is not held for a slow subscriber.
const MAX_LIVE_BYTES: usize = 128 << 10;
const MAX_CONFLICTS: usize = 32;
/// Above this, the inputs of unanswered starts are parked.
const MAX_STATE_BYTES: usize = 2 << 10;

#[derive(Clone)]
pub(super) enum Live {
    Stored(Entry),
    /// With the position that the next entry will have.
    Delta(u64, Arc<SessionEventDeltaParams>),
    /// The store has more.
    Grown,
    /// The log is this long. A commit that was given up on can land unannounced.
    Reached(u64),
}

pub(super) struct Slot {
    session_id: Arc<str>,
    pub(super) store_id: Arc<str>,
    /// A fair lock, so its queue is the order of the session's steps. It holds the version too.
    cached: tokio::sync::Mutex<Option<(u64, Ledger)>>,
    live: OnceLock<broadcast::Sender<Live>>,
}

impl Slot {
    fn parking_id(&self, turn_id: &str) -> String {
        format!("input:{}:{}:{turn_id}", self.session_id.len(), self.session_id)
    }

    pub(super) fn subscribe(&self) -> broadcast::Receiver<Live> {
        self.live.get_or_init(|| broadcast::Sender::new(LIVE_CAPACITY)).subscribe()
    }

    fn publish(&self, update: impl FnOnce() -> Live) {
        if let Some(live) = self.live.get() {
            let _ = live.send(update());
        }
    }
}

impl Hub {
    pub(super) fn slot(&self, session_id: &str) -> Arc<Slot> {
        let mut slots = lock(&self.slots);
        if let Some(slot) = slots.get(session_id) {
            return slot.clone();
        }
        let slot = Arc::new(Slot {
            session_id: session_id.into(),
            store_id: [SESSION_PREFIX, session_id].concat().into(),
            cached: tokio::sync::Mutex::new(None),
            live: OnceLock::new(),
        });
        slots.insert(slot.session_id.clone(), slot.clone());
        slot
    }

    /// Forgets the session, unless someone besides the caller uses it.
    pub(super) fn release(&self, slot: &Arc<Slot>) {
        let mut slots = lock(&self.slots);
        if Arc::strong_count(slot) == 2 {
            slots.remove(&slot.session_id);
        }
    }

    pub(super) fn forget_unused_slots(&self) {
        let mut slots = lock(&self.slots);
        slots.retain(|_, slot| Arc::strong_count(slot) > 1);
        slots.shrink_to_fit();
    }

    pub(super) fn wake_subscribers(&self, store_id: Option<&str>) {
        let slots = lock(&self.slots);
        let wake = |slot: &Arc<Slot>| slot.publish(|| Live::Grown);
        match store_id {
            Some(id) => id
                .strip_prefix(SESSION_PREFIX)
                .and_then(|id| slots.get(id))
                .into_iter()
                .for_each(wake),
            None => slots.values().for_each(wake),
        }
    }

    async fn load(&self, slot: &Slot) -> Result<(u64, Ledger)> {
        match self.ask_store(self.platform.load(&slot.store_id)).await? {
            Some(stored) => {
                let ledger = Ledger::parse(&stored.state)?;
                slot.publish(|| Live::Reached(ledger.next_position));
                Ok((stored.version, ledger))
            }
            None => Ok((0, Ledger::empty())),
        }
    }

    /// Runs a step on the session's ledger, after all that were queued before it, and commits what
    /// it changed, also if it returns an error. It is run again whenever the store knew better.
    pub(super) fn transact<T>(
        &self,
        session_id: &str,
        step: impl FnMut(&mut Draft<'_>) -> Result<T>,
    ) -> impl Future<Output = Result<T>> {
        self.transact_within(Duration::ZERO, session_id, step)
    }

    /// As [`Self::transact`]. While the store fails, it tries again for `patience`, and keeps its
    /// place in the queue, so that nothing overtakes it in the log.
    pub(super) async fn transact_within<T>(
        &self,
        patience: Duration,
        session_id: &str,
        mut step: impl FnMut(&mut Draft<'_>) -> Result<T>,
    ) -> Result<T> {
        let slot = self.slot(session_id);
        let give_up = (!patience.is_zero()).then(|| Instant::now() + patience);
        let mut cached = slot.cached.lock().await;
        let mut failures = 0;
        let outcome = loop {
            match self.commit_step(&slot, &mut cached, &mut step).await {
                Err(error)
                    if error.is_retryable() && give_up.is_some_and(|at| Instant::now() < at) =>
                {
                    Box::pin(sleep(Backoff::RETRY.delay(failures))).await;
                    failures += 1;
                }
                outcome => break outcome,
            }
        };
        let is_at_rest = cached.as_ref().is_none_or(|(_, ledger)| ledger.holder().is_none());
        drop(cached);
        if is_at_rest {
            self.release(&slot);
        }
        outcome
    }

    async fn commit_step<T>(
        &self,
        slot: &Slot,
        cached: &mut Option<(u64, Ledger)>,
        mut step: impl FnMut(&mut Draft<'_>) -> Result<T>,
    ) -> Result<T> {
        let mut answers = Answers::default();
        for _ in 0..MAX_CONFLICTS {
            if self.on_stop.is_cancelled() {
                return Err(stopped());
            }
            // Taken, so that a failure or a drop leaves nothing doubtful in the cache.
            let (is_fresh, (version, ledger)) = match cached.take() {
                Some(cached) => (false, cached),
                None => (true, Box::pin(self.load(slot)).await?),
            };
            // That a key is missing held for the last version only.
            answers.positions.retain(|(_, position)| position.is_some());
            let (outcome, mut changed, entries, records) = loop {
                let mut draft = Draft::new(&slot.session_id, ledger.clone(), &answers);
                let outcome = step(&mut draft);
                let Draft { ledger, entries, records, questions, .. } = draft;
                if questions.is_empty() {
                    break (outcome, ledger, entries, records);
                }
                Box::pin(self.look_up(slot, questions, &mut answers)).await?;
            };
            if changed == ledger {
                // With no commit to check it, an answer from the cache could be out of date.
                if is_fresh {
                    *cached = Some((version, ledger));
                    return outcome;
                }
                continue;
            }
            let mut state = Vec::with_capacity(256);
            let _ = serde_json::to_writer(&mut state, &changed);
            if state.len() > MAX_STATE_BYTES {
                for input in changed.park_inputs(&ledger) {
                    let (id, json) = (slot.parking_id(&input.turn_id), to_raw(&input).to_string());
                    Box::pin(self.overwrite(&id, json)).await?;
                    state = to_raw(&changed).to_string().into();
                }
            }
            let size: usize = entries.iter().map(|entry| entry.json.len()).sum();
            // A conflict from the cache is first put down to the version.
            let keys = entries.iter().filter(|_| is_fresh).filter_map(|entry| entry.key.clone());
            let keys: Vec<_> = keys.collect();
            let commit = Commit {
                id: slot.store_id.clone(),
                version: version + 1,
                state: String::from_utf8(state).unwrap_or_default(),
                holder: changed.holder(),
                entries,
            };
            let committed = self.ask_store(self.platform.commit(commit)).await;
            // A commit that failed may have happened.
            if committed.inspect_err(|_| slot.publish(|| Live::Grown))? == Committed::Done {
                self.announce(slot, ledger.next_position, records, size);
                for turn_id in ledger.parked().filter(|id| !changed.is_starting(id)) {
                    let _ =
                        Box::pin(self.overwrite(&slot.parking_id(turn_id), "null".into())).await;
                }
                *cached = Some((version + 1, changed));
                return outcome;
            }
            let questions = keys.into_iter().map(Question::PositionOfKey).collect();
            Box::pin(self.look_up(slot, questions, &mut answers)).await?;
        }
        Err(Error::new(ErrorKind::Storage, "the session keeps changing in another process"))
    }

    async fn look_up(
        &self,
        slot: &Slot,
        asked: Vec<Question>,
        answers: &mut Answers,
    ) -> Result<()> {
        for question in asked {
            match question {
                Question::PositionOfKey(key) => {
                    let position = self.ask_store(self.platform.find(&slot.store_id, &key)).await?;
                    answers.positions.push((key, position));
                }
                Question::ParkedInputOfTurn(turn_id) => {
                    let id = slot.parking_id(&turn_id);
                    let parked = self.ask_store(self.platform.load(&id)).await?;
                    let input = parked.and_then(|parked| serde_json::from_str(&parked.state).ok());
                    answers.inputs.push((turn_id, input));
                }
            }
        }
        Ok(())
    }

    /// Sets a record that has no log. Whoever writes it at the same time writes the same.
    pub(super) async fn overwrite(&self, id: &str, state: String) -> Result<()> {
        let stored = self.ask_store(self.platform.load(id)).await?;
        let version = stored.map_or(0, |stored| stored.version) + 1;
        let commit = Commit { id: id.into(), version, state, holder: None, entries: Vec::new() };
        self.ask_store(self.platform.commit(commit)).await.map(drop)
    }

    fn announce(&self, slot: &Slot, first_position: u64, records: Vec<Record>, size: usize) {
        for (position, record) in (first_position..).zip(records) {
            let entry = Entry { position, record };
            self.platform.tell(Notice::Stored(&slot.session_id, &entry));
            slot.publish(|| if size > MAX_LIVE_BYTES { Live::Grown } else { Live::Stored(entry) });
        }
    }

    /// Passes a delta on, in its place among the entries, if the ledger expects it.
    pub(super) async fn relay(&self, caller: Caller<'_>, delta: SessionEventDeltaParams) {
        let slot = self.slot(&delta.session_id);
        let mut cached = slot.cached.lock().await;
        let position = |cached: &Option<(u64, Ledger)>| {
            let (_, ledger) = cached.as_ref()?;
            ledger.expects_delta(caller, &delta.turn_id).then_some(ledger.next_position)
        };
        if position(&cached).is_none() {
            *cached = Box::pin(self.load(&slot)).await.ok();
        }
        match position(&cached) {
            Some(position) => {
                self.platform.tell(Notice::Delta(&delta));
                if delta.text.len() <= MAX_LIVE_BYTES {
                    slot.publish(|| Live::Delta(position, delta.into()));
                }
            }
            None => self.release(&slot),
        }
    }

    pub(super) async fn read_entries(
        &self,
        store_id: &str,
        from: u64,
        limit: usize,
    ) -> Result<Vec<Entry>> {
        let page = self.ask_store(self.platform.read(store_id, from, limit)).await?;
        let entry = |(json, position)| Entry { position, record: Record::from_json(json) };
        Ok(page.iter().zip(from..).map(entry).collect())
    }

    /// The position of the session's entry with this key.
    pub(super) async fn find(&self, session_id: &str, key: &str) -> Result<Option<u64>> {
        let store_id = [SESSION_PREFIX, session_id].concat();
        self.ask_store(self.platform.find(&store_id, key)).await
    }

    pub(super) async fn entry_at(&self, session_id: &str, position: u64) -> Result<Option<Entry>> {
        Ok(self.read_entries(&[SESSION_PREFIX, session_id].concat(), position, 1).await?.pop())
    }

    pub(super) async fn ledger(&self, session_id: &str) -> Result<Ledger> {
        self.transact(session_id, |draft| Ok(draft.ledger.clone())).await
    }
}
