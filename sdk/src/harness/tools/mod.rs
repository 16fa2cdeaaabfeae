//! Assigned sessions and their tool calls, as an application sees them.

pub(super) mod call;
mod keeper;
pub(super) mod session;
