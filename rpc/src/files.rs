//! What the two ends agree on about the files that our harness stores.

/// Their ids begin with this. An executor fetches such a file from its harness, and any other from the
/// platform or the turn's tools endpoint.
pub const STORED_FILE_PREFIX: &str = "file_stored_";

/// The largest file that the harness stores, and that an executor fetches.
pub const MAX_FILE_BYTES: usize = 64 << 20;
