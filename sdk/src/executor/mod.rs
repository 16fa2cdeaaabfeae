//! The end that runs an agent: a [`Client`] serves an [`AgentHandler`], which speaks through a
//! [`Turn`].

mod client;
mod closing;
mod connection;
mod credentials;
mod delivery;
mod dial;
#[cfg(feature = "sqlite")]
mod disk;
mod handle;
mod handler;
mod inputs;
mod interaction;
mod journal;
mod lifecycle;
mod message;
mod network;
mod outbox;
#[cfg(feature = "sqlite")]
mod outbox_file;
mod requests;
mod session;
mod settings;
mod state;
mod supervisor;
mod token;
mod tool;
mod turn;

use std::time::{Duration, SystemTime};

pub use client::Client;
pub use credentials::ModelCredentials;
pub use handle::{ClientHandle, ConnectionState, Stats};
pub use handler::{AgentError, AgentHandler, EndedTurn, OpenedTurn};
pub use inputs::Inputs;
pub use interaction::Interaction;
pub use message::MessageStream;
pub use settings::Credentials;
pub use supervisor::Shutdown;
pub use token::{Token, TokenSource};
pub use tool::{Approval, CustomToolCall, ToolCall};
pub use turn::{EventId, StopCause, Turn};

/// The time left until an RFC 3339 timestamp, which is zero if it has passed.
fn time_until(timestamp: &str) -> Option<Duration> {
    let then = SystemTime::from(chrono::DateTime::parse_from_rfc3339(timestamp).ok()?);
    Some(crate::support::bounded(then.duration_since(SystemTime::now()).unwrap_or_default()))
}
