//! Where a harness and its store exchange letters to and from other processes.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bma_executor_rpc::debug_as;
use bma_executor_rpc::sync::{lock, until};
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

/// Letters that can wait leave at most this often, and so together.
const PACE: Duration = Duration::from_millis(25);
/// A batch ends with the letter that takes it past this.
const BATCH_BYTES: usize = 1 << 20;

/// A harness's end of [`Store::relay`](super::Store::relay).
///
/// The store gives each process a number that none has had before, and tells each of all the
/// others. It delivers the letters from one to another once each, in order, and only after it has
/// told of their sender. They hold credentials: nobody else may read or forge one.
pub struct Relay {
    queue: Arc<RelayQueue>,
    hear: Box<dyn Fn(Heard<'_>) + Send + Sync>,
}

pub(crate) enum Heard<'a> {
    Peers(&'a [u64]),
    Letter(u64, &'a str),
}

impl Relay {
    pub(crate) fn new(
        queue: Arc<RelayQueue>,
        hear: impl Fn(Heard<'_>) + Send + Sync + 'static,
    ) -> Self {
        Self { queue, hear: Box::new(hear) }
    }

    /// Names all the other processes: once this one can be reached, and whenever they change.
    pub fn set_peers(&self, peers: &[u64]) {
        (self.hear)(Heard::Peers(peers));
    }

    /// Delivers the text of a letter.
    pub fn receive(&self, from: u64, text: &str) {
        (self.hear)(Heard::Letter(from, text));
    }

    /// Waits for letters to send, and gives them in order. Cancel safe.
    pub async fn outgoing(&self) -> Vec<Letter> {
        self.queue.take().await
    }
}

/// A message to another process. Dropping it does nothing.
pub struct Letter {
    to: u64,
    text: String,
    receipt: Receipt,
}

impl Letter {
    /// The process that it is for.
    #[must_use]
    pub fn to(&self) -> u64 {
        self.to
    }

    /// JSON.
    #[must_use]
    pub fn text(&self) -> &str {
        &self.text
    }

    /// Says that it was not sent, since that process has gone. A call then fails as `Offline`, and
    /// not as `OutcomeUnknown`. Do so before [`Relay::set_peers`] leaves the process out.
    pub fn bounce(self) {
        self.receipt.0.store(false, Ordering::Relaxed);
    }
}

#[derive(Clone, Default)]
pub(crate) struct Receipt(Arc<AtomicBool>);

impl Receipt {
    pub(crate) fn may_have_been_sent(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

/// The letters that the store has yet to take.
#[derive(Default)]
pub(crate) struct RelayQueue {
    contents: Mutex<Contents>,
    on_post: Notify,
}

#[derive(Default)]
struct Contents {
    letters: VecDeque<Letter>,
    bytes: usize,
    is_urgent: bool,
    last_taken: Option<Instant>,
}

impl RelayQueue {
    pub(crate) fn bytes(&self) -> usize {
        lock(&self.contents).bytes
    }

    pub(crate) fn post(&self, to: u64, text: String, is_urgent: bool) -> Receipt {
        let mut contents = lock(&self.contents);
        let receipt = Receipt::default();
        contents.bytes += text.len();
        contents.is_urgent |= is_urgent;
        contents.letters.push_back(Letter { to, text, receipt: receipt.clone() });
        if is_urgent || contents.letters.len() == 1 {
            self.on_post.notify_waiters();
        }
        receipt
    }

    pub(crate) fn discard_for(&self, peer: u64) {
        let mut contents = lock(&self.contents);
        contents.letters.retain(|letter| letter.to != peer);
        contents.bytes = contents.letters.iter().map(|letter| letter.text.len()).sum();
    }

    async fn take(&self) -> Vec<Letter> {
        until(&self.on_post, || !lock(&self.contents).letters.is_empty()).await;
        let last_taken = lock(&self.contents).last_taken;
        if let Some(due) = last_taken.map(|last| last + PACE).filter(|due| *due > Instant::now()) {
            let _ = timeout_at(due, until(&self.on_post, || lock(&self.contents).is_urgent)).await;
        }
        let mut contents = lock(&self.contents);
        let mut batch = Vec::new();
        let mut bytes = 0;
        while bytes < BATCH_BYTES
            && let Some(letter) = contents.letters.pop_front()
        {
            letter.receipt.0.store(true, Ordering::Relaxed);
            bytes += letter.text.len();
            batch.push(letter);
        }
        contents.bytes -= bytes;
        contents.is_urgent = contents.bytes > 0;
        contents.last_taken = Some(Instant::now());
        batch
    }
}

debug_as!(Relay);
debug_as!(Letter, |it| to: it.to);
