//! The working log, as any executor has it.

use bma_executor_sdk::Result;
use bma_executor_sdk::harness::Harness;
use bma_executor_sdk::harness::store::{MemoryStore, Store};
use bma_tests::{RawPeer, log_of};
use serde_json::{Value, json};

use crate::sdk::guards::{harness_with, open_turn};

fn entry(key: &str, text: &str) -> Value {
    json!({"id": "e", "type": "note", "key": key, "payload": {"text": text}})
}

async fn append(peer: &mut RawPeer, entries: Value, acked: u32) -> Value {
    let params = json!({"session_id": "s", "entries": entries, "acked_sequence": acked});
    let answer = peer.call("working_log.append", params).await;
    answer
        .get("result")
        .map_or(answer["error"]["data"]["reason"].clone(), |result| result["last_sequence"].clone())
}

async fn read(peer: &mut RawPeer, after: u32, limit: u32) -> Value {
    peer.call("working_log.read", json!({"session_id": "s", "after": after, "limit": limit})).await
        ["result"]
        .take()
}

async fn with_a_turn(store: MemoryStore) -> (Harness, RawPeer) {
    let harness = harness_with(store);
    let mut peer = RawPeer::executor(&harness, "token-a", &[]).await;
    assert_eq!(append(&mut peer, json!([]), 0).await, "session_not_found");
    open_turn(&harness, &mut peer, "s").await;
    (harness, peer)
}

#[tokio::test(start_paused = true)]
async fn entries_are_numbered_kept_once_and_read_in_pages_by_the_owner_alone() {
    let (harness, mut peer) = with_a_turn(MemoryStore::new()).await;
    let length = log_of(&harness.session("s")).await.len();
    assert_eq!(
        append(&mut peer, json!([entry("a", "1"), entry("a", "again"), entry("", "2")]), 2).await,
        2
    );
    assert_eq!(append(&mut peer, json!([entry("", "3"), entry("a", "again")]), 1).await, 3);
    let large = "x".repeat(400 << 10);
    assert_eq!(append(&mut peer, json!([entry("", &large), entry("", &large)]), 0).await, 5);
    for (entries, acked, reason) in [
        (json!([entry("b", ""), {"id": "", "type": "note", "payload": {}}]), 0, "invalid_entry"),
        (json!(vec![entry("", ""); 501]), 0, "batch_too_large"),
        (json!([entry("b", "")]), 7, "acked_beyond_log"),
    ] {
        assert_eq!(append(&mut peer, entries, acked).await, reason);
    }

    let page = read(&mut peer, 1, 2).await;
    assert_eq!((&page["has_more"], &page["acked_sequence"]), (&json!(true), &json!(2)));
    assert_eq!(
        (&page["entries"][1]["sequence"], &page["entries"][1]["payload"]["text"]),
        (&json!(3), &json!("3"))
    );
    assert!(page["entries"][0]["occurred_at"].is_string());
    assert_eq!(read(&mut peer, 0, 500).await["entries"].as_array().unwrap().len(), 4);
    assert_eq!(read(&mut peer, 4, 500).await["has_more"], false);
    assert_eq!(log_of(&harness.session("s")).await.len(), length);
    let mut other = RawPeer::executor(&harness, "token-b", &[]).await;
    assert_eq!(append(&mut other, json!([entry("", "")]), 0).await, "forbidden");
}

#[tokio::test(start_paused = true)]
async fn it_goes_with_a_close_and_with_a_delete() -> Result<()> {
    for is_delete in [false, true] {
        let store = MemoryStore::new();
        let (harness, mut peer) = with_a_turn(store.clone()).await;
        append(&mut peer, json!([entry("a", "secret")]), 0).await;
        let created_at = harness.sessions(None, 1).await?.sessions[0].created_at.unwrap();
        let id = format!(
            "work:{}:0:s",
            created_at.duration_since(std::time::UNIX_EPOCH).unwrap().as_micros()
        );
        assert_eq!(store.read(&id, 0, 9).await.unwrap().len(), 1);
        let session = harness.session("s");
        if is_delete {
            peer.close(1001, "").await;
            session.abandon().await?;
            session.delete().await?;
        } else {
            let (closed, ()) = tokio::join!(session.close("done"), async {
                let request = peer.expect("session.close").await;
                peer.answer(&request, json!({"closed": true})).await;
            });
            assert!(closed?);
            assert_eq!(append(&mut peer, json!([]), 0).await, 0);
        }
        assert_eq!(
            (store.load(&id).await.unwrap(), store.read(&id, 0, 9).await.unwrap()),
            (None, vec![])
        );
    }
    Ok(())
}
