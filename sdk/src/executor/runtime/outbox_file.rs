//! The outbox file: read back at the start, and then written one group of changes at a time.

use std::sync::Arc;

use tokio::sync::oneshot;
use tokio_util::task::AbortOnDropHandle;

use super::delivery::Delivery;
use super::disk::{Disk, Source};
use crate::error::{Error, ErrorKind, Result};
use crate::support::Backoff;

/// Gives the future that closes the file. Dropping it instead is as a crash.
pub(crate) async fn attach(delivery: Arc<Delivery>, source: Source) -> Result<impl Future> {
    let (disk, rows) = Disk::open(source).await?;
    delivery.restore(&rows).ok_or_else(|| disk.unreadable_record())?;
    let (on_close, closing) = oneshot::channel();
    let writer = AbortOnDropHandle::new(tokio::spawn(keep_writing(delivery, disk, closing)));
    Ok(async { (on_close.send(()), writer.await) })
}

async fn keep_writing(delivery: Arc<Delivery>, mut disk: Disk, mut closing: oneshot::Receiver<()>) {
    let mut failures = 0_u32;
    let mut is_last = false;
    let mut owes_scrub = false;
    loop {
        // The emitters that the last commit woke get to join this one.
        tokio::task::yield_now().await;
        let (changes, commit, is_all_acked) = delivery.begin_commit();
        let mut failure = disk.write(&changes).await.err();
        if failure.is_some() && is_all_acked && disk.start_over(&changes).await {
            failure = None;
        }
        failures = if failure.is_some() { failures.saturating_add(1) } else { 0 };
        let failure = failure.map(|cause| {
            let error =
                Error::caused(ErrorKind::Storage, "the outbox file cannot be written", cause);
            tracing::warn!("{error}");
            (error, changes)
        });
        owes_scrub |= commit.wants_scrub();
        delivery.end_commit(commit, failure);
        if owes_scrub && failures == 0 {
            owes_scrub = !disk.scrub().await;
        }
        if is_last {
            return disk.close().await;
        }
        is_last = tokio::select! {
            biased;
            _ = &mut closing => true,
            () = delivery.news() => false,
            () = tokio::time::sleep(Backoff::RETRY.delay(failures)), if failures > 0 || owes_scrub => false,
        };
    }
}
