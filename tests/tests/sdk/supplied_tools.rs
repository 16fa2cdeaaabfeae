//! The platform's tools, behind an MCP server on loopback.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::extract::Request;
use axum::http::StatusCode;
use axum::middleware::{Next, from_fn};
use axum::response::IntoResponse;
use bma_executor_sdk::Result;
use bma_executor_sdk::executor::{AgentError, Client, OpenCall, Turn};
use bma_executor_sdk::harness::store::MemoryStore;
use bma_executor_sdk::harness::{AgentPlatform, Harness, InterruptedTurn, Resumption, UserMessage};
use bma_executor_sdk::protocol::types::{AgentCapability, AgentTurnConfig};
use bma_executor_sdk::testing::TestSession;
use bma_tests::{Platform, agent, capability};
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ListToolsResult,
    PaginatedRequestParams,
};
use rmcp::service::RequestContext;
use rmcp::transport::streamable_http_server::StreamableHttpService;
use rmcp::transport::streamable_http_server::session::local::LocalSessionManager;
use rmcp::{ErrorData, RoleServer, ServerHandler};
use serde_json::{Map, Value, from_value, json};
use tokio::sync::watch;

use crate::sdk::connection::start;
use crate::sdk::resume_on_the_harness::story;
use crate::sdk::transports::bind;

const PREFIX: &str = "mcp__server__";

/// Each tool does what its name says.
#[derive(Clone)]
struct Tools(Arc<Mutex<BTreeMap<String, usize>>>);

impl ServerHandler for Tools {
    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        let tools =
            ["read", "bash"].map(|name| json!({"name": name, "inputSchema": {"type": "object"}}));
        Ok(from_value(json!({"tools": tools})).unwrap())
    }

    async fn call_tool(
        &self,
        call: CallToolRequestParams,
        _: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let name = call.name.trim_start_matches(PREFIX);
        let attempt =
            *self.0.lock().unwrap().entry(name.to_owned()).and_modify(|it| *it += 1).or_insert(1);
        let (details, is_error) = match (name, attempt) {
            ("hang_once", 1) => std::future::pending().await,
            ("take_long", 1) => (json!({"outcome": "unknown", "error_code": "in_progress"}), true),
            ("lose_track", _) => (json!({"outcome": "unknown"}), true),
            _ => (json!({"outcome": "executed"}), false),
        };
        let content = json!([
            {"type": "text", "text": format!("{name} ran")},
            {"type": "image", "data": "AAAA", "mimeType": "image/png"},
        ]);
        let result = json!({"content": content, "structuredContent": details, "isError": is_error});
        Ok(from_value::<CallToolResult>(result).unwrap().into())
    }
}

struct Endpoint {
    url: String,
    /// The params of each `tools/call`.
    calls: watch::Receiver<Vec<Value>>,
}

impl Endpoint {
    /// It takes the token `good`, and answers the first call of `fail_once` with a 503.
    async fn start() -> Self {
        let (listener, port) = bind().await;
        let (on_call, calls) = watch::channel(Vec::<Value>::new());
        let gate = move |request: Request, next: Next| {
            let on_call = on_call.clone();
            async move {
                if request.headers()["authorization"] != "Bearer good" {
                    return (StatusCode::UNAUTHORIZED, "Bearer stale-secret").into_response();
                }
                let (head, body) = request.into_parts();
                let body = to_bytes(body, 1 << 20).await.unwrap();
                let message: Value = serde_json::from_slice(&body).unwrap_or_default();
                if message["method"] == "tools/call" {
                    on_call.send_modify(|calls| calls.push(message["params"].clone()));
                    if message["params"]["name"] == "mcp__server__fail_once"
                        && on_call.borrow().len() == 1
                    {
                        return StatusCode::SERVICE_UNAVAILABLE.into_response();
                    }
                }
                next.run(Request::from_parts(head, Body::from(body))).await
            }
        };
        let tools = Tools(Arc::default());
        let sessions = Arc::new(LocalSessionManager::default());
        let service =
            StreamableHttpService::new(move || Ok(tools.clone()), sessions, Default::default());
        let app = Router::new().fallback_service(service).layer(from_fn(gate));
        tokio::spawn(axum::serve(listener, app).into_future());
        Self { url: format!("http://127.0.0.1:{port}/mcp"), calls }
    }

    fn metadata(&self, token: &str) -> BTreeMap<String, String> {
        from_value(json!({"tools_mcp_url": self.url, "tools_mcp_token": token})).unwrap()
    }

    /// It supplies this tool of an MCP server, and has the agent call it.
    fn message(&self, tool: &str, permission: &str) -> UserMessage {
        let name = format!("{PREFIX}{tool}");
        let tools = json!([{"name": name, "description": "d", "input_schema": {}, "permission": permission,
            "mcp_server_name": "server", "tool_name": tool}]);
        let config: AgentTurnConfig = from_value(json!({"mcp_tools": tools})).unwrap();
        UserMessage::from(name).with_config(config).with_metadata(self.metadata("good"))
    }

    fn meta(&self, member: &str) -> Vec<Value> {
        let member = format!("ai.beeos.bma/{member}");
        self.calls.borrow().iter().map(|call| call["_meta"][&member].clone()).collect()
    }
}

async fn call_it(turn: Turn) -> Result<(), AgentError> {
    let tools = turn.supplied_tools().await?;
    let result = match turn.take_open_calls().pop() {
        Some(OpenCall::Own(call)) => tools.run(*call).await?,
        _ => tools.call(&turn.text(), Map::new()).await?,
    };
    let said = format!("{} tools, {} images", tools.list().len(), result.images.len());
    Ok(turn.say(said).await.map(drop)?)
}

fn serve(client: Client) -> Client {
    let declared =
        json!({"enabled": true, "mcp_tools": true, "platform_credentials": ["brain_tools"]});
    client.serve_agent(agent(call_it), from_value::<AgentCapability>(declared).unwrap())
}

#[tokio::test]
async fn a_call_carries_its_approval_and_is_logged_without_its_images() -> Result<()> {
    let endpoint = Endpoint::start().await;
    let mut test = TestSession::start_with(serve).await?;
    test.send(endpoint.message("deploy", "ask")).await?;
    let card = test.allow().await?;
    let turn = test.end_of_turn().await?;
    assert_eq!(turn.event_types()[1..3], ["agent.mcp_tool_use", "agent.mcp_tool_result"]);
    assert_eq!(turn.tool_results(), [Ok("deploy ran".to_owned())]);
    assert_eq!(turn.messages(), ["3 tools, 1 images"]);
    assert!(!format!("{:?}", turn.entries()).contains("AAAA"));
    assert_eq!(endpoint.meta("approval"), [card.interaction_id]);
    assert_eq!(endpoint.meta("tool_use_id"), [card.tool_use_id.unwrap()]);

    test.send(UserMessage::from("bash").with_metadata(endpoint.metadata("good"))).await?;
    test.deny("no").await?;
    assert!(test.end_of_turn().await?.tool_results()[0].is_err());
    assert_eq!(endpoint.calls.borrow().len(), 1);
    Ok(())
}

#[tokio::test]
async fn it_repeats_under_one_key_but_never_after_an_unknown_outcome() -> Result<()> {
    for (tool, attempts) in [("take_long", 2), ("fail_once", 2), ("lose_track", 1)] {
        let endpoint = Endpoint::start().await;
        let mut test = TestSession::start_with(serve).await?;
        let results = test.run_turn(endpoint.message(tool, "allow")).await?.tool_results();
        let keys = endpoint.meta("idempotency_key");
        assert!(keys[0].is_string());
        assert_eq!(keys, vec![keys[0].clone(); attempts], "{tool}");
        match &results[..] {
            [Ok(text)] => assert_eq!(*text, format!("{tool} ran")),
            [Err(text)] => assert!(tool == "lose_track" && text.contains("outcome_unknown")),
            _ => panic!("{results:?}"),
        }
    }
    Ok(())
}

/// Gives a resumed turn this metadata.
struct Renewing(MemoryStore, BTreeMap<String, String>);

impl AgentPlatform for Renewing {
    type Store = MemoryStore;

    fn store(&self) -> &MemoryStore {
        &self.0
    }

    async fn resume_turn(&self, _: &InterruptedTurn) -> Result<Option<Resumption>> {
        Ok(Some(Resumption::new().with_metadata(self.1.clone())))
    }
}

#[tokio::test]
async fn a_resumed_turn_asks_again_under_the_same_key() -> Result<()> {
    let mut endpoint = Endpoint::start().await;
    let harness = Harness::new(Renewing(MemoryStore::new(), endpoint.metadata("good")));
    let run = || {
        let declared = capability().with_mcp_tools(true).with_turn_resume(true);
        tokio::spawn(Client::over(harness.pair("a")).serve_agent(agent(call_it), declared).run())
    };
    let first = run();
    let session = harness.wait_for("a").await?.session("s");
    let mut updates = session.subscribe(0);
    session.send(endpoint.message("hang_once", "allow")).await?;
    endpoint.calls.wait_for(|calls| calls.len() == 1).await.unwrap();
    first.abort();
    run();
    while updates.next().await.unwrap().turn_outcome().is_none() {}
    assert_eq!(story(&session).await, "on:a resumed:a 1 tools, 1 images completed");
    let keys = endpoint.meta("idempotency_key");
    assert_eq!(keys, [keys[0].clone(), keys[0].clone()]);
    Ok(())
}

#[tokio::test]
async fn a_stale_token_is_refreshed_once_and_reaches_no_log() {
    let log = tempfile::NamedTempFile::new().unwrap();
    let subscriber = tracing_subscriber::fmt().with_max_level(tracing::Level::TRACE);
    let _logging =
        tracing::subscriber::set_default(subscriber.with_writer(log.reopen().unwrap()).finish());
    for (new_token, last_event) in [("good", "agent.tool_use"), ("stale-secret", "session.error")] {
        let endpoint = Endpoint::start().await;
        let (mut platform, link) = Platform::with_link();
        tokio::spawn(serve(Client::over(link)).run());
        let (mut peer, _) = platform.register().await;
        let mut params = start("s", "t", "read");
        params["metadata"] = json!(endpoint.metadata("stale-secret"));
        peer.request("turn.start", params).await;
        peer.ack_event().await;
        let refresh = peer.expect("tools_token.refresh").await;
        let new = json!({"tools_mcp_url": endpoint.url, "tools_mcp_token": new_token, "expires_at": "2030-01-01T00:00:00Z"});
        peer.answer(&refresh, new).await;
        let event = peer.ack_event().await;
        assert_eq!(event["event"]["type"], last_event);
        assert!(!event.to_string().contains("stale-secret"));
    }
    let logged = std::fs::read_to_string(log.path()).unwrap();
    assert!(logged.contains("rmcp"));
    assert_eq!(logged.lines().find(|line| line.contains("stale-secret")), None);
}

#[tokio::test(start_paused = true)]
async fn with_half_a_credential_the_tools_are_still_remote_and_none_runs() -> Result<()> {
    let mut test = TestSession::start_with(serve).await?;
    let half = [("tools_mcp_url".to_owned(), "http://127.0.0.1:1/mcp".to_owned())];
    let turn = test.run_turn(UserMessage::from("read").with_metadata(half.into())).await?;
    assert!(turn.error().is_some() && turn.tool_results().is_empty(), "{turn}");
    Ok(())
}
