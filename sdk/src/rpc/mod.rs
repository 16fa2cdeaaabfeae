//! JSON-RPC over a WebSocket, the same for both ends.

pub(crate) mod close;
mod driver;
mod flight;
mod frame;
mod peer;
mod router;
mod socket;

pub(crate) use close::Closed;
pub(crate) use driver::{Inbound, drive};
pub(crate) use flight::Lane;
pub(crate) use frame::{mend_surrogates, outweighs};
pub(crate) use peer::{Failure, Peer, Reply, read_result};
pub use router::MethodHandler;
pub(crate) use router::{Router, check_direction};
pub(crate) use socket::{Role, Socket};
