use bma_executor_sdk::harness::store::SqliteStore;

use super::*;

#[tokio::test(start_paused = true)]
async fn only_health_needs_no_key() {
    let service = Service::with_agent().await;
    assert_eq!(service.respond(Request::get("/healthz"), ()).await.status(), 200);
    for path in ["/v1/sessions", "/metrics", "/v1/agents"] {
        assert_refused(
            service.call_with(Request::get(path).header("x-api-key", "the"), ()).await,
            401,
            "key",
        );
    }
    let metrics = service
        .respond(Request::get("/metrics").header("authorization", "bearer the-key"), ())
        .await;
    let metrics =
        String::from_utf8(to_bytes(metrics.into_body(), usize::MAX).await.unwrap().into()).unwrap();
    assert!(
        metrics.contains("\nbma_executors 1\n") && metrics.contains("{status=\"401\"} 3\n"),
        "{metrics}"
    );
}

#[tokio::test(start_paused = true)]
async fn what_is_not_served_is_refused_by_name() {
    let service = Service::with_agent().await;
    assert_refused(service.call_with(get("/v1/agents"), ()).await, 404, "GET /v1/agents");
    assert_refused(service.call_with(get("/v1/files"), ()).await, 404, "GET /v1/files");
    assert_refused(
        service.call_with(get("/v1/sessions?deployment_id=d"), ()).await,
        400,
        "deployment_id",
    );
    assert_refused(service.call_with(get("/v1/sessions?limit=0"), ()).await, 400, "limit");
    assert_refused(
        service.call_with(post("/v1/sessions"), vec![b' '; 33 << 20]).await,
        413,
        "at most",
    );
    for (member, value, words) in [
        ("vault_ids", json!(["v"]), "vault_ids"),
        ("agent", json!({"type": "agent_with_overrides", "id": "a", "skills": []}), "skills"),
        ("agent", json!("a/b"), "agent"),
        ("metadata", json!({"bma.agent": "other"}), "metadata"),
        ("initial_events", json!([{"type": "user.message", "content": []}]), "content"),
    ] {
        let mut new = json!({"agent": "default", "environment_id": "env"});
        new[member] = value;
        assert_refused(service.call(post("/v1/sessions"), new).await, 400, words);
    }
    assert_eq!(service.harness.sessions(None, 9).await.unwrap().sessions, []);
}

#[tokio::test(start_paused = true)]
async fn a_turn_goes_to_its_own_agent_with_its_overrides() {
    let service = Service::with_agent().await;
    let session = service
        .session_of(
            json!({"type": "agent_with_overrides", "id": "def", "model": "m", "system": "s"}),
        )
        .await;
    assert_eq!(service.send(&session, [message("config")]).await.0, 200);
    assert_eq!(service.read(&session).await["status"], "rescheduling");
    service.join("def/1").await;
    assert_eq!(service.replies(&session).await, [r#"{"model":"m","system":"s"}"#]);
    assert_eq!(service.all(&format!("{session}/events?types[]=user.message")).await.len(), 1);
}

#[tokio::test(start_paused = true)]
async fn an_update_patches_metadata_and_title() {
    let service = Service::with_agent().await;
    let session = service.session_of("default").await;
    service.call(post(&session), json!({"title": "t", "metadata": {"a": "1", "b": "2"}})).await;
    let (_, updated) =
        service.call(post(&session), json!({"metadata": {"a": null, "c": "3"}})).await;
    assert_eq!(
        (&updated["title"], &updated["metadata"]),
        (&json!("t"), &json!({"b": "2", "c": "3"}))
    );

    let too_many: Map<_, _> = (0..15).map(|key| (key.to_string(), json!("v"))).collect();
    assert_refused(
        service.call(post(&session), json!({"title": null, "metadata": too_many})).await,
        400,
        "16 pairs",
    );
    assert_eq!(service.read(&session).await["title"], "t");
    assert_eq!(service.call(post(&session), json!({"title": null})).await.1["title"], Value::Null);
}

#[tokio::test(start_paused = true)]
async fn the_list_follows_its_filters() {
    let service = Service::with_agent().await;
    let mut sessions = Vec::new();
    for agent in ["default", "default", "default", "other"] {
        sessions.push(service.session_of(agent).await);
        settle().await;
    }
    service.send(&sessions[1], [message("wait")]).await;
    service.call_with(post(&format!("{}/archive", sessions[2])), ()).await;
    let second = service.read(&sessions[1]).await["created_at"].as_str().unwrap().to_owned();
    for (query, expected) in [
        ("beta=true", vec![3, 1, 0]),
        ("order=asc&include_archived=true", vec![0, 1, 2, 3]),
        ("agent_id=default", vec![1, 0]),
        ("statuses[]=running&statuses[]=terminated", vec![2, 1]),
        (&format!("created_at[gt]={second}"), vec![3]),
        (&format!("created_at[lte]={second}"), vec![1, 0]),
        (&format!("created_at[gt]={second}&created_at[lt]={second}"), vec![]),
    ] {
        let listed = service.all(&format!("/v1/sessions?limit=1&{query}")).await;
        let index = |id: &&str| sessions.iter().position(|path| path.ends_with(id)).unwrap();
        assert_eq!(Vec::from_iter(members(&listed, "id").iter().map(index)), expected, "{query}");
    }
}

#[tokio::test(start_paused = true)]
async fn archiving_ends_the_turn_and_the_queue() {
    let service = Service::with_agent().await;
    for agent in ["default", "late"] {
        let session = service.session_of(agent).await;
        service.send(&session, [message("wait")]).await;
        assert_eq!(
            service.call_with(post(&format!("{session}/archive")), ()).await.1["status"],
            "terminated"
        );
        assert_refused(service.send(&session, [message("more")]).await, 409, "archived");
        service.join("late/1").await;
        assert_eq!(
            service.events(&session).await.last().unwrap()["type"],
            "session.status_terminated"
        );
    }
    let stats = service.harness.stats().await;
    assert_eq!((stats.open_turns, stats.queued_messages), (Some(0), Some(0)));
}

#[tokio::test]
async fn what_the_first_release_stored_reads_the_same() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("server.db");
    std::fs::copy(bma_tests::project("tests/fixtures/server-1.sqlite"), &file).unwrap();
    let service = Service::on(SqliteStore::open(&file).await.unwrap());
    let answers = std::fs::read(bma_tests::project("tests/fixtures/server-1.json")).unwrap();
    for (path, answer) in serde_json::from_slice::<Map<String, Value>>(&answers).unwrap() {
        assert_eq!(service.read(&path).await, answer, "{path}");
    }
}
