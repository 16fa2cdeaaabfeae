//! JSON-RPC over a WebSocket, the same for both ends.

mod driver;
mod frame;
mod peer;
mod routes;

pub(crate) use driver::{Inbound, Socket, drive, socket_config};
pub(crate) use frame::decode;
pub(crate) use peer::{Closed, Failure, Peer, Reply};
pub use routes::MethodHandler;
pub(crate) use routes::Routes;

/// WebSocket close codes.
pub(crate) mod close {
    pub(crate) const NORMAL: u16 = 1000;
    pub(crate) const GOING_AWAY: u16 = 1001;
    pub(crate) const LOST: u16 = 1006;
    pub(crate) const POLICY: u16 = 1008;
    pub(crate) const TOO_BIG: u16 = 1009;
    pub(crate) const TOKEN_EXPIRED: u16 = 4001;
    pub(crate) const REFUSED: u16 = 4002;
    pub(crate) const UNSUPPORTED_PROTOCOL: u16 = 4003;
    pub(crate) const REPLACED: u16 = 4004;
    pub(crate) const DRAINED: u16 = 4005;
}
