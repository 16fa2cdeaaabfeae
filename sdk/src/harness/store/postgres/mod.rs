//! The store that several harness processes can share.

mod pool;
pub(super) mod store;
mod tls;
mod url;
