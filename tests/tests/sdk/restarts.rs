//! What an agent's restart, or a session's move, must not lose or repeat.

use std::future::pending;
use std::sync::Arc;

use bma_executor_sdk::Result;
use bma_executor_sdk::executor::{AgentError, AgentHandler, Client, Turn};
use bma_executor_sdk::harness::store::MemoryStore;
use bma_executor_sdk::harness::{Executor, Harness};
use bma_executor_sdk::protocol::methods::TurnStart;
use bma_executor_sdk::protocol::types::{TurnOutcome, TurnStartParams};
use bma_tests::{Disk, Platform, agent, capability, log_of};

use serde_json::json;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio::time::sleep;

use crate::sdk::connection::start;
use crate::sdk::seconds;

/// Tells of each turn that it runs, and of each close.
struct Reporter(&'static str, mpsc::UnboundedSender<String>);

impl AgentHandler for Reporter {
    async fn run_turn(&self, turn: Turn) -> Result<(), AgentError> {
        Ok(self.1.send(format!("{} runs {}", self.0, turn.text()))?)
    }

    async fn close_session(&self, session_id: &str, _: &str) -> Result<(), AgentError> {
        Ok(self.1.send(format!("{} closes {session_id}", self.0))?)
    }
}

struct Fleet {
    harness: Harness,
    reports: (mpsc::UnboundedSender<String>, mpsc::UnboundedReceiver<String>),
    latest: Option<JoinHandle<Result<()>>>,
}

impl Fleet {
    fn new() -> Self {
        let harness = Harness::new(MemoryStore::new());
        Self { harness, reports: mpsc::unbounded_channel(), latest: None }
    }

    async fn start(&mut self, id: &'static str) -> Executor {
        let agent = Reporter(id, self.reports.0.clone());
        let client = Client::over(self.harness.pair(id)).serve_agent(agent, capability());
        self.latest = Some(tokio::spawn(client.run()));
        sleep(seconds(1)).await;
        self.harness.executor(id)
    }

    async fn kill_the_latest(&mut self) {
        sleep(seconds(1)).await;
        self.latest.take().unwrap().abort();
        sleep(seconds(1)).await;
    }

    async fn reports(&mut self) -> Vec<String> {
        sleep(seconds(1)).await;
        std::iter::from_fn(|| self.reports.1.try_recv().ok()).collect()
    }
}

#[tokio::test(start_paused = true)]
async fn turns_complete_after_a_failover_from_an_executor_that_had_restarted() -> Result<()> {
    let mut fleet = Fleet::new();
    for id in ["a", "a", "b"] {
        fleet.start(id).await.session("s").send("go").await?;
        fleet.kill_the_latest().await;
    }
    let log = log_of(&fleet.harness.session("s")).await;
    let outcomes: Vec<_> = log.iter().filter_map(|entry| entry.turn_outcome()).collect();
    assert_eq!(outcomes, [&TurnOutcome::Completed; 3]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_close_reaches_an_agent_that_has_restarted_and_one_that_was_left() -> Result<()> {
    let mut fleet = Fleet::new();
    for id in ["a", "b"] {
        fleet.start(id).await.session("s").send("go").await?;
    }
    fleet.kill_the_latest().await;
    assert!(!fleet.start("b").await.session("s").close("done").await?);
    assert_eq!(fleet.reports().await, ["a runs go", "b runs go", "b closes s", "a closes s"]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_repeated_start_runs_nothing_whether_or_not_the_agent_remembers_it() -> Result<()> {
    let params: TurnStartParams = serde_json::from_value(start("s", "t", "once")).unwrap();
    let mut fleet = Fleet::new();
    let executor = fleet.start("a").await;
    let first = executor.start_turn(params.clone()).await?;
    assert_eq!(fleet.reports().await, ["a runs once"]);
    assert_eq!(executor.start_turn(params.clone()).await?, first);

    fleet.kill_the_latest().await;
    let executor = fleet.start("a").await;
    let repeated = executor.start_turn(params.clone()).await?;
    assert_eq!(repeated.executor_session_ref, first.executor_session_ref);
    assert!(executor.call::<TurnStart>(params).await?.accepted);
    assert_eq!(fleet.reports().await, [""; 0]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_restart_ends_its_turn_though_the_disk_is_slower_than_the_connection() -> Result<()> {
    let harness = Harness::new(MemoryStore::new());
    let disk = Arc::new(Disk::default());
    let run = || {
        let client = Client::over(harness.pair("e")).outbox_storage(disk.mount(|| seconds(1) / 2));
        tokio::spawn(client.serve_agent(agent(|_| pending()), capability()).run())
    };
    let first = run();
    let session = harness.wait_for("e").await?.session("s");
    session.send("go").await?;
    sleep(seconds(5)).await;
    first.abort();
    let _second = run();
    sleep(seconds(5)).await;
    assert_eq!(log_of(&session).await.last().unwrap().turn_outcome(), Some(&TurnOutcome::Failed));
    Ok(())
}

/// So it goes when a start in doubt moves to another executor, and then back.
#[tokio::test(start_paused = true)]
async fn a_turn_whose_ending_was_refused_ends_when_its_start_is_repeated() {
    let (mut platform, link) = Platform::with_link();
    tokio::spawn(Client::over(link).serve_agent(agent(|_| async { Ok(()) }), capability()).run());
    let (mut peer, _) = platform.register().await;
    let input = json!([{"type": "text", "text": "go"}]);
    let params = json!({"session_id": "s", "turn_id": "t", "input_id": "i", "input": input});
    peer.call("turn.start", params.clone()).await;
    // Its first event, and the two that would end it in that one's place.
    for _ in 0..3 {
        let event = peer.expect("session.event").await;
        peer.refuse(&event, -32001).await;
    }
    sleep(seconds(1)).await;
    peer.call("turn.start", params).await;
    assert_eq!(peer.ack_event().await["event"]["type"], "session.error");
    assert_eq!(peer.ack_event().await["event"]["turn_outcome"], "failed");
}
