//! The end that hosts agents: a [`Harness`] takes connections from each [`Executor`], and keeps
//! one ordered log for each [`Session`]. Programs use it as `bma_executor_sdk::harness`.

#![cfg_attr(docsrs, feature(doc_cfg))]

mod cluster;
mod executor;
mod host;
mod ledger;
mod log;
mod platform;
mod pool;
mod resumer;
mod serve;
mod session;
mod stats;
pub mod store;
mod tasks;
#[cfg(feature = "tools")]
mod tools;

pub use bma_executor_rpc::end_cause::EndCause;

pub use self::cluster::supply::InterruptedTurn;
pub use self::executor::Executor;
pub use self::host::{Harness, HarnessBuilder};
pub use self::ledger::approvals::SessionApproval;
pub use self::ledger::audit::{CancelRequest, Revocation};
pub use self::ledger::changes::{Change, ChangeKind};
pub use self::ledger::entry::{Entry, Record, StartedTurn, StoredEvent, TurnUsage};
pub use self::ledger::notes::Note;
pub use self::ledger::queue_records::{DropCause, DroppedMessage, QueuedMessage};
pub use self::ledger::state::SessionState;
pub use self::log::feed::Feed;
pub use self::log::subscription::{Subscription, Update};
pub use self::log::timing::Timing;
pub use self::platform::{AgentPlatform, Resumption};
pub use self::pool::Pool;
pub use self::serve::gate::{Authenticator, Identity};
pub use self::session::catalog::SessionPage;
pub use self::session::compacting::CompactOptions;
pub use self::session::filter::{SessionFilter, SessionOrder};
pub use self::session::handle::{Pending, Session};
pub use self::session::info::SessionInfo;
pub use self::session::message::{Delivery, Sent, UserMessage};
pub use self::session::upload::{Upload, UploadInfo};
pub use self::stats::Stats;
#[cfg(feature = "tools")]
pub use self::tools::{call::RunningTool, call::ToolRequest, session::ToolSession};
