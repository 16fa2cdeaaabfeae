//! Where a harness keeps its sessions. A [`Store`] knows nothing of the protocol: it holds
//! versioned states, each with an append-only log.

mod conformance;
mod memory;
pub(crate) mod page;
#[cfg(feature = "postgres")]
mod postgres;
mod relay;
#[cfg(any(feature = "sqlite", feature = "postgres"))]
mod sql;
#[cfg(feature = "sqlite")]
mod sqlite;
mod traits;

pub use conformance::check_conformance;
pub use memory::MemoryStore;
#[cfg(feature = "postgres")]
pub use postgres::store::PostgresStore;
pub(crate) use relay::{Heard, Receipt, RelayQueue};
pub use relay::{Letter, Relay};
#[cfg(feature = "sqlite")]
pub use sqlite::SqliteStore;
pub use traits::{
    Commit, Committed, Listed, Listing, NewEntry, Store, StoreError, Stretch, Versioned,
};
