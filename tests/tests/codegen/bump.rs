//! Taking a revision that removes things.

use std::fs;
use std::path::Path;

use bma_tests::project;
use serde_json::{Value, json};

use crate::codegen::command::run;
use crate::codegen::contract::Contract;
use crate::codegen::sample::{ORDER, changes, sample};
use crate::codegen::user_crate::{SERDE, cargo, new_crate, succeeds};

/// Bumps the contract in `root/api` to `new`, with the bindings in `root/src/wire`.
fn bump(root: &Path, new: &Contract, flags: &str) -> (i32, String) {
    new.write_to(&root.join("new"));
    run(root, &format!("bump new --contract api --out src/wire{flags}"))
}

fn start(root: &Path, contract: &Contract) {
    contract.write_to(&root.join("api"));
    assert_eq!(run(root, "generate --contract api --out src/wire").0, 0);
}

fn all_text(folder: &Path) -> String {
    let mut paths: Vec<_> = fs::read_dir(folder).unwrap().map(|it| it.unwrap().path()).collect();
    paths.sort();
    let text = |path: &_| fs::read_to_string(path).unwrap_or_else(|_| all_text(path));
    paths.iter().map(|path| text(path.as_path())).collect()
}

/// The sample without a method, a required and an optional member, a value, a variant and an error.
fn slimmed() -> Contract {
    sample().edited(&json!({
        "/catalog/info/version": "2.0.0",
        "/catalog/methods/2": null,
        "/catalog/components/errors/Busy": null,
        format!("{ORDER}/required"): ["id"],
        format!("{ORDER}/properties/count"): null,
        format!("{ORDER}/properties/box"): null,
        "/shop/$defs/Closed": null,
        "/shop/$defs/Size/enum/1": null,
        "/shop/$defs/Item/oneOf/1": null,
        "/shop/$defs/Cake": null,
    }))
}

#[test]
#[ignore = "builds another crate"]
fn old_code_compiles_with_a_warning_at_each_use_and_talks_to_either_peer() {
    let user = new_crate("old-code", SERDE);
    let root = user.path();
    start(root, &sample());
    assert_eq!(bump(root, &slimmed(), "").0, 0);
    let later = slimmed().edited(
        &json!({"/catalog/info/version": "3.0.0", format!("{ORDER}/properties/note"): null}),
    );
    assert_eq!(bump(root, &later, "").0, 0);

    let main = r##"fn main() {
        println!("{}", serde_json::json!(order())["params"]["order"]["count"]);
        for text in [r#"{"id":"a"}"#, r#"{"count":0,"id":"a"}"#] {
            let order: Order = serde_json::from_str(text).unwrap();
            assert_eq!(serde_json::to_string(&order).unwrap(), text);
        }
    }"##;
    let program = project("tests/programs/shop.rs");
    fs::write(root.join("src/main.rs"), format!("mod wire; include!({program:?}); {main}"))
        .unwrap();
    let output = cargo(root, Path::new(""), "run --message-format short");
    let warnings = String::from_utf8_lossy(&output.stderr).into_owned();
    assert_eq!(succeeds(output), "2\n");
    for (item, revision) in [
        ("WorkDoParams", 2),
        ("Order::count", 2),
        ("Order::with_box", 2),
        ("Size::Large", 2),
        ("Item::Cake", 2),
        ("Order::with_note", 3),
    ] {
        let warning = format!("{item}`: removed in revision {revision}.0.0");
        assert!(warnings.contains(&warning), "{warning}: {warnings}");
    }
    assert!(!warnings.contains("src/wire"), "{warnings}");
}

#[test]
fn what_returns_is_no_longer_retired_and_the_diff_never_sees_it() {
    let folder = tempfile::tempdir().unwrap();
    let root = folder.path();
    let out = folder.path().join("src/wire");
    start(root, &sample());
    let original = all_text(&out);
    let (code, text) = bump(root, &slimmed(), "");
    assert!(code == 0 && text.contains("[method-removed] work.do"), "{text}");
    assert!(all_text(&out).contains("name: \"Busy\""));
    assert!(!all_text(&root.join("api/retired")).contains("Pie"), "it keeps only what it needs");
    assert!(
        run(root, "diff api new").1.starts_with("Findings: 0 breaking, 0 warning, 0 compatible")
    );
    assert_eq!(run(root, "generate --contract api --out src/wire --check").0, 0);

    assert_eq!(bump(root, &sample(), "").0, 0);
    assert_eq!((all_text(&out), all_text(&root.join("api/retired"))), (original, String::new()));
}

#[test]
fn a_bump_is_refused_exactly_when_old_code_could_stop_compiling() {
    let breaks_code = "direction-changed kind-changed type-renamed type-changed rust-changed \
        required-member-added member-made-required null-allowed enum-imposed";
    for (rule, _, edits) in changes() {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path();
        start(root, &sample());
        let state = || all_text(&root.join("api")) + &all_text(&root.join("src"));
        let before = state();
        let new = sample().edited(&edits);
        let (code, text) = bump(root, &new, "");
        assert_eq!(code == 1, breaks_code.split(' ').any(|it| it == rule), "{rule}: {text}");
        assert_eq!(code == 1, state() == before, "{rule}");
        assert_eq!(bump(root, &new, " --force").0, 0);
        assert_eq!(run(root, "generate --contract api --out src/wire --check").0, 0, "{rule}");

        let taken = state();
        assert_eq!(bump(root, &new.with("/shop/$defs/Receipt", Value::Null), " --force").0, 2);
        assert_eq!(state(), taken);
    }
}

#[test]
fn the_first_format_of_retired_items_is_read() {
    let folder = sample().write();
    let gone = json!({"$defs": {"Scone": {"type": "object"}}});
    let catalog = json!({"info": {"version": "0.1.0"}, "methods": []});
    let mut stored = json!({"format": 1, "removed_in": "0.2.0",
        "documents": {"executor.openrpc.yaml": catalog, "schemas/old.json": gone}});
    fs::create_dir(folder.path().join("retired")).unwrap();
    let generate = |stored: &Value| {
        fs::write(folder.path().join("retired/1.json"), format!("\u{feff}{stored}\r\n")).unwrap();
        run(folder.path(), "generate --contract . --out out")
    };
    assert_eq!(generate(&stored).0, 0);
    assert!(all_text(&folder.path().join("out")).contains("removed in revision 0.2.0"));
    stored["format"] = 2.into();
    assert!(generate(&stored).1.contains("upgrade bma-codegen"));
}
