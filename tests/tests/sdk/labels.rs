//! Finding and deleting sessions by their labels and their state.

use bma_executor_sdk::harness::{Harness, SessionFilter, SessionOrder, SessionState};
use bma_executor_sdk::protocol::types::InteractionScope;
use bma_executor_sdk::{ErrorKind, Result};
use tokio::time::sleep;

use crate::sdk::desk::{allow_first, join, later};
use crate::sdk::fleet::two_harnesses;
use crate::sdk::seconds;

/// In pages of two.
async fn ids(harness: &Harness, filter: SessionFilter) -> Result<Vec<String>> {
    let mut ids = Vec::new();
    let mut after = None;
    loop {
        let page = harness.find_sessions(&filter, after.as_deref(), 2).await?;
        ids.extend(page.sessions.into_iter().map(|session| session.id));
        after = page.next;
        if after.is_none() {
            return Ok(ids);
        }
    }
}

fn of(customer: &str) -> SessionFilter {
    SessionFilter::new().label("customer", customer)
}

#[tokio::test(start_paused = true)]
async fn sessions_are_found_by_labels_and_state_from_any_process() -> Result<()> {
    let (_, first, second) = two_harnesses();
    join(&first, "a", 9).await;
    let odd = "x' OR '%'='\0é";
    for (id, customer, text) in [
        ("1", "acme", "ask bash"),
        ("2", "acme", "wait"),
        ("3", "acme", "hi"),
        ("4", odd, "ask bash"),
    ] {
        first.pool().session(id).send(later(text).with_label("customer", customer)).await?;
        sleep(seconds(1)).await;
    }
    assert_eq!(ids(&second, of("acme")).await?, ["3", "2", "1"]);
    assert_eq!(ids(&second, of("acme").order(SessionOrder::Oldest)).await?, ["1", "2", "3"]);
    assert_eq!(ids(&second, of(odd)).await?, ["4"]);
    assert_eq!(ids(&second, SessionFilter::new().state(SessionState::Waiting)).await?, ["4", "1"]);
    for (state, id) in
        [(SessionState::Waiting, "1"), (SessionState::Running, "2"), (SessionState::Idle, "3")]
    {
        assert_eq!(ids(&second, of("acme").state(state)).await?, [id]);
    }
    let created_at = second.session("2").info().await?.unwrap().created_at.unwrap();
    let newest = SessionFilter::new().order(SessionOrder::Newest);
    assert_eq!(ids(&second, newest.clone().created(created_at..)).await?, ["4", "3", "2"]);
    assert_eq!(ids(&second, newest.created(..created_at)).await?, ["1"]);
    assert_eq!(second.stats().await.waiting_approvals, Some(2));

    allow_first(&second.session("1"), InteractionScope::Once).await?;
    assert_eq!(ids(&second, of("acme").state(SessionState::Waiting)).await?, [""; 0]);
    second.session("2").set_labels([("customer", "other"), ("plan", "pro")]).await?;
    second.session("3").remove_labels(["customer"]).await?;
    assert_eq!(ids(&first, of("acme")).await?, ["1"]);
    assert_eq!(ids(&first, of("other").label("plan", "pro")).await?, ["2"]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn labels_past_a_limit_change_nothing() -> Result<()> {
    let (_, harness, _) = two_harnesses();
    let labels = |count, key: usize, value| {
        (0..count).map(move |number| (format!("{number:0key$}"), "v".repeat(value)))
    };
    for (count, key, value) in [(33, 2, 1), (1, 257, 1), (1, 1, 2049), (9, 1, 2048)] {
        let refusal = harness.session("s").set_labels(labels(count, key, value)).await.unwrap_err();
        assert_eq!(
            (refusal.kind(), harness.session("s").info().await?.is_none()),
            (ErrorKind::Invalid, true)
        );
    }
    harness.session("s").set_labels(labels(32, 256, 256)).await
}

#[tokio::test(start_paused = true)]
async fn a_customers_sessions_are_deleted_whatever_they_do_and_after_a_failure() -> Result<()> {
    let (store, first, second) = two_harnesses();
    join(&first, "a", 3).await;
    for (id, customer) in [("1", "acme"), ("2", "acme"), ("kept", "other"), ("queued", "acme")] {
        first.pool().session(id).send(later("wait").with_label("customer", customer)).await?;
    }
    first.pool().session("1").send(later("next")).await?;
    for number in 0..300 {
        first.session(&format!("idle {number}")).set_labels([("customer", "acme")]).await?;
    }
    assert_eq!(
        second.delete_sessions(&SessionFilter::new()).await.unwrap_err().kind(),
        ErrorKind::Invalid
    );
    store.fail_to_erase(true);
    assert_eq!(second.delete_sessions(&of("acme")).await.unwrap_err().kind(), ErrorKind::Storage);
    store.fail_to_erase(false);
    let left = ids(&first, of("acme")).await?.len() as u64;
    assert_eq!(second.delete_sessions(&of("acme")).await?, left);
    sleep(seconds(100)).await;
    assert_eq!(ids(&first, SessionFilter::new()).await?, ["kept"]);
    for id in ["new 1", "new 2"] {
        first.pool().session(id).send("wait").await?;
    }
    Ok(())
}
