//! All of an executor's sessions: which to list, which to evict, and how they come from the file.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use super::books::{Books, listed_bytes};
use super::journal::{Journal, Record};
use super::session::Session;

const MAX_SESSIONS: usize = 65_536;
/// So many, that the search for them is rare.
const EVICTED_AT_A_TIME: usize = 256;
/// A quarter of the smallest frame that a harness is known to read, the Python SDK's.
const MAX_LIST_BYTES: usize = 256 << 10;

#[derive(Default)]
pub(crate) struct Sessions {
    by_id: HashMap<Arc<str>, Box<Session>>,
    books: Books,
}

impl Sessions {
    /// Takes in the file's records, and ends the turns that were running. `None` if it is damaged.
    pub(crate) fn restore(&mut self, rows: &[(i64, String)]) -> Option<()> {
        let mut records = Vec::new();
        for (key, json) in rows {
            let key = Some(*key).filter(|key| (1..i64::MAX / 2).contains(key))?;
            let record = serde_json::from_str(json).ok()?;
            if let Record::Session { session_id, .. } = &record {
                let id = Arc::<str>::from(&**session_id);
                self.by_id.insert(id.clone(), Box::new(Session::new(id, key)));
            }
            records.push((key, record));
        }
        *self.books.journal() = Journal::of_file(rows.last().map_or(0, |(key, _)| *key));
        records.sort_by_key(|(_, record)| matches!(record, Record::Session { .. }));
        for (key, record) in records {
            let (Record::Session { session_id, .. }
            | Record::Turn { session_id, .. }
            | Record::Event { session_id, .. }) = &record;
            self.by_id.get_mut(&**session_id)?.restore(key, record, &mut self.books);
        }
        for id in self.oldest_first(|_| true) {
            let (session, books) = self.get_mut(&id)?;
            session.pay_endings(None, "the executor restarted in mid-turn", books);
            session.recount(books);
            self.release_memory(&id);
        }
        Some(())
    }

    pub(crate) fn books(&mut self) -> &mut Books {
        &mut self.books
    }

    pub(crate) fn get(&self, id: &str) -> Option<&Session> {
        self.by_id.get(id).map(Box::as_ref)
    }

    pub(crate) fn get_mut(&mut self, id: &str) -> Option<(&mut Session, &mut Books)> {
        Some((self.by_id.get_mut(id)?, &mut self.books))
    }

    pub(crate) fn add_if_new(&mut self, id: &Arc<str>) {
        let new = || Box::new(Session::new(id.clone(), self.books.journal().next_key()));
        self.by_id.entry(id.clone()).or_insert_with(new);
    }

    pub(crate) fn release_memory(&mut self, id: &str) {
        if self.get_mut(id).is_some_and(|(session, books)| session.release_memory(books)) {
            self.by_id.remove(id);
        }
    }

    /// The sessions that `is_wanted` picks, by their last turn.
    pub(crate) fn oldest_first(&self, is_wanted: impl Fn(&Session) -> bool) -> Vec<Arc<str>> {
        let wanted = self.by_id.values().filter(|session| is_wanted(session));
        let mut wanted: Vec<_> = wanted.map(|it| (it.last_used(), it.id().clone())).collect();
        wanted.sort_unstable();
        wanted.into_iter().map(|(_, id)| id).collect()
    }

    /// Those to close, so that a turn can start in `id`.
    pub(crate) fn to_evict(&self, id: &str, is_busy: impl Fn(&str) -> bool) -> Vec<Arc<str>> {
        if self.by_id.len() < MAX_SESSIONS || self.by_id.contains_key(id) {
            return Vec::new();
        }
        let mut oldest = self.oldest_first(|session| session.outbox().is_settled());
        // Those that are being evicted are still here, and count.
        oldest.truncate(self.by_id.len() - MAX_SESSIONS + EVICTED_AT_A_TIME);
        oldest.retain(|id| !is_busy(id));
        oldest
    }

    /// Those `in_use`, those with events to deliver, and as many idle ones as fit, the latest
    /// first. One that is left out loses nothing but its numbering.
    pub(crate) fn list(&self, mut in_use: BTreeSet<String>) -> Vec<String> {
        let others = self.by_id.values().filter(|it| !in_use.contains(&**it.id()));
        let (mut idle, busy): (Vec<_>, Vec<_>) = others.partition(|it| it.outbox().is_settled());
        idle.sort_unstable_by_key(|session| Reverse(session.last_used()));
        in_use.extend(busy.iter().map(|session| session.id().to_string()));
        let mut bytes: usize = in_use.iter().map(|id| listed_bytes(id)).sum();
        in_use.extend(idle.iter().map_while(|session| {
            bytes += listed_bytes(session.id());
            (bytes <= MAX_LIST_BYTES).then(|| session.id().to_string())
        }));
        in_use.into_iter().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn accept(sessions: &mut Sessions, id: usize, turn_id: usize) {
        sessions.add_if_new(&id.to_string().into());
        let (session, books) = sessions.get_mut(&id.to_string()).unwrap();
        session.accept_turn(&turn_id.to_string().into(), Box::default(), books);
    }

    #[test]
    fn only_a_new_session_evicts_and_only_the_oldest_at_rest() {
        let mut sessions = Sessions::default();
        (0..MAX_SESSIONS).chain([0]).for_each(|id| accept(&mut sessions, id, 0));
        assert_eq!(sessions.to_evict("1", |_| false), []);
        assert_eq!(sessions.to_evict("new", |id| id == "1")[..2], ["2".into(), "3".into()]);
    }

    #[test]
    fn a_restart_keeps_the_latest_turns_and_sends_nothing_that_is_not_on_disk() {
        let [mut sessions, mut restarted] = [(); 2].map(|()| Sessions::default());
        sessions.restore(&[]).unwrap();
        (0..=1024).for_each(|turn_id| accept(&mut sessions, 7, turn_id));
        let changes = sessions.books().journal().begin_commit().into_iter();
        let rows: Vec<_> = changes.filter_map(|(key, json)| Some((key, json?))).collect();
        restarted.restore(&rows).unwrap();

        let (session, books) = restarted.get_mut("7").unwrap();
        assert_eq!(["0", "1"].map(|id| session.result_of(Some(id)).is_some()), [false, true]);
        books.journal().begin_commit();
        assert!(session.next_event(books).is_none());
        books.journal().end_commit(Default::default());
        assert!(session.next_event(books).is_some());
    }
}
