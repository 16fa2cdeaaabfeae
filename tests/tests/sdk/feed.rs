//! The changes of all sessions.

use bma_executor_sdk::harness::{ChangeKind, Harness, SessionState};
use bma_executor_sdk::protocol::types::InteractionScope;
use bma_executor_sdk::{ErrorKind, Result};
use tokio::time::sleep;

use crate::sdk::desk::{allow_first, join, later};
use crate::sdk::fleet::two_harnesses;
use crate::sdk::seconds;
use bma_executor_sdk::harness::store::MemoryStore;

#[tokio::test(start_paused = true)]
async fn a_reader_in_another_process_follows_a_session_and_goes_on_from_its_cursor() -> Result<()> {
    let (_, first, second) = two_harnesses();
    join(&first, "a", 1).await;
    let mut feed = second.feed(second.feed_cursor().await?);
    let reader = tokio::spawn(async move {
        let mut changes = Vec::new();
        for _ in 0..7 {
            changes.push(feed.next().await.unwrap());
        }
        changes
    });
    let session = first.pool().session("s");
    session.send("ask secret").await?;
    sleep(seconds(1)).await;
    session.send(later("next")).await?;
    session.withdraw("next").await?;
    allow_first(&session, InteractionScope::Once).await?;
    session.delete().await?;

    let changes = reader.await.unwrap();
    let json = serde_json::to_value(&changes).unwrap();
    let shown = json
        .as_array()
        .unwrap()
        .iter()
        .map(|it| format!("{} {}", it["type"], it["state"]).replace('"', ""));
    assert_eq!(
        Vec::from_iter(shown),
        [
            "turn_started running",
            "wait_began waiting",
            "message_queued waiting",
            "message_left_queue waiting",
            "wait_ended running",
            "turn_ended idle",
            "deleted null"
        ]
    );
    assert!(!json.to_string().contains("secret"));
    assert_eq!(first.changes(changes[2].cursor, 2).await?, changes[3..5]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_cursor_before_what_is_kept_or_beyond_the_end_says_how_to_catch_up() -> Result<()> {
    let harness = Harness::builder(MemoryStore::default())
        .feed_retention(std::time::Duration::from_nanos(1))
        .build()?;
    join(&harness, "a", 1).await;
    harness.pool().session("s").send("hello").await?;
    sleep(seconds(100)).await;
    for cursor in [0, 3] {
        let error = harness.feed(cursor).next().await.unwrap_err();
        assert!(
            error.kind() == ErrorKind::Stale && error.to_string().contains("feed_cursor"),
            "{error}"
        );
    }
    let last = harness.changes(1, 9).await?.remove(0);
    assert!(matches!(
        (last.kind, last.state),
        (ChangeKind::TurnEnded { .. }, Some(SessionState::Idle))
    ));
    assert_eq!(harness.changes(harness.feed_cursor().await?, 9).await?, []);
    Ok(())
}
