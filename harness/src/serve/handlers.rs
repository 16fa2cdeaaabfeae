//! What the sdk does about each call of one connection.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use bma_executor_protocol::methods::ExecutorRegister;
use bma_executor_protocol::types::{
    Ack, Capabilities, ExecutorHeartbeatResult, ExecutorRegisterParams, ExecutorTokenRefreshResult,
    InteractionCancelParams, InteractionKind, InteractionRequestParams, InteractionRequestResult,
    JsonRpcErrorCode as Code, ModelTokenRefreshParams, ModelTokenRefreshResult, SessionEndedParams,
    SessionEventDeltaParams, SessionEventResult, SessionHistoryParams, WorkingLogAppendParams,
    WorkingLogAppendResult, WorkingLogReadParams,
};
use bma_executor_rpc::events::OVERTAKES;
use bma_executor_rpc::ids::{is_valid_id, require_ids};
use bma_executor_rpc::json::require;
use bma_executor_rpc::sync::lock;
use bma_executor_rpc::time::{millis, timestamp_in};
use bma_executor_rpc::{Error, ErrorExt, ErrorKind, Incoming, Reply, Result};
use serde_json::value::RawValue;
use tokio::sync::{Semaphore, oneshot, watch};
use tokio::time::{Instant, timeout};

use super::gate::Gate;
use crate::cluster::connection::Connection;
use crate::cluster::members::Members;
use crate::cluster::remote::Remote;
use crate::executor::Executor;
use crate::ledger::draft::Draft;
use crate::ledger::entry::Received;
use crate::ledger::reports;
use crate::ledger::state::Ledger;
use crate::log::{history, working_log};
use crate::platform::Hooks;

/// What a token that never expires is said to last.
const LONG_LIFE: Duration = Duration::from_secs(365 * 24 * 3600);
/// For one connection. Each is held in memory until it can be written.
const PAGES_AT_A_TIME: usize = 8;

/// An `executor.register` that is yet to be answered.
pub(super) struct Registering {
    pub(super) params: ExecutorRegisterParams,
    pub(super) reply: Reply<ExecutorRegister>,
}

pub(super) struct Handlers {
    connection: Arc<Connection>,
    members: Arc<Members>,
    gate: Arc<Gate>,
    hooks: Arc<dyn Hooks>,
    on_register: Mutex<Option<oneshot::Sender<Registering>>>,
    token_expiry: watch::Sender<Option<Instant>>,
    page_places: Semaphore,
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

impl Handlers {
    /// Also gives the connection's registration, when that comes.
    pub(super) fn new(
        connection: Arc<Connection>,
        members: Arc<Members>,
        gate: Arc<Gate>,
        hooks: Arc<dyn Hooks>,
        token_life: Option<Duration>,
    ) -> (Arc<Self>, oneshot::Receiver<Registering>) {
        let (on_register, registering) = oneshot::channel();
        let handlers = Self {
            connection,
            members,
            gate,
            hooks,
            on_register: Mutex::new(Some(on_register)),
            token_expiry: watch::Sender::new(token_life.map(|life| Instant::now() + life)),
            page_places: Semaphore::new(PAGES_AT_A_TIME),
        };
        (handlers.into(), registering)
    }

    pub(super) fn connection(&self) -> &Arc<Connection> {
        &self.connection
    }

    pub(super) fn members(&self) -> &Arc<Members> {
        &self.members
    }

    pub(super) fn executor(&self) -> Executor {
        Executor::new(Remote::new(&self.members, self.connection.executor_id()))
    }

    pub(super) fn tell_registered(&self) {
        self.hooks.registered(&self.executor());
    }

    pub(super) async fn token_expired(&self) {
        let mut expiry = self.token_expiry.subscribe();
        loop {
            let left = expiry.borrow_and_update().map(|due| due.duration_since(Instant::now()));
            if timeout(left.unwrap_or(Duration::MAX), expiry.changed()).await.is_err() {
                return;
            }
        }
    }

    pub(super) fn register(&self, params: ExecutorRegisterParams, reply: Reply<ExecutorRegister>) {
        let Some(on_register) = lock(&self.on_register).take() else {
            return reply.fail(&Error::refused(Code::INVALID_REQUEST, "already registered"));
        };
        self.connection.declare(params.capabilities.clone());
        let _ = on_register.send(Registering { params, reply });
    }

    pub(super) fn heartbeat(&self) -> ExecutorHeartbeatResult {
        let lease = millis(self.members.settings().lease);
        ExecutorHeartbeatResult::new(
            self.connection.is_draining(),
            lease,
            timestamp_in(Duration::ZERO),
        )
    }

    pub(super) fn declare(&self, capabilities: Capabilities) {
        self.connection.declare(capabilities);
        self.members.announce(self.connection.executor_id());
    }

    /// Runs a step in the session, if this executor owns it.
    async fn as_owner<T>(
        &self,
        session_id: &str,
        mut step: impl FnMut(&mut Ledger, &mut Draft<'_>) -> Result<T>,
    ) -> Result<T> {
        let caller = self.connection.caller(session_id);
        let attached = |ledger: &mut Ledger, draft: &mut Draft<'_>| {
            ledger.attach(caller, draft)?;
            step(ledger, draft)
        };
        self.members.logs().transact(session_id, attached).await
    }

    pub(super) fn take_event(
        self: Arc<Self>,
        params: &RawValue,
    ) -> impl Future<Output = Result<SessionEventResult>> + use<> {
        let arrived_at = Instant::now();
        let event = Received::parse(params);
        async move {
            let event = event?;
            let stored = event.stored();
            let in_flight = self.connection.attempts_in_flight(&stored.session_id);
            let acked = self.as_owner(&stored.session_id, |ledger, draft| {
                reports::require_settled_inputs(&stored.turn_id, &in_flight, ledger)?;
                let sent_at = ledger.turns_mut().note_event(&stored.turn_id);
                let waited = sent_at.map(|sent_at| draft.now().saturating_sub(sent_at));
                Ok((reports::event(&event, ledger, draft)?, waited))
            });
            let (acked, micros_to_first_event) = acked.await?;
            self.members.time_to_ack().add(arrived_at.elapsed());
            if let Some(micros) = micros_to_first_event {
                self.members.time_to_first_event().add(Duration::from_micros(micros));
            }
            Ok(SessionEventResult::new(true, &stored.event_id).with_acked_sequence(acked))
        }
    }

    pub(super) async fn pass_on(self: Arc<Self>, delta: SessionEventDeltaParams) -> Result<()> {
        if is_valid_id(&delta.session_id) && delta.member(OVERTAKES).is_none() {
            let caller = self.connection.caller(&delta.session_id);
            let log = self.members.logs().open(&delta.session_id);
            log.pass_on(caller, delta, |place, delta| self.members.fleet().pass_on(place, delta))
                .await;
        }
        Ok(())
    }

    /// `received` is the request as the executor wrote it.
    pub(super) async fn open_interaction(
        self: Arc<Self>,
        request: Arc<InteractionRequestParams>,
        received: Box<RawValue>,
    ) -> Result<InteractionRequestResult> {
        require_ids([&request.session_id, &request.turn_id, &request.interaction_id])?;
        require_ids(&request.tool_use_id)?;
        match request.kind {
            InteractionKind::Permission => {
                require(request.tool_use_id.is_some(), "a permission needs tool_use_id")?
            }
            InteractionKind::Question => {
                require(request.question.is_some(), "question is missing")?
            }
            _ => require(InteractionKind::known().contains(&request.kind), "that kind is unknown")?,
        }
        let in_flight = self.connection.attempts_in_flight(&request.session_id);
        let opened = self.as_owner(&request.session_id, |ledger, draft| {
            reports::require_settled_inputs(&request.turn_id, &in_flight, ledger)?;
            reports::open_interaction(&request, &received, ledger, draft)?;
            Ok(ledger.owes_the_agent())
        });
        if opened.await? {
            self.connection.ask_for_redelivery(&request.session_id);
        }
        Ok(InteractionRequestResult::new(true, &request.interaction_id))
    }

    pub(super) async fn cancel_interaction(
        self: Arc<Self>,
        params: InteractionCancelParams,
    ) -> Result<Ack> {
        require_ids([&params.session_id, &params.interaction_id])?;
        let canceled = self.as_owner(&params.session_id, |ledger, draft| {
            reports::cancel_interaction(&params, ledger, draft);
            Ok(Ack::new(true))
        });
        canceled.await
    }

    pub(super) async fn session_ended(self: Arc<Self>, params: SessionEndedParams) -> Result<Ack> {
        require_ids([&params.session_id])?;
        let caller = self.connection.caller(&params.session_id);
        let noted = self.members.logs().change(&params.session_id, |ledger, draft| {
            reports::session_ended(caller, &params.reason, ledger, draft)
        });
        noted.await?;
        Ok(Ack::new(true))
    }

    pub(super) async fn send_history(
        self: Arc<Self>,
        params: SessionHistoryParams,
        call: Incoming,
    ) {
        if let Err(error) = require_ids([&params.session_id, &params.turn_id]) {
            return call.fail(&error);
        }
        let _place = self.page_places.acquire().await;
        let log = self.members.logs().open(&params.session_id);
        let page = history::page(&log, self.connection.caller(&params.session_id), &params).await;
        call.send_when_room(page.map_err(without_details)).await;
    }

    pub(super) async fn append_to_working_log(
        self: Arc<Self>,
        params: WorkingLogAppendParams,
    ) -> Result<WorkingLogAppendResult> {
        require_ids([&params.session_id])?;
        let log = self.members.logs().open(&params.session_id);
        working_log::append(&log, self.connection.caller(&params.session_id), &params).await
    }

    pub(super) async fn send_working_log(
        self: Arc<Self>,
        params: WorkingLogReadParams,
        call: Incoming,
    ) {
        if let Err(error) = require_ids([&params.session_id]) {
            return call.fail(&error);
        }
        let _place = self.page_places.acquire().await;
        let log = self.members.logs().open(&params.session_id);
        let page =
            working_log::page(&log, self.connection.caller(&params.session_id), &params).await;
        call.send_when_room(page.map_err(without_details)).await;
    }

    pub(super) async fn model_token(
        self: Arc<Self>,
        params: ModelTokenRefreshParams,
    ) -> Result<ModelTokenRefreshResult> {
        require_ids([&params.session_id, &params.turn_id])?;
        self.as_owner(&params.session_id, |ledger, draft| {
            reports::require_open(&params.turn_id, ledger, draft)
        })
        .await?;
        let issued = self.hooks.model_token(self.connection.executor_id(), &params);
        match timeout(self.members.settings().request_timeout, issued).await {
            Ok(Ok(token)) => Ok(token),
            Ok(Err(refusal)) if refusal.code().is_some() => Err(refusal),
            _ => Err(Error::new(ErrorKind::Offline, "no model token can be issued now")),
        }
    }

    pub(super) async fn refresh_token(
        self: Arc<Self>,
        token: String,
    ) -> Result<ExecutorTokenRefreshResult> {
        match timeout(self.members.settings().request_timeout, self.gate.admit(&token)).await {
            Ok(Ok(identity)) if identity.executor_id() == self.connection.executor_id() => {
                let life = identity.lifetime();
                self.token_expiry.send_replace(life.map(|life| Instant::now() + life));
                Ok(ExecutorTokenRefreshResult::new(timestamp_in(life.unwrap_or(LONG_LIFE))))
            }
            Ok(Ok(_)) => Err(Error::refused(Code::FORBIDDEN, "the token is another executor's")),
            Ok(Err(error)) if error.kind() == ErrorKind::Unauthorized => {
                Err(Error::refused(Code::UNAUTHORIZED, "the token is not known"))
            }
            _ => Err(Error::new(ErrorKind::Offline, "the token cannot be checked now")),
        }
    }
}
