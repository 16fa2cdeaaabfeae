//! Answers an executor's requests.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use serde::Deserialize;
use serde::de::IgnoredAny;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use tokio::time::{Instant, timeout};

use super::connection::{Connection, Declared, Registering, millis};
use super::entry::Received;
use super::hub::{Hub, require_ids, run_in_order};
use super::{Executor, StoredEvent};
use crate::events::OVERTAKES;
use crate::protocol::methods::{self as m, Method};
use crate::protocol::stubs::Refusal;
use crate::protocol::types::{
    Ack, AgentEvent, ExecutorCapabilitiesUpdateParams, ExecutorHeartbeatParams,
    ExecutorHeartbeatResult, ExecutorRegisterParams, ExecutorTokenRefreshParams,
    ExecutorTokenRefreshResult, InteractionCancelParams, InteractionKind, InteractionRequestParams,
    InteractionRequestResult, JsonRpcErrorCode as Code, ModelTokenRefreshParams,
    ModelTokenRefreshResult, SessionEndedParams, SessionEventDeltaParams, SessionEventResult,
};
use crate::rpc::{Inbound, Peer, Reply, close, decode};
use crate::support::{is_valid_id, lock, timestamp_in};
use crate::{Error, ErrorKind, Result};

/// Requests that one connection may have in flight, in each direction. Heartbeats are on top.
pub(super) const MAX_IN_FLIGHT: usize = 256;
/// The size of requests that one connection may have waiting, and of notifications likewise.
const MAX_WAITING_BYTES: u32 = 64 << 20;
/// What a waiting notification counts for at least, which bounds their number.
const NOTIFICATION_BYTES: usize = 16 << 10;
/// What a token that never expires is said to last.
const LONG_LIFE: Duration = Duration::from_secs(365 * 24 * 3600);

/// The methods that a user's handler cannot replace.
pub(super) const BUILT_IN: [&str; 9] = [
    m::ExecutorRegister::NAME,
    m::ExecutorHeartbeat::NAME,
    m::ExecutorTokenRefresh::NAME,
    m::ExecutorCapabilitiesUpdate::NAME,
    m::ExecutorClose::NAME,
    m::SessionEventDelta::NAME,
    m::InteractionRequest::NAME,
    m::InteractionCancel::NAME,
    m::ModelTokenRefresh::NAME,
];

enum Stage {
    New(oneshot::Sender<Registering>),
    Registering(oneshot::Receiver<Arc<Connection>>),
    Registered(Arc<Served>),
}

pub(super) struct Requests {
    hub: Arc<Hub>,
    peer: Arc<Peer>,
    stage: Stage,
    declared: Declared,
    request_bytes: Arc<Semaphore>,
    notification_bytes: Arc<Semaphore>,
}

struct Served {
    hub: Arc<Hub>,
    connection: Arc<Connection>,
}

impl Requests {
    pub(super) fn new(
        hub: Arc<Hub>,
        peer: Arc<Peer>,
        on_register: oneshot::Sender<Registering>,
    ) -> Self {
        let budget = || Arc::new(Semaphore::new(MAX_WAITING_BYTES as usize));
        let stage = Stage::New(on_register);
        let declared = Declared::default();
        Self { hub, peer, stage, declared, request_bytes: budget(), notification_bytes: budget() }
    }

    fn served(&mut self) -> Option<Arc<Served>> {
        if let Stage::Registering(registered) = &mut self.stage {
            let connection = registered.try_recv().ok()?;
            self.stage = Stage::Registered(Served { hub: self.hub.clone(), connection }.into());
        }
        match &self.stage {
            Stage::Registered(served) => Some(served.clone()),
            _ => None,
        }
    }

    fn make_room(&self, params: &str, reply: Reply) -> Option<(Reply, OwnedSemaphorePermit)> {
        let room = reserve(&self.request_bytes, params.len());
        let Some(room) = room.filter(|_| self.peer.unanswered() <= MAX_IN_FLIGHT) else {
            reply.fail(&Error::busy("too many requests in flight"));
            return None;
        };
        Some((reply, room))
    }

    fn register(&mut self, params: &str, reply: Reply) {
        let params: ExecutorRegisterParams = match (&self.stage, decode(params)) {
            (Stage::New(_), Ok(params)) => params,
            (Stage::New(_), Err(error)) => return reply.fail(&error),
            _ => return reply.fail(&Error::refused(Code::INVALID_REQUEST, "already registered")),
        };
        let (on_registered, registered) = oneshot::channel();
        if let Stage::New(on_register) =
            std::mem::replace(&mut self.stage, Stage::Registering(registered))
        {
            lock(&self.declared).clone_from(&params.capabilities);
            let _ = on_register.send((params, self.declared.clone(), reply, on_registered));
        }
    }
}

fn reserve(budget: &Arc<Semaphore>, bytes: usize) -> Option<OwnedSemaphorePermit> {
    let bytes = u32::try_from(bytes).unwrap_or(u32::MAX).min(MAX_WAITING_BYTES);
    budget.clone().try_acquire_many_owned(bytes).ok()
}

/// A store's own words stay in this process.
pub(super) fn without_details(error: Error) -> Error {
    match error.kind() {
        ErrorKind::Storage | ErrorKind::Stopped => {
            Error::new(ErrorKind::Storage, "the store is unavailable")
        }
        _ => error,
    }
}

impl Inbound for Requests {
    const ANSWERS_JUNK: bool = true;

    fn request(&mut self, method: &str, params: &str, reply: Reply) {
        if method == m::ExecutorRegister::NAME {
            return self.register(params, reply);
        }
        let Some(served) = self.served() else {
            return reply.fail(&Error::refused(Code::INVALID_REQUEST, "register first"));
        };
        if method == m::ExecutorHeartbeat::NAME {
            return reply.send(decode(params).map(|params| served.heartbeat(&params)));
        }
        let Some((reply, room)) = self.make_room(params, reply) else { return };
        let routes = &self.hub.routes;
        if routes.serves(method) && (method != m::SessionEvent::NAME || !has_event_id(params)) {
            if method == m::SessionEnded::NAME {
                // The user's handler answers, and the ledger hears of it too.
                let ended = served.clone().session_ended(params.to_owned());
                run_in_order(async { drop(ended.await) });
            }
            return routes.spawn((method, params), served.executor(), Some(reply), room);
        }
        if method == m::SessionEvent::NAME {
            return match Received::event(params) {
                Ok(event) => answer(reply, room, served.event(event)),
                Err(error) => reply.fail(&error),
            };
        }
        let params = params.to_owned();
        match method {
            m::InteractionRequest::NAME => answer(reply, room, served.open_interaction(params)),
            m::InteractionCancel::NAME => answer(reply, room, served.cancel_interaction(params)),
            m::SessionEnded::NAME => answer(reply, room, served.session_ended(params)),
            m::ModelTokenRefresh::NAME => answer(reply, room, served.model_token(params)),
            m::ExecutorTokenRefresh::NAME => answer(reply, room, served.refresh_token(params)),
            _ => reply.fail(&Refusal::unserved_by_harness(method).into()),
        }
    }

    fn unread_request(
        &mut self,
        method: &str,
        params: &str,
        reply: impl FnOnce() -> Reply,
    ) -> bool {
        let Some(served) = self.served().filter(|_| method == m::SessionEvent::NAME) else {
            return false;
        };
        let Ok(event) = Received::event(params) else { return false };
        if let Some((reply, room)) = self.make_room(params, reply()) {
            answer(reply, room, served.event(event));
        }
        true
    }

    fn notification(&mut self, method: &str, params: &str) {
        if method == m::ExecutorCapabilitiesUpdate::NAME {
            return match decode::<ExecutorCapabilitiesUpdateParams>(params) {
                Ok(update) => *lock(&self.declared) = update.capabilities,
                Err(error) => tracing::warn!(%error, "a capability update was dropped"),
            };
        }
        let Some(served) = self.served() else { return };
        let room = || reserve(&self.notification_bytes, params.len().max(NOTIFICATION_BYTES));
        match method {
            m::SessionEventDelta::NAME => {
                let delta = decode::<SessionEventDeltaParams>(params).ok();
                let delta = delta
                    .filter(|it| !params.contains(OVERTAKES) || it.member(OVERTAKES).is_none());
                if let Some((delta, room)) =
                    delta.filter(|d| is_valid_id(&d.session_id)).zip(room())
                {
                    run_in_order(async move {
                        let caller = served.connection.caller(&delta.session_id);
                        served.hub.relay(caller, delta).await;
                        drop(room);
                    });
                }
            }
            m::ExecutorClose::NAME => {
                served.connection.has_left.store(true, Ordering::Relaxed);
                self.peer.close(close::NORMAL, "");
            }
            _ if m::find(method).is_some_and(|info| info.kind == m::Kind::Notification) => {
                if let Some(room) = room() {
                    self.hub.routes.spawn((method, params), served.executor(), None, room);
                }
            }
            _ => {}
        }
    }
}

fn answer<T: serde::Serialize>(
    reply: Reply,
    room: OwnedSemaphorePermit,
    work: impl Future<Output = Result<T>> + Send + 'static,
) {
    run_in_order(async move {
        let answer = work.await.map_err(without_details);
        drop(room);
        reply.send(answer);
    });
}

/// What tells an agent's event from one of an assigned session.
fn has_event_id(params: &str) -> bool {
    #[derive(Deserialize)]
    struct Probe {
        event_id: Option<IgnoredAny>,
    }
    decode(params).is_ok_and(|probe: Probe| probe.event_id.is_some())
}

fn require(holds: bool, rule: &str) -> Result<()> {
    let broken = || Error::refused(Code::INVALID_PARAMS, format!("invalid params: {rule}"));
    holds.then_some(()).ok_or_else(broken)
}

impl Received {
    fn event(params: &str) -> Result<Self> {
        let mut stored: StoredEvent = decode(params)?;
        stored.idempotency_key.take_if(|key| key.is_empty());
        require_ids([&stored.session_id, &stored.turn_id, &stored.event_id])?;
        let key_bytes = stored.idempotency_key.as_ref().map_or(0, String::len);
        require(key_bytes <= 800, "idempotency_key has at most 200 characters")?;
        require(stored.sequence >= Some(1), "sequence starts at 1")?;
        require(AgentEvent::known_tags().contains(&stored.event.tag()), "that is no agent event")?;
        Ok(Self::new(stored, params))
    }
}

impl Served {
    fn executor(&self) -> Executor {
        Executor::new(&self.hub, &self.connection.executor_id)
    }

    fn heartbeat(&self, _: &ExecutorHeartbeatParams) -> ExecutorHeartbeatResult {
        let is_draining = self.connection.is_draining.load(Ordering::Relaxed);
        let lease = millis(self.hub.settings.lease);
        ExecutorHeartbeatResult::new(is_draining, lease, timestamp_in(Duration::ZERO))
    }

    async fn event(self: Arc<Self>, event: Received) -> Result<SessionEventResult> {
        let StoredEvent { session_id, event_id, .. } = &*event.stored;
        let caller = self.connection.caller(session_id);
        let acked = self.hub.transact(session_id, |draft| draft.event(caller, &event)).await?;
        Ok(SessionEventResult::new(true, event_id).with_acked_sequence(acked))
    }

    async fn open_interaction(
        self: Arc<Self>,
        received: String,
    ) -> Result<InteractionRequestResult> {
        let params: Arc<InteractionRequestParams> = decode(&received)?;
        require_ids([&params.session_id, &params.turn_id, &params.interaction_id])?;
        require_ids([params.kind.as_str(), params.tool_use_id.as_deref().unwrap_or("none")])?;
        match params.kind {
            InteractionKind::Permission => {
                require(params.tool_use_id.is_some(), "a permission needs tool_use_id")?;
            }
            InteractionKind::Question => require(params.question.is_some(), "question is missing")?,
            _ => require(InteractionKind::known().contains(&params.kind), "that kind is unknown")?,
        }
        let caller = self.connection.caller(&params.session_id);
        self.hub
            .transact(&params.session_id, |draft| {
                draft.open_interaction(caller, &params, &received)
            })
            .await?;
        Ok(InteractionRequestResult::new(true, &params.interaction_id))
    }

    async fn cancel_interaction(self: Arc<Self>, params: String) -> Result<Ack> {
        let params: InteractionCancelParams = decode(&params)?;
        require_ids([&params.session_id, &params.interaction_id])?;
        let caller = self.connection.caller(&params.session_id);
        self.hub
            .transact(&params.session_id, |draft| draft.cancel_interaction(caller, &params))
            .await?;
        Ok(Ack::new(true))
    }

    async fn session_ended(self: Arc<Self>, params: String) -> Result<Ack> {
        let params: SessionEndedParams = decode(&params)?;
        require_ids([&params.session_id])?;
        let caller = self.connection.caller(&params.session_id);
        let ended = self.hub.transact(&params.session_id, |draft| {
            draft.session_ended(caller, &params.reason);
            Ok(Ack::new(true))
        });
        ended.await
    }

    async fn model_token(self: Arc<Self>, params: String) -> Result<ModelTokenRefreshResult> {
        let params: ModelTokenRefreshParams = decode(&params)?;
        require_ids([&params.session_id, &params.turn_id])?;
        let caller = self.connection.caller(&params.session_id);
        self.hub
            .transact(&params.session_id, |draft| draft.require_open_turn(caller, &params.turn_id))
            .await?;
        let issued = self.hub.platform.model_token(&self.connection.executor_id, &params);
        self.in_time(issued).await.map_err(|error| match error.code() {
            Some(_) => error,
            None => Error::new(ErrorKind::Offline, "no model token can be issued now"),
        })
    }

    async fn refresh_token(self: Arc<Self>, params: String) -> Result<ExecutorTokenRefreshResult> {
        let params: ExecutorTokenRefreshParams = decode(&params)?;
        let identity = match self.in_time(self.hub.gate.admit(&params.token)).await {
            Ok(identity) if identity.executor_id == self.connection.executor_id => identity,
            Ok(_) => {
                return Err(Error::refused(Code::FORBIDDEN, "the token is another executor's"));
            }
            Err(error) if error.kind() == ErrorKind::Unauthorized => {
                return Err(Error::refused(Code::UNAUTHORIZED, "the token is not known"));
            }
            Err(_) => {
                return Err(Error::new(ErrorKind::Offline, "the token cannot be checked now"));
            }
        };
        let expiry = identity.lifetime.map(|lifetime| Instant::now() + lifetime);
        self.connection.token_expiry.send_replace(expiry);
        Ok(ExecutorTokenRefreshResult::new(timestamp_in(identity.lifetime.unwrap_or(LONG_LIFE))))
    }

    async fn in_time<T>(&self, hook: impl Future<Output = Result<T>>) -> Result<T> {
        let late = |_| Err(Error::new(ErrorKind::Offline, "no answer came in time"));
        timeout(self.hub.settings.request_timeout, hook).await.unwrap_or_else(late)
    }
}
