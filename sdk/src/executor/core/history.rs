//! The items of an earlier conversation, and how they are mended so that a model accepts them.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::events::text_content;
use crate::protocol::types::{
    AgentInputBlock, ContentBlock, ContentBlockType, SessionHistoryEventType as Kind,
};

/// One step of the conversation before a turn.
///
/// Each call is followed by its result before the next message. All content is text: a block of
/// another kind is replaced by a note such as `[left out: file "cat.png"]`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum HistoryItem {
    /// What the user said.
    User(PastMessage),
    /// What the agent said. Its thinking is not kept.
    Agent(PastMessage),
    /// A call of one of the agent's tools, the application's or an MCP server's.
    ToolCall(PastToolCall),
    /// How a call came out. One that was never answered gets a failed result.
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

/// A tool's result in the history.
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
        (kind, _, Some(name)) => format!("[left out: {kind} {name:?}]"),
        (kind, ..) => format!("[left out: {kind}]"),
    };
    let blocks = blocks.into_iter().flatten();
    blocks.map(|block| ContentBlock::new(ContentBlockType::Text).with_text(text(block))).collect()
}

/// Takes a history's events in order, across its pages.
#[derive(Debug, Default)]
pub(crate) struct Mender {
    /// By id, each with its rank and the type of its result.
    open_calls: BTreeMap<String, (u64, Kind)>,
    calls: u64,
    items: Vec<HistoryItem>,
}

impl Mender {
    /// Passes over an event of a type that no history has today.
    pub(crate) fn add(&mut self, id: String, event_type: Kind, payload: Payload) {
        let Payload { content, name, mcp_server_name, input, .. } = payload;
        let item = match event_type {
            Kind::UserMessage | Kind::AgentMessage => {
                self.fail_open_calls();
                let by = if event_type == Kind::UserMessage {
                    HistoryItem::User
                } else {
                    HistoryItem::Agent
                };
                by(PastMessage { id, content: as_text(content) })
            }
            Kind::AgentToolUse | Kind::AgentCustomToolUse | Kind::AgentMcpToolUse => {
                let is_mcp = event_type == Kind::AgentMcpToolUse;
                let result = if is_mcp { Kind::AgentMcpToolResult } else { Kind::AgentToolResult };
                self.calls += 1;
                if self.open_calls.insert(id.clone(), (self.calls, result)).is_some() {
                    return;
                }
                let (name, input) = (name.unwrap_or_default(), input.unwrap_or_default());
                HistoryItem::ToolCall(PastToolCall { id, event_type, name, mcp_server_name, input })
            }
            Kind::AgentToolResult | Kind::UserCustomToolResult | Kind::AgentMcpToolResult => {
                let ids =
                    [payload.tool_use_id, payload.custom_tool_use_id, payload.mcp_tool_use_id];
                let call_id =
                    ids.into_iter().flatten().find(|id| self.open_calls.remove(id).is_some());
                let Some(call_id) = call_id else { return };
                let (content, is_error) = (as_text(content), payload.is_error == Some(true));
                HistoryItem::ToolResult(PastToolResult { call_id, event_type, content, is_error })
            }
            _ => return,
        };
        self.items.push(item);
    }

    pub(crate) fn fail_open_calls(&mut self) {
        let mut open = Vec::from_iter(std::mem::take(&mut self.open_calls));
        open.sort_unstable_by_key(|(_, (rank, _))| *rank);
        self.items.extend(open.into_iter().map(|(call_id, (_, event_type))| {
            let content = text_content("The call was interrupted, and its outcome is unknown.");
            HistoryItem::ToolResult(PastToolResult { call_id, event_type, content, is_error: true })
        }));
    }

    pub(crate) fn take_items(&mut self) -> Vec<HistoryItem> {
        std::mem::take(&mut self.items)
    }
}

impl HistoryItem {
    /// About what it takes in memory.
    pub(crate) fn weight(&self) -> usize {
        let text = |blocks: &[ContentBlock]| {
            blocks.iter().map(|block| block.text.as_ref().map_or(0, String::len)).sum::<usize>()
        };
        256 + match self {
            Self::User(message) | Self::Agent(message) => text(&message.content),
            Self::ToolCall(call) => crate::json::to_json(&call.input).len(),
            Self::ToolResult(result) => text(&result.content),
        }
    }
}

#[test]
fn each_call_gets_one_result_before_the_next_message_and_no_result_is_without_its_call() {
    use serde_json::json;
    let mut mender = Mender::default();
    for (id, kind, payload) in [
        ("b", Kind::AgentMcpToolUse, json!({})),
        ("a", Kind::AgentToolUse, json!({})),
        ("c", Kind::AgentCustomToolUse, json!({})),
        ("-", Kind::UserCustomToolResult, json!({"custom_tool_use_id": "c"})),
        ("m", Kind::UserMessage, json!({"content": [{"type": "file", "name": "cat.png"}]})),
        ("-", Kind::AgentToolResult, json!({"tool_use_id": "a"})),
        ("-", "agent.later".into(), json!({})),
    ] {
        mender.add(id.into(), kind, serde_json::from_value(payload).unwrap());
    }
    let items = mender.take_items().into_iter().map(|item| match item {
        HistoryItem::ToolCall(call) => call.id,
        HistoryItem::ToolResult(it) => format!("{} {}", it.call_id, it.is_error),
        HistoryItem::User(it) | HistoryItem::Agent(it) => crate::BlockText::text(&*it.content),
    });
    let wanted = ["b", "a", "c", "c false", "b true", "a true", "[left out: file \"cat.png\"]"];
    assert_eq!(Vec::from_iter(items), wanted);
}
