//! A `user.message`, and its files.

use base64::prelude::{BASE64_STANDARD, Engine};
use bma_executor_sdk::harness::{Delivery, Harness, Upload, UserMessage};
use bma_executor_sdk::protocol::types::{AgentInputBlock, AgentInputBlockType};

use crate::error::{ApiError, Result};
use crate::hosted::Hosted;
use crate::wire::blocks::{Block, Source};

const MAX_BLOCKS: usize = 100;
const MAX_NAME_BYTES: usize = 255;

pub(super) struct Message(Vec<Part>);

enum Part {
    Text(String),
    Uploaded(Upload),
    Inline { name: String, media_type: String, bytes: Vec<u8> },
}

impl Message {
    pub(super) async fn check(harness: &Harness, content: &[Block]) -> Result<Self> {
        if !(1..=MAX_BLOCKS).contains(&content.len()) {
            return Err(ApiError::invalid(format!("`content` has 1 to {MAX_BLOCKS} blocks")));
        }
        let mut parts = Vec::new();
        for block in content {
            parts.push(match block {
                Block::Text { text } => Part::Text(text.clone()),
                Block::Document { source: Source::File { .. }, title: Some(_) } => {
                    return Err(ApiError::invalid(
                        "an uploaded file keeps its name, and so takes no `title`",
                    ));
                }
                Block::Document { source, title } => {
                    Part::file(harness, source, title.as_deref().unwrap_or("document")).await?
                }
                Block::Image { source } => Part::file(harness, source, "image").await?,
            });
        }
        Ok(Self(parts))
    }

    pub(super) async fn send(self, hosted: &Hosted, event_id: &str) -> Result<()> {
        let session = hosted.session();
        let mut input = Vec::new();
        for part in self.0 {
            input.push(match part {
                Part::Text(text) => AgentInputBlock::new(AgentInputBlockType::Text).with_text(text),
                Part::Uploaded(upload) => session.attach(&upload).await?,
                Part::Inline { name, media_type, bytes } => {
                    session.upload(&name, &media_type, &bytes[..]).await?
                }
            });
        }
        let message =
            UserMessage::from(input).with_id(event_id).with_config(hosted.config().await?);
        // Each turn of the session has this config, so a turn that is steered has it already.
        session.send(message.steer_anyway().with_delivery(Delivery::SteerOrQueue)).await?;
        Ok(())
    }
}

impl Part {
    async fn file(harness: &Harness, source: &Source, name: &str) -> Result<Self> {
        let (media_type, bytes) = match source {
            Source::File { file_id } => {
                let upload = harness.upload(file_id);
                upload
                    .info()
                    .await?
                    .ok_or_else(|| ApiError::not_found("there is no file with that `file_id`"))?;
                return Ok(Self::Uploaded(upload));
            }
            Source::Url { .. } => {
                return Err(ApiError::invalid("this server fetches no `url`: upload the file"));
            }
            Source::Text { media_type, data } => (media_type, data.clone().into_bytes()),
            Source::Base64 { media_type, data } => {
                let bytes = BASE64_STANDARD.decode(data);
                (
                    media_type,
                    bytes.map_err(|error| {
                        ApiError::invalid(format!("`data` is no base64: {error}"))
                    })?,
                )
            }
        };
        if name.len().max(media_type.len()) > MAX_NAME_BYTES {
            return Err(ApiError::invalid(format!(
                "`title` and `media_type` have at most {MAX_NAME_BYTES} bytes"
            )));
        }
        Ok(Self::Inline { name: name.to_owned(), media_type: media_type.clone(), bytes })
    }
}
