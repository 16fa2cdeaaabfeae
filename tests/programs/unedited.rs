//! Written against one revision. It reaches by wire name for what a later revision will know.

use bma_executor_sdk::executor::{AgentError, AgentHandler, Turn};
use bma_executor_sdk::harness::UserMessage;
use bma_executor_sdk::protocol::CONTRACT_VERSION;
use bma_executor_sdk::protocol::types::{AgentTurnConfig, TurnOutcome};
use bma_executor_sdk::testing::TestSession;

struct Thermometer;

impl AgentHandler for Thermometer {
    async fn run_turn(&self, turn: Turn) -> Result<(), AgentError> {
        let config = turn.params().config.as_ref().ok_or("no config")?;
        turn.say(config.member("temperature").ok_or("no temperature")?.to_string()).await?;
        Ok(())
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut config = AgentTurnConfig::new().with_model("small");
    config.set_member("temperature", 0.5.into())?;
    let mut test = TestSession::start(Thermometer).await?;
    let turn = test.run_turn(UserMessage::from("go").with_config(config)).await?;
    let outcome = turn.outcome().ok_or("no outcome")?;
    println!("{CONTRACT_VERSION} {outcome} {} {}", turn.messages()[0], TurnOutcome::from("paused"));
    Ok(())
}
