//! Text messages over tokio-tungstenite, set up so that its buffers stay small.
//!
//! The library's buffers grow to the largest frame and never shrink. So a large message goes out in
//! fragments, which spares our write buffer and the read buffer of a peer like us.

use std::collections::VecDeque;
use std::io;
use std::task::{Context, Poll, ready};

use futures_util::{SinkExt, StreamExt};
use tokio::io::AsyncWriteExt;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::error::ProtocolError;
pub use tokio_tungstenite::tungstenite::protocol::Role;
use tokio_tungstenite::tungstenite::protocol::frame::Frame;
use tokio_tungstenite::tungstenite::protocol::frame::coding::{Data, OpCode};
use tokio_tungstenite::tungstenite::protocol::{CloseFrame, WebSocketConfig};
use tokio_tungstenite::tungstenite::{Bytes, Error, Message, Utf8Bytes};

use crate::close::{self, Closed};
use crate::debug_as;
use crate::link::BoxStream;
use crate::metered::{Metered, Traffic};

const READ_BYTES: usize = 16 << 10;
const FRAGMENT_BYTES: usize = 64 << 10;
/// Messages are gathered for one write until they have this size.
const BATCH_BYTES: usize = 32 << 10;
/// Above a batch and a fragment. It bounds the pongs that queue for a peer that does not read.
const MAX_UNWRITTEN_BYTES: usize = 256 << 10;

/// A WebSocket whose upgrade is done.
pub struct Socket {
    websocket: WebSocketStream<Metered>,
    max_message_bytes: usize,
    /// What is left of a message that has begun to go out.
    unsent_rest: Bytes,
    /// A peer's large frame shares its memory with the read buffer, which would keep all of it for
    /// good once the message is dropped. While this holds on, the library moves to a small buffer.
    large_message: Option<Bytes>,
}

impl Socket {
    /// `unread` is what came behind the upgrade. A larger message than the limit closes the socket.
    pub async fn new(
        stream: BoxStream,
        unread: Vec<u8>,
        role: Role,
        max_message_bytes: usize,
    ) -> Self {
        let config = WebSocketConfig::default()
            .read_buffer_size(READ_BYTES)
            .max_write_buffer_size(MAX_UNWRITTEN_BYTES)
            .max_frame_size(Some(max_message_bytes))
            .max_message_size(Some(max_message_bytes));
        let websocket =
            WebSocketStream::from_partially_read(Metered::new(stream), unread, role, Some(config))
                .await;
        Self { websocket, max_message_bytes, unsent_rest: Bytes::new(), large_message: None }
    }

    pub(crate) fn max_message_bytes(&self) -> usize {
        self.max_message_bytes
    }

    pub(crate) fn take_traffic(&mut self) -> Traffic {
        self.websocket.get_mut().take_traffic()
    }

    /// The next message, which is `None` unless it is text.
    pub(crate) fn poll_next(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Option<Utf8Bytes>, Closed>> {
        let next = self.websocket.poll_next_unpin(cx);
        self.large_message.take_if(|message| message.is_unique());
        Poll::Ready(match ready!(next) {
            Some(Ok(Message::Text(text))) => {
                if text.len() > FRAGMENT_BYTES {
                    self.large_message = Some(text.clone().into());
                }
                Ok(Some(text))
            }
            Some(Ok(Message::Close(Some(end)))) => {
                Err(Closed::by_peer(end.code.into(), end.reason.as_str()))
            }
            Some(Ok(Message::Close(None))) => Err(Closed::by_peer(close::NORMAL, "")),
            Some(Ok(_)) => Ok(None),
            Some(Err(error)) => Err(self.ending_for(&error)),
            None => Err(Closed::by_peer(close::LOST, "the stream ended")),
        })
    }

    fn ending_for(&self, error: &Error) -> Closed {
        match error {
            Error::Capacity(_) => Closed::by_us(
                close::TOO_BIG,
                format!("a message has at most {} bytes", self.max_message_bytes),
            ),
            Error::Utf8(_) => Closed::by_us(close::NOT_UTF8, "text is not UTF-8"),
            Error::Protocol(ProtocolError::ResetWithoutClosingHandshake) => {
                Closed::by_peer(close::LOST, "the stream ended")
            }
            Error::Protocol(_) => Closed::by_us(close::MALFORMED, "a frame is malformed"),
            other => Closed::by_peer(close::LOST, other.to_string()),
        }
    }

    /// Writes all of `queue`, in as few writes as the batches allow.
    pub(crate) fn poll_write(
        &mut self,
        cx: &mut Context<'_>,
        queue: &mut VecDeque<String>,
    ) -> Poll<io::Result<()>> {
        loop {
            ready!(self.websocket.poll_flush_unpin(cx)).map_err(io::Error::other)?;
            let mut batch_bytes = 0;
            while batch_bytes < BATCH_BYTES
                && let Some(frame) = self.next_frame(queue)
            {
                batch_bytes += frame.len();
                self.websocket.start_send_unpin(Message::Frame(frame)).map_err(io::Error::other)?;
            }
            if batch_bytes == 0 {
                return Poll::Ready(Ok(()));
            }
        }
    }

    fn next_frame(&mut self, queue: &mut VecDeque<String>) -> Option<Frame> {
        let (mut payload, kind) = if self.unsent_rest.is_empty() {
            (Bytes::from(queue.pop_front()?), Data::Text)
        } else {
            (std::mem::take(&mut self.unsent_rest), Data::Continue)
        };
        if payload.len() > FRAGMENT_BYTES {
            self.unsent_rest = payload.split_off(FRAGMENT_BYTES);
        }
        Some(Frame::message(payload, OpCode::Data(kind), self.unsent_rest.is_empty()))
    }

    /// Sends the close frame, or answers the peer's, and waits for the peer to hang up. Give it a timeout.
    ///
    /// # Errors
    /// If the stream fails first.
    pub async fn close(mut self, code: u16, reason: &str) -> io::Result<()> {
        if code != close::LOST {
            // The first fails if the peer has closed already, and the second then sends the answer to that.
            let _ = self
                .websocket
                .close(Some(CloseFrame { code: code.into(), reason: reason.into() }))
                .await;
            let _ = self.websocket.flush().await;
        }
        // Closing with unread input resets the stream, which can destroy the close frame.
        let stream = self.websocket.get_mut();
        stream.shutdown().await?;
        tokio::io::copy(stream, &mut tokio::io::sink()).await?;
        Ok(())
    }
}

debug_as!(Socket);

#[cfg(test)]
mod tests;
