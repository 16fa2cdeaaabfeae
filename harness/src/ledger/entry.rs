//! What a session's log holds, and its stored form: `{"<kind>": <params as received>, "at": <µs>}`.

use super::audit::{ACTOR, CancelRequest, Revocation, text_of};
use super::ending::Ending;
use super::notes::Note;
use super::queue_records::{DroppedMessage, QueuedMessage};
use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

use bma_executor_protocol::types::{
    AgentCustomToolResultParams, AgentErrorCode, AgentEvent, InteractionCancelParams,
    InteractionRequestParams, InteractionResponseParams, SessionCompactResult, SessionEndedParams,
    StopReasonType, TurnInputParams, TurnOutcome,
};
use bma_executor_rpc::Result;
use bma_executor_rpc::end_cause::{self, EndCause};
use bma_executor_rpc::events::{failure_events, idle_event};
use bma_executor_rpc::ids::{new_id, require_ids};
use bma_executor_rpc::json::{decode, require, to_json};
use bma_executor_rpc::time::{from_micros, timestamp};
use bma_executor_rpc::usage::{self, USAGE_MEMBER, Usage};
use serde::ser::SerializeMap;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::value::RawValue;

/// One item of a session's log. As JSON it is
/// `{"position": 0, "stored_at": "<RFC 3339>" or null, "type": "turn_started", "data": {…}}`.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Entry {
    /// Its place in the log. Positions start at 0, have no gaps, and start over only after a delete.
    pub position: u64,
    /// By the clock of the process that stored it. Entries from a store of format 1 have none.
    #[serde(serialize_with = "as_timestamp")]
    pub stored_at: Option<SystemTime>,
    /// What happened.
    #[serde(flatten)]
    pub record: Record,
}

pub(crate) fn as_timestamp<S: Serializer>(
    time: &(impl Into<Option<SystemTime>> + Copy),
    out: S,
) -> Result<S::Ok, S::Error> {
    (*time).into().map(timestamp).serialize(out)
}

/// Something that happened in a session. As JSON, `type` is the variant in snake case, and `data`
/// is what it holds, in the protocol's form.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "type", content = "data", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Record {
    /// An executor accepted a turn, or may have and was lost. Its opening input follows.
    TurnStarted(Arc<StartedTurn>),
    /// A turn whose agent was lost goes on, on this executor.
    TurnResumed(Arc<StartedTurn>),
    /// The user's input, at a turn's start or during it. The agent took it, or else may have, and the
    /// turn then ends as failed.
    Input(Arc<TurnInputParams>),
    /// An event of an open turn.
    Event(Arc<StoredEvent>),
    /// An event that came after its turn had ended in the log. It changes nothing.
    LateEvent(Arc<StoredEvent>),
    /// An approval or a question began to wait.
    Interaction(Arc<InteractionRequestParams>),
    /// The user gave this answer. It is logged before the agent gets it.
    InteractionAnswered(Arc<InteractionResponseParams>),
    /// An approval or a question ended, and the agent took no answer to it.
    InteractionCanceled(Arc<InteractionCancelParams>),
    /// The application gave this result of a custom tool. It is logged before the agent gets it.
    CustomToolResult(Arc<AgentCustomToolResultParams>),
    /// The tokens that a turn used, if its agent reported any. It comes just before the turn's last events.
    TurnUsage(Arc<TurnUsage>),
    /// The agent has replaced the conversation so far by a summary. The log keeps all of it.
    Compacted(Arc<SessionCompactResult>),
    /// The conversation ended. A later turn begins a new one.
    SessionClosed(Arc<SessionEndedParams>),
    /// A message began to wait for a turn of its own. Its [`Self::Input`] or [`Self::Dropped`] comes later.
    Queued(Arc<QueuedMessage>),
    /// A message left the queue, and reached no agent.
    Dropped(Arc<DroppedMessage>),
    /// Someone who is named asked to cancel the turn.
    CancelRequested(Arc<CancelRequest>),
    /// A request that waits for nobody, since a [`SessionApproval`](crate::SessionApproval) covers it.
    /// Its answer is the next entry.
    AllowedBySession(Arc<InteractionRequestParams>),
    /// A tool is asked for again from now on.
    ApprovalRevoked(Arc<Revocation>),
    /// The application's own.
    Note(Arc<Note>),
    /// The JSON of an entry that this release cannot read.
    #[non_exhaustive]
    Unreadable {
        /// The entry as the store has it.
        json: Arc<str>,
    },
}

/// The start of a turn, or its resumption.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct StartedTurn {
    /// The turn.
    pub turn_id: String,
    /// Who runs it.
    pub executor_id: String,
    /// Whether its opening input came out of the queue, and so is in an earlier [`Record::Queued`] too.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub was_queued: bool,
}

/// The tokens of one turn.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TurnUsage {
    /// The turn.
    pub turn_id: String,
    /// The sum of what its agent reported.
    pub usage: Usage,
}

/// An agent event with its ids.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct StoredEvent {
    /// Its session.
    pub session_id: String,
    /// Its turn.
    pub turn_id: String,
    /// Its id, which for a tool call is the `tool_use_id`.
    pub event_id: String,
    /// The executor's number for it, or `None` if the harness wrote it to end a lost turn.
    /// Sequences can start over, so go by [`Entry::position`].
    #[serde(default, deserialize_with = "whole_number")]
    pub sequence: Option<i64>,
    /// The event.
    pub event: AgentEvent,
    #[serde(skip_serializing_if = "Option::is_none")]
    idempotency_key: Option<String>,
}

/// Takes `1.0` for 1, as the generated types do.
fn whole_number<'de, D: serde::Deserializer<'de>>(input: D) -> Result<Option<i64>, D::Error> {
    let Some(number) = Option::<serde_json::Number>::deserialize(input)? else { return Ok(None) };
    let whole = || number.as_f64().filter(|number| number.fract() == 0.0).map(|whole| whole as i64);
    let not_whole = || serde::de::Error::custom("expected a whole number");
    number.as_i64().or_else(whole).map(Some).ok_or_else(not_whole)
}

/// The members of an entry's stored form: one for its kind, and `at`. Part of every store's format.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Member {
    TurnStarted,
    TurnResumed,
    Input,
    Event,
    LateEvent,
    Interaction,
    InteractionAnswered,
    InteractionCanceled,
    CustomToolResult,
    TurnUsage,
    Compacted,
    SessionClosed,
    Queued,
    Dropped,
    CancelRequested,
    AllowedBySession,
    ApprovalRevoked,
    Note,
    /// In microseconds since 1970.
    At,
    #[serde(other)]
    Unknown,
}

struct StoredForm<'a, Body> {
    kind: Member,
    body: &'a Body,
    at: u64,
}

impl<Body: Serialize> Serialize for StoredForm<'_, Body> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let mut members = out.serialize_map(Some(2))?;
        members.serialize_entry(&self.kind, self.body)?;
        members.serialize_entry(&Member::At, &self.at)?;
        members.end()
    }
}

/// An entry whose body is not read yet, so that the wrapping does not count towards the nesting limit.
struct Parts<'a> {
    kind: Member,
    body: &'a str,
    at: Option<u64>,
}

impl<'a> Parts<'a> {
    fn of(json: &'a str) -> Option<Self> {
        let mut members: BTreeMap<Member, &RawValue> = serde_json::from_str(json).ok()?;
        let at = members.remove(&Member::At).and_then(|at| serde_json::from_str(at.get()).ok());
        let (kind, body) = members.pop_first()?;
        Some(Self { kind, body: body.get(), at })
    }

    fn read<T: Deserialize<'a>>(&self) -> Option<T> {
        serde_json::from_str(self.body).ok()
    }

    fn record(&self) -> Option<Record> {
        match self.kind {
            Member::TurnStarted => self.read().map(Record::TurnStarted),
            Member::TurnResumed => self.read().map(Record::TurnResumed),
            Member::Input => self.read().map(Record::Input),
            Member::Event => self.read().map(Record::Event),
            Member::LateEvent => self.read().map(Record::LateEvent),
            Member::Interaction => self.read().map(Record::Interaction),
            Member::InteractionAnswered => self.read().map(Record::InteractionAnswered),
            Member::InteractionCanceled => self.read().map(Record::InteractionCanceled),
            Member::CustomToolResult => self.read().map(Record::CustomToolResult),
            Member::TurnUsage => self.read().map(Record::TurnUsage),
            Member::Compacted => self.read().map(Record::Compacted),
            Member::SessionClosed => self.read().map(Record::SessionClosed),
            Member::Queued => self.read().map(Record::Queued),
            Member::Dropped => self.read().map(Record::Dropped),
            Member::CancelRequested => self.read().map(Record::CancelRequested),
            Member::AllowedBySession => self.read().map(Record::AllowedBySession),
            Member::ApprovalRevoked => self.read().map(Record::ApprovalRevoked),
            Member::Note => self.read().map(Record::Note),
            Member::At | Member::Unknown => None,
        }
    }
}

impl Entry {
    pub(crate) fn from_json(position: u64, json: &Arc<str>) -> Self {
        let parts = Parts::of(json);
        let stored_at = parts.as_ref().and_then(|parts| parts.at).map(from_micros);
        let record = parts
            .and_then(|parts| parts.record())
            .unwrap_or_else(|| Record::Unreadable { json: json.clone() });
        Self { position, stored_at, record }
    }

    /// The event, if this is a [`Record::Event`].
    #[must_use]
    pub fn event(&self) -> Option<&AgentEvent> {
        match &self.record {
            Record::Event(stored) => Some(&stored.event),
            _ => None,
        }
    }

    /// The note, if this is a [`Record::Note`].
    #[must_use]
    pub fn note(&self) -> Option<&Note> {
        match &self.record {
            Record::Note(note) => Some(note),
            _ => None,
        }
    }

    /// [Who](crate::Session::by) sent this message, gave this answer or asked for this, if the
    /// application named them.
    pub fn actor(&self) -> Option<String> {
        match &self.record {
            Record::Input(input) => text_of(input.member(ACTOR)),
            Record::CustomToolResult(result) => text_of(result.member(ACTOR)),
            Record::InteractionAnswered(answer) => answer.responder.as_ref()?.actor_id.clone(),
            Record::Queued(message) => message.actor_id.clone(),
            Record::Dropped(message) => message.actor_id.clone(),
            Record::CancelRequested(request) => Some(request.actor_id.clone()),
            Record::ApprovalRevoked(revocation) => revocation.actor_id.clone(),
            _ => None,
        }
    }

    /// What cut the turn short, if this is its idle event. There is none for a turn that its agent ended
    /// by itself, well or badly, and none from an executor that was built with another SDK.
    pub fn end_cause(&self) -> Option<EndCause> {
        end_cause::read(self.event()?)
    }

    /// The outcome, if this is the idle event that ends a turn.
    #[must_use]
    pub fn turn_outcome(&self) -> Option<&TurnOutcome> {
        match self.event()? {
            AgentEvent::SessionStatusIdle(idle) => Some(&idle.turn_outcome),
            _ => None,
        }
    }
}

/// A [`Record::Event`] that is not decoded further, since that is most of what reading it costs.
#[derive(Deserialize)]
pub(crate) struct UnreadEvent<'a> {
    #[serde(borrow)]
    pub(crate) turn_id: Cow<'a, str>,
    #[serde(borrow)]
    pub(crate) event_id: Cow<'a, str>,
    pub(crate) event: &'a RawValue,
    #[serde(skip)]
    pub(crate) is_late: bool,
}

impl<'a> UnreadEvent<'a> {
    pub(crate) fn from_json(json: &'a str) -> Option<Self> {
        let parts = Parts::of(json)
            .filter(|parts| matches!(parts.kind, Member::Event | Member::LateEvent))?;
        Some(Self { is_late: parts.kind == Member::LateEvent, ..parts.read()? })
    }
}

/// An event from the wire, with its JSON, since it is stored as it came.
pub(crate) struct Received {
    stored: Arc<StoredEvent>,
    json: Box<RawValue>,
    usage: Usage,
}

impl Received {
    pub(crate) fn parse(params: &RawValue) -> Result<Self> {
        let mut stored: StoredEvent = decode(params.get())?;
        stored.idempotency_key.take_if(|key| key.is_empty());
        require_ids([&stored.session_id, &stored.turn_id, &stored.event_id])?;
        let key_bytes = stored.idempotency_key.as_ref().map_or(0, String::len);
        require(key_bytes <= 800, "idempotency_key has at most 200 characters")?;
        require(stored.sequence >= Some(1), "sequence starts at 1")?;
        require(AgentEvent::known_tags().contains(&stored.event.tag()), "that is no agent event")?;
        // Asking for a member writes the whole event anew, and few events have this one.
        let may_have_usage = params.get().contains(USAGE_MEMBER);
        let usage =
            usage::read_member(may_have_usage.then(|| stored.event.member(USAGE_MEMBER)).flatten());
        Ok(Self { stored: stored.into(), json: params.to_owned(), usage })
    }

    pub(crate) fn stored(&self) -> &Arc<StoredEvent> {
        &self.stored
    }

    pub(crate) fn usage(&self) -> &Usage {
        &self.usage
    }

    pub(crate) fn json(&self) -> &RawValue {
        &self.json
    }
}

impl StoredEvent {
    fn of_the_harness(session_id: &str, turn_id: &str, event: AgentEvent) -> Self {
        Self {
            session_id: session_id.into(),
            turn_id: turn_id.into(),
            event_id: new_id("evt"),
            sequence: None,
            event,
            idempotency_key: None,
        }
    }

    /// What the harness writes to end a turn that its executor cannot.
    pub(crate) fn of_lost_turn(session_id: &str, turn_id: &str, ending: Ending<'_>) -> [Self; 2] {
        let code = AgentErrorCode::AgentUnavailable;
        failure_events(code.as_str(), ending.why, StopReasonType::EndTurn)
            .map(|event| end_cause::mark(event, ending.cause))
            .map(|event| Self::of_the_harness(session_id, turn_id, event))
    }

    /// What it writes to end a turn that is cancelled while no agent has it.
    pub(crate) fn of_canceled_turn(session_id: &str, turn_id: &str) -> Self {
        let idle = idle_event(StopReasonType::EndTurn, TurnOutcome::Canceled);
        Self::of_the_harness(session_id, turn_id, end_cause::mark(idle, EndCause::Canceled))
    }

    pub(crate) fn is_idle(&self) -> bool {
        matches!(self.event, AgentEvent::SessionStatusIdle(_))
    }

    /// What tells it from a repeat.
    pub(crate) fn key(&self, epoch: u64) -> String {
        match &self.idempotency_key {
            Some(key) => ["key:", key].concat(),
            None => format!("event:{epoch}:{}", self.event_id),
        }
    }
}

impl Record {
    /// Reads an entry as a [`Store`](crate::store::Store) sees it.
    #[must_use]
    pub fn from_json(json: &Arc<str>) -> Self {
        Entry::from_json(0, json).record
    }

    /// `received` is the body as the peer wrote it, if it did.
    pub(crate) fn to_json(&self, received: Option<&RawValue>, at: u64) -> Arc<str> {
        fn write(
            kind: Member,
            body: &impl Serialize,
            received: Option<&RawValue>,
            at: u64,
        ) -> Arc<str> {
            match received {
                Some(received) => to_json(&StoredForm { kind, body: &received, at }).into(),
                None => to_json(&StoredForm { kind, body, at }).into(),
            }
        }

        match self {
            Self::TurnStarted(body) => write(Member::TurnStarted, body, received, at),
            Self::TurnResumed(body) => write(Member::TurnResumed, body, received, at),
            Self::Input(body) => write(Member::Input, body, received, at),
            Self::Event(body) => write(Member::Event, body, received, at),
            Self::LateEvent(body) => write(Member::LateEvent, body, received, at),
            Self::Interaction(body) => write(Member::Interaction, body, received, at),
            Self::InteractionAnswered(body) => {
                write(Member::InteractionAnswered, body, received, at)
            }
            Self::InteractionCanceled(body) => {
                write(Member::InteractionCanceled, body, received, at)
            }
            Self::CustomToolResult(body) => write(Member::CustomToolResult, body, received, at),
            Self::TurnUsage(body) => write(Member::TurnUsage, body, received, at),
            Self::Compacted(body) => write(Member::Compacted, body, received, at),
            Self::SessionClosed(body) => write(Member::SessionClosed, body, received, at),
            Self::Queued(body) => write(Member::Queued, body, received, at),
            Self::Dropped(body) => write(Member::Dropped, body, received, at),
            Self::CancelRequested(body) => write(Member::CancelRequested, body, received, at),
            Self::AllowedBySession(body) => write(Member::AllowedBySession, body, received, at),
            Self::ApprovalRevoked(body) => write(Member::ApprovalRevoked, body, received, at),
            Self::Note(body) => write(Member::Note, body, received, at),
            Self::Unreadable { json } => json.clone(),
        }
    }
}
