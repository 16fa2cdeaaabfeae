//! The five tools, through a real harness.

use bma_executor_sdk::executor::Client;
use bma_executor_sdk::harness::store::MemoryStore;
use bma_executor_sdk::harness::{Harness, ToolRequest, ToolSession};
use bma_executor_sdk::{BlockText, Result};
use serde_json::{Value, json};

use crate::{Folder, with_file_tools};

/// The folder is `inside`, under the temporary one.
async fn start() -> Result<(tempfile::TempDir, ToolSession)> {
    let outside = tempfile::tempdir().unwrap();
    let harness = Harness::new(MemoryStore::new());
    std::fs::create_dir(outside.path().join("inside")).unwrap();
    let folder = Folder::open(&outside.path().join("inside")).unwrap();
    tokio::spawn(with_file_tools(Client::over(harness.pair("e")), folder).run());
    Ok((outside, harness.wait_for("e").await?.assign("s").await?))
}

async fn call(session: &ToolSession, tool: &str, input: &Value) -> Result<String> {
    let result = session.start(ToolRequest::by_name(tool, input))?.result().await?;
    let mark = if result.is_error { format!("{}: ", result.outcome) } else { String::new() };
    Ok(mark + &result.content.text())
}

#[tokio::test]
async fn each_tool_answers_in_text() -> Result<()> {
    let (_outside, session) = start().await?;
    let edit = |old: &str| json!({"path": "src/a.txt", "old_string": old, "new_string": "1\n2"});
    for (tool, input, expected) in [
        (
            "write",
            json!({"path": "src/a.txt", "content": "\u{feff}one\r\ntwo\r\nthree\r\n"}),
            "wrote 20 bytes",
        ),
        ("write", json!({"path": "b.md", "content": "é".repeat(30_000)}), "wrote 60000 bytes"),
        ("read", json!({"path": "src/a.txt", "offset": 2, "limit": 1}), "two\r\n"),
        ("read", json!({"path": "b.md"}), &("é".repeat(24 << 10) + "\n[cut at 48 KiB]")),
        (
            "grep",
            json!({"pattern": "^(one|two)$", "glob": "*.txt"}),
            "src/a.txt:1:one\nsrc/a.txt:2:two",
        ),
        ("edit", edit("e"), "succeeded: old_string is in the file more than once"),
        ("edit", edit("four"), "succeeded: old_string is not in the file"),
        ("edit", edit("two\nthree"), "edited src/a.txt"),
        ("read", json!({"path": "src/a.txt", "offset": 2}), "1\r\n2\r\n"),
        ("glob", json!({"pattern": "**/*"}), "b.md\nsrc/a.txt"),
        ("glob", json!({"pattern": "*.txt"}), ""),
        ("glob", json!({"pattern": "*.txt", "path": "./src"}), "src/a.txt"),
    ] {
        assert_eq!(call(&session, tool, &input).await?, expected, "{tool} {input}");
    }
    Ok(())
}

#[cfg(unix)]
#[tokio::test]
async fn no_path_leads_out_of_the_folder() -> Result<()> {
    let (outside, session) = start().await?;
    let secret = outside.path().join("secret");
    let inside = outside.path().join("inside");
    std::fs::write(&secret, "hunter2").unwrap();
    for (name, target) in [("up", ".."), ("file", "../secret"), ("new", "../made"), ("circle", ".")]
    {
        std::os::unix::fs::symlink(target, inside.join(name)).unwrap();
    }
    for path in ["../secret", "up/secret", "file", "new", "up", secret.to_str().unwrap()] {
        let input = json!({"path": path, "content": "", "old_string": "h", "new_string": "", "pattern": "."});
        for tool in ["read", "write", "edit", "glob", "grep"] {
            assert!(call(&session, tool, &input).await?.starts_with("failed: "), "{tool} {path}");
        }
    }
    assert_eq!(call(&session, "grep", &json!({"pattern": "hunter"})).await?, "");
    assert!(std::fs::read(&secret).unwrap() == b"hunter2" && !outside.path().join("made").exists());
    let absolute = json!({"path": inside.canonicalize().unwrap().join("a"), "content": "a"});
    assert_eq!(call(&session, "write", &absolute).await?, "wrote 1 bytes");
    Ok(())
}
