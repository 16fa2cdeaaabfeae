//! What the generator does with input that is bad, or merely saved differently.

use std::fs;
use std::path::Path;

use bma_codegen::Generator;
use bma_tests::project;
use serde_json::json;

use crate::codegen::contract::{Contract, OURS};
use crate::codegen::sample::{ORDER, sample};

fn refusal(contract: &Path) -> String {
    let out = tempfile::tempdir().unwrap();
    let good = sample().write();
    Generator::new(good.path()).write(out.path()).unwrap();
    let error = Generator::new(contract).write(out.path()).unwrap_err().to_string();
    assert!(Generator::new(good.path()).stale_files(out.path()).unwrap().is_empty(), "{error}");
    assert!(error.contains("help:"), "no remedy: {error}");
    error
}

#[test]
fn an_unsound_contract_is_refused_with_its_file_and_pointer() {
    let note = format!("{ORDER}/properties/note");
    for (at, value) in [
        (&*note, json!({"$ref": "#/$defs/Nowhere"})),
        (&note, json!({"$ref": "http://127.0.0.1:0/x.json#/$defs/X"})),
        (&note, json!({"$ref": "../../outside.json#/$defs/X"})),
        (&note, json!({"type": "text"})),
        (&note, json!(7)),
        ("/shop/$defs/Size", json!({"$ref": "#/$defs/Size"})),
        ("/catalog/methods/0/x-bma-direction", json!("sideways")),
        ("/catalog/methods/0/x-bma-capability", json!("microwave")),
        ("/catalog/methods/1/name", json!("order.place")),
    ] {
        let error = refusal(sample().with(at, value).write().path());
        let (file, pointer) = at[1..].split_once('/').unwrap();
        let file = if file == "shop" { "shop.json" } else { "executor.openrpc.json" };
        assert!(
            error.contains(file) && error.contains(pointer.trim_end_matches("/name")),
            "{at}: {error}"
        );
    }
}

#[test]
fn one_run_names_every_fault() {
    let contract = sample().edited(&json!({
        "/shop/$defs/Item/oneOf/0/$ref": "#/$defs/Loaf",
        "/shop/$defs/Item/oneOf/1/$ref": "#/$defs/Tart",
        "/shop/$defs/Receipt/properties/total/type": "money",
        "/catalog/methods/0/x-bma-direction": "up",
        "/catalog/methods/0/x-bma-since": "always",
    }));
    let folder = contract.write();
    fs::write(folder.path().join("schemas/cut.json"), "{").unwrap();
    let error = refusal(folder.path());
    for word in ["6 faults", "Loaf", "Tart", "money", "\"up\"", "always", "cut.json"] {
        assert!(error.contains(word), "{word}: {error}");
    }
}

#[test]
fn bad_syntax_and_input_past_a_limit_are_refused() {
    let laughs = (1..40).map(|n| format!("a{n}: &a{n} [*a{0}, *a{0}]\n", n - 1));
    for (file, text, cause) in [
        ("schemas/shop.json", "{\n  \"$defs\": {".to_owned(), "line 2 column 12"),
        ("schemas/shop.json", "[".repeat(10_000), "64"),
        ("schemas/shop.json", " ".repeat(17 << 20), "16 MiB"),
        ("schemas/more.yaml", format!("a0: &a0 x\n{}", laughs.collect::<String>()), "alias"),
    ] {
        let contract = sample().write();
        fs::write(contract.path().join(file), text).unwrap();
        let error = refusal(contract.path());
        assert!(error.contains(file) && error.contains(cause), "{cause}: {error}");
    }
}

#[test]
fn the_output_is_the_same_however_the_contract_was_saved() {
    let as_json = Contract::ours().write();
    for file in fs::read_dir(as_json.path().join("schemas")).unwrap() {
        let path = file.unwrap().path();
        let text = fs::read_to_string(&path).unwrap().replace('\n', "\r\n");
        fs::write(path, format!("\u{feff}{text}")).unwrap();
    }
    let out = tempfile::tempdir().unwrap();
    Generator::new(Contract::ours().write().path()).write(out.path()).unwrap();
    let stale = Generator::new(as_json.path()).stale_files(out.path()).unwrap();
    assert!(stale.iter().all(|file| file.ends_with("contract.digest")), "{stale:?}");
}

#[test]
fn an_older_protocol_keeps_its_own_methods_and_the_types_that_they_reach() {
    let out = tempfile::tempdir().unwrap();
    fs::write(out.path().join("mine.rs"), "// kept").unwrap();
    Generator::new(project(OURS)).write(out.path()).unwrap();
    Generator::new(project(OURS)).protocol("v1.0").write(out.path()).unwrap();
    let read = |file: &str| fs::read_to_string(out.path().join(file)).unwrap_or_default();
    assert!(
        read("methods.rs").contains("\"tool.call\"")
            && !read("methods.rs").contains("\"turn.start\"")
    );
    assert!(!read("types/agent.rs").contains("struct TurnStartResult"));
    assert_eq!(read("mine.rs"), "// kept");
}
