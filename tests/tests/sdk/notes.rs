//! What an application keeps in the store for itself: notes, and files of no session.

use bma_executor_sdk::harness::Harness;
use bma_executor_sdk::harness::store::MemoryStore;
use bma_executor_sdk::{ErrorKind, Result};
use bma_tests::log_of;

use crate::sdk::desk::join;
use crate::sdk::fleet::two_harnesses;

#[tokio::test(start_paused = true)]
async fn the_first_note_of_a_key_stands_until_its_session_is_deleted() -> Result<()> {
    let (_, a, b) = two_harnesses();
    let first = a.session("s").note("order", &17).await?;
    let second = b.session("s").note("order", &18).await?;
    assert_eq!((second.position, second.note().unwrap().data()), (first.position, Some(17)));
    let too_large = a.session("s").note("other", &"x".repeat(1 << 20)).await;
    assert_eq!(too_large.unwrap_err().kind(), ErrorKind::TooLarge);
    assert_eq!(log_of(&b.session("s")).await.len(), 1);

    join(&a, "worker", 1).await;
    a.pool().session("s").send("wait").await?;
    assert!(b.session("s").end_and_delete().await?);
    assert!(a.session("s").find_note("order").await?.is_none());
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn an_upload_is_stored_once_and_is_no_session() -> Result<()> {
    let harness = Harness::builder(MemoryStore::new()).build()?;
    let upload = harness.new_upload(Some("key"));
    upload.store("a.txt", "text/plain", &b"plums"[..]).await?;
    assert_eq!(
        harness.new_upload(Some("key")).store("a.txt", "text/plain", &b""[..]).await?.size,
        5
    );
    assert_eq!(harness.sessions(None, 9).await?.sessions, []);

    let block = harness.session("s").attach(&harness.upload(upload.id())).await?;
    assert_eq!(block.file_id.as_deref(), Some(upload.id()));
    assert!(upload.delete().await?);
    assert_eq!(harness.session("t").attach(&upload).await.unwrap_err().kind(), ErrorKind::Invalid);
    Ok(())
}
