//! What the processes of a fleet write to each other. A kind that a later release adds is skipped.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::presence::Presence;
use crate::error::{Error, ErrorKind};
use crate::harness::log::session_log::Place;
use crate::protocol::types::{JsonRpcError, SessionEventDeltaParams};

#[derive(Serialize, Deserialize)]
pub(crate) enum Message {
    /// The sender holds its socket, or no longer.
    Executor(Arc<str>, Option<Presence>),
    /// The sender has named all the executors that it had when it heard of this process.
    AllTold,
    /// Whether the sender wants to hear of this.
    Follows(Topic, bool),
    Delta(Place, Arc<SessionEventDeltaParams>),
    Disconnect(Arc<str>),
    /// This executor has new notices in the store.
    HasNotices(Arc<str>),
    Ask(u64, Question),
    Answer(u64, Result<Box<RawValue>, Failure>),
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Topic {
    DeltasOf(Arc<str>),
    /// What an executor reports of a session that the sender has assigned to it.
    ReportsOf(Arc<str>, Arc<str>),
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Question {
    /// To be sent to an executor whose socket the receiver holds.
    Call(Request),
    /// From an executor whose socket the sender holds.
    Report(Request),
    /// Whether this executor named this session when it registered.
    IsListed(Arc<str>, Arc<str>),
}

/// A call to an executor, or from one.
#[derive(Serialize, Deserialize)]
pub(crate) struct Request {
    pub(crate) executor_id: Arc<str>,
    pub(crate) method: String,
    pub(crate) params: Box<RawValue>,
    pub(crate) manner: Manner,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Manner {
    /// With its steps in the ledger, if it has any.
    Plain,
    /// The same, and a conflict if a message has a turn already, or a close meets an open turn.
    Guarded,
    /// Without them.
    Unrecorded,
}

/// An [`Error`] on its way.
#[derive(Serialize, Deserialize)]
pub(crate) struct Failure {
    #[serde(with = "Kind")]
    kind: ErrorKind,
    message: String,
    rpc: Option<JsonRpcError>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "ErrorKind")]
enum Kind {
    Invalid,
    Unauthorized,
    Offline,
    TurnOver,
    Stale,
    Refused,
    TooLarge,
    Discarded,
    Storage,
    Protocol,
    Stopped,
    #[serde(other)]
    OutcomeUnknown,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { kind: error.kind(), message: error.to_string(), rpc: error.rpc_error().cloned() }
    }
}

impl From<Failure> for Error {
    fn from(Failure { kind, message, rpc }: Failure) -> Self {
        // It is the other process that has stopped, perhaps in the middle of the call.
        let kind = if kind == ErrorKind::Stopped { ErrorKind::OutcomeUnknown } else { kind };
        rpc.map_or_else(|| Self::new(kind, message), |rpc| Self::from(rpc).with_kind(kind))
    }
}
