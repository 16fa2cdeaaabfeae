//! The executor's own count of its lease, which must end before the harness's does.

use std::time::{Duration, Instant, SystemTime};

/// A moment by two clocks. The steady one stands still while the host sleeps, and the wall clock
/// can be set back, so a span is the longer of the two.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Moment {
    steady: Instant,
    wall: SystemTime,
}

impl Moment {
    pub(crate) fn new(steady: Instant, wall: SystemTime) -> Self {
        Self { steady, wall }
    }

    fn since(self, earlier: Self) -> Duration {
        let by_wall = self.wall.duration_since(earlier.wall).unwrap_or_default();
        self.steady.saturating_duration_since(earlier.steady).max(by_wall)
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Lease {
    /// When the request that renewed it was sent. The harness heard that no earlier.
    start: Moment,
    length: Duration,
}

impl Lease {
    pub(crate) fn new(start: Moment, length: Duration) -> Self {
        Self { start, length }
    }

    pub(crate) fn length(self) -> Duration {
        self.length
    }

    /// `excused` is the time that large frames have spent in crossing, which neither end counts.
    pub(crate) fn left(self, now: Moment, excused: Duration) -> Duration {
        (self.length + excused).saturating_sub(now.since(self.start))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lease_runs_while_the_host_sleeps_and_when_the_wall_clock_is_set_back() {
        let seconds = Duration::from_secs;
        let start = Moment::new(Instant::now(), SystemTime::now());
        let lease = Lease::new(start, seconds(60));
        let after_sleep = Moment::new(start.steady + seconds(1), start.wall + seconds(61));
        let set_back = Moment::new(start.steady + seconds(50), start.wall - seconds(3600));
        assert_eq!(lease.left(after_sleep, Duration::ZERO), Duration::ZERO);
        assert_eq!(lease.left(set_back, Duration::ZERO), seconds(10));
        assert_eq!(lease.left(set_back, seconds(5)), seconds(15));
    }
}
