//! Requests to a chat completions endpoint.

use std::time::{Duration, SystemTime};

use bma_executor_sdk::Tokens;
use bma_executor_sdk::executor::{AgentError, Turn};
use bma_executor_sdk::protocol::types::AgentErrorCode as Code;
use eventsource_stream::{Event, EventStreamError, Eventsource};
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use reqwest::Response;

use crate::chunk::{Chunk, Delta};
use crate::failure::{error_in_stream, failure, may_pass, refusal, unreachable};
use crate::request::{Message, Request};

/// A slow local model can take this long over a long prompt.
const MAX_SILENCE: Duration = Duration::from_secs(300);
/// Before each retry, unless the server asks for another.
const PAUSES: [Duration; 3] =
    [Duration::from_secs(1), Duration::from_secs(2), Duration::from_secs(4)];
/// Rather than wait longer, the turn fails.
const MAX_PAUSE: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub(crate) struct Endpoint {
    pub(crate) url: String,
    pub(crate) key: String,
}

pub(crate) fn http_client() -> reqwest::ClientBuilder {
    #[allow(deprecated, reason = "it is the provider that the sdk builds")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    reqwest::Client::builder().connect_timeout(Duration::from_secs(30)).read_timeout(MAX_SILENCE)
}

/// Retries only before an answer begins, so that nothing is said twice.
async fn post(
    request: &Request<'_>,
    http: &reqwest::Client,
    endpoint: &Endpoint,
) -> Result<Response, AgentError> {
    let mut pauses = PAUSES.into_iter();
    loop {
        let mut post =
            http.post(format!("{}/chat/completions", endpoint.url.trim_end_matches('/')));
        if !endpoint.key.is_empty() {
            post = post.bearer_auth(&endpoint.key);
        }
        let (asked_pause, error) = match post.json(request).send().await {
            Ok(response) if response.status().is_success() => return Ok(response),
            Ok(response) => {
                let pause = retry_after(&response);
                let status = response.status().as_u16();
                (pause, refusal(status.into(), &response.text().await.unwrap_or_default()))
            }
            Err(error) => (None, unreachable(error)),
        };
        match pauses.next().map(|usual| asked_pause.unwrap_or(usual)) {
            Some(pause) if may_pass(&error) && pause <= MAX_PAUSE => {
                tokio::time::sleep(pause).await
            }
            _ => return Err(error),
        }
    }
}

/// It is seconds, or a date.
fn retry_after(response: &Response) -> Option<Duration> {
    let value = response.headers().get("retry-after")?.to_str().ok()?;
    match value.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => Some(
            httpdate::parse_http_date(value)
                .ok()?
                .duration_since(SystemTime::now())
                .unwrap_or_default(),
        ),
    }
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
        let response = post(request, http, endpoint).await?;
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
                return Err(error_in_stream(&error));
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
        text += &delta.text();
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
    let mut reasoning: Option<String> = None;
    while let Some(delta) = answer.next().await? {
        thinking.push(&delta.thinking());
        if let Some(more) = &delta.reasoning_content {
            reasoning.get_or_insert_default().push_str(more);
        }
        let content = delta.text();
        if !content.is_empty() {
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
    let reply = Message::assistant(text.text().to_owned(), calls).with_reasoning(reasoning);
    thinking.finish().await?;
    text.finish().await?;
    answer.require_whole().map(|()| reply)
}
