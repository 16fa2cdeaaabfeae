//! What an executor reports of an assigned session goes to the process that has assigned it.

use bma_executor_protocol::methods::{self as m, Method};
use bma_executor_protocol::types::JsonRpcErrorCode as Code;
use bma_executor_rpc::{Error, ErrorExt, Incoming};
use serde_json::value::RawValue;

use super::handlers::Handlers;
use crate::cluster::assignments::session_of;
use crate::cluster::messages::{CallMode, Question, Request, Topic};
use crate::tasks::run_in_order;

const REPORTS: [&str; 4] =
    [m::SessionEnded::NAME, m::SessionReady::NAME, m::ToolProgress::NAME, m::ToolResult::NAME];

/// Gives the call back unless some process has assigned its session to this executor.
pub(super) fn deliver(
    handlers: &Handlers,
    method: &str,
    params: &RawValue,
    call: Incoming,
) -> Option<Incoming> {
    if !REPORTS.contains(&method) {
        return Some(call);
    }
    let members = handlers.members();
    let executor_id = handlers.connection().executor_id();
    if let Some(taken) = members.assignments().take(executor_id, method, params.get()) {
        call.send_untyped(taken);
        return None;
    }
    let topic = session_of(params.get())
        .map(|session_id| Topic::ReportsOf(executor_id.clone(), session_id));
    let Some(peer) = topic.and_then(|topic| members.fleet().follower_of(&topic)) else {
        return Some(call);
    };
    let report = Request {
        executor_id: executor_id.clone(),
        method: method.to_owned(),
        params: params.to_owned(),
        mode: CallMode::Plain,
    };
    match members.fleet().ask(peer, Question::Report(report), members.settings().request_timeout) {
        Ok(answer) => run_in_order(async move { call.send_untyped(answer.await) }),
        Err(error) => call.fail(&error),
    }
    None
}

/// For a report that nobody has taken.
pub(super) fn refusal_of(handlers: &Handlers, method: &str) -> Option<Error> {
    let members = handlers.members();
    if !REPORTS.contains(&method) {
        None
    } else if members.fleet().may_miss_a_peer(members.settings().lease) {
        Some(Error::busy("the session's process may be out of reach"))
    } else {
        Some(Error::refused(Code::SESSION_NOT_ACTIVE, "no such session"))
    }
}
