//! Our examples, against the schemas and through the generated types.

use bma_executor_sdk::protocol::capability::Capability;
use bma_executor_sdk::protocol::methods::{self, Direction, Method};
use bma_executor_sdk::protocol::stubs::{ExecutorHandler, Refusal, dispatch_to_executor};
use bma_executor_sdk::protocol::types::{
    AgentEvent, Capabilities, ExecutorTokenRefreshParams, JsonRpcErrorCode, TurnCancelParams,
    TurnCancelResult, TurnOutcome, TurnStartParams,
};
use bma_executor_sdk::protocol::{ToExecutor, ToHarness};
use bma_tests::project;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use crate::codegen::contract::{Contract, OURS, read_json};

pub(crate) fn example(file: &str) -> Value {
    read_json(&project(OURS).join("examples").join(file))
}

fn round_trip<T: Serialize + DeserializeOwned>(value: &Value) -> T {
    let typed: T =
        serde_json::from_str(&value.to_string()).unwrap_or_else(|error| panic!("{error}: {value}"));
    assert_eq!(serde_json::to_value(&typed).unwrap(), *value);
    typed
}

/// `schema` with every definition of the contract in one document.
pub(crate) fn bundled(contract: &Contract, mut schema: Value) -> Value {
    fn localise(value: &mut Value) {
        match value {
            Value::Object(members) => members.values_mut().for_each(localise),
            Value::Array(items) => items.iter_mut().for_each(localise),
            Value::String(text) if text.contains(".json#/") => {
                drop(text.drain(..text.find('#').unwrap()))
            }
            _ => {}
        }
    }
    let files =
        contract.0.as_object().unwrap().values().filter_map(|file| file["$defs"].as_object());
    for (name, definition) in files.flatten() {
        schema["$defs"][name] = definition.clone();
    }
    localise(&mut schema);
    schema
}

fn validator(contract: &Contract, schema: &Value) -> jsonschema::Validator {
    jsonschema::draft202012::new(&bundled(contract, json!({"allOf": [schema]}))).unwrap()
}

/// A method's params as the schema of one object.
pub(crate) fn params_schema(method: &Value) -> Value {
    let params = method["params"].as_array().unwrap();
    let schemas = params
        .iter()
        .map(|param| (param["name"].as_str().unwrap().into(), param["schema"].clone()));
    let required =
        params.iter().filter(|param| param["required"] == true).map(|param| &param["name"]);
    json!({"type": "object", "properties": schemas.collect::<Map<_, _>>(), "required": required.collect::<Vec<_>>()})
}

fn check_result<M: Method>(result: &Value) {
    round_trip::<M::Result>(result);
}

#[test]
fn every_method_has_a_valid_example_that_survives_the_bindings() {
    let contract = Contract::ours();
    let examples = example("methods.json");
    let declared = contract.0["catalog"]["methods"].as_array().unwrap();
    assert_eq!(
        (declared.len(), examples.as_object().unwrap().len()),
        (methods::TABLE.iter().filter(|it| it.removed_in.is_none()).count(), methods::TABLE.len())
    );
    for method in declared {
        let name = method["name"].as_str().unwrap();
        let example = &examples[name];
        let mut schema = params_schema(method);
        schema["additionalProperties"] = json!(false);
        let check = validator(&contract, &schema);
        check.validate(&example["params"]).unwrap_or_else(|error| panic!("{name}: {error}"));
        assert!(!check.is_valid(&json!({"unheard_of": 1})));

        let mut message = json!({"method": name, "params": example["params"]});
        message["params"]["added_later"] = json!([null, {}]);
        match methods::find(name).unwrap().direction {
            Direction::ToHarness => {
                round_trip::<ToHarness>(&message);
            }
            _ => {
                round_trip::<ToExecutor>(&message);
            }
        }
        if method["x-bma-kind"] == "request" {
            let check = validator(&contract, &method["result"]["schema"]);
            check.validate(&example["result"]).unwrap_or_else(|error| panic!("{name}: {error}"));
        }
    }
}

#[test]
#[expect(deprecated)]
fn every_result_survives_the_bindings() {
    let mut examples = example("methods.json").as_object().unwrap().clone();
    macro_rules! check {
        ($($marker:ident)*) => {
            $(check_result::<methods::$marker>(&examples.remove(methods::$marker::NAME).unwrap()["result"]);)*
        };
    }
    check! {
        AgentCustomToolResult DesktopAttach DesktopWallpaper ExecutorCapabilitiesUpdate
        ExecutorClose ExecutorDrain ExecutorHeartbeat ExecutorRegister ExecutorTokenRefresh
        FsMount FsUnmount InteractionCancel InteractionRequest InteractionResponse
        ModelTokenRefresh ProcessInterrupt ProcessList ProcessRead ProcessStart ProcessStatus
        ProcessTerminate ProcessWrite ScreenControl ScreenLive ScreenStart ScreenStop
        SessionAssign SessionClose SessionFilesSync
        SessionCompact SessionCompactCancel SessionEnded SessionEvent SessionEventDelta
        SessionHistory SessionReady SessionStatus SessionStop SessionFilesFlush SkillInstall
        TerminalAttach TerminalClose TerminalOpen ToolCall ToolCancel ToolProgress ToolResult
        ToolsTokenRefresh TurnCancel TurnInput TurnStart WorkingLogAppend WorkingLogRead
        WorkspaceBackup
    }
    assert!(examples.is_empty(), "not listed above: {:?}", examples.keys());
}

#[test]
fn every_agent_event_is_valid_and_decodes_as_its_own_variant() {
    let check = validator(&Contract::ours(), &json!({"$ref": "#/$defs/AgentEvent"}));
    let mut tags = Vec::new();
    for event in example("events.json").as_array().unwrap() {
        check.validate(event).unwrap();
        let typed = round_trip::<AgentEvent>(event);
        assert_eq!(event["type"], typed.tag());
        assert!(!format!("{typed:?}").contains("Unknown"), "{typed:?}");
        tags.push(typed.tag().to_owned());
    }
    tags.sort();
    tags.dedup();
    assert_eq!(tags, AgentEvent::known_tags());
}

#[test]
fn what_is_unknown_is_kept_and_a_known_tag_with_a_bad_body_is_not() {
    let event = round_trip::<AgentEvent>(&json!({"type": "agent.dream", "of": ["sheep"]}));
    assert_eq!((event.tag(), event.member("of")), ("agent.dream", Some(json!(["sheep"]))));
    assert_eq!(round_trip::<TurnOutcome>(&json!("paused")).as_str(), "paused");
    assert!(
        serde_json::from_value::<AgentEvent>(json!({"type": "agent.message", "content": 7}))
            .is_err()
    );
    assert!(!format!("{:?}", ExecutorTokenRefreshParams::new("hunter2")).contains("hunter2"));
}

#[test]
fn a_capability_is_granted_by_true_or_by_an_object_that_is_not_disabled() {
    for (declared, capability, is_granted) in [
        (json!({}), Capability::AGENT, false),
        (json!({"agent": {"enabled": false}}), Capability::AGENT, false),
        (json!({"agent": {"enabled": true}}), Capability::AGENT, true),
        (json!({"display": true}), Capability::DISPLAY, true),
        (json!({"display": true}), Capability::DISPLAY_DESKTOP, false),
        (json!({"display": {"desktop": true}}), Capability::DISPLAY_DESKTOP, true),
    ] {
        assert_eq!(
            capability.is_granted_by(&round_trip::<Capabilities>(&declared)),
            is_granted,
            "{declared}"
        );
    }
}

#[tokio::test]
async fn a_handler_serves_what_it_overrides_and_refuses_the_rest() {
    struct Cancels;
    impl ExecutorHandler for Cancels {
        type Error = Refusal;
        async fn handle_turn_cancel(
            &self,
            params: TurnCancelParams,
        ) -> Result<TurnCancelResult, Refusal> {
            Ok(TurnCancelResult::new(params.turn_id == "t"))
        }
    }
    let ids = r#"{"session_id": "s", "turn_id": "t"}"#;
    let served = dispatch_to_executor(&Cancels, "turn.cancel", ids).await;
    assert_eq!(served.unwrap().unwrap(), r#"{"canceled":true}"#);
    for (method, params, code) in
        [("turn.cancel", "{}", -32602), ("process.list", ids, -32012), ("x", ids, -32601)]
    {
        assert_eq!(dispatch_to_executor(&Cancels, method, params).await.unwrap_err().code, code);
    }
}

#[test]
fn numbers_and_nulls_are_read_as_other_languages_write_them() {
    fn read<T: Serialize + DeserializeOwned>(json: &str) -> Option<Value> {
        serde_json::from_str::<T>(json).ok().map(|typed| json!(typed))
    }
    let call = read::<AgentEvent>(r#"{"type": "agent.tool_use", "name": "n", "input": null}"#);
    assert_eq!(call.unwrap()["input"], json!({}));
    let start = |rest: &str| {
        let ids = r#""session_id": "s", "turn_id": "t", "input_id": "i", "input": null"#;
        read::<TurnStartParams>(&format!("{{{ids}, {rest}}}"))
    };
    let read_as = start(r#""deadline_ms": 3e4, "config": null, "metadata": {"a": null}"#).unwrap();
    assert_eq!(
        read_as,
        json!({"session_id": "s", "turn_id": "t", "input_id": "i", "input": [],
        "deadline_ms": 30_000, "metadata": {}})
    );
    for wrong in ["1.5", "1e19", "\"1\""] {
        assert_eq!(start(&format!(r#""deadline_ms": {wrong}"#)), None, "{wrong}");
    }
    assert_eq!(read::<JsonRpcErrorCode>("-32001.0"), Some(json!(-32001)));
}
