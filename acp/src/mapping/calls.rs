//! The tool calls of one prompt.
//!
//! An agent tells of each in pieces, and may yet ask for permission once it has said that the call is
//! running. So a call is shown as late as it can be.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use agent_client_protocol::v1::schema::{ToolCallId, ToolCallStatus, ToolCallUpdate};

use super::Step;
use super::call::{Call, is_final};

/// How long a call that is running may take to ask.
const HELD_FOR: Duration = Duration::from_secs(1);
const MAX_OPEN: usize = 64;
const MAX_FINISHED: usize = 1024;

#[derive(Default)]
pub(super) struct Calls {
    /// In the order in which the agent first named them.
    open: Vec<Open>,
    finished: VecDeque<ToolCallId>,
}

struct Open {
    id: ToolCallId,
    call: Call,
    due: Option<Instant>,
    is_shown: bool,
}

impl Open {
    fn show(&mut self, steps: &mut Vec<Step>) {
        self.due = None;
        if !std::mem::replace(&mut self.is_shown, true) {
            steps.push(Step::Use(self.id.clone(), self.call.shown(false)));
        }
    }
}

impl Calls {
    /// Whether an update of it would be a call's first news.
    pub(super) fn is_new(&self, id: &ToolCallId) -> bool {
        !self.finished.contains(id) && self.open.iter().all(|open| open.id != *id)
    }

    /// For an agent that uses an id again.
    pub(super) fn forget_finished(&mut self, id: &ToolCallId) {
        self.finished.retain(|finished| finished != id);
    }

    pub(super) fn update(&mut self, update: ToolCallUpdate, now: Instant, steps: &mut Vec<Step>) {
        if self.finished.contains(&update.tool_call_id) {
            return;
        }
        let status = update.fields.status.unwrap_or(ToolCallStatus::Pending);
        let at = self.merge(update, steps);
        if status == ToolCallStatus::InProgress && !self.open[at].is_shown {
            self.open[at].due.get_or_insert(now + HELD_FOR);
        } else if is_final(status) {
            // Those that began to run before it keep their place ahead of it.
            self.open[..at]
                .iter_mut()
                .filter(|open| open.due.is_some())
                .for_each(|open| open.show(steps));
            let text = self.open[at].call.result();
            self.finish(
                at,
                if status == ToolCallStatus::Completed { Ok(text) } else { Err(text) },
                steps,
            );
        }
    }

    pub(super) fn ask(&mut self, update: ToolCallUpdate, steps: &mut Vec<Step>) {
        self.forget_finished(&update.tool_call_id);
        let at = self.merge(update, steps);
        let open = &mut self.open[at];
        open.due = None;
        // Only a call that was logged as asking can be asked about.
        if std::mem::replace(&mut open.is_shown, true) {
            let again = "The agent asked for permission first. The call follows again.";
            steps.push(Step::Finish(open.id.clone(), Err(again.to_owned())));
        }
        steps.push(Step::Ask(open.id.clone(), open.call.shown(true)));
    }

    pub(super) fn due(&self) -> Option<Instant> {
        self.open.iter().filter_map(|open| open.due).min()
    }

    pub(super) fn show_due(&mut self, now: Instant, steps: &mut Vec<Step>) {
        self.open
            .iter_mut()
            .filter(|open| open.due.is_some_and(|due| due <= now))
            .for_each(|open| open.show(steps));
    }

    pub(super) fn show_all(&mut self, steps: &mut Vec<Step>) {
        self.open.iter_mut().for_each(|open| open.show(steps));
    }

    pub(super) fn give_up_all(&mut self, steps: &mut Vec<Step>) {
        while !self.open.is_empty() {
            self.give_up_oldest(steps);
        }
    }

    /// Gives its place among the open ones.
    fn merge(&mut self, update: ToolCallUpdate, steps: &mut Vec<Step>) -> usize {
        let at =
            self.open.iter().position(|open| open.id == update.tool_call_id).unwrap_or_else(|| {
                if self.open.len() == MAX_OPEN {
                    self.give_up_oldest(steps);
                }
                self.open.push(Open {
                    id: update.tool_call_id,
                    call: Call::default(),
                    due: None,
                    is_shown: false,
                });
                self.open.len() - 1
            });
        self.open[at].call.merge(update.fields);
        at
    }

    fn give_up_oldest(&mut self, steps: &mut Vec<Step>) {
        self.finish(0, Err("The agent reported no result.".to_owned()), steps);
    }

    fn finish(&mut self, at: usize, result: Result<String, String>, steps: &mut Vec<Step>) {
        let mut open = self.open.remove(at);
        open.show(steps);
        steps.push(Step::Finish(open.id.clone(), result));
        if self.finished.len() == MAX_FINISHED {
            self.finished.pop_front();
        }
        self.finished.push_back(open.id);
    }
}
