//! Labels, the queue and the feed in the stores that last.

use std::time::Duration;

use bma_executor_sdk::Result;
use bma_executor_sdk::executor::Client;
use bma_executor_sdk::harness::store::{PostgresStore, SqliteStore};
use bma_executor_sdk::harness::{AgentPlatform, Entry, Harness, Record, SessionFilter};
use bma_tests::{Postgres, agent, capability, log_of, project};

use crate::durable::formats::copy_fixture;
use crate::durable::in_time;
use crate::durable::postgres::execute;
use crate::sdk::desk::{clerk, later};

/// The fixture's session has a label, has `bash` allowed, and has a message queued for the executor `away`.
async fn check_fixture_store_4(platform: impl AgentPlatform) -> Result<()> {
    let harness = Harness::builder(platform).feed_retention(Duration::MAX).build()?;
    let found = harness
        .find_sessions(&SessionFilter::new().label("customer", "é\0"), None, 9)
        .await?
        .sessions;
    assert_eq!((found.len(), found[0].queued_messages), (1, 1));
    let session = harness.session("s");
    assert_eq!(session.approvals().await?[0].actor_id.as_deref(), Some("user_1"));
    let log = log_of(&session).await;
    assert!(!log.iter().any(|entry| matches!(entry.record, Record::Unreadable { .. })));
    assert_eq!(log.iter().filter_map(Entry::end_cause).count(), 1);
    assert_eq!(harness.changes(0, 99).await?.len(), 9);

    let mut updates = session.subscribe(log.len() as u64);
    tokio::spawn(Client::over(harness.pair("away")).serve_agent(agent(clerk), capability()).run());
    while in_time(updates.next()).await.unwrap().entry().and_then(Entry::turn_outcome).is_none() {}
    let queued_turn = log_of(&session).await.split_off(log.len());
    assert!(queued_turn.iter().any(|entry| matches!(entry.record, Record::AllowedBySession(_))));
    Ok(())
}

#[tokio::test]
async fn format_4_of_the_sqlite_store_opens_and_starts_its_queue() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    check_fixture_store_4(SqliteStore::open(copy_fixture("store-4.sqlite", folder.path())).await?)
        .await
}

#[tokio::test]
async fn format_4_of_the_postgres_store_opens_and_starts_its_queue() -> Result<()> {
    let Some(server) = Postgres::start("the store's format 4") else { return Ok(()) };
    execute(
        &server,
        &std::fs::read_to_string(project("tests/fixtures/store-4.postgres.sql")).unwrap(),
    )
    .await;
    check_fixture_store_4(PostgresStore::connect(&server.url()).await?).await
}

#[tokio::test]
async fn a_commit_that_is_held_open_holds_up_no_other_and_is_not_skipped_by_the_feed() -> Result<()>
{
    // Stops the commits of one session once they have drawn their serial.
    const HOLD: &str = "
        CREATE FUNCTION hold() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            IF position('slow' IN NEW.json) > 0 THEN PERFORM pg_advisory_xact_lock(7); END IF;
            RETURN NEW;
        END $$;
        CREATE TRIGGER hold AFTER INSERT ON bma_changes FOR EACH ROW EXECUTE FUNCTION hold();
        SELECT pg_advisory_lock(7)";
    const IS_HELD: &str = "SELECT FROM pg_locks WHERE locktype = 'advisory' AND NOT granted";
    let Some(server) = Postgres::start("the feed's order") else { return Ok(()) };
    let url = server.url();
    let open = async || Result::<_>::Ok(Harness::new(PostgresStore::connect(&url).await?));
    let slow = open().await?;
    let quick = open().await?;
    let reader = open().await?;
    let holder = execute(&server, HOLD).await;
    let held = tokio::spawn(async move { slow.pool().session("slow").send(later("one")).await });
    in_time(async { while holder.query(IS_HELD, &[]).await.unwrap().is_empty() {} }).await;

    let mut feed = reader.feed(0);
    in_time(quick.pool().session("quick").send(later("one"))).await?;
    let first = in_time(feed.next()).await?;
    drop(holder);
    held.await.unwrap()?;
    let second = in_time(feed.next()).await?;
    assert_eq!(
        [first, second].map(|it| (it.cursor, it.session_id)),
        [(1, "quick".into()), (2, "slow".into())]
    );
    Ok(())
}
