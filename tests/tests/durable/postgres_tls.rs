//! A URL's TLS settings, against a real server.

use bma_executor_sdk::harness::store::PostgresStore;
use bma_tests::Postgres;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};

use crate::durable::postgres::execute;

fn authority(name: &str) -> CertifiedIssuer<'static, KeyPair> {
    let mut params = CertificateParams::new([name.to_owned()]).unwrap();
    params.distinguished_name.push(rcgen::DnType::CommonName, name);
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap()
}

#[tokio::test]
async fn each_setting_is_honoured_or_refused_by_name() {
    let Some(server) = Postgres::start("the store's TLS") else { return };
    let ca = authority("ours");
    let key = KeyPair::generate().unwrap();
    let port = server.port();
    let own = CertificateParams::new(["localhost".to_owned()]).unwrap().signed_by(&key, &ca);
    server.write("server.crt", &own.unwrap().pem());
    server.write("server.key", &key.serialize_pem());
    let ours = server.write("ours.pem", &format!("\u{feff}{}", ca.pem().replace('\n', "\r\n")));
    let other = server.write("other.pem", &authority("other").pem());
    let ours = ours.display();
    let other = other.display();
    execute(&server, "CREATE ROLE scram SUPERUSER LOGIN PASSWORD 'p'").await;
    execute(&server, "ALTER SYSTEM SET ssl = on").await;
    server.write("pg_hba.conf", "hostssl all scram all scram-sha-256\nhost all test all trust");
    server.crash();
    server.resume();

    for (login, settings, refusal) in [
        ("test@localhost", format!("sslmode=verify-full&sslrootcert={ours}"), None),
        (
            "test@127.0.0.1",
            format!("sslmode=verify-full&sslrootcert={ours}"),
            Some("not valid for"),
        ),
        ("test@127.0.0.1", format!("sslmode=verify-ca&sslrootcert={ours}"), None),
        ("test@127.0.0.1", format!("sslmode=require&sslrootcert={other}"), Some("UnknownIssuer")),
        ("test@127.0.0.1", "sslmode=require".into(), None),
        ("test@localhost", "sslrootcert=system".into(), Some("certificate")),
        ("test@localhost", "sslmode=verify-ca&sslrootcert=system".into(), Some("`sslrootcert")),
        ("test@localhost", "sslmode=require&sslrootcert=/none".into(), Some("`sslrootcert`")),
        ("scram:p@localhost", "channel_binding=require".into(), None),
        ("test@localhost", "channel_binding=require".into(), Some("channel binding")),
        ("test@localhost", "sslcrl=list".into(), Some("`sslcrl` is not supported")),
        ("test@127.0.0.1:0,127.0.0.1", "target_session_attrs=read-write".into(), None),
    ] {
        let url = format!("postgres://{login}:{port}/postgres?{settings}");
        match (PostgresStore::connect(&url).await, refusal) {
            (Ok(_), None) => {}
            (Err(error), Some(cause)) if error.to_string().contains(cause) => {}
            (outcome, _) => panic!("{url}: {outcome:?}"),
        }
    }

    // With our CA among the system's roots, another in the URL must still be the only one.
    for (roots, connects) in [(other.to_string(), false), ("system".to_owned(), true)] {
        let url = format!("postgres://test@localhost:{port}/postgres?sslmode=verify-full");
        let harness = tokio::process::Command::new(env!("CARGO_BIN_EXE_harness-under-test"))
            .args(["--token", "token=e", "--store", &url])
            .envs([("SSL_CERT_FILE", server.write("system.pem", &ca.pem()))])
            .env("PGSSLROOTCERT", roots)
            .stdin(std::process::Stdio::null())
            .output();
        assert_eq!(harness.await.unwrap().status.success(), connects);
    }
}
