//! Two copies of the example `server` on one PostgreSQL, with requests going to each in turn.

use std::process::Stdio;

use bma_executor_sdk::protocol::types::EvaluatedPermissionType::Ask;
use bma_tests::{Postgres, agent, capability};
use eventsource_stream::Eventsource;
use futures_util::StreamExt;
use reqwest::{Method, RequestBuilder};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

use crate::durable::in_time;
use crate::durable::process::roaming_client;

struct Copy {
    child: Child,
    address: String,
}

impl Copy {
    async fn start(database: &str) -> Self {
        let mut command = Command::new(env!("CARGO_BIN_EXE_server-under-test"));
        command.envs([("API_TOKEN", "api"), ("AGENT_TOKEN", "agents"), ("DATABASE_URL", database)]);
        let mut child = command
            .args(["--listen", "127.0.0.1:0"])
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        let line = BufReader::new(child.stdout.take().unwrap()).lines().next_line().await.unwrap();
        Self { child, address: line.unwrap().replace("listening on ", "") }
    }

    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let client = reqwest::Client::builder().no_proxy().build().unwrap();
        client.request(method, format!("http://{}{path}", self.address))
    }

    /// Repeats it for as long as it is told to.
    async fn call(&self, method: Method, path: &str, body: Value) -> (u16, Value) {
        loop {
            let request = self.request(method.clone(), path).bearer_auth("api").json(&body);
            let response = request.send().await.unwrap();
            if response.status() != 503 {
                return (response.status().as_u16(), response.json().await.unwrap());
            }
        }
    }

    /// Goes on after what has been seen, up to the next entry that has these words.
    async fn follow(&self, seen: &mut Vec<Value>, words: &str) {
        let request = self.request(Method::GET, "/sessions/s/events").bearer_auth("api");
        let last = seen.len().checked_sub(1);
        let request = last.into_iter().fold(request, |it, last| it.header("Last-Event-ID", last));
        let mut events = request.send().await.unwrap().bytes_stream().eventsource();
        while let Some(Ok(event)) = events.next().await {
            let entry: Value = serde_json::from_str(&event.data).unwrap();
            if entry["type"] != "delta" {
                assert_eq!(
                    (event.id, &entry["position"]),
                    (seen.len().to_string(), &json!(seen.len()))
                );
                seen.push(entry);
                if event.data.contains(words) {
                    return;
                }
            }
        }
        panic!("the events ended");
    }
}

#[tokio::test]
async fn a_turn_goes_on_when_the_copy_that_has_its_agent_is_killed() {
    let Some(database) = Postgres::start("the example server") else { return };
    #[allow(deprecated, reason = "it is the provider that the sdk builds")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    in_time(converse(&database.url())).await;
}

async fn converse(database: &str) {
    let (mut a, b) = tokio::join!(Copy::start(database), Copy::start(database));
    let (client, url) = roaming_client(&format!("ws://{}/executors", a.address), "worker:agents");
    let asker = agent(|turn| async move {
        for _ in 0..2 {
            let is_allowed =
                turn.tool_call("bash", Default::default(), Ask).await?.ask().await?.is_allowed();
            turn.say(format!("allowed: {is_allowed}")).await?;
        }
        std::future::pending().await
    });
    tokio::spawn(client.serve_agent(asker, capability()).run());
    assert_eq!(
        a.request(Method::GET, "/sessions").bearer_auth("agents").send().await.unwrap().status(),
        401
    );

    let message = json!({"text": "go", "id": "m1"});
    let mut seen = Vec::new();
    for copy in [&b, &a] {
        assert_eq!(
            copy.call(Method::POST, "/sessions/s/messages", message.clone()).await.1["turn_id"],
            "turn_m1"
        );
    }
    let asked = |seen: &[Value]| {
        format!(
            "/sessions/s/interactions/{}",
            seen.last().unwrap()["data"]["interaction_id"].as_str().unwrap()
        )
    };
    a.follow(&mut seen, r#""type":"interaction""#).await;
    assert_eq!(b.call(Method::POST, &asked(&seen), json!({"allow": "once"})).await.0, 200);
    assert_eq!(a.call(Method::POST, &asked(&seen), json!({"allow": "once"})).await.0, 409);
    b.follow(&mut seen, r#""type":"interaction""#).await;

    url.send_replace(format!("ws://{}/executors", b.address));
    a.child.kill().await.unwrap();
    let a = Copy::start(database).await;
    assert_eq!(a.call(Method::POST, &asked(&seen), json!({"deny": "no"})).await.0, 200);
    b.follow(&mut seen, "allowed: false").await;
    assert_eq!(a.call(Method::DELETE, "/sessions/s", Value::Null).await.0, 409);
    assert_eq!(
        b.call(Method::GET, "/sessions", Value::Null).await.1["sessions"][0]["has_open_turn"],
        true
    );
    assert_eq!(a.call(Method::POST, "/sessions/s/cancel", Value::Null).await.1, true);
    a.follow(&mut seen, r#""turn_outcome":"canceled""#).await;
    assert_eq!(b.call(Method::DELETE, "/sessions/s", Value::Null).await.1, true);
    assert_eq!(
        a.call(Method::GET, "/sessions", Value::Null).await.1,
        json!({"sessions": [], "next": null})
    );
}

#[tokio::test]
async fn sigterm_stops_it_in_good_order() {
    let Some(postgres) = Postgres::start("the server's stop") else { return };
    let mut server = Copy::start(&postgres.url()).await;
    let pid = server.child.id().unwrap().to_string();
    assert!(
        Command::new("sh").args(["-c", "kill -TERM $0", &pid]).status().await.unwrap().success()
    );
    assert!(in_time(server.child.wait()).await.unwrap().success());
}
