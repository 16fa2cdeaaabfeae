//! Files, tools and usage, on their whole way.

use bma_executor_sdk::harness::UserMessage;
use bma_executor_sdk::protocol::types::{AgentTurnConfig, CustomToolDefinition};
use bma_executor_sdk::{Result, Tokens, text_content};
use serde_json::{Map, Value, json};

use super::rig::{Rig, in_time};

#[tokio::test]
async fn files_go_as_blocks_or_links_and_leave_with_the_session() -> Result<()> {
    let mut rig = Rig::new().await;
    let _bridge = rig.start(&[], true).await;
    let message = UserMessage::from("blocks").with_file("p.png", "image/png", b"png").with_file(
        "../a b.txt",
        "text/plain",
        b"plums",
    );
    let (_, events) = rig.exchange(message).await?;
    let blocks: Value =
        serde_json::from_str(events.iter().find(|event| event.starts_with('[')).unwrap()).unwrap();
    assert_eq!(blocks[1], json!({"type": "image", "mimeType": "image/png", "data": "cG5n"}));
    let file = url::Url::parse(blocks[2]["uri"].as_str().unwrap()).unwrap().to_file_path().unwrap();
    assert_eq!(std::fs::read(&file).unwrap(), b"plums");

    let entries = || rig.folder.path().read_dir().unwrap().count();
    let with_the_agents_file = entries();
    rig.session.delete().await?;
    in_time(async {
        while file.exists() {
            tokio::task::yield_now().await
        }
    })
    .await;
    assert_eq!(entries(), with_the_agents_file - 1);
    Ok(())
}

#[tokio::test]
async fn a_custom_tool_is_an_mcp_tool_also_when_it_comes_in_a_later_turn() -> Result<()> {
    let mut rig = Rig::new().await;
    let _bridge = rig.start(&[], true).await;
    rig.say("hello").await;
    let config = AgentTurnConfig::new().with_custom_tools(vec![CustomToolDefinition::new(
        "Finds it",
        Map::new(),
        "lookup",
    )]);
    rig.session.send(UserMessage::from("mcp lookup").with_config(config)).await?;
    let (id, call) = in_time(async {
        loop {
            if let Some(call) = rig.session.pending().await.unwrap().custom_tools.pop() {
                return call;
            }
            tokio::task::yield_now().await;
        }
    })
    .await;
    assert_eq!(call.name, "lookup");
    rig.session.finish_custom_tool(&id, Ok(text_content("seven plums"))).await?;
    assert!(rig.events().await.concat().contains(r#""text":"seven plums""#));
    assert!(rig.say("mcp lookup").await.concat().contains(r#""isError":true"#));
    Ok(())
}

#[tokio::test]
async fn usage_is_summed_under_the_model() -> Result<()> {
    let mut rig = Rig::new().await;
    let _bridge = rig.start(&[], false).await;
    let usage = json!({"usage": {"inputTokens": 10, "outputTokens": 2}});
    let step = super::faults::update(
        json!({"sessionUpdate": "agent_message_chunk", "content": {"type": "text", "text": ""}, "_meta": usage}),
    );
    rig.say(format!("{step}; {step}")).await;
    let usage = rig.session.usage().await?;
    assert_eq!(Vec::from_iter(usage.by_model()), [("small", Tokens::new(20, 4))]);
    Ok(())
}

#[tokio::test]
async fn a_skill_goes_before_the_prompt() {
    let mut rig = Rig::new().await;
    let _bridge = rig.start(&[], false).await;
    let digest = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
    let skill = json!({"skill_id": "skl_k", "revision_id": "skr_1", "name": "Letters", "body": "abc", "body_sha256": digest});
    let config = serde_json::from_value(json!({"input_skills": [skill]})).unwrap();
    let events = rig.say(UserMessage::from("recall").with_config(config)).await;
    assert_eq!(events[0], "Follow the skill \"Letters\" for this message:\nabc\nrecall");
}
