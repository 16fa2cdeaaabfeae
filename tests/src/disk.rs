//! An outbox's storage in memory, which is slow and can be full. Unlike a file, it replays exactly.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bma_executor_sdk::executor::{OutboxCommit, OutboxStorage};
use bma_executor_sdk::{Error, ErrorKind, Result};
use tokio::time::sleep;

#[derive(Default)]
pub struct Disk {
    records: Mutex<BTreeMap<i64, String>>,
    is_full: AtomicBool,
}

struct Mounted<P> {
    disk: Arc<Disk>,
    pause: P,
}

impl Disk {
    pub fn set_full(&self, is_full: bool) {
        self.is_full.store(is_full, Ordering::Relaxed);
    }

    pub fn records(&self) -> Vec<(i64, String)> {
        self.records.lock().unwrap().clone().into_iter().collect()
    }

    /// Each commit pauses twice. A crash in the first pause loses it, and one in the second keeps it untold.
    pub fn mount(
        self: &Arc<Self>,
        pause: impl FnMut() -> Duration + Send + Sync + 'static,
    ) -> impl OutboxStorage {
        Mounted { disk: self.clone(), pause }
    }
}

impl<P: FnMut() -> Duration + Send + Sync + 'static> OutboxStorage for Mounted<P> {
    async fn load(&mut self) -> Result<Vec<(i64, String)>> {
        Ok(self.disk.records())
    }

    async fn commit(&mut self, commit: &OutboxCommit) -> Result<()> {
        sleep((self.pause)()).await;
        if self.disk.is_full.load(Ordering::Relaxed) {
            return Err(Error::new(ErrorKind::Storage, "the disk is full"));
        }
        for (key, text) in commit.changes() {
            let mut records = self.disk.records.lock().unwrap();
            match text {
                Some(text) => records.insert(key, text.to_owned()),
                None => records.remove(&key),
            };
        }
        sleep((self.pause)()).await;
        Ok(())
    }
}
