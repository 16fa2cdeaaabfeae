//! The conformance test, against a true store and against lying ones.

use std::sync::Arc;

use bma_executor_sdk::harness::store::{
    Commit, Committed, Listed, MemoryStore, Store, StoreError, Versioned, check_conformance,
};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Lie {
    TakesAnyVersion,
    ForgetsKeys,
    DropsTheLastEntry,
    TidiesJson,
    ListsNothing,
    ForgetsActivity,
    ErasesNothing,
}

struct Liar(MemoryStore, Lie);

impl Store for Liar {
    async fn commit(&self, mut commit: Commit) -> Result<Committed, StoreError> {
        match self.1 {
            Lie::TakesAnyVersion => {
                commit.version = self.0.load(&commit.id).await?.map_or(0, |it| it.version) + 1;
            }
            Lie::ForgetsKeys => commit.entries.iter_mut().for_each(|entry| entry.key = None),
            Lie::DropsTheLastEntry => commit.entries.truncate(19),
            Lie::TidiesJson => commit.state = commit.state.replace("1.0", "1"),
            Lie::ListsNothing => commit.holder = None,
            Lie::ForgetsActivity => {
                commit.active_at = commit.active_at.filter(|_| commit.version == 1)
            }
            Lie::ErasesNothing => {}
        }
        self.0.commit(commit).await
    }

    async fn load(&self, id: &str) -> Result<Option<Versioned>, StoreError> {
        self.0.load(id).await
    }

    async fn read(&self, id: &str, from: u64, limit: usize) -> Result<Vec<Arc<str>>, StoreError> {
        self.0.read(id, from, limit).await
    }

    async fn find(&self, id: &str, key: &str) -> Result<Option<u64>, StoreError> {
        self.0.find(id, key).await
    }

    async fn list_open(&self, holder: Option<&str>) -> Result<Vec<(String, String)>, StoreError> {
        self.0.list_open(holder).await
    }

    async fn list(&self, below: (u64, &str), limit: usize) -> Result<Vec<Listed>, StoreError> {
        self.0.list(below, limit).await
    }

    fn can_erase(&self) -> bool {
        true
    }

    async fn erase(&self, _: &str, _: u64) -> Result<bool, StoreError> {
        Ok(false)
    }
}

#[tokio::test]
async fn the_memory_store_conforms_and_each_lie_is_named() {
    check_conformance(&MemoryStore::new()).await.unwrap();
    check_conformance(&bma_tests::FaultyStore::new(|_| None)).await.unwrap();
    for (lie, promise) in [
        (Lie::TakesAnyVersion, "only the next version is committed"),
        (Lie::ForgetsKeys, "a known key is refused"),
        (Lie::DropsTheLastEntry, "a log is read whole and in order"),
        (Lie::TidiesJson, "a state comes back as it was"),
        (Lie::ListsNothing, "the latest holder is listed"),
        (Lie::ForgetsActivity, "the list has the latest time first"),
        (Lie::ErasesNothing, "nothing is left of what is erased"),
    ] {
        let broken = check_conformance(&Liar(MemoryStore::new(), lie)).await.unwrap_err();
        assert!(broken.to_string().starts_with(promise), "{lie:?}: {broken}");
    }
}
