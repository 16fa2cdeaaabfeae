//! Two harnesses on one store act as one.

use std::sync::atomic::{AtomicBool, Ordering};

use bma_executor_sdk::harness::{Harness, Update};
use bma_executor_sdk::protocol::types::{JsonRpcErrorCode, TurnCancelParams};
use bma_executor_sdk::{ErrorKind, Result};
use bma_tests::{Fault, FaultyStore, RawPeer};
use serde_json::json;
use tokio::time::sleep;

use crate::sdk::guards::{harness_with, open_turn};
use crate::sdk::pool::join;
use crate::sdk::seconds;

pub(crate) fn two_harnesses() -> (FaultyStore, Harness, Harness) {
    let store = FaultyStore::new(|_| None);
    (store.clone(), harness_with(store.in_process(0)), harness_with(store.in_process(1)))
}

async fn cancel(harness: Harness) -> Result<bool> {
    harness.executor("a").cancel_turn(TurnCancelParams::new("s", "t")).await
}

#[tokio::test(start_paused = true)]
async fn an_executor_is_seen_called_drained_and_disconnected_from_the_other_process() -> Result<()>
{
    let (_, holder, other) = two_harnesses();
    let mut peer = RawPeer::executor(&holder, "token-a", &[]).await;
    let executor = other.wait_for("a").await?;
    assert_eq!((other.executors().len(), executor.info().unwrap().name), (1, "raw".into()));
    open_turn(&other, &mut peer, "s").await;
    assert_eq!((executor.load().await?, other.session("s").owner().await?), (1, Some("a".into())));

    let canceling = tokio::spawn(cancel(other.clone()));
    let request = peer.expect("turn.cancel").await;
    peer.refuse(&request, -32001).await;
    assert_eq!(canceling.await.unwrap().unwrap_err().code(), Some(JsonRpcErrorCode::FORBIDDEN));

    let declared = json!({"capabilities": {"agent": {"enabled": true, "max_sessions": 3}}});
    peer.notify("executor.capabilities.update", declared).await;
    let drained = executor.clone();
    tokio::spawn(async move { drained.drain("upgrade").await });
    sleep(seconds(1)).await;
    assert_eq!(
        (executor.is_draining(), executor.agent_capability().unwrap().max_sessions),
        (true, Some(3))
    );
    let stats = other.stats().await;
    assert_eq!(
        (stats.processes, stats.executors, stats.open_turns, stats.relayed_calls),
        (2, 1, Some(1), 3)
    );

    executor.disconnect();
    peer.closed().await;
    sleep(seconds(1)).await;
    assert!(other.executors().is_empty());
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_process_that_has_just_started_finds_the_executor() {
    let (store, holder, _) = two_harnesses();
    let mut peer = RawPeer::executor(&holder, "token-a", &[]).await;
    store.post_office().set_latency(seconds(1) / 4);
    open_turn(&harness_with(store.in_process(2)), &mut peer, "s").await;
}

#[tokio::test(start_paused = true)]
async fn a_lost_call_is_offline_only_if_it_was_not_sent_and_is_never_sent_again() -> Result<()> {
    let (store, holder, other) = two_harnesses();
    let mut peer = RawPeer::executor(&holder, "token-a", &[]).await;
    other.wait_for("a").await?;
    let canceling = tokio::spawn(cancel(other.clone()));
    peer.expect("turn.cancel").await;
    store.post_office().set_latency(seconds(1));
    store.post_office().cut(0);
    assert_eq!(cancel(other.clone()).await.unwrap_err().kind(), ErrorKind::Offline);
    assert_eq!(canceling.await.unwrap().unwrap_err().kind(), ErrorKind::OutcomeUnknown);

    store.post_office().take_carried();
    other.wait_for("a").await?;
    assert!(!store.post_office().take_carried().concat().contains("turn.cancel"));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn deltas_cross_only_while_the_other_process_has_a_subscriber() {
    let (store, holder, other) = two_harnesses();
    let mut peer = RawPeer::executor(&holder, "token-a", &[]).await;
    open_turn(&holder, &mut peer, "s").await;
    let pending = holder.session("s").pending().await.unwrap();
    let mut stream = async |text: &str| {
        sleep(seconds(1)).await;
        let delta = json!({"session_id": "s", "turn_id": pending.turn_id, "event_id": "e",
            "event_type": "agent.message", "index": 0, "text": text});
        peer.notify("session.event_delta", delta).await;
        sleep(seconds(1)).await;
    };
    stream("before").await;
    let mut updates = other.session("s").subscribe(pending.next_position);
    stream("during").await;
    let update = updates.next().await.unwrap();
    assert!(matches!(&update, Update::Delta(delta) if delta.text == "during"));
    assert_eq!(
        (&json!(update)["type"], &json!(update)["data"]["text"]),
        (&json!("delta"), &json!("during"))
    );
    drop(updates);
    stream("after").await;
    let carried = store.post_office().take_carried().concat();
    assert!(!carried.contains("before") && !carried.contains("after"), "{carried}");
}

#[tokio::test(start_paused = true)]
async fn a_newer_connection_in_the_other_process_closes_the_older_at_once() {
    let (_, first, second) = two_harnesses();
    let mut older = RawPeer::executor(&first, "token-a", &[]).await;
    let mut newer = RawPeer::executor(&second, "token-a", &[]).await;
    let began = tokio::time::Instant::now();
    older.closed().await;
    assert!(began.elapsed() < seconds(1));
    open_turn(&first, &mut newer, "s").await;
}

#[tokio::test(start_paused = true)]
async fn the_pool_passes_over_an_executor_whose_process_does_not_renew_its_lease() -> Result<()> {
    static IS_PAUSED: AtomicBool = AtomicBool::new(false);
    // The holder's renewals hang, while the record of an expiry is taken.
    let store = FaultyStore::new(|commit| {
        let is_renewal = &*commit.id == "executor:a"
            && !commit.state.contains(&format!("\"expired_at\":{}", commit.version));
        (is_renewal && IS_PAUSED.load(Ordering::Relaxed)).then_some(Fault::Fail)
    });
    let holder = harness_with(store.in_process(0));
    let other = harness_with(store.in_process(1));
    let _roomy = join(&holder, "a", 100).await;
    let _small = join(&other, "b", 20).await;
    other.wait_for("a").await?;
    assert_eq!(other.pool().session("first").send("wait").await?.executor_id, "a");

    IS_PAUSED.store(true, Ordering::Relaxed);
    sleep(seconds(120)).await;
    for round in 0..10 {
        assert_eq!(other.pool().session(&format!("s{round}")).send("hi").await?.executor_id, "b");
        sleep(seconds(20)).await;
    }
    IS_PAUSED.store(false, Ordering::Relaxed);
    sleep(seconds(60)).await;
    assert_eq!(other.pool().session("last").send("hi").await?.executor_id, "a");
    Ok(())
}
