//! Compares methods and errors.

use std::cmp::Ordering;

use super::change::Effect::{Harmless, Narrows, Shifts, Widens};
use super::change::{Change, Effect, Pair, Site, Subject, pairs};
use super::keywords;
use super::rules::{self, Rule};
use super::types::{Comparison, respelled};
use crate::model::{ErrorDef, Method};

fn replaced(change: Change, old: &Option<String>, new: &Option<String>) -> Option<Change> {
    (old != new).then(|| Change { old: old.clone(), new: new.clone(), ..change })
}

/// The coming or going of `method`, with all its types.
fn whole(rule: Rule, effect: Effect, method: &Method) -> Change {
    let types = method.exact.iter().chain([&method.params]).cloned().collect();
    Change { types, ..Change::new(rule, effect) }.with_types(&method.result)
}

fn kind(method: &Method) -> &'static str {
    if method.result.is_some() { "request" } else { "notification" }
}

impl<'c> Comparison<'c> {
    pub(super) fn methods(&mut self) {
        for (name, pair) in pairs(&self.old.methods, &self.new.methods) {
            let place = pair.latest().place.clone();
            let call = Site { subject: Subject::Call(name.clone()), location: name.clone(), place };
            let changes = match pair {
                Pair::Removed(old) => {
                    vec![whole(rules::METHOD_REMOVED, Narrows, old).gone_from(&old.place)]
                }
                Pair::Added(new) => vec![whole(rules::METHOD_ADDED, Widens, new)],
                Pair::Kept(old, new) => {
                    let answer = self.answer(old, new);
                    self.report(
                        &Site { subject: Subject::Answer(name.clone()), ..call.clone() },
                        answer,
                    );
                    self.call(old, new)
                }
            };
            self.report(&call, changes);
        }
    }

    fn call(&mut self, old: &'c Method, new: &'c Method) -> Vec<Change> {
        let mut changes = keywords::compare(&old.rules, &new.rules);
        if old.direction != new.direction {
            changes.push(
                Change::new(rules::DIRECTION_CHANGED, Shifts)
                    .was(old.direction.as_str())
                    .now(new.direction.as_str()),
            );
        }
        if kind(old) != kind(new) {
            changes.push(Change::new(rules::KIND_CHANGED, Shifts).was(kind(old)).now(kind(new)));
        }
        let since = match new.since.numbers.cmp(&old.since.numbers) {
            Ordering::Greater => Change::new(rules::SINCE_RAISED, Narrows),
            Ordering::Less => Change::new(rules::SINCE_LOWERED, Widens),
            Ordering::Equal => Change::new(rules::UNJUDGED, Shifts),
        };
        changes.extend(
            (old.since != new.since).then(|| since.was(&old.since.name).now(&new.since.name)),
        );
        let gate = match (&old.capability, &new.capability) {
            (None, _) => Change::new(rules::GATE_ADDED, Narrows),
            (_, None) => Change::new(rules::GATE_REMOVED, Widens),
            _ => Change::new(rules::GATE_CHANGED, Shifts),
        };
        changes.extend(replaced(gate, &old.capability, &new.capability));
        changes.extend(replaced(
            Change::new(rules::CHANNEL_CHANGED, Shifts),
            &old.channel,
            &new.channel,
        ));
        let key = Change::new(rules::UNJUDGED, Shifts).under(".idempotent-by");
        changes.extend(replaced(key, &old.idempotent_by, &new.idempotent_by));
        changes.extend(respelled(&old.rust, &new.rust));
        changes.extend(Change::of_deprecation(&old.deprecated, &new.deprecated));
        if !self.same_type(&old.params, &new.params) {
            changes.push(
                Change::new(rules::TYPE_CHANGED, Shifts)
                    .under(".params")
                    .was(&old.params)
                    .now(&new.params),
            );
        }
        match (&old.exact, &new.exact) {
            (None, None) => {}
            (None, Some(exact)) => {
                changes.push(Change::new(rules::DISCRIMINATOR_ADDED, Narrows).now(exact))
            }
            (Some(before), Some(after)) if self.same_type(before, after) => {}
            (Some(exact), _) => {
                changes.push(Change::new(rules::DISCRIMINATOR_REMOVED, Widens).was(exact))
            }
        }
        changes
    }

    fn answer(&mut self, old: &'c Method, new: &'c Method) -> Vec<Change> {
        let results = old.result.as_ref().zip(new.result.as_ref());
        let result = results.map(|(old, new)| self.shapes(old, new)).unwrap_or_default();
        let gone = (old.errors.difference(&new.errors)).map(|error| {
            Change::new(rules::METHOD_ERROR_REMOVED, Harmless).under(".errors").was(error)
        });
        let come = (new.errors.difference(&old.errors)).map(|error| {
            Change::new(rules::METHOD_ERROR_ADDED, Harmless).under(".errors").now(error)
        });
        result.into_iter().map(|change| change.under(".result")).chain(gone).chain(come).collect()
    }

    pub(super) fn errors(&mut self) {
        for (name, pair) in pairs(&self.old.errors, &self.new.errors) {
            let place = pair.latest().place.clone();
            let changes = match pair {
                Pair::Removed(error) => {
                    let change = Change::new(rules::ERROR_REMOVED, Narrows).was(error.code);
                    vec![change.gone_from(&error.place).with_types(&error.data)]
                }
                Pair::Added(error) => {
                    vec![
                        Change::new(rules::ERROR_ADDED, Harmless)
                            .now(error.code)
                            .with_types(&error.data),
                    ]
                }
                Pair::Kept(old, new) => self.error(old, new),
            };
            self.report(
                &Site {
                    subject: Subject::Error(name.clone()),
                    location: format!("errors.{name}"),
                    place,
                },
                changes,
            );
        }
    }

    fn error(&mut self, old: &'c ErrorDef, new: &'c ErrorDef) -> Vec<Change> {
        let data = match (&old.data, &new.data) {
            (Some(before), Some(after)) => self.shapes(before, after),
            (None, None) => Vec::new(),
            (Some(_), None) => vec![Change::new(rules::UNJUDGED, Shifts).was("a schema")],
            (None, Some(_)) => vec![Change::new(rules::UNJUDGED, Shifts).now("a schema")],
        };
        let mut changes: Vec<_> = data.into_iter().map(|change| change.under(".data")).collect();
        changes.extend(Change::of_deprecation(&old.deprecated, &new.deprecated));
        if old.code != new.code {
            changes
                .push(Change::new(rules::ERROR_CODE_CHANGED, Shifts).was(old.code).now(new.code));
        }
        if old.message != new.message {
            changes.push(
                Change::new(rules::UNJUDGED, Shifts)
                    .under(".message")
                    .was(&old.message)
                    .now(&new.message),
            );
        }
        changes
    }
}
