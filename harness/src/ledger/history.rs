//! The rules of `session.history`: who may ask, and what a page holds.

use std::collections::BTreeMap;
use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use bma_executor_protocol::types::{
    InteractionOutcome, JsonRpcErrorCode as Code, SessionHistoryEventType as Kind,
    SessionHistoryParams,
};
use bma_executor_rpc::events::is_unasked_end;
use bma_executor_rpc::json::require;
use bma_executor_rpc::{Error, ErrorExt, Result};
use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};

use super::draft::Draft;
use super::entry::{Record, UnreadEvent};
use super::owner::Caller;
use super::reports;
use super::state::Ledger;

const MAX_EVENTS: usize = 500;
const MAX_BYTES: usize = 512 << 10;
/// How many entries past a full page are read, to learn how the approvals of its calls came out.
const LOOK_AHEAD: usize = 64;

type Payload = BTreeMap<String, Box<RawValue>>;

/// A `SessionHistoryResult` whose payloads pass through unread.
#[derive(Default, Serialize)]
pub(crate) struct Page {
    events: Vec<PageEvent>,
    has_more: bool,
}

#[derive(Serialize)]
struct PageEvent {
    /// The entry's position plus one.
    bma_sequence: u64,
    id: String,
    #[serde(rename = "type")]
    kind: Kind,
    payload: Payload,
}

/// Fills a page from the log's entries.
pub(crate) struct PageBuilder<'a> {
    turn_id: &'a str,
    /// The positions that it may draw on.
    range: Range<u64>,
    /// Where the turn begins, if it is in the log yet.
    turn_start: Option<u64>,
    limit: usize,
    page: Page,
    bytes: usize,
    looked_ahead: usize,
    /// The page's calls that have no result so far, by id.
    open_calls: BTreeMap<String, OpenCall>,
    /// The call of each approval, by the approval's id.
    approvals: BTreeMap<String, String>,
}

struct OpenCall {
    index: usize,
    approval: Approval,
}

#[derive(PartialEq)]
enum Approval {
    Undecided,
    Given,
    Withheld,
}

impl<'a> PageBuilder<'a> {
    /// An empty page, if the caller runs that turn. A start that is unanswered stays so.
    pub(crate) fn open(
        params: &'a SessionHistoryParams,
        caller: Caller<'_>,
        ledger: &mut Ledger,
        draft: &mut Draft<'_>,
    ) -> Result<Self> {
        let after = params.after.unwrap_or(0);
        let limit = params.limit.map_or(MAX_EVENTS, |limit| limit.try_into().unwrap_or(0));
        require(after >= 0, "after starts at 0")?;
        require((1..=MAX_EVENTS).contains(&limit), "limit is from 1 to 500")?;
        reports::require_owner(caller, ledger, draft)?;
        // A compaction has no turn, and gives its own id.
        if !ledger.turns().is_open(&params.turn_id)
            && !ledger.compactions().is_unsettled(&params.turn_id)
        {
            return Err(Error::refused(Code::SESSION_NOT_ACTIVE, "the turn is not open")
                .with_reason("turn_inactive"));
        }
        Ok(Self {
            turn_id: &params.turn_id,
            range: after.unsigned_abs()..draft.next_position(),
            turn_start: draft.position_of(ledger.conversation().turn_key(&params.turn_id)),
            limit,
            page: Page::default(),
            bytes: 0,
            looked_ahead: 0,
            open_calls: BTreeMap::new(),
            approvals: BTreeMap::new(),
        })
    }

    /// The positions to read, in a history that begins at `start`.
    pub(crate) fn positions(&self, start: u64) -> Range<u64> {
        self.range.start.max(start)..self.range.end
    }

    /// Takes the log's next entry, and breaks once the page is complete.
    pub(crate) fn take(&mut self, position: u64, json: &Arc<str>) -> ControlFlow<()> {
        // The last events of the turn before can reach the log after this one's start.
        let has_begun = self.turn_start.is_some_and(|start| position > start);
        let event = match UnreadEvent::from_json(json) {
            Some(event) if has_begun && event.turn_id == self.turn_id => {
                return ControlFlow::Break(());
            }
            Some(event) => of_the_agent(position, &event),
            None => match Record::from_json(json) {
                Record::TurnStarted(_) if has_begun => return ControlFlow::Break(()),
                record => {
                    self.follow_approvals(&record);
                    of_the_user(position, &record).filter(|_| !has_begun)
                }
            },
        };
        if let Some(event) = event {
            self.add(event);
        }
        if !self.page.has_more {
            return ControlFlow::Continue(());
        }
        self.looked_ahead += 1;
        if self.open_calls.is_empty() || self.looked_ahead > LOOK_AHEAD {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    }

    fn add(&mut self, event: PageEvent) {
        if event.kind == Kind::AgentToolResult
            && let Some(call_id) = text_of(&event.payload, "tool_use_id")
        {
            self.open_calls.remove(&call_id);
        }
        let index = self.page.events.len();
        self.bytes +=
            event.payload.iter().map(|(name, value)| name.len() + value.get().len()).sum::<usize>()
                + event.id.len();
        self.page.has_more |= index == self.limit || (index > 0 && self.bytes > MAX_BYTES);
        if self.page.has_more {
            return;
        }
        if event.kind == Kind::AgentToolUse {
            self.open_calls
                .insert(event.id.clone(), OpenCall { index, approval: Approval::Undecided });
        }
        self.page.events.push(event);
    }

    fn follow_approvals(&mut self, record: &Record) {
        let (id, is_allowed) = match record {
            Record::Interaction(request) | Record::AllowedBySession(request) => {
                if let Some(call_id) = &request.tool_use_id {
                    self.approvals.insert(request.interaction_id.clone(), call_id.clone());
                }
                return;
            }
            Record::InteractionAnswered(answer) => {
                (&answer.interaction_id, answer.outcome == InteractionOutcome::Allow)
            }
            Record::InteractionCanceled(cancel) => (&cancel.interaction_id, false),
            _ => return,
        };
        let call = self.approvals.get(id).and_then(|call_id| self.open_calls.get_mut(call_id));
        if let Some(call) = call.filter(|call| call.approval != Approval::Given) {
            call.approval = if is_allowed { Approval::Given } else { Approval::Withheld };
        }
    }

    /// Marks the calls that have no result and were never allowed, with a member of our own.
    pub(crate) fn finish(mut self) -> Page {
        for call in self.open_calls.values().filter(|call| call.approval == Approval::Withheld) {
            if let Some(event) = self.page.events.get_mut(call.index) {
                event.payload.extend([member("never_ran", &true)]);
            }
        }
        self.page
    }
}

fn text_of(payload: &Payload, name: &str) -> Option<String> {
    serde_json::from_str(payload.get(name)?.get()).ok()
}

fn member(name: &str, value: &impl Serialize) -> (String, Box<RawValue>) {
    (name.to_owned(), to_raw_value(value).unwrap_or_default())
}

/// The event without its tag, if a history has events of that type.
fn of_the_agent(position: u64, event: &UnreadEvent<'_>) -> Option<PageEvent> {
    let mut payload: Payload = serde_json::from_str(event.event.get()).ok()?;
    let kind: Kind = serde_json::from_str(payload.remove("type")?.get()).ok()?;
    // What was said too late is no part of the conversation, but a call's real result is.
    let is_result = matches!(kind, Kind::AgentToolResult | Kind::AgentMcpToolResult);
    let is_wanted = Kind::known().contains(&kind) && (is_result || !event.is_late);
    is_wanted.then(|| PageEvent {
        bma_sequence: position + 1,
        id: event.event_id.to_string(),
        kind,
        payload,
    })
}

fn of_the_user(position: u64, record: &Record) -> Option<PageEvent> {
    let bma_sequence = position + 1;
    match record {
        Record::Input(input) => Some(PageEvent {
            bma_sequence,
            id: input.input_id.clone(),
            kind: Kind::UserMessage,
            payload: [member("content", &input.input)].into(),
        }),
        Record::CustomToolResult(result) => Some(PageEvent {
            bma_sequence,
            id: format!("{}_result", result.tool_use_id),
            kind: Kind::UserCustomToolResult,
            payload: [
                member("custom_tool_use_id", &result.tool_use_id),
                member("content", &result.content),
                member("is_error", &(result.is_error == Some(true))),
            ]
            .into(),
        }),
        _ => None,
    }
}

/// For a log whose ledger does not say.
pub(crate) fn is_an_asked_close(record: &Record) -> bool {
    matches!(record, Record::SessionClosed(closed) if !is_unasked_end(&closed.reason))
}
