//! Finds the JSON-RPC messages on a line of an agent's output, whatever else is on it.

use std::fmt;

use bma_executor_sdk::mend_surrogates;
use serde::Deserializer as _;
use serde::de::{IgnoredAny, MapAccess, Visitor};
use serde_json::Deserializer;
use serde_json::value::RawValue;

/// Each false start may read the whole line.
const MAX_FALSE_STARTS: usize = 64;

/// A member's JSON, or why the message is no JSON.
pub(crate) type Body = Result<Box<RawValue>, String>;

#[derive(Debug)]
pub(crate) enum Message {
    Request { id: Box<RawValue>, method: String, params: Body },
    Notification { method: String, params: Body },
    Result { id: u64, result: Body },
    Error { id: u64, error: Body },
}

pub(crate) fn messages_in(line: &[u8]) -> Vec<Message> {
    let text = String::from_utf8_lossy(line);
    let text = mend_surrogates(&text);
    let mut rest = &*text;
    let mut false_starts = 0;
    let mut messages = Vec::new();
    let mut first_broken = None;
    while false_starts < MAX_FALSE_STARTS
        && let Some(start) = rest.find('{')
    {
        rest = &rest[start..];
        let mut values = Deserializer::from_str(rest).into_iter::<IgnoredAny>();
        if let Some(Err(error)) = values.next() {
            first_broken = first_broken.or_else(|| message_at(rest, Some(error.to_string())));
            false_starts += 1;
            rest = &rest[1..];
        } else {
            messages.extend(message_at(rest, None));
            rest = &rest[values.byte_offset()..];
        }
    }
    if messages.is_empty() { Vec::from_iter(first_broken) } else { messages }
}

/// Of a message with a `flaw`, the members before that still tell whom it concerns.
fn message_at(text: &str, flaw: Option<String>) -> Option<Message> {
    let mut members = Members::default();
    let _ = Deserializer::from_str(text).deserialize_map(&mut members);
    let Members { is_json_rpc: true, id, method, body_name, body } = members else { return None };
    let body = flaw
        .map_or_else(|| Ok(body.unwrap_or_default()), |flaw| Err(format!("it is no JSON: {flaw}")));
    match (id, method, body_name.as_deref()) {
        (Some(id), Some(method), _) => Some(Message::Request { id, method, params: body }),
        (None, Some(method), Some(_)) => Some(Message::Notification { method, params: body }),
        (Some(id), None, Some("error")) => {
            Some(Message::Error { id: id.get().parse().ok()?, error: body })
        }
        (Some(id), None, _) => Some(Message::Result { id: id.get().parse().ok()?, result: body }),
        (None, ..) => None,
    }
}

#[derive(Default)]
struct Members {
    is_json_rpc: bool,
    id: Option<Box<RawValue>>,
    method: Option<String>,
    body_name: Option<String>,
    body: Option<Box<RawValue>>,
}

impl<'de> Visitor<'de> for &mut Members {
    type Value = ();

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("an object")
    }

    fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<(), M::Error> {
        while let Some(name) = map.next_key::<String>()? {
            match name.as_str() {
                "id" => self.id = map.next_value()?,
                "method" => self.method = map.next_value()?,
                // Some agents write both `result` and `error`, and one of them as null.
                "params" | "result" | "error" if self.body.is_none() => {
                    let earlier_name = self.body_name.replace(name);
                    self.body = map.next_value()?;
                    if self.body.is_none() && self.body_name.as_deref() == Some("error") {
                        self.body_name = earlier_name;
                    }
                }
                _ => {
                    self.is_json_rpc |= name == "jsonrpc";
                    map.next_value::<IgnoredAny>()?;
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(line: &[u8]) -> String {
        let told = |body: Body| body.map_or("broken".to_owned(), |json| json.to_string());
        let each = messages_in(line).into_iter().map(|message| match message {
            Message::Request { id, method, params } => {
                format!("{id} asks {method} {}", told(params))
            }
            Message::Notification { method, params } => format!("{method} {}", told(params)),
            Message::Result { id, result } => format!("{id} gives {}", told(result)),
            Message::Error { id, error } => format!("{id} fails {}", told(error)),
        });
        Vec::from_iter(each).join("; ")
    }

    #[test]
    fn a_message_counts_whatever_surrounds_it() {
        let message = r#"{"jsonrpc":"2.0","id":1,"result":7}"#;
        for noise in [
            "\u{feff}",
            "\x1b]0;idle\x07",
            "Loading {plugins}... ",
            r#"{"level":"info"}"#,
            r#"{"cut"#,
            "\r",
        ] {
            assert_eq!(
                read(format!("{noise}{message}{noise}").as_bytes()),
                "1 gives 7",
                "{noise:?}"
            );
        }
        assert_eq!(read(message.repeat(2).as_bytes()), "1 gives 7; 1 gives 7");
        assert_eq!(read(format!(r#"{{"logged":{message}}}"#).as_bytes()), "");
    }

    #[test]
    fn a_flawed_message_is_mended_or_named() {
        let cases: [(&[u8], &str); 8] = [
            (br#""id":1,"result":"a\ud83d"}"#, r#"1 gives "a\ufffd""#),
            (b"\"id\":1,\"result\":\"caf\xe9\"}", "1 gives \"caf\u{fffd}\""),
            (br#""id":1,"result":{"a":NaN}}"#, "1 gives broken"),
            (br#""id":1,"error":null,"result":7}"#, "1 gives 7"),
            (br#""id":1,"result":null,"error":7}"#, "1 fails 7"),
            (br#""id":"a","method":"m","params":{"#, r#""a" asks m broken"#),
            (br#""method":"m","params":{"#, "m broken"),
            (br#""method":"m"#, ""),
        ];
        for (rest, expected) in cases {
            assert_eq!(read(&[br#"{"jsonrpc":"2.0","#, rest].concat()).to_lowercase(), expected);
        }
    }
}
