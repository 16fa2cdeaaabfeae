//! The routes for what an executor reports of an assigned session. Each goes to the process that
//! assigned the session, or else to the route that was there before.

use std::sync::Arc;

use crate::error::Error;
use crate::harness::cluster::assignments::session_of;
use crate::harness::cluster::letters::{Manner, Question, Request, Topic};
use crate::harness::cluster::members::Members;
use crate::harness::tasks::run_in_order;
use crate::protocol::methods::{self as m, Method};
use crate::protocol::types::JsonRpcErrorCode as Code;
use crate::rpc::{Reply, Router};
use crate::support::decode;

/// `caller` gives a route's harness, and the executor that is calling.
pub(super) fn add_routes<C: 'static>(
    router: &mut Router<C>,
    caller: fn(&C) -> (&Arc<Members>, &Arc<str>),
) {
    add::<m::SessionReady, C>(router, caller);
    add::<m::ToolResult, C>(router, caller);
    add::<m::ToolProgress, C>(router, caller);
    add::<m::SessionEnded, C>(router, caller);
}

fn add<M: Method, C: 'static>(
    router: &mut Router<C>,
    caller: fn(&C) -> (&Arc<Members>, &Arc<str>),
) {
    router.wrap::<M>(|earlier| {
        Box::new(move |context, params, reply| {
            let (members, executor_id) = caller(context);
            match (deliver(members, executor_id, (M::NAME, params), reply), &earlier) {
                (None, _) => {}
                (Some(reply), Some(earlier)) => earlier(context, params, reply),
                (Some(reply), None)
                    if members.fleet().may_miss_a_peer(members.settings().lease) =>
                {
                    reply.fail(&Error::busy("the session's process may be out of reach"));
                }
                (Some(reply), None) => {
                    reply.fail(&Error::refused(Code::SESSION_NOT_ACTIVE, "no such session"))
                }
            }
        })
    });
}

/// Gives `reply` back if no process has assigned the session to this executor.
fn deliver(
    members: &Members,
    executor_id: &Arc<str>,
    (method, params): (&str, &str),
    reply: Reply,
) -> Option<Reply> {
    if let Some(taken) = members.assignments().take(executor_id, method, params) {
        reply.send(taken);
        return None;
    }
    let topic =
        session_of(params).map(|session_id| Topic::ReportsOf(executor_id.clone(), session_id));
    let (Some(peer), Ok(params)) =
        (topic.and_then(|it| members.fleet().follower_of(&it)), decode(params))
    else {
        return Some(reply);
    };
    let report = Request {
        executor_id: executor_id.clone(),
        method: method.to_owned(),
        params,
        manner: Manner::Plain,
    };
    let asked =
        members.fleet().ask(peer, Question::Report(report), members.settings().request_timeout);
    run_in_order(async move { reply.send(async { asked?.await }.await) });
    None
}
