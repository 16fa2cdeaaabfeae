//! The lines that use the session API.

use std::collections::BTreeMap;

use bma_executor_sdk::harness::{Harness, UserMessage};
use bma_executor_sdk::protocol::types::InteractionScope;
use bma_executor_sdk::{Error, ErrorKind, Result};
use serde::Deserialize;
use serde_json::{Value, json};

#[derive(Deserialize)]
#[serde(tag = "do", rename_all = "snake_case")]
pub(crate) enum Action {
    /// Without `executor`, it goes to the session's owner.
    Send {
        text: String,
        input_id: Option<String>,
        metadata: Option<BTreeMap<String, String>>,
    },
    Allow {
        interaction_id: String,
    },
    Cancel,
    Close,
}

pub(crate) async fn run(
    harness: &Harness,
    executor: Option<&str>,
    session_id: &str,
    line: &str,
) -> Result<Value> {
    let session = match executor {
        Some(id) => harness.executor(id).session(session_id),
        None => harness.session(session_id),
    };
    match serde_json::from_str(line).map_err(|error| Error::new(ErrorKind::Invalid, error))? {
        Action::Send { text, input_id, metadata } => {
            let message = input_id.into_iter().fold(UserMessage::from(text), UserMessage::with_id);
            let sent = session
                .send(metadata.into_iter().fold(message, UserMessage::with_metadata))
                .await?;
            Ok(
                json!({"turn_id": sent.turn_id, "executor": executor, "started_turn": sent.started_turn,
                "lost_context": sent.lost_context, "rebuilt_context": sent.rebuilt_context}),
            )
        }
        Action::Allow { interaction_id } => {
            session.allow(&interaction_id, InteractionScope::Once).await.map(|()| Value::Null)
        }
        Action::Cancel => session.cancel().await.map(Value::from),
        Action::Close => session.close("closed").await.map(Value::from),
    }
}
