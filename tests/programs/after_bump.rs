//! Calls a method, and emits an event, that only the bumped contract has.

use bma_executor_sdk::executor::{AgentError, AgentHandler, Client, Turn};
use bma_executor_sdk::harness::{Harness, store::MemoryStore};
use bma_executor_sdk::protocol::methods::SessionRename;
use bma_executor_sdk::protocol::types::{
    Ack, AgentCapability, AgentEvent, AgentPlanEvent, SessionRenameParams,
};

struct Planner;

impl AgentHandler for Planner {
    async fn run_turn(&self, turn: Turn) -> Result<(), AgentError> {
        turn.emit(AgentPlanEvent::new("first this")).await?;
        Ok(())
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let harness = Harness::new(MemoryStore::new());
    let client = Client::over(harness.pair("e"))
        .serve_agent(Planner, AgentCapability::new(true))
        .on::<SessionRename>(|_, params| async move { Ok(Ack::new(params.title == "New")) });
    tokio::spawn(client.run());
    let executor = harness.wait_for("e").await?;
    let renamed = executor.call::<SessionRename>(SessionRenameParams::new("New")).await?;

    let mut updates = executor.session("s").subscribe(0);
    executor.session("s").send("plan").await?;
    while let Some(update) = updates.next().await.filter(|update| update.turn_outcome().is_none()) {
        if let Some(event @ AgentEvent::AgentPlan(_)) = update.event() {
            println!("{} {}", renamed.accepted, event.tag());
        }
    }
    Ok(())
}
