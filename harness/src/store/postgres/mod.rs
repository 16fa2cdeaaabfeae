//! The store that several harness processes can share.

mod company;
mod envelope;
mod growth;
mod pool;
mod relay;
mod schema;
pub(super) mod store;
mod tls;
mod url;
