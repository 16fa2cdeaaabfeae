//! Sorts what an agent sends by session: into its settings, and to the prompt that it is for.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use agent_client_protocol::Error;
use agent_client_protocol::v1::schema::{
    CLIENT_METHOD_NAMES, RequestPermissionOutcome, RequestPermissionResponse,
    SelectedPermissionOutcome, SessionId, ToolCallUpdate,
};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use crate::link::{Call, Responder, lock};
use crate::settings::Settings;
use crate::wire::line::Body;
use crate::wire::news::{Addressed, Options, PermissionRequest, Update};
use crate::wire::parse;

/// Of the messages that no prompt has taken yet. A longer one takes all of it.
const ROOM_BYTES: usize = 1 << 20;

pub(crate) enum Item {
    Update(Update),
    Ask(ToolCallUpdate, Question),
    /// What it was, and why it cannot be read.
    Unreadable(String),
}

/// A request for permission. Dropped, it answers `cancelled`.
pub(crate) struct Question(Option<(Options, Responder)>);

type Queued = (Item, Option<OwnedSemaphorePermit>);

pub(crate) struct Inbox {
    prompts: Mutex<HashMap<SessionId, mpsc::UnboundedSender<Queued>>>,
    /// Of the open sessions. They change between prompts too.
    settings: Mutex<HashMap<SessionId, Settings>>,
    room: Arc<Semaphore>,
}

/// What comes for one session while it has a prompt. All else is dropped.
pub(crate) struct Mailbox {
    inbox: Arc<Inbox>,
    session_id: SessionId,
    items: mpsc::UnboundedReceiver<Queued>,
}

impl Inbox {
    pub(crate) fn new() -> Arc<Self> {
        Arc::new(Self {
            prompts: Mutex::default(),
            settings: Mutex::default(),
            room: Semaphore::new(ROOM_BYTES).into(),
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

    pub(crate) fn settings(&self, session_id: &SessionId) -> Settings {
        lock(&self.settings).get(session_id).cloned().unwrap_or_default()
    }

    pub(crate) fn begin_session(&self, session_id: &SessionId, settings: Settings) {
        lock(&self.settings).insert(session_id.clone(), settings);
    }

    pub(crate) fn change_settings(
        &self,
        session_id: &SessionId,
        change: impl FnOnce(&mut Settings),
    ) {
        lock(&self.settings).get_mut(session_id).map(change);
    }

    pub(crate) fn end_session(&self, session_id: &SessionId) {
        lock(&self.settings).remove(session_id);
    }

    /// Waits until there is room.
    pub(crate) async fn take(&self, Call { method, params, responder }: Call) {
        let bytes = params.as_ref().map_or(0, |json| json.get().len());
        let room =
            self.room.clone().acquire_many_owned(bytes.clamp(256, ROOM_BYTES) as u32).await.ok();
        let addressed = params.as_ref().map_err(String::clone).and_then(|json| {
            serde_json::from_str::<Addressed>(json.get())
                .map_err(|_| "it has no `sessionId`".to_owned())
        });
        let session_id = addressed.as_ref().ok().map(|it| it.session_id.clone());
        let item = match responder {
            None if method == CLIENT_METHOD_NAMES.session_update => {
                addressed.and_then(|it| self.read_update(it))
            }
            Some(responder) if method == CLIENT_METHOD_NAMES.session_request_permission => {
                read_question(params, responder)
            }
            Some(responder) => return responder.refuse(&Error::method_not_found()),
            None => return,
        };
        let unreadable =
            |cause: &str| Item::Unreadable(format!("a {method} is not as ACP has it: {cause}"));
        let prompts = lock(&self.prompts);
        match (session_id, item) {
            (Some(id), item) => {
                let item = item.unwrap_or_else(|cause| unreadable(&cause));
                prompts.get(&id).map(|prompt| prompt.send((item, room)).is_ok());
            }
            // It may have been for any of them.
            (None, Err(cause)) => {
                prompts.values().for_each(|prompt| drop(prompt.send((unreadable(&cause), None))))
            }
            (None, Ok(_)) => {}
        }
    }

    fn read_update(&self, Addressed { session_id, update }: Addressed) -> Result<Item, String> {
        let update = Update::read(&update.unwrap_or_default())?;
        self.change_settings(&session_id, |settings| settings.take_update(&update));
        Ok(Item::Update(update))
    }
}

fn read_question(params: Body, responder: Responder) -> Result<Item, String> {
    match params.and_then(|json| parse(&json)) {
        Ok(PermissionRequest { tool_call, options }) => {
            Ok(Item::Ask(tool_call, Question(Some((options, responder)))))
        }
        Err(cause) => {
            responder.refuse(&Error::invalid_params().data(cause.clone()));
            Err(cause)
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
    pub(crate) fn answer(mut self, is_allowed: bool) {
        self.respond(Some(is_allowed));
    }

    fn respond(&mut self, is_allowed: Option<bool>) {
        let Some((options, responder)) = self.0.take() else { return };
        let chosen = is_allowed
            .and_then(|is_allowed| options.choose(is_allowed))
            .map(SelectedPermissionOutcome::new);
        let outcome =
            chosen.map_or(RequestPermissionOutcome::Cancelled, RequestPermissionOutcome::Selected);
        responder.respond(RequestPermissionResponse::new(outcome));
    }
}

impl Drop for Question {
    fn drop(&mut self) {
        self.respond(None);
    }
}
