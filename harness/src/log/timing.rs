//! How long something has taken, as a histogram.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use serde::Serialize;

const BOUNDS_IN_MICROS: [u64; 12] = [
    500, 1_000, 2_500, 5_000, 10_000, 25_000, 100_000, 250_000, 1_000_000, 2_500_000, 10_000_000,
    60_000_000,
];

/// The durations that one process has measured since it started, as Prometheus counts them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Timing {
    /// How many there were.
    pub count: u64,
    /// Their sum, in microseconds.
    pub total_micros: u64,
    /// Rising bounds in microseconds, each with how many took no longer.
    pub buckets: Vec<(u64, u64)>,
}

#[derive(Default)]
pub(crate) struct Timer {
    /// The last is for what is above all bounds.
    counts: [AtomicU64; BOUNDS_IN_MICROS.len() + 1],
    total_micros: AtomicU64,
}

impl Timer {
    pub(crate) fn add(&self, duration: Duration) {
        let micros = duration.as_micros() as u64;
        let bucket = BOUNDS_IN_MICROS.partition_point(|bound| *bound < micros);
        self.counts[bucket].fetch_add(1, Ordering::Relaxed);
        self.total_micros.fetch_add(micros, Ordering::Relaxed);
    }

    pub(crate) fn read(&self) -> Timing {
        let mut timing =
            Timing { total_micros: self.total_micros.load(Ordering::Relaxed), ..Timing::default() };
        for (bucket, count) in self.counts.iter().enumerate() {
            timing.count += count.load(Ordering::Relaxed);
            timing.buckets.extend(BOUNDS_IN_MICROS.get(bucket).map(|bound| (*bound, timing.count)));
        }
        timing
    }
}
