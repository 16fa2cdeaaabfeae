//! What the end-to-end tests share.

mod agent;
mod disk;
mod network;
mod post_office;
mod postgres;
mod raw_peer;
mod store;

use std::path::{Path, PathBuf};

pub use agent::{FnAgent, agent, capability};
use bma_executor_sdk::harness::{Entry, Session, Update};
pub use disk::Disk;
pub use network::Network;
pub use post_office::PostOffice;
pub use postgres::Postgres;
pub use raw_peer::{Platform, RawPeer};
pub use store::{Fault, FaultyStore};

/// A path in the project.
pub fn project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

/// A session's whole log as it stands.
pub async fn log_of(session: &Session) -> Vec<Entry> {
    let length = session.pending().await.unwrap().next_position as usize;
    let mut updates = session.subscribe(0);
    let mut log = Vec::new();
    while log.len() < length {
        log.extend(updates.next().await.as_ref().and_then(Update::entry).cloned());
    }
    log
}

/// Has rustdoc compile the manual's snippets.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../../README.md")]
    struct Readme;
    #[doc = include_str!("../../docs/agents.md")]
    struct Agents;
    #[doc = include_str!("../../docs/contract.md")]
    struct Contract;
    #[doc = include_str!("../../docs/durability.md")]
    struct Durability;
    #[doc = include_str!("../../docs/fleet.md")]
    struct Fleet;
    #[doc = include_str!("../../docs/hosting.md")]
    struct Hosting;
    #[doc = include_str!("../../docs/long-conversations.md")]
    struct LongConversations;
    #[doc = include_str!("../../docs/platform-tools.md")]
    struct PlatformTools;
    #[doc = include_str!("../../docs/products.md")]
    struct Products;
    #[doc = include_str!("../../docs/resuming.md")]
    struct Resuming;
    #[doc = include_str!("../../docs/running.md")]
    struct Running;
    #[doc = include_str!("../../docs/tools.md")]
    struct Tools;
}
