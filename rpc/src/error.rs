//! The one error type of the sdk.

use std::fmt::{self, Write as _};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use bma_executor_protocol::stubs::Refusal;
use bma_executor_protocol::types::{JsonRpcError, JsonRpcErrorCode as Code, JsonRpcErrorData};

/// A result whose error is the sdk's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, as far as a caller can act on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A setting or an argument is missing, contradictory or out of range, such as past a bound of the
    /// contract.
    Invalid,
    /// The credential was refused.
    Unauthorized,
    /// There is no connection, so nothing was sent. A retry can help.
    Offline,
    /// The call was sent, and then timed out or lost its connection. Repeat it with the same ids.
    OutcomeUnknown,
    /// The turn is over. An input that it did not take belongs in a new turn.
    TurnOver,
    /// Nobody waits for this answer any more. Stop sending it.
    Stale,
    /// The call was answered with a protocol error: see [`Error::code`].
    Refused,
    /// An event or a request is over a size limit, ours or the peer's, and had no effect.
    TooLarge,
    /// The harness rejected an event for good, which discards the rest of its turn.
    Discarded,
    /// The outbox file or the store failed. A retry can help.
    Storage,
    /// The peer broke the protocol, or speaks another version of it.
    Protocol,
    /// The client or the harness has stopped for good.
    Stopped,
}

/// An error of the sdk. Its text holds no credential and no control character, and includes that
/// of its [`source`](std::error::Error::source), such as an `io::Error` or a `StoreError`.
#[derive(Clone)]
pub struct Error(Arc<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    message: String,
    rpc: Option<JsonRpcError>,
    retry_after: Duration,
    source: Option<Arc<AssertUnwindSafe<Cause>>>,
}

type Cause = Box<dyn std::error::Error + Send + Sync>;

impl Error {
    /// An error of your own, for a token source or a method handler.
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        let message = message.to_string();
        Self(Arc::new(Details {
            kind,
            message,
            rpc: None,
            retry_after: Duration::ZERO,
            source: None,
        }))
    }

    /// What to branch on.
    #[must_use]
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The protocol error behind this one, if there is one.
    #[must_use]
    pub fn rpc_error(&self) -> Option<&JsonRpcError> {
        self.0.rpc.as_ref()
    }

    /// The code of [`Self::rpc_error`].
    #[must_use]
    pub fn code(&self) -> Option<Code> {
        self.rpc_error().map(|error| error.code)
    }

    /// Whether the same call, made again later, can succeed.
    #[must_use]
    pub fn is_retryable(&self) -> bool {
        match self.rpc_error() {
            Some(error) => {
                [Code::EXECUTOR_BUSY, Code::INTERNAL_ERROR, Code::TIMEOUT].contains(&error.code)
                    || error.data.as_ref().is_some_and(|data| data.retryable == Some(true))
            }
            None => matches!(
                self.kind(),
                ErrorKind::Offline | ErrorKind::OutcomeUnknown | ErrorKind::Storage
            ),
        }
    }

    /// How a handler's failure reads on the wire.
    pub(crate) fn to_rpc(&self) -> JsonRpcError {
        match self.rpc_error() {
            Some(error) => error.clone(),
            None if self.is_retryable() => retryable(Code::INTERNAL_ERROR, &self.0.message),
            None => JsonRpcError::new(Code::INTERNAL_ERROR, &self.0.message),
        }
    }
}

/// How the two ends make and read errors. The sdk does not re-export it.
pub trait ErrorExt {
    /// Its text tells of every cause, which hyper and tokio-postgres leave out of their own.
    fn caused(kind: ErrorKind, what: impl fmt::Display, cause: impl Into<Cause>) -> Self;
    /// A protocol error.
    fn refused(code: Code, message: impl Into<String>) -> Self;
    /// "Executor busy", marked as retryable.
    fn busy(message: &str) -> Self;
    /// "Payload too large".
    fn too_large(message: impl Into<String>) -> Self;
    /// Sets `data.reason` of a protocol error.
    fn with_reason(self, reason: &str) -> Self;
    /// Whether it is a protocol error with this `data.reason`.
    fn has_reason(&self, reason: &str) -> bool;
    /// The same error, under another kind.
    fn with_kind(self, kind: ErrorKind) -> Self;
    /// The least wait before the next try that a server has asked for.
    fn retry_after(&self) -> Duration;
    /// Sets that wait.
    fn with_retry_after(self, wait: Duration) -> Self;
}

impl ErrorExt for Error {
    fn caused(kind: ErrorKind, what: impl fmt::Display, cause: impl Into<Cause>) -> Self {
        let cause: Cause = cause.into();
        let mut message = what.to_string();
        for link in std::iter::successors(Some(&*cause as &dyn std::error::Error), |it| it.source())
        {
            let text = link.to_string();
            if !message.contains(&text) {
                message = format!("{message}: {text}");
            }
        }
        let mut error = Self::new(kind, message);
        Arc::make_mut(&mut error.0).source = Some(Arc::new(AssertUnwindSafe(cause)));
        error
    }

    fn refused(code: Code, message: impl Into<String>) -> Self {
        JsonRpcError::new(code, message).into()
    }

    fn busy(message: &str) -> Self {
        retryable(Code::EXECUTOR_BUSY, message).into()
    }

    fn too_large(message: impl Into<String>) -> Self {
        Self::refused(Code::PAYLOAD_TOO_LARGE, message).with_kind(ErrorKind::TooLarge)
    }

    fn with_reason(mut self, reason: &str) -> Self {
        if let Some(error) = &mut Arc::make_mut(&mut self.0).rpc {
            error.data.get_or_insert_with(|| JsonRpcErrorData::new().into()).reason =
                Some(reason.into());
        }
        self
    }

    fn has_reason(&self, reason: &str) -> bool {
        let data = self.rpc_error().and_then(|error| error.data.as_ref());
        data.and_then(|data| data.reason.as_deref()) == Some(reason)
    }

    fn with_kind(mut self, kind: ErrorKind) -> Self {
        Arc::make_mut(&mut self.0).kind = kind;
        self
    }

    fn retry_after(&self) -> Duration {
        self.0.retry_after
    }

    fn with_retry_after(mut self, wait: Duration) -> Self {
        Arc::make_mut(&mut self.0).retry_after = wait;
        self
    }
}

fn retryable(code: Code, message: &str) -> JsonRpcError {
    JsonRpcError::new(code, message).with_data(JsonRpcErrorData::new().with_retryable(true))
}

impl From<JsonRpcError> for Error {
    fn from(error: JsonRpcError) -> Self {
        let message = format!("{} ({})", error.message, error.code.get());
        let mut refusal = Self::new(ErrorKind::Refused, message);
        Arc::make_mut(&mut refusal.0).rpc = Some(error);
        refusal
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        let error = JsonRpcError::new(Code::new(refusal.code), refusal.message);
        match refusal.capability {
            Some(needed) => error.with_data(JsonRpcErrorData::new().with_capability(needed.path())),
            None => error,
        }
        .into()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // A peer wrote part of this, and it may end up in a terminal or a log.
        self.0.message.chars().try_for_each(|letter| {
            if letter.is_control() {
                write!(f, "{}", letter.escape_default())
            } else {
                f.write_char(letter)
            }
        })
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.source.as_ref().map(|cause| &*cause.0 as _)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peers_control_codes_stay_text() {
        let error = Error::refused(Code::FORBIDDEN, "no\u{1b}[2J\nway");
        assert_eq!(error.to_string(), "no\\u{1b}[2J\\nway (-32001)");
    }

    #[test]
    fn busy_is_retryable_without_its_flag_and_a_conflict_is_not() {
        assert!(Error::refused(Code::EXECUTOR_BUSY, "").is_retryable());
        assert!(Error::from(retryable(Code::FORBIDDEN, "")).is_retryable());
        assert!(!Error::refused(Code::CONFLICT, "").is_retryable());
    }
}
