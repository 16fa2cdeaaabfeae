//! The line on which a JSON pointer lands.

use std::collections::BTreeMap;
use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_saphyr::Spanned;

use super::parse::yaml_options;
use super::scalars::skip_scalars;

/// Each key or index of a document, with its line and what is below it.
#[derive(Default)]
pub(crate) struct Lines(BTreeMap<String, (u64, Lines)>);

impl Lines {
    /// JSON is YAML too, so one parser locates both.
    pub(crate) fn of(text: &str) -> Self {
        serde_saphyr::from_str_with_options(text, yaml_options()).unwrap_or_default()
    }

    /// The line of the last step of `pointer` that exists.
    pub(crate) fn find(&self, pointer: &str) -> u64 {
        let mut line = 1;
        let mut node = self;
        for step in pointer.split('/').skip(1) {
            match node.0.get(&step.replace("~1", "/").replace("~0", "~")) {
                Some((found, inner)) => (line, node) = (*found, inner),
                None => break,
            }
        }
        line
    }
}

impl<'de> Deserialize<'de> for Lines {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(Self::default())
    }
}

impl<'de> Visitor<'de> for Lines {
    type Value = Self;

    skip_scalars!();

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Self, A::Error> {
        while let Some(item) = items.next_element::<Spanned<Self>>()? {
            self.0.insert(self.0.len().to_string(), (item.referenced.line(), item.value));
        }
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        while let Some((key, inner)) = entries.next_entry::<Spanned<String>, Self>()? {
            self.0.insert(key.value, (key.referenced.line(), inner));
        }
        Ok(self)
    }
}
