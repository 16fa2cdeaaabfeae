//! Times as the wire and the stores have them, and the waits between tries.

use std::time::{Duration, SystemTime};

use jiff::Timestamp;

const LONGEST_WAIT: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

/// Keeps every sum of an instant and this duration in range, whatever a peer or a user asks for.
pub fn bounded(duration: Duration) -> Duration {
    duration.min(LONGEST_WAIT)
}

/// In RFC 3339, to the millisecond.
pub fn timestamp(time: SystemTime) -> String {
    format!("{:.3}", Timestamp::try_from(time).unwrap_or(Timestamp::MAX))
}

/// The [`timestamp`] of a time this far from now.
pub fn timestamp_in(delay: Duration) -> String {
    timestamp(SystemTime::now() + bounded(delay))
}

/// The time left until an RFC 3339 timestamp, which is zero if it has passed.
pub fn time_until(timestamp: &str) -> Option<Duration> {
    let then = timestamp.parse().ok()?;
    Some(time_left(then))
}

/// The time left until then, which is zero if it has passed.
pub fn time_left(then: Timestamp) -> Duration {
    bounded(then.duration_since(Timestamp::now()).try_into().unwrap_or_default())
}

/// Since 1970, which is how a store has a time.
pub fn micros(time: SystemTime) -> u64 {
    let since = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    since.as_micros().try_into().unwrap_or(u64::MAX)
}

/// [`micros`] of the present.
pub fn micros_now() -> u64 {
    micros(SystemTime::now())
}

/// The reverse of [`micros`]. A damaged record can hold a time that no calendar has, so it is capped.
pub fn from_micros(micros: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_micros(micros.min(1 << 57))
}

/// As the wire has a duration.
pub fn millis(duration: Duration) -> i64 {
    duration.as_millis().try_into().unwrap_or(i64::MAX)
}

/// Waits that double up to a ceiling, each shortened at random by up to half.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    first: Duration,
    longest: Duration,
}

impl Backoff {
    /// For a request that failed while the connection held.
    pub const RETRY: Self = Self::new(Duration::from_millis(200), Duration::from_secs(5));

    /// Waits from `first` up to `longest`.
    pub const fn new(first: Duration, longest: Duration) -> Self {
        Self { first, longest }
    }

    /// The next wait.
    pub fn delay(self, earlier_failures: u32) -> Duration {
        let full = self.first.saturating_mul(1 << earlier_failures.min(20)).min(self.longest);
        jittered(bounded(full))
    }
}

/// Between half of `wait` and all of it, so that those who failed together do not retry together.
#[must_use]
pub fn jittered(wait: Duration) -> Duration {
    wait.mul_f64(0.5 + fastrand::f64() / 2.0)
}
