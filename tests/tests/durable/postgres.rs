//! Several harness processes on one PostgreSQL.

use bma_executor_sdk::harness::store::{PostgresStore, check_conformance};
use bma_executor_sdk::harness::{Entry, Harness, Subscription, UserMessage};
use bma_executor_sdk::{ErrorKind, Result};
use bma_tests::{Postgres, agent, capability, log_of, project};

use crate::durable::formats::{check_fixture_store, check_fixture_store_2};
use crate::durable::process::{HarnessProcess, roaming_client};
use crate::durable::{audit, in_time};

/// Gives the connection that it ran on.
pub(crate) async fn execute(server: &Postgres, sql: &str) -> tokio_postgres::Client {
    let connected = tokio_postgres::connect(&server.url(), tokio_postgres::NoTls).await;
    let (client, connection) = connected.unwrap();
    tokio::spawn(connection);
    client.batch_execute(sql).await.unwrap();
    client
}

#[tokio::test]
async fn stores_that_start_at_once_share_the_tables_and_conform() {
    let Some(server) = Postgres::start("the store's conformance") else { return };
    let url = server.url();
    let stores = futures_util::future::try_join_all((0..6).map(|_| PostgresStore::connect(&url)));
    let stores = stores.await.unwrap();
    tokio::try_join!(check_conformance(&stores[0]), check_conformance(&stores[5])).unwrap();
}

#[tokio::test]
async fn format_1_opens_and_newer_or_foreign_tables_are_refused() -> Result<()> {
    let Some(server) = Postgres::start("the store's formats") else { return Ok(()) };
    let refusal = async || PostgresStore::connect(&server.url()).await.unwrap_err().to_string();
    execute(&server, "CREATE TABLE bma_states (theirs int)").await;
    assert!(refusal().await.contains("belong to something else"));
    execute(&server, "SELECT theirs FROM bma_states; DROP TABLE bma_states").await;

    let dump = std::fs::read_to_string(project("tests/fixtures/store-1.postgres.sql")).unwrap();
    execute(&server, &dump).await;
    check_fixture_store(PostgresStore::connect(&server.url()).await?).await;
    execute(&server, "UPDATE bma_format SET version = 99").await;
    assert!(refusal().await.contains("format 99 is newer"));
    Ok(())
}

#[tokio::test]
async fn formats_2_and_3_open_and_the_trigger_for_format_1_is_dropped() -> Result<()> {
    const TRIGGER: &str = "
        CREATE FUNCTION bma_note_activity() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RETURN NEW; END $$;
        CREATE TRIGGER bma_note_activity BEFORE UPDATE ON bma_states
            FOR EACH ROW EXECUTE FUNCTION bma_note_activity()";

    for (fixture, addition) in [("store-2.postgres.sql", TRIGGER), ("store-3.postgres.sql", "")] {
        let Some(server) = Postgres::start("the store's formats") else { return Ok(()) };
        execute(
            &server,
            &std::fs::read_to_string(project("tests/fixtures").join(fixture)).unwrap(),
        )
        .await;
        let client = execute(&server, addition).await;
        check_fixture_store_2(PostgresStore::connect(&server.url()).await?).await;
        assert!(
            client
                .query("SELECT FROM pg_trigger WHERE tgname LIKE 'bma%'", &[])
                .await
                .unwrap()
                .is_empty()
        );
    }
    Ok(())
}

#[tokio::test]
async fn no_error_repeats_the_password() {
    for (url, kind) in [
        ("postgres://me:hunter2@127.0.0.1:0/db", ErrorKind::Storage),
        ("postgres://127.0.0.1:0/db?sslmode=hunter2", ErrorKind::Invalid),
        ("postgres://me:hunter2?x=@127.0.0.1:0/db", ErrorKind::Storage),
        ("postgres://me:hunter2/x@127.0.0.1:0/db", ErrorKind::Invalid),
    ] {
        let error = PostgresStore::connect(url).await.unwrap_err();
        assert!(error.kind() == kind && !error.to_string().contains("hunter2"), "{error:?}");
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_turn_outlives_a_move_a_database_crash_and_a_killed_process() {
    let Some(server) = Postgres::start("two harness processes") else { return };
    in_time(wander(&server)).await.unwrap();
}

async fn wander(server: &Postgres) -> Result<()> {
    async fn follow(updates: &mut Subscription, seen: &mut Vec<Entry>, count: usize) {
        for _ in 0..count {
            seen.extend(updates.next().await.unwrap().entry().cloned());
        }
    }
    let mut there = HarnessProcess::spawn(&server.url(), &["--quiet"]).await;
    let here = Harness::builder(PostgresStore::connect(&server.url()).await?)
        .token("token", "e")
        .build()?;
    let here_url = here.listen("127.0.0.1:0").await?;
    let (client, url) = roaming_client(&here_url, "token");
    let handle = client.handle();
    let until_told = agent(|turn| async move {
        for number in (0..100_000).take_while(|_| turn.inputs().try_next().is_none()) {
            turn.say(number.to_string()).await?;
            if number % 5 == 0 {
                turn.flush().await?;
            }
        }
        Ok(())
    });
    tokio::spawn(client.event_window(4).serve_agent(until_told, capability()).run());
    let executor = here.wait_for("e").await?;
    let session = executor.session("s");
    let mut updates = session.subscribe(0);
    let mut seen = Vec::new();
    // All that is stored by now, and then so many more, which only a live subscriber gets.
    let behind = |seen: &[Entry]| (handle.stats().acked as usize + 50).saturating_sub(seen.len());
    session.send("count").await?;
    follow(&mut updates, &mut seen, 50).await;

    url.send_replace(there.url.clone());
    executor.disconnect();
    there.next("registered").await;
    let count = behind(&seen);
    follow(&mut updates, &mut seen, count).await;

    server.crash();
    assert_eq!(session.pending().await.unwrap_err().kind(), ErrorKind::Storage);
    server.resume();
    let count = behind(&seen);
    follow(&mut updates, &mut seen, count).await;
    assert!(handle.stats().resent > 0);

    url.send_replace(here_url);
    there.child.kill().await.unwrap();
    let stop = UserMessage::from("stop");
    while !session.send(stop.clone()).await.is_ok_and(|sent| !sent.started_turn) {
        here.wait_for("e").await?;
    }
    while seen.last().unwrap().turn_outcome().is_none() {
        follow(&mut updates, &mut seen, 1).await;
    }
    assert!(seen == log_of(&session).await, "the subscriber saw another log");
    assert_eq!(audit(&seen).into_values().sum::<usize>() as u64 + 2, handle.stats().queued);
    Ok(())
}
