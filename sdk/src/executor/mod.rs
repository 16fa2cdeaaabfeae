//! The end that runs an agent: a [`Client`] serves an [`AgentHandler`], which speaks through a
//! [`Turn`].

mod agent;
mod client;
mod connect;
mod core;
mod dispatch;
mod handle;
mod runtime;
#[cfg(feature = "tools")]
mod tools;

#[cfg(feature = "harness")]
pub(crate) use self::agent::compactor::Summarize;
pub use self::agent::compactor::{Compaction, Compactor};
pub use self::agent::custom_tool::CustomToolCall;
pub use self::agent::error::AgentError;
pub use self::agent::handler::{AgentHandler, OpenedTurn};
pub use self::agent::history::HistoryPages;
pub use self::agent::inputs::Inputs;
pub use self::agent::interaction::Interaction;
pub use self::agent::message::{EventId, MessageStream};
pub use self::agent::model_credentials::ModelCredentials;
#[cfg(feature = "mcp")]
pub use self::agent::supplied_tools::{SuppliedResult, SuppliedTool, SuppliedTools};
pub use self::agent::tool::{Approval, OpenCall, ToolCall};
pub use self::agent::turn::Turn;
pub use self::client::Client;
pub use self::connect::credentials::Credentials;
pub use self::connect::token::{Token, TokenSource};
pub use self::connect::uplink::ConnectionState;
pub use self::core::budget::Stats;
pub use self::core::history::{HistoryItem, PastMessage, PastToolCall, PastToolResult};
pub use self::core::tool_policy::ToolPolicy;
pub use self::handle::ClientHandle;
pub use self::runtime::hooks::EndedTurn;
pub use self::runtime::journal_writer::{OutboxCommit, OutboxStorage};
pub use self::runtime::live_turn::StopCause;
pub use self::runtime::turns::Shutdown;
#[cfg(feature = "tools")]
pub use self::tools::handler::{ToolContext, ToolError, ToolHandler, ToolSessionHooks};
