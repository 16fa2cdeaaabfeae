//! The rules of `session.history`: who may ask, and what a page holds.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use serde_json::value::RawValue;

use super::draft::Draft;
use super::entry::{Record, UnreadEvent};
use super::state::{Caller, Ledger};
use crate::error::{Error, Result};
use crate::events::{EVICTED, LEASE_EXPIRED};
use crate::json::Piece::{Json, Number, Text};
use crate::json::{Pieces, WriteJson, to_json};
use crate::protocol::types::{
    JsonRpcError, JsonRpcErrorCode as Code, JsonRpcErrorData, SessionHistoryEventType as Kind,
    SessionHistoryParams,
};
use crate::support::require;

const MAX_EVENTS: usize = 500;
const MAX_BYTES: usize = 512 << 10;

/// A `SessionHistoryResult`, written as it fills.
pub(crate) struct Page<'a> {
    turn_id: &'a str,
    /// The positions that it may draw on.
    range: Range<u64>,
    /// Where the turn begins, if it is in the log yet.
    turn_start: Option<u64>,
    room: usize,
    events: Vec<u8>,
    has_more: bool,
}

fn refused(code: Code, message: &str, reason: &str) -> Error {
    JsonRpcError::new(code, message).with_data(JsonRpcErrorData::new().with_reason(reason)).into()
}

impl<'a> Page<'a> {
    /// An empty page, if the caller runs that turn. A start that is unanswered stays so.
    pub(crate) fn open(
        params: &'a SessionHistoryParams,
        caller: Caller<'_>,
        ledger: &mut Ledger,
        draft: &mut Draft<'_>,
    ) -> Result<Self> {
        let (turn_id, after) = (&params.turn_id, params.after.unwrap_or(0));
        let room = params.limit.map_or(MAX_EVENTS, |limit| limit.try_into().unwrap_or(0));
        require(after >= 0, "after starts at 0")?;
        require((1..=MAX_EVENTS).contains(&room), "limit is from 1 to 500")?;
        match ledger.owner() {
            None => return Err(refused(Code::NOT_FOUND, "no such session", "session_not_found")),
            Some(owner) if owner == caller.executor_id => ledger.attach(caller, draft)?,
            Some(_) => {
                return Err(refused(Code::FORBIDDEN, "another executor runs it", "forbidden"));
            }
        }
        if !ledger.turns().is_open(turn_id) {
            return Err(refused(Code::SESSION_NOT_ACTIVE, "the turn is not open", "turn_inactive"));
        }
        // An entry's `bma_sequence` is its position plus one.
        let range = after.unsigned_abs()..draft.next_position();
        let turn_start = draft.position_of(ledger.turn_key(turn_id));
        Ok(Self { turn_id, range, turn_start, room, events: Vec::new(), has_more: false })
    }

    /// The positions to read, in a history that begins at `start`.
    pub(crate) fn positions(&self, start: u64) -> Range<u64> {
        self.range.start.max(start)..self.range.end
    }

    /// Takes the log's next entry, and breaks once the page is complete.
    pub(crate) fn take(&mut self, position: u64, json: &Arc<str>) -> ControlFlow<()> {
        // The last events of the turn before can reach the log after this one's start.
        let has_begun = self.turn_start.is_some_and(|start| position > start);
        let item = match UnreadEvent::from_json(json) {
            Some(event) if has_begun && event.turn_id == self.turn_id => {
                return ControlFlow::Break(());
            }
            Some(UnreadEvent { event_id, event, .. }) => {
                untagged(event.get()).map(|(kind, payload)| (kind, event_id, payload))
            }
            None => match Record::from_json(json) {
                Record::TurnStarted(_) if has_begun => return ControlFlow::Break(()),
                record => of_the_user(&record).filter(|_| !has_begun),
            },
        };
        let Some((kind, id, members)) = item else { return ControlFlow::Continue(()) };
        let is_first = self.events.is_empty();
        if self.room == 0 || !is_first && self.events.len() + members.len() > MAX_BYTES {
            self.has_more = true;
            return ControlFlow::Break(());
        }
        self.room -= 1;
        Pieces([
            Json(if is_first { r#"{"bma_sequence":"# } else { r#",{"bma_sequence":"# }),
            Number(position.cast_signed() + 1),
            Json(r#","id":"#),
            Text(&id),
            Json(r#","type":"#),
            Text(kind.as_str()),
            Json(r#","payload":"#),
            Json(&members),
            Json("}"),
        ])
        .write_json(&mut self.events);
        ControlFlow::Continue(())
    }
}

impl WriteJson for Page<'_> {
    fn write_json(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(br#"{"events":["#);
        out.extend_from_slice(&self.events);
        out.extend_from_slice(format!(r#"],"has_more":{}}}"#, self.has_more).as_bytes());
    }
}

/// An event's type and its other members, if the history has events of that type.
fn untagged(event: &str) -> Option<(Kind, String)> {
    let with_the_tag_first = || {
        let (tag, members) = event.strip_prefix(r#"{"type":""#)?.split_once(r#"","#)?;
        (!tag.contains(['"', '\\'])).then(|| (tag.into(), ["{", members].concat()))
    };
    let in_any_order = || {
        let mut members: BTreeMap<String, &RawValue> = serde_json::from_str(event).ok()?;
        Some((serde_json::from_str(members.remove("type")?.get()).ok()?, to_json(&members)))
    };
    with_the_tag_first().or_else(in_any_order).filter(|(kind, _)| Kind::known().contains(kind))
}

/// The type, id and payload of what the user's side has sent.
fn of_the_user(record: &Record) -> Option<(Kind, Cow<'static, str>, String)> {
    match record {
        Record::Input(input) => {
            let payload = format!(r#"{{"content":{}}}"#, to_json(&input.input));
            Some((Kind::UserMessage, input.input_id.clone().into(), payload))
        }
        Record::CustomToolResult(result) => {
            let payload = serde_json::json!({"custom_tool_use_id": result.tool_use_id,
                "content": result.content, "is_error": result.is_error == Some(true)});
            let id = format!("{}_result", result.tool_use_id);
            Some((Kind::UserCustomToolResult, id.into(), payload.to_string()))
        }
        _ => None,
    }
}

/// For a log whose ledger does not say. An executor gives these reasons when nobody asked it.
pub(crate) fn is_an_asked_close(record: &Record) -> bool {
    let is_asked = |reason: &str| reason != EVICTED && reason != LEASE_EXPIRED;
    matches!(record, Record::SessionClosed(closed) if is_asked(&closed.reason))
}

#[test]
fn an_event_loses_its_tag_however_it_is_written() {
    for event in [
        r#"{"type":"agent.message","content":[]}"#,
        r#"{ "content": [], "type": "agent.message" }"#,
        r#"{"type":"agent\u002emessage","content":[]}"#,
    ] {
        assert_eq!(untagged(event), Some((Kind::AgentMessage, r#"{"content":[]}"#.into())));
    }
    assert_eq!(untagged(r#"{"type":"agent.thinking","content":[]}"#), None);
}
