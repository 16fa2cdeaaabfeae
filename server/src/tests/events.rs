use eventsource_stream::Eventsource;
use futures_util::StreamExt;
use tokio::time::timeout;

use super::*;

/// What the stream has within 20 s.
async fn frames_of(stream: Response) -> Vec<Value> {
    let frames = stream
        .into_body()
        .into_data_stream()
        .eventsource()
        .take_until(sleep(Duration::from_secs(20)));
    let checked = frames.map(Result::unwrap).map(|frame| {
        let data: Value = serde_json::from_str(&frame.data).unwrap();
        assert_eq!(data["type"], frame.event);
        assert!(data["id"].is_null() || data["id"] == frame.id);
        data
    });
    checked.collect().await
}

#[tokio::test(start_paused = true)]
async fn pages_and_streams_agree_from_every_event_on() {
    let service = Service::with_agent().await;
    let session = service.session_of("default").await;
    let live = service.respond(get(&format!("{session}/events/stream")), ()).await;
    for _ in 0..9 {
        service.send(&session, [message("two tools")]).await;
        let calls =
            service.events(&session).await.pop().unwrap()["stop_reason"]["event_ids"].take();
        let result = |id| json!({"type": "user.custom_tool_result", "custom_tool_use_id": id});
        assert_eq!(
            service.send(&session, calls.as_array().unwrap().iter().map(result)).await.0,
            200
        );
    }
    let mut events = service.events(&session).await;
    assert_eq!(service.all(&format!("{session}/events?limit=1")).await, events);
    let mut backwards = service.all(&format!("{session}/events?limit=7&order=desc")).await;
    backwards.reverse();
    assert_eq!(backwards, events);

    events.push(json!({"type": "ping"}));
    assert_eq!(frames_of(live).await[..events.len()], events);
    for (index, id) in members(&events[..15], "id").into_iter().enumerate() {
        let resumed = get(&format!("{session}/events/stream")).header("last-event-id", id);
        assert_eq!(frames_of(service.respond(resumed, ()).await).await, events[index + 1..]);
    }
    let unknown = get(&format!("{session}/events/stream")).header("last-event-id", "sevt_0");
    assert_refused(service.call_with(unknown, ()).await, 400, "Last-Event-ID");
}

#[tokio::test(start_paused = true)]
async fn previews_come_on_request_and_a_delete_ends_the_stream() {
    let service = Service::with_agent().await;
    let session = service.session_of("default").await;
    let stream = service
        .respond(get(&format!("{session}/events/stream?event_deltas[]=agent.message")), ())
        .await;
    let frames = tokio::spawn(frames_of(stream));
    service.send(&session, [message("hi")]).await;
    service.call_with(delete(&session), ()).await;
    let frames = timeout(Duration::from_secs(5), frames).await.unwrap().unwrap();
    let expected = "user.message session.status_running event_start event_delta agent.message session.status_idle session.deleted";
    assert_eq!(members(&frames, "type").join(" "), expected);
    assert_refused(service.send(&session, [message("hi")]).await, 404, "no such session");
}

#[tokio::test(start_paused = true)]
async fn all_events_are_checked_before_any_is_taken() {
    let service = Service::with_agent().await;
    let session = service.session_of("default").await;
    let image =
        |source| json!({"type": "user.message", "content": [{"type": "image", "source": source}]});
    for (bad, status, words) in [
        (
            json!({"type": "user.tool_confirmation", "tool_use_id": "t", "result": "allow"}),
            400,
            "events[1]: no call",
        ),
        (json!({"type": "user.define_outcome"}), 400, "user.define_outcome"),
        (json!({"type": "user.interrupt", "session_thread_id": "t"}), 400, "session_thread_id"),
        (image(json!({"type": "url", "url": "http://127.0.0.1/"})), 400, "`url`"),
        (image(json!({"type": "file", "file_id": "f"})), 404, "file_id"),
        (image(json!({"type": "base64", "media_type": "image/png", "data": "?"})), 400, "base64"),
        (message(&"x".repeat(9 << 20)), 413, "at most"),
    ] {
        assert_refused(service.send(&session, [message("hi"), bad]).await, status, words);
    }
    assert!(service.events(&session).await.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_message_after_an_interrupt_gets_a_turn_of_its_own() {
    let service = Service::with_agent().await;
    let session = service.session_of("default").await;
    service.send(&session, [message("wait")]).await;
    let (_, taken) =
        service.send(&session, [json!({"type": "user.interrupt"}), message("next")]).await;
    assert_eq!(service.replies(&session).await, ["heard next"]);
    let events = service.events(&session).await;
    assert!(
        taken["data"].as_array().unwrap().iter().all(|event| events.contains(event)),
        "{taken}"
    );
}

#[tokio::test(start_paused = true)]
async fn a_full_queue_asks_the_client_to_come_back() {
    let service = Service::on(MemoryStore::new());
    let session = service.session_of("default").await;
    assert_eq!(service.send(&session, vec![message("hi"); 50]).await.0, 200);
    assert_refused(
        service.send(&session, vec![message("hi"); 15]).await,
        429,
        "before events[14] were taken",
    );
}
