//! What an application that hosts agents sees.

use bma_executor_sdk::executor::{Client, ConnectionState};
use bma_executor_sdk::harness::store::{MemoryStore, check_conformance};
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

use crate::guards::{event, harness_with, open_turn};
use crate::seconds;

/// Its agent says as many messages as the input names, or else asks for an approval.
fn client(client: Client) -> Client {
    let worker = agent(|turn| async move {
        match turn.text().parse::<u32>() {
            Ok(count) => {
                for number in 0..count {
                    turn.say(number.to_string()).await?;
                }
            }
            Err(_) => drop(turn.tool_call("bash", Map::new(), Ask).await?.ask().await?),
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

#[tokio::test]
async fn the_memory_store_conforms_and_a_broken_one_does_not() {
    check_conformance(&MemoryStore::new()).await.unwrap();
    let forgetful = FaultyStore::new(|commit| (commit.version == 3).then_some(Fault::Reject));
    assert!(check_conformance(&forgetful).await.is_err());
}

#[tokio::test(start_paused = true)]
async fn a_reloaded_page_rebuilds_the_conversation_and_goes_on() -> Result<()> {
    let harness = Harness::new(MemoryStore::new());
    join(&harness, "e").await?.session("s").send("may I?").await?;
    harness.session("s").send("and this").await?;
    sleep(seconds(1)).await;

    let page = harness.session("s");
    let history = log_of(&page).await;
    let inputs = history.iter().filter_map(|entry| match &entry.record {
        Record::Input(input) => Some(input.input.text()),
        _ => None,
    });
    assert_eq!(inputs.collect::<Vec<_>>(), ["may I?", "and this"]);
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
    let (mut quick, mut slow) = (session.subscribe(0), session.subscribe(0));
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
    let input = TurnInputParams::new(Vec::new(), "i", "s", "t");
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
    let (first, second) =
        (join(&harness, "a").await?.session("s"), join(&harness, "b").await?.session("s"));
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
async fn a_drained_executor_takes_no_new_session_until_it_reconnects() -> Result<()> {
    let harness = Harness::new(MemoryStore::new());
    let client = client(Client::over(harness.pair("e")));
    let handle = client.handle();
    tokio::spawn(client.run());
    let executor = harness.wait_for("e").await?;
    executor.session("old").send("0").await?;
    assert_eq!(executor.drain("deploy").await?.active_sessions, ["old"]);
    assert_eq!(*handle.state().borrow(), ConnectionState::Draining);
    let message = UserMessage::from("0");
    let refused = executor.session("new").send(message.clone()).await.unwrap_err();
    assert_eq!(refused.code(), Some(JsonRpcErrorCode::EXECUTOR_BUSY));
    executor.disconnect();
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
        let (store, network) = (MemoryStore::new(), Network::default());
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
