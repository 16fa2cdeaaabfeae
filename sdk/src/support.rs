//! Ids, time and locks, as both ends use them.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

use chrono::{DateTime, SecondsFormat, Utc};

/// The longest id that either end takes from its peer, since ids are remembered.
pub(crate) const MAX_ID_BYTES: usize = 512;

/// Keeps every sum of an instant and a duration in range, whatever a peer or a user asks for.
const LONGEST_WAIT: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

pub(crate) fn is_valid_id(id: &str) -> bool {
    (1..=MAX_ID_BYTES).contains(&id.len())
}

/// An id that no process has made before. It is unique, not secret.
pub(crate) fn new_id(prefix: &str) -> String {
    // Each `RandomState` is keyed by the operating system's randomness.
    static PROCESS: LazyLock<String> = LazyLock::new(|| {
        let keys = RandomState::new();
        format!("{:016x}{:04x}", keys.hash_one(0), keys.hash_one(1) as u16)
    });
    // Of one length for long, so that ids made together sit together in a store's index.
    static COUNT: AtomicU64 = AtomicU64::new(100_000_000);

    let count = COUNT.fetch_add(1, Ordering::Relaxed);
    [prefix, "_", &PROCESS, itoa::Buffer::new().format(count)].concat()
}

/// No code of a user runs under these locks, so a poisoned one still holds whole data.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn bounded(duration: Duration) -> Duration {
    duration.min(LONGEST_WAIT)
}

pub(crate) fn timestamp_in(delay: Duration) -> String {
    DateTime::<Utc>::from(SystemTime::now() + bounded(delay))
        .to_rfc3339_opts(SecondsFormat::Millis, true)
}

/// A setting without what pasting it, or reading it from a file, leaves around it.
pub(crate) fn trimmed(setting: &str) -> &str {
    setting.trim_matches(|letter: char| letter.is_whitespace() || letter == '\u{feff}')
}

/// An error's text with that of its causes, which hyper and tokio-postgres leave out of their own.
pub(crate) fn with_causes(error: &dyn std::error::Error) -> String {
    let chain = std::iter::successors(Some(error), |error| error.source());
    chain.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}

/// Waits that double up to a ceiling, each shortened at random by up to half.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Backoff {
    pub(crate) first: Duration,
    pub(crate) longest: Duration,
}

impl Backoff {
    /// For a request that failed while the connection held.
    pub(crate) const RETRY: Self =
        Self { first: Duration::from_millis(200), longest: Duration::from_secs(5) };

    pub(crate) fn delay(self, earlier_failures: u32) -> Duration {
        let full = self.first.saturating_mul(1 << earlier_failures.min(20)).min(self.longest);
        bounded(full).mul_f64(0.5 + fastrand::f64() / 2.0)
    }
}

/// A task that ends when its owner does.
#[derive(Debug)]
pub(crate) struct OwnedTask<T>(pub(crate) tokio::task::JoinHandle<T>);

impl<T: Send + 'static> OwnedTask<T> {
    pub(crate) fn spawn(work: impl Future<Output = T> + Send + 'static) -> Self {
        Self(tokio::spawn(work))
    }
}

impl<T> Drop for OwnedTask<T> {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// Spawns clean-up work from a destructor, which can run after the runtime has gone.
pub(crate) fn spawn_if_running(work: impl Future<Output = ()> + Send + 'static) {
    if let Ok(runtime) = tokio::runtime::Handle::try_current() {
        runtime.spawn(work);
    }
}
