//! The harness's limits, against executors played frame by frame.

use bma_executor_sdk::harness::store::MemoryStore;
use bma_executor_sdk::harness::{AgentPlatform, Authenticator, Harness, Identity};
use bma_executor_sdk::protocol::types::JsonRpcErrorCode;
use bma_executor_sdk::{Error, ErrorKind, Result};
use bma_tests::{Fault, FaultyStore, RawPeer, log_of};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::Instant;

use crate::sdk::connection::start;
use crate::sdk::seconds;

const V1: &str = "bma.executor.v1";
const V1_1: &str = "bma.executor.v1.1";

pub(crate) fn harness_with(platform: impl AgentPlatform) -> Harness {
    Harness::builder(platform).token("token-a", "a").token("token-b", "b").build().unwrap()
}

pub(crate) fn event(session: &str, sequence: u32, text: &str) -> Value {
    json!({"session_id": session, "turn_id": "t", "event_id": format!("e{sequence}"), "sequence": sequence,
        "event": {"type": "agent.message", "content": [{"type": "text", "text": text}]}})
}

/// Opens turn `t` on executor `a`.
pub(crate) async fn open_turn(harness: &Harness, peer: &mut RawPeer, session: &str) {
    let executor = harness.executor("a");
    let params = serde_json::from_value(start(session, "t", "go"));
    let (started, ()) = tokio::join!(executor.start_turn(params.unwrap()), async {
        let request = peer.expect("turn.start").await;
        let result = json!({"accepted": true, "turn_id": "t", "executor_session_ref": "r",
            "resumed": false, "effective": {}});
        peer.answer(&request, result).await;
    });
    started.unwrap();
}

struct Expiring;

impl Authenticator for Expiring {
    async fn authenticate(&self, token: &str) -> Result<Identity> {
        match token.split_once(':') {
            Some(("good", id)) => Ok(Identity::new(id).expires_in(seconds(20))),
            Some(("down", _)) => Err(Error::new(ErrorKind::Offline, "the directory is down")),
            _ => Err(Error::new(ErrorKind::Unauthorized, "who?")),
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_authenticator_judges_the_upgrade_and_each_refresh() -> Result<()> {
    let harness = Harness::builder(MemoryStore::new()).authenticator(Expiring).build()?;
    for (token, protocol, status) in
        [("bad", V1_1, 401), ("down:a", V1_1, 503), ("good:a", "chat", 400)]
    {
        assert_eq!(RawPeer::dial(&harness, token, protocol).await.err(), Some(status));
    }
    let mut peer = RawPeer::executor(&harness, "good:a", &[]).await;
    let began = Instant::now();
    tokio::time::sleep(seconds(15)).await;
    for (token, code) in
        [("bad", json!(-32000)), ("good:b", json!(-32001)), ("good:a", Value::Null)]
    {
        let answer = peer.call("executor.token.refresh", json!({"token": token})).await;
        assert_eq!(answer["error"]["code"], code);
    }
    assert_eq!((peer.closed().await, began.elapsed().as_secs()), (4001, 35));
    Ok(())
}

#[tokio::test]
async fn no_socket_is_served_without_a_way_to_authenticate() {
    let refused = Harness::new(MemoryStore::new()).listen("127.0.0.1:0").await.unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::Invalid);
}

#[tokio::test(start_paused = true)]
async fn the_upgrade_and_the_registration_are_bounded() {
    let harness = harness_with(MemoryStore::new());
    let (_silent, stream) = tokio::io::duplex(64);
    let began = Instant::now();
    assert_eq!(harness.accept(stream).await.unwrap_err().kind(), ErrorKind::Refused);
    assert_eq!(began.elapsed().as_secs(), 10);

    let (mut wordy, stream) = tokio::io::duplex(1 << 20);
    wordy
        .write_all(format!("GET / HTTP/1.1\r\nX: {}", "x".repeat(99_999)).as_bytes())
        .await
        .unwrap();
    assert!(harness.accept(stream).await.is_err());
    let mut answer = String::new();
    wordy.read_to_string(&mut answer).await.unwrap();
    assert!(answer.starts_with("HTTP/1.1 431"), "{answer}");

    let mut shy = RawPeer::dial(&harness, "token-a", V1_1).await.unwrap();
    assert_eq!(shy.call("session.event", event("s", 1, "")).await["error"]["code"], -32600);
    assert_eq!((shy.closed().await, began.elapsed().as_secs()), (1008, 20));
}

#[tokio::test(start_paused = true)]
async fn no_newer_method_is_sent_on_v1() {
    let harness = harness_with(MemoryStore::new());
    let mut peer = RawPeer::dial(&harness, "token-a", V1).await.unwrap();
    assert_eq!(peer.register(V1, &[]).await["result"]["protocol"], V1);
    let refused = harness.executor("a").session("s").send("hi").await.unwrap_err();
    assert_eq!(refused.code(), Some(JsonRpcErrorCode::CAPABILITY_UNAVAILABLE));
    assert_eq!(harness.executor("a").agent_capability(), None);
}

#[tokio::test(start_paused = true)]
async fn a_slow_store_holds_up_its_session_and_a_flood_its_connection_only() {
    let harness = harness_with(FaultyStore::on("slow", Fault::Delay(seconds(5))));
    let mut peer = RawPeer::executor(&harness, "token-a", &[]).await;
    let mut other = RawPeer::executor(&harness, "token-b", &[]).await;
    open_turn(&harness, &mut peer, "s").await;
    open_turn(&harness, &mut peer, "free").await;
    let began = Instant::now();
    let mut last = peer.request("session.event", event("s", 1, "slow")).await;
    assert_eq!(peer.call("session.event", event("free", 1, "")).await["result"]["accepted"], true);
    for sequence in 2..=256 {
        last = peer.request("session.event", event("s", sequence, "")).await;
    }
    let busy = peer.call("session.event", event("s", 257, "")).await;
    assert_eq!(
        (&busy["error"]["code"], &busy["error"]["data"]["retryable"]),
        (&json!(-32009), &json!(true))
    );
    let heartbeat = json!({"connection_id": "c", "active_sessions": []});
    assert!(peer.call("executor.heartbeat", heartbeat).await["result"].is_object());
    assert_eq!(other.call("session.event", event("free", 2, "")).await["error"]["code"], -32001);
    assert_eq!(began.elapsed().as_secs(), 0);
    assert_eq!(peer.response_to(&last).await["result"]["acked_sequence"], 256);
}

#[tokio::test(start_paused = true)]
async fn a_failing_or_hanging_store_is_never_acked_and_keeps_its_details() {
    for fault in [Fault::Fail, Fault::Delay(seconds(3000))] {
        let harness = harness_with(FaultyStore::on("doomed", fault));
        let mut peer = RawPeer::executor(&harness, "token-a", &[]).await;
        open_turn(&harness, &mut peer, "s").await;
        let failed = peer.call("session.event", event("s", 1, "doomed")).await;
        let expected = json!({"code": -32603, "message": "the store is unavailable", "data": {"retryable": true}});
        assert_eq!(failed["error"], expected);
        assert_eq!(log_of(&harness.session("s")).await.len(), 2);
    }
}

#[tokio::test(start_paused = true)]
async fn a_known_idempotency_key_takes_its_sequence_and_is_not_stored_again() {
    let harness = harness_with(MemoryStore::new());
    let mut peer = RawPeer::executor(&harness, "token-a", &[]).await;
    open_turn(&harness, &mut peer, "s").await;
    for sequence in [1, 2] {
        let mut keyed = event("s", sequence, "once");
        keyed["idempotency_key"] = "k".into();
        assert_eq!(peer.call("session.event", keyed).await["result"]["acked_sequence"], sequence);
    }
    assert_eq!(
        log_of(&harness.session("s")).await.iter().filter_map(|entry| entry.event()).count(),
        1
    );
}

#[tokio::test(start_paused = true)]
async fn open_interactions_and_frames_are_limited() {
    let harness = harness_with(MemoryStore::new());
    let mut peer = RawPeer::executor(&harness, "token-a", &[]).await;
    open_turn(&harness, &mut peer, "s").await;
    for number in 1..=65 {
        let question = json!({"session_id": "s", "turn_id": "t", "interaction_id": number.to_string(),
            "kind": "question", "question": {"prompt": "?"}});
        let code = peer.call("interaction.request", question).await["error"]["code"].as_i64();
        assert_eq!(code, (number == 65).then_some(-32009));
    }
    peer.send_text("{").await;
    assert_eq!(peer.response_to("").await["error"]["code"], -32700);
    peer.send_text("x".repeat(18 << 20)).await;
    assert_eq!(peer.closed().await, 1009);
}
