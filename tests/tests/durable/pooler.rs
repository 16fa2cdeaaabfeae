//! A harness behind a real PgBouncer in transaction mode, where LISTEN does not work.

use std::os::unix::fs::MetadataExt;
use std::process::Stdio;

use bma_executor_sdk::harness::store::PostgresStore;
use bma_tests::Postgres;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

use crate::durable::in_time;

const PROGRAM: &str = "/usr/sbin/pgbouncer";

/// Gives its URL.
async fn start_pooler(postgres: &Postgres) -> (Child, String) {
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let users = postgres.write("users.txt", "\"test\" \"\"\n");
    let settings = format!(
        "[databases]\npostgres = host=127.0.0.1 port={}\n[pgbouncer]\nlisten_addr = 127.0.0.1\n\
         listen_port = {port}\nunix_socket_dir =\nauth_type = trust\nauth_file = {}\n\
         pool_mode = transaction\nlog_connections = 0\nlog_disconnections = 0\n",
        postgres.port(),
        users.display()
    );
    let file = postgres.write("pgbouncer.ini", &settings);
    let mut command = Command::new(PROGRAM);
    // It refuses to run as root.
    command
        .arg(&file)
        .uid(file.metadata().unwrap().uid())
        .stderr(Stdio::piped())
        .kill_on_drop(true);
    let mut child = command.spawn().unwrap();
    let mut lines = BufReader::new(child.stderr.take().unwrap()).lines();
    while !lines.next_line().await.unwrap().unwrap().contains("process up") {}
    tokio::spawn(async move { while let Ok(Some(_)) = lines.next_line().await {} });
    (child, format!("postgres://test@127.0.0.1:{port}/postgres"))
}

#[tokio::test]
async fn a_process_that_cannot_listen_must_be_the_only_one() {
    if !std::path::Path::new(PROGRAM).exists() && std::env::var_os("CI").is_none() {
        return eprintln!("left out, as PgBouncer is not installed");
    }
    let Some(postgres) = Postgres::start("a pooler") else { return };
    let (_pooler, pooled) = in_time(start_pooler(&postgres)).await;
    let _first = PostgresStore::connect(&pooled).await.unwrap();
    for url in [pooled, postgres.url()] {
        let error = PostgresStore::connect(&url).await.unwrap_err().to_string();
        assert!(
            error.contains("LISTEN does not work") && error.contains("session mode"),
            "{error}"
        );
    }
}
