//! The model loop. It keeps nothing between turns: the harness has the conversation.

use std::path::Path;

use bma_executor_sdk::executor::{AgentError, AgentHandler, OpenedTurn, Turn};
use bma_executor_sdk::protocol::types::{
    AgentCapability, AgentCapabilityPlatformCredentialsItem, AgentErrorCode, AgentModel,
    AgentTurnConfig, InteractionKind, JsonRpcErrorCode, TurnStartParams,
};

use crate::conversation;
use crate::model::{self, Endpoint, Message};
use crate::tools::{self, Workspace};

/// Model requests in one turn, so that a model that keeps calling tools comes to an end.
const MAX_STEPS: usize = 50;
const PROMPT: &str = "You are a helpful assistant. Your tools work on files in one folder.";

pub(crate) struct ModelAgent {
    http: reqwest::Client,
    endpoint: Option<Endpoint>,
    /// The first is the default.
    models: Vec<String>,
    workspace: Workspace,
}

impl ModelAgent {
    pub(crate) fn new(
        http: reqwest::Client,
        endpoint: Option<Endpoint>,
        models: Vec<String>,
        folder: &Path,
    ) -> Result<Self, String> {
        let workspace =
            Workspace::open(folder).map_err(|error| format!("{}: {error}", folder.display()))?;
        Ok(Self { http, endpoint, models, workspace })
    }

    pub(crate) fn capability(&self) -> AgentCapability {
        let mut capability = AgentCapability::new(true)
            .with_models(self.models.iter().map(AgentModel::new).collect())
            .with_interaction_kinds(vec![InteractionKind::Permission])
            .with_platform_credentials(vec![AgentCapabilityPlatformCredentialsItem::HarnessModel])
            .with_custom_tools(true)
            .with_file_inputs(true)
            .with_steering(true)
            .with_turn_resume(true);
        // By wire name, so that it builds on revision 1.25.0 too.
        let _ = capability.set_member("history_rebuild", true.into());
        capability
    }

    fn model_for(&self, params: &TurnStartParams) -> Result<&str, AgentError> {
        let asked = params.config.as_ref().and_then(|config| config.model.as_ref());
        let listed = self.models.iter().find(|model| asked.is_none_or(|asked| asked == *model));
        let unlisted = || invalid(format!("the models are {}", self.models.join(", ")));
        listed.map(String::as_str).ok_or_else(unlisted)
    }

    async fn endpoint_for(&self, turn: &Turn) -> Result<Endpoint, AgentError> {
        let platforms = turn.model_credentials().await;
        let platforms =
            platforms.map(|it| Endpoint { url: it.base_url().into(), key: it.token().into() });
        platforms.or_else(|| self.endpoint.clone()).ok_or_else(|| {
            AgentError::new("the agent has no --url, and the turn brought no model credentials")
                .with_code(AgentErrorCode::AgentAuthRequired)
        })
    }
}

fn invalid(why: String) -> AgentError {
    AgentError::protocol(JsonRpcErrorCode::INVALID_PARAMS, why)
}

impl AgentHandler for ModelAgent {
    async fn open_turn(&self, params: &TurnStartParams) -> Result<OpenedTurn, AgentError> {
        if let Some(name) = tools::name_clash(params) {
            return Err(invalid(format!("the agent has a tool {name} of its own")));
        }
        let effective = AgentTurnConfig::new().with_model(self.model_for(params)?);
        Ok(OpenedTurn::new().with_effective(effective))
    }

    async fn run_turn(&self, turn: Turn) -> Result<(), AgentError> {
        let history = turn.history().await?;
        let mut may_write = tools::may_write_after(&history);
        let mut messages = conversation::from_history(&history);
        let model = self.model_for(turn.params())?;
        let extra = turn.params().config.as_ref().and_then(|config| config.system.as_ref());
        let prompt = extra.map_or(PROMPT.to_owned(), |extra| format!("{PROMPT}\n\n{extra}"));
        let tools = Workspace::tools(&turn);
        messages.push(conversation::from_input(&turn, &turn.params().input).await?);
        if let Some(note) = turn.recovery_note() {
            for call in turn.take_open_calls() {
                self.workspace.settle(call, &mut may_write).await?;
            }
            let progress = turn.progress()?;
            may_write |= tools::may_write_after(&progress);
            messages.extend(conversation::from_history(&progress));
            messages.push(Message::user(note, Vec::new()));
        }
        for _ in 0..MAX_STEPS {
            while let Some(next) = turn.inputs().try_next() {
                messages.push(conversation::from_input(&turn, &next.input).await?);
            }
            let request = model::Request::new(model, &prompt, &messages, &tools);
            let reply =
                model::ask(&self.http, &self.endpoint_for(&turn).await?, &request, &turn).await?;
            let calls = reply.tool_calls.clone();
            messages.push(reply);
            for call in &calls {
                let result = self.workspace.run(&turn, &call.function, &mut may_write).await?;
                messages.push(Message::tool(&call.id, result));
            }
            if calls.is_empty() {
                match turn.inputs().next_or_close() {
                    Some(next) => {
                        messages.push(conversation::from_input(&turn, &next.input).await?)
                    }
                    None => return Ok(()),
                }
            }
        }
        Err(AgentError::new(format!("the turn took more than {MAX_STEPS} model requests")))
    }
}
