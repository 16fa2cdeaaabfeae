//! A conversation, as an application sees it.

pub(super) mod absent_agent;
mod attachments;
pub(super) mod catalog;
pub(super) mod compacting;
pub(super) mod destination;
pub(super) mod filter;
pub(super) mod handle;
pub(super) mod message;
mod queueing;
mod removal;
mod sending;
pub(super) mod starter;

mod notes;
pub(crate) mod upload;

pub(crate) mod info;
