//! Two guards for a peer's JSON, before it is read into types.

use std::borrow::Cow;
use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};

/// What a parsed object, and any other value, take in memory besides their text.
const OBJECT_BYTES: usize = 640;
const VALUE_BYTES: usize = 64;

/// Replaces the escape of each unpaired surrogate with that of U+FFFD. JavaScript sends them when
/// it cuts a string, and serde_json has no setting by which it would take them.
pub fn mend_surrogates(json: &str) -> Cow<'_, str> {
    const ESCAPE_BYTES: usize = r"\u0000".len();
    let unit_at = |at: usize| {
        u16::from_str_radix(json.get(at..at + ESCAPE_BYTES)?.strip_prefix(r"\u")?, 16).ok()
    };
    let mut mended = Cow::Borrowed(json);
    let mut next_escape = 0;
    for (at, _) in json.match_indices('\\') {
        if at < next_escape {
            continue;
        }
        next_escape = at + 2;
        match unit_at(at) {
            Some(0xD800..=0xDBFF)
                if matches!(unit_at(at + ESCAPE_BYTES), Some(0xDC00..=0xDFFF)) =>
            {
                next_escape = at + 2 * ESCAPE_BYTES;
            }
            Some(0xD800..=0xDFFF) => {
                mended.to_mut().replace_range(at..at + ESCAPE_BYTES, r"\ufffd")
            }
            _ => {}
        }
    }
    mended
}

/// Whether the values of `json` could take more than `limit` bytes once parsed. A small object grows
/// to seventy times its length.
pub fn outweighs(json: &str, limit: usize) -> bool {
    // The densest JSON there is has an object for each three bytes.
    if json.len() / 3 <= limit / (OBJECT_BYTES + VALUE_BYTES) {
        return false;
    }
    let mut room = limit;
    // It also fails on nesting that is too deep, behind which any weight could hide.
    Scale { room: &mut room }.deserialize(&mut serde_json::Deserializer::from_str(json)).is_err()
}

/// Walks a value without keeping it, and fails once there is no room left.
struct Scale<'a> {
    room: &'a mut usize,
}

impl Scale<'_> {
    fn take<E: Error>(&mut self, bytes: usize) -> Result<(), E> {
        *self.room = self.room.checked_sub(bytes).ok_or_else(|| E::custom("too many values"))?;
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for Scale<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(mut self, input: D) -> Result<(), D::Error> {
        self.take(VALUE_BYTES)?;
        input.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Scale<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any JSON")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut members: A) -> Result<(), A::Error> {
        self.take(OBJECT_BYTES)?;
        while members.next_key::<IgnoredAny>()?.is_some() {
            members.next_value_seed(Scale { room: self.room })?;
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while items.next_element_seed(Scale { room: self.room })?.is_some() {}
        Ok(())
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_bool<E>(self, _: bool) -> Result<(), E> {
        Ok(())
    }

    fn visit_i64<E>(self, _: i64) -> Result<(), E> {
        Ok(())
    }

    fn visit_u64<E>(self, _: u64) -> Result<(), E> {
        Ok(())
    }

    fn visit_f64<E>(self, _: f64) -> Result<(), E> {
        Ok(())
    }

    fn visit_str<E>(self, _: &str) -> Result<(), E> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_weigh_and_text_that_looks_like_them_does_not() {
        let objects = format!("[{}{{}}]", r#"{"a":"\\"},"#.repeat(1000));
        assert!(outweighs(&objects, 760_000) && !outweighs(&objects, 770_000));
        assert!(!outweighs(&serde_json::to_string(&objects).unwrap(), 1000));
    }

    #[test]
    fn only_unpaired_surrogates_are_replaced() {
        for (json, text) in [
            (r#""\ud83d\ude00""#, "😀"),
            (r#""a\ud83d""#, "a\u{fffd}"),
            (r#""\uDE00\ud83d\ud83d\ude00""#, "\u{fffd}\u{fffd}😀"),
            (r#""\\ud83d é""#, "\\ud83d é"),
        ] {
            assert_eq!(serde_json::from_str::<String>(&mend_surrogates(json)).unwrap(), text);
        }
        assert_eq!(mend_surrogates("\\é\\"), "\\é\\");
    }
}
