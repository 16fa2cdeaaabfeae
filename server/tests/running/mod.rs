//! The command as a process, and a client of it.

#![expect(clippy::unwrap_used, clippy::expect_used, reason = "a test fails by a panic")]

use std::path::Path;
use std::process::Stdio;

use bma_executor_sdk::executor::Client;
use eventsource_stream::Eventsource;
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use reqwest::{Method, RequestBuilder};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

pub(crate) type Events = BoxStream<'static, Value>;

/// With nothing from this process's environment.
pub(crate) fn command(folder: &Path) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_bma-server"));
    command.env_clear().current_dir(folder).kill_on_drop(true);
    command
}

pub(crate) struct Running {
    pub(crate) child: Child,
    pub(crate) address: String,
    pub(crate) token: String,
    pub(crate) api_key: String,
    http: reqwest::Client,
}

impl Running {
    /// Takes what it needs from the lines that the server prints.
    pub(crate) async fn start(command: &mut Command, address: &str) -> Self {
        #[allow(deprecated, reason = "it is the provider that the sdk builds")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let mut child = command
            .args(["--listen", address, "--log", "error"])
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let mut text_after = async |words| loop {
            if let Some((_, text)) = lines.next_line().await.unwrap().unwrap().split_once(words) {
                return text.trim_matches('\'').to_owned();
            }
        };
        Self {
            address: text_after("listening on ").await,
            token: text_after("BMA_WS_TOKEN=").await,
            api_key: text_after("ANTHROPIC_API_KEY=").await,
            http: reqwest::Client::builder().no_proxy().build().unwrap(),
            child,
        }
    }

    pub(crate) fn executor(&self) -> Client {
        Client::direct(format!("ws://{}/executors", self.address), &self.token).proxy(None)
    }

    pub(crate) fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.http
            .request(method, format!("http://{}{path}", self.address))
            .header("x-api-key", &self.api_key)
    }

    async fn post(&self, path: &str, body: Value) -> Value {
        let response = self.request(Method::POST, path).json(&body).send().await.unwrap();
        response.error_for_status().unwrap().json().await.unwrap()
    }

    /// Gives its path.
    pub(crate) async fn new_session(&self) -> String {
        let session =
            self.post("/v1/sessions", json!({"agent": "default", "environment_id": "env"})).await;
        format!("/v1/sessions/{}", session["id"].as_str().unwrap())
    }

    pub(crate) async fn send(&self, session: &str, event: Value) {
        self.post(&format!("{session}/events"), json!({"events": [event]})).await;
    }

    pub(crate) async fn follow(&self, session: &str, last_event_id: &str) -> Events {
        let request = self.request(Method::GET, &format!("{session}/events/stream"));
        let response = request.header("last-event-id", last_event_id).send().await.unwrap();
        let frames = response.error_for_status().unwrap().bytes_stream().eventsource();
        frames.map(|frame| serde_json::from_str(&frame.unwrap().data).unwrap()).boxed()
    }
}

pub(crate) fn message(text: &str) -> Value {
    json!({"type": "user.message", "content": [{"type": "text", "text": text}]})
}

pub(crate) async fn next_of(events: &mut Events, kind: &str) -> Value {
    loop {
        let event = events.next().await.expect("the stream goes on");
        if event["type"] == kind {
            return event;
        }
    }
}
