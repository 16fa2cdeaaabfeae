//! What a turn has said and been told so far. The harness's history ends before the turn, so a
//! later run of the same turn gets the rest from here. It is off until an agent asks for history,
//! unless the agent compacts.

use std::sync::{Mutex, OnceLock};

use bma_executor_rpc::sync::lock;
use bma_executor_rpc::{Error, ErrorExt, Result};
use serde_json::json;

use crate::executor::core::history::MAX_HISTORY_BYTES;
use crate::executor::core::summary::Covered;
use crate::protocol::types::{
    AgentCustomToolResultParams, AgentInputBlock, SessionHistoryEventType as Kind,
};

#[derive(Default)]
pub(crate) struct Recording(OnceLock<Box<Mutex<Tape>>>);

#[derive(Default)]
struct Tape {
    /// Each event's id and JSON.
    events: Vec<(String, String)>,
    bytes: usize,
    /// What the latest summary has of them.
    covered: Covered,
}

impl Recording {
    /// Begins with the turn's opening input, unless it has begun.
    pub(crate) fn begin(&self, input_id: &str, input: &[AgentInputBlock]) {
        if self.0.set(Box::default()).is_ok() {
            self.add_input(input_id, input);
        }
    }

    fn is_on(&self) -> bool {
        self.0.get().is_some()
    }

    pub(crate) fn add_event(&self, id: &str, json: &str) {
        let Some(mut tape) = self.0.get().map(|tape| lock(tape)) else { return };
        tape.bytes += id.len() + json.len();
        if tape.bytes <= MAX_HISTORY_BYTES {
            tape.events.push((id.to_owned(), json.to_owned()))
        } else {
            tape.events = Vec::new()
        }
    }

    pub(crate) fn add_input(&self, input_id: &str, input: &[AgentInputBlock]) {
        if self.is_on() {
            self.add_event(
                input_id,
                &json!({"type": Kind::UserMessage, "content": input}).to_string(),
            );
        }
    }

    pub(crate) fn add_custom_result(&self, result: &AgentCustomToolResultParams) {
        if self.is_on() {
            let mut event = json!(result);
            event["type"] = json!(Kind::UserCustomToolResult);
            self.add_event(&result.tool_use_id, &event.to_string());
        }
    }

    pub(crate) fn covered(&self) -> Covered {
        self.0.get().map(|tape| lock(tape).covered.clone()).unwrap_or_default()
    }

    pub(crate) fn set_covered(&self, covered: Covered) {
        if let Some(tape) = self.0.get() {
            lock(tape).covered = covered;
        }
    }

    /// How many events it has.
    pub(crate) fn count(&self) -> usize {
        self.0.get().map_or(0, |tape| lock(tape).events.len())
    }

    pub(crate) fn first(&self, count: usize) -> Result<Vec<(String, String)>> {
        let Some(tape) = self.0.get().map(|tape| lock(tape)) else {
            tracing::warn!("the history lacks this turn's earlier runs, which did not ask for it");
            return Ok(Vec::new());
        };
        let too_large = || Error::too_large("the turn has said too much to keep as history");
        (tape.bytes <= MAX_HISTORY_BYTES).then_some(()).ok_or_else(too_large)?;
        Ok(tape.events.iter().take(count).cloned().collect())
    }
}
