//! A resumable turn's steps on their way to the working log.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use bma_executor_rpc::ids::new_id;
use bma_executor_rpc::json::to_json;
use bma_executor_rpc::sync::{lock, until};
use bma_executor_rpc::{Error, Result};
use tokio::sync::{Notify, OwnedRwLockReadGuard, OwnedRwLockWriteGuard, RwLock};

use crate::executor::core::outbox::NewEvent;
use crate::executor::core::turn_record::{NewStep, Step};

const MAX_BATCH: usize = 500;
/// Half of the smallest frame that a harness is known to read. A larger step goes alone.
const MAX_BATCH_BYTES: usize = 512 << 10;

pub(crate) struct QueuedStep {
    pub(crate) id: String,
    pub(crate) step: NewStep,
    /// If it is an event, which waits in the outbox until this is stored.
    pub(crate) serial: Option<i64>,
    bytes: usize,
}

/// Why nothing more is recorded.
#[derive(Clone)]
pub(crate) enum Halt {
    /// The turn is to go on from its record.
    HandedOver,
    Failed(Error),
}

#[derive(Default)]
pub(crate) struct StepQueue {
    state: Mutex<State>,
    on_change: Notify,
    /// Each running effect holds it to read, and an orderly hand-over to write.
    effects: Arc<RwLock<()>>,
}

#[derive(Default)]
struct State {
    unsent: VecDeque<QueuedStep>,
    added: usize,
    stored: usize,
    /// Whether the turn's last event has been added.
    is_complete: bool,
    halt: Option<Halt>,
}

impl StepQueue {
    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut lock(&self.state));
        self.on_change.notify_waiters();
    }

    fn push(&self, step: QueuedStep) {
        self.change(|state| {
            if state.halt.is_none() {
                state.unsent.push_back(step);
            }
            state.added += 1;
        });
    }

    pub(crate) fn add(&self, step: NewStep) {
        self.push(QueuedStep {
            id: new_id("step"),
            bytes: to_json(&step).len(),
            step,
            serial: None,
        });
    }

    pub(crate) fn add_event(&self, event: NewEvent, serial: i64) {
        let bytes = event.body.get().len();
        self.push(QueuedStep {
            id: event.id,
            step: Step::Emitted(event.body),
            serial: Some(serial),
            bytes,
        });
    }

    pub(crate) fn complete(&self) {
        self.change(|state| state.is_complete = true);
    }

    /// The first cause stands.
    pub(crate) fn halt(&self, halt: Halt) {
        self.change(|state| {
            state.halt.get_or_insert(halt);
            state.unsent.clear();
        });
    }

    pub(crate) fn halted(&self) -> Option<Halt> {
        lock(&self.state).halt.clone()
    }

    pub(crate) async fn until_halted(&self) {
        until(&self.on_change, || self.halted().is_some()).await;
    }

    /// Waits for steps to send. Gives none once the turn has no more.
    pub(crate) async fn next_batch(&self) -> Vec<QueuedStep> {
        let is_due = || {
            let state = lock(&self.state);
            !state.unsent.is_empty() || state.is_complete
        };
        until(&self.on_change, is_due).await;
        let mut state = lock(&self.state);
        let mut batch = Vec::new();
        let mut bytes = 0;
        while let Some(next) = state.unsent.front() {
            bytes += next.bytes;
            if batch.len() == MAX_BATCH || (bytes > MAX_BATCH_BYTES && !batch.is_empty()) {
                break;
            }
            batch.extend(state.unsent.pop_front());
        }
        batch
    }

    pub(crate) fn note_stored(&self, count: usize) {
        self.change(|state| state.stored += count);
    }

    /// Waits until all that was added so far is stored.
    pub(crate) async fn flush(&self) -> Result<(), Halt> {
        let wanted = lock(&self.state).added;
        let outcome = || {
            let state = lock(&self.state);
            if state.stored >= wanted { Some(Ok(())) } else { state.halt.clone().map(Err) }
        };
        until(&self.on_change, || outcome().is_some()).await;
        outcome().unwrap_or(Ok(()))
    }

    /// While this is held, an orderly stop does not hand the turn over.
    pub(crate) async fn begin_effect(&self) -> OwnedRwLockReadGuard<()> {
        self.effects.clone().read_owned().await
    }

    /// Waits for the running effects, and lets no other begin.
    pub(crate) async fn end_effects(&self) -> OwnedRwLockWriteGuard<()> {
        self.effects.clone().write_owned().await
    }
}
