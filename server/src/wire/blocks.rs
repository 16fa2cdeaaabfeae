//! Content blocks, and what they are in the executor protocol.

use bma_executor_sdk::protocol::types::{AgentInputBlock, ContentBlock, ContentBlockType};
use serde::{Deserialize, Serialize};

use crate::error::{ApiError, Result};

#[derive(Clone, Deserialize, Serialize)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
pub(crate) enum Block {
    Text {
        text: String,
    },
    Image {
        source: Source,
    },
    Document {
        source: Source,
        /// The name by which the agent gets it.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        title: Option<String>,
    },
}

#[derive(Clone, Deserialize, Serialize)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
pub(crate) enum Source {
    File { file_id: String },
    Base64 { media_type: String, data: String },
    Text { media_type: String, data: String },
    Url { url: String },
}

impl Block {
    pub(crate) fn text(&self) -> Option<&str> {
        if let Self::Text { text } = self { Some(text) } else { None }
    }

    pub(crate) fn of_input(block: &AgentInputBlock) -> Self {
        let Some(file_id) = block.file_id.clone() else {
            return Self::Text {
                text: block.text.clone().unwrap_or_else(|| format!("[{}]", block.type_)),
            };
        };
        let source = Source::File { file_id };
        let is_image =
            block.mime_type.as_ref().is_some_and(|it| it.to_lowercase().starts_with("image/"));
        if is_image { Self::Image { source } } else { Self::Document { source, title: None } }
    }

    /// For a message, where the API has only text. Anything else is named in brackets.
    pub(crate) fn text_of(block: &ContentBlock) -> Self {
        let place = block.url.as_ref().or(block.artifact_id.as_ref());
        let named = || {
            place.map_or_else(
                || format!("[{}]", block.type_),
                |place| format!("[{} {place}]", block.type_),
            )
        };
        Self::Text { text: block.text.clone().unwrap_or_else(named) }
    }

    pub(crate) fn of_result(block: &ContentBlock) -> Self {
        let source = match (&block.type_, &block.data, &block.mime_type, &block.url) {
            (ContentBlockType::Image, Some(data), Some(media_type), _) => {
                Source::Base64 { media_type: media_type.clone(), data: data.clone() }
            }
            (ContentBlockType::Image, _, _, Some(url)) => Source::Url { url: url.clone() },
            _ => return Self::text_of(block),
        };
        Self::Image { source }
    }

    pub(crate) fn to_result(&self) -> Result<ContentBlock> {
        let image = ContentBlock::new(ContentBlockType::Image);
        match self {
            Self::Text { text } => Ok(ContentBlock::new(ContentBlockType::Text).with_text(text)),
            Self::Image { source: Source::Base64 { media_type, data } } => {
                Ok(image.with_mime_type(media_type).with_data(data))
            }
            Self::Image { source: Source::Url { url } } => Ok(image.with_url(url)),
            _ => Err(ApiError::invalid(
                "a tool's result can have text, and images in base64 or by url, but no `document` or `file`",
            )),
        }
    }
}
