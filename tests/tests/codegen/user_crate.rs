//! A user's crate, built against what a test has generated.

use std::fs;
use std::path::Path;
use std::process::{Command, Output};

use bma_tests::project;

pub(crate) const SERDE: &str = "serde = { version = \"1\", features = [\"derive\"] }";

/// Its own target folder, since the running tests' must not be rebuilt under them.
pub(crate) fn cargo(folder: &Path, contract: &Path, arguments: &str) -> Output {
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

pub(crate) fn succeeds(output: Output) -> String {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Crates share a target folder, so each needs a `name` of its own.
pub(crate) fn new_crate(name: &str, dependencies: &str) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    let manifest = format!(
        "[package]\nname = \"{name}\"\nedition = \"2024\"\n[workspace]\n[dependencies]\nserde_json = \"1\"\n{dependencies}"
    );
    fs::write(folder.path().join("Cargo.toml"), manifest).unwrap();
    fs::copy(project("Cargo.lock"), folder.path().join("Cargo.lock")).unwrap();
    fs::create_dir_all(folder.path().join("src/bin")).unwrap();
    folder
}
