//! JSON and YAML, within limits.

use std::collections::BTreeSet;
use std::fmt;

use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};
use serde_json::Value;

use super::scalars::skip_scalars;
use super::words;
use crate::error::{Error, Result};

pub(crate) const MAX_DEPTH: usize = 64;
/// YAML aliases may repeat this many nodes in all.
const MAX_ALIASED_NODES: usize = 250_000;
/// Above what a file of the largest size can hold without aliases.
const MAX_NODES: usize = 20_000_000;

/// Members are sorted, since any crate of a build can have serde_json keep them as they were written.
pub(crate) fn parse(shown: &str, text: &str) -> Result<Value> {
    let mut document = parse_as_written(shown, text)?;
    document.sort_all_objects();
    Ok(document)
}

fn parse_as_written(shown: &str, text: &str) -> Result<Value> {
    if shown.ends_with(".json") {
        Screen { depth: 0 }
            .deserialize(&mut serde_json::Deserializer::from_str(text))
            .and_then(|()| serde_json::from_str(text))
            .map_err(|error| Error::new(shown, error, "mend the JSON there"))
    } else {
        parse_yaml(text).map_err(|error| {
            let remedy = format!(
                "mend the YAML there: indent with spaces, nest at most {MAX_DEPTH} deep, and let \
                 aliases repeat at most {MAX_ALIASED_NODES} nodes"
            );
            Error::new(shown, error, remedy)
        })
    }
}

fn parse_yaml(text: &str) -> std::result::Result<Value, serde_saphyr::Error> {
    let mut document = serde_saphyr::from_str_with_options(text, yaml_options())?;
    serde_saphyr::with_deserializer_from_str_with_options(text, yaml_options(), |input| {
        words::restore(&mut document, input)
    })?;
    Ok(document)
}

pub(super) fn yaml_options() -> serde_saphyr::Options {
    let mut options = serde_saphyr::options! {
        strict_booleans: true,
        with_snippet: false,
        budget: serde_saphyr::budget! {
            max_depth: MAX_DEPTH,
            max_nodes: MAX_NODES,
            max_events: 2 * MAX_NODES,
            max_aliases: MAX_ALIASED_NODES,
            enforce_alias_anchor_ratio: false,
        },
    };
    options.alias_limits.max_total_replayed_events = MAX_ALIASED_NODES;
    options
}

/// Refuses deep nesting, and a repeated key, of which serde_json would quietly keep the last.
#[derive(Clone, Copy)]
struct Screen {
    depth: usize,
}

impl<'de> DeserializeSeed<'de> for Screen {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, input: D) -> std::result::Result<(), D::Error> {
        if self.depth > MAX_DEPTH {
            return Err(de::Error::custom(format!("nesting is over the limit of {MAX_DEPTH}")));
        }
        input.deserialize_any(Self { depth: self.depth + 1 })
    }
}

impl<'de> Visitor<'de> for Screen {
    type Value = ();

    skip_scalars!();

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> std::result::Result<(), A::Error> {
        while items.next_element_seed(self)?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> std::result::Result<(), A::Error> {
        let mut seen = BTreeSet::new();
        while let Some(key) = entries.next_key::<String>()? {
            if let Some(key) = seen.replace(key) {
                return Err(de::Error::custom(format!("the key `{key}` is there twice")));
            }
            entries.next_value_seed(self)?;
        }
        Ok(())
    }
}
