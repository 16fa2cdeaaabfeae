//! The store that several harness processes can share.

mod company;
mod envelope;
mod failure;
mod growth;
mod passwords;
mod pool;
mod relay;
mod schema;
mod server;
pub(super) mod store;
mod tls;
mod url;
