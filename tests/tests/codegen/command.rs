//! The `bma-codegen` command: its exit codes, git revisions and the allow file.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::sample::sample;

fn run(folder: &Path, arguments: &str) -> (i32, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_codegen-under-test"));
    let output = command.current_dir(folder).args(arguments.split(' ')).output().unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    )
}

#[test]
fn generate_exits_0_when_fresh_1_when_stale_and_2_when_it_cannot_run() {
    let folder = sample().write();
    let generate =
        |flags: &str| run(folder.path(), &format!("generate --contract . --out out{flags}")).0;
    assert_eq!([" --check", "", " --check", " --protocol v9"].map(generate), [1, 0, 0, 2]);
}

#[test]
fn diff_reads_git_revisions_and_never_passes_a_missing_one() {
    let repository = tempfile::tempdir().unwrap();
    let (root, contract) = (repository.path(), repository.path().join("api"));
    sample().write_to(&contract);
    for arguments in [
        "init",
        "add .",
        "-c user.name=test -c user.email=test@example.invalid -c commit.gpgsign=false commit -m first",
    ] {
        assert!(
            Command::new("git")
                .current_dir(root)
                .args(arguments.split(' '))
                .output()
                .unwrap()
                .status
                .success()
        );
    }
    assert_eq!(run(root, "diff HEAD:api api --fail-on warning").0, 0);
    sample().with("/shop/$defs/Size/enum/-", "huge".into()).write_to(&contract);
    assert_eq!(run(root, "diff HEAD:api api").0, 0);
    assert_eq!(run(root, "diff HEAD:api api --fail-on warning").0, 1);
    assert_eq!(run(root, "diff api HEAD:api").0, 1);
    let (code, text) = run(root, "diff HEAD~1:api api");
    assert!(code == 2 && text.contains("shallow"), "{text}");
    assert_eq!(run(root, "diff HEAD:elsewhere api").0, 2);
}

#[test]
fn an_allow_file_accepts_a_break_and_a_protocol_narrows_the_check() {
    let folder = tempfile::tempdir().unwrap();
    let root = folder.path();
    sample().write_to(&root.join("old"));
    sample()
        .with("/catalog/methods/2/x-bma-capability", "grill".into())
        .write_to(&root.join("new"));
    assert_eq!(run(root, "diff old new --protocol v1.0").0, 0);
    let (code, json) = run(root, "diff old new --format json");
    let location = serde_json::from_str::<Value>(&json).unwrap()["findings"][0]["location"].clone();
    assert_eq!(code, 1);

    let entry = format!("\u{feff}- rule: gate-changed\r\n  location: {location}\r\n");
    fs::write(root.join("allow.yaml"), &entry).unwrap();
    assert_eq!(run(root, "diff old new --allow allow.yaml").0, 2, "it has no reason");
    fs::write(root.join("allow.yaml"), entry + "  reason: No oven is left.\r\n").unwrap();
    let (code, text) = run(root, "diff old new --allow allow.yaml --fail-on warning");
    assert!(code == 0 && text.contains("No oven is left."), "{text}");
    let (code, text) = run(root, "diff old old --allow allow.yaml --fail-on warning");
    assert!(code == 1 && text.contains("allow-unused"), "{text}");
}
