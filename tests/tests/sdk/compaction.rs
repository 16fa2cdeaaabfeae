//! A summary replaces a conversation: at the harness's request, or between an agent's steps.

use std::time::Duration;

use bma_executor_sdk::executor::{AgentError, Client, Compaction, HistoryItem, Turn};
use bma_executor_sdk::harness::store::MemoryStore;
use bma_executor_sdk::harness::{CompactOptions, Harness, Record, Session};
use bma_executor_sdk::protocol::types::EvaluatedPermissionType::Allow;
use bma_executor_sdk::protocol::types::JsonRpcErrorCode as Code;
use bma_executor_sdk::testing::TestSession;
use bma_executor_sdk::{BlockText, Result, text_content};
use bma_tests::{FaultyStore, Network, Platform, agent, capability, log_of};
use serde_json::{Map, Value, json};
use tokio::time::{sleep, timeout};

use crate::sdk::connection::start;
use crate::sdk::resume_on_the_harness::{Process, story};
use crate::sdk::seconds;

/// What the users said and the tools that were called, with each summary in brackets.
fn gist(history: &[HistoryItem]) -> String {
    let told = history.iter().filter_map(|item| match item {
        HistoryItem::Summary(summary) => Some(format!("[{summary}]")),
        HistoryItem::User(message) => Some(message.content.text()),
        HistoryItem::ToolCall(call) => Some(call.name.clone()),
        _ => None,
    });
    told.collect::<Vec<_>>().join(" ")
}

/// It takes five seconds.
async fn summarize(compaction: Compaction) -> Result<String, AgentError> {
    sleep(seconds(5)).await;
    match compaction.model() {
        Some("broken") => Err(std::io::Error::other("no model").into()),
        Some("silent") => Ok(" ".to_owned()),
        _ => Ok(gist(compaction.history())),
    }
}

async fn recall(turn: Turn) -> Result<(), AgentError> {
    match turn.text().as_str() {
        "?" => drop(turn.say(gist(&turn.history().await?)).await?),
        "continued?" => drop(turn.say(turn.is_continuation().to_string()).await?),
        "slow" => sleep(seconds(100)).await,
        _ => {}
    }
    Ok(())
}

fn compacting(client: Client) -> Client {
    client.serve_agent(agent(recall), capability()).compact_with(summarize)
}

async fn process(harness: &Harness, id: &str) -> Process {
    let process =
        Process::run(Client::over(harness.pair(id)).compact_with(summarize), agent(recall));
    sleep(seconds(1)).await;
    process
}

async fn say(session: &Session, text: &str) -> Result<()> {
    session.send(text).await?;
    sleep(seconds(1)).await;
    Ok(())
}

async fn recalled(session: &Session) -> Result<String> {
    say(session, "?").await?;
    let told = story(session).await;
    let last_turn = told.rsplit("on:").next().unwrap();
    Ok(last_turn.split_once(' ').unwrap().1.trim_end_matches(" completed").to_owned())
}

async fn versions_in_the_log(session: &Session) -> Vec<i64> {
    let log = log_of(session).await;
    let version = |record: &Record| match record {
        Record::Compacted(receipt) => Some(receipt.context_version),
        _ => None,
    };
    log.iter().filter_map(|entry| version(&entry.record)).collect()
}

#[tokio::test(start_paused = true)]
async fn a_history_is_the_summary_and_what_came_later_on_any_executor() -> Result<()> {
    let harness = Harness::new(MemoryStore::new());
    let first = process(&harness, "a").await;
    let session = harness.pool().session("s");
    say(&session, "one").await?;
    say(&session, "two").await?;
    let receipt = session.compact(CompactOptions::new()).await?;
    assert_eq!((&*receipt.summary, receipt.previous_context_version), ("one two", 0));
    say(&session, "three").await?;

    first.stop().await;
    let _second = process(&harness, "b").await;
    assert_eq!(recalled(&session).await?, "[one two] three");
    session.compact(CompactOptions::new()).await?;
    assert_eq!(recalled(&session).await?, "[[one two] three ?]");
    assert_eq!(versions_in_the_log(&session).await, [1, 2]);
    let log = log_of(&session).await;
    assert_eq!(log.iter().filter(|entry| matches!(entry.record, Record::Input(_))).count(), 5);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_message_waits_for_the_compaction() -> Result<()> {
    let mut test = TestSession::start_with(compacting).await?;
    test.run_turn("one").await?;
    let session = test.session().clone();
    let compaction = tokio::spawn(async move { session.compact(CompactOptions::new()).await });
    sleep(seconds(1)).await;
    assert_eq!(test.run_turn("?").await?.messages(), ["[one]"]);
    assert_eq!(compaction.await.unwrap()?.context_version, 1);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn an_agent_with_the_conversation_in_memory_is_told_to_read_it_anew() -> Result<()> {
    let mut test = TestSession::start_with(compacting).await?;
    test.run_turn("one").await?;
    test.session().compact(CompactOptions::new()).await?;
    assert_eq!(test.run_turn("continued?").await?.messages(), ["false"]);
    assert_eq!(test.run_turn("continued?").await?.messages(), ["true"]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_refusal_or_a_failure_changes_nothing() -> Result<()> {
    let mut test = TestSession::start_with(compacting).await?;
    let session = test.session().clone();
    let refusal = async |options| session.compact(options).await.unwrap_err();
    assert_eq!(refusal(CompactOptions::new()).await.code(), Some(Code::CONFLICT));
    test.send("slow").await?;
    assert_eq!(refusal(CompactOptions::new()).await.code(), Some(Code::CONFLICT));
    test.cancel().await?;
    test.end_of_turn().await?;
    refusal(CompactOptions::new().with_model("broken")).await;
    refusal(CompactOptions::new().with_model("silent")).await;
    refusal(CompactOptions::new().with_deadline(seconds(1))).await;
    assert_eq!(test.run_turn("?").await?.messages(), ["slow"]);
    assert!(versions_in_the_log(&session).await.is_empty());

    test.restart_with(|client| client.serve_agent(agent(recall), capability())).await?;
    let error = refusal(CompactOptions::new()).await;
    assert_eq!(error.code(), Some(Code::CAPABILITY_UNAVAILABLE), "{error}");
    test.run_turn("it holds nothing back").await.map(drop)
}

#[tokio::test(start_paused = true)]
async fn wherever_its_caller_dies_another_process_settles_it_and_the_log_agrees() -> Result<()> {
    let mut outcomes = Vec::new();
    for millis in (0..6000).step_by(50) {
        let store = FaultyStore::new(|_| None);
        let [here, there] = [0, 1].map(|process| {
            Harness::builder(store.in_process(process)).token("token-a", "a").build().unwrap()
        });
        let network = Network::default();
        network.route_to(Some(&there));
        network.set_latency(Duration::from_millis(40));
        let client = Client::direct("", "token-a").link(network.link());
        let _agent = Process::run(client.compact_with(summarize), agent(recall));
        there.wait_for("a").await?;
        let session = there.executor("a").session("s");
        say(&session, "one").await?;

        let doomed = here.session("s");
        let _ = timeout(Duration::from_millis(millis), doomed.compact(CompactOptions::new())).await;
        let memory = recalled(&session).await?;
        let is_logged = versions_in_the_log(&session).await == [1];
        assert_eq!(memory, if is_logged { "[one]" } else { "one" }, "after {millis} ms");
        outcomes.push(is_logged);
    }
    assert!(outcomes.contains(&true) && outcomes.contains(&false));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn wherever_the_agent_is_killed_it_happens_once() -> Result<()> {
    let times = (0..400).step_by(20).chain((5000..5600).step_by(20));
    for millis in times {
        let harness = Harness::builder(MemoryStore::new()).token("token-a", "a").build()?;
        let network = Network::default();
        network.route_to(Some(&harness));
        network.set_latency(Duration::from_millis(20));
        let run = || {
            let client = Client::direct("", "token-a").link(network.link());
            Process::run(client.compact_with(summarize), agent(recall))
        };
        let first = run();
        let session = harness.wait_for("a").await?.session("s");
        say(&session, "one").await?;
        let (receipt, _second) = tokio::join!(session.compact(CompactOptions::new()), async {
            sleep(Duration::from_millis(millis)).await;
            first.kill().await;
            run()
        });
        sleep(seconds(1)).await;
        assert_eq!(receipt?.summary, "one", "after {millis} ms");
        assert_eq!(recalled(&session).await?, "[one]");
        assert_eq!(versions_in_the_log(&session).await, [1]);
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn an_agent_compacts_between_its_steps_and_goes_on_from_there_after_a_kill() -> Result<()> {
    async fn work(turn: Turn) -> Result<(), AgentError> {
        let step = async |name| {
            let call = turn.tool_call(name, Map::new(), Allow).await?;
            call.run(async { Ok::<_, String>(text_content("ok")) }).await
        };
        if turn.text() != "work" {
            return recall(turn).await;
        } else if turn.is_resumed() {
            let so_far = [turn.history().await?, turn.progress()?].concat();
            return Ok(turn.say(gist(&so_far)).await.map(drop)?);
        }
        step("read").await?;
        assert_eq!(turn.compact().await?, "one work read");
        step("write").await?;
        std::future::pending().await
    }
    let set_up = |client: Client| {
        client.serve_agent(agent(work), capability().with_turn_resume(true)).compact_with(summarize)
    };
    let mut test = TestSession::start_with(set_up).await?;
    test.run_turn("one").await?;
    test.send("work").await?;
    sleep(seconds(10)).await;
    test.restart_with(set_up).await?;
    assert_eq!(test.end_of_turn().await?.messages(), ["[one work read] write"]);
    assert_eq!(test.run_turn("?").await?.messages(), ["[one work read] write"]);
    let receipt = test.session().compact(CompactOptions::new()).await?;
    assert_eq!(receipt.summary, "[one work read] write ?");
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn the_executor_refuses_a_malformed_request_and_one_beside_a_turn() {
    let (mut platform, link) = Platform::with_link();
    tokio::spawn(compacting(Client::over(link)).run());
    let (mut peer, registration) = platform.register().await;
    assert_eq!(registration["capabilities"]["agent"]["context_maintenance"], true);
    let good = json!({"session_id": "s", "operation_id": "op", "expected_context_version": 0,
        "expected_last_input_id": "t", "model": "m", "deadline_ms": 1000, "metadata": {}});
    let bad: [(&str, Value); 4] = [
        ("operation_id", "a b".into()),
        ("expected_context_version", (-1).into()),
        ("deadline_ms", 300_001.into()),
        ("model", " ".into()),
    ];
    for (member, value) in bad {
        let mut params = good.clone();
        params[member] = value;
        assert_eq!(peer.call("session.compact", params).await["error"]["code"], -32602, "{member}");
    }
    peer.call("turn.start", start("s", "t", "slow")).await;
    assert_eq!(peer.call("session.compact", good).await["error"]["code"], -32013);
}
