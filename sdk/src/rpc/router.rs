//! An end's table of methods: the user's and the sdk's own, side by side.

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::value::RawValue;

use super::peer::Reply;
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::methods::{self, Direction, Kind, Method};
use crate::support::decode;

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

/// It runs on the connection's task, in wire order, and must not block.
pub(crate) type Serve<C> = Box<dyn Fn(&C, &str, Reply) + Send + Sync>;

struct Route<C> {
    serve: Serve<C>,
    kind: Kind,
    is_users: bool,
}

/// Each route is given the end's `C`. The user's are added first.
pub(crate) struct Router<C> {
    routes: HashMap<&'static str, Route<C>>,
    /// A reserved method that the user has a route for.
    clash: Option<&'static str>,
}

impl<C> Default for Router<C> {
    fn default() -> Self {
        Self { routes: HashMap::new(), clash: None }
    }
}

impl<C: 'static> Router<C> {
    /// A user's closure. It runs in a task of its own, so that it may wait, call back or panic.
    pub(crate) fn add_closure<M: Method, Caller: Send + 'static>(
        &mut self,
        caller: impl Fn(&C) -> Caller + Send + Sync + 'static,
        handler: impl MethodHandler<Caller, M>,
    ) {
        let handler = Arc::new(handler);
        let serve = decoding::<C, M>(move |context, params, reply| {
            let (handler, caller) = (handler.clone(), caller(context));
            tokio::spawn(async move { reply.send_when_room(handler(caller, params).await).await });
        });
        self.routes.insert(M::NAME, Route { serve, kind: M::INFO.kind, is_users: true });
    }

    /// A user's implementation of a generated handler trait, by its dispatcher.
    pub(crate) fn add_dispatcher<F: Future<Output = Result<Option<String>>> + Send + 'static>(
        &mut self,
        methods: impl IntoIterator<Item = &'static str>,
        dispatch: impl Fn(&C, &'static str, String) -> F + Clone + Send + Sync + 'static,
    ) {
        for name in methods {
            // A route for a notification takes requests too, which suits a method that we do not know.
            let kind = methods::find(name).map_or(Kind::Notification, |info| info.kind);
            let dispatch = dispatch.clone();
            let serve = Box::new(move |context: &C, params: &str, reply: Reply| {
                let answer = dispatch(context, name, params.to_owned());
                let raw = |json: Option<String>| json.and_then(|it| RawValue::from_string(it).ok());
                tokio::spawn(async move { reply.send_when_room(answer.await.map(raw)).await });
            });
            self.routes.insert(name, Route { serve, kind, is_users: true });
        }
    }

    /// The sdk's route, unless the user has one. A method that the sdk learns to serve goes here,
    /// since a released program may serve it already.
    pub(crate) fn offer<M: Method>(
        &mut self,
        serve: impl Fn(&C, M::Params, Reply) + Send + Sync + 'static,
    ) {
        self.wrap::<M>(|users| users.unwrap_or_else(|| decoding::<C, M>(serve)));
    }

    /// The sdk's route for a method that no user could ever serve.
    pub(crate) fn reserve<M: Method>(
        &mut self,
        serve: impl Fn(&C, M::Params, Reply) + Send + Sync + 'static,
    ) {
        self.reserve_raw::<M>(decoding::<C, M>(serve));
    }

    pub(crate) fn reserve_raw<M: Method>(
        &mut self,
        serve: impl Fn(&C, &str, Reply) + Send + Sync + 'static,
    ) {
        self.clash = self.clash.or(self.serves::<M>().then_some(M::NAME));
        self.wrap::<M>(|_| Box::new(serve));
    }

    /// A route that is made from the present one, if there is one.
    pub(crate) fn wrap<M: Method>(&mut self, make: impl FnOnce(Option<Serve<C>>) -> Serve<C>) {
        let (serve, is_users) =
            self.routes.remove(M::NAME).map(|it| (it.serve, it.is_users)).unzip();
        let route =
            Route { serve: make(serve), kind: M::INFO.kind, is_users: is_users == Some(true) };
        self.routes.insert(M::NAME, route);
    }

    pub(crate) fn serves<M: Method>(&self) -> bool {
        self.has_route(M::NAME)
    }

    pub(crate) fn has_route(&self, method: &str) -> bool {
        self.routes.contains_key(method)
    }

    pub(crate) fn check(&self) -> Result<()> {
        let clash = |name| Error::new(ErrorKind::Invalid, format!("the sdk serves {name} itself"));
        self.clash.map(clash).map_or(Ok(()), Err)
    }

    /// Gives `reply` back if no route takes the call.
    pub(crate) fn serve(
        &self,
        context: &C,
        method: &str,
        params: &str,
        reply: Reply,
    ) -> Option<Reply> {
        let fits =
            |it: &&Route<C>| it.kind == reply.kind() || (it.is_users && it.kind != Kind::Request);
        let Some(route) = self.routes.get(method).filter(fits) else { return Some(reply) };
        (route.serve)(context, params, reply);
        None
    }
}

fn decoding<C, M: Method>(
    serve: impl Fn(&C, M::Params, Reply) + Send + Sync + 'static,
) -> Serve<C> {
    Box::new(move |context, params, reply| match decode(params) {
        Ok(params) => serve(context, params, reply),
        Err(error) => reply.fail(&error),
    })
}

/// For a call whose method's type does not tell that it may travel this way.
pub(crate) fn check_direction<M: Method>(way: Direction) -> Result<()> {
    let wrong = || Error::new(ErrorKind::Invalid, format!("{} goes the other way", M::NAME));
    [way, Direction::Both].contains(&M::INFO.direction).then_some(()).ok_or_else(wrong)
}
