//! The routes, in this process and in paused time.

mod answers;
mod events;
mod files;
mod retries;
mod sessions;

use std::time::Duration;

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::http::{Request, request};
use axum::response::Response;
use bma_executor_sdk::executor::{AgentError, Client, Interaction, Turn};
use bma_executor_sdk::harness::Harness;
use bma_executor_sdk::harness::store::{MemoryStore, Store};
use bma_executor_sdk::protocol::types::{EvaluatedPermissionType, InteractionQuestion};
use bma_tests::{agent, capability};
use serde_json::{Map, Value, json};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tower::ServiceExt;

use crate::hosted::Platform;
use crate::secrets::{API_KEY, Secret};

const KEY: &str = "the-key";

/// Does what the first word of its message says.
async fn obedient(turn: Turn) -> Result<(), AgentError> {
    let reply = match turn.text().as_str() {
        "wait" => std::future::pending().await,
        "ask" => {
            let call = turn.tool_call("bash", Map::new(), EvaluatedPermissionType::Ask).await?;
            sleep(Duration::from_secs(3)).await;
            format!("{:?}", call.ask().await?.deny_message())
        }
        "two tools" => {
            let first = turn.request_custom_tool("a", Map::new()).await?;
            let second = turn.request_custom_tool("b", Map::new()).await?;
            format!("{:?} {:?}", first.result().await?.is_error, second.result().await?.is_error)
        }
        "question" => {
            let question = Interaction::question(InteractionQuestion::new("Which?"));
            turn.request_interaction(question).await?.answers.unwrap_or_default().concat()
        }
        "read" => String::from_utf8_lossy(&turn.file(&turn.params().input[1]).await?).into_owned(),
        "config" => json!(turn.params().config).to_string(),
        text => format!("heard {text}"),
    };
    let mut message = turn.message();
    message.push(&reply);
    Ok(message.finish().await?)
}

async fn settle() {
    sleep(Duration::from_secs(1)).await;
}

fn message(text: &str) -> Value {
    json!({"type": "user.message", "content": [{"type": "text", "text": text}]})
}

fn members<'a>(list: &'a [Value], name: &str) -> Vec<&'a str> {
    list.iter().map(|item| item[name].as_str().unwrap()).collect()
}

fn post(path: &str) -> request::Builder {
    Request::post(path).header("x-api-key", KEY)
}

fn get(path: &str) -> request::Builder {
    Request::get(path).header("x-api-key", KEY)
}

fn delete(path: &str) -> request::Builder {
    Request::delete(path).header("x-api-key", KEY)
}

#[track_caller]
fn assert_refused((status, body): (u16, Value), expected: u16, words: &str) {
    assert_eq!(status, expected, "{body}");
    assert!(body["error"]["message"].as_str().unwrap().contains(words), "{body}");
}

struct Service {
    harness: Harness,
    router: Router,
}

impl Service {
    fn on(store: impl Store) -> Self {
        let harness =
            Harness::builder(Platform::new(store)).token("unused", "unused").build().unwrap();
        let key = Secret::given(API_KEY, KEY).unwrap();
        Self {
            router: crate::api::router(&harness, key, &CancellationToken::new()).unwrap(),
            harness,
        }
    }

    async fn with_agent() -> Self {
        let service = Self::on(MemoryStore::new());
        service.join("default/1").await;
        service
    }

    async fn join(&self, executor_id: &str) {
        tokio::spawn(
            Client::over(self.harness.pair(executor_id))
                .serve_agent(agent(obedient), capability().with_file_inputs(true))
                .run(),
        );
        settle().await;
    }

    async fn respond(&self, head: request::Builder, body: impl Into<Body>) -> Response {
        self.router.clone().oneshot(head.body(body.into()).unwrap()).await.unwrap()
    }

    async fn call_with(&self, head: request::Builder, body: impl Into<Body>) -> (u16, Value) {
        let response = self.respond(head, body).await;
        let status = response.status().as_u16();
        (
            status,
            serde_json::from_slice(&to_bytes(response.into_body(), usize::MAX).await.unwrap())
                .unwrap(),
        )
    }

    async fn call(&self, head: request::Builder, body: Value) -> (u16, Value) {
        self.call_with(head, body.to_string()).await
    }

    async fn read(&self, path: &str) -> Value {
        let (status, body) = self.call_with(get(path), ()).await;
        assert_eq!(status, 200, "{body}");
        body
    }

    /// Follows the pages. The path has a query.
    async fn all(&self, path: &str) -> Vec<Value> {
        let mut pages = vec![self.read(path).await];
        while let Some(next) = pages.last().unwrap()["next_page"].as_str() {
            let next = serde_html_form::to_string([("page", next)]).unwrap();
            pages.push(self.read(&format!("{path}&{next}")).await);
        }
        pages.iter().flat_map(|page| page["data"].as_array().unwrap().clone()).collect()
    }

    /// Gives its path.
    async fn session_of(&self, agent: impl Into<Value>) -> String {
        let new = json!({"agent": agent.into(), "environment_id": "env"});
        let (_, session) = self.call(post("/v1/sessions"), new).await;
        format!("/v1/sessions/{}", session["id"].as_str().unwrap())
    }

    async fn send(&self, session: &str, events: impl IntoIterator<Item = Value>) -> (u16, Value) {
        let answer = self
            .call(post(&format!("{session}/events")), json!({"events": Vec::from_iter(events)}))
            .await;
        settle().await;
        answer
    }

    async fn events(&self, session: &str) -> Vec<Value> {
        self.all(&format!("{session}/events?beta=true")).await
    }

    async fn replies(&self, session: &str) -> Vec<String> {
        let messages = self.all(&format!("{session}/events?types[]=agent.message")).await;
        messages
            .iter()
            .map(|event| event["content"][0]["text"].as_str().unwrap().to_owned())
            .collect()
    }
}
