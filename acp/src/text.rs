//! The agent's content as text, and a conversation as text for the agent.

use agent_client_protocol::v1::schema::{ContentBlock, Plan, PlanEntryStatus, ToolCallContent};
use bma_executor_sdk::BlockText;
use bma_executor_sdk::executor::HistoryItem;

/// Of one event's text. Escaping can make it six times as long, and an event has 16 MiB.
pub(crate) const MAX_TEXT_BYTES: usize = 1 << 20;
const MAX_PAST_BYTES: usize = 256 << 10;
const MAX_PAST_TOOL_BYTES: usize = 4 << 10;

/// For a terminal or a log.
pub(crate) fn printable(text: &str) -> String {
    text.chars()
        .map(|it| if it.is_control() { it.escape_default().to_string() } else { it.into() })
        .collect()
}

/// Splits `text` between two characters, so that the first part is as long as `max_bytes` allows.
pub(crate) fn split_within(text: &str, max_bytes: usize) -> (&str, &str) {
    let end = (0..=max_bytes).rfind(|at| text.is_char_boundary(*at));
    text.split_at(end.unwrap_or_default())
}

pub(crate) fn cut(mut text: String, max_bytes: usize) -> String {
    if text.len() > max_bytes {
        let end = split_within(&text, max_bytes).0.len();
        text = format!("{}\n[{} more bytes left out]", &text[..end], text.len() - end);
    }
    text
}

pub(crate) fn of_block(block: ContentBlock) -> String {
    match block {
        ContentBlock::Text(text) => text.text,
        ContentBlock::Image(image) => format!("[left out: {}]", image.mime_type),
        ContentBlock::Audio(audio) => format!("[left out: {}]", audio.mime_type),
        ContentBlock::ResourceLink(link) => format!("[{}]", link.uri),
        _ => "[left out: a resource]".to_owned(),
    }
}

pub(crate) fn of_tool_content(content: Vec<ToolCallContent>) -> String {
    let marked = |mark: char, text: &str| {
        text.lines().map(|line| format!("\n{mark}{line}")).collect::<String>()
    };
    let parts = content.into_iter().map(|part| match part {
        ToolCallContent::Content(content) => of_block(content.content),
        ToolCallContent::Diff(diff) => {
            let old = marked('-', diff.old_text.as_deref().unwrap_or_default());
            format!("{}{old}{}", diff.path.display(), marked('+', &diff.new_text))
        }
        _ => "[left out: a terminal]".to_owned(),
    });
    cut(parts.collect::<Vec<_>>().join("\n"), MAX_TEXT_BYTES)
}

pub(crate) fn of_plan(plan: &Plan) -> String {
    let steps = plan.entries.iter().map(|step| match step.status {
        PlanEntryStatus::Completed => format!("[x] {}", step.content),
        PlanEntryStatus::InProgress => format!("[~] {}", step.content),
        _ => format!("[ ] {}", step.content),
    });
    cut(steps.collect::<Vec<_>>().join("\n"), MAX_TEXT_BYTES)
}

/// The latest part of it, an item a line. Each is JSON, so that no text can pose as another item.
pub(crate) fn of_history(history: &[HistoryItem]) -> Option<String> {
    let line = |item: &HistoryItem| {
        let (role, text, max_bytes) = match item {
            HistoryItem::User(said) => ("user", said.content.text(), MAX_PAST_BYTES / 8),
            HistoryItem::Agent(said) => ("you", said.content.text(), MAX_PAST_BYTES / 8),
            HistoryItem::ToolCall(call) => (
                "your tool call",
                format!("{} {}", call.name, serde_json::json!(call.input)),
                MAX_PAST_TOOL_BYTES,
            ),
            HistoryItem::ToolResult(result) if result.is_error => {
                ("its error", result.content.text(), MAX_PAST_TOOL_BYTES)
            }
            HistoryItem::ToolResult(result) => {
                ("its result", result.content.text(), MAX_PAST_TOOL_BYTES)
            }
            _ => return None,
        };
        Some(serde_json::json!({role: cut(text, max_bytes)}).to_string())
    };
    let mut lines = Vec::new();
    let mut bytes = 0;
    for line in history.iter().rev().filter_map(line) {
        bytes += line.len();
        if bytes > MAX_PAST_BYTES {
            lines.push("[The beginning is left out.]".to_owned());
            break;
        }
        lines.push(line);
    }
    lines.reverse();
    let heading =
        "This conversation began in an earlier session. Here is its record, as context only:";
    (!lines.is_empty()).then(|| {
        format!("{heading}\n{}\nThe record ends here. The new message follows.\n", lines.join("\n"))
    })
}
