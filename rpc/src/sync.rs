//! Locks, counters and waits, as both ends use them.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::Notify;

/// No code of a user runs under these locks, so a poisoned one still holds whole data.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Waits until `holds`, which is asked again whenever `bell` wakes its waiters. Cancel safe.
pub async fn until(bell: &Notify, holds: impl Fn() -> bool) {
    let mut rung = bell.notified();
    while !holds() {
        rung.await;
        rung = bell.notified();
    }
}

/// Spawns clean-up work from a destructor, which can run after the runtime has gone.
pub fn spawn_if_running(work: impl Future<Output = ()> + Send + 'static) {
    if let Ok(runtime) = tokio::runtime::Handle::try_current() {
        runtime.spawn(work);
    }
}

/// Clones count together.
#[derive(Clone, Debug, Default)]
pub struct Counter(Arc<AtomicU64>);

impl Counter {
    /// Counts one more.
    pub fn add_one(&self) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }

    /// The count so far.
    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}
