//! Tests an agent against a real harness, with no socket. On paused time, which needs tokio's
//! feature `test-util`, sleeps and reconnects take no time.
//!
//! ```
//! use bma_executor_sdk::executor::{AgentError, AgentHandler, Turn};
//! use bma_executor_sdk::protocol::types::EvaluatedPermissionType::Ask;
//! use bma_executor_sdk::testing::TestSession;
//!
//! struct Careful;
//!
//! impl AgentHandler for Careful {
//!     async fn run_turn(&self, turn: Turn) -> Result<(), AgentError> {
//!         let call = turn.tool_call("delete", Default::default(), Ask).await?;
//!         let verdict = if call.ask().await?.is_allowed() { "deleted" } else { "kept" };
//!         call.finish(bma_executor_sdk::text_content(verdict)).await?;
//!         turn.say(verdict).await?;
//!         Ok(())
//!     }
//! }
//!
//! # #[tokio::main(flavor = "current_thread", start_paused = true)]
//! # async fn main() -> bma_executor_sdk::Result<()> {
//! let mut test = TestSession::start(Careful).await?;
//! test.send("tidy up").await?;
//! test.cut_link(std::time::Duration::from_secs(5)).await;
//! test.deny("not that one").await?;
//! assert_eq!(test.end_of_turn().await?.messages(), ["kept"]);
//! # Ok(()) }
//! ```

mod agent;
mod kill_point;
mod transcript;
mod wire;

use std::time::Duration;

use agent::Agent;
use bma_executor_rpc::time::bounded;
pub use kill_point::{KillPoint, at_every_kill_point};
use tokio::time::{Instant, timeout_at};
pub use transcript::Transcript;

use crate::executor::{AgentHandler, Client, ClientHandle};
use crate::harness::store::MemoryStore;
use crate::harness::{Harness, Record, Sent, Session, Subscription, Update, UserMessage};
use crate::protocol::types::{
    AgentCapability, AgentCustomToolUseEvent, InteractionKind, InteractionRequestParams,
    InteractionScope,
};
use crate::{Error, ErrorKind, Result, text_content};

const FIRST_EXECUTOR: &str = "agent-under-test";

fn capability() -> AgentCapability {
    AgentCapability::new(true)
        .with_interaction_kinds(vec![InteractionKind::Permission, InteractionKind::Question])
        .with_custom_tools(true)
}

/// One session with an agent under test. Dropping it stops both ends.
///
/// Each method waits for what it needs. If that does not come, because the turn has ended or two
/// minutes have passed, it fails with [`ErrorKind::OutcomeUnknown`], and tells what it waited for
/// and what the agent did instead. It can also fail as the [`Session`] call behind it does. All
/// are cancel safe.
#[derive(Debug)]
#[must_use]
pub struct TestSession {
    harness: Harness,
    session: Session,
    updates: Subscription,
    agent: Agent,
    /// Those that the session has moved away from.
    left: Vec<Agent>,
    /// What has happened since the last [`Self::end_of_turn`].
    seen: Transcript,
    patience: Duration,
}

impl TestSession {
    /// Serves `agent`, with approvals, questions and custom tools declared.
    ///
    /// # Errors
    /// If the agent does not connect.
    pub async fn start(agent: impl AgentHandler) -> Result<Self> {
        Self::start_with(|client| client.serve_agent(agent, capability())).await
    }

    /// As [`Self::start`], with `turn_resume` declared too. At `point` the agent is killed, and a new one
    /// from `make_agent` is started in its place. [`at_every_kill_point`] tries all points.
    ///
    /// # Errors
    /// If the agent does not connect.
    pub async fn start_to_be_killed<A: AgentHandler>(
        point: KillPoint,
        make_agent: impl Fn() -> A,
    ) -> Result<Self> {
        let harness = Harness::new(MemoryStore::new());
        let set_up =
            |client: Client| client.serve_agent(make_agent(), capability().with_turn_resume(true));
        let agent =
            Agent::start_to_be_killed(&harness, FIRST_EXECUTOR.to_owned(), point, set_up).await?;
        Ok(Self::of(harness, agent))
    }

    /// Runs a client as `set_up` makes it, for a capability or settings of your own.
    ///
    /// # Errors
    /// What [`Client::run`] returns, if it does not connect.
    pub async fn start_with(set_up: impl FnOnce(Client) -> Client) -> Result<Self> {
        let harness = Harness::new(MemoryStore::new());
        let agent = Agent::start(&harness, FIRST_EXECUTOR.to_owned(), set_up).await?;
        Ok(Self::of(harness, agent))
    }

    fn of(harness: Harness, agent: Agent) -> Self {
        let session = harness.executor(agent.executor_id()).session("test-session");
        let updates = session.subscribe(0);
        let seen = Transcript::default();
        let left = Vec::new();
        Self { harness, session, updates, agent, left, seen, patience: Duration::from_secs(120) }
    }

    /// Stops the agent as a crash would, and serves `agent` in its place, with the same capability and
    /// compactor, and default settings. A turn that was running ends as failed, unless it is resumable.
    ///
    /// # Errors
    /// If the agent does not connect.
    pub async fn restart(&mut self, agent: impl AgentHandler) -> Result<()> {
        self.restart_with(self.agent.setup().for_agent(agent)).await
    }

    /// As [`Self::restart`], with a client as `set_up` makes it.
    ///
    /// # Errors
    /// What [`Client::run`] returns, if it does not connect.
    pub async fn restart_with(&mut self, set_up: impl FnOnce(Client) -> Client) -> Result<()> {
        self.agent.kill(&self.harness).await;
        self.agent =
            Agent::start(&self.harness, self.agent.executor_id().to_owned(), set_up).await?;
        Ok(())
    }

    /// Serves `agent` on another executor, with the same capability and compactor, and has
    /// the next turn start there. The earlier agent goes on running.
    ///
    /// # Errors
    /// If the agent does not connect.
    pub async fn move_to(&mut self, agent: impl AgentHandler) -> Result<()> {
        let id = format!("{FIRST_EXECUTOR}-{}", self.left.len() + 2);
        let next = Agent::start(&self.harness, id, self.agent.setup().for_agent(agent)).await?;
        self.session = self.harness.executor(next.executor_id()).session(self.session.id());
        self.left.push(std::mem::replace(&mut self.agent, next));
        Ok(())
    }

    /// Sets how long each wait may take, for an agent that sleeps longer than two minutes.
    pub fn set_patience(&mut self, patience: Duration) {
        self.patience = bounded(patience);
    }

    /// The session as an application has it, for all that has no method here.
    pub fn session(&self) -> &Session {
        &self.session
    }

    /// The agent's client, for its state and its counters.
    pub fn client(&self) -> &ClientHandle {
        self.agent.client()
    }

    /// Starts a turn, or steers the one that runs.
    ///
    /// # Errors
    /// As [the type](Self) says.
    pub async fn send(&mut self, message: impl Into<UserMessage>) -> Result<Sent> {
        self.connected().await?.send(message).await
    }

    /// Starts a turn and waits for its end.
    ///
    /// # Errors
    /// As [the type](Self) says.
    pub async fn run_turn(&mut self, message: impl Into<UserMessage>) -> Result<Transcript> {
        self.send(message).await?;
        self.end_of_turn().await
    }

    /// Waits for an idle event, and gives all that happened since the last one.
    ///
    /// # Errors
    /// As [the type](Self) says.
    pub async fn end_of_turn(&mut self) -> Result<Transcript> {
        let give_up = Instant::now() + self.patience;
        while self.seen.outcome().is_none() {
            self.read_one("the end of the turn", give_up).await?;
        }
        Ok(std::mem::take(&mut self.seen))
    }

    /// Waits until the running turn has said something that contains `text`.
    ///
    /// # Errors
    /// As [the type](Self) says.
    pub async fn until_said(&mut self, text: &str) -> Result<()> {
        let wanted = format!("a message with {text:?}");
        let give_up = Instant::now() + self.patience;
        let mut checked = 0;
        while !self.seen.messages_from(checked).any(|message| message.contains(text)) {
            checked = self.seen.entries().len();
            self.read_one(&wanted, give_up).await?;
        }
        Ok(())
    }

    /// Waits for an approval or a question, and gives the oldest without answering it.
    ///
    /// # Errors
    /// As [the type](Self) says.
    pub async fn interaction(&mut self) -> Result<InteractionRequestParams> {
        self.pending("an approval or a question", |pending| pending.interactions.into_iter().next())
            .await
    }

    /// Waits for an approval, allows it once, and gives what was asked.
    ///
    /// # Errors
    /// As [the type](Self) says.
    pub async fn allow(&mut self) -> Result<InteractionRequestParams> {
        self.allow_in(InteractionScope::Once).await
    }

    /// As [`Self::allow`], for the rest of the session.
    ///
    /// # Errors
    /// As [the type](Self) says.
    pub async fn allow_for_session(&mut self) -> Result<InteractionRequestParams> {
        self.allow_in(InteractionScope::Session).await
    }

    async fn allow_in(&mut self, scope: InteractionScope) -> Result<InteractionRequestParams> {
        let request = self.asked(InteractionKind::Permission).await?;
        self.connected().await?.allow(&request.interaction_id, scope).await?;
        Ok(request)
    }

    /// Waits for an approval, denies it, and gives what was asked.
    ///
    /// # Errors
    /// As [the type](Self) says.
    pub async fn deny(&mut self, message: &str) -> Result<InteractionRequestParams> {
        let request = self.asked(InteractionKind::Permission).await?;
        self.connected().await?.deny(&request.interaction_id, message).await?;
        Ok(request)
    }

    /// Waits for a question, answers it, and gives what was asked.
    ///
    /// # Errors
    /// As [the type](Self) says.
    pub async fn answer(&mut self, answers: &[&str]) -> Result<InteractionRequestParams> {
        let request = self.asked(InteractionKind::Question).await?;
        let answers = answers.iter().map(|answer| (*answer).to_owned()).collect();
        self.connected().await?.answer(&request.interaction_id, answers).await?;
        Ok(request)
    }

    /// Waits for a call of a custom tool, gives it `text` as its result, and gives the call.
    ///
    /// # Errors
    /// As [the type](Self) says.
    pub async fn finish_custom_tool(&mut self, text: &str) -> Result<AgentCustomToolUseEvent> {
        let call =
            self.pending("a custom tool call", |pending| pending.custom_tools.into_iter().next());
        let (id, call) = call.await?;
        self.connected().await?.finish_custom_tool(&id, Ok(text_content(text))).await?;
        Ok(call)
    }

    /// Cancels the running turn, and says whether there was one.
    ///
    /// # Errors
    /// As [the type](Self) says.
    pub async fn cancel(&mut self) -> Result<bool> {
        self.connected().await?.cancel().await
    }

    /// Cuts the link, losing what is on it, and keeps it down for `outage`. After a minute the
    /// lease runs out, and the running turn fails unless it is resumable.
    pub async fn cut_link(&mut self, outage: Duration) {
        self.agent.cut_link(&self.harness, bounded(outage)).await;
    }

    async fn asked(&mut self, kind: InteractionKind) -> Result<InteractionRequestParams> {
        let of_kind = |request: &InteractionRequestParams| request.kind == kind;
        self.pending(&format!("a {kind}"), |pending| pending.interactions.into_iter().find(of_kind))
            .await
    }

    async fn pending<T>(
        &mut self,
        wanted: &str,
        pick: impl Fn(crate::harness::Pending) -> Option<T>,
    ) -> Result<T> {
        let give_up = Instant::now() + self.patience;
        loop {
            match pick(self.session.pending().await?) {
                Some(found) => return Ok(found),
                None => self.read_one(wanted, give_up).await?,
            }
        }
    }

    async fn connected(&self) -> Result<&Session> {
        match timeout_at(
            Instant::now() + self.patience,
            self.harness.wait_for(self.agent.executor_id()),
        )
        .await
        {
            Ok(connected) => connected.map(|_| &self.session),
            Err(_) => Err(self.in_vain("the agent to reconnect").await),
        }
    }

    async fn read_one(&mut self, wanted: &str, give_up: Instant) -> Result<()> {
        if self.seen.outcome().is_some() {
            return Err(self.in_vain(wanted).await);
        }
        match timeout_at(give_up, self.updates.next()).await {
            Ok(Some(Update::Stored(entry))) if matches!(entry.record, Record::LateEvent(_)) => {}
            Ok(Some(update)) => self.seen.push(update),
            _ => return Err(self.in_vain(wanted).await),
        }
        Ok(())
    }

    async fn in_vain(&self, wanted: &str) -> Error {
        let pending = self.session.pending().await.unwrap_or_default();
        let mut waits: Vec<_> = pending.interactions.iter().map(transcript::describe).collect();
        waits.extend(
            pending.custom_tools.iter().map(|(_, call)| format!("custom tool {:?}", call.name)),
        );
        let instead = match self.seen.outcome() {
            Some(outcome) => format!("the turn ended as {outcome}"),
            None if self.agent.has_stopped() => "the client has stopped".to_owned(),
            None if !waits.is_empty() => format!("the agent waits for {}", waits.join(" and ")),
            None if pending.turn_id.is_none() => "no turn is running".to_owned(),
            None => format!("the agent was still busy after {:?}", self.patience),
        };
        let message = format!("waited for {wanted}, but {instead}. So far: {}", self.seen);
        Error::new(ErrorKind::OutcomeUnknown, message)
    }
}

impl Drop for TestSession {
    fn drop(&mut self) {
        // Its first step stops the harness.
        let _ = futures_util::FutureExt::now_or_never(self.harness.shutdown());
    }
}
