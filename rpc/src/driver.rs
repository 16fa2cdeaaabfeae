//! The task of one connection. It reads, writes and keeps time, and none of these blocks another.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bma_executor_protocol::types::{JsonRpcError, JsonRpcErrorCode as Code};
use serde_json::value::RawValue;
use tokio::time::{Instant, Sleep, sleep, timeout};

use crate::close::{self, Closed};
use crate::error::{Error, ErrorExt, ErrorKind};
use crate::frame::{self, Frame};
use crate::peer::{Failure, Peer};
use crate::reply::Incoming;
use crate::socket::Socket;
use crate::untrusted::{mend_surrogates, outweighs};

/// Messages read between two writes. Fewer cost more system calls; more leave the peer idle while it could
/// start on the first answers.
const MESSAGES_PER_POLL: usize = 16;
/// How long a closed socket may take, in the background, to hand over its last frames.
const LINGER: Duration = Duration::from_secs(1);
/// The slowest crossing of a frame that stops the timeouts altogether, about 4 kB/s.
const USEFUL_TIME_PER_BYTE: Duration = Duration::from_micros(250);
/// A process that was paused meets its timers before the input that came meanwhile.
const SECOND_LOOK: Duration = Duration::from_millis(20);
/// How many times the largest frame a message may take in memory, once parsed.
const MAX_GROWTH: usize = 4;

/// What an end does with its peer's calls.
pub trait Inbound: Send {
    /// Whether a frame that is no message, and has no id, is answered or only logged.
    const ANSWERS_JUNK: bool;

    /// Takes a call. It runs on the connection's task, in wire order, and must not block.
    fn receive(&mut self, method: &str, params: &RawValue, call: Incoming);
}

struct Driver<I> {
    socket: Socket,
    peer: Arc<Peer>,
    inbound: I,
    unwritten: VecDeque<String>,
    is_amid_message: bool,
    is_write_blocked: bool,
    has_write_failed: bool,
    max_silence: Option<Duration>,
    last_heard: Instant,
    /// When the frame that is going in or out last moved.
    crossing_since: Option<Instant>,
    is_second_look: bool,
}

/// Serves the connection until it closes, or has been silent for `max_silence`. Every request is
/// resolved by then. The returned future hands over the last frames; it is best spawned. Dropping
/// either closes the connection.
pub async fn drive<I: Inbound>(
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
        is_amid_message: false,
        is_write_blocked: false,
        has_write_failed: false,
        max_silence,
        last_heard: Instant::now(),
        crossing_since: None,
        is_second_look: true,
    };
    let mut alarm = pin!(sleep(Duration::ZERO));
    poll_fn(|cx| driver.poll(cx, alarm.as_mut())).await;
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
    fn poll(&mut self, cx: &mut Context<'_>, alarm: Pin<&mut Sleep>) -> Poll<()> {
        if !self.peer.unpark() {
            return Poll::Ready(());
        }
        let has_heard = self.read(cx);
        // Reading goes on after a failed write: the peer's close code may still be there.
        let written = if self.has_write_failed { Poll::Pending } else { self.poll_write(cx) };
        self.has_write_failed |= matches!(written, Poll::Ready(Err(_)));

        // Only bytes that moved after a frame had stalled tell how slow the link is.
        let traffic = self.socket.take_traffic();
        let slowly_read = if self.is_amid_message { traffic.read } else { 0 };
        let slowly_written = if self.is_write_blocked { traffic.written } else { 0 };
        self.is_amid_message = !has_heard && (self.is_amid_message || traffic.read > 0);
        self.is_write_blocked = written.is_pending();
        self.note_crossing(slowly_read + slowly_written);

        self.keep_time(cx, alarm);
        Poll::Pending
    }

    /// Ends what is overdue, and sets the alarm for the next deadline.
    fn keep_time(&mut self, cx: &mut Context<'_>, mut alarm: Pin<&mut Sleep>) {
        let silent_at = self.max_silence.map(|limit| self.last_heard + limit);
        if alarm.is_elapsed() {
            if self.is_second_look && alarm.deadline().elapsed() < Duration::from_secs(1) {
                self.peer.time_out_overdue(silent_at);
                self.is_second_look = false;
            } else {
                alarm.as_mut().reset(Instant::now() + SECOND_LOOK);
                self.is_second_look = true;
            }
        }
        let due = self.peer.park(cx.waker(), !self.is_write_blocked, silent_at);
        // An early alarm is left to ring, which is cheaper than moving it for each request.
        if let Some(due) = due
            && !self.is_second_look
            && (alarm.is_elapsed() || due < alarm.deadline())
        {
            alarm.as_mut().reset(due);
        }
        if (due.is_some() || self.is_second_look) && alarm.poll(cx).is_ready() {
            cx.waker().wake_by_ref();
        }
    }

    /// Stops the timeouts for as long as `bytes` of an unfinished frame may usefully have taken.
    fn note_crossing(&mut self, bytes: usize) {
        if let Some(since) = self.crossing_since.take_if(|_| bytes > 0) {
            let useful = USEFUL_TIME_PER_BYTE * u32::try_from(bytes).unwrap_or(u32::MAX);
            let time = since.elapsed().min(useful);
            self.peer.stop_clock_for(time);
            self.last_heard = (self.last_heard + time).min(Instant::now());
        }
        let is_crossing = self.is_write_blocked || self.is_amid_message;
        self.crossing_since = is_crossing.then(|| self.crossing_since.unwrap_or_else(Instant::now));
    }

    /// Says whether a whole message came.
    fn read(&mut self, cx: &mut Context<'_>) -> bool {
        for count in 0..MESSAGES_PER_POLL {
            match self.socket.poll_next(cx) {
                Poll::Ready(Ok(Some(text))) => {
                    if self.max_silence.is_some() {
                        self.last_heard = Instant::now();
                    }
                    self.receive(&text);
                }
                Poll::Ready(Ok(None)) => {}
                Poll::Ready(Err(closed)) => {
                    self.peer.mark_closed(closed);
                    return count > 0;
                }
                Poll::Pending => return count > 0,
            }
        }
        cx.waker().wake_by_ref();
        true
    }

    fn receive(&mut self, text: &str) {
        let peer = &self.peer;
        let text = mend_surrogates(text);
        let max_weight = self.socket.max_message_bytes().saturating_mul(MAX_GROWTH).max(64 << 20);
        let too_heavy = || Error::too_large("the message has too many JSON values");
        match frame::parse(&text, peer.id_prefix()) {
            Frame::Call { id, method, params } => {
                let call = Incoming::new(peer, id.map(String::from), text.len());
                if outweighs(params.get(), max_weight) {
                    call.fail(&too_heavy());
                } else {
                    self.inbound.receive(&method, params, call);
                }
            }
            Frame::Result { id, result: body } | Frame::Error { id, error: body }
                if outweighs(body.get(), max_weight) =>
            {
                peer.resolve(
                    id,
                    Err(Failure::Refused(Error::new(ErrorKind::Protocol, too_heavy()))),
                );
            }
            Frame::Result { id, result } => peer.resolve(id, Ok(result)),
            Frame::Error { id, error } => {
                peer.resolve(id, Err(Failure::Refused(read_error(error.get()))))
            }
            Frame::Invalid { id, code } => {
                tracing::debug!(code = code.get(), "the peer sent a frame that is no message");
                if I::ANSWERS_JUNK || id.is_some() {
                    let rule = "expected one JSON object with a string id and object params";
                    peer.send_one_way(frame::error(
                        &id.unwrap_or_default(),
                        &JsonRpcError::new(code, rule),
                    ));
                }
            }
            Frame::Ignored => {}
        }
    }

    /// Writes all that is queued, so a batch forms without waiting for one.
    fn poll_write(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.peer.take_frames(&mut self.unwritten);
        self.socket.poll_write(cx, &mut self.unwritten)
    }

    async fn hang_up(mut self) -> io::Result<()> {
        let Some(Closed { code, reason, is_by_us }) = self.peer.how_closed() else { return Ok(()) };
        if is_by_us {
            // Once for the batch in hand, and once for what was queued behind it.
            poll_fn(|cx| self.poll_write(cx)).await?;
            poll_fn(|cx| self.poll_write(cx)).await?;
        }
        self.socket.close(code, &reason).await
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
