//! The lines that use assigned sessions.

use std::collections::BTreeMap;

use bma_executor_sdk::harness::{Harness, ToolRequest, ToolSession};
use bma_executor_sdk::{Error, ErrorKind, Result};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::Mutex;

static SESSIONS: Mutex<BTreeMap<String, ToolSession>> = Mutex::const_new(BTreeMap::new());

#[derive(Deserialize)]
#[serde(tag = "do", rename_all = "snake_case")]
pub(crate) enum Action {
    Assign { executor: String },
    CallTool { tool_call_id: String, tool: String, input: Value },
    Stop,
}

pub(crate) async fn run(harness: &Harness, session_id: &str, action: Action) -> Result<Value> {
    let known = SESSIONS.lock().await.get(session_id).cloned();
    let known = known.ok_or_else(|| Error::new(ErrorKind::Invalid, "assign the session first"));
    match action {
        Action::Assign { executor } => {
            let session = harness.executor(&executor).assign(session_id).await?;
            SESSIONS.lock().await.insert(session_id.to_owned(), session);
            Ok(Value::Null)
        }
        Action::CallTool { tool_call_id, tool, input } => {
            let request = ToolRequest::by_name(&tool, input).with_id(tool_call_id);
            Ok(json!(known?.start(request)?.result().await?))
        }
        Action::Stop => known?.stop("stopped").await.map(|()| Value::Null),
    }
}
