//! The methods that a program serves itself, beside those of the sdk.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use bma_executor_protocol::methods::{self, Kind, Method};
use serde_json::value::RawValue;

use crate::error::{Error, ErrorKind, Result};
use crate::json::decode;
use crate::reply::Incoming;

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

type Route<Caller> = Box<dyn Fn(Caller, &RawValue, Incoming) + Send + Sync>;

/// A program's handlers, by method. Each call runs in a task of its own, so that it may wait, call
/// back or panic.
pub struct Routes<Caller> {
    by_method: BTreeMap<&'static str, Route<Caller>>,
}

impl<Caller> Default for Routes<Caller> {
    fn default() -> Self {
        Self { by_method: BTreeMap::new() }
    }
}

impl<Caller: Send + 'static> Routes<Caller> {
    /// Serves `M` with a closure. A result that breaks the contract's bounds becomes an internal error.
    pub fn add<M: Method>(&mut self, handler: impl MethodHandler<Caller, M>) {
        let handler = Arc::new(handler);
        let route = move |caller, params: &RawValue, call: Incoming| {
            let params = match decode(params.get()) {
                Ok(params) => params,
                Err(error) => return call.fail(&error),
            };
            let handler = handler.clone();
            tokio::spawn(async move {
                let answer = handler(caller, params).await;
                call.send_when_room(answer.and_then(checked_result::<M>)).await;
            });
        };
        self.by_method.insert(M::NAME, Box::new(route));
    }

    /// Serves these methods with a generated dispatcher, which takes and gives JSON.
    pub fn add_dispatcher<F: Future<Output = Result<Option<String>>> + Send + 'static>(
        &mut self,
        methods: impl IntoIterator<Item = &'static str>,
        dispatch: impl Fn(Caller, &'static str, String) -> F + Send + Sync + 'static,
    ) {
        let dispatch = Arc::new(dispatch);
        for method in methods {
            let dispatch = dispatch.clone();
            let route = move |caller, params: &RawValue, call: Incoming| {
                let dispatch = dispatch.clone();
                let params = params.get().to_owned();
                tokio::spawn(async move {
                    let answer = dispatch(caller, method, params).await;
                    let as_raw = |json: Option<String>| RawValue::from_string(json?).ok();
                    call.send_when_room(answer.map(as_raw)).await;
                });
            };
            self.by_method.insert(method, Box::new(route));
        }
    }

    /// Whether there is a route for this method.
    pub fn has(&self, method: &str) -> bool {
        self.by_method.contains_key(method)
    }

    /// Checks that no route takes a method of the sdk's own.
    ///
    /// # Errors
    /// [`ErrorKind::Invalid`], naming the method.
    pub fn require_none_of(&self, reserved: &[&str]) -> Result<()> {
        match reserved.iter().find(|method| self.has(method)) {
            Some(method) => {
                Err(Error::new(ErrorKind::Invalid, format!("the sdk serves {method} itself")))
            }
            None => Ok(()),
        }
    }

    /// Gives the call back if no route takes it.
    pub fn serve(
        &self,
        caller: Caller,
        method: &str,
        params: &RawValue,
        call: Incoming,
    ) -> Option<Incoming> {
        let needs_an_id = methods::find(method).is_some_and(|info| info.kind == Kind::Request);
        match self.by_method.get(method) {
            Some(route) if call.kind() == Kind::Request || !needs_an_id => {
                route(caller, params, call);
                None
            }
            _ => Some(call),
        }
    }
}

fn checked_result<M: Method>(result: M::Result) -> Result<M::Result> {
    if let Err(violation) = M::validate_result(&result) {
        let message = format!("the result of {} is not sent: {violation}", M::NAME);
        tracing::warn!("{message}");
        return Err(Error::new(ErrorKind::Invalid, message));
    }
    Ok(result)
}

impl<Caller> fmt::Debug for Routes<Caller> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.by_method.keys()).finish()
    }
}
