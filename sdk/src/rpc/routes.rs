//! A user's handlers for the methods that the sdk does not serve itself.

use std::collections::HashMap;

use futures_util::future::BoxFuture;
use serde_json::value::RawValue;

use super::{Reply, decode};
use crate::Result;
use crate::events::to_raw;
use crate::protocol::methods::Method;

type Handler<C> = Box<dyn Fn(C, &str) -> BoxFuture<'static, Result<Box<RawValue>>> + Send + Sync>;

/// A closure that serves the method `M`: `|caller, params| async move { Ok(result) }`. Through
/// `caller` it can call the peer back. Every closure of that shape has this trait.
pub trait MethodHandler<Caller, M: Method>:
    Fn(Caller, M::Params) -> Self::Answer + Send + Sync + 'static
{
    /// The closure's future.
    type Answer: Future<Output = Result<M::Result>> + Send + 'static;
}

impl<Caller, M: Method, H, F> MethodHandler<Caller, M> for H
where
    H: Fn(Caller, M::Params) -> F + Send + Sync + 'static,
    F: Future<Output = Result<M::Result>> + Send + 'static,
{
    type Answer = F;
}

/// Handlers by method name. Each is given a `C`, through which it can call back.
pub(crate) struct Routes<C>(HashMap<&'static str, Handler<C>>);

impl<C> Default for Routes<C> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<C: Send + 'static> Routes<C> {
    pub(crate) fn add<M: Method>(&mut self, handler: impl MethodHandler<C, M>) {
        let handler = std::sync::Arc::new(handler);
        let erased = move |caller: C, params: &str| -> BoxFuture<'static, _> {
            let (handler, params) = (handler.clone(), decode(params));
            Box::pin(async move { Ok(to_raw(&handler(caller, params?).await?)) })
        };
        self.0.insert(M::NAME, Box::new(erased));
    }

    pub(crate) fn serves(&self, method: &str) -> bool {
        self.0.contains_key(method)
    }

    /// Runs the handler in a task of its own, so that it may wait, call back or panic.
    /// `permit` is held meanwhile.
    pub(crate) fn spawn(
        &self,
        (method, params): (&str, &str),
        caller: C,
        reply: Option<Reply>,
        permit: impl Send + 'static,
    ) {
        let Some(handler) = self.0.get(method) else { return };
        let answer = handler(caller, params);
        tokio::spawn(async move {
            let answer = answer.await;
            drop(permit);
            if let Some(reply) = reply {
                reply.send(answer);
            }
        });
    }
}
