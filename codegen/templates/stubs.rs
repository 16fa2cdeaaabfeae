//! For each end, typed calls over any transport, and a handler trait with its dispatcher.

use std::any::TypeId;
use std::future::Future;
use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{Context, Poll};

use super::capability::Capability;
use super::methods::{self, Method, MethodInfo};

/// Carries calls to the peer.
pub trait Transport {
    /// Why a call failed.
    type Error;

    /// Sends `M`, and waits for the result unless it is a notification.
    ///
    /// # Errors
    /// When the peer refuses, or cannot be reached.
    fn call<M: Method>(&self, params: M::Params) -> impl Future<Output = Result<M::Result, Self::Error>> + Send;
}

/// The JSON-RPC error with which a handler's default or a dispatcher turns a call down.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Refusal {
    /// The JSON-RPC code.
    pub code: i64,
    /// What was wrong.
    pub message: String,
    /// The capability that the method needs, if that is the reason.
    pub capability: Option<Capability>,
}

impl Refusal {
    /// An executor's answer to a method that it does not serve: -32012 if the method needs a
    /// capability, and otherwise -32601.
    #[must_use]
    pub fn unserved_by_executor(method: &str) -> Self {
        let info = methods::find(method).filter(|info| info.direction != methods::Direction::ToHarness);
        match info.and_then(|info| info.capability) {
            Some(capability) => Self::undeclared(capability),
            None => Self::unserved_by_harness(method),
        }
    }

    /// A harness's answer to a method that it does not serve. It declares no capabilities, so
    /// this is always -32601.
    #[must_use]
    pub fn unserved_by_harness(method: &str) -> Self {
        Self { code: -32601, message: format!("method not found: {method:.100}"), capability: None }
    }

    /// The answer to a method whose capability the executor has not declared: -32012.
    #[must_use]
    pub fn undeclared(capability: Capability) -> Self {
        Self { code: -32012, message: format!("capability unavailable: {capability}"), capability: Some(capability) }
    }

    /// The answer to params that could not be read: -32602. It repeats no string of theirs, since
    /// any could be a credential.
    #[must_use]
    pub fn invalid_params(error: &serde_json::Error) -> Self {
        let text = error.to_string();
        let cause = match (text.split_once('"'), text.rsplit_once('"')) {
            (Some((before, _)), Some((_, after))) => format!("{}{after}", before.trim_end()),
            _ => text,
        };
        Self { code: -32602, message: format!("invalid params: {cause}"), capability: None }
    }
}

impl MethodInfo {
    /// Checks that a connection which speaks `protocol` has this method. Nothing is known of a
    /// protocol that is not among [`methods::PROTOCOLS`], so there every method passes.
    ///
    /// # Errors
    /// -32601.
    pub fn check_version(&self, protocol: &str) -> Result<(), Refusal> {
        if self.exists_in(protocol) || !methods::PROTOCOLS.contains(&protocol) {
            return Ok(());
        }
        Err(Refusal { code: -32601, message: format!("{protocol} has no {}", self.name), capability: None })
    }
}

impl std::fmt::Display for Refusal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} ({})", self.message, self.code)
    }
}

impl std::error::Error for Refusal {}

/// The future of a handler's default. Its type tells a default from a method that is overridden.
struct Unserved<T, E>(Refusal, PhantomData<fn() -> (T, E)>);

impl<T, E: From<Refusal>> Future for Unserved<T, E> {
    type Output = Result<T, E>;

    fn poll(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Self::Output> {
        Poll::Ready(Err(self.0.clone().into()))
    }
}

fn if_overridden<M: Method, H: 'static, E: 'static, F: Future<Output = Result<M::Result, E>> + 'static>(
    _: impl Fn(&'static H, M::Params) -> F,
) -> Option<&'static MethodInfo> {
    (TypeId::of::<F>() != TypeId::of::<Unserved<M::Result, E>>()).then_some(M::INFO)
}

fn decode<M: Method>(params: &str) -> Result<M::Params, Refusal> {
    serde_json::from_str(params).map_err(|error| Refusal::invalid_params(&error))
}

fn encode<M: Method>(result: &M::Result) -> Result<Option<String>, Refusal> {
    match M::INFO.kind {
        methods::Kind::Notification => Ok(None),
        methods::Kind::Request => serde_json::to_string(result)
            .map(Some)
            .map_err(|error| Refusal { code: -32603, message: error.to_string(), capability: None }),
    }
}
