//! Getting and keeping a connection. Nothing here knows of turns.

pub(super) mod connection;
pub(super) mod credentials;
pub(super) mod dial;
pub(super) mod download;
pub(super) mod lease_clock;
pub(super) mod network;
pub(super) mod supervisor;
pub(super) mod token;
#[cfg(feature = "mcp")]
pub(super) mod tools_endpoint;
#[cfg(feature = "mcp")]
mod tools_http;
pub(super) mod uplink;
pub(super) mod versions;
