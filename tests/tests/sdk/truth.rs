//! The log and the history agree with what happened, whatever is lost on the way.

use std::sync::{Arc, Mutex};

use bma_executor_sdk::executor::{AgentError, AgentHandler, Client, HistoryItem, Turn};
use bma_executor_sdk::harness::store::MemoryStore;
use bma_executor_sdk::harness::{Harness, Record, Session, UserMessage};
use bma_executor_sdk::protocol::types::EvaluatedPermissionType::Ask;
use bma_executor_sdk::protocol::types::{AgentEvent, InteractionScope};
use bma_executor_sdk::{BlockText, ErrorKind, Result, text_content};
use bma_tests::{Network, RawPeer, capability, log_of};
use serde_json::{Map, json};
use tokio::task::JoinHandle;
use tokio::time::sleep;

use crate::sdk::guards::{event, harness_with, open_turn};
use crate::sdk::seconds;

/// Does what the message says, and notes each thing that it does.
#[derive(Clone, Default)]
pub(crate) struct Doer(Arc<Mutex<Vec<String>>>);

impl Doer {
    pub(crate) fn take_done(&self) -> Vec<String> {
        std::mem::take(&mut self.0.lock().unwrap())
    }

    fn note(&self, what: impl Into<String>) {
        self.0.lock().unwrap().push(what.into());
    }
}

impl AgentHandler for Doer {
    async fn run_turn(&self, turn: Turn) -> Result<(), AgentError> {
        match turn.text().as_str() {
            "deploy" => {
                let call = turn.tool_call("deploy", Map::new(), Ask).await?;
                if call.ask().await?.is_allowed() {
                    self.note("deployed");
                    call.finish(text_content("deployed")).await?;
                } else {
                    call.fail("denied").await?;
                }
            }
            "look up" => {
                let result = turn.request_custom_tool("look", Map::new()).await?.result().await?;
                turn.say(result.content.text()).await?;
            }
            "echo" => {
                let next = turn.inputs().next().await.ok_or("no input came")?;
                self.note(next.input.text());
                turn.say(next.input.text()).await?;
            }
            "recall" => {
                for item in turn.history().await? {
                    self.note(match item {
                        HistoryItem::User(said) | HistoryItem::Agent(said) => said.content.text(),
                        HistoryItem::ToolCall(call) => format!("{}()", call.name),
                        HistoryItem::ToolResult(result) => result.content.text(),
                        _ => unreachable!(),
                    });
                }
            }
            other => self.note(other),
        }
        Ok(())
    }
}

pub(crate) struct Rig {
    pub(crate) harness: Harness,
    pub(crate) network: Network,
    pub(crate) doer: Doer,
    pub(crate) session: Session,
    process: Option<JoinHandle<Result<()>>>,
}

impl Rig {
    pub(crate) async fn new() -> Self {
        let harness = harness_with(MemoryStore::new());
        let session = harness.executor("a").session("s");
        let mut rig = Self {
            harness,
            network: Network::default(),
            doer: Doer::default(),
            session,
            process: None,
        };
        rig.network.route_to(Some(&rig.harness));
        rig.restart_agent().await;
        rig
    }

    async fn restart_agent(&mut self) {
        if let Some(process) = self.process.take() {
            process.abort();
            self.network.cut();
        }
        let client = Client::direct("", "token-a").link(self.network.link());
        self.process =
            Some(tokio::spawn(client.serve_agent(self.doer.clone(), capability()).run()));
        sleep(seconds(1)).await;
    }

    pub(crate) async fn send(&self, message: impl Into<UserMessage>) -> Result<()> {
        self.session.send(message).await?;
        sleep(seconds(1)).await;
        Ok(())
    }

    pub(crate) async fn card(&self) -> String {
        self.session.pending().await.unwrap().interactions.remove(0).interaction_id
    }

    async fn recall(&self) -> Result<Vec<String>> {
        sleep(seconds(1)).await;
        self.doer.take_done();
        self.send("recall").await?;
        Ok(self.doer.take_done())
    }

    /// Has `work` lose its link a second after it began, with all that went back until then.
    async fn with_lost_receipt<T>(&self, work: impl Future<Output = T>) -> T {
        self.network.lose_receipts();
        let cut = async {
            sleep(seconds(1)).await;
            self.network.cut();
        };
        tokio::join!(work, cut).0
    }
}

/// The log in a word or two for each entry, once all has settled.
pub(crate) async fn story(session: &Session) -> Vec<String> {
    sleep(seconds(10)).await;
    let line = |record: Record| match record {
        Record::Input(input) => Some(format!("user: {}", input.input.text())),
        Record::Event(stored) => match &stored.event {
            AgentEvent::AgentMessage(message) => Some(format!("agent: {}", message.content.text())),
            AgentEvent::AgentToolResult(result) => {
                Some(format!("result: {}", result.content.as_ref()?.text()))
            }
            AgentEvent::SessionStatusIdle(idle) => Some(idle.turn_outcome.to_string()),
            _ => None,
        },
        Record::InteractionAnswered(answer) => Some(answer.outcome.to_string()),
        Record::InteractionCanceled(_) => Some("withdrawn".into()),
        Record::CustomToolResult(result) => Some(format!("custom: {}", result.content.text())),
        _ => None,
    };
    log_of(session).await.into_iter().filter_map(|entry| line(entry.record)).collect()
}

#[tokio::test(start_paused = true)]
async fn a_call_keeps_its_result_or_denial_when_the_user_speaks_while_it_waits() -> Result<()> {
    for result in ["deployed", "denied"] {
        let rig = Rig::new().await;
        rig.send("deploy").await?;
        rig.send("hurry").await?;
        if result == "deployed" {
            rig.session.allow(&rig.card().await, InteractionScope::Once).await?;
        } else {
            rig.session.deny(&rig.card().await, "no").await?;
        }
        assert_eq!(rig.recall().await?, ["deploy", "deploy()", result, "hurry"]);
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_call_without_a_result_says_whether_it_can_have_run() -> Result<()> {
    for (is_allowed, words) in [(false, "never ran"), (true, "outcome is unknown")] {
        let mut rig = Rig::new().await;
        rig.send("deploy").await?;
        if is_allowed {
            rig.network.lose_receipts();
            rig.session.allow(&rig.card().await, InteractionScope::Once).await.unwrap_err();
        }
        rig.restart_agent().await;
        let history = rig.recall().await?;
        assert!(history[2].contains(words), "{history:?}");
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn an_answer_stays_an_answer_whether_it_or_its_receipt_is_lost() -> Result<()> {
    for is_delivered in [true, false] {
        let rig = Rig::new().await;
        rig.send("deploy").await?;
        let card = rig.card().await;
        if !is_delivered {
            rig.network.go_silent();
        }
        let lost = rig.with_lost_receipt(rig.session.allow(&card, InteractionScope::Once)).await;
        assert_eq!(lost.unwrap_err().kind(), ErrorKind::OutcomeUnknown);
        assert_eq!(rig.session.pending().await?.interactions, []);
        assert_eq!(
            story(&rig.session).await,
            ["user: deploy", "allow", "result: deployed", "completed"]
        );
        assert_eq!(rig.doer.take_done(), ["deployed"]);
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_second_and_other_answer_is_stale_while_the_first_is_on_its_way() -> Result<()> {
    let rig = Rig::new().await;
    rig.send("deploy").await?;
    let card = rig.card().await;
    rig.network.set_latency(seconds(1));
    let (first, second) = tokio::join!(
        rig.session.deny(&card, "no"),
        rig.session.allow(&card, InteractionScope::Once)
    );
    assert!(first.is_ok() && second.unwrap_err().kind() == ErrorKind::Stale);
    assert_eq!(story(&rig.session).await, ["user: deploy", "deny", "result: denied", "completed"]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_custom_result_whose_receipt_is_lost_is_logged_before_what_followed() -> Result<()> {
    let rig = Rig::new().await;
    rig.send("look up").await?;
    let id = rig.session.pending().await?.custom_tools.remove(0).0;
    let _ =
        rig.with_lost_receipt(rig.session.finish_custom_tool(&id, Ok(text_content("42")))).await;
    assert_eq!(
        story(&rig.session).await,
        ["user: look up", "custom: 42", "agent: 42", "completed"]
    );
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_message_whose_receipt_is_lost_is_logged_before_its_answer_though_its_sender_has_gone()
-> Result<()> {
    // A long one is parked while it is in doubt.
    for text in ["left".to_owned(), "left".repeat(2000)] {
        let rig = Rig::new().await;
        rig.send("echo").await?;
        let _ = rig.with_lost_receipt(tokio::time::timeout(seconds(1) / 2, rig.send(&*text))).await;
        let wanted =
            ["user: echo", &format!("user: {text}"), &format!("agent: {text}"), "completed"];
        assert_eq!(story(&rig.session).await, wanted);
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_start_or_an_input_in_doubt_does_not_run_again_after_a_crash() -> Result<()> {
    for earlier in [vec![], vec!["user: echo"]] {
        let mut rig = Rig::new().await;
        if !earlier.is_empty() {
            rig.send("echo").await?;
        }
        rig.network.lose_receipts();
        let session = rig.session.clone();
        let sending = tokio::spawn(async move { session.send("pay").await });
        sleep(seconds(1)).await;
        rig.restart_agent().await;
        sending.await.unwrap()?;
        assert_eq!(story(&rig.session).await, [earlier, vec!["user: pay", "failed"]].concat());
        assert_eq!(rig.doer.take_done(), ["pay"]);
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_start_in_doubt_does_not_run_again_when_its_session_moves() -> Result<()> {
    let rig = Rig::new().await;
    rig.network.lose_receipts();
    rig.network.route_to(None);
    let message = UserMessage::from("pay");
    assert_eq!(rig.send(message.clone()).await.unwrap_err().kind(), ErrorKind::OutcomeUnknown);
    sleep(seconds(90)).await;
    tokio::spawn(
        Client::over(rig.harness.pair("b")).serve_agent(rig.doer.clone(), capability()).run(),
    );
    rig.harness.wait_for("b").await?.session("s").send(message).await?;
    assert_eq!(story(&rig.session).await, ["user: pay", "failed"]);
    assert_eq!(rig.doer.take_done(), ["pay"]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_refused_repeat_of_an_input_fails_its_turn_unless_it_proves_that_none_was_taken() {
    let harness = harness_with(MemoryStore::new());
    let mut peer = RawPeer::executor(&harness, "token-a", &[]).await;
    open_turn(&harness, &mut peer, "s").await;
    let session = harness.session("s");
    let _ = tokio::time::timeout(seconds(1), session.send("left")).await;
    peer.expect("turn.input").await;
    let repeat = peer.expect("turn.input").await;
    assert_eq!(peer.call("session.event", event("s", 1, "turning")).await["error"]["code"], -32009);
    peer.refuse(&repeat, -32013).await;
    peer.expect("turn.cancel").await;
    assert_eq!(story(&session).await, ["user: go", "user: left", "failed"]);
}

#[tokio::test(start_paused = true)]
async fn a_message_id_can_be_as_long_as_any_other() -> Result<()> {
    let rig = Rig::new().await;
    let message = UserMessage::from("hi").with_id("x".repeat(512));
    rig.send(message.clone()).await?;
    rig.send(message).await?;
    assert_eq!(story(&rig.session).await, ["user: hi", "completed"]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_burst_of_history_pages_is_answered_whole() -> Result<()> {
    let harness = harness_with(MemoryStore::new());
    let mut peer = RawPeer::executor(&harness, "token-a", &[]).await;
    open_turn(&harness, &mut peer, "s").await;
    peer.call("session.event", event("s", 1, &"x".repeat(400_000))).await;
    let next = serde_json::from_value(crate::sdk::connection::start("s", "u", "go")).unwrap();
    let executor = harness.executor("a");
    tokio::spawn(async move { executor.start_turn(next).await });
    peer.expect("turn.start").await;
    let mut ids = Vec::new();
    for _ in 0..120 {
        ids.push(peer.request("session.history", json!({"session_id": "s", "turn_id": "u"})).await);
    }
    sleep(seconds(1)).await;
    for id in ids {
        assert_eq!(peer.response_to(&id).await["result"]["events"].as_array().unwrap().len(), 2);
    }
    Ok(())
}
