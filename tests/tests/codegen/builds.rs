//! Programs that were written before a change of the contract, built after it.

use std::fs;
use std::path::Path;

use bma_codegen::Generator;
use bma_codegen::diff::Level;
use bma_executor_sdk::protocol::CONTRACT_VERSION;
use bma_tests::project;
use serde_json::json;

use crate::codegen::contract::Contract;
use crate::codegen::sample::{changes, sample};
use crate::codegen::user_crate::{SERDE, cargo, new_crate, succeeds};

#[test]
#[ignore = "builds another crate"]
fn a_program_still_compiles_after_each_change_that_is_not_breaking() {
    let user = new_crate("mild-changes", SERDE);
    let compiles = |versions: &[Contract]| {
        let mut source = String::new();
        let program = project("tests/programs/shop.rs");
        for (number, contract) in versions.iter().enumerate() {
            Generator::new(contract.write().path())
                .write(user.path().join(format!("src/v{number}")))
                .unwrap();
            source += &format!(
                "pub mod v{number}; pub mod p{number} {{ use crate::v{number} as wire; include!({program:?}); }}\n"
            );
        }
        fs::write(user.path().join("src/lib.rs"), source).unwrap();
        cargo(user.path(), Path::new(""), "check")
    };
    let all: Vec<_> = changes().iter().map(|(.., edits)| sample().edited(edits)).collect();
    let is_mild = |new: &&Contract| sample().diff(new).unwrap().worst() < Some(Level::Breaking);
    let mild: Vec<_> = all.iter().filter(is_mild).cloned().chain([sample()]).collect();
    assert!(mild.len() > 10);
    succeeds(compiles(&mild));
    assert!(
        !compiles(&[sample().with("/shop/$defs/Order/required/-", "note".into())]).status.success()
    );
}

#[test]
#[ignore = "builds the sdk again"]
fn a_bump_needs_no_edit_and_its_new_method_is_callable() {
    let text = json!({"type": "string"});
    let bumped = Contract::ours().edited(&json!({
        "/catalog/info/version": "99.0.0",
        "/catalog/methods/-": {
            "name": "session.rename", "x-bma-direction": "harness-to-executor", "x-bma-kind": "request",
            "x-bma-channel": "control", "x-bma-since": "bma.executor.v1.1", "x-bma-capability": "agent",
            "params": [{"name": "title", "required": true, "schema": text}],
            "result": {"name": "Ack", "schema": {"$ref": "schemas/common.json#/$defs/Ack"}},
        },
        "/agent/$defs/AgentPlanEvent": {"type": "object", "required": ["type", "plan"],
            "properties": {"type": {"type": "string", "const": "agent.plan"}, "plan": text}},
        "/agent/$defs/AgentEvent/oneOf/-": {"$ref": "agent.json#/$defs/AgentPlanEvent"},
        "/agent/$defs/AgentEventType/enum/-": "agent.plan",
        "/agent/$defs/TurnOutcome/enum/-": "paused",
        "/agent/$defs/AgentTurnConfig/properties/temperature": {"type": "number"},
        "/agent/$defs/AgentMessageEvent/properties/language": text,
    }));
    let old = Contract::ours().write();
    let new = bumped.write();
    let sdk = format!(
        "bma-executor-sdk = {{ path = {:?}, features = [\"regenerate\"] }}",
        project("sdk")
    );
    let user = new_crate(
        "sdk-user",
        &format!("{sdk}\ntokio = {{ version = \"1\", features = [\"full\"] }}"),
    );
    for program in ["unedited.rs", "after_bump.rs"] {
        fs::copy(
            project("tests/programs").join(program),
            user.path().join("src/bin").join(program),
        )
        .unwrap();
    }
    fs::copy(project("sdk/examples/quickstart.rs"), user.path().join("src/bin/quickstart.rs"))
        .unwrap();
    let before = succeeds(cargo(user.path(), old.path(), "run --bin unedited"));
    let after = succeeds(cargo(user.path(), new.path(), "run --bin unedited"));
    assert_eq!(before, format!("{CONTRACT_VERSION} completed 0.5 paused\n"));
    assert_eq!(after, "99.0.0 completed 0.5 paused\n");
    assert_eq!(
        succeeds(cargo(user.path(), new.path(), "run --bin after_bump")),
        "true agent.plan\n"
    );

    assert!(
        succeeds(cargo(user.path(), new.path(), "run --bin quickstart")).ends_with("completed\n")
    );

    // The sdk names nothing that came after the oldest revision that it supports.
    let oldest = Contract::ours().edited(&json!({
        "/agent/$defs/AgentCapability/properties/history_rebuild": null,
        "/agent/$defs/AgentCapability/properties/platform_tools": null,
        "/agent/$defs/AgentToolResultEvent/properties/bma_files": null,
        "/agent/$defs/AgentTurnConfig/properties/platform_tools": null,
    }));
    succeeds(cargo(user.path(), oldest.write().path(), "check --bin unedited"));

    let examples = "check -p bma-executor-sdk --examples --features regenerate";
    succeeds(cargo(&project(""), new.path(), examples));
    let unregenerated = cargo(&project(""), new.path(), "check -p bma-executor-protocol");
    assert!(
        String::from_utf8_lossy(&unregenerated.stderr).contains("turn on the feature `regenerate`")
    );
}

#[test]
#[ignore = "builds the sdk again"]
fn the_manuals_v1_bindings_call_and_serve_over_the_sdks_connection() {
    let manual = fs::read_to_string(project("docs/tools.md")).unwrap();
    let snippet = manual.split("```rust,ignore").nth(1).unwrap().split("```").next().unwrap();
    let sdk = format!(
        "bma-executor-sdk = {{ path = {:?}, features = [\"regenerate\"] }}",
        project("sdk")
    );
    let user = new_crate(
        "v1-user",
        &format!("{sdk}\n{SERDE}\ntokio = {{ version = \"1\", features = [\"full\"] }}"),
    );
    let contract = project("contracts/bma/executor");
    Generator::new(&contract).protocol("v1.0").write(user.path().join("src/wire")).unwrap();
    let main = fs::read_to_string(project("tests/fixtures/v1_main.rs")).unwrap();
    fs::write(user.path().join("src/main.rs"), [snippet, &main].concat()).unwrap();
    assert_eq!(succeeds(cargo(user.path(), &contract, "run --quiet")), "ended s\nstopped: true\n");
}
