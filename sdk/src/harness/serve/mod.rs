//! The ways in, and what an executor may ask once it is in.

pub(super) mod gate;
#[cfg(feature = "tools")]
mod reports;
pub(super) mod routes;
pub(super) mod server;
pub(super) mod socket;
