//! Assigned sessions and their tool calls, as an application sees them.

pub(super) mod call;
mod keeper;
mod record;
mod registration;
pub(super) mod session;
pub(super) mod stopping;
