//! What the processes of a fleet write to each other. A kind that a later release adds is skipped.

use std::sync::Arc;

use bma_executor_protocol::types::{JsonRpcError, SessionEventDeltaParams};
use bma_executor_rpc::{Error, ErrorExt, ErrorKind};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::presence::Presence;
use crate::ledger::resumable::Reach;
use crate::log::session_log::Place;

#[derive(Serialize, Deserialize)]
pub(crate) enum RelayMessage {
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
    /// The log of this session has something for the agent on this executor.
    HasNews {
        executor_id: Arc<str>,
        session_id: Arc<str>,
    },
    /// A turn has begun to wait for an executor.
    HasWaitingTurns,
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
    pub(crate) mode: CallMode,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum CallMode {
    /// With its steps in the ledger, if it has any.
    Plain,
    /// The same, and a conflict if a message has a turn already, or a close meets an open turn.
    Guarded,
    /// As `Guarded`, for the start of a turn that a pool has placed.
    Pooled(Reach),
    /// As `Pooled`, for a start that is sent only while its message is the next of the queue.
    Queued(Reach),
    /// Without them.
    Unrecorded,
}

/// An [`Error`] on its way.
#[derive(Serialize, Deserialize)]
pub(crate) struct Failure {
    kind: Kind,
    message: String,
    rpc: Option<JsonRpcError>,
}

/// The kinds that a relayed call can fail with. `Stopped` is none of them: it is the other process
/// that has stopped, perhaps in the middle of the call.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Kind {
    Invalid,
    Offline,
    TurnOver,
    Stale,
    Refused,
    TooLarge,
    Storage,
    Protocol,
    #[serde(other)]
    OutcomeUnknown,
}

const KINDS: [(Kind, ErrorKind); 8] = [
    (Kind::Invalid, ErrorKind::Invalid),
    (Kind::Offline, ErrorKind::Offline),
    (Kind::TurnOver, ErrorKind::TurnOver),
    (Kind::Stale, ErrorKind::Stale),
    (Kind::Refused, ErrorKind::Refused),
    (Kind::TooLarge, ErrorKind::TooLarge),
    (Kind::Storage, ErrorKind::Storage),
    (Kind::Protocol, ErrorKind::Protocol),
];

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let kind = KINDS
            .iter()
            .find(|(_, kind)| *kind == error.kind())
            .map_or(Kind::OutcomeUnknown, |(sent, _)| *sent);
        Self { kind, message: error.to_string(), rpc: error.rpc_error().cloned() }
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        let kind = KINDS
            .iter()
            .find(|(sent, _)| *sent == failure.kind)
            .map_or(ErrorKind::OutcomeUnknown, |(_, kind)| *kind);
        match failure.rpc {
            Some(rpc) => Self::from(rpc).with_kind(kind),
            None => Self::new(kind, failure.message),
        }
    }
}
