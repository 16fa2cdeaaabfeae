//! What an agent's author sees.

use std::collections::BTreeMap;
use std::future::pending;

use bma_executor_sdk::executor::{
    AgentError, AgentHandler, EndedTurn, Interaction, OpenedTurn, StopCause, Turn,
};
use bma_executor_sdk::harness::{Record, UserMessage};
use bma_executor_sdk::protocol::types::EvaluatedPermissionType::{Allow, Ask};
use bma_executor_sdk::protocol::types::{
    AgentErrorCode, InteractionCancelReason, InteractionQuestion, JsonRpcErrorCode,
    SessionStatusRunningEvent, TurnOutcome, TurnStartParams,
};
use bma_executor_sdk::testing::{TestSession, Transcript};
use bma_executor_sdk::{BlockText, ErrorKind, Result, text_content};
use bma_tests::{agent, capability};
use serde_json::Map;
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use crate::sdk::seconds;

fn cancel_reasons(turn: &Transcript) -> Vec<InteractionCancelReason> {
    let reasons = turn.entries().iter().filter_map(|entry| match &entry.record {
        Record::InteractionCanceled(cancel) => Some(cancel.reason.clone()),
        _ => None,
    });
    reasons.collect()
}

#[tokio::test(start_paused = true)]
async fn streams_emit_their_text_even_when_dropped_and_nothing_when_empty() -> Result<()> {
    let mut test = TestSession::start(agent(|turn| async move {
        turn.message().finish().await?;
        let mut thought = turn.thinking();
        thought.push("hm");
        thought.finish().await?;
        let mut reply = turn.message();
        reply.push("half a ");
        reply.push("sentence");
        pending().await
    }))
    .await?;
    test.send("go").await?;
    assert!(test.cancel().await?);
    let turn = test.end_of_turn().await?;
    let types =
        ["session.status_running", "agent.thinking", "agent.message", "session.status_idle"];
    assert_eq!(turn.event_types(), types);
    assert_eq!(turn.deltas(), ["hm", "half a ", "sentence"]);
    assert_eq!(turn.messages(), ["half a sentence"]);
    assert_eq!(turn.outcome(), Some(&TurnOutcome::Canceled));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn parallel_tool_calls_each_get_their_own_answer() -> Result<()> {
    async fn run(turn: &Turn, tool: &str) -> Result<()> {
        let call = turn.tool_call(tool, Map::new(), Ask).await?;
        let approval = call.ask().await?;
        match approval.deny_message() {
            None => call.finish(text_content(format!("{tool} ran {}", approval.scope()))).await,
            Some(why) => call.fail(why).await,
        }
    }
    let mut test = TestSession::start(agent(|turn| async move {
        tokio::try_join!(run(&turn, "read"), run(&turn, "write"))?;
        drop(turn.tool_call("forgotten", Map::new(), Allow).await?);
        Ok(())
    }))
    .await?;
    test.send("go").await?;
    let allowed = test.allow().await?;
    test.cut_link(seconds(20)).await;
    test.deny("too risky").await?;
    assert!(allowed.interaction_id.starts_with("appr_"));
    let expected = [
        Ok(format!("{} ran once", allowed.tool_name.unwrap())),
        Err("too risky".to_owned()),
        Err("The call was interrupted, and its outcome is unknown (outcome_unknown).".to_owned()),
    ];
    assert_eq!(test.end_of_turn().await?.tool_results(), expected);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn an_interaction_ends_by_expiry_by_withdrawal_or_by_being_dropped() -> Result<()> {
    let mut test = TestSession::start(agent(|turn| async move {
        let question = || Interaction::question(InteractionQuestion::new("Well?"));
        let expired = turn.request_interaction(question().expires_in(seconds(5))).await?;
        let (withdrawn, ()) =
            tokio::join!(turn.request_interaction(question().with_id("q")), async {
                sleep(seconds(1)).await;
                assert!(turn.cancel_interaction("q", InteractionCancelReason::ResolvedLocally));
            });
        assert!(timeout(seconds(1), turn.request_interaction(question())).await.is_err());
        sleep(seconds(1)).await;
        turn.say(format!("{} {}", expired.outcome, withdrawn?.outcome)).await?;
        Ok(())
    }))
    .await?;
    let turn = test.run_turn("go").await?;
    assert_eq!(turn.messages(), ["expired canceled"]);
    use InteractionCancelReason::{Expired, ResolvedLocally, ToolCanceled};
    assert_eq!(cancel_reasons(&turn), [Expired, ResolvedLocally, ToolCanceled]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_custom_tool_is_answered_once_or_given_up() -> Result<()> {
    let mut test = TestSession::start(agent(|turn| async move {
        let result = turn.request_custom_tool("weather", Map::new()).await?.result().await?;
        let slow = turn.request_custom_tool("slow", Map::new()).await?;
        turn.say(slow.id()).await?;
        assert!(timeout(seconds(5), slow.result()).await.is_err());
        turn.say(result.content.text()).await?;
        Ok(())
    }))
    .await?;
    test.send("go").await?;
    assert_eq!(test.finish_custom_tool("sunny").await?.name, "weather");
    let turn = test.end_of_turn().await?;
    assert_eq!(turn.messages()[1], "sunny");
    assert_eq!(
        turn.tool_results(),
        [Err("The call was interrupted, and its outcome is unknown (outcome_unknown).".to_owned())]
    );
    let late = test.session().finish_custom_tool(&turn.messages()[0], Ok(Vec::new())).await;
    assert_eq!(late.unwrap_err().kind(), ErrorKind::Stale);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn an_input_after_the_queue_has_closed_starts_the_next_turn() -> Result<()> {
    let mut test = TestSession::start(agent(|turn| async move {
        sleep(seconds(1)).await;
        let mut heard = vec![turn.text()];
        while let Some(next) = turn.inputs().next_or_close() {
            heard.push(next.input.text());
        }
        turn.say(heard.join("+")).await?;
        sleep(seconds(3)).await;
        Ok(())
    }))
    .await?;
    assert!(test.send("one").await?.started_turn);
    let two = UserMessage::from("two");
    assert!(!test.send(two.clone()).await?.started_turn);
    test.until_said("one+two").await?;
    assert!(!test.send(two).await?.started_turn, "a repeat adds nothing");
    assert!(test.send("three").await?.started_turn);
    assert_eq!(test.end_of_turn().await?.messages(), ["one+two"]);
    assert_eq!(test.end_of_turn().await?.messages(), ["three"]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn each_way_to_fail_ends_its_own_turn_only() -> Result<()> {
    let failing = agent(|turn| async move {
        match turn.text().as_str() {
            "code" => {
                Err(AgentError::new("slow down").with_code(AgentErrorCode::ModelRateLimitedError))
            }
            "io" => Err(std::io::Error::other("disk"))?,
            "panic" => panic!("as asked"),
            "large" => Ok(turn.say("x".repeat(2000)).await.map(drop)?),
            "status" => Ok(turn.emit(SessionStatusRunningEvent::new()).await.map(drop)?),
            "hang" => pending().await,
            _ => Ok(()),
        }
    });
    let mut test = TestSession::start_with(|client| {
        client.serve_agent(failing, capability()).max_event_bytes(1000)
    })
    .await?;
    for (input, code, text) in [
        ("code", "model_rate_limited_error", "slow down"),
        ("io", "agent_error", "disk"),
        ("panic", "agent_error", "panicked"),
        ("large", "agent_error", "the limit is 1000"),
        ("status", "agent_error", "status events"),
        ("hang", "timeout", "deadline"),
    ] {
        let turn = test.run_turn(UserMessage::from(input).with_deadline(seconds(9))).await?;
        let error = turn.error().unwrap();
        assert_eq!((error.type_.as_str(), turn.outcome()), (code, Some(&TurnOutcome::Failed)));
        assert!(error.message.as_ref().unwrap().contains(text), "{turn}");
    }
    assert_eq!(test.run_turn("fine").await?.outcome(), Some(&TurnOutcome::Completed));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_grace_period_lets_a_cancelled_turn_finish_and_a_kept_handle_is_dead() -> Result<()> {
    let (keep, mut kept) = mpsc::unbounded_channel();
    let tidy = agent(move |turn| {
        keep.send(turn.clone()).unwrap();
        async move {
            assert_eq!(turn.stopped().await, StopCause::Canceled);
            sleep(seconds(1)).await;
            turn.say("cleaned up").await?;
            pending().await
        }
    });
    let mut test = TestSession::start_with(|client| {
        client.serve_agent(tidy, capability()).cancel_grace(seconds(2))
    })
    .await?;
    test.send("go").await?;
    test.cancel().await?;
    assert_eq!(test.end_of_turn().await?.messages(), ["cleaned up"]);
    let old = kept.recv().await.unwrap();
    assert_eq!(old.say("late").await.unwrap_err().kind(), ErrorKind::TurnOver);
    assert_eq!(old.flush().await.unwrap_err().kind(), ErrorKind::TurnOver);
    assert!(old.inputs().next().await.is_none());
    Ok(())
}

struct Hooked(mpsc::UnboundedSender<String>);

impl AgentHandler for Hooked {
    async fn open_turn(&self, params: &TurnStartParams) -> Result<OpenedTurn, AgentError> {
        match params.input.text().as_str() {
            "refuse" => Err(AgentError::protocol(JsonRpcErrorCode::FORBIDDEN, "no")),
            _ => Ok(OpenedTurn::new().with_state(params.executor_session_ref.is_some())),
        }
    }

    async fn run_turn(&self, turn: Turn) -> Result<(), AgentError> {
        assert_eq!(turn.take_state::<u8>(), None);
        turn.say(format!("has a ref: {}", turn.take_state::<bool>().unwrap())).await?;
        sleep(seconds(1)).await;
        Ok(())
    }

    async fn turn_ended(&self, ended: EndedTurn) {
        self.0
            .send(format!("{} with {} unread", ended.outcome, ended.unread_inputs.len()))
            .unwrap();
    }

    async fn close_session(&self, _: &str, reason: &str) -> Result<(), AgentError> {
        self.0.send(format!("close: {reason}")).unwrap();
        if reason == "fail" { Err("not now".into()) } else { Ok(()) }
    }
}

#[tokio::test(start_paused = true)]
async fn the_hooks_see_a_conversation_from_its_opening_to_its_close() -> Result<()> {
    let (told, mut heard) = mpsc::unbounded_channel();
    let mut test = TestSession::start(Hooked(told)).await?;
    assert_eq!(test.send("refuse").await.unwrap_err().code(), Some(JsonRpcErrorCode::FORBIDDEN));
    test.send("first").await?;
    test.send("unread, so the state is asked for again").await?;
    assert_eq!(test.end_of_turn().await?.messages(), ["has a ref: false", "has a ref: true"]);
    assert!(test.session().close("fail").await.is_err());
    assert!(!test.send("second").await?.lost_context);
    assert_eq!(test.end_of_turn().await?.messages(), ["has a ref: true"]);
    assert!(test.session().close("done").await?);
    assert_eq!(test.run_turn("anew").await?.messages(), ["has a ref: false"]);
    let heard: Vec<_> = std::iter::from_fn(|| heard.try_recv().ok()).take(4).collect();
    assert_eq!(
        heard,
        ["completed with 0 unread", "close: fail", "completed with 0 unread", "close: done"]
    );
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn model_credentials_survive_a_harness_that_issues_none() -> Result<()> {
    let mut test = TestSession::start(agent(|turn| async move {
        let credentials = turn.model_credentials().await;
        assert!(!format!("{credentials:?} {turn:?} {:?}", turn.params()).contains("old-token"));
        turn.say(credentials.as_ref().map_or("none", |credentials| credentials.token())).await?;
        Ok(())
    }))
    .await?;
    assert_eq!(test.run_turn("go").await?.messages(), ["none"]);
    let metadata = [
        ("model_base_url", "http://127.0.0.1/v1"),
        ("model_token", "old-token"),
        ("model_token_expires_at", "2001-01-01T00:00:00Z"),
    ];
    let metadata = BTreeMap::from(metadata.map(|(key, value)| (key.to_owned(), value.to_owned())));
    let turn = test.run_turn(UserMessage::from("go").with_metadata(metadata)).await?;
    assert_eq!(turn.messages(), ["old-token"]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn an_outage_longer_than_the_lease_fails_the_turn_and_the_session_goes_on() -> Result<()> {
    let mut test = TestSession::start(agent(|turn| async move {
        if turn.text() == "wait" {
            turn.tool_call("bash", Map::new(), Ask).await?.ask().await?;
        }
        Ok(())
    }))
    .await?;
    test.send("wait").await?;
    test.interaction().await?;
    test.cut_link(seconds(90)).await;
    let turn = test.end_of_turn().await?;
    assert_eq!(turn.error().unwrap().type_, "agent_unavailable");
    assert_eq!(cancel_reasons(&turn), [InteractionCancelReason::TurnCanceled]);
    assert!(test.send("again").await?.lost_context);
    assert_eq!(test.end_of_turn().await?.outcome(), Some(&TurnOutcome::Completed));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn each_unread_input_gets_a_run_until_one_fails() -> Result<()> {
    let (told, mut heard) = mpsc::unbounded_channel();
    let mut test = TestSession::start(Hooked(told)).await?;
    for text in ["one", "two", "refuse", "four"] {
        test.send(text).await?;
    }
    assert_eq!(test.end_of_turn().await?.messages().len(), 2);
    assert_eq!(heard.recv().await.unwrap(), "failed with 2 unread");

    let mut test = TestSession::start(agent(|turn| async move {
        sleep(seconds(4)).await;
        Ok(turn.say(turn.text()).await.map(drop)?)
    }))
    .await?;
    test.send(UserMessage::from("one").with_deadline(seconds(10))).await?;
    test.send("two").await?;
    test.send("past the deadline of the turn").await?;
    let turn = test.end_of_turn().await?;
    assert_eq!(turn.messages(), ["one", "two"]);
    assert_eq!(turn.error().unwrap().type_, "timeout");
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn asking_again_asks_anew_and_an_id_serves_once_in_each_turn() -> Result<()> {
    let mut test = TestSession::start(agent(|turn| async move {
        let call = turn.tool_call("bash", Map::new(), Ask).await?;
        let answers = [call.ask().await?.is_allowed(), call.ask().await?.is_allowed()];
        let question = Interaction::question(InteractionQuestion::new("Well?")).with_id("q");
        turn.request_interaction(question.clone()).await?;
        let repeated = turn.request_interaction(question).await.unwrap_err().kind();
        Ok(turn.say(format!("{answers:?} {repeated:?}")).await.map(drop)?)
    }))
    .await?;
    for _ in 0..2 {
        test.send("go").await?;
        test.deny("not yet").await?;
        test.allow().await?;
        test.answer(&["yes"]).await?;
        assert_eq!(test.end_of_turn().await?.messages(), ["[false, true] Invalid"]);
    }
    Ok(())
}
