//! An agent for the tests of labels, the queue, the feed and the audit trail.

use bma_executor_sdk::executor::{AgentError, Client, Turn};
use bma_executor_sdk::harness::{Delivery, Entry, Harness, Record, Session, UserMessage};
use bma_executor_sdk::protocol::types::{EvaluatedPermissionType, InteractionScope};
use bma_executor_sdk::{BlockText, Result};
use bma_tests::{agent, capability, log_of};
use tokio::task::JoinHandle;
use tokio::time::sleep;

use crate::sdk::seconds;

/// Goes by the message's first word: `wait` for ever, `work` for 10 s, or `ask` for the tools after it.
/// It then says its metadata.
pub(crate) async fn clerk(turn: Turn) -> Result<(), AgentError> {
    let text = turn.text();
    let mut words = text.split(' ');
    match words.next() {
        Some("wait") => std::future::pending().await,
        Some("work") => sleep(seconds(10)).await,
        Some("ask") => {
            for tool in words {
                let call =
                    turn.tool_call(tool, Default::default(), EvaluatedPermissionType::Ask).await?;
                call.ask().await?;
                call.run(async { Ok::<_, String>(Vec::new()) }).await?;
            }
        }
        _ => {}
    }
    turn.say(format!("{:?}", turn.params().metadata)).await?;
    Ok(())
}

pub(crate) async fn join(harness: &Harness, id: &str, max_sessions: i64) -> JoinHandle<Result<()>> {
    let declared = capability().with_max_sessions(max_sessions);
    let running =
        tokio::spawn(Client::over(harness.pair(id)).serve_agent(agent(clerk), declared).run());
    sleep(seconds(1)).await;
    running
}

/// Its text is its id too.
pub(crate) fn later(text: &str) -> UserMessage {
    UserMessage::from(text).with_id(text).with_delivery(Delivery::NextTurn)
}

pub(crate) async fn allow_first(session: &Session, scope: InteractionScope) -> Result<()> {
    sleep(seconds(1)).await;
    session.allow(&session.pending().await?.interactions[0].interaction_id, scope).await?;
    sleep(seconds(1)).await;
    Ok(())
}

/// The log's inputs, and what it says of the queue.
pub(crate) async fn story_of(session: &Session) -> Vec<String> {
    let line = |entry: Entry| match entry.record {
        Record::Input(input) => Some(input.input.text()),
        Record::Queued(message) => Some(format!("queued {}", message.input_id)),
        Record::Dropped(message) => {
            Some(format!("dropped {}: {:?}", message.input_id, message.cause))
        }
        _ => None,
    };
    log_of(session).await.into_iter().filter_map(line).collect()
}
