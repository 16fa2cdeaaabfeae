//! JSON text. `RawValue` reads all that it is given once more, so the sdk keeps plain strings.

use serde::Serialize;
use serde_json::value::RawValue;

use crate::error::{Error, ErrorKind, Result};

/// The members that a later release has stored in a record. They must survive its rewriting.
pub(crate) type Unknown = std::collections::BTreeMap<String, serde_json::Value>;

/// Generated types have string keys only, so this cannot fail.
pub(crate) fn to_json(value: &impl Serialize) -> String {
    // Room for most events, which serde_json would reach in three steps.
    let mut json = Vec::with_capacity(384);
    value.write_json(&mut json);
    String::from_utf8(json).unwrap_or_default()
}

/// For a value of the user's, which can fail.
pub(crate) fn to_raw(value: &impl Serialize) -> Result<Box<RawValue>> {
    serde_json::value::to_raw_value(value).map_err(|error| Error::new(ErrorKind::Invalid, error))
}

/// What a frame can carry.
pub(crate) trait WriteJson {
    fn write_json(&self, out: &mut Vec<u8>);
}

impl<T: Serialize + ?Sized> WriteJson for T {
    fn write_json(&self, out: &mut Vec<u8>) {
        // Neither a `Vec` nor a generated type can fail here.
        let _ = serde_json::to_writer(out, self);
    }
}

pub(crate) enum Piece<'a> {
    Json(&'a str),
    Text(&'a str),
    Number(i64),
}

/// A message put together by hand, for the two that every event costs. Tests hold each to its type.
pub(crate) struct Pieces<'a, const N: usize>(pub(crate) [Piece<'a>; N]);

impl<const N: usize> WriteJson for Pieces<'_, N> {
    fn write_json(&self, out: &mut Vec<u8>) {
        // With no early exit, the compiler tests many bytes at once.
        let is_plain = |text: &str| {
            text.bytes()
                .fold(true, |all, byte| all & (byte >= b' ') & (byte != b'"') & (byte != b'\\'))
        };
        for piece in &self.0 {
            match piece {
                Piece::Json(json) => out.extend_from_slice(json.as_bytes()),
                Piece::Text(text) if is_plain(text) => {
                    out.push(b'"');
                    out.extend_from_slice(text.as_bytes());
                    out.push(b'"');
                }
                Piece::Text(text) => text.write_json(out),
                Piece::Number(number) => number.write_json(out),
            }
        }
    }
}

#[cfg(test)]
pub(crate) fn written(message: &impl WriteJson) -> serde_json::Value {
    let mut json = Vec::new();
    message.write_json(&mut json);
    serde_json::from_slice(&json).unwrap()
}
