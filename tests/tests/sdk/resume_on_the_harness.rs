//! Where and when the harness starts an interrupted turn again, and what users can do meanwhile.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use bma_executor_sdk::executor::{AgentHandler, Client, Shutdown};
use bma_executor_sdk::harness::store::MemoryStore;
use bma_executor_sdk::harness::{
    AgentPlatform, Harness, InterruptedTurn, Record, Resumption, Session, UserMessage,
};
use bma_executor_sdk::protocol::types::{AgentEvent, AgentTurnConfig, InteractionScope};
use bma_executor_sdk::{BlockText, Result};
use bma_tests::{Disk, FaultyStore, agent, capability, log_of};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::sleep;

use crate::sdk::resume::{Deployer, Runs};
use crate::sdk::seconds;

pub(crate) struct Process {
    task: JoinHandle<Result<Shutdown>>,
    on_stop: oneshot::Sender<()>,
}

impl Process {
    pub(crate) fn run(client: Client, agent: impl AgentHandler) -> Self {
        let (on_stop, stop) = oneshot::channel();
        let client = client.serve_agent(agent, capability().with_turn_resume(true));
        let signal = async {
            if stop.await.is_err() {
                std::future::pending().await
            }
        };
        Self { task: tokio::spawn(client.run_until(signal)), on_stop }
    }

    pub(crate) async fn start(harness: &Harness, id: &str, agent: impl AgentHandler) -> Self {
        let process = Self::run(Client::over(harness.pair(id)), agent);
        sleep(seconds(1)).await;
        process
    }

    pub(crate) async fn kill(self) {
        self.task.abort();
        sleep(seconds(1)).await;
    }

    pub(crate) async fn stop(self) -> Shutdown {
        self.on_stop.send(()).unwrap();
        self.task.await.unwrap().unwrap()
    }
}

/// The log in short.
pub(crate) async fn story(session: &Session) -> String {
    let told = log_of(session).await.into_iter().filter_map(|entry| {
        Some(match &entry.record {
            Record::TurnStarted(turn) => format!("on:{}", turn.executor_id),
            Record::TurnResumed(turn) => format!("resumed:{}", turn.executor_id),
            Record::Interaction(_) => "card".to_owned(),
            Record::InteractionAnswered(_) => "answer".to_owned(),
            Record::InteractionCanceled(_) => "withdrawn".to_owned(),
            _ => match entry.event()? {
                AgentEvent::AgentMessage(message) => message.content.text(),
                AgentEvent::AgentToolResult(result) => result.content.as_ref()?.text(),
                AgentEvent::SessionError(failure) => {
                    format!("({})", failure.error.message.as_ref()?)
                }
                AgentEvent::SessionStatusIdle(idle) => idle.turn_outcome.to_string(),
                _ => return None,
            },
        })
    });
    told.collect::<Vec<_>>().join(" ")
}

async fn allow(session: &Session) -> Result<()> {
    let card = session.pending().await?.interactions.remove(0);
    session.allow(&card.interaction_id, InteractionScope::Once).await?;
    sleep(seconds(10)).await;
    Ok(())
}

async fn deploy(session: Session) -> Result<Session> {
    session.send("deploy").await?;
    sleep(seconds(1)).await;
    Ok(session)
}

fn deployer() -> Deployer {
    Deployer(Runs::default())
}

#[tokio::test(start_paused = true)]
async fn what_a_user_does_while_no_agent_runs_is_taken_with_an_outbox_file_or_without() -> Result<()>
{
    for disk in [None, Some(Arc::<Disk>::default())] {
        let harness = Harness::new(MemoryStore::new());
        let run = || {
            let client = Client::over(harness.pair("a"));
            let client = match &disk {
                Some(disk) => client.outbox_storage(disk.mount(|| seconds(0))),
                None => client,
            };
            Process::run(client, deployer())
        };
        let first = run();
        let session = harness.wait_for("a").await?.session("s");
        session.send("hello").await?;
        sleep(seconds(1)).await;
        let session = deploy(session).await?;
        assert!(!session.pending().await?.waits_for_executor);
        first.kill().await;
        session.send("one").await?;
        sleep(seconds(300)).await;
        assert!(session.pending().await?.waits_for_executor);
        assert!(harness.sessions(None, 1).await?.sessions[0].waits_for_executor);
        assert!(!session.send("two").await?.started_turn);
        allow(&session).await?;
        let _second = run();
        sleep(seconds(10)).await;
        assert_eq!(
            story(&session).await,
            "on:a heard hello completed on:a before card answer resumed:a done after heard one heard two completed"
        );
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn only_a_pools_turn_moves_after_the_lease_and_two_processes_start_it_once() -> Result<()> {
    let store = FaultyStore::new(|_| None);
    let [here, there] = [0, 1].map(|process| Harness::new(store.in_process(process)));
    let first = Process::start(&here, "a", deployer()).await;
    let pooled = deploy(here.pool().session("pooled")).await?;
    let fixed = deploy(here.executor("a").session("fixed")).await?;
    let runs = Runs::default();
    let _b = Process::start(&here, "b", Deployer(runs.clone())).await;
    let _c = Process::start(&there, "c", Deployer(runs.clone())).await;
    first.kill().await;
    sleep(seconds(50)).await;
    assert_eq!(story(&pooled).await, "on:a before card");
    sleep(seconds(15)).await;
    allow(&there.session("pooled")).await?;
    let told = story(&pooled).await.replace("resumed:c", "resumed:b");
    assert_eq!(
        (&*told, runs.count()),
        ("on:a before card resumed:b answer done after completed", 1)
    );

    sleep(seconds(570)).await;
    assert_eq!(story(&fixed).await, "on:a before card");
    sleep(seconds(45)).await;
    assert_eq!(
        story(&fixed).await,
        "on:a before card withdrawn (no executor took the turn up within 10 minutes) failed"
    );
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn rolling_deploys_cost_no_turn_cut_no_effect_and_wait_for_no_lease() -> Result<()> {
    let harness = Harness::new(MemoryStore::new());
    let mut old = Process::start(&harness, "0", deployer()).await;
    let session = deploy(harness.pool().session("s")).await?;
    for number in 1..=6 {
        let new = Process::start(&harness, &number.to_string(), deployer()).await;
        if number == 6 {
            let card = session.pending().await?.interactions.remove(0);
            session.allow(&card.interaction_id, InteractionScope::Once).await?;
            sleep(seconds(1)).await;
        }
        assert_eq!(std::mem::replace(&mut old, new).stop().await, Shutdown::default());
        sleep(seconds(1)).await;
    }
    let told = story(&session).await.replace("after resumed:6", "resumed:6 after");
    assert_eq!(
        told,
        "on:0 before card resumed:1 resumed:2 resumed:3 resumed:4 resumed:5 answer done resumed:6 after completed"
    );
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_turn_that_was_resumed_three_times_in_vain_fails() -> Result<()> {
    let harness = Harness::new(MemoryStore::new());
    let mut process = Process::start(&harness, "a", deployer()).await;
    let session = deploy(harness.executor("a").session("s")).await?;
    for _ in 0..4 {
        process.kill().await;
        process = Process::start(&harness, "a", deployer()).await;
    }
    assert_eq!(
        story(&session).await,
        "on:a before card resumed:a resumed:a resumed:a withdrawn (the turn was resumed 3 times and got no further) failed"
    );
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn an_abandoned_turn_moves_at_once_and_its_old_agent_can_do_nothing_more() -> Result<()> {
    let harness = Harness::new(MemoryStore::new());
    let runs = Runs::default();
    let slow = || {
        let runs = runs.clone();
        agent(move |turn| {
            let runs = runs.clone();
            async move {
                let call = turn.tool_call("pay", Default::default(), "allow".into()).await?;
                sleep(seconds(5)).await;
                call.run(runs.effect(0)).await?;
                Ok(())
            }
        })
    };
    let _a = Process::start(&harness, "a", slow()).await;
    let session = deploy(harness.pool().session("s")).await?;
    assert!(session.abandon().await?);
    sleep(seconds(20)).await;
    assert_eq!(runs.count(), 0);
    let _b = Process::start(&harness, "b", slow()).await;
    sleep(seconds(10)).await;
    assert_eq!((&*story(&session).await, runs.count()), ("on:a resumed:b done completed", 1));
    harness.executor("a").session("s").send("again").await?;
    sleep(seconds(10)).await;
    assert_eq!(runs.count(), 2);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_cancel_ends_a_turn_that_has_no_agent_at_once_and_for_good() -> Result<()> {
    for absence in [0, 100] {
        let harness = Harness::new(MemoryStore::new());
        let first = Process::start(&harness, "a", deployer()).await;
        let session = deploy(harness.executor("a").session("s")).await?;
        first.kill().await;
        sleep(seconds(absence)).await;
        assert!(session.cancel().await?);
        assert_eq!(story(&session).await, "on:a before card withdrawn canceled");
        let _second = Process::start(&harness, "a", deployer()).await;
        session.send("hello").await?;
        sleep(seconds(1)).await;
        assert_eq!(
            story(&session).await,
            "on:a before card withdrawn canceled on:a heard hello completed"
        );
    }
    Ok(())
}

/// Gives new metadata, and keeps turns off the executor `b`.
struct Renewing(MemoryStore);

impl AgentPlatform for Renewing {
    type Store = MemoryStore;

    fn store(&self) -> &MemoryStore {
        &self.0
    }

    async fn resume_turn(&self, turn: &InterruptedTurn) -> Result<Option<Resumption>> {
        let metadata =
            BTreeMap::from([("token".to_owned(), format!("new for {}", turn.session_id))]);
        Ok(Some(Resumption::new().with_metadata(metadata).filter(|executor| executor.id() != "b")))
    }
}

#[tokio::test(start_paused = true)]
async fn metadata_and_a_pools_filter_come_from_the_hook_and_the_rest_from_the_store() -> Result<()>
{
    for (has_hook, has_metadata, wanted) in [
        (true, true, "on:a resumed:c"),
        (false, true, "on:a (the executor is gone, and the turn's metadata with it) failed"),
        (false, false, "on:a (the executor is gone) failed"),
    ] {
        let store = MemoryStore::new();
        let harness = if has_hook { Harness::new(Renewing(store)) } else { Harness::new(store) };
        let starts = Arc::new(Mutex::new(Vec::new()));
        let noting = || {
            let starts = starts.clone();
            agent(move |turn| {
                starts.lock().unwrap().push(turn.params().clone());
                std::future::pending()
            })
        };
        let first = Process::start(&harness, "a", noting()).await;
        let config = AgentTurnConfig::new().with_system("long ".repeat(2000));
        let mut message = UserMessage::from("go").with_config(config).with_deadline(seconds(3600));
        if has_metadata {
            message =
                message.with_metadata(BTreeMap::from([("token".to_owned(), "old".to_owned())]));
        }
        let session = harness.pool().filter(|executor| executor.id() != "b").session("s");
        session.send(message).await?;
        let _others = [
            Process::start(&harness, "b", noting()).await,
            Process::start(&harness, "c", noting()).await,
        ];
        first.stop().await;
        sleep(seconds(1)).await;
        assert_eq!(story(&session).await, wanted);
        if let [first, second] = &starts.lock().unwrap()[..] {
            assert_eq!(
                (&first.turn_id, &first.input_id, &first.input, &first.config),
                (&second.turn_id, &second.input_id, &second.input, &second.config)
            );
            assert_eq!(second.metadata.as_ref().unwrap()["token"], "new for s");
            assert!((3_000_000..=3_600_000).contains(&second.deadline_ms.unwrap()));
        }
    }
    Ok(())
}
