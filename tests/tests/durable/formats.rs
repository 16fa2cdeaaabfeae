//! The files: what every release must open, and what none may touch.

use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use bma_executor_sdk::executor::{AgentError, AgentHandler, Client, Turn};
use bma_executor_sdk::harness::store::{MemoryStore, SqliteStore, check_conformance};
use bma_executor_sdk::harness::{
    AgentPlatform, Harness, Record, SessionFilter, SessionOrder, SessionState, UserMessage,
};
use bma_executor_sdk::protocol::types::{TurnOutcome, TurnStartParams};
use bma_executor_sdk::{ErrorKind, Result};
use bma_tests::{agent, capability, log_of, project};

use tokio::sync::mpsc;

use crate::durable::{in_time, message};

pub(crate) fn copy_fixture(name: &str, folder: &Path) -> PathBuf {
    std::fs::copy(project("tests/fixtures").join(name), folder.join(name)).unwrap();
    folder.join(name)
}

/// Each store's fixture holds a closed conversation, and a turn that waits for an approval.
pub(crate) async fn check_fixture_store(platform: impl AgentPlatform) {
    let harness = Harness::new(platform);
    let session = harness.session("s");
    let listed = harness.sessions(None, 9).await.unwrap().sessions;
    assert_eq!(
        (listed.len(), listed[0].has_open_turn, listed[0].owner.as_deref()),
        (1, true, Some("fixture"))
    );
    let log = log_of(&session).await;
    assert_eq!((listed[0].created_at, log[0].stored_at), (None, None));
    assert_eq!(log.len(), 22);
    assert!(!log.iter().any(|entry| matches!(entry.record, Record::Unreadable { .. })));
    assert_eq!(log.iter().find_map(message).unwrap(), "é\0😀");
    let pending = session.pending().await.unwrap();
    assert_eq!(pending.turn_id.as_deref(), Some("t2"));
    check_states_of_an_old_store(&harness).await;
    assert_eq!(pending.interactions[0].tool_name.as_deref(), Some("bash"));
}

#[tokio::test]
async fn format_1_of_both_files_opens_and_finishes_its_turn() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let store = SqliteStore::open(copy_fixture("store-1.sqlite", folder.path())).await?;
    check_fixture_store(store.clone()).await;

    let harness = Harness::new(store);
    let mut updates = harness.session("s").subscribe(22);
    let client = Client::over(harness.pair("fixture"))
        .outbox_file(copy_fixture("outbox-1.sqlite", folder.path()));
    tokio::spawn(
        client.serve_agent(agent(|_| async { panic!("it ran again") }), capability()).run(),
    );
    let mut said = Vec::new();
    let outcome = loop {
        let entry = in_time(updates.next()).await.unwrap().entry().unwrap().clone();
        said.extend(message(&entry));
        if let Some(outcome) = entry.turn_outcome() {
            break outcome.clone();
        }
    };
    assert_eq!(
        (said, outcome),
        (vec!["expired".to_owned(), "unacked é\0".to_owned()], TurnOutcome::Failed)
    );
    let input = serde_json::from_str(r#"[{"type": "text", "text": "again"}]"#).unwrap();
    let repeated = harness
        .executor("fixture")
        .start_turn(TurnStartParams::new(input, "i2", "s", "t2"))
        .await?;
    assert_eq!(repeated.effective.model.as_deref(), Some("scripted"));
    Ok(())
}

/// Its one session waits for an approval.
async fn check_states_of_an_old_store(harness: &Harness) {
    let created_at =
        harness.session("s").info().await.unwrap().unwrap().created_at.unwrap_or(UNIX_EPOCH);
    for (filter, count) in [
        (SessionFilter::new().state(SessionState::Waiting), 1),
        (SessionFilter::new().state(SessionState::Running), 0),
        (SessionFilter::new().state(SessionState::Idle), 0),
        (SessionFilter::new().order(SessionOrder::Oldest).created(created_at..=created_at), 1),
    ] {
        let found = harness.find_sessions(&filter, None, 9).await.unwrap().sessions;
        assert!(found.len() == count && found.iter().all(|it| it.labels.is_empty()), "{filter:?}");
    }
}

/// Tells of each session that it is to close.
struct Closes(mpsc::UnboundedSender<String>);

impl AgentHandler for Closes {
    async fn run_turn(&self, _: Turn) -> Result<(), AgentError> {
        panic!("it ran again")
    }

    async fn close_session(&self, session_id: &str, _: &str) -> Result<(), AgentError> {
        self.0.send(session_id.to_owned()).unwrap();
        Ok(())
    }
}

/// Each holds a session that has moved and waits for an approval, and one that was deleted while
/// its executor was away.
pub(crate) async fn check_fixture_store_2(platform: impl AgentPlatform) {
    let harness = Harness::new(platform);
    let listed = harness.sessions(None, 9).await.unwrap().sessions;
    assert_eq!(
        (listed.len(), listed[0].has_open_turn, listed[0].owner.as_deref()),
        (1, true, Some("fixture"))
    );
    let log = log_of(&harness.session("s")).await;
    assert!(log.len() == 10 && listed[0].created_at.unwrap() <= log[0].stored_at.unwrap());
    assert!(log.is_sorted_by_key(|entry| entry.stored_at.unwrap()));
    assert!(!log.iter().any(|entry| matches!(entry.record, Record::Unreadable { .. })));
    assert_eq!(log.iter().find_map(message).unwrap(), "é\0😀");
    let pending = harness.session("s").pending().await.unwrap();
    assert_eq!(pending.interactions[0].tool_name.as_deref(), Some("bash"));

    assert_eq!(log_of(&harness.session("gone")).await, []);
    check_states_of_an_old_store(&harness).await;
    let (closes, mut closed) = mpsc::unbounded_channel();
    tokio::spawn(
        Client::over(harness.pair("away")).serve_agent(Closes(closes), capability()).run(),
    );
    assert_eq!(in_time(closed.recv()).await.unwrap(), "gone");
}

#[tokio::test]
async fn formats_2_and_3_of_the_store_open() -> Result<()> {
    for fixture in ["store-2.sqlite", "store-3.sqlite"] {
        let folder = tempfile::tempdir().unwrap();
        check_fixture_store_2(SqliteStore::open(copy_fixture(fixture, folder.path())).await?).await;
    }
    Ok(())
}

#[tokio::test]
async fn the_sqlite_store_conforms() {
    let folder = tempfile::tempdir().unwrap();
    check_conformance(&SqliteStore::open(folder.path().join("a b?é#.db")).await.unwrap())
        .await
        .unwrap();
    assert!(folder.path().join("a b?é#.db").exists());
}

#[tokio::test]
async fn files_are_private_and_hold_no_credential() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let store = SqliteStore::open(folder.path().join("store")).await?;
    let harness = Harness::builder(store).token("hunter2", "e").build()?;
    let client = Client::direct(harness.listen("127.0.0.1:0").await?, "hunter2").proxy(None);
    let client = client.outbox_file(folder.path().join("outbox"));
    tokio::spawn(client.serve_agent(agent(|_| std::future::pending()), capability()).run());
    let metadata = BTreeMap::from([("model_token".to_owned(), "hunter2".to_owned())]);
    let session = in_time(harness.wait_for("e")).await?.session("s");
    session.send(UserMessage::from("plain to see").with_metadata(metadata)).await?;

    let mut everything = String::new();
    for file in std::fs::read_dir(folder.path()).unwrap().map(Result::unwrap) {
        assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600, "{file:?}");
        everything += &String::from_utf8_lossy(&std::fs::read(file.path()).unwrap());
    }
    assert!(everything.contains("plain to see") && !everything.contains("hunter2"));
    Ok(())
}

pub(crate) fn alter(path: &Path, sql: &str) {
    rusqlite::Connection::open(path).unwrap().execute_batch(sql).unwrap();
}

#[tokio::test]
async fn a_newer_a_damaged_or_a_foreign_file_is_refused_by_name_and_left_untouched() {
    for (own, other) in
        [("store-1.sqlite", "outbox-1.sqlite"), ("outbox-1.sqlite", "store-1.sqlite")]
    {
        let folder = tempfile::tempdir().unwrap();
        let at = |name: &str| folder.path().join(name);
        let mut bytes = std::fs::read(copy_fixture(own, folder.path())).unwrap();
        alter(&at(own), "PRAGMA user_version = 99");
        alter(&at("theirs"), "CREATE TABLE recipes (name TEXT)");
        std::fs::write(at("text"), "A shopping list, and no database at all.").unwrap();
        std::fs::write(at("cut"), &bytes[..bytes.len() - 4096]).unwrap();
        bytes[8192..8300].fill(0xff);
        std::fs::write(at("scribbled"), bytes).unwrap();
        for (path, cause) in [
            (at(own), "format 99 is newer"),
            (copy_fixture(other, folder.path()), "a database of something else"),
            (at("theirs"), "a database of something else"),
            (at("text"), "is no database"),
            (at("cut"), "damaged"),
            (at("scribbled"), "damaged"),
            (at("missing/file"), "No such file"),
        ] {
            let before = std::fs::read(&path).ok();
            let link = Harness::new(MemoryStore::new()).pair("e");
            let error = if own.starts_with("store") {
                SqliteStore::open(&path).await.unwrap_err()
            } else {
                Client::over(link).outbox_file(&path).run_until(async {}).await.unwrap_err()
            };
            let text = error.to_string();
            assert!(text.contains(cause) && text.contains(path.to_str().unwrap()), "{text}");
            assert!(
                error.kind() == ErrorKind::Storage && std::fs::read(&path).ok() == before,
                "{text}"
            );
        }
    }
}
