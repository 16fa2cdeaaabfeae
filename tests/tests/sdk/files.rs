//! Files that the harness stores, and serves on each of its ways in.

use axum::Router;
use bma_executor_sdk::executor::{AgentError, Client, HistoryItem, Turn};
use bma_executor_sdk::harness::store::MemoryStore;
use bma_executor_sdk::harness::{Harness, Session, UserMessage};
use bma_executor_sdk::protocol::types::AgentEvent;
use bma_executor_sdk::{BlockText, ErrorKind, Result};
use bma_tests::{agent, capability};
use tokio::io::{AsyncReadExt, repeat};

use crate::sdk::seconds;
use crate::sdk::transports::bind;

/// Several chunks of the store, no two alike.
fn picture() -> Vec<u8> {
    (0..2_000_003_u32).map(|number| (number % 251) as u8).collect()
}

/// Says of each file, the earlier ones first, whether it is the picture.
async fn look(turn: Turn) -> Result<(), AgentError> {
    let mut files = Vec::new();
    for item in turn.history().await? {
        if let HistoryItem::User(message) = item {
            files.extend(message.files);
        }
    }
    files.extend(turn.params().input.iter().filter(|block| block.file_id.is_some()).cloned());
    let mut told = Vec::new();
    for file in files {
        let is_the_picture = turn.file(&file).await? == picture();
        told.push(format!("{}={is_the_picture}", file.name.unwrap_or_default()));
    }
    turn.say(told.join(" ")).await?;
    if turn.text() == "stay" {
        std::future::pending().await
    }
    Ok(())
}

fn run(client: Client) -> tokio::task::AbortHandle {
    let declared = capability().with_file_inputs(true).with_history_rebuild(true);
    tokio::spawn(client.serve_agent(agent(look), declared).run()).abort_handle()
}

fn harness() -> Harness {
    Harness::builder(MemoryStore::new())
        .token("token-a", "a")
        .token("token-b", "b")
        .build()
        .unwrap()
}

async fn reply(session: &Session, message: UserMessage) -> Result<String> {
    let mut updates = session.subscribe(session.pending().await?.next_position);
    session.send(message).await?;
    loop {
        match updates.next().await.unwrap().entry().and_then(|entry| entry.event()) {
            Some(AgentEvent::AgentMessage(message)) => return Ok(message.content.text()),
            Some(AgentEvent::SessionError(failure)) => panic!("{failure:?}"),
            _ => {}
        }
    }
}

fn with_picture(text: &str, name: &str) -> UserMessage {
    UserMessage::from(text).with_file(name, "image/png", picture())
}

#[tokio::test]
async fn an_agent_needs_no_setting_on_any_way_in() -> Result<()> {
    let harness = harness();
    let (listener, port) = bind().await;
    harness.serve(listener)?;
    let (listener, axum_port) = bind().await;
    let app = Router::new().nest_service("/executors", harness.axum_route()?);
    tokio::spawn(axum::serve(listener, app).into_future());
    let folder = tempfile::tempdir().unwrap();
    let socket = folder.path().join("socket");
    harness.serve_unix(tokio::net::UnixListener::bind(&socket).unwrap())?;

    let clients = [
        Client::over(harness.pair("a")),
        Client::direct(format!("ws://127.0.0.1:{port}"), "token-a"),
        Client::direct(format!("ws://127.0.0.1:{axum_port}/executors"), "token-a"),
        Client::direct(format!("unix://{}", socket.display()), "token-a"),
    ];
    for (number, client) in clients.into_iter().enumerate() {
        let turn = async {
            let session = harness.wait_for("a").await.unwrap().session(&format!("s{number}"));
            assert_eq!(reply(&session, with_picture("hi", "cat")).await.unwrap(), "cat=true");
        };
        client
            .serve_agent(agent(look), capability().with_file_inputs(true))
            .run_until(turn)
            .await?;
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_later_turn_reads_it_on_another_executor_until_the_session_is_deleted() -> Result<()> {
    let harness = harness();
    let first = run(Client::over(harness.pair("a")));
    run(Client::over(harness.pair("b")));
    let session = harness.wait_for("a").await?.session("s");
    let uploaded = session.upload("dog", "image/png", &*picture()).await?;
    assert_eq!(reply(&session, with_picture("hi", "cat")).await?, "cat=true");
    tokio::time::sleep(seconds(1)).await;
    first.abort();
    let moved = harness.wait_for("b").await?.session("s");
    assert_eq!(reply(&moved, vec![uploaded.clone()].into()).await?, "cat=true dog=true");

    moved.delete().await?;
    let mut updates = moved.subscribe(0);
    moved.send(vec![uploaded]).await?;
    while let Some(update) = updates.next().await {
        if let Some(outcome) = update.turn_outcome() {
            assert_eq!(outcome.as_str(), "failed");
            break;
        }
    }
    Ok(())
}

#[tokio::test]
async fn only_the_executor_of_the_open_turn_gets_it_and_its_name_stays_text() -> Result<()> {
    let harness = harness();
    let (listener, port) = bind().await;
    harness.serve(listener)?;
    run(Client::over(harness.pair("a")));
    let session = harness.wait_for("a").await?.session("s");
    let file = session.upload("a\"\r\nX: é", "text/html\r\nX: y", &b"secret"[..]).await?;
    let other = harness.session("other").upload("n", "text/plain", &b"theirs"[..]).await?;
    let turn_id = session.send("stay").await?.turn_id;

    #[allow(deprecated, reason = "it is the provider that the sdk builds")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let http = reqwest::Client::builder().no_proxy().build().unwrap();
    let get = async |executor: &str, token: &str, file_id: &Option<String>| {
        let turn = format!("machines/{executor}/sessions/s/turns/{turn_id}");
        let file_id = file_id.as_ref().unwrap();
        let url = format!("http://127.0.0.1:{port}/v1/{turn}/input_files/{file_id}/content");
        http.get(url).bearer_auth(token).send().await.unwrap()
    };
    let served = get("a", "token-a", &file.file_id).await;
    let disposition = "attachment; filename*=UTF-8''a%22%0D%0AX%3A%20%C3%A9";
    assert_eq!(served.headers()["content-disposition"], disposition);
    assert_eq!(served.headers()["content-type"], "application/octet-stream");
    assert_eq!(served.text().await.unwrap(), "secret");

    assert_eq!(get("a", "wrong", &file.file_id).await.status(), 401);
    assert_eq!(get("a", "token-b", &file.file_id).await.status(), 404);
    assert_eq!(get("b", "token-b", &file.file_id).await.status(), 404);
    assert_eq!(get("a", "token-a", &other.file_id).await.status(), 404);
    session.abandon().await?;
    assert_eq!(get("a", "token-a", &file.file_id).await.status(), 404);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn past_a_limit_it_is_refused_before_all_is_read() -> Result<()> {
    let session = harness().session("s");
    let mut endless = repeat(0).take(u64::MAX);
    let error = session.upload("big", "a/b", &mut endless).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TooLarge);
    assert!(u64::MAX - endless.limit() < 66 << 20);

    let error = session.upload(&"n".repeat(256), "a/b", &b"x"[..]).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Invalid);
    for _ in 0..1000 {
        session.upload("small", "a/b", &b"x"[..]).await?;
    }
    let error = session.upload("one more", "a/b", &b"x"[..]).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TooLarge);
    Ok(())
}
