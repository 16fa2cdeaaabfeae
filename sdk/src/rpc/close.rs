//! How a connection ends: the WebSocket close codes, and who chose one.

pub(crate) const NORMAL: u16 = 1000;
pub(crate) const GOING_AWAY: u16 = 1001;
pub(crate) const MALFORMED: u16 = 1002;
pub(crate) const LOST: u16 = 1006;
pub(crate) const POLICY: u16 = 1008;
pub(crate) const TOO_BIG: u16 = 1009;
pub(crate) const TOKEN_EXPIRED: u16 = 4001;
pub(crate) const REFUSED: u16 = 4002;
pub(crate) const UNSUPPORTED_PROTOCOL: u16 = 4003;
pub(crate) const REPLACED: u16 = 4004;
pub(crate) const DRAINED: u16 = 4005;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Closed {
    pub(crate) code: u16,
    pub(crate) reason: String,
    pub(crate) is_by_us: bool,
}

impl Closed {
    pub(crate) fn by_us(code: u16, reason: impl Into<String>) -> Self {
        Self { code, reason: reason.into(), is_by_us: true }
    }

    pub(crate) fn by_peer(code: u16, reason: impl Into<String>) -> Self {
        Self { code, reason: reason.into(), is_by_us: false }
    }

    pub(crate) fn for_silence() -> Self {
        Self::by_us(GOING_AWAY, "silent for a whole lease")
    }
}
