//! The contract's bounds are checked on what is sent, and not on what is received.

use bma_executor_sdk::executor::Client;
use bma_executor_sdk::harness::Harness;
use bma_executor_sdk::harness::store::MemoryStore;
use bma_executor_sdk::protocol::methods::SessionHistory;
use bma_executor_sdk::protocol::types::{
    AgentInputBlock, AgentTurnConfig, CustomToolDefinition, SessionHistoryParams,
};
use bma_executor_sdk::tools::TypedTool;
use bma_executor_sdk::{ErrorKind, Result};
use bma_tests::{Platform, capability};
use serde_json::json;

use crate::sdk::connection::start;
use crate::sdk::truth::{Doer, Rig, story};

#[tokio::test(start_paused = true)]
async fn a_bad_value_fails_at_the_call_and_is_named_with_its_bound() -> Result<()> {
    let harness = Harness::new(MemoryStore::new());
    let client = Client::over(harness.pair("a")).serve_agent(Doer::default(), capability());
    let handle = client.handle();
    tokio::spawn(client.run());
    let session = harness.wait_for("a").await?.session("s");
    let of_the_harness = session.send(Vec::<AgentInputBlock>::new()).await.unwrap_err();
    let of_the_executor = handle
        .call::<SessionHistory>(SessionHistoryParams::new("s", "t").with_limit(501))
        .await
        .unwrap_err();
    for (error, words) in [
        (of_the_harness, "`input` must have at least 1 item"),
        (of_the_executor, "`limit` must be at most 500"),
    ] {
        assert!(error.kind() == ErrorKind::Invalid && error.to_string().contains(words), "{error}");
    }
    assert_eq!((session.owner().await?, harness.stats().await.refusals), (None, 0));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_value_past_its_bound_is_still_read() {
    let (mut platform, link) = Platform::with_link();
    tokio::spawn(Client::over(link).serve_agent(Doer::default(), capability()).run());
    let (mut peer, _) = platform.register().await;
    let mut params = start("s", "t", "go");
    params["deadline_ms"] = json!(-1);
    let typed: bma_executor_sdk::protocol::types::TurnStartParams =
        serde_json::from_value(params.clone()).unwrap();
    assert_eq!(typed.validate().unwrap_err().member(), "deadline_ms");
    assert_eq!(peer.call("turn.start", params).await["result"]["accepted"], true);
}

/// Finds an order.
#[derive(Debug, PartialEq, serde::Deserialize, schemars::JsonSchema)]
struct Look {
    /// As on the receipt.
    number: Option<u32>,
    shop: Option<Shop>,
}

#[derive(Debug, PartialEq, serde::Deserialize, schemars::JsonSchema)]
enum Shop {
    North,
    South,
}

impl TypedTool for Look {
    const NAME: &str = "look";
}

#[tokio::test(start_paused = true)]
async fn one_type_declares_a_custom_tool_and_reads_its_calls() -> Result<()> {
    let definition: CustomToolDefinition = Look::definition();
    let schema = json!(definition.input_schema);
    assert_eq!(
        (&*definition.description, &schema["properties"]["number"]["description"]),
        ("Finds an order.", &json!("As on the receipt."))
    );
    assert!(!schema.to_string().contains('$'), "{schema}");

    let rig = Rig::new().await;
    let config = AgentTurnConfig::new().with_custom_tools(vec![definition]);
    rig.send(bma_executor_sdk::harness::UserMessage::from("look up").with_config(config)).await?;
    let (id, call) = rig.session.pending().await?.custom_tools.remove(0);
    assert_eq!(
        (&*call.name, Look::parse(&call.input)?),
        (Look::NAME, Look { number: None, shop: None })
    );
    rig.session.finish_custom_tool(&id, Ok(Vec::new())).await?;
    assert_eq!(story(&rig.session).await.last().unwrap(), "completed");

    let error = Look::parse(json!({"shop": "East"}).as_object().unwrap()).unwrap_err();
    assert!(error.to_string().contains("expected `North` or `South`"), "{error}");
    Ok(())
}
