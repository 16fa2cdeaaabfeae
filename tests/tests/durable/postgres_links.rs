//! The store's connections, when they go stale, silent or are blocked.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use bma_executor_sdk::harness::store::{PostgresStore, Store, check_conformance};
use bma_tests::Postgres;
use futures_util::future::join_all;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Notify;

use crate::durable::in_time;
use crate::durable::postgres::execute;

/// Gives a URL through a relay. At the signal, its connections stay open and carry no more.
async fn relay(server: &Postgres) -> (String, Arc<Notify>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = server.port();
    let url = format!("postgres://test@{}/postgres", listener.local_addr().unwrap());
    let silence = Arc::new(Notify::new());
    let kept = Arc::new(Mutex::new(Vec::new()));
    let signal = silence.clone();
    tokio::spawn(async move {
        while let Ok((mut near, _)) = listener.accept().await {
            let signal = signal.clone();
            let kept = kept.clone();
            let mut far = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
            tokio::spawn(async move {
                tokio::select! {
                    () = signal.notified() => kept.lock().unwrap().push((near, far)),
                    _ = tokio::io::copy_bidirectional(&mut near, &mut far) => {}
                }
            });
        }
    });
    (url, silence)
}

#[tokio::test]
async fn connections_that_go_silent_are_replaced() {
    let Some(server) = Postgres::start("silent connections") else { return };
    let (url, silence) = relay(&server).await;
    let store = PostgresStore::connect(&url).await.unwrap();
    let reads = || join_all((0..32).map(|_| store.load("none")));
    check_conformance(&store).await.unwrap();
    reads().await;

    // Under reads, which their callers give up.
    silence.notify_waiters();
    let _ = tokio::time::timeout(Duration::from_millis(100), reads()).await;
    assert!(in_time(reads()).await.iter().all(Result::is_ok));

    // While idle, which fails no call at all.
    silence.notify_waiters();
    tokio::time::pause();
    tokio::time::advance(Duration::from_secs(60)).await;
    tokio::time::resume();
    in_time(check_conformance(&store)).await.unwrap();
}

#[tokio::test]
async fn a_blocked_commit_fails_and_leaves_no_backend_waiting() {
    let Some(server) = Postgres::start("a blocked commit") else { return };
    let store = PostgresStore::connect(&server.url()).await.unwrap();
    let blocker = execute(&server, "BEGIN; LOCK bma_states IN EXCLUSIVE MODE").await;
    let failure = in_time(check_conformance(&store)).await.unwrap_err().to_string();
    assert!(failure.contains("lock timeout"), "{failure}");
    assert!(blocker.query("SELECT FROM pg_locks WHERE NOT granted", &[]).await.unwrap().is_empty());
    drop(blocker);
    in_time(check_conformance(&store)).await.unwrap();
}

#[tokio::test]
async fn no_statement_scans_a_table_however_tiny() {
    let Some(server) = Postgres::start("the store's plans") else { return };
    let store = PostgresStore::connect(&server.url()).await.unwrap();
    let watcher = execute(&server, "ANALYZE").await;
    let counts = async || -> (i64, i64) {
        let sql = "SELECT sum(seq_scan)::bigint, sum(n_tup_ins)::bigint FROM pg_stat_user_tables
                   WHERE relname IN ('bma_states', 'bma_entries')";
        let row = watcher.query_one(sql, &[]).await.unwrap();
        (row.get(0), row.get(1))
    };
    check_conformance(&store).await.unwrap();
    drop(store);
    // A backend reports its counts as it ends.
    let others =
        "SELECT FROM pg_stat_activity WHERE usename = 'test' AND backend_type = 'client backend'";
    in_time(async { while watcher.query(others, &[]).await.unwrap().len() > 1 {} }).await;
    let (scans, rows) = counts().await;
    assert!(scans <= 7 && rows > 900, "{scans} scans, of which the migrations took 7");
}
