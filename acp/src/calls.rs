//! The tool calls of one prompt. An agent tells of each in pieces, and may yet ask for permission
//! once it has said that the call is running. So a call is logged as late as it can be.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use agent_client_protocol::v1::schema::{ToolCallId, ToolCallStatus, ToolCallUpdate};
use bma_executor_sdk::executor::{ToolCall, Turn};
use bma_executor_sdk::protocol::types::{
    EvaluatedPermissionType as Permission, InteractionOutcome, InteractionScope,
};
use bma_executor_sdk::{Result, text_content};
use serde_json::{Map, Value, json};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use crate::inbox::Question;
use crate::text::{self, MAX_TEXT_BYTES};

/// How long a call that is running may take to ask.
const HELD_FOR: Duration = Duration::from_secs(1);
const MAX_OPEN: usize = 64;
const MAX_FINISHED: usize = 1024;

pub(crate) struct Calls {
    turn: Turn,
    /// In the order in which the agent first named them.
    open: Vec<Call>,
    finished: VecDeque<ToolCallId>,
}

struct Call {
    id: ToolCallId,
    name: Option<String>,
    /// Later titles hold the command.
    first_title: Option<String>,
    kind: Option<String>,
    input: Map<String, Value>,
    content: String,
    raw_output: String,
    due: Option<Instant>,
    logged: Option<Arc<ToolCall>>,
    asking: Option<AbortOnDropHandle<()>>,
}

impl Call {
    fn new(id: ToolCallId) -> Self {
        Self {
            id,
            name: Default::default(),
            first_title: Default::default(),
            kind: Default::default(),
            input: Default::default(),
            content: Default::default(),
            raw_output: Default::default(),
            due: Default::default(),
            logged: Default::default(),
            asking: Default::default(),
        }
    }

    fn name(&self) -> String {
        let known = [&self.name, &self.first_title, &self.kind]
            .into_iter()
            .flatten()
            .find(|it| !it.is_empty());
        format!("{:.200}", known.map_or("tool", String::as_str))
    }

    /// A member that is present replaces the last.
    fn merge(&mut self, update: ToolCallUpdate) {
        let fields = update.fields;
        self.name = fields.name.or(self.name.take());
        self.first_title = self.first_title.take().or(fields.title);
        self.kind = fields
            .kind
            .and_then(|kind| json!(kind).as_str().map(str::to_owned))
            .or(self.kind.take());
        if let Some(input) = fields.raw_input {
            self.input = match (input.to_string(), input) {
                (json, _) if json.len() > MAX_TEXT_BYTES => {
                    [("cut".into(), text::cut(json, MAX_TEXT_BYTES / 2).into())]
                        .into_iter()
                        .collect()
                }
                (_, Value::Object(input)) => input,
                (_, other) => [("input".into(), other)].into_iter().collect(),
            };
        }
        if let Some(content) = fields.content {
            self.content = text::of_tool_content(content);
        }
        if let Some(output) = fields.raw_output {
            self.raw_output = text::cut(
                output.as_str().map_or_else(|| output.to_string(), str::to_owned),
                MAX_TEXT_BYTES,
            );
        }
        if fields.status == Some(ToolCallStatus::InProgress) && self.logged.is_none() {
            self.due.get_or_insert_with(|| Instant::now() + HELD_FOR);
        }
    }

    async fn log(&mut self, turn: &Turn, permission: Permission) -> Result<Arc<ToolCall>> {
        self.due = None;
        let logged = turn.report_tool_call(self.name(), self.input.clone(), permission).await?;
        Ok(self.logged.insert(logged.into()).clone())
    }

    async fn log_if_held(&mut self, turn: &Turn) -> Result<()> {
        if self.logged.is_none() {
            self.log(turn, Permission::Allow).await.map(drop)
        } else {
            Ok(())
        }
    }

    /// Gives what is in the log its result. A question that is still open is withdrawn.
    async fn settle(&mut self, result: Result<String, String>) -> Result<()> {
        if let Some(asking) = self.asking.take() {
            asking.abort();
            let _ = asking.await;
        }
        match (self.logged.take().and_then(Arc::into_inner), result) {
            (Some(logged), Ok(text)) => logged.finish(text_content(text)).await,
            (Some(logged), Err(text)) => logged.fail(text).await,
            (None, _) => Ok(()),
        }
    }

    async fn give_up(mut self, turn: &Turn) -> Result<()> {
        self.log_if_held(turn).await?;
        self.settle(Err("The agent reported no result.".to_owned())).await
    }
}

impl Calls {
    pub(crate) fn new(turn: Turn) -> Self {
        Self { turn, open: Vec::new(), finished: VecDeque::new() }
    }

    /// Whether an update of it would be a call's first news.
    pub(crate) fn is_new(&self, id: &ToolCallId) -> bool {
        !self.finished.contains(id) && self.open.iter().all(|call| call.id != *id)
    }

    /// For an agent that uses an id again.
    pub(crate) fn forget_finished(&mut self, id: &ToolCallId) {
        self.finished.retain(|finished| finished != id);
    }

    /// Gives its place among the open ones.
    async fn merge(&mut self, update: ToolCallUpdate) -> Result<usize> {
        if self.is_new(&update.tool_call_id) {
            if self.open.len() == MAX_OPEN {
                self.finished.push_back(self.open[0].id.clone());
                self.open.remove(0).give_up(&self.turn).await?;
            }
            self.open.push(Call::new(update.tool_call_id.clone()));
        }
        let at = self.open.iter().position(|call| call.id == update.tool_call_id).unwrap_or(0);
        self.open[at].merge(update);
        self.finished.drain(..self.finished.len().saturating_sub(MAX_FINISHED));
        Ok(at)
    }

    pub(crate) async fn update(&mut self, update: ToolCallUpdate) -> Result<()> {
        if self.finished.contains(&update.tool_call_id) {
            return Ok(());
        }
        let status = update.fields.status;
        let at = self.merge(update).await?;
        if !matches!(status, Some(ToolCallStatus::Completed | ToolCallStatus::Failed)) {
            return Ok(());
        }
        // Those that began to run before it keep their place ahead of it.
        for earlier in self.open[..at].iter_mut().filter(|call| call.due.is_some()) {
            earlier.log_if_held(&self.turn).await?;
        }
        let mut call = self.open.remove(at);
        self.finished.push_back(call.id.clone());
        call.log_if_held(&self.turn).await?;
        let text = std::mem::take(if call.content.is_empty() {
            &mut call.raw_output
        } else {
            &mut call.content
        });
        call.settle(if status == Some(ToolCallStatus::Completed) { Ok(text) } else { Err(text) })
            .await
    }

    pub(crate) async fn ask(&mut self, update: ToolCallUpdate, question: Question) -> Result<()> {
        self.forget_finished(&update.tool_call_id);
        let at = self.merge(update).await?;
        let call = &mut self.open[at];
        let turn = self.turn.clone();
        // Only a call that was logged as asking can be asked about.
        call.settle(
            Err("The agent asked for permission first. The call follows again.".to_owned()),
        )
        .await?;
        let permission = turn.tool_policy().get(&call.name()).cloned().unwrap_or(Permission::Ask);
        let logged = call.log(&turn, permission.clone()).await?;
        if permission != Permission::Ask {
            question.answer(permission == Permission::Allow);
            return Ok(());
        }
        call.asking = Some(AbortOnDropHandle::new(tokio::spawn(async move {
            let answer = tokio::select! {
                biased;
                _ = turn.stopped() => return,
                answer = logged.ask_with(|it| it.with_scopes(vec![InteractionScope::Once])) => answer,
            };
            match answer {
                Ok(it) if it.response().outcome != InteractionOutcome::Canceled => {
                    question.answer(it.is_allowed())
                }
                Ok(_) => {}
                Err(error) => tracing::warn!(%error, "the harness could not be asked"),
            }
        })));
        Ok(())
    }

    /// When the next call that is running must be logged.
    pub(crate) fn due(&self) -> Option<Instant> {
        self.open.iter().filter_map(|call| call.due).min()
    }

    /// Those that are due by then, or with `None` all that are held.
    pub(crate) async fn log_held(&mut self, by: Option<Instant>) -> Result<()> {
        for call in self
            .open
            .iter_mut()
            .filter(|call| by.is_none_or(|by| call.due.is_some_and(|due| due <= by)))
        {
            call.log_if_held(&self.turn).await?;
        }
        Ok(())
    }

    pub(crate) async fn finish(self) -> Result<()> {
        for call in self.open {
            call.give_up(&self.turn).await?;
        }
        Ok(())
    }
}
