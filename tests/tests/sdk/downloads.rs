//! Inputs by reference and files, from a platform on loopback.

use std::sync::{Arc, Mutex};

use axum::Router;
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::response::{IntoResponse, Redirect};
use bma_executor_sdk::executor::{AgentError, Client, Credentials, HistoryItem, Turn};
use bma_executor_sdk::{BlockText, ErrorKind};
use bma_tests::{Platform, RawPeer, agent, capability};
use serde_json::{Value, json};

use crate::sdk::transports::bind;

const INPUT: &str = r#"[{"type": "text", "text": "fetched"}]"#;

/// The path and the credential of each request.
type Seen = Arc<Mutex<Vec<String>>>;

/// Serves `INPUT` under every path, but for a few ids. `moved` leads to the server `elsewhere`.
async fn server(seen: &Seen, elsewhere: String) -> String {
    let (listener, port) = bind().await;
    let seen = seen.clone();
    let serve = move |uri: Uri, headers: HeaderMap| async move {
        let credential = headers.get("authorization").map_or("none", |it| it.to_str().unwrap());
        let path = uri.path();
        if path.ends_with("/token") {
            let issued = json!({"executor_id": "a", "token": "t", "expires_in": 0, "ws_url": "", "channel_scope": []});
            return issued.to_string().into_response();
        }
        seen.lock().unwrap().push(format!("{path} {credential}"));
        match () {
            () if path.contains("moved") => {
                Redirect::to(&format!("{elsewhere}/blob")).into_response()
            }
            () if path.contains("gone") => StatusCode::NOT_FOUND.into_response(),
            () if credential.ends_with("stale") => StatusCode::UNAUTHORIZED.into_response(),
            () => INPUT.into_response(),
        }
    };
    tokio::spawn(axum::serve(listener, Router::new().fallback(serve)).into_future());
    format!("http://127.0.0.1:{port}")
}

/// Says each text that it is given, and the size of each file or why there is none.
async fn tell(turn: Turn) -> Result<(), AgentError> {
    let mut told = vec![turn.text()];
    for block in turn.params().input.iter().filter(|block| block.file_id.is_some()) {
        told.push(format!(
            "{:?}",
            turn.file(block).await.map(|it| it.len()).map_err(|it| it.kind())
        ));
    }
    if turn.text() == "recall" {
        let [HistoryItem::User(said)] = &turn.history().await?[..] else { panic!() };
        told.push(said.content.text());
    }
    turn.say(told.join(" ")).await?;
    Ok(turn.flush().await?)
}

async fn machine() -> (RawPeer, String, Seen) {
    let seen = Seen::default();
    let (mut platform, link) = Platform::with_link();
    let url = server(&seen, server(&seen, String::new()).await).await;
    let client = Client::new(Credentials::machine("m", "key").with_base_url(&url)).unwrap();
    let capability = capability().with_input_by_reference(true).with_file_inputs(true);
    tokio::spawn(client.link(link).serve_agent(agent(tell), capability).run());
    (platform.register().await.0, url, seen)
}

fn reference(input_id: &str) -> Value {
    let digest = ring::digest::digest(&ring::digest::SHA256, INPUT.as_bytes());
    let hex: String = digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
    json!({"type": "input_ref", "input_id": input_id, "size_bytes": INPUT.len(), "sha256": hex})
}

fn start(input: &[Value]) -> Value {
    json!({"session_id": "s", "turn_id": "t", "input_id": "i", "input": input})
}

async fn next_message(peer: &mut RawPeer) -> Value {
    loop {
        if let Some(content) = peer.ack_event().await["event"].get("content") {
            return content[0]["text"].clone();
        }
    }
}

#[tokio::test]
async fn a_reference_is_checked_and_keeps_its_place_among_the_requests() {
    let (mut peer, _, seen) = machine().await;
    for (member, value, code) in [
        ("sha256", json!("0".repeat(64)), -32602),
        ("size_bytes", json!(1), -32602),
        ("size_bytes", json!(1 << 30), -32006),
        ("input_id", json!("gone"), -32002),
    ] {
        let mut block = reference("a");
        block[member] = value;
        assert_eq!(peer.call("turn.start", start(&[block])).await["error"]["code"], code);
    }
    seen.lock().unwrap().clear();
    peer.request("turn.start", start(&[reference("../a")])).await;
    for (input_id, block) in
        [("j", reference("b")), ("k", json!({"type": "text", "text": "inline"}))]
    {
        let mut input = start(&[block]);
        input["input_id"] = input_id.into();
        peer.request("turn.input", input).await;
    }
    // The turn cannot end before this is acked, so both inputs are in time.
    let repeat = peer.call("turn.start", start(&[reference("gone")])).await;
    assert_eq!(repeat["result"]["accepted"], true);
    for text in ["fetched", "fetched", "inline"] {
        assert_eq!(next_message(&mut peer).await, text);
    }
    let asked =
        ["/v1/machines/m/inputs/%2E%2E%2Fa Bearer key", "/v1/machines/m/inputs/b Bearer key"];
    assert_eq!(seen.lock().unwrap()[..2], asked);
}

#[tokio::test]
async fn a_reference_in_the_history_is_fetched() {
    let (mut peer, ..) = machine().await;
    peer.call("turn.start", start(&[json!({"type": "text", "text": "recall"})])).await;
    let event = json!({"bma_sequence": 1, "id": "e", "type": "user.message", "payload": {"content": [reference("e")]}});
    let asked = peer.expect("session.history").await;
    peer.answer(&asked, json!({"events": [event], "has_more": false})).await;
    assert_eq!(next_message(&mut peer).await, "recall fetched");
}

#[tokio::test]
async fn a_files_credential_goes_to_its_own_origin_alone() {
    let file = |id: &str| json!({"type": "file", "file_id": id});
    let (mut peer, _, seen) = machine().await;
    peer.call("turn.start", start(&[file("moved"), file("gone")])).await;
    assert_eq!(
        next_message(&mut peer).await,
        format!(" Ok({}) Err({:?})", INPUT.len(), ErrorKind::Refused)
    );
    let route = "/v1/machines/m/sessions/s/turns/t/input_files/moved/content Bearer key";
    assert_eq!(seen.lock().unwrap()[..2], [route, "/blob none"]);

    let (mut peer, url, seen) = machine().await;
    let mut params = start(&[file("f")]);
    let endpoint = format!("{url}/tools/mcp");
    params["metadata"] = json!({"tools_mcp_url": endpoint, "tools_mcp_token": "stale"});
    peer.call("turn.start", params).await;
    let refresh = peer.expect("tools_token.refresh").await;
    peer.answer(
        &refresh,
        json!({"tools_mcp_url": endpoint, "tools_mcp_token": "new", "expires_at": ""}),
    )
    .await;
    assert_eq!(next_message(&mut peer).await, format!(" Ok({})", INPUT.len()));
    let asked = ["/tools/files/f/content Bearer stale", "/tools/files/f/content Bearer new"];
    assert_eq!(*seen.lock().unwrap(), asked);
}
