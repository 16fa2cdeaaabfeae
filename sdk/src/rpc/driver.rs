//! The task of one connection. It reads, writes and keeps time, and none of these blocks another.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::{SinkExt, StreamExt};
use tokio::io::AsyncWriteExt;
use tokio::time::{Instant, Sleep, sleep, timeout};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::protocol::frame::Frame as SocketFrame;
use tokio_tungstenite::tungstenite::protocol::frame::coding::{Data, OpCode};
use tokio_tungstenite::tungstenite::protocol::{CloseFrame, WebSocketConfig};
use tokio_tungstenite::tungstenite::{Error as SocketError, Message};

use super::frame::{self, Frame};
use super::{Closed, Failure, Peer, Reply, close};
use crate::link::BoxStream;
use crate::protocol::types::{JsonRpcError, JsonRpcErrorCode as Code};
use crate::{Error, ErrorKind};

pub(crate) type Socket = WebSocketStream<BoxStream>;

/// Reads between two writes. Fewer cost more system calls; more leave the peer idle while it could
/// start on the first answers.
const FRAMES_PER_POLL: usize = 8;
/// How long a closed socket may take, in the background, to hand over its last frames.
const LINGER: Duration = Duration::from_secs(1);

pub(crate) fn socket_config(max_frame_bytes: usize) -> WebSocketConfig {
    WebSocketConfig::default()
        // The default of 128 KiB is cleared before every read, and kept by every connection.
        .read_buffer_size(16 << 10)
        .max_frame_size(Some(max_frame_bytes))
        .max_message_size(Some(max_frame_bytes))
}

/// What an end does with its peer's calls. It must not block.
pub(crate) trait Inbound: Send {
    /// Whether a frame that is no message, and has no id, is answered or only logged.
    const ANSWERS_JUNK: bool;

    fn request(&mut self, method: &str, params: &str, reply: Reply);

    fn notification(&mut self, method: &str, params: &str);

    /// A shortcut for a frequent request, whose `params` have not been read and may be no JSON. It
    /// says whether it decoded them and took the request; if not, the frame is read in full.
    fn unread_request(
        &mut self,
        method: &str,
        params: &str,
        reply: impl FnOnce() -> Reply,
    ) -> bool {
        let _ = (method, params, reply);
        false
    }
}

struct Driver<I> {
    socket: Socket,
    peer: Arc<Peer>,
    inbound: I,
    unwritten: VecDeque<Vec<u8>>,
    needs_flush: bool,
    write_failed: bool,
    last_heard: Instant,
}

/// Serves the connection until it closes, or has been silent for `max_silence`. Every request is
/// resolved by then. The returned future hands over the last frames; it is best spawned.
pub(crate) async fn drive<I: Inbound>(
    socket: Socket,
    peer: Arc<Peer>,
    inbound: I,
    max_silence: Option<Duration>,
) -> impl Future<Output = ()> + use<I> {
    let _abandoned = FailOnDrop(peer.clone());
    let mut driver = Driver {
        socket,
        peer,
        inbound,
        unwritten: VecDeque::new(),
        needs_flush: false,
        write_failed: false,
        last_heard: Instant::now(),
    };
    let mut alarm = pin!(sleep(Duration::ZERO));
    poll_fn(|cx| driver.poll(cx, alarm.as_mut(), max_silence)).await;
    async move {
        let _ = timeout(LINGER, driver.hang_up()).await;
    }
}

struct FailOnDrop(Arc<Peer>);

impl Drop for FailOnDrop {
    fn drop(&mut self) {
        self.0.close(close::GOING_AWAY, "");
        self.0.fail_unanswered();
    }
}

impl<I: Inbound> Driver<I> {
    fn poll(
        &mut self,
        cx: &mut Context<'_>,
        mut alarm: Pin<&mut Sleep>,
        max_silence: Option<Duration>,
    ) -> Poll<()> {
        if !self.peer.unpark() {
            return Poll::Ready(());
        }
        self.read(cx);
        if alarm.is_elapsed() {
            self.peer.time_out_overdue();
            if max_silence.is_some_and(|limit| self.last_heard.elapsed() >= limit) {
                self.peer.close(close::GOING_AWAY, super::peer::SILENT);
            }
        }
        let written = if self.write_failed { Poll::Pending } else { self.poll_write(cx) };
        // Reading goes on after a failed write: the peer's close code may still be there.
        self.write_failed |= matches!(written, Poll::Ready(Err(_)));
        let next_timeout = self.peer.park(cx.waker(), written.is_ready());
        let silent_at = max_silence.map(|limit| self.last_heard + limit);
        if let Some(due) = next_timeout.into_iter().chain(silent_at).min() {
            // An early alarm is left to ring, which is cheaper than moving it for each request.
            if alarm.is_elapsed() || due < alarm.deadline() {
                alarm.as_mut().reset(due);
            }
            if alarm.poll(cx).is_ready() {
                cx.waker().wake_by_ref();
            }
        }
        Poll::Pending
    }

    fn read(&mut self, cx: &mut Context<'_>) {
        for count in 0..FRAMES_PER_POLL {
            let Poll::Ready(message) = self.socket.poll_next_unpin(cx) else { return };
            if count == 0 {
                self.last_heard = Instant::now();
            }
            let (code, reason, by_us) = match message {
                Some(Ok(Message::Text(text))) => {
                    self.receive(&text);
                    continue;
                }
                Some(Ok(Message::Close(Some(end)))) => {
                    (end.code.into(), end.reason.to_string(), false)
                }
                Some(Ok(Message::Close(None))) => (close::NORMAL, String::new(), false),
                Some(Ok(_)) => continue,
                Some(Err(SocketError::Capacity(limit))) => {
                    (close::TOO_BIG, limit.to_string(), true)
                }
                Some(Err(SocketError::Utf8(_))) => {
                    (close::POLICY, "text is not UTF-8".into(), true)
                }
                Some(Err(error)) => (close::LOST, error.to_string(), false),
                None => (close::LOST, "the stream ended".into(), false),
            };
            return self.peer.mark_closed(Closed { code, reason, by_us });
        }
        cx.waker().wake_by_ref();
    }

    fn receive(&mut self, text: &str) {
        let text = frame::mend_surrogates(text);
        if let Some((id, method, params)) = frame::split_request(&text)
            && self.inbound.unread_request(method, params, || Reply::new(&self.peer, id))
        {
            return;
        }
        match frame::parse(&text, self.peer.id_prefix) {
            Frame::Call { id: Some(id), method, params } => {
                self.inbound.request(&method, params, Reply::new(&self.peer, id));
            }
            Frame::Call { id: None, method, params } => self.inbound.notification(&method, params),
            Frame::Result { id, result } => self.peer.resolve(id, Ok(result)),
            Frame::Error { id, error } => {
                self.peer.resolve(id, Err(Failure::Refused(read_error(error))));
            }
            Frame::Invalid { id, code } => {
                tracing::debug!(code = code.get(), "the peer sent a frame that is no message");
                if I::ANSWERS_JUNK || id.len() > 2 {
                    let rule = "expected one JSON object with a string id and object params";
                    self.peer.answer(frame::error(id, &JsonRpcError::new(code, rule)));
                }
            }
            Frame::Ignored => {}
        }
    }

    /// Writes all that is queued with one flush, so a batch forms without waiting for one.
    fn poll_write(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), SocketError>> {
        self.peer.take_frames(&mut self.unwritten);
        while !self.unwritten.is_empty() {
            ready!(self.socket.poll_ready_unpin(cx))?;
            if let Some(text) = self.unwritten.pop_front() {
                // serde_json wrote it, so it need not be checked for UTF-8 again.
                let frame = SocketFrame::message(text, OpCode::Data(Data::Text), true);
                self.socket.start_send_unpin(Message::Frame(frame))?;
                self.needs_flush = true;
            }
        }
        if self.needs_flush {
            ready!(self.socket.poll_flush_unpin(cx))?;
            self.needs_flush = false;
        }
        Poll::Ready(Ok(()))
    }

    async fn hang_up(mut self) -> Result<(), SocketError> {
        match self.peer.how_closed() {
            Some(Closed { code, reason, by_us: true }) => {
                // Once for the batch in hand, and once for what was queued behind it.
                poll_fn(|cx| self.poll_write(cx)).await?;
                poll_fn(|cx| self.poll_write(cx)).await?;
                let end = CloseFrame { code: code.into(), reason: reason.into() };
                self.socket.send(Message::Close(Some(end))).await?;
            }
            _ => self.socket.flush().await?,
        }
        // Closing with unread input resets the stream, which can destroy the close frame.
        let stream = self.socket.get_mut();
        stream.shutdown().await?;
        tokio::io::copy(stream, &mut tokio::io::sink()).await?;
        Ok(())
    }
}

/// An error counts by its code, even where the rest is not as the contract says.
fn read_error(json: &str) -> Error {
    #[derive(serde::Deserialize)]
    struct CodeOnly {
        code: Code,
    }
    serde_json::from_str(json)
        .or_else(|_| {
            let CodeOnly { code } = serde_json::from_str(json)?;
            serde_json::Result::Ok(JsonRpcError::new(code, "the peer's error is malformed"))
        })
        .map_or_else(
            |_| Error::new(ErrorKind::OutcomeUnknown, "the peer's error has no code"),
            Error::from,
        )
}
