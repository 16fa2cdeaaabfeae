//! The versions that a client offers.

use bma_executor_rpc::{Error, ErrorKind, Result};

use crate::protocol::methods::{Method, PROTOCOLS, TurnStart};
use crate::protocol::types::ProtocolVersion;

/// By default, those that have agents, the newest first.
pub(crate) fn to_offer(
    chosen: Option<Vec<ProtocolVersion>>,
    has_agent: bool,
) -> Result<Vec<ProtocolVersion>> {
    let with_agents = PROTOCOLS.iter().rev().filter(|name| TurnStart::INFO.exists_in(name));
    let offered = chosen.unwrap_or_else(|| with_agents.map(|name| (*name).into()).collect());
    let mut names = offered.iter().map(ProtocolVersion::as_str);
    let is_token = |name: &str| {
        !name.is_empty()
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-+".contains(&byte))
    };
    let rule = if offered.is_empty() || !names.clone().all(is_token) {
        "offer needs versions, with names of letters, digits and ._-+"
    } else if has_agent
        && names.all(|name| PROTOCOLS.contains(&name) && !TurnStart::INFO.exists_in(name))
    {
        "an agent is served, and no version on offer has agents"
    } else {
        return Ok(offered);
    };
    Err(Error::new(ErrorKind::Invalid, rule))
}
