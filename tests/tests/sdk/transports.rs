//! Real sockets on loopback: the token exchange, TLS, a proxy, Unix sockets and axum.

use std::sync::{Arc, Mutex};

use axum::extract::Path;
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::response::Redirect;
use axum::routing::any;
use axum::{Json, Router};
use bma_executor_sdk::executor::{Client, Credentials};
use bma_executor_sdk::harness::Harness;
use bma_executor_sdk::harness::store::MemoryStore;
use bma_executor_sdk::protocol::types::TurnOutcome;
use bma_executor_sdk::{ErrorKind, Result};
use bma_tests::{agent, capability};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream, UnixListener};
use tokio_rustls::rustls::ServerConfig;

use crate::sdk::guards::harness_with;

type Seen = Arc<Mutex<Vec<String>>>;

pub(crate) async fn bind() -> (TcpListener, u16) {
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
    let (listener, port) = bind().await;
    let seen = Seen::default();
    let calls = seen.clone();
    let ws_url = ws_url(port);
    let exchange = move |uri: Uri, headers: HeaderMap, Json(body): Json<Value>| async move {
        calls.lock().unwrap().push(format!("{uri} {}", body["environment_id"]));
        assert!(headers["user-agent"].as_bytes().starts_with(b"bma-executor-sdk/"));
        if headers["authorization"] != "Bearer key" {
            return Err((StatusCode::UNAUTHORIZED, format!("{headers:?}")));
        }
        Ok(Json(json!({"executor_id": "a", "token": "token-a", "expires_in": 300,
            "ws_url": ws_url, "channel_scope": ["control"]})))
    };
    let moved = |Path(rest): Path<String>| async move { Redirect::permanent(&format!("/{rest}")) };
    let app = Router::new().route("/ws", harness.axum_route().unwrap());
    let app = app.route("/moved/{*rest}", any(moved)).fallback(exchange);
    tokio::spawn(axum::serve(listener, app).into_future());
    (port, seen)
}

/// Ends TLS for `localhost` in front of a port, and gives its certificate.
fn terminate_tls(listener: TcpListener, to_port: u16, is_ca: rcgen::IsCa) -> String {
    let mut params = rcgen::CertificateParams::new(["localhost".to_owned()]).unwrap();
    params.is_ca = is_ca;
    let key = rcgen::KeyPair::generate().unwrap();
    let certificate = params.self_signed(&key).unwrap();
    let key = key.serialize_der().try_into().unwrap();
    #[allow(deprecated, reason = "it is the provider that the sdk builds")]
    let provider = Arc::new(tokio_rustls::rustls::crypto::ring::default_provider());
    let config =
        ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let config = config.unwrap().with_no_client_auth();
    let config = config.with_single_cert(vec![certificate.der().clone()], key).unwrap();
    let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(config));
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let accepting = acceptor.accept(stream);
            tokio::spawn(async move {
                let mut outer = accepting.await?;
                copy_bidirectional(
                    &mut outer,
                    &mut TcpStream::connect(("127.0.0.1", to_port)).await?,
                )
                .await
            });
        }
    });
    certificate.pem()
}

/// A CONNECT proxy that leads to one port, and notes each request's head.
async fn proxy(to_port: u16) -> (u16, Seen) {
    let (listener, port) = bind().await;
    let seen = Seen::default();
    let heads = seen.clone();
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let mut stream = BufReader::new(stream);
            let mut head = String::new();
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
    run_a_turn(&harness, client(Credentials::machine(" m_1", "\u{feff}key\r\n"))).await?;
    run_a_turn(&harness, client(Credentials::machine_token("key"))).await?;
    let routes = [
        r#"/v1/environments/env_1/token "env_1""#,
        r#"/v1/machines/m_1/token """#,
        r#"/api/v1/executors/token """#,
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
    let ca = terminate_tls(listener, port, rcgen::IsCa::NoCa);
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

/// The scripted agent, with these variables alone.
fn agent_with(variables: &[(&str, String)]) -> tokio::process::Command {
    let mut command = tokio::process::Command::new(env!("CARGO_BIN_EXE_agent-under-test"));
    command.env_clear().env("BMA_MACHINE_TOKEN", "key").envs(variables.to_vec()).kill_on_drop(true);
    command
}

#[tokio::test]
async fn the_proxy_variables_hold_for_all_but_loopback() {
    // Only the proxy knows the name, and leads it to loopback.
    for (host, tunnels) in [("platform.invalid", 2), ("127.0.0.1", 0), ("localhost", 0)] {
        let harness = harness_with(MemoryStore::new());
        let (port, _) = platform(&harness, |port| format!("ws://{host}:{port}/ws")).await;
        let (proxy_port, heads) = proxy(port).await;
        let base_url = ("BMA_BASE_URL", format!("http://{host}:{port}"));
        let proxy = ("HTTP_PROXY", format!("http://127.0.0.1:{proxy_port}"));
        let _agent = agent_with(&[base_url, proxy]).spawn().unwrap();
        tokio::time::timeout(crate::sdk::seconds(60), harness.wait_for("a"))
            .await
            .unwrap()
            .unwrap();
        assert_eq!(heads.lock().unwrap().len(), tunnels);
    }
}

#[tokio::test]
async fn a_socks_proxy_carries_the_socket() -> Result<()> {
    let harness = harness_with(MemoryStore::new());
    let (listener, port) = bind().await;
    let serving = harness.clone();
    tokio::spawn(async move {
        let (mut stream, _) = listener.accept().await.unwrap();
        let to_h = [5, 1, 0, 3, 1, b'h', 0, 80];
        for (request, answer) in
            [(&[5, 1, 0][..], &[5, 0][..]), (&to_h, &[5, 0, 0, 1, 0, 0, 0, 0, 0, 0])]
        {
            let mut read = vec![0; request.len()];
            stream.read_exact(&mut read).await.unwrap();
            assert_eq!(read, request);
            stream.write_all(answer).await.unwrap();
        }
        serving.accept(stream).await
    });
    let proxy = format!("socks5h://127.0.0.1:{port}\n");
    run_a_turn(&harness, Client::direct("ws://h\n", "token-a\n").proxy(Some(&proxy))).await
}

#[tokio::test]
async fn a_permanent_redirect_is_followed_by_the_exchange_and_the_socket() -> Result<()> {
    let harness = harness_with(MemoryStore::new());
    let (port, _) = platform(&harness, |port| format!("ws://127.0.0.1:{port}/moved/ws")).await;
    let base_url = format!("http://127.0.0.1:{port}/moved");
    run_a_turn(&harness, Client::new(Credentials::machine_token("key").with_base_url(base_url))?)
        .await
}

#[tokio::test(start_paused = true)]
async fn retry_after_is_obeyed_up_to_a_quarter_of_an_hour() {
    for (wait, expected) in [("120", 120), ("Tue, 01 Jan 2999 00:00:00 GMT", 900), ("soon", 0)] {
        let (sender, mut streams) = tokio::sync::mpsc::unbounded_channel();
        let link = bma_executor_sdk::Link::new(move || {
            let (ours, theirs) = tokio::io::duplex(4096);
            std::future::ready(sender.send(ours).map(|()| theirs).map_err(std::io::Error::other))
        });
        tokio::spawn(Client::over(link).keep_trying().run());
        let mut stream = streams.recv().await.unwrap();
        let began = tokio::time::Instant::now();
        stream.read_u8().await.unwrap();
        let refusal = format!("HTTP/1.1 503 Busy\r\nRetry-After: {wait}\r\n\r\n");
        stream.write_all(refusal.as_bytes()).await.unwrap();
        streams.recv().await.unwrap();
        assert!((expected..=expected + 1).contains(&began.elapsed().as_secs()), "{wait}");
    }
}

#[tokio::test]
async fn a_refused_certificate_is_explained() {
    let (listener, port) = bind().await;
    let own_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    let pem = terminate_tls(listener, 0, own_ca);
    let client = Client::direct(format!("wss://localhost:{port}"), "token");
    let refusal = client.trust_ca(pem.as_bytes()).run().await.unwrap_err().to_string();
    assert!(refusal.contains("CA:FALSE"), "{refusal}");

    let (listener, port) = bind().await;
    terminate_tls(listener, 0, rcgen::IsCa::NoCa);
    let base_url = ("BMA_BASE_URL", format!("https://localhost:{port}"));
    let output = agent_with(&[base_url, ("SSL_CERT_FILE", "/no/such/file".into())]).output().await;
    let refusal = String::from_utf8(output.unwrap().stderr).unwrap();
    assert!(refusal.contains("root certificates could not be loaded"), "{refusal}");
}

#[tokio::test]
async fn tcp_and_unix_listeners_take_the_right_token_only() -> Result<()> {
    let harness = harness_with(MemoryStore::new());
    let folder = tempfile::tempdir().unwrap();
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
