//! The agent against a stub of a model server on loopback.

use std::collections::BTreeMap;

use bma_executor_sdk::harness::UserMessage;
use bma_executor_sdk::protocol::types::{AgentTurnConfig, CustomToolDefinition, TurnOutcome};
use bma_executor_sdk::testing::TestSession;
use bma_executor_sdk::{Result, Tokens};
use serde_json::{Map, Value, json};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

use crate::agent::ModelAgent;
use crate::model::{Endpoint, http_client};

const FILTERED: &str = "data: {\"choices\": [{\"finish_reason\": \"content_filter\"}]}\n\n";

struct Stub {
    listener: TcpListener,
    url: String,
    folder: TempDir,
}

/// A model request that waits for its answer.
struct Exchange {
    head: String,
    body: Value,
    stream: BufReader<TcpStream>,
}

async fn start() -> (TestSession, Stub) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let folder = TempDir::new().unwrap();
    let url = format!("http://{}/v1", listener.local_addr().unwrap());
    std::fs::create_dir(folder.path().join("work")).unwrap();
    let stub = Stub { listener, url, folder };
    let test = TestSession::start_with(|it| stub.agent().serve_on(it, true));
    (test.await.unwrap(), stub)
}

impl Stub {
    fn agent(&self) -> ModelAgent {
        let endpoint = Endpoint { url: self.url.clone(), key: "own-key".to_owned() };
        let http = http_client().no_proxy().build().unwrap();
        let models = vec!["tiny".to_owned(), "large".to_owned()];
        ModelAgent::new(http, Some(endpoint), models, &self.folder.path().join("work"), 2000)
            .unwrap()
    }

    async fn request(&self) -> Exchange {
        let accepted =
            tokio::time::timeout(std::time::Duration::from_secs(60), self.listener.accept());
        let mut stream = BufReader::new(accepted.await.unwrap().unwrap().0);
        let mut head = String::new();
        while stream.read_line(&mut head).await.unwrap() > 2 {}
        let length = head.lines().find_map(|line| line.strip_prefix("content-length: "));
        let mut body = vec![0; length.map_or(0, |length| length.parse().unwrap())];
        stream.read_exact(&mut body).await.unwrap();
        Exchange { head, body: serde_json::from_slice(&body).unwrap_or_default(), stream }
    }
}

impl Exchange {
    async fn respond(&mut self, status: u16, body: &str) {
        let response = format!(
            "HTTP/1.1 {status} Status\r\nconnection: close\r\nretry-after: 0\r\n\r\n{body}"
        );
        self.stream.write_all(response.as_bytes()).await.unwrap();
    }

    /// Gives the request's messages after the system prompt.
    async fn stream(mut self, deltas: &[Value], finish_reason: &str) -> Vec<String> {
        let chunks = deltas.iter().map(|delta| json!({"choices": [{"delta": delta}]}));
        let chunks = chunks.chain([json!({"choices": [{"finish_reason": finish_reason}]})]);
        let events: String = chunks.map(|chunk| format!("data: {chunk}\r\n\r\n")).collect();
        self.respond(200, &format!(": ping\n\n{events}data: [DONE]\n\n")).await;
        let text = |value: &Value| value.as_str().unwrap().to_owned();
        let messages = self.body["messages"].as_array().unwrap().iter().skip(1);
        messages.map(|message| text(&message["role"]) + ": " + &text(&message["content"])).collect()
    }

    async fn say(self, text: &str) -> Vec<String> {
        self.stream(&[json!({"content": text})], "stop").await
    }

    async fn call(self, calls: &[(&str, Value)]) {
        let parts = calls.iter().enumerate().flat_map(|(index, (name, arguments))| {
            let arguments = arguments.to_string();
            let (first, rest) = arguments.split_at(1);
            [
                json!({"index": index, "id": format!("c{index}"), "function": {"name": name, "arguments": first}}),
                json!({"index": index, "function": {"arguments": rest}}),
            ]
        });
        self.stream(
            &parts.map(|part| json!({"tool_calls": [part]})).collect::<Vec<_>>(),
            "tool_calls",
        )
        .await;
    }
}

#[tokio::test]
async fn it_streams_takes_input_in_mid_turn_and_remembers() -> Result<()> {
    let (mut test, stub) = start().await;
    test.send("Hi").await?;
    let first = stub.request().await;
    assert!(
        first.head.starts_with("POST /v1/chat/completions ")
            && first.head.contains("Bearer own-key")
    );
    test.send("In French").await?;
    let deltas = [
        json!({"reasoning_content": "Greet."}),
        json!({"content": "Hel"}),
        json!({"content": "lo"}),
    ];
    first.stream(&deltas, "stop").await;
    stub.request().await.say("Salut").await;
    let turn = test.end_of_turn().await?;
    assert_eq!(turn.deltas(), ["Greet.", "Hel", "lo", "Salut"]);
    assert_eq!(turn.event_types()[1..4], ["agent.thinking", "agent.message", "agent.message"]);

    test.send("Bye").await?;
    // The log has the second message where it was accepted.
    let history = ["user: Hi\n\nIn French", "assistant: Hello\n\nSalut", "user: Bye"];
    assert_eq!(stub.request().await.say("Bye").await, history);
    Ok(())
}

#[tokio::test]
async fn reading_is_free_writing_asks_and_neither_leaves_the_folder() -> Result<()> {
    let (mut test, stub) = start().await;
    let outside = stub.folder.path().join("secret");
    std::fs::write(&outside, "secret").unwrap();
    #[cfg(unix)]
    std::os::unix::fs::symlink(&outside, stub.folder.path().join("work/link")).unwrap();
    let write = |path: &str| ("write_file", json!({"path": path, "content": "milk"}));
    let read = |path: &str| ("read_file", json!({"path": path}));
    test.send("Go").await?;
    let calls = [
        write("list"),
        write("a/list"),
        write("../secret"),
        read("a/list"),
        read("../secret"),
        read("link"),
        read(outside.to_str().unwrap()),
        ("write_file", json!([])),
        ("rm", json!({"path": "a"})),
    ];
    stub.request().await.call(&calls).await;
    test.deny("Not there.").await?;
    test.allow().await?;
    test.allow().await?;
    let history = stub.request().await.say("Done").await;
    assert_eq!(history[2], "tool: Error: The user did not allow it. Not there.");
    let succeeded: Vec<_> =
        test.end_of_turn().await?.tool_results().into_iter().flatten().collect();
    assert_eq!(
        (succeeded, history.len()),
        (vec!["Wrote 4 bytes.".to_owned(), "milk".to_owned()], 11)
    );
    assert!(!stub.folder.path().join("work/list").exists());
    assert_eq!(std::fs::read_to_string(outside).unwrap(), "secret");
    Ok(())
}

#[tokio::test]
async fn a_turn_brings_custom_tools_a_model_and_credentials() -> Result<()> {
    let (mut test, stub) = start().await;
    let tool = CustomToolDefinition::new("Looks outside.", Map::new(), "weather");
    let config = AgentTurnConfig::new().with_model("large").with_custom_tools(vec![tool]);
    let config = config.with_system("Be brief.");
    let metadata = BTreeMap::from([
        ("model_base_url".to_owned(), format!("{}/platform/", stub.url)),
        ("model_token".to_owned(), "platform-key".to_owned()),
    ]);
    test.send(UserMessage::from("Go").with_config(config).with_metadata(metadata)).await?;
    let request = stub.request().await;
    assert!(
        request.head.contains("/v1/platform/chat/") && request.head.contains("Bearer platform-key")
    );
    assert_eq!(request.body["model"], "large");
    let prompt = request.body["messages"][0]["content"].as_str().unwrap();
    assert!(prompt.starts_with("You are") && prompt.ends_with("Be brief."), "{prompt}");
    assert_eq!(request.body["tools"][2]["function"]["name"], "weather");
    request.call(&[("weather", json!({"city": "Oslo"}))]).await;
    assert_eq!(test.finish_custom_tool("Snow").await?.input["city"], "Oslo");
    assert_eq!(stub.request().await.say("Cold").await[2], "tool: Snow");
    Ok(())
}

#[tokio::test]
async fn a_cancel_ends_the_request_and_leaves_a_sound_conversation() -> Result<()> {
    let (mut test, stub) = start().await;
    test.send("Go").await?;
    let mut request = stub.request().await;
    request.respond(200, "").await;
    test.cancel().await?;
    assert_eq!(request.stream.read(&mut [0]).await.unwrap_or(0), 0);
    assert_eq!(test.end_of_turn().await?.outcome(), Some(&TurnOutcome::Canceled));

    test.send("Write").await?;
    stub.request().await.call(&[("write_file", json!({"path": "a", "content": ""}))]).await;
    test.interaction().await?;
    test.send("Wait").await?;
    test.cancel().await?;
    test.end_of_turn().await?;
    test.send("Well?").await?;
    let history = stub.request().await.say("Stopped").await;
    assert!(history[2].starts_with("tool: Error: The call was not allowed"), "{history:?}");
    assert_eq!(history[3..], ["user: Wait\n\nWell?"]);
    Ok(())
}

#[tokio::test]
async fn a_models_failure_becomes_its_error_code() -> Result<()> {
    let (mut test, stub) = start().await;
    for (status, body, code) in [
        (401, "bad key own-key", "model_request_failed_error"),
        (429, r#"{"error": {"code": "insufficient_quota"}}"#, "billing_error"),
        (400, "maximum context length", "context_too_large"),
        (500, "the request exceeds the available context size", "context_too_large"),
        (400, "no such member: context", "model_request_failed_error"),
        (
            200,
            "data: {\"error\": {\"code\": \"context_length_exceeded\"}}\n\n",
            "context_too_large",
        ),
        (
            200,
            "data: {\"error\": {\"code\": \"rate_limit_exceeded\"}}\n\n",
            "model_rate_limited_error",
        ),
        (
            200,
            "data: {\"error\": {\"code\": \"invalid_prompt\"}}\n\n",
            "model_request_failed_error",
        ),
        (200, "data: {\"choices\": [{\"finish_reason\": \"\"}]}\n\n", "model_request_failed_error"),
        (200, FILTERED, "model_request_failed_error"),
        (200, "data: {\"choices\": []}\n\n", "model_request_failed_error"),
        (200, "data: {\"error\": {\"code\": 529}}\n\n", "model_overloaded_error"),
        (200, "data: {\"choices\": [{\"finish_reason\": \"length\"}]}\n\n", "output_limit_reached"),
    ] {
        test.send("Go").await?;
        let mut request = stub.request().await;
        assert_eq!(request.body["messages"].as_array().unwrap().len(), 2, "user messages in a row");
        request.respond(status, body).await;
        drop(request);
        let turn = test.end_of_turn().await?;
        assert_eq!(turn.error().unwrap().type_, code, "{body}");
        assert!(!turn.to_string().contains("own-key"));
    }
    Ok(())
}

#[tokio::test]
async fn an_unlisted_model_or_a_tool_named_like_ours_is_refused() {
    let (mut test, _stub) = start().await;
    let clash = CustomToolDefinition::new("", Map::new(), "read_file");
    let config = AgentTurnConfig::new;
    for config in [config().with_model("huge"), config().with_custom_tools(vec![clash])] {
        let refusal = test.send(UserMessage::from("Go").with_config(config)).await.unwrap_err();
        assert_eq!(refusal.code().map(|code| code.get()), Some(-32602));
    }
}

#[tokio::test]
async fn calls_without_numbers_keep_apart_and_malformed_arguments_run_nothing() -> Result<()> {
    let (mut test, stub) = start().await;
    let tool = CustomToolDefinition::new("Pays.", Map::new(), "pay");
    let config = AgentTurnConfig::new().with_custom_tools(vec![tool]);
    test.send(UserMessage::from("Go").with_config(config)).await?;
    let parts = [
        json!({"id": "a", "type": "function", "function": {"name": "pay", "arguments": "{\"to\":"},
            "extra_content": {"google": {"thought_signature": "s"}}}),
        json!({"id": "b", "function": {"name": "read_file", "arguments": "{\"path\":"}}),
        json!({"function": {"arguments": "\"missing\"}"}}),
    ];
    stub.request().await.stream(&parts.map(|part| json!({"tool_calls": [part]})), "stop").await;
    let request = stub.request().await;
    let calls = request.body["messages"][2]["tool_calls"].clone();
    assert_eq!(calls[0]["extra_content"]["google"]["thought_signature"], "s");
    assert_eq!(calls[0]["function"]["arguments"], "{}");
    assert_eq!(calls[1]["function"]["arguments"], r#"{"path":"missing"}"#);
    assert!(request.say("Sorry").await[2].contains("not a JSON object"));
    assert!(!test.end_of_turn().await?.event_types().contains(&"agent.custom_tool_use"));
    Ok(())
}

#[tokio::test]
async fn a_restart_forgets_neither_the_calls_nor_what_was_allowed() -> Result<()> {
    let (mut test, stub) = start().await;
    let write = [("write_file", json!({"path": "list", "content": "milk"}))];
    test.send("Note it").await?;
    stub.request().await.call(&write).await;
    test.allow_for_session().await?;
    stub.request().await.say("Noted").await;
    test.end_of_turn().await?;

    test.restart(stub.agent()).await?;
    assert!(test.send("Again").await?.rebuilt_context);
    let request = stub.request().await;
    let call = &request.body["messages"][2]["tool_calls"][0];
    let result = &request.body["messages"][3];
    assert_eq!(
        (&call["function"]["name"], &call["id"]),
        (&json!("write_file"), &result["tool_call_id"])
    );
    request.call(&write).await;
    assert_eq!(stub.request().await.say("Done").await[3..5], ["assistant: Noted", "user: Again"]);
    Ok(())
}

#[tokio::test]
async fn images_and_text_files_reach_the_model_and_another_file_fails_the_turn() -> Result<()> {
    let (mut test, stub) = start().await;
    let message = UserMessage::from("See").with_file("cat", "image/png", *b"PNG");
    test.send(message.with_file("n", "text/plain", "\u{feff}milk")).await?;
    let mut request = stub.request().await;
    let parts = request.body["messages"][1]["content"].clone();
    assert_eq!(parts[0]["text"], "See\n\nThe file \"n\":\nmilk");
    assert_eq!(parts[1]["image_url"]["url"], "data:image/png;base64,UE5H");
    request.respond(400, "").await;
    drop(request);
    test.end_of_turn().await?;

    test.send("And now?").await?;
    let mut request = stub.request().await;
    assert!(request.body["messages"].to_string().contains("base64,UE5H"));
    request.respond(400, "").await;
    drop(request);
    test.end_of_turn().await?;

    let turn =
        test.run_turn(UserMessage::from("Read").with_file("p", "application/pdf", [0xff])).await?;
    assert!(turn.to_string().contains("no image or UTF-8 text"));
    Ok(())
}

#[tokio::test]
async fn a_full_window_is_summarised_and_all_tokens_are_reported() -> Result<()> {
    let (mut test, stub) = start().await;
    let answer = async |text: &str| {
        let mut request = stub.request().await;
        let said = json!({"choices": [{"delta": {"content": text}, "finish_reason": "stop"}]});
        let used = json!({"choices": [], "usage": {"prompt_tokens": 30, "completion_tokens": 2,
            "prompt_tokens_details": {"cached_tokens": 10}}});
        request.respond(200, &format!("data: {said}\n\ndata: {used}\n\ndata: [DONE]\n\n")).await;
        request.body["messages"].to_string()
    };
    test.send("Hi").await?;
    answer(&"long ".repeat(2000)).await;
    test.end_of_turn().await?;

    test.send("Go on").await?;
    let mut requests = 1;
    let last = loop {
        requests += 1;
        let asked = answer("The gist").await;
        if !asked.contains("Summarise this conversation") {
            break asked;
        }
    };
    assert!(last.contains("The gist") && !last.contains("long long"), "{last}");
    test.end_of_turn().await?;
    let expected = Tokens::new(30 * requests, 2 * requests).with_cached(10 * requests);
    assert_eq!(test.session().usage().await?.total(), expected);
    Ok(())
}

#[tokio::test]
async fn a_restart_during_an_approval_keeps_the_card_and_tells_the_model() -> Result<()> {
    let (mut test, stub) = start().await;
    test.send("Note it").await?;
    stub.request().await.call(&[("write_file", json!({"path": "list", "content": "milk"}))]).await;
    let card = test.interaction().await?;
    test.restart(stub.agent()).await?;
    assert_eq!(test.allow().await?.interaction_id, card.interaction_id);
    let told = stub.request().await.say("Noted").await;
    assert_eq!(told[..3], ["user: Note it", "assistant: ", "tool: Wrote 4 bytes."]);
    assert!(told[3].starts_with("user: You were interrupted"));
    assert_eq!(test.end_of_turn().await?.messages(), ["Noted"]);
    assert_eq!(std::fs::read_to_string(stub.folder.path().join("work/list")).unwrap(), "milk");
    Ok(())
}

#[tokio::test]
async fn a_passing_failure_is_retried_three_times_unless_the_wait_is_long() -> Result<()> {
    let (mut test, stub) = start().await;
    test.send("Go").await?;
    stub.request().await.respond(429, "slow down").await;
    stub.request().await.say("Done").await;
    assert_eq!(test.end_of_turn().await?.deltas(), ["Done"]);

    for (status, code) in [(429, "model_rate_limited_error"), (503, "model_overloaded_error")] {
        test.send("Go").await?;
        for _ in 0..4 {
            stub.request().await.respond(status, "").await;
        }
        assert_eq!(test.end_of_turn().await?.error().unwrap().type_, code);
    }
    for wait in ["3600", "Fri, 31 Dec 9999 23:59:59 GMT"] {
        test.send("Go").await?;
        let response =
            format!("HTTP/1.1 429 Status\r\nconnection: close\r\nretry-after: {wait}\r\n\r\n");
        stub.request().await.stream.write_all(response.as_bytes()).await.unwrap();
        assert_eq!(test.end_of_turn().await?.error().unwrap().type_, "model_rate_limited_error");
    }
    Ok(())
}

#[tokio::test]
async fn reasoning_goes_back_only_as_it_came_and_past_calls_get_short_ids() -> Result<()> {
    let (mut test, stub) = start().await;
    let reading = json!({"tool_calls": [{"id": "c", "function": {"name": "read_file", "arguments": "{\"path\":\"a\"}"}}]});
    test.send("Go").await?;
    stub.request()
        .await
        .stream(&[json!({"reasoning_content": "Look."}), reading.clone()], "tool_calls")
        .await;
    stub.request().await.stream(std::slice::from_ref(&reading), "tool_calls").await;
    let request = stub.request().await;
    assert_eq!(
        [2, 4].map(|at| request.body["messages"][at]["reasoning_content"].clone()),
        ["Look.", ""]
    );
    request.say("Done").await;
    test.end_of_turn().await?;

    test.send("Again").await?;
    let thought = json!({"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]});
    let parts = json!({"content": [thought, {"type": "text", "text": "Four."}]});
    stub.request().await.stream(&[parts, reading], "tool_calls").await;
    let request = stub.request().await;
    assert!(!request.body.to_string().contains("reasoning_content"));
    let id = |at: usize| request.body["messages"][at]["tool_calls"][0]["id"].as_str().unwrap();
    assert!(
        id(2).len() == 9 && id(2).bytes().all(|it| it.is_ascii_alphanumeric()) && id(2) != id(4)
    );
    assert_eq!(request.body["messages"][3]["tool_call_id"], id(2));
    request.say("Done").await;
    assert_eq!(test.end_of_turn().await?.deltas(), ["Hm.", "Four.", "Done"]);
    Ok(())
}
