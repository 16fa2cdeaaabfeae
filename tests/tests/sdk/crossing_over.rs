//! No setting, context or load of one conversation reaches another.

use std::collections::BTreeMap;
use std::future::pending;

use bma_executor_sdk::executor::{AgentError, Client, Turn};
use bma_executor_sdk::harness::store::{MemoryStore, Store};
use bma_executor_sdk::harness::{Harness, UserMessage};
use bma_executor_sdk::protocol::types::{
    AgentTurnConfig, Capabilities, JsonRpcErrorCode as Code, ProcessCapability,
};
use bma_executor_sdk::{ErrorKind, Result};
use bma_tests::{Network, Platform, agent, capability};
use serde_json::json;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};

use crate::sdk::connection::start;
use crate::sdk::guards::harness_with;
use crate::sdk::seconds;
use crate::sdk::truth::{Doer, Rig, story};

fn from(user: &str, text: &str) -> UserMessage {
    UserMessage::from(text).with_metadata(BTreeMap::from([("user".into(), user.into())]))
}

async fn say_whether_it_goes_on(turn: Turn) -> Result<(), AgentError> {
    turn.say(if turn.is_continuation() { "again" } else { "anew" }).await?;
    Ok(())
}

/// Gives the way to its harness.
async fn join(harness: &Harness) -> Network {
    let network = Network::default();
    network.route_to(Some(harness));
    let client = Client::direct("", "token-a")
        .link(network.link())
        .reconnect_backoff(seconds(1), seconds(1));
    tokio::spawn(client.serve_agent(agent(say_whether_it_goes_on), capability()).run());
    sleep(seconds(1)).await;
    network
}

#[tokio::test(start_paused = true)]
async fn a_message_steers_only_a_turn_of_its_own_settings_unless_it_may_anyway() -> Result<()> {
    let rig = Rig::new().await;
    rig.send(from("ann", "deploy")).await?;
    let began = Instant::now();
    let with_config =
        UserMessage::from("no").with_config(AgentTurnConfig::new().with_model("other"));
    for message in [from("bob", "no"), with_config] {
        assert_eq!(rig.send(message).await.unwrap_err().code(), Some(Code::CONFLICT));
    }
    assert_eq!(began.elapsed(), seconds(0), "it is not worth a retry");
    for message in [from("ann", "same"), "none".into(), from("bob", "anyway").steer_anyway()] {
        rig.send(message).await?;
    }
    assert_eq!(
        story(&rig.session).await,
        ["user: deploy", "user: same", "user: none", "user: anyway"]
    );
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn every_delete_reaches_an_executor_that_was_away_before_its_id_is_used_again() -> Result<()>
{
    let store = MemoryStore::new();
    let harness = harness_with(store.clone());
    let network = join(&harness).await;
    let sessions: Vec<_> =
        (0..600).map(|id| harness.executor("a").session(&id.to_string())).collect();
    for session in &sessions {
        session.send("old").await?;
    }
    sleep(seconds(1)).await;
    network.route_to(None);
    network.cut();
    sleep(seconds(1)).await;
    for session in &sessions {
        assert!(session.delete().await?);
    }
    network.route_to(Some(&harness));
    network.set_latency(seconds(1) / 10);
    harness.wait_for("a").await?;
    // The last one's notice is still far back in the queue.
    for session in [&sessions[599], &sessions[0]] {
        session.send("new").await?;
        assert_eq!(story(session).await, ["user: new", "agent: anew", "completed"]);
    }
    sleep(seconds(60)).await;
    assert_eq!(store.load("errands:a").await.unwrap(), None);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_close_or_a_delete_reaches_the_first_of_many_earlier_owners_when_it_returns() -> Result<()>
{
    for is_deleted in [false, true] {
        let harness = harness_with(MemoryStore::new());
        let network = join(&harness).await;
        let session = harness.executor("a").session("s");
        session.send("old").await?;
        sleep(seconds(1)).await;
        network.route_to(None);
        network.cut();
        for id in (0..10).map(|number| number.to_string()) {
            tokio::spawn(
                Client::over(harness.pair(&id)).serve_agent(Doer::default(), capability()).run(),
            );
            harness.wait_for(&id).await?.session("s").send("moved").await?;
            sleep(seconds(1)).await;
        }
        assert!(if is_deleted { session.delete().await? } else { session.close("done").await? });
        network.route_to(Some(&harness));
        harness.wait_for("a").await?;
        session.send("new").await?;
        assert!(story(&session).await.ends_with(&["agent: anew".into(), "completed".into()]));
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_drain_outlasts_the_harness() -> Result<()> {
    let store = MemoryStore::new();
    let first = harness_with(store.clone());
    let network = join(&first).await;
    first.executor("a").drain("deploy").await?;
    let second = harness_with(store);
    network.route_to(Some(&second));
    first.shutdown().await;
    assert!(second.wait_for("a").await?.is_draining());
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn the_next_turn_of_an_agent_that_is_shutting_down_goes_to_another() -> Result<()> {
    let harness = Harness::new(MemoryStore::new());
    let (stop, stopping) = oneshot::channel();
    let serve = |id| Client::over(harness.pair(id)).serve_agent(Doer::default(), capability());
    tokio::spawn(serve("a").run_until(stopping));
    let leaving = harness.wait_for("a").await?;
    leaving.session("busy").send("deploy").await?;
    leaving.session("s").send("first").await?;
    tokio::spawn(serve("b").run());
    stop.send(()).unwrap();
    sleep(seconds(1)).await;
    let began = Instant::now();
    assert_eq!(harness.pool().session("s").send("second").await?.executor_id, "b");
    assert!(leaving.is_connected() && began.elapsed() < seconds(1));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_capability_that_nothing_serves_is_an_error_at_the_start() {
    let harness = Harness::new(MemoryStore::new());
    let serving =
        |declared| Client::over(harness.pair("a")).serve_agent(agent(|_| pending()), declared);
    let processes = Capabilities::new().with_process(ProcessCapability::new(true));
    for (client, name) in [
        (serving(capability().with_context_maintenance(true)), "agent.context_maintenance"),
        (serving(capability().with_input_by_reference(true)), "agent.input_by_reference"),
        (serving(capability()).capabilities(processes), "process.enabled"),
    ] {
        let error = tokio::time::timeout(seconds(1), client.run()).await.unwrap().unwrap_err();
        assert!(error.kind() == ErrorKind::Invalid && error.to_string().contains(name), "{error}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_session_that_began_elsewhere_learns_its_next_sequence_from_a_gap() {
    let (mut platform, link) = Platform::with_link();
    tokio::spawn(Client::over(link).serve_agent(Doer::default(), capability()).run());
    let (mut peer, _) = platform.register().await;
    let mut params = start("s", "t", "go");
    params["executor_session_ref"] = "of another process".into();
    peer.call("turn.start", params).await;
    let probe = peer.expect("session.event").await;
    assert!(probe["params"]["sequence"].as_i64() > Some(1 << 20));
    let gap = json!({"code": -32013, "message": "gap", "data": {"expected_sequence": 2}});
    peer.send_text(json!({"jsonrpc": "2.0", "id": probe["id"], "error": gap}).to_string()).await;
    let first = peer.ack_event().await;
    assert_eq!(
        (&first["sequence"], &first["event"]["type"]),
        (&json!(2), &json!("session.status_running"))
    );
}

#[tokio::test(start_paused = true)]
async fn new_sessions_are_refused_before_those_in_use_outgrow_a_registration() {
    let (mut platform, link) = Platform::with_link();
    tokio::spawn(Client::over(link).serve_agent(Doer::default(), capability()).run());
    let (mut peer, _) = platform.register().await;
    let mut accepted = 0;
    // No event is acked, so each session stays in use.
    let refusal = loop {
        let answer = peer.call("turn.start", start(&format!("{accepted:0500}"), "t", "go")).await;
        if answer["result"].is_null() || accepted == 3000 {
            break answer;
        }
        accepted += 1;
    };
    assert_eq!(refusal["error"]["code"], -32009);
    drop(peer);
    let (_, registration) = platform.register().await;
    assert_eq!(registration["resume"]["active_sessions"].as_array().unwrap().len(), accepted);
    assert!(accepted > 1000 && registration.to_string().len() < 1 << 20, "{accepted}");
}
