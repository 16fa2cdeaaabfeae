//! Messages that wait: in a session's queue, and in a full pool's line.

use std::collections::BTreeMap;

use bma_executor_sdk::harness::{
    AgentPlatform, Delivery, Harness, InterruptedTurn, Resumption, UserMessage,
};
use bma_executor_sdk::protocol::types::JsonRpcErrorCode as Code;
use bma_executor_sdk::{ErrorKind, Result};
use tokio::time::sleep;

use crate::durable::message;
use crate::sdk::desk::{join, later, story_of};
use crate::sdk::fleet::two_harnesses;
use crate::sdk::guards::harness_with;
use crate::sdk::seconds;
use bma_executor_sdk::harness::store::MemoryStore;
use bma_tests::log_of;

#[tokio::test(start_paused = true)]
async fn queued_messages_start_in_order_once_each_and_can_be_withdrawn() -> Result<()> {
    let (_, first, second) = two_harnesses();
    join(&first, "a", 1).await;
    let session = second.pool().session("s");
    assert!(session.send(later("wait")).await?.started_turn);
    for text in ["work 1", "work 2", "work 1", "work 3"] {
        assert!(session.send(later(text)).await?.is_queued);
    }
    let start_only = UserMessage::from("now").with_delivery(Delivery::StartOnly);
    assert_eq!(session.send(start_only).await.unwrap_err().code(), Some(Code::CONFLICT));
    assert_eq!(
        (session.withdraw("work 2").await?, session.withdraw("work 2").await?),
        (true, false)
    );
    let queued = session.pending().await?.queued;
    assert_eq!(Vec::from_iter(queued.iter().map(|it| &it.input_id)), ["work 1", "work 3"]);
    assert_eq!(first.stats().await.queued_messages, Some(2));

    session.cancel().await?;
    sleep(seconds(21)).await;
    assert!(!session.send(later("work 1")).await?.is_queued);
    assert_eq!(
        story_of(&session).await,
        [
            "wait",
            "queued work 1",
            "queued work 2",
            "queued work 3",
            "dropped work 2: Withdrawn",
            "work 1",
            "work 3"
        ]
    );
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_queue_outlives_its_process_and_waits_for_an_absent_executor() -> Result<()> {
    let (store, first, _) = two_harnesses();
    assert!(first.executor("a").session("s").send(later("one")).await?.is_queued);
    first.shutdown().await;
    let next = harness_with(store.in_process(2));
    join(&next, "b", 1).await;
    sleep(seconds(3600)).await;
    assert_eq!(story_of(&next.session("s")).await, ["queued one"]);
    join(&next, "a", 1).await;
    assert_eq!(story_of(&next.session("s")).await, ["queued one", "one"]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_queue_is_bounded_and_a_close_drops_it() -> Result<()> {
    let (_, harness, _) = two_harnesses();
    join(&harness, "a", 1).await;
    let session = harness.pool().session("s");
    session.send("wait").await?;
    for number in 0..64 {
        session.send(later(&number.to_string())).await?;
    }
    assert_eq!(
        session.send(later("more")).await.unwrap_err().code(),
        Some(Code::RESOURCE_UNAVAILABLE)
    );
    session.close("done").await?;
    sleep(seconds(100)).await;
    let dropped = (0..64).map(|number| format!("dropped {number}: SessionClosed"));
    assert_eq!(story_of(&session).await[65..], Vec::from_iter(dropped));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_message_that_is_refused_for_good_does_not_hold_up_the_next() -> Result<()> {
    let (_, harness, _) = two_harnesses();
    let session = harness.pool().session("s");
    session.send(later("file").with_file("a.txt", "text/plain", "a")).await?;
    session.send(later("text")).await?;
    join(&harness, "a", 1).await;
    let story = story_of(&session).await;
    assert!(story[2].starts_with("dropped file: Refused") && story[3] == "text", "{story:?}");
    Ok(())
}

fn with_token(text: &str) -> UserMessage {
    later(text).with_metadata(BTreeMap::from([("token".into(), "sent".into())]))
}

#[tokio::test(start_paused = true)]
async fn metadata_that_no_hook_gives_is_held_by_the_sender_and_goes_with_it() -> Result<()> {
    let (_, first, second) = two_harnesses();
    join(&first, "a", 1).await;
    let session = first.pool().session("s");
    session.send("wait").await?;
    let mut senders = Vec::new();
    for (harness, text) in [(&first, "dropped"), (&second, "crashed"), (&first, "kept")] {
        let session = harness.pool().session("s");
        senders.push(tokio::spawn(async move { session.send(with_token(text)).await }));
        sleep(seconds(100)).await;
    }
    senders[0].abort();
    second.shutdown().await;
    session.cancel().await?;
    assert!(senders.pop().unwrap().await.unwrap()?.started_turn);
    assert_eq!(senders.pop().unwrap().await.unwrap().unwrap_err().kind(), ErrorKind::Stopped);
    sleep(seconds(1)).await;
    assert_eq!(
        story_of(&session).await[4..],
        ["dropped dropped: SenderGone", "dropped crashed: SenderGone", "kept"]
    );
    assert_eq!(
        log_of(&session).await.iter().find_map(message).unwrap(),
        r#"Some({"token": "sent"})"#
    );
    Ok(())
}

struct Minting(MemoryStore);

impl AgentPlatform for Minting {
    type Store = MemoryStore;

    fn store(&self) -> &MemoryStore {
        &self.0
    }

    async fn resume_turn(&self, turn: &InterruptedTurn) -> Result<Option<Resumption>> {
        let metadata = BTreeMap::from([("token".into(), turn.labels["customer"].clone())]);
        Ok(Some(Resumption::new().with_metadata(metadata).filter(|executor| executor.id() == "b")))
    }
}

#[tokio::test(start_paused = true)]
async fn the_hook_gives_a_queued_message_its_metadata_and_its_filter() -> Result<()> {
    let harness = Harness::new(Minting(MemoryStore::default()));
    let session = harness.pool().session("s");
    assert!(session.send(with_token("one").with_label("customer", "acme")).await?.is_queued);
    join(&harness, "a", 9).await;
    join(&harness, "b", 1).await;
    assert_eq!(session.owner().await?.as_deref(), Some("b"));
    assert_eq!(
        log_of(&session).await.iter().find_map(message).unwrap(),
        r#"Some({"token": "acme"})"#
    );
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_full_pool_serves_in_the_order_of_arrival_as_soon_as_a_turn_ends() -> Result<()> {
    let (_, holder, other) = two_harnesses();
    join(&holder, "a", 2).await;
    let began = tokio::time::Instant::now();
    let mut senders = Vec::new();
    for number in 0..6 {
        let session = other.pool().session(&format!("s{number}"));
        senders.push(tokio::spawn(async move {
            session.send("work").await.map(|_| began.elapsed().as_millis() / 100)
        }));
        sleep(seconds(1) / 10).await;
    }
    let started: Result<Vec<_>> =
        futures_util::future::join_all(senders).await.into_iter().map(Result::unwrap).collect();
    assert_eq!(started?, [0, 1, 100, 101, 200, 201]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_session_whose_owner_is_full_is_told_so() -> Result<()> {
    let (_, harness, _) = two_harnesses();
    join(&harness, "a", 1).await;
    harness.pool().session("s").send("hello").await?;
    sleep(seconds(1)).await;
    harness.pool().session("other").send("wait").await?;
    join(&harness, "idle", 1).await;
    let error = harness.pool().session("s").send("again").await.unwrap_err();
    assert!(error.to_string().contains("waits for its executor a"), "{error}");
    Ok(())
}
