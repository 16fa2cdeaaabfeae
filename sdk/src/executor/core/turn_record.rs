//! The record of a resumable turn, as the sdk keeps it in the harness's working log. This is a stored
//! format: a change here needs a new `FORMAT`.
//!
//! Each event is recorded before it is sent. So the record has all that the session's log has of the
//! agent, and whoever reads it knows what the turn has done.

use std::collections::BTreeMap;

use bma_executor_rpc::events::{OUTCOME_UNKNOWN, text_content};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::protocol::types::{
    AgentCustomToolResultParams, AgentEvent, AgentToolResultEvent, InteractionRequestParams,
    InteractionResponseParams, TurnInputParams, TurnOutcome, WorkingLogEntry,
};

const ENTRY_TYPE: &str = "bma_rust.turn_step";
const FORMAT: u64 = 1;

/// One thing that a turn did. `Event` is [`AgentEvent`], or its JSON on the way out.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Step<Event = AgentEvent> {
    /// The entry has the event's id.
    Emitted(Event),
    Read(TurnInputParams),
    Asked(InteractionRequestParams),
    /// By the user, or by a withdrawal.
    Answered(InteractionResponseParams),
    CustomResult(AgentCustomToolResultParams),
    /// A call's effect is about to run.
    Began {
        call_id: String,
        is_repeatable: bool,
    },
    /// A call of `run_turn` has returned `Ok`.
    RunFinished,
}

pub(crate) type NewStep = Step<Box<RawValue>>;

#[derive(Serialize, Deserialize)]
struct Payload<Step> {
    format: u64,
    turn_id: String,
    /// Where the turn's record begins, so that nothing before it need be read.
    first_sequence: i64,
    step: Step,
}

#[derive(Debug)]
pub(crate) struct RecordedStep {
    pub(crate) id: String,
    pub(crate) sequence: i64,
    pub(crate) turn_id: String,
    pub(crate) first_sequence: i64,
    pub(crate) step: Step,
}

/// Its key is its id, so an append can be repeated.
pub(crate) fn entry_of(
    id: &str,
    turn_id: &str,
    first_sequence: i64,
    step: &NewStep,
) -> serde_json::Result<WorkingLogEntry> {
    let payload = Payload { format: FORMAT, turn_id: turn_id.to_owned(), first_sequence, step };
    let payload = serde_json::from_value(serde_json::to_value(payload)?)?;
    Ok(WorkingLogEntry::new(id, payload, ENTRY_TYPE).with_key(id))
}

/// The id of a call's result. It follows from the call's, so no call gets two.
pub(crate) fn result_id(call_id: &str) -> String {
    format!("{call_id}_end")
}

impl RecordedStep {
    /// The error says why the turn cannot go on.
    pub(crate) fn read(entry: WorkingLogEntry) -> Result<Self, String> {
        if entry.type_ != ENTRY_TYPE {
            return Err(format!("another SDK has written its working log ({:.80?})", entry.type_));
        }
        match entry.payload.get("format").and_then(Value::as_u64) {
            Some(format) if format > FORMAT => {
                return Err(format!(
                    "a newer release has written its working log (format {format})"
                ));
            }
            Some(FORMAT) => {}
            _ => return Err(damaged()),
        }
        let Payload { turn_id, first_sequence, step, .. } =
            serde_json::from_value(entry.payload.into()).map_err(|_| damaged())?;
        let sequence = entry.sequence.filter(|sequence| (1..=*sequence).contains(&first_sequence));
        Ok(Self {
            id: entry.id,
            sequence: sequence.ok_or_else(damaged)?,
            turn_id,
            first_sequence,
            step,
        })
    }

    pub(crate) fn event(&self) -> Option<&AgentEvent> {
        match &self.step {
            Step::Emitted(event) => Some(event),
            _ => None,
        }
    }
}

pub(crate) fn damaged() -> String {
    "its working log is damaged".to_owned()
}

/// All that is recorded of one turn. It is empty for a turn that is new.
#[derive(Debug, Default)]
pub(crate) struct TurnRecord {
    steps: Vec<RecordedStep>,
    /// The harness has the events up to this sequence.
    acked_sequence: i64,
}

/// A call whose effect began, and that has no result.
pub(crate) struct InterruptedCall {
    pub(crate) name: String,
    pub(crate) result: AgentToolResultEvent,
}

impl TurnRecord {
    /// The steps must be one turn's, from its first on and with no gap.
    pub(crate) fn new(steps: Vec<RecordedStep>, acked_sequence: i64) -> Result<Self, String> {
        let is_whole = steps.first().is_none_or(|first| {
            steps
                .iter()
                .zip(first.first_sequence..)
                .all(|(step, sequence)| step.sequence == sequence && step.turn_id == first.turn_id)
        });
        if is_whole { Ok(Self { steps, acked_sequence }) } else { Err(damaged()) }
    }

    pub(crate) fn steps(&self) -> &[RecordedStep] {
        &self.steps
    }

    /// How the turn ended, unless it completed: a completed one may have been sent further input.
    pub(crate) fn final_outcome(&self) -> Option<TurnOutcome> {
        self.steps.iter().find_map(|step| match step.event()? {
            AgentEvent::SessionStatusIdle(idle) if idle.turn_outcome != TurnOutcome::Completed => {
                Some(idle.turn_outcome.clone())
            }
            _ => None,
        })
    }

    /// The events that the harness may lack, but for an idle one, which the turn's end brings anew.
    pub(crate) fn unacked_events(&self) -> impl Iterator<Item = (&RecordedStep, &AgentEvent)> {
        let unacked = self.steps.iter().filter(|step| step.sequence > self.acked_sequence);
        let events = unacked.filter_map(|step| Some((step, step.event()?)));
        events.filter(|(_, event)| !matches!(event, AgentEvent::SessionStatusIdle(_)))
    }

    pub(crate) fn is_first_run_finished(&self) -> bool {
        self.steps.iter().any(|step| matches!(step.step, Step::RunFinished))
    }

    /// The steps of the run that was interrupted. A later run's begin with its input.
    pub(crate) fn unfinished_run(&self) -> &[RecordedStep] {
        let Some(end) = self.steps.iter().rposition(|step| matches!(step.step, Step::RunFinished))
        else {
            return &self.steps;
        };
        let rest = &self.steps[end..];
        let start = rest.iter().position(|step| matches!(step.step, Step::Read(_)));
        &rest[start.unwrap_or(rest.len())..]
    }

    /// Those that must not run again, each with the result that it gets.
    pub(crate) fn interrupted_calls(&self) -> Vec<InterruptedCall> {
        let mut names = BTreeMap::new();
        let mut begun = Vec::new();
        for recorded in &self.steps {
            match &recorded.step {
                Step::Emitted(AgentEvent::AgentToolUse(call)) => {
                    names.insert(&recorded.id, &call.name);
                }
                Step::Emitted(AgentEvent::AgentToolResult(result)) => {
                    names.remove(&result.tool_use_id);
                }
                Step::Began { call_id, is_repeatable: false } => begun.push(call_id),
                _ => {}
            }
        }
        let interrupted = |call_id: &String| {
            let result =
                AgentToolResultEvent::new(call_id).with_content(text_content(OUTCOME_UNKNOWN));
            Some(InterruptedCall {
                name: names.remove(call_id)?.clone(),
                result: result.with_is_error(true),
            })
        };
        begun.into_iter().filter_map(interrupted).collect()
    }
}
