//! Carries out a transcript's steps on a turn.

use std::collections::HashMap;
use std::sync::Arc;

use agent_client_protocol::v1::schema::ToolCallId;
use bma_executor_sdk::executor::{MessageStream, ToolCall, Turn};
use bma_executor_sdk::protocol::types::{
    EvaluatedPermissionType as Permission, InteractionOutcome, InteractionScope,
};
use bma_executor_sdk::{Result, text_content};
use tokio_util::task::AbortOnDropHandle;

use crate::inbox::Question;
use crate::mapping::{Shown, Step, TextKind, policy};

pub(crate) struct Recorder {
    turn: Turn,
    text: Option<MessageStream>,
    calls: HashMap<ToolCallId, Arc<ToolCall>>,
    questions: HashMap<ToolCallId, AbortOnDropHandle<()>>,
}

impl Recorder {
    pub(crate) fn new(turn: &Turn) -> Self {
        Self { turn: turn.clone(), text: None, calls: HashMap::new(), questions: HashMap::new() }
    }

    /// `question` is the request that an `Ask` among them stands for.
    pub(crate) async fn record(
        &mut self,
        steps: Vec<Step>,
        mut question: Option<Question>,
    ) -> Result<()> {
        for step in steps {
            match step {
                Step::Write(TextKind::Message, text) => {
                    self.text.get_or_insert_with(|| self.turn.message()).push(&text)
                }
                Step::Write(TextKind::Thinking, text) => {
                    self.text.get_or_insert_with(|| self.turn.thinking()).push(&text)
                }
                Step::EndText => {
                    if let Some(text) = self.text.take() {
                        text.finish().await?;
                    }
                }
                Step::Use(id, call) => drop(self.log(id, call, Permission::Allow).await?),
                Step::Ask(id, call) => self.ask(id, call, question.take()).await?,
                Step::Finish(id, result) => self.finish(&id, result).await?,
            }
        }
        Ok(())
    }

    async fn log(
        &mut self,
        id: ToolCallId,
        call: Shown,
        permission: Permission,
    ) -> Result<Arc<ToolCall>> {
        let logged = Arc::new(self.turn.report_tool_call(call.name, call.input, permission).await?);
        self.calls.insert(id, logged.clone());
        Ok(logged)
    }

    async fn ask(&mut self, id: ToolCallId, call: Shown, question: Option<Question>) -> Result<()> {
        let permission = policy::decide(|name| self.turn.tool_policy().get(name), &call);
        let logged = self.log(id.clone(), call, permission.clone()).await?;
        match question {
            Some(question) if permission == Permission::Ask => {
                let asking = tokio::spawn(ask_the_user(self.turn.clone(), logged, question));
                self.questions.insert(id, AbortOnDropHandle::new(asking));
            }
            Some(question) => question.answer(permission == Permission::Allow),
            None => {}
        }
        Ok(())
    }

    /// A question that is still open is withdrawn.
    async fn finish(&mut self, id: &ToolCallId, result: Result<String, String>) -> Result<()> {
        if let Some(asking) = self.questions.remove(id) {
            asking.abort();
            let _ = asking.await;
        }
        match (self.calls.remove(id).and_then(Arc::into_inner), result) {
            (Some(logged), Ok(text)) => logged.finish(text_content(text)).await,
            (Some(logged), Err(text)) => logged.fail(text).await,
            (None, _) => Ok(()),
        }
    }
}

async fn ask_the_user(turn: Turn, call: Arc<ToolCall>, question: Question) {
    let answer = tokio::select! {
        biased;
        _ = turn.stopped() => return,
        answer = call.ask_with(|it| it.with_scopes(vec![InteractionScope::Once])) => answer,
    };
    match answer {
        Ok(answer) if answer.response().outcome == InteractionOutcome::Canceled => {}
        Ok(answer) => question.answer(answer.is_allowed()),
        Err(error) => tracing::warn!(%error, "the harness could not be asked"),
    }
}
