//! The model loop. It keeps nothing between turns: the harness has the conversation.

use std::path::Path;
use std::sync::Arc;

use bma_executor_sdk::executor::{
    AgentError, AgentHandler, Client, Compaction, Compactor, ModelCredentials, OpenedTurn, Turn,
};
use bma_executor_sdk::protocol::types::AgentCapabilityPlatformCredentialsItem::{
    BrainTools, HarnessModel,
};
use bma_executor_sdk::protocol::types::{
    AgentCapability, AgentErrorCode, AgentModel, AgentTurnConfig, InteractionKind,
    JsonRpcErrorCode, TurnStartParams,
};

use crate::folder::Folder;
use crate::model::{self, Endpoint};
use crate::request::{Message, Request};
use crate::tools::{self, Toolbox};
use crate::{conversation, summary};

/// Model requests in one turn, so that a model that keeps calling tools comes to an end.
const MAX_STEPS: usize = 50;
const PROMPT: &str = "You are a helpful assistant. Your tools work on files in one folder.";

#[derive(Clone)]
pub(crate) struct ModelAgent {
    http: reqwest::Client,
    endpoint: Option<Endpoint>,
    /// The first is the default.
    models: Vec<String>,
    folder: Arc<Folder>,
    /// The conversation is compacted once it has about so many tokens.
    compact_at: usize,
}

impl ModelAgent {
    pub(crate) fn new(
        http: reqwest::Client,
        endpoint: Option<Endpoint>,
        models: Vec<String>,
        folder: &Path,
        compact_at: usize,
    ) -> Result<Self, String> {
        let folder =
            Folder::open(folder).map_err(|error| format!("{}: {error}", folder.display()))?;
        Ok(Self { http, endpoint, models, folder: folder.into(), compact_at })
    }

    pub(crate) fn serve_on(self, client: Client, resumes_turns: bool) -> Client {
        let capability = self.capability().with_turn_resume(resumes_turns);
        client.compact_with(self.clone()).serve_agent(self, capability)
    }

    fn capability(&self) -> AgentCapability {
        let mut capability = AgentCapability::new(true)
            .with_models(self.models.iter().map(AgentModel::new).collect())
            .with_interaction_kinds(vec![InteractionKind::Permission])
            .with_platform_credentials(vec![HarnessModel, BrainTools])
            .with_custom_tools(true)
            .with_file_inputs(true)
            .with_host_tools(true)
            .with_mcp_tools(true)
            .with_input_skills(true)
            .with_steering(true);
        // By wire name, so that it builds on revision 1.25.0 too.
        let _ = capability.set_member("history_rebuild", true.into());
        let _ = capability.set_member("platform_tools", true.into());
        capability
    }

    fn model_named(&self, asked: Option<&str>) -> Result<&str, AgentError> {
        let listed = self.models.iter().find(|model| asked.is_none_or(|asked| asked == *model));
        let unlisted = || invalid(format!("the models are {}", self.models.join(", ")));
        listed.map(String::as_str).ok_or_else(unlisted)
    }

    fn model_for(&self, params: &TurnStartParams) -> Result<&str, AgentError> {
        self.model_named(params.config.as_ref().and_then(|config| config.model.as_deref()))
    }

    fn endpoint_for(&self, platforms: Option<&ModelCredentials>) -> Result<Endpoint, AgentError> {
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

fn prompt_for(turn: &Turn) -> String {
    let extra = turn.params().config.as_ref().and_then(|config| config.system.clone());
    let skills =
        turn.skills().iter().map(|skill| format!("The skill {:?}:\n{}", skill.name, skill.body));
    [PROMPT.to_owned()].into_iter().chain(extra).chain(skills).collect::<Vec<_>>().join("\n\n")
}

impl Compactor for ModelAgent {
    async fn summarize(&self, compaction: Compaction) -> Result<String, AgentError> {
        let endpoint = self.endpoint_for(compaction.model_credentials())?;
        let model = self.model_named(compaction.model())?;
        summary::write(&compaction, &self.http, &endpoint, model, self.compact_at).await
    }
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
        let mut toolbox = Toolbox::open(&turn, &self.folder).await?;
        toolbox.recall(&history);
        let mut messages = conversation::from_history(&turn, &history).await;
        let model = self.model_for(turn.params())?;
        let prompt = prompt_for(&turn);
        let tools = toolbox.tools();
        messages.push(conversation::from_input(&turn, &turn.params().input).await?);
        if let Some(note) = turn.recovery_note() {
            for call in turn.take_open_calls() {
                toolbox.settle(call).await?;
            }
            let progress = turn.progress()?;
            toolbox.recall(&progress);
            messages.extend(conversation::from_history(&turn, &progress).await);
            messages.push(Message::user(note, Vec::new()));
        }
        for _ in 0..MAX_STEPS {
            while let Some(next) = turn.inputs().try_next() {
                messages.push(conversation::from_input(&turn, &next.input).await?);
            }
            if messages.iter().map(Message::tokens).sum::<usize>() > self.compact_at {
                // What the model has yet to answer stays as it is, with its images.
                let unanswered = messages.pop().filter(Message::is_from_the_user);
                messages = vec![conversation::from_summary(&turn.compact().await?)];
                messages.extend(unanswered);
            }
            let request = Request::new(model, &prompt, &messages, &tools);
            let endpoint = self.endpoint_for(turn.model_credentials().await.as_ref())?;
            let reply = model::ask(&self.http, &endpoint, &request, &turn).await?;
            let calls = reply.tool_calls.clone();
            messages.push(reply);
            for call in &calls {
                messages.push(Message::tool(&call.id, toolbox.run(&call.function).await?));
            }
            let images = toolbox.take_images();
            if !images.is_empty() {
                // A tool's message takes none.
                messages.push(Message::user("The tools gave these images.".to_owned(), images));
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
