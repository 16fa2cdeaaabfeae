//! The items of an earlier conversation, and how they are mended so that a model accepts them.

use std::collections::{BTreeMap, VecDeque};

use bma_executor_rpc::events::{NEVER_RAN, OUTCOME_UNKNOWN, text_content};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::protocol::types::{
    AgentCustomToolResultParams, AgentInputBlock, AgentInputBlockType, AgentMcpToolResultEvent,
    AgentToolResultEvent, ContentBlock, ContentBlockType, SessionHistoryEventType as Kind,
};

/// One step of the conversation before a turn.
///
/// Each call is followed by its result before the next message, so what was said while it ran comes
/// after that. All `content` is text: a block of another kind is replaced by a note such as
/// `[file "cat.png"]`, and a message has its file blocks in `files`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum HistoryItem {
    /// What stands for the conversation up to its latest [compaction](crate::executor::Compactor). It comes
    /// first, and only to an agent that compacts.
    Summary(String),
    /// What the user said.
    User(PastMessage),
    /// What the agent said. Its thinking is not kept.
    Agent(PastMessage),
    /// A call of one of the agent's tools, the application's or an MCP server's.
    ToolCall(PastToolCall),
    /// How a call came out. One that has no result in the log gets a failed one, which says whether it
    /// never ran or its outcome is unknown.
    ToolResult(PastToolResult),
}

/// A message in the history.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct PastMessage {
    /// Its id in the harness's log.
    pub id: String,
    /// Its text blocks.
    pub content: Vec<ContentBlock>,
    /// Its `file` blocks, whose bytes [`Turn::file`](crate::executor::Turn::file) gives.
    pub files: Vec<AgentInputBlock>,
}

impl PastMessage {
    fn new(id: String, blocks: Option<Vec<AgentInputBlock>>) -> Self {
        let files =
            blocks.iter().flatten().filter(|block| block.type_ == AgentInputBlockType::File);
        Self { id, files: files.cloned().collect(), content: as_text(blocks) }
    }
}

/// A tool call in the history.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct PastToolCall {
    /// What its result names.
    pub id: String,
    /// The type of its event, which tells whose tool it is.
    pub event_type: Kind,
    /// The tool.
    pub name: String,
    /// The MCP server that has the tool, if one does.
    pub mcp_server_name: Option<String>,
    /// The arguments.
    pub input: Map<String, Value>,
}

/// A tool's result, in the history or from a call that has just run.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct PastToolResult {
    /// The id of its call.
    pub call_id: String,
    /// The type of its event.
    pub event_type: Kind,
    /// Its text blocks.
    pub content: Vec<ContentBlock>,
    /// Whether the call failed.
    pub is_error: bool,
}

impl PastToolResult {
    pub(crate) fn of_event(result: &AgentToolResultEvent) -> Self {
        Self {
            call_id: result.tool_use_id.clone(),
            event_type: Kind::AgentToolResult,
            content: result.content.clone().unwrap_or_default(),
            is_error: result.is_error == Some(true),
        }
    }

    pub(crate) fn of_mcp_event(result: &AgentMcpToolResultEvent) -> Self {
        Self {
            call_id: result.mcp_tool_use_id.clone(),
            event_type: Kind::AgentMcpToolResult,
            content: result.content.clone().unwrap_or_default(),
            is_error: result.is_error == Some(true),
        }
    }

    pub(crate) fn of_custom_tool(result: &AgentCustomToolResultParams) -> Self {
        Self {
            call_id: result.tool_use_id.clone(),
            event_type: Kind::UserCustomToolResult,
            content: result.content.clone(),
            is_error: result.is_error == Some(true),
        }
    }
}

/// The members of all kinds of payload. Those of input and of content blocks overlap as needed.
#[derive(Deserialize)]
pub(crate) struct Payload {
    content: Option<Vec<AgentInputBlock>>,
    name: Option<String>,
    mcp_server_name: Option<String>,
    input: Option<Map<String, Value>>,
    tool_use_id: Option<String>,
    custom_tool_use_id: Option<String>,
    mcp_tool_use_id: Option<String>,
    is_error: Option<bool>,
    /// Our harness sets it on a call whose approval was never given.
    never_ran: Option<bool>,
}

impl Payload {
    pub(crate) fn blocks(&mut self) -> &mut Vec<AgentInputBlock> {
        self.content.get_or_insert_default()
    }
}

fn as_text(blocks: Option<Vec<AgentInputBlock>>) -> Vec<ContentBlock> {
    let text = |block: AgentInputBlock| match (block.type_, block.text, block.name) {
        (kind, text, _) if kind.as_str() == ContentBlockType::Text.as_str() => {
            text.unwrap_or_default()
        }
        (AgentInputBlockType::File, _, Some(name)) => format!("[file {name:?}]"),
        (AgentInputBlockType::File, ..) => "[file]".to_owned(),
        (kind, _, Some(name)) => format!("[left out: {kind} {name:?}]"),
        (kind, ..) => format!("[left out: {kind}]"),
    };
    let blocks = blocks.into_iter().flatten();
    blocks.map(|block| ContentBlock::new(ContentBlockType::Text).with_text(text(block))).collect()
}

/// Of a history that is held whole, and of what is held back while a call's result may yet come.
pub(crate) const MAX_HISTORY_BYTES: usize = 64 << 20;

/// Takes a history's events in order, across its pages.
///
/// A message that comes while calls are open leaves a slot for each one's result ahead of itself.
/// Nothing behind an empty slot is given out.
#[derive(Debug, Default)]
pub(crate) struct Mender {
    /// By id.
    open_calls: BTreeMap<String, OpenCall>,
    /// Those of them that have no slot yet, the oldest first.
    calls_without_slot: Vec<String>,
    slots: VecDeque<Slot>,
    /// How many slots have been given out.
    first_slot: usize,
    held_bytes: usize,
}

#[derive(Debug)]
enum Slot {
    Filled(HistoryItem),
    ForResultOf(String),
}

#[derive(Debug)]
struct OpenCall {
    result_type: Kind,
    never_ran: bool,
    slot: Option<usize>,
}

impl Mender {
    pub(crate) fn add_summary(&mut self, text: String) {
        self.push(HistoryItem::Summary(text));
    }

    pub(crate) fn has_open_calls(&self) -> bool {
        !self.open_calls.is_empty()
    }

    /// Passes over an event of a type that no history has today.
    pub(crate) fn add(&mut self, id: String, event_type: Kind, payload: Payload) {
        match event_type {
            Kind::UserMessage => {
                self.leave_slots();
                self.push(HistoryItem::User(PastMessage::new(id, payload.content)));
            }
            Kind::AgentMessage => {
                self.leave_slots();
                self.push(HistoryItem::Agent(PastMessage::new(id, payload.content)));
            }
            Kind::AgentToolUse | Kind::AgentCustomToolUse | Kind::AgentMcpToolUse => {
                self.add_call(id, event_type, payload)
            }
            Kind::AgentToolResult | Kind::UserCustomToolResult | Kind::AgentMcpToolResult => {
                let ids =
                    [payload.tool_use_id, payload.custom_tool_use_id, payload.mcp_tool_use_id];
                if let Some(call_id) =
                    ids.into_iter().flatten().find(|id| self.open_calls.contains_key(id))
                {
                    let content = as_text(payload.content);
                    let is_error = payload.is_error == Some(true);
                    self.add_result(PastToolResult { call_id, event_type, content, is_error });
                }
            }
            _ => {}
        }
    }

    fn add_call(&mut self, id: String, event_type: Kind, payload: Payload) {
        match self.open_calls.get(&id) {
            Some(OpenCall { slot: None, .. }) => return,
            // An agent that has restarted can use an id again.
            Some(_) => self.make_up_result(&id),
            None => {}
        }
        let is_mcp = event_type == Kind::AgentMcpToolUse;
        let call = OpenCall {
            result_type: if is_mcp { Kind::AgentMcpToolResult } else { Kind::AgentToolResult },
            never_ran: payload.never_ran == Some(true),
            slot: None,
        };
        self.open_calls.insert(id.clone(), call);
        self.calls_without_slot.push(id.clone());
        self.push(HistoryItem::ToolCall(PastToolCall {
            id,
            event_type,
            name: payload.name.unwrap_or_default(),
            mcp_server_name: payload.mcp_server_name,
            input: payload.input.unwrap_or_default(),
        }));
    }

    fn add_result(&mut self, result: PastToolResult) {
        let slot = self.open_calls.remove(&result.call_id).and_then(|call| call.slot);
        let item = HistoryItem::ToolResult(result);
        match slot.and_then(|number| self.slots.get_mut(number - self.first_slot)) {
            Some(slot) => {
                self.held_bytes += item.weight();
                *slot = Slot::Filled(item);
            }
            None => self.push(item),
        }
    }

    fn make_up_result(&mut self, call_id: &str) {
        let Some(call) = self.open_calls.get(call_id) else { return };
        self.add_result(PastToolResult {
            call_id: call_id.to_owned(),
            event_type: call.result_type.clone(),
            content: text_content(if call.never_ran { NEVER_RAN } else { OUTCOME_UNKNOWN }),
            is_error: true,
        });
    }

    fn push(&mut self, item: HistoryItem) {
        self.held_bytes += item.weight();
        self.slots.push_back(Slot::Filled(item));
    }

    fn leave_slots(&mut self) {
        for id in std::mem::take(&mut self.calls_without_slot) {
            if let Some(call) = self.open_calls.get_mut(&id).filter(|call| call.slot.is_none()) {
                call.slot = Some(self.first_slot + self.slots.len());
                self.slots.push_back(Slot::ForResultOf(id));
            }
        }
    }

    /// After the last event: no real result will come now.
    pub(crate) fn finish(&mut self) {
        self.leave_slots();
        for id in Vec::from_iter(self.open_calls.keys().cloned()) {
            self.make_up_result(&id);
        }
    }

    /// The items that are ready.
    pub(crate) fn take_items(&mut self) -> Vec<HistoryItem> {
        let mut items = Vec::new();
        while let Some(slot) = self.slots.pop_front() {
            match slot {
                Slot::Filled(item) => {
                    self.first_slot += 1;
                    self.held_bytes -= item.weight();
                    items.push(item);
                }
                Slot::ForResultOf(id) => {
                    self.slots.push_front(Slot::ForResultOf(id.clone()));
                    if self.held_bytes <= MAX_HISTORY_BYTES {
                        break;
                    }
                    self.make_up_result(&id);
                }
            }
        }
        items
    }
}

impl HistoryItem {
    /// About what it takes in memory.
    pub(crate) fn weight(&self) -> usize {
        let text = |blocks: &[ContentBlock]| {
            blocks.iter().map(|block| block.text.as_ref().map_or(0, String::len)).sum::<usize>()
        };
        256 + match self {
            Self::Summary(text) => text.len(),
            Self::User(message) | Self::Agent(message) => {
                text(&message.content) + 512 * message.files.len()
            }
            Self::ToolCall(call) => bma_executor_rpc::json::to_json(&call.input).len(),
            Self::ToolResult(result) => text(&result.content),
        }
    }
}

#[test]
fn each_call_gets_its_own_result_before_the_next_message_on_whichever_page_that_is() {
    use serde_json::json;

    use crate::BlockText;

    let said = |text| json!([{"type": "text", "text": text}]);
    let mut mender = Mender::default();
    let mut items = Vec::new();
    for (id, kind, payload) in [
        ("b", Kind::AgentMcpToolUse, json!({})),
        ("a", Kind::AgentToolUse, json!({})),
        ("n", Kind::AgentToolUse, json!({"never_ran": true})),
        ("c", Kind::AgentCustomToolUse, json!({})),
        (
            "-",
            Kind::UserCustomToolResult,
            json!({"custom_tool_use_id": "c", "content": said("found")}),
        ),
        ("m", Kind::UserMessage, json!({"content": [{"type": "file", "name": "cat.png"}]})),
        ("-", Kind::AgentToolResult, json!({"tool_use_id": "a", "content": said("done")})),
        ("-", Kind::AgentToolResult, json!({"tool_use_id": "no call"})),
        ("-", "agent.later".into(), json!({})),
    ] {
        mender.add(id.into(), kind, serde_json::from_value(payload).unwrap());
        items.extend(mender.take_items());
    }
    mender.finish();
    items.extend(mender.take_items());
    let lines = items.into_iter().map(|item| match item {
        HistoryItem::ToolCall(call) => call.id,
        HistoryItem::ToolResult(result) => format!("{} {}", result.call_id, result.content.text()),
        HistoryItem::User(message) | HistoryItem::Agent(message) => message.content.text(),
        HistoryItem::Summary(text) => text,
    });
    let unknown = format!("b {OUTCOME_UNKNOWN}");
    let never_ran = format!("n {NEVER_RAN}");
    let file = "[file \"cat.png\"]";
    assert_eq!(
        Vec::from_iter(lines),
        ["b", "a", "n", "c", "c found", &unknown, "a done", &never_ran, file]
    );
}
