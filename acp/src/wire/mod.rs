//! What an agent writes, as types. It has no I/O.

pub(crate) mod answers;
pub(crate) mod line;
pub(crate) mod news;

use bma_executor_sdk::outweighs;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::value::RawValue;

/// What the values of one message may take in memory, besides its text.
const MAX_WEIGHT: usize = 16 << 20;

/// The error is the cause, for a person.
pub(crate) fn parse<T: DeserializeOwned>(json: &RawValue) -> Result<T, String> {
    if outweighs(json.get(), MAX_WEIGHT + json.get().len()) {
        return Err("it has too many JSON values, or nests them too deeply".to_owned());
    }
    serde_json::from_str(json.get()).map_err(|error| format!("{:.300}", error.to_string()))
}

/// A part that may be in a form which we do not know.
#[derive(Deserialize)]
#[serde(untagged)]
pub(crate) enum Maybe<T> {
    Known(T),
    Unknown(IgnoredAny),
}

impl<T> Maybe<T> {
    pub(crate) fn known(self) -> Option<T> {
        if let Self::Known(value) = self { Some(value) } else { None }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_tiny_values_are_refused_before_they_are_built() {
        let is_read = |count| {
            let json =
                RawValue::from_string(format!("[{}0]", r#"{"a":0},"#.repeat(count))).unwrap();
            parse::<serde_json::Value>(&json).is_ok()
        };
        assert_eq!((is_read(1_000), is_read(500_000)), (true, false));
    }
}
