//! Ids, params, time and locks, as both ends use them.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

use chrono::{DateTime, SecondsFormat, Utc};

use crate::error::{Error, Result};
use crate::protocol::stubs::Refusal;
use crate::protocol::types::JsonRpcErrorCode as Code;

/// The longest id that either end takes from its peer, since ids are remembered.
pub(crate) const MAX_ID_BYTES: usize = 512;

/// Keeps every sum of an instant and a duration in range, whatever a peer or a user asks for.
const LONGEST_WAIT: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

pub(crate) fn is_valid_id(id: &str) -> bool {
    (1..=MAX_ID_BYTES).contains(&id.len())
}

pub(crate) fn decode<'a, T: serde::Deserialize<'a>>(params: &'a str) -> Result<T> {
    serde_json::from_str(params).map_err(|error| Refusal::invalid_params(&error).into())
}

pub(crate) fn require(holds: bool, rule: &str) -> Result<()> {
    let broken = || Error::refused(Code::INVALID_PARAMS, format!("invalid params: {rule}"));
    holds.then_some(()).ok_or_else(broken)
}

pub(crate) fn require_ids(ids: impl IntoIterator<Item: AsRef<str>>) -> Result<()> {
    require(ids.into_iter().all(|id| is_valid_id(id.as_ref())), "each id has 1 to 512 bytes")
}

/// An id that no process has made before. It is unique, not secret.
pub(crate) fn new_id(prefix: &str) -> String {
    // Ordered by time, so that ids made together sit together in a store's index.
    let id = uuid::Uuid::now_v7().simple();
    [prefix, "_", id.encode_lower(&mut uuid::Uuid::encode_buffer())].concat()
}

pub(crate) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// No code of a user runs under these locks, so a poisoned one still holds whole data.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn bounded(duration: Duration) -> Duration {
    duration.min(LONGEST_WAIT)
}

pub(crate) fn timestamp(time: SystemTime) -> String {
    DateTime::<Utc>::from(time).to_rfc3339_opts(SecondsFormat::Millis, true)
}

pub(crate) fn timestamp_in(delay: Duration) -> String {
    timestamp(SystemTime::now() + bounded(delay))
}

/// Since 1970, which is how a store has a time.
pub(crate) fn micros(time: SystemTime) -> u64 {
    let since = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    since.as_micros().try_into().unwrap_or(u64::MAX)
}

pub(crate) fn micros_now() -> u64 {
    micros(SystemTime::now())
}

/// A damaged record can hold a time that no calendar has.
pub(crate) fn from_micros(micros: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_micros(micros.min(1 << 57))
}

/// A setting without what pasting it, or reading it from a file, leaves around it.
pub(crate) fn trimmed(setting: &str) -> &str {
    setting.trim_matches(|letter: char| letter.is_whitespace() || letter == '\u{feff}')
}

/// The time left until an RFC 3339 timestamp, which is zero if it has passed.
pub(crate) fn time_until(timestamp: &str) -> Option<Duration> {
    let then = SystemTime::from(DateTime::parse_from_rfc3339(timestamp).ok()?);
    Some(bounded(then.duration_since(SystemTime::now()).unwrap_or_default()))
}

pub(crate) fn millis(duration: Duration) -> i64 {
    duration.as_millis().try_into().unwrap_or(i64::MAX)
}

/// Clones count together.
#[derive(Clone, Default)]
pub(crate) struct Counter(Arc<AtomicU64>);

impl Counter {
    pub(crate) fn add_one(&self) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }

    pub(crate) fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

/// Waits that double up to a ceiling, each shortened at random by up to half.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Backoff {
    first: Duration,
    longest: Duration,
}

impl Backoff {
    /// For a request that failed while the connection held.
    pub(crate) const RETRY: Self = Self::new(Duration::from_millis(200), Duration::from_secs(5));

    pub(crate) const fn new(first: Duration, longest: Duration) -> Self {
        Self { first, longest }
    }

    pub(crate) fn delay(self, earlier_failures: u32) -> Duration {
        let full = self.first.saturating_mul(1 << earlier_failures.min(20)).min(self.longest);
        bounded(full).mul_f64(0.5 + fastrand::f64() / 2.0)
    }
}

/// Waits until `holds`, which is asked again whenever `bell` rings.
pub(crate) async fn until(bell: &tokio::sync::Notify, holds: impl Fn() -> bool) {
    let mut rung = bell.notified();
    while !holds() {
        rung.await;
        rung = bell.notified();
    }
}

/// Implements `Debug` with the given members alone, for a type whose others are secret or opaque.
macro_rules! debug_as {
    ($type:ident $(, |$it:ident| $($name:ident: $value:expr),*)?) => {
        impl std::fmt::Debug for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                $(let $it = self;)?
                f.debug_struct(stringify!($type))$($(.field(stringify!($name), &$value))*)?.finish_non_exhaustive()
            }
        }
    };
}
pub(crate) use debug_as;

/// Spawns clean-up work from a destructor, which can run after the runtime has gone.
pub(crate) fn spawn_if_running(work: impl Future<Output = ()> + Send + 'static) {
    if let Ok(runtime) = tokio::runtime::Handle::try_current() {
        runtime.spawn(work);
    }
}
