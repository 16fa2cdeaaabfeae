//! What an application that hosts agents sees.

use std::sync::atomic::{AtomicU32, Ordering};

use bma_executor_sdk::executor::{Client, ConnectionState};
use bma_executor_sdk::harness::store::MemoryStore;
use bma_executor_sdk::harness::{Entry, Executor, Harness, Record, Update, UserMessage};
use bma_executor_sdk::protocol::methods::{ProcessList, SessionEvent};
use bma_executor_sdk::protocol::types::EvaluatedPermissionType::Ask;
use bma_executor_sdk::protocol::types::{
    AgentCapability, InteractionScope, JsonRpcErrorCode, ProcessListParams, SessionEventResult,
    TurnInputParams, TurnOutcome,
};
use bma_executor_sdk::{BlockText, ErrorKind, Result};
use bma_tests::{Fault, FaultyStore, Network, RawPeer, agent, capability, log_of};
use serde_json::{Map, json};
use tokio::time::sleep;

use crate::sdk::guards::{event, harness_with, open_turn};
use crate::sdk::seconds;

/// Its agent says as many messages as the input names, or else asks for an approval.
fn client(client: Client) -> Client {
    let worker = agent(|turn| async move {
        match turn.text().parse::<u32>() {
            Ok(count) => {
                for number in 0..count {
                    turn.say(number.to_string()).await?;
                }
            }
            Err(_) => {
                turn.tool_call("bash", Map::new(), Ask).await?.ask().await?;
            }
        }
        Ok(())
    });
    client.serve_agent(worker, capability())
}

async fn join(harness: &Harness, executor_id: &str) -> Result<Executor> {
    tokio::spawn(client(Client::over(harness.pair(executor_id))).run());
    harness.wait_for(executor_id).await
}

fn outcomes(log: &[Entry]) -> Vec<TurnOutcome> {
    log.iter().filter_map(Entry::turn_outcome).cloned().collect()
}

#[tokio::test(start_paused = true)]
async fn a_reloaded_page_rebuilds_the_conversation_and_goes_on() -> Result<()> {
    let harness = Harness::new(MemoryStore::new());
    join(&harness, "e").await?.session("s").send("may I?").await?;
    harness.session("s").send("1").await?;
    sleep(seconds(1)).await;

    let page = harness.session("s");
    let history = log_of(&page).await;
    let inputs = history.iter().filter_map(|entry| match &entry.record {
        Record::Input(input) => Some(input.input.text()),
        _ => None,
    });
    assert_eq!(inputs.collect::<Vec<_>>(), ["may I?", "1"]);
    let pending = page.pending().await?;
    let mut live = page.subscribe(pending.next_position);
    let approval = &pending.interactions[0].interaction_id;
    page.allow(approval, InteractionScope::Session).await?;
    assert_eq!(page.deny(approval, "").await.unwrap_err().kind(), ErrorKind::Stale);

    let Some(Update::Stored(next)) = live.next().await else { panic!("no entry") };
    assert_eq!(next.position, history.len() as u64);
    assert!(matches!(next.record, Record::InteractionAnswered(_)), "{next:?}");
    while live.next().await.unwrap().turn_outcome().is_none() {}
    assert_eq!((page.pending().await?.turn_id, page.cancel().await?), (None, false));
    harness.shutdown().await;
    assert_eq!(live.next().await, None);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_slow_subscriber_holds_up_nobody_and_misses_nothing() -> Result<()> {
    let harness = Harness::new(MemoryStore::new());
    let session = join(&harness, "e").await?.session("s");
    let mut quick = session.subscribe(0);
    let mut slow = session.subscribe(0);
    session.send("2000").await?;
    assert_eq!(slow.next().await.unwrap().entry().unwrap().position, 0);
    while quick.next().await.unwrap().turn_outcome().is_none() {}
    for position in 1..2004 {
        assert_eq!(slow.next().await.unwrap().entry().unwrap().position, position);
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn what_a_caller_must_branch_on_is_typed() -> Result<()> {
    let harness = harness_with(MemoryStore::new());
    let executor = harness.executor("a");
    assert_eq!(executor.session("s").send("hi").await.unwrap_err().kind(), ErrorKind::Offline);
    assert_eq!(harness.session("s").send("hi").await.unwrap_err().kind(), ErrorKind::Invalid);

    let mut peer = RawPeer::executor(&harness, "token-a", &[]).await;
    open_turn(&harness, &mut peer, "s").await;
    let empty = TurnInputParams::new(Vec::new(), "i", "s", "t");
    assert_eq!(executor.send_turn_input(empty).await.unwrap_err().kind(), ErrorKind::Invalid);
    let content = serde_json::from_value(json!([{"type": "text", "text": "hi"}])).unwrap();
    let input = TurnInputParams::new(content, "i", "s", "t");
    let (over, ()) = tokio::join!(executor.send_turn_input(input.clone()), async {
        let request = peer.expect("turn.input").await;
        peer.refuse(&request, -32013).await;
    });
    assert_eq!(over.unwrap_err().kind(), ErrorKind::TurnOver);
    let unknown = executor.send_turn_input(input).await.unwrap_err();
    assert!(unknown.kind() == ErrorKind::OutcomeUnknown && unknown.is_retryable());
    let huge = executor.session("other").send("x".repeat(17 << 20)).await;
    assert_eq!(huge.unwrap_err().kind(), ErrorKind::TooLarge);
    let ungranted = executor.call::<ProcessList>(ProcessListParams::new("s")).await.unwrap_err();
    assert_eq!(ungranted.code(), Some(JsonRpcErrorCode::CAPABILITY_UNAVAILABLE));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_session_moves_to_another_executor_only_between_turns() -> Result<()> {
    let harness = Harness::new(MemoryStore::new());
    let first = join(&harness, "a").await?.session("s");
    let second = join(&harness, "b").await?.session("s");
    assert_eq!(harness.executors().iter().map(Executor::id).collect::<Vec<_>>(), ["a", "b"]);
    first.send("wait").await?;
    assert!(!second.send("steer").await?.started_turn);
    second.cancel().await?;
    sleep(seconds(1)).await;
    assert!(second.send("1").await?.lost_context);
    sleep(seconds(1)).await;
    first.send("1").await?;
    sleep(seconds(1)).await;
    let log = log_of(&first).await;
    let runners = log.iter().filter_map(|entry| match &entry.record {
        Record::TurnStarted(turn) => Some(turn.executor_id.as_str()),
        _ => None,
    });
    assert_eq!(runners.collect::<Vec<_>>(), ["a", "b", "a"]);
    assert_eq!(
        outcomes(&log),
        [TurnOutcome::Canceled, TurnOutcome::Completed, TurnOutcome::Completed]
    );
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_drained_executor_takes_no_new_session_until_its_process_ends() -> Result<()> {
    let harness = Harness::new(MemoryStore::new());
    let client = client(Client::over(harness.pair("e")));
    let handle = client.handle();
    let first = tokio::spawn(client.run());
    let executor = harness.wait_for("e").await?;
    executor.session("old").send("0").await?;
    assert_eq!(executor.drain("deploy").await?.active_sessions, ["old"]);
    assert_eq!(*handle.state().borrow(), ConnectionState::Draining);
    let message = UserMessage::from("0");
    let refused = executor.session("new").send(message.clone()).await.unwrap_err();
    assert_eq!(refused.code(), Some(JsonRpcErrorCode::EXECUTOR_BUSY));
    executor.disconnect();
    sleep(seconds(2)).await;
    assert!(executor.is_draining() && *handle.state().borrow() == ConnectionState::Draining);

    first.abort();
    let second = self::client(Client::over(harness.pair("e")));
    let handle = second.handle();
    tokio::spawn(second.run());
    sleep(seconds(2)).await;
    assert!(executor.session("new").send(message).await?.started_turn);

    handle.update_capabilities(|all| all.with_agent(AgentCapability::new(false)));
    sleep(seconds(1)).await;
    assert_eq!(executor.agent_capability(), None);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_restarted_harness_gives_open_turns_one_lease() -> Result<()> {
    for executor_returns in [true, false] {
        let store = MemoryStore::new();
        let network = Network::default();
        let first = harness_with(store.clone());
        network.route_to(Some(&first));
        tokio::spawn(client(Client::direct("", "token-a").link(network.link())).run());
        first.wait_for("a").await?.session("s").send("wait").await?;
        sleep(seconds(1)).await;
        first.shutdown().await;

        let second = harness_with(store);
        network.route_to(Some(&second).filter(|_| executor_returns));
        sleep(seconds(59)).await;
        assert_eq!(second.session("s").pending().await?.interactions.len(), 1);
        sleep(seconds(60)).await;
        let expected = if executor_returns { vec![] } else { vec![TurnOutcome::Failed] };
        assert_eq!(outcomes(&log_of(&second.session("s")).await), expected);
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn an_executor_back_after_its_lease_has_its_turn_cancelled_and_its_events_kept() {
    let harness = harness_with(MemoryStore::new());
    let mut peer = RawPeer::executor(&harness, "token-a", &[]).await;
    open_turn(&harness, &mut peer, "s").await;
    assert_eq!(peer.closed().await, 1001);
    sleep(seconds(1)).await;
    let mut peer = RawPeer::executor(&harness, "token-a", &["s"]).await;
    assert_eq!(peer.expect("turn.cancel").await["params"]["turn_id"], "t");
    assert_eq!(
        peer.call("session.event", event("s", 1, "late")).await["result"]["acked_sequence"],
        1
    );
    let log = log_of(&harness.session("s")).await;
    assert_eq!(outcomes(&log), [TurnOutcome::Failed]);
    assert!(matches!(log.last().unwrap().record, Record::LateEvent(_)));
}

#[tokio::test(start_paused = true)]
async fn a_turn_that_has_ended_in_the_log_and_blocks_a_start_is_cancelled() {
    let harness = harness_with(MemoryStore::new());
    let mut peer = RawPeer::executor(&harness, "token-a", &[]).await;
    open_turn(&harness, &mut peer, "s").await;
    let mut idle = event("s", 1, "");
    idle["event"] = json!({"type": "session.status_idle", "stop_reason": {"type": "end_turn"},
        "turn_outcome": "completed"});
    peer.call("session.event", idle).await;
    peer.call("session.event", event("s", 2, "it runs again")).await;

    tokio::spawn(async move { harness.session("s").send("next").await });
    let start = peer.expect("turn.start").await;
    peer.refuse(&start, -32013).await;
    assert_eq!(peer.expect("turn.cancel").await["params"]["turn_id"], "t");
}

#[tokio::test(start_paused = true)]
async fn events_of_assigned_sessions_go_to_the_applications_handler() -> Result<()> {
    let harness = Harness::builder(MemoryStore::new())
        .token("token-a", "a")
        .on::<SessionEvent>(|from, _| async move { Ok(SessionEventResult::new(true, from.id())) })
        .build()?;
    let mut peer = RawPeer::executor(&harness, "token-a", &[]).await;
    let assigned = json!({"session_id": "s", "event": {"type": "user.tool_result"}});
    assert_eq!(peer.call("session.event", assigned).await["result"]["event_id"], "a");
    assert_eq!(peer.call("session.event", event("s", 1, "hi")).await["error"]["code"], -32007);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_subscriber_gets_events_and_deltas_in_the_agents_order() -> Result<()> {
    // A delta that would wait more than 3 s is dropped, and is never out of its place.
    for (window, delay, has_deltas) in [(1, 1, true), (8, 1, true), (1, 8, false)] {
        let harness = Harness::new(FaultyStore::on("tool_use", Fault::Delay(seconds(delay) / 2)));
        let working = agent(|turn| async move {
            for _ in 0..2 {
                turn.tool_call("bash", Map::new(), Ask).await?.finish(Vec::new()).await?;
                turn.message().push("done");
            }
            Ok(())
        });
        let client = Client::over(harness.pair("e")).event_window(window);
        tokio::spawn(client.serve_agent(working, capability()).run());
        let session = harness.wait_for("e").await?.session("s");
        let mut updates = session.subscribe(2);
        let mut seen = Vec::new();
        session.send("go").await?;
        while let Some(update) = updates.next().await.filter(|it| it.turn_outcome().is_none()) {
            seen.push(update.event().map_or("delta", |event| event.tag()).to_owned());
        }
        let mut step = vec!["agent.tool_use", "agent.tool_result", "delta", "agent.message"];
        step.retain(|kind| has_deltas || *kind != "delta");
        assert_eq!(seen[1..], step.repeat(2));
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn an_answer_is_logged_once_and_before_its_turn_ends_though_the_store_fails() -> Result<()> {
    for fault in [Fault::Fail, Fault::FailAfterwards] {
        let failures = AtomicU32::new(0);
        let harness = Harness::new(FaultyStore::new(move |commit| {
            let is_it = commit.entries.iter().any(|it| it.json.contains("interaction_answered"));
            (is_it && failures.fetch_add(1, Ordering::Relaxed) < 2).then_some(fault)
        }));
        let session = join(&harness, "e").await?.session("s");
        session.send("may I?").await?;
        sleep(seconds(1)).await;
        let id = session.pending().await?.interactions.remove(0).interaction_id;
        while session.deny(&id, "no").await.is_err_and(|error| error.is_retryable()) {}
        sleep(seconds(5)).await;
        let log = log_of(&session).await;
        let is_answer = |entry: &&Entry| matches!(entry.record, Record::InteractionAnswered(_));
        let answers = log.iter().filter(is_answer).map(|entry| entry.position);
        assert_eq!((answers.collect::<Vec<_>>(), log.len()), (vec![5], 8), "{log:?}");
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_capability_update_ahead_of_the_registrations_answer_is_kept() {
    let harness = harness_with(FaultyStore::new(|_| Some(Fault::Delay(seconds(1)))));
    let mut peer = RawPeer::dial(&harness, "token-a", "bma.executor.v1.1").await.unwrap();
    let _ = tokio::time::timeout(seconds(1) / 2, peer.register("bma.executor.v1.1", &[])).await;
    let update = json!({"capabilities": {"agent": {"enabled": true, "max_sessions": 3.0}}});
    peer.notify("executor.capabilities.update", update).await;
    let agent = harness.wait_for("a").await.unwrap().agent_capability();
    assert_eq!(agent.unwrap().max_sessions, Some(3));
}
