//! What an application gives a harness: its store, its hooks, and its way to tell executors apart.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use subtle::ConstantTimeEq;

use super::store::{Commit, Committed, Store, StoreError, Versioned};
use super::{Entry, Executor};
use crate::protocol::methods::{Method, ModelTokenRefresh};
use crate::protocol::stubs::Refusal;
use crate::protocol::types::{
    InteractionCancelParams, InteractionRequestParams, ModelTokenRefreshParams,
    ModelTokenRefreshResult, SessionEventDeltaParams,
};
use crate::support::bounded;
use crate::{Error, ErrorKind, Result};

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
}

/// Tells which executor a bearer token belongs to, at the upgrade and at each token refresh.
pub trait Authenticator: Send + Sync + 'static {
    /// Looks the token up. Compare secrets in constant time.
    ///
    /// # Errors
    /// [`ErrorKind::Unauthorized`] is answered with 401, and any other with 503.
    fn authenticate(&self, token: &str) -> impl Future<Output = Result<Identity>> + Send;
}

/// Who is behind a token.
#[derive(Clone, Debug)]
pub struct Identity {
    pub(super) executor_id: Arc<str>,
    pub(super) lifetime: Option<Duration>,
}

impl Identity {
    /// An executor whose token does not expire.
    #[must_use]
    pub fn new(executor_id: &str) -> Self {
        Self { executor_id: executor_id.into(), lifetime: None }
    }

    /// Closes the connection after this time, unless the executor has refreshed its token.
    #[must_use]
    pub fn expires_in(mut self, lifetime: Duration) -> Self {
        self.lifetime = Some(bounded(lifetime));
        self
    }
}

/// The fixed tokens, and then the application's authenticator.
#[derive(Default)]
pub(super) struct Gate {
    pub(super) tokens: Vec<(String, Identity)>,
    pub(super) authenticator: Option<Box<dyn DynAuthenticator>>,
}

impl Gate {
    pub(super) fn require_a_way_in(&self) -> Result<()> {
        if self.tokens.is_empty() && self.authenticator.is_none() {
            let message = "serving a socket needs HarnessBuilder::token or ::authenticator";
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        Ok(())
    }

    pub(super) async fn admit(&self, token: &str) -> Result<Identity> {
        // Every token is compared, so the time does not tell which one matched.
        let matches = |known: &str| bool::from(known.as_bytes().ct_eq(token.as_bytes()));
        let fixed =
            self.tokens.iter().fold(
                None,
                |found, (known, identity)| {
                    if matches(known) { Some(identity) } else { found }
                },
            );
        match (fixed, &self.authenticator) {
            (Some(identity), _) if !token.is_empty() => Ok(identity.clone()),
            (None, Some(authenticator)) if !token.is_empty() => authenticator.check(token).await,
            _ => Err(Error::new(ErrorKind::Unauthorized, "the token is not known")),
        }
    }
}

pub(super) trait DynAuthenticator: Send + Sync {
    fn check<'a>(&'a self, token: &'a str) -> BoxFuture<'a, Result<Identity>>;
}

impl<A: Authenticator> DynAuthenticator for A {
    fn check<'a>(&'a self, token: &'a str) -> BoxFuture<'a, Result<Identity>> {
        Box::pin(self.authenticate(token))
    }
}

pub(super) type StoreCall<'a, T> = BoxFuture<'a, Result<T, StoreError>>;

pub(super) enum Notice<'a> {
    Registered(&'a Executor),
    Stored(&'a str, &'a Entry),
    Delta(&'a SessionEventDeltaParams),
}

/// [`AgentPlatform`] and its store as a trait object.
pub(super) trait DynPlatform: Send + Sync {
    fn load<'a>(&'a self, id: &'a str) -> StoreCall<'a, Option<Versioned>>;
    fn commit(&self, commit: Commit) -> StoreCall<'_, Committed>;
    fn read<'a>(&'a self, id: &'a str, from: u64, limit: usize) -> StoreCall<'a, Vec<Arc<str>>>;
    fn find<'a>(&'a self, id: &'a str, key: &'a str) -> StoreCall<'a, Option<u64>>;
    fn list_open<'a>(&'a self, holder: Option<&'a str>) -> StoreCall<'a, Vec<(String, String)>>;
    fn watch<'a>(&'a self, changed: &'a (dyn Fn(Option<&str>) + Send + Sync)) -> BoxFuture<'a, ()>;
    fn tell(&self, notice: Notice<'_>);
    fn model_token<'a>(
        &'a self,
        executor_id: &'a str,
        params: &'a ModelTokenRefreshParams,
    ) -> BoxFuture<'a, Result<ModelTokenRefreshResult>>;
}

impl<P: AgentPlatform> DynPlatform for P {
    fn load<'a>(&'a self, id: &'a str) -> StoreCall<'a, Option<Versioned>> {
        Box::pin(self.store().load(id))
    }

    fn commit(&self, commit: Commit) -> StoreCall<'_, Committed> {
        Box::pin(self.store().commit(commit))
    }

    fn read<'a>(&'a self, id: &'a str, from: u64, limit: usize) -> StoreCall<'a, Vec<Arc<str>>> {
        Box::pin(self.store().read(id, from, limit))
    }

    fn find<'a>(&'a self, id: &'a str, key: &'a str) -> StoreCall<'a, Option<u64>> {
        Box::pin(self.store().find(id, key))
    }

    fn list_open<'a>(&'a self, holder: Option<&'a str>) -> StoreCall<'a, Vec<(String, String)>> {
        Box::pin(self.store().list_open(holder))
    }

    fn watch<'a>(&'a self, changed: &'a (dyn Fn(Option<&str>) + Send + Sync)) -> BoxFuture<'a, ()> {
        Box::pin(self.store().watch(changed))
    }

    fn tell(&self, notice: Notice<'_>) {
        let hook = std::panic::AssertUnwindSafe(|| match notice {
            Notice::Registered(executor) => self.registered(executor),
            Notice::Delta(delta) => self.delta(delta),
            Notice::Stored(session_id, entry) => {
                self.stored(session_id, entry);
                match &entry.record {
                    super::Record::Interaction(request) => self.interaction_opened(request),
                    super::Record::InteractionCanceled(cancel) => self.interaction_canceled(cancel),
                    _ => {}
                }
            }
        });
        // What it was told of has happened all the same.
        let _ = std::panic::catch_unwind(hook);
    }

    fn model_token<'a>(
        &'a self,
        executor_id: &'a str,
        params: &'a ModelTokenRefreshParams,
    ) -> BoxFuture<'a, Result<ModelTokenRefreshResult>> {
        Box::pin(self.issue_model_token(executor_id, params))
    }
}
