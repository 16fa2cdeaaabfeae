//! A harness on loopback, and bridges to it.

use std::process::Stdio;
use std::time::Duration;

use bma_executor_sdk::harness::store::MemoryStore;
use bma_executor_sdk::harness::{Entry, Harness, Record, Sent, Session, Subscription, UserMessage};
use bma_executor_sdk::protocol::types::AgentEvent;
use bma_executor_sdk::{BlockText, Result};
use tokio::process::{Child, Command};

pub const AGENT: &str = env!("CARGO_BIN_EXE_small-agent-under-test");

/// Turns a hang into a failure.
pub async fn in_time<T>(work: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(120), work).await.expect("it hangs")
}

pub fn bridge() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_acp-under-test"));
    command.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).kill_on_drop(true);
    command
}

pub struct Rig {
    pub harness: Harness,
    pub folder: tempfile::TempDir,
    pub session: Session,
    updates: Subscription,
    url: String,
}

impl Rig {
    pub async fn new() -> Self {
        let harness = Harness::builder(MemoryStore::new()).token("hunter2", "e").build().unwrap();
        let url = harness.listen("127.0.0.1:0").await.unwrap();
        let session = harness.executor("e").session("s");
        Self {
            updates: session.subscribe(0),
            session,
            harness,
            folder: tempfile::tempdir().unwrap(),
            url,
        }
    }

    pub async fn start(&self, flags: &[&str], can_load: bool) -> Child {
        let mut command = bridge();
        let executor = self.harness.executor("e");
        in_time(async {
            while executor.is_connected() {
                tokio::task::yield_now().await;
            }
        })
        .await;
        command.envs([("BMA_WS_URL", &*self.url), ("BMA_WS_TOKEN", "hunter2")]);
        command.env("XDG_STATE_HOME", self.folder.path().join("state"));
        command.envs(can_load.then_some(("SMALL_AGENT_STATE", self.folder.path())));
        command.arg("--dir").arg(self.folder.path()).args(flags).args(["--", AGENT]);
        let child = command.stderr(Stdio::piped()).spawn().unwrap();
        in_time(self.harness.wait_for("e")).await.unwrap();
        child
    }

    async fn next_entry(&mut self) -> Entry {
        loop {
            if let Some(entry) = in_time(self.updates.next()).await.unwrap().entry() {
                return entry.clone();
            }
        }
    }

    /// The events up to the turn's end, or to a question, whose id is then the last item.
    pub async fn events(&mut self) -> Vec<String> {
        let mut told = Vec::new();
        loop {
            let entry = self.next_entry().await;
            told.push(match (&entry.record, entry.event()) {
                (Record::Interaction(asked), _) => asked.interaction_id.clone(),
                (_, Some(AgentEvent::AgentMessage(it))) => it.content.text(),
                (_, Some(AgentEvent::AgentThinking(it))) => {
                    format!("({})", it.content.clone().unwrap().text())
                }
                (_, Some(AgentEvent::AgentToolUse(it))) => {
                    let permission = &it.evaluated_permission.as_ref().unwrap().type_;
                    format!("{permission} {} {}", it.name, serde_json::json!(it.input))
                }
                (_, Some(AgentEvent::AgentToolResult(it))) => {
                    format!(
                        "{} {}",
                        if it.is_error == Some(true) { "!" } else { "=" },
                        it.content.clone().unwrap().text()
                    )
                }
                (_, Some(AgentEvent::SessionError(it))) => {
                    format!("{}: {}", it.error.type_, it.error.message.clone().unwrap())
                }
                (_, Some(AgentEvent::SessionStatusIdle(it))) => it.turn_outcome.to_string(),
                _ => continue,
            });
            if entry.turn_outcome().is_some() || entry.event().is_none() {
                return told;
            }
        }
    }

    pub async fn exchange(
        &mut self,
        message: impl Into<UserMessage>,
    ) -> Result<(Sent, Vec<String>)> {
        Ok((self.session.send(message).await?, self.events().await))
    }

    pub async fn say(&mut self, message: impl Into<UserMessage>) -> Vec<String> {
        self.exchange(message).await.unwrap().1
    }

    /// Starts a turn that says the agent's process id, and then does `step`. Gives that id.
    pub async fn begin(&mut self, step: &str) -> String {
        let mut live = self.session.subscribe(self.session.pending().await.unwrap().next_position);
        self.session.send(format!("pid; {step}")).await.unwrap();
        loop {
            if let Some(bma_executor_sdk::harness::Update::Delta(delta)) =
                in_time(live.next()).await
            {
                return delta.text.clone();
            }
        }
    }
}
