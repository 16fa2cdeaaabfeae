//! Logins that `psql` makes, and servers that are not set up as usual.

use std::time::Duration;

use bma_executor_sdk::harness::Harness;
use bma_executor_sdk::harness::store::{PostgresStore, check_conformance};
use bma_tests::Postgres;
use tokio_postgres::Client;

use crate::durable::in_time;
use crate::durable::postgres::execute;

/// The error with all its causes.
async fn connect(url: &str) -> Result<(), String> {
    PostgresStore::connect(url).await.map(drop).map_err(|error| format!("{error:?}"))
}

/// `pem` has a certificate and its key. Gives the path of that file.
fn serve_tls(server: &Postgres, pem: &str, settings: &str) -> String {
    let certificate = server.write("server.crt", pem);
    server.write("server.key", pem);
    server.write("postgresql.auto.conf", &format!("ssl = on\n{settings}"));
    server.crash();
    server.resume();
    certificate.display().to_string()
}

fn self_signed(names: &[String]) -> (rcgen::Certificate, rcgen::KeyPair) {
    let mut params = rcgen::CertificateParams::new(names).unwrap();
    params.distinguished_name.push(rcgen::DnType::CommonName, "localhost");
    let key = rcgen::KeyPair::generate().unwrap();
    (params.self_signed(&key).unwrap(), key)
}

/// A certificate and its key. Its signature no longer fits, which nothing here checks.
fn of_version_1() -> String {
    use x509_cert::der::{Decode, EncodePem};

    let (made, key) = self_signed(&[]);
    let mut certificate = x509_cert::Certificate::from_der(made.der()).unwrap();
    certificate.tbs_certificate.version = x509_cert::Version::V1;
    certificate.tbs_certificate.extensions = None;
    certificate.to_pem(Default::default()).unwrap() + &key.serialize_pem()
}

#[tokio::test]
async fn a_silent_host_is_passed_over_and_each_host_has_its_own_password() {
    let Some(server) = Postgres::start("several hosts") else { return };
    execute(&server, "CREATE ROLE scram SUPERUSER LOGIN PASSWORD 'a?b'").await;
    server.write("pg_hba.conf", "host all scram all scram-sha-256");
    server.crash();
    server.resume();
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let silent = listener.local_addr().unwrap().port();
    let port = server.port();
    let passwords = server.write("passwords", &format!("*:{silent}:*:*:other\n*:{port}:*:*:a?b"));
    let hosts = format!("127.0.0.1:{silent},localhost:{port}");
    let url = format!(
        "postgres://scram@{hosts}/postgres?connect_timeout=2&passfile={}",
        passwords.display()
    );
    assert_eq!(connect(&url).await, Ok(()));
    assert_eq!(connect(&format!("postgres://scram:a?b@127.0.0.1:{port}/postgres")).await, Ok(()));
}

#[tokio::test]
async fn a_certificate_is_refused_only_where_it_is_to_be_verified_and_with_a_remedy() {
    let Some(server) = Postgres::start("old certificates") else { return };
    let url =
        |settings: &str| format!("postgres://test@localhost:{}/postgres?{settings}", server.port());
    for version in ["TLSv1.2", "TLSv1.3"] {
        let own =
            serve_tls(&server, &of_version_1(), &format!("ssl_max_protocol_version = '{version}'"));
        assert_eq!(connect(&url("sslmode=require")).await, Ok(()));
        let refusal =
            connect(&url(&format!("sslmode=verify-ca&sslrootcert={own}"))).await.unwrap_err();
        assert!(refusal.contains("version 1") && refusal.contains("subjectAltName"), "{refusal}");
    }
    let (certificate, key) = self_signed(&[]);
    let own = serve_tls(&server, &(certificate.pem() + &key.serialize_pem()), "");
    let refusal =
        connect(&url(&format!("sslmode=verify-full&sslrootcert={own}"))).await.unwrap_err();
    assert!(refusal.contains("subjectAltName"), "{refusal}");
}

#[tokio::test]
async fn prefer_and_allow_try_the_other_way_and_a_socket_needs_no_tls() {
    let Some(server) = Postgres::start("the order of TLS modes") else { return };
    execute(&server, "CREATE ROLE secret SUPERUSER LOGIN").await;
    server.write(
        "pg_hba.conf",
        "hostnossl all test all trust\nhostssl all secret all trust\nlocal all test trust",
    );
    serve_tls(&server, &of_version_1(), "");
    let socket = format!("require&host={}", server.socket_folder().display());
    for (user, mode, connects) in [
        ("test", "prefer", true),
        ("test", "require", false),
        ("test", &socket, true),
        ("test", "prefer&sslnegotiation=direct", false),
        ("secret", "allow", true),
        ("secret", "disable", false),
    ] {
        let outcome = connect(&format!(
            "postgres://{user}@127.0.0.1:{}/postgres?sslmode={mode}",
            server.port()
        ))
        .await;
        assert_eq!(outcome.is_ok(), connects, "{user}, {mode}: {outcome:?}");
    }
}

#[tokio::test]
async fn the_servers_isolation_level_does_not_matter() {
    let Some(server) = Postgres::start("isolation levels") else { return };
    execute(&server, "ALTER ROLE test SET default_transaction_isolation = 'repeatable read'").await;
    let url = server.url();
    let stores =
        futures_util::future::try_join_all((0..4).map(|_| PostgresStore::connect(&url))).await;
    let stores = stores.unwrap();
    tokio::try_join!(check_conformance(&stores[0]), check_conformance(&stores[3])).unwrap();
}

async fn waiting_backends(admin: &Client, for_at_least: &str) -> i64 {
    let sql = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep' AND now() - query_start >= $1::text::interval";
    admin.query_one(sql, &[&for_at_least]).await.unwrap().get(0)
}

async fn set_standby(admin: &Client, name: &str) {
    admin
        .batch_execute(&format!("ALTER SYSTEM SET synchronous_standby_names = '{name}'"))
        .await
        .unwrap();
    admin.batch_execute("SELECT pg_reload_conf()").await.unwrap();
}

#[tokio::test]
async fn a_stalled_standby_gathers_no_more_backends_and_nothing_counts_as_stored() {
    let Some(server) = Postgres::start("a synchronous standby") else { return };
    let url = format!("{}?options=-c%20statement_timeout%3D2s", server.url());
    PostgresStore::connect(&url).await.unwrap();
    set_standby(&execute(&server, "").await, "absent").await;
    server.crash();
    server.resume();
    let admin = execute(&server, "").await;
    let harness = Harness::builder(PostgresStore::connect(&url).await.unwrap())
        .token("token", "e")
        .build()
        .unwrap();
    let label = async |id: &str| harness.executor("e").session(id).set_labels([("a", "b")]).await;

    let outwait = async {
        // The writer, and the relay that announces this process.
        while waiting_backends(&admin, "2s").await < 2 {}
        tokio::time::pause();
        tokio::time::advance(Duration::from_secs(16)).await;
        tokio::time::resume();
    };
    assert!(in_time(async { tokio::join!(label("first"), outwait) }).await.0.is_err());
    for id in ["first", "second", "third"] {
        assert!(label(id).await.is_err(), "{id}");
    }
    assert_eq!(waiting_backends(&admin, "0s").await, 2);

    set_standby(&admin, "").await;
    in_time(async { while waiting_backends(&admin, "0s").await > 0 {} }).await;
    label("second").await.unwrap();
}
