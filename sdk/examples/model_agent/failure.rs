//! What a model's failure means.

use bma_executor_sdk::executor::AgentError;
use bma_executor_sdk::protocol::types::AgentErrorCode as Code;
use serde_json::Value;

/// Providers share no code for a full context.
const FULL_CONTEXT: [&str; 7] = [
    "context_length",
    "context length",
    "context size",
    "context window",
    "prompt is too long",
    "input token count",
    "maximum prompt length",
];

pub(crate) fn failure(code: Code, what: impl std::fmt::Display) -> AgentError {
    AgentError::new(format!("the model request failed: {what}")).with_code(code)
}

pub(crate) fn unreachable(error: reqwest::Error) -> AgentError {
    let is_idle = error.is_timeout() && !error.is_connect();
    // A URL can hold a key.
    let error = error.without_url();
    let causes =
        std::iter::successors(Some(&error as &dyn std::error::Error), |cause| cause.source());
    let root = causes.last().map(ToString::to_string).unwrap_or_default();
    failure(if is_idle { Code::ModelStreamIdle } else { Code::ModelOverloadedError }, root)
}

/// The body decides the code but is not passed on, since servers quote the key in it.
pub(crate) fn refusal(status: u64, body: &str) -> AgentError {
    failure(code_of(Some(status), body), format_args!("HTTP {status}"))
}

/// Its `code` is an HTTP status on some servers, and a word on others.
pub(crate) fn error_in_stream(error: &Value) -> AgentError {
    let status = error["code"].as_u64().or_else(|| error["code"].as_str()?.parse().ok());
    failure(code_of(status, &error.to_string()), "the stream reported an error")
}

fn code_of(status: Option<u64>, body: &str) -> Code {
    let body = body.to_lowercase();
    let says = |phrases: &[&str]| phrases.iter().any(|phrase| body.contains(phrase));
    match status {
        _ if says(&["insufficient_quota"]) => Code::BillingError,
        Some(402) => Code::BillingError,
        Some(429) => Code::ModelRateLimitedError,
        Some(413) => Code::ContextTooLarge,
        _ if says(&FULL_CONTEXT) => Code::ContextTooLarge,
        Some(408 | 500..) => Code::ModelOverloadedError,
        None if says(&["rate_limit"]) => Code::ModelRateLimitedError,
        None if says(&["overloaded", "server_error"]) => Code::ModelOverloadedError,
        _ => Code::ModelRequestFailedError,
    }
}

/// Whether the same request may succeed later.
pub(crate) fn may_pass(error: &AgentError) -> bool {
    matches!(error.code(), Code::ModelRateLimitedError | Code::ModelOverloadedError)
}
