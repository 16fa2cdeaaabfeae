//! A turn that an earlier release left interrupted is resumed, from either SQL store.

use bma_executor_sdk::Result;
use bma_executor_sdk::executor::Client;
use bma_executor_sdk::harness::store::{PostgresStore, SqliteStore};
use bma_executor_sdk::harness::{AgentPlatform, Harness};
use bma_executor_sdk::protocol::types::InteractionScope;
use bma_tests::{Postgres, agent, project};

use crate::durable::formats::copy_fixture;
use crate::durable::in_time;
use crate::durable::postgres::execute;
use crate::sdk::resume_on_the_harness::{Process, story};

/// Says something, runs one effect, and asks before another.
fn start_agent(harness: &Harness, id: &str) -> Process {
    let script = agent(|turn| async move {
        turn.say(format!("heard {}", turn.text())).await?;
        if turn.text() == "go" {
            let done = async |text: &str| Ok::<_, String>(bma_executor_sdk::text_content(text));
            let first = turn.tool_call("build", Default::default(), "allow".into()).await?;
            first
                .run(async {
                    if turn.is_resumed() { panic!("it ran again") } else { done("built").await }
                })
                .await?;
            let second = turn.tool_call("deploy", Default::default(), "ask".into()).await?;
            second.ask().await?;
            second.run(done("deployed")).await?;
        }
        Ok(())
    });
    Process::run(Client::over(harness.pair(id)), script)
}

/// Each fixture has a pool's turn that waits for an executor, with an open card and an unread message.
async fn check_fixture(platform: impl AgentPlatform) -> Result<()> {
    let harness = Harness::new(platform);
    let session = harness.session("s");
    let pending = session.pending().await?;
    assert!(pending.waits_for_executor);
    session.allow(&pending.interactions[0].interaction_id, InteractionScope::Once).await?;
    let _agent = start_agent(&harness, "new");
    let mut updates = session.subscribe(pending.next_position);
    while updates.next().await.unwrap().turn_outcome().is_none() {}
    assert_eq!(
        story(&session).await,
        "on:old heard go built card answer resumed:new deployed heard more completed"
    );
    assert!(session.delete().await?);
    Ok(())
}

#[tokio::test]
async fn format_1_of_a_turns_record_is_resumed_from_sqlite() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let path = copy_fixture("resumable-1.sqlite", folder.path());
    in_time(check_fixture(SqliteStore::open(&path).await?)).await?;
    let left = rusqlite::Connection::open(path).unwrap().query_row(
        "SELECT count(*) FROM entries WHERE CAST(id AS TEXT) GLOB 'work:*'",
        [],
        |row| row.get(0),
    );
    assert_eq!(left, Ok(0));
    Ok(())
}

#[tokio::test]
async fn format_1_of_a_turns_record_is_resumed_from_postgres() -> Result<()> {
    let Some(server) = Postgres::start("resuming a turn") else { return Ok(()) };
    execute(
        &server,
        &std::fs::read_to_string(project("tests/fixtures/resumable-1.postgres.sql")).unwrap(),
    )
    .await;
    in_time(check_fixture(PostgresStore::connect(&server.url()).await?)).await
}
