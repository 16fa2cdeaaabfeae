//! JSON-RPC over an agent's pipes.
//!
//! The protocol's crate has a connection too. But it queues without bound, and drops a message that it
//! cannot read, so that its request never ends.

use std::collections::HashMap;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use agent_client_protocol::Error;
use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::timeout;

use crate::wire::line::{Body, Message, messages_in};
use crate::wire::parse;

const MAX_LINE_BYTES: u64 = 32 << 20;
/// For the answers that are not yet written. Each takes a KiB, and its id's length.
const ANSWER_ROOM_BYTES: usize = 4 << 20;
const ANSWER_PATIENCE: Duration = Duration::from_secs(10);

pub(crate) enum Failure {
    Refused(Error),
    Unreadable(String),
}

pub(crate) type Outcome = Result<Box<RawValue>, Failure>;
type OnOutcome = Box<dyn FnOnce(Outcome) + Send>;
type Outgoing = (String, Option<OwnedSemaphorePermit>);

/// What the agent sends of its own accord.
pub(crate) struct Call {
    pub method: String,
    pub params: Body,
    /// A notification has none.
    pub responder: Option<Responder>,
}

pub(crate) struct Link {
    outgoing: mpsc::UnboundedSender<Outgoing>,
    next_id: AtomicU64,
    waiting: Mutex<HashMap<u64, OnOutcome>>,
    answer_room: Arc<Semaphore>,
}

/// The lines that are to be written.
pub(crate) struct Backlog(mpsc::UnboundedReceiver<Outgoing>);

pub(crate) struct Responder {
    id: Box<RawValue>,
    outgoing: mpsc::UnboundedSender<Outgoing>,
    room: OwnedSemaphorePermit,
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Link {
    pub(crate) fn new() -> (Self, Backlog) {
        let (outgoing, backlog) = mpsc::unbounded_channel();
        let answer_room = Semaphore::new(ANSWER_ROOM_BYTES).into();
        (
            Self { outgoing, next_id: AtomicU64::new(1), waiting: Mutex::default(), answer_room },
            Backlog(backlog),
        )
    }

    pub(crate) fn notify(&self, method: &str, params: impl Serialize) {
        self.send(&json!({"jsonrpc": "2.0", "method": method, "params": params}));
    }

    /// `on_outcome` runs before any later message is read, so it sees the agent's own order.
    pub(crate) fn request(
        &self,
        method: &str,
        params: impl Serialize,
        on_outcome: impl FnOnce(Outcome) + Send + 'static,
    ) {
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        lock(&self.waiting).insert(id, Box::new(on_outcome));
        self.send(&json!({"jsonrpc": "2.0", "id": id, "method": method, "params": params}));
    }

    fn send(&self, message: &Value) {
        let _ = self.outgoing.send((format!("{message}\n"), None));
    }

    /// Until the output ends. The next message waits for `take`.
    pub(crate) async fn read<F: Future>(
        &self,
        output: impl AsyncRead + Unpin,
        take: impl Fn(Call) -> F,
    ) -> io::Result<()> {
        let mut output = BufReader::new(output);
        loop {
            let mut line = Vec::new();
            match (&mut output).take(MAX_LINE_BYTES).read_until(b'\n', &mut line).await? as u64 {
                0 => return Ok(()),
                MAX_LINE_BYTES => return Err(io::Error::other("it wrote a line of over 32 MiB")),
                _ => {}
            }
            for message in messages_in(&line) {
                if let Some(call) = self.sort(message).await? {
                    take(call).await;
                }
            }
        }
    }

    async fn sort(&self, message: Message) -> io::Result<Option<Call>> {
        let (id, outcome) = match message {
            Message::Notification { method, params } => {
                return Ok(Some(Call { method, params, responder: None }));
            }
            Message::Request { id, method, params } => {
                return Ok(Some(Call {
                    method,
                    params,
                    responder: Some(self.responder_for(id).await?),
                }));
            }
            Message::Result { id, result } => (id, result.map_err(Failure::Unreadable)),
            Message::Error { id, error } => (
                id,
                Err(error
                    .and_then(|json| parse(&json))
                    .map_or_else(Failure::Unreadable, Failure::Refused)),
            ),
        };
        let on_outcome = lock(&self.waiting).remove(&id);
        if let Some(on_outcome) = on_outcome {
            on_outcome(outcome);
        }
        Ok(None)
    }

    async fn responder_for(&self, id: Box<RawValue>) -> io::Result<Responder> {
        let room = self
            .answer_room
            .clone()
            .acquire_many_owned((id.get().len() + 1024).min(ANSWER_ROOM_BYTES) as u32);
        match timeout(ANSWER_PATIENCE, room).await {
            Ok(Ok(room)) => Ok(Responder { id, outgoing: self.outgoing.clone(), room }),
            _ => Err(io::Error::other("it sends requests, and does not read the answers")),
        }
    }
}

impl Backlog {
    pub(crate) async fn write_to(mut self, mut input: impl AsyncWrite + Unpin) -> io::Result<()> {
        while let Some((line, _room)) = self.0.recv().await {
            input.write_all(line.as_bytes()).await?;
        }
        Ok(())
    }
}

impl Responder {
    pub(crate) fn respond(self, result: impl Serialize) {
        self.send("result", &json!(result));
    }

    pub(crate) fn refuse(self, error: &Error) {
        self.send("error", &json!(error));
    }

    /// The id goes back as it came, unparsed.
    fn send(self, member: &str, body: &Value) {
        let line = format!("{{\"jsonrpc\":\"2.0\",\"id\":{},\"{member}\":{body}}}\n", self.id);
        let _ = self.outgoing.send((line, Some(self.room)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn an_agent_that_reads_no_answer_loses_its_link() {
        let requests = "{\"jsonrpc\":\"2.0\",\"id\":1,\"method\":\"m\"}\n".repeat(5000);
        let refuse = async |call: Call| call.responder.unwrap().refuse(&Error::method_not_found());
        let (link, _unwritten) = Link::new();
        assert!(
            link.read(requests.as_bytes(), refuse)
                .await
                .unwrap_err()
                .to_string()
                .contains("does not read")
        );

        let (link, backlog) = Link::new();
        tokio::spawn(backlog.write_to(tokio::io::sink()));
        link.read(requests.as_bytes(), refuse).await.unwrap();
    }
}
