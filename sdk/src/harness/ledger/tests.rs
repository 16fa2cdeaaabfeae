use serde_json::json;

use super::*;
use crate::harness::entry::Received;
use crate::protocol::types::{AgentTurnConfig, TurnStartParams, TurnStartResult};

struct Owner(Arc<str>);

impl Owner {
    fn on(&self, generation: u64, listed_session: bool) -> Caller<'_> {
        Caller { executor_id: &self.0, generation, listed_session }
    }
}

fn send_start(draft: &mut Draft<'_>, caller: Caller<'_>, turn_id: &str) -> Result<()> {
    draft.before_start(caller, &TurnStartParams::new(Vec::new(), turn_id, "s", turn_id), false)
}

fn start(draft: &mut Draft<'_>, caller: Caller<'_>, turn_id: &str) {
    send_start(draft, caller, turn_id).unwrap();
    let result = TurnStartResult::new(true, AgentTurnConfig::new(), "ref", false, turn_id);
    draft.after_start(caller, turn_id, &Ok(result));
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

fn lost() -> Result<TurnStartResult> {
    Err(Error::new(ErrorKind::OutcomeUnknown, ""))
}

#[test]
fn the_next_event_is_stored_a_repeat_is_acked_and_a_gap_is_named() {
    let (owner, mut draft) = (Owner("a".into()), Draft::new("s", Ledger::empty(), &[]));
    let caller = owner.on(1, false);
    start(&mut draft, caller, "t");
    assert_eq!([1, 2, 1].map(|n| say(&mut draft, caller, "t", n).unwrap()), [1, 2, 2]);
    let gap = say(&mut draft, caller, "t", 4).unwrap_err();
    assert_eq!(gap.rpc_error().unwrap().data.as_ref().unwrap().expected_sequence, Some(3));
    assert_eq!(kinds(&draft), ["turn_started", "input", "event", "event"]);
}

#[test]
fn an_event_proves_a_start_whose_answer_was_lost_even_after_a_lease() {
    let (owner, mut draft) = (Owner("a".into()), Draft::new("s", Ledger::empty(), &[]));
    send_start(&mut draft, owner.on(1, false), "t").unwrap();
    draft.after_start(owner.on(1, false), "t", &lost());
    draft.expire("a", 1);
    assert_eq!((draft.ledger.holder(), draft.entries.len()), (None, 0));
    say(&mut draft, owner.on(2, true), "t", 1).unwrap();
    assert_eq!(kinds(&draft), ["turn_started", "input", "event"]);
}

#[test]
fn a_start_in_doubt_holds_the_session_until_its_executor_is_gone() {
    let (first, second) = (Owner("a".into()), Owner("b".into()));
    let mut draft = Draft::new("s", Ledger::empty(), &[]);
    send_start(&mut draft, first.on(1, false), "t").unwrap();
    draft.after_start(first.on(1, false), "t", &lost());
    let refused = send_start(&mut draft, second.on(1, false), "u").unwrap_err();
    assert_eq!(refused.code(), Some(Code::CONFLICT));
    draft.expire("a", 1);
    start(&mut draft, second.on(1, false), "u");
    assert_eq!(
        say(&mut draft, first.on(2, true), "t", 1).unwrap_err().code(),
        Some(Code::FORBIDDEN)
    );
}

#[test]
fn an_old_connection_cannot_expire_or_write_over_a_new_one() {
    let (owner, mut draft) = (Owner("a".into()), Draft::new("s", Ledger::empty(), &[]));
    start(&mut draft, owner.on(1, false), "t");
    draft.attach(owner.on(5, true)).unwrap();
    draft.expire("a", 1);
    assert!(draft.ledger.is_open("t"));
    assert!(say(&mut draft, owner.on(1, false), "t", 1).unwrap_err().is_retryable());
}

#[test]
fn a_turn_accepted_after_an_unanswered_close_begins_a_new_conversation() {
    let (owner, mut draft) = (Owner("a".into()), Draft::new("s", Ledger::empty(), &[]));
    let caller = owner.on(1, false);
    start(&mut draft, caller, "t");
    say(&mut draft, caller, "t", 1).unwrap();
    draft.before_close(caller, "done").unwrap();
    start(&mut draft, caller, "u");
    draft.session_ended(caller, "done");
    assert_eq!(draft.ledger.running_turn().map(|id| &**id), Some("u"));
    assert_eq!(draft.ledger.acked, 0);
}

#[test]
fn a_state_of_another_format_is_refused() {
    assert!(Ledger::parse(r#"{"format": 1, "added_later": 7}"#).is_ok());
    assert_eq!(Ledger::parse(r#"{"format": 2}"#).unwrap_err().kind(), ErrorKind::Storage);
}
