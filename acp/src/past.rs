//! The end of a conversation as text, for an agent that does not have it.

use std::collections::VecDeque;

use bma_executor_sdk::executor::{HistoryItem, Turn};
use bma_executor_sdk::{BlockText, Result};
use serde_json::json;

use crate::text::cut;

const MAX_BYTES: usize = 256 << 10;
const MAX_MESSAGE_BYTES: usize = MAX_BYTES / 8;
const MAX_TOOL_BYTES: usize = 4 << 10;

/// A page at a time, so that a history of any length fits.
pub(crate) async fn of(turn: &Turn) -> Result<Option<String>> {
    let mut pages = turn.history_pages();
    let mut past = Past::default();
    while let Some(page) = pages.next().await? {
        for item in &page {
            past.push(item);
        }
    }
    Ok(past.into_text())
}

/// An item a line. Each is JSON, so that no text can pose as another item.
#[derive(Default)]
struct Past {
    summary: Option<String>,
    lines: VecDeque<String>,
    bytes: usize,
    has_gap: bool,
}

impl Past {
    fn push(&mut self, item: &HistoryItem) {
        let line = |role: &str, text, max_bytes| json!({role: cut(text, max_bytes)}).to_string();
        let line = match item {
            HistoryItem::Summary(text) => {
                self.summary =
                    Some(line("summary of the beginning", text.clone(), MAX_MESSAGE_BYTES));
                return;
            }
            HistoryItem::User(said) => line("user", said.content.text(), MAX_MESSAGE_BYTES),
            HistoryItem::Agent(said) => line("you", said.content.text(), MAX_MESSAGE_BYTES),
            HistoryItem::ToolCall(call) => line(
                "your tool call",
                format!("{} {}", call.name, json!(call.input)),
                MAX_TOOL_BYTES,
            ),
            HistoryItem::ToolResult(result) => line(
                if result.is_error { "its error" } else { "its result" },
                result.content.text(),
                MAX_TOOL_BYTES,
            ),
            _ => return,
        };
        self.push_line(line);
    }

    fn push_line(&mut self, line: String) {
        self.bytes += line.len();
        self.lines.push_back(line);
        while self.bytes > MAX_BYTES
            && let Some(oldest) = self.lines.pop_front()
        {
            self.bytes -= oldest.len();
            self.has_gap = true;
        }
    }

    fn into_text(self) -> Option<String> {
        let gap = self.has_gap.then(|| "[Earlier items are left out.]".to_owned());
        let lines =
            Vec::from_iter(self.summary.into_iter().chain(gap).chain(self.lines)).join("\n");
        let heading =
            "This conversation began in an earlier session. Here is its record, as context only:";
        (!lines.is_empty()).then(|| {
            format!("{heading}\n{lines}\nThe record ends here. The new message follows.\n")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn text_of(lines: impl IntoIterator<Item = String>) -> Option<String> {
        let mut past = Past::default();
        past.push(&HistoryItem::Summary("They met.".to_owned()));
        lines.into_iter().for_each(|line| past.push_line(line));
        past.into_text()
    }

    #[test]
    fn a_long_past_keeps_its_summary_and_its_end_and_marks_the_gap() {
        let text =
            text_of((0..1_000).map(|number| format!("<{number}>{}", "x".repeat(1_000)))).unwrap();
        assert!(text.contains("They met.") && text.contains("left out") && text.contains("<999>"));
        assert!(!text.contains("<0>") && text.len() < MAX_BYTES + 1_000);
        assert!(!text_of(["short".to_owned()]).unwrap().contains("left out"));
        assert_eq!(Past::default().into_text(), None);
    }
}
