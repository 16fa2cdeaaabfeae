//! What both ends of the BMA Executor Protocol stand on. Programs use it through `bma-executor-sdk`,
//! which re-exports the parts that concern them.
//!
//! A connection is a [`Socket`], a [`Peer`] through which an end sends, and an [`Inbound`] that takes
//! the other end's calls. [`drive`] runs the three. The modules hold what the two ends must agree on.

#![cfg_attr(docsrs, feature(doc_cfg))]

pub mod close;
pub mod compaction;
mod driver;
pub mod end_cause;
mod error;
pub mod events;
pub mod files;
mod flight;
mod frame;
pub mod ids;
pub mod json;
mod link;
mod metered;
mod peer;
pub mod reasons;
mod reply;
pub mod resume;
mod routes;
mod socket;
pub mod sync;
pub mod time;
#[cfg(feature = "tls")]
pub mod tls;
pub mod tool_calls;
pub mod trace;
pub mod untrusted;
pub mod usage;

pub use driver::{Inbound, drive};
pub use error::{Error, ErrorExt, ErrorKind, Result};
pub use flight::Lane;
pub use link::{BoxStream, Link, Stream, open_link};
pub use peer::{Failure, OnAnswer, Peer, check_direction, check_params, read_result};
pub use reply::{Incoming, Reply};
pub use routes::{MethodHandler, Routes};
pub use socket::{Role, Socket};

/// Implements `Debug` with the given members alone, for a type whose others are secret or opaque.
#[macro_export]
macro_rules! debug_as {
    ($type:ident $(, |$it:ident| $($name:ident: $value:expr),*)?) => {
        impl std::fmt::Debug for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                $(let $it = self;)?
                f.debug_struct(stringify!($type))$($(.field(stringify!($name), &$value))*)?.finish_non_exhaustive()
            }
        }
    };
}
