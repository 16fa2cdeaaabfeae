//! What a session's log holds, and its stored form: `{"<kind>": <params as received>, "at": <µs>}`.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::SystemTime;

use serde::{Deserialize, Serialize, Serializer};
use serde_json::value::RawValue;

use crate::error::Result;
use crate::events::failure_events;
use crate::json::to_json;
use crate::protocol::types::{
    AgentCustomToolResultParams, AgentErrorCode, AgentEvent, InteractionCancelParams,
    InteractionRequestParams, InteractionResponseParams, SessionEndedParams, StopReasonType,
    TurnInputParams, TurnOutcome,
};
use crate::support::{decode, from_micros, new_id, require, require_ids, timestamp};

/// One item of a session's log. As JSON it is
/// `{"position": 0, "stored_at": "<RFC 3339>" or null, "type": "turn_started", "data": {…}}`.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Entry {
    /// Its place in the log. Positions start at 0, have no gaps, and start over only after a delete.
    pub position: u64,
    /// By the clock of the process that stored it. Entries of release 0.1 have none.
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
    /// The conversation ended. A later turn begins a new one.
    SessionClosed(Arc<SessionEndedParams>),
    /// The JSON of an entry that this release cannot read.
    #[non_exhaustive]
    Unreadable {
        /// The entry as the store has it.
        json: Arc<str>,
    },
}

/// The start of a turn.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct StartedTurn {
    /// The turn.
    pub turn_id: String,
    /// Who runs it.
    pub executor_id: String,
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

/// An entry as a store has it.
fn stored_form(kind: &str, body: &str, time: u64) -> Arc<str> {
    ["{\"", kind, "\":", body, ",\"at\":", itoa::Buffer::new().format(time), "}"].concat().into()
}

/// The kind, body and time of an entry that is as [`stored_form`] or release 0.1 wrote it.
fn parts(json: &str) -> Option<(&str, &str, Option<u64>)> {
    let (kind, rest) = json.strip_prefix("{\"")?.strip_suffix('}')?.split_once("\":")?;
    let before_time = rest.trim_end_matches(|letter: char| letter.is_ascii_digit());
    let body = before_time.strip_suffix(",\"at\":").unwrap_or(rest);
    Some((kind, body, rest[before_time.len()..].parse().ok()))
}

impl Entry {
    pub(crate) fn from_json(position: u64, json: &Arc<str>) -> Self {
        let stored_at = parts(json).and_then(|(_, _, time)| time).map(from_micros);
        Self { position, stored_at, record: Record::from_json(json) }
    }

    /// The event, if this is a [`Record::Event`].
    #[must_use]
    pub fn event(&self) -> Option<&AgentEvent> {
        match &self.record {
            Record::Event(stored) => Some(&stored.event),
            _ => None,
        }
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
        let (kind, body, _) =
            parts(json).filter(|(kind, ..)| matches!(*kind, "event" | "late_event"))?;
        Some(Self { is_late: kind != "event", ..serde_json::from_str(body).ok()? })
    }
}

/// An event from the wire, with its JSON, since it is stored as it came.
pub(crate) struct Received {
    stored: Arc<StoredEvent>,
    json: Box<str>,
}

impl Received {
    pub(crate) fn parse(params: &str) -> Result<Self> {
        let mut stored: StoredEvent = decode(params)?;
        stored.idempotency_key.take_if(|key| key.is_empty());
        require_ids([&stored.session_id, &stored.turn_id, &stored.event_id])?;
        let key_bytes = stored.idempotency_key.as_ref().map_or(0, String::len);
        require(key_bytes <= 800, "idempotency_key has at most 200 characters")?;
        require(stored.sequence >= Some(1), "sequence starts at 1")?;
        require(AgentEvent::known_tags().contains(&stored.event.tag()), "that is no agent event")?;
        Ok(Self { stored: stored.into(), json: params.into() })
    }

    pub(crate) fn stored(&self) -> &Arc<StoredEvent> {
        &self.stored
    }

    pub(crate) fn json(&self) -> &str {
        &self.json
    }
}

impl StoredEvent {
    /// What the harness writes to end a turn that its executor cannot.
    pub(crate) fn of_lost_turn(session_id: &str, turn_id: &str, why: &str) -> [Self; 2] {
        let code = AgentErrorCode::AgentUnavailable;
        failure_events(code.as_str(), why, StopReasonType::EndTurn).map(|event| {
            let (session_id, turn_id, event_id) =
                (session_id.into(), turn_id.into(), new_id("evt"));
            Self { session_id, turn_id, event_id, sequence: None, event, idempotency_key: None }
        })
    }

    /// What tells it from a repeat.
    pub(crate) fn key(&self, epoch: u64) -> String {
        match &self.idempotency_key {
            Some(key) => ["key:", key].concat(),
            None => format!("event:{epoch}:{}", self.event_id),
        }
    }
}

/// Writes each kind's stored name once, for both directions.
macro_rules! stored_names {
    ($($variant:ident = $name:literal,)*) => {
        impl Record {
            /// Reads an entry as a [`Store`](crate::harness::store::Store) sees it.
            #[must_use]
            pub fn from_json(json: &Arc<str>) -> Self {
                type Outer<'a> = std::collections::BTreeMap<&'a str, &'a RawValue>;
                // In two steps, so that the wrapping does not count towards the nesting limit.
                let read = |(name, body): (&str, &str)| match name {
                    $($name => serde_json::from_str(body).ok().map(Self::$variant),)*
                    _ => None,
                };
                let record = parts(json).and_then(|(name, body, _)| read((name, body))).or_else(|| {
                    let outer = serde_json::from_str::<Outer<'_>>(json).ok()?;
                    outer.into_iter().find_map(|(name, body)| read((name, body.get())))
                });
                record.unwrap_or_else(|| Self::Unreadable { json: json.clone() })
            }

            /// `received` is the body as the peer wrote it, if it did.
            pub(crate) fn to_json(&self, received: Option<&str>, time: u64) -> Arc<str> {
                match (self, received) {
                    $((Self::$variant(_), Some(body)) => stored_form($name, body, time),
                    (Self::$variant(body), None) => stored_form($name, &to_json(body), time),)*
                    (Self::Unreadable { json }, _) => json.clone(),
                }
            }
        }
    };
}

stored_names! {
    TurnStarted = "turn_started",
    Input = "input",
    Event = "event",
    LateEvent = "late_event",
    Interaction = "interaction",
    InteractionAnswered = "interaction_answered",
    InteractionCanceled = "interaction_canceled",
    CustomToolResult = "custom_tool_result",
    SessionClosed = "session_closed",
}
