//! The methods that the sdk serves on a harness.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde::Deserialize;
use serde::de::IgnoredAny;
use tokio::sync::{Semaphore, oneshot, watch};
use tokio::time::{Instant, timeout};

use super::gate::Gate;
use crate::error::{Error, ErrorKind, Result};
use crate::events::{ACK_OPENING, OVERTAKES};
use crate::harness::cluster::connection::Connection;
use crate::harness::cluster::members::Members;
use crate::harness::cluster::remote::Remote;
use crate::harness::executor::Executor;
use crate::harness::ledger::draft::Draft;
use crate::harness::ledger::entry::Received;
use crate::harness::ledger::history::Page;
use crate::harness::ledger::reports;
use crate::harness::ledger::state::Ledger;
use crate::harness::log::history;
use crate::harness::platform::Hooks;
use crate::harness::tasks::run_in_order;
use crate::json::Piece::{Json, Number, Text};
use crate::json::Pieces;
use crate::protocol::methods as m;
use crate::protocol::types::{
    Ack, ExecutorHeartbeatResult, ExecutorRegisterParams, ExecutorTokenRefreshResult,
    InteractionKind, InteractionRequestParams, InteractionRequestResult, JsonRpcErrorCode as Code,
    ModelTokenRefreshParams, ModelTokenRefreshResult, SessionEndedParams, SessionEventDeltaParams,
    SessionHistoryParams,
};
use crate::rpc::{Reply, Router};
use crate::support::{decode, is_valid_id, lock, millis, require, require_ids, timestamp_in};

/// What a token that never expires is said to last.
const LONG_LIFE: Duration = Duration::from_secs(365 * 24 * 3600);
/// For one connection. Each is held in memory until it can be written.
const HISTORY_PAGES_AT_A_TIME: usize = 8;

pub(crate) type Routes = Router<Arc<Guest>>;
pub(super) type Registering = (ExecutorRegisterParams, Reply);

/// A connection, with what its routes need.
pub(crate) struct Guest {
    connection: Arc<Connection>,
    members: Arc<Members>,
    gate: Arc<Gate>,
    hooks: Arc<dyn Hooks>,
    on_register: Mutex<Option<oneshot::Sender<Registering>>>,
    token_expiry: watch::Sender<Option<Instant>>,
    history_places: Semaphore,
}

/// Adds the sdk's own routes to the user's.
pub(crate) fn add_own(router: &mut Routes) {
    router.reserve::<m::ExecutorRegister>(|it, params, reply| match lock(&it.on_register).take() {
        Some(on_register) => {
            it.connection.declare(params.capabilities.clone());
            let _ = on_register.send((params, reply));
        }
        None => reply.fail(&Error::refused(Code::INVALID_REQUEST, "already registered")),
    });
    router.reserve::<m::ExecutorHeartbeat>(|it, _, reply| {
        let (lease, now) = (millis(it.members.settings().lease), timestamp_in(Duration::ZERO));
        reply.ok(&ExecutorHeartbeatResult::new(it.connection.is_draining(), lease, now));
    });
    router.reserve::<m::ExecutorTokenRefresh>(|it, params, reply| {
        answer(reply, it.clone().refresh_token(params.token))
    });
    router.reserve::<m::ExecutorCapabilitiesUpdate>(|it, params, _| {
        it.connection.declare(params.capabilities);
        it.members.announce(it.connection.executor_id());
    });
    router.reserve_raw::<m::ExecutorClose>(|it, _, _| it.connection.close_for_good());
    router.reserve_raw::<m::SessionEventDelta>(|it, params, reply| {
        match decode::<SessionEventDeltaParams>(params) {
            Ok(delta) if params.contains(OVERTAKES) && delta.member(OVERTAKES).is_some() => {}
            Ok(delta) => answer(reply, it.clone().pass_on(delta)),
            Err(error) => reply.fail(&error),
        }
    });
    router.reserve_raw::<m::InteractionRequest>(|it, params, reply| {
        answer(reply, it.clone().open_interaction(params.to_owned()))
    });
    router.reserve::<m::InteractionCancel>(|it, params, reply| {
        let it = it.clone();
        answer(reply, async move {
            let step = |ledger: &mut _, draft: &mut Draft<'_>| {
                reports::cancel_interaction(&params, ledger, draft);
                Ok(Ack::new(true))
            };
            it.as_owner([&params.session_id, &params.interaction_id], step).await
        });
    });
    router.reserve::<m::ModelTokenRefresh>(|it, params, reply| {
        answer(reply, it.clone().model_token(params))
    });
    router.offer::<m::SessionHistory>(|it, params, reply| {
        let it = it.clone();
        run_in_order(async move {
            let _place = it.history_places.acquire().await;
            reply.send_when_room(it.history(&params).await.map_err(without_details)).await;
        });
    });
    // The user's route gets the events that are not an agent's.
    router.wrap::<m::SessionEvent>(|users| {
        Box::new(move |it, params, reply| match users.as_ref().filter(|_| !has_event_id(params)) {
            Some(users) => users(it, params, reply),
            None => it.take_event(Received::parse(params), reply),
        })
    });
    // If the user's route answers, the ledger hears of it too.
    if router.serves::<m::SessionEnded>() {
        router.wrap::<m::SessionEnded>(|users| {
            Box::new(move |it, params, reply| {
                let ended = decode(params).map(|params| it.clone().session_ended(params));
                ended.into_iter().for_each(|ended| run_in_order(async { drop(ended.await) }));
                let _ = users.as_ref().map(|users| users(it, params, reply));
            })
        });
    }
    router.offer::<m::SessionEnded>(|it, params, reply| {
        answer(reply, it.clone().session_ended(params))
    });
    #[cfg(feature = "tools")]
    super::reports::add_routes(router, |it| (&it.members, it.connection.executor_id()));
}

fn answer<T: serde::Serialize>(
    reply: Reply,
    work: impl Future<Output = Result<T>> + Send + 'static,
) {
    run_in_order(async move { reply.send(work.await.map_err(without_details)) });
}

/// The `SessionEventResult` of an event that is stored.
fn ack(event_id: &str, acked: i64) -> Pieces<'_, 5> {
    Pieces([Json(ACK_OPENING), Number(acked), Json(r#","event_id":"#), Text(event_id), Json("}")])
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

/// What tells an agent's event from one of an assigned session.
fn has_event_id(params: &str) -> bool {
    #[derive(Deserialize)]
    struct Probe {
        event_id: Option<IgnoredAny>,
    }
    decode(params).is_ok_and(|probe: Probe| probe.event_id.is_some())
}

impl Guest {
    /// Also gives its `executor.register`, when that comes.
    pub(super) fn new(
        connection: Arc<Connection>,
        (members, gate, hooks): (Arc<Members>, Arc<Gate>, Arc<dyn Hooks>),
        token_life: Option<Duration>,
    ) -> (Arc<Self>, oneshot::Receiver<Registering>) {
        let (on_register, registering) = oneshot::channel();
        let token_expiry = watch::Sender::new(token_life.map(|life| Instant::now() + life));
        let on_register = Mutex::new(Some(on_register));
        (
            Arc::new(Self {
                connection,
                members,
                gate,
                hooks,
                on_register,
                token_expiry,
                history_places: Semaphore::new(HISTORY_PAGES_AT_A_TIME),
            }),
            registering,
        )
    }

    pub(super) fn connection(&self) -> &Arc<Connection> {
        &self.connection
    }

    pub(super) fn members(&self) -> &Arc<Members> {
        &self.members
    }

    pub(crate) fn executor(&self) -> Executor {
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

    /// Runs a step in the session that is the first of `ids`, if this executor owns it.
    async fn as_owner<T>(
        &self,
        ids: [&String; 2],
        mut step: impl FnMut(&mut Ledger, &mut Draft<'_>) -> Result<T>,
    ) -> Result<T> {
        require_ids(ids)?;
        let caller = self.connection.caller(ids[0]);
        let attached = |ledger: &mut Ledger, draft: &mut Draft<'_>| {
            ledger.attach(caller, draft).and_then(|()| step(ledger, draft))
        };
        self.members.logs().transact(ids[0], attached).await
    }

    pub(super) fn take_event(self: &Arc<Self>, event: Result<Received>, reply: Reply) {
        let it = self.clone();
        run_in_order(async move {
            let event = match event {
                Ok(event) => event,
                Err(error) => return reply.fail(&error),
            };
            let ids = [&event.stored().session_id, &event.stored().event_id];
            let in_flight = it.connection.attempts_in_flight(ids[0]);
            let step = |ledger: &mut Ledger, draft: &mut Draft<'_>| {
                reports::require_settled_inputs(&event.stored().turn_id, &in_flight, ledger)?;
                reports::event(&event, ledger, draft)
            };
            let acked = it.as_owner(ids, step).await;
            reply.send(acked.map(|acked| ack(ids[1], acked)).map_err(without_details));
        });
    }

    async fn pass_on(self: Arc<Self>, delta: SessionEventDeltaParams) -> Result<()> {
        if is_valid_id(&delta.session_id) {
            let caller = self.connection.caller(&delta.session_id);
            let (log, fleet) = (self.members.logs().open(&delta.session_id), self.members.fleet());
            log.pass_on(caller, delta, |place, delta| fleet.pass_on(place, delta)).await;
        }
        Ok(())
    }

    async fn open_interaction(
        self: Arc<Self>,
        received: String,
    ) -> Result<InteractionRequestResult> {
        let params: Arc<InteractionRequestParams> = decode(&received)?;
        require_ids([&params.turn_id, params.tool_use_id.as_deref().unwrap_or("none")])?;
        match params.kind {
            InteractionKind::Permission => {
                require(params.tool_use_id.is_some(), "a permission needs tool_use_id")
            }
            InteractionKind::Question => require(params.question.is_some(), "question is missing"),
            _ => require(InteractionKind::known().contains(&params.kind), "that kind is unknown"),
        }?;
        let ids = [&params.session_id, &params.interaction_id];
        let in_flight = self.connection.attempts_in_flight(&params.session_id);
        self.as_owner(ids, |ledger, draft| {
            reports::require_settled_inputs(&params.turn_id, &in_flight, ledger)?;
            reports::open_interaction((&params, &received), ledger, draft)
        })
        .await?;
        Ok(InteractionRequestResult::new(true, &params.interaction_id))
    }

    async fn session_ended(self: Arc<Self>, params: SessionEndedParams) -> Result<Ack> {
        require_ids([&params.session_id])?;
        let (caller, reason) = (self.connection.caller(&params.session_id), &params.reason);
        let step = |ledger: &mut _, draft: &mut Draft<'_>| {
            reports::session_ended(caller, reason, ledger, draft)
        };
        self.members.logs().change(&params.session_id, step).await.map(|()| Ack::new(true))
    }

    async fn history(&self, params: &SessionHistoryParams) -> Result<Page> {
        require_ids([&params.session_id, &params.turn_id])?;
        let log = self.members.logs().open(&params.session_id);
        history::page(&log, self.connection.caller(&params.session_id), params).await
    }

    async fn model_token(
        self: Arc<Self>,
        params: ModelTokenRefreshParams,
    ) -> Result<ModelTokenRefreshResult> {
        let ids = [&params.session_id, &params.turn_id];
        self.as_owner(ids, |ledger, draft| reports::require_open(ids[1], ledger, draft)).await?;
        let issued = self.hooks.model_token(self.connection.executor_id(), &params);
        match timeout(self.members.settings().request_timeout, issued).await {
            Ok(issued) if issued.as_ref().err().is_none_or(|error| error.code().is_some()) => {
                issued
            }
            _ => Err(Error::new(ErrorKind::Offline, "no model token can be issued now")),
        }
    }

    async fn refresh_token(self: Arc<Self>, token: String) -> Result<ExecutorTokenRefreshResult> {
        match timeout(self.members.settings().request_timeout, self.gate.admit(&token)).await {
            Ok(Ok(identity)) if identity.executor_id() == self.connection.executor_id() => {
                self.token_expiry
                    .send_replace(identity.lifetime().map(|life| Instant::now() + life));
                Ok(ExecutorTokenRefreshResult::new(timestamp_in(
                    identity.lifetime().unwrap_or(LONG_LIFE),
                )))
            }
            Ok(Ok(_)) => Err(Error::refused(Code::FORBIDDEN, "the token is another executor's")),
            Ok(Err(error)) if error.kind() == ErrorKind::Unauthorized => {
                Err(Error::refused(Code::UNAUTHORIZED, "the token is not known"))
            }
            _ => Err(Error::new(ErrorKind::Offline, "the token cannot be checked now")),
        }
    }
}

#[test]
fn an_ack_is_the_generated_result() {
    let generated =
        crate::protocol::types::SessionEventResult::new(true, "é\\").with_acked_sequence(7);
    assert_eq!(crate::json::written(&ack("é\\", 7)), serde_json::json!(generated));
}
