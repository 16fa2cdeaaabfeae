//! What tells one compaction from another, and when a receipt belongs to it.

use bma_executor_protocol::types::{
    SessionCompactCancelParams, SessionCompactParams, SessionCompactResult,
};

use crate::ids::sha256_hex;

/// The members that tell one compaction from another are all that its cancel has.
pub type Identity = SessionCompactCancelParams;

/// The longest summary that a receipt may have.
pub const MAX_SUMMARY_BYTES: usize = 512 << 10;

/// The members that a repeat must keep. They are all that its cancel has.
pub fn identity_of(request: &SessionCompactParams) -> Identity {
    Identity::new(
        request.expected_context_version,
        &request.expected_last_input_id,
        &request.model,
        &request.operation_id,
        &request.session_id,
    )
}

/// Whether it is not blank, and within [`MAX_SUMMARY_BYTES`].
pub fn is_fit_summary(summary: &str) -> bool {
    !summary.trim().is_empty() && summary.len() <= MAX_SUMMARY_BYTES
}

/// Whether it answers that compaction, and is sound in itself.
pub fn is_receipt_of(receipt: &SessionCompactResult, identity: &Identity) -> bool {
    receipt.session_id == identity.session_id
        && receipt.operation_id == identity.operation_id
        && receipt.previous_context_version == identity.expected_context_version
        && receipt.previous_context_version.checked_add(1) == Some(receipt.context_version)
        && receipt.source_event_count >= 1
        && is_fit_summary(&receipt.summary)
        && receipt.summary_sha256 == sha256_hex(receipt.summary.as_bytes())
}
