//! Has the model summarise a conversation.

use bma_executor_sdk::BlockText;
use bma_executor_sdk::executor::{AgentError, Compaction, HistoryItem};
use serde_json::json;

use crate::model::{self, Endpoint};
use crate::request::{BYTES_PER_TOKEN, Message, Request};

const PROMPT: &str = "Summarise this conversation for the assistant who goes on with it, and who will see \
    nothing else. Keep every fact, name, decision and result that may matter, and say what is still to be done.";

fn line(item: &HistoryItem) -> String {
    match item {
        HistoryItem::Summary(text) => format!("Summary of what came before: {text}"),
        HistoryItem::User(said) => format!("User: {}", said.content.text()),
        HistoryItem::Agent(said) => format!("Assistant: {}", said.content.text()),
        HistoryItem::ToolCall(call) => format!("Tool call: {} {}", call.name, json!(call.input)),
        HistoryItem::ToolResult(result) if result.is_error => {
            format!("Tool error: {}", result.content.text())
        }
        HistoryItem::ToolResult(result) => format!("Tool result: {}", result.content.text()),
        _ => String::new(),
    }
}

/// A conversation of over `max_tokens` goes in pieces, each with the summary of those before it.
pub(crate) async fn write(
    compaction: &Compaction,
    http: &reqwest::Client,
    endpoint: &Endpoint,
    model: &str,
    max_tokens: usize,
) -> Result<String, AgentError> {
    let mut lines = compaction.history().iter().map(line).peekable();
    let mut summary = String::new();
    while let Some(first) = lines.next() {
        let mut piece = if summary.is_empty() {
            first
        } else {
            format!("{}\n\n{first}", line(&HistoryItem::Summary(summary)))
        };
        while let Some(next) =
            lines.next_if(|next| (piece.len() + next.len()) / BYTES_PER_TOKEN <= max_tokens)
        {
            piece.extend(["\n\n", &next]);
        }
        let request = Request::new(model, PROMPT, &[Message::user(piece, Vec::new())], &[]);
        let (text, tokens) = model::ask_quietly(http, endpoint, &request).await?;
        if let Some(tokens) = tokens {
            compaction.report_usage(model, tokens);
        }
        summary = text;
    }
    Ok(summary)
}
