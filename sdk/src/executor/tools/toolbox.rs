//! The tools of a client that is yet to run.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bma_executor_rpc::{Error, ErrorKind, Result};

use super::assigned::Hooks;
use super::calls::Tool;
use super::handler::{ToolError, ToolHandler, ToolSessionHooks};
use super::service::Tools;
use crate::executor::handle::ClientHandle;
use crate::protocol::cases::Case;
use crate::protocol::stubs::Refusal;
use crate::protocol::types::{
    Capabilities, FilesCapability, ShellCapability, ToolCallParams, ToolName,
};

const DEFAULT_MAX_SESSIONS: usize = 16;

#[derive(Default)]
pub(crate) struct Toolbox {
    tools: BTreeMap<&'static str, Tool>,
    hooks: Option<Arc<dyn Hooks>>,
    max_sessions: Option<usize>,
}

impl Toolbox {
    /// Says whether it is the first of its name.
    pub(crate) fn add<T: Case<ToolCallParams>>(&mut self, handler: impl ToolHandler<T>) -> bool {
        let handler = Arc::new(handler);
        let tool: Tool = Box::new(move |input, context| {
            let handler = handler.clone();
            let input = input.to_owned();
            Box::pin(async move {
                let unfit = |error| ToolError::failed(Refusal::invalid_params(&error).message);
                handler(serde_json::from_str(&input).map_err(unfit)?, context).await
            })
        });
        self.tools.insert(T::TAG, tool).is_none()
    }

    pub(crate) fn set_hooks(&mut self, hooks: impl ToolSessionHooks) {
        self.hooks = Some(Arc::new(hooks));
    }

    pub(crate) fn set_max_sessions(&mut self, count: usize) {
        self.max_sessions = Some(count);
    }

    /// `None` if no tool is served.
    pub(crate) fn open(
        self,
        client: &ClientHandle,
        cancel_grace: Duration,
    ) -> Result<Option<Arc<Tools>>> {
        if self.tools.is_empty() {
            if self.hooks.is_some() || self.max_sessions.is_some() {
                return Err(Error::new(
                    ErrorKind::Invalid,
                    "tool sessions are set up, and no tool is served",
                ));
            }
            return Ok(None);
        }
        client.update_capabilities(|all| self.tools.keys().copied().fold(all, declare));
        let max_sessions = self.max_sessions.unwrap_or(DEFAULT_MAX_SESSIONS);
        Ok(Some(Tools::new(client.clone(), self.tools, self.hooks, max_sessions, cancel_grace)))
    }
}

/// The contract does not say which capability a tool goes with. One that is not named here has none.
fn declare(mut all: Capabilities, tool: &str) -> Capabilities {
    use ToolName::{
        Bash, ComputerAction, ComputerObserve, Edit, Glob, Grep, ListFiles, Read, Write,
    };
    match tool.into() {
        Bash => all.shell.get_or_insert_with(|| ShellCapability::new(true).into()).enabled = true,
        Read | Write | Edit | Glob | Grep | ListFiles => {
            all.files.get_or_insert_with(|| FilesCapability::new(true).into()).enabled = true;
        }
        ComputerAction | ComputerObserve => all.computer_use = Some(true),
        _ => {}
    }
    all
}
