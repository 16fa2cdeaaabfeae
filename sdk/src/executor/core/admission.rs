//! Which of the harness's requests a session takes now, which wait, and which it refuses.

use bma_executor_rpc::compaction::Identity;
use bma_executor_rpc::{Error, ErrorExt, reasons};

use super::budget::Budget;
use super::session::{Closing, Phase, Session};
use crate::protocol::types::JsonRpcErrorCode as Code;

/// A registration must list the sessions in use, and the Python SDK's harness reads frames of 1 MiB.
/// An executor whose list outgrew that could never register again.
const MAX_LISTED_BYTES: usize = 768 << 10;

/// The requests whose order matters within a session.
#[derive(Clone, Copy)]
pub(crate) enum Request<'a> {
    Start { turn_id: &'a str },
    Input { turn_id: &'a str, input_id: &'a str },
    Cancel,
    Close,
    Compact(&'a Identity),
    CancelCompaction(&'a Identity),
}

/// What bears on a request besides its session.
#[derive(Default)]
pub(crate) struct Circumstances {
    pub(crate) is_draining: bool,
    pub(crate) is_shutting_down: bool,
    pub(crate) max_turns: Option<i64>,
    /// Whether the running turn is over but for its work, since it was handed over or an event of it rejected.
    pub(crate) is_turn_unwinding: bool,
}

#[derive(Debug)]
pub(crate) enum Verdict {
    Take,
    /// Judge it again once the session has moved on.
    Wait,
    /// Answer as the first time.
    Repeat,
    Refuse(Error),
}

pub(crate) fn judge<A>(
    request: Request<'_>,
    session: Option<&Session<A>>,
    budget: &Budget,
    now: &Circumstances,
) -> Verdict {
    if session.is_some_and(|session| must_wait(session, now)) {
        return Verdict::Wait;
    } else if session.is_some_and(|session| is_repeat(request, session)) {
        return Verdict::Repeat;
    }
    let objection = match request {
        Request::Start { .. } | Request::Compact(_) => objection_to_a_turn(session, budget, now),
        Request::CancelCompaction(identity) => {
            session.and_then(|session| objection_to_a_bar(identity, session))
        }
        // Its turn was handed over, and takes the input wherever it goes on.
        Request::Input { .. }
            if now.is_shutting_down && session.is_some_and(Session::is_unlisted) =>
        {
            Some(shutting_down())
        }
        Request::Input { turn_id, .. } => match session.filter(|session| session.is_open()) {
            None => Some(Error::refused(Code::SESSION_NOT_ACTIVE, "no such session")),
            Some(session) if !session.is_running(turn_id) => Some(takes_no_input()),
            Some(_) => None,
        },
        Request::Cancel | Request::Close => None,
    };
    objection.map_or(Verdict::Take, Verdict::Refuse)
}

/// Whether its turn or input was accepted before, or its compaction is running.
pub(crate) fn is_repeat<A>(request: Request<'_>, session: &Session<A>) -> bool {
    match request {
        Request::Start { turn_id } => session.result_of(turn_id).is_some(),
        Request::Input { input_id, .. } => session.knows_input(input_id),
        Request::Compact(identity) => {
            matches!(session.phase(), Phase::Compacting(running) if **running == *identity)
        }
        Request::Cancel | Request::Close | Request::CancelCompaction(_) => false,
    }
}

/// Once the idle event is queued a start must not be refused, and neither may it be for a close that
/// ends no conversation at the harness's word.
fn must_wait<A>(session: &Session<A>, now: &Circumstances) -> bool {
    match (session.phase(), session.closing()) {
        (Phase::Opening | Phase::Ending | Phase::Barring, _)
        | (Phase::Idle, Some(Closing::Unasked)) => true,
        (Phase::Idle, Some(Closing::Asked)) => !session.is_open(),
        (Phase::Idle, None) | (Phase::Compacting(_), _) => false,
        (Phase::Running(_), _) => now.is_turn_unwinding,
    }
}

fn objection_to_a_turn<A>(
    session: Option<&Session<A>>,
    budget: &Budget,
    now: &Circumstances,
) -> Option<Error> {
    let usage = budget.usage();
    if session.is_some_and(|session| session.closing().is_some()) {
        Some(Error::refused(Code::CONFLICT, "the session is closing"))
    } else if session.is_some_and(|session| matches!(session.phase(), Phase::Compacting(_))) {
        Some(Error::refused(Code::CONFLICT, "the session is being compacted"))
    } else if session.is_some_and(|session| *session.phase() != Phase::Idle) {
        Some(Error::refused(Code::CONFLICT, "a turn is running"))
    } else if now.is_shutting_down {
        Some(shutting_down())
    } else if now.max_turns.is_some_and(|max| max > 0 && usage.running_turns as i64 >= max) {
        Some(Error::busy("as many turns are running as max_sessions allows"))
    } else if now.is_draining && !session.is_some_and(Session::is_open) {
        Some(Error::busy("the executor is draining"))
    } else if budget.is_overdrawn() {
        Some(Error::busy("too many events are unacked"))
    } else if usage.listed_bytes > MAX_LISTED_BYTES && !session.is_some_and(Session::is_in_use) {
        Some(Error::busy("too many sessions are in use"))
    } else {
        None
    }
}

fn objection_to_a_bar<A>(identity: &Identity, session: &Session<A>) -> Option<Error> {
    let why = match session.phase() {
        _ if session.closing().is_some() => "the session is closing",
        Phase::Running(_) => "a turn is running",
        Phase::Compacting(running)
            if running.operation_id == identity.operation_id && **running != *identity =>
        {
            "that operation_id names another compaction"
        }
        _ => return None,
    };
    Some(Error::refused(Code::CONFLICT, why))
}

fn shutting_down() -> Error {
    Error::busy("the executor is shutting down").with_reason(reasons::SHUTTING_DOWN)
}

pub(crate) fn takes_no_input() -> Error {
    Error::refused(Code::CONFLICT, "that turn takes no more input")
        .with_reason(reasons::INPUT_NOT_TAKEN)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::executor::core::session::Keeping;

    fn start(turn_id: &str, session: Option<&Session<()>>, budget: &Budget) -> String {
        let one_at_a_time = Circumstances { max_turns: Some(1), ..Circumstances::default() };
        match judge(Request::Start { turn_id }, session, budget, &one_at_a_time) {
            Verdict::Refuse(error) => error.code().unwrap().to_string(),
            verdict => format!("{verdict:?}"),
        }
    }

    #[test]
    fn a_start_waits_for_a_hook_conflicts_with_a_turn_and_keeps_to_the_limit() {
        let mut budget = Budget::default();
        let mut session = Session::<()>::new("a".into(), 2);
        session.accept_turn(&"t".into(), Box::default(), Keeping::Journal, &mut budget);
        for (phase, wanted) in [
            (Phase::Opening, ["Wait", "Wait", "-32009"]),
            (Phase::Running("t".into()), ["Repeat", "-32013", "-32009"]),
            (Phase::Ending, ["Wait", "Wait", "Take"]),
            (Phase::Idle, ["Repeat", "Take", "Take"]),
        ] {
            session.set_phase(phase);
            session.recount(&mut budget);
            let found = [
                start("t", Some(&session), &budget),
                start("u", Some(&session), &budget),
                start("u", None, &budget),
            ];
            assert_eq!(found, wanted);
        }
    }

    #[test]
    fn a_start_waits_for_an_eviction_and_conflicts_with_a_close_that_was_asked_for() {
        let mut budget = Budget::default();
        let mut session = Session::<()>::new("a".into(), 2);
        session.accept_turn(&"t".into(), Box::default(), Keeping::Journal, &mut budget);
        for (closing, wanted) in [(Closing::Unasked, "Wait"), (Closing::Asked, "-32013")] {
            session.set_closing(Some(closing));
            assert_eq!(start("u", Some(&session), &budget), wanted);
        }
    }
}
