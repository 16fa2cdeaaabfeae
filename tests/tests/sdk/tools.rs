//! Assigned sessions and tool calls, with both ends real.

use std::sync::{Arc, Mutex};

use bma_executor_sdk::executor::{Client, ToolContext, ToolError, ToolSessionHooks};
use bma_executor_sdk::harness::store::MemoryStore;
use bma_executor_sdk::harness::{Harness, ToolRequest, ToolSession};
use bma_executor_sdk::protocol::methods::{ToolCall, ToolResult};
use bma_executor_sdk::protocol::types::{
    Ack, BashInput, ContentBlock, JsonRpcErrorCode as Code, ReadInput, SessionAssignParams,
    ToolCallParams, ToolOutcome, ToolResultParams,
};
use bma_executor_sdk::tools::{Bash, Case, Read};
use bma_executor_sdk::{BlockText, ErrorKind, Result, text_content};
use bma_tests::{FaultyStore, Network, RawPeer, agent, capability};
use serde_json::json;
use tokio::time::sleep;

use crate::sdk::fleet::two_harnesses;
use crate::sdk::guards::harness_with;
use crate::sdk::seconds;

async fn act(input: BashInput, call: ToolContext) -> Result<Vec<ContentBlock>, ToolError> {
    match input.command.as_str() {
        "wrong" => Err(ToolError::for_model("no such file")),
        "broken" => Err(std::io::Error::other("the disk is gone"))?,
        "panic" => panic!("as asked"),
        "large" => Ok(text_content("x".repeat(100_000))),
        "hang" => {
            call.progress("hanging");
            std::future::pending().await
        }
        _ => {
            sleep(seconds(5)).await;
            Ok(text_content(call.session_id()))
        }
    }
}

#[derive(Clone, Default)]
struct Diary(Arc<Mutex<Vec<String>>>);

impl ToolSessionHooks for Diary {
    async fn prepare(&self, assignment: &SessionAssignParams) -> Result<(), ToolError> {
        sleep(seconds(1)).await;
        if assignment.session_id == "bad" { Err(ToolError::failed("no disk")) } else { Ok(()) }
    }

    async fn release(&self, session_id: &str, reason: &str) {
        self.0.lock().unwrap().push(format!("{session_id} {reason}"));
    }
}

impl Diary {
    async fn take(&self) -> Vec<String> {
        sleep(seconds(1)).await;
        std::mem::take(&mut self.0.lock().unwrap())
    }
}

fn client_of(harness: &Harness) -> (Client, Network, Diary) {
    let network = Network::default();
    let diary = Diary::default();
    network.route_to(Some(harness));
    let client = Client::direct("", "token-a")
        .link(network.link())
        .reconnect_backoff(seconds(1), seconds(1));
    (client.serve_tool::<Bash>(act).tool_session_hooks(diary.clone()), network, diary)
}

fn request(command: &str) -> ToolRequest {
    ToolRequest::new::<Bash>(BashInput::new(command))
}

async fn ending(session: &ToolSession, request: ToolRequest) -> Result<String> {
    let result = session.start(request)?.result().await?;
    Ok(format!("{} {} {}", result.outcome, result.is_error, result.content.text()))
}

/// A tool that the contract does not list.
struct Double;

impl Case<ToolCallParams> for Double {
    const TAG: &'static str = "double";
    type Value = std::collections::BTreeMap<String, u32>;
}

#[tokio::test(start_paused = true)]
async fn each_ending_comes_through_another_process_beside_an_agent() -> Result<()> {
    let (_, holder, other) = two_harnesses();
    let client = client_of(&holder).0.max_event_bytes(50_000);
    let client = client.serve_tool::<Double>(async |input: <Double as Case<_>>::Value, _| {
        Ok(text_content((input["n"] * 2).to_string()))
    });
    tokio::spawn(client.serve_agent(agent(|_| async { Ok(()) }), capability()).run());
    let executor = other.wait_for("a").await?;
    let session = executor.assign("s").await?;
    let declared = executor.capabilities().unwrap();
    assert!(declared.shell.unwrap().enabled && declared.files.is_none());
    assert!(executor.session("chat").send("hi").await?.started_turn);
    for (request, expected) in [
        (request("slow"), "succeeded false s"),
        (request("wrong"), "succeeded true no such file"),
        (request("broken"), "failed true the disk is gone"),
        (request("panic"), "failed true the tool panicked"),
        (request("large"), "failed true the result has 100"),
        (request("hang").with_deadline(seconds(9)), "failed true the call passed its deadline"),
        (
            ToolRequest::by_name("bash", json!({})),
            "failed true invalid params: missing field `command`",
        ),
        (ToolRequest::new::<Double>([("n".into(), 21)].into()), "succeeded false 42"),
    ] {
        let ending = ending(&session, request).await?;
        assert!(ending.starts_with(expected), "{ending}");
    }
    let unserved = session.call::<Read>(ReadInput::new("a")).await.unwrap_err();
    assert_eq!(unserved.code(), Some(Code::CAPABILITY_UNAVAILABLE));

    let mut hanging = session.start(request("hang"))?;
    assert_eq!(
        (hanging.progress().await.as_deref(), hanging.cancel().await?),
        (Some("hanging"), true)
    );
    assert_eq!(
        (hanging.progress().await, hanging.result().await?.outcome),
        (None, ToolOutcome::Canceled)
    );
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_result_above_what_the_harness_reads_becomes_a_failed_one() -> Result<()> {
    let harness = Harness::builder(MemoryStore::new())
        .token("token-a", "a")
        .max_frame_bytes(50_000)
        .build()?;
    tokio::spawn(client_of(&harness).0.run());
    let ending = ending(&harness.wait_for("a").await?.assign("s").await?, request("large")).await?;
    assert!(ending.starts_with("failed true") && ending.contains("too large"), "{ending}");
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_session_is_released_however_it_ends() -> Result<()> {
    let harness = harness_with(FaultyStore::new(|_| None));
    let (client, network, diary) = client_of(&harness);
    tokio::spawn(client.max_tool_sessions(2).run());
    let executor = harness.wait_for("a").await?;
    assert!(executor.assign("bad").await.unwrap_err().to_string().contains("no disk"));
    assert_eq!(diary.take().await, ["bad prepare_failed: no disk"]);

    let stopped = executor.assign("stopped").await?;
    let dropped = executor.assign("dropped").await?;
    assert_eq!(executor.assign("third").await.unwrap_err().code(), Some(Code::EXECUTOR_BUSY));
    let hanging = stopped.start(request("hang"))?;
    stopped.stop("done").await?;
    assert_eq!(hanging.result().await?.outcome, ToolOutcome::Canceled);
    assert_eq!(stopped.start(request("slow")).unwrap_err().code(), Some(Code::SESSION_NOT_ACTIVE));
    drop(dropped);
    assert_eq!(diary.take().await, ["stopped done", "dropped dropped"]);

    let once = executor
        .assign_with("once", |it| it.with_metadata([("source".into(), "queue".into())].into()));
    let once = once.await?;
    let _timed = executor.assign_with("timed", |it| it.with_deadline_ms(9000)).await?;
    once.call::<Bash>(BashInput::new("slow")).await?;
    sleep(seconds(9)).await;
    assert_eq!(diary.take().await, ["once completed", "timed deadline"]);

    let hanging = executor.assign("lost").await?.start(request("hang"))?;
    sleep(seconds(1)).await;
    network.route_to(None);
    network.cut();
    assert_eq!(hanging.result().await.unwrap_err().kind(), ErrorKind::OutcomeUnknown);
    assert_eq!(diary.take().await, ["lost lease_expired"]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_shutdown_takes_no_session_and_lets_calls_finish_in_its_grace() -> Result<()> {
    let harness = harness_with(FaultyStore::new(|_| None));
    let (client, _, diary) = client_of(&harness);
    let running = tokio::spawn(client.shutdown_grace(seconds(10)).run_until(sleep(seconds(3))));
    let executor = harness.wait_for("a").await?;
    let session = executor.assign("s").await?;
    let slow = session.start(request("slow"))?;
    let hanging = session.start(request("hang"))?;
    assert_eq!(slow.result().await?.outcome, ToolOutcome::Succeeded);
    assert_eq!(executor.assign("late").await.unwrap_err().code(), Some(Code::EXECUTOR_BUSY));
    assert_eq!(hanging.result().await?.outcome, ToolOutcome::Canceled);
    running.await.unwrap()?;
    assert_eq!(diary.take().await, ["s shutdown"]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn after_a_crash_of_the_harness_a_session_is_taken_over_and_a_call_runs_no_second_time()
-> Result<()> {
    let first = harness_with(MemoryStore::new());
    let second = harness_with(MemoryStore::new());
    let (client, network, diary) = client_of(&first);
    tokio::spawn(client.run());
    let call = request("slow");
    let before = first.wait_for("a").await?.assign("s").await?;
    let result = before.start(call.clone())?.result().await?;
    network.route_to(Some(&second));
    network.cut();
    let after = second.wait_for("a").await?.assign("s").await?;
    let began = tokio::time::Instant::now();
    assert_eq!((after.start(call)?.result().await?, began.elapsed()), (result, seconds(0)));
    assert!(diary.take().await.is_empty());
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn routes_of_a_programs_own_are_kept_or_named_as_a_clash() -> Result<()> {
    let own = async |_, _: ToolResultParams| Ok(Ack::new(false));
    let harness =
        Harness::builder(MemoryStore::new()).token("token-a", "a").on::<ToolResult>(own).build()?;
    let result = json!({"session_id": "s", "tool_call_id": "c", "outcome": "succeeded", "is_error": false, "content": []});
    let answer =
        RawPeer::executor(&harness, "token-a", &[]).await.call("tool.result", result).await;
    assert_eq!(answer["result"], json!({"accepted": false}));

    let clash = client_of(&harness).0.on::<ToolCall>(async |_, _| Ok(Ack::new(true)));
    let idle = Client::over(harness.pair("b")).max_tool_sessions(1);
    for (client, words) in [
        (clash, "tool.call"),
        (client_of(&harness).0.serve_tool::<Bash>(act), "twice"),
        (idle, "no tool"),
    ] {
        assert!(client.run().await.unwrap_err().to_string().contains(words));
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_call_whose_outcome_is_unknown_is_not_sent_to_the_sessions_next_executor() -> Result<()> {
    let (_, first, second) = two_harnesses();
    tokio::spawn(client_of(&first).0.run());
    tokio::spawn(Client::over(second.pair("b")).serve_tool::<Bash>(act).run());
    let session = first.wait_for("a").await?.assign("s").await?;
    let running = session.start(request("hang").with_id("c"))?;
    sleep(seconds(1)).await;
    first.shutdown().await;
    assert_eq!(running.result().await.unwrap_err().kind(), ErrorKind::OutcomeUnknown);

    let session = second.executor("b").assign("s").await?;
    let repeat = ending(&session, request("slow").with_id("c")).await;
    assert_eq!(repeat.unwrap_err().kind(), ErrorKind::OutcomeUnknown);
    assert_eq!(ending(&session, request("slow")).await?, "succeeded false s");
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_session_is_stopped_by_any_process_at_a_shutdown_and_after_a_kill() -> Result<()> {
    let (store, holder, assigner) = two_harnesses();
    let (client, _, diary) = client_of(&holder);
    tokio::spawn(client.run());
    let executor = assigner.wait_for("a").await?;

    let session = executor.assign("asked").await?;
    sleep(seconds(300)).await;
    assert!(holder.stop_tool_session("asked", "enough").await?);
    assert_eq!(diary.take().await, ["asked enough"]);
    assert!(
        session.start(request("slow")).is_err() && !holder.stop_tool_session("asked", "").await?
    );

    let _kept = executor.assign("left").await?;
    assigner.shutdown().await;
    assert_eq!(diary.take().await, ["left shutdown"]);

    let killed = harness_with(store.in_process(2));
    let _kept = killed.wait_for("a").await?.assign("orphan").await?;
    // Its stop is never sent, and its tasks end at once.
    store.post_office().cut(2);
    futures_util::FutureExt::now_or_never(killed.shutdown());
    sleep(seconds(120)).await;
    assert_eq!(diary.take().await, ["orphan orphaned"]);
    assert_eq!(bma_executor_sdk::harness::store::Store::list_open(&store, None).await.unwrap(), []);
    Ok(())
}
