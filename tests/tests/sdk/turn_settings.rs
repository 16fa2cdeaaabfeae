//! A turn's skills, model and tool policy.

use bma_executor_sdk::executor::{AgentError, Client, Turn};
use bma_executor_sdk::harness::UserMessage;
use bma_executor_sdk::protocol::types::EvaluatedPermissionType::{Allow, Ask, Deny};
use bma_executor_sdk::protocol::types::{AgentCapability, AgentModel};
use bma_executor_sdk::testing::TestSession;
use bma_executor_sdk::{Result, text_content};
use bma_tests::{Platform, RawPeer, agent, capability};
use serde_json::{Map, Value, json};

use crate::sdk::connection::start;

const DIGEST_OF_ABC: &str = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";

async fn name_the_skills(turn: Turn) -> Result<(), AgentError> {
    for skill in turn.skills() {
        turn.say(format!("{}: {}", skill.name, skill.body)).await?;
    }
    Ok(())
}

async fn answer_to(declared: AgentCapability, config: Value) -> (Value, RawPeer) {
    let (mut platform, link) = Platform::with_link();
    tokio::spawn(Client::over(link).serve_agent(agent(name_the_skills), declared).run());
    let (mut peer, _) = platform.register().await;
    let mut params = start("s", "t", "go");
    params["config"] = config;
    (peer.call("turn.start", params).await, peer)
}

fn skill(id: &str, body: &str) -> Value {
    json!({"skill_id": format!("skl_{id}"), "revision_id": "skr_1", "name": "Letters", "body": body, "body_sha256": DIGEST_OF_ABC})
}

#[tokio::test(start_paused = true)]
async fn skills_are_checked_receipted_and_handed_over() {
    let declared = || capability().with_input_skills(true);
    let good = json!({"input_skills": [skill("k", "abc")]});
    let (answer, mut peer) = answer_to(declared(), good.clone()).await;
    let receipt = &answer["result"]["effective"]["input_skill_receipt"];
    assert_eq!(receipt["input_id"], "t", "{answer}");
    assert!(receipt.to_string().contains(DIGEST_OF_ABC));
    peer.ack_event().await;
    assert_eq!(peer.ack_event().await["event"]["content"][0]["text"], "Letters: abc");

    let too_many: Vec<_> = (0..11).map(|number| skill(&format!("k{number}"), "abc")).collect();
    for skills in [vec![skill("k", "abd")], vec![skill("k", "abc"); 2], too_many] {
        let (answer, _) = answer_to(declared(), json!({"input_skills": skills})).await;
        assert_eq!(answer["error"]["code"], -32602, "{answer}");
    }
    assert_eq!(answer_to(capability(), good).await.0["error"]["code"], -32012);
}

#[tokio::test(start_paused = true)]
async fn a_model_or_a_thinking_level_that_was_not_declared_is_refused() {
    let models = vec![
        AgentModel::new("deep").with_thinking_levels(vec!["high".to_owned()]),
        AgentModel::new("quick").with_thinking_levels(vec!["low".to_owned()]),
    ];
    let cases = [
        (json!({"model": "deep", "thinking_level": "high"}), true),
        (json!({"model": "quick"}), true),
        (json!({"model": "other"}), false),
        (json!({"model": "quick", "thinking_level": "high"}), false),
        (json!({"thinking_level": "extreme"}), false),
    ];
    for (config, is_taken) in cases {
        let (answer, _) = answer_to(capability().with_models(models.clone()), config).await;
        assert_eq!(answer["error"]["code"], if is_taken { json!(null) } else { json!(-32602) });
    }
}

#[tokio::test(start_paused = true)]
async fn the_policy_overrides_an_agents_allow_and_ask_but_not_its_deny() -> Result<()> {
    async fn try_tools(turn: Turn) -> Result<(), AgentError> {
        for (name, own) in [("barred", Allow), ("freed", Ask), ("asked", Allow), ("kept", Deny)] {
            let call = turn.tool_call(name, Map::new(), own).await;
            let effect = async { Ok::<_, String>(text_content(format!("{name} ran"))) };
            if let Ok(call) = call {
                let _ = call.run(effect).await;
            }
        }
        Ok(())
    }
    let with_policy = |policy: &str| {
        UserMessage::from("go")
            .with_metadata([("tool_policy".to_owned(), policy.to_owned())].into())
    };
    let mut test = TestSession::start(agent(try_tools)).await?;
    let policy = r#"{"barred": "deny", "freed": "allow", "asked": "ask", "kept": "allow"}"#;
    test.send(with_policy(policy)).await?;
    assert_eq!(test.allow().await?.tool_name.as_deref(), Some("asked"));
    let results = test.end_of_turn().await?.tool_results();
    let ran: Vec<_> = results.iter().map(|result| result.as_deref().ok()).collect();
    assert_eq!(ran, [None, Some("freed ran"), Some("asked ran"), None]);

    let error = test.send(with_policy(r#"{"bash": "never"}"#)).await.unwrap_err();
    assert!(error.to_string().contains("tool_policy"), "{error}");
    Ok(())
}
