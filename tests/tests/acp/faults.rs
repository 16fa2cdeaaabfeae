//! Agents that misbehave, and what the bridge does unasked.

use std::path::Path;

use bma_executor_sdk::Result;
use bma_executor_sdk::harness::UserMessage;
use bma_executor_sdk::protocol::types::AgentTurnConfig;
use serde_json::{Value, json};

use super::rig::{Rig, in_time};

/// A step that has the agent send this update.
pub(super) fn update(update: Value) -> String {
    format!(
        "raw {}",
        json!({"jsonrpc": "2.0", "method": "session/update", "params": {"sessionId": "SESSION", "update": update}})
    )
}

#[tokio::test]
async fn an_update_that_cannot_be_read_fails_its_turn_and_no_other() {
    let mut rig = Rig::new().await;
    let _bridge = rig.start(&[], false).await;
    let whole =
        update(json!({"sessionUpdate": "tool_call", "toolCallId": "c", "rawInput": "INPUT"}));
    for input in ["NaN".to_owned(), "[".repeat(200) + &"]".repeat(200)] {
        let events = rig.say(whole.replace(r#""INPUT""#, &input)).await.concat();
        assert!(events.contains("agent_protocol_error"), "{events}");
        assert!(rig.say("fine").await.concat().contains("fine"));
    }
}

#[tokio::test]
async fn a_system_prompt_that_changed_during_a_restart_is_sent() {
    let mut rig = Rig::new().await;
    let with = |system: &str| {
        UserMessage::from("blocks").with_config(AgentTurnConfig::new().with_system(system))
    };
    let mut bridge = rig.start(&[], true).await;
    rig.say(with("Be brief.")).await;
    bridge.kill().await.unwrap();
    let _bridge = rig.start(&[], true).await;
    assert!(rig.say(with("Be kind.")).await.concat().contains("Be kind."));
    assert!(!rig.say(with("Be kind.")).await.concat().contains("Be kind."));
}

#[tokio::test]
async fn there_is_an_outbox_unless_it_is_turned_off() -> Result<()> {
    for (flags, expected) in [(&[][..], 1), (&["--no-outbox"], 0)] {
        let rig = Rig::new().await;
        let _bridge = rig.start(flags, false).await;
        let folders =
            rig.folder.path().join("state/bma-acp").read_dir().into_iter().flatten().flatten();
        assert_eq!(
            folders.filter(|folder| folder.path().join("outbox.sqlite").exists()).count(),
            expected
        );
    }
    Ok(())
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_tool_in_another_group_ends_with_a_killed_bridge() {
    let mut rig = Rig::new().await;
    let mut bridge = rig.start(&[], false).await;
    let pid: u32 = rig.say("daemon").await.iter().find_map(|event| event.parse().ok()).unwrap();
    let is_alive = || Path::new(&format!("/proc/{pid}")).exists();
    assert!(is_alive());
    bridge.kill().await.unwrap();
    in_time(async {
        while is_alive() {
            tokio::task::yield_now().await
        }
    })
    .await;
}

#[tokio::test]
async fn a_mode_that_changed_between_prompts_is_set_back() -> Result<()> {
    let mut rig = Rig::new().await;
    let _bridge = rig.start(&[], false).await;
    let asking = |text| {
        UserMessage::from(text).with_config(AgentTurnConfig::new().with_permission_mode("asking"))
    };
    let id = rig.say(asking("id")).await.remove(0);
    assert_eq!(rig.say(asking("options")).await[0], "{}");

    let change =
        update(json!({"sessionUpdate": "current_mode_update", "currentModeId": "trusting"}));
    let other = rig.harness.executor("e").session("other");
    let mut updates = other.subscribe(0);
    other.send(change.replace("SESSION", &id)).await?;
    while in_time(updates.next())
        .await
        .unwrap()
        .entry()
        .is_none_or(|it| it.turn_outcome().is_none())
    {}
    assert_eq!(rig.say(asking("options")).await[0], r#"{"mode": "asking"}"#);
    Ok(())
}

#[tokio::test]
async fn a_session_from_before_a_restart_is_deleted_in_the_agent_too() -> Result<()> {
    let mut rig = Rig::new().await;
    let mut bridge = rig.start(&[], true).await;
    let id = rig.say("id").await.remove(0);
    let agents_file = rig.folder.path().join(id);
    assert!(agents_file.exists());
    bridge.kill().await.unwrap();
    let _bridge = rig.start(&[], true).await;
    rig.session.delete().await?;
    in_time(async {
        while agents_file.exists() {
            tokio::task::yield_now().await
        }
    })
    .await;
    Ok(())
}

/// Linux gives the files in /proc of a process that is closed to its own user to root.
#[cfg(target_os = "linux")]
#[tokio::test]
async fn the_environment_of_the_bridge_is_closed_to_the_agent() {
    use std::os::unix::fs::MetadataExt;

    let folder = tempfile::tempdir().unwrap();
    let mut command = super::rig::bridge();
    if rustix::process::getegid().is_root() {
        command.gid(1);
    }
    command.current_dir(&folder).args(["--check", "--", "sh", "-c", "touch started; cat >input"]);
    let bridge = command.spawn().unwrap();
    let started = folder.path().join("started");
    in_time(async {
        while !started.exists() {
            tokio::task::yield_now().await
        }
    })
    .await;
    let file = std::fs::metadata(format!("/proc/{}/environ", bridge.id().unwrap())).unwrap();
    assert_eq!((file.uid(), file.gid()), (0, 0));
}
