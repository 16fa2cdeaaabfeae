//! What a harness sends, as the blocks of a prompt.

use agent_client_protocol::v1::schema::{
    AudioContent, ContentBlock, EmbeddedResource, EmbeddedResourceResource, ImageContent,
    PromptCapabilities, ResourceLink, TextResourceContents,
};
use base64::prelude::{BASE64_STANDARD, Engine};
use bma_executor_sdk::executor::{AgentError, Turn};
use bma_executor_sdk::protocol::types::{
    AgentInputBlock, AgentInputBlockType, InputSkillDocument, JsonRpcErrorCode,
};
use url::Url;

use crate::state::Shelf;

/// A larger file goes by link, since models refuse it within a prompt.
const MAX_INLINE_MEDIA_BYTES: usize = 5 << 20;
const MAX_INLINE_TEXT_BYTES: usize = 256 << 10;

pub(crate) fn check(input: &[AgentInputBlock]) -> Result<(), AgentError> {
    match input
        .iter()
        .find(|block| !matches!(block.type_, AgentInputBlockType::Text | AgentInputBlockType::File))
    {
        Some(other) => Err(AgentError::protocol(
            JsonRpcErrorCode::INVALID_PARAMS,
            format!("no {} reaches the agent", other.type_),
        )),
        None => Ok(()),
    }
}

pub(crate) fn of_skill(skill: &InputSkillDocument) -> String {
    format!("Follow the skill {:?} for this message:\n{}\n", skill.name, skill.body)
}

pub(crate) async fn blocks_of(
    turn: &Turn,
    input: &[AgentInputBlock],
    can: &PromptCapabilities,
    shelf: &Shelf,
) -> Result<Vec<ContentBlock>, AgentError> {
    check(input)?;
    let mut blocks = Vec::new();
    for block in input {
        blocks.push(match block.type_ {
            AgentInputBlockType::File => {
                of_file(block, turn.file(block).await?, can, shelf).await?
            }
            _ => block.text.clone().unwrap_or_default().into(),
        });
    }
    Ok(blocks)
}

async fn of_file(
    file: &AgentInputBlock,
    bytes: Vec<u8>,
    can: &PromptCapabilities,
    shelf: &Shelf,
) -> Result<ContentBlock, AgentError> {
    let media_type = file.mime_type.as_deref().unwrap_or("application/octet-stream").to_lowercase();
    let is_inline = |kind| media_type.starts_with(kind) && bytes.len() <= MAX_INLINE_MEDIA_BYTES;
    if can.image && is_inline("image/") {
        return Ok(ContentBlock::Image(ImageContent::new(
            BASE64_STANDARD.encode(bytes),
            media_type,
        )));
    } else if can.audio && is_inline("audio/") {
        return Ok(ContentBlock::Audio(AudioContent::new(
            BASE64_STANDARD.encode(bytes),
            media_type,
        )));
    }

    let may_embed = can.embedded_context && bytes.len() <= MAX_INLINE_TEXT_BYTES;
    let text = may_embed.then(|| String::from_utf8(bytes.clone()).ok()).flatten();
    let name = file.name.as_deref().unwrap_or("file");
    let path = shelf.store_file(file.file_id.as_deref().unwrap_or_default(), name, bytes).await?;
    let uri = Url::from_file_path(path).map_err(|()| "the state folder's path is not absolute")?;
    Ok(match text {
        Some(text) => {
            let contents = TextResourceContents::new(text, uri).mime_type(media_type);
            ContentBlock::Resource(EmbeddedResource::new(
                EmbeddedResourceResource::TextResourceContents(contents),
            ))
        }
        None => ContentBlock::ResourceLink(ResourceLink::new(name, uri).mime_type(media_type)),
    })
}
