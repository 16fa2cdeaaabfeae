//! Why the generator emits types itself: the contract's own examples, through typify's types and ours.

use std::fs;

use bma_executor_sdk::protocol::types::AgentEvent;
use bma_executor_sdk::protocol::{ToExecutor, ToHarness};
use bma_tests::project;
use serde_json::{Value, json};

use crate::codegen::bindings::{bundled, example, params_schema};
use crate::codegen::contract::{Contract, OURS};
use crate::codegen::user_crate::{SERDE, cargo, new_crate, succeeds};

/// Prints the name of each example that does not come back as it was.
const MAIN: &str = r#"
    #![allow(warnings)]
    mod types;
    fn check<T: serde::Serialize + serde::de::DeserializeOwned>(name: &str, json: &str) {
        let back = serde_json::from_str::<T>(json).ok().map(|typed| serde_json::json!(typed));
        if back != serde_json::from_str(json).ok() {
            println!("{name}");
        }
    }
"#;

fn survives_our_params(method: &str, params: &Value) -> bool {
    let json = params.to_string();
    let to_executor = ToExecutor::decode(method, &json).map(|message| message.params());
    let to_harness = ToHarness::decode(method, &json).map(|message| message.params());
    [to_executor, to_harness].iter().all(|back| back.as_ref() == Ok(params))
}

#[test]
#[ignore = "builds another crate"]
fn typify_alters_examples_that_our_types_keep() {
    let contract = Contract::ours();
    let methods = example("methods.json");
    let mut root = json!({});
    let mut checks = Vec::new();
    for (number, method) in contract.0["catalog"]["methods"].as_array().unwrap().iter().enumerate()
    {
        let name = method["name"].as_str().unwrap();
        let params = &methods[name]["params"];
        assert!(survives_our_params(name, params), "{name}");
        root["$defs"][format!("Method{number}")] = params_schema(method);
        checks.push(format!("check::<types::Method{number}>({name:?}, {:?});", params.to_string()));
    }
    for event in example("events.json").as_array().unwrap() {
        assert_eq!(json!(serde_json::from_value::<AgentEvent>(event.clone()).unwrap()), *event);
        checks.push(format!(
            "check::<types::AgentEvent>({}, {:?});",
            event["type"],
            event.to_string()
        ));
    }

    let mut types = typify::TypeSpace::default();
    types.add_root_schema(serde_json::from_value(bundled(&contract, root)).unwrap()).unwrap();
    let others = "regress = \"*\"\nchrono = { version = \"0.4\", default-features = false, features = [\"std\", \"serde\"] }";
    let user = new_crate("through-typify", &format!("{SERDE}\n{others}"));
    fs::write(user.path().join("src/types.rs"), types.to_stream().to_string()).unwrap();
    fs::write(
        user.path().join("src/main.rs"),
        format!("{MAIN} fn main() {{ {} }}", checks.concat()),
    )
    .unwrap();
    let altered = succeeds(cargo(user.path(), &project(OURS), "run --quiet"));

    let kept = checks.len() - altered.lines().count();
    println!("typify keeps {kept} of {}, and alters:\n{altered}", checks.len());
    assert!(kept < checks.len(), "typify keeps them all now, so it could emit the types");
    let manual = fs::read_to_string(project("docs/contract.md")).unwrap();
    assert!(
        manual.contains(&format!("keep {kept} of the {}", checks.len())),
        "the manual is out of date"
    );
}
