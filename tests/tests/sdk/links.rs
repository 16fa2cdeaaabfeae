//! Slow links, large frames and crowded connections.

use bma_executor_sdk::executor::Client;
use bma_executor_sdk::harness::Harness;
use bma_executor_sdk::harness::store::MemoryStore;
use bma_executor_sdk::protocol::methods::SessionEnded;
use bma_executor_sdk::protocol::types::{SessionEndedParams, TurnOutcome};
use bma_executor_sdk::{ErrorKind, Result};
use bma_tests::{Network, Platform, RawPeer, agent, capability};
use futures_util::future::join_all;
use tokio::time::{Instant, sleep};

use crate::sdk::guards::harness_with;
use crate::sdk::seconds;

const MEGABIT: u32 = 125_000;

/// Its agent says what it is told.
async fn echo_over(network: &Network) -> Harness {
    let harness = harness_with(MemoryStore::new());
    network.route_to(Some(&harness));
    let echo = agent(|turn| async move { Ok(turn.say(turn.text()).await.map(drop)?) });
    let client = Client::direct("", "token-a").link(network.link());
    tokio::spawn(client.serve_agent(echo, capability()).run());
    harness.wait_for("a").await.unwrap();
    harness
}

#[tokio::test(start_paused = true)]
async fn a_frame_that_takes_minutes_crosses_each_way_once() -> Result<()> {
    let network = Network::default();
    let session = echo_over(&network).await.executor("a").session("s");
    network.set_bytes_per_second(MEGABIT / 2);
    let mut updates = session.subscribe(0);
    let began = Instant::now();
    session.send("x".repeat(8_000_000)).await?;
    let outcome = loop {
        if let Some(outcome) = updates.next().await.unwrap().turn_outcome() {
            break outcome.clone();
        }
    };
    assert_eq!((outcome, network.connections()), (TurnOutcome::Completed, 1));
    assert!(began.elapsed() > seconds(256));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_frame_that_only_trickles_is_given_up() {
    let network = Network::default();
    let session = echo_over(&network).await.executor("a").session("s");
    network.set_bytes_per_second(500);
    let began = Instant::now();
    let failed = session.send("x".repeat(8_000_000)).await.unwrap_err();
    assert!(failed.kind() == ErrorKind::OutcomeUnknown && began.elapsed() < seconds(180));
}

#[tokio::test(start_paused = true)]
async fn a_request_too_large_for_either_limit_fails_once() -> Result<()> {
    let builder = Harness::builder(MemoryStore::new()).token("token-a", "a");
    let harness = builder.max_request_bytes(4 << 20).build()?;
    let mut peer = RawPeer::executor(&harness, "token-a", &[]).await;
    let session = harness.executor("a").session("s");
    assert_eq!(session.send("x".repeat(4 << 20)).await.unwrap_err().kind(), ErrorKind::TooLarge);

    let began = Instant::now();
    let (sent, ()) = tokio::join!(session.send("x".repeat(2 << 20)), async {
        peer.expect("turn.start").await;
        peer.close(1009, "").await;
    });
    assert_eq!((sent.unwrap_err().kind(), began.elapsed()), (ErrorKind::TooLarge, seconds(0)));
    assert!(!session.cancel().await?, "its start is still in the ledger");
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_request_id_does_not_come_again_on_the_next_connection() {
    let (mut platform, link) = Platform::with_link();
    tokio::spawn(Client::over(link).keep_trying().run());
    let first = platform.accept().await.1;
    assert_ne!(platform.accept().await.1["id"], first["id"]);
}

#[tokio::test(start_paused = true)]
async fn calls_that_get_no_place_in_flight_end_in_time() {
    let (mut platform, link) = Platform::with_link();
    let client = Client::over(link);
    let handle = client.handle();
    tokio::spawn(client.run());
    let _mute = platform.register().await;
    sleep(seconds(1)).await;
    let call = || handle.call::<SessionEnded>(SessionEndedParams::new("done", "s"));
    let began = Instant::now();
    let failures = join_all((0..20).map(|_| call())).await;
    let count = |kind| failures.iter().filter(|it| it.as_ref().unwrap_err().kind() == kind).count();
    assert_eq!([ErrorKind::OutcomeUnknown, ErrorKind::Offline].map(count), [7, 13]);
    assert_eq!(began.elapsed().as_secs(), 30);
}
