//! The tokens that an agent's models have used, and the member in which they travel.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// A member of our own, on any event or on a compaction's receipt. It holds the [`Usage`] that no earlier
/// one has told of.
pub const USAGE_MEMBER: &str = "token_usage";

/// A peer chooses the names, and they are stored with each step of the session.
const MAX_MODELS: usize = 16;
const MAX_NAME_BYTES: usize = 128;
const OTHER_MODELS: &str = "other";

/// Counts of tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Tokens {
    /// All that the model read, with the cached ones.
    pub input: u64,
    /// What it wrote.
    pub output: u64,
    /// The part of `input` that came from the provider's cache.
    pub cached: u64,
}

impl Tokens {
    /// With none cached.
    #[must_use]
    pub fn new(input: u64, output: u64) -> Self {
        Self { input, output, cached: 0 }
    }

    /// Says how many of the input tokens were cached.
    #[must_use]
    pub fn with_cached(self, cached: u64) -> Self {
        Self { cached, ..self }
    }

    /// The sum of the two.
    #[must_use]
    pub fn plus(self, more: Self) -> Self {
        Self {
            input: self.input.saturating_add(more.input),
            output: self.output.saturating_add(more.output),
            cached: self.cached.saturating_add(more.cached),
        }
    }
}

/// Tokens by model. As JSON it is `{"<model>": {"input": 0, "output": 0, "cached": 0}}`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage(BTreeMap<String, Tokens>);

impl Usage {
    /// Counts further tokens. Models beyond the 16th, and names of over 128 bytes, count as `other`.
    pub fn add(&mut self, model: &str, tokens: Tokens) {
        let has_room = self.0.len() < MAX_MODELS && model.len() <= MAX_NAME_BYTES;
        let name = if has_room || self.0.contains_key(model) { model } else { OTHER_MODELS };
        let sum = self.0.entry(name.to_owned()).or_default();
        *sum = sum.plus(tokens);
    }

    /// Counts all of `more`.
    pub fn add_all(&mut self, more: &Self) {
        for (model, tokens) in more.by_model() {
            self.add(model, tokens);
        }
    }

    /// In the order of their names.
    pub fn by_model(&self) -> impl Iterator<Item = (&str, Tokens)> {
        self.0.iter().map(|(model, tokens)| (model.as_str(), *tokens))
    }

    /// The sum over all models.
    #[must_use]
    pub fn total(&self) -> Tokens {
        self.0.values().copied().fold(Tokens::default(), Tokens::plus)
    }

    /// Whether nothing was reported.
    #[must_use]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// What a [`USAGE_MEMBER`] tells of. One of another shape is not ours, and tells of nothing.
pub fn read_member(member: Option<Value>) -> Usage {
    member.and_then(|member| serde_json::from_value(member).ok()).unwrap_or_default()
}

#[test]
fn neither_many_models_nor_huge_counts_make_it_grow_or_overflow() {
    let mut usage = Usage::default();
    for number in 0..100 {
        usage.add(&format!("model-{number}"), Tokens::new(1, u64::MAX));
    }
    assert_eq!(usage.by_model().count(), 17);
    assert_eq!(usage.total(), Tokens::new(100, u64::MAX));
}
