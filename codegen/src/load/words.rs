//! Gives a string's `enum` and `const` the words that YAML has read as something else, such as `007`.

use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::Value;

use super::scalars::skip_scalars;

/// `document` is a first reading of `yaml`.
pub(super) fn restore<'de, D: Deserializer<'de>>(
    document: &mut Value,
    yaml: D,
) -> Result<(), D::Error> {
    Reread { value: document, is_text: false }.deserialize(yaml)
}

/// Reads a value again beside its first reading. YAML gives a scalar as written if text is asked for.
struct Reread<'v> {
    value: &'v mut Value,
    is_text: bool,
}

impl<'de> DeserializeSeed<'de> for Reread<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<(), D::Error> {
        if self.is_text && (self.value.is_number() || self.value.is_boolean()) {
            *self.value = Value::String(serde::Deserialize::deserialize(input)?);
            return Ok(());
        }
        input.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Reread<'_> {
    type Value = ();

    skip_scalars!();

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        for value in self.value.as_array_mut().into_iter().flatten() {
            items.next_element_seed(Reread { value, is_text: self.is_text })?;
        }
        items.next_element::<serde::de::IgnoredAny>().map(drop)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        let is_a_string = match &self.value["type"] {
            Value::Array(kinds) => kinds.iter().all(|kind| kind == "string" || kind == "null"),
            kind => kind == "string",
        };
        while let Some(key) = entries.next_key::<String>()? {
            let is_text = is_a_string && matches!(&*key, "enum" | "const");
            let value = self.value.get_mut(&key);
            entries
                .next_value_seed(Reread { value: value.unwrap_or(&mut Value::Null), is_text })?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::load::parse::parse;

    #[test]
    fn a_strings_values_are_as_written_and_no_others() {
        let yaml = "
            a: {enum: &words [latest, 2024_01, 007, 1.10, 0x1F, true, null], type: [string, 'null'], maxLength: 1_0}
            b: [{type: string, const: 1e3}, {type: string, enum: *words}, {type: integer, enum: [0x1F]}]";
        let words = json!(["latest", "2024_01", "007", "1.10", "0x1F", "true", null]);
        let expected = json!({
            "a": {"enum": words, "type": ["string", "null"], "maxLength": 10},
            "b": [{"type": "string", "const": "1e3"}, {"type": "string", "enum": words}, {"type": "integer", "enum": [31]}],
        });
        assert_eq!(parse("a.yaml", yaml).unwrap(), expected);
    }
}
