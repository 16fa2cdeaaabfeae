//! Starts the agent when it is needed.

use std::ffi::OsString;
use std::sync::Arc;

use bma_executor_sdk::executor::AgentError;
use bma_executor_sdk::protocol::types::AgentErrorCode as Code;
use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;

use crate::agent::{Agent, failure};

pub(crate) struct Launcher {
    command: Vec<OsString>,
    latest: Mutex<Option<Arc<Agent>>>,
    on_shut_down: CancellationToken,
}

impl Launcher {
    pub(crate) fn new(command: Vec<OsString>) -> Self {
        Self { command, latest: Mutex::default(), on_shut_down: CancellationToken::new() }
    }

    /// A start goes on if this is dropped, so that a slow agent is there for the next turn.
    pub(crate) async fn agent(self: &Arc<Self>) -> Result<Arc<Agent>, AgentError> {
        let launcher = self.clone();
        let started = tokio::spawn(async move {
            launcher.on_shut_down.run_until_cancelled(launcher.running_or_new()).await
        });
        started
            .await?
            .unwrap_or_else(|| Err(failure(Code::AgentUnavailable, "the bridge is stopping")))
    }

    async fn running_or_new(&self) -> Result<Arc<Agent>, AgentError> {
        let mut latest = self.latest.lock().await;
        if let Some(agent) = &*latest {
            if agent.takes_turns() {
                return Ok(agent.clone());
            }
            agent.stop("the agent is being started again");
            agent.gone().await;
        }
        let unstarted = |error| {
            failure(Code::AgentUnavailable, format!("cannot start the agent's guard: {error}"))
        };
        let agent = latest.insert(Agent::spawn(&self.command).map_err(unstarted)?);
        agent.initialize().await.inspect_err(|error| agent.stop(&error.to_string()))?;
        Ok(agent.clone())
    }

    pub(crate) async fn shut_down(&self) {
        self.on_shut_down.cancel();
        if let Some(agent) = &*self.latest.lock().await {
            agent.stop("the agent was stopped with the bridge");
            agent.gone().await;
        }
    }
}
