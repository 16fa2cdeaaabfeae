//! The other processes that share the store: their executors, what they follow, and
//! our calls to them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bma_executor_protocol::types::SessionEventDeltaParams;
use bma_executor_rpc::json::to_json;
use bma_executor_rpc::sync::{Counter, lock};
use bma_executor_rpc::{Error, ErrorExt, ErrorKind, Result};
use serde_json::value::RawValue;
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, timeout};

use super::messages::{Question, RelayMessage, Topic};
use super::presence::Presence;
use crate::log::session_log::Place;
use crate::store::{Receipt, RelayQueue};

/// While this much is unsent, deltas are dropped.
const MAX_BYTES_AHEAD_OF_A_DELTA: usize = 1 << 20;
/// The most that may be unsent with a call, that call included.
const MAX_BYTES_WITH_A_CALL: usize = 64 << 20;

#[derive(Default)]
pub(crate) struct Fleet {
    state: Mutex<State>,
    queue: Arc<RelayQueue>,
    relayed_calls: Counter,
    /// Rung when an executor comes or goes, in any process, and when the fleet is known.
    on_change: Notify,
}

#[derive(Default)]
struct State {
    peers: BTreeMap<u64, Process>,
    /// Those that were there at the start, and have yet to name their executors.
    awaited: Option<BTreeSet<u64>>,
    /// How many in this process follow each.
    subscribers: BTreeMap<Topic, usize>,
    /// By executor: the generation up to which its lease has run out. A paused process still
    /// seems to be there, with all that it had.
    lapsed: BTreeMap<String, u64>,
    last_loss: Option<Instant>,
    last_call: u64,
}

#[derive(Default)]
struct Process {
    executors: BTreeMap<Arc<str>, Presence>,
    follows: BTreeSet<Topic>,
    calls: BTreeMap<u64, (Receipt, Answered)>,
}

type Answered = oneshot::Sender<Result<Box<RawValue>>>;

/// While it lives, the other processes send what there is on a topic.
pub(crate) struct Following {
    fleet: Arc<Fleet>,
    topic: Topic,
}

impl Fleet {
    pub(crate) fn queue(&self) -> Arc<RelayQueue> {
        self.queue.clone()
    }

    pub(crate) fn on_change(&self) -> &Notify {
        &self.on_change
    }

    pub(crate) fn relayed_calls(&self) -> u64 {
        self.relayed_calls.get()
    }

    pub(crate) fn peers(&self) -> Vec<u64> {
        lock(&self.state).peers.keys().copied().collect()
    }

    /// Gives those that are new, and says whether any has gone.
    pub(crate) fn set_peers(&self, peers: &[u64]) -> (Vec<u64>, bool) {
        let State { peers: known, awaited, subscribers, last_loss, .. } = &mut *lock(&self.state);
        let (kept, gone): (BTreeMap<_, _>, _) =
            std::mem::take(known).into_iter().partition(|(peer, _)| peers.contains(peer));
        *known = kept;
        let has_lost_any = !gone.is_empty();
        for (peer, process) in gone {
            *last_loss = Some(Instant::now());
            self.queue.discard_for(peer);
            for (receipt, answer) in process.calls.into_values() {
                let kind = if receipt.may_have_been_sent() {
                    ErrorKind::OutcomeUnknown
                } else {
                    ErrorKind::Offline
                };
                let _ = answer.send(Err(Error::new(
                    kind,
                    "the process that had the executor is out of reach",
                )));
            }
        }
        let new: Vec<_> = peers.iter().copied().filter(|peer| !known.contains_key(peer)).collect();
        for &peer in &new {
            known.insert(peer, Process::default());
            for id in subscribers.keys() {
                self.post(peer, &RelayMessage::Follows(id.clone(), true));
            }
        }
        awaited
            .get_or_insert_with(|| new.iter().copied().collect())
            .retain(|it| peers.contains(it));
        self.on_change.notify_waiters();
        (new, has_lost_any)
    }

    /// Whether the executors that other processes had at the start are known.
    pub(crate) fn is_known(&self) -> bool {
        lock(&self.state).awaited.as_ref().is_some_and(BTreeSet::is_empty)
    }

    /// With `None`, any.
    pub(crate) fn stop_awaiting(&self, peer: Option<u64>) {
        lock(&self.state)
            .awaited
            .get_or_insert_default()
            .retain(|it| peer.is_some_and(|peer| peer != *it));
        self.on_change.notify_waiters();
    }

    pub(crate) fn post(&self, peer: u64, message: &RelayMessage) {
        self.queue.post(peer, to_json(message), true);
    }

    pub(crate) fn post_to_all(&self, message: impl Fn() -> RelayMessage) {
        for peer in lock(&self.state).peers.keys() {
            self.post(*peer, &message());
        }
    }

    pub(crate) fn note_executor(
        &self,
        peer: u64,
        executor_id: Arc<str>,
        presence: Option<Presence>,
    ) {
        if let Some(process) = lock(&self.state).peers.get_mut(&peer) {
            match presence {
                Some(presence) => process.executors.insert(executor_id, presence),
                None => process.executors.remove(&executor_id),
            };
        }
        self.on_change.notify_waiters();
    }

    pub(crate) fn set_lapsed(&self, lapsed: BTreeMap<String, u64>) {
        let mut state = lock(&self.state);
        if state.lapsed != lapsed {
            state.lapsed = lapsed;
            self.on_change.notify_waiters();
        }
    }

    /// The process with its newest connection, while its lease lasts.
    pub(crate) fn locate(&self, executor_id: &str) -> Option<(u64, Presence)> {
        let state = lock(&self.state);
        let all = state
            .peers
            .iter()
            .filter_map(|(peer, it)| Some((*peer, it.executors.get(executor_id)?)));
        let lapsed = state.lapsed.get(executor_id);
        let alive = all.filter(|(_, presence)| lapsed.is_none_or(|it| presence.generation > *it));
        alive.max_by_key(|(_, presence)| presence.generation).map(|(peer, it)| (peer, it.clone()))
    }

    pub(crate) fn executor_ids(&self) -> BTreeSet<Arc<str>> {
        lock(&self.state).peers.values().flat_map(|it| it.executors.keys().cloned()).collect()
    }

    pub(crate) fn follow(self: &Arc<Self>, topic: &Topic) -> Following {
        self.count_subscriber(topic, 1);
        Following { fleet: self.clone(), topic: topic.clone() }
    }

    fn count_subscriber(&self, topic: &Topic, change: isize) {
        let State { peers, subscribers, .. } = &mut *lock(&self.state);
        let before = subscribers.remove(topic).unwrap_or(0);
        let count = before.saturating_add_signed(change);
        if count > 0 {
            subscribers.insert(topic.clone(), count);
        }
        if before == 0 || count == 0 {
            for peer in peers.keys() {
                self.post(*peer, &RelayMessage::Follows(topic.clone(), count > 0));
            }
        }
    }

    pub(crate) fn note_follower(&self, peer: u64, topic: Topic, follows: bool) {
        if let Some(process) = lock(&self.state).peers.get_mut(&peer) {
            if follows {
                process.follows.insert(topic);
            } else {
                process.follows.remove(&topic);
            }
        }
    }

    #[cfg(feature = "tools")]
    pub(crate) fn follower_of(&self, topic: &Topic) -> Option<u64> {
        lock(&self.state)
            .peers
            .iter()
            .find(|(_, it)| it.follows.contains(topic))
            .map(|(peer, _)| *peer)
    }

    /// Whether a process that was out of touch for less than `time` could yet come back.
    #[cfg(feature = "tools")]
    pub(crate) fn may_miss_a_peer(&self, time: Duration) -> bool {
        !self.is_known() || lock(&self.state).last_loss.is_some_and(|at| at.elapsed() < time)
    }

    pub(crate) fn pass_on(&self, place: Place, delta: &Arc<SessionEventDeltaParams>) {
        for (peer, process) in &lock(&self.state).peers {
            if process.follows.contains(&Topic::DeltasOf(delta.session_id.as_str().into()))
                && self.queue.bytes() <= MAX_BYTES_AHEAD_OF_A_DELTA
            {
                self.queue.post(*peer, to_json(&RelayMessage::Delta(place, delta.clone())), false);
            }
        }
    }

    /// The call is on its way when this returns.
    pub(crate) fn ask(
        self: &Arc<Self>,
        peer: u64,
        question: Question,
        patience: Duration,
    ) -> Result<impl Future<Output = Result<Box<RawValue>>> + use<>> {
        let bytes = match &question {
            Question::Call(request) | Question::Report(request) => request.params.get().len(),
            Question::IsListed(..) => 0,
        };
        let State { peers, last_call, .. } = &mut *lock(&self.state);
        if bytes > MAX_BYTES_WITH_A_CALL {
            return Err(Error::too_large(format!(
                "a relayed call has at most {MAX_BYTES_WITH_A_CALL} bytes"
            )));
        }
        let has_room = self.queue.bytes() + bytes <= MAX_BYTES_WITH_A_CALL;
        let unsent = || Error::new(ErrorKind::Offline, "the call cannot be relayed now");
        let process = peers.get_mut(&peer).filter(|_| has_room).ok_or_else(unsent)?;
        *last_call += 1;
        let fleet = self.clone();
        let number = *last_call;
        let (answered, answer) = oneshot::channel();
        let receipt = self.queue.post(peer, to_json(&RelayMessage::Ask(number, question)), true);
        process.calls.insert(number, (receipt, answered));
        self.relayed_calls.add_one();
        Ok(async move {
            timeout(patience, answer).await.ok().and_then(Result::ok).unwrap_or_else(|| {
                let late = Error::new(ErrorKind::OutcomeUnknown, "no answer came in time");
                fleet.note_answer(peer, number, Err(late.clone()));
                Err(late)
            })
        })
    }

    pub(crate) fn note_answer(&self, peer: u64, number: u64, answer: Result<Box<RawValue>>) {
        let call = lock(&self.state).peers.get_mut(&peer).and_then(|it| it.calls.remove(&number));
        if let Some((_, answered)) = call {
            let _ = answered.send(answer);
        }
    }
}

impl Drop for Following {
    fn drop(&mut self) {
        self.fleet.count_subscriber(&self.topic, -1);
    }
}
