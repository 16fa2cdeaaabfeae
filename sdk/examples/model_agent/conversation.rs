//! The messages for the model: the past from the harness's history, and new input with its files.

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use bma_executor_sdk::BlockText;
use bma_executor_sdk::executor::{AgentError, HistoryItem, Turn};
use bma_executor_sdk::protocol::types::AgentInputBlock;

use crate::request::{Call, Message, call_id};
use crate::tools;

const MAX_TEXT_FILE_BYTES: usize = 256 << 10;

pub(crate) fn from_summary(summary: &str) -> Message {
    Message::user(
        format!("This summarises our conversation so far. Go on from there.\n\n{summary}"),
        Vec::new(),
    )
}

pub(crate) async fn from_history(turn: &Turn, history: &[HistoryItem]) -> Vec<Message> {
    let mut messages = Vec::new();
    for item in history {
        messages.push(match item {
            HistoryItem::Summary(summary) => from_summary(summary),
            HistoryItem::User(said) => {
                match with_files(turn, said.content.text(), &said.files).await {
                    Ok(message) => message,
                    // It has failed its own turn, or is gone, and must not fail all later ones.
                    Err(error) => {
                        Message::user(format!("{}\n\n[{error}]", said.content.text()), Vec::new())
                    }
                }
            }
            HistoryItem::Agent(said) => Message::assistant(said.content.text(), Vec::new()),
            HistoryItem::ToolCall(call) => {
                let name = match &call.mcp_server_name {
                    Some(server) => format!("mcp__{server}__{}", call.name),
                    None => call.name.clone(),
                };
                Message::assistant(
                    String::new(),
                    vec![Call::new(&call_id(&call.id), &name, &call.input)],
                )
            }
            HistoryItem::ToolResult(result) => Message::tool(
                &call_id(&result.call_id),
                tools::told(&result.content.text(), result.is_error),
            ),
            _ => continue,
        });
    }
    messages
}

/// A file that the model cannot be given fails the turn, since it would else answer blind.
pub(crate) async fn from_input(
    turn: &Turn,
    input: &[AgentInputBlock],
) -> Result<Message, AgentError> {
    with_files(turn, input.text(), input).await
}

async fn with_files(
    turn: &Turn,
    mut text: String,
    blocks: &[AgentInputBlock],
) -> Result<Message, AgentError> {
    let setting = turn.params().metadata.as_ref().and_then(|all| all.get("model_input_images"));
    let takes_images = setting.is_none_or(|setting| setting != "false");

    let mut images = Vec::new();
    for block in blocks.iter().filter(|block| block.text.is_none()) {
        let name = block.name.as_deref().unwrap_or("a file");
        let bytes = turn.file(block).await?;
        let refused = |why| AgentError::new(format!("{name:?} cannot be read: {why}"));
        match block.mime_type.as_deref().filter(|kind| kind.starts_with("image/")) {
            Some(_) if !takes_images => return Err(refused("the model takes no images")),
            Some(kind) => {
                images.push(format!("data:{kind};base64,{}", BASE64_STANDARD.encode(bytes)))
            }
            None if bytes.len() > MAX_TEXT_FILE_BYTES => return Err(refused("it is over 256 KiB")),
            None => {
                let content = String::from_utf8(bytes)
                    .map_err(|_| refused("it is no image or UTF-8 text"))?;
                text +=
                    &format!("\n\nThe file {name:?}:\n{}", content.trim_start_matches('\u{feff}'));
            }
        }
    }
    Ok(Message::user(text, images))
}
