//! Crashes, hangs, logins and restarts, of the agent and of the bridge.

use std::time::Duration;

use bma_executor_sdk::Result;
use tokio::process::Command;

use crate::acp::rig::{AGENT, Rig, bridge, in_time};

async fn until_gone(pid: &str) {
    let is_alive = || {
        std::fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z"))
    };
    in_time(async {
        while is_alive() {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    })
    .await;
}

#[tokio::test]
async fn a_conversation_is_loaded_or_told_again_after_a_crash_and_a_kill() -> Result<()> {
    for can_load in [true, false] {
        let mut rig = Rig::new().await;
        let mut first = rig.start(&[], can_load).await;
        rig.say("plums").await;
        assert_eq!(
            rig.say("crash").await,
            ["agent_unavailable: the agent has ended (exit status: 3)", "failed"]
        );
        assert_eq!(rig.say("pears").await, ["pears", "completed"]);
        first.start_kill().unwrap();
        let log = String::from_utf8(first.wait_with_output().await.unwrap().stderr).unwrap();
        assert!(log.contains("agent: for the log alone") && !log.contains("hunter2"), "{log}");

        let _second = rig.start(&[], can_load).await;
        let (sent, events) = rig.exchange("recall").await?;
        assert_eq!((sent.lost_context, sent.rebuilt_context, events.len()), (false, !can_load, 2));
        let expected = if can_load {
            "plums|crash|pears|recall"
        } else {
            r#"{"user":"plums"}
{"you":"plums"}
{"user":"crash"}
{"user":"pears"}"#
        };
        assert!(events[0].contains(expected), "{events:?}");

        rig.session.close("done").await?;
        assert_eq!(rig.say("recall").await[0], "recall");
    }
    Ok(())
}

#[tokio::test]
async fn an_agent_that_needs_a_login_or_ignores_a_cancel_is_started_again() -> Result<()> {
    let mut rig = Rig::new().await;
    let _bridge = rig.start(&[], true).await;
    let marker = rig.folder.path().join("signed-out");
    let first = rig.say("pid").await.remove(0);
    std::fs::write(&marker, "").unwrap();
    for _ in 0..2 {
        assert!(rig.say("hi").await[0].starts_with("agent_auth_required: the agent needs a login"));
    }
    std::fs::remove_file(marker).unwrap();

    let second = rig.begin("stick").await;
    rig.session.cancel().await?;
    let events = rig.events().await;
    assert!(
        events[1].contains("did not end a cancelled prompt") && events[2] == "canceled",
        "{events:?}"
    );
    assert_eq!(rig.say("recall").await[0], "pid|pid; stick|recall");
    tokio::join!(until_gone(&first), until_gone(&second));
    Ok(())
}

#[tokio::test]
async fn no_agent_outlives_the_bridge() {
    for (signal, step) in [("KILL", "stick"), ("TERM", "hang"), ("INT", "hang")] {
        let mut rig = Rig::new().await;
        let mut child = rig.start(&[], false).await;
        let agent = rig.begin(step).await;
        let kill = format!("kill -s {signal} {}", child.id().unwrap());
        assert!(Command::new("sh").args(["-c", &kill]).status().await.unwrap().success());
        assert_eq!(in_time(child.wait()).await.unwrap().success(), signal != "KILL");
        until_gone(&agent).await;
        if signal != "KILL" {
            assert_eq!(rig.events().await, [&agent, "canceled"]);
        }
    }
}

#[tokio::test]
async fn check_prints_what_the_agent_supports_or_why_it_cannot() {
    let check = async |words: &[&str]| {
        let output = in_time(bridge().arg("--check").args(words).output()).await.unwrap();
        (
            output.status.code().unwrap(),
            String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
        )
    };
    for (words, status, expected) in [
        (&["--", AGENT][..], 0, "asking (default), trusting (needs --allow-mode)"),
        (&["--allow-mode", "trusting", "--", AGENT], 0, "asking (default), trusting\n"),
        (&["--", "no-such-agent; echo"], 1, "cannot start no-such-agent; echo"),
        (&["--", "false"], 1, "the agent has ended (exit status: 1)"),
        (&["--dir", "/no/such", "--", AGENT], 1, "--dir /no/such"),
        (&[], 2, "<COMMAND>"),
    ] {
        let (code, printed) = check(words).await;
        assert!(code == status && printed.contains(expected), "{words:?}: {code} {printed}");
    }
}
