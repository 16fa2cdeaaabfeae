//! The tools of the contract, each a marker type for `Client::serve_tool` and `ToolSession::call`.
//!
//! For a tool of your own, implement [`Case<ToolCallParams>`] on a type of yours.

pub(crate) mod book;

pub use crate::protocol::cases::Case;
pub use crate::protocol::cases::tool_call_params::*;
#[cfg(doc)]
use crate::protocol::types::ToolCallParams;
