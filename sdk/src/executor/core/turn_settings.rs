//! Holds a turn's settings against what its agent has declared.

use std::collections::BTreeSet;

use bma_executor_rpc::Result;
use bma_executor_rpc::ids::sha256_hex;
use bma_executor_rpc::json::require;

use super::tool_policy::ToolPolicy;
use crate::protocol::capability::Capability;
use crate::protocol::stubs::Refusal;
use crate::protocol::types::{
    AgentModel, AgentTurnConfig, Capabilities, InputSkillDocument, InputSkillReceipt,
    InputSkillVersionReceipt, TurnStartParams,
};

const MAX_SKILLS: usize = 10;
const MAX_SKILL_BYTES: usize = 64 << 10;
const MAX_BYTES_OF_ALL_SKILLS: usize = 256 << 10;

/// Gives the receipt for the turn's skills, if it has any.
pub(crate) fn check(
    start: &TurnStartParams,
    declared: &Capabilities,
) -> Result<Option<InputSkillReceipt>> {
    ToolPolicy::of_turn(start)?;
    let Some(config) = &start.config else { return Ok(None) };
    let models = declared.agent.as_ref().and_then(|agent| agent.models.as_deref());
    check_model(config, models.unwrap_or_default())?;
    require(config.input_skill_receipt.is_none(), "only a result has input_skill_receipt")?;
    let Some(skills) = &config.input_skills else { return Ok(None) };
    if !Capability::AGENT_INPUT_SKILLS.is_granted_by(declared) {
        return Err(Refusal::undeclared(Capability::AGENT_INPUT_SKILLS).into());
    }
    check_skills(skills)?;
    let version = |skill: &InputSkillDocument| {
        InputSkillVersionReceipt::new(&skill.body_sha256, &skill.revision_id, &skill.skill_id)
    };
    Ok(Some(InputSkillReceipt::new(&start.input_id, skills.iter().map(version).collect())))
}

/// An agent that lists no model takes any, and a model that lists no level likewise.
fn check_model(config: &AgentTurnConfig, declared: &[AgentModel]) -> Result<()> {
    if declared.is_empty() {
        return Ok(());
    }
    let asked = config.model.as_ref().filter(|id| !id.is_empty());
    let meant: Vec<_> =
        declared.iter().filter(|model| asked.is_none_or(|id| *id == model.id)).collect();
    require(!meant.is_empty(), "config.model is none of the models that the agent has declared")?;
    let Some(level) = config.thinking_level.as_ref().filter(|level| !level.is_empty()) else {
        return Ok(());
    };
    let has_level = |model: &&AgentModel| {
        let levels = model.thinking_levels.as_deref().unwrap_or_default();
        levels.is_empty() || levels.contains(level)
    };
    require(meant.iter().any(has_level), "config.thinking_level is none that the model has")
}

fn check_skills(skills: &[InputSkillDocument]) -> Result<()> {
    require((1..=MAX_SKILLS).contains(&skills.len()), "input_skills has 1 to 10 documents")?;
    let ids: BTreeSet<_> = skills.iter().map(|skill| &skill.skill_id).collect();
    require(ids.len() == skills.len(), "input_skills has a skill_id twice")?;
    let bytes: usize = skills.iter().map(|skill| skill.body.len()).sum();
    require(bytes <= MAX_BYTES_OF_ALL_SKILLS, "input_skills has at most 256 KiB in all")?;
    for skill in skills {
        if let Err(violation) = skill.validate() {
            return require(false, &format!("a skill is malformed: {violation}"));
        }
        require(skill.body.len() <= MAX_SKILL_BYTES, "a skill has at most 64 KiB")?;
        let digest = sha256_hex(skill.body.as_bytes());
        require(digest == skill.body_sha256, "a skill's body differs from its body_sha256")?;
    }
    Ok(())
}
