//! Reads a ledger of format 1, which stores of formats 1 and 2 hold. It is rewritten at its next step.

use std::sync::Arc;

use bma_executor_rpc::json::Unknown;
use serde::Deserialize;
use serde_json::{Value, json};

use super::conversation::Stage;

/// All its members stand side by side. Those not named here are the same in format 2.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Format1 {
    next_position: u64,
    epoch: u64,
    acked: i64,
    remembered_from: u64,
    owner: Option<String>,
    generation: u64,
    lost_at: u64,
    is_on_trial: bool,
    expects_ended: bool,
    abandoned_turn: Option<String>,
    earlier_owners: Vec<String>,
    /// Each is an executor and its turn.
    stranded_turns: Vec<(String, String)>,
    conversation: u64,
    closure: Closure,
    close_attempt: Option<Arc<str>>,
    was_last_close_asked: bool,
    history_start: Option<u64>,
    session_ref: Option<String>,
    #[serde(flatten)]
    others: Unknown,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Closure {
    #[default]
    Open,
    Asked(Arc<str>),
    Closed,
}

/// The same ledger in the stored form of format 2.
pub(super) fn from_format_1(state: &str) -> serde_json::Result<Value> {
    let old: Format1 = serde_json::from_str(state)?;
    // Store format 1 kept an earlier owner's `lost_at`, and noted no position with it.
    let lacks_position = old.lost_at != 0 && old.remembered_from == 0;
    let remembered_from = if lacks_position { old.next_position } else { old.remembered_from };
    let owner = old.owner.map(|id| {
        json!({
            "id": id,
            "generation": old.generation,
            "lost_at": old.lost_at.min(old.generation),
            "is_on_trial": old.is_on_trial,
            "expects_ended": old.expects_ended,
            "abandoned_turn": old.abandoned_turn,
        })
    });
    let abandoned = old
        .stranded_turns
        .iter()
        .map(|(executor_id, turn_id)| json!({"executor_id": executor_id, "turn_id": turn_id}));
    let stage = match old.closure {
        Closure::Open => Stage::Open,
        Closure::Asked(reason) => Stage::Closing { reason, only_attempt: old.close_attempt },
        Closure::Closed if old.was_last_close_asked => Stage::Closed,
        Closure::Closed => Stage::Dropped,
    };
    let mut others = old.others;
    others.remove("may_have_returned");
    others.remove("unanswered_inputs");
    let mut new = Value::from_iter(others);
    new["format"] = json!(2);
    new["next_position"] = json!(old.next_position);
    new["numbering"] =
        json!({"epoch": old.epoch, "acked": old.acked, "remembered_from": remembered_from});
    new["owner"] = json!(owner);
    new["former_owners"] =
        json!({"ids": old.earlier_owners, "abandoned_turns": Vec::from_iter(abandoned)});
    new["conversation"] = json!({
        "number": old.conversation,
        "stage": stage,
        "history_start": old.history_start,
        "session_ref": old.session_ref,
    });
    Ok(new)
}
