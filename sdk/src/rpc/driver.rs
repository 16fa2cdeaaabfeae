//! The task of one connection. It reads, writes and keeps time, and none of these blocks another.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep, timeout};

use super::close::{self, Closed};
use super::frame::{self, Frame};
use super::peer::{Failure, Peer, Reply};
use super::socket::Socket;
use crate::error::{Error, ErrorKind};
use crate::protocol::types::{JsonRpcError, JsonRpcErrorCode as Code};

/// Reads between two writes. Fewer cost more system calls; more leave the peer idle while it could
/// start on the first answers.
const STEPS_PER_POLL: usize = 18;
/// How long a closed socket may take, in the background, to hand over its last frames.
const LINGER: Duration = Duration::from_secs(1);
/// The slowest crossing of a frame that stops the timeouts altogether, about 4 kB/s.
const USEFUL_TIME_PER_BYTE: Duration = Duration::from_micros(250);
/// A process that was paused meets its timers before the input that came meanwhile.
const SECOND_LOOK: Duration = Duration::from_millis(20);
/// How many times the largest frame a message may take in memory, once parsed.
const MAX_GROWTH: usize = 4;

/// What an end does with its peer's calls. It must not block.
pub(crate) trait Inbound: Send {
    /// Whether a frame that is no message, and has no id, is answered or only logged.
    const ANSWERS_JUNK: bool;

    fn receive(&mut self, method: &str, params: &str, reply: Reply);

    /// A shortcut for a frequent request, whose `params` have not been read and may be no JSON. It
    /// says whether it decoded them and took the request; if not, the frame is read in full.
    fn receive_unread(&mut self, _method: &str, _params: &str, _: impl FnOnce() -> Reply) -> bool {
        false
    }
}

struct Driver<I> {
    socket: Socket,
    peer: Arc<Peer>,
    inbound: I,
    unwritten: VecDeque<Vec<u8>>,
    is_write_blocked: bool,
    has_write_failed: bool,
    max_silence: Option<Duration>,
    last_heard: Instant,
    /// When the frame that is going in or out last moved.
    crossing_since: Option<Instant>,
    is_second_look: bool,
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
    fn poll(&mut self, cx: &mut Context<'_>, mut alarm: Pin<&mut Sleep>) -> Poll<()> {
        if !self.peer.unpark() {
            return Poll::Ready(());
        }
        let was_amid_message = self.socket.is_amid_message();
        let (mut read, mut written) = (0, 0);
        if let Err(closed) = self.read(cx, &mut read) {
            self.peer.mark_closed(closed);
        }
        // Reading goes on after a failed write: the peer's close code may still be there.
        let flushed =
            if self.has_write_failed { Poll::Pending } else { self.poll_write(cx, &mut written) };
        self.has_write_failed |= matches!(flushed, Poll::Ready(Err(_)));
        let was_blocked = std::mem::replace(&mut self.is_write_blocked, flushed.is_pending());
        self.note_crossing(
            read * usize::from(was_amid_message) + written * usize::from(was_blocked),
        );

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
        let due = self.peer.park(cx.waker(), flushed.is_ready(), silent_at);
        // An early alarm is left to ring, which is cheaper than moving it for each request.
        if let Some(due) = due.filter(|_| !self.is_second_look)
            && (alarm.is_elapsed() || due < alarm.deadline())
        {
            alarm.as_mut().reset(due);
        }
        if (due.is_some() || self.is_second_look) && alarm.poll(cx).is_ready() {
            cx.waker().wake_by_ref();
        }
        Poll::Pending
    }

    /// Stops the timeouts for as long as `bytes` of an unfinished frame may usefully have taken.
    fn note_crossing(&mut self, bytes: usize) {
        if let Some(since) = self.crossing_since.take_if(|_| bytes > 0) {
            let useful = USEFUL_TIME_PER_BYTE * u32::try_from(bytes).unwrap_or(u32::MAX);
            let time = since.elapsed().min(useful);
            self.peer.stop_clock_for(time);
            self.last_heard = (self.last_heard + time).min(Instant::now());
        }
        let is_crossing = self.is_write_blocked || self.socket.is_amid_message();
        self.crossing_since = is_crossing.then(|| self.crossing_since.unwrap_or_else(Instant::now));
    }

    fn read(&mut self, cx: &mut Context<'_>, bytes: &mut usize) -> Result<(), Closed> {
        let max_weight = self.socket.max_message_bytes().saturating_mul(MAX_GROWTH).max(64 << 20);
        let mut has_heard = false;
        for _ in 0..STEPS_PER_POLL {
            if let Some(text) = self.socket.next_text()? {
                receive(&self.peer, &mut self.inbound, &text, max_weight);
                if !std::mem::replace(&mut has_heard, true) && self.max_silence.is_some() {
                    self.last_heard = Instant::now();
                }
                continue;
            }
            let Poll::Ready(count) = self.socket.poll_read(cx)? else { return Ok(()) };
            *bytes += count;
        }
        cx.waker().wake_by_ref();
        Ok(())
    }

    /// Writes all that is queued with one flush, so a batch forms without waiting for one.
    fn poll_write(&mut self, cx: &mut Context<'_>, bytes: &mut usize) -> Poll<io::Result<()>> {
        self.peer.take_frames(&mut self.unwritten);
        loop {
            while !self.socket.is_full()
                && let Some(text) = self.unwritten.pop_front()
            {
                self.socket.push_text(&text);
            }
            ready!(self.socket.poll_flush(cx, bytes))?;
            if self.unwritten.is_empty() {
                return Poll::Ready(Ok(()));
            }
        }
    }

    async fn hang_up(mut self) -> io::Result<()> {
        let Some(Closed { code, reason, is_by_us }) = self.peer.how_closed() else { return Ok(()) };
        if is_by_us {
            // Once for the batch in hand, and once for what was queued behind it.
            poll_fn(|cx| self.poll_write(cx, &mut 0)).await?;
            poll_fn(|cx| self.poll_write(cx, &mut 0)).await?;
        }
        self.socket.close(code, if is_by_us { &reason } else { "" }).await
    }
}

fn receive<I: Inbound>(peer: &Arc<Peer>, inbound: &mut I, text: &str, max_weight: usize) {
    let text = frame::mend_surrogates(text);
    let is_heavy = frame::outweighs(&text, max_weight);
    if !is_heavy
        && let Some((id, method, params)) = frame::split_request(&text)
        && inbound.receive_unread(method, params, || Reply::new(peer, Some(id), text.len()))
    {
        return;
    }
    let too_heavy = || Error::too_large("the message has too many JSON values");
    match frame::parse(&text, peer.id_prefix()) {
        Frame::Call { id, .. } if is_heavy => Reply::new(peer, id, text.len()).fail(&too_heavy()),
        Frame::Call { id, method, params } => {
            inbound.receive(&method, params, Reply::new(peer, id, text.len()));
        }
        Frame::Result { id, .. } | Frame::Error { id, .. } if is_heavy => {
            let error = Error::new(ErrorKind::Protocol, too_heavy());
            peer.resolve(id, Err(Failure::Refused(error)));
        }
        Frame::Result { id, result } => peer.resolve(id, Ok(result)),
        Frame::Error { id, error } => peer.resolve(id, Err(Failure::Refused(read_error(error)))),
        Frame::Invalid { id, code } => {
            tracing::debug!(code = code.get(), "the peer sent a frame that is no message");
            if I::ANSWERS_JUNK || id.len() > 2 {
                let rule = "expected one JSON object with a string id and object params";
                peer.send_one_way(frame::error(id, &JsonRpcError::new(code, rule)));
            }
        }
        Frame::Ignored => {}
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
