//! Tools in assigned sessions. They reach the harness through a `ClientHandle` alone.

mod assigned;
mod calls;
pub(super) mod handler;
pub(super) mod service;
pub(super) mod toolbox;
