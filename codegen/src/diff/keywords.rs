//! Compares the keywords that narrow a value.

use std::cmp::Ordering;

use serde_json::Value;

use super::change::Effect::{Narrows, Shifts, Widens};
use super::change::{Change, Pair, pairs};
use super::rules::{self, Rule};
use crate::model::Rules;

/// The keywords of each bound, inclusive first, and the way in which it gets tighter.
const BOUNDS: [(&[&str], Ordering); 8] = [
    (&["minimum", "exclusiveMinimum"], Ordering::Greater),
    (&["maximum", "exclusiveMaximum"], Ordering::Less),
    (&["minLength"], Ordering::Greater),
    (&["maxLength"], Ordering::Less),
    (&["minItems"], Ordering::Greater),
    (&["maxItems"], Ordering::Less),
    (&["minProperties"], Ordering::Greater),
    (&["maxProperties"], Ordering::Less),
];

fn order(left: &Value, right: &Value) -> Option<Ordering> {
    match (left.as_i64(), right.as_i64()) {
        (Some(left), Some(right)) => Some(left.cmp(&right)),
        _ => left.as_f64()?.partial_cmp(&right.as_f64()?),
    }
}

pub(super) fn compare(old: &Rules, new: &Rules) -> Vec<Change> {
    let mut changes = Vec::new();
    if old == new {
        return changes;
    }
    let mut old = old.clone();
    let mut new = new.clone();
    for (keys, tighter) in BOUNDS {
        // Above zero if the first is the tighter; at equal values an exclusive bound is.
        let strictness = |(a_rank, a): &(usize, Value), (b_rank, b): &(usize, Value)| {
            let by_value = order(a, b).unwrap_or(Ordering::Equal);
            if tighter == Ordering::Less { by_value.reverse() } else { by_value }
                .then(a_rank.cmp(b_rank))
        };
        let take = |rules: &mut Rules| {
            let mut found = Vec::new();
            for (at, key) in keys.iter().enumerate() {
                if rules.get(*key).is_some_and(Value::is_number)
                    && let Some(value) = rules.remove(*key)
                {
                    found.push((at, value));
                }
            }
            found.into_iter().max_by(strictness)
        };
        let before = take(&mut old);
        let after = take(&mut new);
        let change = match after
            .as_ref()
            .zip(before.as_ref())
            .map(|(after, before)| strictness(after, before))
        {
            Some(order) => order,
            None => after.is_some().cmp(&before.is_some()),
        };
        let change = match change {
            Ordering::Greater => Change::new(rules::BOUND_TIGHTENED, Narrows),
            Ordering::Less => Change::new(rules::BOUND_LOOSENED, Widens),
            Ordering::Equal => continue,
        };
        let shown = |(at, value): (usize, Value)| format!("{}: {value}", keys[at]);
        changes.push(Change { old: before.map(shown), new: after.map(shown), ..change });
    }
    for (key, pair) in pairs(&old, &new) {
        let shown = |value: &Value| format!("{key}: {value}");
        match pair {
            Pair::Added(value) => changes.push(match imposing(key, value) {
                Some(rule) => Change::new(rule, Narrows).now(shown(value)),
                None => Change::new(rules::UNJUDGED, Shifts).now(shown(value)),
            }),
            Pair::Removed(value) => changes.push(match imposing(key, value) {
                Some(_) => Change::new(rules::BOUND_LOOSENED, Widens).was(shown(value)),
                None => Change::new(rules::UNJUDGED, Shifts).was(shown(value)),
            }),
            Pair::Kept(before, after) if before == after => {}
            Pair::Kept(Value::Array(before), Value::Array(after)) if key == "enum" => {
                let gone = before.iter().filter(|value| !after.contains(value));
                changes.extend(
                    gone.map(|value| Change::new(rules::ENUM_VALUE_REMOVED, Narrows).was(value)),
                );
                let come = after.iter().filter(|value| !before.contains(value));
                changes.extend(
                    come.map(|value| Change::new(rules::ENUM_VALUE_ADDED, Widens).now(value)),
                );
            }
            Pair::Kept(before, after) => {
                let rule = if key == "const" { rules::TAG_CHANGED } else { rules::UNJUDGED };
                changes.push(Change::new(rule, Shifts).was(shown(before)).now(shown(after)));
            }
        }
    }
    changes
}

/// The rule for putting this keyword on a value that was free of it.
fn imposing(key: &str, value: &Value) -> Option<Rule> {
    // A keyword that holds twice, from a definition and from beside its ref, is primed.
    match key.trim_end_matches('\'') {
        "const" | "enum" => Some(rules::ENUM_IMPOSED),
        "pattern" => Some(rules::PATTERN_IMPOSED),
        "additionalProperties" | "multipleOf" | "uniqueItems" => Some(rules::BOUND_TIGHTENED),
        key if value.is_number() && BOUNDS.iter().any(|(keys, _)| keys.contains(&key)) => {
            Some(rules::BOUND_TIGHTENED)
        }
        _ => None,
    }
}
