//! A harness's session as one of the agent's: made, restored or begun anew from the history.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use agent_client_protocol::v1::schema::{
    AGENT_METHOD_NAMES as METHODS, CloseSessionRequest, DeleteSessionRequest, LoadSessionRequest,
    McpServer, NewSessionRequest, ResumeSessionRequest, SessionId, SystemPrompt,
};
use bma_executor_sdk::executor::{AgentError, Turn};
use bma_executor_sdk::protocol::types::{AgentErrorCode as Code, AgentTurnConfig};
use serde::de::IgnoredAny;
use tokio::time::timeout;

use crate::agent::{Agent, failure};
use crate::inbox::Inbox;
use crate::past;
use crate::settings::{Setting, Settings};
use crate::toolbox::Toolbox;
use crate::wire::answers::Offer;

/// Nothing marks the end of a replay that follows its answer, so this much silence does.
const END_OF_REPLAY: Duration = Duration::from_millis(500);

/// What a session is opened with.
#[derive(Clone)]
pub(crate) struct Setup {
    pub cwd: PathBuf,
    /// What turns have asked for so far. An agent can forget it when it restores.
    pub wishes: AgentTurnConfig,
    pub toolbox: Option<Arc<Toolbox>>,
}

pub(crate) struct Conversation {
    /// The run that has it open.
    agent: Arc<Agent>,
    id: SessionId,
    setup: Setup,
    /// The system prompt that the agent is known to have.
    told: Option<String>,
    /// Whether it has had no prompt, and so knows nothing of what went before.
    is_blank: bool,
}

impl Conversation {
    /// Restores `earlier` if the agent can, and else makes a new one.
    pub(crate) async fn open(
        agent: Arc<Agent>,
        earlier: Option<SessionId>,
        setup: Setup,
    ) -> Result<Self, AgentError> {
        let told = setup.system_for(&agent);
        if let Some(id) = earlier {
            match restore(&agent, &id, &setup).await {
                Ok(true) => return Ok(Self { agent, id, setup, told, is_blank: false }),
                Err(error)
                    if matches!(error.code(), Code::AgentAuthRequired | Code::AgentUnavailable) =>
                {
                    return Err(error);
                }
                _ => tracing::info!(
                    "the agent does not have the conversation, so it gets the history"
                ),
            }
        }
        let id = make(&agent, &setup).await?;
        Ok(Self { agent, id, setup, told, is_blank: true })
    }

    /// The same conversation on a later run of the agent, or with other tools, which an agent takes only when
    /// it opens a session. An agent need not keep one without a prompt.
    pub(crate) async fn move_to(
        &mut self,
        agent: Arc<Agent>,
        toolbox: Option<Arc<Toolbox>>,
    ) -> Result<(), AgentError> {
        if Arc::ptr_eq(&self.agent, &agent) {
            if toolbox.as_ref().map(Arc::as_ptr) == self.toolbox().map(Arc::as_ptr) {
                return Ok(());
            }
            self.close().await;
        }
        let earlier = (!self.is_blank).then(|| self.id.clone());
        let mut moved = Self::open(agent, earlier, Setup { toolbox, ..self.setup.clone() }).await?;
        if !moved.is_blank && moved.told.is_none() {
            moved.told = self.told.take();
        }
        *self = moved;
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

    pub(crate) fn toolbox(&self) -> Option<&Arc<Toolbox>> {
        self.setup.toolbox.as_ref()
    }

    pub(crate) fn settings(&self) -> Settings {
        self.agent.inbox().settings(&self.id)
    }

    /// Gives a refusal, or what the turn will run with.
    pub(crate) async fn apply(
        &mut self,
        mut wanted: AgentTurnConfig,
    ) -> Result<Result<AgentTurnConfig, AgentError>, AgentError> {
        for setting in Setting::ALL {
            let is_new = setting.within(&mut wanted).is_some();
            let Some(wish) = setting
                .within(&mut wanted)
                .take()
                .or(setting.within(&mut self.setup.wishes).clone())
            else {
                continue;
            };
            match self.settings().objection(setting, &wish) {
                Some(refusal) if is_new => return Ok(Err(refusal)),
                Some(_) => *setting.within(&mut self.setup.wishes) = None,
                None => {
                    self.set(setting, wish.clone()).await?;
                    *setting.within(&mut self.setup.wishes) = Some(wish);
                }
            }
        }
        self.setup.wishes.system = wanted.system.or(self.setup.wishes.system.take());
        Ok(Ok(self.settings().effective().with_cwd(self.setup.cwd.to_string_lossy())))
    }

    async fn set(&self, setting: Setting, wish: String) -> Result<(), AgentError> {
        let Some((method, params)) = self.settings().request_for(&self.id, setting, &wish) else {
            return Ok(());
        };
        let id = self.id.clone();
        let take = move |answer, inbox: &Inbox| {
            inbox.change_settings(&id, |settings| settings.take_answer(setting, wish, answer))
        };
        self.agent.request_then(method, params, take).await
    }

    /// What goes before each prompt, until [`Self::mark_told`].
    pub(crate) async fn preface(&self, turn: &Turn) -> Result<Vec<String>, AgentError> {
        let past = if self.is_blank { past::of(turn).await? } else { None };
        let system =
            self.setup.wishes.system.clone().filter(|system| self.told.as_ref() != Some(system));
        Ok(system.map(|text| text + "\n").into_iter().chain(past).collect())
    }

    /// The agent has shown that it got a prompt.
    pub(crate) fn mark_told(&mut self) {
        self.is_blank = false;
        self.told.clone_from(&self.setup.wishes.system);
    }

    /// It is gone for us, whatever the agent says.
    pub(crate) async fn close(&self) {
        self.agent.inbox().end_session(&self.id);
        if self.agent.hello().agent_capabilities.session_capabilities.close.is_some() {
            let _ = self
                .agent
                .request::<IgnoredAny>(
                    METHODS.session_close,
                    CloseSessionRequest::new(self.id.clone()),
                )
                .await;
        }
    }
}

impl Setup {
    /// None for an agent that takes it only within a prompt.
    fn system_for(&self, agent: &Agent) -> Option<String> {
        self.wishes.system.clone().filter(|_| {
            agent.hello().agent_capabilities.session_capabilities.system_prompt.is_some()
        })
    }

    fn parts_for(&self, agent: &Agent) -> (Option<SystemPrompt>, Vec<McpServer>) {
        let system = self.system_for(agent).map(|text| SystemPrompt::new(vec![text.into()]));
        (system, self.toolbox.iter().map(|toolbox| toolbox.server().clone()).collect())
    }
}

async fn make(agent: &Agent, setup: &Setup) -> Result<SessionId, AgentError> {
    let (system, servers) = setup.parts_for(agent);
    let request = NewSessionRequest::new(&setup.cwd).system_prompt(system).mcp_servers(servers);
    let begin = |mut offer: Offer, inbox: &Inbox| {
        offer.session_id.take().inspect(|id| inbox.begin_session(id, Settings::new(offer)))
    };
    let id = agent.request_then(METHODS.session_new, request, begin).await?;
    id.ok_or_else(|| {
        failure(Code::AgentProtocolError, "the answer to session/new has no `sessionId`")
    })
}

/// Says whether the agent has a way to. A resume is preferred, since a load replays all.
async fn restore(agent: &Agent, id: &SessionId, setup: &Setup) -> Result<bool, AgentError> {
    let can = &agent.hello().agent_capabilities;
    let (system, servers) = setup.parts_for(agent);
    let restored = id.clone();
    let begin = move |offer: Option<Offer>, inbox: &Inbox| {
        inbox.begin_session(&restored, Settings::new(offer.unwrap_or_default()))
    };
    if can.session_capabilities.resume.is_some() {
        let request = ResumeSessionRequest::new(id.clone(), &setup.cwd)
            .system_prompt(system)
            .mcp_servers(servers);
        agent.request_then(METHODS.session_resume, request, begin).await?;
    } else if can.load_session {
        let request = LoadSessionRequest::new(id.clone(), &setup.cwd)
            .system_prompt(system)
            .mcp_servers(servers);
        agent.request_then(METHODS.session_load, request, begin).await?;
        let mut replay = agent.inbox().open(id);
        while let Ok(Some(_)) = timeout(END_OF_REPLAY, replay.next()).await {}
    } else {
        return Ok(false);
    }
    Ok(true)
}

/// Has the agent remove a conversation from its own files, if it can.
pub(crate) async fn delete(agent: &Agent, id: SessionId) -> Result<(), AgentError> {
    if agent.hello().agent_capabilities.session_capabilities.delete.is_some() {
        agent.request::<IgnoredAny>(METHODS.session_delete, DeleteSessionRequest::new(id)).await?;
    }
    Ok(())
}
