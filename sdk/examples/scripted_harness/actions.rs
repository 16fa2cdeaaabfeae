//! The lines that use the session API.

use std::collections::BTreeMap;

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use bma_executor_sdk::harness::{
    Change, CompactOptions, Delivery, Harness, SessionFilter, SessionState, Subscription, Update,
    UserMessage,
};
use bma_executor_sdk::protocol::types::InteractionScope;
use bma_executor_sdk::{Error, ErrorKind, Result};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::platform::print;

#[derive(Deserialize)]
#[serde(tag = "do", rename_all = "snake_case")]
pub(crate) enum Action {
    /// Without `executor`, the pool chooses.
    Send {
        text: String,
        input_id: Option<String>,
        metadata: Option<BTreeMap<String, String>>,
        #[serde(default)]
        files: Vec<File>,
        #[serde(default)]
        mode: Mode,
    },
    Compact,
    /// The tokens in and out.
    Usage,
    Allow {
        interaction_id: String,
        scope: Option<InteractionScope>,
        by: Option<String>,
    },
    Label {
        labels: BTreeMap<String, String>,
    },
    DeleteLabelled {
        labels: BTreeMap<String, String>,
    },
    Feed {
        after: Option<u64>,
        limit: usize,
    },
    Cancel,
    Close,
    Abandon,
    Delete,
    /// Prints each update from then on.
    Subscribe {
        from: u64,
    },
    Read {
        from: u64,
        limit: usize,
    },
    /// The ids, most recently active first.
    Sessions {
        #[serde(default)]
        labels: BTreeMap<String, String>,
        state: Option<SessionState>,
    },
    Drain {
        executor: String,
    },
}

#[derive(Deserialize)]
pub(crate) struct File {
    name: String,
    media_type: String,
    base64: String,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Mode {
    #[default]
    Steer,
    Start,
    Next,
}

pub(crate) async fn run(
    harness: &Harness,
    executor: Option<&str>,
    session_id: &str,
    line: &str,
) -> Result<Value> {
    #[cfg(feature = "tools")]
    if let Ok(action) = serde_json::from_str(line) {
        return crate::tools::run(harness, session_id, action).await;
    }
    let session = match executor {
        Some(id) => harness.executor(id).session(session_id),
        None => harness.pool().session(session_id),
    };
    match serde_json::from_str(line).map_err(|error| Error::new(ErrorKind::Invalid, error))? {
        Action::Compact => Ok(json!(session.compact(CompactOptions::new()).await?)),
        Action::Usage => {
            let tokens = session.usage().await?.total();
            Ok(json!([tokens.input, tokens.output]))
        }
        Action::Send { text, input_id, metadata, files, mode } => {
            let mut message =
                input_id.into_iter().fold(UserMessage::from(text), UserMessage::with_id);
            message = message.with_delivery(match mode {
                Mode::Steer => Delivery::Steer,
                Mode::Start => Delivery::StartOnly,
                Mode::Next => Delivery::NextTurn,
            });
            for file in files {
                let bytes = BASE64_STANDARD
                    .decode(file.base64)
                    .map_err(|error| Error::new(ErrorKind::Invalid, error))?;
                message = message.with_file(file.name, file.media_type, bytes);
            }
            let sent = session
                .send(metadata.into_iter().fold(message, UserMessage::with_metadata))
                .await?;
            Ok(
                json!({"turn_id": sent.turn_id, "executor": sent.executor_id, "started_turn": sent.started_turn, "queued": sent.is_queued,
                "lost_context": sent.lost_context, "rebuilt_context": sent.rebuilt_context}),
            )
        }
        Action::Allow { interaction_id, scope, by } => {
            let session = by.map_or(session.clone(), |actor_id| session.by(&actor_id));
            session
                .allow(&interaction_id, scope.unwrap_or(InteractionScope::Once))
                .await
                .map(|()| Value::Null)
        }
        Action::Label { labels } => session.set_labels(labels).await.map(|()| Value::Null),
        Action::DeleteLabelled { labels } => {
            harness.delete_sessions(&with_labels(labels)).await.map(Value::from)
        }
        Action::Feed { after, limit } => {
            let after = after.unwrap_or(0);
            let changes = harness.changes(after, limit).await?;
            let cursor = changes.last().map_or(after, |last| last.cursor);
            let shown = |change: Change| {
                let state = change.state.map_or(json!("deleted"), |state| json!(state));
                json!({"session": change.session_id, "state": state})
            };
            Ok(json!({"changes": Vec::from_iter(changes.into_iter().map(shown)), "cursor": cursor}))
        }
        Action::Cancel => session.cancel().await.map(Value::from),
        Action::Close => session.close("closed").await.map(Value::from),
        Action::Abandon => session.abandon().await.map(Value::from),
        Action::Delete => session.delete().await.map(Value::from),
        Action::Subscribe { from } => {
            tokio::spawn(print_updates(session_id.to_owned(), session.subscribe(from)));
            Ok(Value::Null)
        }
        Action::Read { from, limit } => Ok(json!(session.read(from, limit).await?)),
        Action::Sessions { labels, state } => {
            let filter = state.into_iter().fold(with_labels(labels), SessionFilter::state);
            let mut page = harness.find_sessions(&filter, None, 100).await?;
            let mut ids = Vec::new();
            loop {
                ids.extend(page.sessions.into_iter().map(|session| session.id));
                let Some(next) = page.next else { return Ok(json!(ids)) };
                page = harness.find_sessions(&filter, Some(&next), 100).await?;
            }
        }
        Action::Drain { executor } => {
            harness.executor(&executor).drain("drain").await.map(|_| Value::Null)
        }
    }
}

fn with_labels(labels: BTreeMap<String, String>) -> SessionFilter {
    labels.into_iter().fold(SessionFilter::new(), |filter, (key, value)| filter.label(key, value))
}

async fn print_updates(session: String, mut updates: Subscription) {
    while let Some(update) = updates.next().await {
        let update = match update {
            Update::Stored(entry) => {
                json!({"session": session, "position": entry.position, "entry": entry})
            }
            Update::Delta(delta) => json!({"session": session, "delta": *delta}),
            _ => continue,
        };
        print(&json!({"update": update}));
    }
}
