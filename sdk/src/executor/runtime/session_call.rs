//! The harness's calls whose order matters within a session, each with its way to be answered.

use std::sync::Arc;

use bma_executor_rpc::compaction::Identity;
use bma_executor_rpc::{Error, Peer, Reply};

use crate::executor::core::admission::Request;
use crate::protocol::methods::{
    SessionClose, SessionCompact, SessionCompactCancel, TurnCancel, TurnInput, TurnStart,
};
use crate::protocol::types::{
    AgentInputBlock, SessionCloseParams, SessionCompactParams, TurnCancelParams, TurnInputParams,
    TurnStartParams,
};

pub(crate) enum SessionCall {
    Start(TurnStartParams, Reply<TurnStart>),
    Input(TurnInputParams, Reply<TurnInput>),
    Cancel(TurnCancelParams, Reply<TurnCancel>),
    Close(SessionCloseParams, Reply<SessionClose>),
    Compact(SessionCompactParams, Arc<Identity>, Reply<SessionCompact>),
    CancelCompaction(Identity, Reply<SessionCompactCancel>),
}

impl SessionCall {
    pub(crate) fn session_id(&self) -> &str {
        match self {
            Self::Start(params, _) => &params.session_id,
            Self::Input(params, _) => &params.session_id,
            Self::Cancel(params, _) => &params.session_id,
            Self::Close(params, _) => &params.session_id,
            Self::Compact(params, ..) => &params.session_id,
            Self::CancelCompaction(params, _) => &params.session_id,
        }
    }

    pub(crate) fn request(&self) -> Request<'_> {
        match self {
            Self::Start(params, _) => Request::Start { turn_id: &params.turn_id },
            Self::Input(params, _) => {
                Request::Input { turn_id: &params.turn_id, input_id: &params.input_id }
            }
            Self::Cancel(..) => Request::Cancel,
            Self::Close(..) => Request::Close,
            Self::Compact(_, identity, _) => Request::Compact(identity),
            Self::CancelCompaction(identity, _) => Request::CancelCompaction(identity),
        }
    }

    pub(crate) fn input(&mut self) -> Option<&mut Vec<AgentInputBlock>> {
        match self {
            Self::Start(params, _) => Some(&mut params.input),
            Self::Input(params, _) => Some(&mut params.input),
            _ => None,
        }
    }

    /// The connection that it came on, if it would have the agent do something.
    pub(crate) fn source_of_work(&self) -> Option<&Peer> {
        match self {
            Self::Start(_, reply) => Some(reply.peer()),
            Self::Input(_, reply) => Some(reply.peer()),
            Self::Compact(.., reply) => Some(reply.peer()),
            Self::Cancel(..) | Self::Close(..) | Self::CancelCompaction(..) => None,
        }
    }

    pub(crate) fn fail(self, error: &Error) {
        match self {
            Self::Start(_, reply) => reply.fail(error),
            Self::Input(_, reply) => reply.fail(error),
            Self::Cancel(_, reply) => reply.fail(error),
            Self::Close(_, reply) => reply.fail(error),
            Self::Compact(.., reply) => reply.fail(error),
            Self::CancelCompaction(_, reply) => reply.fail(error),
        }
    }
}
