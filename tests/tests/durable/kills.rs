//! `kill -9` on either end, at seeded moments of a busy run.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bma_executor_sdk::Result;
use bma_executor_sdk::executor::Client;
use bma_executor_sdk::harness::store::{MemoryStore, SqliteStore};
use bma_executor_sdk::harness::{Harness, Session, Update, UserMessage};
use bma_executor_sdk::protocol::types::TurnOutcome;
use bma_tests::{Fault, FaultyStore, agent, capability, log_of};
use futures_util::StreamExt;
use futures_util::stream::select_all;
use serde_json::{Value, json};

use crate::durable::process::{HarnessProcess, roaming_client, spawn_agent};
use crate::durable::{audit, in_time, message};

const KILLS: usize = 50;
const SESSIONS: [&str; 4] = ["s0", "s1", "s2", "s3"];

async fn until_idle(session: &Session) {
    let mut updates = session.subscribe(session.pending().await.unwrap().next_position);
    while session.pending().await.unwrap().turn_id.is_some() {
        updates.next().await;
    }
}

async fn until_gone(harness: &Harness) {
    while harness.executor("e").is_connected() {
        tokio::task::yield_now().await;
    }
}

#[tokio::test]
async fn a_killed_agent_delivers_every_event_whose_emit_returned() {
    in_time(kill_agents()).await.unwrap();
}

async fn kill_agents() -> Result<()> {
    // Slower than the agent, so that each kill finds a backlog.
    let store = FaultyStore::new(|_| Some(Fault::Delay(Duration::from_millis(2))));
    let harness = Harness::builder(store).token("token", "e").build()?;
    let url = harness.listen("127.0.0.1:0").await?;
    let folder = tempfile::tempdir().unwrap();
    let outbox = folder.path().join("outbox.sqlite");
    let sessions = SESSIONS.map(|id| harness.executor("e").session(id));
    let script: Value = (0..200).map(|number| json!({"stream": [number.to_string()]})).collect();
    let mut updates = select_all(sessions.iter().map(|session| session.subscribe(0)));
    // The delta of message n leaves only once the emits of the n before it have returned.
    let mut returned = BTreeMap::<String, usize>::new();
    let mut random = fastrand::Rng::with_seed(6);
    for _ in 0..KILLS {
        let mut process = spawn_agent(&url, &outbox, [1, 8][random.usize(..2)], "");
        harness.wait_for("e").await?;
        // Some kills come while the last life's events are still being delivered.
        if random.u8(..5) > 0 {
            for session in &sessions {
                until_idle(session).await;
            }
            for session in &sessions {
                session.send(script.to_string()).await?;
            }
            for _ in 0..random.usize(1..200) {
                if let Some(Update::Delta(delta)) = updates.next().await {
                    returned.insert(delta.turn_id.clone(), delta.text.parse().unwrap());
                }
            }
        }
        process.kill().await.unwrap();
        until_gone(&harness).await;
    }
    let _last = spawn_agent(&url, &outbox, 8, "");
    let mut counted = BTreeMap::new();
    let mut interrupted = 0;
    for session in &sessions {
        until_idle(session).await;
        let log = log_of(session).await;
        counted.extend(audit(&log));
        interrupted +=
            log.iter().filter(|entry| entry.turn_outcome() == Some(&TurnOutcome::Failed)).count();
    }
    for (turn_id, at_least) in &returned {
        assert!(counted[turn_id] >= *at_least, "{turn_id}: {} of {at_least}", counted[turn_id]);
    }
    assert!(interrupted >= KILLS && returned.len() >= KILLS, "{interrupted} {}", returned.len());
    assert!(std::fs::metadata(&outbox).unwrap().len() < 1 << 20);
    Ok(())
}

#[tokio::test]
async fn a_killed_harness_has_every_event_once_and_ends_every_turn() {
    in_time(kill_harnesses()).await.unwrap();
}

async fn kill_harnesses() -> Result<()> {
    const EVENTS: usize = 30;
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("store.sqlite");
    let store_url = format!("sqlite:{}", path.display());
    let accepted = Arc::new(Mutex::new(BTreeMap::new()));
    let noted = accepted.clone();
    let counter = agent(move |turn| {
        noted.lock().unwrap().insert(turn.turn_id().to_owned(), EVENTS);
        async move {
            for number in 0..EVENTS {
                turn.say(number.to_string()).await?;
            }
            Ok(())
        }
    });
    let (client, url) = roaming_client("ws://127.0.0.1:0", "token");
    let handle = client.handle();
    tokio::spawn(client.event_window(4).serve_agent(counter, capability()).run());
    let mut random = fastrand::Rng::with_seed(7);
    for life in 0..KILLS {
        let mut process = HarnessProcess::spawn(&store_url, &[]).await;
        url.send_replace(process.url.clone());
        process.next("registered").await;
        for id in SESSIONS {
            let turn_id = format!("{id}-{life}");
            let input = json!([{"type": "text", "text": "go"}]);
            let params =
                json!({"session_id": id, "turn_id": turn_id, "input_id": turn_id, "input": input});
            process
                .send(&json!({"id": 0, "executor": "e", "method": "turn.start", "params": params}))
                .await;
        }
        for _ in 0..random.usize(..4 * EVENTS) {
            process.next("event").await;
        }
        process.child.kill().await.unwrap();
    }
    let harness = Harness::builder(SqliteStore::open(&path).await?).token("token", "e").build()?;
    url.send_replace(harness.listen("127.0.0.1:0").await?);
    harness.wait_for("e").await?;
    while handle.stats().unacked() > 0 {
        tokio::task::yield_now().await;
    }
    let mut counted = BTreeMap::new();
    for id in SESSIONS {
        counted.extend(audit(&log_of(&harness.session(id)).await));
    }
    assert_eq!(counted, *accepted.lock().unwrap());
    assert!(
        counted.len() > KILLS && handle.stats().resent > 0,
        "{} {:?}",
        counted.len(),
        handle.stats()
    );
    Ok(())
}

#[tokio::test]
async fn a_full_disk_fails_emit_and_harms_nothing_else() -> Result<()> {
    let harness = Harness::builder(MemoryStore::new()).token("token", "e").build()?;
    let url = harness.listen("127.0.0.1:0").await?;
    let folder = tempfile::tempdir().unwrap();
    let outbox = folder.path().join("outbox.sqlite");
    let mut process = spawn_agent(&url, &outbox, 1, "trap '' XFSZ; ulimit -f 2000");
    let session = in_time(harness.wait_for("e")).await?.session("s");
    for script in [json!([{"say": "before"}, {"say_bytes": 4_000_000}]), json!([{"say": "after"}])]
    {
        session.send(script.to_string()).await?;
        in_time(until_idle(&session)).await;
    }
    let log = log_of(&session).await;
    assert_eq!(log.iter().filter_map(message).collect::<Vec<_>>(), ["before", "after"]);
    assert!(format!("{log:?}").contains("the outbox file cannot be written"));

    let second = || Client::over(harness.pair("other")).outbox_file(&outbox).run_until(async {});
    let in_use = second().await.unwrap_err().to_string();
    assert!(
        in_use.contains("outbox.sqlite") && in_use.contains("in use by another process"),
        "{in_use}"
    );
    process.kill().await.unwrap();
    second().await.map(drop)
}

#[tokio::test]
async fn an_outbox_that_has_filled_its_disk_recovers_as_it_is_acked() -> Result<()> {
    for is_restarted in [false, true] {
        let is_held = Arc::new(AtomicBool::new(true));
        let holds = is_held.clone();
        let store = FaultyStore::new(move |commit| {
            let is_large = commit.entries.iter().any(|entry| entry.json.len() > 2000);
            (is_large && holds.load(Ordering::Relaxed)).then_some(Fault::Fail)
        });
        let harness = Harness::builder(store).token("token", "e").build()?;
        let url = harness.listen("127.0.0.1:0").await?;
        let folder = tempfile::tempdir().unwrap();
        let outbox = folder.path().join("outbox.sqlite");
        let spawn = || spawn_agent(&url, &outbox, 1, "trap '' XFSZ; ulimit -f 2000");
        let mut process = spawn();
        let executor = in_time(harness.wait_for("e")).await?;
        let session = executor.session("s");
        let other = executor.session("other");
        session.send(json!([{"say_bytes": 3000, "times": 100_000}]).to_string()).await?;
        // Full to the last page: not even a turn can be noted.
        in_time(async { while other.send("[]").await.is_ok() {} }).await;
        if is_restarted {
            process.kill().await.unwrap();
            until_gone(&harness).await;
            process = spawn();
        }
        is_held.store(false, Ordering::Relaxed);
        in_time(until_idle(&session)).await;
        let after = UserMessage::from(json!([{"say_bytes": 100_000}]).to_string());
        in_time(async { while session.send(after.clone()).await.is_err() {} }).await;
        in_time(until_idle(&session)).await;
        let log = log_of(&session).await;
        let outcomes: Vec<_> = log.iter().filter_map(|entry| entry.turn_outcome()).collect();
        assert_eq!(outcomes, [&TurnOutcome::Failed, &TurnOutcome::Completed]);
        assert!(log.iter().filter_map(message).count() > 10);
        process.kill().await.unwrap();
    }
    Ok(())
}
