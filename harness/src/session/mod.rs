//! A conversation, as an application sees it.

pub(super) mod absent_agent;
pub(super) mod catalog;
pub(super) mod handle;
pub(super) mod message;
mod removal;
pub(super) mod sending;
