//! The calls that an end knows by id, so that none is made twice. No I/O and no clock.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use bma_executor_protocol::types::ToolResultParams;

const MAX_FINISHED: usize = 8192;
const MAX_RESULT_BYTES: usize = 16 << 20;

/// An executor ends a session after its first result, unless this key of its metadata is
/// [`SOURCE_HARNESS`].
pub const SOURCE: &str = "source";
/// Our harness sets it.
pub const SOURCE_HARNESS: &str = "harness";

/// What is known of a call.
#[derive(Debug)]
pub enum Known<R> {
    /// With whatever its end keeps meanwhile.
    Running(R),
    /// With its result, while there is room for that.
    Finished(Option<Arc<ToolResultParams>>),
}

/// Tool calls by their id `K`. The oldest results are forgotten first, and then the oldest ids.
#[derive(Debug)]
pub struct KnownCalls<K, R> {
    running: BTreeMap<K, R>,
    finished: BTreeMap<K, Option<Arc<ToolResultParams>>>,
    /// The finished, oldest first: those that have lost their results, then the rest with their sizes.
    without_results: VecDeque<K>,
    with_results: VecDeque<(K, usize)>,
    bytes: usize,
}

impl<K, R> Default for KnownCalls<K, R> {
    fn default() -> Self {
        Self {
            running: Default::default(),
            finished: Default::default(),
            without_results: Default::default(),
            with_results: Default::default(),
            bytes: 0,
        }
    }
}

impl<K: Ord + Clone, R: Clone> KnownCalls<K, R> {
    /// `None` for a new id.
    pub fn get(&self, id: &K) -> Option<Known<R>> {
        let running = self.running.get(id).cloned().map(Known::Running);
        running.or_else(|| self.finished.get(id).cloned().map(Known::Finished))
    }

    /// The calls without a result.
    pub fn running(&self) -> impl ExactSizeIterator<Item = &R> {
        self.running.values()
    }

    /// Adds a call.
    pub fn begin(&mut self, id: K, running: R) {
        self.running.insert(id, running);
    }

    /// For a call that was never made, and so may be made again.
    pub fn withdraw(&mut self, id: &K) {
        self.running.remove(id);
    }

    /// Gives what was running. Only a call's first result counts.
    pub fn finish(&mut self, id: &K, result: Arc<ToolResultParams>, bytes: usize) -> Option<R> {
        let running = self.running.remove(id)?;
        self.finished.insert(id.clone(), Some(result));
        self.with_results.push_back((id.clone(), bytes));
        self.bytes += bytes;
        while (self.bytes > MAX_RESULT_BYTES || self.with_results.len() > MAX_FINISHED)
            && let Some((oldest, bytes)) = self.with_results.pop_front()
        {
            self.bytes -= bytes;
            self.finished.insert(oldest.clone(), None);
            self.without_results.push_back(oldest);
        }
        if self.finished.len() > MAX_FINISHED
            && let Some(oldest) = self.without_results.pop_front()
        {
            self.finished.remove(&oldest);
        }
        Some(running)
    }
}

#[test]
fn results_go_before_ids_do() {
    use bma_executor_protocol::types::ToolOutcome;
    let result =
        Arc::new(ToolResultParams::new(Vec::new(), false, ToolOutcome::Succeeded, "s", "c"));
    let mut calls = KnownCalls::default();
    for id in 0..=MAX_FINISHED {
        calls.begin(id, ());
        assert_eq!([(); 2].map(|()| calls.finish(&id, result.clone(), 1 << 20)), [Some(()), None]);
    }
    assert!(calls.get(&0).is_none() && calls.running().len() == 0);
    assert!(matches!(calls.get(&(MAX_FINISHED - 16)), Some(Known::Finished(None))));
    assert!(matches!(calls.get(&(MAX_FINISHED - 15)), Some(Known::Finished(Some(_)))));
}
