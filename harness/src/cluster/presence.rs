//! What is known of a connected executor, in every process, and what it can be sent.

use std::borrow::Cow;
use std::sync::Arc;

use bma_executor_protocol::capability::Capability;
use bma_executor_protocol::methods::{Method, MethodInfo, SessionCompact, TurnStart};
use bma_executor_protocol::stubs::Refusal;
use bma_executor_protocol::types::{
    AgentCapability, AgentInputBlock, AgentInputBlockType, Capabilities, ExecutorInfo,
    JsonRpcErrorCode as Code,
};
use bma_executor_rpc::{Error, ErrorExt, Result};
use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Presence {
    pub(crate) generation: u64,
    #[serde(default)]
    pub(crate) process: u64,
    pub(crate) protocol: Cow<'static, str>,
    pub(crate) info: Arc<ExecutorInfo>,
    pub(crate) capabilities: Arc<Capabilities>,
    pub(crate) is_draining: bool,
}

impl Presence {
    /// If it can be sent turns.
    pub(crate) fn agent(&self) -> Option<&AgentCapability> {
        self.capabilities.agent.as_deref().filter(|_| self.check_method(TurnStart::INFO).is_ok())
    }

    pub(crate) fn can_resume(&self) -> bool {
        self.agent().is_some_and(|agent| agent.turn_resume == Some(true))
    }

    /// Whether it can resume a turn that another executor began, and the other way round.
    pub(crate) fn can_exchange_turns(&self) -> bool {
        self.can_resume() && self.agent().is_some_and(|agent| agent.working_log == Some(true))
    }

    pub(crate) fn can_compact(&self) -> bool {
        self.check_method(SessionCompact::INFO).is_ok()
    }

    pub(crate) fn check_method(&self, method: &MethodInfo) -> Result<()> {
        // A version without the method lacks its capability too, whatever is declared.
        if let Some(needed) = method.capability
            && !method.exists_in(&self.protocol)
        {
            return Err(Refusal::undeclared(needed).into());
        }
        method.check_version(&self.protocol)?;
        Ok(method.check_capability(&self.capabilities)?)
    }

    /// An agent that has not declared a kind of input would drop it without a word.
    pub(crate) fn check_block(&self, block: &AgentInputBlock) -> Result<()> {
        let needed = match block.type_ {
            AgentInputBlockType::File => Capability::AGENT_FILE_INPUTS,
            AgentInputBlockType::InputRef => Capability::AGENT_INPUT_BY_REFERENCE,
            _ => return Ok(()),
        };
        let wrapped = self.agent().and_then(|agent| agent.harness.as_ref());
        let is_an_image = block.mime_type.as_ref().is_some_and(|kind| kind.starts_with("image/"));
        if !needed.is_granted_by(&self.capabilities) {
            Err(Refusal::undeclared(needed).into())
        } else if is_an_image && wrapped.is_some_and(|agent| agent.image_inputs != Some(true)) {
            let why = "capability unavailable: agent.harness.image_inputs";
            Err(Error::refused(Code::CAPABILITY_UNAVAILABLE, why))
        } else {
            Ok(())
        }
    }
}
