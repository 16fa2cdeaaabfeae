//! Holds a session's log against what its people and its agents did and were told.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bma_executor_sdk::BlockText;
use bma_executor_sdk::harness::{Entry, Record, Update};
use bma_executor_sdk::protocol::types::{AgentEvent, TurnOutcome};

use crate::simulation::diary::{Absence, Diary, Run};
use crate::simulation::world::{EXECUTORS, LEASE};

/// How often each kind of thing happened, over all seeds.
#[derive(Debug, Default)]
pub struct Totals(BTreeMap<String, usize>);

impl Totals {
    pub fn count(&mut self, kind: &str) {
        *self.0.entry(kind.to_owned()).or_default() += 1;
    }

    pub fn has(&self, kind: &str) -> bool {
        self.0.contains_key(kind)
    }

    pub fn covers_every_kind(&self) -> bool {
        let kinds = "completed canceled failed late steered answered closed moved delta recalled effect recalled_result dequeued";
        kinds.split(' ').all(|kind| self.0.contains_key(kind))
    }
}

/// A turn as the log has it.
#[derive(Debug)]
struct Logged {
    executor: usize,
    started: Duration,
    ended: Option<(Duration, TurnOutcome)>,
}

struct Audit<'a> {
    session_id: &'a str,
    diary: &'a Diary,
    turns: BTreeMap<String, Logged>,
    /// Each input, with its turn.
    inputs: BTreeMap<String, String>,
    /// By run: how many of its messages are in the log.
    said: BTreeMap<usize, usize>,
    /// Each interaction, with its turn.
    asked: BTreeMap<String, String>,
    answered: BTreeSet<String>,
    /// The turns that the harness has ended.
    given_up: BTreeSet<String>,
    closes: Vec<Duration>,
    owner: Option<usize>,
}

pub fn check(session_id: &str, log: &[Entry], diary: &Diary, totals: &mut Totals) {
    let seen = &diary.seen[session_id];
    let stored = seen.iter().filter_map(|(_, update)| update.entry());
    assert!(stored.eq(log), "the live subscriber of {session_id} saw another log");
    assert!((0..).zip(log).all(|(position, entry)| entry.position == position));

    let mut audit = Audit {
        session_id,
        diary,
        turns: Default::default(),
        inputs: Default::default(),
        said: Default::default(),
        asked: Default::default(),
        answered: Default::default(),
        given_up: BTreeSet::new(),
        closes: Vec::new(),
        owner: Default::default(),
    };
    for (time, update) in seen {
        match update {
            Update::Stored(entry) => audit.read(entry, *time, totals),
            Update::Delta(delta) => {
                let (run, number) = numbers(&delta.text);
                assert_eq!(number, *audit.said.entry(run).or_default(), "out of order: {delta:?}");
                totals.count("delta");
            }
            _ => unreachable!(),
        }
    }
    assert_eq!(audit.inputs, diary.taken[session_id], "not the inputs that were accepted");
    audit.no_event_is_lost();
    audit.every_input_is_answered();
    audit.no_healthy_turn_is_failed();
    audit.no_turn_runs_twice();
    audit.each_history_is_the_log(log, totals);
    crate::simulation::truth::check(session_id, diary, totals);
}

pub fn numbers(message: &str) -> (usize, usize) {
    let (run, number) = message.split_once(' ').unwrap();
    (run.parse().unwrap(), number.parse().unwrap())
}

/// The ids of the messages and calls since the last close, up to the turn's first event.
fn history_before(turn_id: &str, log: &[Entry]) -> Vec<String> {
    let mut ids = Vec::new();
    let mut has_started = false;
    for entry in log {
        match &entry.record {
            Record::TurnStarted(_) if has_started => break,
            Record::TurnStarted(turn) => has_started = turn.turn_id == turn_id,
            Record::SessionClosed(closed) if closed.reason == "tidy" && !has_started => ids.clear(),
            Record::Input(input) if !has_started => ids.push(input.input_id.clone()),
            Record::Event(stored) if stored.turn_id == turn_id => break,
            Record::Event(stored) => {
                let tag = stored.event.tag();
                ids.extend(
                    (tag == "agent.message" || tag.ends_with("_use"))
                        .then(|| stored.event_id.clone()),
                );
            }
            _ => {}
        }
    }
    ids
}

impl Audit<'_> {
    fn read(&mut self, entry: &Entry, time: Duration, totals: &mut Totals) {
        match &entry.record {
            Record::TurnStarted(turn) => {
                let executor = EXECUTORS.iter().position(|id| *id == turn.executor_id).unwrap();
                let logged = Logged { executor, started: time, ended: None };
                assert!(self.turns.insert(turn.turn_id.clone(), logged).is_none(), "{entry:?}");
                if self.owner.replace(executor).is_some_and(|last| last != executor) {
                    totals.count("moved");
                }
            }
            Record::Input(input) => {
                assert!(input.input.text().starts_with(&input.input_id), "its text is lost");
                let earlier = self.inputs.insert(input.input_id.clone(), input.turn_id.clone());
                assert_eq!(earlier, None, "logged twice: {entry:?}");
                if !input.turn_id.ends_with(&input.input_id) {
                    totals.count("steered");
                }
            }
            Record::Event(stored) => {
                let turn = self.turns.get_mut(&stored.turn_id).filter(|turn| turn.ended.is_none());
                let turn = turn.unwrap_or_else(|| panic!("outside its turn: {entry:?}"));
                if stored.sequence.is_none() {
                    self.given_up.insert(stored.turn_id.clone());
                }
                turn.ended = entry.turn_outcome().map(|outcome| (time, outcome.clone()));
                entry.turn_outcome().inspect(|outcome| totals.count(outcome.as_str()));
            }
            Record::Interaction(request) => {
                self.asked.insert(request.interaction_id.clone(), request.turn_id.clone());
            }
            Record::InteractionAnswered(answer) => {
                assert!(self.answered.insert(answer.interaction_id.clone()), "twice: {entry:?}");
                let turn = &self.turns[&self.asked[&answer.interaction_id]];
                assert!(turn.ended.is_none(), "after its turn: {entry:?}");
                totals.count("answered");
            }
            Record::LateEvent(_) => totals.count("late"),
            Record::SessionClosed(_) => {
                self.closes.push(time);
                totals.count("closed");
            }
            _ => {}
        }
        if let Record::Event(stored) | Record::LateEvent(stored) = &entry.record
            && let AgentEvent::AgentMessage(message) = &stored.event
        {
            let (run, number) = numbers(&message.content.text());
            let next = self.said.entry(run).or_default();
            assert_eq!(number, *next, "out of order: {entry:?}");
            *next += 1;
        }
    }

    fn runs(&self) -> impl Iterator<Item = (usize, &Run)> {
        self.diary.runs.iter().enumerate().filter(|(_, run)| run.session_id == self.session_id)
    }

    fn absences(&self, of: usize, from: Duration, to: Duration) -> impl Iterator<Item = &Absence> {
        let absences = self.diary.absences.iter().filter(move |absence| absence.executor == of);
        absences.filter(move |absence| absence.time.start <= to && absence.time.end + LEASE >= from)
    }

    /// Whether a harness can have taken it for gone. It hears of an executor later than that
    /// connects, and last some time before it drops.
    fn was_long_away(&self, executor: usize, from: Duration, to: Duration) -> bool {
        self.absences(executor, from, to).any(|it| it.time.end - it.time.start >= LEASE / 2)
    }

    /// A session that moves on refuses what its last executor has not delivered.
    fn may_have_been_left_behind(&self, run: &Run) -> bool {
        self.session_id.starts_with("roaming")
            && self.was_long_away(run.executor, run.began, Duration::MAX)
    }

    fn no_event_is_lost(&self) {
        for (index, run) in self.runs() {
            let is_at_risk =
                (run.has_crashed && !run.has_file) || self.may_have_been_left_behind(run);
            let owed = if is_at_risk { run.flushed } else { run.emitted };
            assert!(self.said.get(&index).unwrap_or(&0) >= &owed, "lost events of {run:?}");
            assert!(run.has_ended || run.has_crashed, "left hanging: {run:?}");
        }
    }

    fn every_input_is_answered(&self) {
        for (input_id, turn_id) in &self.inputs {
            let (_, outcome) = self.turns[turn_id].ended.as_ref().expect("a turn never ended");
            let runs = || self.runs().map(|(_, run)| run).filter(|run| run.turn_id == *turn_id);
            let is_answered = runs().any(|run| run.answered.contains(input_id));
            let is_excused = |run: &Run| run.has_crashed || run.reported_unread.contains(input_id);
            // A turn that is stopped at once has no run, and one that is given up has all that was sent to it.
            let is_excused =
                runs().any(is_excused) || runs().count() == 0 || self.given_up.contains(turn_id);
            assert!(
                is_answered || (*outcome != TurnOutcome::Completed && is_excused),
                "{input_id} was accepted and never answered"
            );
            for run in runs() {
                assert!(run.answered.iter().filter(|id| *id == input_id).count() <= 1, "{run:?}");
            }
        }
    }

    fn no_healthy_turn_is_failed(&self) {
        for (turn_id, Logged { executor, started, ended }) in &self.turns {
            let Some((ended, TurnOutcome::Failed)) = ended else { continue };
            let runs = || self.runs().map(|(_, run)| run).filter(|run| run.turn_id == *turn_id);
            // A start in doubt is logged long after it was sent.
            let from = runs().map(|run| run.began.min(*started)).min().unwrap_or_default();
            // A close ends a start in doubt, which has not run if it never arrived.
            let was_closed =
                runs().count() == 0 && self.closes.iter().any(|time| time.abs_diff(*ended) < LEASE);
            let had_cause = was_closed
                || runs().any(|run| run.has_failed)
                || self.was_long_away(*executor, from, *ended)
                || self.absences(*executor, from, *ended).any(|absence| absence.is_crash);
            assert!(had_cause, "{turn_id} was failed on a healthy executor");
        }
    }

    fn each_history_is_the_log(&self, log: &[Entry], totals: &mut Totals) {
        let latest: BTreeMap<_, _> = self.runs().map(|(_, run)| (&run.turn_id, run)).collect();
        for (turn_id, run) in latest.into_iter().filter(|(id, _)| self.turns.contains_key(*id)) {
            let Some(history) = &run.history else { continue };
            assert_eq!(*history, history_before(turn_id, log), "not the log: {run:?}");
            (!history.is_empty()).then(|| totals.count("recalled"));
        }
    }

    fn no_turn_runs_twice(&self) {
        let mut seen = BTreeMap::new();
        for (_, run) in self.runs() {
            let earlier = seen.insert(&run.turn_id, run);
            assert!(earlier.is_none(), "ran twice: {earlier:?} and {run:?}");
        }
    }
}
