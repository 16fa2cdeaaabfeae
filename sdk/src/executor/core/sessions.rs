//! All of an executor's sessions: which to list, which to evict, and how they come from the file.

use bma_executor_rpc::end_cause::EndCause;
use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use super::admission::{self, Circumstances, Request, Verdict};
use super::budget::{Budget, listed_bytes};
use super::journal::{Journal, Record};
use super::session::Session;

const MAX_SESSIONS: usize = 65_536;
/// So many, that the search for them is rare.
const EVICTED_AT_A_TIME: usize = 256;
/// A quarter of the smallest frame that a harness is known to read, the Python SDK's.
const MAX_LIST_BYTES: usize = 256 << 10;

#[derive(Default)]
pub(crate) struct Sessions<A> {
    by_id: HashMap<Arc<str>, Box<Session<A>>>,
    budget: Budget,
}

impl<A: Default> Sessions<A> {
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
        *self.budget.journal() = Journal::of_file(rows.last().map_or(0, |(key, _)| *key));
        records.sort_by_key(|(_, record)| matches!(record, Record::Session { .. }));
        for (key, record) in records {
            let (Record::Session { session_id, .. }
            | Record::Turn { session_id, .. }
            | Record::Event { session_id, .. }) = &record;
            self.by_id.get_mut(&**session_id)?.restore(key, record, &mut self.budget);
        }
        for id in self.oldest_first(|_| true) {
            let (session, budget) = self.get_mut(&id)?;
            for turn_id in session.turns_that_owe_an_ending() {
                session.pay_ending(
                    &turn_id,
                    EndCause::ExecutorRestarted,
                    "the executor restarted in mid-turn",
                    budget,
                );
            }
            session.recount(budget);
            self.release_memory(&id);
        }
        Some(())
    }

    pub(crate) fn budget(&mut self) -> &mut Budget {
        &mut self.budget
    }

    pub(crate) fn judge(&self, id: &str, request: Request<'_>, now: &Circumstances) -> Verdict {
        admission::judge(request, self.get(id), &self.budget, now)
    }

    pub(crate) fn get(&self, id: &str) -> Option<&Session<A>> {
        self.by_id.get(id).map(Box::as_ref)
    }

    pub(crate) fn get_mut(&mut self, id: &str) -> Option<(&mut Session<A>, &mut Budget)> {
        Some((self.by_id.get_mut(id)?, &mut self.budget))
    }

    pub(crate) fn add_if_new(&mut self, id: &Arc<str>) {
        let new = || Box::new(Session::new(id.clone(), self.budget.journal().next_key()));
        self.by_id.entry(id.clone()).or_insert_with(new);
    }

    pub(crate) fn release_memory(&mut self, id: &str) {
        if self.get_mut(id).is_some_and(|(session, budget)| session.release_memory(budget)) {
            self.by_id.remove(id);
        }
    }

    /// The sessions that `is_wanted` picks, by their last turn.
    pub(crate) fn oldest_first(&self, is_wanted: impl Fn(&Session<A>) -> bool) -> Vec<Arc<str>> {
        let wanted = self.by_id.values().filter(|session| is_wanted(session));
        let mut wanted: Vec<_> = wanted.map(|it| (it.last_used(), it.id().clone())).collect();
        wanted.sort_unstable();
        wanted.into_iter().map(|(_, id)| id).collect()
    }

    /// Those to close, so that a turn can start in `id`.
    pub(crate) fn to_evict(&self, id: &str) -> Vec<Arc<str>> {
        if self.by_id.len() < MAX_SESSIONS || self.by_id.contains_key(id) {
            return Vec::new();
        }
        let mut oldest = self.oldest_first(|session| session.outbox().is_settled());
        // Those that are being evicted are still here, and count.
        oldest.truncate(self.by_id.len() - MAX_SESSIONS + EVICTED_AT_A_TIME);
        oldest.retain(|id| self.get(id).is_some_and(|session| !session.is_active()));
        oldest
    }

    /// The `assigned` ones, those in use, and as many idle ones as fit, the latest first. One that is
    /// left out loses nothing but its numbering.
    ///
    /// The file does not know of a recorded turn. So an agent that `resumes_turns` leaves out the idle
    /// sessions that it has only from the file, since one may have had such a turn running.
    pub(crate) fn list(&self, assigned: BTreeSet<String>, resumes_turns: bool) -> Vec<String> {
        let mut listed = assigned;
        let mut idle = Vec::new();
        for session in self.by_id.values().filter(|session| !session.is_unlisted()) {
            if session.is_in_use() {
                listed.insert(session.id().to_string());
            } else if (session.is_open() || session.has_turns())
                && (session.has_run_here() || !resumes_turns)
            {
                idle.push(session);
            }
        }
        idle.sort_unstable_by_key(|session| Reverse(session.last_used()));
        let mut bytes: usize = listed.iter().map(|id| listed_bytes(id)).sum();
        for session in idle {
            bytes += listed_bytes(session.id());
            if bytes > MAX_LIST_BYTES {
                break;
            }
            listed.insert(session.id().to_string());
        }
        listed.into_iter().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::executor::core::session::{Keeping, Phase};

    fn accept(sessions: &mut Sessions<()>, id: usize, turn_id: usize) {
        sessions.add_if_new(&id.to_string().into());
        let (session, budget) = sessions.get_mut(&id.to_string()).unwrap();
        session.accept_turn(&turn_id.to_string().into(), Box::default(), Keeping::Journal, budget);
    }

    #[test]
    fn only_a_new_session_evicts_and_only_the_oldest_at_rest() {
        let mut sessions = Sessions::<()>::default();
        for id in (0..MAX_SESSIONS).chain([0]) {
            accept(&mut sessions, id, 0);
        }
        assert_eq!(sessions.to_evict("1"), []);
        sessions.get_mut("1").unwrap().0.set_phase(Phase::Opening);
        assert_eq!(sessions.to_evict("new")[..2], ["2".into(), "3".into()]);
    }

    #[test]
    fn a_restart_keeps_the_latest_turns_and_sends_nothing_that_is_not_on_disk() {
        let [mut sessions, mut restarted] = [(); 2].map(|()| Sessions::<()>::default());
        sessions.restore(&[]).unwrap();
        for turn_id in 0..=1024 {
            accept(&mut sessions, 7, turn_id);
        }
        let changes = sessions.budget().journal().begin_commit().into_iter();
        let rows: Vec<_> = changes.filter_map(|(key, json)| Some((key, json?))).collect();
        restarted.restore(&rows).unwrap();

        let (session, budget) = restarted.get_mut("7").unwrap();
        assert_eq!(["0", "1"].map(|id| session.result_of(id).is_some()), [false, true]);
        budget.journal().begin_commit();
        assert!(session.next_event(budget).is_none());
        budget.journal().end_commit(Default::default());
        assert!(session.next_event(budget).is_some());
    }
}
