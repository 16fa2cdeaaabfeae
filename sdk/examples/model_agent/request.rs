//! What is sent to a chat completions endpoint.

use std::hash::{DefaultHasher, Hash, Hasher};

use serde::Serialize;
use serde_json::{Map, Value, json};

pub(crate) const BYTES_PER_TOKEN: usize = 4;
const TOKENS_PER_IMAGE: usize = 1000;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Role {
    System,
    User,
    Assistant,
    Tool,
}

#[derive(Clone, Serialize)]
pub(crate) struct Message {
    role: Role,
    content: Content,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) tool_calls: Vec<Call>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tool_call_id: Option<String>,
    /// DeepSeek demands it back within a turn. Servers that never send it may refuse it.
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning_content: Option<String>,
}

#[derive(Clone)]
struct Content {
    text: String,
    /// As `data:` URLs.
    images: Vec<String>,
}

/// A plain string where that will do, since not every server takes parts.
impl Serialize for Content {
    fn serialize<S: serde::Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        if self.images.is_empty() {
            return output.serialize_str(&self.text);
        }
        let images =
            self.images.iter().map(|url| json!({"type": "image_url", "image_url": {"url": url}}));
        let text = (!self.text.is_empty()).then(|| json!({"type": "text", "text": self.text}));
        output.collect_seq(text.into_iter().chain(images))
    }
}

impl Message {
    fn new(role: Role, text: impl Into<String>) -> Self {
        let content = Content { text: text.into(), images: Vec::new() };
        Self { role, content, tool_calls: Vec::new(), tool_call_id: None, reasoning_content: None }
    }

    pub(crate) fn user(text: String, images: Vec<String>) -> Self {
        Self { content: Content { text, images }, ..Self::new(Role::User, "") }
    }

    pub(crate) fn assistant(text: String, tool_calls: Vec<Call>) -> Self {
        Self { tool_calls, ..Self::new(Role::Assistant, text) }
    }

    pub(crate) fn with_reasoning(self, reasoning_content: Option<String>) -> Self {
        Self { reasoning_content, ..self }
    }

    pub(crate) fn tool(call_id: &str, result: String) -> Self {
        Self { tool_call_id: Some(call_id.to_owned()), ..Self::new(Role::Tool, result) }
    }

    pub(crate) fn is_from_the_user(&self) -> bool {
        self.role == Role::User
    }

    /// A rough guess, since each model counts in its own way.
    pub(crate) fn tokens(&self) -> usize {
        let arguments: usize =
            self.tool_calls.iter().map(|call| call.function.arguments.len()).sum();
        let reasoning = self.reasoning_content.as_ref().map_or(0, String::len);
        (self.content.text.len() + reasoning + arguments) / BYTES_PER_TOKEN
            + self.content.images.len() * TOKENS_PER_IMAGE
    }

    fn append(&mut self, next: &Self) {
        let gap =
            if self.content.text.is_empty() || next.content.text.is_empty() { "" } else { "\n\n" };
        self.content.text.extend([gap, &next.content.text]);
        self.content.images.extend_from_slice(&next.content.images);
        self.tool_calls.extend_from_slice(&next.tool_calls);
        if let Some(more) = &next.reasoning_content {
            self.reasoning_content.get_or_insert_default().push_str(more);
        }
    }
}

#[derive(Clone, Default, Serialize)]
#[serde(tag = "type", rename = "function")]
pub(crate) struct Call {
    pub(crate) id: String,
    pub(crate) function: Function,
    #[serde(skip)]
    pub(crate) index: Option<u32>,
    /// Sent back as it came: Gemini, for one, refuses a call without its signature.
    #[serde(flatten)]
    pub(crate) unknown: Map<String, Value>,
}

impl Call {
    pub(crate) fn new(id: &str, name: &str, input: &Map<String, Value>) -> Self {
        let function = Function { name: name.to_owned(), arguments: json!(input).to_string() };
        Self { id: id.to_owned(), function, ..Self::default() }
    }
}

#[derive(Clone, Default, Serialize)]
pub(crate) struct Function {
    pub(crate) name: String,
    /// JSON text, if the model got it right.
    #[serde(serialize_with = "object_or_empty")]
    pub(crate) arguments: String,
}

/// llama-server refuses a conversation with broken arguments. The call's result says what was wrong.
fn object_or_empty<S: serde::Serializer>(arguments: &str, output: S) -> Result<S::Ok, S::Error> {
    let is_object = serde_json::from_str::<Map<String, Value>>(arguments).is_ok();
    output.serialize_str(if is_object { arguments } else { "{}" })
}

/// Stands for the log's id of a call. Mistral takes nine letters or digits, and nothing else.
pub(crate) fn call_id(logged_id: &str) -> String {
    let mut hasher = DefaultHasher::new();
    logged_id.hash(&mut hasher);
    format!("{:09x}", hasher.finish() % 16_u64.pow(9))
}

#[derive(Serialize)]
#[serde(tag = "type", content = "function", rename_all = "lowercase")]
pub(crate) enum Tool {
    Function { name: String, description: String, parameters: Value },
}

#[derive(Serialize)]
pub(crate) struct Request<'a> {
    pub(crate) model: &'a str,
    messages: Vec<Message>,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    tools: &'a [Tool],
    stream: bool,
    stream_options: StreamOptions,
}

#[derive(Serialize)]
struct StreamOptions {
    include_usage: bool,
}

impl<'a> Request<'a> {
    pub(crate) fn new(
        model: &'a str,
        prompt: &str,
        history: &[Message],
        tools: &'a [Tool],
    ) -> Self {
        let mut messages = vec![Message::new(Role::System, prompt)];
        for message in history {
            // Many templates refuse two in a row from one side, as a failed turn leaves them.
            match messages.last_mut().filter(|it| it.role == message.role && it.role != Role::Tool)
            {
                Some(last) => last.append(message),
                None => messages.push(message.clone()),
            }
        }
        // A server that demands it does so of each of the model's messages, if only as "".
        if messages.iter().any(|message| message.reasoning_content.is_some()) {
            for message in messages.iter_mut().filter(|it| it.role == Role::Assistant) {
                message.reasoning_content.get_or_insert_default();
            }
        }
        Self {
            model,
            messages,
            tools,
            stream: true,
            stream_options: StreamOptions { include_usage: true },
        }
    }
}
