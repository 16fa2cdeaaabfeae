//! The record of a resumable turn, and the summaries of a conversation, as the sdk keeps them in the
//! harness's working log. This is a stored format: a change here needs a new `FORMAT`.
//!
//! Each event is recorded before it is sent. So the record has all that the session's log has of the
//! agent, and whoever reads it knows what the turn has done.

use std::collections::BTreeMap;

use bma_executor_rpc::compaction::Identity;
use bma_executor_rpc::events::{OUTCOME_UNKNOWN, text_content};
use bma_executor_rpc::usage::Usage;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

use super::summary::{Covered, Summary};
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
        repetition: Repetition,
    },
    /// The next event tells the harness of these tokens.
    Used(Usage),
    Summarized(Box<Summary>),
    /// This compaction is never to take effect.
    Barred(Identity),
    /// A call of `run_turn` has returned `Ok`.
    RunFinished,
}

pub(crate) type NewStep = Step<Box<RawValue>>;

/// Whether an effect that was interrupted may run again.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Repetition {
    Never,
    Harmless,
    /// Only as the same call, by whose id the tool knows a repeat.
    UnderItsKey,
}

/// Where an entry stands in the working log. With this, the last entry leads to all that is needed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Place {
    /// Of the latest recorded turn. A compaction's entry is counted to that turn, so that none can hide it.
    pub(crate) turn_id: String,
    /// Where that turn's record begins.
    pub(crate) first_sequence: i64,
    /// The latest earlier entry that is [about the context](Step::is_about_context).
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) context_at: Option<i64>,
}

impl<Event> Step<Event> {
    pub(crate) fn is_about_context(&self) -> bool {
        matches!(self, Self::Summarized(_) | Self::Barred(_))
    }
}

#[derive(Serialize, Deserialize)]
struct Payload<Step> {
    format: u64,
    #[serde(flatten)]
    place: Place,
    step: Step,
}

#[derive(Debug)]
pub(crate) struct RecordedStep {
    pub(crate) id: String,
    pub(crate) sequence: i64,
    pub(crate) place: Place,
    pub(crate) step: Step,
}

/// Its key is its id, so an append can be repeated.
pub(crate) fn entry_of(
    id: &str,
    place: Place,
    step: &NewStep,
) -> serde_json::Result<WorkingLogEntry> {
    let payload = Payload { format: FORMAT, place, step };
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
        let Payload { place, step, .. } =
            serde_json::from_value(entry.payload.into()).map_err(|_| damaged())?;
        let points_back = |sequence: &i64| {
            (1..=*sequence).contains(&place.first_sequence)
                && place.context_at.is_none_or(|at| (1..*sequence).contains(&at))
        };
        let sequence = entry.sequence.filter(points_back).ok_or_else(damaged)?;
        Ok(Self { id: entry.id, sequence, place, step })
    }

    /// The place of an entry that follows it and begins no turn.
    pub(crate) fn next_place(&self) -> Place {
        let own = self.step.is_about_context().then_some(self.sequence);
        Place { context_at: own.or(self.place.context_at), ..self.place.clone() }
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
            steps.iter().zip(first.place.first_sequence..).all(|(step, sequence)| {
                step.sequence == sequence && step.place.turn_id == first.place.turn_id
            })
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

    /// The tokens that no event has told of, but for an idle one, which is not sent again.
    pub(crate) fn untold_usage(&self) -> Usage {
        let mut untold = Usage::default();
        for recorded in &self.steps {
            match &recorded.step {
                Step::Used(usage) => untold.add_all(usage),
                Step::Emitted(AgentEvent::SessionStatusIdle(_)) => {}
                Step::Emitted(_) => untold = Usage::default(),
                _ => {}
            }
        }
        untold
    }

    /// What the latest summary that was made in this turn has of it.
    pub(crate) fn covered(&self) -> Covered {
        let covered = self.steps.iter().rev().find_map(|recorded| match &recorded.step {
            Step::Summarized(summary) => Some(summary.covered()),
            _ => None,
        });
        covered.unwrap_or_default()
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
                Step::Began { call_id, repetition: Repetition::Never } => begun.push(call_id),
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
