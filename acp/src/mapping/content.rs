//! An agent's content, as text.

use std::time::Duration;

use agent_client_protocol::v1::schema::{
    ContentBlock, Diff, EmbeddedResourceResource, Plan, PlanEntryStatus, ToolCallContent,
};
use similar::TextDiff;

use crate::text::{MAX_TEXT_BYTES, cut};

/// After this a diff is still right, but may be longer than it need be.
const DIFF_TIMEOUT: Duration = Duration::from_millis(100);

/// That of a tool call.
#[derive(Default)]
pub(super) struct Content {
    text: String,
    /// Whether it has more than the names of what is left out.
    has_words: bool,
    has_diff: bool,
}

enum Part {
    Words(String),
    LeftOut(String),
}

impl Content {
    pub(super) fn of(content: Vec<ToolCallContent>) -> Self {
        let has_diff = content.iter().any(|part| matches!(part, ToolCallContent::Diff(_)));
        let parts = content.into_iter().filter_map(|part| match part {
            ToolCallContent::Content(content) => Some(Part::of(content.content)),
            ToolCallContent::Diff(diff) => Some(Part::Words(changed_lines(&diff))),
            // We lend no terminal, so its output can only be in `rawOutput`.
            _ => None,
        });
        let parts = Vec::from_iter(parts);
        let has_words =
            parts.iter().any(|part| matches!(part, Part::Words(words) if !words.is_empty()));
        let text = Vec::from_iter(parts.into_iter().map(Part::into_text)).join("\n");
        Self { text: cut(text, MAX_TEXT_BYTES), has_words, has_diff }
    }

    pub(super) fn text(&self) -> &str {
        &self.text
    }

    pub(super) fn has_diff(&self) -> bool {
        self.has_diff
    }

    pub(super) fn or_else(&self, raw_output: &str) -> String {
        match (self.has_words || raw_output.is_empty(), self.text.is_empty()) {
            (true, _) => self.text.clone(),
            (false, true) => raw_output.to_owned(),
            (false, false) => format!("{}\n{raw_output}", self.text),
        }
    }
}

impl Part {
    fn of(block: ContentBlock) -> Self {
        match block {
            ContentBlock::Text(text) => Self::Words(text.text),
            ContentBlock::ResourceLink(link) => Self::LeftOut(format!("[{}]", link.uri)),
            ContentBlock::Image(image) => Self::left_out(&image.mime_type),
            ContentBlock::Audio(audio) => Self::left_out(&audio.mime_type),
            ContentBlock::Resource(embedded) => match embedded.resource {
                EmbeddedResourceResource::TextResourceContents(resource) => {
                    Self::Words(resource.text)
                }
                EmbeddedResourceResource::BlobResourceContents(resource) => {
                    Self::left_out(&resource.uri)
                }
                _ => Self::left_out("a resource"),
            },
            _ => Self::unknown(),
        }
    }

    fn left_out(what: &str) -> Self {
        Self::LeftOut(format!("[left out: {what}]"))
    }

    fn unknown() -> Self {
        Self::left_out("content of an unknown kind")
    }

    fn into_text(self) -> String {
        let (Self::Words(text) | Self::LeftOut(text)) = self;
        text
    }
}

pub(super) fn of_chunk(block: Option<ContentBlock>) -> String {
    block.map_or_else(Part::unknown, Part::of).into_text()
}

fn changed_lines(diff: &Diff) -> String {
    let lines = TextDiff::configure()
        .timeout(DIFF_TIMEOUT)
        .diff_lines(diff.old_text.as_deref().unwrap_or_default(), &diff.new_text);
    let hunks = lines.unified_diff().context_radius(0).missing_newline_hint(false).to_string();
    format!("{}\n{}", diff.path.display(), hunks.strip_suffix('\n').unwrap_or(&hunks))
}

pub(super) fn of_plan(plan: &Plan) -> String {
    let steps = plan.entries.iter().map(|step| match step.status {
        PlanEntryStatus::Completed => format!("[x] {}", step.content),
        PlanEntryStatus::InProgress => format!("[~] {}", step.content),
        _ => format!("[ ] {}", step.content),
    });
    cut(Vec::from_iter(steps).join("\n"), MAX_TEXT_BYTES)
}
