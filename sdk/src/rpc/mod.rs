//! JSON-RPC over a WebSocket, the same for both ends.

pub(crate) mod close;
mod driver;
mod flight;
mod frame;
mod peer;
mod routes;
mod socket;

pub(crate) use close::Closed;
pub(crate) use driver::{Inbound, drive};
pub(crate) use flight::Lane;
pub(crate) use frame::decode;
pub(crate) use peer::{Failure, Peer, Reply};
pub use routes::MethodHandler;
pub(crate) use routes::Routes;
pub(crate) use socket::{Role, Socket};
