//! The messages of this process that wait for room on an executor. They get it in the order in which
//! they came.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bma_executor_rpc::sync::lock;
use bma_executor_rpc::time::Backoff;
use tokio::sync::{Notify, watch};
use tokio::time::sleep;

/// For what rings no bell, as a connection that is about to return.
const RETRY: Backoff = Backoff::new(Duration::from_millis(10), Duration::from_secs(1));

/// When the message came, and a number that no other has.
type Ticket = (u64, u64);
type Bells = BTreeMap<Ticket, Arc<Notify>>;

#[derive(Default)]
pub(crate) struct Line {
    /// By executor: who would take its next free place.
    waiting: Mutex<BTreeMap<Arc<str>, Bells>>,
    tickets: AtomicU64,
}

/// It is in nobody's way until it [wants](Self::want) something, and leaves when it is dropped.
pub(crate) struct Place {
    line: Arc<Line>,
    ticket: Ticket,
    wanted: Vec<Arc<str>>,
    bell: Arc<Notify>,
    on_change: watch::Receiver<()>,
    waits: u32,
}

impl Line {
    /// `on_change` rings when a turn may have ended.
    pub(crate) fn place(self: &Arc<Self>, came_at: u64, on_change: watch::Receiver<()>) -> Place {
        Place {
            line: self.clone(),
            ticket: (came_at, self.tickets.fetch_add(1, Ordering::Relaxed)),
            wanted: Vec::new(),
            bell: Arc::default(),
            on_change,
            waits: 0,
        }
    }

    /// For when the executors are others than before.
    pub(crate) fn wake_all(&self) {
        let waiting = lock(&self.waiting);
        let in_order: BTreeMap<_, _> = waiting.values().flatten().collect();
        for bell in in_order.values() {
            bell.notify_one();
        }
    }
}

impl Place {
    /// Waits from now on for any one of these executors, and for no other.
    pub(crate) fn want(&mut self, executor_ids: Vec<Arc<str>>) {
        if self.wanted == executor_ids {
            return;
        }
        let mut waiting = lock(&self.line.waiting);
        for id in &self.wanted {
            let Some(places) = waiting.get_mut(id) else { continue };
            places.remove(&self.ticket);
            match places.first_key_value() {
                Some((first, bell)) if *first > self.ticket => bell.notify_one(),
                Some(_) => {}
                None => drop(waiting.remove(id)),
            }
        }
        for id in &executor_ids {
            waiting.entry(id.clone()).or_default().insert(self.ticket, self.bell.clone());
        }
        self.wanted = executor_ids;
    }

    /// Whether anyone waits for this executor, be it this place itself.
    pub(crate) fn is_contested(&self, executor_id: &str) -> bool {
        lock(&self.line.waiting).contains_key(executor_id)
    }

    /// Whether an executor with this much room has some left after those who came earlier. If it has
    /// more still, the next is woken.
    pub(crate) fn is_served_by(&self, executor_id: &str, room: usize) -> bool {
        let waiting = lock(&self.line.waiting);
        let Some(places) = waiting.get(executor_id) else { return room > 0 };
        let left = room - places.range(..self.ticket).take(room).count();
        let mut behind = places.range((Bound::Excluded(self.ticket), Bound::Unbounded));
        if let Some((_, next)) = behind.next().filter(|_| left > 1) {
            next.notify_one();
        }
        left > 0
    }

    fn is_behind_others(&self) -> bool {
        let waiting = lock(&self.line.waiting);
        let first_for = |id| waiting.get(id)?.keys().next().copied();
        !self.wanted.is_empty() && self.wanted.iter().all(|id| first_for(id) != Some(self.ticket))
    }

    /// Until another try is worth it, and for `longest` at most. Only those in front watch the turns.
    pub(crate) async fn wait(&mut self, longest: Duration) {
        let is_in_front = !self.is_behind_others();
        let pause = if is_in_front { RETRY.delay(self.waits).min(longest) } else { longest };
        self.waits = self.waits.saturating_add(1);
        tokio::select! {
            biased;
            () = self.bell.notified() => {}
            Ok(()) = self.on_change.changed(), if is_in_front => {}
            () = sleep(pause) => {}
        }
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.want(Vec::new());
    }
}
