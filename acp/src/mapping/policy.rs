//! What a turn's tool policy says about a call that asks.

use agent_client_protocol::v1::schema::ToolKind;

use bma_executor_sdk::protocol::types::EvaluatedPermissionType::{
    self as Permission, Allow, Ask, Deny,
};

use super::call::{Shown, name_of};

/// A call's name is often its command, so its kind counts too, and the strictest rule holds.
pub(crate) fn decide<'a>(
    rule_for: impl Fn(&str) -> Option<&'a Permission>,
    call: &Shown,
) -> Permission {
    let own_names = [Some(call.name.clone()), call.kind.map(name_of)];
    let of_its_own = own_names.iter().flatten().filter_map(|name| rule_for(name));
    // A kind is wider than one tool, so that tool's `allow` does not reach it.
    let of_its_like =
        tools_of(call.kind).iter().filter_map(|name| rule_for(name)).filter(|rule| **rule != Allow);
    let rules = Vec::from_iter(of_its_own.chain(of_its_like));
    [Deny, Ask, Allow].into_iter().find(|rule| rules.contains(&rule)).unwrap_or(Ask)
}

/// The names that policies commonly have for a kind.
fn tools_of(kind: Option<ToolKind>) -> &'static [&'static str] {
    match kind {
        Some(ToolKind::Execute) => &["bash", "shell"],
        Some(ToolKind::Edit | ToolKind::Delete | ToolKind::Move) => &["edit", "write"],
        Some(ToolKind::Search) => &["glob", "grep"],
        Some(ToolKind::Fetch) => &["web_fetch", "web_search"],
        _ => &[],
    }
}
