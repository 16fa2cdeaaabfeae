//! Whose turns the sweep ends, and whose it must not.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bma_executor_sdk::harness::Harness;
use bma_tests::{Fault, FaultyStore, RawPeer};
use serde_json::json;
use tokio::time::sleep;

use crate::sdk::guards::{harness_with, open_turn};
use crate::sdk::seconds;

async fn is_open(harness: &Harness) -> bool {
    harness.session("s").pending().await.unwrap().turn_id.is_some()
}

async fn beat(peer: &mut RawPeer) {
    let heartbeat = json!({"connection_id": "c", "active_sessions": ["s"]});
    peer.request("executor.heartbeat", heartbeat).await;
}

#[tokio::test(start_paused = true)]
async fn a_damaged_lease_neither_stops_the_sweep_nor_bars_its_executor() {
    let store = FaultyStore::new(|_| None).garbling("executor:a");
    let first = harness_with(store.clone());
    let mut peer = RawPeer::executor(&first, "token-a", &[]).await;
    open_turn(&first, &mut peer, "s").await;
    first.shutdown().await;

    let second = harness_with(store);
    sleep(seconds(90)).await;
    assert!(!is_open(&second).await);
    RawPeer::executor(&second, "token-a", &[]).await;
}

#[tokio::test(start_paused = true)]
async fn a_store_that_takes_no_writes_fails_no_turn_of_another_harness() {
    let is_read_only = Arc::new(AtomicBool::new(false));
    let refuses = is_read_only.clone();
    let store = FaultyStore::new(move |_| refuses.load(Ordering::Relaxed).then_some(Fault::Fail));
    let sweeping = harness_with(store.in_process(1));
    sleep(seconds(1)).await;
    let holding = harness_with(store);
    let mut peer = RawPeer::executor(&holding, "token-a", &[]).await;
    open_turn(&holding, &mut peer, "s").await;
    // Writes return just before the sweep does.
    for millis in [0, 148_999] {
        is_read_only.store(millis > 0, Ordering::Relaxed);
        for _ in 0..10 {
            beat(&mut peer).await;
            sleep(std::time::Duration::from_micros(millis * 100)).await;
        }
    }
    is_read_only.store(false, Ordering::Relaxed);
    sleep(seconds(30)).await;
    assert!(is_open(&sweeping).await);
}

#[tokio::test(start_paused = true)]
async fn a_harness_that_was_paused_reads_what_waited_before_it_judges() {
    let harness = harness_with(FaultyStore::new(|_| None));
    let mut peer = RawPeer::executor(&harness, "token-a", &[]).await;
    open_turn(&harness, &mut peer, "s").await;
    tokio::time::advance(seconds(600)).await;
    // After a pause, a runtime fires its timers before it learns of input.
    sleep(seconds(1) / 200).await;
    beat(&mut peer).await;
    sleep(seconds(1)).await;
    assert!(is_open(&harness).await && harness.executor("a").is_connected());
}
