use std::collections::HashMap;
use std::time::Duration;

use bma_executor_sdk::protocol::types::EvaluatedPermissionType::{self, Allow, Ask, Deny};
use serde_json::value::to_raw_value;
use serde_json::{Value, from_value, json};

use super::*;

/// Plays updates of the call `c`. `ask` and `wait` stand for a request and for a second.
fn play(script: &[(&str, Value)]) -> Vec<Step> {
    let mut transcript = Transcript::default();
    let mut now = Instant::now();
    let mut steps = Vec::new();
    for (kind, mut update) in script.iter().cloned() {
        update["toolCallId"] = json!("c");
        update["sessionUpdate"] = json!(kind);
        steps.extend(match kind {
            "ask" => transcript.ask(from_value(update).unwrap()),
            "wait" => {
                now += Duration::from_secs(1);
                transcript.tick(now)
            }
            _ => transcript.take(Update::read(&to_raw_value(&update).unwrap()).unwrap(), now),
        });
    }
    steps.extend(transcript.finish());
    steps
}

fn told(script: &[(&str, Value)]) -> String {
    let each = play(script).into_iter().map(|step| match step {
        Step::Write(kind, text) => format!("{kind:?} {text}"),
        Step::EndText => "end".to_owned(),
        Step::Use(_, call) => format!("use {}", call.name),
        Step::Ask(_, call) => format!("ask {}", call.name),
        Step::Finish(_, Ok(text)) => format!("ok {text}"),
        Step::Finish(_, Err(_)) => "failed".to_owned(),
    });
    Vec::from_iter(each).join(" | ")
}

fn asked(first: Value, request: Value) -> Shown {
    let steps = play(&[("tool_call", first), ("ask", request)]);
    steps
        .into_iter()
        .find_map(|step| if let Step::Ask(_, call) = step { Some(call) } else { None })
        .unwrap()
}

fn say(text: &str) -> (&'static str, Value) {
    ("agent_message_chunk", json!({"content": {"type": "text", "text": text}}))
}

fn status(status: &str) -> (&'static str, Value) {
    ("tool_call_update", json!({"status": status}))
}

fn edit() -> Value {
    json!([{"type": "diff", "path": "/f", "oldText": "a\nb\nc\n", "newText": "a\nB\nc\n"}])
}

const EDITED: &str = "/f\n@@ -2 +2 @@\n-b\n+B";

#[test]
fn events_keep_the_agents_order() {
    let call = ("tool_call", json!({"title": "sh"}));
    let ask = ("ask", json!({}));
    let wait = ("wait", json!({}));
    let plan =
        ("plan", json!({"entries": [{"content": "go", "priority": "low", "status": "pending"}]}));
    let odd = ("agent_message_chunk", json!({"content": {"type": "hologram"}}));
    let table: [(&[_], &str); 8] = [
        (&[say("a"), say(""), say("b")], "Message a | Message b | end"),
        (
            &[say("a"), call.clone(), say("b")],
            "Message a | end | use sh | Message b | end | failed",
        ),
        (
            &[call.clone(), status("in_progress"), ask.clone(), wait.clone(), status("completed")],
            "ask sh | ok ",
        ),
        (
            &[call.clone(), status("in_progress"), wait, ask, status("failed")],
            "use sh | failed | ask sh | failed",
        ),
        (&[call.clone(), status("completed"), status("failed")], "use sh | ok "),
        (
            &[call.clone(), status("completed"), call, status("failed")],
            "use sh | ok  | use sh | failed",
        ),
        (&[plan.clone(), plan], "Thinking [ ] go | end"),
        (&[odd], "Message [left out: content of an unknown kind] | end"),
    ];
    for (script, expected) in table {
        assert_eq!(told(script), expected);
    }
}

#[test]
fn a_user_sees_what_they_approve() {
    let long = format!("echo {} && git push", "x".repeat(200));
    for (first, request, input) in [
        (json!({"rawInput": {"command": "ls"}}), json!({"rawInput": {}}), json!({"command": "ls"})),
        (json!({"rawInput": {"command": "l"}}), json!({"rawInput": "ls"}), json!({"input": "ls"})),
        (json!({}), json!({"title": long}), json!({"title": long})),
        (
            json!({"title": long}),
            json!({"rawInput": {"cwd": "/"}}),
            json!({"cwd": "/", "whole_name": long}),
        ),
        (
            json!({"rawInput": {"path": "/f"}}),
            json!({"content": edit()}),
            json!({"path": "/f", "diff": EDITED}),
        ),
        (
            json!({"title": "Edit", "locations": [{"path": "/f"}]}),
            json!({"content": edit()}),
            json!({"title": "Edit", "locations": ["/f"], "content": EDITED}),
        ),
    ] {
        assert_eq!(Value::from(asked(first, request).input), input);
    }
    assert!(asked(json!({}), json!({"title": long})).name.ends_with("x…"));
}

#[test]
fn a_result_is_what_the_tool_gave() {
    let block = |block| json!([{"type": "content", "content": block}]);
    for (content, expected) in [
        (json!([{"type": "terminal", "terminalId": "t"}]), "raw"),
        (block(json!({"type": "text", "text": ""})), "raw"),
        (
            block(json!({"type": "resource", "resource": {"uri": "file:///f", "text": "inside"}})),
            "inside",
        ),
        (
            block(json!({"type": "image", "mimeType": "image/png", "data": ""})),
            "[left out: image/png]\nraw",
        ),
        (edit(), EDITED),
    ] {
        let done =
            ("tool_call", json!({"status": "completed", "content": content, "rawOutput": "raw"}));
        assert_eq!(told(&[done]), format!("use tool | ok {expected}"));
    }
}

#[test]
fn the_policy_binds_a_call_by_its_kind_too() {
    let call = asked(json!({"title": "rm -r ."}), json!({"kind": "execute"}));
    for (policy, expected) in [
        (json!({"bash": "deny"}), Deny),
        (json!({"execute": "deny", "rm -r .": "allow"}), Deny),
        (json!({"execute": "allow"}), Allow),
        (json!({"bash": "allow", "edit": "deny"}), Ask),
    ] {
        let policy: HashMap<String, EvaluatedPermissionType> = from_value(policy).unwrap();
        assert_eq!(policy::decide(|name| policy.get(name), &call), expected);
    }
}
