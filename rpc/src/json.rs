//! JSON text to and from types, with the protocol's errors.

use bma_executor_protocol::stubs::Refusal;
use bma_executor_protocol::types::JsonRpcErrorCode as Code;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::error::{Error, ErrorExt, ErrorKind, Result};

/// The members that a later release has stored in a record. They must survive its rewriting.
pub type Unknown = std::collections::BTreeMap<String, serde_json::Value>;

/// For our own and the generated types, which have string keys only and so cannot fail.
pub fn to_json(value: &impl Serialize) -> String {
    // Room for most events, which serde_json would reach in three steps.
    let mut json = Vec::with_capacity(512);
    let _ = serde_json::to_writer(&mut json, value);
    String::from_utf8(json).unwrap_or_default()
}

/// For a value that only passes through from here on.
///
/// # Errors
/// [`ErrorKind::Invalid`] if it has no JSON form, as a user's value may not.
pub fn to_raw(value: &impl Serialize) -> Result<Box<RawValue>> {
    serde_json::value::to_raw_value(value).map_err(|error| Error::new(ErrorKind::Invalid, error))
}

/// Reads what a peer has sent.
///
/// # Errors
/// "Invalid params", which quotes no value.
pub fn decode<'a, T: Deserialize<'a>>(params: &'a str) -> Result<T> {
    serde_json::from_str(params).map_err(|error| Refusal::invalid_params(&error).into())
}

/// Checks a rule on params.
///
/// # Errors
/// "Invalid params", with the rule.
pub fn require(holds: bool, rule: &str) -> Result<()> {
    if holds {
        Ok(())
    } else {
        Err(Error::refused(Code::INVALID_PARAMS, format!("invalid params: {rule}")))
    }
}
