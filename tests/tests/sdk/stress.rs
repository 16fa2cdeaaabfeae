//! What must stay bounded, and go on working, when there is a lot of it.

use std::sync::{Arc, Mutex};

use bma_executor_sdk::BlockText;
use bma_executor_sdk::executor::Client;
use bma_executor_sdk::harness::Record;
use bma_executor_sdk::harness::store::MemoryStore;
use bma_tests::{FaultyStore, Platform, RawPeer, agent, capability, log_of};
use serde_json::json;
use tokio::time::{Instant, sleep};

use crate::sdk::connection::start;
use crate::sdk::guards::{event, harness_with, open_turn};
use crate::sdk::seconds;

#[tokio::test(start_paused = true)]
async fn streams_that_send_nothing_make_way_for_an_executor() {
    let harness = harness_with(MemoryStore::new());
    let silent = (0..1050).map(|_| {
        let harness = harness.clone();
        let (theirs, ours) = tokio::io::duplex(64);
        (theirs, tokio::spawn(async move { harness.accept(ours).await }))
    });
    let silent = silent.collect::<Vec<_>>();
    let began = Instant::now();
    RawPeer::executor(&harness, "token-a", &[]).await;
    assert!(began.elapsed() < seconds(5));
    assert!(silent.iter().filter(|(_, task)| !task.is_finished()).count() <= 128);
}

#[tokio::test(start_paused = true)]
async fn a_large_start_that_goes_unanswered_is_not_written_with_each_event() {
    let sizes = Arc::new(Mutex::new(Vec::new()));
    let noted = sizes.clone();
    let harness = harness_with(FaultyStore::new(move |commit| {
        noted.lock().unwrap().push(commit.state.len());
        None
    }));
    let mut peer = RawPeer::executor(&harness, "token-a", &[]).await;
    open_turn(&harness, &mut peer, "s").await;
    let text = "x".repeat(100_000);
    let executor = harness.executor("a");
    let large = serde_json::from_value(start("s", "large", &text)).unwrap();
    executor.start_turn(large).await.unwrap_err();
    sizes.lock().unwrap().clear();
    peer.call("session.event", event("s", 1, "of the earlier turn")).await;
    assert!(sizes.lock().unwrap().iter().all(|size| *size < 1000), "{sizes:?}");

    let mut proof = event("s", 2, "it was accepted after all");
    proof["turn_id"] = "large".into();
    peer.call("session.event", proof).await;
    let log = log_of(&harness.session("s")).await;
    assert!(matches!(&log[4].record, Record::Input(input) if input.input.text() == text));
}

#[tokio::test(start_paused = true)]
async fn an_event_of_too_many_values_is_refused_unparsed() {
    let harness = harness_with(MemoryStore::new());
    let mut peer = RawPeer::executor(&harness, "token-a", &[]).await;
    open_turn(&harness, &mut peer, "s").await;
    for (count, code) in [(120_000, json!(-32006)), (90_000, json!(null))] {
        let mut params = event("s", 1, "");
        params["event"]["rows"] = vec![json!({}); count].into();
        assert_eq!(peer.call("session.event", params).await["error"]["code"], code);
    }
}

#[tokio::test(start_paused = true)]
async fn a_list_of_sessions_has_the_busy_ones_and_the_latest_that_fit() {
    let (mut platform, link) = Platform::with_link();
    let waits_if_told = agent(|turn| async move {
        sleep(seconds(turn.text().parse()?)).await;
        Ok(())
    });
    tokio::spawn(Client::over(link).serve_agent(waits_if_told, capability()).run());
    let (mut peer, _) = platform.register().await;
    let id = |number: usize| format!("{number:0500}");
    peer.call("turn.start", start(&id(0), "t", "9000")).await;
    peer.ack_event().await;
    for number in 1..=600 {
        peer.call("turn.start", start(&id(number), "t", "0")).await;
        peer.ack_event().await;
        peer.ack_event().await;
    }
    peer.close(1001, "").await;
    let listed = platform.register().await.1["resume"]["active_sessions"].clone();
    assert!(listed.to_string().len() <= (256 << 10) + 2);
    let is_listed = |number| listed.as_array().unwrap().contains(&id(number).into());
    assert_eq!([0, 1, 600].map(is_listed), [true, false, true]);
}
