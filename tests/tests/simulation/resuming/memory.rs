//! A summary that loses nothing, so that what an agent recalls can be held against the log.

use std::collections::BTreeMap;

use bma_executor_sdk::BlockText;
use bma_executor_sdk::executor::{AgentError, Compaction, HistoryItem};
use tokio::time::sleep;

use crate::simulation::millis;

/// The names of the steps that a history shows or has summarised.
pub fn steps_in(history: &[HistoryItem]) -> Vec<String> {
    let steps_of = |item: &HistoryItem| match item {
        HistoryItem::Summary(text) => text.lines().skip(1).map(str::to_owned).collect(),
        HistoryItem::Agent(message) => vec![message.content.text()],
        HistoryItem::ToolCall(call) => vec![call.name.clone()],
        _ => Vec::new(),
    };
    history.iter().flat_map(steps_of).collect()
}

pub async fn summarize(compaction: Compaction) -> Result<String, AgentError> {
    sleep(millis(&mut fastrand::Rng::new(), 2000)).await;
    Ok(format!("The steps:\n{}", steps_in(compaction.history()).join("\n")))
}

/// `recalled` has what each run on an input knew of other inputs' steps. `logged` has each input of the
/// session with its steps, in the log's order. A later run of the same turn may also know of `late_steps`.
pub fn check(
    recalled: &BTreeMap<String, Vec<Vec<String>>>,
    logged: &[(String, Vec<String>)],
    late_steps: &[String],
) {
    let mut earlier = Vec::new();
    for (input_id, steps) in logged {
        for memory in recalled.get(input_id).into_iter().flatten() {
            let mut memory = memory.clone();
            memory.retain(|step| !late_steps.contains(step));
            memory.sort();
            assert_eq!(memory, earlier, "what {input_id} recalled");
        }
        earlier.extend_from_slice(steps);
        earlier.sort();
    }
}
