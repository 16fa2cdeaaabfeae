//! What an agent's author can count on when a turn is resumed.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use bma_executor_sdk::executor::{
    AgentError, AgentHandler, Client, HistoryItem, Interaction, OpenCall, Turn,
};
use bma_executor_sdk::harness::Record;
use bma_executor_sdk::protocol::types::EvaluatedPermissionType::{Allow, Ask};
use bma_executor_sdk::protocol::types::{ContentBlock, InteractionQuestion, TurnOutcome};
use bma_executor_sdk::testing::{TestSession, Transcript, at_every_kill_point};
use bma_executor_sdk::{BlockText, ErrorKind, Result, text_content};
use bma_tests::{Disk, Platform, RawPeer, agent, capability};
use serde_json::{Map, Value, json};
use tokio::time::sleep;

use crate::sdk::connection::start;
use crate::sdk::seconds;

/// Counts how often an effect has begun.
#[derive(Clone, Default)]
pub(crate) struct Runs(Arc<AtomicUsize>);

impl Runs {
    pub(crate) async fn effect(&self, time: u64) -> Result<Vec<ContentBlock>> {
        self.0.fetch_add(1, Relaxed);
        sleep(seconds(time)).await;
        Ok(text_content("done"))
    }

    pub(crate) fn count(&self) -> usize {
        self.0.load(Relaxed)
    }
}

/// Does the same each time, and knows nothing of resuming.
pub(crate) struct Deployer(pub(crate) Runs);

impl AgentHandler for Deployer {
    async fn run_turn(&self, turn: Turn) -> Result<(), AgentError> {
        if turn.text() != "deploy" {
            turn.say(format!("heard {}", turn.text())).await?;
            return Ok(());
        }
        turn.say("before").await?;
        let call = turn.tool_call("deploy", Map::new(), Ask).await?;
        if call.ask().await?.is_allowed() {
            call.run(self.0.effect(5)).await?;
        }
        let mut after = turn.message();
        after.push("after");
        Ok(after.finish().await?)
    }
}

async fn resuming(agent: impl AgentHandler) -> Result<TestSession> {
    TestSession::start_with(|client| client.serve_agent(agent, capability().with_turn_resume(true)))
        .await
}

fn cards(turn: &Transcript) -> usize {
    turn.entries().iter().filter(|entry| matches!(entry.record, Record::Interaction(_))).count()
}

fn is_unknown(result: &Result<String, String>) -> bool {
    result.as_ref().is_err_and(|text| text.contains("outcome_unknown"))
}

#[tokio::test(start_paused = true)]
async fn an_agent_that_starts_over_does_nothing_twice_wherever_it_is_killed() -> Result<()> {
    let mut unknown = 0;
    let points = at_every_kill_point(async |point| {
        let runs = Runs::default();
        let mut test = TestSession::start_to_be_killed(point, || Deployer(runs.clone())).await?;
        test.send("deploy").await?;
        test.interaction().await?;
        test.send("more").await?;
        test.allow().await?;
        let turn = test.end_of_turn().await?;
        assert_eq!(turn.messages(), ["before", "after", "heard more"]);
        assert_eq!((cards(&turn), turn.outcome()), (1, Some(&TurnOutcome::Completed)));
        assert_eq!(turn.event_types().len(), 7, "{turn}");
        let [result] = &turn.tool_results()[..] else { panic!("{turn}") };
        assert!(if is_unknown(result) {
            runs.count() <= 1
        } else {
            runs.count() == 1 && result.is_ok()
        });
        unknown += usize::from(is_unknown(result));
        Ok(())
    });
    assert!(points.await? > 20 && unknown > 0);
    Ok(())
}

/// Decides each step from what the turn has done, as a model does, and pays twice on purpose.
async fn model_loop(turn: Turn, runs: Runs) -> Result<(), AgentError> {
    for call in turn.take_open_calls() {
        match call {
            OpenCall::Own(call) => drop(call.run(runs.effect(1)).await?),
            OpenCall::Custom(call) => drop(call.result().await?),
            _ => unreachable!(),
        }
    }
    let is_a_step =
        |item: &HistoryItem| matches!(item, HistoryItem::ToolResult(_) | HistoryItem::Agent(_));
    let done = turn.progress()?.iter().filter(|item| is_a_step(item)).count();
    assert_eq!(turn.recovery_note().is_some(), turn.is_resumed());
    for step in done..4 {
        match step {
            0 | 1 => {
                drop(turn.tool_call("pay", Map::new(), Allow).await?.run(runs.effect(1)).await?)
            }
            2 => drop(turn.request_custom_tool("look", Map::new()).await?.result().await?),
            _ => {
                let question = Interaction::question(InteractionQuestion::new("Which?"));
                turn.say(turn.request_interaction(question).await?.answers.unwrap().concat())
                    .await?;
            }
        }
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_model_loop_goes_on_from_its_progress_wherever_it_is_killed() -> Result<()> {
    let points = at_every_kill_point(async |point| {
        let runs = Runs::default();
        let make = || {
            let runs = runs.clone();
            agent(move |turn| model_loop(turn, runs.clone()))
        };
        let mut test = TestSession::start_to_be_killed(point, make).await?;
        test.send("go").await?;
        test.finish_custom_tool("found").await?;
        test.answer(&["red"]).await?;
        let turn = test.end_of_turn().await?;
        assert_eq!((turn.messages(), cards(&turn)), (vec!["red".to_owned()], 1), "{turn}");
        let results = turn.tool_results();
        let succeeded = results.iter().filter(|result| result.is_ok()).count();
        assert!(results.len() == 2 && (succeeded..=2).contains(&runs.count()), "{turn}");
        assert_eq!(turn.event_types().len(), 8, "{turn}");
        Ok(())
    });
    assert!(points.await? > 30);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn an_interrupted_effect_runs_again_only_if_it_is_repeatable() -> Result<()> {
    for (is_repeatable, wanted_runs) in [(false, 1), (true, 2)] {
        let runs = Runs::default();
        let notes = Arc::new(Mutex::new(String::new()));
        let make = || {
            let runs = runs.clone();
            let notes = notes.clone();
            agent(move |turn| {
                let runs = runs.clone();
                *notes.lock().unwrap() = turn.recovery_note().unwrap_or_default();
                async move {
                    let call = turn.tool_call("fetch", Map::new(), Allow).await?;
                    let call = if is_repeatable { call.repeatable() } else { call };
                    turn.say(call.run(runs.effect(10)).await?.content.text()).await?;
                    Ok(())
                }
            })
        };
        let mut test = resuming(make()).await?;
        test.send("go").await?;
        sleep(seconds(1)).await;
        test.restart(make()).await?;
        let turn = test.end_of_turn().await?;
        assert_eq!(
            (runs.count(), is_unknown(&turn.tool_results()[0])),
            (wanted_runs, !is_repeatable)
        );
        assert_eq!(turn.messages()[0] == "done", is_repeatable);
        assert_eq!(notes.lock().unwrap().contains("\"fetch\""), !is_repeatable);
    }
    Ok(())
}

fn target(name: &str) -> Map<String, Value> {
    Map::from_iter([("target".to_owned(), name.into())])
}

#[tokio::test(start_paused = true)]
async fn an_approval_is_reused_only_for_the_same_tool_and_input() -> Result<()> {
    // Another input for the call, or for its card alone.
    for (called, shown) in [("live", "live"), ("test", "live")] {
        let asking = |called: &'static str, shown: &'static str| {
            agent(move |turn| async move {
                let call = turn.tool_call("deploy", target(called), Ask).await?;
                let approval =
                    call.ask_with(|card| card.with_tool("deploy", target(shown))).await?;
                sleep(seconds(10)).await;
                turn.say(approval.is_allowed().to_string()).await?;
                Ok(())
            })
        };
        let mut test = resuming(asking("test", "test")).await?;
        test.send("go").await?;
        test.allow().await?;
        sleep(seconds(1)).await;
        test.restart(asking(called, shown)).await?;
        assert_eq!(test.deny("no").await?.tool_input, Some(target("live")));
        assert_eq!(test.end_of_turn().await?.messages(), ["false"]);
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_run_that_strays_without_reading_its_progress_gets_no_effect() -> Result<()> {
    let runs = Runs::default();
    let paying = |to: &'static str| {
        let runs = runs.clone();
        agent(move |turn| {
            let runs = runs.clone();
            async move {
                turn.tool_call("pay", target(to), Allow).await?.run(runs.effect(0)).await?;
                std::future::pending().await
            }
        })
    };
    let mut test = resuming(paying("at noon")).await?;
    test.send("go").await?;
    sleep(seconds(1)).await;
    test.restart(paying("at one")).await?;
    let turn = test.end_of_turn().await?;
    assert!(turn.error().unwrap().message.as_ref().unwrap().contains("Turn::progress"));
    assert!(
        runs.count() == 1 && turn.tool_results()[1].as_ref().unwrap_err().contains("never ran")
    );
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_denied_call_does_not_run() -> Result<()> {
    let mut test = TestSession::start(agent(|turn| async move {
        let call = turn.tool_call("deploy", Map::new(), Ask).await?;
        call.ask().await?;
        let refusal = call.run(async { Err("it ran") }).await.unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::Invalid);
        Ok(())
    }))
    .await?;
    test.send("go").await?;
    test.deny("no").await?;
    assert_eq!(test.end_of_turn().await?.outcome(), Some(&TurnOutcome::Completed));
    Ok(())
}

fn guarded(runs: &Runs) -> impl AgentHandler + use<> {
    let runs = runs.clone();
    agent(move |turn| {
        let runs = runs.clone();
        async move {
            turn.tool_call("pay", Map::new(), Allow).await?.run(runs.effect(0)).await?;
            Ok(())
        }
    })
}

/// Acks the turn's events, and gives the text of its error, if it has one.
async fn error_of_the_turn(peer: &mut RawPeer) -> String {
    let mut error = String::new();
    loop {
        let event = &peer.ack_event().await["event"];
        error += event["error"]["message"].as_str().unwrap_or_default();
        if event["type"] == "session.status_idle" {
            return error;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_guard_of_an_agent_that_does_not_resume_asks_whether_the_turn_is_open() {
    for (refusal, wanted_runs) in [(-32007, 0), (-32001, 0), (-32601, 1)] {
        let runs = Runs::default();
        let (mut platform, link) = Platform::with_link();
        tokio::spawn(Client::over(link).serve_agent(guarded(&runs), capability()).run());
        let (mut peer, _) = platform.register().await;
        peer.call("turn.start", start("s", "t", "go")).await;
        peer.ack_event().await;
        peer.ack_event().await;
        let probe = peer.expect("session.history").await;
        assert_eq!(runs.count(), 0);
        peer.refuse(&probe, refusal).await;
        error_of_the_turn(&mut peer).await;
        assert_eq!(runs.count(), wanted_runs);
    }
}

#[tokio::test(start_paused = true)]
async fn with_no_working_log_an_effect_runs_only_if_an_outbox_file_remembers_the_turn() {
    for has_file in [false, true] {
        let runs = Runs::default();
        let (mut platform, link) = Platform::with_link();
        let mut client =
            Client::over(link).serve_agent(guarded(&runs), capability().with_turn_resume(true));
        if has_file {
            client = client.outbox_storage(Arc::<Disk>::default().mount(|| seconds(0)));
        }
        tokio::spawn(client.run());
        let (mut peer, _) = platform.register().await;
        peer.request("turn.start", start("s", "t", "go")).await;
        let append = peer.expect("working_log.append").await;
        peer.refuse(&append, -32601).await;
        if has_file {
            peer.ack_event().await;
            peer.ack_event().await;
            let probe = peer.expect("session.history").await;
            peer.refuse(&probe, -32601).await;
        }
        let error = error_of_the_turn(&mut peer).await;
        assert_eq!(
            (runs.count() == 1, error.contains("keeps no working log")),
            (has_file, !has_file),
            "{error}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_harness_that_acknowledges_any_method_counts_as_keeping_no_working_log() {
    let runs = Runs::default();
    let (mut platform, link) = Platform::with_link();
    let declared = capability().with_turn_resume(true);
    tokio::spawn(Client::over(link).serve_agent(guarded(&runs), declared).run());
    let (mut peer, _) = platform.register().await;
    peer.request("turn.start", start("s", "t", "go")).await;
    let append = peer.expect("working_log.append").await;
    peer.answer(&append, json!({"accepted": true})).await;
    assert!(error_of_the_turn(&mut peer).await.contains("keeps no working log"));
    assert_eq!(runs.count(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_working_log_that_cannot_be_read_fails_the_turn_and_runs_nothing() {
    let ours = "bma_rust.turn_step";
    let step = |format: u32, first: u32, step: Value| json!({"format": format, "turn_id": "t", "first_sequence": first, "step": step});
    for (kind, payload, cause) in [
        ("agent.message", json!({}), "another SDK"),
        (ours, step(2, 1, json!("run_finished")), "a newer release"),
        (ours, step(1, 1, json!({"began": 7})), "damaged"),
        (ours, step(1, 9, json!("run_finished")), "damaged"),
        (ours, json!({}), "damaged"),
    ] {
        let (mut platform, link) = Platform::with_link();
        let untouched = agent(|_| async { panic!("it ran") });
        tokio::spawn(
            Client::over(link).serve_agent(untouched, capability().with_turn_resume(true)).run(),
        );
        let (mut peer, _) = platform.register().await;
        peer.request("turn.start", start("s", "t", "go")).await;
        let append = peer.expect("working_log.append").await;
        peer.answer(&append, json!({"last_sequence": 1})).await;
        let read = peer.expect("working_log.read").await;
        let entry = json!({"sequence": 1, "id": "a", "type": kind, "payload": payload});
        peer.answer(&read, json!({"entries": [entry], "has_more": false, "acked_sequence": 0}))
            .await;
        let append = peer.expect("working_log.append").await;
        peer.answer(&append, json!({"last_sequence": 4})).await;
        let error = error_of_the_turn(&mut peer).await;
        assert!(error.contains(cause), "{error}");
    }
}
