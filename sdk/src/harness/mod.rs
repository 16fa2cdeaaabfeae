//! The end that hosts agents: a [`Harness`] takes connections from each [`Executor`], and keeps
//! one ordered log for each [`Session`].

mod cluster;
mod executor;
mod host;
mod ledger;
mod log;
mod platform;
mod serve;
mod session;
pub mod store;
mod tasks;

pub use self::executor::Executor;
pub use self::host::{Harness, HarnessBuilder};
pub use self::ledger::entry::{Entry, Record, StartedTurn, StoredEvent};
pub use self::log::subscription::{Subscription, Update};
pub use self::platform::AgentPlatform;
pub use self::serve::gate::{Authenticator, Identity};
pub use self::session::{Pending, Sent, Session, UserMessage};
