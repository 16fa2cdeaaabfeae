//! The pieces in which an answer streams.

use bma_executor_sdk::Tokens;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::request::Call;

#[derive(Deserialize)]
pub(crate) struct Chunk {
    pub(crate) choices: Option<Vec<Choice>>,
    pub(crate) error: Option<Value>,
    pub(crate) usage: Option<Counts>,
}

#[derive(Deserialize)]
pub(crate) struct Counts {
    prompt_tokens: Option<u64>,
    completion_tokens: Option<u64>,
    prompt_tokens_details: Option<CountsInDetail>,
}

#[derive(Deserialize)]
struct CountsInDetail {
    cached_tokens: Option<u64>,
}

impl From<Counts> for Tokens {
    fn from(counts: Counts) -> Self {
        let cached = counts.prompt_tokens_details.and_then(|details| details.cached_tokens);
        Self::new(counts.prompt_tokens.unwrap_or(0), counts.completion_tokens.unwrap_or(0))
            .with_cached(cached.unwrap_or(0))
    }
}

#[derive(Deserialize)]
pub(crate) struct Choice {
    pub(crate) delta: Option<Delta>,
    pub(crate) finish_reason: Option<String>,
}

#[derive(Default, Deserialize)]
pub(crate) struct Delta {
    content: Option<Content>,
    /// Servers differ on the name.
    pub(crate) reasoning_content: Option<String>,
    reasoning: Option<String>,
    pub(crate) tool_calls: Option<Vec<CallPart>>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Content {
    Text(String),
    /// As Mistral's reasoning models send it.
    Parts(Vec<Part>),
}

#[derive(Deserialize)]
struct Part {
    text: Option<String>,
    thinking: Option<Content>,
}

impl Content {
    fn text(&self) -> String {
        match self {
            Self::Text(text) => text.clone(),
            Self::Parts(parts) => parts.iter().filter_map(|part| part.text.as_deref()).collect(),
        }
    }
}

impl Delta {
    pub(crate) fn text(&self) -> String {
        self.content.as_ref().map(Content::text).unwrap_or_default()
    }

    pub(crate) fn thinking(&self) -> String {
        let mut thinking =
            self.reasoning_content.clone().or(self.reasoning.clone()).unwrap_or_default();
        if let Some(Content::Parts(parts)) = &self.content {
            thinking
                .extend(parts.iter().filter_map(|part| part.thinking.as_ref().map(Content::text)));
        }
        thinking
    }
}

#[derive(Deserialize)]
pub(crate) struct CallPart {
    index: Option<u32>,
    id: Option<String>,
    function: Option<FunctionPart>,
    #[serde(flatten)]
    unknown: Map<String, Value>,
}

#[derive(Default, Deserialize)]
struct FunctionPart {
    name: Option<String>,
    arguments: Option<String>,
}

impl CallPart {
    /// Not all servers number their calls, so a new id begins one too, and else a second name.
    pub(crate) fn add_to(mut self, calls: &mut Vec<Call>) {
        let id = self.id.unwrap_or_default();
        let function = self.function.unwrap_or_default();
        let name = function.name.unwrap_or_default();
        let latest = calls.iter().rposition(|call| match self.index {
            Some(_) => call.index == self.index,
            None => id.is_empty() || call.id == id,
        });
        let is_continued = |call: &Call| {
            if id.is_empty() {
                self.index.is_some() || name.is_empty() || call.function.name.is_empty()
            } else {
                call.id == id || call.id.is_empty()
            }
        };
        let at = latest.filter(|at| is_continued(&calls[*at])).unwrap_or_else(|| {
            calls.push(Call { index: self.index, ..Call::default() });
            calls.len() - 1
        });
        let call = &mut calls[at];
        if call.id.is_empty() {
            call.id = id;
        }
        if call.function.name != name {
            call.function.name += &name;
        }
        call.function.arguments += &function.arguments.unwrap_or_default();
        self.unknown.retain(|name, value| name != "type" && !value.is_null());
        call.unknown.append(&mut self.unknown);
    }
}
