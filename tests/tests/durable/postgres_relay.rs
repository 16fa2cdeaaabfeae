//! The relay between processes, as another role of the database sees it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bma_executor_sdk::Result;
use bma_executor_sdk::executor::Client;
use bma_executor_sdk::harness::store::PostgresStore;
use bma_executor_sdk::harness::{Harness, UserMessage};
use bma_executor_sdk::protocol::methods::ProcessList;
use bma_executor_sdk::protocol::types::{ProcessListParams, ProcessListResult};
use bma_tests::{Postgres, agent, capability};
use futures_util::{StreamExt, stream};
use tokio::sync::mpsc;
use tokio_postgres::{AsyncMessage, NoTls, Notification};

use crate::durable::in_time;

/// Listens on every channel that is in use.
async fn eavesdrop(
    server: &Postgres,
) -> (tokio_postgres::Client, mpsc::UnboundedReceiver<Notification>) {
    let (client, mut connection) = tokio_postgres::connect(&server.url(), NoTls).await.unwrap();
    let (heard, notices) = mpsc::unbounded_channel();
    tokio::spawn(stream::poll_fn(move |cx| connection.poll_message(cx)).for_each(move |message| {
        if let Ok(AsyncMessage::Notification(notice)) = message {
            let _ = heard.send(notice);
        }
        async {}
    }));
    let channels = "SELECT 'bma_' || id FROM bma_processes UNION SELECT 'bma_entries'";
    for row in client.query(channels, &[]).await.unwrap() {
        client.batch_execute(&format!("LISTEN {}", row.get::<_, &str>(0))).await.unwrap();
    }
    (client, notices)
}

/// Notices arrive in order, so this gives all that were sent before it.
async fn heard_so_far(
    spy: &tokio_postgres::Client,
    notices: &mut mpsc::UnboundedReceiver<Notification>,
) -> Vec<Notification> {
    spy.batch_execute("LISTEN mark; NOTIFY mark").await.unwrap();
    stream::poll_fn(|cx| notices.poll_recv(cx))
        .take_while(|it| std::future::ready(it.channel() != "mark"))
        .collect()
        .await
}

#[tokio::test]
async fn a_relayed_call_cannot_be_read_or_replayed_and_a_cut_listener_returns() -> Result<()> {
    let Some(server) = Postgres::start("the relay") else { return Ok(()) };
    let holder = Harness::new(PostgresStore::connect(&server.url()).await?);
    let other = Harness::new(PostgresStore::connect(&server.url()).await?);
    let calls = Arc::new(AtomicUsize::new(0));
    let counted = calls.clone();
    let declared = serde_json::from_str(r#"{"process": {"enabled": true}}"#).unwrap();
    let client =
        Client::over(holder.pair("e")).capabilities(declared).on::<ProcessList>(move |_, _| {
            counted.fetch_add(1, Relaxed);
            async { Ok(ProcessListResult::new(Vec::new())) }
        });
    tokio::spawn(client.serve_agent(agent(|_| async { Ok(()) }), capability()).run());
    let executor = in_time(other.wait_for("e")).await?;
    let call = || executor.call::<ProcessList>(ProcessListParams::new("s"));

    let (spy, mut notices) = eavesdrop(&server).await;
    let metadata = BTreeMap::from([("key".to_owned(), "hunter2".repeat(3000))]);
    executor.session("s").send(UserMessage::from("hi").with_metadata(metadata)).await?;
    call().await?;
    let heard = heard_so_far(&spy, &mut notices).await;
    assert!(heard.len() >= 7, "{heard:?}");
    for notice in &heard {
        assert!(["hunter2", "aHVudGVyMm"].iter().all(|form| !notice.payload().contains(form)));
        spy.execute("SELECT pg_notify($1, $2)", &[&notice.channel(), &notice.payload()])
            .await
            .unwrap();
    }
    call().await?;
    assert_eq!(calls.load(Relaxed), 2);

    let listeners = "SELECT pg_terminate_backend(pid) FROM pg_locks WHERE locktype = 'advisory'";
    spy.batch_execute(listeners).await.unwrap();
    in_time(async {
        while call().await.is_err() {
            other.wait_for("e").await.unwrap();
        }
    })
    .await;
    Ok(())
}

#[tokio::test]
async fn a_process_that_is_alone_sends_no_notices() -> Result<()> {
    let Some(server) = Postgres::start("a lone process") else { return Ok(()) };
    let harness = Harness::new(PostgresStore::connect(&server.url()).await?);
    tokio::spawn(
        Client::over(harness.pair("e"))
            .serve_agent(agent(|_| async { Ok(()) }), capability())
            .run(),
    );
    let (spy, mut notices) = eavesdrop(&server).await;
    // Until it has counted the listeners, it must take it that there are others.
    for round in 0..100 {
        let session = harness.pool().session(&round.to_string());
        session.send("hi").await?;
        session.subscribe(0).take(4).count().await;
        if heard_so_far(&spy, &mut notices).await.is_empty() && round > 20 {
            return Ok(());
        }
    }
    panic!("it goes on notifying");
}
