//! One JSON-RPC message, to and from its text.

use std::borrow::Cow;
use std::fmt;

use bma_executor_protocol::types::{JsonRpcError, JsonRpcErrorCode as Code};
use serde::{Deserialize, Serialize, Serializer};
use serde_json::value::RawValue;

use crate::json::to_json;

const VERSION: &str = "2.0";
/// Ids are kept until their request is answered, and sent back.
const MAX_REQUEST_ID_BYTES: usize = 1024;

/// A message as received. Params, results and errors are not read yet.
#[derive(Debug)]
pub(crate) enum Frame<'a> {
    Call {
        id: Option<Cow<'a, str>>,
        method: Cow<'a, str>,
        params: &'a RawValue,
    },
    Result {
        id: u64,
        result: &'a RawValue,
    },
    Error {
        id: u64,
        error: &'a RawValue,
    },
    /// With its id, if that can be read.
    Invalid {
        id: Option<Cow<'a, str>>,
        code: Code,
    },
    Ignored,
}

/// The members stay raw, so that one of a wrong type still leaves the id to answer.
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

/// Borrowed unless it has escapes.
fn as_string(json: &RawValue) -> Option<Cow<'_, str>> {
    #[derive(Deserialize)]
    struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

    serde_json::from_str::<Text<'_>>(json.get()).ok().map(|text| text.0)
}

/// serde would also read a struct from an array.
fn is_object(json: &str) -> bool {
    json.trim_start().starts_with('{')
}

/// `own_prefix` begins the ids of our own requests.
pub(crate) fn parse<'a>(text: &'a str, own_prefix: &str) -> Frame<'a> {
    let envelope = match serde_json::from_str::<Envelope<'_>>(text) {
        Ok(envelope) if is_object(text) => envelope,
        _ if serde_json::from_str::<&RawValue>(text).is_ok() => {
            return Frame::Invalid { id: None, code: Code::INVALID_REQUEST };
        }
        _ => return Frame::Invalid { id: None, code: Code::PARSE_ERROR },
    };
    let id = envelope.id.and_then(as_string).filter(|id| id.len() <= MAX_REQUEST_ID_BYTES);
    let Some(method) = envelope.method else {
        let Some(id) = id.and_then(|id| id.strip_prefix(own_prefix)?.parse().ok()) else {
            return Frame::Ignored;
        };
        return match envelope.error {
            Some(error) => Frame::Error { id, error },
            None => Frame::Result { id, result: envelope.result.unwrap_or(RawValue::NULL) },
        };
    };
    if envelope.id.is_some() && id.is_none() {
        return Frame::Invalid { id: None, code: Code::INVALID_REQUEST };
    }
    let params = envelope
        .params
        .or_else(|| serde_json::from_str("{}").ok())
        .filter(|params| is_object(params.get()));
    match (as_string(method), params) {
        (Some(method), Some(params)) => Frame::Call { id, method, params },
        _ if id.is_none() => Frame::Ignored,
        (Some(_), None) => Frame::Invalid { id, code: Code::INVALID_PARAMS },
        (None, _) => Frame::Invalid { id, code: Code::INVALID_REQUEST },
    }
}

/// The id of one of our own requests.
#[derive(Clone, Copy)]
pub(crate) struct RequestId {
    pub(crate) prefix: &'static str,
    pub(crate) number: u64,
}

impl fmt::Display for RequestId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.prefix, self.number)
    }
}

impl Serialize for RequestId {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_str(self)
    }
}

/// A request, or without an id a notification.
pub(crate) fn call(id: Option<RequestId>, method: &str, params: &impl Serialize) -> String {
    #[derive(Serialize)]
    struct Call<'a, P> {
        jsonrpc: &'a str,
        #[serde(skip_serializing_if = "Option::is_none")]
        id: Option<RequestId>,
        method: &'a str,
        params: &'a P,
    }

    to_json(&Call { jsonrpc: VERSION, id, method, params })
}

pub(crate) fn result(id: &str, result: &impl Serialize) -> String {
    #[derive(Serialize)]
    struct Success<'a, R> {
        jsonrpc: &'a str,
        id: &'a str,
        result: &'a R,
    }

    to_json(&Success { jsonrpc: VERSION, id, result })
}

pub(crate) fn error(id: &str, error: &JsonRpcError) -> String {
    #[derive(Serialize)]
    struct Failure<'a> {
        jsonrpc: &'a str,
        id: &'a str,
        error: &'a JsonRpcError,
    }

    to_json(&Failure { jsonrpc: VERSION, id, error })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_are_read_in_methods_and_ids() {
        let Frame::Call { id, method, params } =
            parse(r#"{"id":"a\n","method":"x\u002ey"}"#, "req_")
        else {
            panic!("no call")
        };
        assert_eq!((id.as_deref(), &*method, params.get()), (Some("a\n"), "x.y", "{}"));
        assert!(matches!(
            parse(r#"{"id":"req\u005f7","result":{}}"#, "req_"),
            Frame::Result { id: 7, .. }
        ));
    }

    #[test]
    fn what_is_not_a_message_is_named() {
        for (text, wanted_id, wanted_code) in [
            ("{", None, Code::PARSE_ERROR),
            (r#"["a","m",{},null,null]"#, None, Code::INVALID_REQUEST),
            (r#"{"id":1,"method":"m"}"#, None, Code::INVALID_REQUEST),
            (r#"{"id":"a","method":7}"#, Some("a"), Code::INVALID_REQUEST),
            (r#"{"id":"a","method":"m","params":[]}"#, Some("a"), Code::INVALID_PARAMS),
        ] {
            let Frame::Invalid { id, code } = parse(text, "req_") else { panic!("{text}") };
            assert_eq!((id.as_deref(), code), (wanted_id, wanted_code), "{text}");
        }
        assert!(matches!(parse(r#"{"id":"other_1","result":{}}"#, "req_"), Frame::Ignored));
    }
}
