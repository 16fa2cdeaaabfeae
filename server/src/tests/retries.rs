use std::sync::atomic::{AtomicBool, Ordering};

use bma_tests::{Fault, FaultyStore};

use super::*;

fn attempt(path: &str, count: u32) -> request::Builder {
    post(path).header("x-stainless-retry-count", count)
}

fn keyed(path: &str, key: &str) -> request::Builder {
    post(path).header("idempotency-key", key)
}

#[tokio::test(start_paused = true)]
async fn a_blind_retry_is_taken_only_if_nothing_like_it_was() {
    let service = Service::with_agent().await;
    let session = service.session_of("default").await;
    let send = async |text, count| {
        let answer = service
            .call(attempt(&format!("{session}/events"), count), json!({"events": [message(text)]}))
            .await;
        settle().await;
        answer
    };
    let (_, first) = send("a", 0).await;
    assert_eq!(send("b", 1).await.0, 200);
    for count in [1, 2] {
        assert_refused(send("a", count).await, 409, first["data"][0]["id"].as_str().unwrap());
    }
    assert_eq!(send("a", 0).await.0, 200);
    assert_eq!(service.replies(&session).await, ["heard a", "heard b", "heard a"]);
}

#[tokio::test(start_paused = true)]
async fn a_retry_that_overtakes_its_first_attempt_is_one_message() {
    let service = Service::with_agent().await;
    let session = service.session_of("default").await;
    let send = |count| {
        service
            .call(attempt(&format!("{session}/events"), count), json!({"events": [message("a")]}))
    };
    tokio::join!(biased; send(0), send(1), send(2));
    settle().await;
    assert_eq!(service.all(&format!("{session}/events?types[]=user.message")).await.len(), 1);
    assert_eq!(service.replies(&session).await, ["heard a"]);
}

#[tokio::test(start_paused = true)]
async fn a_retry_after_a_failure_of_the_store_is_taken() {
    static IS_DOWN: AtomicBool = AtomicBool::new(true);
    let service = Service::on(FaultyStore::new(|commit| {
        (IS_DOWN.load(Ordering::SeqCst) && format!("{commit:?}").contains("plums"))
            .then_some(Fault::Fail)
    }));
    let session = service.session_of("default").await;
    let send = |count| {
        service.call(
            attempt(&format!("{session}/events"), count),
            json!({"events": [message("plums")]}),
        )
    };
    assert_refused(send(0).await, 503, "store");
    IS_DOWN.store(false, Ordering::SeqCst);
    assert_eq!(send(1).await.0, 200);
    service.join("default/1").await;
    assert_eq!(service.replies(&session).await, ["heard plums"]);
}

#[tokio::test(start_paused = true)]
async fn a_key_gets_its_first_answer() {
    let service = Service::with_agent().await;
    let new =
        json!({"agent": "default", "environment_id": "env", "initial_events": [message("first")]});
    let made = service.call(keyed("/v1/sessions", "k"), new.clone()).await;
    let session = format!("/v1/sessions/{}", made.1["id"].as_str().unwrap());
    settle().await;
    let path = format!("{session}/events");
    let events = json!({"events": [{"type": "user.interrupt"}, message("a")]});
    let sent = service.call(keyed(&path, "l"), events.clone()).await;
    let renamed = service.call(keyed(&session, "m"), json!({"title": "one"})).await;
    service.call(post(&session), json!({"title": "two"})).await;
    settle().await;
    service.send(&session, [message("wait")]).await;

    assert_eq!(service.call(keyed("/v1/sessions", "k"), new).await, made);
    assert_eq!(service.call(keyed(&path, "l"), events).await, sent);
    assert_eq!(service.call(keyed(&session, "m"), json!({"title": "one"})).await, renamed);
    assert_refused(
        service.call(keyed(&path, "l"), json!({"events": [message("b")]})).await,
        409,
        "another request",
    );
    settle().await;
    assert_eq!(service.replies(&session).await, ["heard first", "heard a"]);
    let now = service.read(&session).await;
    assert_eq!((&now["title"], &now["status"]), (&json!("two"), &json!("running")));
}

#[tokio::test(start_paused = true)]
async fn a_blind_retry_makes_no_second_session_for_its_initial_events() {
    let service = Service::with_agent().await;
    let new =
        json!({"agent": "default", "environment_id": "env", "initial_events": [message("first")]});
    let (_, made) = service.call(attempt("/v1/sessions", 0), new.clone()).await;
    assert_refused(
        service.call(attempt("/v1/sessions", 1), new).await,
        409,
        made["id"].as_str().unwrap(),
    );
    assert_eq!(service.all("/v1/sessions?beta=true").await.len(), 1);
}
