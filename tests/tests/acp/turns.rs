//! What a prompt's updates, questions and endings become.

use bma_executor_sdk::Result;
use bma_executor_sdk::harness::UserMessage;
use bma_executor_sdk::protocol::types::{AgentTurnConfig, InteractionScope};

use crate::acp::rig::Rig;

#[tokio::test]
async fn text_thoughts_plans_and_calls_are_stored_in_order_through_noise() {
    let mut rig = Rig::new().await;
    let _bridge = rig.start(&[], false).await;
    let events =
        rig.say("think hm; one two; noise; plan go; plan go; unfinished; three; env BMA").await;
    let expected = [
        "(hm)",
        "one two",
        "([ ] go)",
        r#"allow read {"input":7}"#,
        "three[]",
        "! The agent reported no result.",
        "completed",
    ];
    assert_eq!(events, expected);

    let flood = rig.say("flood 300").await;
    assert_eq!((flood.len(), flood.concat().matches('x').count()), (20, 300 << 16));
}

#[tokio::test]
async fn an_answer_picks_its_option_and_later_messages_follow() -> Result<()> {
    let mut rig = Rig::new().await;
    let _bridge = rig.start(&[], false).await;
    let asked = rig.say("tool ls").await;
    assert_eq!(asked[0], r#"ask shell {"command":"ls"}"#);
    assert_eq!(
        rig.session.pending().await?.interactions[0].scopes,
        Some(vec![InteractionScope::Once])
    );
    assert!(!rig.session.send("second").await?.started_turn);
    rig.session.allow(&asked[1], InteractionScope::Once).await?;
    assert_eq!(rig.events().await, ["= allow_once", "second", "completed"]);

    // It is logged as running before it asks.
    let asked = rig.say("slow-tool rm").await;
    assert!(
        asked[0] == r#"allow shell {"title":"shell"}"#
            && asked[1].starts_with('!')
            && asked[2].starts_with("ask shell"),
        "{asked:?}"
    );
    rig.session.deny(&asked[3], "no").await?;
    assert_eq!(rig.events().await, ["! reject_once", "completed"]);

    rig.begin("hang").await;
    let policy = [("tool_policy".to_owned(), r#"{"shell": "deny"}"#.to_owned())].into();
    rig.session.cancel().await?;
    assert_eq!(rig.events().await[1..], ["canceled"]);
    let events = rig.say(UserMessage::from("tool rm").with_metadata(policy)).await;
    assert_eq!(events, [r#"deny shell {"command":"rm"}"#, "! reject_once", "completed"]);

    rig.say("tool ls").await;
    rig.session.cancel().await?;
    assert_eq!(rig.events().await, ["! cancelled", "canceled"]);
    Ok(())
}

#[tokio::test]
async fn each_ending_has_its_code() {
    let mut rig = Rig::new().await;
    let _bridge = rig.start(&[], false).await;
    for (reason, code) in [
        ("max_tokens", "output_limit_reached"),
        ("refusal", "agent_error"),
        ("cancelled", "agent_error"),
        ("some_day", "agent_protocol_error"),
    ] {
        let events = rig.say(format!("stop {reason}")).await;
        assert!(events[0].starts_with(code) && events[1] == "failed", "{events:?}");
    }
}

#[tokio::test]
async fn settings_are_applied_again_after_a_crash_and_what_does_not_map_is_refused() {
    let mut rig = Rig::new().await;
    let _bridge = rig.start(&[], true).await;
    let config = AgentTurnConfig::new;
    std::os::unix::fs::symlink("/", rig.folder.path().join("link")).unwrap();

    for (config, code) in [
        (config().with_cwd(".."), -32001),
        (config().with_cwd("link"), -32001),
        (config().with_cwd("missing"), -32001),
        (config().with_model("huge"), -32602),
        (config().with_thinking_level("high"), -32602),
        (config().with_permission_mode("trusting"), -32602),
        (config().with_harness("other"), -32012),
    ] {
        let refusal =
            rig.exchange(UserMessage::from("hi").with_config(config.clone())).await.unwrap_err();
        assert_eq!(refusal.code().map(|it| it.get()), Some(code), "{config:?}");
    }
    let wishes =
        config().with_model("large").with_permission_mode("asking").with_system("Be brief.");
    assert_eq!(
        rig.say(UserMessage::from("recall").with_config(wishes)).await[0],
        "Be brief.\nrecall"
    );
    rig.say("crash").await;
    assert_eq!(rig.say("options").await[0], r#"{"model": "large"}"#);
    let declared = rig.harness.executor("e").agent_capability().unwrap();
    assert_eq!(
        (declared.models.unwrap().len(), declared.permission_modes.unwrap()),
        (2, vec!["asking".into()])
    );
}
