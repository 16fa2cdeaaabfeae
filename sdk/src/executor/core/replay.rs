//! Matches what a resumed run does with what the interrupted run had done, so that nothing is done twice.
//!
//! A run that simply starts over meets its earlier events, calls and questions one by one, and each is
//! answered from the record. A run that reads its progress skips all that is finished.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use bma_executor_rpc::usage::{USAGE_MEMBER, Usage};
use serde_json::{Value, json};

use super::history::PastToolResult;
use super::turn_record::{InterruptedCall, RecordedStep, Repetition, Step};
use crate::protocol::types::{
    AgentEvent, AgentToolResultEvent, InteractionOutcome, InteractionRequestParams,
};

/// A call of the agent's or of the application's.
#[derive(Debug)]
pub(crate) struct RecordedCall {
    pub(crate) id: String,
    pub(crate) event: AgentEvent,
    pub(crate) is_allowed: bool,
    /// Set once its effect has begun.
    pub(crate) begun: Option<Repetition>,
    pub(crate) result: Option<PastToolResult>,
    sequence: i64,
}

/// What the record has in place of an event.
pub(crate) struct Match {
    pub(crate) id: String,
    pub(crate) call: Option<RecordedCall>,
}

struct RecordedQuestion {
    request: InteractionRequestParams,
    answered_at: Option<i64>,
}

#[derive(Default)]
pub(crate) struct Replay {
    /// By likeness: the ids of the events that are yet to be met, the oldest first.
    events: BTreeMap<String, VecDeque<String>>,
    /// By id: the calls that have no handle yet.
    calls: BTreeMap<String, RecordedCall>,
    /// By likeness.
    questions: BTreeMap<String, VecDeque<RecordedQuestion>>,
    question_ids: BTreeSet<String>,
    last_event_at: i64,
    /// How many of `events` are messages or thoughts.
    messages_left: usize,
    /// The tools whose calls were interrupted.
    interrupted_tools: Vec<String>,
    /// The reports of tokens that are yet to be met.
    usages: Vec<Usage>,
    /// The summaries that are yet to be met, the oldest first.
    summaries: VecDeque<String>,
}

fn in_one_order(mut value: Value) -> String {
    value.sort_all_objects();
    value.to_string()
}

/// Equal for two events of which one can stand for the other.
fn likeness(event: &AgentEvent) -> String {
    in_one_order(match event {
        AgentEvent::AgentToolUse(call) => json!([event.tag(), call.name, call.input]),
        AgentEvent::AgentMcpToolUse(call) => {
            json!([event.tag(), call.mcp_server_name, call.name, call.input])
        }
        _ => {
            let mut whole = json!(event);
            if let Some(members) = whole.as_object_mut() {
                members.remove(USAGE_MEMBER);
            }
            whole
        }
    })
}

fn is_streamed(event: &AgentEvent) -> bool {
    matches!(event, AgentEvent::AgentMessage(_) | AgentEvent::AgentThinking(_))
}

fn likeness_of_question(request: &InteractionRequestParams) -> String {
    let mut request = request.clone();
    request.interaction_id.clear();
    request.expires_at = None;
    in_one_order(json!(request))
}

impl Replay {
    pub(crate) fn new(run: &[RecordedStep], interrupted: &[InterruptedCall]) -> Self {
        let mut replay = Self::default();
        let mut answers = BTreeMap::new();
        for recorded in run {
            match &recorded.step {
                Step::Emitted(event) => replay.add_event(recorded, event),
                Step::Answered(answer) => {
                    answers.insert(&answer.interaction_id, (recorded.sequence, &answer.outcome));
                }
                Step::CustomResult(result) => {
                    replay.finish_call(PastToolResult::of_custom_tool(result))
                }
                Step::Began { call_id, repetition } => {
                    if let Some(call) = replay.calls.get_mut(call_id) {
                        call.begun = Some(*repetition);
                    }
                }
                Step::Used(usage) => replay.usages.push(usage.clone()),
                Step::Summarized(summary) => replay.summaries.push_back(summary.text.clone()),
                Step::Asked(_) | Step::Read(_) | Step::RunFinished | Step::Barred(_) => {}
            }
        }
        for recorded in run {
            if let Step::Asked(request) = &recorded.step {
                replay.add_question(request, answers.get(&request.interaction_id).copied());
            }
        }
        for call in interrupted {
            replay.add_result(&call.result);
            replay.interrupted_tools.push(call.name.clone());
        }
        replay
    }

    fn add_event(&mut self, recorded: &RecordedStep, event: &AgentEvent) {
        match event {
            AgentEvent::SessionStatusRunning(_) | AgentEvent::SessionStatusIdle(_) => return,
            AgentEvent::AgentToolUse(_)
            | AgentEvent::AgentCustomToolUse(_)
            | AgentEvent::AgentMcpToolUse(_) => {
                let call = RecordedCall {
                    id: recorded.id.clone(),
                    event: event.clone(),
                    is_allowed: false,
                    begun: None,
                    result: None,
                    sequence: recorded.sequence,
                };
                self.calls.insert(recorded.id.clone(), call);
            }
            AgentEvent::AgentToolResult(result) => self.add_result(result),
            AgentEvent::AgentMcpToolResult(result) => {
                self.finish_call(PastToolResult::of_mcp_event(result))
            }
            _ => {}
        }
        self.last_event_at = recorded.sequence;
        self.messages_left += usize::from(is_streamed(event));
        self.events.entry(likeness(event)).or_default().push_back(recorded.id.clone());
    }

    fn add_result(&mut self, result: &AgentToolResultEvent) {
        self.finish_call(PastToolResult::of_event(result));
    }

    fn finish_call(&mut self, result: PastToolResult) {
        if let Some(call) = self.calls.get_mut(&result.call_id) {
            call.result = Some(result);
        }
    }

    fn add_question(
        &mut self,
        request: &InteractionRequestParams,
        answer: Option<(i64, &InteractionOutcome)>,
    ) {
        let call = request.tool_use_id.as_ref().and_then(|id| self.calls.get_mut(id));
        if let Some(call) = call {
            call.is_allowed |=
                answer.is_some_and(|(_, outcome)| *outcome == InteractionOutcome::Allow);
        }
        let question =
            RecordedQuestion { request: request.clone(), answered_at: answer.map(|(at, _)| at) };
        self.question_ids.insert(request.interaction_id.clone());
        self.questions.entry(likeness_of_question(request)).or_default().push_back(question);
    }

    /// Whether a message that is being written may turn out to be one that the log has.
    pub(crate) fn is_catching_up(&self) -> bool {
        self.messages_left > 0
    }

    /// Takes the oldest recorded event that is like this one.
    pub(crate) fn match_event(&mut self, event: &AgentEvent) -> Option<Match> {
        let id = self.events.get_mut(&likeness(event))?.pop_front()?;
        self.messages_left -= usize::from(is_streamed(event));
        Some(Match { call: self.calls.remove(&id), id })
    }

    /// Takes the oldest recorded interaction that asks the same as this one.
    pub(crate) fn match_question(
        &mut self,
        request: &InteractionRequestParams,
    ) -> Option<InteractionRequestParams> {
        Some(self.questions.get_mut(&likeness_of_question(request))?.pop_front()?.request)
    }

    /// Takes a recorded report of just these tokens, and says whether there was one.
    pub(crate) fn match_usage(&mut self, usage: &Usage) -> bool {
        let at = self.usages.iter().position(|recorded| recorded == usage);
        at.map(|at| self.usages.remove(at)).is_some()
    }

    /// Takes the oldest summary that the interrupted run has made.
    pub(crate) fn match_summary(&mut self) -> Option<String> {
        self.summaries.pop_front()
    }

    pub(crate) fn has_question_id(&self, id: &str) -> bool {
        self.question_ids.contains(id)
    }

    /// Those that have no result and no handle, the oldest first.
    pub(crate) fn take_open_calls(&mut self) -> Vec<RecordedCall> {
        let (open, finished): (BTreeMap<_, _>, _) = std::mem::take(&mut self.calls)
            .into_iter()
            .partition(|(_, call)| call.result.is_none());
        self.calls = finished;
        for ids in self.events.values_mut() {
            ids.retain(|id| !open.contains_key(id));
        }
        let mut open: Vec<_> = open.into_values().collect();
        open.sort_unstable_by_key(|call| call.sequence);
        open
    }

    /// The agent has been told what is finished, so what it does from now on is new.
    pub(crate) fn skip_what_is_finished(&mut self) {
        self.calls.retain(|_, call| call.result.is_none());
        for ids in self.events.values_mut() {
            ids.retain(|id| self.calls.contains_key(id));
        }
        self.messages_left = 0;
        self.usages.clear();
        self.summaries.clear();
        // An answer that nothing has followed from is still wanted.
        for questions in self.questions.values_mut() {
            questions.retain(|question| {
                question.request.tool_use_id.is_some()
                    || question.answered_at.is_none_or(|at| at > self.last_event_at)
            });
        }
    }

    /// A tool whose effect has begun, and that the resumed run has neither met again nor been told of.
    /// A new effect could then be that one in another form.
    pub(crate) fn unmet_effect(&self) -> Option<&str> {
        let mut begun = self
            .calls
            .values()
            .filter(|call| call.begun.is_some_and(|it| it != Repetition::Harmless));
        begun.find_map(|call| match &call.event {
            AgentEvent::AgentToolUse(event) => Some(&*event.name),
            AgentEvent::AgentMcpToolUse(event) => Some(&*event.name),
            _ => None,
        })
    }

    pub(crate) fn recovery_note(&self) -> String {
        let mut note = "You were interrupted in this turn, and are now running again. All that is shown above has happened. Go on from there, and do not repeat it.".to_owned();
        for name in &self.interrupted_tools {
            note += &format!(
                " A call of {name:?} was running, and may or may not have taken effect: find out before you call it again."
            );
        }
        note
    }
}
