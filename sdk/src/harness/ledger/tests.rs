use serde_json::json;

use super::*;
use crate::harness::entry::Received;
use crate::protocol::methods::{SessionClose, TurnStart};
use crate::protocol::types::{
    AgentTurnConfig, SessionCloseParams, SessionCloseResult, TurnStartParams, TurnStartResult,
};

static NO_ANSWERS: Answers = Answers { positions: Vec::new(), inputs: Vec::new() };

struct Owner(Arc<str>);

impl Owner {
    fn on(&self, generation: u64, listed_session: bool) -> Caller<'_> {
        Caller { executor_id: &self.0, generation, listed_session }
    }
}

fn begin() -> (Owner, Draft<'static>) {
    (Owner("a".into()), Draft::new("s", Ledger::empty(), &NO_ANSWERS))
}

fn attempt<'a>(to: Caller<'a>, id: &'a str) -> Attempt<'a> {
    Attempt { to, id, is_message: false }
}

fn params(turn_id: &str) -> TurnStartParams {
    TurnStartParams::new(Vec::new(), turn_id, "s", turn_id)
}

fn send_start(
    draft: &mut Draft<'_>,
    to: Caller<'_>,
    turn_id: &str,
) -> Result<Plan<TurnStartResult>> {
    TurnStart::before(draft, attempt(to, turn_id), &params(turn_id))
}

fn start(draft: &mut Draft<'_>, to: Caller<'_>, turn_id: &str) {
    assert_eq!(send_start(draft, to, turn_id).unwrap(), Plan::Send);
    let result = TurnStartResult::new(true, AgentTurnConfig::new(), "ref", false, turn_id);
    TurnStart::after(draft, attempt(to, turn_id), &params(turn_id), &Ok(result));
}

fn start_in_doubt(draft: &mut Draft<'_>, to: Caller<'_>, turn_id: &str) {
    send_start(draft, to, turn_id).unwrap();
    TurnStart::after(
        draft,
        attempt(to, turn_id),
        &params(turn_id),
        &failed(ErrorKind::OutcomeUnknown),
    );
}

fn close(draft: &mut Draft<'_>, attempt: Attempt<'_>, answer: &Result<SessionCloseResult>) {
    let params = SessionCloseParams::new("done", "s");
    SessionClose::before(draft, attempt, &params).unwrap();
    SessionClose::after(draft, attempt, &params, answer);
}

fn say(draft: &mut Draft<'_>, caller: Caller<'_>, turn_id: &str, sequence: i64) -> Result<i64> {
    let event = json!({"type": "agent.message", "content": []});
    let params = json!({"session_id": "s", "turn_id": turn_id, "event": event,
        "event_id": format!("e{sequence}"), "sequence": sequence});
    draft.event(
        caller,
        &Received::new(serde_json::from_value(params.clone()).unwrap(), &params.to_string()),
    )
}

fn kinds(draft: &Draft<'_>) -> Vec<String> {
    draft.entries.iter().map(|entry| entry.json.split('"').nth(1).unwrap().to_owned()).collect()
}

fn failed<T>(kind: ErrorKind) -> Result<T> {
    Err(Error::new(kind, ""))
}

#[test]
fn the_next_event_is_stored_a_repeat_is_acked_and_a_gap_is_named() {
    let (owner, mut draft) = begin();
    let caller = owner.on(1, false);
    start(&mut draft, caller, "t");
    assert_eq!([1, 2, 1].map(|n| say(&mut draft, caller, "t", n).unwrap()), [1, 2, 2]);
    let gap = say(&mut draft, caller, "t", 4).unwrap_err();
    assert_eq!(gap.rpc_error().unwrap().data.as_ref().unwrap().expected_sequence, Some(3));
    assert_eq!(kinds(&draft), ["turn_started", "input", "event", "event"]);
}

#[test]
fn an_event_proves_a_start_whose_answer_was_lost_even_after_a_lease() {
    let (owner, mut draft) = begin();
    start_in_doubt(&mut draft, owner.on(1, false), "t");
    draft.expire("a", 1);
    assert_eq!((draft.ledger.holder(), draft.entries.len()), (None, 0));
    say(&mut draft, owner.on(2, true), "t", 1).unwrap();
    assert_eq!(kinds(&draft), ["turn_started", "input", "event"]);
}

#[test]
fn a_start_in_doubt_holds_the_session_until_its_executor_is_gone() {
    let ((first, mut draft), second) = (begin(), Owner("b".into()));
    start_in_doubt(&mut draft, first.on(1, false), "t");
    let refused = send_start(&mut draft, second.on(1, false), "u").unwrap_err();
    assert_eq!(refused.code(), Some(Code::CONFLICT));
    draft.expire("a", 1);
    start(&mut draft, second.on(1, false), "u");
    let refused = say(&mut draft, first.on(2, true), "t", 1).unwrap_err();
    assert_eq!(refused.code(), Some(Code::FORBIDDEN));
}

#[test]
fn the_last_owners_restart_fails_no_turn_of_the_next_and_its_own_is_remembered() {
    let ((first, mut draft), second) = (begin(), Owner("b".into()));
    start(&mut draft, first.on(1, false), "t");
    start(&mut draft, first.on(7, false), "u");
    draft.expire("a", 7);
    start(&mut draft, second.on(1, false), "v");
    assert_eq!(draft.ledger.running_turn().map(|id| &**id), Some("v"));
    assert_eq!(draft.ledger.abandoned_on(&first.0), ["u".into()]);

    let stored = Ledger::parse(r#"{"format": 1, "owner": "b", "generation": 1, "lost_at": 7}"#);
    let mut draft = Draft::new("s", stored.unwrap(), &NO_ANSWERS);
    start(&mut draft, second.on(1, false), "v");
    assert!(draft.ledger.is_open("v"));
}

#[test]
fn an_old_connection_cannot_expire_or_write_over_a_new_one() {
    let (owner, mut draft) = begin();
    start(&mut draft, owner.on(1, false), "t");
    draft.attach(owner.on(5, true)).unwrap();
    draft.expire("a", 1);
    assert!(draft.ledger.is_open("t") && !draft.ledger.expects_delta(owner.on(1, false), "t"));
    assert!(say(&mut draft, owner.on(1, false), "t", 1).unwrap_err().is_retryable());
}

#[test]
fn no_start_is_sent_until_an_unanswered_close_is_settled() {
    let (owner, mut draft) = begin();
    let caller = owner.on(1, false);
    start(&mut draft, caller, "t");
    close(&mut draft, attempt(caller, "unsent"), &failed(ErrorKind::Offline));
    assert_eq!(draft.ledger.closure, Closure::Open);
    close(&mut draft, attempt(caller, "lost"), &failed(ErrorKind::OutcomeUnknown));
    close(&mut draft, attempt(caller, "unsent again"), &failed(ErrorKind::Offline));
    assert_eq!(send_start(&mut draft, caller, "u").unwrap(), Plan::CloseFirst("done".into()));

    close(&mut draft, attempt(caller, "answered"), &Ok(SessionCloseResult::new(false)));
    start(&mut draft, caller, "u");
    draft.session_ended(caller, "done");
    assert_eq!(draft.ledger.running_turn().map(|id| &**id), Some("u"));
}

#[test]
fn a_state_of_another_format_is_refused() {
    assert!(Ledger::parse(r#"{"format": 1, "added_later": 7}"#).is_ok());
    assert_eq!(Ledger::parse(r#"{"format": 2}"#).unwrap_err().kind(), ErrorKind::Storage);
}
