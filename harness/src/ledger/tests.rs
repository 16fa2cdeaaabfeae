use std::sync::{Arc, LazyLock};
use std::time::Duration;

use bma_executor_protocol::methods::{SessionClose, TurnInput, TurnStart};
use bma_executor_protocol::types::{
    AgentTurnConfig, JsonRpcErrorCode as Code, SessionCloseParams, SessionCloseResult,
    TurnInputParams, TurnStartParams, TurnStartResult,
};
use bma_executor_rpc::json::{to_json, to_raw};
use bma_executor_rpc::{Error, ErrorKind, Result};
use serde_json::json;

use super::calls::{Attempt, Intent, Plan, Recorded};
use super::conversation::Stage;
use super::draft::{Answer, Draft, input_key};
use super::entry::Received;
use super::owner::Caller;
use super::reports;
use super::resumable::Loss;
use super::state::Ledger;

static EXECUTORS: LazyLock<[Arc<str>; 2]> = LazyLock::new(|| ["a".into(), "b".into()]);

/// A connection of a new process, which registered without the session.
fn on(executor: usize, generation: u64) -> Caller<'static> {
    Caller {
        executor_id: &EXECUTORS[executor],
        generation,
        listed_session: false,
        process: generation,
        lease: Duration::from_secs(60),
    }
}

fn failed<T>(kind: ErrorKind) -> Result<T> {
    Err(Error::new(kind, ""))
}

struct Session {
    ledger: Ledger,
    draft: Draft<'static>,
}

impl Session {
    fn new() -> Self {
        Self { ledger: Ledger::default(), draft: Draft::new("s", 0, 0, &[]) }
    }

    /// `answer` is used if the call is sent.
    fn call<M: Recorded>(
        &mut self,
        to: Caller<'_>,
        params: &M::Params,
        mut answer: Result<M::Result>,
    ) -> Result<Plan<M::Result>> {
        let id = &bma_executor_rpc::ids::new_id("call");
        let attempt = Attempt::<M> {
            can_compact: false,
            to,
            params,
            id,
            intent: Intent::Plain,
            reach: None,
            has_closed_first: true,
        };
        let plan = M::before(&attempt, &mut self.ledger, &mut self.draft)?;
        if let Plan::Send(ordinal) = plan {
            M::after(&attempt, ordinal, &mut answer, &mut self.ledger, &mut self.draft);
        }
        Ok(plan)
    }

    fn start(
        &mut self,
        to: Caller<'_>,
        turn_id: &str,
        is_answered: bool,
    ) -> Result<Plan<TurnStartResult>> {
        let accepted =
            Ok(TurnStartResult::new(true, AgentTurnConfig::new(), "ref", false, turn_id));
        let answer = if is_answered { accepted } else { failed(ErrorKind::OutcomeUnknown) };
        self.call::<TurnStart>(to, &TurnStartParams::new(Vec::new(), turn_id, "s", turn_id), answer)
    }

    fn close(&mut self, answer: Result<SessionCloseResult>) {
        self.call::<SessionClose>(on(0, 1), &SessionCloseParams::new("done", "s"), answer).unwrap();
    }

    fn say(&mut self, caller: Caller<'_>, sequence: i64) -> Result<i64> {
        let params = json!({"session_id": "s", "turn_id": "t", "event_id": format!("e{sequence}"),
            "sequence": sequence, "event": {"type": "agent.message", "content": []}});
        self.ledger.attach(caller, &mut self.draft)?;
        reports::event(&Received::parse(&to_raw(&params)?)?, &mut self.ledger, &mut self.draft)
    }

    fn running(&self) -> Vec<&str> {
        self.ledger.turns().running().map(|id| &**id).collect()
    }
}

#[test]
fn the_next_event_is_stored_a_repeat_is_acked_and_a_gap_is_named() {
    let mut session = Session::new();
    session.start(on(0, 1), "t", true).unwrap();
    assert_eq!([1, 2, 1].map(|sequence| session.say(on(0, 1), sequence).unwrap()), [1, 2, 2]);
    let gap = session.say(on(0, 1), 4).unwrap_err();
    assert_eq!(gap.rpc_error().unwrap().data.as_ref().unwrap().expected_sequence, Some(3));
    assert_eq!(session.draft.next_position(), 4);
    assert_eq!(Ledger::parse(&to_json(&session.ledger)).unwrap(), session.ledger);
}

#[test]
fn a_start_in_doubt_holds_the_session_until_its_executor_is_gone_and_then_never_runs_again() {
    let mut session = Session::new();
    session.start(on(0, 1), "t", false).unwrap();
    assert_eq!(session.start(on(1, 1), "u", true).unwrap_err().code(), Some(Code::CONFLICT));
    session.ledger.expire("a", 1, Loss::Crash, &mut session.draft);
    // Its start, its input, an error and the idle event.
    assert_eq!((session.ledger.holder(), session.draft.next_position()), (None, 4));
    let back = Caller { listed_session: true, process: 1, ..on(0, 2) };
    assert!(matches!(session.start(back, "t", true), Ok(Plan::Answer(_))));
}

#[test]
fn a_start_in_doubt_is_sent_again_only_to_the_process_that_would_remember_it() {
    for (process, is_sent) in [(1, true), (2, false)] {
        let mut session = Session::new();
        session.start(on(0, 1), "t", false).unwrap();
        let plan = session.start(Caller { process, ..on(0, 2) }, "t", true).unwrap();
        assert_eq!(matches!(plan, Plan::Send(_)), is_sent);
    }
}

#[test]
fn the_last_owners_restart_fails_no_turn_of_the_next_and_its_own_is_remembered() {
    let mut session = Session::new();
    session.start(on(0, 1), "t", true).and(session.start(on(0, 7), "u", true)).unwrap();
    session.ledger.expire("a", 7, Loss::Crash, &mut session.draft);
    session.start(on(1, 1), "v", true).unwrap();
    assert_eq!(
        (session.running(), session.ledger.abandoned_on(&EXECUTORS[0])),
        (vec!["v"], vec!["u".into()])
    );

    session.ledger =
        Ledger::parse(r#"{"format": 1, "owner": "b", "generation": 1, "lost_at": 7}"#).unwrap();
    session.start(on(1, 1), "w", true).unwrap();
    assert_eq!(session.running(), ["w"]);
}

#[test]
fn an_old_connection_cannot_expire_or_write_over_a_new_one() {
    let mut session = Session::new();
    session.start(on(0, 1), "t", true).unwrap();
    session.ledger.attach(Caller { listed_session: true, ..on(0, 5) }, &mut session.draft).unwrap();
    session.ledger.expire("a", 1, Loss::Crash, &mut session.draft);
    assert!(session.running() == ["t"] && !session.ledger.expects_delta(on(0, 1), "t"));
    assert!(session.say(on(0, 1), 1).unwrap_err().is_retryable());
}

#[test]
fn no_start_is_sent_until_an_unanswered_close_is_settled() {
    let mut session = Session::new();
    session.start(on(0, 1), "t", true).unwrap();
    session.close(failed(ErrorKind::Offline));
    assert_eq!(*session.ledger.conversation().stage(), Stage::Open);
    session.close(failed(ErrorKind::OutcomeUnknown));
    session.close(failed(ErrorKind::Offline));
    assert_eq!(session.start(on(0, 1), "u", true).unwrap(), Plan::CloseFirst("done".into()));

    session.close(Ok(SessionCloseResult::new(false)));
    session.start(on(0, 1), "u", true).unwrap();
    reports::session_ended(on(0, 1), "done", &mut session.ledger, &mut session.draft);
    assert_eq!(session.running(), ["u"]);
}

#[test]
fn an_end_that_is_reported_twice_does_not_close_the_reopened_session() {
    let mut session = Session::new();
    session.start(on(0, 1), "t", true).unwrap();
    session.close(failed(ErrorKind::OutcomeUnknown));
    reports::session_ended(on(0, 1), "done", &mut session.ledger, &mut session.draft);
    session.start(on(0, 1), "u", true).unwrap();
    reports::session_ended(on(0, 1), "done", &mut session.ledger, &mut session.draft);
    assert_eq!(session.running(), ["u"]);
    reports::session_ended(on(0, 1), "evicted", &mut session.ledger, &mut session.draft);
    assert!(session.running().is_empty());
}

#[test]
fn a_message_that_has_a_turn_of_its_own_is_not_steered_into_another() {
    let mut session = Session::new();
    session.start(on(0, 1), "t", true).and(session.start(on(0, 1), "starting", false)).unwrap();
    let log = [Answer::Position(input_key("logged"), Some(1))];
    let refusals = ["starting", "logged", "new"].map(|input_id| {
        let params = &TurnInputParams::new(Vec::new(), input_id, "s", "t");
        let attempt = Attempt::<TurnInput> {
            can_compact: false,
            to: on(0, 1),
            params,
            id: "call",
            intent: Intent::Guarded,
            reach: None,
            has_closed_first: true,
        };
        let plan =
            TurnInput::before(&attempt, &mut session.ledger, &mut Draft::new("s", 2, 0, &log));
        plan.err().and_then(|error| error.code())
    });
    assert_eq!(refusals, [Some(Code::CONFLICT), Some(Code::CONFLICT), None]);
}

#[test]
fn an_event_of_an_unknown_turn_is_refused_also_after_a_close() {
    let mut session = Session::new();
    session.start(on(0, 1), "u", true).unwrap();
    session.close(Ok(SessionCloseResult::new(true)));
    assert_eq!(session.say(on(0, 1), 1).unwrap_err().code(), Some(Code::SESSION_NOT_ACTIVE));
}

#[test]
fn a_state_of_another_format_is_refused() {
    assert!(Ledger::parse(r#"{"format": 1, "added_later": 7}"#).is_ok());
    assert_eq!(Ledger::parse(r#"{"format": 3}"#).unwrap_err().kind(), ErrorKind::Storage);
}

#[test]
fn each_member_of_format_1_keeps_its_meaning() {
    let old = json!({"format": 1, "acked": 5, "epoch": 3, "next_position": 40, "owner": "b",
        "generation": 2, "is_on_trial": true, "abandoned_turn": "u", "earlier_owners": ["a"],
        "stranded_turns": [["a", "t"]], "conversation": 4, "history_start": 17, "session_ref": "r",
        "closure": {"asked": "done"}, "close_attempt": "call", "turns": [{"id": "v"}], "active_at": 9});
    let ledger = Ledger::parse(&old.to_string()).unwrap();
    let closing = Stage::Closing { reason: "done".into(), only_attempt: Some("call".into()) };
    let conversation = ledger.conversation();
    assert_eq!(
        (conversation.stage(), conversation.history_start(), conversation.session_ref()),
        (&closing, Some(17), Some("r"))
    );
    assert_eq!(conversation.turn_key("v"), "turn:4:v");
    assert_eq!(
        (ledger.numbering().epoch(), ledger.numbering().acked(), ledger.next_position()),
        (3, 5, 40)
    );
    assert_eq!(
        EXECUTORS.each_ref().map(|id| ledger.abandoned_on(id)),
        [["t".into()], ["u".into()]]
    );
    assert!(
        ledger.is_owner_on_trial()
            && ledger.holder() == Some(&EXECUTORS[1])
            && ledger.times().active_at() == 9
    );
    assert_eq!(Ledger::parse(&to_json(&ledger)).unwrap(), ledger);
}
