//! What is known of one tool call, and what a user is shown of it.

use agent_client_protocol::v1::schema::{ToolCallStatus, ToolCallUpdateFields, ToolKind};
use serde_json::{Map, Value, json};

use super::content::Content;
use crate::text::{MAX_TEXT_BYTES, cut};

const MAX_NAME_CHARS: usize = 200;

pub(crate) struct Shown {
    pub name: String,
    pub kind: Option<ToolKind>,
    pub input: Map<String, Value>,
}

#[derive(Default)]
pub(super) struct Call {
    name: Option<String>,
    /// Later titles hold the command.
    first_title: Option<String>,
    title: Option<String>,
    kind: Option<ToolKind>,
    raw_input: Map<String, Value>,
    locations: Vec<String>,
    content: Content,
    raw_output: String,
}

pub(super) fn is_final(status: ToolCallStatus) -> bool {
    matches!(status, ToolCallStatus::Completed | ToolCallStatus::Failed)
}

pub(super) fn name_of(kind: ToolKind) -> String {
    json!(kind).as_str().unwrap_or_default().to_owned()
}

impl Call {
    /// A member that is present replaces the last, unless it is an empty input.
    pub(super) fn merge(&mut self, fields: ToolCallUpdateFields) {
        let text = |text: Option<String>| {
            text.filter(|it| !it.is_empty()).map(|it| cut(it, MAX_TEXT_BYTES))
        };
        self.name = text(fields.name).or(self.name.take());
        self.title = text(fields.title).or(self.title.take());
        self.first_title = self.first_title.take().or_else(|| self.title.clone());
        self.kind = fields.kind.or(self.kind);
        if let Some(input) = fields.raw_input.map(as_input).filter(|input| !input.is_empty()) {
            self.raw_input = input;
        }
        if let Some(locations) = fields.locations {
            self.locations = locations.iter().map(|it| it.path.display().to_string()).collect();
        }
        if let Some(content) = fields.content {
            self.content = Content::of(content);
        }
        if let Some(output) = fields.raw_output {
            self.raw_output = cut(
                output.as_str().map_or_else(|| output.to_string(), str::to_owned),
                MAX_TEXT_BYTES,
            );
        }
    }

    /// The content of a call that asks is what it will do. That of any other may be its result.
    pub(super) fn shown(&self, asks: bool) -> Shown {
        let whole_name = self.name.clone().or(self.first_title.clone()).or(self.kind.map(name_of));
        let whole_name = whole_name.unwrap_or_else(|| "tool".to_owned());
        let mut input = self.raw_input.clone();
        let mut add = |member: &str, value: Value| {
            input.entry(member).or_insert(value);
        };
        let is_bare = self.raw_input.is_empty();
        if is_bare && let Some(title) = &self.title {
            add("title", json!(title));
        }
        if is_bare && !self.locations.is_empty() {
            add(
                "locations",
                json!(cut(self.locations.join("\n"), MAX_TEXT_BYTES).lines().collect::<Vec<_>>()),
            );
        }
        if asks && (is_bare || self.content.has_diff()) && !self.content.text().is_empty() {
            add(if is_bare { "content" } else { "diff" }, json!(self.content.text()));
        }
        let mut name = format!("{whole_name:.MAX_NAME_CHARS$}");
        if name != whole_name {
            name.push('…');
            let has_it_as_title = is_bare && self.title.as_ref() == Some(&whole_name);
            if !has_it_as_title {
                add("whole_name", json!(whole_name));
            }
        }
        Shown { name, kind: self.kind, input }
    }

    pub(super) fn result(&self) -> String {
        self.content.or_else(&self.raw_output)
    }
}

fn as_input(raw: Value) -> Map<String, Value> {
    match (raw.to_string(), raw) {
        (json, _) if json.len() > MAX_TEXT_BYTES => {
            Map::from_iter([("cut".into(), cut(json, MAX_TEXT_BYTES / 2).into())])
        }
        (_, Value::Object(input)) => input,
        (json, _) if ["null", "[]", r#""""#].contains(&json.as_str()) => Map::new(),
        (_, other) => Map::from_iter([("input".into(), other)]),
    }
}
