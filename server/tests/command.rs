//! The command, from its start to its stop.

mod running;

use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use bma_executor_sdk::executor::{AgentError, Turn};
use bma_executor_sdk::protocol::types::EvaluatedPermissionType;
use bma_tests::{Postgres, agent, capability};
use reqwest::Method;
use serde_json::{Map, Value, json};
use tempfile::tempdir;
use tokio::process::Command;
use tokio::time::timeout;

use self::running::{Running, command, message, next_of};

const PATIENCE: Duration = Duration::from_secs(90);

async fn asker(turn: Turn) -> Result<(), AgentError> {
    // More than the sockets of a reader hold.
    for _ in 0..if turn.text() == "flood" { 40 } else { 0 } {
        turn.say("x".repeat(500_000)).await?;
    }
    let call = turn.tool_call("bash", Map::new(), EvaluatedPermissionType::Ask).await?;
    let is_allowed = call.ask().await?.is_allowed();
    turn.say(format!("allowed: {is_allowed}")).await?;
    Ok(())
}

fn join(server: &Running) {
    let soon = Duration::from_millis(20);
    let client = server.executor().reconnect_backoff(soon, soon * 5);
    tokio::spawn(client.serve_agent(agent(asker), capability()).run());
}

/// An answer is refused with 503 until its agent has connected again.
async fn wait_for_the_agent(server: &Running) -> reqwest::Result<()> {
    loop {
        let metrics = server.request(Method::GET, "/metrics").send().await?;
        if metrics.text().await?.lines().any(|line| line == "bma_executors 1") {
            return Ok(());
        }
    }
}

fn allow(idle: &Value) -> Value {
    json!({"type": "user.tool_confirmation", "tool_use_id": idle["stop_reason"]["event_ids"][0], "result": "allow"})
}

#[tokio::test]
async fn a_turn_goes_on_after_sigterm_though_a_reader_was_stuck() {
    let folder = tempdir().unwrap();
    let story = async {
        let mut server = Running::start(&mut command(folder.path()), "127.0.0.1:0").await;
        join(&server);
        let session = server.new_session().await;
        let _stuck = server.follow(&session, "").await;
        let mut events = server.follow(&session, "").await;
        server.send(&session, message("flood")).await;
        let idle = next_of(&mut events, "session.status_idle").await;
        let pid = server.child.id().unwrap().to_string();
        assert!(
            Command::new("sh")
                .args(["-c", "kill -TERM $0", &pid])
                .status()
                .await
                .unwrap()
                .success()
        );
        assert!(server.child.wait().await.unwrap().success());

        let back = Running::start(&mut command(folder.path()), &server.address).await;
        assert_eq!((&back.token, &back.api_key), (&server.token, &server.api_key));
        let mut events = back.follow(&session, idle["id"].as_str().unwrap()).await;
        wait_for_the_agent(&back).await.unwrap();
        back.send(&session, allow(&idle)).await;
        next_of(&mut events, "agent.message").await
    };
    assert_eq!(timeout(PATIENCE, story).await.unwrap()["content"][0]["text"], "allowed: true");
    for secret in ["bma-server.db.api_key", "bma-server.db.server_secret"] {
        assert_eq!(
            folder.path().join(secret).metadata().unwrap().permissions().mode() & 0o777,
            0o600
        );
    }
}

#[tokio::test]
async fn a_stream_lasts_through_the_death_of_the_store_and_of_the_agents_copy() {
    let Some(postgres) = Postgres::start("bma-server") else { return };
    let folder = tempdir().unwrap();
    let start = async |address: &str| {
        let mut command = command(folder.path());
        command.envs([
            ("BMA_API_KEY", "key"),
            ("BMA_SERVER_SECRET", "sixteen-characters"),
            ("BMA_DB", &postgres.url()),
        ]);
        let mut server = Running::start(&mut command, address).await;
        assert_eq!(std::mem::replace(&mut server.api_key, "key".to_owned()), r#""$BMA_API_KEY""#);
        server
    };
    let story = async {
        let (mut a, b) = tokio::join!(start("127.0.0.1:0"), start("127.0.0.1:0"));
        let health = async || b.request(Method::GET, "/healthz").send().await.unwrap().status();
        join(&a);
        let session = a.new_session().await;
        let mut events = b.follow(&session, "").await;
        b.send(&session, message("go")).await;
        let idle = next_of(&mut events, "session.status_idle").await;

        postgres.crash();
        assert_eq!(health().await, 503);
        a.child.kill().await.unwrap();
        postgres.resume();
        let a = start(&a.address).await;
        wait_for_the_agent(&a).await.unwrap();
        a.send(&session, allow(&idle)).await;
        next_of(&mut events, "agent.message").await
    };
    assert_eq!(timeout(PATIENCE, story).await.unwrap()["content"][0]["text"], "allowed: true");
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[tokio::test]
async fn a_token_is_of_one_executor_and_opens_nothing_else() {
    let folder = tempdir().unwrap();
    let mut server = Running::start(&mut command(folder.path()), "127.0.0.1:0").await;
    let printed =
        command(folder.path()).args(["token", "default", "1"]).output().await.unwrap().stdout;
    assert_eq!(printed, format!("{}\n", server.token).into_bytes());

    let token = server.token.clone();
    for forged in [token.replacen("/1", "/2", 1), server.api_key.clone()] {
        assert_ne!(forged, token);
        server.token = forged;
        let refused = server.executor().serve_agent(agent(asker), capability()).run();
        assert!(timeout(PATIENCE, refused).await.unwrap().unwrap_err().to_string().contains("401"));
    }
    server.api_key = token;
    assert_eq!(server.request(Method::GET, "/v1/sessions").send().await.unwrap().status(), 401);
}

#[tokio::test]
async fn no_secret_is_made_up_for_a_fleet() {
    let folder = tempdir().unwrap();
    let arguments = ["--listen", "127.0.0.1:0", "--db", "postgres://u:hunter2@127.0.0.1:1/d"];
    let output = command(folder.path()).args(arguments).output().await.unwrap();
    let error = String::from_utf8(output.stderr).unwrap();
    assert!(
        !output.status.success() && error.contains("set BMA_API_KEY") && !error.contains("hunter2"),
        "{error}"
    );
}
