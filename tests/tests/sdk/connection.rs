//! The executor's connection, against a platform played frame by frame.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use bma_executor_sdk::executor::{Client, ConnectionState, Token, TokenSource};
use bma_executor_sdk::protocol::methods::{ToolCall, ToolResult, TurnStart};
use bma_executor_sdk::protocol::types::{Ack, JsonRpcErrorCode, ToolResultParams};
use bma_executor_sdk::{Error, ErrorKind, Link, Result, text_content};
use bma_tests::{Platform, agent, capability};
use serde_json::{Value, json};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};

use crate::sdk::seconds;

pub(crate) fn start(session: &str, turn: &str, text: &str) -> Value {
    json!({"session_id": session, "turn_id": turn, "input_id": turn, "input": [{"type": "text", "text": text}]})
}

/// Its agent sleeps for as many seconds as the input says.
fn sleeper(link: Link) -> Client {
    let sleeper = agent(|turn| async move {
        sleep(seconds(turn.text().parse()?)).await;
        Ok(())
    });
    Client::over(link).serve_agent(sleeper, capability())
}

#[tokio::test(start_paused = true)]
async fn two_close_codes_stop_the_client_and_the_rest_resume() {
    for (fatal, kind) in [(4003, ErrorKind::Protocol), (4004, ErrorKind::Stopped)] {
        let (mut platform, link) = Platform::with_link();
        let running = tokio::spawn(sleeper(link).run());
        let (mut peer, first) = platform.register().await;
        assert!(first["resume"].is_null());
        peer.call("turn.start", start("s", "t", "0")).await;
        for code in [1000, 1001, 1011, 4001, 4002, 4005] {
            peer.close(code, "").await;
            let again;
            (peer, again) = platform.register().await;
            let resume = json!({"executor_id": "ex", "last_connection_id": "conn", "active_sessions": ["s"]});
            assert_eq!(again["resume"], resume);
        }
        peer.close(fatal, "").await;
        assert_eq!(running.await.unwrap().unwrap_err().kind(), kind);
    }
}

#[tokio::test(start_paused = true)]
async fn three_refusals_in_a_row_stop_the_client_and_a_goodbye_ends_it_well() {
    let (mut platform, link) = Platform::with_link();
    let refused = tokio::spawn(sleeper(link.clone()).run());
    for _ in 0..3 {
        platform.register().await.0.close(4002, "runtime registration refused").await;
    }
    assert_eq!(refused.await.unwrap().unwrap_err().kind(), ErrorKind::Refused);

    let dismissed = tokio::spawn(sleeper(link).run());
    let (mut peer, _) = platform.register().await;
    peer.notify("executor.close", json!({"reason": "retired"})).await;
    assert_eq!(peer.closed().await, 1000);
    dismissed.await.unwrap().unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_failed_first_connection_is_returned_unless_asked_otherwise() {
    let tries = Arc::new(AtomicU32::new(0));
    let counted = tries.clone();
    let dead = Link::new(move || {
        counted.fetch_add(1, Ordering::Relaxed);
        async { Err::<tokio::io::DuplexStream, _>(std::io::Error::other("down")) }
    });
    assert_eq!(sleeper(dead.clone()).run().await.unwrap_err().kind(), ErrorKind::Offline);
    sleeper(dead).keep_trying().run_until(sleep(seconds(600))).await.unwrap();
    // Ten minutes at 1 s doubling to 60 s, each shortened by up to half.
    assert!((14..=27).contains(&tries.load(Ordering::Relaxed)), "{tries:?}");
}

#[tokio::test(start_paused = true)]
async fn a_silent_link_is_left_and_a_refused_heartbeat_is_not() {
    let (mut platform, link) = Platform::with_link();
    let client = sleeper(link);
    let mut state = client.handle().state();
    tokio::spawn(client.run());
    let (mut peer, _) = platform.register().await;
    peer.answers_heartbeats = false;
    let began = Instant::now();
    let first = peer.expect("executor.heartbeat").await;
    peer.refuse(&first, -32603).await;
    assert_eq!(peer.closed().await, 1001);
    assert_eq!(began.elapsed().as_secs(), 15 + 15 + 30);
    state.wait_for(|state| *state == ConnectionState::Reconnecting).await.unwrap();
    let _peer = platform.register().await;
    state.wait_for(|state| *state == ConnectionState::Connected).await.unwrap();
}

struct Numbered(AtomicU32);

impl TokenSource for Numbered {
    async fn token(&self) -> Result<Token> {
        match self.0.fetch_add(1, Ordering::Relaxed) {
            number @ 0..4 => Ok(Token::new("", format!("token-{number}")).expires_in(seconds(100))),
            _ => Err(Error::new(ErrorKind::Unauthorized, "revoked")),
        }
    }
}

#[tokio::test(start_paused = true)]
async fn tokens_are_refreshed_in_place_until_the_harness_cannot() {
    let (mut platform, link) = Platform::with_link();
    let running = tokio::spawn(Client::with_token_source(Numbered(0.into())).link(link).run());
    let (mut peer, _) = platform.register().await;
    let began = Instant::now();
    for (number, at, refusal) in [(1, 70, Some(-32603)), (2, 85, None), (3, 155, Some(-32601))] {
        let refresh = peer.expect("executor.token.refresh").await;
        assert_eq!(refresh["params"]["token"], format!("token-{number}"));
        assert_eq!(began.elapsed().as_secs(), at);
        match refusal {
            Some(code) => peer.refuse(&refresh, code).await,
            None => peer.answer(&refresh, json!({"expires_at": ""})).await,
        }
    }
    assert!(
        tokio::time::timeout(seconds(300), peer.expect("executor.token.refresh")).await.is_err()
    );
    peer.close(4001, "").await;
    assert_eq!(running.await.unwrap().unwrap_err().kind(), ErrorKind::Unauthorized);
}

#[tokio::test(start_paused = true)]
async fn a_shutdown_waits_then_cancels_then_reports_what_stayed_unacked() {
    let (mut platform, link) = Platform::with_link();
    let (signal, signalled) = oneshot::channel::<()>();
    let running = tokio::spawn(sleeper(link).shutdown_grace(seconds(10)).run_until(signalled));
    let (mut peer, _) = platform.register().await;
    peer.call("turn.start", start("quick", "t", "5")).await;
    peer.call("turn.start", start("slow", "t", "500")).await;
    drop(signal);
    sleep(seconds(1)).await;
    assert_eq!(peer.call("turn.start", start("new", "t", "0")).await["error"]["code"], -32009);
    for _ in 0..3 {
        peer.ack_event().await;
    }
    let last = peer.expect("session.event").await;
    assert_eq!(last["params"]["event"]["turn_outcome"], "canceled");
    peer.expect("executor.close").await;
    assert_eq!(peer.closed().await, 1000);
    let report = running.await.unwrap().unwrap();
    assert_eq!((report.canceled_turns, report.unacked_events), (1, 1));
    assert_eq!(report.unacked_sessions, ["slow"]);
}

#[tokio::test(start_paused = true)]
async fn any_other_method_is_served_and_called_by_its_marker() {
    let (mut platform, link) = Platform::with_link();
    let client = sleeper(link).on::<ToolCall>(|client, call| async move {
        client.set_session_active(&call.session_id, true);
        let done = text_content("ran");
        let result = ToolResultParams::new(
            done,
            false,
            "completed".into(),
            call.session_id,
            call.tool_call_id,
        );
        client.call::<ToolResult>(result).await?;
        Ok(Ack::new(true))
    });
    tokio::spawn(client.run());
    let (mut peer, _) = platform.register().await;
    let call =
        json!({"session_id": "s", "tool_call_id": "c", "tool": "bash", "input": {"command": "ls"}});
    let id = peer.request("tool.call", call.clone()).await;
    let result = peer.expect("tool.result").await;
    assert_eq!(result["params"]["tool_call_id"], "c");
    peer.answer(&result, json!({"accepted": true})).await;
    assert_eq!(peer.response_to(&id).await["result"], json!({"accepted": true}));

    let id = peer.request("tool.call", call).await;
    let result = peer.expect("tool.result").await;
    peer.refuse(&result, JsonRpcErrorCode::NOT_FOUND.get()).await;
    assert_eq!(peer.response_to(&id).await["error"]["code"], -32002);
    let drained = peer.call("executor.drain", json!({"reason": "deploy"})).await;
    assert_eq!(drained["result"], json!({"accepted": true, "active_sessions": ["s"]}));
}

#[tokio::test(start_paused = true)]
async fn a_method_of_the_sdks_own_cannot_be_taken_over() {
    let client = sleeper(Platform::with_link().1).on::<TurnStart>(|_, _| std::future::pending());
    assert_eq!(client.run().await.unwrap_err().to_string(), "the sdk serves turn.start itself");
}

#[tokio::test(start_paused = true)]
async fn junk_gets_its_error_or_nothing_and_the_turn_goes_on() {
    let (mut platform, link) = Platform::with_link();
    tokio::spawn(sleeper(link).run());
    let (mut peer, _) = platform.register().await;
    peer.call("turn.start", start("s", "t", "1")).await;
    let deep = format!("{}{}", "[".repeat(100_000), "]".repeat(100_000));
    for junk in
        ["", "nul", "[]", "7", r#"{"id":"req_999","result":{}}"#, r#"{"id":3,"method":"x"}"#, &deep]
    {
        peer.send_text(junk).await;
    }
    peer.send_text(format!(r#"{{"id":"deep","method":"turn.cancel","params":{{"x":{deep}}}}}"#))
        .await;
    assert_eq!(peer.response_to("deep").await["error"]["code"], -32602);
    for (method, params, code) in [
        ("no.such", json!({}), -32601),
        ("process.list", json!({}), -32012),
        ("turn.start", json!({"session_id": 1}), -32602),
        ("turn.start", start(&"s".repeat(513), "t", "0"), -32602),
        ("turn.input", start("other", "t", "0"), -32007),
    ] {
        assert_eq!(peer.call(method, params).await["error"]["code"], code, "{method}");
    }
    peer.ack_event().await;
    assert_eq!(peer.ack_event().await["event"]["turn_outcome"], "completed");
    peer.send_text("x".repeat(18 << 20)).await;
    assert_eq!(peer.closed().await, 1009);
    assert_eq!(platform.register().await.1["resume"]["active_sessions"], json!(["s"]));
}
