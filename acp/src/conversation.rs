//! A harness's session as one of the agent's: made, restored or begun anew from the history.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use agent_client_protocol::v1::schema::{
    CloseSessionRequest, LoadSessionRequest, NewSessionRequest, ResumeSessionRequest, SessionId,
    SystemPrompt,
};
use bma_executor_sdk::executor::{AgentError, Turn};
use bma_executor_sdk::protocol::types::{AgentErrorCode, AgentTurnConfig};

use crate::agent::Agent;
use crate::settings::{Setting, Settings};
use crate::text;

pub(crate) struct Conversation {
    /// The run that has it open.
    agent: Arc<Agent>,
    id: SessionId,
    cwd: PathBuf,
    settings: Settings,
    /// What turns have asked for so far. An agent can forget it when it restores.
    wishes: AgentTurnConfig,
    /// The system prompt that the agent has.
    told: Option<String>,
    /// Whether it has had no prompt, and so knows nothing of what went before.
    is_blank: bool,
}

impl Conversation {
    /// Restores `earlier` if the agent can, and else makes a new one.
    pub(crate) async fn open(
        agent: Arc<Agent>,
        earlier: Option<SessionId>,
        cwd: PathBuf,
        wishes: AgentTurnConfig,
    ) -> Result<Self, AgentError> {
        let takes_system =
            agent.hello().agent_capabilities.session_capabilities.system_prompt.is_some();
        let told = wishes.system.clone().filter(|_| takes_system);
        let system = told.clone().map(|text| SystemPrompt::new(vec![text.into()]));
        if let Some(id) = earlier {
            match restore(&agent, &id, &cwd, system.clone()).await {
                Ok(Some(settings)) => {
                    let told = wishes.system.clone();
                    return Ok(Self { agent, id, cwd, settings, wishes, told, is_blank: false });
                }
                Err(error)
                    if matches!(
                        error.code(),
                        AgentErrorCode::AgentAuthRequired | AgentErrorCode::AgentUnavailable
                    ) =>
                {
                    return Err(error);
                }
                _ => tracing::info!(
                    "the agent does not have the conversation, so it gets the history"
                ),
            }
        }
        let made = agent.request(NewSessionRequest::new(&cwd).system_prompt(system)).await?;
        let settings = Settings::new(made.config_options, made.modes);
        Ok(Self { agent, id: made.session_id, cwd, settings, wishes, told, is_blank: true })
    }

    /// The same conversation on a later run of the agent. An agent need not keep one without a prompt.
    pub(crate) async fn move_to(&mut self, agent: Arc<Agent>) -> Result<(), AgentError> {
        if !Arc::ptr_eq(&self.agent, &agent) {
            let earlier = (!self.is_blank).then(|| self.id.clone());
            *self = Self::open(agent, earlier, self.cwd.clone(), self.wishes.clone()).await?;
        }
        Ok(())
    }

    pub(crate) fn agent(&self) -> &Arc<Agent> {
        &self.agent
    }

    pub(crate) fn id(&self) -> &SessionId {
        &self.id
    }

    pub(crate) fn is_blank(&self) -> bool {
        self.is_blank
    }

    pub(crate) fn settings(&mut self) -> &mut Settings {
        &mut self.settings
    }

    /// Gives a refusal, or what the turn will run with.
    pub(crate) async fn apply(
        &mut self,
        mut wanted: AgentTurnConfig,
    ) -> Result<Result<AgentTurnConfig, AgentError>, AgentError> {
        for setting in Setting::ALL {
            let is_new = setting.within(&mut wanted).is_some();
            let Some(wish) =
                setting.within(&mut wanted).take().or(setting.within(&mut self.wishes).clone())
            else {
                continue;
            };
            match self.settings.objection(setting, &wish) {
                Some(refusal) if is_new => return Ok(Err(refusal)),
                Some(_) => *setting.within(&mut self.wishes) = None,
                None => {
                    self.settings.set(&self.agent, &self.id, setting, &wish).await?;
                    *setting.within(&mut self.wishes) = Some(wish);
                }
            }
        }
        self.wishes.system = wanted.system.or(self.wishes.system.take());
        Ok(Ok(self.settings.effective().with_cwd(self.cwd.to_string_lossy())))
    }

    /// What must go before the next prompt. From here on the agent counts as having it.
    pub(crate) async fn take_preface(&mut self, turn: &Turn) -> Result<Vec<String>, AgentError> {
        let past = if self.is_blank { text::of_history(&turn.history().await?) } else { None };
        let system = self.wishes.system.clone().filter(|_| self.told != self.wishes.system);
        self.is_blank = false;
        self.told = self.wishes.system.clone();
        Ok(system.map(|text| text + "\n").into_iter().chain(past).collect())
    }

    /// It is gone for us, whatever the agent says.
    pub(crate) async fn close(self) {
        if self.agent.hello().agent_capabilities.session_capabilities.close.is_some() {
            let _ = self.agent.request(CloseSessionRequest::new(self.id)).await;
        }
    }
}

/// `None` if the agent has no way to. A resume is preferred, since a load replays all.
async fn restore(
    agent: &Agent,
    id: &SessionId,
    cwd: &Path,
    system: Option<SystemPrompt>,
) -> Result<Option<Settings>, AgentError> {
    let can = &agent.hello().agent_capabilities;
    Ok(if can.session_capabilities.resume.is_some() {
        let resumed =
            agent.request(ResumeSessionRequest::new(id.clone(), cwd).system_prompt(system)).await?;
        Some(Settings::new(resumed.config_options, resumed.modes))
    } else if can.load_session {
        let loaded =
            agent.request(LoadSessionRequest::new(id.clone(), cwd).system_prompt(system)).await?;
        Some(Settings::new(loaded.config_options, loaded.modes))
    } else {
        None
    })
}
