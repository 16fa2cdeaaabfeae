//! A tool `bash` that runs no shell: its `command` is a JSON list of steps.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bma_executor_sdk::executor::{ToolContext, ToolError};
use bma_executor_sdk::protocol::types::{BashInput, ContentBlock};
use bma_executor_sdk::text_content;
use serde::Deserialize;

static BEGUN: AtomicU64 = AtomicU64::new(0);

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Step {
    /// Adds a text block to the result.
    Say(String),
    /// Adds the number of calls that this process has begun.
    Count(bool),
    Progress(String),
    SleepMs(u64),
    ModelError(String),
    Fail(String),
    Panic(bool),
}

pub(crate) async fn run(
    input: BashInput,
    call: ToolContext,
) -> Result<Vec<ContentBlock>, ToolError> {
    let begun = BEGUN.fetch_add(1, Ordering::Relaxed) + 1;
    let mut content = Vec::new();
    for step in serde_json::from_str::<Vec<Step>>(&input.command)? {
        match step {
            Step::Say(text) => content.extend(text_content(text)),
            Step::Count(true) => content.extend(text_content(begun.to_string())),
            Step::Progress(note) => call.progress(&note),
            Step::SleepMs(millis) => tokio::time::sleep(Duration::from_millis(millis)).await,
            Step::ModelError(why) => return Err(ToolError::for_model(why)),
            Step::Fail(why) => return Err(ToolError::failed(why)),
            #[allow(clippy::panic, reason = "the script asks for it")]
            Step::Panic(true) => panic!("the script asked for a panic"),
            Step::Count(false) | Step::Panic(false) => {}
        }
    }
    Ok(content)
}
