//! Tools in assigned sessions. It is all routes, and calls of a `ClientHandle`.

mod assigned;
mod calls;
pub(super) mod handler;
mod service;
pub(super) mod toolbox;
