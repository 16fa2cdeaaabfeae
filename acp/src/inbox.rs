//! What an agent writes, on its way to the prompt that it is for.
//!
//! The protocol's crate reads and queues without bound. So each line is handed over only once there
//! is room for it here, and the next is read only once that one has been sorted.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use agent_client_protocol::v1::schema::{
    PermissionOptionKind, RequestPermissionOutcome, RequestPermissionRequest,
    RequestPermissionResponse, SelectedPermissionOutcome, SessionId, SessionNotification,
    SessionUpdate, ToolCallUpdate,
};
use agent_client_protocol::{Error, JsonRpcMessage, Responder, UntypedMessage, V1};
use futures_util::{Stream, stream};
use serde::Deserialize;
use serde::de::IgnoredAny;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::ChildStdout;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::timeout;

const MAX_LINE_BYTES: u64 = 32 << 20;
/// Of the lines that no prompt has taken yet. A longer line takes all of it.
const ROOM_BYTES: usize = 1 << 20;
/// For a line that the crate keeps to itself.
const SORTING_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) enum Item {
    Update(Box<SessionUpdate>),
    Ask(Box<ToolCallUpdate>, Question),
}

/// A request for permission. Dropped, it answers `cancelled`.
pub(crate) struct Question {
    request: Box<RequestPermissionRequest>,
    responder: Option<Box<Responder<RequestPermissionResponse, V1>>>,
}

type Queued = (Item, Option<OwnedSemaphorePermit>);

pub(crate) struct Inbox {
    prompts: Mutex<HashMap<SessionId, mpsc::UnboundedSender<Queued>>>,
    room: Arc<Semaphore>,
    /// The room of the line that is with the crate.
    handed_over: Mutex<Option<OwnedSemaphorePermit>>,
    on_sorted: Notify,
}

/// What comes for one session while it has a prompt. All else is dropped, a load's replay included.
pub(crate) struct Mailbox {
    inbox: Arc<Inbox>,
    session_id: SessionId,
    items: mpsc::UnboundedReceiver<Queued>,
}

#[derive(Deserialize)]
struct Envelope {
    #[serde(rename = "jsonrpc")]
    _version: IgnoredAny,
    id: Option<IgnoredAny>,
    method: Option<String>,
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Inbox {
    pub(crate) fn new() -> Arc<Self> {
        Arc::new(Self {
            prompts: Default::default(),
            room: Semaphore::new(ROOM_BYTES).into(),
            handed_over: Default::default(),
            on_sorted: Default::default(),
        })
    }

    pub(crate) fn open(self: &Arc<Self>, session_id: &SessionId) -> Mailbox {
        let (sender, items) = mpsc::unbounded_channel();
        lock(&self.prompts).insert(session_id.clone(), sender);
        Mailbox { inbox: self.clone(), session_id: session_id.clone(), items }
    }

    pub(crate) fn has_prompts(&self) -> bool {
        !lock(&self.prompts).is_empty()
    }

    /// The responses, requests and updates among the agent's output.
    pub(crate) fn lines(
        self: Arc<Self>,
        output: ChildStdout,
    ) -> impl Stream<Item = io::Result<String>> {
        stream::try_unfold((self, BufReader::new(output)), async |(inbox, mut output)| {
            Ok(inbox.next_line(&mut output).await?.map(|line| (line, (inbox, output))))
        })
    }

    async fn next_line(&self, output: &mut BufReader<ChildStdout>) -> io::Result<Option<String>> {
        let sorted = self.on_sorted.notified();
        if lock(&self.handed_over).is_some() && timeout(SORTING_TIMEOUT, sorted).await.is_err() {
            lock(&self.handed_over).take();
        }
        loop {
            let mut line = Vec::new();
            match output.take(MAX_LINE_BYTES).read_until(b'\n', &mut line).await? as u64 {
                0 => return Ok(None),
                MAX_LINE_BYTES => return Err(io::Error::other("it wrote a line of over 32 MiB")),
                _ => {}
            }
            let line = String::from_utf8(line).unwrap_or_default();
            let line = line.trim_start_matches('\u{feff}').trim();
            let Some(Envelope { id, method, .. }) =
                serde_json::from_str(line).ok().filter(|_| line.starts_with('{'))
            else {
                tracing::debug!("skipped a line of the agent's that is no JSON-RPC");
                continue;
            };
            match method {
                None if id.is_none() => continue,
                Some(method) if id.is_none() && !SessionNotification::matches_method(&method) => {
                    continue;
                }
                Some(_) => {
                    let room = self
                        .room
                        .clone()
                        .acquire_many_owned(line.len().min(ROOM_BYTES) as u32)
                        .await;
                    *lock(&self.handed_over) = room.ok();
                }
                None => {}
            }
            return Ok(Some(line.to_owned()));
        }
    }

    fn sort(&self, item: Option<(SessionId, Item)>) {
        let room = lock(&self.handed_over).take();
        self.on_sorted.notify_waiters();
        if let Some((session_id, item)) = item {
            let _ = lock(&self.prompts)
                .get(&session_id)
                .map(|prompt| prompt.send((item, room)).is_ok());
        }
    }

    /// An update of a kind that is not known is dropped.
    pub(crate) fn take_update(&self, message: UntypedMessage) {
        let notice = serde_json::from_value::<SessionNotification>(message.params).ok();
        self.sort(notice.map(|it| (it.session_id, Item::Update(it.update.into()))));
    }

    pub(crate) fn take_request(
        &self,
        message: UntypedMessage,
        responder: Responder<serde_json::Value, V1>,
    ) -> Result<(), Error> {
        let request = if RequestPermissionRequest::matches_method(&message.method) {
            RequestPermissionRequest::parse_message(&message.method, &message.params)
        } else {
            Err(Error::method_not_found())
        };
        match request {
            Ok(request) => {
                let session_id = request.session_id.clone();
                let call = request.tool_call.clone().into();
                let question =
                    Question { request: request.into(), responder: Some(responder.cast().into()) };
                self.sort(Some((session_id, Item::Ask(call, question))));
                Ok(())
            }
            Err(refusal) => {
                self.sort(None);
                responder.respond_with_error(refusal)
            }
        }
    }
}

impl Mailbox {
    pub(crate) async fn next(&mut self) -> Option<Item> {
        self.items.recv().await.map(|(item, _)| item)
    }

    /// What has come so far is still given, and then `None`.
    pub(crate) fn close(&mut self) {
        self.items.close();
    }
}

impl Drop for Mailbox {
    fn drop(&mut self) {
        lock(&self.inbox.prompts).remove(&self.session_id);
    }
}

impl Question {
    /// By kind, since ids and places say nothing. Only ever for once: agents keep `allow_always`
    /// for other sessions too.
    pub(crate) fn answer(mut self, is_allowed: bool) {
        let kind = if is_allowed {
            PermissionOptionKind::AllowOnce
        } else {
            PermissionOptionKind::RejectOnce
        };
        if let Some(option) = self.request.options.iter().find(|option| option.kind == kind) {
            let chosen = SelectedPermissionOutcome::new(option.option_id.clone());
            self.respond(RequestPermissionOutcome::Selected(chosen));
        }
    }

    fn respond(&mut self, outcome: RequestPermissionOutcome) {
        let _ = self.responder.take().map(|it| it.respond(RequestPermissionResponse::new(outcome)));
    }
}

impl Drop for Question {
    fn drop(&mut self) {
        self.respond(RequestPermissionOutcome::Cancelled);
    }
}
