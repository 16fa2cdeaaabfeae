use super::*;

async fn upload(service: &Service, fields: &[(&str, &str)]) -> (u16, Value) {
    let part = |(name, text): &(&str, &str)| {
        format!(
            "--b\r\nContent-Disposition: form-data; name={name}; filename=a.txt\r\n\r\n{text}\r\n"
        )
    };
    let form = String::from_iter(fields.iter().map(part)) + "--b--\r\n";
    service
        .call_with(
            post("/v1/files").header("content-type", "multipart/form-data; boundary=b"),
            form,
        )
        .await
}

fn read(source: Value) -> Value {
    let mut event = message("read");
    event["content"].as_array_mut().unwrap().push(json!({"type": "document", "source": source}));
    event
}

#[tokio::test(start_paused = true)]
async fn a_file_reaches_the_agent_of_any_session_until_it_is_deleted() {
    let service = Service::with_agent().await;
    let (_, file) = upload(&service, &[("file", "plums")]).await;
    assert_eq!((&file["filename"], &file["size_bytes"]), (&json!("a.txt"), &json!(5)));
    let uploaded = read(json!({"type": "file", "file_id": file["id"]}));
    let inline = read(json!({"type": "base64", "media_type": "text/plain", "data": "cGx1bXM="}));
    for event in [&uploaded, &inline, &uploaded] {
        let session = service.session_of("default").await;
        service.send(&session, [event.clone()]).await;
        assert_eq!(service.replies(&session).await, ["plums"]);
        service.call_with(delete(&session), ()).await;
    }
    let path = format!("/v1/files/{}", file["id"].as_str().unwrap());
    assert_eq!(service.call_with(delete(&path), ()).await.0, 200);
    assert_refused(service.call_with(delete(&path), ()).await, 404, "no such file");
    assert_refused(
        service.send(&service.session_of("default").await, [uploaded]).await,
        404,
        "file_id",
    );
}

#[tokio::test(start_paused = true)]
async fn an_upload_is_refused_with_its_cause() {
    let service = Service::with_agent().await;
    assert_refused(
        upload(&service, &[("file", "x"), ("expires_in_seconds", "9")]).await,
        400,
        "expires_in_seconds",
    );
    assert_refused(upload(&service, &[("file", &"x".repeat(65 << 20))]).await, 413, "");
    assert_refused(service.call_with(post("/v1/files"), "{}").await, 400, "multipart");
}
