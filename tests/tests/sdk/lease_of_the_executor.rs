//! The executor's lease ends before the harness's does, and is used to the full.

use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bma_executor_sdk::executor::Client;
use bma_executor_sdk::protocol::methods::SessionEnded;
use bma_executor_sdk::protocol::types::{
    InteractionScope, JsonRpcErrorCode as Code, SessionEndedParams,
};
use bma_executor_sdk::{ErrorKind, Link, Result};
use bma_tests::{Platform, capability};
use serde_json::json;
use tokio::time::{Instant, advance, sleep, timeout};

use crate::sdk::connection::start;
use crate::sdk::seconds;
use crate::sdk::truth::{Doer, Rig, story};

#[tokio::test(start_paused = true)]
async fn what_waited_in_the_socket_of_a_frozen_process_is_acted_on_only_within_the_lease() {
    for (frozen_for, done) in [(50, vec!["deployed", "pay"]), (61, vec![])] {
        let (mut platform, link) = Platform::with_link();
        let doer = Doer::default();
        tokio::spawn(Client::over(link).serve_agent(doer.clone(), capability()).run());
        let (mut peer, _) = platform.register().await;
        peer.call("turn.start", start("s", "t", "deploy")).await;
        peer.ack_event().await;
        peer.ack_event().await;
        let card = peer.expect("interaction.request").await;
        let id = &card["params"]["interaction_id"];
        peer.answer(&card, json!({"accepted": true, "interaction_id": id})).await;

        // No task of the client runs between these and the jump of the clock.
        peer.request(
            "interaction.response",
            json!({"session_id": "s", "interaction_id": id, "outcome": "allow"}),
        )
        .await;
        peer.request("turn.start", start("other", "t", "pay")).await;
        advance(seconds(frozen_for)).await;
        sleep(seconds(1)).await;
        let mut found = doer.take_done();
        found.sort();
        assert_eq!(found, done);
    }
}

#[tokio::test(start_paused = true)]
async fn with_default_settings_a_turn_outlasts_an_outage_of_45_seconds() -> Result<()> {
    for seed in 0..16 {
        fastrand::seed(seed);
        let rig = Rig::new().await;
        rig.send("deploy").await?;
        sleep(seconds(seed)).await;
        rig.network.route_to(None);
        rig.network.cut();
        sleep(seconds(45)).await;
        rig.network.route_to(Some(&rig.harness));
        rig.harness.wait_for("a").await?;
        rig.session.allow(&rig.card().await, InteractionScope::Once).await?;
        assert_eq!(story(&rig.session).await.last().unwrap(), "completed", "seed {seed}");
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn tries_that_hang_do_not_keep_a_busy_client_from_trying_ten_times_a_lease() -> Result<()> {
    let harness = crate::sdk::guards::harness_with(bma_tests::FaultyStore::new(|_| None));
    let tries = Arc::new(AtomicUsize::new(0));
    let counted = tries.clone();
    let server = harness.clone();
    let link = Link::new(move || {
        let is_first = counted.fetch_add(1, Ordering::Relaxed) == 0;
        let server = server.clone();
        async move {
            if !is_first {
                pending::<()>().await;
            }
            let (ours, theirs) = tokio::io::duplex(1 << 16);
            tokio::spawn(async move { server.accept(theirs).await });
            Ok(ours)
        }
    });
    tokio::spawn(
        Client::direct("", "token-a").link(link).serve_agent(Doer::default(), capability()).run(),
    );
    let executor = harness.wait_for("a").await?;
    executor.session("s").send("deploy").await?;
    executor.disconnect();
    sleep(seconds(59)).await;
    assert!(tries.load(Ordering::Relaxed) > 10, "{tries:?}");
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn no_wait_for_the_lease_is_endless() {
    let ended = SessionEndedParams::new("done", "s");
    let link = Link::new(|| async {
        Err::<tokio::io::DuplexStream, _>(std::io::ErrorKind::ConnectionRefused.into())
    });
    let client = Client::over(link).keep_trying();
    let handle = client.handle();
    tokio::spawn(client.run());
    // It has never been connected, and then has been offline for a lease already.
    for _ in 0..2 {
        let delivered = timeout(seconds(61), handle.deliver::<SessionEnded>(&ended)).await.unwrap();
        assert_eq!(delivered.unwrap_err().kind(), ErrorKind::OutcomeUnknown);
    }

    let (mut platform, link) = Platform::with_link();
    let client = Client::over(link);
    let handle = client.handle();
    tokio::spawn(client.run());
    let (mut peer, _) = platform.register().await;
    tokio::spawn(async move {
        loop {
            let request = peer.expect("session.ended").await;
            peer.refuse(&request, -32603).await;
        }
    });
    let began = Instant::now();
    let delivered = timeout(seconds(70), handle.deliver::<SessionEnded>(&ended)).await.unwrap();
    assert_eq!(delivered.unwrap_err().code(), Some(Code::INTERNAL_ERROR));
    assert!(began.elapsed() >= seconds(60));
}
