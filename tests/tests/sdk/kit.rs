//! The test kit's own promises.

use bma_executor_sdk::protocol::types::EvaluatedPermissionType::Ask;
use bma_executor_sdk::testing::TestSession;
use bma_tests::agent;
use serde_json::Map;

#[tokio::test(start_paused = true)]
async fn a_wait_in_vain_says_what_it_wanted_and_what_the_agent_did() {
    let mut test = TestSession::start(agent(|turn| async move {
        turn.say("thinking it over").await?;
        turn.tool_call("bash", Map::new(), Ask).await?.ask().await?;
        Ok(())
    }))
    .await
    .unwrap();
    let idle = test.end_of_turn().await.unwrap_err().to_string();
    assert!(idle.contains("no turn is running"), "{idle}");

    let stuck = test.run_turn("go").await.unwrap_err().to_string();
    for part in ["the end of the turn", "waits for permission \"bash\"", "thinking it over"] {
        assert!(stuck.contains(part), "{stuck}");
    }
    test.allow().await.unwrap();
    let over = test.answer(&["yes"]).await.unwrap_err().to_string();
    assert!(over.contains("waited for a question, but the turn ended as completed"), "{over}");
}

#[tokio::test(start_paused = true)]
async fn a_bad_setting_fails_the_start() {
    let error = TestSession::start_with(|client| client.event_window(0)).await.unwrap_err();
    assert_eq!(error.to_string(), "event_window must be at least 1");
}
