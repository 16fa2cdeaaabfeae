//! An agent and a harness, joined by a WebSocket on loopback, run one turn.

use bma_executor_sdk::executor::{AgentError, AgentHandler, Client, Turn};
use bma_executor_sdk::harness::{Harness, Update, store::MemoryStore};
use bma_executor_sdk::protocol::types::AgentCapability;

struct Echo;

impl AgentHandler for Echo {
    async fn run_turn(&self, turn: Turn) -> Result<(), AgentError> {
        let mut reply = turn.message(); // deltas, then the durable event under the same id
        for word in turn.text().split_inclusive(' ') {
            reply.push(word);
        }
        Ok(reply.finish().await?)
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let harness = Harness::builder(MemoryStore::new()).token("demo-token", "echo").build()?;
    let url = harness.listen("127.0.0.1:0").await?;

    let client = Client::direct(url, "demo-token").proxy(None);
    tokio::spawn(client.serve_agent(Echo, AgentCapability::new(true)).run());

    let session = harness.wait_for("echo").await?.session("first");
    let mut updates = session.subscribe(0);
    session.send("Hello over generated bindings").await?;

    while let Some(update) = updates.next().await {
        if let Update::Delta(delta) = &update {
            println!("streamed {:?}", delta.text);
        }
        if let Some(event) = update.event() {
            println!("stored   {}", serde_json::to_string(event)?);
        }
        if let Some(outcome) = update.turn_outcome() {
            println!("outcome  {outcome}");
            break;
        }
    }
    Ok(())
}
