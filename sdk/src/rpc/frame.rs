//! One JSON-RPC message, to and from its text.

use std::borrow::Cow;

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::json::WriteJson;
use crate::protocol::types::{JsonRpcError, JsonRpcErrorCode as Code};

/// Ids are kept until their request is answered, and sent back.
const MAX_REQUEST_ID_BYTES: usize = 1024;

/// A message as received. Ids, params and results are still JSON text.
#[derive(Debug, PartialEq)]
pub(super) enum Frame<'a> {
    Call { id: Option<&'a str>, method: Cow<'a, str>, params: &'a str },
    Result { id: u64, result: &'a str },
    Error { id: u64, error: &'a str },
    Invalid { id: &'a str, code: Code },
    Ignored,
}

#[derive(Deserialize)]
struct Envelope<'a> {
    #[serde(borrow)]
    id: Option<&'a RawValue>,
    #[serde(borrow)]
    method: Option<&'a RawValue>,
    #[serde(borrow)]
    params: Option<&'a RawValue>,
    #[serde(borrow)]
    result: Option<&'a RawValue>,
    #[serde(borrow)]
    error: Option<&'a RawValue>,
}

/// A JSON string, borrowed unless it has escapes.
#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

const NO_ID: &str = "\"\"";

pub(super) fn parse<'a>(text: &'a str, own_prefix: &str) -> Frame<'a> {
    if let Some((id, result)) = split_flat_result(text, own_prefix) {
        return Frame::Result { id, result };
    }
    let envelope = match serde_json::from_str::<Envelope<'_>>(text) {
        Ok(envelope) if text.trim_start().starts_with('{') => envelope,
        _ if serde_json::from_str::<&RawValue>(text).is_ok() => {
            return Frame::Invalid { id: NO_ID, code: Code::INVALID_REQUEST };
        }
        _ => return Frame::Invalid { id: NO_ID, code: Code::PARSE_ERROR },
    };
    let id = envelope.id.map(RawValue::get);
    let string = |json: &'a str| serde_json::from_str::<Text<'a>>(json).ok().map(|text| text.0);
    let Some(method) = envelope.method else {
        let number = id.and_then(string).and_then(|id| id.strip_prefix(own_prefix)?.parse().ok());
        return match (number, envelope.error, envelope.result) {
            (None, ..) => Frame::Ignored,
            (Some(id), Some(error), _) => Frame::Error { id, error: error.get() },
            (Some(id), None, result) => {
                Frame::Result { id, result: result.map_or("null", RawValue::get) }
            }
        };
    };
    if id.is_some_and(|id| !id.starts_with('"') || id.len() > MAX_REQUEST_ID_BYTES) {
        return Frame::Invalid { id: NO_ID, code: Code::INVALID_REQUEST };
    }
    let params = envelope.params.map_or("{}", RawValue::get);
    match (string(method.get()), id) {
        (Some(method), _) if params.starts_with('{') => Frame::Call { id, method, params },
        (Some(_), Some(id)) => Frame::Invalid { id, code: Code::INVALID_PARAMS },
        (None, Some(id)) => Frame::Invalid { id, code: Code::INVALID_REQUEST },
        (_, None) => Frame::Ignored,
    }
}

/// The id, method and params of a request that is laid out as [`request`] writes it. The params are
/// whatever is left, unread, so the split holds only if they decode as one value.
pub(super) fn split_request(text: &str) -> Option<(&str, &str, &str)> {
    fn plain_string(text: &str) -> Option<(&str, &str)> {
        let inside = text.strip_prefix('"')?.as_bytes();
        let length = memchr::memchr2(b'"', b'\\', inside).filter(|length| *length <= 128)?;
        let is_plain = inside[length] == b'"' && inside[..length].iter().all(|byte| *byte >= b' ');
        is_plain.then(|| text.split_at(length + 2))
    }
    let (id, rest) = plain_string(text.strip_prefix(OPENING)?.strip_prefix(r#""id":"#)?)?;
    let (method, rest) = plain_string(rest.strip_prefix(r#","method":"#)?)?;
    let params = rest.strip_prefix(r#","params":"#)?.strip_suffix('}')?;
    params.starts_with('{').then_some((id, method.trim_matches('"'), params))
}

/// The id and result of an answer that is laid out as [`result`] writes it, and in which no brace
/// can end the result early. Whoever waits for it reads it.
fn split_flat_result<'a>(text: &'a str, own_prefix: &str) -> Option<(u64, &'a str)> {
    let rest = text.strip_prefix(OPENING)?.strip_prefix(r#""id":""#)?.strip_prefix(own_prefix)?;
    let (id, rest) = rest.split_at(rest.bytes().take_while(u8::is_ascii_digit).count());
    let result = rest.strip_prefix(r#"","result":"#)?.strip_suffix('}')?;
    let inside = result.strip_prefix('{')?.strip_suffix('}')?;
    memchr::memchr2(b'{', b'}', inside.as_bytes()).is_none().then_some((id.parse().ok()?, result))
}

/// Replaces the escape of each unpaired surrogate with that of U+FFFD. JavaScript sends them when
/// it cuts a string, and serde_json refuses them.
pub(crate) fn mend_surrogates(text: &str) -> Cow<'_, str> {
    let mut mended = Cow::Borrowed(text);
    let unit = |at: usize| u16::from_str_radix(text.get(at..at + 6)?.strip_prefix("\\u")?, 16).ok();
    let mut from = 0;
    while let Some(found) = text.as_bytes().get(from..).and_then(|rest| memchr::memchr(b'\\', rest))
    {
        let at = from + found;
        from = at + 2;
        match unit(at) {
            Some(0xD800..=0xDBFF) if matches!(unit(at + 6), Some(0xDC00..=0xDFFF)) => from += 10,
            Some(0xD800..=0xDFFF) => mended.to_mut().replace_range(at + 2..at + 6, "fffd"),
            _ => {}
        }
    }
    mended
}

/// Whether the values of `json` would take more than `limit` bytes once parsed, besides their text.
/// A small object grows to seventy times its length.
pub(crate) fn outweighs(json: &str, limit: usize) -> bool {
    const OBJECT_BYTES: usize = 640;
    const VALUE_BYTES: usize = 64;
    if json.len() < limit / OBJECT_BYTES {
        return false;
    }
    let (mut bytes, mut weight) = (json.as_bytes(), 0);
    while let Some((byte, rest)) = bytes.split_first().filter(|_| weight <= limit) {
        bytes = rest;
        match byte {
            b'{' => weight += OBJECT_BYTES,
            b'[' | b',' => weight += VALUE_BYTES,
            b'"' => {
                while let Some(at) = memchr::memchr2(b'"', b'\\', bytes) {
                    let is_escape = bytes[at] == b'\\';
                    bytes = bytes.get(at + 1 + usize::from(is_escape)..).unwrap_or_default();
                    if !is_escape {
                        break;
                    }
                }
            }
            _ => {}
        }
    }
    weight > limit
}

const OPENING: &str = r#"{"jsonrpc":"2.0","#;

fn write(head: &[&str], body: &(impl WriteJson + ?Sized), size_hint: usize) -> Vec<u8> {
    let mut frame = Vec::with_capacity(size_hint + 256);
    frame.extend_from_slice(OPENING.as_bytes());
    head.iter().for_each(|part| frame.extend_from_slice(part.as_bytes()));
    body.write_json(&mut frame);
    frame.push(b'}');
    frame
}

pub(super) fn request(
    (prefix, id): (&str, u64),
    method: &str,
    params: &impl WriteJson,
    size_hint: usize,
) -> Vec<u8> {
    let mut digits = itoa::Buffer::new();
    let head =
        [r#""id":""#, prefix, digits.format(id), r#"","method":""#, method, r#"","params":"#];
    write(&head, params, size_hint)
}

pub(super) fn notification(method: &str, params: &impl WriteJson) -> Vec<u8> {
    write(&[r#""method":""#, method, r#"","params":"#], params, 256)
}

pub(super) fn result(id: &str, result: &(impl WriteJson + ?Sized)) -> Vec<u8> {
    write(&[r#""id":"#, id, r#","result":"#], result, 0)
}

pub(super) fn error(id: &str, error: &JsonRpcError) -> Vec<u8> {
    write(&[r#""id":"#, id, r#","error":"#], error, 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_are_read_in_methods_and_ids() {
        let call = parse(r#"{"id":"a\n","method":"x\u002ey"}"#, "req_");
        assert_eq!(call, Frame::Call { id: Some(r#""a\n""#), method: "x.y".into(), params: "{}" });
        let answer = parse(r#"{"id":"req\u005f7","result":{}}"#, "req_");
        assert_eq!(answer, Frame::Result { id: 7, result: "{}" });
    }

    #[test]
    fn the_shortcut_reads_a_request_as_the_full_parse_does() {
        let text =
            String::from_utf8(request(("req_", 7), "a.b", &serde_json::json!({"k": "}"}), 0))
                .unwrap();
        let (id, method, params) = split_request(&text).unwrap();
        assert_eq!(parse(&text, "h_"), Frame::Call { id: Some(id), method: method.into(), params });
        assert_eq!(split_request(&text.replace("req_", "req\\u005f")), None);
        let longer = text.replace("}}", r#"},"more":{}}"#);
        assert!(serde_json::from_str::<&RawValue>(split_request(&longer).unwrap().2).is_err());
    }

    #[test]
    fn the_shortcut_leaves_a_result_with_members_behind_it_to_the_full_parse() {
        let text = String::from_utf8(result(r#""req_7""#, &serde_json::json!({"a": 1}))).unwrap();
        assert_eq!(split_flat_result(&text, "req_"), Some((7, r#"{"a":1}"#)));
        let failed = text.replace("}}", r#"},"error":{}}"#);
        assert_eq!(parse(&failed, "req_"), Frame::Error { id: 7, error: "{}" });
    }

    #[test]
    fn what_is_not_a_message_is_named() {
        for (text, id, code) in [
            ("{", NO_ID, Code::PARSE_ERROR),
            (r#"["a","m",{},null,null]"#, NO_ID, Code::INVALID_REQUEST),
            (r#"{"id":1,"method":"m"}"#, NO_ID, Code::INVALID_REQUEST),
            (r#"{"id":"a","method":7}"#, r#""a""#, Code::INVALID_REQUEST),
            (r#"{"id":"a","method":"m","params":[]}"#, r#""a""#, Code::INVALID_PARAMS),
        ] {
            assert_eq!(parse(text, "req_"), Frame::Invalid { id, code }, "{text}");
        }
        assert_eq!(parse(r#"{"id":"other_1","result":{}}"#, "req_"), Frame::Ignored);
    }

    #[test]
    fn values_weigh_and_text_that_looks_like_them_does_not() {
        let objects = format!("[{}{{}}]", r#"{"a":"\\"},"#.repeat(1000));
        assert!(outweighs(&objects, 700_000) && !outweighs(&objects, 710_000));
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
