//! An agent's answers, where agents say more than the protocol's stable types have.

use agent_client_protocol::v1::schema::{
    SessionConfigOption, SessionId, SessionModeState, StopReason,
};
use bma_executor_sdk::Tokens;
use serde::Deserialize;

use super::Maybe;

/// The answer to a request that opens a session or sets an option.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Offer {
    pub session_id: Option<SessionId>,
    pub models: Option<Maybe<Models>>,
    pub modes: Option<Maybe<SessionModeState>>,
    config_options: Option<Vec<Maybe<SessionConfigOption>>>,
}

impl Offer {
    pub(crate) fn take_options(&mut self) -> Option<Vec<SessionConfigOption>> {
        Some(self.config_options.take()?.into_iter().filter_map(Maybe::known).collect())
    }
}

/// What Gemini CLI has in place of an option.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Models {
    pub current_model_id: String,
    pub available_models: Vec<Model>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Model {
    pub model_id: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct PromptAnswer {
    pub stop_reason: StopReason,
    usage: Option<Maybe<Usage>>,
    #[serde(rename = "_meta")]
    meta: Option<Maybe<GeminiMeta>>,
}

#[derive(Deserialize)]
struct GeminiMeta {
    quota: Quota,
}

#[derive(Deserialize)]
struct Quota {
    token_count: Usage,
}

impl PromptAnswer {
    pub(crate) fn take_tokens(&mut self) -> Option<Tokens> {
        let of_gemini = self.meta.take().and_then(Maybe::known).map(|meta| meta.quota.token_count);
        self.usage.take().and_then(Maybe::known).or(of_gemini).map(Usage::into_tokens)
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Usage {
    #[serde(alias = "input_tokens")]
    input_tokens: u32,
    #[serde(alias = "output_tokens")]
    output_tokens: u32,
    total_tokens: Option<u32>,
    thought_tokens: Option<u32>,
    cached_read_tokens: Option<u32>,
    cached_write_tokens: Option<u32>,
}

impl Usage {
    /// Some agents count cached tokens within the input, and thoughts within the output. Others count
    /// them apart, and then the total has room for them.
    pub(crate) fn into_tokens(self) -> Tokens {
        let count = |tokens: Option<u32>| u64::from(tokens.unwrap_or_default());
        let mut input = u64::from(self.input_tokens);
        let mut output = u64::from(self.output_tokens);
        let cached = count(self.cached_read_tokens) + count(self.cached_write_tokens);
        if input + output + cached <= count(self.total_tokens) {
            input += cached;
        }
        if input + output + count(self.thought_tokens) <= count(self.total_tokens) {
            output += count(self.thought_tokens);
        }
        Tokens::new(input, output).with_cached(count(self.cached_read_tokens).min(input))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn usage_is_the_same_however_an_agent_counts() {
        let usage = |input, output| json!({"inputTokens": input, "outputTokens": output, "cachedReadTokens": 70, "thoughtTokens": 5, "totalTokens": 120});
        let whole = Tokens::new(100, 20);
        for (member, value, expected) in [
            ("usage", usage(100, 20), Some(whole.with_cached(70))),
            ("usage", usage(30, 15), Some(whole.with_cached(70))),
            (
                "_meta",
                json!({"quota": {"token_count": {"input_tokens": 100, "output_tokens": 20}}}),
                Some(whole),
            ),
            ("usage", json!("much"), None),
        ] {
            let mut answer: PromptAnswer =
                from_value(json!({"stopReason": "end_turn", member: value})).unwrap();
            assert_eq!(answer.take_tokens(), expected);
        }
    }
}
