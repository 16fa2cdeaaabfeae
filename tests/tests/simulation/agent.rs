//! An agent that does things at random, and notes what the log must then hold.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use bma_executor_sdk::ErrorKind;
use bma_executor_sdk::executor::{
    AgentError, AgentHandler, EndedTurn, HistoryItem, OpenedTurn, Turn,
};
use bma_executor_sdk::protocol::types::EvaluatedPermissionType::Ask;
use bma_executor_sdk::protocol::types::TurnStartParams;
use fastrand::Rng;
use serde_json::Map;
use tokio::time::sleep;

use crate::diary::{Diary, Run};
use crate::millis;

pub struct Talker {
    diary: Arc<Mutex<Diary>>,
    executor: usize,
    has_file: bool,
    reads_inputs: bool,
    hands_over_state: bool,
    random: Mutex<Rng>,
    /// By session: the index of the run that has not ended.
    running: Mutex<BTreeMap<String, usize>>,
}

impl Talker {
    pub fn new(diary: Arc<Mutex<Diary>>, executor: usize, has_file: bool, mut random: Rng) -> Self {
        let (reads_inputs, hands_over_state) = (random.bool(), random.bool());
        let (random, running) = (Mutex::new(random), Mutex::default());
        Self { diary, executor, has_file, reads_inputs, hands_over_state, random, running }
    }

    fn note<T>(&self, index: usize, change: impl FnOnce(&mut Run) -> T) -> T {
        change(&mut self.diary.lock().unwrap().runs[index])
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
                if !call.ask().await?.is_allowed() && random.bool() {
                    call.ask().await?;
                }
            }
            2 => drop(turn.request_custom_tool("look", Map::new()).await?.result().await?),
            3 | 4 => sleep(millis(random, 1500)).await,
            5 if self.reads_inputs => {
                let next = turn.inputs().try_next();
                self.note(index, |run| run.answered.extend(next.map(|next| next.input_id)));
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
        Ok(match self.hands_over_state {
            true => OpenedTurn::new().with_state(params.input_id.clone()),
            false => OpenedTurn::new(),
        })
    }

    async fn run_turn(&self, turn: Turn) -> Result<(), AgentError> {
        let (input_id, session_id) = (&turn.params().input_id, turn.session_id().to_owned());
        assert!(turn.text().starts_with(input_id));
        assert_eq!(turn.take_state(), self.hands_over_state.then(|| input_id.clone()));
        let index =
            *self.running.lock().unwrap().entry(session_id).or_insert_with(|| self.begin(&turn));
        self.note(index, |run| run.answered.push(input_id.clone()));
        let mut random = self.random.lock().unwrap().fork();
        if random.bool() && self.note(index, |run| run.answered.len() == 1) {
            let id = |item| match item {
                HistoryItem::User(said) | HistoryItem::Agent(said) => Some(said.id),
                HistoryItem::ToolCall(call) => Some(call.id),
                _ => None,
            };
            let history = turn.history().await.ok();
            self.note(index, |run| {
                run.history = history.map(|it| it.into_iter().filter_map(id).collect())
            });
        }
        for _ in 0..random.u8(1..10) {
            if let Err(error) = self.act(&turn, index, &mut random).await {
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
