//! An agent's updates and its requests for permission. What is unknown in one costs only that part.

use agent_client_protocol::v1::schema::{
    ConfigOptionUpdate, ContentBlock, CurrentModeUpdate, PermissionOptionId, PermissionOptionKind,
    Plan, SessionId, ToolCallUpdate,
};
use serde::Deserialize;

use serde_json::value::RawValue;

use super::answers::Usage;
use super::{Maybe, parse};

/// It can be read however heavy or deep the rest is.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Addressed {
    pub session_id: SessionId,
    pub update: Option<Box<RawValue>>,
}

pub(crate) enum Update {
    Message(Chunk),
    Thought(Chunk),
    NewCall(ToolCallUpdate),
    Call(ToolCallUpdate),
    Plan(Plan),
    Options(ConfigOptionUpdate),
    Mode(CurrentModeUpdate),
    /// It has no event in the protocol, and is not even parsed.
    Other,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Chunk {
    pub content: Maybe<ContentBlock>,
    pub message_id: Option<String>,
    #[serde(rename = "_meta")]
    pub meta: Option<Maybe<ChunkMeta>>,
}

/// Qwen Code tells here of each call of its model.
#[derive(Deserialize)]
pub(crate) struct ChunkMeta {
    pub usage: Usage,
}

impl Update {
    pub(crate) fn read(json: &RawValue) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Kind {
            #[serde(rename = "sessionUpdate")]
            name: String,
        }
        let kind: Kind =
            serde_json::from_str(json.get()).map_err(|_| "it has no `sessionUpdate`")?;
        Ok(match kind.name.as_str() {
            "agent_message_chunk" => Self::Message(parse(json)?),
            "agent_thought_chunk" => Self::Thought(parse(json)?),
            "tool_call" => Self::NewCall(parse(json)?),
            "tool_call_update" => Self::Call(parse(json)?),
            "plan" => Self::Plan(parse(json)?),
            "config_option_update" => Self::Options(parse(json)?),
            "current_mode_update" => Self::Mode(parse(json)?),
            _ => Self::Other,
        })
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct PermissionRequest {
    pub tool_call: ToolCallUpdate,
    pub options: Options,
}

#[derive(Deserialize)]
pub(crate) struct Options(Vec<Maybe<Choice>>);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Choice {
    option_id: PermissionOptionId,
    kind: PermissionOptionKind,
}

impl Options {
    /// By kind, since ids and places say nothing. Only ever for once: agents keep `allow_always` for
    /// other sessions too.
    pub(crate) fn choose(self, is_allowed: bool) -> Option<PermissionOptionId> {
        let kind = if is_allowed {
            PermissionOptionKind::AllowOnce
        } else {
            PermissionOptionKind::RejectOnce
        };
        self.0
            .into_iter()
            .filter_map(Maybe::known)
            .find(|choice| choice.kind == kind)
            .map(|choice| choice.option_id)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn an_option_of_an_unknown_kind_is_passed_over() {
        let options = json!([{"optionId": "a", "kind": "allow_for_project"}, {"optionId": "b", "kind": "allow_once"}]);
        let choose =
            |is_allowed| from_value::<Options>(options.clone()).unwrap().choose(is_allowed);
        assert_eq!((choose(true), choose(false)), (Some("b".into()), None));
    }

    #[test]
    fn weight_and_depth_fail_only_an_update_that_matters() {
        for output in [format!("[{}0]", "{},".repeat(1 << 20)), "[".repeat(500) + &"]".repeat(500)]
        {
            let read = |kind| {
                let json = format!(
                    r#"{{"sessionUpdate":"{kind}","toolCallId":"c","rawOutput":{output}}}"#
                );
                Update::read(&RawValue::from_string(json).unwrap())
            };
            assert!(read("tool_call_update").is_err() && read("available_commands_update").is_ok());
        }
    }
}
