//! The model loop, and the conversations that it keeps.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bma_executor_sdk::BlockText;
use bma_executor_sdk::executor::{AgentError, AgentHandler, EndedTurn, OpenedTurn, Turn};
use bma_executor_sdk::protocol::types::{
    AgentCapability, AgentCapabilityPlatformCredentialsItem, AgentErrorCode, AgentModel,
    AgentTurnConfig, InteractionKind, JsonRpcErrorCode, TurnStartParams,
};

use crate::model::{self, Endpoint, Message};
use crate::tools::{self, Workspace};

/// Model requests in one turn, so that a model that keeps calling tools comes to an end.
const MAX_STEPS: usize = 50;
const PROMPT: &str = "You are a helpful assistant. Your tools work on files in one folder.";

#[derive(Default)]
struct Conversation {
    messages: Vec<Message>,
    /// Whether the user has allowed writing for the whole session.
    may_write: bool,
}

pub(crate) struct ModelAgent {
    http: reqwest::Client,
    endpoint: Option<Endpoint>,
    /// The first is the default.
    models: Vec<String>,
    workspace: Workspace,
    conversations: Mutex<HashMap<String, Arc<tokio::sync::Mutex<Conversation>>>>,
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
        Ok(Self { http, endpoint, models, workspace, conversations: Mutex::default() })
    }

    pub(crate) fn capability(&self) -> AgentCapability {
        AgentCapability::new(true)
            .with_models(self.models.iter().map(AgentModel::new).collect())
            .with_interaction_kinds(vec![InteractionKind::Permission])
            .with_platform_credentials(vec![AgentCapabilityPlatformCredentialsItem::HarnessModel])
            .with_custom_tools(true)
            .with_steering(true)
    }

    fn conversations(
        &self,
    ) -> MutexGuard<'_, HashMap<String, Arc<tokio::sync::Mutex<Conversation>>>> {
        self.conversations.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn conversation(&self, session_id: &str) -> tokio::sync::OwnedMutexGuard<Conversation> {
        let conversation = self.conversations().entry(session_id.to_owned()).or_default().clone();
        conversation.lock_owned().await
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
        let Conversation { messages, may_write } = &mut *self.conversation(turn.session_id()).await;
        let model = self.model_for(turn.params())?;
        let extra = turn.params().config.as_ref().and_then(|config| config.system.as_ref());
        let prompt = extra.map_or(PROMPT.to_owned(), |extra| format!("{PROMPT}\n\n{extra}"));
        let tools = Workspace::tools(&turn);
        messages.push(Message::user(turn.text()));
        for _ in 0..MAX_STEPS {
            while let Some(next) = turn.inputs().try_next() {
                messages.push(Message::user(next.input.text()));
            }
            let request = model::Request::new(model, &prompt, messages, &tools);
            let reply =
                model::ask(&self.http, &self.endpoint_for(&turn).await?, &request, &turn).await?;
            let (calls, first_result) = (reply.tool_calls.clone(), messages.len() + 1);
            messages.push(reply);
            // Filled in ahead, since a cancel can drop this future and every call needs an answer.
            messages
                .extend(calls.iter().map(|call| Message::tool(call, "The call was interrupted.")));
            for (call, result) in calls.iter().zip(&mut messages[first_result..]) {
                result.content = self.workspace.run(&turn, &call.function, may_write).await?;
            }
            if calls.is_empty() {
                match turn.inputs().next_or_close() {
                    Some(next) => messages.push(Message::user(next.input.text())),
                    None => return Ok(()),
                }
            }
        }
        Err(AgentError::new(format!("the turn took more than {MAX_STEPS} model requests")))
    }

    async fn turn_ended(&self, ended: EndedTurn) {
        let unread = ended.unread_inputs.iter().map(|input| Message::user(input.input.text()));
        self.conversation(&ended.session_id).await.messages.extend(unread);
    }

    async fn close_session(&self, session_id: &str, _: &str) -> Result<(), AgentError> {
        self.conversations().remove(session_id);
        Ok(())
    }
}
