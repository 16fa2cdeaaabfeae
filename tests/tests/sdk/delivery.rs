//! The executor's promises about events.

use std::sync::{Arc, Mutex};

use bma_executor_sdk::executor::Client;
use bma_executor_sdk::harness::Harness;
use bma_executor_sdk::protocol::types::TurnOutcome;
use bma_executor_sdk::testing::TestSession;
use bma_executor_sdk::{ErrorKind, Result};
use bma_tests::{Fault, FaultyStore, Platform, agent, capability, log_of};
use serde_json::json;
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use crate::sdk::connection::start;
use crate::sdk::seconds;

#[tokio::test(start_paused = true)]
async fn events_survive_cuts_in_order_at_any_window() -> Result<()> {
    for window in [1, 8] {
        let counting = agent(|turn| async move {
            for number in 0..300 {
                turn.say(number.to_string()).await?;
                if number % 50 == 0 {
                    sleep(seconds(1)).await;
                }
            }
            Ok(())
        });
        let mut test = TestSession::start_with(|client| {
            client.serve_agent(counting, capability()).event_window(window)
        })
        .await?;
        test.send("go").await?;
        for said in ["10", "110", "210"] {
            test.until_said(said).await?;
            test.cut_link(seconds(1) / 2).await;
        }
        let expected: Vec<_> = (0..300).map(|number| number.to_string()).collect();
        assert_eq!(test.end_of_turn().await?.messages(), expected);
        sleep(seconds(1)).await;
        let stats = test.client().stats();
        assert_eq!((stats.queued, stats.acked, stats.unacked()), (302, 302, 0));
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_full_outbox_holds_up_emit_but_neither_another_session_nor_a_cancel() {
    let (mut platform, link) = Platform::with_link();
    let flood = agent(|turn| async move {
        for _ in 0..turn.text().parse()? {
            turn.say("x".repeat(1000)).await?;
        }
        Ok(())
    });
    let client = Client::over(link).serve_agent(flood, capability()).max_outbox_bytes(20_000);
    let handle = client.handle();
    tokio::spawn(client.run());
    let (mut peer, _) = platform.register().await;
    peer.call("turn.start", start("stalled", "t", "1000")).await;
    peer.expect("session.event").await;
    sleep(seconds(1)).await;
    assert!((15..=20).contains(&handle.stats().queued), "{:?}", handle.stats());

    peer.call("turn.start", start("other", "t", "3")).await;
    for _ in 0..4 {
        assert_eq!(peer.ack_event().await["session_id"], "other");
    }
    assert_eq!(peer.ack_event().await["event"]["turn_outcome"], "completed");
    peer.call("turn.cancel", json!({"session_id": "stalled", "turn_id": "t"})).await;
    while peer.ack_event().await["event"]["turn_outcome"] != "canceled" {}
}

#[tokio::test(start_paused = true)]
async fn requests_keep_to_the_platforms_limit_and_a_heartbeat_finds_room() {
    let (mut platform, link) = Platform::with_link();
    tokio::spawn(Client::over(link).serve_agent(agent(|_| async { Ok(()) }), capability()).run());
    let (mut peer, _) = platform.register().await;
    peer.answers_heartbeats = false;
    for session in 0..20 {
        peer.call("turn.start", start(&session.to_string(), "t", "go")).await;
    }
    peer.expect("executor.heartbeat").await;
    let mut in_flight = 1;
    while timeout(seconds(1), peer.expect("session.event")).await.is_ok() {
        in_flight += 1;
    }
    assert_eq!(in_flight, 8);
}

#[tokio::test(start_paused = true)]
async fn a_rejected_or_oversized_event_fails_its_turn_and_its_flush() -> Result<()> {
    for poison in ["poison".to_owned(), "x".repeat(20_000)] {
        let (tell, mut told) = mpsc::unbounded_channel();
        let poisoned = agent(move |turn| {
            let tell = tell.clone();
            async move {
                for text in ["before", &turn.text(), "after"] {
                    turn.say(text).await?;
                }
                Ok(tell.send(turn.flush().await.map_err(|error| error.kind()))?)
            }
        });
        let store = FaultyStore::on(r#""content":[{"text":"poison""#, Fault::Reject);
        let harness = Harness::builder(store).max_frame_bytes(10_000).build()?;
        let client = Client::over(harness.pair("e")).event_window(4).cancel_grace(seconds(1));
        tokio::spawn(client.serve_agent(poisoned, capability()).run());
        let session = harness.wait_for("e").await?.session("s");
        session.send(poison).await?;
        assert_eq!(told.recv().await, Some(Err(ErrorKind::Discarded)));
        sleep(seconds(10)).await;
        session.send("harmless").await?;
        assert_eq!(told.recv().await, Some(Ok(())));
        sleep(seconds(1)).await;

        let log = log_of(&session).await;
        let outcomes: Vec<_> = log.iter().filter_map(|entry| entry.turn_outcome()).collect();
        assert_eq!(outcomes, [&TurnOutcome::Failed, &TurnOutcome::Completed]);
        let types: Vec<_> =
            log.iter().filter_map(|entry| Some(entry.event()?.tag())).take(4).collect();
        assert_eq!(
            types,
            ["session.status_running", "agent.message", "session.error", "session.status_idle"]
        );
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn model_credentials_refresh_near_their_end_and_back_off_on_failure() {
    let (mut platform, link) = Platform::with_link();
    let asking = agent(|turn| async move {
        for pause in [0, 1, 10, 1] {
            sleep(seconds(pause)).await;
            turn.say(turn.model_credentials().await.unwrap().token()).await?;
        }
        Ok(())
    });
    tokio::spawn(Client::over(link).serve_agent(asking, capability()).run());
    let (mut peer, _) = platform.register().await;
    let mut params = start("s", "t", "go");
    params["metadata"] = json!({"model_base_url": "u", "model_token": "old",
        "model_token_expires_at": "2001-01-01T00:00:00Z"});
    peer.call("turn.start", params).await;
    let first = peer.expect("model_token.refresh").await;
    peer.refuse(&first, -32603).await;
    let second = peer.expect("model_token.refresh").await;
    let issued =
        json!({"model_base_url": "u", "model_token": "new", "expires_at": "2999-01-01T00:00:00Z"});
    peer.answer(&second, issued).await;
    peer.ack_event().await;
    for token in ["old", "old", "new", "new"] {
        assert_eq!(peer.ack_event().await["event"]["content"][0]["text"], token);
    }
}

#[derive(Clone, Default)]
struct Captured(Arc<Mutex<Vec<u8>>>);

impl std::io::Write for Captured {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

#[tokio::test(start_paused = true)]
async fn traces_name_the_session_and_turn_and_hold_no_secret_or_text() -> Result<()> {
    let captured = Captured::default();
    let writer = captured.clone();
    let subscriber = tracing_subscriber::fmt().with_max_level(tracing::Level::TRACE);
    let _guard =
        tracing::subscriber::set_default(subscriber.with_writer(move || writer.clone()).finish());
    // A second subscriber stops `tracing` from caching what other tests' threads have decided.
    let _other = tracing::Dispatch::new(tracing::subscriber::NoSubscriber::new());

    let harness =
        Harness::builder(FaultyStore::new(|_| None)).token("private-token", "e").build()?;
    let network = bma_tests::Network::default();
    network.route_to(Some(&harness));
    let noisy = agent(|turn| async move {
        tracing::info!("from the agent");
        turn.say("private reply").await?;
        Err("private failure".into())
    });
    let client = Client::direct("", "private-token").link(network.link());
    tokio::spawn(client.serve_agent(noisy, capability()).run());
    let sent = harness.wait_for("e").await?.session("s1").send("private question").await?;
    network.cut();
    sleep(seconds(5)).await;

    let traces = String::from_utf8(captured.0.lock().unwrap().clone()).unwrap();
    let line = traces.lines().find(|line| line.contains("from the agent")).unwrap();
    assert!(
        line.contains("gen_ai.conversation.id=\"s1\"") && line.contains(&sent.turn_id),
        "{line}"
    );
    assert!(traces.contains("reconnecting") && !traces.contains("private"), "{traces}");
    Ok(())
}
