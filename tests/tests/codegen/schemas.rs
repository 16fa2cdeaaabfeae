//! JSON Schema in the many ways that people write it.

use std::fs;
use std::path::Path;

use bma_tests::project;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::codegen::command::run;
use crate::codegen::contract::{Contract, read_json};
use crate::codegen::sample::sample;
use crate::codegen::user_crate::{SERDE, cargo, new_crate, succeeds};

/// The schema of a required member. A case with nothing else is a definition for the others.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Case {
    schema: Value,
    /// Values that come back whole, each with a word that its `Debug` form shows.
    #[serde(default)]
    takes: Vec<(Value, String)>,
    #[serde(default)]
    refuses: Vec<Value>,
    /// Words of the note that it gets.
    note: Option<String>,
}

fn cases() -> Vec<(String, Case)> {
    let Value::Object(cases) = read_json(&project("tests/fixtures/schemas.json")) else { panic!() };
    cases.into_iter().map(|(name, case)| (name, Case::deserialize(case).unwrap())).collect()
}

fn contract() -> Contract {
    let mut definitions = Map::new();
    for (name, case) in cases() {
        let holder =
            json!({"type": "object", "required": ["it"], "properties": {"it": case.schema}});
        definitions.insert(name, if case.takes.is_empty() { case.schema } else { holder });
    }
    sample().with("/cases", json!({"$defs": definitions}))
}

#[test]
fn the_cases_are_true_to_json_schema() {
    let mut root = contract().0["cases"].clone();
    for (name, case) in cases() {
        root["$ref"] = format!("#/$defs/{name}").into();
        let validator = jsonschema::draft202012::new(&root).unwrap();
        let is_valid = |value| validator.is_valid(&json!({"it": value}));
        assert!(
            case.takes.iter().all(|(value, word)| word == "Unknown" || is_valid(value)),
            "{name}"
        );
        assert!(!case.refuses.iter().any(is_valid), "{name}");
    }
}

#[test]
fn each_schema_without_a_rust_form_gets_a_note_and_no_other_does() {
    let folder = contract().write();
    let (code, text) = run(folder.path(), "generate --contract . --out out");
    assert_eq!(code, 0, "{text}");
    for (name, case) in cases() {
        let is_about_it = |line: &&str| line.split(['/', ':']).nth(5) == Some(&name);
        match (text.lines().find(is_about_it), case.note) {
            (Some(note), Some(words)) => assert!(note.contains(&words), "{note}"),
            (note, words) => assert_eq!(note, words.as_deref(), "{name}"),
        }
    }
}

#[test]
fn the_order_of_branches_changes_nothing() {
    fn reverse(value: &mut Value) {
        for (key, inner) in value.as_object_mut().into_iter().flatten() {
            match inner {
                Value::Array(branches) if key == "oneOf" || key == "anyOf" => {
                    branches.reverse();
                    branches.iter_mut().for_each(reverse);
                }
                _ => reverse(inner),
            }
        }
    }
    let mut reversed = contract();
    reverse(&mut reversed.0);
    let findings = contract().diff(&reversed).unwrap().findings;
    assert!(findings.is_empty(), "{findings:#?}");
}

#[test]
#[ignore = "builds another crate"]
fn what_a_schema_allows_comes_back_whole_and_a_wrong_type_is_refused() {
    let user = new_crate("round-trips", SERDE);
    contract().write_to(user.path());
    assert_eq!(run(user.path(), "generate --contract . --out src/wire").0, 0);
    // The same values must come back once each member is retired, and so must its absence.
    let mut emptied = contract();
    let mut checks = String::new();
    for (name, case) in cases().into_iter().filter(|(_, case)| !case.takes.is_empty()) {
        emptied.0["cases"]["$defs"][&name] = json!({"type": "object"});
        checks += &format!("check::<retired::types::{name}>(\"{{}}\", Some(\"\"));\n");
        let takes = case.takes.into_iter().map(|(value, word)| (value, Some(word)));
        for (value, word) in takes.chain(case.refuses.into_iter().map(|value| (value, None))) {
            let text = json!({"it": value}).to_string();
            for module in ["wire", "retired"] {
                checks += &format!("check::<{module}::types::{name}>({text:?}, {word:?});\n");
            }
        }
    }
    emptied.write_to(&user.path().join("new"));
    let (code, text) = run(user.path(), "bump new --contract . --out src/retired");
    assert_eq!(code, 0, "{text}");
    let program = project("tests/programs/round_trip.rs");
    let head = format!("#![deny(warnings)] mod retired; mod wire; include!({program:?});");
    fs::write(
        user.path().join("src/main.rs"),
        format!("{head} fn main() {{ {checks} ambiguous(); }}"),
    )
    .unwrap();
    assert_eq!(succeeds(cargo(user.path(), Path::new(""), "run")), "");
}
