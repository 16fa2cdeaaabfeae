//! An agent from a closure.

use bma_executor_sdk::executor::{AgentError, AgentHandler, Turn};
use bma_executor_sdk::protocol::types::AgentCapability;

pub struct FnAgent<F>(F);

pub fn agent<F, R>(run_turn: F) -> FnAgent<F>
where
    F: Fn(Turn) -> R + Send + Sync + 'static,
    R: Future<Output = Result<(), AgentError>> + Send,
{
    FnAgent(run_turn)
}

impl<F, R> AgentHandler for FnAgent<F>
where
    F: Fn(Turn) -> R + Send + Sync + 'static,
    R: Future<Output = Result<(), AgentError>> + Send,
{
    async fn run_turn(&self, turn: Turn) -> Result<(), AgentError> {
        self.0(turn).await
    }
}

pub fn capability() -> AgentCapability {
    AgentCapability::new(true).with_custom_tools(true)
}
