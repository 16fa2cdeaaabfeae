//! Tool calls that the application runs for the agent.

use bma_executor_rpc::{Result, check_params};
use tokio::sync::oneshot;
#[cfg(doc)]
use {crate::executor::Turn, bma_executor_rpc::ErrorKind};

use super::link::TurnLink;
use super::owed_result::OwedResult;
use crate::executor::core::replay::RecordedCall;
use crate::executor::runtime::live_turn::turn_over;
use crate::protocol::capability::Capability;
use crate::protocol::stubs::Refusal;
use crate::protocol::types::{AgentCustomToolResultParams, AgentCustomToolUseEvent};

/// A call that the application runs, from [`Turn::request_custom_tool`].
///
/// Dropping it gives up, as the protocol has it: by a failed `agent.tool_result`. So a timeout
/// around [`Self::result`] is all that giving up takes.
#[derive(Debug)]
#[must_use]
pub struct CustomToolCall {
    result: OwedResult,
    answer: oneshot::Receiver<AgentCustomToolResultParams>,
}

impl CustomToolCall {
    pub(super) async fn announce(link: &TurnLink, event: AgentCustomToolUseEvent) -> Result<Self> {
        let needed = Capability::AGENT_CUSTOM_TOOLS;
        if !link.client().uplink().capabilities(|declared| needed.is_granted_by(declared)) {
            return Err(Refusal::undeclared(needed).into());
        }
        check_params(event.validate())?;
        if link.turn().resumed().is_some()
            && let Some(call) =
                link.recorded_like(&event.clone().into()).and_then(|found| found.call)
        {
            return Self::recorded(link, &call);
        }
        let result = OwedResult::new(link, &event.into());
        let answer = link.waits(|waits| waits.await_custom_tool(result.call_id()))??;
        let mut call = Self { answer, result };
        call.result.announce().await.map(|()| call)
    }

    pub(super) fn recorded(link: &TurnLink, call: &RecordedCall) -> Result<Self> {
        let answer = link.waits(|waits| waits.await_custom_tool(&call.id))??;
        Ok(Self { result: OwedResult::recorded(link, call), answer })
    }

    /// Its `tool_use_id`.
    #[must_use]
    pub fn id(&self) -> &str {
        self.result.call_id()
    }

    /// Waits for the application's result.
    ///
    /// # Errors
    /// [`ErrorKind::TurnOver`] when the turn is cancelled.
    ///
    /// # Cancel safety
    /// A dropped call gives up.
    pub async fn result(mut self) -> Result<AgentCustomToolResultParams> {
        let answer = (&mut self.answer).await;
        self.result.waive();
        self.result.link().turn().check_lease()?;
        answer.map_err(|_| turn_over())
    }
}

impl Drop for CustomToolCall {
    fn drop(&mut self) {
        // If it no longer waits, it was answered or its turn was cancelled.
        if !self.result.link().waits(|waits| waits.give_up_custom_tool(self.id())).unwrap_or(false)
        {
            self.result.waive();
        }
    }
}
