//! Holds a session's log against what its agents really did.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bma_executor_sdk::BlockText;
use bma_executor_sdk::harness::Record;
use bma_executor_sdk::protocol::types::{AgentEvent, InteractionOutcome};

use crate::simulation::agent::EFFECT;
use crate::simulation::audit::{Totals, numbers};
use crate::simulation::diary::{Cause, Diary};

/// What the log says.
#[derive(Default)]
struct Claims {
    /// Each with its first position.
    causes: BTreeMap<Cause, u64>,
    /// The call of each approval.
    calls: BTreeMap<String, String>,
    /// The approvals that were allowed, and the calls of those that were then withdrawn.
    allowed: BTreeSet<String>,
    withdrawn: BTreeSet<String>,
    /// By run and number.
    messages: BTreeMap<(usize, usize), u64>,
    /// The calls whose effect has its result in their turn.
    succeeded: BTreeSet<String>,
    /// By turn: when a subscriber saw it end with its lease.
    expired: BTreeMap<String, Duration>,
}

impl Claims {
    fn add(&mut self, record: &Record, position: u64, time: Duration) {
        let cause = match record {
            Record::Input(input) => Cause::Input(input.input_id.clone()),
            Record::CustomToolResult(result) => Cause::CustomResult(result.tool_use_id.clone()),
            Record::InteractionAnswered(answer) => {
                let call = self.calls[&answer.interaction_id].clone();
                if answer.outcome == InteractionOutcome::Allow {
                    self.allowed.insert(answer.interaction_id.clone());
                    Cause::Allowed(call)
                } else {
                    Cause::Denied(call)
                }
            }
            other => return self.add_other(other, position, time),
        };
        self.causes.entry(cause).or_insert(position);
    }

    fn add_other(&mut self, record: &Record, position: u64, time: Duration) {
        match record {
            Record::Interaction(request) => {
                self.calls
                    .insert(request.interaction_id.clone(), request.tool_use_id.clone().unwrap());
            }
            Record::InteractionCanceled(cancel)
                if self.allowed.contains(&cancel.interaction_id) =>
            {
                self.withdrawn.insert(self.calls[&cancel.interaction_id].clone());
            }
            Record::Event(stored) | Record::LateEvent(stored) => match &stored.event {
                AgentEvent::AgentMessage(message) => {
                    self.messages.insert(numbers(&message.content.text()), position);
                }
                AgentEvent::AgentToolResult(result)
                    if matches!(record, Record::Event(_))
                        && result.content.as_ref().unwrap().text() == EFFECT =>
                {
                    self.succeeded.insert(result.tool_use_id.clone());
                }
                AgentEvent::SessionError(error)
                    if error.error.message.as_deref() == Some("the executor is gone") =>
                {
                    self.expired.insert(stored.turn_id.clone(), time);
                }
                _ => {}
            },
            _ => {}
        }
    }
}

pub fn check(session_id: &str, diary: &Diary, totals: &mut Totals) {
    let mut claims = Claims::default();
    for (time, update) in &diary.seen[session_id] {
        if let Some(entry) = update.entry() {
            claims.add(&entry.record, entry.position, *time);
        }
    }
    let runs = || diary.runs.iter().enumerate().filter(|(_, run)| run.session_id == session_id);
    let mut done = BTreeSet::new();
    for (index, run) in runs() {
        for act in &run.acts {
            let position =
                claims.causes.get(&act.cause).unwrap_or_else(|| panic!("not in the log: {act:?}"));
            let next = claims.messages.get(&(index, act.next_message));
            assert!(next.is_none_or(|next| position < next), "logged after what followed: {act:?}");
            let end = claims.expired.get(&run.turn_id);
            assert!(end.is_none_or(|end| act.time <= *end), "after its lease: {act:?} of {run:?}");
            // A call can be asked for, and denied, twice.
            assert!(
                done.insert(act.cause.clone()) || matches!(act.cause, Cause::Denied(_)),
                "twice: {act:?}"
            );
            if let Cause::Allowed(call) = &act.cause {
                assert!(!claims.withdrawn.contains(call), "logged as cancelled: {act:?}");
                totals.count("effect");
            }
        }
    }
    for (call, text) in runs().flat_map(|(_, run)| &run.recalled_results) {
        let has_run = done.contains(&Cause::Allowed(call.clone()));
        assert!(
            !(has_run && text.contains("never ran")),
            "the history denies the effect of {call}"
        );
        if claims.succeeded.contains(call) {
            assert_eq!(text, EFFECT, "the history lacks the result of {call}");
            totals.count("recalled_result");
        }
    }
}
