//! An agent that does things at random, and notes what the log must then hold.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use bma_executor_sdk::executor::{
    AgentError, AgentHandler, EndedTurn, HistoryItem, OpenedTurn, Turn,
};
use bma_executor_sdk::protocol::types::EvaluatedPermissionType::Ask;
use bma_executor_sdk::protocol::types::TurnStartParams;
use bma_executor_sdk::{BlockText, ErrorKind, text_content};
use fastrand::Rng;
use serde_json::Map;
use tokio::sync::watch;
use tokio::time::sleep;

use crate::simulation::diary::{Act, Cause, Diary, Run};
use crate::simulation::millis;

pub const EFFECT: &str = "it ran";

pub struct Talker {
    diary: Arc<Mutex<Diary>>,
    is_frozen: watch::Receiver<bool>,
    executor: usize,
    has_file: bool,
    reads_inputs: bool,
    hands_over_state: bool,
    random: Mutex<Rng>,
    /// By session: the index of the run that has not ended.
    running: Mutex<BTreeMap<String, usize>>,
}

/// Polls `work` only while the machine is not frozen.
pub async fn while_awake<T>(is_frozen: &watch::Receiver<bool>, work: impl Future<Output = T>) -> T {
    let mut work = std::pin::pin!(work);
    let mut is_frozen = is_frozen.clone();
    loop {
        is_frozen.wait_for(|is_frozen| !is_frozen).await.unwrap();
        tokio::select! {
            biased;
            _ = is_frozen.changed() => {}
            output = &mut work => return output,
        }
    }
}

impl Talker {
    pub fn new(
        diary: Arc<Mutex<Diary>>,
        is_frozen: watch::Receiver<bool>,
        executor: usize,
        has_file: bool,
        mut random: Rng,
    ) -> Self {
        let reads_inputs = random.bool();
        let hands_over_state = random.bool();
        let random = Mutex::new(random);
        let running = Mutex::default();
        Self {
            diary,
            is_frozen,
            executor,
            has_file,
            reads_inputs,
            hands_over_state,
            random,
            running,
        }
    }

    fn note<T>(&self, index: usize, change: impl FnOnce(&mut Run) -> T) -> T {
        change(&mut self.diary.lock().unwrap().runs[index])
    }

    fn act_on(&self, index: usize, cause: Cause) {
        let time = self.diary.lock().unwrap().now();
        self.note(index, |run| run.acts.push(Act { cause, time, next_message: run.emitted }));
    }

    fn begin(&self, turn: &Turn) -> usize {
        let diary = &mut *self.diary.lock().unwrap();
        diary.note(format_args!("e{} runs {}", self.executor, turn.turn_id()));
        diary.runs.push(Run {
            session_id: turn.session_id().to_owned(),
            turn_id: turn.turn_id().to_owned(),
            executor: self.executor,
            began: diary.now(),
            has_file: self.has_file,
            ..Run::default()
        });
        diary.runs.len() - 1
    }

    async fn act(
        &self,
        turn: &Turn,
        index: usize,
        random: &mut Rng,
    ) -> bma_executor_sdk::Result<()> {
        match random.u8(..10) {
            0 => {
                turn.flush().await?;
                self.note(index, |run| run.flushed = run.emitted);
            }
            1 => {
                let call = turn.tool_call("bash", Map::new(), Ask).await?;
                for _ in 0..random.u8(1..3) {
                    if call.ask().await?.is_allowed() {
                        self.act_on(index, Cause::Allowed(call.id().to_owned()));
                        sleep(millis(random, 500)).await;
                        return call.finish(text_content(EFFECT)).await;
                    }
                    self.act_on(index, Cause::Denied(call.id().to_owned()));
                }
            }
            2 => {
                let result = turn.request_custom_tool("look", Map::new()).await?.result().await?;
                self.act_on(index, Cause::CustomResult(result.tool_use_id));
            }
            3 | 4 => sleep(millis(random, 1500)).await,
            5 if self.reads_inputs => {
                if let Some(next) = turn.inputs().try_next() {
                    self.act_on(index, Cause::Input(next.input_id.clone()));
                    self.note(index, |run| run.answered.push(next.input_id));
                }
            }
            step => {
                let text = format!("{index} {}", self.note(index, |run| run.emitted));
                if step % 2 == 0 {
                    turn.say(text).await?;
                } else {
                    let mut message = turn.message();
                    message.push(&text);
                    message.finish().await?;
                }
                self.note(index, |run| run.emitted += 1);
            }
        }
        Ok(())
    }
}

impl AgentHandler for Talker {
    async fn open_turn(&self, params: &TurnStartParams) -> Result<OpenedTurn, AgentError> {
        let pause = millis(&mut self.random.lock().unwrap(), 300);
        sleep(pause).await;
        Ok(if self.hands_over_state {
            OpenedTurn::new().with_state(params.input_id.clone())
        } else {
            OpenedTurn::new()
        })
    }

    async fn run_turn(&self, turn: Turn) -> Result<(), AgentError> {
        let input_id = &turn.params().input_id;
        let session_id = turn.session_id().to_owned();
        assert!(turn.text().starts_with(input_id));
        assert_eq!(turn.take_state(), self.hands_over_state.then(|| input_id.clone()));
        let index =
            *self.running.lock().unwrap().entry(session_id).or_insert_with(|| self.begin(&turn));
        self.note(index, |run| run.answered.push(input_id.clone()));
        self.act_on(index, Cause::Input(input_id.clone()));
        let mut random = self.random.lock().unwrap().fork();
        if random.bool() && self.note(index, |run| run.answered.len() == 1) {
            let id = |item| match item {
                HistoryItem::User(said) | HistoryItem::Agent(said) => Some(said.id),
                HistoryItem::ToolCall(call) => Some(call.id),
                _ => None,
            };
            let history = turn.history().await.ok();
            for item in history.iter().flatten() {
                if let HistoryItem::ToolResult(result) = item {
                    self.note(index, |run| {
                        run.recalled_results.insert(result.call_id.clone(), result.content.text())
                    });
                }
            }
            self.note(index, |run| {
                run.history = history.map(|it| it.into_iter().filter_map(id).collect())
            });
        }
        for _ in 0..random.u8(1..10) {
            if let Err(error) =
                while_awake(&self.is_frozen, self.act(&turn, index, &mut random)).await
            {
                self.note(index, |run| run.has_failed = error.kind() == ErrorKind::Storage);
                return Err(error.into());
            }
        }
        Ok(())
    }

    async fn turn_ended(&self, ended: EndedTurn) {
        if let Some(index) = self.running.lock().unwrap().remove(&ended.session_id) {
            let unread = ended.unread_inputs.into_iter().map(|input| input.input_id).collect();
            self.note(index, |run| (run.reported_unread, run.has_ended) = (unread, true));
        }
    }
}
