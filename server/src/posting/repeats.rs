//! Finds the first attempt of a POST.

use bma_executor_sdk::harness::Session;

use crate::attempt::{Attempt, earliest_retried};
use crate::error::{ApiError, Result};
use crate::hosted::notes::Noted;
use crate::story::Backwards;
use crate::wire::ids::random_id;

/// Notes this attempt, and gives the position of the note of the first.
pub(super) async fn note(session: &Session, attempt: &Attempt) -> Result<u64> {
    let key = attempt.keyed_id("post").unwrap_or_else(|| random_id("post"));
    let post =
        Noted::Post { digest: attempt.digest().to_owned(), is_retry: attempt.is_blind_retry() };
    let entry = session.note(&key, &post).await?;
    if let Some(Noted::Post { digest, .. }) = Noted::of(&entry) {
        attempt.require_same_as(&digest)?;
    }
    if attempt.is_blind_retry() {
        first_like(session, attempt, entry.position).await
    } else {
        Ok(entry.position)
    }
}

/// Looks past other POSTs too, since another client may have sent one between two attempts.
async fn first_like(session: &Session, attempt: &Attempt, position: u64) -> Result<u64> {
    let mut earlier = Backwards::before(session, position);
    let mut first = position;
    while let Some(entry) = earlier.next().await?
        && entry.stored_at >= Some(earliest_retried())
    {
        if let Some(Noted::Post { digest, is_retry }) = Noted::of(&entry)
            && digest == attempt.digest()
        {
            first = entry.position;
            if !is_retry {
                break;
            }
        }
    }
    Ok(first)
}

pub(super) fn refusal<'a>(session_id: &str, taken: impl Iterator<Item = &'a String>) -> ApiError {
    let taken = Vec::from_iter(taken.map(String::as_str)).join(", ");
    ApiError::conflict(format!(
        "this retry may repeat a request from which {session_id} has taken {taken}, so nothing of it was taken. \
         If it is new, send it again. An `Idempotency-Key` removes the doubt"
    ))
}
