//! The end that hosts agents: a [`Harness`] takes connections from each [`Executor`], and keeps
//! one ordered log for each [`Session`].

#[cfg(feature = "axum08")]
mod axum_route;
mod builder;
mod connection;
mod entry;
mod executor;
mod hub;
mod lease;
mod ledger;
mod platform;
mod requests;
mod serve;
mod session;
mod slot;
pub mod store;
mod subscription;

pub use builder::{Harness, HarnessBuilder};
pub use entry::{Entry, Record, StartedTurn, StoredEvent};
pub use executor::Executor;
pub use platform::{AgentPlatform, Authenticator, Identity};
pub use session::{Pending, Sent, Session, UserMessage};
pub use subscription::{Subscription, Update};
