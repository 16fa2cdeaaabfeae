//! Seeded changes to the real contract.

use bma_codegen::diff::Diff;
use fastrand::Rng;
use serde_json::{Value, json};

use crate::codegen::contract::Contract;

/// Reorders each list whose order means nothing, and rewrites all prose.
fn reword(value: &mut Value, random: &mut Rng) {
    let Value::Object(members) = value else { return };
    for (key, member) in members {
        match (key.as_str(), member) {
            ("description" | "summary" | "title", Value::String(text)) => {
                *text = random.u64(..).to_string()
            }
            // The names of the error codes are matched by position.
            ("x-bma-enum-names", _) => {}
            ("enum", Value::Array(items)) if items[0].is_number() => {}
            (_, Value::Array(items)) => {
                random.shuffle(items);
                for item in items.iter_mut() {
                    reword(item, random);
                }
            }
            (_, member) => reword(member, random),
        }
    }
}

#[test]
fn a_contract_reordered_and_reworded_has_no_findings() {
    let ours = Contract::ours();
    for seed in 0..8 {
        let mut reworded = ours.clone();
        reword(&mut reworded.0, &mut Rng::with_seed(seed));
        assert_ne!(reworded.0, ours.0);
        let findings = ours.diff(&reworded).unwrap().findings;
        assert!(findings.is_empty(), "seed {seed}: {findings:?}");
    }
}

/// Every way to change one wire fact at or below `at`.
fn collect_changes(value: &Value, at: &str, found: &mut Vec<(String, Value)>) {
    for (index, item) in value.as_array().into_iter().flatten().enumerate() {
        collect_changes(item, &format!("{at}/{index}"), found);
    }
    for (key, member) in value.as_object().into_iter().flatten() {
        let at = format!("{at}/{key}");
        let changed = match (key.as_str(), member) {
            ("type", Value::String(name)) if name == "integer" => json!("number"),
            ("type", Value::String(name)) if name == "boolean" => json!("string"),
            ("const" | "pattern" | "format" | "x-bma-idempotent-by", Value::String(text)) => {
                json!(format!("{text}x"))
            }
            ("required", Value::Bool(flag)) => json!(!flag),
            ("required" | "errors", Value::Array(items)) if !items.is_empty() => json!(items[1..]),
            ("enum", Value::Array(items)) if items[0].is_string() => {
                json!([items.clone(), vec![json!("added")]].concat())
            }
            (_, Value::Number(number)) if key.starts_with("m") => {
                json!(number.as_f64().unwrap() + 1.0)
            }
            ("x-bma-capability", _) | ("additionalProperties", Value::Bool(false)) => Value::Null,
            _ => {
                collect_changes(member, &at, found);
                continue;
            }
        };
        found.push((at, changed));
    }
}

#[test]
fn each_change_of_a_wire_fact_has_a_finding() {
    let ours = Contract::ours();
    let mut changes = Vec::new();
    collect_changes(&ours.0, "", &mut changes);
    Rng::with_seed(5).shuffle(&mut changes);
    assert!(changes.len() > 500);
    let count = if std::env::var_os("ALL_CHANGES").is_some() { changes.len() } else { 80 };
    let old = ours.write();
    for (at, value) in changes.into_iter().take(count) {
        let new = ours.clone().with(&at, value).write();
        match Diff::new(old.path(), new.path()).run() {
            Ok(report) => assert!(!report.findings.is_empty(), "no finding for {at}"),
            // Some changes make the contract unsound. That is refused, and so no pass either.
            Err(error) => {
                let causes = ["is no boolean or object", "has other params"];
                assert!(
                    causes.iter().any(|cause| error.to_string().contains(cause)),
                    "{at}: {error}"
                );
            }
        }
    }
}
