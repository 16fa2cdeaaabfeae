//! The executors of a harness, in this process and in others: their connections, their leases, and
//! calls to them.

#[cfg(feature = "tools")]
pub(super) mod assignments;
pub(super) mod connection;

pub(super) mod fleet;
pub(super) mod leases;
pub(super) mod line;
pub(super) mod members;
pub(super) mod messages;
pub(super) mod offer;
pub(super) mod placement;
pub(super) mod presence;
mod recorded;
pub(super) mod redelivery;
pub(super) mod relay;
pub(super) mod remote;
mod replay;
pub(super) mod supply;
