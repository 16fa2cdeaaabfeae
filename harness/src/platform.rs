//! What an application gives a harness: its store and its hooks.

use std::collections::BTreeMap;
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Weak};

use bma_executor_protocol::methods::{Method, ModelTokenRefresh};
use bma_executor_protocol::stubs::Refusal;
use bma_executor_protocol::types::{
    InteractionCancelParams, InteractionRequestParams, ModelTokenRefreshParams,
    ModelTokenRefreshResult, SessionEventDeltaParams,
};
use bma_executor_rpc::{Error, ErrorKind, Result, debug_as};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use super::executor::Executor;
use super::ledger::entry::{Entry, Record};
use super::log::session_log::Observer;
use super::store::{self, Store};
use crate::cluster::members::Members;
use crate::cluster::remote::Remote;
use crate::cluster::supply::{InterruptedTurn, Supplied, Supplier};

/// The application behind a harness. Each built-in store is one, with no hooks.
///
/// The plain `fn` hooks are told what has happened in this process, in each session's order. They
/// must not block: spawn a task for anything slow. A crash can fall between a commit and its hook,
/// so what must see every entry should [subscribe](super::Session::subscribe).
pub trait AgentPlatform: Send + Sync + 'static {
    /// Where the sessions are kept.
    type Store: Store;

    /// The store, which is the same at every call.
    fn store(&self) -> &Self::Store;

    /// An executor has registered, for the first time or again.
    fn registered(&self, executor: &Executor) {
        let _ = executor;
    }

    /// An entry is in a session's log: an event, an input, an interaction or its end.
    fn stored(&self, session_id: &str, entry: &Entry) {
        let _ = (session_id, entry);
    }

    /// A session's executor has sent a preview of a coming event.
    fn delta(&self, delta: &SessionEventDeltaParams) {
        let _ = delta;
    }

    /// An approval or a question waits for the user.
    fn interaction_opened(&self, request: &InteractionRequestParams) {
        let _ = request;
    }

    /// An approval or a question has gone without an answer.
    fn interaction_canceled(&self, cancel: &InteractionCancelParams) {
        let _ = cancel;
    }

    /// Issues a model token for a turn that is open, and is `executor_id`'s own.
    ///
    /// # Errors
    /// One made from a `JsonRpcError` reaches the executor with its code. The default is "method
    /// not found".
    fn issue_model_token(
        &self,
        executor_id: &str,
        params: &ModelTokenRefreshParams,
    ) -> impl Future<Output = Result<ModelTokenRefreshResult>> + Send {
        let _ = (executor_id, params);
        async { Err(Refusal::unserved_by_harness(ModelTokenRefresh::NAME).into()) }
    }

    /// Gives an interrupted turn, or that of a queued message, what is never stored: its metadata, and its
    /// pool's filter. It can be asked more than once for a turn, and in any process.
    ///
    /// With `None`, the default, an interrupted turn that had metadata fails. One whose pool had a filter
    /// goes on only if its executor is back within the lease. Any other goes on. For a queued message it is
    /// asked only if that has metadata or a filter, and with `None` its `send` waits until the turn starts.
    ///
    /// # Errors
    /// After a [retryable](bma_executor_rpc::Error::is_retryable) one it is asked again. Any other
    /// fails the turn.
    fn resume_turn(
        &self,
        turn: &InterruptedTurn,
    ) -> impl Future<Output = Result<Option<Resumption>>> + Send {
        let _ = turn;
        async { Ok(None) }
    }
}

/// How an interrupted turn goes on. `Debug` leaves the metadata out.
#[derive(Default)]
#[must_use]
pub struct Resumption {
    metadata: Option<BTreeMap<String, String>>,
    filters: Vec<Filter>,
}

type Filter = Box<dyn Fn(&Executor) -> bool + Send + Sync>;

impl Resumption {
    /// With no metadata, on any executor that the turn can reach.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the metadata that it runs under from now on.
    pub fn with_metadata(mut self, metadata: BTreeMap<String, String>) -> Self {
        self.metadata = Some(metadata);
        self
    }

    /// Keeps only the executors that `admits` is true for, as [`Pool::filter`](super::Pool::filter) does.
    pub fn filter(mut self, admits: impl Fn(&Executor) -> bool + Send + Sync + 'static) -> Self {
        self.filters.push(Box::new(admits));
        self
    }

    pub(crate) fn admits(&self, executor: &Executor) -> bool {
        let all_admit = AssertUnwindSafe(|| self.filters.iter().all(|admits| admits(executor)));
        std::panic::catch_unwind(all_admit).unwrap_or(false)
    }

    pub(crate) fn into_metadata(self) -> Option<BTreeMap<String, String>> {
        self.metadata
    }
}

debug_as!(Resumption);

macro_rules! platform_without_hooks {
    ($store:ty) => {
        impl AgentPlatform for $store {
            type Store = Self;

            fn store(&self) -> &Self {
                self
            }
        }
    };
}

platform_without_hooks!(store::MemoryStore);
#[cfg(feature = "postgres")]
platform_without_hooks!(store::PostgresStore);
#[cfg(feature = "sqlite")]
platform_without_hooks!(store::SqliteStore);

/// A platform's hooks as a trait object.
pub(crate) trait Hooks: Observer {
    fn registered(&self, executor: &Executor);
    fn resumption<'a>(
        &'a self,
        turn: &'a InterruptedTurn,
    ) -> BoxFuture<'a, Result<Option<Resumption>>>;
    fn model_token<'a>(
        &'a self,
        executor_id: &'a str,
        params: &'a ModelTokenRefreshParams,
    ) -> BoxFuture<'a, Result<ModelTokenRefreshResult>>;
}

/// What a hook that panics was told of has happened all the same.
fn tell(hook: impl FnOnce()) {
    let _ = std::panic::catch_unwind(AssertUnwindSafe(hook));
}

impl<P: AgentPlatform> Observer for P {
    fn stored(&self, session_id: &str, entry: &Entry) {
        tell(|| {
            AgentPlatform::stored(self, session_id, entry);
            match &entry.record {
                Record::Interaction(request) => self.interaction_opened(request),
                Record::InteractionCanceled(cancel) => self.interaction_canceled(cancel),
                _ => {}
            }
        });
    }

    fn delta(&self, delta: &SessionEventDeltaParams) {
        tell(|| AgentPlatform::delta(self, delta));
    }
}

impl<P: AgentPlatform> Hooks for P {
    fn registered(&self, executor: &Executor) {
        tell(|| AgentPlatform::registered(self, executor));
    }

    fn resumption<'a>(
        &'a self,
        turn: &'a InterruptedTurn,
    ) -> BoxFuture<'a, Result<Option<Resumption>>> {
        let answer = AssertUnwindSafe(async { self.resume_turn(turn).await }).catch_unwind();
        Box::pin(async {
            answer
                .await
                .unwrap_or_else(|_| Err(Error::new(ErrorKind::Invalid, "the hook panicked")))
        })
    }

    fn model_token<'a>(
        &'a self,
        executor_id: &'a str,
        params: &'a ModelTokenRefreshParams,
    ) -> BoxFuture<'a, Result<ModelTokenRefreshResult>> {
        Box::pin(self.issue_model_token(executor_id, params))
    }
}

/// The platform, as the queue asks it.
pub(crate) struct QueueSupplier {
    members: Weak<Members>,
    hooks: Arc<dyn Hooks>,
}

impl QueueSupplier {
    pub(crate) fn install(members: &Arc<Members>, hooks: Arc<dyn Hooks>) {
        members
            .supplier()
            .get_or_init(|| Box::new(Self { members: Arc::downgrade(members), hooks }));
    }
}

impl Supplier for QueueSupplier {
    fn supply<'a>(&'a self, turn: &'a InterruptedTurn) -> BoxFuture<'a, Result<Option<Supplied>>> {
        Box::pin(async move {
            let Some(mut resumption) = self.hooks.resumption(turn).await? else { return Ok(None) };
            let metadata = resumption.metadata.take();
            let members = self.members.clone();
            let admits = move |id: &str| {
                let executor = members.upgrade().map(|it| Executor::new(Remote::new(&it, id)));
                executor.is_some_and(|executor| resumption.admits(&executor))
            };
            Ok(Some(Supplied { metadata, admits: Box::new(admits) }))
        })
    }
}
