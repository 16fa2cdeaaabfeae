//! The executors of a harness: their connections, their leases, and calls to them.

pub(super) mod connection;
pub(super) mod leases;
pub(super) mod members;
pub(super) mod remote;
