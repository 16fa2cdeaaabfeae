//! An agent that resumes its turns. Each input has a plan of steps, which follows from its id alone.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use bma_executor_sdk::executor::{AgentError, AgentHandler, HistoryItem, OpenCall, ToolCall, Turn};
use bma_executor_sdk::protocol::types::EvaluatedPermissionType::{Allow, Ask};
use bma_executor_sdk::{Result, text_content};
use fastrand::Rng;
use serde_json::Map;
use tokio::sync::watch;
use tokio::time::sleep;

use crate::simulation::agent::{EFFECT, while_awake};
use crate::simulation::millis;

/// How often each effect has begun, by the name of its step.
pub type Effects = Mutex<BTreeMap<String, usize>>;

#[derive(Clone, Copy, PartialEq)]
pub enum Step {
    Say,
    Effect,
    ApprovedEffect,
    CustomTool,
}

fn dice_of(name: &str) -> Rng {
    Rng::with_seed(
        name.bytes().fold(0, |seed: u64, byte| seed.wrapping_mul(131).wrapping_add(byte.into())),
    )
}

/// Each step with its name, which is what it says or the tool that it calls.
pub fn plan(input_id: &str) -> Vec<(String, Step)> {
    let mut dice = dice_of(input_id);
    let kinds = [Step::Say, Step::Effect, Step::ApprovedEffect, Step::CustomTool];
    let count = dice.usize(1..6);
    (0..count).map(|number| (format!("{input_id}/{number}"), kinds[dice.usize(..4)])).collect()
}

pub struct Worker {
    effects: Arc<Effects>,
    is_frozen: watch::Receiver<bool>,
}

impl Worker {
    pub fn new(effects: Arc<Effects>, is_frozen: watch::Receiver<bool>) -> Self {
        Self { effects, is_frozen }
    }

    async fn finish(&self, call: ToolCall) -> Result<()> {
        if call.must_ask() && !call.ask().await?.is_allowed() {
            return call.fail("denied").await;
        }
        let name = call.name().to_owned();
        let effect = async {
            *self.effects.lock().unwrap().entry(name.clone()).or_default() += 1;
            sleep(millis(&mut dice_of(&name), 1500)).await;
            Ok::<_, String>(text_content(EFFECT))
        };
        call.run(effect).await.map(drop)
    }

    /// Gives the number of steps that are done.
    async fn catch_up(&self, turn: &Turn) -> Result<usize> {
        for call in turn.take_open_calls() {
            match call {
                OpenCall::Own(call) => self.finish(*call).await?,
                OpenCall::Custom(call) => drop(call.result().await?),
                _ => unreachable!(),
            }
        }
        let is_a_step =
            |item: &&HistoryItem| matches!(item, HistoryItem::Agent(_) | HistoryItem::ToolCall(_));
        Ok(turn.progress()?.iter().filter(is_a_step).count())
    }

    async fn work(&self, turn: &Turn) -> Result<()> {
        let input_id = &turn.params().input_id;
        // The other half start over.
        let done = if fastrand::bool() { self.catch_up(turn).await? } else { 0 };
        for (name, step) in plan(input_id).into_iter().skip(done) {
            sleep(millis(&mut dice_of(&name), 400)).await;
            match step {
                Step::Say => drop(turn.say(name).await?),
                Step::Effect => self.finish(turn.tool_call(name, Map::new(), Allow).await?).await?,
                Step::ApprovedEffect => {
                    self.finish(turn.tool_call(name, Map::new(), Ask).await?).await?
                }
                Step::CustomTool => {
                    drop(turn.request_custom_tool(name, Map::new()).await?.result().await?)
                }
            }
        }
        Ok(())
    }
}

impl AgentHandler for Worker {
    async fn run_turn(&self, turn: Turn) -> Result<(), AgentError> {
        Ok(while_awake(&self.is_frozen, self.work(&turn)).await?)
    }
}
