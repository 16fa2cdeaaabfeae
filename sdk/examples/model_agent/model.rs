//! Requests to a chat completions endpoint.

use std::time::Duration;

use bma_executor_sdk::Tokens;
use bma_executor_sdk::executor::{AgentError, Turn};
use bma_executor_sdk::protocol::types::AgentErrorCode as Code;
use eventsource_stream::{Event, EventStreamError, Eventsource};
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

/// A slow local model can take this long over a long prompt.
const MAX_SILENCE: Duration = Duration::from_secs(300);
pub(crate) const BYTES_PER_TOKEN: usize = 4;
const TOKENS_PER_IMAGE: usize = 1000;

#[derive(Clone)]
pub(crate) struct Endpoint {
    pub(crate) url: String,
    pub(crate) key: String,
}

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
        Self { role, content, tool_calls: Vec::new(), tool_call_id: None }
    }

    pub(crate) fn user(text: String, images: Vec<String>) -> Self {
        Self { content: Content { text, images }, ..Self::new(Role::User, "") }
    }

    pub(crate) fn assistant(text: String, tool_calls: Vec<Call>) -> Self {
        Self { tool_calls, ..Self::new(Role::Assistant, text) }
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
        (self.content.text.len() + arguments) / BYTES_PER_TOKEN
            + self.content.images.len() * TOKENS_PER_IMAGE
    }

    fn append(&mut self, next: &Self) {
        let gap =
            if self.content.text.is_empty() || next.content.text.is_empty() { "" } else { "\n\n" };
        self.content.text.extend([gap, &next.content.text]);
        self.content.images.extend_from_slice(&next.content.images);
        self.tool_calls.extend_from_slice(&next.tool_calls);
    }
}

#[derive(Clone, Default, Serialize)]
#[serde(tag = "type", rename = "function")]
pub(crate) struct Call {
    pub(crate) id: String,
    pub(crate) function: Function,
    #[serde(skip)]
    index: Option<u32>,
    /// Sent back as it came: Gemini, for one, refuses a call without its signature.
    #[serde(flatten)]
    unknown: Map<String, Value>,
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
    pub(crate) arguments: String,
}

#[derive(Serialize)]
#[serde(tag = "type", content = "function", rename_all = "lowercase")]
pub(crate) enum Tool {
    Function { name: String, description: String, parameters: Value },
}

#[derive(Serialize)]
pub(crate) struct Request<'a> {
    model: &'a str,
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
        Self {
            model,
            messages,
            tools,
            stream: true,
            stream_options: StreamOptions { include_usage: true },
        }
    }
}

#[derive(Deserialize)]
struct Chunk {
    choices: Option<Vec<Choice>>,
    error: Option<Value>,
    usage: Option<Counts>,
}

#[derive(Deserialize)]
struct Counts {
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
struct Choice {
    delta: Option<Delta>,
    finish_reason: Option<String>,
}

#[derive(Default, Deserialize)]
struct Delta {
    content: Option<String>,
    /// Servers differ on the name.
    reasoning_content: Option<String>,
    reasoning: Option<String>,
    tool_calls: Option<Vec<CallPart>>,
}

#[derive(Deserialize)]
struct CallPart {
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
    fn add_to(mut self, calls: &mut Vec<Call>) {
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

pub(crate) fn http_client() -> reqwest::ClientBuilder {
    #[allow(deprecated, reason = "it is the provider that the sdk builds")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    reqwest::Client::builder().connect_timeout(Duration::from_secs(30)).read_timeout(MAX_SILENCE)
}

/// The model's answer, read as it comes. Dropping it ends the request.
struct Answer {
    chunks: BoxStream<'static, Result<Event, EventStreamError<reqwest::Error>>>,
    finish_reason: Option<String>,
    tokens: Option<Tokens>,
}

impl Answer {
    async fn to(
        request: &Request<'_>,
        http: &reqwest::Client,
        endpoint: &Endpoint,
    ) -> Result<Self, AgentError> {
        let mut post =
            http.post(format!("{}/chat/completions", endpoint.url.trim_end_matches('/')));
        if !endpoint.key.is_empty() {
            post = post.bearer_auth(&endpoint.key);
        }
        let response = post.json(request).send().await.map_err(unreachable)?;
        let status = response.status();
        if !status.is_success() {
            return Err(refusal(
                status.as_u16().into(),
                &response.text().await.unwrap_or_default(),
            ));
        }
        Ok(Self {
            chunks: response.bytes_stream().eventsource().boxed(),
            finish_reason: None,
            tokens: None,
        })
    }

    async fn next(&mut self) -> Result<Option<Delta>, AgentError> {
        while let Some(event) = self.chunks.next().await {
            let data = match event {
                Ok(event) if event.data == "[DONE]" => break,
                Ok(event) => event.data,
                Err(EventStreamError::Transport(error)) => return Err(unreachable(error)),
                Err(_) => {
                    return Err(failure(Code::ModelRequestFailedError, "the stream is malformed"));
                }
            };
            let chunk: Chunk = serde_json::from_str(&data)
                .map_err(|_| failure(Code::ModelRequestFailedError, "a chunk is malformed"))?;
            if let Some(error) = chunk.error {
                return Err(refusal(error["code"].as_u64().unwrap_or(500), &data));
            }
            // Some servers give the count so far with each chunk.
            self.tokens = chunk.usage.map(Tokens::from).or(self.tokens);
            let Some(choice) = chunk.choices.into_iter().flatten().next() else { continue };
            if let Some(reason) = choice.finish_reason.filter(|reason| !reason.is_empty()) {
                self.finish_reason = Some(reason.to_lowercase());
            }
            return Ok(Some(choice.delta.unwrap_or_default()));
        }
        Ok(None)
    }

    fn require_whole(&self) -> Result<(), AgentError> {
        match self.finish_reason.as_deref() {
            Some(
                "stop" | "tool_calls" | "function_call" | "eos" | "end_turn" | "stop_sequence",
            ) => Ok(()),
            Some("length" | "max_tokens") => {
                Err(failure(Code::OutputLimitReached, "the reply reached its length limit"))
            }
            Some(other) => {
                let why = format!("the reply was cut off, with the reason {other:.40}");
                Err(failure(Code::ModelRequestFailedError, why))
            }
            None => Err(failure(Code::ModelRequestFailedError, "the stream ended early")),
        }
    }
}

/// Gives the model's text and shows nothing, with the tokens if the server has counted them.
pub(crate) async fn ask_quietly(
    http: &reqwest::Client,
    endpoint: &Endpoint,
    request: &Request<'_>,
) -> Result<(String, Option<Tokens>), AgentError> {
    let mut answer = Answer::to(request, http, endpoint).await?;
    let mut text = String::new();
    while let Some(delta) = answer.next().await? {
        text += &delta.content.unwrap_or_default();
    }
    answer.require_whole().map(|()| (text, answer.tokens))
}

/// Streams the model's thinking and text into the turn. Dropping the future ends the request.
pub(crate) async fn ask(
    http: &reqwest::Client,
    endpoint: &Endpoint,
    request: &Request<'_>,
    turn: &Turn,
) -> Result<Message, AgentError> {
    let mut answer = Answer::to(request, http, endpoint).await?;
    let mut thinking = turn.thinking();
    let mut text = turn.message();
    let mut calls = Vec::new();
    while let Some(delta) = answer.next().await? {
        thinking.push(&delta.reasoning_content.or(delta.reasoning).unwrap_or_default());
        if let Some(content) = delta.content.filter(|content| !content.is_empty()) {
            if !thinking.text().is_empty() {
                std::mem::replace(&mut thinking, turn.thinking()).finish().await?;
            }
            text.push(&content);
        }
        for part in delta.tool_calls.into_iter().flatten() {
            part.add_to(&mut calls);
        }
    }
    if let Some(tokens) = answer.tokens {
        turn.report_usage(request.model, tokens)?;
    }
    let reply = Message::assistant(text.text().to_owned(), calls);
    thinking.finish().await?;
    text.finish().await?;
    answer.require_whole().map(|()| reply)
}

fn failure(code: Code, what: impl std::fmt::Display) -> AgentError {
    AgentError::new(format!("the model request failed: {what}")).with_code(code)
}

fn unreachable(error: reqwest::Error) -> AgentError {
    let is_idle = error.is_timeout() && !error.is_connect();
    // A URL can hold a key.
    let error = error.without_url();
    let causes =
        std::iter::successors(Some(&error as &dyn std::error::Error), |cause| cause.source());
    let root = causes.last().map(ToString::to_string).unwrap_or_default();
    failure(if is_idle { Code::ModelStreamIdle } else { Code::ModelOverloadedError }, root)
}

/// The body decides the code but is not passed on, since servers quote the key in it.
fn refusal(status: u64, body: &str) -> AgentError {
    let code = match status {
        402 => Code::BillingError,
        429 if body.contains("insufficient_quota") => Code::BillingError,
        429 => Code::ModelRateLimitedError,
        413 => Code::ContextTooLarge,
        400 if body.contains("context") => Code::ContextTooLarge,
        500.. => Code::ModelOverloadedError,
        _ => Code::ModelRequestFailedError,
    };
    failure(code, format_args!("HTTP {status}"))
}
