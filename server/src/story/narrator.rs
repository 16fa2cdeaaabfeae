//! Turns entries into events. It has no I/O.

use std::time::UNIX_EPOCH;

use bma_executor_sdk::harness::{DropCause, Entry, Record, StoredEvent};
use bma_executor_sdk::protocol::types::{
    AgentEvent, AgentInputBlock, EvaluatedPermissionType, InteractionCancelReason, InteractionKind,
    InteractionOutcome, InteractionRequestParams, InteractionResponseParams,
};

use crate::hosted::notes::Noted;
use crate::wire::blocks::Block;
use crate::wire::events::{Body, Call, Event, Failure, StopReason};
use crate::wire::ids::{answer_id, event_id};
use crate::wire::timestamp;
use crate::wire::user_events::{Decision, UserEvent};

/// What it remembers lasts for one turn.
#[derive(Default)]
pub(super) struct Narrator {
    waits: Vec<Wait>,
    has_told_next_input: bool,
}

struct Wait {
    /// What the log knows it by.
    id: String,
    /// The event that a client answers.
    call_id: String,
}

/// An event, with its id unless that comes from its place.
type Told = (Option<String>, Body);

/// The id of the event that a client answers for this request.
pub(crate) fn call_id_of(request: &InteractionRequestParams) -> &str {
    let call = request.tool_use_id.as_ref().filter(|_| request.kind != InteractionKind::Question);
    call.unwrap_or(&request.interaction_id)
}

/// Nothing before such an entry matters to what comes after it.
pub(super) fn is_turn_boundary(entry: &Entry) -> bool {
    matches!(entry.record, Record::TurnStarted(_)) || entry.turn_outcome().is_some()
}

/// Whether its events depend on earlier entries of its turn, or later ones on it.
pub(super) fn needs_its_turn(entry: &Entry) -> bool {
    match &entry.record {
        Record::Event(stored) => match &stored.event {
            AgentEvent::AgentCustomToolUse(_) => true,
            AgentEvent::AgentToolResult(result) => result.is_error == Some(true),
            _ => false,
        },
        Record::Input(_)
        | Record::Interaction(_)
        | Record::InteractionAnswered(_)
        | Record::InteractionCanceled(_)
        | Record::CustomToolResult(_) => true,
        _ => false,
    }
}

impl Narrator {
    pub(super) fn tell(&mut self, session_id: &str, entry: &Entry) -> Vec<Event> {
        let processed_at = Some(timestamp(entry.stored_at.unwrap_or(UNIX_EPOCH)));
        let told = self.bodies(session_id, entry).into_iter().enumerate();
        told.map(|(index, (id, body))| {
            let id = id.unwrap_or_else(|| event_id(session_id, entry.position, index));
            Event { id, processed_at, body }
        })
        .collect()
    }

    fn bodies(&mut self, session_id: &str, entry: &Entry) -> Vec<Told> {
        if is_turn_boundary(entry) {
            *self = Self::default();
        }
        match &entry.record {
            Record::TurnStarted(turn) => {
                self.has_told_next_input = turn.was_queued;
                vec![]
            }
            Record::Queued(queued) => vec![message(&queued.input_id, &queued.input)],
            Record::Input(_) if std::mem::take(&mut self.has_told_next_input) => vec![],
            Record::Input(input) => vec![message(&input.input_id, &input.input)],
            Record::Dropped(dropped) => refusal(&dropped.cause),
            Record::Event(stored) => self.agent_event(stored),
            Record::Interaction(request) => {
                let status = self.begin_wait(&request.interaction_id, call_id_of(request));
                call_for(request).into_iter().chain([status]).collect()
            }
            Record::InteractionAnswered(response) => {
                self.answer(session_id, &response.interaction_id, |call_id| {
                    answer_of(response, call_id)
                })
            }
            Record::CustomToolResult(result) => {
                self.answer(session_id, &result.tool_use_id, |call_id| {
                    UserEvent::CustomToolResult {
                        custom_tool_use_id: call_id,
                        content: Some(result.content.iter().map(Block::of_result).collect()),
                        is_error: result.is_error,
                    }
                })
            }
            Record::InteractionCanceled(cancel) => {
                let was_waiting = self.end_wait(&cancel.interaction_id).is_some();
                let goes_on = cancel.reason != InteractionCancelReason::TurnCanceled;
                Vec::from_iter((was_waiting && goes_on).then(|| self.status()))
            }
            Record::Compacted(_) => vec![(None, Body::Compacted)],
            Record::Note(note) => match note.data() {
                Some(Noted::Interrupt { .. }) => {
                    vec![(Some(note.key().to_owned()), Body::User(UserEvent::Interrupt {}))]
                }
                Some(Noted::Archived) => vec![(None, Body::Terminated)],
                _ => vec![],
            },
            _ => vec![],
        }
    }

    fn agent_event(&mut self, stored: &StoredEvent) -> Vec<Told> {
        let status = match &stored.event {
            AgentEvent::AgentCustomToolUse(_) => {
                Some(self.begin_wait(&stored.event_id, &stored.event_id))
            }
            // So an agent gives up on a custom tool.
            AgentEvent::AgentToolResult(result) if result.is_error == Some(true) => {
                self.end_wait(&result.tool_use_id).map(|_| self.status())
            }
            _ => None,
        };
        let event = Body::of(&stored.event).map(|body| (Some(stored.event_id.clone()), body));
        event.into_iter().chain(status).collect()
    }

    fn answer(
        &mut self,
        session_id: &str,
        id: &str,
        event: impl FnOnce(String) -> UserEvent,
    ) -> Vec<Told> {
        let Some(Wait { call_id, .. }) = self.end_wait(id) else { return vec![] };
        vec![(Some(answer_id(session_id, &call_id)), Body::User(event(call_id))), self.status()]
    }

    fn begin_wait(&mut self, id: &str, call_id: &str) -> Told {
        self.waits.push(Wait { id: id.to_owned(), call_id: call_id.to_owned() });
        self.status()
    }

    fn end_wait(&mut self, id: &str) -> Option<Wait> {
        self.waits.extract_if(.., |wait| wait.id == id).next()
    }

    fn status(&self) -> Told {
        if self.waits.is_empty() {
            return (None, Body::Running);
        }
        let event_ids = self.waits.iter().map(|wait| wait.call_id.clone()).collect();
        (None, Body::Idle { stop_reason: StopReason::RequiresAction { event_ids } })
    }
}

fn message(input_id: &str, input: &[AgentInputBlock]) -> Told {
    let content = input.iter().map(Block::of_input).collect();
    (Some(input_id.to_owned()), Body::User(UserEvent::Message { content }))
}

/// A client that has sent a message waits for an idle event, also if no agent takes it.
fn refusal(cause: &DropCause) -> Vec<Told> {
    let DropCause::Refused { message, .. } = cause else { return vec![] };
    vec![
        (None, Body::Error { error: Failure::unknown(message) }),
        (None, Body::Idle { stop_reason: StopReason::RetriesExhausted }),
    ]
}

/// A call to answer, for a request that belongs to none.
fn call_for(request: &InteractionRequestParams) -> Option<Told> {
    let body = if request.kind == InteractionKind::Question {
        let input = serde_json::to_value(&request.question).and_then(serde_json::from_value);
        Body::CustomToolUse(Call {
            name: "ask_user".to_owned(),
            input: input.unwrap_or_default(),
            evaluated_permission: None,
        })
    } else if request.tool_use_id.is_none() {
        Body::ToolUse(Call {
            name: request.tool_name.clone().unwrap_or_default(),
            input: request.tool_input.clone().unwrap_or_default(),
            evaluated_permission: Some(EvaluatedPermissionType::Ask),
        })
    } else {
        return None;
    };
    Some((Some(request.interaction_id.clone()), body))
}

fn answer_of(response: &InteractionResponseParams, call_id: String) -> UserEvent {
    if response.outcome == InteractionOutcome::Answered {
        let answers =
            response.answers.iter().flatten().map(|text| Block::Text { text: text.clone() });
        return UserEvent::CustomToolResult {
            custom_tool_use_id: call_id,
            content: Some(answers.collect()),
            is_error: Some(false),
        };
    }
    let is_allowed = response.outcome == InteractionOutcome::Allow;
    UserEvent::ToolConfirmation {
        tool_use_id: call_id,
        result: if is_allowed { Decision::Allow } else { Decision::Deny },
        deny_message: response.deny_message.clone().filter(|message| !message.is_empty()),
    }
}
