use super::*;

async fn last_event_after(service: &Service, text: &str) -> (String, Value) {
    let session = service.session_of("default").await;
    service.send(&session, [message(text)]).await;
    let last = service.events(&session).await.pop().unwrap();
    (session, last)
}

#[tokio::test(start_paused = true)]
async fn a_confirmation_may_come_before_its_request_but_only_once() {
    let service = Service::with_agent().await;
    let (session, call) = last_event_after(&service, "ask").await;
    assert_eq!(call["type"], "agent.tool_use");
    let denial = json!({"type": "user.tool_confirmation", "tool_use_id": call["id"], "result": "deny", "deny_message": "no"});
    assert_refused(
        service.send(&session, [denial.clone(), denial.clone()]).await,
        400,
        "the same call",
    );
    assert_eq!(service.send(&session, [denial.clone()]).await.0, 200);
    assert_eq!(service.replies(&session).await, [r#"Some("no")"#]);
    assert_refused(service.send(&session, [denial]).await, 400, "no call");
}

#[tokio::test(start_paused = true)]
async fn the_session_runs_again_after_the_last_result() {
    let service = Service::with_agent().await;
    let (session, idle) = last_event_after(&service, "two tools").await;
    let calls = &idle["stop_reason"]["event_ids"];
    let result =
        |id| json!({"type": "user.custom_tool_result", "custom_tool_use_id": id, "is_error": true});
    service.send(&session, [result(&calls[1])]).await;
    assert_eq!(service.read(&session).await["status"], "idle");
    assert_eq!(
        service.events(&session).await.pop().unwrap()["stop_reason"]["event_ids"],
        json!([calls[0]])
    );

    let confirmation =
        json!({"type": "user.tool_confirmation", "tool_use_id": calls[0], "result": "allow"});
    assert_refused(service.send(&session, [confirmation]).await, 400, "user.custom_tool_result");
    service.send(&session, [result(&calls[0])]).await;
    let expected = [
        "user.custom_tool_result",
        "session.status_running",
        "agent.message",
        "session.status_idle",
    ];
    assert!(members(&service.events(&session).await, "type").ends_with(&expected));
}

#[tokio::test(start_paused = true)]
async fn a_question_is_a_custom_tool() {
    let service = Service::with_agent().await;
    let (session, _) = last_event_after(&service, "question").await;
    let call =
        service.all(&format!("{session}/events?types[]=agent.custom_tool_use")).await.remove(0);
    assert_eq!(call["name"], "ask_user");
    let content = json!([{"type": "text", "text": "plums"}]);
    service.send(&session, [json!({"type": "user.custom_tool_result", "custom_tool_use_id": call["id"], "content": content})]).await;
    assert_eq!(service.replies(&session).await, ["plums"]);
}
