//! The store that needs no set-up, and keeps nothing past the process.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Bound;
use std::sync::{Arc, Mutex};

use bma_executor_rpc::debug_as;
use bma_executor_rpc::sync::lock;

use super::page::first_page;
use super::traits::{
    Commit, Committed, Listed, Listing, NewEntry, Store, StoreError, Stretch, Versioned,
};

/// Sessions in memory. Clones share them.
#[derive(Clone, Default)]
pub struct MemoryStore(Arc<Mutex<Tables>>);

#[derive(Default)]
struct Tables {
    sessions: HashMap<Arc<str>, Stored>,
    /// Holder and id.
    open: BTreeSet<(Arc<str>, Arc<str>)>,
    /// Time and id.
    active: BTreeSet<(u64, Arc<str>)>,
    /// List, rank and id.
    lists: Lists,
    feed: BTreeMap<u64, String>,
}

type Lists = BTreeSet<(String, u64, Arc<str>)>;

#[derive(Default)]
struct Stored {
    version: u64,
    state: String,
    holder: Option<Arc<str>>,
    active_at: Option<u64>,
    /// By list.
    ranks: BTreeMap<String, u64>,
    log: Vec<Arc<str>>,
    /// A tree, so that nothing is ever rehashed. An executor's keys rise, and a node is searched
    /// from its first key on, so in reverse a new key finds its place at once.
    positions: BTreeMap<Reverse<Box<str>>, u64>,
}

impl Stored {
    fn relist(&mut self, id: &Arc<str>, Listing { list, rank }: Listing, lists: &mut Lists) {
        if let Some((list, earlier)) = self.ranks.remove_entry(&list) {
            lists.remove(&(list, earlier, id.clone()));
        }
        if let Some(rank) = rank {
            lists.insert((list.clone(), rank, id.clone()));
            self.ranks.insert(list, rank);
        }
    }

    /// Appends all the entries, or none if a key is known.
    fn append(&mut self, entries: Vec<NewEntry>) -> bool {
        let mut later_keys = entries.iter().skip(1).filter_map(|entry| entry.key.as_deref());
        if later_keys.any(|key| self.positions.contains_key(&Reverse(key.into()))) {
            return false;
        }
        for NewEntry { position, key, json } in entries {
            // The first key, which is usually the only one, is checked as it goes in.
            if key.is_some_and(|key| {
                *self.positions.entry(Reverse(key.into())).or_insert(position) != position
            }) {
                return false;
            }
            self.log.push(json);
        }
        true
    }
}

impl MemoryStore {
    /// An empty store.
    #[must_use]
    pub fn new() -> Self {
        Self::default()
    }
}

impl Store for MemoryStore {
    async fn load(&self, id: &str) -> Result<Option<Versioned>, StoreError> {
        let tables = lock(&self.0);
        Ok(tables
            .sessions
            .get(id)
            .map(|stored| Versioned::new(stored.version, stored.state.clone())))
    }

    async fn commit(&self, commit: Commit) -> Result<Committed, StoreError> {
        let Tables { sessions, open, active, lists, feed } = &mut *lock(&self.0);
        let stored = sessions.entry(commit.id.clone()).or_default();
        if stored.version != commit.replaces() || !stored.append(commit.entries) {
            if stored.version == 0 {
                sessions.remove(&commit.id);
            }
            return Ok(Committed::Conflict);
        }
        if let Some(time) = commit.active_at {
            if let Some(last) = stored.active_at.replace(time) {
                active.remove(&(last, commit.id.clone()));
            }
            active.insert((time, commit.id.clone()));
        }
        for listing in commit.listings {
            stored.relist(&commit.id, listing, lists);
        }
        for change in commit.changes {
            feed.insert(last_position(feed) + 1, change);
        }
        stored.version = commit.version;
        stored.state = commit.state;
        if stored.holder != commit.holder {
            if let Some(holder) = std::mem::replace(&mut stored.holder, commit.holder.clone()) {
                open.remove(&(holder, commit.id.clone()));
            }
            if let Some(holder) = commit.holder {
                open.insert((holder, commit.id));
            }
        }
        Ok(Committed::Done)
    }

    async fn read(&self, id: &str, from: u64, limit: usize) -> Result<Vec<Arc<str>>, StoreError> {
        let tables = lock(&self.0);
        let from = usize::try_from(from).unwrap_or(usize::MAX);
        let rest = tables.sessions.get(id).and_then(|stored| stored.log.get(from..));
        Ok(first_page(rest.unwrap_or_default().iter().take(limit).cloned(), |json| json.len()))
    }

    async fn find(&self, id: &str, key: &str) -> Result<Option<u64>, StoreError> {
        Ok(lock(&self.0)
            .sessions
            .get(id)
            .and_then(|stored| stored.positions.get(&Reverse(key.into())).copied()))
    }

    async fn list_open(&self, holder: Option<&str>) -> Result<Vec<(String, String)>, StoreError> {
        let tables = lock(&self.0);
        let from_holder = tables.open.range((Arc::from(holder.unwrap_or("")), Arc::from(""))..);
        let held = from_holder.take_while(|(by, _)| holder.is_none_or(|holder| **by == *holder));
        Ok(held.map(|(holder, id)| (id.to_string(), holder.to_string())).collect())
    }

    async fn list(&self, below: (u64, &str), limit: usize) -> Result<Vec<Listed>, StoreError> {
        let tables = lock(&self.0);
        let listed = |(time, id): &(u64, Arc<str>)| {
            Some(Listed::new(id.to_string(), *time, tables.sessions.get(id)?.state.clone()))
        };
        Ok(tables
            .active
            .range(..(below.0, below.1.into()))
            .rev()
            .take(limit)
            .filter_map(listed)
            .collect())
    }

    async fn list_in(&self, stretch: Stretch<'_>) -> Result<Vec<Listed>, StoreError> {
        let Stretch { list, is_rising, after: (rank, id), limit } = stretch;
        let tables = lock(&self.0);
        let after = (list.to_owned(), rank, Arc::from(id));
        let rest: Box<dyn Iterator<Item = _>> = if is_rising {
            Box::new(tables.lists.range((Bound::Excluded(after), Bound::Unbounded)))
        } else {
            Box::new(tables.lists.range(..after).rev())
        };
        let listed = |(_, rank, id): &(String, u64, Arc<str>)| {
            Some(Listed::new(id.to_string(), *rank, tables.sessions.get(id)?.state.clone()))
        };
        Ok(rest.take_while(|(name, ..)| name == list).take(limit).filter_map(listed).collect())
    }

    async fn read_feed(&self, from: u64, limit: usize) -> Result<Vec<(u64, String)>, StoreError> {
        let tables = lock(&self.0);
        let rest = tables.feed.range(from..).take(limit);
        Ok(rest.map(|(position, change)| (*position, change.clone())).collect())
    }

    async fn feed_end(&self) -> Result<u64, StoreError> {
        Ok(last_position(&lock(&self.0).feed))
    }

    async fn prune_feed(&self, before: u64) -> Result<(), StoreError> {
        let mut tables = lock(&self.0);
        tables.feed = tables.feed.split_off(&before);
        Ok(())
    }

    fn can_erase(&self) -> bool {
        true
    }

    async fn erase(&self, id: &str, version: u64) -> Result<bool, StoreError> {
        let mut tables = lock(&self.0);
        let is_meant = tables.sessions.get(id).is_some_and(|stored| stored.version == version);
        if is_meant && let Some((id, stored)) = tables.sessions.remove_entry(id) {
            if let Some(holder) = &stored.holder {
                tables.open.remove(&(holder.clone(), id.clone()));
            }
            for (list, rank) in &stored.ranks {
                tables.lists.remove(&(list.clone(), *rank, id.clone()));
            }
            if let Some(time) = stored.active_at {
                tables.active.remove(&(time, id));
            }

            // A long log is freed outside the lock.
            drop(tables);
        }
        Ok(false)
    }
}

fn last_position(feed: &BTreeMap<u64, String>) -> u64 {
    feed.last_key_value().map_or(0, |(position, _)| *position)
}

debug_as!(MemoryStore);
