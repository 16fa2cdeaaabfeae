//! The ways in, and what an executor may ask once it is in.

pub(super) mod dispatch;
mod downloads;
pub(super) mod gate;
mod handlers;
pub(super) mod server;
mod socket;
#[cfg(feature = "tools")]
mod tool_reports;
