//! `model_agent` under `chat`, as two processes, with a model that tells what it was sent.

use std::process::Stdio;

use axum::{Json, Router};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;
use tokio::process::Command;

use crate::durable::in_time;

/// It answers with all that the user has said, and after `wait` calls a tool that needs approval.
async fn model(Json(request): Json<Value>) -> String {
    let messages = request["messages"].as_array().unwrap().iter();
    let said = messages.filter(|it| it["role"] == "user").map(|it| it["content"].as_str().unwrap());
    let said = said.flat_map(str::split_whitespace).collect::<Vec<_>>().join("+");
    let delta = json!({"choices": [{"delta": {"content": format!("heard {said}.\n")}}]});
    let end = if said.ends_with("wait") {
        json!({"choices": [{"finish_reason": "tool_calls", "delta": {"tool_calls": [{"id": "c",
            "function": {"name": "write_file", "arguments": r#"{"path": "a", "content": ""}"#}}]}}]})
    } else {
        json!({"choices": [{"finish_reason": "stop"}]})
    };
    format!("data: {delta}\n\ndata: {end}\n\ndata: [DONE]\n\n")
}

#[tokio::test]
async fn an_agent_that_is_killed_during_an_approval_goes_on_and_knows_what_was_said() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let folder = tempfile::tempdir().unwrap();
    let model_url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, Router::new().fallback(model)).into_future());

    let mut chat = Command::new(env!("CARGO_BIN_EXE_chat-under-test"));
    chat.args(["--listen", "127.0.0.1:0"]).env("BMA_WS_TOKEN", "token").kill_on_drop(true);
    let mut chat = chat.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut keyboard = chat.stdin.take().unwrap();
    let screen = chat.stdout.take().unwrap();
    let mut screen = BufReader::new(screen).lines();
    let mut line_with = async |words: &str| loop {
        let line = in_time(screen.next_line()).await.unwrap().unwrap();
        assert!(!line.contains("does not remember"), "{line}");
        if line.contains(words) {
            break line;
        }
    };
    let exports = line_with("BMA_WS_URL=").await;
    let url = exports.split([' ', '=']).find(|word| word.starts_with("ws://")).unwrap();
    let start_agent = || {
        let mut agent = Command::new(env!("CARGO_BIN_EXE_model-agent-under-test"));
        agent.args(["--url", &model_url, "--model", "m", "--dir"]).arg(folder.path());
        agent.env_clear().envs([("BMA_WS_URL", url), ("BMA_WS_TOKEN", "token")]);
        agent.stderr(Stdio::null()).kill_on_drop(true).spawn().unwrap()
    };

    let mut agent = start_agent();
    keyboard.write_all(b"plums\n").await.unwrap();
    line_with("heard plums.").await;
    keyboard.write_all(b"wait\n").await.unwrap();
    line_with("Allow").await;
    agent.kill().await.unwrap();

    let _agent = start_agent();
    line_with("has taken the turn up again").await;
    keyboard.write_all(b"y\n").await.unwrap();
    line_with("heard plums+wait+").await;
    assert!(folder.path().join("a").exists());
}
