//! Each rule of the diff, and what a finding tells.

use std::collections::BTreeSet;

use bma_codegen::diff::{Bump, End, Format, RULES, Report, Upgrade, rules_table};
use bma_tests::project;
use serde_json::{Value, json};

use crate::codegen::sample::{ORDER, changes, sample};

fn rules_of(report: &Report) -> Vec<&str> {
    report.findings.iter().map(|finding| finding.rule).collect()
}

#[test]
fn each_rule_is_found_in_both_directions() {
    let mut covered = BTreeSet::from(["allow-unused"]);
    for (forward, backward, edits) in changes() {
        let changed = sample().edited(&edits);
        for (rule, old, new) in [(forward, &sample(), &changed), (backward, &changed, &sample())] {
            let report = old.diff(new).unwrap();
            assert!(rules_of(&report).contains(&rule), "{rule}, {edits}: {:?}", rules_of(&report));
            assert_eq!(
                report.worst(),
                RULES.iter().find(|known| known.id == rule).map(|rule| rule.level)
            );
            covered.insert(rule);
        }
    }
    assert_eq!(covered, RULES.iter().map(|rule| rule.id).collect());
}

#[test]
fn a_finding_names_its_methods_the_end_that_breaks_and_the_order() {
    let place = vec!["order.place"];
    let all = vec!["order.place", "order.report", "work.do"];
    for (edits, methods, breaks, upgrade) in [
        (
            json!({format!("{ORDER}/required/-"): "note"}),
            &place,
            vec![End::Executor],
            Upgrade::HarnessFirst,
        ),
        (
            json!({"/shop/$defs/Cake/properties/size/type": ["integer", "null"]}),
            &place,
            vec![End::Executor],
            Upgrade::ExecutorFirst,
        ),
        (
            json!({"/shop/$defs/Receipt/required": []}),
            &all,
            vec![End::Executor, End::Harness],
            Upgrade::Together,
        ),
    ] {
        let findings = sample().diff(&sample().edited(&edits)).unwrap().findings;
        let [finding] = &findings[..] else { panic!("{findings:?}") };
        assert_eq!(finding.methods, *methods);
        assert_eq!((&finding.breaks, finding.upgrade), (&breaks, upgrade), "{edits}");
    }
}

#[test]
fn two_spellings_of_one_schema_are_no_change() {
    let note = format!("{ORDER}/properties/note");
    for (one, other) in [
        (json!({"type": "string"}), json!({"type": ["string"]})),
        (
            json!({"type": ["string", "null"]}),
            json!({"anyOf": [{"type": "null"}, {"type": "string"}]}),
        ),
        (json!({"type": ["string", "null"]}), json!({"type": "string", "nullable": true})),
        (json!({"type": "string"}), json!({"type": "string", "nullable": false})),
        (
            json!({"anyOf": [{"type": "null"}, {"$ref": "#/$defs/Size"}]}),
            json!({"allOf": [{"$ref": "#/$defs/Size"}], "nullable": true}),
        ),
        (
            json!({"oneOf": [{"type": "null"}, {"type": "integer"}, {"type": "string"}]}),
            json!({"oneOf": [{"type": "integer", "nullable": true}, {"type": "string"}]}),
        ),
        (json!({"type": "object"}), json!({"type": "object", "additionalProperties": true})),
        (json!({"$ref": "#/$defs/Size"}), json!({"allOf": [{"$ref": "shop.json#/$defs/Size"}]})),
        (
            json!({"type": "integer", "maximum": 9}),
            json!({"type": "integer", "maximum": 9.0, "x-hint": 1}),
        ),
    ] {
        let report = sample().with(&note, one.clone()).diff(&sample().with(&note, other)).unwrap();
        assert!(report.findings.is_empty(), "{one}: {:?}", report.findings);
    }
}

#[test]
fn the_version_must_rise_as_far_as_the_changes_require() {
    let added = json!({"/shop/$defs/Size/enum/-": "huge"});
    let removed = json!({"/shop/$defs/Pie": null});
    for (edits, version, needs, enough) in [
        (&json!({}), "1.0.0", Bump::None, true),
        (&added, "1.0.1", Bump::Minor, false),
        (&added, "1.10.0", Bump::Minor, true),
        (&removed, "1.10.0", Bump::Major, false),
        (&removed, "2.0.0", Bump::Major, true),
    ] {
        let new = sample().edited(edits).with("/catalog/info/version", version.into());
        let verdict = sample().diff(&new).unwrap().version;
        assert_eq!((verdict.needs, verdict.enough), (needs, enough), "{version}");
    }
}

#[test]
fn text_from_the_contract_stays_text_in_each_format() {
    let hostile = "a\n::error::b\u{1b}[2J|`<img src=x>";
    let report = sample().diff(&sample().with("/shop/$defs/Size/enum/-", hostile.into())).unwrap();
    for format in [Format::Text, Format::Markdown, Format::Github] {
        let text = report.render(format);
        assert!(text.contains("enum-value-added"), "{text}");
        assert!(!text.contains('\u{1b}') && !text.contains("\n::error::b"), "{text}");
    }
    let markdown = report.render(Format::Markdown);
    let quoted = markdown.split("``").nth(1).unwrap();
    assert!(quoted.contains("|`<img src=x>"), "not in a code span: {markdown}");
    let json: Value = serde_json::from_str(&report.render(Format::Json)).unwrap();
    assert_eq!(json["findings"][0]["level"], "warning");

    let finding = &report.findings[0];
    assert!(report.render(Format::Github).contains(&format!("shop.json,line={},", finding.line)));
    assert!(finding.line > 1);
}

#[test]
fn the_docs_list_the_rules_as_they_are() {
    let page = std::fs::read_to_string(project("docs/contract.md")).unwrap().replace('\r', "");
    assert!(
        page.contains(&rules_table()),
        "paste the output of `bma-codegen rules` into docs/contract.md"
    );
}

#[test]
fn a_variant_with_no_tag_is_found_again_by_its_members() {
    let with = |required: &[&str]| {
        let remote = json!({"type": "object", "required": required, "properties": {"host": {"type": "string"}, "port": {"type": "integer"}}});
        let local = json!({"type": "object", "required": ["path"], "properties": {"path": {"type": "string"}}});
        sample().with(&format!("{ORDER}/properties/note"), json!({"oneOf": [remote, local]}))
    };
    let report = with(&["host", "port"]).diff(&with(&["host"])).unwrap();
    let rules = rules_of(&report);
    assert!(rules.contains(&"member-made-optional"), "{rules:?}");
    assert!(!rules.contains(&"type-changed") && !rules.contains(&"variant-removed"), "{rules:?}");
}
