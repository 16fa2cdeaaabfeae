//! What an agent's author works with.

mod compacting;
pub(super) mod compactor;
pub(super) mod custom_tool;
pub(super) mod error;
mod files;
mod guard;
pub(super) mod handler;
pub(super) mod history;
pub(super) mod inputs;
pub(super) mod interaction;
mod link;
pub(super) mod message;
pub(super) mod model_credentials;
mod owed_result;
#[cfg(feature = "mcp")]
pub(super) mod supplied_tools;
pub(super) mod tool;
pub(super) mod turn;
