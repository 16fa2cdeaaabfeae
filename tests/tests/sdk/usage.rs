//! Tokens are summed for each turn and session, and counted once.

use bma_executor_sdk::executor::{AgentError, Client, Compaction, Turn};
use bma_executor_sdk::harness::{CompactOptions, Record};
use bma_executor_sdk::testing::{TestSession, Transcript, at_every_kill_point};
use bma_executor_sdk::{Result, Tokens};
use bma_tests::{Platform, agent, capability};
use serde_json::json;

use crate::sdk::connection::start;

async fn spend(turn: Turn) -> Result<(), AgentError> {
    turn.report_usage("large", Tokens::new(100, 10).with_cached(40))?;
    turn.say("one").await?;
    turn.report_usage("small", Tokens::new(7, 3))?;
    turn.say("two").await?;
    Ok(turn.report_usage("large", Tokens::new(200, 20))?)
}

fn total_of(turn: &Transcript) -> Vec<Tokens> {
    let total = |record: &Record| match record {
        Record::TurnUsage(turn) => Some(turn.usage.total()),
        _ => None,
    };
    turn.entries().iter().filter_map(|entry| total(&entry.record)).collect()
}

#[tokio::test(start_paused = true)]
async fn a_session_sums_its_turns_and_compactions_by_model() -> Result<()> {
    let summarize = |compaction: Compaction| async move {
        compaction.report_usage("small", Tokens::new(1, 1));
        Ok("short".to_owned())
    };
    let mut test = TestSession::start_with(|client| {
        client.serve_agent(agent(spend), capability()).compact_with(summarize)
    })
    .await?;
    for _ in 0..2 {
        assert_eq!(total_of(&test.run_turn("go").await?), [Tokens::new(307, 33).with_cached(40)]);
    }
    test.session().compact(CompactOptions::new()).await?;
    let usage = test.session().usage().await?;
    let expected = [("large", Tokens::new(600, 60).with_cached(80)), ("small", Tokens::new(15, 7))];
    assert_eq!(usage.by_model().collect::<Vec<_>>(), expected);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn nothing_is_counted_twice_or_lost_wherever_the_agent_is_killed() -> Result<()> {
    let points = at_every_kill_point(async |point| {
        let mut test = TestSession::start_to_be_killed(point, || agent(spend)).await?;
        let expected = Tokens::new(307, 33).with_cached(40);
        assert_eq!(total_of(&test.run_turn("go").await?), [expected]);
        assert_eq!(test.session().usage().await?.total(), expected);
        Ok(())
    });
    assert!(points.await? > 5);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn it_travels_in_a_member_of_the_events_that_any_harness_knows() {
    let (mut platform, link) = Platform::with_link();
    tokio::spawn(Client::over(link).serve_agent(agent(spend), capability()).run());
    let (mut peer, _) = platform.register().await;
    peer.request("turn.start", start("s", "t", "go")).await;
    let mut members = Vec::new();
    for _ in 0..4 {
        members.push(peer.ack_event().await["event"]["token_usage"].take());
    }
    let expected = json!([
        null,
        {"large": {"input": 100, "output": 10, "cached": 40}},
        {"small": {"input": 7, "output": 3, "cached": 0}},
        {"large": {"input": 200, "output": 20, "cached": 0}},
    ]);
    assert_eq!(json!(members), expected);
}
