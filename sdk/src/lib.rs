//! Both ends of the BMA Executor Protocol. An [`executor`] runs an AI agent; a [`harness`] sends it
//! turns and stores its events. The messages are generated from the contract, as [`protocol`].
//!
//! ```no_run
//! # #[cfg(feature = "executor")] mod example {
//! use bma_executor_sdk::executor::{AgentError, AgentHandler, Client, Turn};
//! use bma_executor_sdk::protocol::types::AgentCapability;
//!
//! struct Echo;
//!
//! impl AgentHandler for Echo {
//!     async fn run_turn(&self, turn: Turn) -> Result<(), AgentError> {
//!         turn.say(turn.text()).await?;
//!         Ok(())
//!     }
//! }
//!
//! #[tokio::main]
//! async fn main() -> Result<(), bma_executor_sdk::Error> {
//!     Client::from_env()?.serve_agent(Echo, AgentCapability::new(true)).run().await
//! }
//! # }
//! ```
//!
//! | Feature | Adds |
//! |---|---|
//! | `executor` (default) | The end that runs an agent |
//! | `harness` (default) | The end that hosts agents. With both comes the test kit, `testing` |
//! | `sqlite` | The executor's outbox file, and the harness's SQLite store |
//! | `postgres` | The harness's PostgreSQL store |
//! | `axum08` | The harness as a route of an axum 0.8 app |
//! | `tools` | Typed tools, and assigned sessions with their tool calls |
//! | `mcp` | A client for the tools that the platform supplies |
//! | `regenerate` | Bindings made during the build, from `BMA_CONTRACT_DIR` if that is set |
//!
//! All that is `async` here needs a tokio runtime with its timers on.
#![cfg_attr(docsrs, feature(doc_cfg))]

#[cfg(feature = "executor")]
pub mod executor;
#[cfg(all(feature = "executor", feature = "harness"))]
pub mod testing;
#[cfg(feature = "tools")]
pub mod tools;

#[cfg(feature = "harness")]
#[doc(inline)]
pub use bma_executor_harness as harness;
pub use bma_executor_protocol as protocol;
pub use bma_executor_rpc::events::{BlockText, text_content};
pub use bma_executor_rpc::untrusted::{mend_surrogates, outweighs};
pub use bma_executor_rpc::usage::{Tokens, Usage};
pub use bma_executor_rpc::{Error, ErrorKind, Link, MethodHandler, Result};
