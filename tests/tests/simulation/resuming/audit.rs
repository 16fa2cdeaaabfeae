//! Holds a session's log against the effects that really ran, and against each input's plan.

use std::collections::{BTreeMap, BTreeSet};

use bma_executor_sdk::BlockText;
use bma_executor_sdk::harness::{Entry, Record, StoredEvent};
use bma_executor_sdk::protocol::types::{AgentEvent, InteractionOutcome, TurnOutcome};

use super::agent::{Facts, Step, plan};
use super::memory;
use crate::simulation::agent::EFFECT;
use crate::simulation::audit::Totals;

/// The only causes for which a turn may fail.
const EXCUSES: [&str; 5] = [
    "resumed 3 times",
    "was abandoned",
    // A start that was sent as the turn before it lost its agent, or was cancelled out of its reach.
    "came back without the session",
    "the executor is gone",
    "the turn before it was cancelled",
];

#[derive(Default)]
struct LoggedTurn {
    inputs: Vec<String>,
    /// The names of the steps that it shows.
    steps: Vec<String>,
    has_begun: bool,
    outcome: Option<TurnOutcome>,
}

#[derive(Default)]
struct Audit {
    turns: BTreeMap<String, LoggedTurn>,
    /// In the order of the log.
    inputs: Vec<String>,
    /// Those that came after the end of their turn, and so are in no later turn's history.
    late_steps: Vec<String>,
    /// The name of each call, by its id.
    calls: BTreeMap<String, String>,
    /// By name.
    results: BTreeMap<String, String>,
    /// The name of each card's call, by the card's id.
    cards: BTreeMap<String, String>,
    allowed: BTreeSet<String>,
    executor_id: String,
}

/// `taken` has each message that was accepted, with its turn.
pub fn check(log: &[Entry], taken: &BTreeMap<String, String>, facts: &Facts, totals: &mut Totals) {
    let effects = &facts.effects;
    let mut audit = Audit::default();
    for entry in log {
        audit.read(entry, totals);
    }
    memory::check(&facts.recalled, &audit.steps_by_input(), &audit.late_steps);
    let logged = audit.turns.iter().flat_map(|(turn_id, turn)| {
        turn.inputs.iter().map(move |input| (input.clone(), turn_id.clone()))
    });
    let mut logged: Vec<_> = logged.collect();
    logged.sort();
    assert_eq!(logged, Vec::from_iter(taken.clone()), "not the inputs that were accepted");
    for turn in audit.turns.values() {
        let planned: Vec<_> = turn.inputs.iter().flat_map(|input| plan(input)).collect();
        let is_completed =
            *turn.outcome.as_ref().expect("a turn never ended") == TurnOutcome::Completed;
        let mut shown = turn.steps.clone();
        shown.sort();
        assert!(
            shown.windows(2).all(|pair| pair[0] != pair[1]),
            "a step is there twice: {shown:?}"
        );
        for (name, step) in planned {
            assert!(!is_completed || shown.contains(&name), "a completed turn lacks {name}");
            let runs = effects.get(&name).copied().unwrap_or(0);
            assert!(
                !is_completed || step == Step::Say || audit.results.contains_key(&name),
                "{name} has no result"
            );
            audit.check_effect(&name, step, runs, shown.contains(&name), totals);
        }
    }
}

impl Audit {
    fn steps_by_input(&self) -> Vec<(String, Vec<String>)> {
        let steps_of = |input_id: &str| {
            let steps = self.turns.values().flat_map(|turn| &turn.steps);
            let in_time = steps.filter(|step| !self.late_steps.contains(step));
            in_time.filter(|step| step.starts_with(input_id)).cloned().collect()
        };
        self.inputs.iter().map(|input_id| (input_id.clone(), steps_of(input_id))).collect()
    }

    fn check_effect(
        &self,
        name: &str,
        step: Step,
        runs: usize,
        is_shown: bool,
        totals: &mut Totals,
    ) {
        assert!(runs <= 1, "{name} ran {runs} times");
        assert!(runs == 0 || is_shown, "{name} ran, and is not in the log");
        assert!(
            runs == 0 || step == Step::Effect || self.allowed.contains(name),
            "{name} ran unallowed"
        );
        match self.results.get(name).map(String::as_str) {
            Some(EFFECT) => {
                assert_eq!(runs, 1, "{name} is logged as done");
                totals.count("effect");
            }
            Some(text) if text.contains("outcome_unknown") => totals.count("outcome_unknown"),
            Some(text) => assert_eq!(runs, 0, "{name} ran, and is logged as {text:?}"),
            None => {}
        }
    }

    fn read(&mut self, entry: &Entry, totals: &mut Totals) {
        match &entry.record {
            Record::TurnStarted(turn) => {
                assert!(self.turns.insert(turn.turn_id.clone(), LoggedTurn::default()).is_none());
                self.executor_id.clone_from(&turn.executor_id);
            }
            Record::Compacted(_) => totals.count("compacted"),
            Record::TurnResumed(turn) => {
                assert!(self.turns[&turn.turn_id].outcome.is_none(), "after its end: {entry:?}");
                let last = std::mem::replace(&mut self.executor_id, turn.executor_id.clone());
                totals.count(if last == turn.executor_id { "resumed" } else { "moved" });
            }
            Record::Input(input) => {
                self.turns.get_mut(&input.turn_id).unwrap().inputs.push(input.input_id.clone());
                self.inputs.push(input.input_id.clone());
            }
            Record::Interaction(card) => {
                let name = self.calls[card.tool_use_id.as_ref().unwrap()].clone();
                assert!(
                    !self.cards.values().any(|asked| *asked == name),
                    "a second card for {name}"
                );
                self.cards.insert(card.interaction_id.clone(), name);
            }
            Record::InteractionAnswered(answer) if answer.outcome == InteractionOutcome::Allow => {
                self.allowed.insert(self.cards[&answer.interaction_id].clone());
            }
            Record::CustomToolResult(result) => {
                self.results.insert(self.calls[&result.tool_use_id].clone(), String::new());
            }
            Record::Event(stored) => {
                assert!(self.turns[&stored.turn_id].outcome.is_none(), "after its end: {entry:?}");
                self.read_event(stored, totals);
            }
            Record::LateEvent(stored) if !stored.event.tag().starts_with("session.") => {
                let known = self.turns[&stored.turn_id].steps.len();
                self.read_event(stored, totals);
                self.late_steps.extend_from_slice(&self.turns[&stored.turn_id].steps[known..]);
            }
            _ => {}
        }
    }

    fn read_event(&mut self, stored: &StoredEvent, totals: &mut Totals) {
        let turn = self.turns.get_mut(&stored.turn_id).unwrap();
        match &stored.event {
            AgentEvent::SessionStatusRunning(_) => {
                assert!(!std::mem::replace(&mut turn.has_begun, true))
            }
            AgentEvent::AgentMessage(message) => turn.steps.push(message.content.text()),
            AgentEvent::AgentToolUse(call) => {
                turn.steps.push(call.name.clone());
                self.calls.insert(stored.event_id.clone(), call.name.clone());
            }
            AgentEvent::AgentCustomToolUse(call) => {
                turn.steps.push(call.name.clone());
                self.calls.insert(stored.event_id.clone(), call.name.clone());
            }
            AgentEvent::AgentToolResult(result) => {
                let text = result.content.as_ref().unwrap().text();
                let earlier = self.results.insert(self.calls[&result.tool_use_id].clone(), text);
                assert!(earlier.is_none_or(|text| text.is_empty()), "a second result: {stored:?}");
            }
            AgentEvent::SessionError(failure) => {
                let cause = failure.error.message.as_deref().unwrap();
                let excuse = EXCUSES.iter().position(|excuse| cause.contains(excuse));
                assert!(
                    excuse.is_some_and(|at| at < 2 || !turn.has_begun),
                    "failed for no cause: {stored:?}"
                );
                totals.count(cause);
            }
            AgentEvent::SessionStatusIdle(idle) => {
                totals.count(idle.turn_outcome.as_str());
                turn.outcome = Some(idle.turn_outcome.clone());
            }
            _ => {}
        }
    }
}
