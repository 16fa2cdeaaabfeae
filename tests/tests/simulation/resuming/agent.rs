//! An agent that resumes its turns. Each input has a plan of steps, which follows from its id alone.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use bma_executor_sdk::executor::{AgentError, AgentHandler, OpenCall, ToolCall, Turn};
use bma_executor_sdk::protocol::types::EvaluatedPermissionType::{Allow, Ask};
use bma_executor_sdk::{Result, text_content};
use fastrand::Rng;
use serde_json::Map;
use tokio::sync::watch;
use tokio::time::sleep;

use super::memory::steps_in;
use crate::simulation::agent::{EFFECT, while_awake};
use crate::simulation::millis;

/// What the agents really did and saw.
#[derive(Default)]
pub struct Facts {
    /// How often each effect has begun, by the name of its step.
    pub effects: BTreeMap<String, usize>,
    /// By input, for each run on it, the steps of other inputs that its history had.
    pub recalled: BTreeMap<String, Vec<Vec<String>>>,
}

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
    facts: Arc<Mutex<Facts>>,
    is_frozen: watch::Receiver<bool>,
}

impl Worker {
    pub fn new(facts: Arc<Mutex<Facts>>, is_frozen: watch::Receiver<bool>) -> Self {
        Self { facts, is_frozen }
    }

    async fn finish(&self, call: ToolCall) -> Result<()> {
        if call.must_ask() && !call.ask().await?.is_allowed() {
            return call.fail("denied").await;
        }
        let name = call.name().to_owned();
        let effect = async {
            *self.facts.lock().unwrap().effects.entry(name.clone()).or_default() += 1;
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
        let steps = [steps_in(&turn.history().await?), steps_in(&turn.progress()?)].concat();
        let input_id = &turn.params().input_id;
        let (own, of_others): (Vec<_>, _) =
            steps.into_iter().partition(|step| step.starts_with(input_id));
        self.facts.lock().unwrap().recalled.entry(input_id.clone()).or_default().push(of_others);
        Ok(own.len())
    }

    async fn work(&self, turn: &Turn) -> Result<(), AgentError> {
        let input_id = &turn.params().input_id;
        // The other half start over.
        let done = if fastrand::bool() { self.catch_up(turn).await? } else { 0 };
        for (name, step) in plan(input_id).into_iter().skip(done) {
            sleep(millis(&mut dice_of(&name), 400)).await;
            if dice_of(&name).u8(..6) == 0 {
                turn.compact().await?;
            }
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
        while_awake(&self.is_frozen, self.work(&turn)).await
    }
}
