//! What a delete leaves in the SQLite files of both ends.

use std::path::Path;

use bma_executor_sdk::Result;
use bma_executor_sdk::executor::Client;
use bma_executor_sdk::harness::Harness;
use bma_executor_sdk::harness::store::{MemoryStore, SqliteStore};
use bma_tests::{agent, capability};
use futures_util::StreamExt;
use futures_util::future::try_join_all;

use crate::durable::formats::alter;
use crate::durable::in_time;

const SAID: usize = 40;

async fn serve(path: &Path) -> Result<Harness> {
    let harness = Harness::new(SqliteStore::open(path).await?);
    join(Client::over(harness.pair("e")));
    Ok(harness)
}

fn join(client: Client) {
    let repeater = agent(|turn| async move {
        for number in 0..SAID {
            turn.say(turn.text().repeat(1 + number * number % 500)).await?;
        }
        Ok(())
    });
    tokio::spawn(client.serve_agent(repeater, capability()).run());
}

/// The sessions' entries share pages.
async fn talk(harness: &Harness, ids: &[String]) -> Result<()> {
    let turn = async |id: &String| {
        let session = harness.pool().session(id);
        session.send(format!("<{id}>")).await?;
        assert_eq!(session.subscribe(0).take(SAID + 4).count().await, SAID + 4);
        Ok(())
    };
    in_time(try_join_all(ids.iter().map(turn))).await.map(drop)
}

fn all_bytes(folder: &Path) -> String {
    let read = |file: std::fs::DirEntry| {
        String::from_utf8_lossy(&std::fs::read(file.path()).unwrap()).into_owned()
    };
    std::fs::read_dir(folder).unwrap().flatten().map(read).collect()
}

#[tokio::test]
async fn deleted_text_is_not_in_the_files_and_its_space_is_used_again() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("store");
    let ids = (10..34).map(|n| format!("secret{n}")).collect::<Vec<_>>();
    let harness = serve(&path).await?;
    let mut sizes = Vec::new();
    for _ in 0..2 {
        talk(&harness, &ids).await?;
        for id in &ids {
            assert!(all_bytes(folder.path()).contains(&format!("<{id}>")));
            assert!(harness.session(id).delete().await?);
            assert!(!all_bytes(folder.path()).contains(&format!("<{id}>")), "{id}");
        }
        sizes.push(path.metadata().unwrap().len());
    }
    assert!(sizes[1] < sizes[0] * 11 / 10, "{sizes:?}");
    Ok(())
}

#[tokio::test]
async fn a_delete_by_hand_leaves_the_store_whole() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("store");
    let ids = (0..16).map(|n| n.to_string()).collect::<Vec<_>>();
    let harness = serve(&path).await?;
    talk(&harness, &ids).await?;
    harness.shutdown().await;
    alter(&path, "DELETE FROM entries; DELETE FROM states");
    let harness = serve(&path).await?;
    talk(&harness, &ids[..2]).await?;
    let log = harness.session("1").read(0, 1000).await?;
    assert!(log.len() == SAID + 4 && !serde_json::json!(log).to_string().contains("<0>"));
    Ok(())
}

#[tokio::test]
async fn deleted_text_leaves_the_outbox_file_and_its_journal() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let harness = Harness::new(MemoryStore::new());
    join(Client::over(harness.pair("e")).outbox_file(folder.path().join("outbox")));
    harness.wait_for("e").await?;
    let ids: Vec<_> = (10..34).map(|number| format!("secret{number}")).collect();
    talk(&harness, &ids).await?;
    assert!(all_bytes(folder.path()).contains("<secret"));
    for id in &ids {
        assert!(harness.session(id).delete().await?);
    }
    in_time(async {
        while all_bytes(folder.path()).contains("<secret") {
            tokio::task::yield_now().await;
        }
    })
    .await;
    Ok(())
}

#[tokio::test]
async fn a_delete_fails_while_a_reader_keeps_its_text_in_the_journal() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("store");
    let harness = serve(&path).await?;
    talk(&harness, &["secret".to_owned()]).await?;
    let reader = rusqlite::Connection::open(&path).unwrap();
    reader.execute_batch("BEGIN").unwrap();
    reader.query_row("SELECT count(*) FROM entries", [], |_| Ok(())).unwrap();
    let session = harness.session("secret");
    assert_eq!(session.delete().await.unwrap_err().kind(), bma_executor_sdk::ErrorKind::Storage);
    drop(reader);
    session.delete().await?;
    assert!(!all_bytes(folder.path()).contains("<secret>"));
    Ok(())
}
