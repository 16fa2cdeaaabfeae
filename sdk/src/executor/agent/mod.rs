//! What an agent's author touches.

mod guard;
pub(super) mod handler;
pub(super) mod history;
pub(super) mod inputs;
pub(super) mod interaction;
mod link;
pub(super) mod message;
pub(super) mod model_credentials;
pub(super) mod tool;
pub(super) mod turn;
