//! The calls that an end knows by id, so that none is made twice. No I/O and no clock.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use crate::protocol::types::ToolResultParams;

const MAX_FINISHED: usize = 8192;
const MAX_RESULT_BYTES: usize = 16 << 20;

/// An executor ends a session after its first result, unless its metadata has this.
pub(crate) const LASTING: (&str, &str) = ("source", "harness");

pub(crate) enum Known<R> {
    Running(R),
    /// With its result, while there is room for that.
    Finished(Option<Arc<ToolResultParams>>),
}

pub(crate) struct Book<K, R> {
    running: BTreeMap<K, R>,
    finished: BTreeMap<K, Option<Arc<ToolResultParams>>>,
    /// The finished, oldest first: those that have lost their results, then the rest with their sizes.
    without_results: VecDeque<K>,
    with_results: VecDeque<(K, usize)>,
    bytes: usize,
}

impl<K, R> Default for Book<K, R> {
    fn default() -> Self {
        let (running, finished, without_results, with_results) = Default::default();
        Self { running, finished, without_results, with_results, bytes: 0 }
    }
}

impl<K: Ord + Clone, R: Clone> Book<K, R> {
    pub(crate) fn get(&self, id: &K) -> Option<Known<R>> {
        let running = self.running.get(id).cloned().map(Known::Running);
        running.or_else(|| self.finished.get(id).cloned().map(Known::Finished))
    }

    pub(crate) fn running(&self) -> impl ExactSizeIterator<Item = &R> {
        self.running.values()
    }

    pub(crate) fn begin(&mut self, id: K, running: R) {
        self.running.insert(id, running);
    }

    /// For a call that was never made, and so may be made again.
    pub(crate) fn withdraw(&mut self, id: &K) {
        self.running.remove(id);
    }

    /// Gives what was running. Only a call's first result counts.
    pub(crate) fn finish(
        &mut self,
        id: &K,
        result: Arc<ToolResultParams>,
        bytes: usize,
    ) -> Option<R> {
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
        if self.finished.len() > MAX_FINISHED {
            self.without_results.pop_front().map(|oldest| self.finished.remove(&oldest));
        }
        Some(running)
    }
}

#[test]
fn results_go_before_ids_do() {
    use crate::protocol::types::ToolOutcome;
    let result =
        Arc::new(ToolResultParams::new(Vec::new(), false, ToolOutcome::Succeeded, "s", "c"));
    let mut book = Book::default();
    for id in 0..=MAX_FINISHED {
        book.begin(id, ());
        assert_eq!([(); 2].map(|()| book.finish(&id, result.clone(), 1 << 20)), [Some(()), None]);
    }
    assert!(book.get(&0).is_none() && book.running().len() == 0);
    assert!(matches!(book.get(&(MAX_FINISHED - 16)), Some(Known::Finished(None))));
    assert!(matches!(book.get(&(MAX_FINISHED - 15)), Some(Known::Finished(Some(_)))));
}
