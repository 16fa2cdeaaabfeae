//! Ids: making them, and checking a peer's.

use crate::error::Result;
use crate::json::require;
use crate::time::micros_now;

/// The longest id that either end takes from its peer, since ids are remembered.
pub const MAX_ID_BYTES: usize = 512;

/// Whether it has from 1 to [`MAX_ID_BYTES`] bytes.
pub fn is_valid_id(id: &str) -> bool {
    (1..=MAX_ID_BYTES).contains(&id.len())
}

/// Checks each with [`is_valid_id`].
///
/// # Errors
/// "Invalid params".
pub fn require_ids(ids: impl IntoIterator<Item: AsRef<str>>) -> Result<()> {
    require(ids.into_iter().all(|id| is_valid_id(id.as_ref())), "each id has 1 to 512 bytes")
}

/// An id that no process has made before. It is unique, not secret.
pub fn new_id(prefix: &str) -> String {
    // The time comes first, so that ids made together sit together in a store's index.
    format!("{prefix}_{:016x}{:016x}", micros_now(), rand::random::<u64>())
}

/// In lower case.
pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The SHA-256 digest, as the protocol writes it.
pub fn sha256_hex(bytes: &[u8]) -> String {
    hex(ring::digest::digest(&ring::digest::SHA256, bytes).as_ref())
}

/// An id, a token or a URL without what pasting it, or reading it from a file, leaves around it.
pub fn trimmed(setting: &str) -> &str {
    setting.trim_matches(|letter: char| letter.is_whitespace() || letter == '\u{feff}')
}
