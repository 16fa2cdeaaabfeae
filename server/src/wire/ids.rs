//! Ids. Clients store them, so how they are derived is part of the stored format.

use ring::digest::{Context, SHA256};

pub(crate) fn random_id(prefix: &str) -> String {
    format!("{prefix}_{:032x}", rand::random::<u128>())
}

/// The same in every process.
pub(crate) fn derived_id(prefix: &str, parts: &[&[u8]]) -> String {
    let mut digest = Context::new(&SHA256);
    for part in parts {
        digest.update(&(part.len() as u64).to_be_bytes());
        digest.update(part);
    }
    let number = digest
        .finish()
        .as_ref()
        .iter()
        .take(16)
        .fold(0, |number, byte| number << 8 | u128::from(*byte));
    format!("{prefix}_{number:032x}")
}

/// For the event with this index among those of the entry at this position.
pub(crate) fn event_id(session_id: &str, position: u64, index: usize) -> String {
    derived_id("sevt", &[session_id.as_bytes(), format!("{position}.{index}").as_bytes()])
}

/// A call is answered once.
pub(crate) fn answer_id(session_id: &str, call_id: &str) -> String {
    derived_id("sevt", &[session_id.as_bytes(), b"answer", call_id.as_bytes()])
}
