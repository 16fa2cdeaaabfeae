//! Sessions as data: listed, read, serialised, deleted and pruned.

use std::sync::Arc;
use std::time::SystemTime;

use bma_executor_sdk::harness::store::{
    Commit, Committed, MemoryStore, Store, StoreError, Versioned,
};
use bma_executor_sdk::harness::{AgentPlatform, Harness};
use bma_executor_sdk::protocol::types::JsonRpcErrorCode;
use bma_executor_sdk::{ErrorKind, Result};
use bma_tests::{Fault, FaultyStore, RawPeer, log_of};
use futures_util::StreamExt;
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::sdk::fleet::two_harnesses;
use crate::sdk::guards::{harness_with, open_turn};
use crate::sdk::pool::join;
use crate::sdk::seconds;

async fn talk(harness: &Harness, sessions: &[&str], text: &str) -> Result<()> {
    for id in sessions {
        harness.pool().session(id).send(text).await?;
        sleep(seconds(1)).await;
    }
    Ok(())
}

async fn ids(harness: &Harness) -> Result<Vec<String>> {
    let mut ids = Vec::new();
    let mut after = None;
    loop {
        let page = harness.sessions(after.as_deref(), 2).await?;
        ids.extend(page.sessions.into_iter().map(|session| session.id));
        after = page.next;
        if after.is_none() {
            return Ok(ids);
        }
    }
}

fn event(turn_id: &str, sequence: i64, event: &Value) -> Value {
    json!({"session_id": "s", "turn_id": turn_id, "event_id": format!("e{sequence}"), "sequence": sequence, "event": event})
}

#[tokio::test(start_paused = true)]
async fn sessions_are_listed_by_activity_read_in_pages_and_pruned() -> Result<()> {
    let (_, harness, other) = two_harnesses();
    join(&harness, "a", 9).await;
    let began = SystemTime::now();
    talk(&harness, &["open"], "wait").await?;
    talk(&harness, &["m", "z", "old:1"], "hi").await?;
    let cutoff = SystemTime::now();
    talk(&other, &["m", "new"], "hi").await?;
    assert_eq!(ids(&other).await?, ["new", "m", "old:1", "z", "open"]);
    let listed = other.sessions(None, 9).await?.sessions;
    assert_eq!(
        listed.iter().map(|it| it.has_open_turn).collect::<Vec<_>>(),
        [false, false, false, false, true]
    );
    assert!(listed[1].created_at < Some(cutoff) && listed[1].active_at > cutoff);

    let session = other.session("m");
    let log = log_of(&other.session("m")).await;
    assert!(log.iter().all(|entry| entry.stored_at > Some(began)));
    assert_eq!(
        (session.read(3, 4).await?, session.read(8, 9).await?),
        (log[3..7].to_vec(), log[8..].to_vec())
    );
    assert_eq!(session.read(u64::MAX, 1).await?, []);
    for wrong in [session.read(0, 0).await.err(), other.sessions(Some("?"), 1).await.err()] {
        assert_eq!(wrong.unwrap().kind(), ErrorKind::Invalid);
    }
    let mut first = json!(log[0]);
    assert!(first["stored_at"].take().as_str().unwrap().ends_with('Z'));
    let data = json!({"turn_id": first["data"]["turn_id"].as_str().unwrap(), "executor_id": "a"});
    assert_eq!(
        first,
        json!({"position": 0, "stored_at": null, "type": "turn_started", "data": data})
    );

    assert_eq!(
        (other.prune(cutoff).await?, ids(&harness).await?),
        (2, vec!["new".into(), "m".into(), "open".into()])
    );
    assert_eq!(harness.stats().await.events_stored, 16);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_delete_ends_subscriptions_everywhere_and_the_id_begins_anew() -> Result<()> {
    let (_, harness, other) = two_harnesses();
    join(&harness, "a", 9).await;
    talk(&harness, &["s"], "secret").await?;
    talk(&harness, &["s"], "wait").await?;
    let [near, far] =
        [&harness, &other].map(|it| tokio::spawn(it.session("s").subscribe(0).count()));
    // It is not polled again until the new conversation is longer than the old.
    let mut slow = other.session("s").subscribe(7);
    slow.next().await;
    let session = harness.session("s");
    assert_eq!(session.delete().await.unwrap_err().code(), Some(JsonRpcErrorCode::CONFLICT));
    session.cancel().await?;
    sleep(seconds(1)).await;
    assert_eq!((session.delete().await?, session.delete().await?), (true, false));
    assert!(near.await.unwrap() >= 9 && far.await.unwrap() >= 9);
    assert_eq!((ids(&other).await?, session.read(0, 9).await?), (vec![], vec![]));

    let sent = other.pool().session("s").send("new").await?;
    talk(&other, &["s", "s", "s"], "more").await?;
    assert!(!sent.lost_context && !json!(log_of(&session).await).to_string().contains("secret"));
    assert_eq!(slow.next().await, None);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn an_executor_that_was_away_is_told_first_and_its_old_events_are_refused() -> Result<()> {
    let harness = harness_with(FaultyStore::new(|_| None));
    let mut peer = RawPeer::executor(&harness, "token-a", &[]).await;
    open_turn(&harness, &mut peer, "s").await;
    let session = harness.session("s");
    let old_turn = session.pending().await?.turn_id.unwrap();
    drop(peer);
    sleep(seconds(1)).await;
    assert_eq!((session.abandon().await?, session.delete().await?), (true, true));

    let mut peer = RawPeer::executor(&harness, "token-a", &["s"]).await;
    let close = peer.expect("session.close").await;
    assert_eq!(close["params"], json!({"session_id": "s", "reason": "deleted"}));
    peer.answer(&close, json!({"closed": true})).await;
    sleep(seconds(1)).await;
    let executor = harness.executor("a");
    let accepted = json!({"accepted": true, "turn_id": "",
        "executor_session_ref": "new", "resumed": false, "effective": {}});
    let sending = tokio::spawn(async move { executor.session("s").send("anew").await });
    let start = peer.expect("turn.start").await;
    peer.call("session.ended", json!({"session_id": "s", "reason": "withdrawn"})).await;
    peer.answer(&start, accepted).await;
    sending.await.unwrap()?;
    let late = event(&old_turn, 1, &json!({"type": "session.status_running"}));
    assert_eq!(peer.call("session.event", late).await["error"]["code"], -32007);
    assert_eq!((log_of(&session).await.len(), harness.stats().await.refusals), (2, 1));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_delete_that_was_cut_short_shows_nothing_and_is_finished_by_the_sweep() -> Result<()> {
    let (store, harness, _) = two_harnesses();
    join(&harness, "a", 9).await;
    talk(&harness, &["s"], "secret").await?;
    store.fail_to_erase(true);
    assert_eq!(harness.session("s").delete().await.unwrap_err().kind(), ErrorKind::Storage);
    assert!(ids(&harness).await?.is_empty() && harness.session("s").read(0, 9).await.is_err());
    assert!(harness.stats().await.store_failures >= 2);
    store.fail_to_erase(false);
    sleep(seconds(20)).await;
    assert_eq!(
        (store.load("session:s").await?, store.read("session:s", 0, 1).await?),
        (None, vec![])
    );
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_commit_that_was_under_way_does_not_land_in_the_next_life() -> Result<()> {
    let store = FaultyStore::on("straggler", Fault::Delay(seconds(20)));
    let harness = harness_with(store.in_process(0));
    let other = harness_with(store.in_process(1));
    let mut peer = RawPeer::executor(&harness, "token-a", &[]).await;
    open_turn(&harness, &mut peer, "s").await;
    let turn_id = other.session("s").pending().await?.turn_id.unwrap();
    let message =
        json!({"type": "agent.message", "content": [{"type": "text", "text": "straggler"}]});
    let request = peer.request("session.event", event(&turn_id, 1, &message)).await;
    sleep(seconds(1)).await;

    // The same steps again, which would lead to the same version if versions began at 1.
    let mut second = RawPeer::executor(&other, "token-a", &[]).await;
    sleep(seconds(1)).await;
    let deleting = other.clone();
    let deleting = tokio::spawn(async move { deleting.session("s").delete().await });
    let close = second.expect("session.close").await;
    second.answer(&close, json!({"closed": true})).await;
    assert!(deleting.await.unwrap()?, "{request}");
    open_turn(&other, &mut second, "s").await;
    sleep(seconds(30)).await;
    assert!(!json!(other.session("s").read(0, 9).await?).to_string().contains("straggler"));
    Ok(())
}

/// A store of release 0.1, and one of a later release that adds a member to each state.
struct Plain(MemoryStore);

impl Store for Plain {
    async fn commit(&self, mut commit: Commit) -> Result<Committed, StoreError> {
        assert!(!commit.is_first);
        if commit.version == 1 {
            commit.state = commit.state.replacen('{', r#"{"later":[7],"#, 1);
        }
        self.0.commit(commit).await
    }

    async fn load(&self, id: &str) -> Result<Option<Versioned>, StoreError> {
        self.0.load(id).await
    }

    async fn read(&self, id: &str, from: u64, limit: usize) -> Result<Vec<Arc<str>>, StoreError> {
        self.0.read(id, from, limit).await
    }

    async fn find(&self, id: &str, key: &str) -> Result<Option<u64>, StoreError> {
        self.0.find(id, key).await
    }

    async fn list_open(&self, holder: Option<&str>) -> Result<Vec<(String, String)>, StoreError> {
        self.0.list_open(holder).await
    }
}

impl AgentPlatform for Plain {
    type Store = Self;

    fn store(&self) -> &Self {
        self
    }
}

#[tokio::test(start_paused = true)]
async fn a_plain_store_says_what_it_lacks_and_unknown_members_are_kept() -> Result<()> {
    let store = MemoryStore::new();
    let harness = Harness::new(Plain(store.clone()));
    join(&harness, "a", 9).await;
    talk(&harness, &["s"], "hi").await?;
    for error in
        [harness.session("s").delete().await.unwrap_err(), ids(&harness).await.unwrap_err()]
    {
        assert!(
            error.kind() == ErrorKind::Invalid && error.to_string().contains("not supported"),
            "{error}"
        );
    }
    sleep(seconds(60)).await;
    assert_eq!(
        (harness.session("s").read(0, 9).await?.len(), harness.stats().await.store_failures),
        (5, 0)
    );
    for id in ["session:s", "executor:a"] {
        let stored = store.load(id).await?.unwrap();
        assert!(stored.version > 2 && stored.state.contains(r#""later":[7]"#), "{stored:?}");
    }
    Ok(())
}
