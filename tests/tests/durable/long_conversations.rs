//! Summaries, files and usage in the SQL stores: written now, and by an earlier release.

use bma_executor_sdk::executor::{AgentError, Client, Compaction, HistoryItem, Turn};
use bma_executor_sdk::harness::store::{PostgresStore, SqliteStore};
use bma_executor_sdk::harness::{
    AgentPlatform, CompactOptions, Harness, Record, Session, UserMessage,
};
use bma_executor_sdk::{Result, Tokens};
use bma_tests::{Postgres, agent, capability, log_of, project};

use crate::durable::formats::copy_fixture;
use crate::durable::postgres::execute;
use crate::durable::{in_time, message};

const CONTENT: &[u8] = b"private\0\xff";

/// Says the summary that its history has, and whether each file in there is whole.
async fn recall(turn: Turn) -> Result<(), AgentError> {
    let mut told = vec!["I recall:".to_owned()];
    for item in turn.history().await? {
        match item {
            HistoryItem::Summary(summary) => told.push(summary),
            HistoryItem::User(said) => {
                for file in said.files {
                    told.push((turn.file(&file).await? == CONTENT).to_string());
                }
            }
            _ => {}
        }
    }
    turn.report_usage("m", Tokens::new(5, 2))?;
    Ok(turn.say(told.join(" ")).await.map(drop)?)
}

async fn with_session(
    platform: impl AgentPlatform,
    work: impl AsyncFnOnce(Session) -> Result<()>,
) -> Result<()> {
    let harness = Harness::new(platform);
    let client = Client::over(harness.pair("fixture"))
        .serve_agent(agent(recall), capability().with_file_inputs(true))
        .compact_with(|_: Compaction| async { Ok("the gist".to_owned()) });
    let work = async { work(harness.wait_for("fixture").await?.session("s")).await };
    in_time(client.run_until(async { work.await.unwrap() })).await?;
    harness.shutdown().await;
    Ok(())
}

async fn run_turn(session: &Session, message: UserMessage) -> Result<()> {
    let mut updates = session.subscribe(session.pending().await?.next_position);
    session.send(message).await?;
    while updates.next().await.unwrap().turn_outcome().is_none() {}
    Ok(())
}

/// This is also what each fixture holds.
async fn fill(session: Session) -> Result<()> {
    run_turn(&session, "one".into()).await?;
    session.compact(CompactOptions::new()).await?;
    run_turn(&session, UserMessage::from("two").with_file("f", "a/b", CONTENT)).await
}

async fn check_and_delete(session: Session) -> Result<()> {
    assert_eq!(session.usage().await?.total(), Tokens::new(10, 4));
    run_turn(&session, "three".into()).await?;
    let log = log_of(&session).await;
    assert!(!log.iter().any(|entry| matches!(entry.record, Record::Unreadable { .. })));
    assert_eq!(log.iter().rev().find_map(message).unwrap(), "I recall: the gist true");
    assert_eq!(session.compact(CompactOptions::new()).await?.context_version, 2);
    session.delete().await.map(drop)
}

#[tokio::test]
async fn sqlite_keeps_them_and_a_delete_leaves_none_of_their_bytes() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let new = folder.path().join("new.sqlite");
    with_session(SqliteStore::open(&new).await?, fill).await?;
    for path in [new, copy_fixture("long-1.sqlite", folder.path())] {
        with_session(SqliteStore::open(&path).await?, check_and_delete).await?;
    }
    for file in std::fs::read_dir(folder.path()).unwrap() {
        let bytes = std::fs::read(file.unwrap().path()).unwrap();
        let text = String::from_utf8_lossy(&bytes);
        // The second is how the file begins in base64.
        assert!(!text.contains("the gist") && !text.contains("cHJpdmF0"));
    }
    Ok(())
}

#[tokio::test]
async fn postgres_keeps_them() -> Result<()> {
    let Some(server) = Postgres::start("long conversations") else { return Ok(()) };
    let store = async || PostgresStore::connect(&server.url()).await;
    with_session(store().await?, fill).await?;
    with_session(store().await?, check_and_delete).await?;

    execute(&server, "DROP SCHEMA public CASCADE; CREATE SCHEMA public").await;
    let fixture = std::fs::read_to_string(project("tests/fixtures/long-1.postgres.sql"));
    execute(&server, &fixture.unwrap()).await;
    with_session(store().await?, check_and_delete).await
}
