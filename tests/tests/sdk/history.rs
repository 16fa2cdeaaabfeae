//! A conversation that outlives its executor.

use bma_executor_sdk::executor::{AgentError, AgentHandler, Client, HistoryItem, Turn};
use bma_executor_sdk::harness::store::MemoryStore;
use bma_executor_sdk::harness::{Harness, Record, UserMessage};
use bma_executor_sdk::protocol::methods::SessionHistory;
use bma_executor_sdk::protocol::types::{
    AgentCapability, AgentEvent, AgentInputBlock, AgentInputBlockType, SessionHistoryResult,
};
use bma_executor_sdk::testing::TestSession;
use bma_executor_sdk::{BlockText, Result};
use bma_tests::{FaultyStore, Platform, RawPeer, agent, capability, log_of};
use serde_json::{Map, Value, json};

use crate::sdk::fleet::two_harnesses;
use crate::sdk::guards::harness_with;
use crate::sdk::seconds;

fn words(history: &[HistoryItem]) -> String {
    let word = |item: &HistoryItem| match item {
        HistoryItem::User(said) => said.content.text(),
        HistoryItem::Agent(_) => "-".to_owned(),
        HistoryItem::ToolCall(call) => call.name.clone(),
        HistoryItem::ToolResult(result) => result.content.text(),
        _ => unreachable!(),
    };
    history.iter().map(word).collect::<Vec<_>>().join(" ")
}

/// Says whether it continues, and what came before.
struct Recalls;

impl AgentHandler for Recalls {
    async fn run_turn(&self, turn: Turn) -> Result<(), AgentError> {
        let past = words(&turn.history().await?);
        if turn.text() == "look" {
            turn.request_custom_tool("eyes", Map::new()).await?.result().await?;
        }
        turn.say(format!("{} {past}", turn.is_continuation())).await?;
        Ok(())
    }
}

fn rebuilding() -> AgentCapability {
    capability().with_history_rebuild(true)
}

/// What the agent says, and whether the context was lost and rebuilt.
async fn say(test: &mut TestSession, text: &str) -> (String, [bool; 2]) {
    let sent = test.send(text).await.unwrap();
    let said = test.end_of_turn().await.unwrap().messages().concat();
    (said, [sent.lost_context, sent.rebuilt_context])
}

#[tokio::test(start_paused = true)]
async fn it_survives_a_restart_and_a_move_and_ends_with_a_close() -> Result<()> {
    for (capability, flags) in [(rebuilding(), [false, true]), (capability(), [true, false])] {
        let mut test = TestSession::start_with(|it| it.serve_agent(Recalls, capability)).await?;
        assert_eq!(say(&mut test, "a").await, ("false ".into(), [false; 2]));
        assert_eq!(say(&mut test, "b").await, ("true a -".into(), [false; 2]));
        test.restart(Recalls).await?;
        assert_eq!(say(&mut test, "c").await, ("false a - b -".into(), flags));
        let first_home = test.session().clone();
        test.move_to(Recalls).await?;
        assert_eq!(say(&mut test, "d").await, ("false a - b - c -".into(), flags));

        // What the first still holds is out of date.
        let sent = first_home.send("e").await?;
        assert_eq!([sent.lost_context, sent.rebuilt_context], flags);
        test.end_of_turn().await?;
        test.session().close("done").await?;
        assert_eq!(say(&mut test, "f").await, ("false ".into(), [false; 2]));
    }
    Ok(())
}

#[tokio::test]
async fn an_outbox_file_does_not_pass_for_the_agents_memory() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let set_up = |it: Client| {
        it.outbox_file(folder.path().join("outbox")).serve_agent(Recalls, rebuilding())
    };
    let harness = Harness::new(MemoryStore::new());
    for was_rebuilt in [false, true] {
        let turn = async {
            let sent = harness.wait_for("e").await.unwrap().session("s").send("a").await.unwrap();
            assert_eq!(sent.rebuilt_context, was_rebuilt);
        };
        set_up(Client::over(harness.pair("e"))).run_until(turn).await?;
        while harness.executor("e").is_connected() {
            tokio::task::yield_now().await;
        }
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_later_run_of_a_turn_gets_the_earlier_ones() -> Result<()> {
    let mut test = TestSession::start(Recalls).await?;
    test.run_turn("a").await?;
    for text in ["look", "b", "c"] {
        test.send(text).await?;
    }
    test.finish_custom_tool("snow").await?;
    let turn = test.end_of_turn().await?;
    assert_eq!(
        turn.messages()[1..],
        ["true a - look eyes snow -", "true a - look eyes snow - b -"]
    );
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_long_history_comes_in_pages_through_an_outage() -> Result<()> {
    let mut test = TestSession::start(agent(|turn| async move {
        let mut pages = turn.history_pages();
        let mut sizes = Vec::new();
        while let Some(page) = pages.next().await? {
            sizes.push(page.len());
            tokio::time::sleep(seconds(1)).await;
        }
        for _ in 0..if sizes.is_empty() { 1100 } else { 1 } {
            turn.say(format!("{sizes:?}")).await?;
        }
        Ok(())
    }))
    .await?;
    test.run_turn("a").await?;
    test.send("b").await?;
    test.cut_link(seconds(45)).await;
    assert_eq!(test.end_of_turn().await?.messages(), ["[500, 500, 101]"]);
    Ok(())
}

/// Plays an executor's end of the session `s`.
struct Brain(RawPeer, Harness, u32);

impl Brain {
    async fn on(harness: Harness) -> Self {
        Self(RawPeer::executor(&harness, "token-a", &[]).await, harness, 0)
    }

    async fn start(&mut self, text: &str) {
        let executor = self.1.executor("a");
        let block = json!({"type": "text", "text": text});
        let params =
            json!({"session_id": "s", "turn_id": text, "input_id": text, "input": [block]});
        let started = executor.start_turn(serde_json::from_value(params).unwrap());
        let accept = async {
            let start = self.0.expect("turn.start").await;
            let result = json!({"accepted": true,
                "turn_id": text, "executor_session_ref": "r", "resumed": false, "effective": {}});
            self.0.answer(&start, result).await;
        };
        tokio::join!(started, accept).0.unwrap();
    }

    async fn say(&mut self, turn_id: &str, text: &str) {
        self.2 += 1;
        let event = json!({"type": "agent.message", "content": [{"type": "text", "text": text}]});
        let params = json!({"session_id": "s", "turn_id": turn_id, "event_id": text, "sequence": self.2, "event": event});
        assert_eq!(self.0.call("session.event", params).await["result"]["accepted"], true);
    }

    async fn end_session(&mut self, reason: &str) {
        self.0.call("session.ended", json!({"session_id": "s", "reason": reason})).await;
        self.2 = 0;
    }

    async fn close(&mut self) {
        let session = self.1.session("s");
        let answer = async {
            let close = self.0.expect("session.close").await;
            self.0.answer(&close, json!({"closed": false})).await;
        };
        assert!(!tokio::join!(session.close("done"), answer).0.unwrap());
    }

    /// The ids in the history of a turn.
    async fn past(&mut self, turn_id: &str) -> Vec<String> {
        let answer =
            self.0.call("session.history", json!({"session_id": "s", "turn_id": turn_id})).await;
        let page: SessionHistoryResult = serde_json::from_value(answer["result"].clone()).unwrap();
        assert!(page.events.iter().all(|event| event.payload.keys().eq(["content"])), "{page:?}");
        page.events.into_iter().map(|event| event.id).collect()
    }
}

#[tokio::test(start_paused = true)]
async fn it_has_the_end_of_the_turn_before_and_no_late_event_and_outlasts_an_eviction() {
    let mut brain = Brain::on(harness_with(MemoryStore::new())).await;
    brain.start("t1").await;
    brain.start("t2").await;
    brain.say("t1", "tail").await;
    brain.say("t2", "own").await;
    assert_eq!(brain.past("t2").await, ["t1", "tail"]);
    brain.end_session("evicted").await;
    brain.say("t2", "late").await;
    brain.start("t3").await;
    assert_eq!(brain.past("t3").await, ["t1", "t2", "tail", "own"]);

    // The executor has nothing left to close, and the history ends all the same.
    brain.end_session("evicted").await;
    brain.close().await;
    brain.start("t4").await;
    assert_eq!(brain.past("t4").await, [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_ledger_of_the_first_release_is_read_from_its_last_asked_close() {
    let mut brain =
        Brain::on(harness_with(FaultyStore::new(|_| None).dropping("history_start"))).await;
    brain.start("t1").await;
    brain.close().await;
    brain.start("t2").await;
    brain.end_session("lease_expired").await;
    brain.start("t3").await;
    assert_eq!(brain.past("t3").await, ["t2"]);
}

#[tokio::test(start_paused = true)]
async fn only_the_executor_of_an_open_turn_may_ask_and_a_users_route_wins() {
    let mut brain = Brain::on(harness_with(MemoryStore::new())).await;
    let mut other = RawPeer::executor(&brain.1, "token-b", &[]).await;
    brain.start("t").await;
    let ask = |session_id: &str, turn_id: &str, limit: i64| json!({"session_id": session_id, "turn_id": turn_id, "limit": limit});
    assert_eq!(other.call("session.history", ask("s", "t", 1)).await["error"]["code"], -32001);
    for (params, code) in [
        (ask("", "t", 1), -32602),
        (ask("s", "t", 501), -32602),
        (ask("other", "t", 1), -32002),
        (ask("s", "other", 1), -32007),
    ] {
        assert_eq!(brain.0.call("session.history", params).await["error"]["code"], code);
    }

    let own = Harness::builder(MemoryStore::new()).token("token-a", "a");
    let own =
        own.on::<SessionHistory>(|_, _| async { Ok(SessionHistoryResult::new(Vec::new(), true)) });
    assert!(own.build().unwrap_err().to_string().contains("serves session.history itself"));
}

#[tokio::test(start_paused = true)]
async fn a_past_that_cannot_be_read_refuses_the_turn_and_one_that_is_not_kept_is_empty() {
    let (mut platform, link) = Platform::with_link();
    tokio::spawn(Client::over(link).serve_agent(Recalls, rebuilding()).run());
    let (mut peer, _) = platform.register().await;
    let input = json!([{"type": "text", "text": "a"}]);
    let start = json!({"session_id": "s", "turn_id": "t", "input_id": "i", "input": input});
    for (codes, refusal) in [(&[-32603, -32001][..], json!(-32603)), (&[-32601], Value::Null)] {
        let id = peer.request("turn.start", start.clone()).await;
        for code in codes {
            let asked = peer.expect("session.history").await;
            peer.refuse(&asked, *code).await;
        }
        let answer = peer.response_to(&id).await;
        assert_eq!(answer["error"]["code"], refusal);
        assert_eq!(answer["result"].get("context_rebuilt"), None);
    }
}

#[tokio::test(start_paused = true)]
async fn a_file_is_refused_before_any_turn_starts_unless_the_agent_takes_files() -> Result<()> {
    let test = TestSession::start(Recalls).await?;
    let file = AgentInputBlock::new(AgentInputBlockType::File).with_file_id("f");
    let refusal = test.session().send(UserMessage::from(vec![file])).await.unwrap_err();
    assert!(refusal.to_string().contains("agent.file_inputs"), "{refusal}");
    assert_eq!(log_of(test.session()).await, []);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_close_that_a_move_overtakes_still_ends_the_conversation() -> Result<()> {
    for target in ["earlier", "new"] {
        let (store, holder, other) = two_harnesses();
        store.post_office().set_latency(seconds(1) / 10);
        let send = async |executor: &str, text: &str| {
            holder.wait_for(executor).await?.session("s").send(text).await?;
            tokio::time::sleep(seconds(1)).await;
            Result::Ok(())
        };
        for id in ["earlier", "owner", "new"] {
            tokio::spawn(Client::over(holder.pair(id)).serve_agent(Recalls, rebuilding()).run());
            other.wait_for(id).await?;
        }
        send("earlier", "a").await?;
        send("owner", "b").await?;
        let session = other.session("s");
        tokio::try_join!(biased; session.close("done"), send(target, "c"))?;
        send(target, "d").await?;

        let log = log_of(&session).await;
        let closes = log.iter().filter(|it| matches!(it.record, Record::SessionClosed(_)));
        let said = log.iter().rev().find_map(|entry| match entry.event()? {
            AgentEvent::AgentMessage(message) => Some(message.content.text()),
            _ => None,
        });
        assert_eq!((closes.count(), said.as_deref()), (1, Some("false ")), "{target}");
    }
    Ok(())
}
