//! How a connection ends: the WebSocket close codes, and who chose one.

/// An end has said goodbye.
pub const NORMAL: u16 = 1000;
/// An end is stopping, or has given up on the other.
pub const GOING_AWAY: u16 = 1001;
/// A frame breaks RFC 6455.
pub const MALFORMED: u16 = 1002;
/// The stream ended with no close frame. It is never sent.
pub const LOST: u16 = 1006;
/// A text message is not UTF-8.
pub const NOT_UTF8: u16 = 1007;
/// The peer has broken a rule of the protocol.
pub const POLICY: u16 = 1008;
/// A message is larger than its receiver reads.
pub const TOO_BIG: u16 = 1009;
/// The executor's token has run out.
pub const TOKEN_EXPIRED: u16 = 4001;
/// The registration was refused.
pub const REFUSED: u16 = 4002;
/// The ends have no protocol version in common.
pub const UNSUPPORTED_PROTOCOL: u16 = 4003;
/// The executor has a newer connection.
pub const REPLACED: u16 = 4004;
/// The executor is to connect anew.
pub const DRAINED: u16 = 4005;

/// The end of a connection.
#[derive(Clone, Debug, PartialEq)]
pub struct Closed {
    /// One of this module's codes, or whatever the peer sent.
    pub code: u16,
    /// The text beside the code.
    pub reason: String,
    /// Whether this end chose it.
    pub is_by_us: bool,
}

impl Closed {
    /// An end that we chose.
    pub fn by_us(code: u16, reason: impl Into<String>) -> Self {
        Self { code, reason: reason.into(), is_by_us: true }
    }

    pub(crate) fn by_peer(code: u16, reason: impl Into<String>) -> Self {
        Self { code, reason: reason.into(), is_by_us: false }
    }

    /// How [`drive`](crate::drive) ends a connection that has been silent for too long.
    pub fn for_silence() -> Self {
        Self::by_us(GOING_AWAY, "silent for a whole lease")
    }
}
