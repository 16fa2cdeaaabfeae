//! What is read and held is bounded by bytes.

use bma_executor_sdk::Result;
use bma_executor_sdk::executor::Client;
use bma_executor_sdk::harness::store::{MemoryStore, PostgresStore, SqliteStore, Store};
use bma_executor_sdk::harness::{AgentPlatform, Harness, Update};
use bma_tests::{Postgres, agent, capability};
use futures_util::FutureExt;

async fn check_pages(store: impl Store + AgentPlatform + Clone) -> Result<()> {
    let harness = Harness::builder(store.clone()).build()?;
    let verbose = agent(|turn| async move {
        for _ in 0..8 {
            turn.say("x".repeat(100 << 10)).await?;
        }
        Ok(())
    });
    tokio::spawn(Client::over(harness.pair("e")).serve_agent(verbose, capability()).run());
    let session = harness.wait_for("e").await?.session("s");
    let mut updates = session.subscribe(0);
    session.send("go").await?;
    while updates.next().await.is_some_and(|update| update.turn_outcome().is_none()) {}

    let page = store.read("session:s", 0, 100).await.unwrap();
    assert_eq!(page.iter().map(|json| json.len()).sum::<usize>() / (100 << 10), 3);
    assert_eq!(session.read(0, 100).await?.len() as u64, session.pending().await?.next_position);
    Ok(())
}

#[tokio::test]
async fn a_page_ends_with_the_entry_that_fills_it() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    check_pages(MemoryStore::new()).await?;
    check_pages(SqliteStore::open(folder.path().join("store")).await?).await?;
    let Some(server) = Postgres::start("pages of large entries") else { return Ok(()) };
    check_pages(PostgresStore::connect(&server.url()).await?).await
}

#[tokio::test(start_paused = true)]
async fn a_subscriber_that_does_not_read_holds_a_mebibyte_of_deltas() -> Result<()> {
    let harness = Harness::builder(MemoryStore::new()).build()?;
    let verbose = agent(|turn| async move {
        let mut message = turn.message();
        for _ in 0..100 {
            message.push(&"x".repeat(32 << 10));
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
        }
        std::future::pending().await
    });
    tokio::spawn(Client::over(harness.pair("e")).serve_agent(verbose, capability()).run());
    let session = harness.wait_for("e").await?.session("s");
    let mut stalled = session.subscribe(0);
    session.send("go").await?;
    stalled.next().await;
    tokio::time::sleep(std::time::Duration::from_secs(20)).await;

    let mut held = 0;
    while let Some(update) = tokio::task::unconstrained(stalled.next()).now_or_never().flatten() {
        if let Update::Delta(delta) = update {
            held += delta.text.len();
        }
    }
    assert!((512 << 10..=1 << 20).contains(&held), "{held}");
    Ok(())
}
