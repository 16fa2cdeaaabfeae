//! The agent as the sdk sees it: what is declared, and which turns are taken.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use agent_client_protocol::v1::schema::{InitializeResponse, SessionId};
use bma_executor_sdk::executor::{AgentError, AgentHandler, ClientHandle, OpenedTurn, Turn};
use bma_executor_sdk::protocol::types::{
    AgentCapability, AgentErrorCode, AgentHarnessCapability, AgentModel, AgentTurnConfig,
    InteractionKind, JsonRpcErrorCode as Code, TurnStartParams,
};
use tokio::time::timeout;

use crate::agent::{Agent, failure};
use crate::conversation::{self, Conversation, Setup};
use crate::launcher::Launcher;
use crate::link::lock;
use crate::owners::Owners;
use crate::settings::{Setting, Settings};
use crate::state::{Shelf, State};
use crate::text::printable;
use crate::toolbox::{Toolbox, Tools};
use crate::{input, prompt};

/// Below the 30 s that a hook and a harness's request have.
const OPEN_TIMEOUT: Duration = Duration::from_secs(25);

/// Not `turn_resume`: we cannot know what an agent's tool has done. Nor `brain_tools`: we cannot keep
/// an agent from using its own.
const CARRIED: [&str; 7] = [
    "custom_tools",
    "file_inputs",
    "history_rebuild",
    "host_tools",
    "input_skills",
    "mcp_tools",
    "platform_tools",
];
/// The reason with which a harness closes a session that it deletes.
const DELETED: &str = "deleted";

pub(crate) struct Bridge {
    launcher: Arc<Launcher>,
    client: ClientHandle,
    dir: PathBuf,
    state: State,
    allowed_modes: Vec<String>,
    /// Known from the first session that the agent makes.
    default_mode: OnceLock<Option<String>>,
    /// By session. The sdk's calls for one never overlap.
    conversations: Mutex<HashMap<String, Slot>>,
    owners: Mutex<Owners>,
}

type Slot = Arc<tokio::sync::Mutex<Option<Conversation>>>;
/// For `run_turn`. A turn that the agent cannot serve is accepted and failed, since a refusal leaves
/// no word in the log.
struct Opening(Result<(), AgentError>);

fn harness_id(hello: &InitializeResponse) -> &str {
    hello.agent_info.as_ref().map_or("acp", |info| &info.name)
}

pub(crate) fn capability(hello: &InitializeResponse) -> AgentCapability {
    let can = &hello.agent_capabilities;
    let info = hello.agent_info.as_ref();
    let mut wrapped = AgentHarnessCapability::new(
        harness_id(hello),
        info.map_or("unknown", |info| &info.version),
    )
    .with_protocol("acp/1")
    .with_model_credentials("owner".into())
    .with_streaming("token".into())
    .with_session_load(can.load_session)
    .with_session_resume(can.session_capabilities.resume.is_some());
    wrapped.agent_name = info.map(|info| info.name.clone());
    wrapped.agent_version = info.map(|info| info.version.clone());
    let mut capability = AgentCapability::new(true)
        .with_interaction_kinds(vec![InteractionKind::Permission])
        .with_harnesses(vec![wrapped]);
    // By wire name, so that it builds on revision 1.25.0 too.
    for name in CARRIED {
        let _ = capability.set_member(name, true.into());
    }
    capability
}

impl Bridge {
    pub(crate) fn new(
        launcher: Arc<Launcher>,
        client: ClientHandle,
        dir: PathBuf,
        state: State,
        allowed_modes: Vec<String>,
    ) -> Self {
        Self {
            launcher,
            client,
            dir,
            state,
            allowed_modes,
            default_mode: Default::default(),
            conversations: Default::default(),
            owners: Default::default(),
        }
    }

    fn slot(&self, session_id: &str) -> Slot {
        lock(&self.conversations).entry(session_id.to_owned()).or_default().clone()
    }

    fn cwd_for(&self, config: &AgentTurnConfig) -> Result<PathBuf, AgentError> {
        let cwd = self.dir.join(config.cwd.as_deref().unwrap_or_default()).canonicalize().ok();
        let outside = || {
            AgentError::protocol(Code::FORBIDDEN, "cwd is no folder inside the one that is served")
        };
        cwd.filter(|cwd| cwd.starts_with(&self.dir) && cwd.is_dir()).ok_or_else(outside)
    }

    /// An agent tells its models and modes only with a session.
    fn declare(&self, settings: &Settings) {
        let values =
            |setting| settings.get(setting).map(|choice| choice.values.clone()).unwrap_or_default();
        let default = settings.get(Setting::Mode).map(|choice| choice.current.clone());
        if self.default_mode.set(default.clone()).is_err() {
            return;
        }
        let mut modes = values(Setting::Mode);
        for unknown in self.allowed_modes.iter().filter(|mode| !modes.contains(mode)) {
            tracing::warn!("--allow-mode {unknown:?}: the agent has no such mode");
        }
        modes.retain(|mode| self.allowed_modes.contains(mode) || Some(mode) == default.as_ref());
        self.client.update_capabilities(|mut all| {
            if let Some(agent) = &mut all.agent {
                agent.models =
                    Some(values(Setting::Model).into_iter().map(AgentModel::new).collect());
                agent.permission_modes = Some(modes);
            }
            all
        });
    }

    fn check_mode(&self, config: &AgentTurnConfig, settings: &Settings) -> Result<(), AgentError> {
        let current = settings.get(Setting::Mode).map(|choice| &choice.current);
        let default = self.default_mode.get().map_or(current, Option::as_ref);
        let barred = config
            .permission_mode
            .as_ref()
            .filter(|it| Some(*it) != default && !self.allowed_modes.contains(it));
        let why = |mode| format!("the mode {mode:.100} is not allowed here: see --allow-mode");
        barred.map_or(Ok(()), |mode| Err(AgentError::protocol(Code::INVALID_PARAMS, why(mode))))
    }

    async fn delete(&self, ids: Vec<SessionId>) {
        for id in ids {
            let deleted = async { conversation::delete(&*self.launcher.agent().await?, id).await };
            if let Err(error) = deleted.await {
                tracing::warn!(
                    "a deleted session may stay in the agent's files: {}",
                    printable(&error.to_string())
                );
            }
        }
    }

    /// The outer error is the agent's failure, and the inner one a refusal.
    async fn open(
        &self,
        session_id: &str,
        agent: Arc<Agent>,
        slot: &mut Option<Conversation>,
        sent_ref: Option<SessionId>,
        cwd: PathBuf,
        config: AgentTurnConfig,
    ) -> Result<Result<OpenedTurn, AgentError>, AgentError> {
        if config
            .harness
            .as_ref()
            .is_some_and(|name| !name.is_empty() && name != harness_id(agent.hello()))
        {
            let why = format!("the only harness here is {}", harness_id(agent.hello()));
            return Ok(Err(AgentError::protocol(Code::CAPABILITY_UNAVAILABLE, why)));
        }
        // Under another ref, the conversation has gone on elsewhere.
        let is_stale = |held: &mut Conversation| {
            !held.is_blank() && sent_ref.as_ref().is_some_and(|sent| sent != held.id())
        };
        if let Some(stale) = slot.take_if(is_stale) {
            tokio::spawn(async move { stale.close().await });
        }
        let held = slot.as_ref().and_then(Conversation::toolbox).cloned();
        let toolbox = match Tools::of(&config) {
            Some(tools) if !held.as_ref().is_some_and(|held| held.offers(&tools)) => {
                Some(Toolbox::open(session_id, tools)?.into())
            }
            _ => held,
        };
        let conversation = match slot {
            Some(conversation) => {
                conversation.move_to(agent, toolbox).await.map(|()| conversation)?
            }
            None => {
                let mut wishes = AgentTurnConfig::new();
                wishes.system.clone_from(&config.system);
                let blank = self.state.shelf(session_id).conversations().blank;
                let earlier = sent_ref.filter(|sent| Some(sent) != blank.as_ref());
                let opened =
                    Conversation::open(agent, earlier, Setup { cwd, wishes, toolbox }).await?;
                if opened.is_blank() {
                    self.declare(&opened.settings());
                }
                slot.insert(opened)
            }
        };
        if let Err(refusal) = self.check_mode(&config, &conversation.settings()) {
            return Ok(Err(refusal));
        }
        let opened = OpenedTurn::new()
            .with_session_ref(conversation.id().to_string())
            .with_resumed(!conversation.is_blank());
        Ok(conversation.apply(config).await?.map(|effective| opened.with_effective(effective)))
    }
}

impl AgentHandler for Bridge {
    async fn open_turn(&self, params: &TurnStartParams) -> Result<OpenedTurn, AgentError> {
        let session_id = &params.session_id;
        let config = params.config.as_deref().cloned().unwrap_or_default();
        input::check(&params.input)?;

        let cwd = self.cwd_for(&config)?;
        let sent_ref =
            params.executor_session_ref.clone().filter(|it| !it.is_empty()).map(SessionId::new);
        if sent_ref.is_some() {
            lock(&self.owners).claim(session_id, sent_ref.as_ref())?;
        }
        let slot = self.slot(session_id);
        let mut running = None;
        let mut slot = slot.lock().await;
        let opening = async {
            let agent = running.insert(self.launcher.agent().await?).clone();
            self.open(session_id, agent, &mut slot, sent_ref.clone(), cwd, config).await
        };
        let opened = timeout(OPEN_TIMEOUT, opening).await.unwrap_or_else(|_| {
            if let Some(agent) = running {
                agent.retire();
            }
            Err(failure(
                AgentErrorCode::AgentUnavailable,
                "the agent did not open the session within 25 s",
            ))
        });
        // The sdk never closes a session whose turns were all refused.
        if matches!(opened, Ok(Err(_))) && slot.as_ref().is_none_or(Conversation::is_blank) {
            if let Some(unused) = slot.take() {
                tokio::spawn(async move { unused.close().await });
            }
            lock(&self.conversations).remove(session_id);
        }
        lock(&self.owners).claim(session_id, slot.as_ref().map(Conversation::id))?;
        if let Some(conversation) = &*slot {
            self.state.shelf(session_id).record(conversation.id(), conversation.is_blank());
        }
        match opened {
            Ok(opened) => Ok(opened?.with_state(Opening(Ok(())))),
            Err(error) => {
                let known =
                    sent_ref.or(slot.as_ref().map(|it| it.id().clone())).map(|id| id.to_string());
                let opened = match known {
                    Some(name) => OpenedTurn::new().with_session_ref(name),
                    None => OpenedTurn::new(),
                };
                Ok(opened.with_state(Opening(Err(error))))
            }
        }
    }

    async fn run_turn(&self, turn: Turn) -> Result<(), AgentError> {
        turn.take_state::<Opening>().ok_or("the turn was not opened")?.0?;
        let slot = self.slot(turn.session_id());
        let mut slot = slot.lock().await;
        let conversation = slot.as_mut().ok_or("the session was not opened")?;
        let toolbox = conversation.toolbox().cloned();
        if let Some(toolbox) = &toolbox {
            toolbox.serve_for(Some(turn.clone()));
        }
        let outcome = converse(conversation, &turn, &self.state.shelf(turn.session_id())).await;
        if let Some(toolbox) = &toolbox {
            toolbox.serve_for(None);
        }
        outcome
    }

    async fn close_session(&self, session_id: &str, reason: &str) -> Result<(), AgentError> {
        let slot = lock(&self.conversations).remove(session_id);
        let conversation = slot.unwrap_or_default().lock().await.take();
        let shelf = self.state.shelf(session_id);
        let closing = async {
            if let Some(conversation) = conversation {
                conversation.close().await;
            }
            if reason == DELETED {
                self.delete(shelf.conversations().ids).await;
            }
        };
        let _ = timeout(OPEN_TIMEOUT, closing).await;
        lock(&self.owners).claim(session_id, None)?;
        Ok(if reason == DELETED { shelf.remove_all() } else { shelf.remove_files() }?)
    }
}

/// Prompts with the turn's input, and then with each that has come meanwhile.
async fn converse(
    conversation: &mut Conversation,
    turn: &Turn,
    shelf: &Shelf,
) -> Result<(), AgentError> {
    let agent = conversation.agent().clone();
    let id = conversation.id().clone();
    let can = &agent.hello().agent_capabilities.prompt_capabilities;
    let mut next = Some(turn.params().input.clone());
    while let Some(input) = next {
        let texts = conversation
            .preface(turn)
            .await?
            .into_iter()
            .chain(turn.skills().iter().map(input::of_skill));
        let mut blocks = Vec::from_iter(texts.map(Into::into));
        blocks.extend(input::blocks_of(turn, &input, can, shelf).await?);
        if turn.stop_cause().is_some() {
            break;
        }
        let on_heard = || {
            if conversation.is_blank() {
                shelf.record(&id, false);
            }
            conversation.mark_told();
        };
        prompt::run(&agent, &id, turn, blocks, on_heard).await?;
        if turn.stop_cause().is_some() {
            break;
        }
        next = turn.inputs().next_or_close().map(|next| next.input);
    }
    Ok(())
}
