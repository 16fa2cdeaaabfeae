//! The `bma-codegen` command: its exit codes, git revisions and the allow file.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::codegen::sample::sample;

pub(crate) fn run(folder: &Path, arguments: &str) -> (i32, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_codegen-under-test"));
    let output = command.current_dir(folder).args(arguments.split(' ')).output().unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    )
}

/// Runs `script` in a shell, as a user would.
fn shell(folder: &Path, script: &str) {
    let output = Command::new("sh").current_dir(folder).args(["-ec", script]).output().unwrap();
    assert!(output.status.success(), "{script}: {output:?}");
}

fn commit_all(folder: &Path) {
    let who = "-c user.name=test -c user.email=test@example.invalid -c commit.gpgsign=false";
    shell(folder, &format!("git init -b main; git add .; git {who} commit -m more"));
}

#[test]
fn the_remedy_for_a_shallow_clone_works_as_printed() {
    let folder = tempfile::tempdir().unwrap();
    let origin = folder.path().join("origin");
    sample().write_to(&origin.join("api"));
    commit_all(&origin);
    shell(&origin, "git switch -c topic");
    sample().with("/shop/$defs/Pie", Value::Null).write_to(&origin.join("api"));
    commit_all(&origin);
    for (clone, flags) in [("shallow", "--depth 1"), ("narrow", "--single-branch")] {
        shell(folder.path(), &format!("git clone {flags} -b topic \"file://$PWD/origin\" {clone}"));
        let clone = folder.path().join(clone);
        let (code, text) = run(&clone, "diff origin/main:api api");
        assert_eq!(code, 2);
        shell(&clone, text.split('`').nth(1).unwrap());
        assert_eq!(run(&clone, "diff origin/main:api api").0, 1);
    }
}

#[test]
#[cfg(unix)]
fn links_in_git_are_followed_and_annotations_count_from_the_root() {
    let repository = tempfile::tempdir().unwrap();
    let root = repository.path();
    let service = repository.path().join("service");
    sample().write_to(&service.join("api"));
    shell(&service, "mv api/schemas common; ln -s ../common api/schemas");
    shell(
        &service,
        "mv api/executor.openrpc.json real.json; ln -s ../real.json api/executor.openrpc.json",
    );
    commit_all(root);
    assert_eq!(run(&service, "diff HEAD:./api api --fail-on warning").0, 0);
    assert_eq!(run(&service.join("api"), "diff HEAD:./ HEAD:service/api/ --fail-on warning").0, 0);
    sample().with("/shop/$defs/Receipt/required", json!([])).write_to(&service.join("api"));
    let (_, text) = run(&service, "diff HEAD:service/api api --format github");
    let (properties, message) = text.strip_prefix("::error ").unwrap().split_once("::").unwrap();
    assert!(properties.starts_with("file=service/common/shop.json,"), "{text}");
    assert!(message.starts_with("Receipt.total"), "{text}");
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
    let root = repository.path();
    let contract = repository.path().join("api");
    sample().write_to(&contract);
    commit_all(root);
    assert_eq!(run(root, "diff HEAD:api api --fail-on warning").0, 0);
    sample().with("/shop/$defs/Size/enum/-", "huge".into()).write_to(&contract);
    assert_eq!(run(root, "diff HEAD:api api").0, 0);
    assert_eq!(run(root, "diff HEAD:api api --fail-on warning").0, 1);
    assert_eq!(run(root, "diff api HEAD:api").0, 1);
    let (code, text) = run(root, "diff HEAD~1:api api");
    assert!(code == 2 && text.contains("no such revision"), "{text}");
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
    let (code, text) = run(root, "diff old new --allow allow.yaml");
    assert!(code == 2 && text.contains("allow.yaml:1") && text.contains("no reason"), "{text}");
    fs::write(root.join("allow.yaml"), entry + "  reason: No oven is left.\r\n").unwrap();
    let (code, text) = run(root, "diff old new --allow allow.yaml --fail-on warning");
    assert!(code == 0 && text.contains("No oven is left."), "{text}");
    let (code, text) = run(root, "diff old old --allow allow.yaml --fail-on warning");
    assert!(code == 1 && text.contains("allow-unused"), "{text}");
}
