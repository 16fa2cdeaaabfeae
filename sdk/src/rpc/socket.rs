//! WebSocket messages on a stream, with tungstenite's frame headers and buffers of our own.
//!
//! tungstenite's buffers never shrink, queue a pong for each ping, and hide a frame's progress.

use std::borrow::Cow;
use std::io::{self, Cursor};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncWrite, AsyncWriteExt};
pub(crate) use tungstenite::protocol::Role;
use tungstenite::protocol::frame::FrameHeader;
use tungstenite::protocol::frame::coding::{Control, Data, OpCode};

use super::close::{self, Closed};
use crate::link::BoxStream;

const READ_BYTES: usize = 8 << 10;
/// A buffer that a large frame has stretched beyond this is freed.
const KEPT_BYTES: usize = 64 << 10;
const MAX_CONTROL_BYTES: usize = 125;

pub(crate) struct Socket {
    stream: BoxStream,
    role: Role,
    max_message_bytes: usize,
    input: Vec<u8>,
    consumed: usize,
    /// The start of a fragmented message, and whether it is text.
    fragments: Option<(bool, Vec<u8>)>,
    output: Vec<u8>,
    written: usize,
    needs_flush: bool,
    /// Only the latest ping is answered, as RFC 6455 allows.
    pong: Option<Vec<u8>>,
}

impl Socket {
    /// `unread` is what came behind the upgrade.
    pub(crate) fn new(stream: BoxStream, unread: Vec<u8>, role: Role, max_bytes: usize) -> Self {
        Self {
            stream,
            role,
            max_message_bytes: max_bytes,
            input: unread,
            consumed: 0,
            fragments: None,
            output: Vec::new(),
            written: 0,
            needs_flush: false,
            pong: None,
        }
    }

    pub(super) fn max_message_bytes(&self) -> usize {
        self.max_message_bytes
    }

    /// Reads once, and gives the number of bytes. Call it when [`Self::next_text`] has none.
    pub(super) fn poll_read(&mut self, cx: &mut Context<'_>) -> Poll<Result<usize, Closed>> {
        self.input.drain(..self.consumed);
        if std::mem::take(&mut self.consumed) > 0 {
            self.input.shrink_to(KEPT_BYTES);
        }
        self.input.reserve(READ_BYTES);
        let read = tokio_util::io::poll_read_buf(Pin::new(&mut self.stream), cx, &mut self.input);
        Poll::Ready(match ready!(read) {
            Ok(0) => Err(Closed::by_peer(close::LOST, "the stream ended")),
            read => read.map_err(|error| Closed::by_peer(close::LOST, error.to_string())),
        })
    }

    pub(super) fn is_amid_message(&self) -> bool {
        self.input.len() > self.consumed || self.fragments.is_some()
    }

    /// The next text message among the bytes that have been read.
    pub(super) fn next_text(&mut self) -> Result<Option<Cow<'_, str>>, Closed> {
        fn not_utf8<E>(_: E) -> Closed {
            Closed::by_us(close::POLICY, "text is not UTF-8")
        }
        while let Some((header, start)) = self.next_frame()? {
            let payload = start..self.consumed;
            match (header.opcode, &mut self.fragments) {
                (OpCode::Data(Data::Text), None) if header.is_final => {
                    return Ok(Some(
                        str::from_utf8(&self.input[payload]).map_err(not_utf8)?.into(),
                    ));
                }
                (OpCode::Data(kind @ (Data::Text | Data::Binary)), None) => {
                    self.fragments = Some((kind == Data::Text, self.input[payload].to_vec()));
                }
                (OpCode::Data(Data::Continue), Some((_, message))) => {
                    message.extend_from_slice(&self.input[payload]);
                }
                (OpCode::Data(_), _) => return Err(malformed()),
                (OpCode::Control(Control::Close), _) => {
                    return Err(match self.input[payload].split_first_chunk() {
                        Some((code, reason)) => Closed::by_peer(
                            u16::from_be_bytes(*code),
                            String::from_utf8_lossy(reason),
                        ),
                        None => Closed::by_peer(close::NORMAL, ""),
                    });
                }
                (OpCode::Control(kind), _) => {
                    if kind == Control::Ping {
                        self.pong = Some(self.input[payload].to_vec());
                    }
                    continue;
                }
            }
            if let Some((true, text)) = self.fragments.take_if(|_| header.is_final) {
                return Ok(Some(String::from_utf8(text).map_err(not_utf8)?.into()));
            }
        }
        Ok(None)
    }

    /// Consumes a frame if all of it is there, and gives where its unmasked payload starts.
    fn next_frame(&mut self) -> Result<Option<(FrameHeader, usize)>, Closed> {
        let mut cursor = Cursor::new(&self.input[self.consumed..]);
        let Some((header, length)) = FrameHeader::parse(&mut cursor).map_err(|_| malformed())?
        else {
            return Ok(None);
        };
        let start = self.consumed + cursor.position() as usize;
        let length = usize::try_from(length).unwrap_or(usize::MAX);
        let is_control = matches!(header.opcode, OpCode::Control(_));
        if header.rsv1
            || header.rsv2
            || header.rsv3
            || header.mask.is_some() != (self.role == Role::Server)
            || (is_control && (!header.is_final || length > MAX_CONTROL_BYTES))
        {
            return Err(malformed());
        }
        let earlier = self.fragments.as_ref().map_or(0, |(_, message)| message.len());
        if !is_control && length > self.max_message_bytes - earlier {
            let rule = format!("a message has at most {} bytes", self.max_message_bytes);
            return Err(Closed::by_us(close::TOO_BIG, rule));
        }
        let Some(payload) = self.input[start..].get_mut(..length) else { return Ok(None) };
        header.mask.into_iter().for_each(|mask| apply_mask(payload, mask));
        self.consumed = start + length;
        Ok(Some((header, start)))
    }

    /// Whether a write would be large enough already.
    pub(super) fn is_full(&self) -> bool {
        self.output.len() >= KEPT_BYTES / 2
    }

    pub(super) fn push_text(&mut self, text: &[u8]) {
        self.push(OpCode::Data(Data::Text), text);
    }

    fn push(&mut self, opcode: OpCode, payload: &[u8]) {
        let mask = (self.role == Role::Client).then(rand::random);
        let header = FrameHeader { opcode, mask, ..FrameHeader::default() };
        // A `Vec` takes any write.
        let _ = header.format(payload.len() as u64, &mut self.output);
        let start = self.output.len();
        self.output.extend_from_slice(payload);
        mask.into_iter().for_each(|mask| apply_mask(&mut self.output[start..], mask));
    }

    /// Writes what was pushed, and adds the bytes that the stream took to `moved`.
    pub(super) fn poll_flush(
        &mut self,
        cx: &mut Context<'_>,
        moved: &mut usize,
    ) -> Poll<io::Result<()>> {
        loop {
            while self.written < self.output.len() {
                let rest = &self.output[self.written..];
                let count = ready!(Pin::new(&mut self.stream).poll_write(cx, rest))?;
                if count == 0 {
                    return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
                }
                (self.written, self.needs_flush) = (self.written + count, true);
                *moved += count;
            }
            self.written = 0;
            self.output.clear();
            self.output.shrink_to(KEPT_BYTES);
            let Some(payload) = self.pong.take() else { break };
            self.push(OpCode::Control(Control::Pong), &payload);
        }
        if self.needs_flush {
            ready!(Pin::new(&mut self.stream).poll_flush(cx))?;
            self.needs_flush = false;
        }
        Poll::Ready(Ok(()))
    }

    /// Sends the close frame, unless the stream was lost, and waits for the peer to hang up.
    pub(crate) async fn close(mut self, code: u16, reason: &str) -> io::Result<()> {
        if code != close::LOST {
            let payload = [&code.to_be_bytes(), reason.as_bytes()].concat();
            self.pong = None;
            self.push(OpCode::Control(Control::Close), &payload);
            std::future::poll_fn(|cx| self.poll_flush(cx, &mut 0)).await?;
        }
        // Closing with unread input resets the stream, which can destroy the close frame.
        self.stream.shutdown().await?;
        tokio::io::copy(&mut self.stream, &mut tokio::io::sink()).await.map(drop)
    }
}

fn malformed() -> Closed {
    Closed::by_us(close::MALFORMED, "a frame is malformed")
}

fn apply_mask(payload: &mut [u8], mask: [u8; 4]) {
    let wide = u128::from_ne_bytes(std::array::from_fn(|at| mask[at % 4]));
    let (blocks, rest) = payload.as_chunks_mut();
    for block in blocks {
        *block = (u128::from_ne_bytes(*block) ^ wide).to_ne_bytes();
    }
    rest.iter_mut().zip(mask.iter().cycle()).for_each(|(byte, key)| *byte ^= key);
}

#[cfg(test)]
mod tests;
