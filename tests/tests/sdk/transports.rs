//! Real sockets on loopback: the token exchange, TLS, a proxy, Unix sockets and axum.

use std::sync::{Arc, Mutex};

use axum::http::{HeaderMap, StatusCode, Uri};
use axum::{Json, Router};
use bma_executor_sdk::executor::{Client, Credentials};
use bma_executor_sdk::harness::Harness;
use bma_executor_sdk::harness::store::MemoryStore;
use bma_executor_sdk::protocol::types::TurnOutcome;
use bma_executor_sdk::{ErrorKind, Result};
use bma_tests::{agent, capability};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream, UnixListener};
use tokio_rustls::rustls::ServerConfig;

use crate::guards::harness_with;

type Seen = Arc<Mutex<Vec<String>>>;

async fn bind() -> (TcpListener, u16) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    (listener, port)
}

async fn run_a_turn(harness: &Harness, client: Client) -> Result<()> {
    let turn = async {
        let session = harness.wait_for("a").await.unwrap().session("s");
        let mut updates = session.subscribe(session.pending().await.unwrap().next_position);
        session.send("go").await.unwrap();
        while updates.next().await.unwrap().turn_outcome() != Some(&TurnOutcome::Completed) {}
    };
    client.serve_agent(agent(|_| async { Ok(()) }), capability()).run_until(turn).await.map(drop)
}

/// An axum app with the token exchange, which takes the key `key`, and the harness.
async fn platform(harness: &Harness, ws_url: impl Fn(u16) -> String) -> (u16, Seen) {
    let ((listener, port), seen) = (bind().await, Seen::default());
    let (calls, ws_url) = (seen.clone(), ws_url(port));
    let exchange = move |uri: Uri, headers: HeaderMap, Json(body): Json<Value>| async move {
        calls.lock().unwrap().push(format!("{uri} {}", body["environment_id"]));
        if headers["authorization"] != "Bearer key" {
            return Err((StatusCode::UNAUTHORIZED, format!("{headers:?}")));
        }
        Ok(Json(json!({"executor_id": "a", "token": "token-a", "expires_in": 300,
            "ws_url": ws_url, "channel_scope": ["control"]})))
    };
    let app = Router::new().route("/ws", harness.axum_route().unwrap()).fallback(exchange);
    tokio::spawn(axum::serve(listener, app).into_future());
    (port, seen)
}

/// Ends TLS for `localhost` in front of a port, and gives its certificate.
fn terminate_tls(listener: TcpListener, to_port: u16) -> String {
    let made = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    let key = made.signing_key.serialize_der().try_into().unwrap();
    #[allow(deprecated, reason = "it is the provider that the sdk builds")]
    let provider = Arc::new(tokio_rustls::rustls::crypto::ring::default_provider());
    let config =
        ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let config = config.unwrap().with_no_client_auth();
    let config = config.with_single_cert(vec![made.cert.der().clone()], key).unwrap();
    let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(config));
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let accepting = acceptor.accept(stream);
            tokio::spawn(async move {
                let mut inner = TcpStream::connect(("127.0.0.1", to_port)).await?;
                copy_bidirectional(&mut accepting.await?, &mut inner).await
            });
        }
    });
    made.cert.pem()
}

/// A CONNECT proxy that leads to one port, and notes each request's head.
async fn proxy(to_port: u16) -> (u16, Seen) {
    let ((listener, port), seen) = (bind().await, Seen::default());
    let heads = seen.clone();
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let (mut stream, mut head) = (BufReader::new(stream), String::new());
            while stream.read_line(&mut head).await.unwrap() > 2 {}
            heads.lock().unwrap().push(head);
            stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.unwrap();
            let mut inner = TcpStream::connect(("127.0.0.1", to_port)).await.unwrap();
            tokio::spawn(async move { copy_bidirectional(&mut stream, &mut inner).await });
        }
    });
    (port, seen)
}

#[tokio::test]
async fn the_token_exchange_works_on_all_three_routes() -> Result<()> {
    let harness = harness_with(MemoryStore::new());
    let (port, seen) =
        platform(&harness, |port| format!("ws://127.0.0.1:{port}/ws?channel=control")).await;
    let client = |credentials: Credentials| {
        Client::new(credentials.with_base_url(format!("http://127.0.0.1:{port}/api/v1/")))
            .unwrap()
            .proxy(None)
    };
    run_a_turn(&harness, client(Credentials::environment("env_1", "key"))).await?;
    run_a_turn(&harness, client(Credentials::machine("m_1", "key"))).await?;
    run_a_turn(&harness, client(Credentials::machine_token("key"))).await?;
    let routes = [
        r#"/v1/environments/env_1/token "env_1""#,
        r#"/v1/machines/m_1/token """#,
        r#"/v1/executors/token """#,
    ];
    assert_eq!(*seen.lock().unwrap(), routes);

    let refused =
        client(Credentials::machine_token("wrong-secret")).keep_trying().run().await.unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::Unauthorized);
    assert!(!format!("{refused:?}").contains("wrong-secret"));
    Ok(())
}

#[tokio::test]
async fn one_ca_and_one_proxy_serve_the_exchange_and_the_socket() -> Result<()> {
    let harness = harness_with(MemoryStore::new());
    let (listener, tls_port) = bind().await;
    let (port, _) = platform(&harness, |_| format!("wss://localhost:{tls_port}/ws")).await;
    let ca = terminate_tls(listener, port);
    let (proxy_port, heads) = proxy(tls_port).await;
    let credentials =
        Credentials::machine_token("key").with_base_url(format!("https://localhost:{tls_port}"));
    let client = || Client::new(credentials.clone()).unwrap().proxy(None);

    let untrusted = client().run().await.unwrap_err().to_string();
    assert!(untrusted.contains("TLS with localhost failed"), "{untrusted}");
    assert_eq!(client().trust_ca(b"no PEM").run().await.unwrap_err().kind(), ErrorKind::Invalid);
    let as_saved_on_windows = format!("\u{feff}{}", ca.replace('\n', "\r\n"));
    run_a_turn(&harness, client().trust_ca(as_saved_on_windows.as_bytes())).await?;

    let via = format!("http://user:pass@127.0.0.1:{proxy_port}");
    run_a_turn(&harness, client().trust_ca(ca.as_bytes()).proxy(Some(&via))).await?;
    let heads = heads.lock().unwrap();
    assert_eq!(heads.len(), 2);
    for head in heads.iter() {
        assert!(head.starts_with(&format!("CONNECT localhost:{tls_port} ")), "{head}");
        assert!(head.contains("Basic dXNlcjpwYXNz") && !head.contains("Bearer"), "{head}");
    }
    Ok(())
}

#[tokio::test]
async fn the_proxy_variables_hold_for_the_exchange_and_the_socket() {
    for (no_proxy, tunnels) in [("", 2), ("example.invalid, 127.0.0.1", 0)] {
        let harness = harness_with(MemoryStore::new());
        let (port, _) = platform(&harness, |port| format!("ws://127.0.0.1:{port}/ws")).await;
        let (proxy_port, heads) = proxy(port).await;
        let _agent = tokio::process::Command::new(env!("CARGO_BIN_EXE_agent-under-test"))
            .env_clear()
            .env("BMA_BASE_URL", format!("http://127.0.0.1:{port}"))
            .env("BMA_MACHINE_TOKEN", "key")
            .env("HTTP_PROXY", format!("http://127.0.0.1:{proxy_port}"))
            .env("NO_PROXY", no_proxy)
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        tokio::time::timeout(crate::seconds(60), harness.wait_for("a")).await.unwrap().unwrap();
        assert_eq!(heads.lock().unwrap().len(), tunnels);
    }
}

#[tokio::test]
async fn tcp_and_unix_listeners_take_the_right_token_only() -> Result<()> {
    let (harness, folder) = (harness_with(MemoryStore::new()), tempfile::tempdir().unwrap());
    let path = folder.path().join("harness.sock");
    harness.serve_unix(UnixListener::bind(&path).unwrap())?;
    for url in [harness.listen("127.0.0.1:0").await?, format!("unix://{}", path.display())] {
        let client = |token| Client::direct(&url, token).proxy(None);
        assert_eq!(
            client("token-c").keep_trying().run().await.unwrap_err().kind(),
            ErrorKind::Unauthorized
        );
        assert_eq!(client("token-a\r\nX: 1").run().await.unwrap_err().kind(), ErrorKind::Invalid);
        run_a_turn(&harness, client("token-a")).await?;
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn one_deadline_covers_a_peer_that_never_finishes_the_upgrade() {
    let (_mute, link) = bma_tests::Platform::with_link();
    let began = tokio::time::Instant::now();
    assert_eq!(Client::over(link).run().await.unwrap_err().kind(), ErrorKind::Offline);
    assert_eq!(began.elapsed().as_secs(), 30);
}
