//! An agent that does things at random, and notes what the log must then hold.

use std::sync::{Arc, Mutex};

use bma_executor_sdk::executor::{AgentError, AgentHandler, EndedTurn, OpenedTurn, Turn};
use bma_executor_sdk::protocol::types::EvaluatedPermissionType::Ask;
use bma_executor_sdk::protocol::types::TurnStartParams;
use fastrand::Rng;
use serde_json::Map;

/// One call of `run_turn`. Its messages are `<index of the run> <number>`.
#[derive(Debug, Default)]
pub(super) struct Run {
    pub(super) session_id: String,
    pub(super) turn_id: String,
    /// How many processes had died before its own.
    pub(super) life: usize,
    pub(super) emitted: usize,
    pub(super) flushed: usize,
    /// Read, or reported as unread.
    pub(super) inputs: Vec<String>,
    pub(super) has_ended: bool,
    /// Whether its process died at any time afterwards, taking the outbox along.
    pub(super) has_crashed: bool,
}

#[derive(Default)]
pub(super) struct Diary {
    pub(super) runs: Vec<Run>,
    crashes: usize,
}

impl Diary {
    pub(super) fn note_crash(&mut self) {
        self.crashes += 1;
        self.runs.iter_mut().for_each(|run| run.has_crashed = true);
    }
}

pub(super) struct Talker {
    diary: Arc<Mutex<Diary>>,
    random: Mutex<Rng>,
    crashes_before: usize,
}

impl Talker {
    pub(super) fn new(diary: Arc<Mutex<Diary>>, random: Rng) -> Self {
        let crashes_before = diary.lock().unwrap().crashes;
        Self { diary, random: Mutex::new(random), crashes_before }
    }

    fn note<T>(&self, index: usize, change: impl FnOnce(&mut Run) -> T) -> T {
        change(&mut self.diary.lock().unwrap().runs[index])
    }
}

impl AgentHandler for Talker {
    async fn open_turn(&self, params: &TurnStartParams) -> Result<OpenedTurn, AgentError> {
        let pause = super::millis(&mut self.random.lock().unwrap(), 300);
        tokio::time::sleep(pause).await;
        let diary = &mut *self.diary.lock().unwrap();
        diary.runs.push(Run {
            session_id: params.session_id.clone(),
            turn_id: params.turn_id.clone(),
            life: self.crashes_before,
            inputs: vec![params.input_id.clone()],
            has_crashed: diary.crashes > self.crashes_before,
            ..Run::default()
        });
        Ok(OpenedTurn::new().with_state(diary.runs.len() - 1))
    }

    async fn run_turn(&self, turn: Turn) -> Result<(), AgentError> {
        let (index, mut random) = (turn.take_state().unwrap(), self.random.lock().unwrap().fork());
        for _ in 0..random.u8(1..12) {
            match random.u8(..10) {
                0 => {
                    turn.flush().await?;
                    self.note(index, |run| run.flushed = run.emitted);
                }
                1 => drop(turn.tool_call("bash", Map::new(), Ask).await?.ask().await?),
                2 => drop(turn.request_custom_tool("look", Map::new()).await?.result().await?),
                3 | 4 => tokio::time::sleep(super::millis(&mut random, 1500)).await,
                5 => {
                    let next = turn.inputs().try_next();
                    self.note(index, |run| run.inputs.extend(next.map(|next| next.input_id)));
                }
                _ => {
                    turn.say(format!("{index} {}", self.note(index, |run| run.emitted))).await?;
                    self.note(index, |run| run.emitted += 1);
                }
            }
        }
        Ok(())
    }

    async fn turn_ended(&self, ended: EndedTurn) {
        let diary = &mut *self.diary.lock().unwrap();
        let is_it =
            |run: &&mut Run| run.turn_id == ended.turn_id && !run.has_ended && !run.has_crashed;
        let Some(run) = diary.runs.iter_mut().find(is_it) else { return };
        run.inputs.extend(ended.unread_inputs.into_iter().map(|input| input.input_id));
        run.has_ended = true;
    }
}
