//! What a report tells beyond the rules: causes, places, the plan and the prose.

use bma_codegen::diff::{Diff, End, Format, Upgrade};
use serde_json::{Value, json};

use crate::codegen::contract::Contract;
use crate::codegen::sample::{ORDER, sample};

#[test]
fn an_event_reaches_the_methods_that_carry_it_in_a_looser_form() {
    for (event, methods) in [
        ("SessionStatusIdleEvent", &["session.event"][..]),
        ("AgentMessageEvent", &["session.event", "session.history"]),
    ] {
        let at = format!("/agent/$defs/{event}/properties/more");
        let old = Contract::ours().with(&at, json!({"type": "string"}));
        let findings =
            old.diff(&old.clone().with(&at, json!({"type": "integer"}))).unwrap().findings;
        let [finding] = &findings[..] else { panic!("{findings:?}") };
        assert_eq!(finding.methods, methods);
        assert!(finding.breaks.contains(&End::Harness));
    }
}

#[test]
fn the_plan_is_the_order_that_every_break_allows() {
    let required = format!("{ORDER}/required/-");
    let null = format!("{ORDER}/properties/id/type");
    let value = "/shop/$defs/Size/enum/-";
    let note = format!("{ORDER}/properties/note");
    for (edits, upgrade, hold_back, words) in [
        (json!({&note: null}), Upgrade::AnyOrder, 0, "in any order"),
        (
            json!({value: "huge"}),
            Upgrade::ExecutorFirst,
            0,
            "executors first, because of Size.huge",
        ),
        (
            json!({&required: "note", value: "huge"}),
            Upgrade::HarnessFirst,
            1,
            "not rely on Size.huge",
        ),
        (
            json!({&required: "note", &null: ["string", "null"]}),
            Upgrade::Together,
            0,
            "no order is safe",
        ),
    ] {
        let report = sample().diff(&sample().edited(&edits)).unwrap();
        assert_eq!(
            (report.plan.upgrade, report.plan.hold_back.len()),
            (upgrade, hold_back),
            "{edits}"
        );
        let text = report.render(Format::Text);
        assert!(text.lines().last().unwrap().contains(words), "{text}");
        let advises = |end| text.contains(&format!("Upgrade {end} first"));
        assert!(!(advises("executors") && advises("harnesses")), "{text}");
    }
}

#[test]
fn what_follows_from_a_removal_is_folded_under_it_and_each_points_into_the_old_file() {
    let old = sample().write();
    let new = sample()
        .edited(&json!({format!("{ORDER}/properties/box"): null, "/shop/$defs/Closed": null}))
        .write();
    let report = Diff::new(old.path(), new.path()).run().unwrap();
    assert_eq!(report.findings.len(), 2);
    for (finding, name) in report.findings.iter().zip(["\"Closed\":", "\"box\":"]) {
        assert!(finding.file.starts_with(old.path().to_str().unwrap()));
        let text = std::fs::read_to_string(&finding.file).unwrap();
        assert!(text.lines().nth(finding.line as usize - 1).unwrap().contains(name), "{finding:?}");
    }
    assert_eq!(report.findings[0].follows.as_deref(), Some("Order.box"));
    let text = report.render(Format::Text);
    assert!(
        text.contains("With it, type-removed: Closed.") && !text.contains("[type-removed]"),
        "{text}"
    );
}

#[test]
fn one_edit_is_one_finding() {
    let id = format!("{ORDER}/properties/id");
    let heir = json!({"allOf": [{"$ref": "#/$defs/Order"}], "required": ["note"]});
    for (before, after) in [
        (json!({"type": "string", "const": "o1"}), json!({"type": "string"})),
        (json!({"type": ["string", "array"]}), json!({"type": ["string", "array"], "maxItems": 2})),
        (json!({"type": "string"}), json!({"type": "integer"})),
    ] {
        let base = sample().with("/shop/$defs/NotedOrder", heir.clone());
        let findings =
            base.clone().with(&id, before).diff(&base.with(&id, after)).unwrap().findings;
        assert_eq!(findings.len(), 1, "{findings:?}");
    }
}

#[test]
fn changed_descriptions_are_listed_on_request_and_are_no_findings() {
    let described = |method: &str, member: &str| {
        let note = format!("{ORDER}/properties/note/description");
        sample().edited(&json!({"/catalog/methods/0/description": method, note: member})).write()
    };
    let old = described("Places\nit.", "Optional.");
    let new = described("Places it.", "Read aloud.");
    let diff = Diff::new(old.path(), new.path());
    let plain: Value = serde_json::from_str(&diff.run().unwrap().render(Format::Json)).unwrap();
    assert_eq!(plain.get("prose"), None);
    let report = diff.prose(true).run().unwrap();
    let prose = report.prose.iter().flatten().map(|it| (&*it.location, &*it.old, &*it.new));
    assert_eq!(Vec::from_iter(prose), [("Order.note", "Optional.", "Read aloud.")]);
    assert_eq!(report.worst(), None);
}
