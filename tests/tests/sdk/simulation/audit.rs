//! Holds a session's log against what its user and its agent were told.

use std::collections::{BTreeMap, BTreeSet};

use bma_executor_sdk::BlockText;
use bma_executor_sdk::harness::{Entry, Record};
use bma_executor_sdk::protocol::types::AgentEvent;

use super::agent::Diary;

/// How often each kind of thing happened, over all seeds.
#[derive(Debug, Default)]
pub(super) struct Totals(BTreeMap<String, usize>);

impl Totals {
    fn count(&mut self, kind: &str) {
        *self.0.entry(kind.to_owned()).or_default() += 1;
    }

    pub(super) fn covers_every_ending(&self) -> bool {
        let kinds = ["completed", "canceled", "failed", "late", "steered", "answered", "closed"];
        kinds.iter().all(|kind| self.0.contains_key(*kind))
    }
}

pub(super) fn check(
    id: &str,
    log: &[Entry],
    taken: &BTreeMap<String, String>,
    diary: &Diary,
    totals: &mut Totals,
) {
    let (mut open, mut ended) = (BTreeSet::new(), BTreeSet::new());
    let (mut said, mut inputs) = (BTreeMap::<usize, usize>::new(), BTreeMap::new());
    for (position, entry) in (0..).zip(log) {
        assert_eq!(entry.position, position);
        match &entry.record {
            Record::TurnStarted(turn) => {
                assert!(
                    !ended.contains(&turn.turn_id) && open.insert(turn.turn_id.clone()),
                    "{entry:?}"
                );
            }
            Record::Input(input) => {
                let earlier = inputs.insert(input.input_id.clone(), input.turn_id.clone());
                assert_eq!(earlier, None, "logged twice: {entry:?}");
                if !input.turn_id.ends_with(&input.input_id) {
                    totals.count("steered");
                }
            }
            Record::Event(stored) => {
                assert!(open.contains(&stored.turn_id), "outside its turn: {entry:?}");
                if let Some(outcome) = entry.turn_outcome() {
                    ended.extend(open.take(&stored.turn_id));
                    totals.count(outcome.as_str());
                }
            }
            Record::LateEvent(_) => totals.count("late"),
            Record::InteractionAnswered(_) => totals.count("answered"),
            Record::SessionClosed(_) => totals.count("closed"),
            _ => {}
        }
        if let Record::Event(stored) | Record::LateEvent(stored) = &entry.record
            && let AgentEvent::AgentMessage(message) = &stored.event
        {
            let text = message.content.text();
            let (run, number) = text.split_once(' ').unwrap();
            let next = said.entry(run.parse().unwrap()).or_default();
            assert_eq!(number.parse(), Ok(*next), "out of order: {entry:?}");
            *next += 1;
        }
    }
    assert!(open.is_empty(), "never ended: {open:?}");
    assert_eq!(&inputs, taken, "the inputs in the log are not those that were accepted");

    let runs = || diary.runs.iter().enumerate().filter(|(_, run)| run.session_id == id);
    for (index, run) in runs() {
        let owed = if run.has_crashed { run.flushed } else { run.emitted };
        assert!(said.get(&index).unwrap_or(&0) >= &owed, "lost events of {run:?}");
        assert!(run.has_ended || run.has_crashed, "left hanging: {run:?}");
    }
    // A close, like a crash, makes the executor forget a start that the harness then repeats.
    if !log.iter().any(|entry| matches!(entry.record, Record::SessionClosed(_))) {
        let mut begun = BTreeSet::new();
        for (_, run) in runs() {
            assert!(begun.insert((run.life, &run.turn_id)), "ran twice: {run:?}");
        }
    }
    for (input_id, turn_id) in taken {
        let reached = |run: &super::agent::Run| run.has_crashed || run.inputs.contains(input_id);
        assert!(
            runs().any(|(_, run)| run.turn_id == *turn_id && reached(run)),
            "{input_id} went unreported"
        );
    }
}
