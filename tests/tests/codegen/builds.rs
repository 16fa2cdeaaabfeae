//! Programs that were written before a change of the contract, built after it.

use std::fs;
use std::path::Path;
use std::process::{Command, Output};

use bma_codegen::Generator;
use bma_codegen::diff::Level;
use bma_tests::project;
use serde_json::json;

use crate::contract::Contract;
use crate::sample::{changes, sample};

/// Its own target folder, since the running tests' must not be rebuilt under them.
fn cargo(folder: &Path, contract: &Path, arguments: &str) -> Output {
    Command::new(env!("CARGO"))
        .arg("--offline")
        .args(arguments.split(' '))
        .current_dir(folder)
        .env("CARGO_TARGET_DIR", Path::new(env!("CARGO_TARGET_TMPDIR")).join("builds"))
        .env("CARGO_PROFILE_DEV_DEBUG", "false")
        .env("BMA_CONTRACT_DIR", contract)
        .output()
        .unwrap()
}

fn succeeds(output: Output) -> String {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn new_crate(dependencies: &str) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    let manifest = format!(
        "[package]\nname = \"user\"\nedition = \"2024\"\n[workspace]\n[dependencies]\nserde_json = \"1\"\n{dependencies}"
    );
    fs::write(folder.path().join("Cargo.toml"), manifest).unwrap();
    fs::copy(project("Cargo.lock"), folder.path().join("Cargo.lock")).unwrap();
    fs::create_dir_all(folder.path().join("src/bin")).unwrap();
    folder
}

#[test]
#[ignore = "builds another crate"]
fn a_program_still_compiles_after_each_change_that_is_not_breaking() {
    let user = new_crate("serde = { version = \"1\", features = [\"derive\"] }");
    let compiles = |versions: &[Contract]| {
        let (mut source, program) = (String::new(), project("tests/programs/shop.rs"));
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
        "/catalog/info/version": "1.26.0",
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
    let (old, new) = (Contract::ours().write(), bumped.write());
    let sdk = format!(
        "bma-executor-sdk = {{ path = {:?}, features = [\"regenerate\"] }}",
        project("sdk")
    );
    let user = new_crate(&format!("{sdk}\ntokio = {{ version = \"1\", features = [\"full\"] }}"));
    for program in ["unedited.rs", "after_bump.rs"] {
        fs::copy(
            project("tests/programs").join(program),
            user.path().join("src/bin").join(program),
        )
        .unwrap();
    }
    let before = succeeds(cargo(user.path(), old.path(), "run --bin unedited"));
    let after = succeeds(cargo(user.path(), new.path(), "run --bin unedited"));
    assert_eq!(before, "1.25.0 completed 0.5 paused\n");
    assert_eq!(after, "1.26.0 completed 0.5 paused\n");
    assert_eq!(
        succeeds(cargo(user.path(), new.path(), "run --bin after_bump")),
        "true agent.plan\n"
    );

    let in_project =
        |command: &str| cargo(&project(""), new.path(), &format!("{command} -p bma-executor-sdk"));
    succeeds(in_project("build --examples --features regenerate"));
    assert!(
        succeeds(in_project("run --example quickstart --features regenerate"))
            .ends_with("completed\n")
    );
    let unregenerated = cargo(&project(""), new.path(), "check -p bma-executor-protocol");
    assert!(
        String::from_utf8_lossy(&unregenerated.stderr).contains("turn on the feature `regenerate`")
    );
}
