//! The application's say on which tools may run.

use std::collections::BTreeMap;

use bma_executor_rpc::{Error, ErrorExt, Result};

use crate::protocol::types::{
    EvaluatedPermissionType as Permission, JsonRpcErrorCode as Code, TurnStartParams,
};

/// The `tool_policy` of a turn's metadata: `allow`, `ask` or `deny`, by tool name.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ToolPolicy(BTreeMap<String, Permission>);

impl ToolPolicy {
    pub(crate) fn of_turn(params: &TurnStartParams) -> Result<Self> {
        let Some(json) = params.metadata.as_ref().and_then(|all| all.get("tool_policy")) else {
            return Ok(Self::default());
        };
        let is_known = |permission| Permission::known().contains(permission);
        match serde_json::from_str::<BTreeMap<_, _>>(json) {
            Ok(policy) if policy.values().all(is_known) => Ok(Self(policy)),
            _ => Err(Error::refused(
                Code::INVALID_PARAMS,
                "tool_policy must map names to allow, ask or deny",
            )),
        }
    }

    /// What it says of this tool, if anything.
    #[must_use]
    pub fn get(&self, tool: &str) -> Option<&Permission> {
        self.0.get(tool)
    }

    /// It overrides the agent's `allow` and `ask`, and never its `deny`.
    pub(crate) fn decide(&self, tool: &str, agents_own: &Permission) -> Permission {
        self.get(tool).filter(|_| *agents_own != Permission::Deny).unwrap_or(agents_own).clone()
    }
}
