//! The duty to answer a peer's call.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use bma_executor_protocol::methods::{Kind, Method};
use bma_executor_protocol::types::JsonRpcErrorCode as Code;
use serde::Serialize;

use crate::error::{Error, ErrorExt, Result};
use crate::peer::Peer;
use crate::{debug_as, frame};

/// A call that is being served, whose method is not known yet. Dropped unanswered, as by a panic, a
/// request gets an internal error.
pub struct Incoming {
    peer: Arc<Peer>,
    kind: Kind,
    /// A request's, until it is answered.
    id: Option<String>,
    /// The size that it counts with among the calls being served, until it is answered.
    bytes: Option<usize>,
}

impl Incoming {
    pub(crate) fn new(peer: &Arc<Peer>, id: Option<String>, bytes: usize) -> Self {
        let kind = if id.is_some() { Kind::Request } else { Kind::Notification };
        peer.load(kind).add(bytes);
        Self { peer: peer.clone(), kind, id, bytes: Some(bytes) }
    }

    /// The connection that it came on.
    pub fn peer(&self) -> &Peer {
        &self.peer
    }

    /// Whether it was sent as a request or as a notification.
    pub fn kind(&self) -> Kind {
        self.kind
    }

    /// Whether more calls of its kind are being served, or with it more bytes of them.
    pub fn is_beyond(&self, max_calls: usize, max_bytes: usize) -> bool {
        self.peer.load(self.kind).is_beyond(max_calls, max_bytes)
    }

    /// The way to answer it as a call of `M`.
    pub fn typed<M: Method>(self) -> Reply<M> {
        Reply { call: self, method: PhantomData }
    }

    /// Answers with an error. A notification gets nothing.
    pub fn fail(mut self, error: &Error) {
        if self.id.is_none()
            && matches!(error.code(), Some(Code::INVALID_PARAMS | Code::PAYLOAD_TOO_LARGE))
        {
            tracing::warn!(%error, "a notification was dropped");
        }
        self.peer.count_refusal();
        self.finish(|id| frame::error(id, &error.to_rpc()));
    }

    /// Answers with JSON that only passes through, or is of other bindings.
    pub fn send_untyped(mut self, answer: Result<impl Serialize>) {
        match answer {
            Ok(result) => self.finish(|id| frame::result(id, &result)),
            Err(error) => self.fail(&error),
        }
    }

    /// As [`Self::send_untyped`], for an answer that may be large. It waits while much is unwritten,
    /// since a burst of those would look like a peer that does not read. A dropped call answers an
    /// internal error.
    pub async fn send_when_room(self, answer: Result<impl Serialize>) {
        let peer = self.peer.clone();
        let _turn = peer.room_for_an_answer().await;
        self.send_untyped(answer);
    }

    fn finish(&mut self, make_frame: impl FnOnce(&str) -> String) {
        // Its place is free before the peer can hear of that.
        if let Some(bytes) = self.bytes.take() {
            self.peer.load(self.kind).remove(bytes);
        }
        if let Some(id) = self.id.take() {
            self.peer.send_one_way(make_frame(&id));
        }
    }
}

impl Drop for Incoming {
    fn drop(&mut self) {
        self.finish(|id| {
            frame::error(
                id,
                &Error::refused(Code::INTERNAL_ERROR, "the handler gave no answer").to_rpc(),
            )
        });
    }
}

debug_as!(Incoming, |call| id: call.id);

/// A call of `M` that is being served. Dropping it is as dropping an [`Incoming`].
pub struct Reply<M> {
    call: Incoming,
    method: PhantomData<M>,
}

impl<M: Method> Reply<M> {
    /// The connection that it came on.
    pub fn peer(&self) -> &Peer {
        self.call.peer()
    }

    /// Answers with the method's result.
    pub fn ok(self, result: &M::Result) {
        self.call.send_untyped(Ok(result));
    }

    /// Answers with an error.
    pub fn fail(self, error: &Error) {
        self.call.fail(error);
    }

    /// Answers with either.
    pub fn send(self, answer: Result<M::Result>) {
        self.call.send_untyped(answer);
    }
}

impl<M: Method> fmt::Debug for Reply<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Reply").field(&M::NAME).finish()
    }
}
